"""Operators that pad a tensor, or set a part of it to zero."""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import by_axis, choice, require_rank
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import padded
from burnish.compiler.ir.expr import Expr, Tensor, const, select, value_of
from burnish.compiler.ir.index import Index, Shape, clamp, maximum, minimum, nonnegative


def _outside(mode: str, index: Index, extent: Index) -> Index:
    """Map an index beyond the edge of an axis to the one that mode "edge", "wrap" or "reflect" reads instead."""
    if mode == "edge" or extent == 1:
        return clamp(index, 0, extent - 1)
    if mode == "wrap":
        return index % extent
    period = maximum(2 * extent - 2, 1)
    return minimum(index % period, period - index % period)


@operator("Pad", keeps_halves=True)
def pad(
    node: Context, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    given = list(map(value_of, node.attribute("pads"))) if pads is None else node.elements(pads, "pads")
    count = len(node.elements(axes, "axes")) if axes and axes.size != 0 else x.rank
    mode = choice(node, "mode", ("constant", "edge", "reflect", "wrap"))
    if len(given) != 2 * count:
        node.fail(f"it has {len(given)} pads for {count} axes")
    before, after = (
        [node.index(amount, "pads") for amount in by_axis(node, axes, x.rank, side, 0)]
        for side in (given[:count], given[count:])
    )
    shape = [sum(parts) for parts in zip(x.shape, before, after, strict=True)]
    for extent in shape:
        node.require(extent, f"the pads {before + after} remove more than all of {list(x.shape)}")
    if mode == "constant":
        value = node.attribute("value", 0) if fill is None or fill.size == 0 else node.scalar(fill, "value")
        return padded(node, x, before, after, value)

    def source(axis: int, index: Index) -> Index:
        if nonnegative(-before[axis]) and nonnegative(-after[axis]):
            return index - before[axis]
        # Negative pads crop first, and what is left is repeated.
        cut = maximum(-before[axis], 0)
        left = x.shape[axis] - cut - maximum(-after[axis], 0)
        node.require(left - 1, f"mode {mode!r} cannot pad an empty axis")
        return cut + _outside(mode, index - before[axis] - cut, left)

    return node.compute(shape, lambda i: x[tuple(source(axis, index) for axis, index in enumerate(i))])


@operator("Trilu", keeps_halves=True)
def triangle(node: Context, x: Tensor, k: Tensor | None = None) -> Tensor:
    require_rank(node, x, "input", 2)
    diagonal = value_of(0) if k is None else node.scalar(k, "k")

    def element(i: Shape) -> Expr:
        offset = value_of(i[-1] - i[-2])
        return select(offset >= diagonal if node.attribute("upper") else offset <= diagonal, x[i], const(0, x.dtype))

    return node.compute(x.shape, element)

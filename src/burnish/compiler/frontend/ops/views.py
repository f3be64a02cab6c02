"""Operators that only move elements. Each is index arithmetic, which later passes substitute into its readers."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from burnish.compiler.frontend.builder import SMALL_CONSTANT
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, divided, positive, require_rank
from burnish.compiler.frontend.ops.broadcast import at, broadcast_shape
from burnish.compiler.frontend.ops.sources import requested_shape
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.ir.expr import Expr, Operand, Tensor, combined, guard, inside, op, select, value_of
from burnish.compiler.ir.index import (
    Index,
    Shape,
    Symbolic,
    Var,
    ceil_div,
    flatten,
    maximum,
    minimum,
    nominal,
    product,
    unflatten,
)
from burnish.compiler.ir.node import find
from burnish.compiler.ir.stretching import members_of


def replaced(values: Shape, axis: int, *new: Index) -> Shape:
    """Return `values` with the entry at `axis` replaced by `new`, which may be any number of entries."""
    return (*values[:axis], *new, *values[axis + 1 :])


@lru_cache(maxsize=1 << 12)
def _index_before_reshape(i: Shape, new_shape: Shape, old_shape: Shape) -> Shape:
    return unflatten(flatten(i, new_shape), old_shape)


def reshaped(node: Context, x: Tensor, shape: Sequence[Index]) -> Tensor:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if x.role == "constant" and nominal(x.size) <= SMALL_CONSTANT and all(isinstance(n, int) for n in shape):
        # Every bias is reshaped, and numpy does that much sooner than folding a stage would.
        checked_shape = node.new_tensor(shape, x.dtype).shape
        return node.builder.constant(node.builder.constants[x].reshape(tuple(map(nominal, checked_shape))))
    return node.compute(shape, lambda i: x[_index_before_reshape(i, shape, x.shape)])


def transposed(node: Context, x: Tensor, order: Sequence[int]) -> Tensor:
    result = node.compute(
        [x.shape[axis] for axis in order], lambda i: x[tuple(i[order.index(a)] for a in range(x.rank))]
    )
    if x in node.builder.blocked:
        node.builder.blocked[result] = {order.index(axis): each for axis, each in node.builder.blocked[x].items()}
    return result


def padded(node: Context, x: Tensor, before: Sequence[Index], after: Sequence[Index], fill: Operand) -> Tensor:
    def element(i: Shape) -> Expr:
        source = tuple(index - start for index, start in zip(i, before, strict=True))
        value = x[source]
        for index, extent in reversed(list(zip(source, x.shape, strict=True))):
            if not (isinstance(index, Var) and index.extent == extent):  # an axis without padding needs no proof
                value = guard(inside(index, extent), value, fill)
        return value

    if all(amount == 0 for amount in (*before, *after)):
        return x
    return node.compute([sum(parts) for parts in zip(x.shape, before, after, strict=True)], element)


@operator("Reshape", keeps_halves=True)
def reshape(node: Context, x: Tensor, target: Tensor) -> Tensor:
    zero_copies = not node.attribute("allowzero")  # whether a 0 in the shape means the input's extent
    elements = node.elements(target, "shape")
    formulas = [node.formula(element, "shape") for element in elements]
    wanted = [extent for extent in formulas if extent is not None]
    if len(wanted) < len(formulas):
        return _reshaped_by_data(node, x, elements, zero_copies=zero_copies)
    cause = f"cannot reshape {list(x.shape)} to {wanted}"
    if wanted.count(-1) > 1 or (zero_copies and 0 in wanted[x.rank :]):
        node.fail(cause)
    shape = [x.shape[axis] if zero_copies and extent == 0 else extent for axis, extent in enumerate(wanted)]
    for axis, extent in enumerate(shape):
        if extent != -1:
            # If a free extent is 0 at run time, ONNX takes the input's instead, so that must then be 0 too.
            node.require(extent - (minimum(x.shape[axis], 1) if zero_copies and axis < x.rank else 0), cause)
    x = _narrowed(node, x, shape, cause)
    if -1 in shape:
        others = product(extent for extent in shape if extent != -1)
        if others == 0:
            node.fail(cause)
        shape[shape.index(-1)] = x.size // others
    node.require_equal(product(shape), x.size, cause)
    return reshaped(node, x, shape)


def _narrowed(node: Context, x: Tensor, target: Sequence[Index], cause: str) -> Tensor:
    """Where `x` has the broadcast of two extents and `target` only one of them, require the two to be equal.

    A model may add a mask to its activations, and reshape the sum to their shape. Only so does that stay a plain view.
    """
    named = find(Symbolic, *target)
    shape = list(x.shape)
    for axis, extent in enumerate(shape):
        parts = [part for part in named if members_of(part) < members_of(extent)]
        if parts and extent not in named:
            node.require_equal(extent, parts[-1], cause)
            shape[axis] = parts[-1]
    return x if tuple(shape) == x.shape else node.compute(shape, x.__getitem__)


def _reshaped_by_data(node: Context, x: Tensor, elements: Sequence[Expr], *, zero_copies: bool) -> Tensor:
    """Reshape `x` to a shape of which some elements come from data. The run resolves a 0 or a -1 among them."""
    given = list(elements)
    for axis, extent in enumerate(x.shape[: len(given) if zero_copies else 0]):
        given[axis] = select(op("eq", given[axis], 0), extent, given[axis])
    if value_of(-1) in given:  # then no other can be -1
        inferred = given.index(value_of(-1))
        others = [node.extent(value, "dimension") for value in given[:inferred] + given[inferred + 1 :]]
        shape = [*others[:inferred], x.size // product(others), *others[inferred:]]
    else:
        known = combined("mul", (op("abs", value) for value in given))
        missing = value_of(x.size) / op("max", known, 1)
        shape = [node.extent(select(op("eq", value, -1), missing, value), "dimension") for value in given]
    node.require_equal(product(shape), x.size, f"cannot reshape {list(x.shape)} to {shape}")
    return reshaped(node, x, shape)


@operator("Flatten", keeps_halves=True)
def flatten_at(node: Context, x: Tensor) -> Tensor:
    axis = x.rank if node.attribute("axis") == x.rank else node.axis(node.attribute("axis"), x.rank)
    return reshaped(node, x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze", keeps_halves=True)
def squeeze(node: Context, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = node.listed(axes, "axes")
    if not listed:
        listed = [axis for axis, extent in enumerate(x.shape) if extent == 1]
        for extent in x.shape:
            if extent != 1:
                node.require(
                    maximum(extent - 2, -extent), f"with no axes given, the rank would change if {extent} is 1"
                )
    squeezed = node.axes(listed, x.rank)
    for axis in squeezed:
        node.require_equal(x.shape[axis], 1, f"cannot squeeze axis {axis} of {list(x.shape)}")
    kept = [axis for axis in range(x.rank) if axis not in squeezed]
    return node.compute(
        [x.shape[axis] for axis in kept],
        lambda i: x[tuple(i[kept.index(axis)] if axis in kept else 0 for axis in range(x.rank))],
    )


@operator("Unsqueeze", keeps_halves=True)
def unsqueeze(node: Context, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = node.listed(axes, "axes")
    shape = list(x.shape)
    added = sorted(node.axes(listed, x.rank + len(listed)))
    for axis in added:
        shape.insert(axis, 1)
    return node.compute(shape, lambda i: x[tuple(index for axis, index in enumerate(i) if axis not in added)])


@operator("Transpose", keeps_halves=True)
def transpose(node: Context, x: Tensor) -> Tensor:
    order = node.attribute("perm", list(reversed(range(x.rank))))
    if sorted(order) != list(range(x.rank)):
        node.fail(f"perm {order} is not an order of {x.rank} axes")
    return transposed(node, x, order)


@operator("Expand", keeps_halves=True)
def expand(node: Context, x: Tensor, shape: Tensor) -> Tensor:
    return node.compute(broadcast_shape(node, x.shape, tuple(requested_shape(node, shape))), lambda i: at(x, i))


@operator("Tile", keeps_halves=True)
def tile(node: Context, x: Tensor, repeats: Tensor) -> Tensor:
    counts = requested_shape(node, repeats)
    if len(counts) != x.rank:
        node.fail(f"it has {len(counts)} repeats for an input of rank {x.rank}")
    shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
    return node.compute(shape, lambda i: x[tuple(index % extent for index, extent in zip(i, x.shape, strict=True))])


@operator("Split", keeps_halves=True)
def split(node: Context, x: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
    axis, count = node.axis(node.attribute("axis"), x.rank), len(node.wanted)
    extent = x.shape[axis]
    parts = node.attribute("split") if sizes is None else node.indices(sizes, "split")
    if not parts:
        share = ceil_div(extent, count)
        parts = [share] * (count - 1) + [extent - share * (count - 1) if node.opset >= 18 else share]
    cause = f"cannot split {extent} into {parts} for {count} outputs"
    if len(parts) != count or node.attribute("num_outputs", count) != count:
        node.fail(cause)
    node.require_equal(sum(parts), extent, cause)

    def part(start: Index, size: Index) -> Tensor:
        node.require(size, cause)
        return node.compute(replaced(x.shape, axis, size), lambda i: x[replaced(i, axis, i[axis] + start)])

    return list(map(part, accumulate(parts, initial=0), parts))


def _block_channel(node: Context, channel: Index, row: Index, column: Index, channels: Index) -> Index:
    """Return the input channel that DepthToSpace moves to `channel`, at `row` and `column` within a block."""
    size = node.attribute("blocksize")
    if choice(node, "mode", ("DCR", "CRD"), "DCR") == "DCR":
        return flatten((row, column, channel), (size, size, channels))
    return flatten((channel, row, column), (channels, size, size))


@operator("DepthToSpace", keeps_halves=True)
def depth_to_space(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 4, 4)
    size = positive(node, "blocksize")
    channels = divided(node, x.shape[1], size * size, "channels")
    return node.compute(
        (x.shape[0], channels, x.shape[2] * size, x.shape[3] * size),
        lambda i: x[i[0], _block_channel(node, i[1], i[2] % size, i[3] % size, channels), i[2] // size, i[3] // size],
    )


@operator("SpaceToDepth", keeps_halves=True)
def space_to_depth(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 4, 4)
    size, (batch, channels) = positive(node, "blocksize"), x.shape[:2]
    height, width = divided(node, x.shape[2], size, "rows"), divided(node, x.shape[3], size, "columns")

    def element(i: Shape) -> Expr:
        if choice(node, "mode", ("DCR", "CRD"), "DCR") == "DCR":
            row, column, channel = unflatten(i[1], (size, size, channels))
        else:
            channel, row, column = unflatten(i[1], (channels, size, size))
        return x[i[0], channel, i[2] * size + row, i[3] * size + column]

    return node.compute((batch, channels * size * size, height, width), element)

"""Scans and sorts, for operator definitions. The functions that they take get the index of an element of the input."""

from collections.abc import Callable

from burnish.compiler.frontend.context import Context, Element
from burnish.compiler.ir.expr import FALSE, TRUE, Expr, Tensor, value_of
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Index, Shape
from burnish.compiler.ir.scalars import INT64
from burnish.compiler.ir.sweeps import Argsort, PrefixScan, places


def _along(i: Shape, axis: int, index: Index) -> Shape:
    return (*i[:axis], index, *i[axis + 1 :])


def prefix_scan(
    node: Context, operation: str, shape: Shape, axis: int, term: Element, *, reverse: bool = False
) -> Tensor:
    """Define the tensor whose element `i` combines the terms along `axis` up to `i`, or with `reverse` down to `i`."""
    axes, i = axes_for(shape)
    place, _ = places(shape[axis])

    def at_step(step: Index) -> Shape:
        return _along(i, axis, shape[axis] - 1 - step if reverse else step)

    body = PrefixScan(i[axis], place, operation, term(at_step(place)))
    output = node.new_tensor(shape, body.dtype)
    return node.builder.add(output, [Stage(output, axes, at_step(i[axis]), body, "scan", (node.origin,))])


def argsort(
    node: Context,
    shape: Shape,
    axis: int,
    count: Index,
    *,
    key: Element = lambda _: value_of(0),
    wanted: Element = lambda _: TRUE,
    conflict: Callable[[Shape, Shape], Expr] = lambda _, __: FALSE,
) -> Tensor:
    """Find the first `count` wanted positions along `axis`, by rising integer `key`. Equal keys keep their order.

    Element `i` is passed over if `conflict(i, earlier)` holds for an earlier result. Missing results are NO_PLACE.
    """
    output = node.new_tensor(_along(shape, axis, count), INT64)
    axes, i = axes_for(output.shape)
    place, earlier = places(shape[axis])
    here = _along(i, axis, place)
    body = Argsort(i[axis], place, key(here), wanted(here), conflict(here, _along(i, axis, earlier)))
    return node.builder.add(output, [Stage(output, axes, i, body, "sort", (node.origin,))])

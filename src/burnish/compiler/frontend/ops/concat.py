"""Concat. As in onnxruntime, a part that has no slice along the axis need not match the others' extents.

Models rely on that for a list that starts out empty, and for the placeholder of a decoder's cache.
"""

from collections.abc import Sequence
from itertools import accumulate

from burnish.compiler.frontend.context import Context, Piece
from burnish.compiler.frontend.extents import total_extent
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.ir.expr import Tensor, select, value_of
from burnish.compiler.ir.index import Index, is_late, minimum, nonnegative
from burnish.compiler.ir.stretching import distance

MOST_SHAPES_SHOWN = 8


def require_joinable(node: Context, length: Index, extent: Index, shared: Index, cause: str) -> None:
    """Require a part's `extent` to be the `shared` one, unless its `length` along the joined axis is 0."""
    if nonnegative(length - 1):
        node.require_equal(shared, extent, cause)
    else:
        node.require(-minimum(length, distance(shared, extent)), f"{cause} ({extent} must equal {shared})")


def _shared_extent(node: Context, lengths: Sequence[Index], extents: Sequence[Index], cause: str) -> Index:
    """Require the parts' `extents` to be equal wherever their `lengths` along the joined axis are not 0."""

    def doubt(part: tuple[Index, Index]) -> tuple[bool, int, bool]:
        length, extent = part
        may_be_empty = not nonnegative(length - 1)
        return may_be_empty and is_late(extent), 0 if isinstance(extent, int) else extent.depth, may_be_empty

    if len(set(extents)) == 1:
        return extents[0]
    parts = list(zip(lengths, extents, strict=True))
    surest = min(parts, key=doubt)
    shared = surest[1]
    if doubt(surest)[0]:  # only the run knows which part has the true extent
        value = value_of(extents[0])
        for length, extent in reversed(parts):
            value = select(value_of(length) > 0, extent, value)
        shared = node.extent(value, "extent")
    for length, extent in parts:
        require_joinable(node, length, extent, shared, cause)
    return shared


def concatenated(node: Context, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Join `parts` along `axis`. Each is a stage of its own, so its producer can write straight into the result."""
    shapes = list(dict.fromkeys(str(list(part.shape)) for part in parts))
    cause = f"cannot join {' and '.join(shapes[:MOST_SHAPES_SHOWN])} along axis {axis}"
    if len({part.rank for part in parts}) > 1:
        node.fail(cause)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    lengths = [part.shape[axis] for part in parts]
    shape = tuple(
        total_extent(lengths) if number == axis else _shared_extent(node, lengths, extents, cause)
        for number, extents in enumerate(zip(*(part.shape for part in parts), strict=True))
    )

    def piece(part: Tensor, start: Index) -> Piece:
        extents = replaced(shape, axis, part.shape[axis])
        return Piece(extents, lambda i: replaced(i, axis, i[axis] + start), lambda i: part[i])

    return node.assemble(shape, list(map(piece, parts, accumulate(lengths, initial=0))))


@operator("Concat", keeps_halves=True)
def concat(node: Context, *parts: Tensor) -> Tensor:
    return concatenated(node, parts, node.axis(node.attribute("axis"), parts[0].rank))

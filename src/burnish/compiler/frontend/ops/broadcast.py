"""Numpy-style broadcasting.

An axis whose extent is known at compile time to be at most 1, as that of `x[:1]` is, is read at index 0. One that may
or may not be 1 is read with a stride that the run decides; see `ir/stretching.py`.
"""

from collections.abc import Callable
from functools import lru_cache

from burnish.compiler.frontend.context import Context
from burnish.compiler.ir.expr import Expr, Tensor
from burnish.compiler.ir.index import Index, Shape, Var, minimum, nonnegative, within
from burnish.compiler.ir.stretching import broadcast_extent, distance, may_stretch, stride_for


@lru_cache(maxsize=1 << 12)
def _is_short(extent: Index) -> bool:
    return nonnegative(1 - extent)


def _stretch(node: Context, extent: Index, wanted: Index, cause: str) -> Index:
    """Require `extent` to broadcast to `wanted`, and return the resulting extent in its simpler form."""
    if _is_short(extent):
        node.require(extent - minimum(wanted, 1), cause)  # an empty axis broadcasts only to an empty one
    elif may_stretch(extent, wanted):
        node.require(
            -minimum(distance(extent, wanted), distance(extent, 1)), f"{cause} ({extent} must be 1 or {wanted})"
        )
    else:
        return node.require_equal(extent, wanted, cause)
    return wanted


def _common_extent(node: Context, first: Index, second: Index, cause: str) -> Index:
    """Require two extents to broadcast, and return the result."""
    if 0 in (first, second):
        node.require(1 - first - second, cause)
        return 0
    if _is_short(second):
        return _stretch(node, second, first, cause)
    if _is_short(first) or not may_stretch(second, first):
        return _stretch(node, first, second, cause)
    if not may_stretch(first, second):
        return _stretch(node, second, first, cause)
    common = broadcast_extent((first, second))
    for extent in (first, second):
        _stretch(node, extent, common, cause)
    return common


def broadcast_shape(node: Context, *shapes: Shape) -> Shape:
    result: list[Index] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            other = result[axis]
            if extent in (1, other):
                continue
            if other == 1:
                result[axis] = extent
            elif _is_short(extent) and _is_short(other):
                result[axis] = minimum(extent, other)
            else:
                cause = f"the shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast"
                result[axis] = _common_extent(node, other, extent, cause)
    return tuple(result)


def require_broadcast(node: Context, tensor: Tensor, shape: Shape, what: str) -> None:
    """Require `tensor` to broadcast to exactly `shape`, which ONNX calls unidirectional broadcasting."""
    cause = f"its {what} of shape {list(tensor.shape)} does not broadcast to {list(shape)}"
    if tensor.rank > len(shape):
        node.fail(cause)
    for extent, wanted in zip(reversed(tensor.shape), reversed(shape), strict=False):
        if extent != 1:
            _stretch(node, extent, wanted, cause)


@lru_cache(maxsize=1 << 12)
def stretched(shape: Shape, i: Shape) -> Shape:
    """Return the index, within `shape`, of the element that broadcasting puts at `i`."""
    return tuple(map(_stretched_index, shape, i[len(i) - len(shape) :]))


def _stretched_index(extent: Index, index: Index) -> Index:
    if within(index, extent):
        return index
    if _is_short(extent):
        return 0
    if isinstance(index, Var):
        return index * stride_for(extent, index.extent) if may_stretch(extent, index.extent) else index
    return index if index == 0 or nonnegative(extent - 2) else minimum(index, extent - 1)


def at(tensor: Tensor, i: Shape) -> Expr:
    """Load the element of `tensor` that broadcasting puts at `i`."""
    return tensor[stretched(tensor.shape, i)]


def pointwise(node: Context, function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    """Apply `function` to the corresponding elements of `tensors`, which are broadcast together."""
    shape = broadcast_shape(node, *[tensor.shape for tensor in tensors])
    return node.compute(shape, lambda i: function(*[at(tensor, i) for tensor in tensors]))

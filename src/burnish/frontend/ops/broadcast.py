"""Numpy-style broadcasting.

Only a dimension that is known to be 1 is stretched. Two that may differ at run time are required to be equal.
"""

from collections.abc import Callable

from burnish.frontend.context import Context
from burnish.ir.expr import Expr, Tensor
from burnish.ir.index import Index, Shape


def broadcast_shape(node: Context, *shapes: Shape) -> Shape:
    result: list[Index] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                cause = f"the shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast"
                result[axis] = node.same(result[axis], extent, cause)
    return tuple(result)


def require_broadcast(node: Context, tensor: Tensor, shape: Shape, what: str) -> None:
    """`tensor` must stretch to `shape` without widening it."""
    cause = f"its {what} of shape {list(tensor.shape)} does not broadcast to {list(shape)}"
    if tensor.rank > len(shape):
        node.fail(cause)
    for extent, wanted in zip(reversed(tensor.shape), reversed(shape), strict=False):
        if extent != 1:
            node.same(extent, wanted, cause)


def stretched(shape: Shape, i: Shape) -> Shape:
    """The index within `shape` that broadcasting puts at `i`."""
    return tuple(0 if extent == 1 else index for extent, index in zip(shape, i[len(i) - len(shape) :], strict=True))


def at(tensor: Tensor, i: Shape) -> Expr:
    return tensor[stretched(tensor.shape, i)]


def pointwise(node: Context, function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    shape = broadcast_shape(node, *(tensor.shape for tensor in tensors))
    return node.compute(shape, lambda i: function(*(at(tensor, i) for tensor in tensors)))

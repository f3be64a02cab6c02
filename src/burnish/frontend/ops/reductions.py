"""Reductions over whole axes."""

from collections.abc import Callable, Sequence

from burnish.frontend.context import Context
from burnish.frontend.ops.arithmetic import in_floats
from burnish.frontend.ops.broadcast import pointwise
from burnish.frontend.ops.table import operator
from burnish.frontend.ops.views import reshaped
from burnish.ir.expr import Expr, Tensor, cast, op, value_of
from burnish.ir.index import Shape, product


def reduced(node: Context, operation: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The reduced axes stay, with extent 1."""
    axes = sorted(axes)

    def term(i: Shape, r: Shape) -> Expr:
        return x[tuple(r[axes.index(axis)] if axis in axes else index for axis, index in enumerate(i))]

    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return node.reduce(operation, shape, [x.shape[axis] for axis in axes], term)


def mean(node: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = node.divisor(cast(value_of(product(x.shape[axis] for axis in axes)), x.dtype))
    return pointwise(node, lambda total: total / count, reduced(node, "add", x, axes))


def _sum(
    before: Callable[[Expr], Expr] = lambda x: x, after: Callable[[Expr], Expr] = lambda x: x
) -> Callable[[Context, Tensor, Sequence[int]], Tensor]:
    return lambda node, x, axes: pointwise(node, after, reduced(node, "add", pointwise(node, before, x), axes))


_REDUCTIONS: dict[str, Callable[[Context, Tensor, Sequence[int]], Tensor]] = {
    "ReduceL1": _sum(lambda x: op("abs", x)),
    "ReduceL2": _sum(lambda x: x * x, lambda total: in_floats("sqrt", total)),
    "ReduceLogSum": _sum(after=lambda total: in_floats("log", total)),
    "ReduceMax": lambda node, x, axes: reduced(node, "max", x, axes),
    "ReduceMean": mean,
    "ReduceMin": lambda node, x, axes: reduced(node, "min", x, axes),
    "ReduceProd": lambda node, x, axes: reduced(node, "mul", x, axes),
    "ReduceSum": _sum(),
    "ReduceSumSquare": _sum(lambda x: x * x),
}


@operator(*_REDUCTIONS)
def reduction(node: Context, x: Tensor, axes: Tensor | None = None) -> Tensor:
    default = [] if node.attribute("noop_with_empty_axes") else range(x.rank)
    chosen = node.axes(node.listed(axes, "axes") or default, x.rank)
    result = _REDUCTIONS[node.origin.op_type](node, x, chosen)
    if node.attribute("keepdims"):
        return result
    return reshaped(node, result, [extent for axis, extent in enumerate(x.shape) if axis not in chosen])


@operator("GlobalAveragePool")
def global_average_pool(node: Context, x: Tensor) -> Tensor:
    return mean(node, x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(node: Context, x: Tensor) -> Tensor:
    return reduced(node, "max", x, range(2, x.rank))

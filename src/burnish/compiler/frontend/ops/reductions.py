"""Reductions over whole axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import positive
from burnish.compiler.frontend.ops.arithmetic import converted, real_function
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.ir.expr import Expr, Tensor, cast, op, select, value_of
from burnish.compiler.ir.index import Shape, maximum, product
from burnish.compiler.ir.scalars import FLOAT64, INT64


def reduced(node: Context, operation: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduce `x` over `axes`, which are kept with extent 1."""
    axes = sorted(axes)

    def term(i: Shape, r: Shape) -> Expr:
        return x[tuple(r[axes.index(axis)] if axis in axes else index for axis, index in enumerate(i))]

    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return node.reduce(operation, shape, [x.shape[axis] for axis in axes], term)


def mean(node: Context, x: Tensor, axes: Sequence[int], least_count: int = 0) -> Tensor:
    wide = x.dtype if x.dtype.kind == "f" or x.dtype.itemsize == 8 else INT64  # the mean fits even if the sum does not
    count = node.divisor(cast(value_of(maximum(product(x.shape[axis] for axis in axes), least_count)), wide))
    total = reduced(node, "add", x if wide == x.dtype else pointwise(node, lambda x: cast(x, wide), x), axes)
    return pointwise(node, lambda total: cast(total / count, x.dtype), total)


def _sum(
    before: Callable[[Expr], Expr] = lambda x: x, after: Callable[[Expr], Expr] = lambda x: x
) -> Callable[[Context, Tensor, Sequence[int]], Tensor]:
    """Make a reduction that applies `before` to each element, adds them up, and applies `after` to the sum."""
    return lambda node, x, axes: pointwise(node, after, reduced(node, "add", pointwise(node, before, x), axes))


def _log_sum_exp(node: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    real = x if x.dtype.kind == "f" else converted(node, x, FLOAT64)
    # Shifting by an infinite maximum would give NaN where the answer is that infinity.
    top = pointwise(node, lambda top: select(op("abs", top) < math.inf, top, 0), reduced(node, "larger", real, axes))
    total = reduced(node, "add", pointwise(node, lambda x, top: op("exp", x - top), real, top), axes)
    return pointwise(node, lambda total, top: cast(op("log", total) + top, x.dtype), total, top)


def lp_norm(node: Context, x: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute the p-norm for the node's attribute `p`. `total` sums a tensor over the elements of each norm."""
    p = positive(node, "p")
    sums = total(pointwise(node, lambda x: x * x if p == 2 else _raised(op("abs", x), p), x))
    return pointwise(node, lambda total: _raised(total, 1 / p), sums)


def _raised(x: Expr, exponent: float) -> Expr:
    if exponent == 1:
        return x
    return op("sqrt", x) if exponent == 0.5 else op("pow", x, exponent)


_REDUCTIONS: dict[str, Callable[[Context, Tensor, Sequence[int]], Tensor]] = {
    "ReduceL1": _sum(lambda x: op("abs", x)),
    "ReduceL2": _sum(lambda x: x * x, lambda total: real_function("sqrt", total)),
    "ReduceLogSum": _sum(after=lambda total: real_function("log", total)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda node, x, axes: reduced(node, "max", x, axes),
    # ONNX leaves the mean of nothing undefined. onnxruntime gives 0, and PyTorch's export of EmbeddingBag needs that.
    "ReduceMean": partial(mean, least_count=1),
    "ReduceMin": lambda node, x, axes: reduced(node, "min", x, axes),
    "ReduceProd": lambda node, x, axes: reduced(node, "mul", x, axes),
    "ReduceSum": _sum(),
    "ReduceSumSquare": _sum(lambda x: x * x),
}


@operator(*_REDUCTIONS)
def reduction(node: Context, x: Tensor, axes: Tensor | None = None) -> Tensor:
    default = [] if node.attribute("noop_with_empty_axes") else range(x.rank)
    chosen = node.axes(node.listed(axes, "axes") or default, x.rank)
    return without_axes(node, _REDUCTIONS[node.origin.op_type](node, x, chosen), chosen)


def without_axes(node: Context, result: Tensor, axes: Sequence[int]) -> Tensor:
    """Drop the reduced axes, unless the node has `keepdims`."""
    if node.attribute("keepdims"):
        return result
    return reshaped(node, result, [extent for axis, extent in enumerate(result.shape) if axis not in axes])


@operator("GlobalAveragePool")
def global_average_pool(node: Context, x: Tensor) -> Tensor:
    return mean(node, x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(node: Context, x: Tensor) -> Tensor:
    return reduced(node, "max", x, range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(node: Context, x: Tensor) -> Tensor:
    return lp_norm(node, x, lambda powers: reduced(node, "add", powers, range(2, x.rank)))

"""Softmax and the normalisations, written as the maps and reductions that fusion turns into one row kernel."""

from collections.abc import Sequence

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, divided, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.compiler.frontend.ops.reductions import lp_norm, mean, reduced
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import padded, replaced, reshaped
from burnish.compiler.ir.expr import Tensor, cast, op, select
from burnish.compiler.ir.scalars import FLOAT32


def softmax_axes(node: Context, x: Tensor) -> Sequence[int]:
    """Return the axes to normalise over. Before opset 13, those are the node's axis and all that follow it."""
    axis = node.axis(node.attribute("axis"), x.rank)
    return [axis] if node.opset >= 13 else range(axis, x.rank)


@operator("Softmax", "LogSoftmax")
def softmax(node: Context, x: Tensor) -> Tensor:
    axes = softmax_axes(node, x)
    # "larger" is a faster maximum that may drop a NaN. The NaN still reaches every output through the sum.
    shifted = pointwise(node, lambda x, top: x - top, x, reduced(node, "larger", x, axes))
    powers = pointwise(node, lambda x: op("exp", x), shifted)
    if node.origin.op_type == "Softmax":
        return pointwise(node, lambda power, total: power * (1 / total), powers, reduced(node, "add", powers, axes))
    # Each maximum adds exactly 1 to the sum. They are counted separately, or the small terms would be rounded away.
    ones = reduced(node, "add", pointwise(node, lambda x: cast(op("eq", x, 0), x.dtype), shifted), axes)
    rest = reduced(
        node, "add", pointwise(node, lambda x, power: select(op("eq", x, 0), 0, power), shifted, powers), axes
    )
    logarithm = pointwise(node, lambda ones, rest: op("log1p", ones - 1 + rest), ones, rest)
    return pointwise(node, lambda x, logarithm: x - logarithm, shifted, logarithm)


def _standardised(node: Context, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return x scaled to mean 0 and variance 1 over `axes`, the mean, and 1 / standard deviation.

    The variance is computed from x - mean, since E[x^2] - E[x]^2 loses all precision when the mean is large. That
    difference is no tensor of its own, or a norm that does not become one kernel would store it.
    """
    average = mean(node, x, axes)
    variance = mean(node, pointwise(node, lambda x, average: (x - average) * (x - average), x, average), axes)
    inverse = pointwise(node, lambda variance: 1 / op("sqrt", variance + node.attribute("epsilon")), variance)
    return pointwise(node, lambda x, average, inverse: (x - average) * inverse, x, average, inverse), average, inverse


def _affine(node: Context, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    require_broadcast(node, scale, x.shape, "scale")
    x = pointwise(node, lambda x, scale: x * cast(scale, x.dtype), x, scale)
    if bias is None:
        return x
    require_broadcast(node, bias, x.shape, "bias")
    return pointwise(node, lambda x, bias: x + cast(bias, x.dtype), x, bias)


def per_channel(node: Context, vector: Tensor, x: Tensor, what: str) -> Tensor:
    """Reshape `vector` so that it broadcasts along the channel axis of `x`."""
    cause = f"its {what} of shape {list(vector.shape)} does not match the channels of {list(x.shape)}"
    if vector.rank != 1 or x.rank < 2:
        node.fail(cause)
    node.require_equal(vector.shape[0], x.shape[1], cause)
    return reshaped(node, vector, vector.shape + (1,) * (x.rank - 2))


@operator("LayerNormalization")
def layer_normalization(node: Context, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    result, *statistics = _standardised(node, x, range(node.axis(node.attribute("axis"), x.rank), x.rank))
    return [_affine(node, result, scale, bias), *(converted(node, s, FLOAT32) for s in statistics)]


@operator("InstanceNormalization")
def instance_normalization(node: Context, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    scale, bias = per_channel(node, scale, x, "scale"), per_channel(node, bias, x, "bias")
    return _affine(node, _standardised(node, x, range(2, x.rank))[0], scale, bias)


@operator("RMSNormalization")
def rms_normalization(node: Context, x: Tensor, scale: Tensor) -> Tensor:
    axes = range(node.axis(node.attribute("axis"), x.rank), x.rank)
    power = mean(node, pointwise(node, lambda x: x * x, x), axes)
    inverse = pointwise(node, lambda power: 1 / op("sqrt", power + node.attribute("epsilon")), power)
    return _affine(node, pointwise(node, lambda x, inverse: cast(x * inverse, scale.dtype), x, inverse), scale, None)


@operator("GroupNormalization")
def group_normalization(node: Context, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    require_rank(node, x, "input", 2)
    groups = positive(node, "num_groups")
    grouped = reshaped(node, x, replaced(x.shape, 1, groups, divided(node, x.shape[1], groups, "channels")))
    result = _standardised(node, grouped, range(2, grouped.rank))[0]
    if node.opset >= 21:  # before, there was one scale for each group
        result = reshaped(node, result, x.shape)
    scale, bias = per_channel(node, scale, result, "scale"), per_channel(node, bias, result, "bias")
    return reshaped(node, _affine(node, result, scale, bias), x.shape)


@operator("BatchNormalization")
def batch_normalization(node: Context, x: Tensor, *parameters: Tensor) -> list[Tensor]:
    if x.rank == 1:  # a single channel
        result, *rest = batch_normalization(node, reshaped(node, x, (*x.shape, 1)), *parameters)
        return [reshaped(node, result, x.shape), *rest]
    spatial = node.attribute("spatial", 1)

    def aligned(parameter: Tensor, what: str) -> Tensor:
        if spatial:
            parameter = per_channel(node, parameter, x, what)
        else:
            require_shape(node, parameter, what, x.shape[1:])
        return converted(node, parameter, x.dtype)

    scale, bias, average, variance = map(aligned, parameters, ("scale", "bias", "mean", "variance"))
    running = []
    if node.attribute("training_mode", any(node.wanted[1:])):
        axes = [0, *range(2, x.rank)] if spatial else [0]
        average = mean(node, x, axes)
        variance = mean(node, pointwise(node, lambda x, average: (x - average) * (x - average), x, average), axes)
        running = [_running(node, old, new) for old, new in zip(parameters[2:], (average, variance), strict=True)]
    factor = pointwise(node, lambda s, v: s / op("sqrt", v + node.attribute("epsilon")), scale, variance)
    return [_affine(node, pointwise(node, lambda x, average: x - average, x, average), factor, bias), *running]


def _running(node: Context, old: Tensor, new: Tensor) -> Tensor:
    """Update a running statistic of BatchNormalization in training mode."""
    momentum, new = node.attribute("momentum"), reshaped(node, new, old.shape)
    return pointwise(node, lambda old, new: old * momentum + cast(new, old.dtype) * (1 - momentum), old, new)


@operator("LpNormalization")
def lp_normalization(node: Context, x: Tensor) -> Tensor:
    choice(node, "p", (1, 2))
    norm = lp_norm(node, x, lambda powers: reduced(node, "add", powers, [node.axis(node.attribute("axis"), x.rank)]))
    return pointwise(node, lambda x, norm: select(op("eq", norm, 0), 0, x / norm), x, norm)


@operator("LRN")
def local_response_normalization(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 2)
    size, zeros = positive(node, "size"), (0,) * x.rank
    alpha, beta, bias = map(node.attribute, ("alpha", "beta", "bias"))
    squares = pointwise(node, lambda x: x * x, x)
    squares = padded(node, squares, replaced(zeros, 1, (size - 1) // 2), replaced(zeros, 1, size // 2), 0)
    total = node.reduce("add", x.shape, [size], lambda i, r: squares[replaced(i, 1, i[1] + r[0])])
    return pointwise(node, lambda x, total: x / op("pow", bias + alpha / size * total, beta), x, total)

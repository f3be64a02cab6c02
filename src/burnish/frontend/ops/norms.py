"""Softmax and the normalisations, spelt as the maps and reductions that fusion turns into one row kernel."""

from collections.abc import Sequence

from burnish.frontend.context import Context
from burnish.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.frontend.ops.reductions import mean, reduced
from burnish.frontend.ops.table import operator
from burnish.frontend.ops.views import reshaped
from burnish.ir.expr import Tensor, cast, op
from burnish.ir.scalars import FLOAT32


@operator("Softmax", "LogSoftmax")
def softmax(node: Context, x: Tensor) -> Tensor:
    axis = node.axis(node.attribute("axis"), x.rank)
    axes = [axis] if node.opset >= 13 else range(axis, x.rank)
    # A NaN that the maximum loses still reaches every output through the sum.
    shifted = pointwise(node, lambda x, top: x - top, x, reduced(node, "larger", x, axes))
    powers = pointwise(node, lambda x: op("exp", x), shifted)
    total = reduced(node, "add", powers, axes)
    if node.origin.op_type == "LogSoftmax":
        return pointwise(node, lambda x, total: x - op("log", total), shifted, total)
    return pointwise(node, lambda power, total: power * (1 / total), powers, total)


def _standardised(node: Context, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and 1 / deviation. The variance is taken about the mean, which may dwarf it."""
    average = mean(node, x, axes)
    centred = pointwise(node, lambda x, average: x - average, x, average)
    variance = mean(node, pointwise(node, lambda x: x * x, centred), axes)
    inverse = pointwise(node, lambda variance: 1 / op("sqrt", variance + node.attribute("epsilon")), variance)
    return pointwise(node, lambda x, inverse: x * inverse, centred, inverse), average, inverse


def _affine(node: Context, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    require_broadcast(node, scale, x.shape, "scale")
    x = pointwise(node, lambda x, scale: x * cast(scale, x.dtype), x, scale)
    if bias is None:
        return x
    require_broadcast(node, bias, x.shape, "bias")
    return pointwise(node, lambda x, bias: x + cast(bias, x.dtype), x, bias)


def per_channel(node: Context, vector: Tensor, x: Tensor, what: str) -> Tensor:
    """`vector`, shaped to broadcast along the channels of `x`."""
    cause = f"its {what} of shape {list(vector.shape)} does not match the channels of {list(x.shape)}"
    if vector.rank != 1 or x.rank < 2:
        node.fail(cause)
    node.same(vector.shape[0], x.shape[1], cause)
    return reshaped(node, vector, vector.shape + (1,) * (x.rank - 2))


@operator("LayerNormalization")
def layer_normalization(node: Context, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    result, *statistics = _standardised(node, x, range(node.axis(node.attribute("axis"), x.rank), x.rank))
    return [_affine(node, result, scale, bias), *(pointwise(node, lambda s: cast(s, FLOAT32), s) for s in statistics)]


@operator("InstanceNormalization")
def instance_normalization(node: Context, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    scale, bias = per_channel(node, scale, x, "scale"), per_channel(node, bias, x, "bias")
    return _affine(node, _standardised(node, x, range(2, x.rank))[0], scale, bias)


@operator("BatchNormalization")
def batch_normalization(node: Context, x: Tensor, *parameters: Tensor) -> Tensor:
    if node.attribute("training_mode") or not node.attribute("spatial", 1):
        node.fail("it is in training mode or has spatial=0", "export the model in evaluation mode")
    names = ("scale", "bias", "mean", "variance")
    scale, bias, average, variance = (
        pointwise(node, lambda p: cast(p, x.dtype), per_channel(node, parameter, x, name))
        for parameter, name in zip(parameters, names, strict=True)
    )
    factor = pointwise(node, lambda s, v: s / op("sqrt", v + node.attribute("epsilon")), scale, variance)
    return _affine(node, pointwise(node, lambda x, average: x - average, x, average), factor, bias)

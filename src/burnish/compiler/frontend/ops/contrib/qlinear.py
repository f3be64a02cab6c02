"""The com.microsoft operators of statically quantised models, whose every tensor has a constant scale.

QGemm and QLinearConv are exact integer contractions. The others dequantise, apply the standard operator, and quantise.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops import quantised, scales
from burnish.compiler.frontend.ops.arguments import require_rank
from burnish.compiler.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.compiler.frontend.ops.contrib.declarations import CONVOLUTION, WINDOW, contrib, standard
from burnish.compiler.frontend.ops.contrib.layouts import channels_first, channels_last, in_node_layout
from burnish.compiler.frontend.ops.views import reshaped, transposed
from burnish.compiler.ir.expr import Tensor, const

_UNARY = "X:T X_scale:f X_zero_point:T? Y_scale:f Y_zero_point:T?"
_BINARY = "A:T A_scale:f A_zero_point:T? B:T B_scale:f B_zero_point:T? C_scale:f C_zero_point:T?"


def required_scalar(node: Context, parameter: Tensor, what: str) -> Tensor:
    node.scalar(parameter, what)
    return reshaped(node, parameter, ())


def dequantised(node: Context, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return quantised.dequantise(
        node, x, required_scalar(node, scale, "scale"), zero and required_scalar(node, zero, "zero point")
    )


def _through_floats(node: Context, op_type: str, inputs: Sequence[Any], *plain: Tensor) -> Tensor:
    """Dequantise the operands, apply a standard operator to `plain` and them, and quantise its result.

    `inputs` are a tensor, a scale and a zero point for each operand, then the result's scale and zero point.
    """
    *operands, scale, zero = inputs
    reals = [dequantised(node, *operands[start : start + 3]) for start in range(0, len(operands), 3)]
    result = standard(node, op_type, *plain, *reals)
    zero = (
        required_scalar(node, zero, "zero point") if zero else node.compute((), lambda _: const(0, operands[0].dtype))
    )
    return quantised.quantise(node, result, required_scalar(node, scale, "scale"), zero)


def _pooled(node: Context, op_type: str, x: Tensor, parameters: Sequence[Tensor | None]) -> Tensor:
    return in_node_layout(node, lambda x: _through_floats(node, op_type, [x, *parameters]), x)


def _concat_signature(count: int) -> str:
    parts = (f"X{n}:T X{n}_scale:f X{n}_zero_point:T" for n in range(max(count // 3, 1)))
    return f"Y_scale:f Y_zero_point:T {' '.join(parts)}"


contrib("QuantizeLinear", "x:H y_scale:H y_zero_point:W?", axis=1)(quantised.quantise)
contrib("DequantizeLinear", "x:X x_scale:H x_zero_point:X?", axis=1)(quantised.dequantise)


@contrib("QLinearAdd", _BINARY)
@contrib("QLinearMul", _BINARY)
@contrib("QLinearSigmoid", _UNARY)
@contrib("QLinearLeakyRelu", _UNARY, alpha=0.01)
def elementwise(node: Context, *inputs: Tensor | None) -> Tensor:
    return _through_floats(node, node.origin.op_type.rpartition("QLinear")[2], inputs)


@contrib("QLinearSoftmax", _UNARY.removesuffix("?"), axis=-1, opset=int)
def softmax(node: Context, *inputs: Tensor | None) -> Tensor:
    return _through_floats(replace(node, opset=node.attribute("opset")), "Softmax", inputs)


@contrib(
    "QLinearWhere", "condition:b X:T x_scale:f x_zero_point:T Y:T y_scale:f y_zero_point:T z_scale:f z_zero_point:T"
)
def where(node: Context, condition: Tensor, *inputs: Tensor) -> Tensor:
    return _through_floats(node, "Where", inputs, condition)


@contrib("QLinearConcat", _concat_signature, axis=int)
def concat(node: Context, scale: Tensor, zero: Tensor, *parts: Tensor) -> Tensor:
    return _through_floats(node, "Concat", [*parts, scale, zero])


@contrib("QLinearGlobalAveragePool", _UNARY.replace("?", ""), channels_last=0)
def global_average_pool(node: Context, x: Tensor, *parameters: Tensor) -> Tensor:
    return _pooled(node, "GlobalAveragePool", x, parameters)


@contrib(
    "QLinearAveragePool", _UNARY, **WINDOW, kernel_shape=list[int], ceil_mode=0, count_include_pad=0, channels_last=0
)
def average_pool(node: Context, x: Tensor, *parameters: Tensor | None) -> Tensor:
    return _pooled(node, "AveragePool", x, parameters)


@contrib("NhwcMaxPool", "x:T", **WINDOW, kernel_shape=list[int], ceil_mode=0)
def max_pool(node: Context, x: Tensor) -> Tensor:
    return channels_last(node, standard(node, "MaxPool", channels_first(node, x)))


@contrib(
    "QLinearConv",
    "x:T x_scale:f x_zero_point:T w:U w_scale:f w_zero_point:U y_scale:f y_zero_point:V B:i?",
    **CONVOLUTION,
    channels_last=0,
)
def conv(node: Context, x: Tensor, *others: Tensor | None) -> Tensor:
    return in_node_layout(node, lambda x: standard(node, "QLinearConv", x, *others), x)


@contrib(
    "QGemm",
    "A:T a_scale:f a_zero_point:T B:U b_scale:f b_zero_point:U C:i? y_scale:f? y_zero_point:V?",
    alpha=1.0,
    transA=0,
    transB=0,
)
def gemm(node: Context, *inputs: Any) -> Tensor:
    """The bias C is added to the int32 sums. Without an output scale and zero point, the result is float."""
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = inputs
    require_rank(node, a, "A", 2, 2)
    require_rank(node, b, "B", 2, 2)
    if (y_scale is None) != (y_zero is None):
        node.fail("it needs both y_scale and y_zero_point, or neither")
    a, b = (transposed(node, x, [1, 0]) if node.attribute(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    b_scale, b_zero = (
        scales.broadcast_parameter(node, x, b, 1, what) for x, what in ((b_scale, "scale"), (b_zero, "zero point"))
    )
    sums = quantised.integer_matmul(node, a, b, required_scalar(node, a_zero, "a_zero_point"), b_zero)
    if c is not None:
        require_broadcast(node, c, sums.shape, "C")
        sums = pointwise(node, lambda total, c: total + c, sums, c)
    factor = node.scalar(a_scale, "a_scale") * node.attribute("alpha")
    scale = pointwise(node, lambda b_scale: factor * b_scale, b_scale)
    if y_scale is None:
        return scales.rescaled(node, sums, scale)
    return quantised.requantised(node, sums, scale, y_scale, y_zero)

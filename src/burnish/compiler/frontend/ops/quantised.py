"""Quantised operators. Their products are summed exactly, in int32."""

from collections.abc import Callable

from onnx import TensorProto

from burnish.compiler.frontend.builder import Quantised
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops import products, windows
from burnish.compiler.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.compiler.frontend.ops.integers import centred, in_bytes, with_sign_flipped
from burnish.compiler.frontend.ops.narrow import note_dequantised
from burnish.compiler.frontend.ops.norms import per_channel
from burnish.compiler.frontend.ops.reductions import reduced
from burnish.compiler.frontend.ops.scales import broadcast_parameter, rescaled, scale_product
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.frontend.tensors import constant_type, element_type
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, select
from burnish.compiler.ir.scalars import FLOAT32, FOUR_BIT, HALVES, INT8, UINT8, DType, highest, lowest


def _saturated(value: Expr, zero: Expr, dtype: DType) -> Expr:
    """Round, add the zero point and clamp to `dtype`. NaN becomes the lowest value, as in onnxruntime."""
    shifted = op("round", value) + cast(zero, value.dtype)
    return cast(op("min", op("larger", shifted, lowest(dtype)), highest(dtype)), zero.dtype)


@operator("QuantizeLinear", keeps_halves=True)
def quantise(node: Context, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    where, axis = str(node.origin), node.attribute("axis", 1)
    dtype = constant_type(node.attribute("output_dtype") or TensorProto.UINT8, where) if zero is None else zero.dtype
    code = node.attribute("precision")
    precision = element_type(code, where) if code else scale.dtype
    if dtype not in FOUR_BIT and (dtype.kind not in "iu" or dtype.itemsize > 2):
        node.fail(f"it cannot quantise to {dtype}")
    if zero is None:
        zero = in_bytes(node, node.compute((), lambda _: const(0, dtype)))
    else:
        zero = broadcast_parameter(node, in_bytes(node, zero), x, axis, "zero point")

    def as_precise(value: Expr) -> Expr:
        """Round to the node's precision, and widen to float32 again for the arithmetic."""
        return cast(cast(value, precision) if precision in HALVES else value, FLOAT32)

    def element(x: Expr, scale: Expr, zero: Expr) -> Expr:
        return _saturated(
            as_precise(as_precise(x) / as_precise(scale)), zero, dtype if dtype in FOUR_BIT else zero.dtype
        )

    scale = broadcast_parameter(node, scale, x, axis, "scale")
    if dtype in FOUR_BIT:
        result = node.new_tensor(x.shape, dtype)
        node.builder.bytes[result] = pointwise(node, element, x, scale, zero)
        return result
    if dtype != INT8 or x.role == "constant":
        return pointwise(node, element, x, scale, zero)
    # Products need unsigned activations. So those are what is stored, unless something else reads the signed ones.
    unsigned = pointwise(node, element, x, scale, pointwise(node, with_sign_flipped, zero))
    signed = pointwise(node, with_sign_flipped, unsigned)
    node.builder.unsigned[signed] = unsigned
    return signed


@operator("DequantizeLinear", keeps_halves=True)
def dequantise(node: Context, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    axis = node.attribute("axis", 1)
    code = node.attribute("output_dtype")
    dtype = element_type(code, str(node.origin)) if code else scale.dtype
    bits, x, zero = 4 if x.dtype in FOUR_BIT else 8, in_bytes(node, x), zero and in_bytes(node, zero)
    parameters = zero, scale
    zero = zero and broadcast_parameter(node, zero, x, axis, "zero point")
    values = centred(node, x, zero)
    scale = broadcast_parameter(node, scale, x, axis, "scale")
    result = pointwise(node, lambda x, scale: cast(cast(x, FLOAT32) * cast(scale, FLOAT32), dtype), values, scale)
    if x.dtype.itemsize == 1 and dtype == FLOAT32 and not node.attribute("block_size"):
        node.builder.quantised[result] = Quantised(x, zero, scale)
    note_dequantised(node, result, x, *parameters, bits)
    return result


@operator("DynamicQuantizeLinear")
def quantise_dynamically(node: Context, x: Tensor) -> list[Tensor]:
    def magnitude(sign: Callable[[Expr], Expr]) -> Tensor:
        """Return max(0, sign(x)) over all of `x`. Each row is reduced first, so that threads can share the work."""
        rows = reduced(node, "larger", pointwise(node, sign, x), range(x.rank)[-1:])
        whole = reshaped(node, reduced(node, "larger", rows, range(x.rank)), ())
        return pointwise(node, lambda value: op("larger", value, 0), whole)

    above, below = magnitude(lambda x: x), magnitude(lambda x: -x)
    scale = pointwise(node, lambda above, below: select(above + below > 0, (above + below) / 255, 1), above, below)
    zero = pointwise(node, lambda below, scale: _saturated(below / scale, const(0, UINT8), UINT8), below, scale)
    return [pointwise(node, lambda x, scale, zero: _saturated(x / scale, zero, UINT8), x, scale, zero), scale, zero]


def _by_row(node: Context, parameter: Tensor) -> Tensor:
    """Shape a scale or zero point of a product's first operand to broadcast. A vector has one value for each row."""
    if parameter.size == 1:
        return reshaped(node, parameter, ())
    return reshaped(node, parameter, (*parameter.shape, 1)) if parameter.rank == 1 else parameter


def _scalar_if_single(node: Context, parameter: Tensor) -> Tensor:
    return reshaped(node, parameter, ()) if parameter.size == 1 else parameter


@operator("MatMulInteger")
def integer_matmul(
    node: Context, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero, b_zero = a_zero and _by_row(node, a_zero), b_zero and _scalar_if_single(node, b_zero)
    return products.integer_matmul(node, a, a_zero, b, b_zero)


def requantised(node: Context, sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """Convert the int32 `sums` of a product, whose unit is `scale`, to the output's scale and zero point."""
    require_broadcast(node, scale, sums.shape, "scale")
    divisor, zero = node.scalar(y_scale, "y_scale"), node.scalar(y_zero, "y_zero_point")
    ratios = rescaled(node, sums, pointwise(node, lambda scale: scale / divisor, scale))
    return pointwise(node, lambda ratio: _saturated(ratio, zero, zero.dtype), ratios)


@operator("QLinearMatMul")
def linear_matmul(node: Context, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    scale = scale_product(node, _by_row(node, a_scale), _scalar_if_single(node, b_scale))
    return requantised(node, integer_matmul(node, a, b, a_zero, b_zero), scale, y_scale, y_zero)


@operator("ConvInteger")
def integer_conv(
    node: Context, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    if x_zero is not None and x_zero.size != 1:
        node.fail("its x_zero_point must be a single value")
    w_zero = w_zero and broadcast_parameter(node, w_zero, w, 0, "w_zero_point")
    return windows.integer_conv(node, x, x_zero and _scalar_if_single(node, x_zero), w, w_zero)


@operator("QLinearConv")
def linear_conv(node: Context, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = integer_conv(node, x, w, x_zero, w_zero)
    if bias and bias[0] is not None:
        sums = pointwise(node, lambda total, bias: total + bias, sums, per_channel(node, bias[0], sums, "bias"))
    factor = node.scalar(x_scale, "x_scale")
    scale = pointwise(node, lambda w_scale: factor * w_scale, broadcast_parameter(node, w_scale, sums, 1, "w_scale"))
    return requantised(node, sums, scale, y_scale, y_zero)

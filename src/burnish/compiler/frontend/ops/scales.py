"""Scales of quantised tensors, and the recovery of integer operands from DequantizeLinear nodes (the QDQ form)."""

from burnish.compiler.frontend.builder import Quantised
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.ir.expr import Tensor, cast
from burnish.compiler.ir.index import Index, ceil_div, nonnegative
from burnish.compiler.ir.scalars import FLOAT32

LONGEST_EXACT_SUM = (2**31 - 1) // 255**2  # the most products of 8-bit differences that an int32 can always sum


def broadcast_parameter(node: Context, parameter: Tensor, x: Tensor, axis: int, what: str) -> Tensor:
    """Shape a per-tensor, per-axis or blocked scale or zero point so that it broadcasts to `x`."""
    block = node.attribute("block_size", 0)
    if parameter.size == 1 and not block:
        return reshaped(node, parameter, ())
    axis = node.axis(axis, x.rank)
    cause = f"its {what} of shape {list(parameter.shape)} does not fit axis {axis} of {list(x.shape)}"
    wanted = replaced(x.shape, axis, ceil_div(x.shape[axis], block)) if block > 0 else x.shape[axis : axis + 1]
    if parameter.rank != len(wanted):
        node.fail(cause)
    for extent, other in zip(parameter.shape, wanted, strict=True):
        node.require_equal(extent, other, cause)
    if block > 0:
        return node.compute(x.shape, lambda i: parameter[replaced(i, axis, i[axis] // block)])
    return reshaped(node, parameter, wanted + (1,) * (x.rank - 1 - axis))


def rescaled(node: Context, sums: Tensor, scale: Tensor) -> Tensor:
    return pointwise(node, lambda total, scale: cast(total, FLOAT32) * scale, sums, scale)


def scale_product(node: Context, a: Tensor, b: Tensor) -> Tensor:
    return pointwise(node, lambda a, b: cast(a, FLOAT32) * cast(b, FLOAT32), a, b)


def integer_operands(
    node: Context, x: Tensor, w: Tensor, axis: int, terms: Index
) -> tuple[Quantised, Quantised, Tensor] | None:
    """If both operands of a product are dequantised, return their integers and the scales of the integer sums.

    `x` must have a single scale, and `w` either a single one or one for each slice along its output `axis`. The sums of
    `terms` products must fit an int32.
    """
    known = node.builder.quantised
    if x not in known or w not in known or not nonnegative(LONGEST_EXACT_SUM - terms):
        return None
    x_scale, w_scale = known[x].scale, known[w].scale
    if x_scale.rank or w_scale.rank not in (0, w.rank - axis):
        return None
    return known[x], known[w], scale_product(node, x_scale, reshaped(node, w_scale, w_scale.shape[:1]))

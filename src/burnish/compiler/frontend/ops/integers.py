"""Products of 8-bit tensors with zero points, in the form that CPUs have instructions for: uint8 times int8.

The zero points move out of the sum. All of it is exact, since int32 arithmetic wraps around.

    sum (a - za) * (b - zb)  =  sum a * b  -  za * sum (b - zb)  -  zb * sum a
"""

from collections.abc import Callable

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.compiler.frontend.ops.reductions import reduced
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op
from burnish.compiler.ir.scalars import FOUR_BIT, INT8, INT16, INT32, UINT8, DType

SIGN_BIT = 128


def with_sign_flipped(value: Expr) -> Expr:
    """Turn a uint8 into the int8 that is 128 less, or back."""
    return cast(op("xor", cast(value, UINT8), SIGN_BIT), INT8 if value.dtype == UINT8 else UINT8)


def in_bytes(node: Context, x: Tensor) -> Tensor:
    """Return a 4-bit tensor as int8 or uint8, and any other as it is."""
    if x.dtype not in FOUR_BIT:
        return x
    if x not in node.builder.bytes:
        node.builder.bytes[x] = node.compute(x.shape, lambda i: cast(x[i], INT8 if x.dtype == FOUR_BIT[0] else UINT8))
    return node.builder.bytes[x]


def stored_as(node: Context, x: Tensor, zero: Tensor | None, dtype: DType) -> tuple[Tensor, Tensor]:
    """Return an 8-bit tensor and its zero point in `dtype`, with the same differences between them."""
    if zero is None:
        zero = node.compute((), lambda _: const(0, x.dtype))
    require_broadcast(node, zero, x.shape, "zero point")
    if x.dtype == dtype:
        return x, zero
    flipped = node.builder.unsigned.get(x) or pointwise(node, with_sign_flipped, x)
    return flipped, pointwise(node, with_sign_flipped, zero)


def centred(node: Context, x: Tensor, zero: Tensor | None) -> Tensor:
    """Subtract the zero point, in a type wide enough for the difference."""
    wide = INT16 if x.dtype.itemsize == 1 else INT32
    if x in node.builder.unsigned:
        x, zero = stored_as(node, x, zero, UINT8)
    if zero is None:
        return pointwise(node, lambda x: cast(x, wide), x)
    require_broadcast(node, zero, x.shape, "zero point")
    return pointwise(node, lambda x, zero: cast(x, wide) - cast(zero, wide), x, zero)


def is_zero(node: Context, x: Tensor) -> bool:
    return x in node.builder.constants and not np.any(node.builder.constants[x])


def summed(node: Context, x: Tensor, axes: range) -> Tensor:
    """Sum in int32 over `axes`, which are kept with extent 1."""
    return reduced(node, "add", pointwise(node, lambda x: cast(x, INT32), x), axes)


def less_product(node: Context, sums: Tensor, zero: Tensor, factor: Callable[[], Tensor]) -> Tensor:
    """Return sums - zero * factor(), and compute no factor for a zero point that is known to be 0."""
    if is_zero(node, zero):
        return sums
    return pointwise(node, lambda total, zero, factor: total - cast(zero, INT32) * factor, sums, zero, factor())

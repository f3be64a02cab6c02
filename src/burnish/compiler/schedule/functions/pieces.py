"""The arithmetic that the approximations share: polynomials, bounds, and access to a float32's bits."""

from collections.abc import Sequence

from burnish.compiler.ir.expr import Expr, cast, const, op
from burnish.compiler.ir.scalars import FLOAT32, INT32

LN2_HIGH = 0.693359375  # ln(2) to few bits, so that its multiples are exact
# Adding this to a float32 below 2**22 rounds it to a whole number, which is left in the low bits of the sum.
ROUNDER = 1.5 * 2**23


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule. The lowest power comes first."""
    total: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = op("fma", total, x, coefficient)
    return total


def between(x: Expr, low: float, high: float) -> Expr:
    """Clamp x. A NaN stays one."""
    return op("min", op("max", x, low), high)


def bits_of(x: Expr) -> Expr:
    return cast(x, INT32, keep_bits=True)


def from_bits(bits: Expr) -> Expr:
    return cast(bits, FLOAT32, keep_bits=True)


def sign_bit(x: Expr) -> Expr:
    return bits_of(x) & -(2**31)


def flipped(x: Expr, sign: Expr) -> Expr:
    """Negate x where the int32 `sign` has its top bit set. It must have no other."""
    return from_bits(op("xor", bits_of(x), sign))


def with_sign_of(x: Expr, size: Expr) -> Expr:
    """Give `size`, which must not be negative, the sign of x."""
    return from_bits(bits_of(size) | sign_bit(x))

"""The logarithm, and the functions made from it."""

import math

from burnish.compiler.ir.expr import Expr, cast, const, op, select
from burnish.compiler.ir.scalars import FLOAT32
from burnish.compiler.schedule.functions.pieces import LN2_HIGH, bits_of, from_bits, polynomial, with_sign_of

# log(1 + f) is f + f*f * P(f), for 1 + f between sqrt(1/2) and sqrt(2)
_LOG = (-0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763, 0.14181219, -0.13244689, 0.12908499, -0.07622862)
_ONE, _ROOT_OF_HALF = 0x3F800000, 0x3F3504F3  # as the bits of a float32
_HUGE = 2.0**30  # from here on asinh(x) and acosh(x) are log(2 * x), and x*x must be avoided, since it may overflow


def _split_normal(x: Expr) -> tuple[Expr, Expr]:
    """Return m and e such that x is m * 2**e, with m between sqrt(1/2) and sqrt(2). x must be positive and normal."""
    bits = bits_of(x) + (_ONE - _ROOT_OF_HALF)
    return from_bits((bits & (2**23 - 1)) + _ROOT_OF_HALF), cast(op("shr", bits, 23) - 127, FLOAT32)


def split(x: Expr) -> tuple[Expr, Expr]:
    """As `_split_normal`, for subnormal numbers too."""
    is_subnormal = x < 2.0**-126
    m, e = _split_normal(select(is_subnormal, x * 2.0**23, x))
    return m, select(is_subnormal, e - 23, e)


def with_limits(x: Expr, logarithm: Expr) -> Expr:
    """Return `logarithm` where x is positive and finite, and elsewhere what any logarithm of x is."""
    limit = select(op("eq", x, 0), const(-math.inf, x.dtype), math.nan)
    return select(x > 0, select(x < math.inf, logarithm, x), limit)


def _log_of_parts(m: Expr, e: Expr, small: Expr) -> Expr:
    """log(m) + e * ln(2) + small, added from the smallest term to the largest."""
    f = m - 1
    return op("fma", e, LN2_HIGH, f + op("fma", f * f, polynomial(f, _LOG), small))


def log(x: Expr) -> Expr:
    m, e = split(x)
    return with_limits(x, _log_of_parts(m, e, e * (math.log(2) - LN2_HIGH)))


def log1p(x: Expr, is_doubled: Expr | None = None) -> Expr:
    """log(1 + x), corrected to first order for the rounding of the sum. Where `is_doubled` holds, ln(2) is added."""
    total = x + 1
    m, e = _split_normal(total)
    if is_doubled is not None:
        e = select(is_doubled, e + 1, e)
    small = op("fma", e, math.log(2) - LN2_HIGH, (x - (total - 1)) / total)
    return select(op("eq", total, 1), x, with_limits(total, _log_of_parts(m, e, small)))


def asinh(x: Expr) -> Expr:
    size = op("abs", x)
    square, is_huge = size * size, size > _HUGE
    return with_sign_of(x, log1p(select(is_huge, size, size + square / (1 + op("sqrt", square + 1))), is_huge))


def acosh(x: Expr) -> Expr:
    excess, is_huge = x - 1, x > _HUGE
    argument = select(is_huge, x, excess + op("sqrt", op("fma", excess, excess, 2 * excess)))
    return select(x < 1, math.nan, log1p(argument, is_huge))


def atanh(x: Expr) -> Expr:
    size = op("abs", x)
    return with_sign_of(x, 0.5 * log1p(2 * size / (1 - size)))

"""Remainders: C's fmod for float32, and Python's % for any type."""

import math

from burnish.compiler.ir.expr import Expr, cast, const, guard, op, select
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64
from burnish.compiler.schedule.functions.pieces import with_sign_of

_LARGEST_QUOTIENT = 2.0**28  # up to here, a float64 holds its product with a float32 exactly


def truncated(a: Expr, b: Expr) -> Expr:
    """The exact remainder with the dividend's sign. Only a huge quotient or an infinite divisor calls libm."""
    if a.dtype != FLOAT32:
        return op("rem", a, b)
    dividend, divisor = (cast(op("abs", each), FLOAT64) for each in (a, b))
    quotient = op("floor", dividend / divisor)
    is_hard = (quotient > _LARGEST_QUOTIENT) | op("eq", divisor, math.inf)
    rest = guard(is_hard, op("rem", dividend, divisor), dividend - quotient * divisor)
    return with_sign_of(a, cast(rest, FLOAT32))


def floored(a: Expr, b: Expr) -> Expr:
    """The remainder with the divisor's sign."""
    rest = truncated(a, b)
    rest = select(select(b < 0, rest > 0, rest < 0), rest + b, rest)
    if a.dtype.kind != "f":
        return rest
    return select(op("eq", rest, 0), select(b < 0, const(-0.0, a.dtype), 0.0), rest)

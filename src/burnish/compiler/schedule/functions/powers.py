"""Powers of a float32. They are computed in float64, so that a result that a float32 can hold comes out exactly."""

import math

from burnish.compiler.ir.expr import Const, Expr, cast, op, select
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64, INT64
from burnish.compiler.schedule.functions.logarithms import split, with_limits
from burnish.compiler.schedule.functions.pieces import between, polynomial, with_sign_of

# log2(m) is z * P(z*z) with z = (m - 1) / (m + 1), for m between sqrt(1/2) and sqrt(2)
_LOG2 = (2.885390081790146, 0.9617966732771742, 0.5770835958850452, 0.41167212844471296, 0.34074008809973616)
# 2**x is P(x), for |x| <= 1/2
_EXP2 = (
    *(1.0, 0.6931472028559708, 0.24022647913719686, 0.0555033246990343),
    *(0.009618437345463055, 0.0013398874773443675, 0.00015353365479018173),
)
_LARGEST_MULTIPLIED = 256  # a constant whole exponent up to this takes fewer operations by squaring


def power(x: Expr, y: Expr) -> Expr:
    """x ** y, with the special cases of C's pow. The exponent may be a float32 or a float64."""
    if isinstance(y, Const):
        exponent = float(y.value)
        if abs(exponent) == 0.5:
            root = select(op("eq", x, -math.inf), math.inf, op("abs", op("sqrt", x)))
            return root if exponent > 0 else 1 / root
        if exponent == -1:
            return 1 / x
        if exponent.is_integer() and 0 < abs(exponent) <= _LARGEST_MULTIPLIED:
            product = _by_squaring(cast(x, FLOAT64), int(abs(exponent)))
            return cast(product if exponent > 0 else 1 / product, FLOAT32)
    size = op("abs", x)
    result = cast(_exp2(cast(y, FLOAT64) * _log2(size)), FLOAT32)
    result = select(op("eq", size, 1) & op("eq", op("abs", y), math.inf), 1, result)
    has_no_root = (x < 0) & (x > -math.inf)
    signed = select(_is_whole(y * 0.5), result, with_sign_of(x, result))
    result = select(_is_whole(y), signed, select(has_no_root, math.nan, result))
    return select(op("eq", x, 1) | op("eq", y, 0), 1, result)


def _is_whole(x: Expr) -> Expr:
    return op("eq", op("floor", x), x)


def _by_squaring(x: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return x
    root = _by_squaring(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _log2(x: Expr) -> Expr:
    m, e = split(x)
    wide = cast(m, FLOAT64)
    z = (wide - 1) / (wide + 1)
    return op("fma", z, polynomial(z * z, _LOG2), cast(with_limits(x, e), FLOAT64))


def _exp2(x: Expr) -> Expr:
    """2**x in float64, as far as a float32 can tell it from zero and infinity."""
    x = between(x, -200, 200)
    shift = 1.5 * 2**52 + 1023  # adding it rounds x, and leaves the biased exponent in the low bits
    shifted = x + shift
    scale = cast(op("shl", cast(shifted, INT64, keep_bits=True), 52), FLOAT64, keep_bits=True)
    return polynomial(x - (shifted - shift), _EXP2) * scale

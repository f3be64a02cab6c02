"""The exponential and the functions made from it, and the two sigmoid curves erf and tanh."""

import math

from burnish.compiler.ir.expr import Expr, op, select
from burnish.compiler.schedule.functions.pieces import (
    LN2_HIGH,
    ROUNDER,
    between,
    bits_of,
    from_bits,
    polynomial,
    with_sign_of,
)

# For |x| <= ln(2) / 2, exp(x) is P(x), and expm1(x) is x + x*x * P(x).
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.001381456)
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
_TINY = 2.0**-25  # below this, expm1(x) and sinh(x) round to x

# erfc(x) is (1 + x * P(x)) ** -8
_ERF = (
    *(0.14104739, 0.08952504, 0.024532964, 0.0034243446, 0.0011951068),
    *(0.00045506746, -0.00012751302, 7.1823226e-05, -1.4024494e-05, 1.8988069e-06),
)

# tanh(x) is x * P(x*x) / Q(x*x), up to 9, where it rounds to 1
_TANH_P = (1.0, 0.13381027, 0.0034955891, 2.0609097e-05, 1.3354681e-08)
_TANH_Q = (1.0, 0.46714342, 0.025876986, 0.00032856365, 7.776567e-07)


def _reduced(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """Split x into n * ln(2) + r. Return r, and an int32 that has n + bias in its low bits."""
    shifted = op("fma", x, math.log2(math.e), ROUNDER + bias)
    n = shifted - (ROUNDER + bias)
    return op("fma", n, LN2_HIGH - math.log(2), op("fma", n, -LN2_HIGH, x)), bits_of(shifted)


def exp(x: Expr) -> Expr:
    """exp(x) is exp(r) * 2**n. 2**n may not fit a float32, so it is two factors."""
    # At the lower bound a factor is exactly 0. So a masked softmax does not underflow, which is slow on Intel's cores.
    r, exponents = _reduced(between(x, -176.0, 89.0), 2 * 127)
    half = op("shr", exponents, 1)
    first, second = (from_bits(op("shl", each, 23)) for each in (half, exponents - half))
    return polynomial(r, _EXP) * first * second


def one_plus_exp_of_minus(x: Expr) -> Expr:
    """A sigmoid's denominator. It cannot underflow, so half of 2**n always fits a float32."""
    r, exponent = _reduced(-between(x, -89.0, 20.0), 127 - 1)
    return op("fma", polynomial(r, [2 * each for each in _EXP]), from_bits(op("shl", exponent, 23)), 1)


def _quarter_of_expm1(x: Expr) -> Expr:
    """expm1(x) is 2**n * expm1(r) + (2**n - 1). A quarter of it is still finite where sinh and cosh overflow."""
    r, exponent = _reduced(between(x, -20.0, 89.5), 127 - 2)
    scale = from_bits(op("shl", exponent, 23))
    return op("fma", scale, op("fma", r * r, polynomial(r, _EXPM1), r), scale - 0.25)


def expm1(x: Expr) -> Expr:
    return select(op("abs", x) < _TINY, x, 4 * _quarter_of_expm1(x))


def sinh(x: Expr) -> Expr:
    """sinh(x) is (u + u / (u + 1)) / 2 with u = expm1(x), in which nothing cancels."""
    size = op("abs", x)
    quarter = _quarter_of_expm1(size)
    return select(size < _TINY, x, with_sign_of(x, op("fma", quarter, 2, quarter / op("fma", quarter, 2, 0.5))))


def cosh(x: Expr) -> Expr:
    half = op("fma", _quarter_of_expm1(op("abs", x)), 2, 0.5)  # of exp(|x|)
    return half + 0.25 / half


def tanh(x: Expr) -> Expr:
    square = x * x
    ratio = x * polynomial(square, _TANH_P) / polynomial(square, _TANH_Q)
    # Beyond 9, x itself is clamped, to exactly 1 or -1: GELU multiplies any excess by x.
    return between(select(square >= 81, x, ratio), -1, 1)


def erf(x: Expr) -> Expr:
    """erf(x) is u / (1 + u) with 1 + u = 1 / erfc(x). This is accurate near 0, and near -1, where GELU adds 1."""
    size = op("min", op("abs", x), 4.1)
    u = size * polynomial(size, _ERF)
    for _ in range(3):
        u = u * (u + 2)  # (1 + u)**2 - 1
    return with_sign_of(x, u / (u + 1))

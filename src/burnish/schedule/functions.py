"""exp, erf and tanh of float32 as plain arithmetic, which vectorises. Other functions and types call libm.

The coefficients, lowest power first, are minimax fits of the relative error (Lawson's iteration on Chebyshev points).
With rounding, each function is within 4e-7 of the true value, relatively. NaN and the infinities come out right;
exp gives 0 for results below 2e-38, so that no slow subnormal number arises.
"""

import math
from collections.abc import Callable, Sequence

from burnish.ir.expr import Expr, Op, cast, const, op, select
from burnish.ir.node import Node
from burnish.ir.scalars import FLOAT32, INT32

_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.001381456)  # for |x| <= ln(2) / 2
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact

# x * P(x*x) / Q(x*x), up to where the function rounds to 1
_ERF = (
    (1.1283791, 0.18966761, 0.052668188, 0.0037383805, 0.00028506308, 2.0664688e-06),
    (1.0, 0.50142133, 0.113819286, 0.014914346, 0.0011573847, 3.8270024e-05),
    3.9,
)
_TANH = (
    (1.0, 0.13381027, 0.0034955891, 2.0609097e-05, 1.3354681e-08),
    (1.0, 0.46714342, 0.025876986, 0.00032856365, 7.776567e-07),
    9.0,
)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = op("fma", total, x, coefficient)
    return total


def _between(x: Expr, low: float, high: float) -> Expr:
    return op("min", op("max", x, low), high)


def _exp(x: Expr) -> Expr:
    """2**(n - 1) * 2 * exp(r), where x = n * ln(2) + r. Halving the scale lets n reach 128."""
    x = _between(x, -87.5, 89.0)
    # Adding this rounds n to a whole number, and leaves n - 1 in the low bits with an exponent's bias.
    shift = 1.5 * 2**23 + 126
    shifted = op("fma", x, math.log2(math.e), shift)
    n = shifted - shift
    r = op("fma", n, _LN2_HIGH - math.log(2), op("fma", n, -_LN2_HIGH, x))
    scale = cast(op("shl", cast(shifted, INT32, keep_bits=True), 23), FLOAT32, keep_bits=True)
    return _polynomial(r, [2 * coefficient for coefficient in _EXP]) * scale


def _saturating(numerator: Sequence[float], denominator: Sequence[float], limit: float) -> Callable[[Expr], Expr]:
    def function(x: Expr) -> Expr:
        square = x * x
        ratio = x * _polynomial(square, numerator) / _polynomial(square, denominator)
        # Beyond the limit x itself is clamped, to exactly 1 or -1: GELU multiplies any excess by x.
        return _between(select(square >= limit * limit, x, ratio), -1, 1)

    return function


_FUNCTIONS = {"exp": _exp, "erf": _saturating(*_ERF), "tanh": _saturating(*_TANH)}


def expand_function(node: Node) -> Expr | None:
    match node:
        case Op(name, (x,)) if name in _FUNCTIONS and x.dtype == FLOAT32:
            return _FUNCTIONS[name](x)
    return None

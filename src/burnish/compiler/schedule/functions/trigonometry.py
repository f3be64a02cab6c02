"""The sine, the cosine and the tangent, for arguments of any size, and their inverses."""

import math

from burnish.compiler.ir.expr import Expr, cast, combined, guard, op, select
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64
from burnish.compiler.schedule.functions.pieces import (
    ROUNDER,
    between,
    bits_of,
    flipped,
    polynomial,
    sign_bit,
    with_sign_of,
)

# Each function is x + x**3 * P(x*x): the sine up to pi/2, the arcsine up to 1/2, and the arctangent up to 1.
_SIN = (-0.1666666, 0.008333069, -0.00019809768, 2.6060534e-06)
_ASIN = (0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306)
_ATAN = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)

# These add up to pi. All but the last have 12 bits, so their multiples are exact, even without FMA, for an angle of
# up to _LARGE. That is Cody and Waite's reduction.
_PI_PARTS = (3.1416015625, -8.907169103622437e-06, -1.7412276065442711e-09, 1.2446744e-13)
_LARGE = 6400.0

# The first 184 bits of 1 / (2 * pi), cut into five parts of 26 bits, whose products with a float32 are exact in a
# float64, and the rest, whose product with any float32 is below 1.
_TURN_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4
_TURN_PARTS = tuple(math.ldexp((_TURN_BITS >> (184 - end)) % 2**26, -end) for end in range(26, 131, 26))
_TURN_REST = math.ldexp(_TURN_BITS % 2**54, -184)


def _odd_polynomial(x: Expr, square: Expr, coefficients: tuple[float, ...]) -> Expr:
    return op("fma", x * square, polynomial(square, coefficients), x)


def _reduced(angle: Expr, phase: float) -> Expr:
    """Return the angle between -pi/2 and pi/2 that has the same sine as angle + phase * pi."""
    shifted = op("fma", angle, 1 / math.pi, phase) + ROUNDER if phase else op("fma", angle, 1 / math.pi, ROUNDER)
    half_turns = shifted - ROUNDER - phase if phase else shifted - ROUNDER
    for part in _PI_PARTS:
        angle = op("fma", half_turns, -part, angle)
    return flipped(angle, op("shl", bits_of(shifted), 31))


def _reduced_from_large(angle: Expr, phase: float) -> Expr:
    """As `_reduced`, for any float32, by Payne and Hanek's idea: whole turns are dropped from each partial product."""
    wide = cast(angle, FLOAT64)
    products = [wide * part for part in _TURN_PARTS]
    turns = [*(product - op("round", product) for product in products), wide * _TURN_REST]
    half_turns = op("round", op("fma", combined("add", turns), 2, phase))
    # The sum is taken again, from the largest term down, so that whatever cancels does so before anything is rounded.
    rest = combined("add", [op("fma", half_turns, -0.5, phase / 2), *turns])
    parity = op("shl", bits_of(cast(half_turns, FLOAT32) + ROUNDER), 31)
    return flipped(cast(rest * (2 * math.pi), FLOAT32), parity)


def _sine_of_size(x: Expr, phase: float) -> Expr:
    """sin(|x| + phase * pi). The longer reduction runs only for a vector that has a large angle in it."""
    size = op("abs", x)
    angle = guard(size > _LARGE, _reduced_from_large(size, phase), _reduced(size, phase))
    return between(_odd_polynomial(angle, angle * angle, _SIN), -1, 1)


def sin(x: Expr) -> Expr:
    return flipped(_sine_of_size(x, 0), sign_bit(x))


def cos(x: Expr) -> Expr:
    return _sine_of_size(x, 0.5)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def _small_arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Return whether |x| > 1/2; and if so acos(|x|) / 2, which is asin(sqrt((1 - |x|) / 2)), or else asin(|x|)."""
    size = op("abs", x)
    is_steep, rest = size > 0.5, op("fma", size, -0.5, 0.5)
    return is_steep, _odd_polynomial(select(is_steep, op("sqrt", rest), size), select(is_steep, rest, x * x), _ASIN)


def asin(x: Expr) -> Expr:
    is_steep, angle = _small_arcsine(x)
    return with_sign_of(x, select(is_steep, op("fma", angle, -2, math.pi / 2), angle))


def acos(x: Expr) -> Expr:
    is_steep, angle = _small_arcsine(x)
    return select(
        is_steep, select(x < 0, op("fma", angle, -2, math.pi), 2 * angle), math.pi / 2 - with_sign_of(x, angle)
    )


def atan(x: Expr) -> Expr:
    size = op("abs", x)
    slope = select(size > 1, 1 / size, size)
    angle = _odd_polynomial(slope, slope * slope, _ATAN)
    return with_sign_of(x, select(size > 1, math.pi / 2 - angle, angle))

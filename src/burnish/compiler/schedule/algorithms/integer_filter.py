"""Winograd's minimal filtering in integers, for 8-bit convolutions on a CPU that multiplies them as int16 anyway.

It is minimal_filter.py with every fraction multiplied out. A point is a pair (numerator, denominator), and the
interpolation's divisors become one factor, `scale`, by which all results are too large. The int32 sums may wrap around,
since the true result is found modulo 2**32, and so it is exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from burnish.compiler.ir.expr import Expr, combined, op
from burnish.compiler.ir.scalars import INT8, INT16, UINT8, Array, highest, lowest

# No three of these are equal modulo 2. So an axis's scale has the factor 2 at most once, and costs at most one bit.
_POINTS = ((0, 1), (1, 0), (1, 1), (-1, 1), (-2, 1), (1, 2))


@dataclass(frozen=True)
class IntegerFilter:
    outputs: int
    taps: int
    segments: int = 1  # long filters are not cut

    @property
    def span(self) -> int:
        """The number of points, which is also that of the pixels in a tile."""
        return self.outputs + self.taps - 1

    @cached_property
    def interpolation(self) -> Array:
        """Row u is the polynomial that is zero at all points but u, lowest power first."""
        factors = [(-numerator, denominator) for numerator, denominator in _POINTS[: self.span]]
        return np.array(
            [reduce(np.convolve, factors[:u] + factors[u + 1 :], np.ones(1, int)) for u in range(self.span)]
        )

    def _powers(self, count: int) -> Array:
        """Row u evaluates a polynomial of `count` terms at point u."""
        return np.array([[n**k * d ** (count - 1 - k) for k in range(count)] for n, d in _POINTS[: self.span]])

    @cached_property
    def _divisors(self) -> list[int]:
        return list(map(int, (self.interpolation * self._powers(self.span)).sum(1)))

    @property
    def scale(self) -> int:
        return math.lcm(*self._divisors)

    def weight_transform(self, taps: int) -> Array:
        """The factor, as [point, segment, tap], with which each tap enters the transformed filter."""
        return np.asarray((self._powers(taps) * (self.scale // np.array(self._divisors))[:, None])[:, None])

    def transform_input(self, pixels: Sequence[Expr]) -> list[Expr]:
        return [_weighted(row, pixels) for row in self.interpolation]

    def transform_output(self, products: Sequence[Expr]) -> list[Expr]:
        return [_weighted(column, products) for column in self._powers(self.outputs).T]


def are_exact(filters: Sequence[IntegerFilter], channels: int) -> bool:
    """Whether any pixels and weights fit in int16 once they are transformed, and any sum in the bits that are left."""
    if any(each.span > len(_POINTS) for each in filters):
        return False
    of_pixels = reduce(np.kron, (each.interpolation for each in filters))
    of_weights = reduce(np.kron, (each.weight_transform(each.taps)[:, 0] for each in filters))
    pixel = highest(UINT8) * max(np.maximum(sign * of_pixels, 0).sum(1).max() for sign in (1, -1))
    weight = -lowest(INT8) * np.abs(of_weights).sum(1).max()
    total = highest(UINT8) * -lowest(INT8) * channels * math.prod(each.taps for each in filters)
    twos, _ = _twos_and_odd(math.prod(each.scale for each in filters))
    return bool(max(pixel, weight) <= highest(INT16) and total * 2**twos < 2**31)


def unscaled(value: Expr, scale: int) -> Expr:
    """Divide by the filters' scale. Modulo 2**32, to divide by an odd number is to multiply by its inverse."""
    twos, odd = _twos_and_odd(scale)
    inverse = int(np.uint32(pow(odd, -1, 2**32)).view(np.int32))
    biased = op("xor", value if odd == 1 else value * inverse, -(2**31))  # since a shift does not keep the sign
    return op("shr", biased, twos) - (2**31 >> twos)


def _twos_and_odd(scale: int) -> tuple[int, int]:
    """How often 2 divides the scale, and what is then left."""
    twos = (scale & -scale).bit_length() - 1
    return twos, scale >> twos


def _weighted(factors: Array, values: Sequence[Expr]) -> Expr:
    """Return the sum of factor * value. The signs stay outside, so that the sums of a transform share their terms."""
    terms = [(n, value if abs(n) == 1 else value * abs(n)) for n, value in zip(factors.tolist(), values, strict=True)]
    added, taken = [term for n, term in terms if n > 0], [term for n, term in terms if n < 0]
    if not added:
        return -combined("add", taken)
    return combined("add", added) - combined("add", taken) if taken else combined("add", added)

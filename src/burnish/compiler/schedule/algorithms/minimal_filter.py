"""Winograd's minimal filtering along one axis: F(m, r) gives m outputs of a filter of r taps from m + r - 1 products.

Pixels and taps are evaluated as polynomials at that many points, multiplied there, and interpolated. The points are, in
this order: 0 if their count is even; pairs of opposite numbers, whose even and odd terms are shared; and infinity.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise

import numpy as np

from burnish.compiler.ir.expr import Expr, const, op, select, value_of
from burnish.compiler.ir.index import Index, clamp, minimum
from burnish.compiler.ir.scalars import FLOAT32, Array

# The positive points, by the count of all points. These short binary fractions amplify rounding errors least.
_POINTS = {3: (0.75,), 4: (1.0,), 5: (0.5, 1.25), 6: (0.625, 1.5), 7: (0.3125, 0.875, 1.625), 8: (0.5, 1.0, 2.0)}


@dataclass(frozen=True)
class MinimalFilter:
    """A long filter is cut into `segments` that start `outputs` taps apart, and their products are added up.

    Segment s of one tile then needs the same transformed pixels as the first segment of the tile s places further on.
    """

    outputs: int
    taps: int  # of a segment; only the last may have more than `outputs` that are not zero
    segments: int = 1

    @staticmethod
    def fitting(outputs: int, taps: int, most_points: int) -> "MinimalFilter | None":
        """The cheapest way to apply a filter of `taps` with at most `most_points` points, if there is one."""
        way = MinimalFilter(outputs, taps)
        if way.span > most_points:
            segments = -(-(taps - 1) // outputs)
            way = MinimalFilter(outputs, max(outputs, taps - outputs * (segments - 1)), segments)
        return way if way.span <= most_points else None

    @property
    def span(self) -> int:
        """The number of points, which is also that of the pixels in a tile."""
        return self.outputs + self.taps - 1

    @property
    def _zeros(self) -> int:
        """How many of the points are 0."""
        return 1 - self.span % 2

    @property
    def telling_points(self) -> list[int]:
        """Points among which every pixel enters at least one value. All but the outermost pixels enter the first."""
        return [self._zeros, *range(self._zeros), self.span - 1]

    @cached_property
    def _evaluation(self) -> Array:
        """The matrix usually called G. Row u evaluates a segment at point u, and has the interpolation's divisor."""
        finite = [0.0] * self._zeros + [sign * point for point in _POINTS[self.span] for sign in (1, -1)]
        rows = [np.power(p, range(self.taps)) / np.prod([p - other for other in finite if other != p]) for p in finite]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def weight_transform(self, taps: int) -> Array:
        """The factor, as [point, segment, tap], with which each tap of the whole filter enters the transformed one."""
        matrix = np.zeros((self.span, self.segments, taps))
        for tap in range(taps):
            segment = min(tap // self.outputs, self.segments - 1)
            matrix[:, segment, tap] = self._evaluation[:, tap - segment * self.outputs]
        return matrix

    def inverse_weight_transform(self, tap: Index) -> list[tuple[Expr, Index, Index]]:
        """Triples (factor, point, segment) such that `tap` is the sum of factor * transformed[point, segment]."""
        segment = minimum(tap // self.outputs, self.segments - 1)
        place, by_place = tap - segment * self.outputs, [self._fewest_terms(each) for each in range(self.taps)]
        triples = []
        for number in range(max(map(len, by_place))):
            factors, points = zip(
                *(terms[number] if number < len(terms) else (0, 0) for terms in by_place), strict=True
            )
            factor: Expr = const(factors[0], FLOAT32)
            point = points[0]
            for each, (before, after) in enumerate(pairwise(points), 1):
                factor = select(op("eq", value_of(place), each), factors[each], factor)
                point += clamp(place - each + 1, 0, 1) * (after - before)
            triples.append((factor, point, segment))
        return triples

    def _fewest_terms(self, tap: int) -> list[tuple[float, int]]:
        """The shortest list of (factor, point) that recovers one tap of a segment from its values at the points."""
        wanted = np.eye(self.taps)[tap]
        for count in range(1, self.taps + 1):
            for points in combinations(range(self.span), count):
                rows = self._evaluation[list(points)].T
                factors = np.linalg.lstsq(rows, wanted, rcond=None)[0]
                if np.allclose(rows @ factors, wanted, rtol=0, atol=1e-12):
                    return list(zip(factors.tolist(), points, strict=True))
        raise AssertionError(self)

    def transform_input(self, pixels: Sequence[Expr]) -> list[Expr]:
        """The values of a tile's pixels at the points."""
        points, zeros = _POINTS[self.span], self._zeros
        values = [_weighted(_vanishing_at(points), pixels[0::2])] if zeros else []
        for point in points:
            others = _vanishing_at([other for other in points if other != point])
            even, odd = _weighted(others, pixels[zeros + 1 :: 2]), _weighted(others, pixels[zeros::2])
            values += [op("fma", odd, point, even), op("fma", odd, -point, even)]
        return [*values, _weighted(_vanishing_at(points), pixels[zeros::2])]

    def transform_output(self, products: Sequence[Expr]) -> list[Expr]:
        """Interpolate a tile's outputs from the products at the points."""
        paired = products[self._zeros : -1]
        pairs = list(zip(paired[0::2], paired[1::2], strict=True))
        values = []
        for power in range(self.outputs):
            terms = [plus - minus if power % 2 else plus + minus for plus, minus in pairs]
            if power == 0:
                terms += products[: self._zeros]
            elif power == self.outputs - 1:
                terms.append(products[-1])
            values.append(_weighted([*(point**power for point in _POINTS[self.span]), 1], terms))
        return values


def _weighted(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    """Return the sum of factor * value. It starts with a factor of 1, if any, which saves a multiplication."""
    (factor, total), *rest = sorted(zip(factors, values, strict=False), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else op("fma", value, factor, total)
    return total


def _vanishing_at(points: Sequence[float]) -> list[float]:
    """The polynomial in x*x that is zero at these points and their opposites, lowest power first."""
    return [float(factor) for factor in np.polynomial.polynomial.polyfromroots(np.square(points))]

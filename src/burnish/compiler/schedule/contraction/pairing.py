"""Winograd's inner product, which moves a quarter of a product's multiplications to the CPU's adders.

    a0*b0 + a1*b1  =  (a0 + b1) * (a1 + b0)  -  a0*a1  -  b0*b1

That is one FMA and two additions in place of two FMAs. The last two terms belong to a row alone and to a column alone,
so they are summed once, and the accumulators start from them. It pays on a CPU whose adders work beside its FMA units.
Of every four steps along the depth two are paired, which loads both kinds of unit.

Every other pair is computed as -(a0 - b1) * (a1 - b0), so that the extra terms cancel even if all values are positive.
They must also be no larger than the wanted ones. So each row of `a` and each column of `b` is scaled by a power of two,
to a mean square near 1. A task copies its rows for that, and the columns are scaled when they are packed.

No such scale helps a row whose large elements meet only small weights, as when a model's weights make up for inputs in
different units. Its extra terms would swamp the result, so it is summed directly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.compiler.ir.expr import Expr, cast, combined, const, op, select, value_of
from burnish.compiler.ir.index import Index, Lane, Var, extents, flatten, nominal
from burnish.compiler.ir.loops import Across, Local, Shuffle
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.scalars import FLOAT32, INT32, Array
from burnish.compiler.schedule.algorithms.fast_sums import LARGEST_SOUND_PRODUCT
from burnish.compiler.schedule.builder import LoopBuilder
from burnish.compiler.schedule.contraction.packing import Packing
from burnish.target import CACHE_LINE_BYTES

PERIOD = 8  # steps: a pair, two single steps, a pair of the other sign, and two single steps
_SMALLEST_SOUND_SQUARES = 2.0**-80  # below this sum, squares may have underflowed
_MOST_ERROR_GROWTH = 16  # a row is summed directly if its extra terms are this many times as large as the wanted ones
_SAMPLED_COLUMNS = 64


@dataclass(frozen=True, slots=True)
class PairedPacking(Packing):
    """After its scaled weights, a panel has a row of the columns' scales, and for each segment one of initial sums."""

    starts: tuple[int, ...]  # of the segments

    @property
    def extra_rows(self) -> int:
        return 1 + len(self.starts)

    def finished(self, panels: Array) -> Array:
        weights = panels[..., : -self.extra_rows, :]
        with np.errstate(all="ignore"):
            squares = _mean_squares(weights)
            scales = np.ldexp(np.float32(1), np.clip(np.frexp(squares)[1] // 2, -126, 127))
            weights /= scales[..., None, :]
            panels[..., -self.extra_rows, :] = np.where(squares == 0, 0, scales)  # a column of zeros gives exactly 0
            first, second, third, fourth = (weights[..., step::PERIOD, :] for step in (0, 1, 4, 5))
            sums = np.add.reduceat(third * fourth - first * second, [start // PERIOD for start in self.starts], -2)
        panels[..., -len(self.starts) :, :] = sums
        return panels


@dataclass(frozen=True, slots=True)
class StepSquares(Recipe):
    """For each step along the depth, the mean square of its weights, once each column has a mean square of 1.

    All are 0 if a weight is not finite, and so every row is then summed directly.
    """

    packing: Packing

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, _, rows, _ = self.packing.shape
        return *batch, rows - self.packing.extra_rows

    def apply(self, weights: Array) -> Array:
        matrix = self.packing.unpacked(weights)
        sample = matrix[..., :: max(matrix.shape[-1] // _SAMPLED_COLUMNS, 1)].reshape(*self.shape, -1)
        with np.errstate(all="ignore"):
            if not np.isfinite(weights.sum()):
                return np.zeros(self.shape, FLOAT32)
            relative = np.square(sample, dtype=np.float64) / _mean_squares(sample)[..., None, :]
        return np.asarray(np.nansum(relative, -1) / sample.shape[-1], FLOAT32)


def _mean_squares(weights: Array) -> Array:
    """The mean square of each column. It is a float64, in which the square of any float32 fits."""
    return np.asarray(np.einsum("...kn,...kn->...n", weights, weights, dtype=np.float64) / weights.shape[-2])


class ScaledRows:
    """A task's scaled copy of its rows, for one segment. A row's scale and its initial sum follow its elements."""

    def __init__(self, code: LoopBuilder, count: int, length: Index, lanes: int) -> None:
        self.code, self.length, self.lanes = code, length, lanes
        self.stride = nominal(length) + CACHE_LINE_BYTES // FLOAT32.itemsize
        self.tensor = code.scratch(count * self.stride, FLOAT32)

    def element(self, row: Index, step: Index) -> Expr:
        return self.tensor[row * self.stride + step]

    def scale(self, row: Index) -> Expr:
        return self.element(row, self.length)

    def initial_sum(self, row: Index) -> Expr:
        """NaN for a row that must be summed directly.

        Such a row is all but zero, holds a NaN or a huge value, or is large only where the weights are small.
        """
        return self.element(row, self.length + 1)

    def fill(self, row: Index, element: Expr, step_square: Expr, axes: Sequence[Var]) -> None:
        """Copy one row, whose `element` depends on the segment's `axes` and is contiguous along the last.

        `step_square` is the element of `StepSquares` at the same place.
        """
        code, lanes, lane, (*loops, last) = self.code, self.lanes, Lane(self.lanes), axes
        squares, wanted, crossed = (code.local(const(0, FLOAT32), lanes) for _ in range(3))
        for outer in code.nest(loops):
            for vector in code.loop(last.extent // lanes):
                k = outer | {last: vector * lanes + lane}
                x = code.local(substitute(element, k))
                code.assign(wanted, op("fma", x * x, substitute(step_square, k), wanted))
                code.assign(squares, op("fma", x, x, squares))
                code.assign(crossed, op("fma", x, Shuffle(x, x, tuple(n ^ 1 for n in range(lanes))), crossed))
        total = code.local(Across("add", squares))
        is_sound = code.local((total > _SMALLEST_SOUND_SQUARES) & (total < LARGEST_SOUND_PRODUCT**2))
        # Halving the exponent of the mean square gives that of the scale.
        bits = cast(select(is_sound, total * (1 / nominal(self.length)), 1), INT32, keep_bits=True)
        exponent = op("shr", op("shr", bits, 23) + 128, 1)
        scale, inverse = (
            code.local(cast(op("shl", n, 23), FLOAT32, keep_bits=True)) for n in (exponent, 254 - exponent)
        )
        for outer in code.nest(loops):
            for vector in code.loop(last.extent // lanes):
                k = outer | {last: vector * lanes + lane}
                position = flatten(list(k.values()), extents(axes))
                code.store(self.tensor, row * self.stride + position, substitute(element, k) * inverse)
        step = op("and", cast(value_of(lane), INT32), PERIOD - 1)
        signed = select(op("eq", step, 0), -crossed, select(op("eq", step, PERIOD // 2), crossed, 0))
        is_matched = total <= Across("add", wanted) * _MOST_ERROR_GROWTH**2
        initial = select(is_sound & is_matched, Across("add", signed) * inverse * inverse, np.nan)
        code.store(self.tensor, row * self.stride + self.length, scale)
        code.store(self.tensor, row * self.stride + self.length + 1, initial)

    def are_sound(self, rows: Sequence[Index]) -> Expr:
        total = combined("add", map(self.initial_sum, rows))
        return op("eq", total, total)


def add_pair(code: LoopBuilder, total: Local, a: Sequence[Expr], b: Sequence[Expr], *, is_negative: bool) -> None:
    """Add two steps' products to `total`, together with their extra terms."""
    left, right = (b[1] - a[0], a[1] - b[0]) if is_negative else (a[0] + b[1], a[1] + b[0])
    code.assign(total, op("fma_in_place", left, right, total))

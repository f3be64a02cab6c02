"""Winograd's inner product, which moves a quarter of a product's multiplications to the CPU's adders.

    a0*b0 + a1*b1  =  (a0 + b1) * (a1 + b0)  -  a0*a1  -  b0*b1

That is one FMA and two additions in place of two FMAs. The last two terms belong to a row alone and to a column alone,
so they are summed once, and the accumulators start from them. It pays on a CPU whose adders work beside its FMA units.
Of every four steps along the depth two are paired, which loads both kinds of unit.

Every other pair is computed as -(a0 - b1) * (a1 - b0), so that the extra terms cancel even if all values are positive.
They must also be no larger than the wanted ones. So each row of `a` and each column of `b` is scaled by a power of two,
to a mean square near 1. A task copies its rows for that, and the columns are scaled when they are packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.compiler.ir.expr import Expr, cast, combined, const, op, select, value_of
from burnish.compiler.ir.index import Index, Lane, Var, extents, flatten, nominal
from burnish.compiler.ir.loops import Across, Local, Shuffle
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.scalars import FLOAT32, INT32, Array
from burnish.compiler.schedule.algorithms.fast_sums import LARGEST_SOUND_PRODUCT
from burnish.compiler.schedule.builder import LoopBuilder
from burnish.compiler.schedule.contraction.packing import Packing
from burnish.target import CACHE_LINE_BYTES

PERIOD = 8  # steps: a pair, two single steps, a pair of the other sign, and two single steps
_SMALLEST_SOUND_SQUARES = 2.0**-80  # below this sum, squares may have underflowed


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
            squares = np.einsum("...kn,...kn->...n", weights, weights) / weights.shape[-2]
            scales = np.ldexp(np.float32(1), np.frexp(squares)[1] // 2)
            weights /= scales[..., None, :]
            panels[..., -self.extra_rows, :] = np.where(weights.any(-2), scales, 0) if 0 in squares else scales
            first, second, third, fourth = (weights[..., step::PERIOD, :] for step in (0, 1, 4, 5))
            sums = np.add.reduceat(third * fourth - first * second, [start // PERIOD for start in self.starts], -2)
        panels[..., -len(self.starts) :, :] = sums
        return panels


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
        """NaN for a row that must be summed directly: it is all but zero, or holds a NaN or a huge value."""
        return self.element(row, self.length + 1)

    def fill(self, row: Index, element: Expr, axes: Sequence[Var]) -> None:
        """Copy one row, whose `element` depends on the segment's `axes` and is contiguous along the last."""
        code, lanes, lane, (*loops, last) = self.code, self.lanes, Lane(self.lanes), axes
        squares, crossed = (code.local(const(0, FLOAT32), lanes) for _ in range(2))
        for outer in code.nest(loops):
            for vector in code.loop(last.extent // lanes):
                x = code.local(substitute(element, outer | {last: vector * lanes + lane}))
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
        initial = select(is_sound, Across("add", signed) * inverse * inverse, np.nan)
        code.store(self.tensor, row * self.stride + self.length, scale)
        code.store(self.tensor, row * self.stride + self.length + 1, initial)

    def are_sound(self, rows: Sequence[Index]) -> Expr:
        total = combined("add", map(self.initial_sum, rows))
        return op("eq", total, total)


def add_pair(code: LoopBuilder, total: Local, a: Sequence[Expr], b: Sequence[Expr], *, is_negative: bool) -> None:
    """Add two steps' products to `total`, together with their extra terms."""
    left, right = (b[1] - a[0], a[1] - b[0]) if is_negative else (a[0] + b[1], a[1] + b[0])
    code.assign(total, op("fma_in_place", left, right, total))

"""The innermost loop of a contraction, which sums one register tile over a segment of the depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from burnish.compiler.ir.expr import FALSE, TRUE, Expr, cast, const, inside, op, value_of
from burnish.compiler.ir.index import Index, Var, extents, flatten, nominal, nonnegative
from burnish.compiler.ir.loops import Local, Prefetch
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.scalars import INT32
from burnish.compiler.schedule.builder import lane_of
from burnish.compiler.schedule.contraction import saturation
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.pairing import PERIOD, ScaledRows, add_pair
from burnish.compiler.schedule.contraction.panels import Lookahead, Panel
from burnish.compiler.schedule.contraction.segments import Segment
from burnish.target import CACHE_LINE_BYTES

STEPS_AHEAD = 32  # how far a low tile prefetches a `b` that it reads in place, such as a cache's values

Sums: TypeAlias = list[list[Local]]  # a tile's accumulators, by row and then by vector
Elements: TypeAlias = Callable[[Index], Sequence[Expr]]  # gives each row's element of `a` at a step


@dataclass(frozen=True, slots=True)
class Microkernel:
    """Writes the loop that multiplies some rows by one segment of a panel."""

    task: Blocking
    panel: Panel
    segment: Segment
    ahead: Lookahead | None
    copy: Panel | None = None  # into which it stores what it reads of `panel`

    def multiply(self, rows: Sequence[dict[Var, Index]], unroll: int) -> Sums:
        """Read `a` where it lies. `rows` has the values of the axes in each row."""
        code, segment, (*loops, last) = self.task.code, self.segment, self.segment.axes
        sums, a = self._zeros(len(rows)), substitute(self.task.operands.merged_depth[0], segment.values)
        for outer in code.nest(loops):
            start = flatten((*outer.values(), 0), extents(segment.axes))

            def elements(step: Index, outer: dict[Var, Index] = outer) -> list[Expr]:
                return [substitute(a, row | outer | {last: step}) for row in rows]

            if self.task.schedule.may_saturate:
                self._tested_steps(sums, start, elements, last.extent, unroll)
            else:
                self._steps(sums, start, elements, 0, last.extent, unroll)
        return sums

    def _steps(self, sums: Sums, start: Index, elements: Elements, first: Index, count: Index, unroll: int) -> None:
        """Write the loop over `count` steps from `first`, of an axis that begins at the place `start`."""
        if nonnegative(2 * unroll - 1 - count):  # the loop would run only once
            unroll = max(nominal(count), 1)
        for steps in self.task.code.tiles(count, 1, unroll):
            if len(steps) == unroll:
                self._prefetch(start + first + steps[0], unroll, len(sums))
            for step in steps:
                self._step(sums, start + first + step, elements(first + step))

    def _tested_steps(self, sums: Sums, start: Index, elements: Elements, count: Index, unroll: int) -> None:
        """Write the loop over an axis in runs, each of which is first tested as saturation.py describes.

        If the weights are not known, nothing can be tested, and every run is split.
        """
        code, lanes, risky = self.task.code, self.task.schedule.lanes, self.panel.risky
        size = lanes if risky is None else saturation.run_length(self.task.operands, lanes)

        def run(first: Index, length: Index) -> None:
            is_risky = TRUE
            if risky is not None:
                tested = first + length - size + lane_of(size)  # which for a short last run moves back
                weights = risky.tensor[risky.indices[0] + self.segment.first + start + tested]
                is_risky = saturation.may_saturate(elements(tested), weights)
            for is_split in code.either(is_risky, is_rare=True):
                if not is_split:
                    self._steps(sums, start, elements, first, length, unroll)
                    continue
                for half in code.loop(2):
                    mask = code.local(op("shl", saturation.FIRST_OF_PAIRS, cast(value_of(8 * half), INT32)), lanes)
                    for step in code.loop(size, 0, length):
                        self._step(sums, start + first + step, [each & mask for each in elements(first + step)])

        for number in code.loop(count // size):
            run(number * size, size)
        for _ in code.when(inside(0, count % size)):
            run(count // size * size, count % size)

    def multiply_paired(self, scaled: ScaledRows, rows: Sequence[Index], *, is_usual: bool) -> list[list[Expr]]:
        """Read `a` from its scaled copy, and use Winograd's inner product. An unusual tile is summed directly."""
        code, length, sums = self.task.code, self.segment.length, self._zeros(len(rows))

        def elements(place: Index) -> list[Expr]:
            return [scaled.element(row, place) for row in rows]

        for is_sound in code.either(scaled.are_sound(rows) if is_usual else FALSE):
            if is_sound:
                initial = self._panel_row(self.task.depth + 1 + self.segment.number)
                for row, totals in zip(rows, sums, strict=True):
                    for total, of_column in zip(totals, initial, strict=True):
                        code.assign(total, of_column + scaled.initial_sum(row))
            unroll = PERIOD if is_sound else 2
            for number in code.loop(length // unroll):
                first = number * unroll
                self._prefetch(first, unroll, len(rows))
                for step in range(0, unroll, 2):
                    if is_sound and step % 4 == 0:
                        self._pair_of_steps(sums, first + step, elements, is_negative=step > 0)
                    else:
                        for place in (first + step, first + step + 1):
                            self._step(sums, place, elements(place))
        scales = self._panel_row(self.task.depth)
        return [
            [total * scaled.scale(row) * scale for total, scale in zip(totals, scales, strict=True)]
            for row, totals in zip(rows, sums, strict=True)
        ]

    def _zeros(self, height: int) -> Sums:
        task, zero = self.task, const(0, self.task.operands.a.dtype)
        return [[task.code.local(zero, task.schedule.lanes) for _ in task.vectors] for _ in range(height)]

    def _panel_row(self, number: Index) -> list[Local]:
        panel, lane = self.panel, lane_of(self.task.schedule.lanes)
        vectors = [self.task.code.local(panel.at(start + number * panel.stride + lane)) for start in panel.starts]
        if self.copy:
            for start, vector in zip(self.copy.starts, vectors, strict=True):
                self.task.code.store(self.copy.tensor, start + number * self.copy.stride + lane, vector)
        return vectors

    def _step(self, sums: Sums, place: Index, elements: Sequence[Expr]) -> None:
        """Add the products at one `place` of the segment. `elements` has that of `a` for each row."""
        code, vectors = self.task.code, self._panel_row(self.segment.first + place)
        for element, totals in zip(elements, sums, strict=True):
            splat = code.local(element, self.task.schedule.lanes)
            for vector, total in zip(vectors, totals, strict=True):
                if self.task.schedule.may_saturate:
                    code.assign(total, op("dot_u8_saturating", splat, vector, total))
                else:
                    code.assign(total, self.task.operands.added(splat, vector, total))

    def _pair_of_steps(self, sums: Sums, place: Index, elements: Elements, *, is_negative: bool) -> None:
        code, lanes = self.task.code, self.task.schedule.lanes
        vectors = list(zip(*(self._panel_row(self.segment.first + place + n) for n in (0, 1)), strict=True))
        for *pair, totals in zip(elements(place), elements(place + 1), sums, strict=True):
            splats = [code.local(element, lanes) for element in pair]
            for b, total in zip(vectors, totals, strict=True):
                add_pair(code, total, splats, b, is_negative=is_negative)

    def _prefetch(self, place: Index, steps: int, height: int) -> None:
        """Prefetch the cache lines that are due during so many `steps` from `place`."""
        task, ahead = self.task, self.ahead
        if ahead is None:
            if self.panel.tensor.role == "variable" and task.schedule.lanes > 1 and height < task.schedule.rows:
                self._prefetch_in_place(place + STEPS_AHEAD, steps)
            return
        pace = ahead.pace
        if not isinstance(pace, int) and 2 * height < task.schedule.rows:
            return  # So low a tile is the only one. It streams the panel, and a second stream would slow that down.
        if not isinstance(pace, int):
            # The row count is free. A low tile occurs only if there are few tiles, so it prefetches all of the panel.
            pace = ahead.whole_pace if height < task.schedule.rows - 1 else 1
        for line in range(0, pace * steps, CACHE_LINE_BYTES // ahead.tensor.dtype.itemsize):
            for start in ahead.starts:
                task.code.add(Prefetch(ahead.tensor, start + place * ahead.pace + line))

    def _prefetch_in_place(self, place: Index, steps: int) -> None:
        panel, vector_bytes = self.panel, self.task.schedule.lanes * self.panel.tensor.dtype.itemsize
        for step in range(steps):
            for start in panel.starts[:: max(CACHE_LINE_BYTES // vector_bytes, 1)]:
                self.task.code.add(Prefetch(panel.tensor, start + (self.segment.first + place + step) * panel.stride))

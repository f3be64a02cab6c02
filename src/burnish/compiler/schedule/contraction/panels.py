"""Gives a task its panels of the right operand: each is [*depth, width], with zeros beyond the last column.

Constant weights are packed in strips of columns, as [strip, *depth, column]. Usually a strip is a panel. But the
variants of a library have tiles of different widths. They share strips, and a panel may be several or a part of one:

    strips of 16:    | 0 | 1 | 2 | 3 | 4 | 5 |
    panels of 48:    |     0     |     1     |
    panels of 24:    |  0  |  1  |  2  |  3  |
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

from burnish.compiler.ir.expr import FALSE, TRUE, Expr, Load, Lookup, Tensor, combined, guard, inside, op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import (
    Index,
    Var,
    ceil_div,
    extents,
    flatten,
    maximum,
    minimum,
    nominal,
    product,
    stride,
    unflatten,
)
from burnish.compiler.ir.loops import Prefetch
from burnish.compiler.ir.node import contains, find, substitute
from burnish.compiler.ir.program import STRIP, Recipe
from burnish.compiler.ir.scalars import FLOAT32, INT32
from burnish.compiler.schedule.builder import lane_of, transposed
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.packing import Packing
from burnish.compiler.schedule.contraction.pairing import PairedPacking, StepSquares
from burnish.compiler.schedule.contraction.saturation import RiskyWeights, can_test
from burnish.compiler.schedule.contraction.segments import Segment

LONGEST_STRIDE = 128  # elements: rows that lie further apart would use only a few of the cache's sets


@dataclass(frozen=True, slots=True)
class Panel:
    tensor: Tensor
    starts: tuple[Index, ...]  # within `tensor`, of each of a tile's vectors at the first step of the whole depth
    stride: int  # from one step to the next
    number: Index  # among all panels
    slot: Index  # among the task's
    is_full: Expr
    risky: Load | None  # the first word of its `RiskyWeights`, if it has them
    summands: tuple[Index, ...] = (0,)  # if it is a sum of panels, how far each lies from the first

    def at(self, offset: Index) -> Expr:
        return combined("add", (self.tensor[offset + distance] for distance in self.summands))


@dataclass(frozen=True, slots=True)
class Lookahead:
    """A tile's share of what comes next, to prefetch: `pace` elements a step from each start."""

    tensor: Tensor
    starts: tuple[Index, ...]
    pace: Index
    whole_pace: int  # of a tile that shares with no other


class Panels:
    """A task's panels. A constant is packed at compile time. Anything else is read in place, or packed by the task."""

    def __init__(self, task: Blocking, stage: Stage) -> None:
        self.task, operands, per_task = task, task.operands, task.schedule.panels
        self.first = task.panel_group * per_task
        self.count: Index = per_task
        if task.panel_groups * per_task != task.panel_count:
            self.first = task.first_panel(task.panel_group)
            self.count = task.code.let(task.first_panel(task.panel_group + 1) - self.first, per_task + 1)
        self.strip = task.schedule.strip or task.width
        self.packing = _packing(task, stage, self.strip) if operands.is_packed else None
        self.recipes: dict[Tensor, Recipe] = {}  # for the constants that the task reads in place of `b`
        self.in_place = None if self.packing else _readable_in_place(task)
        if self.in_place is not None:
            self.tensor = self.in_place.tensor
        elif self.packing is None:
            self.tensor = task.code.scratch(task.segments.longest * task.width, operands.b.dtype)
        else:
            self.tensor = Tensor(
                f"packed_for_{stage.output}", (product(self.packing.shape),), operands.b.dtype, "constant"
            )
            self.recipes[self.tensor] = self.packing
        self.stored = self.tensor  # what is read from memory
        if operands.widens:
            self.tensor = task.code.scratch(task.segments.longest * task.width, operands.b.dtype)
        self._strip_size = self.packing.shape[-2] * self.strip if self.packing else 0
        self._steps_per_row = 2 if operands.widens else 1
        # A whole panel is one run of memory, and a segment of it is one in each strip.
        run_width = self.strip if task.segments.is_split and self.packing else task.width
        self._runs, self._whole_pace = -(-task.width // run_width), run_width // self._steps_per_row
        if isinstance(self.packing, PairedPacking):
            squares = StepSquares(self.packing.tensor, self.packing)
            self._step_squares = Tensor(f"squares_for_{stage.output}", (product(squares.shape),), FLOAT32, "constant")
            self.recipes[self._step_squares] = squares
        self._risky: Tensor | None = None
        if self.packing and task.schedule.may_saturate and can_test(operands):
            risky = RiskyWeights(self.packing.tensor, self.packing, task.width)
            self._risky = Tensor(f"risky{task.width}_for_{stage.output}", (product(risky.shape),), INT32, "constant")
            self.recipes[self._risky] = risky

    def _risky_weights(self, number: Index) -> Load | None:
        task, grid = self.task, (*extents(self.task.operands.batch), self.task.panel_count)
        first = flatten((*task.batch.values(), number), grid) * task.depth
        return None if self._risky is None else Load(self._risky, (first,))

    def step_square(self, segment: Segment) -> Expr:
        """For Winograd's inner product, the size of the weights at the step that the segment's axes name."""
        task, step = self.task, segment.first + flatten(segment.axes, extents(segment.axes))
        return self._step_squares[flatten((*task.batch.values(), step), (*extents(task.operands.batch), task.depth))]

    def each(self, segment: Segment) -> Iterator[Panel]:
        """Write the loop over the task's panels. If some are sums, its body is written once for each kind."""
        task = self.task
        for slot in task.code.loop(task.schedule.panels, 0, self.count):
            number, firsts = self.first + slot, range(0, task.width, task.schedule.lanes)
            if self.in_place is not None:
                starts = tuple(self._offset(self.in_place, number * task.width + first) for first in firsts)
                step = nominal(stride(self.in_place.indices[0], task.operands.depth[0]) or 0)
            elif self.tensor.role == "constant":
                starts, step = self._stored_starts(number), self.strip
            else:
                starts, step = self._scratch_starts(segment), task.width
            panel = Panel(self.tensor, starts, step, number, slot, self._is_full(slot), self._risky_weights(number))
            if task.operands.widens:
                self._widen(panel, segment)
            elif self.tensor.role == "scratch":
                self._pack(panel, segment)
            matrix_sum = task.operands.matrix_sum
            for is_sum in task.code.either(substitute(matrix_sum.condition, task.batch) if matrix_sum else FALSE):
                if matrix_sum and is_sum:
                    matrices = substitute(matrix_sum.other - matrix_sum.own, task.batch)
                    yield replace(panel, summands=(0, matrices * self._grid[-1] * self._strip_size))
                else:
                    yield panel

    def for_copy(self, panel: Panel, segment: Segment) -> Panel:
        """Room in scratch memory for one segment of the panel."""
        task = self.task
        tensor = task.code.scratch(task.segments.longest * task.width, panel.tensor.dtype)
        return replace(panel, tensor=tensor, starts=self._scratch_starts(segment), stride=task.width, summands=(0,))

    def _scratch_starts(self, segment: Segment) -> tuple[Index, ...]:
        """The `starts` of a panel of which only this segment is in scratch memory."""
        width = self.task.width
        return tuple(first - segment.first * width for first in range(0, width, self.task.schedule.lanes))

    def _stored_starts(self, number: Index) -> tuple[Index, ...]:
        """Where each vector of a panel starts among the packed weights."""
        task, strip, lanes = self.task, self.strip, self.task.schedule.lanes
        together = gcd(task.width, strip)  # so many columns always lie in one strip
        last = self._grid[-1] * strip - together
        starts: list[Index] = []
        for offset in range(0, task.width, together):
            column = number * task.width + offset
            # The last panel may reach beyond the last strip. It then reads other columns, whose sums are not stored.
            overhangs = nominal(task.panel_count - 1) * task.width + offset > last
            if overhangs or together < strip:
                column = task.code.let(minimum(column, last) if overhangs else column, last + 1)
                start = self._strip_start(column // strip) + column % strip
                start = task.code.let(start, self.stored.size)
            else:
                start = self._strip_start(column // strip)
            starts += [start + place for place in range(0, together, lanes)]
        return tuple(starts)

    def _offset(self, b: Load, column: Index) -> Index:
        """Where a vector of columns starts in `b`. One beyond the last reads the last again, and is not stored."""
        task, lanes = self.task, self.task.schedule.lanes
        (depth,), extent = task.operands.depth, task.operands.column.extent
        if extent % task.width != 0:
            column = minimum(column, (extent - 1) // lanes * lanes)
        offset = substitute(b.indices[0], task.batch | {depth: 0, task.operands.column: column})
        return task.code.let(offset, b.tensor.size) if task.operands.is_in_strips else offset

    @property
    def _grid(self) -> tuple[int, ...]:
        """The extents of the batch, and the number of strips."""
        assert self.packing
        return self.packing.shape[:-2]

    def _strip_start(self, number: Index) -> Index:
        batch, matrix_sum = self.task.batch, self.task.operands.matrix_sum
        matrix = [substitute(matrix_sum.own, batch)] if matrix_sum else batch.values()
        return flatten((*matrix, number), self._grid) * self._strip_size

    def _widen(self, panel: Panel, segment: Segment) -> None:
        """Write the loop that widens one segment of a panel from bytes to int16, into the task's scratch memory."""
        task, code, starts = self.task, self.task.code, self._stored_starts(panel.number)
        lane = lane_of(task.schedule.lanes)
        for word in code.loop(task.segments.longest // 2, 0, segment.length // 2):
            for start, columns in zip(starts, task.vectors, strict=True):
                words = code.local(self.stored[start + (segment.first // 2 + word) * self.strip + lane])
                for half, name in enumerate(("widen_low", "widen_high")):
                    code.store(self.tensor, (2 * word + half) * task.width + columns, op(name, words))

    def following(self, panel: Panel, segment: Segment) -> Index:
        """Where the weights start that are new after this segment of this panel, for this task or the next."""
        task, segments, strip = self.task, self.task.segments, self.strip
        if self.packing is None:
            return (panel.number + 1) * task.width * task.depth
        known = strip - gcd(task.width, strip)  # at most so many of a panel's columns came with the one before
        if not segments.is_split:
            return self._strip_start(0) + ((panel.number + 1) * task.width + known) * (self._strip_size // strip)
        number, slot = segment.number + (panel.slot + 1) // self.count, (panel.slot + 1) % self.count
        column = (self.first + slot + number // segments.count * self.count) * task.width + known
        row = segments.first_of(number % segments.count) // self._steps_per_row
        return task.code.let(self._strip_start(column // strip) + row * strip, 2**60)

    def pace(self, sharers: Index) -> Index:
        """The elements that a tile prefetches in each step, if so many tiles share what comes next."""
        return self.task.code.let(ceil_div(self._whole_pace, maximum(sharers // self._runs, 1)), self._whole_pace + 1)

    def lookahead(self, panel: Panel, following: Index, sharer: Index, pace: Index) -> Lookahead | None:
        """The share of the tile with the number `sharer`, if there is prefetching. Tiles take the runs in turn."""
        if not self.task.schedule.prefetch or self.stored.role != "constant":
            return None
        run, turn = sharer % self._runs, sharer // self._runs
        start = following + run * self._strip_size + self.task.segments.longest * turn * pace
        if self._runs > 1:
            start = self.task.code.let(start, 2**60)
        return Lookahead(self.stored, tuple(start + each for each in panel.summands), pace, self._whole_pace)

    def _is_full(self, slot: Index) -> Expr:
        columns, width = self.task.operands.column.extent, self.task.width
        return TRUE if columns % width == 0 else inside((self.first + slot + 1) * width - 1, columns)

    def _pack(self, panel: Panel, segment: Segment) -> None:
        """Write the loops that pack one segment of a panel into the task's scratch memory."""
        task, (*loops, last) = self.task, segment.axes
        code, operands, lanes, lane = task.code, task.operands, task.schedule.lanes, lane_of(task.schedule.lanes)
        position = flatten(segment.axes, extents(segment.axes))
        depth = dict(zip(operands.depth, unflatten(segment.first + position, extents(operands.depth)), strict=True))
        b = substitute(operands.b, task.batch | depth)

        def element(k: dict[Var, Index], place: Index, is_full: bool) -> Expr:
            column = panel.number * task.width + place
            value = substitute(b, {**k, operands.column: column})
            return value if is_full else guard(inside(column, operands.column.extent), value, 0)

        # Where `b` is contiguous along the depth, as attention's keys are, squares of it are transposed in registers.
        runs_along_depth = isinstance(b, Load) and stride(b.indices[0], last) == 1
        transposes = lanes > 1 and runs_along_depth and operands.depth[-1].extent % lanes == 0
        for is_full in code.either(panel.is_full):
            if not transposes:
                for k in code.nest(segment.axes):
                    for columns in task.vectors:
                        place = substitute(position, k) * task.width + columns
                        code.store(self.tensor, place, element(k, columns, is_full))
                continue
            for square in code.nest([Var(task.schedule.vectors, "g0"), *loops, Var(last.extent // lanes, "g1")]):
                vector, *outer, step = square.values()
                k = dict(zip(loops, outer, strict=True))
                along = k | {last: step * lanes + lane}
                squares = last.extent // lanes  # along the depth
                # No hardware prefetcher follows this order. So prefetch the columns two vectors on, in that of memory.
                for n in range(lanes):
                    line = step * lanes + n
                    place = (vector + 2) * lanes + line // squares
                    ahead = element(k | {last: line % squares * lanes}, place, is_full=True)
                    if isinstance(ahead, Load) and not contains(Lookup, ahead):
                        code.add(Prefetch(ahead.tensor, ahead.indices[0]))
                stripes = [code.local(element(along, vector * lanes + n, is_full), lanes) for n in range(lanes)]
                for n, row in enumerate(transposed(stripes)):
                    start = substitute(position, k | {last: step * lanes + n}) * task.width
                    code.store(self.tensor, start + vector * lanes + lane, row)


def _readable_in_place(task: Blocking) -> Load | None:
    """Return `b` if it lies nearly as panels do, as a tied embedding and the values of a key/value cache do."""
    b, (depth, *others), column = task.operands.b, task.operands.depth, task.operands.column
    if not isinstance(b, Load) or others or contains(Lookup, b):
        return None
    if task.operands.is_in_strips:
        return b if STRIP % task.schedule.lanes == 0 else None
    if column.extent % task.width != 0:
        return None
    step = stride(b.indices[0], depth)
    return b if stride(b.indices[0], column) == 1 and isinstance(step, int) and 0 < step <= LONGEST_STRIDE else None


def _packing(task: Blocking, stage: Stage, width: int) -> Packing:
    operands, segments = task.operands, task.segments
    b, batch = operands.b, operands.batch
    if operands.matrix_sum:
        b, batch = operands.matrix_sum.element, (operands.matrix_sum.number,)
    fields = find(Tensor, b)[0], b, batch, operands.stored_depth, operands.column, width
    flushes = stage.may_flush == "weights" and not operands.dot
    if not task.schedule.pairing:
        return Packing(*fields, flushes)
    return PairedPacking(*fields, flushes, tuple(nominal(segments.first_of(n)) for n in range(nominal(segments.count))))

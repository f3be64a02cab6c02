"""Gives a task its panels of the right operand: each is [*depth, width], with zeros beyond the last column."""

from collections.abc import Iterator
from dataclasses import dataclass

from burnish.compiler.ir.expr import TRUE, Expr, Load, Lookup, Tensor, guard, inside
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, extents, flatten, nominal, product, stride, unflatten
from burnish.compiler.ir.loops import Prefetch
from burnish.compiler.ir.node import contains, find, substitute
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.scalars import FLOAT32
from burnish.compiler.schedule.builder import lane_of, transposed
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.packing import Packing
from burnish.compiler.schedule.contraction.pairing import PairedPacking, StepSquares
from burnish.compiler.schedule.contraction.segments import Segment

LONGEST_STRIDE = 128  # elements: rows that lie further apart would use only a few of the cache's sets


@dataclass(frozen=True, slots=True)
class Panel:
    tensor: Tensor
    start: Index  # within `tensor`, of the first step of the whole depth
    stride: int  # from one step to the next
    number: Index  # among all panels
    slot: Index  # among the task's
    is_full: Expr


class Panels:
    """A task's panels. A constant is packed at compile time. Anything else is read in place, or packed by the task."""

    def __init__(self, task: Blocking, stage: Stage) -> None:
        self.task, operands, per_task = task, task.operands, task.schedule.panels
        self.first = task.panel_group * per_task
        self.count: Index = per_task
        if task.panel_groups * per_task != task.panel_count:
            self.first = task.first_panel(task.panel_group)
            self.count = task.code.let(task.first_panel(task.panel_group + 1) - self.first, per_task + 1)
        self.packing = _packing(task, stage) if operands.is_packed else None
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
        if isinstance(self.packing, PairedPacking):
            squares = StepSquares(self.packing.tensor, self.packing)
            self._step_squares = Tensor(f"squares_for_{stage.output}", (product(squares.shape),), FLOAT32, "constant")
            self.recipes[self._step_squares] = squares

    def step_square(self, segment: Segment) -> Expr:
        """For Winograd's inner product, the size of the weights at the step that the segment's axes name."""
        task, step = self.task, segment.first + flatten(segment.axes, extents(segment.axes))
        return self._step_squares[flatten((*task.batch.values(), step), (*extents(task.operands.batch), task.depth))]

    def each(self, segment: Segment) -> Iterator[Panel]:
        """Write the loop over the task's panels."""
        for slot in self.task.code.loop(self.task.schedule.panels, 0, self.count):
            task, number = self.task, self.first + slot
            start, step = self._start(slot) if self.packing else -segment.first * task.width, task.width
            if self.in_place is not None:
                (offset,), (depth,) = self.in_place.indices, task.operands.depth
                start = substitute(offset, task.batch | {depth: 0, task.operands.column: number * task.width})
                step = nominal(stride(offset, depth) or 0)
            panel = Panel(self.tensor, start, step, number, slot, self._is_full(slot))
            if self.tensor.role == "scratch":
                self._pack(panel, segment)
            yield panel

    def following(self, panel: Panel, segment: Segment) -> Index:
        """Where the weights start that are used after this segment of this panel, by this task or the next."""
        segments = self.task.segments
        if not segments.is_split or self.packing is None:
            return self._start(panel.slot + 1)
        number, slot = segment.number + (panel.slot + 1) // self.count, (panel.slot + 1) % self.count
        start = self._start(slot + number // segments.count * self.count)
        return self.task.code.let(start + segments.first_of(number % segments.count) * self.task.width, 2**60)

    def _start(self, slot: Index) -> Index:
        if self.packing is None:
            return 0
        *grid, rows, width = self.packing.shape
        return flatten((*self.task.batch.values(), self.first + slot), grid) * rows * width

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
                for n in range(lanes):  # the next panel, since no hardware prefetcher follows this order
                    ahead = element(k | {last: step * lanes}, task.width + vector * lanes + n, is_full=True)
                    if isinstance(ahead, Load) and not contains(Lookup, ahead):
                        code.add(Prefetch(ahead.tensor, ahead.indices[0]))
                stripes = [code.local(element(along, vector * lanes + n, is_full), lanes) for n in range(lanes)]
                for n, row in enumerate(transposed(stripes)):
                    start = substitute(position, k | {last: step * lanes + n}) * task.width
                    code.store(self.tensor, start + vector * lanes + lane, row)


def _readable_in_place(task: Blocking) -> Load | None:
    """Return `b` if it lies nearly as panels do, as the values of a key/value cache do."""
    b, (depth, *others), column = task.operands.b, task.operands.depth, task.operands.column
    if not isinstance(b, Load) or others or contains(Lookup, b) or column.extent % task.width != 0:
        return None
    step = stride(b.indices[0], depth)
    return b if stride(b.indices[0], column) == 1 and isinstance(step, int) and 0 < step <= LONGEST_STRIDE else None


def _packing(task: Blocking, stage: Stage) -> Packing:
    operands, segments = task.operands, task.segments
    fields = find(Tensor, operands.b)[0], operands.b, operands.batch, operands.depth, operands.column, task.width
    flushes = stage.may_flush == "weights" and not operands.dot
    if not task.schedule.pairing:
        return Packing(*fields, flushes)
    return PairedPacking(*fields, flushes, tuple(nominal(segments.first_of(n)) for n in range(nominal(segments.count))))

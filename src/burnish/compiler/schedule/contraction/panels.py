"""Gives a task its panels of the right operand: each is [*depth, width], with zeros beyond the last column."""

from collections.abc import Iterator
from dataclasses import dataclass

from burnish.compiler.ir.expr import TRUE, Expr, Load, Tensor, guard, inside
from burnish.compiler.ir.index import Index, Var, extents, flatten, minimum, nominal, product, stride
from burnish.compiler.ir.node import find, substitute
from burnish.compiler.schedule.builder import lane_of, transposed
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.packing import Packing
from burnish.compiler.schedule.contraction.pairing import PairedPacking
from burnish.compiler.schedule.contraction.segments import Segment


@dataclass(frozen=True, slots=True)
class Panel:
    tensor: Tensor
    start: Index  # within `tensor`
    number: Index  # among all panels
    slot: Index  # among the task's
    is_full: Expr


class Panels:
    """They are parts of a constant, as packing.py arranges them. Otherwise a task has only one, and packs it itself."""

    def __init__(self, task: Blocking, name: str) -> None:
        self.task, operands, per_task = task, task.operands, task.schedule.panels
        self.first = task.panel_group * per_task
        self.count = per_task if task.panel_count % per_task == 0 else minimum(task.panel_count - self.first, per_task)
        self.packing = _packing(task) if operands.is_packed else None
        if self.packing is None:
            self.tensor = task.code.scratch(task.depth * task.width, operands.b.dtype)
            self._pack()
        else:
            self.tensor = Tensor(name, (product(self.packing.shape),), operands.b.dtype, "constant")

    def each(self) -> Iterator[Panel]:
        """Write the loop over the task's panels."""
        for slot in self.task.code.loop(self.task.schedule.panels, 0, self.count):
            yield Panel(self.tensor, self._start(slot), self.first + slot, slot, self._is_full(slot))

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

    def _pack(self) -> None:
        """Write the loops that pack the task's panel into its scratch memory."""
        task = self.task
        code, operands, lanes, last = task.code, task.operands, task.schedule.lanes, task.operands.depth[-1]
        runs_along_depth = isinstance(operands.b, Load) and stride(operands.b.indices[0], last) == 1
        for is_full in code.either(self._is_full(0)):
            if lanes > 1 and runs_along_depth and last.extent % lanes == 0:
                self._pack_transposing(is_full)
                continue
            for k in code.nest(operands.depth):
                for columns in task.vectors:
                    code.store(self.tensor, self._row_start(k) + columns, self._element(k, columns, is_full))

    def _pack_transposing(self, is_full: bool) -> None:
        """Where `b` is contiguous along the depth, as attention's keys are, squares are transposed in registers."""
        code, lanes, (*loops, last) = self.task.code, self.task.schedule.lanes, self.task.operands.depth
        for square in code.nest([Var(self.task.schedule.vectors, "g0"), *loops, Var(last.extent // lanes, "g1")]):
            vector, *outer, step = square.values()
            k = dict(zip(loops, outer, strict=True))
            along = k | {last: step * lanes + lane_of(lanes)}
            columns = [code.local(self._element(along, vector * lanes + n, is_full), lanes) for n in range(lanes)]
            for n, row in enumerate(transposed(columns)):
                start = self._row_start(k | {last: step * lanes + n})
                code.store(self.tensor, start + vector * lanes + lane_of(lanes), row)

    def _element(self, k: dict[Var, Index], place: Index, is_full: bool) -> Expr:
        """The element of `b` at depth `k` and at `place` within the panel."""
        operands, column = self.task.operands, self.first * self.task.width + place
        value = substitute(operands.b, {**self.task.batch, **k, operands.column: column})
        return value if is_full else guard(inside(column, operands.column.extent), value, 0)

    def _row_start(self, k: dict[Var, Index]) -> Index:
        return flatten(list(k.values()), extents(k)) * self.task.width


def _packing(task: Blocking) -> Packing:
    operands, segments = task.operands, task.segments
    fields = find(Tensor, operands.b)[0], operands.b, operands.batch, operands.depth, operands.column, task.width
    if not task.schedule.pairing:
        return Packing(*fields)
    return PairedPacking(*fields, tuple(nominal(segments.first_of(n)) for n in range(nominal(segments.count))))

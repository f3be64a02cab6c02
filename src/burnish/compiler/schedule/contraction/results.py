"""Takes a tile's sums from the microkernel to the output: through the totals of its segments, and the epilogue."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from burnish.compiler.ir.expr import TRUE, Expr, Tensor, cast, guard, inside
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, minimum
from burnish.compiler.ir.scalars import FLOAT64
from burnish.compiler.schedule.builder import lane_of
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.panels import Panel
from burnish.compiler.schedule.contraction.segments import Segment
from burnish.compiler.schedule.interleaving import store_in_turns

RowSums: TypeAlias = tuple[dict[Var, Index], Sequence[Expr]]  # the values of a row's axes, and its vectors of sums


def write_epilogue(stage: Stage, task: Blocking, panel: Panel, rows: Iterable[RowSums], *, is_full: bool) -> None:
    """Compute and store some rows of a tile, from their sums."""
    column, elements = task.operands.column, []
    for row, sums in rows:
        for columns, total in zip(task.vectors, sums, strict=True):
            index = panel.number * task.width + columns
            element = stage.substitute({**row, column: index, stage.reductions[0]: total})
            if is_full:
                elements.append(element)
            else:
                for _ in task.code.when(inside(index, column.extent)):
                    task.code.store(stage.output, element.index[0], element.body)
    store_in_turns(task.code, elements, task.schedule.epilogue_rows * task.schedule.vectors)


class StoredSums:
    """The sums of so many tiles of one panel in scratch memory, row by row, from where a loop runs the epilogue."""

    def __init__(self, stage: Stage, task: Blocking, tiles: int = 1) -> None:
        schedule, dtype = task.schedule, task.operands.a.dtype
        self.stage, self.task, self.rows = stage, task, tiles * schedule.rows
        self.tensor = task.code.scratch(self.rows * task.width, dtype)
        self.totals: Tensor | None = None
        if task.segments.is_split:  # a float32 total of a long sum would drift
            size = schedule.panels * schedule.block_tiles * schedule.rows * task.width
            self.totals = task.code.scratch(size, FLOAT64 if task.operands.is_long else dtype)

    def row(self, number: Index) -> list[Expr]:
        return [self.tensor[number * self.task.width + columns] for columns in self.task.vectors]

    def store_row(self, number: Index, sums: Sequence[Expr]) -> None:
        for columns, total in zip(self.task.vectors, sums, strict=True):
            self.task.code.store(self.tensor, number * self.task.width + columns, total)

    def finish(
        self, panel: Panel, segment: Segment, tile: Index, top: Index, height: Index, is_stored: Expr = TRUE
    ) -> None:
        """Add a segment's sums to the totals, and run the epilogue after the last segment.

        They start with the task's tile number `tile`, at row `top`. A full panel's epilogue is left out unless
        `is_stored` holds.
        """
        task, code = self.task, self.task.code
        if self.totals is not None:
            self._add_to_totals(self.totals, panel.slot * task.schedule.block_tiles + tile, height, segment)
        for _ in code.when(inside(task.segments.count - 1 - segment.number, 1)):
            for is_full in code.either(panel.is_full):
                for _ in code.when(is_stored if is_full else TRUE):
                    for rows in self._row_groups(height, task.schedule.epilogue_rows if is_full else 1):
                        sums = [(task.at_row(top + row), self.row(row)) for row in rows]
                        write_epilogue(self.stage, task, panel, sums, is_full=is_full)

    def _row_groups(self, height: Index, size: int) -> Iterator[list[Index]]:
        """Write a loop over the rows, `size` at a time. The last group may repeat the last row."""
        code = self.task.code
        for group in code.loop(self.rows, 0, ceil_div(height, size)):
            others = (code.let(minimum(group * size + n, height - 1), self.rows) for n in range(1, size))
            yield [group * size, *others]

    def _add_to_totals(self, totals: Tensor, slot: Index, height: Index, segment: Segment) -> None:
        """The new totals also replace the segment's sums."""
        code, schedule, sums = self.task.code, self.task.schedule, self.tensor
        for _ in code.when(inside(1, self.task.segments.count)):
            for row in code.loop(self.rows, 0, height):
                for vector in range(schedule.vectors):
                    at = (row * schedule.vectors + vector) * schedule.lanes + lane_of(schedule.lanes)
                    place = slot * schedule.rows * self.task.width + at
                    earlier = guard(inside(0, segment.number), totals[place], 0)
                    total = code.local(cast(sums[at], totals.dtype) + earlier)
                    code.store(totals, place, total)
                    code.store(sums, at, cast(total, sums.dtype))

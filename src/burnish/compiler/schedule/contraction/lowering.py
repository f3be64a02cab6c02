"""Lowers a contraction: the loops over a task's segments, panels and register tiles, and the tiles' epilogues."""

from collections.abc import Sequence

from burnish.compiler.ir.expr import FALSE, TRUE, Expr, Tensor, cast, guard, inside
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, clamp, maximum
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.scalars import FLOAT64
from burnish.compiler.schedule.builder import lane_of
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.decisions import ContractionSchedule
from burnish.compiler.schedule.contraction.microkernel import Lookahead, Microkernel
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.contraction.pairing import ScaledRows
from burnish.compiler.schedule.contraction.panels import Panel, Panels
from burnish.compiler.schedule.contraction.segments import Segment


def lower(stage: Stage, schedule: ContractionSchedule) -> tuple[Function, dict[Tensor, Recipe]]:
    """The function, and the recipes for its packed weights, if it has any."""
    task = Blocking(Operands.of(stage, has_vectors=schedule.lanes > 1), schedule)
    panels = Panels(task, stage)
    _Tiles(stage, task, panels).write()
    return task.code.function(stage.output), panels.recipes


class _Tiles:
    """The rows are evened out over the tiles, since a last tile of one row would take as long as one of four.

    So the first `tall_count` tiles have `height` rows, and the others one less. Each height that may occur has a
    microkernel of its own. The usual tiles run their epilogue straight from the registers. The others store their
    sums in `results`, and share one loop that runs it from there, which keeps the code small.
    """

    def __init__(self, stage: Stage, task: Blocking, panels: Panels) -> None:
        self.stage, self.task, self.panels = stage, task, panels
        code, schedule, count = task.code, task.schedule, task.tile_count
        self.height = code.let(ceil_div(task.row_count, maximum(count, 1)), schedule.rows + 1)
        self.tall_count = code.let(task.row_count - count * (self.height - 1), count + 1)
        if isinstance(self.height, int):
            self.heights = [self.height] if self.tall_count == count else [self.height, self.height - 1]
            self.usual_heights = self.heights
        else:
            self.heights = list(range(schedule.rows, 0, -1))
            self.usual_heights = self.heights[:1]
        if schedule.loop_epilogue or task.segments.is_split:
            self.usual_heights = []
        self.first, self.end = task.first_tile(task.block), task.first_tile(task.block + 1)
        tile_size, dtype = schedule.rows * task.width, task.operands.a.dtype
        self.results = self.totals = self.scaled = None
        if task.operands.column.extent % task.width != 0 or self.usual_heights != self.heights:
            self.results = code.scratch(tile_size, dtype)
        if task.segments.is_split:  # a float32 total of a long sum would drift
            size = schedule.panels * schedule.block_tiles * tile_size
            self.totals = code.scratch(size, FLOAT64 if task.operands.is_long else dtype)
        if schedule.pairing:
            self.scaled = ScaledRows(code, schedule.block_tiles * schedule.rows, task.segments.longest, schedule.lanes)

    def write(self) -> None:
        task, code = self.task, self.task.code
        # The tiles that use a panel in succession share the work of prefetching what comes next.
        is_grouped = task.schedule.panels == 1 and not task.segments.is_split
        blocks = task.group_count * (1 if is_grouped else task.blocks_per_group)
        pace = code.let(ceil_div(task.width, maximum(task.tile_count // blocks, 1)), task.width + 1)
        first_sharer = task.first_tile(0) if is_grouped else self.first
        for segment in task.segments.each(code):
            if self.scaled is not None:
                self._scale_rows(self.scaled, segment)
            for panel in self.panels.each(segment):
                following = self.panels.following(panel, segment)
                for tile in code.loop(task.tile_count, self.first, self.end):
                    ahead = Lookahead(following + task.segments.longest * (tile - first_sharer) * pace, pace)
                    self._tile(Microkernel(task, panel, segment, ahead), tile)

    def _top(self, tile: Index) -> Index:
        """The number of a tile's first row. For the tile after the last, it is the number of rows."""
        return self.task.code.let(tile * (self.height - 1) + clamp(tile, 0, self.tall_count), self.task.row_count + 1)

    def _scale_rows(self, scaled: ScaledRows, segment: Segment) -> None:
        task, top = self.task, self._top(self.first)
        for row in task.code.loop(task.row_count, top, self._top(self.end)):
            element = substitute(task.operands.merged_depth[0], {**segment.values, **task.at_row(row)})
            scaled.fill(row - top, element, self.panels.step_square(segment), segment.axes)

    def _tile(self, kernel: Microkernel, tile: Index) -> None:
        task, code = self.task, self.task.code
        top = code.let(tile * (self.height - 1) + clamp(tile, 0, self.tall_count), task.row_count)
        own_height = code.let(self.height - 1 + clamp(self.tall_count - tile, 0, 1), task.schedule.rows + 1)
        for height in self.heights:
            for _ in code.when(inside(own_height - height, 1)):
                # Few tiles are lower than the first, so simpler loops for those save code and cost no time.
                lack = self.heights[0] - height
                sums: Sequence[Sequence[Expr]]
                rows = [task.at_row(top + row) for row in range(height)]
                if self.scaled is None:
                    sums = kernel.multiply(rows, max(task.schedule.unroll // 2**lack, 1))
                else:
                    first = top - self._top(self.first)
                    sums = kernel.multiply_paired(self.scaled, [first + n for n in range(height)], is_usual=lack < 2)
                self._leave_registers(kernel.panel, rows, sums)
        if self.results is None:
            return
        if self.totals is not None:
            slot = kernel.panel.slot * task.schedule.block_tiles + tile - self.first
            self._add_to_totals(self.results, self.totals, slot, own_height, kernel.segment)
        for _ in code.when(inside(task.segments.count - 1 - kernel.segment.number, 1)):
            self._finish_from_memory(kernel.panel, self.results, top, own_height)

    def _leave_registers(self, panel: Panel, rows: Sequence[dict[Var, Index]], sums: Sequence[Sequence[Expr]]) -> None:
        task = self.task
        for is_usual in task.code.either(panel.is_full if len(rows) in self.usual_heights else FALSE):
            for number, (row, totals) in enumerate(zip(rows, sums, strict=True)):
                if is_usual or self.results is None:
                    self._epilogue(panel, row, totals, is_full=True)
                    continue
                for columns, total in zip(task.vectors, totals, strict=True):
                    task.code.store(self.results, number * task.width + columns, total)

    def _add_to_totals(self, results: Tensor, totals: Tensor, slot: Index, height: Index, segment: Segment) -> None:
        """Add one segment's results to the tile's totals, which then replace them."""
        code, schedule = self.task.code, self.task.schedule
        for _ in code.when(inside(1, self.task.segments.count)):
            for row in code.loop(schedule.rows, 0, height):
                for vector in range(schedule.vectors):
                    at = (row * schedule.vectors + vector) * schedule.lanes + lane_of(schedule.lanes)
                    place = slot * results.size + at
                    earlier = guard(inside(0, segment.number), totals[place], 0)
                    total = code.local(cast(results[at], totals.dtype) + earlier)
                    code.store(totals, place, total)
                    code.store(results, at, cast(total, results.dtype))

    def _finish_from_memory(self, panel: Panel, results: Tensor, top: Index, height: Index) -> None:
        task, code = self.task, self.task.code
        is_unusual = FALSE
        if self.usual_heights != self.heights:
            is_unusual = inside(height, min(self.usual_heights, default=task.schedule.rows + 1))
        for is_full in code.either(panel.is_full):
            for _ in code.when(is_unusual if is_full else TRUE):
                for row in code.loop(task.schedule.rows, 0, height):
                    stored = [results[row * task.width + columns] for columns in task.vectors]
                    self._epilogue(panel, task.at_row(top + row), stored, is_full=is_full)

    def _epilogue(self, panel: Panel, row: dict[Var, Index], totals: Sequence[Expr], *, is_full: bool) -> None:
        """Compute and store one row of a tile, from its sums."""
        stage, task, column = self.stage, self.task, self.task.operands.column
        for columns, total in zip(task.vectors, totals, strict=True):
            index = panel.number * task.width + columns
            element = stage.substitute({**row, column: index, stage.reductions[0]: total})
            for _ in task.code.when(TRUE if is_full else inside(index, column.extent)):
                task.code.store(stage.output, element.index[0], element.body)

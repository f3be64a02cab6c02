"""Lowers a contraction: the loops over a task's segments, panels and register tiles, and the tiles' epilogues."""

from collections.abc import Sequence
from dataclasses import replace

from burnish.compiler.ir.expr import FALSE, Expr, Load, Tensor, inside
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, clamp, maximum, nominal, stride
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.node import find, substitute
from burnish.compiler.ir.program import Recipe
from burnish.compiler.schedule.builder import either_function
from burnish.compiler.schedule.contraction.amx.lowering import AmxTiles
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.decisions import ContractionSchedule
from burnish.compiler.schedule.contraction.microkernel import Microkernel
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.contraction.pairing import ScaledRows
from burnish.compiler.schedule.contraction.panels import Lookahead, Panel, Panels
from burnish.compiler.schedule.contraction.results import StoredSums, write_epilogue
from burnish.compiler.schedule.contraction.segments import Segment


def lower(stage: Stage, schedule: ContractionSchedule) -> tuple[Function, dict[Tensor, Recipe]]:
    """The function, and the recipes for its packed weights, if it has any."""
    task = Blocking(Operands.of(stage, has_vectors=schedule.lanes > 1), schedule)
    panels = Panels(task, stage)
    (AmxTiles if schedule.amx else _Tiles)(stage, task, panels).write()
    function = task.code.function(stage.output)
    if schedule.for_few_rows is not None:
        fewest, other = schedule.for_few_rows  # which reads the same strips
        second, recipes = lower(stage, other)
        return either_function(clamp(task.row_count - fewest + 1, 0, 1), function, second), recipes | panels.recipes
    return function, panels.recipes


class _Tiles:
    """The rows are evened out over the tiles, since a last tile of one row would take as long as one of four.

    So the first `tall_count` tiles have `height` rows, and the others one less. Each height that may occur has a
    microkernel of its own. The usual tiles run their epilogue straight from the registers. The others store their
    sums in memory, and share one loop that runs it from there, which keeps the code small.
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
        self.stored = self.scaled = None
        if task.operands.column.extent % task.width != 0 or self.usual_heights != self.heights:
            self.stored = StoredSums(stage, task)
        if schedule.pairing:
            self.scaled = ScaledRows(code, schedule.block_tiles * schedule.rows, task.segments.longest, schedule.lanes)

    def write(self) -> None:
        task, code = self.task, self.task.code
        # The tiles that use a panel in succession share the work of prefetching what comes next.
        is_grouped = task.schedule.panels == 1 and not task.segments.is_split
        blocks = task.group_count * (1 if is_grouped else task.blocks_per_group)
        pace = self.panels.pace(task.tile_count // blocks)
        first_sharer = task.first_tile(0) if is_grouped else self.first
        for segment in task.segments.each(code):
            if self.scaled is not None:
                self._scale_rows(self.scaled, segment)
            for panel in self.panels.each(segment):
                following = self.panels.following(panel, segment)
                source, start = panel, self.first
                if len(panel.summands) > 1:  # The first tile adds them up, and keeps the sum for the others.
                    source, start = self.panels.for_copy(panel, segment), self.first + 1
                    ahead = self.panels.lookahead(panel, following, self.first - first_sharer, pace)
                    for _ in code.when(inside(0, self.end - self.first)):
                        self._tile(Microkernel(task, panel, segment, ahead, copy=source), self.first)
                for tile in code.loop(task.tile_count, start, self.end):
                    ahead = self.panels.lookahead(panel, following, tile - first_sharer, pace)
                    self._tile(Microkernel(task, source, segment, ahead), tile)

    def _top(self, tile: Index) -> Index:
        """The number of a tile's first row. For the tile after the last, it is the number of rows."""
        return self.task.code.let(tile * (self.height - 1) + clamp(tile, 0, self.tall_count), self.task.row_count + 1)

    def _next_rows(self, panel: Panel, first_row: dict[Var, Index]) -> Lookahead:
        """A tile's share of the rows that take its place in the next block.

        The first panel that meets a block would otherwise wait for all of it. So every panel's tiles fetch a part.
        """
        task, operands, schedule = self.task, self.task.operands, self.task.schedule
        a = find(Load, operands.a)[0]
        tile_size = schedule.rows * nominal(stride(a.indices[0], operands.rows[0]) or 0)
        share = -(-tile_size // nominal(task.panel_count))
        own = substitute(a.indices[0], first_row | dict.fromkeys(operands.depth, 0))
        start = own + schedule.block_tiles * schedule.group_blocks * tile_size + panel.number * share
        pace = -(-share // max(nominal(task.depth), 1))
        return Lookahead(a.tensor, (task.code.let(start, 2**60),), pace, pace)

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
                if task.schedule.prefetch_rows:
                    kernel = replace(kernel, ahead=self._next_rows(kernel.panel, rows[0]))
                if self.scaled is None:
                    sums = kernel.multiply(rows, max(task.schedule.unroll // 2**lack, 1))
                else:
                    first = top - self._top(self.first)
                    sums = kernel.multiply_paired(self.scaled, [first + n for n in range(height)], is_usual=lack < 2)
                self._leave_registers(kernel.panel, rows, sums)
        if self.stored is not None:
            is_unusual = FALSE
            if self.usual_heights != self.heights:
                is_unusual = inside(own_height, min(self.usual_heights, default=task.schedule.rows + 1))
            self.stored.finish(kernel.panel, kernel.segment, tile - self.first, top, own_height, is_unusual)

    def _leave_registers(self, panel: Panel, rows: Sequence[dict[Var, Index]], sums: Sequence[Sequence[Expr]]) -> None:
        task = self.task
        for is_usual in task.code.either(panel.is_full if len(rows) in self.usual_heights else FALSE):
            if is_usual or self.stored is None:
                write_epilogue(self.stage, task, panel, zip(rows, sums, strict=True), is_full=True)
            else:
                for number, totals in enumerate(sums):
                    self.stored.store_row(number, totals)

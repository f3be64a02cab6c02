"""Divides a contraction into tasks. Each multiplies one block of rows by one or several panels of columns."""

from burnish.compiler.ir.index import Index, Var, ceil_div, extents, maximum, minimum, product, unflatten
from burnish.compiler.schedule.builder import LoopBuilder, lane_of
from burnish.compiler.schedule.contraction.decisions import ContractionSchedule
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.contraction.segments import Segments


class Blocking:
    """The grid of tasks, and where the current task lies in it. `code` collects that task's loops.

    Rows are cut into register tiles, tiles are gathered into blocks, and blocks into groups. Consecutive tasks go
    through a group's blocks for one panel and then move to the next panel, so that both stay in the cache.
    """

    def __init__(self, operands: Operands, schedule: ContractionSchedule) -> None:
        self.operands, self.schedule = operands, schedule
        self.width = schedule.vectors * schedule.lanes  # of a panel, in columns
        # For each vector of a tile's row, its columns within the panel.
        self.vectors = [vector * schedule.lanes + lane_of(schedule.lanes) for vector in range(schedule.vectors)]
        self.row_count = product(extents(operands.rows))
        self.depth = product(extents(operands.depth))
        self.segments = Segments(operands.merged_depth[1], schedule.segment or operands.longest_segment)
        self.panel_count = ceil_div(operands.column.extent, self.width)
        self.tile_count = ceil_div(self.row_count, schedule.rows)
        self.group_count = ceil_div(self.tile_count, schedule.block_tiles * schedule.group_blocks)
        self.blocks_per_group: Index = 1
        if schedule.group_blocks > 1:
            self.blocks_per_group = ceil_div(self.tile_count, maximum(self.group_count, 1) * schedule.block_tiles)

        self.panel_groups = ceil_div(self.panel_count, schedule.panels)
        row_tasks = product(extents(operands.batch)) * self.group_count * self.blocks_per_group
        if schedule.panels > 1 and not isinstance(row_tasks, int):  # a run may have far fewer rows than is typical
            wanted = minimum(ceil_div(schedule.fewest_tasks, maximum(row_tasks, 1)), self.panel_count)
            self.panel_groups = maximum(self.panel_groups, wanted)
        grid = [*extents(operands.batch), self.group_count, self.panel_groups, self.blocks_per_group]
        # The code for fewer rows will join this function, and must not have the same names.
        self.code = LoopBuilder(grid, "_amx" if schedule.amx else "_many" if schedule.for_few_rows else "")
        *batch, self.group, self.panel_group, self.block = self.code.place
        self.batch = dict(zip(operands.batch, batch, strict=True))

    def first_tile(self, block: Index) -> Index:
        """Index of the first register tile in row block `block` of this task's group. Blocks are evened out."""
        number, count = self.group * self.blocks_per_group + block, self.group_count * self.blocks_per_group
        return self.code.let(number * self.tile_count // count, self.tile_count + 1)

    def first_panel(self, group: Index) -> Index:
        """Index of the first panel in panel group `group`. These are evened out too."""
        return self.code.let(group * self.panel_count // self.panel_groups, self.panel_count + 1)

    def at_row(self, row: Index) -> dict[Var, Index]:
        """The values of the batch axes and the row axes in row number `row`."""
        axes = self.operands.rows
        place = unflatten(row, extents(axes))
        if len(axes) > 1:  # naming the quotients keeps the addresses affine
            place = tuple(map(self.code.let, place, extents(axes)))
        return self.batch | dict(zip(axes, place, strict=True))

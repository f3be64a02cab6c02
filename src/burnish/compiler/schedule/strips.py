"""Schedules products with blocked weights. They run in the loop nest of nest.py, with one strip's rows as a task.

A register tile has several rows, which share the decoding of the weights. A row that is alone, as in a language model's
step, waits for memory instead, so the weights are prefetched far ahead.
"""

from burnish.compiler.graph.families import weight_axes
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import ceil_div, nominal
from burnish.compiler.ir.program import STRIP
from burnish.compiler.schedule.builder import NO_AXIS
from burnish.compiler.schedule.decisions import Decider
from burnish.compiler.schedule.nest import NestSchedule
from burnish.compiler.schedule.sizes import natural_lanes
from burnish.target import Target

PREFETCHED_ELEMENTS = 1024  # so far ahead; of the codes, that is 4 kB
ROWS_PER_TASK = 256


def _tile_height(target: Target) -> int:
    """Each row needs a register for its total, beside the eight that hold the decoded weights.

    With VNNI more rows fit, because their dot products read the activations from memory.
    """
    if target.registers < 32:
        return 4
    return 12 if target.has_memory_operands and target.multiplies_bytes else 8


def decide(stage: Stage, target: Target, decider: Decider) -> NestSchedule:
    *_, row, column = NO_AXIS, NO_AXIS, *stage.outer_axes
    lanes = natural_lanes(stage, target, column.extent)
    rows = row_tiles = 1
    if row not in weight_axes(stage):
        heights = range(1, min(max(nominal(row.extent), 1), 12) + 1)
        rows = decider.among("rows", min(_tile_height(target), heights[-1]), heights)
        row_tiles = decider.part("row_tiles", ROWS_PER_TASK // rows, ceil_div(row.extent, rows))
    ahead = decider.among("prefetch", PREFETCHED_ELEMENTS, (0, 256, 512, 1024, 2048, 4096))
    vectors = max(min(nominal(column.extent), STRIP) // lanes, 1) if target.has_memory_operands else 1
    interleave = target.multiplies_bytes and rows > 1 and decider.flag("interleave", True)
    return NestSchedule(lanes, vectors, rows, max(STRIP // (lanes * vectors), 1), row_tiles, 1, ahead, interleave)

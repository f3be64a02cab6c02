"""Lowers prefix scans. A row is added up in order by one thread, and vectors run across neighbouring rows.

for each tile of rows:
    total = 0
    for j: total += x[j, tile];  y[j, tile] = total
"""

from burnish.compiler.ir.expr import const, op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, extents, nominal
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.scalars import identity
from burnish.compiler.ir.sweeps import PrefixScan
from burnish.compiler.schedule.builder import NO_AXIS, LoopBuilder
from burnish.compiler.schedule.decisions import Decider
from burnish.compiler.schedule.nest import NestSchedule
from burnish.compiler.schedule.sizes import TASK_WORK, decide_lanes
from burnish.target import Target

MOST_VECTORS = 8  # independent totals hide the adder's latency, and a wide tile reads longer runs of memory


def decide(stage: Stage, scan: PrefixScan, target: Target, decider: Decider) -> NestSchedule:
    column = (NO_AXIS, *stage.row_axes)[-1]
    # If the scan runs along the last axis, the rows lie apart in memory, and each has a scalar total.
    lanes = decide_lanes(stage, target, column.extent, decider) if stage.axes[-1:] == (column,) else 1
    most_vectors = max(min(nominal(column.extent) // lanes, MOST_VECTORS), 1)
    vectors = decider.among("vectors", most_vectors, range(1, most_vectors + 1))
    tiles = TASK_WORK // max(nominal(scan.count) * vectors * lanes, 1)
    column_tiles = decider.part("column_tiles", tiles, ceil_div(column.extent, vectors * lanes))
    return NestSchedule(lanes, vectors, column_tiles=column_tiles)


def lower(stage: Stage, scan: PrefixScan, schedule: NestSchedule) -> Function:
    *rest, column = (NO_AXIS, *stage.row_axes)
    lanes, vectors, column_tiles = schedule.lanes, schedule.vectors, schedule.column_tiles
    code = LoopBuilder([*extents(rest), ceil_div(column.extent, lanes * vectors * column_tiles)])
    *outer, block = code.place
    for tile in code.tiles(column.extent, lanes, vectors, block, column_tiles):
        totals = [code.local(const(identity(scan.operation, scan.dtype), scan.dtype), lanes) for _ in tile]
        for step in code.loop(scan.count):
            point: dict[Index, Index] = {**dict(zip(rest, outer, strict=True)), scan.place: step}
            if isinstance(scan.index, Var):
                point[scan.index] = step
            for row, total in zip(tile, totals, strict=True):
                point[column] = row
                code.assign(total, op(scan.operation, total, substitute(scan.term, point)))
                code.store(stage.output, substitute(stage.index[0], point), total)
    return code.function(stage.output)

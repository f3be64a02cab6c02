"""Schedules products with blocked weights. A task multiplies a block of rows by a strip from each of its streams.

    for strip of the first stream, for block of rows:                  one task
        for stream, for tile of rows, for vector of the strip:         the rows share the decoding of the weights
            for run of the depth: accumulate the tile
        for row that is left over:                                     as in a language model's step
            for run of the depth: accumulate every stream's whole strip

A row that is alone waits for memory. A core reads faster from several places at once, so the strips are cut into
streams, which are prefetched far ahead.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.compiler.graph.families import weight_axes
from burnish.compiler.ir.expr import Expr, Load, Lookup, Op, cast, const, op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Shape, Var, ceil_div, extents, maximum, minimum, nominal, terms
from burnish.compiler.ir.loops import Function, Prefetch
from burnish.compiler.ir.node import Node, find, rewrite, substitute
from burnish.compiler.ir.program import STRIP
from burnish.compiler.ir.scalars import INT32
from burnish.compiler.schedule.builder import NO_AXIS, LoopBuilder, accumulator, added, lane_of
from burnish.compiler.schedule.decisions import Decider
from burnish.compiler.schedule.interleaving import interleaved
from burnish.compiler.schedule.sizes import STREAM_COUNTS, decide_prefetch, natural_lanes, usual_streams
from burnish.target import CACHE_LINE_BYTES, Target

ROWS_PER_TASK = 256

_Point = dict[Var, Index]


@dataclass(frozen=True, slots=True)
class StripsSchedule:
    lanes: int
    vectors: int  # of a strip, that a single row takes at once
    rows: int  # of a register tile
    row_tiles: int  # in one task
    streams: int
    prefetch: int  # if not 0, the weights are prefetched so many elements ahead
    interleave: bool  # whether the terms of a tile's sums are computed in turns


def _axes(stage: Stage) -> tuple[Var, list[Var], Var, Var]:
    """The axis of the strips, any outer axes of the rows, their last one, and the columns. A missing one is NO_AXIS."""
    *outer, column = stage.outer_axes or (NO_AXIS,)
    strip = outer.pop(0) if outer and outer[0] in weight_axes(stage) else NO_AXIS
    row = outer.pop() if outer and outer[-1] not in weight_axes(stage) else NO_AXIS
    return strip, outer, row, column


def _tile_height(target: Target) -> int:
    """Each row needs a register for its total, beside the eight that hold the decoded weights.

    x86 reads the activations from memory, so more rows fit. AVX2 spills some totals, but decodes less often.
    """
    if not target.has_memory_operands:
        return 4 if target.registers < 32 else 8
    return 12 if target.registers >= 32 and target.multiplies_bytes else 8


def decide(stage: Stage, target: Target, decider: Decider) -> StripsSchedule:
    strip, _, row, column = _axes(stage)
    lanes = natural_lanes(stage, target, column.extent)
    heights = range(1, min(max(nominal(row.extent), 1), 12) + 1)
    rows = decider.among("rows", min(_tile_height(target), heights[-1]), heights)
    row_tiles = decider.part("row_tiles", ROWS_PER_TASK // rows, ceil_div(row.extent, rows))
    counts = [count for count in STREAM_COUNTS if count <= nominal(strip.extent)]
    usual = usual_streams(nominal(strip.extent), target) if target.has_memory_operands else 1
    streams = decider.among("streams", usual, counts)
    ahead = decide_prefetch(streams, INT32.itemsize, target, decider)  # the codes are in words
    vectors = max(min(nominal(column.extent), STRIP) // lanes, 1) if target.has_memory_operands else 1
    interleave = target.multiplies_bytes and rows > 1 and decider.flag("interleave", True)
    return StripsSchedule(lanes, vectors, rows, row_tiles, streams, ahead, interleave)


def lower(stage: Stage, schedule: StripsSchedule) -> Function:
    strip, outer, row, column = _axes(stage)
    per_stream = ceil_div(strip.extent, schedule.streams)
    row_blocks = ceil_div(row.extent, schedule.rows * schedule.row_tiles)
    code = LoopBuilder([per_stream, *extents(outer), row_blocks, ceil_div(column.extent, STRIP)])
    first, *place, row_block, column_block = code.place
    fixed = dict(zip(outer, place, strict=True))

    def strip_of(stream: Index) -> Index:
        """The last stream may be shorter. Several tasks then store the same values for the last strip."""
        number = first + stream * per_stream
        if strip.extent % schedule.streams == 0:
            return number
        return code.let(minimum(number, strip.extent - 1), strip.extent)

    def multiply(strips: Shape, rows: Shape, vectors: int) -> None:
        per_block = STRIP // (schedule.lanes * vectors)
        for columns in code.tiles(column.extent, schedule.lanes, vectors, column_block, per_block):
            points = [{**fixed, strip: s, row: r, column: c} for s in strips for r in rows for c in columns]
            _tile(code, stage, schedule, points)

    height, tiles = schedule.rows, _tile_count(row.extent, schedule.rows)
    start, end = row_block * schedule.row_tiles, (row_block + 1) * schedule.row_tiles
    if height > 1:
        for stream in code.loop(schedule.streams):
            own = strip_of(stream)
            for tile in code.loop(tiles, start, minimum(end, tiles)):
                top = code.let(minimum(tile * height, row.extent - height), row.extent)
                # The registers hold the decoded weights of one vector only.
                multiply((own,), tuple(top + n for n in range(height)), 1)
    for single in code.loop(row.extent, maximum(tiles, start) * height, minimum(end * height, row.extent)):
        multiply(tuple(map(strip_of, range(schedule.streams))), (single,), schedule.vectors)
    return code.function(stage.output)


def _tile_count(rows: Index, height: int) -> Index:
    """The tiles of several rows. A single row takes over twice as long as one of a tile.

    So if half a tile or more is left over, one more tile takes it, and starts early enough to fit. It stores some rows
    a second time, with the same values.
    """
    return (rows + height // 2) // height * minimum(rows // height, 1) if height > 1 else 0


def _tile(code: LoopBuilder, stage: Stage, schedule: StripsSchedule, points: Sequence[_Point]) -> None:
    """Compute and store one register tile. `points` has the axes' values for each of its vectors."""
    (reduction,) = stage.reductions
    totals = [accumulator(code, reduction, schedule.lanes) for _ in points]
    for step in code.nest(reduction.axes):
        places = [point | step for point in points]
        if schedule.prefetch:
            _prefetch(code, reduction, places, schedule)
        sums = [added(total, "add", substitute(reduction.body, at)) for total, at in zip(totals, places, strict=True)]
        if schedule.interleave and len(sums) > 1:
            sums = interleaved(code, list(map(_with_single_dots, sums)))
        for total, value in zip(totals, sums, strict=True):
            code.assign(total, value)
    for point, total in zip(points, totals, strict=True):
        known: dict[Node, Index | Expr] = dict([*point.items(), (reduction, cast(total, reduction.dtype))])
        element = stage.substitute(known)
        for _ in code.when(element.where):
            code.store(stage.output, element.index[0], element.body)


def _with_single_dots(value: Expr) -> Expr:
    """Spell out each `dots_u4` as a chain of dot products, which can then take turns with other chains."""

    def chain(node: Node) -> Expr | None:
        if not isinstance(node, Op) or node.name != "dots_u4":
            return None
        total: Expr = const(0, node.dtype)
        for pair in zip(node.operands[0::2], node.operands[1::2], strict=True):
            total = op("dot_u8", *pair, total)
        return total

    return rewrite(value, chain)


def _prefetch(code: LoopBuilder, reduction: Expr, points: Sequence[_Point], schedule: StripsSchedule) -> None:
    """Prefetch ahead of the constants that one step reads in order, once for each cache line."""
    weights = [load for load in find(Load, reduction) if load.tensor.role == "constant" and not find(Lookup, load)]
    lines: dict[Node, Prefetch] = {}
    for point in points:
        for load in weights:
            offset = substitute(substitute(load.indices[0], point), {lane_of(schedule.lanes): 0})
            line = offset - terms(offset).get((), 0) % (CACHE_LINE_BYTES // load.dtype.itemsize)
            lines.setdefault(load.tensor[line], Prefetch(load.tensor, offset + schedule.prefetch))
    for prefetch in lines.values():
        code.add(prefetch)

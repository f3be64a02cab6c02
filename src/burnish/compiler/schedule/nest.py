"""Schedules maps, windows and scatters: a loop nest that is vectorised along the last axis, with reductions inside.

    for the outer axes, for block of rows, for block of columns:    one task
        for tile of `rows` x `vectors` in the block:
            for each tap of the window: accumulate the whole tile
            store the tile

With one lane and tiles of one, this is the plain nest that can run any kernel, and that the others are tested against.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from burnish.compiler.ir.expr import (
    TRUE,
    Choose,
    Expr,
    FastSum,
    Guard,
    Inside,
    Load,
    Lookup,
    cast,
    choose,
    combined,
    const,
    inside,
    op,
)
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import (
    Index,
    Shape,
    Var,
    ceil_div,
    extents,
    minimum,
    nominal,
    product,
    stride,
)
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.node import Node, find, substitute, walk
from burnish.compiler.schedule.algorithms.tiling import is_in_tile
from burnish.compiler.schedule.builder import NO_AXIS, LoopBuilder, accumulate, lane_of, transposed
from burnish.compiler.schedule.decisions import Decider
from burnish.compiler.schedule.independence import independent_axes
from burnish.compiler.schedule.interleaving import IN_TURNS, is_long_chain, store_in_turns
from burnish.compiler.schedule.sizes import TASK_WORK, decide_lanes, natural_lanes
from burnish.compiler.schedule.taps import reduce_tile
from burnish.target import Target

SHORTEST_SCATTERED_PART = 64  # elements: tasks that update shorter neighbouring parts contend for cache lines
LONGEST_WINDOW = 13 * 13  # taps: a longer sum is taken to be over a whole axis
TRANSPOSED_ROWS = 16  # in a tile, so that it uses whole cache lines of float32


@dataclass(frozen=True, slots=True)
class NestSchedule:
    lanes: int = 1
    vectors: int = 1  # the width of a register tile, along the last axis
    rows: int = 1  # its height, along the axis before that
    column_tiles: int = 1024  # the width of one task's block, in tiles; or 0 for all
    row_tiles: int = 1  # its height, likewise
    unroll: int = 1  # the most steps of a reduction that are fully unrolled
    transposes: bool = False  # whether inputs that run down the rows are read so, and transposed in registers


def _looped_axes(stage: Stage) -> list[Var]:
    """The output axes that are not unrolled, padded so that there is always a row and a column."""
    unrolled = stage.unrolled_axes
    return [NO_AXIS, NO_AXIS, *(axis for axis in stage.outer_axes if axis not in unrolled)]


def decide(stage: Stage, target: Target, decider: Decider) -> NestSchedule:
    *_, row, column = _looped_axes(stage)
    if stage.family == "scatter":
        return _scatter_schedule(stage, target)
    lanes = decide_lanes(stage, target, column.extent, decider)
    if _can_transpose(stage, lanes) and decider.flag("transposes", True):
        rows = max(lanes, TRANSPOSED_ROWS)
        return NestSchedule(lanes, 1, rows, *_decide_block(stage, rows, lanes, 1, decider), transposes=True)
    taps = max(nominal(product(extents(stage.inner_axes))), 1)
    count = taps * nominal(product(extents(stage.unrolled_axes)))
    most_vectors = 1 if stage.unrolled_axes else max(min(nominal(column.extent) // lanes, 4), 1)
    is_light = len(stage.body.descendants) < 15
    rows = 1
    vectors = most_vectors if is_long_chain(stage.body) else 1
    if is_light and most_vectors == 4:
        vectors = 2
    if stage.inner_axes:
        # Independent sums hide the adder's latency, and neighbouring windows share their loads. But a long sum comes
        # from far away in memory, and should use each cache line at once.
        most_rows = max(min(nominal(row.extent), 8), 1)
        sums = 4 if target.splits_vectors else 8  # for one or two FMA units, with a latency of four cycles
        usual_rows = sums if most_vectors == 1 and isinstance(row.extent, int) else 4
        if taps > LONGEST_WINDOW:
            usual_rows = 4 // most_vectors
        rows = decider.among("rows", min(most_rows, usual_rows), range(1, most_rows + 1))
        vectors = min(max(sums // rows, 1), most_vectors)
    vectors = decider.among("vectors", vectors, range(1, most_vectors + 1))
    if stage.family == "map" and is_in_tile(stage):  # One thread runs it, and blocks would gain no reuse.
        column_tiles, row_tiles = 0, 0
    else:
        column_tiles, row_tiles = _decide_block(stage, rows, vectors * lanes, count, decider)
    # The options are to unroll the innermost reduced axis, the innermost two, and so on: 3x3 by default, 7x7 at most.
    steps = (product(extents(stage.inner_axes[first:])) for first in range(len(stage.inner_axes) + 1))
    written_out = [count for count in steps if isinstance(count, int) and count <= 49]
    unroll = decider.among("unroll", max(n for n in written_out if n <= 9), written_out)
    return NestSchedule(lanes, vectors, rows, column_tiles, row_tiles, unroll)


def _can_transpose(stage: Stage, lanes: int) -> bool:
    *_, row, column = _looped_axes(stage)
    is_plain = stage.family == "map" and not stage.inner_axes and not stage.unrolled_axes and stage.where is TRUE
    has_squares = 1 < lanes <= nominal(column.extent) and nominal(row.extent) >= TRANSPOSED_ROWS
    return is_plain and has_squares and bool(_crosswise(stage, stage.loads))


def _crosswise(stage: Stage, loads: Iterable[Node]) -> list[Load]:
    """The loads that run down the rows, and whose vectors along the columns would have to be gathered."""
    *_, row, column = _looped_axes(stage)
    plain = (load for load in loads if isinstance(load, Load) and not find(Lookup, load))
    downwards = (load for load in plain if stride(load.indices[0], row) == 1)
    return [load for load in downwards if stride(load.indices[0], column) not in (None, 0, 1)]


def _decide_block(stage: Stage, height: int, width: int, work: int, decider: Decider) -> tuple[int, int]:
    """A task's width and height in tiles, each of `height` x `width` elements that take `work` operations."""
    *_, row, column = _looped_axes(stage)
    tiles, columns = max(TASK_WORK // (work * height * width), 1), ceil_div(column.extent, width)
    column_tiles = decider.part("column_tiles", tiles, columns)
    return column_tiles, decider.part("row_tiles", tiles // max(nominal(columns), 1), ceil_div(row.extent, height))


def _scatter_schedule(stage: Stage, target: Target) -> NestSchedule:
    """Size the blocks that tasks share out. Nothing is left to the tuner, since the time depends on the indices."""
    *_, row, column = _looped_axes(stage)
    independent = independent_axes(stage)
    is_contiguous = stride(stage.index[0], column) == 1  # or else two lanes might hit the same element
    lanes = natural_lanes(stage, target, column.extent) if is_contiguous else 1
    schedule = NestSchedule(lanes)
    ordered = max(nominal(product(axis.extent for axis in stage.axes if axis not in independent)), 1)
    columns = max(nominal(column.extent), 1) if column in independent else 1
    if column in independent:
        # A task jumps from one update's place to the next, so the columns are cut only to give each thread a task.
        others = max(nominal(product(axis.extent for axis in independent if axis is not column)), 1)
        parts = -(-target.threads // others)
        width = max(TASK_WORK // ordered, -(-columns // parts), SHORTEST_SCATTERED_PART)
        schedule = replace(schedule, column_tiles=-(-width // lanes))
    if row in independent:
        fewest = -(-SHORTEST_SCATTERED_PART // max(nominal(independent[row]), 1))
        schedule = replace(schedule, row_tiles=max(TASK_WORK // (ordered * columns), fewest))
    return schedule


def lower(stage: Stage, schedule: NestSchedule) -> Function:
    *rest, row, column = axes = _looped_axes(stage)
    ordered = {axis for axis in axes if stage.family == "scatter" and axis not in independent_axes(stage)}
    if {row, column} <= ordered:  # a block of several rows would go before the rest of its first
        schedule = replace(schedule, row_tiles=1)
    height, width = schedule.rows * schedule.row_tiles, schedule.lanes * schedule.vectors * schedule.column_tiles
    row_blocks = ceil_div(row.extent, height) if height else 1
    grid = [*extents(rest), row_blocks, ceil_div(column.extent, width) if width else 1]
    # Each task runs through the ordered axes by itself.
    loops = {n: Var(extent, f"g{n}") for n, extent in enumerate(grid) if axes[n] in ordered}
    code = LoopBuilder([1 if n in loops else extent for n, extent in enumerate(grid)])
    for point in code.nest(list(loops.values())):
        _block(code, stage, schedule, tuple(point[loops[n]] if n in loops else at for n, at in enumerate(code.place)))
    return code.function(stage.output)


def _block(code: LoopBuilder, stage: Stage, schedule: NestSchedule, indices: Shape) -> None:
    """Write the loops over one block of tiles. `indices` are the block's coordinates in the grid."""
    *rest, row, column = _looped_axes(stage)
    *place, row_block, column_block = indices
    fixed = dict(zip(rest, place, strict=True))
    for rows in _row_tiles(code, stage, schedule, row_block):
        for sound in _sound_tiles(code, stage, schedule, fixed, rows, column_block):
            # Rows too few to fill a window's tile are mostly border, so code for an interior would be wasted.
            is_short = stage.family == "window" and len(rows) < schedule.rows
            for variant in [sound] if is_short else _interior_and_border(code, sound, fixed, row, rows):
                vectors, per_block = schedule.vectors, schedule.column_tiles
                for columns in code.tiles(column.extent, schedule.lanes, vectors, column_block, per_block):
                    points = [{**fixed, row: r, column: c} for r in rows for c in columns]
                    _tile(code, variant, points, schedule)


def _row_tiles(code: LoopBuilder, stage: Stage, schedule: NestSchedule, block: Index) -> Iterator[Shape]:
    """Yield the rows of each tile in a block.

    A window's last tile moves back to fit, and stores some results again. Each leftover row on its own would wait for
    its sum as long as a whole tile does.
    """
    extent, height, per_block = _looped_axes(stage)[-2].extent, schedule.rows, schedule.row_tiles
    if stage.family != "window" or extent % height == 0:
        yield from code.tiles(extent, 1, height, block, per_block)
        return
    count = ceil_div(extent, height)
    for is_tall in code.either(inside(height - 1, extent)):
        if not is_tall:
            yield from code.tiles(extent, 1, 1)
            continue
        for tile in code.loop(count, block * per_block, minimum((block + 1) * per_block, count)):
            top = code.let(minimum(tile * height, extent - height), extent - height + 1)
            yield tuple(top + number for number in range(height))


def _sound_tiles(
    code: LoopBuilder, stage: Stage, schedule: NestSchedule, fixed: Mapping[Var, Index], rows: Shape, block: Index
) -> Iterator[Stage]:
    """Yields the stage with its fast sum, if it has one, for the rows where that is sound. Sums the others directly."""
    if not (fast_sums := find(FastSum, stage.body)):
        yield stage
        return
    (fast_sum,), (*_, row, column) = fast_sums, _looped_axes(stage)
    is_sound = combined("and", (substitute(fast_sum.is_sound, {**fixed, row: each}) for each in rows))
    for is_spoilt in code.either(~is_sound, is_rare=True):
        if not is_spoilt:
            yield stage.substitute({fast_sum: fast_sum.fast})
            continue
        # This is rare, so the code is kept small: one masked vector at a time, and nothing unrolled.
        count = ceil_div(column.extent, schedule.lanes)
        per_block = schedule.vectors * schedule.column_tiles or count
        for each in rows:
            for vector in code.loop(count, block * per_block, minimum((block + 1) * per_block, count)):
                columns = vector * schedule.lanes + lane_of(schedule.lanes)
                for _ in code.when(inside(columns, column.extent)):
                    _store_direct_sums(code, stage.substitute({**fixed, row: each, column: columns}), schedule.lanes)


def _interior_and_border(
    code: LoopBuilder, stage: Stage, fixed: Mapping[Var, Index], row: Var, rows: Shape
) -> Iterator[Stage]:
    """Specialise a padded stage: test once whether a row of tiles is clear of the padding.

    Yields the stage without those guards for the branch in which they all hold, and then unchanged for the other.
    """
    ends = {axis: (0, axis.extent - 1) for axis in stage.inner_axes + stage.unrolled_axes} | {row: (rows[0], rows[-1])}
    guards, conditions = [], [TRUE]
    for guard in find(Inside, *stage.parts):
        steps = {axis: step for axis in ends if isinstance(step := stride(guard.index, axis), int)}
        if len(steps) == len(ends) and guard.free <= {*ends, *fixed} and not find(Lookup, guard):
            guards.append(guard)
            # The index is linear, so it is in range throughout if it is at its lowest and at its highest.
            lowest = {axis: ends[axis][0 if step > 0 else 1] for axis, step in steps.items()}
            highest = {axis: ends[axis][1 if step > 0 else 0] for axis, step in steps.items()}
            for corner in (lowest, highest):
                conditions.append(inside(substitute(guard.index, {**fixed, **corner}), guard.extent))
    for interior in code.either(combined("and", conditions)):
        yield stage.substitute(dict.fromkeys(guards, TRUE)) if interior else stage


def _tile(code: LoopBuilder, stage: Stage, points: list[dict[Var, Index]], schedule: NestSchedule) -> None:
    """Compute and store one register tile. `points` has the axes' values for each of its vectors."""
    known: list[dict[Node, Index | Expr]] = [dict(point.items()) for point in points]
    if schedule.transposes and _is_whole(stage, points, schedule):
        _load_transposed(code, stage, known, schedule.lanes)
    *_, row, column = _looped_axes(stage)
    for reduction in stage.reductions:
        totals = reduce_tile(code, stage, reduction, known, row, column, schedule.lanes, schedule.unroll)
        for values, total in zip(known, totals, strict=True):
            # A copy that never changes lets what is computed from it be hoisted out of the later loops.
            values[reduction] = code.local(cast(total, reduction.dtype))
    for tap in code.nest([axis for axis in stage.inner_axes if axis in stage.axes]):
        _store(code, [stage.substitute({**values, **tap}) for values in known])


def _is_whole(stage: Stage, points: list[dict[Var, Index]], schedule: NestSchedule) -> bool:
    """Whether a tile that is one vector wide has all its rows, and is not the masked one at their end."""
    column, lanes = _looped_axes(stage)[-1], schedule.lanes
    return len(points) == schedule.rows and points[0][column] != column.extent // lanes * lanes + lane_of(lanes)


def _load_transposed(code: LoopBuilder, stage: Stage, known: list[dict[Node, Index | Expr]], lanes: int) -> None:
    """Add the values of the crosswise loads to what is `known` in each row. Those under a guard may not be read."""
    column, lane = _looped_axes(stage)[-1], lane_of(lanes)
    for load in _crosswise(stage, walk(stage.body, into=lambda node: not isinstance(node, Guard))):
        for top in range(0, len(known), lanes):
            corner = substitute(substitute(load.indices[0], known[top]), {lane: 0})
            step = stride(load.indices[0], column) or 0
            stripes = [code.local(load.tensor[corner + n * step + lane]) for n in range(lanes)]
            for values, vector in zip(known[top:], transposed(stripes), strict=False):
                values[load] = code.local(vector)


def _store(code: LoopBuilder, stages: Sequence[Stage]) -> None:
    """Store the results of stages in which only the unrolled axes, if any, are still variables."""
    count = IN_TURNS if stages[0].family != "scatter" and is_long_chain(stages[0].body) else 1
    elements = (element for stage in stages for element in _elements(code, stage))
    while group := list(islice(elements, count)):
        if all(element.where is TRUE for element in group):
            store_in_turns(code, group)
            continue
        for element in group:
            for _ in code.when(element.where):
                code.store(element.output, element.index[0], element.body)


def _elements(code: LoopBuilder, stage: Stage) -> Iterator[Stage]:
    """Yield the stage at each point of its unrolled axes."""
    choices, unrolled = find(Choose, stage.body), stage.unrolled_axes
    for point in code.nest(unrolled, unroll=nominal(product(extents(unrolled)))):
        # Outside the element's condition, so that the elements can share their work.
        chosen = {choice: code.local(choose(substitute(choice.index, point), choice.options)) for choice in choices}
        yield stage.substitute({**point, **chosen}) if point else stage


def _store_direct_sums(code: LoopBuilder, stage: Stage, lanes: int) -> None:
    """Store the elements of the stage's unrolled axes, with its fast sum added up term by term.

    That is rare, so nothing is unrolled and the code stays small.
    """
    (fast_sum,) = find(FastSum, stage.body)
    *outer, last = fast_sum.axes
    for point in code.nest(stage.unrolled_axes):
        for _ in code.when(substitute(stage.where, point)):
            total = code.local(const(0, fast_sum.dtype), lanes)
            for taps in code.nest(outer):
                for _ in code.when(op("eq", total, total)):  # a NaN stays one, and whole regions may be NaN
                    for step in code.loop(last.extent):
                        accumulate(code, total, "add", substitute(fast_sum.term, {**point, **taps, last: step}))
            element = stage.substitute({**point, fast_sum: total})
            code.store(stage.output, element.index[0], element.body)

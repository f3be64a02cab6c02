"""A contraction's schedule: its register tile and its cache blocks, with a default for each."""

from dataclasses import dataclass, replace

from burnish.compiler.ir.expr import Load, Lookup
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import ceil_div, extents, nominal, nonnegative, product, stride
from burnish.compiler.ir.loops import AMX_SIDE
from burnish.compiler.ir.node import contains, find
from burnish.compiler.ir.program import STRIP
from burnish.compiler.schedule.contraction import saturation, streaming
from burnish.compiler.schedule.contraction.amx import defaults as amx
from burnish.compiler.schedule.contraction.amx.pieces import TILE_ROWS
from burnish.compiler.schedule.contraction.operands import LONGEST_SEGMENT, Operands
from burnish.compiler.schedule.contraction.pairing import PERIOD
from burnish.compiler.schedule.contraction.register_tile import (
    MOST_ROWS,
    PAIRED_STEP,
    PLAIN_STEP,
    SATURATING_STEP,
    decide_tile,
)
from burnish.compiler.schedule.contraction.segments import STEP_MULTIPLE, Segments
from burnish.compiler.schedule.decisions import Decider, following
from burnish.compiler.schedule.interleaving import is_long_chain, most_chains
from burnish.compiler.schedule.sizes import LONG_EXTENT, STREAM_COUNTS, TASKS_PER_THREAD
from burnish.target import CACHE_LINE_BYTES, Target

ROWS_PER_FETCH = 256  # that use a panel before the next is fetched, if the weights do not stay in the cache
MOST_COLD_ROWS = 256  # with so few, even weights that fit in the cache are worth prefetching: other kernels evict them
LIGHT_EPILOGUE = 32  # nodes: a larger epilogue is a loop by default
DEEPEST_INTERLEAVED = 1024  # steps: after more, the epilogue takes too little time to be worth more code
SEGMENTS = (128, 192, 256, 384, 512, 768, 1024)  # the lengths that a segment may have
COLUMNS_PER_TASK = 384  # if a task's rows are worth using for several panels
LEAST_SHARED_BYTES = 96 * 1024  # of weights for one row, which take a microsecond: handing over a part may take as long
MOST_IMBALANCE = 1.05  # the factor by which wider tiles may lengthen the busiest thread's share of a single row
FEWEST_PAIRED_ROWS = 48  # in a task of Winograd's inner product: with fewer it waits for the weights


@dataclass(frozen=True, slots=True)
class ContractionSchedule:
    lanes: int
    vectors: int  # in a row of the register tile
    rows: int  # of the tile, at most: tiles are evened out, so some may have one less
    block_tiles: int  # in one task, at most, and likewise evened out
    group_blocks: int  # that are multiplied by one panel before the next panel's turn
    unroll: int  # of the innermost loop over the depth
    prefetch: bool  # whether the next panel of a constant is prefetched
    loop_epilogue: bool  # whether the epilogue is a loop over the tile's rows in memory, or written out for each
    epilogue_rows: int = 1  # how many of a tile's rows have their epilogues interleaved
    prefetch_rows: bool = False  # whether the next block of `a` is prefetched; never together with `prefetch`
    segment: int = 0  # the most steps of the depth to take at a time; or 0 for all, as far as accuracy allows
    panels: int = 1  # in one task
    pairing: bool = False  # whether Winograd's inner product is used
    may_saturate: bool = False  # whether it uses `vpmaddubsw`, and so must test the inputs (saturation.py)
    fewest_tasks: int = 1  # a task takes fewer panels if a run with few rows would otherwise have fewer tasks than this
    strip: int = 0  # the columns that constant weights are packed in; or 0 for a panel's
    amx: bool = False  # whether the tile is in AMX's registers
    for_few_rows: "tuple[int, ContractionSchedule] | None" = None  # (count, schedule for a run with fewer rows)


def decide(stage: Stage, target: Target, decider: Decider) -> ContractionSchedule | streaming.StreamingSchedule:
    if streaming.can_run(Operands.of(stage), target) and decider.flag("streaming", True):
        return streaming.decide(Operands.of(stage), target, decider)
    if amx.can_run(stage, target) and decider.flag("amx", amx.pays(stage, Operands.of(stage).sizes[1], target)):
        return _decide_for_amx(stage, target, decider)
    return _with_single_row(Operands.of(stage), _decide_for_vectors(stage, target, decider), target, decider)


def _decide_for_amx(stage: Stage, target: Target, decider: Decider) -> ContractionSchedule:
    operands = Operands.of(stage)
    row_count, vectors = product(extents(operands.rows)), amx.tile_vectors(operands)
    segment = 0
    if operands.a.dtype.kind == "f" and isinstance(depth := product(extents(operands.depth)), int):
        lengths = (length for length in SEGMENTS if length < depth)
        segment = decider.among("segment", amx.best_segment(operands), (0, *lengths))
    block_tiles, panels, _ = amx.best_task(operands, operands.sizes[1], segment, target)
    strip, for_few_rows = strip_width(operands, target) or vectors * AMX_SIDE, None
    if not isinstance(row_count, int):
        plain = _decide_for_vectors(stage, target, Decider(following({"lanes": AMX_SIDE})))
        for_few_rows = (
            amx.fewest_rows(stage, target),
            _with_single_row(operands, replace(plain, strip=strip), target, decider),
        )
    return ContractionSchedule(
        lanes=AMX_SIDE,
        vectors=vectors,
        rows=TILE_ROWS,
        block_tiles=decider.part("block_tiles", block_tiles, ceil_div(row_count, TILE_ROWS)),
        group_blocks=1,
        unroll=1,
        prefetch=operands.is_packed and decider.flag("prefetch", True),
        loop_epilogue=True,
        segment=segment,
        panels=decider.part("panels", panels, -(-operands.sizes[2] // (vectors * AMX_SIDE))),
        fewest_tasks=target.threads,
        strip=strip,
        amx=True,
        for_few_rows=for_few_rows,
    )


def _decide_for_vectors(stage: Stage, target: Target, decider: Decider) -> ContractionSchedule:
    operands = Operands.of(stage)
    row_count, (batch, m, n, k) = product(extents(operands.rows)), operands.sizes
    lanes = _decide_lanes(operands, target, decider)
    # Only measuring can tell: it gains with the core to itself, and loses beside a busy hyperthread.
    pairing = _can_pair(stage, operands, lanes) and not target.shares_weights and decider.flag("pairing", False)
    may_saturate = saturation.is_needed(operands, target)
    step = PAIRED_STEP if pairing else SATURATING_STEP if may_saturate else PLAIN_STEP
    rows, vectors = decide_tile(row_count, m, n, lanes, step, target, decider)
    width, tiles = vectors * lanes, -(-m // rows)
    panel_count = -(-n // width)
    weights_stay = operands.is_packed and batch * n * k * operands.b.dtype.itemsize <= target.l2_bytes // 2
    segment = _decide_segment(operands, width, weights_stay and not pairing, target, decider)
    segments = Segments(operands.merged_depth[1], segment or operands.longest_segment)
    tile_bytes = rows * min(nominal(segments.longest), k) * operands.a.dtype.itemsize  # of `a`, in one segment

    # A task takes several panels if it copies its rows or holds only a segment of them, and its block of `a` then
    # shares the L2 cache with those. Small weights stay in L2, and the block in L1. Otherwise the block has L2.
    may_take_panels = pairing or segment > 0
    if may_take_panels:
        block_tiles = min(target.l2_bytes * 3 // 8 // tile_bytes, ROWS_PER_FETCH // rows)
    elif operands.matrix_sum:  # each task adds up its panel
        block_tiles = ROWS_PER_FETCH // rows
    elif weights_stay and not operands.widens:  # each task widens its panel, which needs many rows to pay
        block_tiles = min(target.l1_bytes // 2 // tile_bytes, 8)
    else:
        block_tiles = target.l2_bytes // 2 // tile_bytes
    block_tiles, panels = max(block_tiles, 1), max(COLUMNS_PER_TASK // width, 1) if may_take_panels else 1

    def has_too_few_tasks() -> bool:
        """Winograd's inner product needs large tasks, and so makes do with one or two for each thread."""
        tasks = batch * -(-panel_count // panels) * -(-tiles // block_tiles)
        if not pairing:
            return tasks < TASKS_PER_THREAD * target.threads
        return tasks < (2 if min(block_tiles, tiles) * rows >= 2 * FEWEST_PAIRED_ROWS else 1) * target.threads

    while target.threads > 1 and block_tiles > 1 and has_too_few_tasks():
        if panels > 1 and not pairing:
            panels -= 1
        else:
            block_tiles = -(-min(block_tiles, tiles) // 2)
    if target.threads > 1 and _is_too_small_to_share(operands):
        may_take_panels, panels = True, panel_count
    block_tiles = decider.part("block_tiles", block_tiles, ceil_div(row_count, rows))
    is_streamed = operands.is_packed or (operands.is_in_strips and not segment)  # so the next panel follows this one
    group_blocks = 1 if weights_stay or not is_streamed else int(1.5 * ROWS_PER_FETCH // (rows * block_tiles))

    # LLVM interleaves the steps of longer integer sums, and of any on Arm, and then runs out of registers.
    unroll = 4 if operands.a.dtype.kind == "f" and target.has_memory_operands else 2
    if target.architecture == "wasm32":  # V8 does all of an iteration's loads first, and unrolls the loop itself
        unroll = 1
    steps = nominal(operands.merged_depth[1][-1].extent)
    unrolls = () if pairing else (count for count in (1, 2, 4, 8) if count == 4 or 2 * count <= steps)
    prefetches = tiles > 1 and (not weights_stay or m <= MOST_COLD_ROWS)
    schedule = ContractionSchedule(
        lanes=lanes,
        vectors=vectors,
        rows=rows,
        block_tiles=block_tiles,
        group_blocks=decider.part("group_blocks", group_blocks, ceil_div(row_count, rows * block_tiles)),
        unroll=decider.among("unroll", unroll, unrolls),
        prefetch=is_streamed and decider.flag("prefetch", prefetches),
        loop_epilogue=decider.flag("loop_epilogue", len(stage.body.descendants) >= LIGHT_EPILOGUE),
        epilogue_rows=_decide_epilogue_rows(stage, rows, vectors, target, decider),
        segment=segment,
        panels=decider.part("panels", panels, panel_count) if may_take_panels else 1,
        pairing=pairing,
        may_saturate=may_saturate,
        fewest_tasks=1 if target.threads == 1 else target.threads * (1 if pairing else TASKS_PER_THREAD),
        strip=strip_width(operands, target),
    )
    if schedule.prefetch or segment or not _has_cold_rows(operands, target):
        return schedule
    return replace(schedule, prefetch_rows=decider.flag("prefetch_rows", True))


def _has_cold_rows(operands: Operands, target: Target) -> bool:
    """Whether `a` is a matrix that overflows the L2 cache, with rows of several cache lines."""
    a, depth = find(Load, operands.a)[0], product(extents(operands.depth))
    if a.tensor.role != "variable" or len(operands.rows) != 1 or not isinstance(depth, int) or contains(Lookup, a):
        return False
    row_size, item_bytes = stride(a.indices[0], operands.rows[0]), a.dtype.itemsize
    is_long = isinstance(row_size, int) and row_size * item_bytes >= 4 * CACHE_LINE_BYTES
    return operands.is_packed and is_long and nominal(a.tensor.size, LONG_EXTENT) * item_bytes > target.l2_bytes


def _decide_epilogue_rows(stage: Stage, rows: int, vectors: int, target: Target, decider: Decider) -> int:
    """By default the rows go in equal groups, as large as the registers allow."""
    if not is_long_chain(stage.body):
        return 1
    most = most_chains(target) // vectors if Operands.of(stage).sizes[3] <= DEEPEST_INTERLEAVED else 1
    return decider.part("epilogue_rows", most, rows)


def _with_single_row(
    operands: Operands, schedule: ContractionSchedule, target: Target, decider: Decider
) -> ContractionSchedule:
    """Suit the schedule to a run with one row, as in a language model's step, if the weights overflow the L2 cache.

    That run waits for memory, and a core reads faster from several places at once. So its tile spans several strips of
    weights. If the rows are free, it is a tile of its own, and the strips are the panels of the usual one.
    """
    (_, _, n, k), row_count = operands.sizes, product(extents(operands.rows))
    reads_weights = (operands.is_packed or operands.is_in_strips) and not (operands.widens or schedule.pairing)
    is_large = not operands.batch and n * k * operands.b.dtype.itemsize > target.l2_bytes
    if not (reads_weights and is_large) or nonnegative(row_count - 2):
        return schedule
    if isinstance(row_count, int):
        strip_vectors = 2 if schedule.vectors % 2 == 0 else 1
        return replace(schedule, strip=schedule.strip or strip_vectors * schedule.lanes)
    strip = STRIP if operands.is_in_strips else schedule.strip or schedule.vectors * schedule.lanes
    streams = _decide_streams(n, strip, schedule.lanes, target, decider)
    single = ContractionSchedule(
        lanes=schedule.lanes,
        vectors=streams * strip // schedule.lanes,
        rows=1,
        block_tiles=1,
        group_blocks=1,
        unroll=1,
        prefetch=False,
        loop_epilogue=True,
        may_saturate=schedule.may_saturate,
        strip=strip,
    )
    return replace(schedule, for_few_rows=(2, single)) if streams > 1 else schedule


def _decide_streams(columns: int, strip: int, lanes: int, target: Target, decider: Decider) -> int:
    """How many strips a single row reads at once. The default is the most that leave the threads' shares even."""

    def busiest_share(streams: int) -> int:
        return -(-columns // (streams * strip * target.threads)) * streams

    accumulators = target.registers - 2  # the others hold an element of the row, and a vector of weights
    counts = [count for count in STREAM_COUNTS if count * strip <= accumulators * lanes]
    even = [count for count in counts if busiest_share(count) <= MOST_IMBALANCE * busiest_share(1)]
    return decider.among("streams", max(even, default=1), counts)


def strip_width(operands: Operands, target: Target) -> int:
    """Variants have tiles of different widths. They share strips that are as wide as the widest vector of any CPU."""
    return CACHE_LINE_BYTES // operands.a.dtype.itemsize if target.shares_weights else 0


def _is_too_small_to_share(operands: Operands) -> bool:
    """Whether one task is best, as for a step of a small recurrent layer. Two rows take no longer than one."""
    (batch, m, n, k), is_fixed = operands.sizes, isinstance(product(extents(operands.rows)), int)
    return (
        operands.is_packed and is_fixed and batch * -(-m // 2) * n * k * operands.b.dtype.itemsize < LEAST_SHARED_BYTES
    )


def _decide_lanes(operands: Operands, target: Target, decider: Decider) -> int:
    """Vectors of half the width are an option where they leave fewer lanes idle."""
    lanes, columns = target.lanes(operands.a.dtype.itemsize), operands.sizes[2]
    if target.vector_bytes < 64 or not 0 < columns % lanes <= lanes // 2:
        return lanes
    return decider.among(
        "lanes", lanes // 2 if target.splits_vectors and columns < 4 * lanes else lanes, [lanes, lanes // 2]
    )


def _can_pair(stage: Stage, operands: Operands, lanes: int) -> bool:
    """Winograd's inner product needs packed weights, and rows that can be copied in whole vectors."""
    a, (*_, last) = operands.merged_depth
    is_contiguous = isinstance(a, Load) and stride(a.indices[0], last) == 1 and last.extent % STEP_MULTIPLE == 0
    return stage.may_pair and operands.is_packed and is_contiguous and lanes % PERIOD == 0


def _decide_segment(operands: Operands, width: int, weights_stay: bool, target: Target, decider: Decider) -> int:
    """The depth is cut by default if a panel, the rows that share it and the next panel overflow the L2 cache.

    With vectors narrower than 64 bytes the L3 cache keeps up with the rest, and only the panel must fit.
    """
    _, m, _, k = operands.sizes
    if m <= 2 * MOST_ROWS or not isinstance(product(extents(operands.depth)), int):  # few rows use a panel only once
        return 0
    options = [length for length in SEGMENTS if length < k]
    step_bytes, (a,) = width * operands.b.dtype.itemsize, find(Load, operands.a)[:1]
    # The windows of a convolution overlap.
    row_bytes = min(k * operands.a.dtype.itemsize, nominal(a.tensor.size) * a.dtype.itemsize // m)
    rest_bytes = min(m, ROWS_PER_FETCH // 2) * row_bytes + k * step_bytes if target.vector_bytes == 64 else 0
    fits = weights_stay or k * step_bytes + rest_bytes <= target.l2_bytes * 3 // 4
    fitting = [length for length in options if length * step_bytes <= target.l2_bytes // 8]
    default = 0 if fits else min(max(fitting, default=0), LONGEST_SEGMENT)
    return decider.among("segment", default, (0, *options))

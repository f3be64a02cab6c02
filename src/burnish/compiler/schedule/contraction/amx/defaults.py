"""Which contractions AMX can run, and estimates of their cycles: whether it pays, and how large a task should be."""

from functools import lru_cache

from burnish.compiler.ir.expr import Load
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import ceil_div, extents, nominal, product, stride
from burnish.compiler.ir.loops import AMX_SIDE
from burnish.compiler.ir.node import find
from burnish.compiler.ir.scalars import FLOAT32, INT32
from burnish.compiler.schedule.contraction.amx.pieces import TILE_ROWS, Pieces
from burnish.compiler.schedule.contraction.operands import LONGEST_SEGMENT, Operands
from burnish.compiler.schedule.contraction.segments import Segments
from burnish.compiler.schedule.decisions import part_sizes
from burnish.target import CACHE_LINE_BYTES, Target

ROW_COUNTS = (4, 8, 12, 28, 44, 60, 76, 92, 108)  # the thresholds to try; each nearly fills AMX's matrices of 16 rows
SEGMENT = 768  # steps, if the depth is cut
MOST_TILES = 8  # in a task, whose sums for one panel then stay in the L1 cache

# In cycles, as fitted to the times of products and convolutions of many sizes on an Emerald Rapids.
VECTOR_CYCLES = 0.53  # for one FMA or dot product in the vector microkernel
BF16_VECTOR_CYCLES = 2  # Intel's dot product of bfloat16 is slower than two FMAs
PRODUCT_CYCLES = 23  # for two matrices, with their loads
TILE_CYCLES = 250  # to clear and to store a tile's sums
OUTPUT_CYCLES = 10  # for each cache line of results, which the vector microkernel stores while it multiplies
# For one vector of words: to copy it from a row, to fetch it from a panel, and to fetch and split it.
ROW_COPY_CYCLES, FETCH_CYCLES, SPLIT_CYCLES = 4, 2, 8
RUN_CYCLES = 10  # for each run of memory in a row that must be joined first
TASK_CYCLES = 1000
LATE_SHARE = 0.1  # of a task's time, for which the threads wait for each other at the end


def can_run(stage: Stage, target: Target) -> bool:
    """Whether the target's AMX takes these operands. It has no subnormals, so float32 must be allowed to lose them."""
    operands = Operands.of(stage)
    if operands.dot == "dot_u8":
        return "amx-int8" in target.features
    may_split = not operands.dot and operands.a.dtype == FLOAT32 and stage.may_flush != "nothing"
    return "amx-bf16" in target.features and (may_split or operands.dot == "dot_bf16")


def pays(stage: Stage, m: int, target: Target) -> bool:
    """Whether AMX is faster with `m` rows. Copying those takes too long unless they are contiguous along the depth."""
    operands, (a, (*_, last)) = Operands.of(stage), Operands.of(stage, has_vectors=False).merged_depth
    if any(stride(load.indices[0], last) != 1 for load in find(Load, a)):
        return False
    batch, _, n, k = operands.sizes
    output_lines = batch * m * n * stage.output.dtype.itemsize / CACHE_LINE_BYTES
    each = BF16_VECTOR_CYCLES if operands.dot == "dot_bf16" else VECTOR_CYCLES
    saved = batch * m * -(-n // AMX_SIDE) * k * each - output_lines * OUTPUT_CYCLES
    return best_task(operands, m, best_segment(operands), target)[2] < saved / target.threads


def fewest_rows(stage: Stage, target: Target) -> int:
    """If the rows are free, how many a run must have for AMX. If only tuning found that it pays, that is a guess."""
    return next((m for m in ROW_COUNTS if pays(stage, m, target)), ROW_COUNTS[-1])


def peak_share(operands: Operands) -> float:
    """AMX's least time over that of the vector units. A product of two matrices takes it an eighth as long."""
    pieces = Pieces.of(operands)
    return len(pieces.products) * AMX_SIDE / pieces.steps / 8


def tile_vectors(operands: Operands) -> int:
    return 1 if operands.sizes[2] <= AMX_SIDE else 2


def best_segment(operands: Operands) -> int:
    """A long float32 depth is cut, since a task keeps many split rows in the cache, at six bytes for each step."""
    depth = product(extents(operands.depth))
    return SEGMENT if not operands.dot and isinstance(depth, int) and depth > LONGEST_SEGMENT else 0


@lru_cache(maxsize=1024)
def best_task(operands: Operands, m: int, segment: int, target: Target) -> tuple[int, int, float]:
    """The tiles and the panels in a task, and the cycles that `m` rows then take.

    A task copies its rows once for all its panels, and a panel once for all its tiles, so large tasks copy least. But
    the copy of the rows must stay in the L2 cache, and all threads must have work.
    """
    (batch, _, n, k), pieces, vectors = operands.sizes, Pieces.of(operands), tile_vectors(operands)
    segments = Segments(operands.merged_depth[1], segment or operands.longest_segment)
    steps, run = min(nominal(segments.longest), k), max(nominal(segments.axes[-1].extent), 1)
    chunks, tile_count, panel_count = -(-steps // pieces.steps), -(-m // TILE_ROWS), -(-n // (vectors * AMX_SIDE))
    # The cycles of multiplying, of copying all the rows and of reading all the columns, each for one segment.
    products = -(-m // AMX_SIDE) * vectors * chunks * len(pieces.products)
    multiplying = panel_count * (products * PRODUCT_CYCLES + tile_count * TILE_CYCLES)
    joined_runs = steps // run if run < steps and run % pieces.steps != 0 else 0
    copying_rows = m * (chunks * pieces.a * ROW_COPY_CYCLES + joined_runs * RUN_CYCLES)
    column_cycles = SPLIT_CYCLES if pieces.splits else FETCH_CYCLES
    reading_columns = panel_count * vectors * AMX_SIDE * chunks * pieces.b * column_cycles

    def cycles(task: tuple[int, int]) -> float:
        blocks, groups = -(-tile_count // task[0]), -(-panel_count // task[1])
        whole = -(-k // steps) * (multiplying + groups * copying_rows + blocks * reading_columns)
        rounds = -(-batch * blocks * groups // target.threads) + (LATE_SHARE if target.threads > 1 else 0)
        return rounds * (whole / (blocks * groups) + TASK_CYCLES)

    def fits(tiles: int, panels: int) -> bool:
        words = chunks * pieces.a * AMX_SIDE + (panels * vectors * AMX_SIDE if segments.is_split else 0)  # of a row
        return tiles == 1 or tiles * TILE_ROWS * words * INT32.itemsize <= target.l2_bytes * 5 // 8

    heights = part_sizes(ceil_div(product(extents(operands.rows)), TILE_ROWS), range(1, MOST_TILES + 1))
    tasks = [(tiles, panels) for tiles in heights for panels in part_sizes(panel_count) if fits(tiles, panels)]
    best = min(tasks, key=cycles)
    return *best, cycles(best)

"""Decides a contraction's register tile: its rows, and the vectors in each."""

from functools import lru_cache
from typing import NamedTuple

from burnish.compiler.ir.index import Index
from burnish.compiler.schedule.decisions import Decider, part_sizes
from burnish.target import Target

FMA_IN_FLIGHT = 8  # two units with a latency of four cycles: a tile with fewer accumulators waits for them
LOADS_PER_FMA = 0.9  # beyond this ratio the loads, and not the multiplications, limit the speed
VECTORS = (1, 2, 3, 4, 6, 8)  # the widths that a tile may have
MOST_ROWS = 6  # of a default tile, since each row may need a pointer register


class StepRegisters(NamedTuple):
    """What a microkernel's step holds besides the accumulators and one element of `a`."""

    panel_rows: int
    others: int


PLAIN_STEP = StepRegisters(1, 0)
PAIRED_STEP = StepRegisters(2, 3)  # a second element, and two sums
SATURATING_STEP = StepRegisters(1, 2)  # sums in 16 bits, and the ones by which those are widened


def decide_tile(
    row_count: Index, m: int, n: int, lanes: int, step: StepRegisters, target: Target, decider: Decider
) -> tuple[int, int]:
    """The rows and vectors of the register tile, for a product that typically has `m` rows and `n` columns."""
    widths = (count for count in VECTORS if (count - 1) * lanes < n and 2 * count < target.registers)
    vectors = decider.among("vectors", _best_tile(m, n / lanes, step, target)[1], widths)
    heights = part_sizes(row_count, range(1, min((target.registers - 1) // vectors, 2 * MOST_ROWS + 1)))
    may_spill = target.has_memory_operands and step == PLAIN_STEP
    usual = [rows for rows in heights if rows <= MOST_ROWS and (may_spill or _fits(rows, vectors, step, target))]
    if step == PAIRED_STEP:  # it gains little from a fifth row, and more from tiles of one height
        usual = [rows for rows in usual if rows >= 4 and row_count % rows == 0] or usual
    return decider.among("rows", max(usual, default=1), heights), vectors


def _fits(rows: int, vectors: int, step: StepRegisters, target: Target) -> bool:
    """Whether the registers hold the accumulators, what a step needs, and the elements of `a` that are in use.

    That is one element on x86. On Arm LLVM loads two steps' elements at once, and so holds one for every row, as V8
    does for WebAssembly.
    """
    elements = 1 if target.has_memory_operands or step != PLAIN_STEP else rows
    return (rows + step.panel_rows) * vectors + step.others + elements <= target.registers


@lru_cache(maxsize=1024)
def _best_tile(row_count: int, vector_count: float, step: StepRegisters, target: Target) -> tuple[int, int]:
    def cost(tile: tuple[int, int]) -> tuple[float, int, int]:
        """Estimated cycles relative to the FMA peak.

        Ties go to the larger tile, and then to more rows: both need fewer loads for each FMA. AVX2's 4 x 3 is up to 3%
        faster than 6 x 2 on a Zen 3, but takes every register, and LLVM spills it for other CPUs.
        """
        rows, vectors = tile
        tiles, panels = -(-row_count // rows), -(-vector_count // vectors)
        height = row_count / tiles
        cycles = max(height * vectors, FMA_IN_FLIGHT, (height + vectors) / LOADS_PER_FMA) + (height + vectors) / 8
        return round(tiles * panels * cycles / (row_count * vector_count), 1), -rows * vectors, -rows

    tiles = ((rows, vectors) for rows in range(1, min(row_count, MOST_ROWS) + 1) for vectors in VECTORS)
    return min((tile for tile in tiles if _fits(*tile, step, target)), key=cost)

"""Sizes that the families' default schedules have in common."""

from functools import lru_cache

from burnish.compiler.ir.expr import Expr, Guard
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import walk
from burnish.compiler.schedule.decisions import Decider
from burnish.target import Target

LONG_EXTENT = 512  # the size assumed for a free dimension when buffers must fit the cache; short rows fit anyway
STREAM_COUNTS = (1, 2, 3, 4)  # of the places in memory from which a product with one row may read weights at once
USUAL_STREAMS = 2  # more gain nothing once there is arithmetic to do, and would not fit the registers of AVX2
TASKS_PER_THREAD = 4  # with fewer, the threads' shares would be uneven
TASK_WORK = 8192  # element operations: about a microsecond, below which sharing a task out costs more than it saves


def natural_lanes(stage: Stage, target: Target, extent: Index) -> int:
    """Return the lanes that fill a register with the stage's widest float (32 bits at least), or cover `extent`."""
    lanes = target.lanes(_widest_float(stage.body))
    while isinstance(extent, int) and lanes >= 2 * extent and lanes > 1:
        lanes //= 2
    return lanes


def decide_lanes(stage: Stage, target: Target, extent: Index, decider: Decider) -> int:
    """Decide the vector width. Half the natural width is an option where it might avoid a masked tail."""
    lanes = natural_lanes(stage, target, extent)
    return decider.among("lanes", lanes, [lanes // 2] if lanes > 4 and extent % lanes != 0 else [])


def usual_streams(count: int, target: Target) -> int:
    """How many of `count` runs of memory one task reads at once by default."""
    return USUAL_STREAMS if count >= USUAL_STREAMS * TASKS_PER_THREAD * target.threads else 1


def decide_prefetch(streams: int, item_bytes: int, target: Target, decider: Decider) -> int:
    """Decide how many elements ahead each of so many streams is prefetched, or 0 for not at all."""
    default = target.prefetched_bytes // (streams * item_bytes)
    return decider.among("prefetch", default, (0, 256, 512, 1024, 2048, 4096))


@lru_cache(maxsize=1024)
def _widest_float(body: Expr) -> int:
    """What lies under a guard does not count, since a float32 sine takes float64 there for the rare large angle."""
    nodes = walk(body, into=lambda node: not isinstance(node, Guard))
    return max([4, *(node.dtype.itemsize for node in nodes if isinstance(node, Expr) and node.dtype.kind == "f")])

"""The back end for portable C99. Its schedules use no vectors, and leave vectorising to the C compiler."""

from collections.abc import Mapping, Sequence

from burnish.backends.protocol import KernelBackend
from burnish.compiler.codegen.c import emit_function
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import nominal
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.program import Kernel
from burnish.compiler.linking.modules import Module
from burnish.compiler.schedule.contraction import ContractionSchedule
from burnish.compiler.schedule.contraction.decisions import strip_width
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.families import Schedule
from burnish.compiler.schedule.nest import NestSchedule
from burnish.compiler.schedule.plans import Plan
from burnish.compiler.schedule.row import RowSchedule
from burnish.compiler.schedule.sizes import TASK_WORK
from burnish.runtime.header import c_string
from burnish.target import Target

TILE_ROWS, TILE_VECTORS = 4, 2  # once vectorised, a contraction's register tile has eight accumulators
MOST_LANES = 8  # C compilers do not use wider vectors unless they are asked to
BLOCK_TILES = 16  # register tiles in one task
_FLAGS = ("sse4.2", "avx2", "fma")  # of the target's features, those that every C compiler knows by LLVM's names


def _schedule(stage: Stage, target: Target) -> Schedule:
    """Return a fixed schedule with one lane. Other than a contraction's, a task has about TASK_WORK operations."""
    if stage.family == "contraction":
        _, m, n, _ = (operands := Operands.of(stage)).sizes
        return ContractionSchedule(
            lanes=1,
            vectors=min(n, TILE_VECTORS * min(target.lanes(4), MOST_LANES)),
            rows=min(m, TILE_ROWS),
            block_tiles=BLOCK_TILES,
            group_blocks=4,
            unroll=1,
            prefetch=False,
            loop_epilogue=True,
            strip=strip_width(operands, target),
        )
    work = max(nominal(stage.points), 1)
    *_, second_last_extent, last_extent = (1, 1, *(max(nominal(axis.extent), 1) for axis in stage.outer_axes))
    if stage.family == "row":
        return RowSchedule(lanes=1, vectors=1, task_rows=max(TASK_WORK * last_extent // work, 1), keep=True)
    if stage.sweep is not None:
        return NestSchedule(column_tiles=max(TASK_WORK // max(nominal(stage.sweep.place.extent), 1), 1))
    output_size = max(nominal(stage.output.size), 1)
    task_rows = TASK_WORK * output_size // (work * last_extent)
    return NestSchedule(column_tiles=TASK_WORK, row_tiles=max(min(task_rows, second_last_extent), 1))


class CBackend(KernelBackend):
    name = "c"


def c_plan(kernel: Kernel, target: Target) -> Plan:
    return Plan(kernel.stages, tuple(_schedule(stage, target) for stage in kernel.stages), None, {}, {})


def c_source(kernel: Kernel, symbol: str, function: Function, nodes: Sequence[str]) -> str:
    """Return the C for a kernel's only function, under a comment that lists the model's nodes in it."""
    comment = "\n   ".join(c_string(node)[1:-1] for node in nodes) or "A copy"
    attribute = "REGISTER_TILES\n" if kernel.stages[0].family == "contraction" else ""
    return f"/* {comment} */\n{attribute}{emit_function(symbol, function, kernel.dimensions)}"


def c_module(sources: Mapping[str, str], target: Target) -> Module:
    """Gather the kernels' sources, which are keyed by name, into one module."""
    flags = ["-O2", "-ffp-contract=fast", *(f"-m{name}" for name in _FLAGS if name in target.features)]
    text = "\n\n".join(['#include "scalars.h"', *sources.values()]) + "\n"
    return Module(CBackend.name, list(sources), text, compile_flags=flags)

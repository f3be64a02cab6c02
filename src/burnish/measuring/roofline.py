"""Measures the roofline, which is peak arithmetic and bandwidth, with kernels from burnish's own code generator."""

from dataclasses import dataclass, replace
from statistics import geometric_mean

import numpy as np

from burnish.compiler.ir.expr import Tensor, combined, const, op
from burnish.compiler.ir.index import size_at
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.scalars import FLOAT32
from burnish.compiler.linking.build_functions import find_build_function
from burnish.compiler.schedule.builder import LoopBuilder, lane_of
from burnish.compiler.schedule.plans import Lowered
from burnish.measuring.artifact import build_artifact
from burnish.measuring.harness import LONGEST_CYCLE_BYTES, BoundKernel, Buffer, BufferRole, Harness, LoadedKernel
from burnish.measuring.workload import Cost, Workload
from burnish.target import Target

SUMS = 12  # independent accumulators, enough to fill the FMA pipelines
STREAMS = 4  # one core fetches faster from several places than from one
TASKS_PER_THREAD = 8
STEPS = 4096
SECONDS = 0.1  # for each figure: at first the threads may share a core
PAIRED_PEAK = 4 / 3  # of the FMA peak: Winograd's inner product moves a quarter of the FMAs to the adders


@dataclass(frozen=True, slots=True)
class Roofline:
    """The machine's peak rates, for all threads together."""

    flop_per_s: float
    weight_bytes_per_s: float  # from whichever level of memory holds the weights of a model of this size
    cache_bytes_per_s: float

    def least_seconds(self, workload: Workload) -> float:
        """Return a time that no schedule of the workload can beat."""
        may_pair = any(stage.may_pair for stage in workload.kernel.stages)
        roofline = replace(self, flop_per_s=PAIRED_PEAK * self.flop_per_s) if may_pair else self
        return geometric_mean(roofline.limit(cost)[0] or 1e-12 for cost in workload.costs)

    def limit(self, cost: Cost) -> tuple[float, str]:
        """Return the least time that any allowed algorithm needs, and whether "compute" or "memory" bounds it."""
        return min(
            max(
                (flop / self.flop_per_s, "compute"),
                (weights / self.weight_bytes_per_s, "memory"),
                ((weights + cost.other_bytes) / self.cache_bytes_per_s, "memory"),
            )
            for flop, weights in cost.ways
        )


def measure_roofline(harness: Harness, target: Target) -> Roofline:
    lanes, tasks = target.lanes(FLOAT32.itemsize), TASKS_PER_THREAD * harness.threads
    unit, process = tasks * STREAMS * target.vector_bytes, harness.process

    def seconds(function: Function, role: BufferRole) -> float:
        lowered = Lowered((function,), (), {})
        loaded = LoadedKernel(
            build_artifact(lowered, (), target, find_build_function("default", target.triple)), process
        )
        arrays = {tensor: np.full(size_at(tensor.size, {}), 0.5, np.float32) for tensor in function.parameters}
        buffers = {tensor: Buffer(process.store(array), array.nbytes, role) for tensor, array in arrays.items()}
        fastest, quartile = harness.time(BoundKernel(loaded, {}, buffers, Buffer(process.allocate(0), 0)), SECONDS)
        # Noise only slows a run down, so the fastest is best; but for weights, it may have hit the cache.
        return quartile if role is BufferRole.WEIGHTS else fastest

    def bandwidth(size: int, role: BufferRole) -> float:
        steps = max(size // unit, 1)
        return steps * unit / seconds(_streaming_kernel(tasks, steps, lanes), role)

    cache = bandwidth(harness.threads * target.l2_bytes // 2, BufferRole.PLAIN)
    stretch = min(harness.ring_bytes, LONGEST_CYCLE_BYTES // 32)
    weights = bandwidth(stretch, BufferRole.WEIGHTS) if stretch > harness.threads * target.l2_bytes else cache
    return Roofline(
        2 * tasks * STEPS * SUMS * lanes / seconds(_fma_kernel(tasks, lanes), BufferRole.PLAIN), weights, cache
    )


def _fma_kernel(tasks: int, lanes: int) -> Function:
    """Build a kernel that does nothing but fused multiply-adds in registers."""
    code, lane = LoopBuilder([tasks]), lane_of(lanes)
    source, result = (
        Tensor("x", (SUMS * lanes,), FLOAT32, "variable"),
        Tensor("y", (tasks * lanes,), FLOAT32, "variable"),
    )
    factor = code.local(source[lane])
    sums = [code.local(source[n * lanes + lane]) for n in range(SUMS)]
    for _ in code.loop(STEPS):
        for total in sums:
            code.assign(total, op("fma", total, factor, factor))
    code.store(result, code.place[0] * lanes + lane, combined("add", sums))
    return code.function(result)


def _streaming_kernel(tasks: int, steps: int, lanes: int) -> Function:
    """Build a kernel that reads a tensor once, in STREAMS sequential streams for each task."""
    code, lane = LoopBuilder([tasks]), lane_of(lanes)
    source = Tensor("x", (tasks * STREAMS * steps * lanes,), FLOAT32, "constant")
    result = Tensor("y", (tasks * lanes,), FLOAT32, "variable")
    sums = [code.local(const(0, FLOAT32), lanes) for _ in range(STREAMS)]
    for step in code.loop(steps):
        for stream, total in enumerate(sums):
            code.assign(total, total + source[((code.place[0] * STREAMS + stream) * steps + step) * lanes + lane])
    code.store(result, code.place[0] * lanes + lane, combined("add", sums))
    return code.function(result)

"""A kernel as its model runs it: at which sizes, how often, and with how cold a cache."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import geometric_mean

from burnish.compiler.graph.families import contraction_operands, unconverted
from burnish.compiler.ir.expr import Expr, Guard, Op, Tensor
from burnish.compiler.ir.graph import Stage, enclosing
from burnish.compiler.ir.index import Index, Symbol, extents, product, size_at
from burnish.compiler.ir.node import walk
from burnish.compiler.ir.program import Kernel
from burnish.compiler.schedule.contraction.amx import defaults as amx
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.families import expanded
from burnish.compiler.schedule.plans import algorithms
from burnish.measuring.activity import Activity
from burnish.measuring.sizes import Sizes
from burnish.target import Target

MOST_SAMPLE_FLOP = 4e9  # a sample beyond either limit is left out, unless it is the smallest
MOST_SAMPLE_BYTES = 256e6


@dataclass(frozen=True, slots=True)
class Cost:
    """The arithmetic and the memory traffic of one call to a kernel, for the roofline."""

    flop: float  # of the direct algorithm; an FMA counts as two, and any other operation as one
    weight_bytes: float
    other_bytes: float
    ways: tuple[tuple[float, float], ...]  # for each algorithm, its float32 operations and its weights' bytes


@dataclass(frozen=True, slots=True)
class Workload:
    kernel: Kernel
    target: Target
    samples: tuple[tuple[int, ...], ...]  # each sample has a size for each of the kernel's dimensions
    cycle_bytes: int  # the weights that the model reads between two runs of this kernel, which evict its own

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return self.kernel.dimensions

    @property
    def sizes(self) -> list[Sizes]:
        return [dict(zip(self.symbols, sample, strict=True)) for sample in self.samples]

    @property
    def costs(self) -> list[Cost]:
        return [cost_of(self.kernel, sizes, self.target) for sizes in self.sizes]

    @property
    def flop(self) -> float:
        """The operations in one call. Like a measured time, it is the geometric mean over the samples."""
        return geometric_mean(max(cost.flop, 1) for cost in self.costs)


def bytes_at(tensor: Tensor, sizes: Sizes) -> int:
    return max(size_at(tensor.size, sizes), 0) * tensor.dtype.itemsize


def cost_of(kernel: Kernel, sizes: Sizes, target: Target | None = None) -> Cost:
    """With a `target`, the products that run on its AMX count for less."""

    def operations(stage: Stage) -> list[int]:
        return [max(size_at(count, sizes), 0) for count in _operations(stage)]

    def summing(stage: Stage) -> float:
        """The operations in the reductions, in float32 equivalents: a vector holds twice as many int16."""
        if stage.family != "contraction":
            return operations(stage)[0]
        width = unconverted(contraction_operands(stage)[0]).dtype.itemsize / 4
        operands = Operands.of(stage)
        rows = max(size_at(product(extents(operands.rows)), sizes), 1)
        if target and amx.can_run(stage, target) and amx.pays(stage, rows, target):
            width *= amx.peak_share(operands)
        return operations(stage)[0] * width

    def moved(stages: Sequence[Stage], tensor: Tensor) -> int:
        """The bytes of `tensor` that are touched. A gather or a slice touches no more elements than it loads."""
        loads = sum(size_at(stage.points, sizes) for stage in stages if tensor in (stage.output, *stage.inputs))
        return min(bytes_at(tensor, sizes), max(loads, 0) * tensor.dtype.itemsize)

    def weights(stages: Sequence[Stage]) -> int:
        constants = {tensor for stage in stages for tensor in stage.inputs if tensor.role == "constant"}
        return sum(moved(stages, tensor) for tensor in constants)

    counts = [operations(stage) for stage in kernel.stages]
    sums = sum(in_reductions for in_reductions, _ in counts)
    others = sum(in_epilogue for _, in_epilogue in counts)
    ways = tuple((sum(map(summing, stages)) + others, weights(stages)) for stages in algorithms(kernel))
    other_bytes = sum(moved(kernel.stages, tensor) for tensor in kernel.parameters if tensor.role != "constant")
    return Cost(sums + others, ways[0][1], other_bytes, ways)


def _operations(stage: Stage) -> tuple[Index, Index]:
    """Count the operations inside the stage's reductions, and those after them. Loop invariants are not counted."""
    stage = expanded(stage)
    inner = {node for reduction in stage.reductions for node in reduction.descendants}
    in_reductions, in_epilogue = len(stage.reductions), 0
    for node in _certain_operations(stage.body):
        flop = 2 if node.name == "fma" else 1
        if node in inner:
            if not node.free.isdisjoint(stage.inner_axes):
                in_reductions += flop
        elif not node.free.isdisjoint(stage.axes):
            in_epilogue += flop
    return in_reductions * stage.points, in_epilogue * product(extents(stage.axes))


def _certain_operations(*roots: Expr) -> set[Op]:
    """Leave out what only a guard's value needs, such as a sine's longer reduction, since it may never run."""
    nodes = walk(*roots, into=lambda node: not isinstance(node, Guard))
    beside = [part for node in nodes if isinstance(node, Guard) for part in (node.condition, node.otherwise)]
    return {node for node in nodes if isinstance(node, Op)} | (_certain_operations(*beside) if beside else set())


def call_costs(activity: Activity, target: Target | None = None) -> list[Cost]:
    """Return the cost of each call, for one of the times that it is made."""
    cost = cache(lambda kernel, sizes: cost_of(kernel, dict(sizes), target))
    return [cost(each.call.kernel, tuple(each.sizes.items())) for each in activity]


def streamed_bytes(activity: Activity) -> int:
    """Return the bytes of weights that one run of the model reads."""
    distinct = list({each.call.arguments: each for each in activity}.values())
    return int(sum(cost.weight_bytes for cost in call_costs(distinct)))


def workloads(runs: Sequence[Activity], target: Target) -> dict[Kernel, tuple[Workload, int]]:
    """Return the workload of each kernel that has any work to do, with its number of calls in one run.

    `runs` go from small to large. A kernel gets a sample from each, which has the sizes of its first call.
    """
    if not runs:
        return {}
    typical = runs[len(runs) // 2]
    cycle_bytes = streamed_bytes(typical)
    # In a loop, the weights stay in the cache.
    looping = {
        each.call.kernel
        for run in runs
        for each in run
        if any(region.counter for region in enclosing(each.call.region))
    }
    firsts = [{each.call.kernel: each.sizes for each in reversed(run)} for run in runs]
    counts: dict[Kernel, int] = {}
    for run in (*runs, typical):  # a kernel that the typical run lacks is counted in another
        counts.update(call_counts(run))
    found = {}
    for kernel, count in counts.items():
        if samples := _affordable(kernel, [sizes[kernel] for sizes in firsts if kernel in sizes]):
            found[kernel] = Workload(kernel, target, samples, 0 if kernel in looping else cycle_bytes), count
    return found


def call_counts(activity: Activity) -> Counter[Kernel]:
    counts: Counter[Kernel] = Counter()
    for each in activity:
        counts[each.call.kernel] += each.times
    return counts


def _affordable(kernel: Kernel, all_sizes: Sequence[Sizes]) -> tuple[tuple[int, ...], ...]:
    """Drop the samples at which the kernel does nothing, and those after the first that are too large to time."""
    samples: dict[tuple[int, ...], None] = {}
    for sizes in all_sizes:
        cost = cost_of(kernel, sizes)
        is_large = cost.flop > MOST_SAMPLE_FLOP or cost.other_bytes > MOST_SAMPLE_BYTES
        if size_at(kernel.stages[-1].points, sizes) > 0 and not (samples and is_large):
            samples[tuple(sizes.values())] = None
    return tuple(samples)

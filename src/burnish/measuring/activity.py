"""How often each call of a program runs, and at which sizes. This file estimates that, and probes.py observes it."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from burnish.compiler.ir.expr import TRUE, Guard, Load
from burnish.compiler.ir.graph import ControlRegion, Graph, Stage, enclosing
from burnish.compiler.ir.index import MAX_EXTENT, NOMINAL_EXTENT, Ranged, base_symbols, is_late, size_at
from burnish.compiler.ir.node import find, substitute, walk
from burnish.compiler.ir.program import Call, Program
from burnish.measuring.sizes import Sizes, late_sizes

TYPICAL_ITERATIONS = NOMINAL_EXTENT  # of a loop that ends by its condition


class ActiveCall(NamedTuple):
    call: Call
    times: int  # how often one run of the model makes this call
    sizes: Sizes  # of the kernel's own dimensions


Activity: TypeAlias = Sequence[ActiveCall]  # without the calls that are never made


def depends_on_data(graph: Graph) -> bool:
    """Whether the work of a run depends on its inputs' contents, and not only on their shapes."""
    regions = {region for stage in graph.stages for region in enclosing(stage.region)}
    return bool(graph.late_symbols) or any(region.condition is not None for region in regions)


def estimate_activity(program: Program, sample: Sizes) -> Activity:
    """Estimate a run at one of the `representative_sizes`, in which every branch is taken.

    It is exact unless the model `depends_on_data`. A call is left out if no safe sizes were found for it.
    """
    sizes_within = cache(lambda region: late_sizes(program.graph, region, sample))
    # The regions that choose among the versions of one call have no checks, and must see the same sizes.
    in_graph = {stage.region for stage in program.graph.stages}
    counters, activity = program.graph.counters, []  # a counter is taken to be 0
    for call in program.calls:
        sizes = sizes_within(call.region if call.region is None or call.region in in_graph else call.region.parent)
        times = math.prod(_iterations(region, sizes) for region in enclosing(call.region))
        if times and all(symbol in sizes or symbol in counters for symbol in base_symbols(*call.dimensions)):
            own = kernel_sizes(call, sizes)
            if not is_late(*call.dimensions) or all(_stays_in_bounds(stage, own) for stage in call.kernel.stages):
                activity.append(ActiveCall(call, times, own))
    return activity


def kernel_sizes(call: Call, sizes: Sizes) -> Sizes:
    """The values of a kernel's own dimensions in this call, at these sizes of the model's."""
    return {own: size_at(value, sizes) for own, value in zip(call.kernel.dimensions, call.dimensions, strict=True)}


def _iterations(region: ControlRegion, sizes: Sizes) -> int:
    count = max(size_at(region.count, sizes), int(region.counter is not None and is_late(region.count)))
    return min(count, TYPICAL_ITERATIONS) if region.condition is not None or count >= MAX_EXTENT else count


def _stays_in_bounds(stage: Stage, sizes: Sizes) -> bool:
    """Whether the stage's unguarded loads and its store are within their tensors, in its first and last iterations.

    The checks do not say everything about late symbols. A loop's state gets the extent of its first value, for example,
    and the kernel that copies that value relies on it.
    """
    variables = find(Ranged, *stage.axes, *stage.parts)  # an index from data may be any that is in its range
    lasts = {var: size_at(var.extent, sizes) - 1 for var in variables}
    if stage.where is not TRUE or any(last < 0 for last in lasts.values()):
        return True
    nodes = walk(Load(stage.output, stage.index), stage.body, into=lambda node: not isinstance(node, Guard))
    return all(
        0 <= size_at(substitute(index, corner), sizes) < size_at(load.tensor.size, sizes)
        for load in nodes
        if isinstance(load, Load)
        for index in load.indices
        for corner in (dict.fromkeys(lasts, 0), lasts)
    )

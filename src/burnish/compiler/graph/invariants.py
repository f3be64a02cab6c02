"""Loop-invariant code motion: what a loop would compute alike in every iteration is computed once, before it.

    loop: k = MatMul(keys, w);  s = f(k, state)    becomes    if the loop runs: k = MatMul(keys, w)
                                                              loop: s = f(k, state)

An attention decoder is written so. The branch spares a loop of no iterations the work, and any error from it.
"""

from dataclasses import replace

from burnish.compiler.graph.simplify import definitions
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import ControlRegion, Graph, Stage, enclosing, sources
from burnish.compiler.ir.index import Index, late_symbols, minimum, nominal


def hoist_invariants(graph: Graph) -> Graph:
    loops = dict.fromkeys(stage.region for stage in graph.stages if stage.region and stage.region.counter is not None)
    if not loops:
        return graph
    movable = definitions(graph).keys() - graph.kept
    for loop in loops:
        graph = _hoisted(graph, loop, movable)
    return graph


def _hoisted(graph: Graph, loop: ControlRegion, movable: set[Tensor]) -> Graph:
    body = [stage for stage in graph.stages if loop in enclosing(stage.region)]
    changing = {stage.output for stage in body} | {carry.state for carry in graph.carries if carry.region is loop}

    def are_invariant(*sizes: Index) -> bool:
        return loop.counter not in late_symbols(*sizes) and changing.isdisjoint(sources(*sizes))

    moved: dict[Tensor, Stage] = {}
    for stage in body:
        may_move = stage.region is loop and stage.output in movable and not _expands(stage)
        if may_move and changing.isdisjoint(stage.inputs) and are_invariant(*stage.symbols):
            moved[stage.output] = stage
            changing.remove(stage.output)
    if not any(stage.reductions for stage in moved.values()):  # A map costs little, and may fuse where it is.
        return graph
    once = ControlRegion(loop.parent, minimum(loop.count, 1), condition=loop.condition)
    checks = [check for check in graph.checks if check.region is loop and are_invariant(check.margin)]
    start = graph.stages.index(body[0])
    stages = (
        *graph.stages[:start],
        *(replace(stage, region=once) for stage in moved.values()),
        *(stage for stage in graph.stages[start:] if stage.output not in moved),
    )
    return replace(graph, stages=stages, checks=(*graph.checks, *(replace(each, region=once) for each in checks)))


def _expands(stage: Stage) -> bool:
    """Whether the stage is a broadcast, which is better fused than stored."""
    return not stage.reductions and all(nominal(stage.output.size) > nominal(each.size) for each in stage.inputs)

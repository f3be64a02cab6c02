"""Passes that remove stages without changing what the others compute."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from burnish.ir.expr import Expr, Load, Lookup, Reduce, Tensor
from burnish.ir.graph import Graph, Stage, conditions
from burnish.ir.index import Pair
from burnish.ir.node import Node, contains, find

MAX_TANGLE = 2  # a view that nests more divisions than this has not simplified, and is copied


def definitions(graph: Graph) -> dict[Tensor, Stage]:
    """The tensors that one stage defines whole, whose elements can so be computed elsewhere."""
    writers = Counter(stage.output for stage in graph.stages)
    return {stage.output: stage for stage in graph.stages if writers[stage.output] == 1 and stage.fills_output}


def remove_unused(graph: Graph) -> Graph:
    writers = defaultdict(list)
    for stage in graph.stages:
        writers[stage.output].append(stage)
    needed = {port.tensor for port in graph.outputs}
    waiting = list(needed)
    while waiting:
        for stage in writers[waiting.pop()]:
            new = {*stage.inputs, *conditions(stage.region)} - needed
            needed |= new
            waiting += new
    constants = {tensor: array for tensor, array in graph.constants.items() if tensor in needed}
    return replace(graph, stages=tuple(stage for stage in graph.stages if stage.output in needed), constants=constants)


def inline_views(graph: Graph) -> Graph:
    """Readers of a view read its source; readers of a repeated computation read the first.

    t1[i, j] = t0[j, i];  t2[i] = exp(t1[i // 4, i % 4])    becomes    t2[i] = exp(t0[i % 4, i // 4])
    """
    whole = definitions(graph)
    outputs = {port.tensor for port in graph.outputs}
    views: dict[Tensor, Stage] = {}
    first: dict[object, Tensor] = {}

    def through_view(node: Node) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in views:
            return None
        element = views[node.tensor].at(node.indices)
        # An index that the view ignores must still be checked, so such a view is copied.
        return element if set(find(Lookup, node)) <= set(find(Lookup, element)) else None

    def visit() -> Iterator[Stage]:
        for stage in graph.stages:
            stage = stage.rewrite(through_view)
            if stage.output in whole:
                earlier = first.setdefault((stage.index, stage.body, stage.region), stage.output)
                if _is_view(stage.body):
                    views[stage.output] = stage
                elif earlier != stage.output and stage.output not in outputs:
                    views[stage.output] = replace(stage, body=earlier[stage.index])
            yield stage

    return remove_unused(graph.with_stages(visit()))


def _is_view(body: Expr) -> bool:
    """Whether an element costs no more to compute than to load: it is a load, or needs none."""
    if contains(Lookup, body) or is_tangled(body):
        return False
    return isinstance(body, Load) or (body.depth <= 3 and not contains((Load, Reduce), body))


def is_tangled(element: Expr) -> bool:
    nesting: dict[object, int] = {}
    for node in find(Node, element):
        below = max((nesting.get(child, 0) for child in node.children), default=0)
        nesting[node] = below + (isinstance(node, Pair) and bool(node.free))
    return nesting[element] > MAX_TANGLE

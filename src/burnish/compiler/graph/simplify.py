"""Passes that remove stages without changing what the others compute."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from burnish.compiler.ir.expr import Expr, Load, Lookup, Reduce, Tensor
from burnish.compiler.ir.graph import Graph, LazyConstants, Stage
from burnish.compiler.ir.index import Pair, Var, nominal, product, stride
from burnish.compiler.ir.node import Node, contains, find, free_in
from burnish.compiler.ir.sweeps import Sweep

T = TypeVar("T")

MAX_DIVISION_DEPTH = 2  # a view that nests more divisions than this has not simplified, and is copied


def definitions(graph: Graph) -> dict[Tensor, Stage]:
    """Map each tensor that a single stage fills to that stage. Only such a tensor can be computed elsewhere."""
    writers = Counter(stage.output for stage in graph.stages)
    writers.update(carry.state for carry in graph.carries)
    return {stage.output: stage for stage in graph.stages if writers[stage.output] == 1 and stage.fills_output}


def remove_unused(graph: Graph) -> Graph:
    """Dead-code elimination: drop the stages, constants and external regions that no output needs."""
    sources: dict[Tensor, list[Tensor]] = defaultdict(list)
    for stage in graph.stages:
        sources[stage.output] += stage.reads
    for carry in graph.carries:
        sources[carry.state].append(carry.update)
    sources.update((tensor, list(external.inputs)) for external in graph.externals for tensor in external.outputs)
    needed = reachable(sources, graph.roots)
    return replace(
        graph,
        stages=tuple(stage for stage in graph.stages if stage.output in needed),
        constants=LazyConstants({tensor: graph.getter(tensor) for tensor in graph.constants if tensor in needed}),
        externals=tuple(external for external in graph.externals if not needed.isdisjoint(external.outputs)),
        operations=(),
        late_symbols=tuple(symbol for symbol in graph.late_symbols if symbol.source in needed),
        carries=tuple(carry for carry in graph.carries if carry.state in needed),
    )


def reachable(edges: Mapping[T, Iterable[T]], start: Iterable[T]) -> set[T]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(edges.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found


def inline_views(graph: Graph) -> Graph:
    """Fold views (reshapes, transposes, slices) into their readers' indices, and eliminate common stages.

    t1[i, j] = t0[j, i];  t2[i] = exp(t1[i // 4, i % 4])    becomes    t2[i] = exp(t0[i % 4, i // 4])

    A stage that repeats an earlier one is treated as a view of that one's output.
    """
    whole = definitions(graph)
    kept = set(graph.kept)
    views: dict[Tensor, Stage] = {}
    first: dict[object, Tensor] = {}

    def through_view(reader: Stage, node: Node) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in views:
            return None
        element = views[node.tensor].at(node.indices)
        if _bends_windows(reader, node, element):
            return None
        # An index from data must be bounds-checked even if the view ignores it, so such a view is not inlined.
        return element if set(find(Lookup, node)) <= set(find(Lookup, element)) else None

    def visit() -> Iterator[Stage]:
        for stage in graph.stages:
            stage = stage.rewrite(partial(through_view, stage))
            if stage.output in whole:
                earlier = first.setdefault((stage.index, stage.body, stage.region, stage.backend), stage.output)
                if _is_view(stage.body):
                    views[stage.output] = stage
                elif earlier != stage.output and stage.output not in kept:
                    views[stage.output] = replace(stage, body=earlier[stage.index])
            yield stage

    return remove_unused(graph.with_stages(visit()))


def _is_view(body: Expr) -> bool:
    """Whether an element costs no more to compute than to load: it is one load, or a little arithmetic with none."""
    if contains(Lookup, body) or has_nested_divisions(body):
        return False
    return isinstance(body, Load) or (body.depth <= 3 and not contains((Load, Reduce, Sweep), body))


def _bends_windows(reader: Stage, load: Load, element: Expr) -> bool:
    """Whether overlapping windows would no longer be read with even steps, as through a reflected padding.

    A convolution would then have to copy every window. It is better to copy the view, once.
    """
    if not reader.inner_axes:
        return False
    taps = []
    for index, extent in zip(load.indices, load.tensor.shape, strict=True):
        axes = [axis for axis in free_in(index) if isinstance(axis, Var)]
        inner = [axis for axis in axes if axis in reader.inner_axes]
        if len(axes) > len(inner) and nominal(product(axis.extent for axis in axes)) > nominal(extent):
            taps += inner
    indices = (index for each in find(Load, element) for index in each.indices)
    return any(stride(index, tap) is None for index in indices for tap in taps)


def has_nested_divisions(element: Expr) -> bool:
    """Whether quotients, minima and maxima of loop variables are nested too deeply to be cheap."""
    nesting: dict[object, int] = {}
    for node in find(Node, element):
        below = max((nesting.get(child, 0) for child in node.children), default=0)
        nesting[node] = below + 1 if isinstance(node, Pair) and node.free else below
    return nesting[element] > MAX_DIVISION_DEPTH

"""Analyses of an ONNX graph that need no types or shapes: its order, its size and its unsupported operators."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from burnish.errors import ModelError

MAX_NODES = 1_000_000  # with functions expanded
MAX_NESTING = 24  # of graphs and functions
NAMES_SHOWN = 10

_LOGIC = ("Identity", "Cast", "Not", "And", "Or")
_CONDITION_PLACES = {"If": 0, "Loop": 1}

Functions: TypeAlias = Mapping[tuple[str, str], FunctionProto]


def node_name(node: NodeProto) -> str:
    """Return the name that messages use for a node. An unnamed node is called after its first output."""
    return node.name or next(filter(None, node.output), "")


def qualified(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def attributes_of(node: NodeProto) -> list[AttributeProto]:
    """List the node's attributes, except those named `__...`: tools keep notes there, and ONNX ignores them."""
    return [attribute for attribute in node.attribute[:] if not attribute.name.startswith("__")]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    graphs = [each for each in node.attribute[:] if each.type == AttributeProto.GRAPH]
    return [each.g for each in graphs if not each.ref_attr_name and not each.name.startswith("__")]


def nesting_error(where: str) -> ModelError:
    return ModelError(f"graphs and functions nest more than {MAX_NESTING} deep, or call themselves", where=where)


def check_size_and_support(
    nodes: Sequence[NodeProto], functions: Functions, is_supported: Callable[[NodeProto], bool]
) -> None:
    """Refuse a model that is too large or has unsupported operators. The message lists all of those at once."""
    missing: dict[str, list[str]] = defaultdict(list)
    sizes: dict[tuple[str, str], int] = {}  # the nodes in each function, with the functions that it calls expanded

    def count(nodes: Sequence[NodeProto], depth: int) -> int:
        total = len(nodes)
        if total > MAX_NODES:
            return total
        for node in nodes:
            if depth > MAX_NESTING:
                raise nesting_error(f"{node.op_type} node {node_name(node)!r}")
            for graph in subgraphs(node):
                total += count(graph.node, depth + 1)
            key = qualified(node.domain, node.op_type), node.overload
            if key in functions:
                if key not in sizes:
                    sizes[key] = count(functions[key].node, depth + 1)
                total += sizes[key]
            elif not is_supported(node):
                missing[key[0]].append(node_name(node))
        return total

    total = count(nodes, 0)
    if total > MAX_NODES:
        raise ModelError(f"the model is too large: it has {total:,} nodes, and the limit is {MAX_NODES:,}")
    if missing:
        listing = "".join(f"\n  {kind}: {_some_of(names)}" for kind, names in sorted(missing.items()))
        fix = "export the model without them, or define them with `custom_ops`"
        raise ModelError(f"these operators are not supported; {fix}:{listing}")


def _some_of(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:NAMES_SHOWN]))
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN} more"


def names_read(node: NodeProto) -> list[str]:
    """List the names that a node reads: its inputs, and what its subgraphs capture from the enclosing graph."""
    names = list(filter(None, node.input[:]))
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in names_read(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return names


def mere_conditions(nodes: Sequence[NodeProto], data_outputs: Iterable[str]) -> set[str]:
    """Find the results of sorted nodes that serve at most as conditions of If and Loop, so that no rank matters."""
    data = set(data_outputs)
    for node in reversed(nodes):
        if node.op_type in _LOGIC and data.isdisjoint(node.output):
            continue
        names = Counter(names_read(node))
        if (place := _CONDITION_PLACES.get(node.op_type)) is not None:
            names -= Counter(node.input[place : place + 1])
        data.update(names)
    return {name for node in nodes for name in node.output} - data


def sort_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str], given: Container[str]) -> list[NodeProto]:
    """Topologically sort the nodes that `outputs` depend on. Independent nodes keep the file's order."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if producers.setdefault(name, number) != number:
                raise ModelError(f"the tensor {name!r} is defined twice", where=f"node {node_name(node)!r}")

    waiting: dict[int, int] = {}  # for each node that is needed, how many of its producers are not yet placed
    users = defaultdict(list)
    wanted: list[tuple[str, NodeProto | None]] = [(name, None) for name in outputs]
    while wanted:
        name, user = wanted.pop()
        if name not in producers:
            if name not in given:
                where = "the graph's outputs" if user is None else f"{user.op_type} node {node_name(user)!r}"
                raise ModelError(f"nothing defines the tensor {name!r}", where=where)
        elif producers[name] not in waiting:
            number = producers[name]
            names = names_read(nodes[number])
            sources = {producers[source] for source in names if source in producers}
            waiting[number] = len(sources)
            for source in sources:
                users[source].append(number)
            wanted += [(source, nodes[number]) for source in names]

    ready = sorted(number for number, count in waiting.items() if count == 0)
    order = []
    while ready:
        number = heapq.heappop(ready)
        order.append(nodes[number])
        for later in users[number]:
            waiting[later] -= 1
            if waiting[later] == 0:
                heapq.heappush(ready, later)
    if stuck := sorted(number for number, count in waiting.items() if count):
        raise ModelError("the graph has a cycle", where=f"node {node_name(nodes[stuck[0]])!r}")
    return order

"""Walks an ONNX graph and has each node's operator define its outputs."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from onnx import GraphProto, NodeProto, defs

from burnish.errors import ModelError
from burnish.frontend.builder import Builder
from burnish.frontend.context import Context
from burnish.frontend.inputs import input_shapes
from burnish.frontend.ops import OPERATORS
from burnish.frontend.reader import ModelFile, element_type, read_array
from burnish.frontend.schema import check_inputs, find_schema, read_attributes
from burnish.ir.expr import Tensor
from burnish.ir.graph import Check, Graph, Origin, Port, Stage, axes_for
from burnish.options import Options

OLDEST_OPSET = 7
STANDARD_DOMAINS = ("", "ai.onnx")


def import_model(file: ModelFile, options: Options) -> Graph:
    graph = file.proto.graph
    _refuse_unsupported(graph.node)
    opset = _standard_opset(file)
    builder = Builder()
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    declared = [value for value in graph.input if value.name not in initializers]
    declared = [value for value in declared if value.name not in options.values]
    resolved = input_shapes(declared, options.dims, options.shapes)
    values: dict[str, Tensor] = {}
    for value in declared:
        where = f"input {value.name!r}"
        if value.name in values:
            raise ModelError("the graph lists it twice", where=where)
        dtype = element_type(value.type.tensor_type.elem_type, where)
        values[value.name] = builder.tensor(resolved[value.name], dtype, where)
    inputs = tuple(Port(name, tensor) for name, tensor in values.items())
    builder.inputs = inputs
    values |= {name: builder.constant(array) for name, array in options.values.items()}

    def value_of(name: str) -> Tensor:
        if name not in values:
            values[name] = builder.constant(read_array(initializers[name], file.folder))
        return values[name]

    for node in _in_order(graph, [*{**values, **initializers}]):
        arguments = [value_of(name) if name else None for name in node.input]
        results = _apply(builder, node, arguments, opset, file.folder)
        values.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
    outputs = _output_ports(builder, [Port(value.name, value_of(value.name)) for value in graph.output])
    labels = {tensor.name: name for name, tensor in values.items()}
    return Graph(inputs, outputs, tuple(builder.stages), builder.constants, _distinct_checks(builder), labels)


def _distinct_checks(builder: Builder) -> tuple[Check, ...]:
    first: dict[object, Check] = {}
    for check in builder.checks:
        first.setdefault(check.margin, check)
    return tuple(first.values())


def _standard_opset(file: ModelFile) -> int:
    versions = [entry.version for entry in file.proto.opset_import if entry.domain in STANDARD_DOMAINS]
    if not versions:
        raise ModelError("the model does not say which opset it uses", fix="check that the file is whole")
    newest = defs.onnx_opset_version()
    if not OLDEST_OPSET <= versions[0] <= newest:
        raise ModelError(
            f"the model uses opset {versions[0]}, and opsets {OLDEST_OPSET} to {newest} are supported",
            fix="export it with one of those",
        )
    return int(versions[0])


def _node_name(node: NodeProto) -> str:
    """An unnamed node goes by its first output."""
    return node.name or next(filter(None, node.output), "")


def _refuse_unsupported(nodes: Iterable[NodeProto]) -> None:
    missing = defaultdict(list)
    for node in nodes:
        if node.domain not in STANDARD_DOMAINS:
            missing[f"{node.domain}.{node.op_type}"].append(_node_name(node))
        elif node.op_type not in OPERATORS:
            missing[node.op_type].append(_node_name(node))
    lines = [
        f"\n  {kind}: {', '.join(map(repr, names[:10]))}" + (f" and {len(names) - 10} more" if len(names) > 10 else "")
        for kind, names in sorted(missing.items())
    ]
    if lines:
        raise ModelError(f"these operators are not supported; export the model without them:{''.join(lines)}")


def _in_order(graph: GraphProto, given: Sequence[str]) -> list[NodeProto]:
    """The nodes that the outputs need, each after its inputs, and otherwise in the file's order."""
    nodes = list(graph.node)
    makers = dict.fromkeys(given, -1)
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers:
                raise ModelError(f"the tensor {name!r} is defined twice", where=f"node {_node_name(node)!r}")
            makers[name] = number

    waiting: dict[int, int] = {}
    users = defaultdict(list)
    wanted = [(value.name, "the graph's outputs") for value in graph.output]
    while wanted:
        name, user = wanted.pop()
        if name not in makers:
            raise ModelError(f"nothing defines the tensor {name!r}", where=user)
        if (number := makers[name]) >= 0 and number not in waiting:
            node = nodes[number]
            sources = {makers.get(source, -1) for source in node.input} - {-1}
            waiting[number] = len(sources)
            for source in sources:
                users[source].append(number)
            wanted += [(source, f"{node.op_type} node {_node_name(node)!r}") for source in node.input if source]

    ready = sorted(number for number, count in waiting.items() if count == 0)
    order = []
    while ready:
        order.append(nodes[number := heapq.heappop(ready)])
        for later in users[number]:
            waiting[later] -= 1
            if waiting[later] == 0:
                heapq.heappush(ready, later)
    if stuck := sorted(number for number, count in waiting.items() if count):
        raise ModelError("the graph has a cycle", where=f"node {_node_name(nodes[stuck[0]])!r}")
    return order


def _apply(
    builder: Builder, node: NodeProto, arguments: list[Tensor | None], opset: int, folder: Path | None
) -> Sequence[Tensor]:
    where = str(Origin(node.op_type, _node_name(node)))
    schema = find_schema(node, opset, where)
    check_inputs(schema, arguments, where)
    origin = Origin(node.op_type, _node_name(node), read_attributes(schema, node, folder, where))
    context = Context(builder, origin, opset, tuple(map(bool, node.output)))
    result = OPERATORS[node.op_type](context, *arguments)
    results = [result] if isinstance(result, Tensor) else result
    if any(context.wanted[len(results) :]):
        context.fail(f"it lists {len(node.output)} outputs, of which only the first {len(results)} can be computed")
    return results


def _output_ports(builder: Builder, ports: Iterable[Port]) -> tuple[Port, ...]:
    """Each output needs memory of its own: an input, a constant or a repeated output is copied."""
    unclaimed = {stage.output for stage in builder.stages}
    result = []
    for port in ports:
        tensor = port.tensor
        if tensor not in unclaimed:
            tensor = builder.tensor(tensor.shape, tensor.dtype, f"output {port.name!r}")
            axes, index = axes_for(tensor.shape)
            if tensor.size != 0:
                builder.stages.append(Stage(tensor, axes, index, port.tensor[index]))
        unclaimed.discard(tensor)
        result.append(Port(port.name, tensor))
    return tuple(result)

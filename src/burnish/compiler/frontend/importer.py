"""Translates an ONNX model into a graph of stages. This file makes the ports, and node_importer.py the rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx import NodeProto, ValueInfoProto, defs

from burnish.compiler.frontend.builder import GraphBuilder
from burnish.compiler.frontend.inputs import input_shapes
from burnish.compiler.frontend.node_importer import NodeImporter, Scope, standard_opset
from burnish.compiler.frontend.ops import OPERATORS
from burnish.compiler.frontend.ops.table import NONSTANDARD, Definition
from burnish.compiler.frontend.reader import ModelFile, element_type
from burnish.compiler.frontend.structure import check_size_and_support, node_name
from burnish.compiler.frontend.values import AnyRank, Maybe, Value, content_of
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import DimensionCheck, Graph, Operation, Port, Stage, axes_for
from burnish.compiler.ir.scalars import FOUR_BIT
from burnish.errors import ModelError
from burnish.options import Options

_ONLY_TENSORS = "a model's own inputs and outputs must be tensors, not sequences or optional values"


def import_model(
    file: ModelFile, options: Options, custom: Mapping[str, Definition], *, has_amx: bool = False
) -> Graph:
    """Return the model as a graph of stages. `custom` has the definitions of the user's own operators.

    `has_amx` says that products in bfloat16 will run on AMX, so that more convolutions are worth rounding.
    """
    graph = file.proto.graph
    importer = NodeImporter(file, custom, GraphBuilder(options.precision, has_amx))
    builder = importer.builder
    check_size_and_support(graph.node, importer.functions, importer.is_supported)
    scope = Scope(standard_opset(file.proto.opset_import), {tensor.name: tensor for tensor in graph.initializer})
    _define_inputs(builder, file, options, scope)
    for node in graph.node:
        for name in node.output[:]:
            if name and name in scope.names:
                raise ModelError(f"the tensor {name!r} is defined twice", where=f"node {node_name(node)!r}")

    names = [value.name for value in graph.output]
    values = importer.import_nodes(graph.node, names, scope)
    tensors = map(partial(_output_tensor, importer, scope), graph.output, values)
    outputs = _output_ports(builder, list(map(Port, names, tensors)))
    labels = {tensor.name: name for name, tensor in scope.names.items() if isinstance(tensor, Tensor)}
    checks: dict[object, DimensionCheck] = {}  # of equal checks, the first node's message is kept
    for check in builder.checks:
        checks.setdefault((check.margin, check.region), check)
    stages, operations = tuple(builder.stages), tuple(importer.operations)
    builder.constants.restrict_to(_tensors_read(stages, operations))
    graph_of_stages = Graph(builder.inputs, outputs, stages, builder.constants, tuple(checks.values()), labels)
    late_symbols, carries = tuple(builder.late_symbols), tuple(builder.carries)
    return replace(graph_of_stages, operations=operations, late_symbols=late_symbols, carries=carries)


def _define_inputs(builder: GraphBuilder, file: ModelFile, options: Options, scope: Scope) -> None:
    """An input that has an initializer, or whose value the options give, becomes a constant instead of a port."""
    graph = file.proto.graph
    declared = [value for value in graph.input if value.name not in scope.names and value.name not in options.values]
    for value in declared:
        if value.type.HasField("sequence_type") or value.type.HasField("optional_type"):
            fix = "export the model with a tensor for each element, or leave out an optional input that you never give"
            raise ModelError(_ONLY_TENSORS, where=f"input {value.name!r}", fix=fix)
    shapes = input_shapes(declared, options.dims, options.shapes, file.limits)
    ports = []
    for value in declared:
        where = f"input {value.name!r}"
        if value.name in scope.names:
            raise ModelError("the graph lists it twice", where=where)
        tensor = builder.tensor(shapes[value.name], element_type(value.type.tensor_type.elem_type, where), where)
        scope.names[value.name] = tensor
        ports.append(Port(value.name, tensor))
    builder.inputs = tuple(ports)
    scope.names.update((name, builder.constant(array)) for name, array in options.values.items())


def _tensors_read(stages: Sequence[Stage], operations: Sequence[Operation]) -> set[Tensor]:
    """Find what the stages read, and what a back end would read if it ran a node in their place."""
    tensors = {tensor for stage in stages for tensor in stage.reads}
    tensors.update(tensor for operation in operations for tensor in operation.inputs if tensor)
    return tensors


def _output_tensor(importer: NodeImporter, scope: Scope, declared: ValueInfoProto, value: Value) -> Tensor:
    if isinstance(value, Maybe | AnyRank) and not declared.type.HasField("optional_type"):
        value = content_of(importer.make_context(NodeProto(op_type="Identity", name=declared.name), {}, scope), value)
    if not isinstance(value, Tensor) or declared.type.HasField("optional_type"):
        fix = "end the model with ConcatFromSequence, SequenceAt or OptionalGetElement, or return a tuple of tensors"
        raise ModelError(_ONLY_TENSORS, where=f"output {declared.name!r}", fix=fix)
    if value.dtype in FOUR_BIT:
        raise ModelError(f"the element type {value.dtype} is not supported", where=f"output {declared.name!r}")
    return value


def _output_ports(builder: GraphBuilder, ports: Iterable[Port]) -> tuple[Port, ...]:
    """Give each output memory of its own, by copying one that is an input, a constant or another output."""
    unclaimed = {stage.output for stage in builder.stages}
    result = []
    for port in ports:
        tensor = port.tensor
        if tensor not in unclaimed:
            tensor = builder.tensor(tensor.shape, tensor.dtype, f"output {port.name!r}")
            axes, index = axes_for(tensor.shape)
            builder.write([Stage(tensor, axes, index, port.tensor[index])])
        unclaimed.discard(tensor)
        result.append(Port(port.name, tensor))
    return tuple(result)


def known_operators() -> set[str]:
    return {*OPERATORS, *NONSTANDARD, *(schema.name for schema in defs.get_all_schemas() if not schema.domain)}

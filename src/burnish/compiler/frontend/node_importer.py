"""Translates nodes into stages, by calling each one's definition in topological order, and inlining bodies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

from onnx import FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto, defs

from burnish.compiler.frontend.builder import GraphBuilder
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.functions import has_body, instantiate, schema_body
from burnish.compiler.frontend.halves import OverflowTests
from burnish.compiler.frontend.ops import OPERATORS
from burnish.compiler.frontend.ops.table import KEEPS_HALVES, NONSTANDARD, Definition, find_nonstandard
from burnish.compiler.frontend.ranks import for_each_rank
from burnish.compiler.frontend.reader import ModelFile, read_array
from burnish.compiler.frontend.schema import (
    OLDEST_OPSET,
    Schema,
    check_inputs,
    check_outputs,
    find_schema,
    output_types,
    read_attributes,
    read_unchecked_attributes,
)
from burnish.compiler.frontend.sequences import Stored
from burnish.compiler.frontend.structure import (
    MAX_NESTING,
    mere_conditions,
    nesting_error,
    node_name,
    qualified,
    sort_nodes,
)
from burnish.compiler.frontend.values import AnyRank, Maybe, Value, ValueContext, content_of, tensor_of
from burnish.compiler.ir.expr import Tensor, cast
from burnish.compiler.ir.graph import MEMORY_BYTES, Operation, Origin
from burnish.compiler.ir.index import is_late
from burnish.compiler.ir.scalars import FLOAT32, FOUR_BIT, HALVES, DType
from burnish.errors import ModelError

# These only rearrange their first input, so they can pass on its unrounded float32 value too.
_VIEWS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"),
    *("DepthToSpace", "SpaceToDepth"),
}
# No kernel handles 4-bit integers. These operators unpack them, or are folded.
_TAKE_FOUR_BITS = {
    "DequantizeLinear",
    "QuantizeLinear",
    "com.microsoft.GatherBlockQuantized",
    "Identity",
    "Shape",
    "Size",
}
_FOLD_FOUR_BITS = {"Cast", "Reshape", "Transpose"}


def standard_opset(imports: Sequence[OperatorSetIdProto], default: int | None = None) -> int:
    """Return the imported version of the standard domain. A function that imports none has its caller's `default`.

    As in onnxruntime, the last of several entries counts.
    """
    version = next((entry.version for entry in reversed(imports) if entry.domain in ("", "ai.onnx")), default)
    if version is None and not imports:
        raise ModelError("the model does not say which opset it uses", fix="check that the file is whole")
    newest = defs.onnx_opset_version()
    if version is not None and not 0 <= version <= newest:
        cause = f"the model uses opset {version}, and opsets {OLDEST_OPSET} to {newest} are supported"
        raise ModelError(cause, fix="export it with one of those")
    return newest if version is None else int(version)


@dataclass(frozen=True, slots=True)
class Scope:
    """The tensors that a graph or a function body can name. An initializer is read when it is first used."""

    opset: int
    names: dict[str, Value | TensorProto | None] = field(default_factory=dict)  # None: an argument left out
    outer: "Scope | None" = None
    caller: Origin | None = None  # within ONNX's own function bodies, messages name the user's node
    depth: int = 0
    reads_rounded: bool = False  # whether its nodes get half types as stored, and not in their producer's float32
    conditions: Collection[str] = ()  # the names of results that serve only to decide a branch or a loop

    def __contains__(self, name: object) -> bool:
        return name in self.names or (self.outer is not None and name in self.outer)


class NodeImporter:
    def __init__(self, file: ModelFile, custom: Mapping[str, Definition], builder: GraphBuilder) -> None:
        self.file, self.custom = file, custom
        self.builder = builder
        self.unrounded: dict[Tensor | None, Tensor] = {}  # for a half-precision result, its value in float32
        self.operations: list[Operation] = []
        self.stages_recorded = 0  # the number of stages that `operations` accounts for
        functions = {(qualified(f.domain, f.name), f.overload): f for f in file.proto.functions}
        self.functions = {key: function for key, function in functions.items() if key[0] not in custom}
        self.overflow_tests = OverflowTests(self.functions)

    def is_supported(self, node: NodeProto) -> bool:
        kind = qualified(node.domain, node.op_type)
        if kind in OPERATORS or kind in NONSTANDARD or kind in self.custom:
            return True
        return defs.has(kind) and has_body(defs.get_schema(kind))

    def import_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope) -> list[Value]:
        """Import those of `nodes` that `outputs` depend on, and return the values that `outputs` name."""
        ordered = sort_nodes(nodes, outputs, scope)
        if any(node.op_type == "If" for node in ordered):
            data_outputs = (name for name in outputs if name not in scope.conditions)
            scope = replace(scope, conditions=mere_conditions(ordered, data_outputs))
        rounding_scope = replace(scope, reads_rounded=True)
        for node, is_rounded in zip(ordered, self.overflow_tests.reads_rounded(ordered), strict=True):
            arguments = [self.lookup(name, scope) if name else None for name in node.input[:]]
            results = self.import_node(node, arguments, rounding_scope if is_rounded else scope)
            names = node.output[:]
            if any(names[len(results) :]):
                cause = f"it lists {len(node.output)} outputs, of which only the first {len(results)} can be computed"
                raise ModelError(cause, where=f"{node.op_type} node {node_name(node)!r}")
            scope.names.update((name, result) for name, result in zip(names, results, strict=False) if name)
        values = [self.lookup(name, scope) for name in outputs]
        if None in values:
            raise ModelError(f"nothing defines the tensor {outputs[values.index(None)]!r}")
        return [value for value in values if value is not None]

    def lookup(self, name: str, scope: Scope) -> Value | None:
        while name not in scope.names and scope.outer is not None:
            scope = scope.outer
        entry = scope.names[name]
        if isinstance(entry, TensorProto):
            entry = scope.names[name] = self.builder.constant(read_array(entry, self.file.folder, self.file.lifted))
        return entry

    def import_node(self, node: NodeProto, arguments: list[Value | None], scope: Scope) -> Sequence[Value | None]:
        kind = qualified(node.domain, node.op_type)
        where = str(Origin(node.op_type, node_name(node), caller=scope.caller))
        if scope.depth > MAX_NESTING:
            raise nesting_error(where)
        if function := self.functions.get((kind, node.overload)):
            return self.inline_function(function, node, arguments, scope)
        if kind not in OPERATORS and not self.is_supported(node):
            raise ModelError("it is not supported", where=where)
        for x in arguments:
            if isinstance(x, AnyRank):
                return self.import_for_each_rank(node, x, arguments, scope)
        if kind in self.custom or kind != node.op_type:  # without a schema, the definition checks its own arguments
            schema, attributes = None, read_unchecked_attributes(node, self.file, where)
        else:
            nonstandard = find_nonstandard(kind, scope.opset)
            schema = nonstandard.schema if nonstandard else find_schema(node, scope.opset, where)
            check_outputs(schema, node, where)
            attributes = read_attributes(schema, node, self.file, where)
        context = self.make_context(node, attributes, scope)
        if schema is None:
            arguments = [x and tensor_of(context, x, "each input") for x in arguments]
        else:
            # onnxruntime does not tell an optional value that is present from its content, and exporters rely on that.
            for place, x in enumerate(arguments if schema.inputs else ()):
                if isinstance(x, Maybe) and not schema.formal(place).takes("optional"):
                    arguments[place] = content_of(context, x)
            check_inputs(schema, arguments, where)
        for x in filter(None, _tensors(arguments)):
            may_fold = kind in _FOLD_FOUR_BITS and x in self.builder.constants
            if x.dtype in FOUR_BIT and kind not in _TAKE_FOUR_BITS and not may_fold:
                context.fail(f"it cannot take {x.dtype}", fix="dequantise that first")
        results = self.define(node, schema, context, arguments, scope)
        for result in filter(None, _tensors(results)):
            _require_room(context, result)
        if scope.caller is None and self.builder.region is None:
            self.record_operation(kind, context, arguments, results)
        return results

    def import_for_each_rank(
        self, node: NodeProto, x: AnyRank, arguments: list[Value | None], scope: Scope
    ) -> list[Value | None]:
        """Import a node once for each rank of its argument `x`. To the back ends the whole of that is an If."""

        def define(ranked: Value) -> list[Value]:
            results = self.import_node(node, [ranked if each is x else each for each in arguments], scope)
            return [result for result, name in zip(results, node.output, strict=False) if name and result]

        context = self.make_context(node, {}, scope)
        joined = iter(for_each_rank(context, x, define))
        results = [next(joined, None) if name else None for name in node.output]
        if scope.caller is None and self.builder.region is None:
            self.record_operation("If", context, arguments, results)
        return results

    def define(
        self, node: NodeProto, schema: Schema | None, context: Context, values: list[Value | None], scope: Scope
    ) -> Sequence[Value | None]:
        """Add the stages of a node, by its custom definition, its built-in one, or ONNX's function body for it."""
        kind, arguments = qualified(node.domain, node.op_type), _tensors(values)
        if kind in self.custom:
            # With no schema to say otherwise, every result has the type of the first half-precision input.
            halves = [tensor.dtype for tensor in arguments if tensor is not None and tensor.dtype in HALVES]
            return self.define_in_float32(context, self.custom[kind], arguments, halves[:1] * len(node.output), scope)
        if schema is None:
            return _as_list(OPERATORS[kind](context, *arguments))
        nonstandard = find_nonstandard(kind, scope.opset)
        definition = nonstandard.definition if nonstandard else OPERATORS.get(kind)
        if definition is None:
            body = schema_body(schema.original, node, arguments, scope.opset, str(context.origin))
            return self.inline_function(body, node, values, replace(scope, caller=scope.caller or context.origin))
        if kind in KEEPS_HALVES:
            results = _as_list(OPERATORS[kind](context, *values))
            if kind in _VIEWS and arguments[0] in self.unrounded:
                unrounded = OPERATORS[kind](context, self.unrounded[arguments[0]], *arguments[1:])
                self.unrounded.update(zip(results, _as_list(unrounded), strict=True))
            return results
        types = output_types(schema, arguments, len(node.output))
        return self.define_in_float32(context, definition, arguments, types, scope)

    def record_operation(
        self, kind: str, context: Context, arguments: Sequence[Value | None], results: Sequence[Value | None]
    ) -> None:
        """Record which tensors a node's stages write, so that a back end can take the node over.

        A node that was folded, or only passes its input on, has no stages and is not recorded.
        """
        written = dict.fromkeys(stage.output for stage in self.builder.stages[self.stages_recorded :])
        self.stages_recorded = len(self.builder.stages)
        for result in results:
            if isinstance(sequence := result.content if isinstance(result, Maybe) else result, Stored):
                sequence.store.is_sealed = True
        if written:
            inputs, outputs = tuple(_tensors(arguments)), tuple(_tensors(results))
            unrounded = {t: self.unrounded[t] for t in outputs if t and self.unrounded.get(t) in written}
            operation = Operation(kind, context.origin, context.opset, inputs, outputs, tuple(written), unrounded)
            self.operations.append(operation)

    def define_in_float32(
        self,
        context: Context,
        definition: Definition,
        arguments: Sequence[Tensor | None],
        types: Sequence[DType | None],
        scope: Scope,
    ) -> list[Tensor]:
        """Apply a definition with float32 in place of the half types, and round the results whose `types` are those.

        As in onnxruntime, the next operator that computes gets such a result as it was before the rounding.
        """

        def converted(tensor: Tensor, dtype: DType) -> Tensor:
            result = context.compute(tensor.shape, lambda i: cast(tensor[i], dtype))
            if tensor in self.builder.blocked:
                self.builder.blocked[result] = self.builder.blocked[tensor]
            return result

        def widened(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or tensor.dtype not in HALVES:
                return tensor
            if tensor in self.unrounded and not scope.reads_rounded:
                return self.unrounded[tensor]
            return converted(tensor, FLOAT32)

        results = list(_as_list(definition(context, *map(widened, arguments))))
        for place, (result, dtype) in enumerate(zip(results, types, strict=False)):
            if dtype is not None and dtype in HALVES and result.dtype.kind == "f" and result.dtype != dtype:
                results[place] = converted(result, dtype)
                self.unrounded[results[place]] = result if result.dtype == FLOAT32 else converted(result, FLOAT32)
        return results

    def make_context(self, node: NodeProto, attributes: Mapping[str, object], scope: Scope) -> Context:
        origin = Origin(node.op_type, node_name(node), attributes, scope.caller)
        wanted = tuple(map(bool, node.output[:]))
        is_condition = tuple(name in scope.conditions for name in node.output) if node.op_type == "If" else ()
        values = partial(self.import_subgraph, origin, scope, (True,) if node.op_type == "Loop" else is_condition)

        def tensors(attribute: str, inputs: Sequence[Tensor]) -> list[Tensor]:
            context = self.make_context(node, attributes, scope)
            return [tensor_of(context, x, f"an output of its {attribute}") for x in values(attribute, inputs)]

        return ValueContext(self.builder, origin, scope.opset, wanted, tensors, values, is_condition)

    def inline_function(
        self, function: FunctionProto, node: NodeProto, arguments: list[Value | None], scope: Scope
    ) -> list[Value | None]:
        if len(arguments) > len(function.input):
            raise ModelError(
                f"it cannot take {len(arguments)} inputs", where=f"{node.op_type} node {node_name(node)!r}"
            )
        opset = standard_opset(function.opset_import, scope.opset)
        inner = replace(
            scope, opset=opset, names=dict.fromkeys(function.input), outer=None, depth=scope.depth + 1, conditions=()
        )
        inner.names.update(zip(function.input, arguments, strict=False))
        wanted = [formal if name else "" for formal, name in zip(function.output, node.output, strict=False)]
        results = iter(self.import_nodes(instantiate(function, node), list(filter(None, wanted)), inner))
        return [next(results) if name else None for name in wanted]

    def import_subgraph(
        self, origin: Origin, scope: Scope, is_condition: Sequence[bool], attribute: str, inputs: Sequence[Value]
    ) -> list[Value]:
        graph: GraphProto = origin.attributes[attribute]
        inner = replace(scope, names={t.name: t for t in graph.initializer}, outer=scope, depth=scope.depth + 1)
        formals = [value.name for value in graph.input]
        if len(formals) != len(inputs):  # old exporters list the initializers as inputs too
            formals = [name for name in formals if name not in inner.names]
        if len(formals) != len(inputs):
            raise ModelError(f"its {attribute} takes {len(formals)} inputs, not {len(inputs)}", where=str(origin))
        inner.names.update(zip(formals, inputs, strict=True))
        outputs = [value.name for value in graph.output]
        data = {name for name, flag in zip_longest(outputs, is_condition) if not flag}
        return self.import_nodes(graph.node, outputs, replace(inner, conditions=set(outputs) - data))


def _require_room(node: Context, result: Tensor) -> None:
    """Refuse an absurd late size at once. Fusion may give the tensor no memory, and the run would then take hours."""
    if is_late(result.size):
        cause = f"its result of shape {list(result.shape)} is larger than the machine's memory"
        node.require(MEMORY_BYTES - result.size * result.dtype.itemsize, cause)


def _as_list(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return result if isinstance(result, Sequence) else [result]


def _tensors(values: Sequence[Value | None]) -> list[Tensor | None]:
    """The values, with None for each that is not a tensor."""
    return [value if isinstance(value, Tensor) else None for value in values]

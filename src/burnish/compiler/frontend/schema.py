"""Checks a node against ONNX's schema for its operator, so that definitions can trust the form of their arguments."""

from collections.abc import Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto, defs, helper

from burnish.compiler.frontend.reader import ModelFile, read_array
from burnish.compiler.frontend.structure import attributes_of
from burnish.compiler.frontend.values import Maybe, Value
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.scalars import DType
from burnish.errors import ModelError

OLDEST_OPSET = 7  # in an older one, only the operators that were the same then are supported

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}
# onnxruntime had these before ONNX did, and takes them in any opset. Each has the opset that made it standard.
_EARLY = {"LayerNormalization": 17, "ThresholdedRelu": 10}
_FLOATS = frozenset({"float16", "bfloat16", "float", "double"})
_INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DECLARED_TYPES = {**dict.fromkeys("FG", _FLOATS), "I": {"int32", "int64"}, "T": {*_FLOATS, *_INTEGERS, "bool"}}


class FormalInput(NamedTuple):
    name: str
    type_variable: str  # such as "T"
    types: frozenset[str]  # such as "tensor(float)"
    is_optional: bool
    is_homogeneous: bool  # whether all the inputs with its type variable must have one type

    def takes(self, kind: str) -> bool:
        """Whether it may be a "seq" or an "optional"."""
        return any(f"{kind}(" in each for each in self.types)


class Schema(NamedTuple):
    """What the importer needs of an `OpSchema`, whose every property would be converted from C++ on each access."""

    original: defs.OpSchema | None  # None if ONNX has none
    inputs: tuple[FormalInput, ...]
    input_counts: range
    output_type_variables: tuple[str, ...]
    output_counts: range
    attribute_types: Mapping[str, int]
    attribute_defaults: Mapping[str, AttributeProto]
    required_attributes: tuple[str, ...]

    def formal(self, position: int) -> FormalInput:
        return self.inputs[min(position, len(self.inputs) - 1)]  # the last one may be variadic


@cache
def _schema(op_type: str, opset: int) -> Schema:
    return _summarised(defs.get_schema(op_type, opset))


@cache
def newest_schema(domain: str, op_type: str) -> Schema:
    """Return the latest schema of an operator in one of ONNX's other domains, such as ai.onnx.ml."""
    return _summarised(defs.get_schema(op_type, domain))


def _summarised(schema: defs.OpSchema) -> Schema:
    optional = defs.OpSchema.FormalParameterOption.Optional
    attributes: dict[str, Any] = schema.attributes
    defaults = {name: formal.default_value for name, formal in attributes.items()}
    return Schema(
        original=schema,
        inputs=tuple(
            FormalInput(x.name, x.type_str, frozenset(x.types), x.option == optional, x.is_homogeneous)
            for x in schema.inputs
        ),
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_type_variables=tuple(formal.type_str for formal in schema.outputs),
        output_counts=range(schema.min_output, schema.max_output + 1),
        attribute_types={name: int(formal.type) for name, formal in attributes.items()},
        attribute_defaults={name: default for name, default in defaults.items() if default.type},
        required_attributes=tuple(name for name, formal in attributes.items() if formal.required),
    )


def declared_schema(signature: str, attributes: Mapping[str, Any]) -> Schema:
    """Make a schema from a signature such as "x:F axes:I? -> y:F", where F and G are floats, I is indices and T is any.

    Each of `attributes` is a default value, or the type of a required attribute, or `type | None` for an optional one.
    """

    def formal(text: str) -> FormalInput:
        name, letter = text.removesuffix("?").split(":")
        types = frozenset(f"tensor({name})" for name in _DECLARED_TYPES.get(letter, ()))
        return FormalInput(name, letter, types, is_optional=text.endswith("?"), is_homogeneous=True)

    def counts(formals: Sequence[FormalInput]) -> range:
        return range(sum(not each.is_optional for each in formals), len(formals) + 1)

    inputs, outputs = (tuple(map(formal, side.split())) for side in signature.split("->"))
    codes: dict[Any, int] = {
        float: AttributeProto.FLOAT,
        list[float]: AttributeProto.FLOATS,
        list[int]: AttributeProto.INTS,
        list[int] | None: AttributeProto.INTS,
    }
    defaults = {name: helper.make_attribute(name, value) for name, value in attributes.items() if value not in codes}
    types = {name: defaults[name].type if name in defaults else codes[value] for name, value in attributes.items()}
    required = tuple(name for name, value in attributes.items() if value in codes and not isinstance(value, UnionType))
    variables = tuple(each.type_variable for each in outputs)
    return Schema(None, inputs, counts(inputs), variables, counts(outputs), types, defaults, required)


@cache
def _onnx_type(dtype: DType) -> str:
    return f"tensor({_ONNX_TYPE_NAMES.get(dtype.name, dtype.name)})"


def find_schema(node: NodeProto, opset: int, where: str) -> Schema:
    opset = max(opset, _EARLY.get(node.op_type, opset))
    try:
        schema = _schema(node.op_type, opset)
    except defs.SchemaError as error:
        raise ModelError(f"opset {opset} has no such operator", where=where, fix="export with a later opset") from error
    if opset < OLDEST_OPSET and defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset:
        cause = f"its form in opset {opset} is not supported"
        fix = f"export with opset {OLDEST_OPSET} or later, or convert the model with onnx.version_converter"
        raise ModelError(cause, where=where, fix=fix)
    return schema


def check_outputs(schema: Schema, node: NodeProto, where: str) -> None:
    if len(node.output) not in schema.output_counts:
        raise ModelError(f"it cannot have {len(node.output)} outputs", where=where)


def check_inputs(schema: Schema, arguments: Sequence[Value | None], where: str) -> None:
    if len(arguments) not in schema.input_counts:
        raise ModelError(f"it cannot take {len(arguments)} inputs", where=where)
    bound: dict[str, Tensor] = {}  # the first input of each type variable
    for position, tensor in enumerate(arguments):
        formal = schema.formal(position)
        if tensor is None:
            if not formal.is_optional:
                raise ModelError(f"its input {formal.name!r} is missing", where=where)
            continue
        if not isinstance(tensor, Tensor):
            kind, words = ("optional", "an optional value") if isinstance(tensor, Maybe) else ("seq", "a sequence")
            if not formal.takes(kind):
                raise ModelError(f"its input {formal.name!r} cannot be {words}", where=where)
            continue
        name = _onnx_type(tensor.dtype)
        if name not in formal.types and f"optional({name})" not in formal.types:
            raise ModelError(f"its input {formal.name!r} cannot be {tensor.dtype}", where=where)
        first = bound.setdefault(formal.type_variable, tensor)
        if formal.is_homogeneous and first.dtype != tensor.dtype:
            raise ModelError(f"its inputs must have one type, but are {first.dtype} and {tensor.dtype}", where=where)


def output_types(schema: Schema, arguments: Sequence[Tensor | None], count: int) -> list[DType | None]:
    """For each output, return the type of an input that has the same type variable, or None if there is none."""
    bound = {formal.type_variable: x.dtype for formal, x in zip(schema.inputs, arguments, strict=False) if x}
    variables = schema.output_type_variables
    return [bound.get(variables[min(position, len(variables) - 1)]) for position in range(count)]


def read_attributes(schema: Schema, node: NodeProto, file: ModelFile, where: str) -> dict[str, Any]:
    """Return the node's attributes as Python values, with the schema's defaults for those that it leaves out."""
    protos = dict(schema.attribute_defaults)
    for attribute in attributes_of(node):
        _refuse_reference(attribute, where)
        name = attribute.name
        if name not in schema.attribute_types:
            raise ModelError(f"this opset gives it no attribute {name!r}", where=where)
        if attribute.type != schema.attribute_types[name]:
            expected = AttributeProto.AttributeType.Name(schema.attribute_types[name]).lower()
            raise ModelError(f"its attribute {name!r} must be of type {expected}", where=where)
        protos[name] = attribute
    for name in schema.required_attributes:
        if name not in protos:
            raise ModelError(f"its attribute {name!r} is missing", where=where)
    return {name: _python_value(proto, file) for name, proto in protos.items()}


def read_unchecked_attributes(node: NodeProto, file: ModelFile, where: str) -> dict[str, Any]:
    """Return the attributes of a node that has no schema, as Python values."""
    attributes = attributes_of(node)
    for attribute in attributes:
        _refuse_reference(attribute, where)
    return {attribute.name: _python_value(attribute, file) for attribute in attributes}


def _refuse_reference(attribute: AttributeProto, where: str) -> None:
    if attribute.ref_attr_name:
        raise ModelError(f"its attribute {attribute.name!r} refers to a function, but it is in none", where=where)


def _python_value(attribute: AttributeProto, file: ModelFile) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return attribute.ints[:]
        case AttributeProto.TENSOR:
            return read_array(attribute.t, file.folder, file.lifted)
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        case AttributeProto.UNDEFINED:
            return None
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
    return helper.get_attribute_value(attribute)

"""Declares com.microsoft operators. onnx has no schemas for them, so their inputs and attributes are checked here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.table import OPERATORS, Definition, operator
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import Origin
from burnish.compiler.ir.scalars import FLOAT32, HALVES, DType

D = TypeVar("D", bound=Definition)

# The types that each letter of a signature allows.
_TYPES = {
    **dict.fromkeys("FG", ("float32", "float16", "bfloat16", "float64")),
    "H": ("float32", "float16"),
    **dict.fromkeys("TUV", ("uint8", "int8")),
    "W": ("uint8", "int8", "uint16", "int16"),
    "X": ("uint8", "int8", "uint16", "int16", "int32"),
    "f": ("float32",),
    "i": ("int32",),
    "l": ("int64",),
    "I": ("int32", "int64"),
    "u": ("uint8",),
    "Q": ("uint8", "int4", "uint4"),
    "Z": ("uint8", "float32", "float16", "bfloat16"),
    "b": ("bool",),
}
# The attributes of the standard operators that slide a window, for `contrib`.
WINDOW = {"strides": list[int] | None, "pads": list[int] | None, "dilations": list[int] | None, "auto_pad": "NOTSET"}
CONVOLUTION = {**WINDOW, "kernel_shape": list[int] | None, "group": 1}


def contrib(name: str, signature: str | Callable[[int], str], **attributes: Any) -> Callable[[D], D]:
    """Register the definition of com.microsoft.`name`, and check each node before calling it.

    A signature such as "x:F bias:F? -> F" names the inputs and gives their types. Inputs with the same letter have the
    same type, and "?" marks one that may be left out, for which the definition gets None. If there is an arrow, the
    definition gets half types as float32, and its results are rounded to the types after the arrow. A function gives
    the signature for a number of inputs.

    Each of `attributes` is a default value, or the type of a required attribute, or `type | None` for an optional one.
    """

    def enter(definition: D) -> D:
        @operator(f"com.microsoft.{name}", keeps_halves=True)
        def checked(node: Context, *inputs: Tensor | None) -> Tensor | Sequence[Tensor]:
            formals, _, outputs = (signature if isinstance(signature, str) else signature(len(inputs))).partition("->")
            arguments, types = _checked_inputs(node, formals.split(), inputs)
            node = replace(node, origin=replace(node.origin, attributes=_checked_attributes(node, attributes)))
            if not outputs or not any(dtype in HALVES for dtype in types.values()):
                return definition(node, *arguments)
            widened = [converted(node, x, FLOAT32) if x and x.dtype in HALVES else x for x in arguments]
            results = definition(node, *widened)
            pairs = zip([results] if isinstance(results, Tensor) else results, outputs.split(), strict=False)
            return [converted(node, result, types.get(letter, result.dtype)) for result, letter in pairs]

        return definition

    return enter


def acting_as(node: Context, op_type: str, **attributes: Any) -> Context:
    """Return the context for a standard operator within this node, which has the node's attributes and these."""
    origin = node.origin
    return replace(node, origin=Origin(op_type, origin.name, {**origin.attributes, **attributes}, origin.outermost))


def standard(node: Context, op_type: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """Apply the definition of the standard operator `op_type`, as in `acting_as`, and return its first result."""
    results = OPERATORS[op_type](acting_as(node, op_type, **attributes), *inputs)
    return results if isinstance(results, Tensor) else results[0]


def _checked_inputs(
    node: Context, formals: Sequence[str], inputs: Sequence[Tensor | None]
) -> tuple[list[Tensor | None], dict[str, DType]]:
    """Return one argument for each of `formals`, with None for an omitted one, and the type that each letter has."""
    if len(inputs) > len(formals):
        node.fail(f"it cannot take {len(inputs)} inputs")
    arguments = [*inputs, *[None] * (len(formals) - len(inputs))]
    types: dict[str, DType] = {}
    for formal, x in zip(formals, arguments, strict=True):
        name, letter = formal.removesuffix("?").split(":")
        if x is None:
            if not formal.endswith("?"):
                node.fail(f"its input {name!r} is missing")
        elif x.dtype.name not in _TYPES[letter]:
            node.fail(f"its input {name!r} must be {' or '.join(_TYPES[letter])}, not {x.dtype}")
        elif types.setdefault(letter, x.dtype) != x.dtype:
            node.fail(f"its input {name!r} must be {types[letter]} like those before it, not {x.dtype}")
    return arguments, types


def _checked_attributes(node: Context, formals: Mapping[str, Any]) -> dict[str, Any]:
    """Return the node's attributes, with the defaults of those that it leaves out."""
    attributes = dict(node.origin.attributes)
    if unknown := sorted(attributes.keys() - formals.keys()):
        node.fail(f"it has no attribute {unknown[0]!r}")
    for name, formal in formals.items():
        has_default, is_optional = isinstance(formal, int | float | str), NoneType in get_args(formal)
        kind = type(formal) if has_default else get_args(formal)[0] if is_optional else formal
        if name in attributes:
            _require_type(node, name, attributes[name], kind)
        elif has_default:
            attributes[name] = formal
        elif not is_optional:
            node.fail(f"its attribute {name!r} is missing")
    return attributes


def _require_type(node: Context, name: str, value: Any, kind: Any) -> None:
    is_list = get_origin(kind) is list
    item_type = get_args(kind)[0] if is_list else kind
    if isinstance(value, list) != is_list or not all(isinstance(x, item_type) for x in (value if is_list else [value])):
        type_name = "string" if item_type is str else item_type.__name__
        node.fail(f"its attribute {name!r} must be of type {type_name}{'s' if is_list else ''}")

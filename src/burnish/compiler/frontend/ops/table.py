"""The table of operator definitions. Each takes a `Context` and the node's inputs, with None for an omitted one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from burnish.compiler.frontend.schema import Schema, declared_schema
from burnish.compiler.frontend.values import Value
from burnish.compiler.ir.expr import Tensor

Definition: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
D = TypeVar("D", bound=Definition)

OPERATORS: dict[str, Definition] = {}
KEEPS_HALVES: set[str] = set()
V = TypeVar("V", bound=Callable[..., Value | Sequence[Value]])


class Nonstandard(NamedTuple):
    """An operator in the standard domain for which ONNX has no schema."""

    schema: Schema
    definition: Definition
    last_opset: int | None  # later ones have an operator of ONNX's by this name


NONSTANDARD: dict[str, Nonstandard] = {}


def operator(*op_types: str, keeps_halves: bool = False) -> Callable[[D], D]:
    """Register a definition. An operator outside the standard domain is named "domain.Name".

    A definition normally gets float16 and bfloat16 inputs converted to float32. With `keeps_halves` it gets them as
    they are, and may then only load, select, guard and cast them.
    """

    def enter(definition: D) -> D:
        assert OPERATORS.keys().isdisjoint(op_types), f"one of {op_types} is defined twice"
        OPERATORS.update(dict.fromkeys(op_types, definition))
        KEEPS_HALVES.update(op_types if keeps_halves else ())
        return definition

    return enter


def value_operator(*op_types: str) -> Callable[[V], V]:
    """Register a definition that takes or gives sequences or optional values. It gets a `ValueContext`.

    The schema decides which inputs may be such values. Halves are passed as they are.
    """
    return cast(Callable[[V], V], operator(*op_types, keeps_halves=True))


def nonstandard(op_type: str, signature: str, last_opset: int | None = None, **attributes: Any) -> Callable[[D], D]:
    """Register a definition along with its schema, for which see `declared_schema`."""

    def enter(definition: D) -> D:
        NONSTANDARD[op_type] = Nonstandard(declared_schema(signature, attributes), definition, last_opset)
        return definition

    return enter


def find_nonstandard(kind: str, opset: int) -> Nonstandard | None:
    entry = NONSTANDARD.get(kind)
    return entry if entry and opset <= (entry.last_opset or opset) else None

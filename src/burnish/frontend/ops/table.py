"""The table of operators. A definition takes a `Context` and the node's inputs, None for one left out."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from burnish.ir.expr import Tensor

Definition: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
D = TypeVar("D", bound=Definition)

OPERATORS: dict[str, Definition] = {}


def operator(*op_types: str) -> Callable[[D], D]:
    def enter(definition: D) -> D:
        OPERATORS.update(dict.fromkeys(op_types, definition))
        return definition

    return enter

"""What a name in a graph may stand for: a tensor, a sequence, or an optional value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import require_that
from burnish.compiler.frontend.sequences import TensorSequence
from burnish.compiler.ir.expr import FALSE, Expr, Tensor


@dataclass(frozen=True, slots=True)
class Maybe:
    """An optional value that may be empty. One that surely is not is just its content, as in onnxruntime."""

    is_present: Expr
    content: Tensor | TensorSequence | None  # None if it surely is empty


NOTHING = Maybe(FALSE, None)


@dataclass(frozen=True, slots=True, eq=False)
class AnyRank:
    """A tensor whose rank only the run knows. See `frontend/ranks.py`."""

    options: Sequence[tuple[Expr, Tensor]]  # each tensor with the condition under which it is the one
    refuse: Callable[[], NoReturn]  # refuses the model, where the rank must be fixed


Value: TypeAlias = Tensor | TensorSequence | Maybe | AnyRank


@dataclass(frozen=True, slots=True)
class ValueContext(Context):
    """The context of a node that may take or give other values than tensors. The importer gives one to every node."""

    subgraph_values: Callable[[str, Sequence[Value]], list[Value]]  # as `subgraph`
    is_condition: tuple[bool, ...]  # for each output of an If, whether it serves only to decide a branch or a loop


def content_of(node: Context, value: Value) -> Tensor | TensorSequence:
    """Return what an optional value holds, and require that it is not empty. A plain value is its own content."""
    if isinstance(value, AnyRank):
        value.refuse()
    if not isinstance(value, Maybe):
        return value
    require_that(node, value.is_present, "an optional value that it needs is empty")
    assert value.content is not None
    return value.content


def tensor_of(node: Context, value: Value, what: str) -> Tensor:
    content = content_of(node, value)
    if not isinstance(content, Tensor):
        node.fail(f"{what} must be a tensor, not a sequence")
    return content

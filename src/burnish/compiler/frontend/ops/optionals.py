"""Operators on optional values, and Identity, which passes on a value of any kind."""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.table import value_operator
from burnish.compiler.frontend.values import NOTHING, Maybe, Value, content_of
from burnish.compiler.ir.expr import TRUE, Tensor


@value_operator("Identity", "Optional")
def identity(node: Context, x: Value | None = None) -> Value:
    return x or NOTHING


@value_operator("OptionalHasElement")
def has_element(node: Context, x: Value | None = None) -> Tensor:
    x = x or NOTHING
    return node.compute((), lambda _: x.is_present if isinstance(x, Maybe) else TRUE)


@value_operator("OptionalGetElement")
def get_element(node: Context, x: Value) -> Value:
    return content_of(node, x)

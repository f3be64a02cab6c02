"""Checks on a node's attributes and inputs that its schema cannot express."""

from collections.abc import Collection, Sequence
from typing import Any

from burnish.compiler.frontend.context import Context
from burnish.compiler.ir.expr import Const, Expr, Tensor, cast, op, select, value_of
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.scalars import INT64


def choice(node: Context, name: str, options: Collection[Any], default: Any = None) -> Any:
    """Return an attribute that must be one of `options`."""
    value = node.attribute(name, default)
    if value not in options:
        node.fail(f"its {name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def positive(node: Context, name: str) -> int:
    """Return an integer attribute that must be at least 1."""
    value: int = node.attribute(name, 0)
    if value < 1:
        node.fail(f"its {name} must be at least 1, not {value}")
    return value


def require_rank(node: Context, tensor: Tensor, what: str, least: int, most: int | None = None) -> None:
    if tensor.rank < least or (most is not None and tensor.rank > most):
        ranks = f"at least {least}" if most is None else " or ".join(map(str, range(least, most + 1)))
        node.fail(f"its {what} must have {ranks} dimensions, but has shape {list(tensor.shape)}")


def require_shape(node: Context, tensor: Tensor | None, what: str, shape: Sequence[Index]) -> None:
    """Require `tensor` to have `shape`, unless it is an omitted input."""
    if tensor is not None:
        cause = f"its {what} must have shape {list(shape)}, not {list(tensor.shape)}"
        if tensor.rank != len(shape):
            node.fail(cause)
        for extent, wanted in zip(tensor.shape, shape, strict=True):
            node.require_equal(extent, wanted, cause)


def divided(node: Context, extent: Index, parts: Index, what: str) -> Index:
    """Require `extent` to be a multiple of `parts`, and return the size of one part."""
    cause = f"its {extent} {what} do not divide into {parts} parts"
    node.require(parts - 1, cause)
    node.require_equal(extent // parts * parts, extent, cause)
    return extent // parts


def fixed(node: Context, extents: Sequence[Index], what: str) -> list[int]:
    """Return `extents` as integers. If any is free, refuse the model."""
    numbers = [extent for extent in extents if isinstance(extent, int)]
    if len(numbers) != len(extents):
        node.fail_for_dims(f"its {what} {list(extents)} depends on the dimensions")
    return numbers


def one_number(node: Context, tensor: Tensor, what: str) -> Any:
    """Return the value of a constant argument that has one element."""
    node.scalar(tensor, what)
    return node.numbers(tensor, what)[0]


def one_index(node: Context, tensor: Tensor, what: str) -> Index:
    """Return the value of an integer argument that has one element, and may come from dimensions or from data."""
    return node.index(one_element(node, tensor, what), what)


def is_constant(node: Context, tensor: Tensor | None) -> bool:
    """Whether a short argument is left out, or has elements that are all known at compile time."""
    return tensor is None or all(isinstance(element, Const) for element in node.elements(tensor, "argument"))


def by_axis(node: Context, axes: Tensor | None, rank: int, values: Sequence[Expr], default: int) -> list[Expr]:
    """Spread `values`, which belong to the listed `axes` or to the first ones, over all axes. `axes` may be data."""
    if axes is None or is_constant(node, axes):
        chosen = [value_of(axis) for axis in node.axes(node.listed(axes, "axes") or range(len(values)), rank)]
    else:
        chosen = [value_of(node.lookup(element, rank)) for element in node.elements(axes, "axes")]
    if len(chosen) != len(values):
        node.fail(f"it has {len(values)} values for {len(chosen)} axes")
    spread = [value_of(default)] * rank
    for axis, value in zip(chosen, values, strict=True):
        spread = [select(op("eq", axis, each), cast(value, INT64), spread[each]) for each in range(rank)]
    return spread


def one_element(node: Context, tensor: Tensor, what: str) -> Expr:
    """Return the only element of an argument, in terms of the dimensions as far as it depends on them."""
    element = node.scalar(tensor, what)
    return node.elements(tensor, what)[0] if tensor.size == 1 else element

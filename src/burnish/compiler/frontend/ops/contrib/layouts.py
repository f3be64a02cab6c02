"""Channels-last operators are the standard ones between two transposes, which cost nothing: both are views."""

from collections.abc import Callable

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import require_rank
from burnish.compiler.frontend.ops.views import transposed
from burnish.compiler.ir.expr import Tensor


def channels_first(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 3)
    return transposed(node, x, [0, x.rank - 1, *range(1, x.rank - 1)])


def channels_last(node: Context, x: Tensor) -> Tensor:
    return transposed(node, x, [0, *range(2, x.rank), 1])


def in_node_layout(node: Context, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of channels-first images to `x`, whose layout the attribute `channels_last` gives."""
    require_rank(node, x, "input", 3)
    return channels_last(node, function(channels_first(node, x))) if node.attribute("channels_last") else function(x)

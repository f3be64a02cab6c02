"""The Gelu family, and the other element-wise fusions."""

from functools import partial

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.activations import ACTIVATIONS
from burnish.compiler.frontend.ops.arguments import divided, require_rank, require_shape
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.contrib.declarations import contrib
from burnish.compiler.ir.expr import Expr, Tensor

_gelu = partial(ACTIVATIONS["Gelu"], approximate="none")


def added(node: Context, x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else pointwise(node, lambda x, other: x + other, x, other)


def with_bias(node: Context, x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a vector along the last axis, unless it is an omitted input."""
    require_shape(node, bias, "bias", x.shape[-1:])
    return added(node, x, bias)


def silu(x: Expr) -> Expr:
    return x * ACTIVATIONS["Sigmoid"](x)


@contrib("Gelu", "X:F -> F")
@contrib("BiasGelu", "A:F B:F -> F")
def gelu(node: Context, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return pointwise(node, _gelu, with_bias(node, x, bias))


@contrib("FastGelu", "X:F bias:F? -> F")
def fast_gelu(node: Context, x: Tensor, bias: Tensor | None) -> Tensor:
    return pointwise(node, partial(ACTIVATIONS["Gelu"], approximate="tanh"), with_bias(node, x, bias))


@contrib("QuickGelu", "X:F -> F", alpha=1.702)
def quick_gelu(node: Context, x: Tensor) -> Tensor:
    """The optimiser also writes SiLU this way, with an alpha of 1."""
    alpha = node.attribute("alpha")
    return pointwise(node, silu if alpha == 1 else lambda x: x * ACTIVATIONS["Sigmoid"](x * alpha), x)


@contrib("BiasSplitGelu", "X:F bias:F -> F")
def split_gelu(node: Context, x: Tensor, bias: Tensor) -> Tensor:
    """GEGLU: the first half of the features times the Gelu of the second half."""
    require_rank(node, x, "input", 1)
    x, half = with_bias(node, x, bias), divided(node, x.shape[-1], 2, "features")
    return node.compute((*x.shape[:-1], half), lambda i: x[i] * _gelu(x[(*i[:-1], i[-1] + half)]))


@contrib("BiasAdd", "X:F bias:F skip:F -> F")
def bias_add(node: Context, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    require_shape(node, skip, "skip", x.shape)
    return added(node, with_bias(node, x, bias), skip)

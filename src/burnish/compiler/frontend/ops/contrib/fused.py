"""Products and convolutions with the scale, transposes, sum or activation that the optimiser merged into them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.activations import ACTIVATIONS, clamp_value
from burnish.compiler.frontend.ops.arguments import choice, require_rank, require_shape
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.contrib.declarations import CONVOLUTION, contrib, standard
from burnish.compiler.frontend.ops.contrib.elementwise import added, fast_gelu
from burnish.compiler.frontend.ops.contrib.layouts import channels_first, channels_last
from burnish.compiler.frontend.ops.views import transposed
from burnish.compiler.ir.expr import Expr, Tensor, op

# Each function comes with the names of its parameters, in order.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[str, ...]]] = {
    "Clip": (clamp_value, ("low", "high")),
    "Elu": (ACTIVATIONS["Elu"], ("alpha",)),
    "HardSigmoid": (ACTIVATIONS["HardSigmoid"], ("alpha", "beta")),
    "HardSwish": (ACTIVATIONS["HardSwish"], ()),
    "LeakyRelu": (ACTIVATIONS["LeakyRelu"], ("alpha",)),
    "ParametricSoftplus": (lambda x, alpha, beta: alpha * ACTIVATIONS["Softplus"](beta * x), ("alpha", "beta")),
    "Relu": (ACTIVATIONS["Relu"], ()),
    "ScaledTanh": (lambda x, alpha, beta: alpha * op("tanh", beta * x), ("alpha", "beta")),
    "Selu": (ACTIVATIONS["Selu"], ("alpha", "gamma")),
    "Sigmoid": (ACTIVATIONS["Sigmoid"], ()),
    "Softplus": (ACTIVATIONS["Softplus"], ()),
    "Softsign": (ACTIVATIONS["Softsign"], ()),
    "Tanh": (partial(op, "tanh"), ()),
    "ThresholdedRelu": (ACTIVATIONS["ThresholdedRelu"], ("alpha",)),
}
_FUSED_CONVOLUTION = {**CONVOLUTION, "activation": str | None, "activation_params": list[float] | None}


def _activated(node: Context, x: Tensor) -> Tensor:
    """Apply the node's activation. A convolution lists the parameters, and a Gemm has an attribute for each."""
    if not node.attribute("activation"):
        return x
    name = choice(node, "activation", _ACTIVATIONS)
    function, parameters = _ACTIVATIONS[name]
    values = node.attribute("activation_params", [node.attribute(f"activation_{each}") for each in parameters])
    if parameters and (len(values) != len(parameters) or None in values):
        node.fail(f"its activation {name} needs a value for {' and '.join(parameters)}")
    return pointwise(node, lambda x: function(x, *values[: len(parameters)]), x)


@contrib("FusedConv", "X:F W:F B:F? Z:F? -> F", **_FUSED_CONVOLUTION)
def fused_conv(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    result = standard(node, "Conv", x, weights, bias)
    require_shape(node, residual, "Z", result.shape)
    return _activated(node, added(node, result, residual))


@contrib("NhwcFusedConv", "X:F W:F B:F? Z:F? -> F", **_FUSED_CONVOLUTION)
def nhwc_fused_conv(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """Only the images have their channels last."""
    x, residual = channels_first(node, x), residual and channels_first(node, residual)
    return channels_last(node, fused_conv(node, x, weights, bias, residual))


@contrib("NhwcConv", "X:F W:F B:F? -> F", **CONVOLUTION)
def nhwc_conv(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """The weights have their channels last too."""
    require_rank(node, weights, "W", 3)
    return nhwc_fused_conv(node, x, channels_first(node, weights), bias, None)


@contrib(
    "FusedGemm",
    "A:F B:F C:F? -> F",
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
    activation=str | None,
    activation_alpha=float | None,
    activation_beta=float | None,
    activation_gamma=float | None,
)
def fused_gemm(node: Context, *inputs: Any) -> Tensor:
    return _activated(node, standard(node, "Gemm", *inputs))


@contrib("GemmFastGelu", "X:F W:F bias:F? -> F")
def gemm_fast_gelu(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return fast_gelu(node, standard(node, "MatMul", x, weights), bias)


@contrib("TransposeMatMul", "A:F B:F -> F", alpha=1.0, transA=0, transB=0)
@contrib("FusedMatMul", "A:F B:F -> F", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(node: Context, a: Tensor, b: Tensor) -> Tensor:
    def operand(x: Tensor, name: str) -> Tensor:
        order = list(range(x.rank))
        if node.attribute(f"transBatch{name}"):  # the first axis goes behind the batch axes
            require_rank(node, x, name, 3)
            order = [*order[1:-1], 0, order[-1]]
        if node.attribute(f"trans{name}"):
            order[-2:] = reversed(order[-2:])
        return x if order == sorted(order) else transposed(node, x, order)

    result, alpha = standard(node, "MatMul", operand(a, "A"), operand(b, "B")), node.attribute("alpha")
    return result if alpha == 1 else pointwise(node, lambda y: y * alpha, result)

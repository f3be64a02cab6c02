"""Activation functions. Each is written so that no large input overflows on the way."""

import math
from collections.abc import Callable
from functools import partial

from burnish.frontend.context import Context
from burnish.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.frontend.ops.table import operator
from burnish.ir.expr import Expr, Operand, Tensor, op, select


def _between(x: Expr, low: Operand, high: Operand) -> Expr:
    return op("min", op("max", x, low), high)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + op("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + op("erf", x * math.sqrt(0.5)))


# Each takes the node's attributes as keywords.
_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Elu": lambda x, alpha: select(x < 0, alpha * (op("exp", x) - 1), x),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha, beta: _between(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * _between(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha: select(x < 0, alpha * x, x),
    "Relu": lambda x: op("max", x, 0),
    "Sigmoid": lambda x: 1 / (1 + op("exp", -x)),
    "Softplus": lambda x: op("max", x, 0) + op("log", 1 + op("exp", -op("abs", x))),
}


@operator(*_ACTIVATIONS)
def activation(node: Context, x: Tensor) -> Tensor:
    if node.attribute("approximate") not in (None, "none", "tanh"):
        node.fail(f"approximate must be 'none' or 'tanh', not {node.attribute('approximate')!r}")
    return pointwise(node, partial(_ACTIVATIONS[node.origin.op_type], **node.origin.attributes), x)


@operator("PRelu")
def parametric_relu(node: Context, x: Tensor, slope: Tensor) -> Tensor:
    require_broadcast(node, slope, x.shape, "slope")
    return pointwise(node, lambda x, slope: select(x < 0, slope * x, x), x, slope)


@operator("Clip")
def clip(node: Context, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    def clipped(value: Expr) -> Expr:
        for tensor, name, operation in ((low, "min", "max"), (high, "max", "min")):
            bound = node.attribute(name) if tensor is None else node.scalar(tensor, name)
            value = value if bound is None else op(operation, value, bound)
        return value

    return pointwise(node, clipped, x)

"""Element-wise arithmetic, comparison, logic and conversion."""

import math
from collections.abc import Callable
from functools import partial, reduce

from burnish.frontend.context import Context
from burnish.frontend.ops.broadcast import pointwise
from burnish.frontend.ops.table import operator
from burnish.frontend.reader import element_type
from burnish.ir.expr import Expr, Tensor, cast, const, op, select
from burnish.ir.scalars import FLOAT64

_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "Abs": partial(op, "abs"),
    "Add": partial(op, "add"),
    "And": partial(op, "and"),
    "Ceil": partial(op, "ceil"),
    "Cos": partial(op, "cos"),
    "Equal": partial(op, "eq"),
    "Exp": partial(op, "exp"),
    "Floor": partial(op, "floor"),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "IsNaN": lambda x: ~op("eq", x, x),
    "Less": partial(op, "lt"),
    "LessOrEqual": partial(op, "le"),
    "Log": partial(op, "log"),
    "Mul": partial(op, "mul"),
    "Neg": partial(op, "neg"),
    "Not": partial(op, "not"),
    "Or": partial(op, "or"),
    "Reciprocal": lambda x: 1 / x,
    "Round": partial(op, "round"),
    "Sin": partial(op, "sin"),
    "Sqrt": partial(op, "sqrt"),
    "Sub": partial(op, "sub"),
    "Tanh": partial(op, "tanh"),
    "Xor": partial(op, "xor"),
}


@operator(*_ELEMENTWISE)
def elementwise(node: Context, *inputs: Tensor) -> Tensor:
    return pointwise(node, _ELEMENTWISE[node.origin.op_type], *inputs)


def in_floats(name: str, x: Expr) -> Expr:
    """A function of real numbers, for the operators that also take integers."""
    return op(name, x) if x.dtype.kind == "f" else cast(op(name, cast(x, FLOAT64)), x.dtype)


@operator("Erf")
def erf(node: Context, x: Tensor) -> Tensor:
    return pointwise(node, partial(in_floats, "erf"), x)


@operator("Div")
def divide(node: Context, a: Tensor, b: Tensor) -> Tensor:
    return pointwise(node, lambda a, b: a / node.divisor(b), a, b)


@operator("Mod")
def modulo(node: Context, a: Tensor, b: Tensor) -> Tensor:
    def remainder(a: Expr, b: Expr) -> Expr:
        rest = op("rem", a, node.divisor(b))
        if node.attribute("fmod"):
            return rest
        return select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)  # the divisor's sign

    if a.dtype.kind == "f" and not node.attribute("fmod"):
        node.fail("floating-point inputs need fmod=1")
    return pointwise(node, remainder, a, b)


@operator("Pow")
def power(node: Context, base: Tensor, exponent: Tensor) -> Tensor:
    known = node.builder.constants.get(exponent)
    if known is not None and known.size == 1 and known.item() in (1, 2, 3, 4):
        return pointwise(node, lambda x, _: reduce(partial(op, "mul"), [x] * int(known.item())), base, exponent)
    wide = base.dtype if base.dtype.kind == "f" and base.dtype == exponent.dtype else FLOAT64
    return pointwise(node, lambda x, y: cast(op("pow", cast(x, wide), cast(y, wide)), base.dtype), base, exponent)


@operator("Max", "Min", "Sum", "Mean")
def variadic(node: Context, *inputs: Tensor) -> Tensor:
    combine = partial(op, {"Max": "max", "Min": "min"}.get(node.origin.op_type, "add"))
    total = reduce(lambda a, b: pointwise(node, combine, a, b), inputs)
    return pointwise(node, lambda x: x / len(inputs), total) if node.origin.op_type == "Mean" else total


@operator("Sign")
def sign(node: Context, x: Tensor) -> Tensor:
    return pointwise(node, lambda x: select(x > 0, const(1, x.dtype), select(x < 0, const(-1, x.dtype), x)), x)


@operator("IsInf")
def is_infinite(node: Context, x: Tensor) -> Tensor:
    # Nothing equals NaN, which so stands for a sign that is not looked for.
    above = math.inf if node.attribute("detect_positive") else math.nan
    below = -math.inf if node.attribute("detect_negative") else math.nan
    return pointwise(node, lambda x: op("eq", x, above) | op("eq", x, below), x)


@operator("Cast", exact_types=True)
def convert(node: Context, x: Tensor) -> Tensor:
    dtype = element_type(node.attribute("to"), str(node.origin))
    return pointwise(node, lambda x: cast(x, dtype), x)


@operator("CastLike", exact_types=True)
def convert_like(node: Context, x: Tensor, like: Tensor) -> Tensor:
    return pointwise(node, lambda x: cast(x, like.dtype), x)


@operator("Where", exact_types=True)
def where(node: Context, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return pointwise(node, select, condition, chosen, otherwise)

"""Expands the functions of float32 into plain arithmetic, which vectorises. Those of float64 call libm.

The coefficients, lowest power first, are minimax fits of the relative error (Lawson's iteration on Chebyshev points).
docs/operators.md gives each function's error, which tools/sweep_functions.py measures.
"""

from collections.abc import Callable

from burnish.compiler.ir.expr import Cast, Const, Expr, Op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.node import Node, contains, find
from burnish.compiler.ir.scalars import FLOAT32
from burnish.compiler.schedule.functions import exponentials, logarithms, powers, remainders, trigonometry

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "pow": powers.power,
    "rem": remainders.truncated,
}
_ACTIVATIONS = {"exp", "erf", "tanh"}
_CONTINUOUS = {"add", "sub", "mul", "div", "neg", "fma", "min", "max"}


def expand_functions(stage: Stage) -> Stage:
    """Replace the functions of float32, and the floored remainder of any type, by arithmetic.

    A stage with exp, erf or tanh is inexact anyway, so x / c also becomes x * (1 / c) there. That is not done if the
    stage has an operation that could magnify the difference, such as a comparison, a cast or a sine.
    """
    names = {node.name for node in find(Op, stage.body)}
    if names & _ACTIVATIONS and names <= _ACTIVATIONS | _CONTINUOUS and not contains(Cast, stage.body):
        stage = stage.rewrite(_times_reciprocal)
    return stage.rewrite(_divided_once).rewrite(_expand_sigmoid).rewrite(_expand_function)


def _times_reciprocal(node: Node) -> Expr | None:
    match node:
        case Op("div", (x, Const() as divisor)) if x.dtype == FLOAT32 and 2**-60 < abs(divisor.value) < 2**60:
            return x * (1 / float(divisor.value))
    return None


def _is_sigmoids_denominator(value: Node) -> bool:
    match value:
        case Op("add", (Const() as one, Op("exp", (Op("neg"),)))):
            return one.value == 1 and one.dtype == FLOAT32
    return False


def _divided_once(node: Node) -> Expr | None:
    """x * sigmoid(y), as in SiLU, becomes x / (1 + exp(-y))."""
    match node:
        case Op("mul", (x, Op("div", (Const() as one, below))) | (Op("div", (Const() as one, below)), x)):
            return x / below if one.value == 1 and _is_sigmoids_denominator(below) else None
    return None


def _expand_sigmoid(node: Node) -> Expr | None:
    match node:
        case Op("add", (_, Op("exp", (Op("neg", (x,)),)))) if _is_sigmoids_denominator(node):
            return exponentials.one_plus_exp_of_minus(x)
    return None


def _expand_function(node: Node) -> Expr | None:
    match node:
        case Op(name, operands) if name in _FUNCTIONS and node.dtype == FLOAT32:
            return _FUNCTIONS[name](*operands)
        case Cast(Op("pow", (Cast(x, _, False), y)), dtype, False) if x.dtype == dtype == FLOAT32:
            return powers.power(x, y)  # Pow with an exponent of another type
        case Op("mod", (a, b)):
            return remainders.floored(a, b)
    return None

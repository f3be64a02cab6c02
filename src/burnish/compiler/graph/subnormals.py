"""Finds the products and convolutions that may take subnormal numbers as zero, which Intel's cores are slow with.

A CPU has one switch for that, so it covers a stage's epilogue too. But other operators must keep subnormals. So the
epilogue must be one to which flushing does no more than the product may do anyway: an error below the smallest normal.
With any other, only the weights are flushed, as they are packed.
"""

from burnish.compiler.ir.expr import Const, Expr, Load, Op, Reduce
from burnish.compiler.ir.graph import Flushing, Stage
from burnish.compiler.ir.node import find, walk
from burnish.compiler.ir.scalars import FLOAT32

_LARGEST_FACTOR = 2.0**10
# None of these turns ordinary numbers into a subnormal one, as exp does, or a subnormal into an ordinary one.
_HARMLESS = {"add", "sub", "neg", "abs", "min", "max", "larger", "erf", "tanh"}


def may_flush(stage: Stage) -> Flushing:
    match stage.family, stage.reductions:
        case "contraction" | "window", [Reduce("add", _, Op("mul")) as total] if total.dtype == FLOAT32:
            if stage.family == "contraction" or any(load.tensor.role == "constant" for load in find(Load, total)):
                epilogue = walk(stage.body, into=lambda node: node is not total and not isinstance(node, Load))
                is_harmless = all(_is_harmless(node, total) for node in epilogue if isinstance(node, Op))
                return "all" if is_harmless else "weights"
    return "nothing"


def _is_harmless(node: Op, total: Reduce) -> bool:
    """A factor or a divisor must be an ordinary number, a weight, or a function of the sum alone, as in Gelu."""
    match node:
        case Op("mul", factors):
            return all(_is_ordinary(factor) or _is_of_sum_and_weights(factor, total) for factor in factors)
        case Op("div", (_, divisor)):
            return _is_ordinary(divisor)
        case Op("select", (Op("lt" | "le", (a, b)), x, y)):  # as in LeakyRelu, where the sides meet
            return not {x, y}.isdisjoint({a, b})
        case Op("lt" | "le"):
            return True
    return node.name in _HARMLESS


def _is_ordinary(value: Expr) -> bool:
    return isinstance(value, Const) and 1 / _LARGEST_FACTOR <= abs(value.value) <= _LARGEST_FACTOR


def _is_of_sum_and_weights(value: Expr, total: Reduce) -> bool:
    parts = walk(value, into=lambda node: node is not total)
    loads = [part for part in parts if isinstance(part, Load)]
    return not isinstance(value, Const) and all(load.tensor.role == "constant" for load in loads)

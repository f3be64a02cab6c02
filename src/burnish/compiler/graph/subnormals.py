"""Finds the products and convolutions that may take subnormal numbers as zero, which Intel's cores are slow with.

A CPU has one switch for that, so it covers a stage's epilogue too. But other operators must keep subnormals. So the
epilogue must be one to which flushing does no more than the product may do anyway: an error below the smallest normal.
With any other, only the weights are flushed, as they are packed.
"""

from burnish.compiler.graph.rounding import is_continuous_select
from burnish.compiler.ir.expr import Cast, Const, Expr, Load, Op, Reduce
from burnish.compiler.ir.graph import Flushing, Stage
from burnish.compiler.ir.node import find, walk
from burnish.compiler.ir.scalars import BOOL, FLOAT32

_LARGEST_FACTOR = 2.0**10
# None of these turns ordinary numbers into a subnormal one, as exp does, or a subnormal into an ordinary one.
_HARMLESS = {"add", "sub", "neg", "abs", "min", "max", "larger", "erf", "tanh"}


def may_flush(stage: Stage) -> Flushing:
    """Which subnormals a stage may take as zero. A window with weights is a depthwise convolution."""
    match stage.family, stage.reductions:
        case "contraction" | "window", [Reduce("add", _, Op("mul")) as total] if total.dtype == FLOAT32:
            if stage.family == "contraction" or any(load.tensor.role == "constant" for load in find(Load, total)):
                epilogue = walk(stage.body, into=lambda node: node is not total and not isinstance(node, Load))
                is_harmless = all(_is_harmless(node, total) for node in epilogue if isinstance(node, Op | Cast))
                return "all" if is_harmless and stage.body.dtype != BOOL else "weights"
    return "nothing"


def _is_harmless(node: Op | Cast, total: Reduce) -> bool:
    """Whether an operation of the epilogue keeps an error below the smallest normal number about as small as it is.

    A factor must be an ordinary number, a weight, or a function of the sum alone, as in Gelu. Flushing may turn a
    comparison around, and so that may only choose between two sides that meet, as in LeakyRelu.
    """
    match node:
        case Cast(operand, dtype):
            return dtype != BOOL and (operand.dtype != BOOL or isinstance(operand, Load))
        case Op("mul", factors):
            return all(_is_ordinary(factor) or _is_of_sum_and_weights(factor, total) for factor in factors)
        case Op("div", (_, divisor)):
            return _is_ordinary(divisor)
        case Op("select"):
            return is_continuous_select(node)
        case Op("lt" | "le"):  # what uses it decides
            return True
    return node.name in _HARMLESS


def _is_ordinary(value: Expr) -> bool:
    return isinstance(value, Const) and 1 / _LARGEST_FACTOR <= abs(value.value) <= _LARGEST_FACTOR


def _is_of_sum_and_weights(value: Expr, total: Reduce) -> bool:
    """Whether the value is no literal, and reads nothing but constants outside the sum."""
    parts = walk(value, into=lambda node: node is not total)
    loads = [part for part in parts if isinstance(part, Load)]
    return not isinstance(value, Const) and all(load.tensor.role == "constant" for load in loads)

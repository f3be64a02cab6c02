"""Finds the products whose sums must be direct, because Winograd's or Strassen's rounding would show in the results.

Those methods turn an exact zero or a whole number into one that is slightly off. That is harmless until the sum meets
a step or a pole: a comparison, a cast to an integer, a root, a division. So each sum is followed through the graph as
far as the next product with learned weights, which leaves hardly any value exact.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from burnish.compiler.graph.families import unconverted
from burnish.compiler.ir.expr import Cast, Const, Expr, Guard, IndexValue, Load, Op, Reduce, Tensor, const
from burnish.compiler.ir.graph import Graph, Stage
from burnish.compiler.ir.index import nominal, nonnegative
from burnish.compiler.ir.node import Node, find, substitute
from burnish.compiler.ir.scalars import COMPARISONS, Array

MOST_HAND_MADE_VALUES = 8  # distinct magnitudes; box, Sobel and Gaussian filters have fewer
_SAMPLE = 1024  # elements, which nearly always show that weights are learned

# Operations that jump, or whose domain ends, at some ordinary value.
_STEPS = COMPARISONS | {"floor", "ceil", "round", "rem", "mod", "asin", "acos", "acosh", "atanh"}
# Operations with a pole at zero: the operand that has it, and how far from zero that must stay for an error of 1e-6
# not to matter. A norm's epsilon of 1e-6 is enough, and the 1e-8 that only keeps a logarithm finite is not.
_POLES = {"sqrt": (0, 5e-7), "log": (0, 5e-4), "log1p": (0, -0.5), "pow": (0, 5e-4), "div": (1, 5e-4)}


def rounding_sensitive(graph: Graph, products: Iterable[Stage]) -> set[Stage]:
    """Those of the graph's `products` that have hand-made weights, or whose sums reach a step or a pole."""
    products = list(products)
    if not products:
        return set()
    analysis = _Analysis(graph)
    return {stage for stage in products if analysis.needs_direct_sum(stage)}


def is_hand_made(weights: Array) -> bool:
    """Whether weights look like a filter or a mask that a person wrote: whole numbers, or very few values."""

    def looks_so(values: Array) -> bool:
        return bool(np.all(values == np.rint(values))) or len(np.unique(np.abs(values))) <= MOST_HAND_MADE_VALUES

    return looks_so(weights.flat[:_SAMPLE]) and looks_so(weights)


class _Analysis:
    """Marks the sensitive expressions: those in which a tiny error can cause a large one later."""

    def __init__(self, graph: Graph) -> None:
        self.constants: Mapping[Tensor, Array] = graph.constants
        self.bounds: dict[Node, float] = {}
        self.sources: dict[Tensor, list[Node]] = defaultdict(list)  # what each tensor's elements are made of
        writers = Counter(stage.output for stage in graph.stages)
        for carry in graph.carries:
            self.sources[carry.state.flat].append(carry.update.flat)
            writers[carry.state.flat] += 1
        for stage in graph.stages:
            self.sources[stage.output].append(stage.body)
            if writers[stage.output] == 1:
                self.bounds[stage.output] = self.lower_bound(stage.body)
        for external in graph.externals:
            for output in external.outputs:
                self.sources[output.flat] += (tensor.flat for tensor in external.inputs)

        steps: list[Expr] = []
        near_poles: list[Expr] = []
        for stage in graph.stages:
            for operand, has_epsilon in self.operands_of_steps(stage):
                (near_poles if has_epsilon else steps).append(operand)
        # A tiny epsilon fails only for sums that are exactly zero, and none is once a learned bias has been added.
        self.sensitive = self.origins(steps, lambda _: False) | self.origins(near_poles, self.adds_learned_bias)

    def origins(self, operands: Iterable[Node], is_border: Callable[[Node], bool]) -> set[Node]:
        """All that errors in the operands can come from, as far back as a border."""
        found: set[Node] = set()
        waiting = list(operands)
        while waiting:
            if (node := waiting.pop()) not in found and not is_border(node):
                found.add(node)
                waiting += self.made_from(node)
        return found

    def needs_direct_sum(self, stage: Stage) -> bool:
        (total,) = stage.reductions
        return total in self.sensitive or not self.has_learned_weights(total)

    def has_learned_weights(self, total: Reduce) -> bool:
        match total:
            case Reduce("add", _, Op("mul", operands)):
                return any(map(self.is_learned, operands))
        return False

    def adds_learned_bias(self, node: Node) -> bool:
        return isinstance(node, Op) and node.name == "add" and any(map(self.is_learned, node.operands))

    def is_learned(self, operand: Expr) -> bool:
        load = unconverted(operand)
        return (
            isinstance(load, Load) and load.tensor in self.constants and not is_hand_made(self.constants[load.tensor])
        )

    def made_from(self, node: Node) -> Iterable[Node]:
        """The expressions whose errors pass on into `node`."""
        match node:
            case Tensor():
                return self.sources.get(node, ())
            case Load(tensor):
                return (tensor,)
            case Reduce() if self.has_learned_weights(node):
                return ()
        return (child for child in node.children if isinstance(child, Expr))

    def operands_of_steps(self, stage: Stage) -> Iterator[tuple[Expr, bool]]:
        """Each operand of a step or a pole, and whether a tiny epsilon keeps it from that."""
        nodes = find(Expr, *stage.parts)
        # A comparison is no step if all that uses it is a select whose two sides meet there, as in LeakyRelu.
        used = {part for part in stage.parts if isinstance(part, Expr)}
        for node in nodes:
            used.update(node.children[1:] if is_continuous_select(node) else node.children)
        for node in nodes:
            match node:
                case Op("eq", (a, b)) if a is b or (isinstance(b, Const) and not np.isfinite(b.value)):
                    pass  # IsNaN and IsInf, which exported attention has, do not depend on rounding
                case Op(name, operands) if name in _STEPS and node in used:
                    yield from ((operand, False) for operand in operands)
                case Op(name, operands) if name in _POLES:
                    position, least = _POLES[name]
                    if not (bound := self.lower_bound(operands[position])) >= least:
                        yield operands[position], bound > 0
                case Cast(operand, dtype) if dtype.kind in "iub" and operand.dtype.kind == "f":
                    yield operand, False

    def lower_bound(self, node: Expr) -> float:
        """What a value is sure to reach whatever the rounding. It shows that a sigmoid or a norm has no pole."""
        if node not in self.bounds:
            self.bounds[node] = self._find_bound(node) if node.dtype.kind in "fi" else -math.inf
        return self.bounds[node]

    def _find_bound(self, node: Expr) -> float:
        bound = self.lower_bound
        match node:
            case Const():
                return float(node.value)
            case Load(tensor) if tensor in self.constants and 0 < nominal(tensor.size) <= _SAMPLE:
                return float(self.constants[tensor].min())
            case Load(tensor):
                return self.bounds.get(tensor, -math.inf)
            case IndexValue(index):  # a count of elements, as a mean divides by
                return 1 if nonnegative(index) else -math.inf
            case Op("exp"):
                return 1  # not a true bound, but as good: however small it is, its relative error is too
            case Op("add", (a, b)):
                return bound(a) + bound(b)
            case Op("max", (a, b)):
                return max(bound(a), bound(b))
            case Op("min", (a, b)) | Guard(_, a, b):
                return min(bound(a), bound(b))
            case Op("mul", (a, b)) if min(bound(a), bound(b)) >= 0:
                return bound(a) * bound(b)
            case Op("mul", (a, b)) if a is b:
                return 0
            case Op("div", (a, b)) if min(bound(a), bound(b)) >= 0:
                return 0
            case Op("abs", (a,)):
                return max(bound(a), 0)
            case Op("sqrt", (a,)):
                return math.sqrt(max(bound(a), 0))
            case Op("pow", (a, Const() as exponent)) if bound(a) >= 0 and exponent.value > 0:
                return math.pow(min(bound(a), 1), exponent.value)
            case Reduce("add" | "max" | "larger" | "min", _, a) | Cast(a, _, False) if bound(a) >= 0:
                return bound(a)
        return -math.inf


def is_continuous_select(node: Expr) -> bool:
    """Whether both sides of `select(x < c, ..., ...)` are equal at x = c, when all other data has unrelated values."""
    match node:
        case Op("select", (Op("lt" | "le", (Const() as border, x) | (x, Const() as border)), *sides)):
            loads = enumerate(find(Load, *sides))
            data: dict[Expr, Expr] = {load: const(math.pi * (number + 2), load.dtype) for number, load in loads}
            first, second = (substitute(side, data | {x: border}) for side in sides)
            return isinstance(first, Const) and isinstance(second, Const) and bool(first.value == second.value)
    return False

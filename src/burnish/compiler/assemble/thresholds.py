"""Finds the sizes at which a model changes from one branch to another.

A language model may change its rotary tables so, and then its cache is no longer valid: see `generation/decoder.py`.
"""

import bisect

from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr
from burnish.compiler.ir.graph import Graph, conditions
from burnish.compiler.ir.index import Symbol
from burnish.compiler.ir.node import substitute

# A size of 0 or 1 is often a case of its own, and a size may pass through 32 bits on its way to a comparison.
_SIZES = range(2, 2**31)


def thresholds(graph: Graph) -> dict[str, list[int]]:
    """For each free dimension that alone decides a branch, the first size of each side but the smallest."""
    deciding = {tensor.flat for stage in graph.stages for tensor in conditions(stage.region)}
    found: dict[str, set[int]] = {}
    for stage in graph.stages:
        if stage.output.flat in deciding and not stage.inputs and len(stage.symbols) == 1:
            (symbol,) = stage.symbols
            if symbol in graph.symbols and (size := _first_change(stage.body, symbol)):
                found.setdefault(symbol.name, set()).add(size)
    return {name: sorted(sizes) for name, sizes in found.items()}


def _first_change(condition: Expr, symbol: Symbol) -> int | None:
    def holds(size: int) -> bool:
        return bool(evaluate(substitute(condition, {symbol: size}), (), {}))

    sizes = range(max(symbol.low, _SIZES.start), min(symbol.high + 1, _SIZES.stop))
    if not sizes or holds(sizes[0]) == (at_last := holds(sizes[-1])):
        return None
    return sizes[bisect.bisect_left(sizes, True, key=lambda size: holds(size) == at_last)]

"""Computes several values in turns, one operation of each at a time.

An activation or a requantising is a long chain in which each operation waits for the one before. A core looks too few
instructions ahead to overlap such chains by itself, and LLVM keeps the order in which they are written:

    a1 = f(x1);  b1 = g(a1);  a2 = f(x2);  b2 = g(a2)    becomes    a1 = f(x1);  a2 = f(x2);  b1 = g(a1);  b2 = g(a2)
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest

from burnish.compiler.ir.expr import Cast, Expr, Guard, Op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.node import Node, substitute
from burnish.compiler.schedule.builder import LoopBuilder
from burnish.target import Target

SHORTEST_CHAIN = 8  # operations: a core overlaps shorter chains by itself
IN_TURNS = 4  # chains, where a schedule does not say how many


def is_long_chain(value: Expr) -> bool:
    return _chain_length(value) >= SHORTEST_CHAIN


@lru_cache(maxsize=4096)
def _chain_length(node: Node) -> int:
    return max((1 + _chain_length(operand) for operand in _operands(node)), default=0)


def _operands(node: Node) -> Sequence[Node]:
    """Those that are always computed. A guard's own value may not be, such as a sine's way with a large angle."""
    if isinstance(node, Guard):
        return node.condition, node.otherwise
    return node.children if isinstance(node, Op | Cast) else ()


def most_chains(target: Target) -> int:
    """Each chain takes two or three registers."""
    return 6 if target.registers < 32 else 8


def interleaved(code: LoopBuilder, values: Sequence[Expr]) -> list[Expr]:
    """Compute values of the same form in turns."""
    done: dict[Node, Expr] = {}

    def operations(node: Node) -> Iterator[Expr]:
        if isinstance(node, Op | Cast | Guard) and node.lanes > 1 and node not in done:
            for operand in _operands(node):
                yield from operations(operand)
            if node not in done:  # another value may share it, and have had its turn meanwhile
                done[node] = code.local(substitute(node, done))
                yield node

    for _ in zip_longest(*map(operations, values)):
        pass
    return [done.get(value, value) for value in values]


def store_in_turns(code: LoopBuilder, elements: Sequence[Stage], count: int = IN_TURNS) -> None:
    """Compute and store stages that have no axes left. If they are long chains, `count` at a time take turns."""
    for first in range(0, len(elements), count):
        group = elements[first : first + count]
        values = [element.body for element in group]
        if len(group) > 1 and is_long_chain(values[0]):
            values = interleaved(code, values)
        for element, value in zip(group, values, strict=True):
            code.store(element.output, element.index[0], value)

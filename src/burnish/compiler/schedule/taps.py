"""Adds up a window's taps for one register tile, line by line of the window.

A line that lies in the padding is passed over. Within a line that is unrolled, the terms go in the order of their
inputs, so an input that neighbouring windows share is loaded once, and holds a register only briefly:

    s0 += x0*w0;  s0 += x1*w1;  s1 += x1*w0;  s0 += x2*w2;  s1 += x2*w1;  s1 += x3*w2

Each sum still gets its own terms in the order of the taps.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from burnish.compiler.graph.families import unconverted
from burnish.compiler.ir.expr import TRUE, Const, Expr, Guard, Inside, Load, Lookup, Op, Reduce, combined
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, stride
from burnish.compiler.ir.loops import Local
from burnish.compiler.ir.node import contains, find, substitute
from burnish.compiler.ir.scalars import identity
from burnish.compiler.schedule.builder import LoopBuilder, accumulate, accumulator

Tile: TypeAlias = Sequence[Mapping[Any, Index | Expr]]  # for each vector, row by row, the values that are known


def reduce_tile(
    code: LoopBuilder, stage: Stage, reduction: Reduce, tile: Tile, row: Var, column: Var, lanes: int, unroll: int
) -> list[Local]:
    """Return the accumulator of each of the tile's vectors. At most `unroll` taps are written out."""
    totals = [accumulator(code, reduction, lanes) for _ in tile]
    *lines, last = reduction.axes
    line_guards = [each for each in _paddings(stage, reduction) if each.free.isdisjoint((last, row, column))]
    term = substitute(reduction.body, dict.fromkeys(line_guards, TRUE))
    unrolled_lines = unroll // max(last.extent, 1) if isinstance(last.extent, int) else 0

    def steps() -> Iterable[tuple[int, Index]]:
        if unrolled_lines:
            return _by_input(term, tile, row, last)
        return ((vector, tap) for tap in code.loop(last.extent) for vector in range(len(tile)))

    for line in code.nest(lines, max(unrolled_lines, 1)):
        for _ in code.when(substitute(combined("and", [TRUE, *line_guards]), {**tile[0], **line})):
            for vector, tap in steps():
                value = substitute(term, {**tile[vector], **line, last: tap})
                accumulate(code, totals[vector], reduction.operation, value)
    return totals


def _paddings(stage: Stage, reduction: Reduce) -> Iterator[Inside]:
    """The conditions outside which a term leaves the total as it is.

    Zero times an infinite weight is NaN. Like a subnormal, that counts only if the user wants exact sums.
    """
    match reduction:
        case Reduce("add", _, Op("mul", (value, weight))) if _is_weight(weight):
            if weight.dtype.kind == "f" and stage.may_flush == "nothing":
                return
            value = unconverted(value)
        case _:
            value = reduction.body
    while isinstance(value, Guard) and isinstance(value.otherwise, Const):
        if value.otherwise.value != identity(reduction.operation, value.dtype):
            return
        if isinstance(value.condition, Inside) and not contains(Lookup, value.condition):
            yield value.condition
        value = value.value


def _is_weight(factor: Expr) -> bool:
    return isinstance(load := unconverted(factor), Load) and load.tensor.role == "constant"


def _by_input(term: Expr, tile: Tile, row: Var, tap: Var) -> list[tuple[int, int]]:
    """The pairs of a vector and a tap, with those that read the same input together."""
    assert isinstance(tap.extent, int)
    pairs = [(vector, step) for step in range(tap.extent) for vector in range(len(tile))]
    width = sum(values[row] == tile[0][row] for values in tile)
    for load in find(Load, term):
        row_step, tap_step = (stride(load.indices[0], axis) for axis in (row, tap))
        if isinstance(row_step, int) and isinstance(tap_step, int) and row_step > 0 and tap_step > 0:
            return sorted(pairs, key=lambda pair: (pair[0] % width, pair[0] // width * row_step + pair[1] * tap_step))
    return pairs

"""Turns the steps into the rows that the runtime walks, by adding those for loops, branches, late sizes and checks.

size0_source = kernel(...)                CALL
y = kernel(...) for size0 elements        BIND size0;  CHECK what depends on it;  CALL
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import RUNTIME_SYMBOLS, ControlRegion, DimensionCheck, Graph, enclosing
from burnish.compiler.ir.index import Index, LateSymbol, base_symbols, is_late, late_symbols
from burnish.compiler.ir.steps import Step


@dataclass(frozen=True, slots=True)
class StepRow:
    """A row of the table of `brt_step`s, whose kinds runtime/c/program.h explains."""

    kind: Literal["CALL", "MODULE", "REPEAT", "IF", "CHECK", "BIND", "SWAP"]
    step: Step
    value: Index = 0
    symbol: Index = 0
    length: int = 0


def is_early(check: DimensionCheck) -> bool:
    """Whether a check needs only the inputs' shapes, and so is tested before the first step."""
    return check.region is None and not is_late(check.margin)


def nest_steps(graph: Graph, steps: Iterable[Step]) -> list[StepRow]:
    checks, carries = defaultdict(list), defaultdict(list)
    for check in graph.checks:
        if not is_early(check):
            checks[check.region].append(check)
    for carry in graph.carries:
        carries[carry.region].append((carry.state.flat, carry.update.flat))
    symbols = {symbol.source: symbol for symbol in graph.late_symbols}

    def binds(written: Iterable[Tensor]) -> list[StepRow]:
        return [_bind_row(symbols[tensor]) for tensor in written if tensor in symbols]

    def region_rows(region: ControlRegion, steps: Iterable[Step]) -> list[StepRow]:
        body = nest(region, steps)
        body += [StepRow("SWAP", Step(arguments=pair)) for pair in carries[region]]
        body += binds(state for state, _ in carries[region])
        head = Step(arguments=() if region.condition is None else (region.condition.flat,))
        if region.counter is None:
            return [StepRow("IF", head, region.count, length=len(body)), *body]
        return [StepRow("REPEAT", head, region.count, region.counter, len(body)), *body]

    def nest(region: ControlRegion | None, steps: Iterable[Step]) -> list[StepRow]:
        depth, parts = len(enclosing(region)), []
        for inner, group in groupby(steps, key=lambda step: enclosing(step.region)[depth : depth + 1]):
            if inner:
                parts.append(region_rows(inner[0], group))
            else:
                parts += [[_call_row(step), *binds(step.results)] for step in group]
        return list(_with_checks(parts, checks[region]))

    return nest(None, steps)


def sole_outputs(graph: Graph, rows: Sequence[StepRow]) -> list[int]:
    """For each row, the number of the output that alone needs it, or else -1. A run can do without that output."""
    needed_by = {port.tensor.flat: number for number, port in enumerate(graph.outputs)}
    numbers = []
    for row in reversed(rows):
        is_plain_call = row.kind == "CALL" and row.step.region is None
        numbers.append(needed_by.get(row.step.arguments[0], -1) if is_plain_call else -1)
        for tensor in row.step.arguments:
            needed_by[tensor] = numbers[-1] if needed_by.get(tensor, numbers[-1]) == numbers[-1] else -1
    return numbers[::-1]


def _with_checks(parts: Sequence[list[StepRow]], checks: Iterable[DimensionCheck]) -> Iterator[StepRow]:
    """Join a region's parts. A check follows the last part that binds one of its symbols, or else comes first."""
    bound_in = {row.symbol: number for number, part in enumerate(parts, 1) for row in part if row.kind == "BIND"}
    following = defaultdict(list)
    for check in checks:
        numbers = (bound_in.get(symbol, 0) for symbol in late_symbols(check.margin))
        following[max(numbers, default=0)].append(_check_row(check))
    for number, part in enumerate([[], *parts]):
        yield from (*part, *following[number])


def _call_row(step: Step) -> StepRow:
    return StepRow("MODULE" if step.external else "CALL", step, step.tasks)


def _bind_row(symbol: LateSymbol) -> StepRow:
    step = Step(arguments=(symbol.source,), dimensions=(symbol.low, symbol.high), faults=(symbol.fault,))
    return StepRow("BIND", step, symbol=symbol)


def _check_row(check: DimensionCheck) -> StepRow:
    """A check of late sizes lists its symbols, with their names, so that its message can give their values."""
    shown = [each for each in base_symbols(check.margin) if each not in RUNTIME_SYMBOLS and is_late(check.margin)]
    step = Step(dimensions=tuple(shown), faults=(check.message, *(symbol.name for symbol in shown)))
    return StepRow("CHECK", step, check.margin)

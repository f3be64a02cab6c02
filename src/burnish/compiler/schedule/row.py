"""Schedules rows: softmax, the norms and plain sums. Vectors run along the reduced axis, with a pass per reduction.

for each row:                                               (softmax)
    for j: m = max(m, x[j])
    for j: kept[j] = exp(x[j] - m);  s += kept[j]
    for j: y[j] = kept[j] / s
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from burnish.compiler.ir.expr import Expr, Guard, Load, Lookup, Reduce, cast, combined
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, extents, flatten, nominal, product
from burnish.compiler.ir.loops import Across, Function
from burnish.compiler.ir.node import Node, find, substitute, walk
from burnish.compiler.schedule.builder import NO_AXIS, LoopBuilder, accumulate, accumulator
from burnish.compiler.schedule.decisions import Decider
from burnish.compiler.schedule.interleaving import interleaved, is_long_chain, store_in_turns
from burnish.compiler.schedule.sizes import TASK_WORK, decide_lanes
from burnish.target import Target


@dataclass(frozen=True, slots=True)
class RowSchedule:
    lanes: int
    vectors: int  # independent accumulators
    task_rows: int
    keep: bool  # whether costly values that later passes need are kept in scratch memory, or computed again


def decide(stage: Stage, target: Target, decider: Decider) -> RowSchedule:
    along = stage.inner_axes[-1].extent
    across = stage.outer_axes[-1].extent if stage.outer_axes else 1
    lanes = decide_lanes(stage, target, along, decider)
    length = max(nominal(product(extents(stage.inner_axes))), 1)
    fitting = [count for count in (1, 2, 3, 4, 6) if count * lanes <= nominal(along)]
    has_passes = len(stage.reductions) > 1 or stage.inner_axes[-1] in stage.axes
    return RowSchedule(
        lanes=lanes,
        vectors=decider.among("vectors", 4 if nominal(along) >= 8 * lanes else 1, fitting),
        task_rows=decider.part("task_rows", TASK_WORK // (length * (1 + len(stage.reductions))), across),
        keep=has_passes and decider.flag("keep", length * stage.output.dtype.itemsize <= target.l2_bytes // 2),
    )


def lower(stage: Stage, schedule: RowSchedule) -> Function:
    *rest, row = (NO_AXIS, *stage.outer_axes)
    inner = stage.inner_axes
    code = LoopBuilder([*extents(rest), ceil_div(row.extent, schedule.task_rows)])

    def along_row() -> Iterator[list[dict[Var, Index]]]:
        """Write one pass over the row. Yields the values of the axes in each vector of a tile."""
        for outer in code.nest(inner[:-1]):
            for tile in code.tiles(inner[-1].extent, schedule.lanes, schedule.vectors):
                yield [{**outer, inner[-1]: index} for index in tile]

    for (index,) in code.tiles(row.extent, 1, 1, code.place[-1], schedule.task_rows):
        known: dict[Node, Index | Expr] = dict(zip([*rest, row], [*code.place[:-1], index], strict=True))
        kept: dict[Expr, Load] = {}
        position = flatten(inner, extents(inner))
        passes = [*(reduction.body for reduction in stage.reductions), stage.body]
        for number, reduction in enumerate(stage.reductions):
            shared = _worth_keeping(passes[number], passes[number + 1 :], inner, kept) if schedule.keep else []
            rows = {node: Load(code.scratch(product(extents(inner)), node.dtype), (position,)) for node in shared}
            partials = schedule.lanes * schedule.vectors
            totals = [accumulator(code, reduction, schedule.lanes, partials) for _ in range(schedule.vectors)]
            for points in along_row():
                tile = [_at(point, known, kept) for point in points]
                for node, load in rows.items():
                    results = [substitute(node, values) for values in tile]
                    results = interleaved(code, results) if is_long_chain(node) else results
                    for point, values, result in zip(points, tile, results, strict=True):
                        values[node] = value = code.local(result)
                        code.store(load.tensor, substitute(position, point), value)
                for running_sum, values in zip(totals, tile, strict=False):
                    accumulate(code, running_sum, reduction.operation, substitute(reduction.body, values))
            total = Across(reduction.operation, combined(reduction.operation, totals))
            known[reduction] = code.local(cast(total, reduction.dtype))
            kept |= rows
        # A softmax or a norm stores a whole row, in a last pass. A plain reduction stores one element.
        for points in along_row() if inner[-1] in stage.axes else iter([[{}]]):
            store_in_turns(code, [stage.substitute(_at(point, known, kept)) for point in points])
    return code.function(stage.output)


def _at(point: dict[Var, Index], known: dict[Node, Index | Expr], kept: dict[Expr, Load]) -> dict[Node, Index | Expr]:
    """Return the substitution for one vector of a row: its indices, finished reductions, and loads of kept values."""
    values = dict(known)
    values.update(point.items())
    for node, load in kept.items():
        values[node] = substitute(load, point)
    return values


def _worth_keeping(term: Expr, later: Sequence[Expr], inner: Sequence[Var], kept: dict[Expr, Load]) -> list[Expr]:
    """Find the largest subexpressions of `term` that later passes share, and that cost more than a reload."""

    def opens(node: Node) -> bool:
        return not isinstance(node, Guard | Reduce | Load) and node not in kept

    own = set(walk(term, into=opens))
    shared = [node for node in walk(*later, into=lambda node: opens(node) and node not in own) if node in own]
    varying = [
        node for node in shared if isinstance(node, Expr) and not node.free.isdisjoint(inner) and node not in kept
    ]

    def is_costly(node: Expr) -> bool:
        parts = [part for part in walk(node, into=opens) if not part.free.isdisjoint(inner)]
        return len(parts) > 4 or sum(isinstance(part, Load) for part in parts) > 1 or bool(find(Lookup, *parts))

    return [node for node in varying if is_costly(node)]

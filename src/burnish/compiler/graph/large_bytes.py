"""Finds the 8-bit products in which large inputs will often meet large weights.

A CPU without VNNI multiplies bytes fastest by an instruction that saturates on those, and must then do the work twice
(schedule/contraction/saturation.py). So such products had better be widened to 16 bits.
"""

import numpy as np

from burnish.compiler.graph.families import contraction_operands, unconverted
from burnish.compiler.ir.expr import Const, Load, Op
from burnish.compiler.ir.graph import Graph, Stage
from burnish.compiler.ir.node import find
from burnish.compiler.ir.scalars import INT8, INT16, highest

USUAL_SPREAD = 40  # by which a large input exceeds its zero point
ASSUMED_ZERO_POINT = 128  # where the true one is known only at run time
MOST_SATURATING = 2e-4  # as a share of the pairs of weights. One test covers 256 of them
_SAMPLE = 1 << 16


def often_saturates(graph: Graph, stage: Stage) -> bool:
    """An estimate from the first weights. Their neighbours in memory stand in for those along the depth."""
    if stage.family != "contraction":
        return False
    b = unconverted(contraction_operands(stage)[1])
    if not isinstance(b, Load) or b.dtype != INT8 or b.tensor not in graph.constants:
        return False
    weights = graph.constants[b.tensor].flat[:_SAMPLE].astype(np.int32)
    pair_sums = np.abs(weights[1:] + weights[:-1]) * (_zero_point(graph, stage) + USUAL_SPREAD)
    return bool(np.count_nonzero(pair_sums > highest(INT16)) > MOST_SATURATING * weights.size)


def _zero_point(graph: Graph, stage: Stage) -> int:
    """Return the input's zero point. The epilogue or a reader subtracts its product with the weights' sums, if any."""
    readers = [each for each in graph.stages if stage.output in each.inputs] if stage.body in stage.reductions else []
    sums = {*stage.reductions, *(load for each in readers for load in each.loads if load.tensor is stage.output)}
    for node in find(Op, stage.body, *(each.body for each in readers)):
        match node:
            case Op("sub", (total, Op("mul", (zero, _)))) if total in sums:
                return int(zero.value) if isinstance(zero, Const) else ASSUMED_ZERO_POINT
    return 0

"""Sizes that the families' default schedules have in common."""

from burnish.ir.expr import Expr
from burnish.ir.graph import Stage
from burnish.ir.index import Index
from burnish.ir.node import walk
from burnish.target import Target

TASK_WORK = 8192  # element operations: about a microsecond, below which sharing a task out costs more than it saves


def natural_lanes(stage: Stage, target: Target, extent: Index) -> int:
    """The lanes that fill a register with the stage's widest float type, or with 32 bits; fewer on a short axis."""
    nodes = walk(stage.body)
    widths = [node.dtype.itemsize for node in nodes if isinstance(node, Expr) and node.dtype.kind == "f"]
    lanes = target.lanes(max([4, *widths]))
    while isinstance(extent, int) and lanes >= 2 * extent and lanes > 1:
        lanes //= 2
    return lanes

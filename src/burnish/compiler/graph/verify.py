"""Checks of what each pass over the graph promises, besides a well-formed graph."""

from burnish.compiler.graph.simplify import remove_unused
from burnish.compiler.ir.expr import Op, Reduce
from burnish.compiler.ir.graph import Graph, Stage
from burnish.compiler.ir.node import find
from burnish.compiler.ir.sweeps import PrefixScan, Sweep
from burnish.compiler.ir.verify import require, require_of, verify_graph


def verify_partition(graph: Graph) -> None:
    """Every stage and region has a back end that was asked for, or the native one."""
    verify_graph(graph)
    backends = {stage.backend for stage in graph.stages} | {external.backend for external in graph.externals}
    require(backends <= {*graph.backends, "native"}, f"the back ends {backends} are not all among {graph.backends}")


def verify_views(graph: Graph) -> None:
    """Every stage is needed by some output. In particular, the views that were inlined are gone."""
    verify_graph(graph)
    require(len(remove_unused(graph).stages) == len(graph.stages), "a stage is left that nothing needs")


def verify_families(graph: Graph) -> None:
    """Each stage has the form that its family's schedules rely on."""
    verify_graph(graph)
    for stage in graph.stages:
        require_of(stage, _suits_family(stage), "does not have its family's form")


def verify_flat(graph: Graph) -> None:
    """Every tensor has one dimension."""
    verify_families(graph)
    for stage in graph.stages:
        require_of(
            stage, all(tensor.rank == 1 for tensor in (stage.output, *stage.inputs)), "has a tensor with a layout"
        )


def _suits_family(stage: Stage) -> bool:
    if sweeps := find(Sweep, *stage.parts):
        return sweeps == [stage.body] and not stage.reductions and _is_whole_rows(stage, sweeps[0])
    match stage.family, stage.reductions:
        case "contraction", [Reduce("add", _, Op("mul"))]:
            return True
        case "row" | "window" | "strips", [_, *_]:
            return True
        case "map" | "scatter", []:
            return True
    return False


def _is_whole_rows(stage: Stage, sweep: Sweep) -> bool:
    """Whether one axis, on which no operand depends, runs through the results of a row."""
    if sweep.index not in (0, *stage.axes) or any(sweep.index in operand.free for operand in sweep.operands):
        return False
    if isinstance(sweep, PrefixScan):
        return stage.family == "scan" and sweep.count == sweep.place.extent
    return stage.family == "sort"

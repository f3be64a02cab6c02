"""Dispatches a stage to its family. A schedule is plain data, and lowering is a pure function of stage and schedule."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.sweeps import Argsort, PrefixScan
from burnish.compiler.schedule import argsort, contraction, nest, row, scan, strips
from burnish.compiler.schedule.contraction import streaming
from burnish.compiler.schedule.decisions import Decider
from burnish.compiler.schedule.functions import expand_functions
from burnish.compiler.schedule.requantising import shorten_requantising
from burnish.target import Target

Schedule: TypeAlias = (
    contraction.ContractionSchedule
    | streaming.StreamingSchedule
    | nest.NestSchedule
    | row.RowSchedule
    | strips.StripsSchedule
)


@lru_cache(maxsize=1024)
def expanded(stage: Stage) -> Stage:
    return expand_functions(shorten_requantising(stage))


def decide(stage: Stage, target: Target, decider: Decider) -> Schedule:
    stage = expanded(stage)
    match stage.family, stage.body:
        case "contraction", _:
            return contraction.decide(stage, target, decider)
        case "strips", _:
            return strips.decide(stage, target, decider)
        case "row", _:
            return row.decide(stage, target, decider)
        case _, PrefixScan() as body:
            return scan.decide(stage, body, target, decider)
        case _, Argsort() as body:
            return argsort.decide(body, target)
    return nest.decide(stage, target, decider)


@lru_cache(maxsize=128)  # a tuner's candidates often differ in one stage only
def lower(stage: Stage, schedule: Schedule) -> tuple[Function, Mapping[Tensor, Recipe]]:
    """Return the stage's function in loop IR, and the recipes for the packed constants that it reads."""
    stage = expanded(stage)
    if isinstance(schedule, contraction.ContractionSchedule):
        return contraction.lower(stage, schedule)
    if isinstance(schedule, streaming.StreamingSchedule):
        return streaming.lower(stage, schedule), {}
    if isinstance(schedule, row.RowSchedule):
        return row.lower(stage, schedule), {}
    if isinstance(schedule, strips.StripsSchedule):
        return strips.lower(stage, schedule), {}
    match stage.body:
        case PrefixScan() as body:
            return scan.lower(stage, body, schedule), {}
        case Argsort() as body:
            return argsort.lower(stage, body, schedule), {}
    return nest.lower(stage, schedule), {}

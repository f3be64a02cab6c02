"""Sends a kernel to its family. A schedule is plain data, and lowering is a pure function of kernel and schedule."""

from dataclasses import replace
from typing import TypeAlias

from burnish.ir.program import Kernel
from burnish.schedule import contraction, nest, row
from burnish.schedule.functions import expand_function
from burnish.schedule.lowered import Lowered
from burnish.target import Target

Schedule: TypeAlias = contraction.ContractionSchedule | nest.NestSchedule | row.RowSchedule


def _expanded(kernel: Kernel) -> Kernel:
    return replace(kernel, stage=kernel.stage.rewrite(expand_function))


def default_schedule(kernel: Kernel, target: Target) -> Schedule:
    match kernel.stage.family:
        case "contraction":
            return contraction.default_schedule(_expanded(kernel), target)
        case "row":
            return row.default_schedule(_expanded(kernel), target)
    return nest.default_schedule(_expanded(kernel), target)


def lower(kernel: Kernel, schedule: Schedule) -> Lowered:
    match schedule:
        case contraction.ContractionSchedule():
            return contraction.lower(_expanded(kernel), schedule)
        case row.RowSchedule():
            return row.lower(_expanded(kernel), schedule)
    return nest.lower(_expanded(kernel), schedule)

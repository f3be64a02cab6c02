"""Schedules a kernel from what tuning has found: for the same work, or else for similar work, or else by default."""

from dataclasses import replace

from burnish.compiler.ir.program import Kernel
from burnish.compiler.schedule.contraction import ContractionSchedule
from burnish.compiler.schedule.decisions import following
from burnish.compiler.schedule.plans import Plan, default_plan, make_plan
from burnish.records.describe import describe, describe_cpu
from burnish.records.record import Decisions
from burnish.records.sources import Found, Sources
from burnish.target import Target

# A schedule for other sizes is adapted only if it gained this much, plus as much again for each doubling of a size.
LEAST_GAIN = 0.05

# A contraction's decisions that came with code revision 3, each with the option that older code always took.
_BEFORE_REVISION_3 = {"lanes": max, "pairing": min, "segment": min}
_TASK_SIZES = (".column_tiles", ".row_tiles")
_OTHER_MICROKERNELS = (".amx", ".streaming")  # the decisions that choose them


def lookup_schedule(sources: Sources, kernel: Kernel, target: Target) -> Plan:
    key = describe_cpu(target), target.threads, describe(kernel)
    for found in sources.find(*key):
        plan = fitted(kernel, target, found.record.schedule, is_old=found.record.revision < 3)
        if plan and not (found.record.revision < 6 and _tests_saturation(plan)):
            return replace(plan, source=found.source)
    default = default_plan(kernel, target)
    for found in sources.similar(*key):
        changes = _promising_changes(found, default.values)
        if changes and (plan := fitted(kernel, target, changes)):
            return replace(plan, source=f"adapted from {found.source}")
    return default


def _tests_saturation(plan: Plan) -> bool:
    """That microkernel came with code revision 6. It needs more registers, so an older record's tile would spill."""
    return any(isinstance(each, ContractionSchedule) and each.may_saturate for each in plan.schedules)


def fitted(kernel: Kernel, target: Target, schedule: Decisions, *, is_old: bool = False) -> Plan | None:
    """Return the plan for `schedule`, or None if the kernel lacks one of its decisions or forbids a value.

    Decisions that it leaves out get their defaults. But if it `is_old`, it keeps the code that it was measured with.
    """
    schedule = with_microkernels_stated(schedule)
    follow = following(schedule)

    def pick(name: str, default: int, options: tuple[int, ...]) -> int:
        stage, _, own = name.rpartition(".")
        if is_old and stage.startswith("contraction") and own in _BEFORE_REVISION_3:
            return _BEFORE_REVISION_3[own](options)
        return follow(name, default, options)

    plan = make_plan(kernel, target, pick)
    # A kernel that cannot use another microkernel has no decision about it.
    taken = {name: 0 for name in schedule if name.endswith(_OTHER_MICROKERNELS)} | plan.values
    if target.shares_weights:  # Winograd's inner product needs weights of its own, so it is off and not a decision.
        taken = {name: 0 for name in schedule if name.endswith(".pairing")} | taken
    if plan.tiles:  # Until revision 6, the maps within a tile were divided into tasks.
        taken = {name: value for name, value in schedule.items() if name.endswith(_TASK_SIZES)} | taken
    return plan if schedule.items() <= taken.items() else None


def with_microkernels_stated(schedule: Decisions) -> Decisions:
    """A schedule from a target or a version that had only the usual microkernel must not get another by default.

    Its products are known by `loop_epilogue`, a decision that only the usual one has.
    """
    stages = (name.removesuffix(".loop_epilogue") for name in schedule if name.endswith(".loop_epilogue"))
    return {**{stage + other: 0 for stage in stages for other in _OTHER_MICROKERNELS}, **schedule}


def _promising_changes(found: Found, default: Decisions) -> Decisions:
    """Return the decisions that tuning changed for similar work, if they are likely to help here too.

    They are if they replaced the same defaults that this kernel has, and gained enough.
    """
    record = found.record
    before = record.default or {}
    changes = {name: value for name, value in record.schedule.items() if before.get(name) != value}
    is_alike = all(before.get(name) == default.get(name) for name in changes)
    gained_enough = (record.speedup or 1) > 1 + LEAST_GAIN * (1 + found.distance)
    return changes if is_alike and gained_enough else {}

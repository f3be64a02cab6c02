"""Schedules a kernel for all the variants of a library, so that they read one copy of its weights.

A variant's register tiles and cache blocks are its own, since any tile can read strips (contraction/panels.py).
But an algorithm such as Winograd's transforms the weights, so all variants must use the same.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.program import Kernel
from burnish.compiler.schedule.contraction.amx import defaults as amx
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.decisions import following
from burnish.compiler.schedule.plans import Plan, make_plan
from burnish.target import Target, variant_name, variants_of

Scheduler: TypeAlias = Callable[[Kernel, Target], Plan]


def code_target(kernel: Kernel, target: Target, targets: Sequence[Target]) -> Target:
    """The one of `targets` whose code for this kernel the variant `target` runs.

    Variants that differ only in their instructions for integer products, or in AMX, share the kernels that have no use
    for those.
    """
    if any(_multiplies_integers(stage) or _may_use_amx(stage, target) for stage in kernel.stages):
        return target
    alike = (each for each in reversed(targets) if (each.name, each.cpu) == (target.name, target.cpu))
    return next(each for each in alike if set(each.features) <= set(target.features))


def _multiplies_integers(stage: Stage) -> bool:
    return stage.family == "strips" or (stage.family == "contraction" and Operands.of(stage).a.dtype.kind != "f")


def _may_use_amx(stage: Stage, target: Target) -> bool:
    return stage.family == "contraction" and amx.can_run(stage, target)


def shared_plans(kernel: Kernel, targets: Sequence[Target], scheduler: Scheduler) -> list[Plan]:
    """A plan for each target. The first that has a tuned one chooses the algorithm, or else the first.

    A plan that would need another copy of the weights gives way to the defaults for that algorithm.
    """
    plans = [scheduler(kernel, target) for target in targets]
    algorithm = _algorithm(next((plan for plan in plans if plan.source != "default"), plans[0]))
    plans = [
        plan if _algorithm(plan) == algorithm else make_plan(kernel, target, following(algorithm))
        for plan, target in zip(plans, targets, strict=True)
    ]
    if len(set(map(_packed, plans))) == 1:
        return plans
    # A product that is tiled along its batch reads its weights unpacked. Not every variant may be able to do that.
    untiled = [make_plan(kernel, target, following(algorithm | {"tile_axes": 0})) for target in targets]
    return [plan if _packed(plan) == _packed(whole) else whole for plan, whole in zip(plans, untiled, strict=True)]


def among_variants(scheduler: Scheduler) -> Scheduler:
    """A scheduler for building one variant alone, with the plans that it has in the whole library."""

    def schedule(kernel: Kernel, target: Target) -> Plan:
        targets = variants_of(target)
        plans = zip(map(variant_name, targets), shared_plans(kernel, targets, scheduler), strict=True)
        return dict(plans)[variant_name(target)]

    return schedule


def _algorithm(plan: Plan) -> dict[str, int]:
    return {name: value for name, value in plan.values.items() if name in ("winograd", "strassen")}


def _packed(plan: Plan) -> tuple[bool, ...]:
    """For each of its products, whether the weights are packed."""
    return tuple(Operands.of(stage).is_packed for stage in plan.stages if stage.family == "contraction")

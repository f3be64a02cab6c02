"""Several targets for one library. Each is a variant of its code, and a session runs the best that its CPU can."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from burnish.errors import OptionError
from burnish.target.description import Target, full_name, without_version

VARIANT_VARIABLE = "BURNISH_VARIANT"  # names the variant to run in place of the best; runtime/c/variants.c reads it too


def variant_name(target: Target) -> str:
    return full_name(target.name, target.features)


def variants_of(target: Target) -> tuple[Target, ...]:
    """The targets of the library that `target` belongs to, the best first. A target by itself is the only one."""
    linked = (replace(each, threads=target.threads, variants=target.variants) for each in target.variants)
    return tuple(linked) or (target,)


def together(targets: Iterable[Target]) -> Target:
    """Make the targets variants of one library, and return the best.

    A session tells variants apart only by their features. So of several with the same, one stays: the first that names
    a CPU, or else the first.
    """
    listed = list(targets)
    environment = _common_environment(listed)
    distinct: dict[frozenset[str], Target] = {}
    for target in sorted(listed, key=lambda each: each.cpu == "generic"):
        distinct.setdefault(frozenset(target.features), replace(target, environment=environment, variants=()))
    ranked = sorted(distinct.values(), key=lambda each: (each.vector_bytes, len(each.features)), reverse=True)
    if len(ranked) == 1:
        return ranked[0]
    if (system := ranked[0].system).is_engine:
        cause = f"a {system.name} module cannot hold several variants, since an engine must accept all of its code"
        raise OptionError(cause, fix="compile a module for each target")
    return replace(ranked[0], variants=tuple(ranked))


def _common_environment(targets: list[Target]) -> str:
    """The targets' system and C library, in the oldest version that any of them names."""
    if others := [each for each in targets if without_version(each.triple) != without_version(targets[0].triple)]:
        first, other = (each.triple.replace("-unknown", "") for each in (targets[0], others[0]))
        what = "systems" if others[0].architecture == targets[0].architecture else "architectures"
        fix = "compile a library for each"
        if what == "systems":
            fix += f", or write the system before every CPU, as in {other},{others[0].name.partition('+')[0]}"
        raise OptionError(f"one library cannot hold code for two {what}, {first} and {other}", fix=fix)
    versions = {each.environment: tuple(map(int, re.findall(r"\d+", each.environment))) for each in targets}
    return min(versions, key=lambda name: (not versions[name], versions[name]))


def forced_variant() -> str:
    return os.environ.get(VARIANT_VARIABLE, "")


def check_forced_variant(target: Target) -> None:
    """Refuse early what a session of the target's library would refuse."""
    names = list(map(variant_name, variants_of(target)))
    if forced_variant() not in ("", *names):
        cause = f"${VARIANT_VARIABLE} is {forced_variant()!r}, and the target has only: {' '.join(names)}"
        raise OptionError(cause, fix="unset it, or name another variant")


def chosen_variant(target: Target, can_run: Callable[[Target], bool]) -> Target:
    """The variant of `target`'s library that a session would run on some machine, or the lowest if it can run none."""
    if not target.variants:
        return target
    variants = {variant_name(each): each for each in variants_of(target)}
    if forced := variants.get(forced_variant()):
        return forced
    *better, lowest = variants.values()
    return next(filter(can_run, better), lowest)

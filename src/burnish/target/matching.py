"""Decides whether timings taken on a machine are valid for a target."""

from burnish.target.description import Target, without_version


def other_cpu(name: str, target: Target) -> str:
    """Give a reason if the machine's CPU, `name`, is known to differ from the target's, and else an empty string."""
    is_other = "generic" not in (name, target.cpu) and name != target.cpu
    return f"its CPU is {name}, not {target.cpu}" if is_other else ""


def mismatch(machine: Target, target: Target) -> str:
    """Give the reason why the machine cannot stand for the target, or "".

    This is stricter than `other_cpu`: an unidentified CPU does not match a named one.
    """
    if without_version(machine.triple) != without_version(target.triple):
        return f"it is {machine.triple}, not {target.triple}"
    if target.cpu not in ("generic", machine.cpu):
        return f"its CPU is {machine.cpu}, not {target.cpu}"
    if missing := [name for name in target.features if name not in machine.features]:
        return f"its CPU lacks {', '.join(missing)}"
    if machine.threads < target.threads:
        return f"it has {machine.threads} usable cores, too few for {target.threads} threads"
    return ""

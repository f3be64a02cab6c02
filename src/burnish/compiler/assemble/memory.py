"""The pass `memory`, which plans the arena in which a session keeps its intermediate tensors."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Literal, NamedTuple

from burnish.compiler.assemble.executable import Executable
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import Carry, ControlRegion, conditions, enclosing
from burnish.compiler.ir.index import Index, is_late, maximum, nominal
from burnish.compiler.ir.steps import Place, Step

LARGE_EXTENT = 1021  # free dimensions are planned for as large, since that is when memory matters
SLOTS_COMPARED = 32  # keeps planning linear in a graph with thousands of live tensors


def plan_memory(executable: Executable) -> Executable:
    """Give each intermediate a slot or a buffer that is free while it lives. Each is as large as its largest tenant.

    Sizes stay symbolic, so one plan serves every shape: each run only adds up the slots' sizes.
    """
    graph, places = executable.program.graph, dict(executable.places)
    places.update((port.tensor.flat, Place("INPUT", number)) for number, port in enumerate(graph.inputs))
    places.update((port.tensor.flat, Place("OUTPUT", number)) for number, port in enumerate(graph.outputs))
    starting, ending = defaultdict(list), defaultdict(list)
    for tensor, (first, last) in _lifetimes(executable.steps, graph.carries, places).items():
        starting[first].append(tensor)
        ending[last].append(tensor)
    partners = {a.flat: b.flat for carry in graph.carries for a, b in permutations((carry.state, carry.update))}
    sizes: dict[str, list[Index]] = {"SLOT": [], "BUFFER": []}
    free: dict[_Kind, list[int]] = defaultdict(list)
    kinds: dict[Tensor, _Kind] = {}
    for number in range(len(executable.steps)):
        for tensor in starting[number]:
            kind = kinds[tensor] = _kind_of(tensor, partners.get(tensor))
            size, taken, vacant = _bytes(tensor), sizes[kind.space], free[kind]
            if not vacant:
                vacant.append(len(taken))
                taken.append(size)
            at = vacant.pop(_best_fit(vacant, taken, size))
            places[tensor], taken[at] = Place(kind.space, at), maximum(taken[at], size)
        for tensor in ending[number]:
            free[kinds[tensor]].append(places[tensor].at)
    return replace(executable, places=places, slot_bytes=tuple(sizes["SLOT"]))


class _Kind(NamedTuple):
    """Only tensors of one kind take turns in the same memory."""

    space: Literal["SLOT", "BUFFER"]
    exact_bytes: Index | None = None


def _kind_of(tensor: Tensor, partner: Tensor | None) -> _Kind:
    """A loop's state and its update are partners, which exchange their memory. So their slots must be equally large."""
    if is_late(tensor.size, partner.size if partner else 0):
        return _Kind("BUFFER")
    return _Kind("SLOT", _bytes(tensor) if partner else None)


def _bytes(tensor: Tensor) -> Index:
    return tensor.size * tensor.dtype.itemsize


def _lifetimes(
    steps: Sequence[Step], carries: Sequence[Carry], placed: Container[Tensor]
) -> dict[Tensor, tuple[int, int]]:
    """The first and last step during which each tensor that has no place yet must be kept."""
    uses: dict[Tensor, list[int]] = defaultdict(list)
    members: dict[ControlRegion, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for tensor in (*step.arguments, *(condition.flat for condition in conditions(step.region))):
            uses[tensor].append(number)
        for region in enclosing(step.region):
            members[region].append(number)
    for carry in carries:
        for tensor in (carry.state.flat, carry.update.flat):
            uses[tensor] = sorted([*uses[tensor], *members[carry.region][:1], *members[carry.region][-1:]])
    lifetimes = {}
    for tensor, numbers in uses.items():
        if numbers and tensor not in placed:
            first, last = numbers[0], numbers[-1]
            # A tensor that is used both inside and outside of a loop lives through all of the loop.
            loops = [members[region] for end in (first, last) for region in enclosing(steps[end].region)]
            crossed = [numbers, *(loop for loop in loops if first < loop[0] or loop[-1] < last)]
            lifetimes[tensor] = min(span[0] for span in crossed), max(span[-1] for span in crossed)
    return lifetimes


def _best_fit(free: list[int], sizes: list[Index], wanted: Index) -> int:
    """The position in `free` of the slot that must grow least. Ties go to the tightest, then to the one freed last."""

    def misfit(position: int) -> tuple[int, int]:
        spare = nominal(sizes[free[position]], LARGE_EXTENT) - nominal(wanted, LARGE_EXTENT)
        return max(-spare, 0), spare

    return min(range(len(free))[::-1][:SLOTS_COMPARED], key=misfit)

"""The schedules that a kernel may have, as plain dicts, and the steps from one to another."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from random import Random
from typing import NamedTuple, TypeAlias

from burnish.compiler.ir.index import nominal
from burnish.compiler.ir.program import Kernel
from burnish.compiler.schedule.decisions import Decision, following
from burnish.compiler.schedule.plans import make_plan
from burnish.records.record import Decisions
from burnish.target import Target

ScheduleKey: TypeAlias = frozenset[tuple[str, int]]

# A structural decision changes what the later ones mean: those of the whole kernel, or those of its own stage.
STRUCTURAL = ("winograd", "strassen", "tile_axes", "amx", "lanes", "pairing", "segment")
USUAL_SEGMENT = 256  # the length to try first, if the depth is not yet cut
KEEP_CHANCE = 0.15  # that a mutation of a structural decision keeps the later ones' values
# A mutation picks its decision by these odds, against 1 for any other.
CONTRACTION_ODDS = 3  # a contraction takes most of a kernel's time
SLOW_ODDS = 0.4  # for a decision that is slow to build

_MOST_CACHED = 20_000


class _Planned(NamedTuple):
    decisions: Mapping[str, Decision]
    weight_bytes: int


def key_of(schedule: Decisions) -> ScheduleKey:
    return frozenset(schedule.items())


def _of_stage(schedule: Decisions, stage: str) -> dict[str, int]:
    """The decisions of one stage. Those of the whole kernel have the stage ""."""
    return {name: value for name, value in schedule.items() if name.rpartition(".")[0] == stage}


def slow_parts(schedule: Decisions) -> set[ScheduleKey]:
    """The parts of a schedule that take long to build: the whole kernel's decisions, alone and with each map's."""
    stages = {name.rpartition(".")[0] for name in schedule if _is_slow_to_build(name)}
    return {key_of(_of_stage(schedule, "") | _of_stage(schedule, stage)) for stage in stages}


def _is_slow_to_build(name: str) -> bool:
    """A decision of the whole kernel changes all its stages, and a map may be one of Winograd's long transforms."""
    return "." not in name or name.startswith("map")


def _mutation_odds(name: str) -> float:
    return SLOW_ODDS if _is_slow_to_build(name) else CONTRACTION_ODDS if name.startswith("contraction") else 1


class Space:
    """The legal schedules of one kernel. Which values a decision may take depends on the decisions before it."""

    def __init__(self, kernel: Kernel, target: Target, scramble: int | None = None) -> None:
        """If `scramble` is a seed, each default is a random option. Benchmarks use that to test a search alone."""
        self._kernel, self._target, self._scramble = kernel, target, scramble
        self._known: dict[ScheduleKey, _Planned] = {}
        self.default = self.complete({})

    def complete(self, wanted: Decisions) -> dict[str, int]:
        """The legal schedule nearest to `wanted`, with defaults for the decisions that it leaves out."""
        return {name: decision.value for name, decision in self._decisions(wanted).items()}

    def options(self, schedule: Decisions) -> dict[str, tuple[int, ...]]:
        """For each decision, the values that are legal after the earlier ones."""
        return {name: decision.options for name, decision in self._decisions(schedule).items()}

    def changes(self, schedule: Decisions) -> dict[str, int]:
        """Return the decisions that differ from their defaults.

        Searches edit these and complete the result, so that the other defaults adapt to an edit.
        """
        decisions = self._decisions(schedule).items()
        return {
            name: each.value
            for name, each in decisions
            if each.value != self._default(name, each.default, each.options)
        }

    def growth(self, schedule: Decisions) -> int:
        """The bytes by which the schedule's algorithm makes one call's weights larger than the default's does."""
        return self.weight_bytes(schedule) - self.weight_bytes(self.default)

    def weight_bytes(self, schedule: Decisions) -> int:
        return self._planned(schedule).weight_bytes

    def edit(self, schedule: Decisions, name: str, value: int) -> dict[str, int]:
        """Change one decision. If it is structural, those that depend on it take their new defaults."""
        changes = self.changes(schedule)
        stage, dot, own_name = name.rpartition(".")
        if own_name in STRUCTURAL:
            earlier = set(takewhile(name.__ne__, self._decisions(schedule)))
            changes = {n: v for n, v in changes.items() if n in earlier or not n.startswith(stage + dot)}
        return self.complete(changes | {name: value})

    def flips(self, schedule: Decisions) -> Iterator[dict[str, int]]:
        """Yield each schedule that has another value for one structural decision. A segment is turned on or off."""
        for name, decision in self._decisions(schedule).items():
            own_name = name.rpartition(".")[2]
            if own_name == "segment":
                nearest = min(decision.options[1:], key=lambda length: abs(length - USUAL_SEGMENT))
                yield self.edit(schedule, name, 0 if decision.value else nearest)
            elif own_name in STRUCTURAL:
                yield from (self.edit(schedule, name, value) for value in decision.options if value != decision.value)

    def random(self, random: Random) -> dict[str, int]:
        return make_plan(self._kernel, self._target, lambda _name, _default, options: random.choice(options)).values

    def neighbours(self, schedule: Decisions) -> Iterator[dict[str, int]]:
        """Yield each schedule that has one decision moved to the next option up or down."""
        for name, decision in self._decisions(schedule).items():
            place = decision.options.index(decision.value)
            for value in decision.options[max(place - 1, 0) : place + 2]:
                if value != decision.value:
                    yield self.edit(schedule, name, value)

    def mutate(self, schedule: Decisions, random: Random) -> dict[str, int]:
        """Change one decision at random, more often to a near value than to a far one."""
        if not (decisions := self._decisions(schedule)):
            return {}
        ((name, decision),) = random.choices(list(decisions.items()), list(map(_mutation_odds, decisions)))
        place = decision.options.index(decision.value)
        odds = [1 / abs(other - place) if other != place else 0 for other in range(len(decision.options))]
        (value,) = random.choices(decision.options, odds)
        if random.random() < KEEP_CHANCE:
            return self.complete(self.changes(schedule) | {name: value})
        return self.edit(schedule, name, value)

    def cross(self, first: Decisions, second: Decisions, random: Random) -> dict[str, int]:
        """Take each decision from one of the two parents at random."""
        parents = self.changes(first), self.changes(second)
        picked = ((name, random.choice(parents)) for name in parents[0] | parents[1])
        return self.complete({name: parent[name] for name, parent in picked if name in parent})

    def splice(self, parents: Sequence[Decisions], random: Random) -> dict[str, int]:
        """Take each stage's decisions whole from a parent at random, among those that have the first one's stages.

        Code is cached by the stage, so the result needs only to be linked, and the gains of its stages add up.
        """
        first = _of_stage(parents[0], "")
        alike = [parent for parent in parents if _of_stage(parent, "") == first]
        spliced = dict(first)
        for stage in dict.fromkeys(name.rpartition(".")[0] for name in parents[0]):
            spliced |= _of_stage(random.choice(alike), stage)
        return self.complete(spliced)

    def _default(self, name: str, default: int, options: tuple[int, ...]) -> int:
        return default if self._scramble is None else Random(f"{self._scramble} {name} {options}").choice(options)

    def _decisions(self, wanted: Decisions) -> Mapping[str, Decision]:
        return self._planned(wanted).decisions

    def _planned(self, wanted: Decisions) -> _Planned:
        """Plan the legal schedule nearest to `wanted`. The result is cached."""
        key = key_of(wanted)
        if key not in self._known:
            if len(self._known) > _MOST_CACHED:
                self._known.clear()
            follow_wanted = following(wanted)

            def pick(name: str, default: int, options: tuple[int, ...]) -> int:
                return follow_wanted(name, self._default(name, default, options), options)

            plan = make_plan(self._kernel, self._target, pick)
            weights = {tensor for stage in plan.stages for tensor in stage.inputs if tensor.role == "constant"}
            size = sum(nominal(tensor.size) * tensor.dtype.itemsize for tensor in weights)
            self._known[key] = self._known[key_of(plan.values)] = _Planned(plan.decisions, size)
        return self._known[key]

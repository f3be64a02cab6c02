"""Measures each region of a back end against native code, within the whole model, and keeps the faster.

Two builds are timed side by side: one with every region, and one with none. If some regions win and others lose, a
third build with only the winners must then beat both, because each new border between back ends can prevent a fusion.
"""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import TypeAlias

from burnish.backends.partition import Part, Veto
from burnish.compiler.assemble.sharing import Scheduler
from burnish.compiler.ir.graph import Origin
from burnish.compiler.ir.program import Call, Program
from burnish.errors import OptionError
from burnish.measuring.timed_model import TimedModel
from burnish.records.record import Record, Work
from burnish.records.regions import describe_part, region_choice
from burnish.target import Target
from burnish.tuning.validation.benchmark import ModelBenchmark, Times, Timings

Shares: TypeAlias = Mapping[str, float]  # the share of each kernel's or region's time that is counted, by name


@dataclass(frozen=True, slots=True)
class RegionChoice:
    """Whether a region runs on its back end or as native code, and the times that decided it.

    The times include what either build fuses with the region, and the other regions that do equal work.
    """

    backend: str
    operators: tuple[str, ...]
    work: Work
    count: int
    seconds: float
    native_seconds: float
    is_native: bool

    def record(self, target: Target) -> Record:
        return region_choice(self.work, target, self.seconds, self.native_seconds, is_native=self.is_native)


class BackendChooser:
    """Chooses between its back end and native code for each region of a model."""

    def __init__(self, plan: Callable[[Veto], Program]) -> None:
        """`plan` must always start from the same imported graph: steps are matched by their nodes."""
        self._plan = plan
        self.parts: dict[Work, list[Part]] = defaultdict(list)
        self._with_backends = plan(self._record_part)
        self.native = self._without(self.parts)

    def _record_part(self, part: Part) -> str:
        """A veto that refuses nothing, and only collects the parts that it is asked about."""
        self.parts[describe_part(part)].append(part)
        return ""

    def _without(self, works: Collection[Work]) -> Program:
        return self._plan(lambda part: "it is being measured" if describe_part(part) in works else "")

    def prepare(self, benchmark: ModelBenchmark, scheduler: Scheduler) -> float:
        """Build and check the model with every region, so a broken back end fails early. Return a run's seconds."""
        if not benchmark.has_inputs:
            raise OptionError(f"no back end can be chosen by timing: a trial run failed ({benchmark.failure})")
        self._benchmark, self._model = benchmark, benchmark.build(self._with_backends, scheduler)
        start = time.monotonic()
        self._error, self._is_right = benchmark.check(self._model)
        return time.monotonic() - start

    def choose(self, scheduler: Scheduler, timing_s: float) -> list[RegionChoice]:
        """Time the builds, and return a choice for each distinct region."""
        benchmark, everything = self._benchmark, set(self.parts)
        models = [self._model, benchmark.build(self.native, scheduler)]
        timings = benchmark.time_models(models, time.monotonic() + timing_s)
        times = {work: _seconds(timings, shares) for work, shares in self._corresponding_steps(models).items()}
        losers = {work for work, (own, native) in times.items() if native <= own}
        if not self._is_right:
            cause = f"on its back ends the model differs from native code by {self._error:.1e}"
            warnings.warn(f"{cause}, so native code runs all of it", stacklevel=4)
            losers = everything
        else:
            candidates = [set(), everything]  # for each build, the regions that it runs as native code
            if losers not in candidates:
                mixed = benchmark.build(self._without(losers), scheduler)
                _, is_right = benchmark.check(mixed)
                if is_right:
                    candidates.append(losers)
                    timings = benchmark.time_models([*models, mixed], time.monotonic() + timing_s)
            totals = _seconds(timings, [dict.fromkeys(each, 1) for each in timings[0][0]])
            losers = candidates[totals.index(min(totals))]
        return [_choice(work, parts, times[work], work in losers) for work, parts in self.parts.items()]

    def _corresponding_steps(self, models: Sequence[TimedModel]) -> dict[Work, list[Shares]]:
        """For each region, find the steps of either build that do its work.

        The builds fuse differently, so a region is widened to all the nodes that share a step with it, directly or not.
        A kernel's time is divided equally among its calls.
        """
        sides = [_steps(*pair) for pair in zip((self._with_backends, self.native), models, strict=True)]
        nodes = {work: [origin for part in parts for origin in part.origins] for work, parts in self.parts.items()}
        region_links = [(work, *origins) for work, origins in nodes.items()]
        step_links = [origins for side in sides for _, origins in side]
        representatives = _components([*region_links, *step_links])
        shares: dict[Hashable, list[dict[str, float]]] = defaultdict(lambda: [defaultdict(float) for _ in sides])
        for number, side in enumerate(sides):
            calls = Counter(name for name, _ in side)
            for name, origins in side:
                if origins:
                    shares[representatives[origins[0]]][number][name] += 1 / calls[name]
        return {work: list(shares[representatives[work]]) for work in self.parts}


def _choice(work: Work, parts: Sequence[Part], times: Sequence[float], is_native: bool) -> RegionChoice:
    operators = tuple(node.op_type for node in parts[0].nodes)
    return RegionChoice(parts[0].backend.name, operators, work, len(parts), times[0], times[1], is_native)


def _steps(program: Program, model: TimedModel) -> list[tuple[str, list[Origin]]]:
    """Return each step's name in the timings, with the model's nodes that it runs."""
    names: dict[object, str] = {kernel: kernel.name(number) for number, kernel in enumerate(program.kernels)}
    names.update(model.regions.items())
    return [
        (names[step.kernel if isinstance(step, Call) else step], [origin.outermost for origin in step.origins])
        for step in program.steps
    ]


def _components(links: Iterable[Sequence[Hashable]]) -> dict[Hashable, Hashable]:
    """Find connected components: map each member of `links` to the representative of its component."""
    groups: dict[Hashable, list[Hashable]] = {}
    for link in filter(None, links):
        own = {id(group): group for group in (groups.setdefault(member, [member]) for member in link)}
        *others, largest = sorted(own.values(), key=len)
        for group in others:
            largest += group
            groups.update(dict.fromkeys(group, largest))
    return {member: group[0] for member, group in groups.items()}


def _seconds(timings: Timings, shares: Sequence[Shares]) -> tuple[float, ...]:
    """Return each build's time for its `shares`, as a geometric mean over the input sizes.

    Each is derived from its ratio to the first build within a turn, since drift disturbs ratios less than times.
    """

    def total(times: Times, own: Shares) -> float:
        return max(sum(times[name] * share for name, share in own.items()), 1e-9)

    totals = [[list(map(total, turn, shares)) for turn in turns] for turns in timings]
    first = geometric_mean(median(turn[0] for turn in turns) for turns in totals)
    return tuple(
        first * geometric_mean(median(turn[n] / turn[0] for turn in turns) for turns in totals)
        for n in range(len(shares))
    )

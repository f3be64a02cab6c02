"""The last word: the tuned model is checked and timed as a whole, against the untuned one."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from burnish.backends import native
from burnish.comparison.accuracy import random_inputs, relative_error
from burnish.errors import RunError
from burnish.ir.program import Kernel, Program
from burnish.ir.scalars import HALVES, Array
from burnish.measuring.bench import rounds_floats
from burnish.measuring.model import TimedModel
from burnish.measuring.workload import representative_sizes
from burnish.records.record import Decisions
from burnish.schedule.decisions import following
from burnish.schedule.plans import Plan, make_plan
from burnish.target import Target

TOLERANCE = 1e-4
COARSE_TOLERANCE = 0.1  # where values are rounded to integers or half floats, which magnifies any difference
LONGEST_RUN_S = 0.25  # after a size that takes longer, larger ones are left out
FEWEST_PAIRS, MOST_PAIRS = 3, 1000
SETTLE_S = 0.0003  # for the other session's threads to fall asleep


@dataclass(frozen=True, slots=True)
class Verdict:
    error: float
    is_right: bool
    untuned_seconds: float = math.nan
    speedup: float = 1.0  # without the losers
    losers: frozenset[str] = frozenset()  # kernels that won on their own, and do not in the model


class Judge:
    """Builds the untuned model at once, which tells how much time the verdict will need."""

    def __init__(self, program: Program, target: Target) -> None:
        start = time.monotonic()
        self._program, self._target = program, target
        self._untuned = self._build({})
        self.build_s = time.monotonic() - start
        self._cases: list[tuple[dict[str, Array], list[Array]]] = []
        self.pair_s = 0.0
        for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in representative_sizes(program.graph)):
            feeds, start = (
                random_inputs(self._untuned.model, {symbol.name: size for symbol, size in sizes}),
                time.monotonic(),
            )
            try:
                self._cases.append((feeds, self._untuned.session.run(None, feeds)))
            except RunError:
                continue
            self.pair_s += 4 * (run_s := time.monotonic() - start)
            if run_s > LONGEST_RUN_S:
                break

    @property
    def has_inputs(self) -> bool:
        """False if made-up inputs do not suit the model."""
        return bool(self._cases)

    def _build(self, schedules: Mapping[Kernel, Decisions]) -> TimedModel:
        def scheduler(kernel: Kernel, target: Target) -> Plan:
            return make_plan(kernel, target, following(schedules.get(kernel, {})))

        return TimedModel(native.build(self._program, self._target, scheduler, "model", None), self._target.threads)

    def judge(self, schedules: Mapping[Kernel, Decisions], race_s: float, deadline: float) -> Verdict:
        tuned = self._build(schedules)
        pairs = [pair for feeds, want in self._cases for pair in zip(tuned.session.run(None, feeds), want, strict=True)]
        floats = [(got, want) for got, want in pairs if want.dtype.kind not in "iub"]
        error = max((relative_error(*pair) for pair in floats), default=0.0)
        # An integer output may be a rank among near ties, so only gross differences count.
        differing = max(
            (float((got != want).mean()) for got, want in pairs if want.size and want.dtype.kind in "iub"), default=0.0
        )
        kernels = self._program.kernels
        is_coarse = any(rounds_floats(k) or _has_half_floats(k) for k in kernels)
        if error > (COARSE_TOLERANCE if is_coarse else TOLERANCE) or differing > COARSE_TOLERANCE:
            return Verdict(max(error, differing), is_right=False)
        timings = self._race(tuned, min(time.monotonic() + race_s, deadline))

        def speedup(names: Sequence[str], reverted: frozenset[str] = frozenset()) -> float:
            return geometric_mean(
                median(
                    (sum(before[n] for n in names) or 1)
                    / (sum((before if n in reverted else after)[n] for n in names) or 1)
                    for before, after in turns
                )
                for turns in timings
            )

        names = [kernel.name(number) for number, kernel in enumerate(kernels)]
        losers = frozenset(
            n for n, kernel in zip(names, kernels, strict=True) if kernel in schedules and speedup([n]) < 1
        )
        seconds = geometric_mean(median(sum(before.values()) or 1e-9 for before, _ in turns) for turns in timings)
        return Verdict(error, True, seconds, speedup(names, losers), losers)

    def _race(self, tuned: TimedModel, deadline: float) -> list[list[list[dict[str, float]]]]:
        """For each set of inputs and each turn, the kernels' times in the untuned and in the tuned model."""

        def turn(model: TimedModel, feeds: Mapping[str, Array]) -> dict[str, float]:
            time.sleep(SETTLE_S)
            model.run(feeds)  # the other has had the caches
            return model.run(feeds)

        timings: list[list[list[dict[str, float]]]] = [[] for _ in self._cases]
        for number in range(MOST_PAIRS):
            if number >= FEWEST_PAIRS and time.monotonic() + self.pair_s > deadline:
                break
            order = 1 if number % 2 else -1
            for (feeds, _), turns in zip(self._cases, timings, strict=True):
                turns.append([turn(model, feeds) for model in (self._untuned, tuned)[::order]][::order])
        return timings


def _has_half_floats(kernel: Kernel) -> bool:
    return any(tensor.dtype in HALVES for tensor in kernel.parameters)

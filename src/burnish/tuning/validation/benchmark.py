"""Checks builds of one model against its untuned build, and times them side by side, on random or given inputs."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import TypeAlias

from numpy.typing import ArrayLike

from burnish.compiler.assemble.sharing import Scheduler
from burnish.compiler.ir.program import Kernel, Program
from burnish.compiler.ir.scalars import HALVES, Array
from burnish.compiler.linking.bundle import Bundle
from burnish.compiler.pipeline import build_library
from burnish.compiler.schedule.plans import default_plan
from burnish.errors import BadValueError, CancelledError, RunError
from burnish.measuring.activity import Activity, depends_on_data, estimate_activity
from burnish.measuring.kernel_fixture import rounds_floats
from burnish.measuring.peers.accuracy import random_inputs, relative_error
from burnish.measuring.probes import observe_activities, with_fixed_noise
from burnish.measuring.regimes import Regime, decoder_regimes
from burnish.measuring.sizes import representative_sizes
from burnish.measuring.time_limit import TimeLimit
from burnish.measuring.timed_model import TimedModel
from burnish.measuring.workload import call_costs
from burnish.records.describe import describe
from burnish.runtime.session import input_arrays
from burnish.target import Target

TOLERANCE = 1e-4
COARSE_TOLERANCE = 0.1  # where values are rounded to integers or half floats, which magnifies any difference
LONGEST_RUN_S = 0.25  # once one input size takes longer than this, the larger sizes are left out
MOST_FLOP, MOST_KERNEL_BYTES = 2e11, 1e9  # a size beyond these is left out too, if a smaller one works
PATIENCE_S = 10  # for a run whose work depends on made-up data, since a Loop may never end on that
FEWEST_TURNS, MOST_TURNS = 4, 1000
PLACEMENTS = 4  # the blocks of turns that validate a model, each with the models in new memory
LARGEST_CACHED_BYTES = 64 << 20  # of a library that a last-level cache may hold much of
SETTLE_S = 0.0003  # the pause before each timing, in which the previous session's threads fall asleep
BACKEND_SETTLE_S = 0.02  # the pause if a back end runs too: OpenMP's threads spin for some milliseconds

Times: TypeAlias = Mapping[str, float]  # the seconds of each kernel and region in one run, by name
Turn: TypeAlias = Sequence[Times]  # one run of each model
Timings: TypeAlias = Sequence[Sequence[Turn]]  # the turns for each set of inputs


class ModelBenchmark:
    """Holds the untuned model, inputs of several sizes, and the untuned model's results on them.

    Building and running it also shows how long the tuned model will take: `compile_s`, `link_s` and `turn_s`.
    """

    def __init__(
        self,
        program: Program,
        target: Target,
        make_timed_model: Callable[[Bundle, int], TimedModel] = TimedModel,
        given: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """`make_timed_model` wraps each build, and so decides whether it runs here or on a device.

        `given` are real inputs, which take the place of the random ones. So do a language model's two regimes.
        """
        self.program, self.target, self._make_timed_model = program, target, make_timed_model
        self._settle_s = SETTLE_S
        start = time.monotonic()
        self.untuned = self.build(program, default_plan)
        self.compile_s = time.monotonic() - start - self.link_s
        self.profiles: list[Times] = []  # of the untuned model, on each set of inputs
        self._cases: list[tuple[Regime, list[Array]]] = []
        self.turn_s = 0.0
        self.failure = ""  # why the untuned model last failed to run
        if given is None:
            self.regimes = decoder_regimes(program, self.untuned.model, self.untuned.session)
        else:
            inputs = {info.name: info for info in self.untuned.model.inputs}
            self.regimes = [Regime(dict(zip(inputs, input_arrays(given, inputs), strict=True)))]
        for regime in self.regimes:
            self._add_case(regime, None)
        if not self.regimes:
            self._add_random_cases()

    def _add_random_cases(self) -> None:
        for feeds in self._random_feeds():
            try:
                if self._add_case(Regime(feeds), self._time_limit()) > LONGEST_RUN_S:
                    return
            except CancelledError:
                self.failure = f"it had not ended after {PATIENCE_S:g} s on made-up inputs"
                return
            except RunError as error:
                self.failure = str(error)

    def _random_feeds(self) -> Iterator[dict[str, Array]]:
        graph = self.program.graph
        samples = {tuple((s.name, sizes[s]) for s in graph.symbols): sizes for sizes in representative_sizes(graph)}
        for dimensions, sizes in samples.items():
            if self._cases and _is_huge(estimate_activity(self.program, sizes)):
                return
            yield random_inputs(self.untuned.model, dict(dimensions))

    def _add_case(self, regime: Regime, limit: TimeLimit | None) -> float:
        """Run the untuned model, keep its results, and return the seconds that it took."""
        self._cases.append((regime, self.untuned.session.run(None, regime.feeds, limit)))
        start = time.monotonic()
        self.profiles.append(self.untuned.run_warm(regime))
        run_s = (time.monotonic() - start) / 2
        self.turn_s += 4 * run_s  # a turn runs two models, each once to warm up and once to be timed
        return run_s

    def _time_limit(self) -> TimeLimit | None:
        return TimeLimit(PATIENCE_S + self.turn_s) if depends_on_data(self.program.graph) else None

    @property
    def has_inputs(self) -> bool:
        """False if the untuned model failed at every size; `failure` then says why."""
        return bool(self._cases)

    @property
    def blocks_per_copy(self) -> int:
        """Large weights move less often. That takes long, and their speed varies less, since no cache holds them."""
        return 1 if self.untuned.library_bytes <= LARGEST_CACHED_BYTES else PLACEMENTS // 2

    def build(self, program: Program, scheduler: Scheduler) -> TimedModel:
        if program.graph.externals:
            self._settle_s = BACKEND_SETTLE_S
        bundle = build_library(with_fixed_noise(program), self.target, scheduler, "model", None)
        start = time.monotonic()
        model = self._make_timed_model(bundle, self.target.threads)
        self.link_s = time.monotonic() - start
        return model

    def observe(self) -> list[Activity]:
        """Find how often each kernel runs in each of the `regimes`, and at which sizes."""
        return observe_activities(self.program, self.regimes, lambda probed: self.build(probed, default_plan).session)

    def check(self, model: TimedModel) -> tuple[float, bool]:
        """Return the model's error relative to the untuned model, and whether that is acceptable."""
        pairs: list[tuple[Array, Array]] = []
        for regime, wanted in self._cases:
            try:
                pairs += zip(model.session.run(None, regime.feeds, self._time_limit()), wanted, strict=True)
            except (BadValueError, CancelledError):  # Other results have led to other sizes, or to an endless loop.
                return math.inf, False
        if any(got.shape != want.shape for got, want in pairs):
            return math.inf, False
        floats = [(got, want) for got, want in pairs if want.dtype.kind not in "iub"]
        error = max((relative_error(*pair) for pair in floats), default=0.0)
        # An integer output may be an argmax among near ties, so a few of its elements may differ.
        differing = max(
            (float((got != want).mean()) for got, want in pairs if want.size and want.dtype.kind in "iub"), default=0.0
        )
        is_coarse = any(rounds_floats(k) or _has_half_floats(k) for k in self.program.kernels)
        tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCE
        if error > tolerance or differing > COARSE_TOLERANCE:
            return max(error, differing), False
        return error, True

    def time_models(self, models: Sequence[TimedModel], deadline: float, placements: int = 1) -> Timings:
        """Run the models in turns until the deadline, not counting moves. The order rotates, to favour none.

        The turns come in as many equal blocks as there are `placements`, and the models move to new memory in between.
        """

        def times(model: TimedModel, regime: Regime) -> Times:
            time.sleep(self._settle_s)
            return model.run_warm(regime)

        numbers = count()

        def take_turn() -> list[Turn]:
            """Return a turn for each set of inputs."""
            first = next(numbers)
            order = [(first + n) % len(models) for n in range(len(models))]
            turns = [{n: times(models[n], regime) for n in order} for regime, _ in self._cases]
            return [[turn[n] for n in range(len(models))] for turn in turns]

        blocks: list[list[list[Turn]]] = []
        block_s = (deadline - time.monotonic()) / placements
        for number in range(placements):
            for model in models if blocks else ():
                if number % self.blocks_per_copy == 0:
                    model.move()
                else:
                    model.reopen()
            start, block = time.monotonic(), [take_turn()]
            while len(block) < min(map(len, blocks), default=MOST_TURNS // placements):
                has_time = (time.monotonic() - start) * (len(block) + 1) / len(block) <= block_s
                if len(block) * placements >= FEWEST_TURNS and not has_time:
                    break
                block.append(take_turn())
            blocks.append(block)
        return list(zip(*(turns for block in blocks for turns in block[: len(blocks[-1])]), strict=True))


def kernel_names(program: Program) -> dict[str, list[str]]:
    """For each `Work.text`, the names that its kernels have in the timings."""
    names = defaultdict(list)
    for number, kernel in enumerate(program.kernels):
        names[describe(kernel).text].append(kernel.name(number))
    return names


def _is_huge(activity: Activity) -> bool:
    costs = call_costs(activity)
    flop = sum(each.times * cost.flop for each, cost in zip(activity, costs, strict=True))
    return flop > MOST_FLOP or any(cost.other_bytes > MOST_KERNEL_BYTES for cost in costs)


def _has_half_floats(kernel: Kernel) -> bool:
    return any(tensor.dtype in HALVES for tensor in kernel.parameters)

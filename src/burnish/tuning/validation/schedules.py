"""Validates tuned schedules: the tuned model is checked and timed as a whole, against the untuned one."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from burnish.compiler.ir.program import Kernel
from burnish.compiler.schedule.plans import Plan, default_plan
from burnish.records.describe import describe
from burnish.tuning.validation.benchmark import PLACEMENTS, ModelBenchmark, Times, Timings, kernel_names
from burnish.tuning.validation.interval import prediction_interval
from burnish.tuning.weights import SIZE_PRICE

PROVEN_LOSS = 0.98  # a schedule that an earlier run has validated is reverted only below this speed-up


@dataclass(frozen=True, slots=True)
class ModelValidation:
    error: float
    speedup: float | None  # with the losers reverted; None if the results are wrong, or were not timed
    is_kept: bool
    losers: Collection[str]  # the `Work.text` of each kernel that goes back to its default schedule
    library_bytes: int  # with the losers reverted
    interval: tuple[float, float] | None = None  # in which later measurements of `speedup` should fall
    by_inputs: Sequence[float] = ()  # the speed-up on each of the benchmark's sets of inputs


def validate_schedules(
    benchmark: ModelBenchmark,
    plans: Mapping[Kernel, Plan],
    proven: Collection[str],
    timing_s: float | None,
    deadline: float,
) -> ModelValidation:
    """Build the model with `plans` in place of the defaults, and decide which of them to keep.

    `proven` holds the `Work.text` of the plans that an earlier run has validated. If `timing_s` is None, the model is
    checked but not timed.
    """
    tuned = benchmark.build(benchmark.program, lambda kernel, target: plans.get(kernel) or default_plan(kernel, target))
    untuned, names = benchmark.untuned, kernel_names(benchmark.program)
    works = {work: names[work] for work in (describe(kernel).text for kernel in plans)}
    error, is_right = benchmark.check(tuned)
    if not is_right:
        return ModelValidation(error, None, False, works, untuned.library_bytes)
    if timing_s is None:
        return ModelValidation(error, None, True, (), tuned.library_bytes)
    timings = benchmark.time_models([untuned, tuned], min(time.monotonic() + timing_s, deadline), PLACEMENTS)
    growth = {work: sum(tuned.weight_bytes[n] - untuned.weight_bytes[n] for n in own) for work, own in works.items()}

    def loses(work: str, timings: Timings) -> bool:
        """Whether the work's plan fails to win, once the price of its larger weights is added to its time."""
        price = SIZE_PRICE * max(growth[work], 0) / untuned.library_bytes  # as a share of the model's time
        return _speedup(timings, works[work], price=price) < (PROVEN_LOSS if work in proven else 1)

    def held_out_speedups(start: int, stop: int) -> list[float]:
        """The whole model's speed-up in these turns, on each set of inputs, without the losers of the other turns."""
        others = [[*turns[:start], *turns[stop:]] for turns in timings]
        reverted = {name for work, own in works.items() if loses(work, others) for name in own}
        return [_speedup([turns[start:stop]], turns[0][0].keys(), reverted) for turns in timings]

    # Cross-validation: each block of turns is measured with the kernels that the other blocks would revert, to avoid
    # selection bias. Otherwise noise alone would show a gain.
    count = len(timings[0])
    length = max(count // PLACEMENTS, 1)
    by_inputs = list(zip(*(held_out_speedups(start, start + length) for start in range(0, count, length)), strict=True))
    speedups = list(map(geometric_mean, by_inputs))
    speedup = geometric_mean(speedups)
    lows, highs = zip(*map(prediction_interval, by_inputs), strict=True)
    interval = min(lows), max(highs)
    if speedup <= (PROVEN_LOSS if proven else 1):
        return ModelValidation(error, speedup, False, works, untuned.library_bytes, interval, speedups)
    losers = [work for work in works if loses(work, timings)]
    size = (
        untuned.library_bytes
        if len(losers) == len(works)
        else tuned.library_bytes - sum(map(growth.__getitem__, losers))
    )
    return ModelValidation(error, speedup, True, losers, size, interval, speedups)


def _speedup(timings: Timings, names: Collection[str], reverted: Collection[str] = (), price: float = 0) -> float:
    """Return the tuned model's speed-up over the kernels `names`. Those in `reverted` count at their untuned time.

    `price` is a share of the whole untuned run, which is added to the tuned time.
    """

    def ratio(untuned: Times, tuned: Times) -> float:
        before = sum(untuned[name] for name in names)
        after = sum(untuned[name] if name in reverted else tuned[name] for name in names)
        after += price and price * sum(untuned.values())
        return max(before, 1e-12) / max(after, 1e-12)  # a kernel in a branch may not have run

    return geometric_mean(median(ratio(*turn) for turn in turns) for turns in timings)

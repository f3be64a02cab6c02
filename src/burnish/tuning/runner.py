"""Checks and times candidates, in one process of its own: a crash or a hang costs one candidate."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import lru_cache
from statistics import geometric_mean, median
from typing import Self

from burnish.errors import BuildError, LibraryError, RunError
from burnish.measuring.artifact import Artifact
from burnish.measuring.bench import Bench
from burnish.measuring.harness import Bound, Harness, Loaded
from burnish.measuring.roofline import Roofline, measure_roofline
from burnish.measuring.workload import Workload
from burnish.tuning.jobs import RunJob, RunResult
from burnish.tuning.limits import check_seconds
from burnish.tuning.workers import Workers

SHORTEST_TURN_S = 2e-4  # a quicker kernel runs several times in one turn
KEPT_BENCH_BYTES = 2 << 30

# After so many pairs of turns, a candidate that has less than this speed-up is dropped.
_HURDLES, _THOROUGH_HURDLES = {1: 0.5, 3: 0.9, 6: 0.97, 10: 0.995}, {10: 0.98, 20: 0.995, 40: 1}
_PAIRS, _SECONDS = 14, 0.15
_THOROUGH_PAIRS, _THOROUGH_SECONDS = 100, 0.25
_FEWEST_PAIRS, _FEWEST_THOROUGH_PAIRS = 3, 8

_benches: OrderedDict[Workload, list[Bench]] = OrderedDict()  # least recently used first
_harness = lru_cache(maxsize=2)(Harness)


def run_candidate(job: RunJob) -> RunResult:
    """Do a run job, in this process. A free dimension's sizes count alike: the figures are geometric means."""
    try:
        candidate, rival = Loaded(job.candidate), Loaded(job.rival)
        benches = _benches_for(job.workload, job.reference)
        pairs = [(bench.bind(candidate), bench.bind(rival)) for bench in benches]
        for bench, (bound, _) in zip(benches, pairs, strict=True):
            if mistake := bench.mistake(bound):
                return RunResult(failure="wrong answer", message=mistake)
        benches[0].harness.warm()
        return _duel(pairs, job.thorough)
    except (LibraryError, BuildError) as error:
        return RunResult(failure="load", message=str(error))
    except RunError as error:
        return RunResult(failure="run", message=str(error))


def _benches_for(workload: Workload, reference: Artifact) -> list[Bench]:
    if workload not in _benches:
        harness, loaded = _harness(workload.target.threads, workload.cycle_bytes), Loaded(reference)
        _benches[workload] = [Bench(workload.kernel, sizes, harness, loaded) for sizes in workload.sizes]
    _benches.move_to_end(workload)
    while len(_benches) > 1 and sum(each.bytes for group in _benches.values() for each in group) > KEPT_BENCH_BYTES:
        _benches.popitem(last=False)
    return _benches[workload]


def _duel(pairs: Sequence[tuple[Bound, Bound]], thorough: bool) -> RunResult:
    """Turns alternate, and only their ratios are compared, since the machine's speed drifts by more than the gains."""
    runs = [int(SHORTEST_TURN_S / rival.run()[0]) + 1 for _, rival in pairs]
    turns: list[list[tuple[float, float]]] = [[] for _ in pairs]
    fewest, most = (_FEWEST_THOROUGH_PAIRS, _THOROUGH_PAIRS) if thorough else (_FEWEST_PAIRS, _PAIRS)
    deadline = time.perf_counter() + (_THOROUGH_SECONDS if thorough else _SECONDS)
    for number in range(1, most + 1):
        order = 1 if number % 2 else -1
        for pair, count, own in zip(pairs, runs, turns, strict=True):
            ours, theirs = [median(bound.run(count)) for bound in pair[::order]][::order]
            own.append((ours, theirs))
        speedup = geometric_mean(median(theirs / ours for ours, theirs in own) for own in turns)
        is_beaten = speedup < (_THOROUGH_HURDLES if thorough else _HURDLES).get(number, 0)
        if is_beaten or (number >= fewest and time.perf_counter() > deadline):
            break
    return RunResult(geometric_mean(median(ours for ours, _ in own) for own in turns), speedup)


def _roofline(workload: Workload) -> Roofline | None:
    return measure_roofline(_harness(workload.target.threads, workload.cycle_bytes), workload.target)


class LocalRunner:
    def __init__(self, timeout: float = 30) -> None:
        """`timeout` is in seconds, for each candidate."""
        self._workers = Workers(1, check_seconds("timeout", timeout), __name__)

    def run(self, job: RunJob) -> Future[RunResult]:
        return self._workers.submit(_lost, run_candidate, job)

    def roofline(self, workload: Workload) -> Future[Roofline | None]:
        return self._workers.submit(lambda *_: None, _roofline, workload)

    def close(self) -> None:
        """End the worker. It starts again if there is more to run."""
        self._workers.close()

    def __enter__(self) -> Self:
        self._workers.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _lost(timed_out: bool, message: str) -> RunResult:
    return RunResult(failure="run timeout" if timed_out else "run", message=message)

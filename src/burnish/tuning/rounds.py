"""One round of a task: build the candidates, time them against the best so far, and confirm a winner.

A round is written as a generator that yields the futures it waits for, so one thread can drive many rounds.
"""

import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from statistics import median
from typing import Any, TypeAlias, TypeVar

from burnish.errors import BurnishError
from burnish.measuring.artifact import Artifact
from burnish.records.record import Decisions, Record
from burnish.tuning.search.space import ScheduleKey, key_of
from burnish.tuning.tasks import Round, Task
from burnish.tuning.workers.jobs import Builder, BuildJob, BuildResult, RunJob, Runner, RunResult

T = TypeVar("T")
R = TypeVar("R", BuildResult, RunResult)
Waiting: TypeAlias = Generator[Sequence[Future[Any]], None, T]  # yields the futures that it needs done

RETIMED_PER_ROUND = 2  # at most this many candidates get a second, longer timing
APPARENT_GAIN = 1.01  # the speed-up over the best schedule that earns it
LEAST_GAIN = 1.005  # the speed-up that a candidate then needs to replace the best schedule


class RoundInFlight:
    """A round that has started. It times nothing until all is built, so a local runner has the cores to itself."""

    def __init__(
        self,
        task: Task,
        schedules: Sequence[Decisions],
        builder: Builder,
        runner: Runner,
        kept: dict[ScheduleKey, Artifact],
    ) -> None:
        """Submit the builds. `kept` caches the default and best schedules' artifacts between rounds."""
        self.task, self._builder, self._runner, self._kept = task, builder, runner, kept
        self._start, self._speedup = time.monotonic(), task.speedup
        self._built_at: float | None = None
        self._trials: dict[ScheduleKey, Record] = {}
        self._timed: list[tuple[Decisions, Artifact, Future[RunResult]]] = []
        self.has_improved = False
        task.candidates = list(schedules)
        self._steps = self._run_steps()
        self.awaited: Sequence[Future[Any]] = next(self._steps)

    @property
    def size(self) -> int:
        """The number of trials in this round. In a task's first round, the default schedule is one."""
        count = len(self.task.candidates)
        return count if self.task.has_tried(self.task.space.default) else count + 1

    def advance(self) -> bool:
        """Run as many steps as the finished futures allow, without blocking. Return whether the round is over."""
        while self.awaited and all(future.done() for future in self.awaited):
            for future in self.awaited:
                if error := _fatal_error(future):
                    raise error
            self.awaited = next(self._steps, ())
        return not self.awaited

    def finish(self) -> list[Record]:
        """Add the round to its task and return its trials. Jobs that are still pending are cancelled."""
        task = self.task
        for future in self.awaited:
            future.cancel()
        self._collect()
        trials = list(self._trials.values())
        task.remember(trials)
        failures = sum(trial.failure is not None for trial in trials)
        gain = max(1 - self._speedup / task.speedup, 0)
        end = time.monotonic()
        task.rounds.append(Round(len(trials), failures, gain, end - self._start, (self._built_at or end) - self._start))
        task.candidates, task.build_results, task.run_results = [], [], []
        return trials

    def _run_steps(self) -> Waiting[None]:
        task, default = self.task, self.task.space.default

        # Build the candidates, and whichever of the default and the best schedule is not cached.
        missing = {key_of(each): each for each in (default, task.best) if key_of(each) not in self._kept}
        unconfirmed = task.unconfirmed_winner
        rebuilds = [self._build(unconfirmed)] if unconfirmed else []
        baselines = {key: self._build(schedule) for key, schedule in missing.items()}
        task.build_results = [self._build(schedule) for schedule in task.candidates]
        yield [*rebuilds, *baselines.values(), *task.build_results]
        self._built_at = time.monotonic()
        for key, build in baselines.items():
            artifact = self._built(build).artifact
            if artifact is None:
                return  # the candidates are not at fault, so they stay untried
            self._kept[key] = artifact

        # Time each candidate briefly against the best so far.
        reference = self._kept[key_of(default)]
        if task.default_seconds is None:
            yield from self._measure_default(reference)
            if task.default_seconds is None:
                return
        self._submit_runs(self._kept[key_of(task.best)], reference)
        if task.run_results:
            yield task.run_results
        timed = [(schedule, artifact) for schedule, artifact, _ in self._timed]
        self._collect()
        self._correct_default_seconds()

        # Time the apparent winners again, for longer.
        if unconfirmed:
            if artifact := self._built(rebuilds[0]).artifact:
                yield from self._confirm(unconfirmed, artifact, reference)
            else:
                task.retimed.add(key_of(unconfirmed))
        timed.sort(key=lambda pair: -task.merit(self._trials[key_of(pair[0])]))
        for schedule, artifact in timed[: RETIMED_PER_ROUND - len(rebuilds)]:
            if task.merit(self._trials[key_of(schedule)]) >= APPARENT_GAIN * task.net_speedup(task.best, task.speedup):
                yield from self._confirm(schedule, artifact, reference)

    def _build(self, schedule: Decisions) -> Future[BuildResult]:
        return self._builder.build(BuildJob(self.task.workload, schedule))

    def _submit_runs(self, rival: Artifact, reference: Artifact) -> None:
        """Hand each candidate that was built to the runner, and record the others as failed trials."""
        task = self.task
        for schedule, build in zip(task.candidates, task.build_results, strict=True):
            built = self._built(build)
            if built.artifact is None:
                self._trials[key_of(schedule)] = task.trial(schedule, None, None, built.failure or "build")
            else:
                run = self._runner.run(RunJob(task.workload, built.artifact, rival, reference))
                task.run_results.append(run)
                self._timed.append((schedule, built.artifact, run))

    def _measure_default(self, reference: Artifact) -> Waiting[None]:
        task = self.task
        result = yield from self._time_ab(reference, reference, reference, thorough=False)
        task.default_seconds = result.seconds
        self._note_timed(reference, result)
        if result.seconds and not task.has_tried(task.space.default):
            self._trials[key_of(task.space.default)] = task.trial(task.space.default, result.seconds, 1.0)

    def _correct_default_seconds(self) -> None:
        """Each trial implies a time for the default. If the machine was busy when that was timed, these are lower."""
        implied = [each.seconds * each.speedup for each in self._trials.values() if each.seconds and each.speedup]
        if implied and self.task.default_seconds:
            self.task.default_seconds = min(self.task.default_seconds, median(implied))

    def _confirm(self, schedule: Decisions, artifact: Artifact, reference: Artifact) -> Waiting[None]:
        """Time an apparent winner again, and make it the best schedule if it still wins.

        The fastest of many noisy timings is biased, so it is timed anew against the best. A product of such ratios
        would accumulate error, so a winner's speed-up is then measured directly against the default.
        """
        task = self.task
        result = yield from self._time_ab(artifact, self._kept[key_of(task.best)], reference)
        speedup = (result.speedup or 0) * task.speedup
        beats_best = task.net_speedup(schedule, speedup) >= LEAST_GAIN * task.net_speedup(task.best, task.speedup)
        if beats_best:
            result = yield from self._time_ab(artifact, reference, reference)
            speedup = result.speedup or 0
        task.retimed.add(key_of(schedule))
        if not task.has_tried(schedule):
            self._trials[key_of(schedule)] = task.trial(schedule, result.seconds, speedup or None, result.failure)
        if beats_best and task.net_speedup(schedule, speedup) >= LEAST_GAIN:
            if task.best != task.space.default:
                del self._kept[key_of(task.best)]
            self._kept[key_of(schedule)] = artifact
            task.best, task.speedup = schedule, speedup
            self.has_improved = True

    def _time_ab(
        self, candidate: Artifact, rival: Artifact, reference: Artifact, thorough: bool = True
    ) -> Waiting[RunResult]:
        run = self._runner.run(RunJob(self.task.workload, candidate, rival, reference, thorough))
        yield [run]
        return self._ran(run)

    def _collect(self) -> None:
        """Turn the finished runs into trials, whose speed-ups are over the default schedule."""
        for schedule, artifact, run in self._timed:
            if run.done() and not run.cancelled() and not _fatal_error(run):
                result = self._ran(run)
                self._note_timed(artifact, result)
                speedup = None if result.speedup is None else result.speedup * self._speedup
                self._trials[key_of(schedule)] = self.task.trial(schedule, result.seconds, speedup, result.failure)
        self._timed = []

    def _note_timed(self, artifact: Artifact, result: RunResult) -> None:
        """Schedules that give the same machine code count as one candidate."""
        if result.seconds:
            self.task.timed_code.add(hash(artifact.content))

    def _built(self, future: Future[BuildResult]) -> BuildResult:
        error = future.exception()
        return self._counted(BuildResult(failure="build", message=repr(error)) if error else future.result())

    def _ran(self, future: Future[RunResult]) -> RunResult:
        error = future.exception()
        return self._counted(RunResult(failure="run", message=repr(error)) if error else future.result())

    def _counted(self, result: R) -> R:
        if result.failure:
            if isinstance(result, BuildResult):
                self.task.build_errors += 1
            else:
                self.task.run_errors += 1
            self.task.last_error = f"{result.failure}: {result.message}"
        return result


def _fatal_error(future: Future[Any]) -> BurnishError | None:
    """Return the future's exception if it ends the tuning. Any other exception fails only one candidate."""
    error = future.exception()
    return error if isinstance(error, BurnishError) else None

"""The task scheduler: shares the trials and the time out among a model's tasks, round by round."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from typing import Any, TextIO, TypeAlias

from burnish.errors import OptionError
from burnish.measuring.artifact import Artifact
from burnish.records.database import Database
from burnish.records.record import Record
from burnish.tuning import interrupts
from burnish.tuning.limits import check_callbacks, check_count, check_seconds
from burnish.tuning.rounds import RoundInFlight
from burnish.tuning.search import history
from burnish.tuning.search.cost_model import CostModel, XGBoostModel
from burnish.tuning.search.space import ScheduleKey
from burnish.tuning.search.strategies import EvolutionarySearch, Search, untried
from burnish.tuning.statistics import print_statistics
from burnish.tuning.tasks import Task
from burnish.tuning.workers.builder import LocalBuilder
from burnish.tuning.workers.jobs import Builder, Runner
from burnish.tuning.workers.runner import LocalRunner

Callback: TypeAlias = Callable[["TaskScheduler", int, Sequence[Record]], object]

FIRST_ROUND, LATER_ROUND = 16, 40  # trials. A large round spends less of its time on choosing and confirming
FAILED_ROUNDS = 3  # a task ends after this many rounds in a row in which every trial failed
BEATEN_ROOFLINE = 0.95  # a task that beats the measured roofline is assumed to reach this share of the true one
FIRST_TRIAL_SECONDS = 0.3  # a guess, until a task has had a round
LAST_ROUND_SHARE = 0.6  # a round may take this share of the time left: one that is cut while building yields nothing


class TaskScheduler:
    """Runs rounds of trials on a list of tasks. A subclass supplies `next_task_id`, which picks the task."""

    tasks: Sequence[Task] = ()
    start = 0.0  # by time.monotonic
    deadline = math.inf
    max_trials: int | None = None
    _in_flight: dict[int, RoundInFlight] = {}  # noqa: RUF012  oldest first; `tune` makes its own

    @staticmethod
    def create(kind: str = "gradient", **settings: Any) -> "TaskScheduler":
        """Make a "round-robin" scheduler, or a "gradient" one with `recent_weight`, `headroom_weight` and `window`."""
        from burnish.tuning.policies import create  # late, because that module imports this one

        return create(kind, **settings)

    def next_task_id(self) -> int | None:
        """Return the task that gets the next round, which must not have ended; or None to stop."""
        raise NotImplementedError("a task scheduler must supply next_task_id")

    @property
    def trial_count(self) -> int:
        """The number of trials in this run, including those in flight."""
        return sum(task.trial_count for task in self.tasks) + sum(each.size for each in self._in_flight.values())

    def tune(
        self,
        tasks: Sequence[Task],
        weights: Sequence[float] | None = None,
        *,
        max_trials: int | None = None,
        max_trials_per_task: int | None = None,
        trials_per_round: int | None = FIRST_ROUND,
        time_limit: float | None = None,
        builder: Builder | None = None,
        runner: Runner | None = None,
        callbacks: Sequence[Callback] = (),
        database: Database | None = None,
        cost_model: CostModel | None = None,
        search: Search | None = None,
    ) -> None:
        """Run rounds until a limit is reached or every task has ended. Each is stored as it ends, also on Ctrl-C.

        If `trials_per_round` is None, a task's later rounds are larger than its first.
        """
        self.start, self.tasks, self.max_trials = time.monotonic(), tasks, check_count("max_trials", max_trials)
        self.deadline = math.inf if time_limit is None else self.start + check_seconds("time_limit", time_limit)
        self._most_per_task = check_count("max_trials_per_task", max_trials_per_task) or math.inf
        self._per_round = check_count("trials_per_round", trials_per_round)
        _set_weights(tasks, weights)
        self._callbacks, self._search = check_callbacks(callbacks), search or EvolutionarySearch()
        self._cost_model = cost_model or XGBoostModel()
        self._in_flight = {}
        self._artifacts: dict[int, dict[ScheduleKey, Artifact]] = defaultdict(dict)
        with interrupts.never_dropped(), ExitStack() as stack:
            self._database = database or stack.enter_context(Database(None))
            self._database.require_writable(create=False)
            self._builder = builder or stack.enter_context(LocalBuilder())
            self._runner = runner or stack.enter_context(LocalRunner())
            stack.callback(self._abandon_rounds)
            self._mark = self._database.mark()
            self._cost_model.update(history.resume(tasks, self._database))
            self._find_rooflines()
            while self._may_go_on():
                task_id = self._checked_task_id()
                if task_id is None:
                    break
                if task_id in self._in_flight:
                    self.join_running_task(task_id)
                if not tasks[task_id].ended:
                    self._start_round(task_id)
                while self._in_flight and not self._has_room():
                    self.join_running_task(self._wait_for_round(self._in_flight))
            while self._in_flight:
                self.join_running_task(self._wait_for_round(self._in_flight))

    def touch_task(self, task_id: int) -> None:
        """Poll the task's round in flight: hand what is built to the runner, and join the round if it is over."""
        if task_id in self._in_flight and self._in_flight[task_id].advance():
            self.join_running_task(task_id)

    def join_running_task(self, task_id: int) -> list[Record]:
        """Wait for the task's round in flight, but not past the time limit. Returns its trials."""
        in_flight = self._in_flight.get(task_id)
        if in_flight is None:
            return []
        self._wait_for_round([task_id])
        trials, task = self._store(task_id), in_flight.task
        self._cost_model.update(trials)
        if task.seconds and task.least_seconds > task.seconds:  # the machine was busy when the roofline was measured
            factor = BEATEN_ROOFLINE * task.seconds / task.least_seconds
            for other in self.tasks:
                other.least_seconds *= factor
        if in_flight.has_improved:
            history.share(task, self.tasks)
        recent = task.rounds[-FAILED_ROUNDS:]
        keeps_failing = len(recent) == FAILED_ROUNDS and all(each.failures == each.trials for each in recent)
        if keeps_failing or task.trial_count >= self._most_per_task:
            self.terminate_task(task_id)
        for callback in self._callbacks:
            callback(self, task_id, trials)
        return trials

    def terminate_task(self, task_id: int) -> None:
        """Give the task no more rounds."""
        self.tasks[task_id].ended = True

    def print_tuning_statistics(self, file: TextIO | None = None) -> None:
        """Print a table of the tasks, by default on stderr."""
        print_statistics(self.tasks, file or sys.stderr)

    def _idle_task_ids(self) -> list[int]:
        """Return the tasks that could start a round now."""
        return [task_id for task_id, task in enumerate(self.tasks) if not task.ended and task_id not in self._in_flight]

    def _has_room(self) -> bool:
        """Whether another round may start. By default there is one at a time, so builds disturb no timing."""
        return len(self._in_flight) < getattr(self._runner, "rounds_at_once", 1) and bool(self._idle_task_ids())

    def _wait_for_round(self, task_ids: Collection[int]) -> int:
        """Advance all rounds until that of one of `task_ids` is over, and return it. At the deadline, return any."""
        while True:
            over = [task_id for task_id, each in self._in_flight.items() if each.advance()]
            for task_id in over:
                if task_id in task_ids:
                    return task_id
            left = self.deadline - time.monotonic()
            if left <= 0:
                return next(iter(task_ids))
            # A round advances only when all its futures are done, so it is enough to wait for one of each.
            futures = [_last_pending(each.awaited) for each in self._in_flight.values() if each.awaited]
            wait(futures, min(left, 60), FIRST_COMPLETED)

    def _may_go_on(self) -> bool:
        has_trials = self.trial_count < (self.max_trials or math.inf)
        return has_trials and time.monotonic() < self.deadline and not all(task.ended for task in self.tasks)

    def _checked_task_id(self) -> int | None:
        task_id = self.next_task_id()
        if task_id is not None and task_id not in range(len(self.tasks)):
            raise OptionError(f"next_task_id gave {task_id!r}", fix=f"return None, or an id below {len(self.tasks)}")
        if task_id is not None and self.tasks[task_id].ended:
            raise OptionError(f"next_task_id gave {task_id}, a task that has ended", fix="return None, or another")
        return task_id

    def _find_rooflines(self) -> None:
        """Set each task's `least_seconds`, if the runner can measure a roofline."""
        measure = getattr(self._runner, "roofline", None)
        if not self.tasks or not measure:
            return
        measured = measure(max((task.workload for task in self.tasks), key=lambda each: each.cycle_bytes))
        try:
            roofline = measured.result(min(self.deadline - time.monotonic(), 3600))
        except TimeoutError:
            return
        if roofline:
            for task in self.tasks:
                task.least_seconds = roofline.least_seconds(task.workload)

    def _start_round(self, task_id: int) -> None:
        """Start a round that fits the limits, or end the task if the search has nothing new."""
        task = self.tasks[task_id]
        spent, trials = sum(each.seconds for each in task.rounds), task.trial_count
        trial_s = max(spent / trials, 1e-9) if trials else FIRST_TRIAL_SECONDS
        in_time = LAST_ROUND_SHARE * (self.deadline - time.monotonic()) / trial_s
        allowed = min((self.max_trials or math.inf) - self.trial_count, self._most_per_task - trials)
        size = self._per_round or (LATER_ROUND if task.rounds else FIRST_ROUND)
        count = int(min(size, max(in_time, 2), allowed))
        is_first = not task.has_tried(task.space.default)
        if is_first:
            count -= 1  # the default schedule is one of the round's trials
        proposed = self._search.propose(task, count, self._cost_model) if count > 0 else ()
        schedules = untried(task, map(task.space.complete, proposed), count)
        if schedules or is_first or task.unconfirmed_winner:
            self._in_flight[task_id] = RoundInFlight(
                task, schedules, self._builder, self._runner, self._artifacts[task_id]
            )
        elif count > 0:
            self.terminate_task(task_id)

    @interrupts.postponed()
    def _store(self, task_id: int) -> list[Record]:
        in_flight = self._in_flight.pop(task_id)
        trials = in_flight.finish()
        self._read_new_records()  # first, so as not to store a choice over another tuner's better one
        self._database.add([*trials, in_flight.task.choice()] if in_flight.has_improved else trials)
        self._read_new_records()
        return trials

    def _read_new_records(self) -> None:
        """Take over what has been stored since the last call, by this tuner or by others."""
        after, self._mark = self._mark, self._database.mark()
        idle = [task for task_id, task in enumerate(self.tasks) if task_id not in self._in_flight]
        self._cost_model.update(history.absorb(idle, self._database.records(after)))

    @interrupts.postponed()
    def _abandon_rounds(self) -> None:
        for task_id in list(self._in_flight):
            self._store(task_id)


def _last_pending(futures: Sequence[Future[Any]]) -> Future[Any]:
    """Return the last future that is not done, or the first if all have finished meanwhile."""
    return next((future for future in reversed(futures) if not future.done()), futures[0])


def _set_weights(tasks: Sequence[Task], weights: Sequence[float] | None) -> None:
    if weights is not None:
        if len(weights) != len(tasks) or not all(0 <= weight < math.inf for weight in weights):
            raise OptionError(f"the weights must be {len(tasks)} numbers from 0, one for each task, not {weights!r}")
        for task, weight in zip(tasks, weights, strict=True):
            task.weight = weight

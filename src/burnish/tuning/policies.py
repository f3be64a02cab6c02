"""The task schedulers that come with burnish."""

import inspect
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from burnish.errors import OptionError, suggest
from burnish.tuning.limits import check_weight, require_count
from burnish.tuning.scheduler import FIRST_TRIAL_SECONDS, TaskScheduler
from burnish.tuning.tasks import Round, Task

NEAR_ROOFLINE = 0.97  # a task ends once the roofline's time is this share of its own
UNMEASURED_HEADROOM = 0.3  # the distance from the roofline that is assumed until a task has been timed
LEAST_PROFILED_HEADROOM = 0.1  # the model may have been timed at other sizes than the task's
_GUESSED_FLOP_PER_S = 1e11  # only orders the tasks that have no roofline and no timing


class RoundRobin(TaskScheduler):
    """Takes the tasks in turn, skipping any whose last round is still in flight."""

    _last = -1

    def next_task_id(self) -> int | None:
        if not (idle := self._idle_task_ids()):
            return None
        self._last = next((task_id for task_id in idle if task_id > self._last), idle[0])
        return self._last


class Gradient(TaskScheduler):
    """Picks the task whose next round is expected to cut the model's latency most, per second of tuning.

    The expected gain is `recent_weight` times the mean gain of the task's last `window` rounds, plus `headroom_weight`
    times its distance from the roofline.
    """

    def __init__(self, *, recent_weight: float = 0.2, headroom_weight: float = 0.8, window: int = 3) -> None:
        self.recent_weight = check_weight("recent_weight", recent_weight)
        self.headroom_weight = check_weight("headroom_weight", headroom_weight)
        self.window = require_count("window", window)
        if recent_weight == headroom_weight == 0:
            raise OptionError("recent_weight and headroom_weight are both 0", fix="make one of them positive")

    def next_task_id(self) -> int | None:
        for task_id, task in enumerate(self.tasks):
            self.touch_task(task_id)
            if not task.ended and task.seconds and task.least_seconds >= NEAR_ROOFLINE * task.seconds:
                self.terminate_task(task_id)
        live = [task_id for task_id, task in enumerate(self.tasks) if not task.ended]
        rounds = [each for task in self.tasks for each in task.rounds if each.trials]
        usual_s = _trial_seconds(rounds) if rounds else FIRST_TRIAL_SECONDS
        idle = self._idle_task_ids()
        return max(idle or live, key=lambda task_id: self._gain_per_second(self.tasks[task_id], usual_s), default=None)

    def _gain_per_second(self, task: Task, usual_trial_s: float) -> float:
        """Estimate the latency that the task's next trial saves, divided by the time that it costs."""
        # A round in which every trial failed says nothing about the task's potential.
        rounds = [each for each in task.rounds if each.failures < each.trials]
        if task.seconds:
            seconds, headroom = task.seconds, 1 - task.least_seconds / task.seconds
        elif task.profiled_seconds:
            seconds = task.profiled_seconds
            headroom = max(1 - task.least_seconds / seconds, LEAST_PROFILED_HEADROOM)
        else:
            seconds = (task.least_seconds or task.flop / _GUESSED_FLOP_PER_S) / (1 - UNMEASURED_HEADROOM)
            headroom = UNMEASURED_HEADROOM
        recent = sum(each.gain for each in rounds[-self.window :]) / self.window
        # The headroom counts for less as trials add up (earlier runs' too), and after rounds that gain nothing.
        experience = 1 + sum(trial.failure is None for trial in task.trials) / 16
        rounds_without_gain = len(list(takewhile(lambda each: each.gain <= 0, reversed(rounds))))
        expected = self.recent_weight * recent + self.headroom_weight * headroom / (
            experience * (2 + rounds_without_gain)
        )
        trial_s = _trial_seconds(rounds) if rounds else usual_trial_s
        return task.weight * seconds * expected / max(trial_s, 1e-9)


def _trial_seconds(rounds: Sequence[Round]) -> float:
    """The mean time that a trial of these rounds cost."""
    return sum(each.seconds for each in rounds) / sum(each.trials for each in rounds)


_POLICIES: dict[str, type[TaskScheduler]] = {"gradient": Gradient, "round-robin": RoundRobin}


def create(kind: str = "gradient", **settings: Any) -> TaskScheduler:
    """Make a built-in task scheduler. `settings` are the keyword arguments of its class."""
    if not isinstance(kind, str) or kind not in _POLICIES:
        raise OptionError(f"there is no task scheduler {kind!r}", fix=suggest(str(kind), _POLICIES))
    known = inspect.signature(_POLICIES[kind]).parameters
    if unknown := [name for name in settings if name not in known]:
        raise OptionError(f"the task scheduler {kind!r} has no setting {unknown[0]!r}", fix=suggest(unknown[0], known))
    return _POLICIES[kind](**settings)

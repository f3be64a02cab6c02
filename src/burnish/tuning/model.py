"""Tunes a whole model: finds its tasks, lets a scheduler play them, and keeps what the verdict allows."""

import math
import platform
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from burnish.errors import BuildError, OptionError
from burnish.frontend.reader import ModelSource
from burnish.linking.build_functions import BuildFunctionLike
from burnish.options import Options
from burnish.pipeline import plan, target_of
from burnish.records.database import Database, database_path
from burnish.records.record import Record
from burnish.records.sources import Sources
from burnish.target import Target, find_target
from burnish.tuning import history
from burnish.tuning.builder import LocalBuilder
from burnish.tuning.cost_model import CostModel
from burnish.tuning.jobs import Builder, Runner
from burnish.tuning.limits import check_count, check_seconds
from burnish.tuning.policies import create
from burnish.tuning.scheduler import Callback, TaskScheduler
from burnish.tuning.search import Search
from burnish.tuning.tasks import Task, tasks_of
from burnish.tuning.verdict import FEWEST_PAIRS, Judge

DEFAULT_SECONDS = 300
TUNED_BUILD = 1.25  # times the untuned model's: Strassen's weights are larger
RACE_SHARE = 0.025  # of the time limit, for timing the whole model
RACE_SECONDS = (0.3, 30)  # at least and at most


@dataclass(frozen=True, slots=True)
class Tuner:
    """`burnish.tune` describes the fields."""

    time_limit: float | None = None
    trials: int | None = None
    scheduler: TaskScheduler | str = "gradient"
    build_func: BuildFunctionLike = "default"
    builder: Builder | None = None
    runner: Runner | None = None
    search: Search | None = None
    cost_model: CostModel | None = None
    callbacks: Sequence[Callback] = ()


@dataclass(slots=True)
class TuningReport:
    tasks: Sequence[Task] = ()
    trials: int = 0  # in this run
    seconds: float = 0.0
    interrupted: bool = False
    # Of the whole model against the untuned one, if they were compared:
    speedup: float | None = None
    error: float | None = None
    choices: list[Record] = field(default_factory=list, repr=False)  # for the tasks that have been measured


def tune_model(model: ModelSource, options: Options, tuner: Tuner, start: float) -> TuningReport:
    """The time limit counts from `start`, by time.monotonic, and covers everything."""
    limit = DEFAULT_SECONDS if tuner.time_limit is None and tuner.trials is None else tuner.time_limit
    deadline = None if limit is None else start + check_seconds("time_limit", limit)
    check_count("trials", tuner.trials)
    scheduler = tuner.scheduler if isinstance(tuner.scheduler, TaskScheduler) else create(tuner.scheduler)
    if tuner.builder and tuner.build_func != "default":
        raise OptionError("a builder has its own build function", fix="give `builder` or `build_func`, not both")
    target, report = target_of(options), TuningReport()
    if tuner.runner is None and not _runs_here(target):
        raise OptionError(f"code for {target.name} cannot run on this machine", fix="tune on a machine that it suits")
    sources = Sources(options.db, options.records, options.hub)
    with ExitStack() as stack:
        builder = tuner.builder or stack.enter_context(LocalBuilder(build_func=tuner.build_func))
        database = stack.enter_context(Database(database_path(options.db)))
        database.require_writable()
        try:
            program = plan(model, options)
            report.tasks = tasks = tasks_of(program, target)
            history.seed(tasks, sources)
            judge = Judge(program, target) if tasks and _runs_here(target) else None
            race_s = min(max(RACE_SHARE * (limit or DEFAULT_SECONDS / 4), RACE_SECONDS[0]), RACE_SECONDS[1])
            reserved_s = TUNED_BUILD * judge.build_s + max(race_s, (FEWEST_PAIRS + 1) * judge.pair_s) if judge else 0
            left = None if deadline is None else deadline - time.monotonic() - reserved_s
            if left is not None and left <= 0:
                warnings.warn(f"{limit:g} s is too short to tune this model and check the result", stacklevel=3)
            else:
                scheduler.tune(
                    tasks,
                    max_trials=tuner.trials,
                    time_limit=left,
                    builder=builder,
                    runner=tuner.runner,
                    callbacks=tuner.callbacks,
                    database=database,
                    cost_model=tuner.cost_model,
                    search=tuner.search,
                )
                _require_a_measurement(tasks)
                _conclude(report, judge, database, deadline, race_s)
        except KeyboardInterrupt:
            report.interrupted = True
    report.trials = sum(task.trial_count for task in report.tasks)
    report.choices = [task.choice() for task in report.tasks if task.seconds]
    report.seconds = time.monotonic() - start
    return report


def _runs_here(target: Target) -> bool:
    return target.architecture == platform.machine() and {*target.features} <= {*find_target("native").features}


def _require_a_measurement(tasks: Sequence[Task]) -> None:
    errors = [task.last_error for task in tasks if task.last_error]
    if errors and not any(task.seconds for task in tasks):
        raise BuildError(errors[0], where="no kernel could be measured")


def _conclude(
    report: TuningReport, judge: Judge | None, database: Database, deadline: float | None, race_s: float
) -> None:
    winners = [task for task in report.tasks if task.best != task.space.default]
    losers: list[Task] = []
    if winners and not (judge and judge.has_inputs):
        warnings.warn(
            "the model cannot run here on made-up inputs, so only its kernels have been checked", stacklevel=4
        )
    elif winners and judge:
        verdict = judge.judge({task.workload.kernel: task.best for task in winners}, race_s, deadline or math.inf)
        is_kept = verdict.is_right and verdict.speedup > 1
        losers = [task for task in winners if task.name in verdict.losers or not is_kept]
        report.speedup, report.error = verdict.speedup if is_kept else 1.0, verdict.error
        if not verdict.is_right:
            warnings.warn(
                f"the tuned model differs from the untuned by {verdict.error:.1e}, and is not kept", stacklevel=4
            )
    for task in losers:
        task.best, task.speedup = task.space.default, 1.0
    # That nothing beats the default is a finding too, and overrides the hub; but only once the hub's has been tried.
    settled = (task for task in report.tasks if task.rounds and task.seconds and all(map(task.has_tried, task.seeds)))
    database.add(task.choice() for task in dict.fromkeys([*losers, *settled]))

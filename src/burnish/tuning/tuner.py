"""Tunes a whole model: extracts its tasks, runs a task scheduler on them, and validates the result."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

from numpy.typing import ArrayLike

from burnish.compiler.frontend.reader import ModelSource
from burnish.compiler.ir.program import Kernel, Program
from burnish.compiler.pipeline import imported, plan
from burnish.compiler.schedule.plans import Plan, default_plan
from burnish.errors import BuildError, DeviceError, OptionError
from burnish.options import Options
from burnish.records.database import Database, database_path
from burnish.records.describe import describe
from burnish.records.lookup import fitted, lookup_schedule
from burnish.records.record import Record
from burnish.records.sources import Sources
from burnish.target import Target
from burnish.tuning import interrupts
from burnish.tuning.budget import Budget, Reservation
from burnish.tuning.limits import check_callbacks, check_count, check_seconds
from burnish.tuning.policies import create
from burnish.tuning.scheduler import Callback, TaskScheduler
from burnish.tuning.search import history
from burnish.tuning.search.cost_model import CostModel
from burnish.tuning.search.strategies import Search
from burnish.tuning.tasks import Task, tasks_of
from burnish.tuning.tuning_setup import SetupOptions, TuningSetup
from burnish.tuning.validation.benchmark import ModelBenchmark
from burnish.tuning.validation.regions import BackendChooser, RegionChoice
from burnish.tuning.validation.schedules import validate_schedules
from burnish.tuning.weights import price_weights
from burnish.tuning.workers.runner import EMULATED
from burnish.version import CODE_REVISION

DEFAULT_SECONDS = 300
ALARMING_FAILURES = 0.25  # warn if more than this share of the trials fails
PHASES = ("setup", "search", "building", "timing", "validation")  # the trials are building and timing


@dataclass(frozen=True, slots=True)
class TunerOptions:
    """The arguments of `burnish.tune` that steer the search. That function describes them."""

    time_limit: float | None = None
    trials: int | None = None
    scheduler: TaskScheduler | str = "gradient"
    setup: SetupOptions = field(default_factory=SetupOptions)
    search: Search | None = None
    cost_model: CostModel | None = None
    callbacks: Sequence[Callback] = ()
    choose_backends: bool = False
    # Gives real inputs. It gets the names of the model's, since the command's files need not name their arrays.
    read_inputs: Callable[[Sequence[str]], Mapping[str, ArrayLike]] | None = None


@dataclass(slots=True)
class TuningReport:
    tasks: Sequence[Task] = ()
    trials: int = 0  # in this run
    seconds: float = 0.0
    interrupted: bool = False
    candidates: int = 0  # the trials that were checked and timed, and whose machine code differs
    phases: dict[str, float] = field(default_factory=dict)  # the seconds of each of PHASES, which add up to `seconds`
    # The library's size, untuned and as `compile` now builds it; or None if the whole model was not built:
    untuned_bytes: int | None = None
    tuned_bytes: int | None = None
    # The tuned model against the untuned one, or None if they were not compared:
    speedup: float | None = None
    interval: tuple[float, float] | None = None  # in which later measurements of `speedup` should fall
    regimes: dict[str, float] = field(default_factory=dict)  # a language model's speed-up in a "step" and a "prompt"
    error: float | None = None
    kept: bool = True  # False if it was wrong or no faster, and has gone back to the defaults
    regions: Sequence[RegionChoice] = ()  # with `choose_backends`
    choices: list[Record] = field(default_factory=list, repr=False)  # as stored, for these tasks and regions
    options: dict[str, Any] = field(default_factory=dict)  # the `target` and `threads` with which `compile` finds them
    tuned_for: Target | None = field(default=None, repr=False)


def tune_model(model: ModelSource, options: Options, tuner: TunerOptions, start: float) -> TuningReport:
    """Search for schedules, validate them in the whole model, and choose back ends if asked to.

    The time limit counts from `start`, a reading of time.monotonic, and covers all of these steps.
    """
    limit = DEFAULT_SECONDS if tuner.time_limit is None and tuner.trials is None else tuner.time_limit
    budget = Budget(start, None if limit is None else check_seconds("time_limit", limit))
    check_count("trials", tuner.trials)
    check_callbacks(tuner.callbacks)
    scheduler = tuner.scheduler if isinstance(tuner.scheduler, TaskScheduler) else create(tuner.scheduler)
    sources = Sources(options.db, options.records, options.hub)
    with interrupts.never_dropped(), ExitStack() as stack:
        database = stack.enter_context(Database(database_path(options.db)))
        database.require_writable(create=False)
        setup = stack.enter_context(tuner.setup.open(options))
        target = setup.target
        found_with = {"target": setup.target_option, "threads": target.threads}
        report = TuningReport(options=found_with, tuned_for=setup.library_target)
        searched: list[float] = []  # when the search began, and when it ended
        try:
            program, chooser = _program_to_tune(model, replace(options, **report.options), tuner, setup)
            benchmark, report.tasks = _benchmark_and_tasks(program, tuner, setup, has_chooser=chooser is not None)
            tasks = report.tasks
            history.seed(tasks, sources)
            price_weights(tasks, program, benchmark)
            for_validation = budget.reserve(benchmark, benchmark.turn_s) if benchmark else Reservation()
            for_backends = Reservation()
            if chooser and benchmark:
                turn_s = benchmark.turn_s + 2 * chooser.prepare(benchmark, partial(lookup_schedule, sources))
                for_backends = budget.reserve(benchmark, turn_s, comparisons=2)
            left = budget.search_s
            searched.append(time.monotonic())
            if left is None or left > 0:
                _search(scheduler, tasks, tuner, setup, database, left)
            searched.append(time.monotonic())
            if any(task.seconds for task in tasks):
                plans = _tuned_plans(tasks, program, target, database, sources)
                deadline = budget.final_deadline - for_backends.total_s
                _validate(report, benchmark, plans, database, deadline, for_validation.timing_s, setup.timing_mismatch)
            elif tasks and budget.is_spent:
                cause = f"{limit:g} s is too short to tune this model and check the result"
                warnings.warn(f"{cause}; give it well over {budget.overhead_s:.0f} s", stacklevel=3)
            if chooser:
                sources.replace_stored(database.choices())
                report.regions = chooser.choose(partial(lookup_schedule, sources), for_backends.timing_s)
                database.add(region.record(target) for region in report.regions)
        except KeyboardInterrupt:
            report.interrupted = True
            _warn_if_not_validated(report)
        except DeviceError as error:
            count = sum(task.trial_count for task in report.tasks)
            if not count or database_path(options.db) is None:
                raise
            _warn_if_not_validated(report)
            raise type(error)(f"{error}\nThe {count} trials so far are stored, and tuning again resumes") from error
        keys = {task.key for task in report.tasks} | {region.record(target).key for region in report.regions}
        report.choices = [choice for choice in database.choices() if choice.key in keys]
    report.trials = sum(task.trial_count for task in report.tasks)
    report.candidates = sum(len(task.timed_code) for task in report.tasks)
    end = time.monotonic()
    report.seconds, report.phases = end - start, _phases(report.tasks, [start, *searched, end, end, end][:4])
    return report


def _phases(tasks: Sequence[Task], moments: Sequence[float]) -> dict[str, float]:
    """Split the run's time. `moments` are its start, the search's start and end, and its end."""
    setup_s, search_s, validation_s = (after - before for before, after in pairwise(moments))
    rounds = [each for task in tasks for each in task.rounds]
    rounds_s = sum(each.seconds for each in rounds)
    trials_s = min(rounds_s, search_s)  # on a cluster the rounds overlap
    building_s = trials_s * sum(each.build_seconds for each in rounds) / (rounds_s or 1)
    return dict(
        zip(PHASES, (setup_s, search_s - trials_s, building_s, trials_s - building_s, validation_s), strict=True)
    )


def _program_to_tune(
    model: ModelSource, options: Options, tuner: TunerOptions, setup: TuningSetup
) -> tuple[Program, BackendChooser | None]:
    """Return the program to tune, and a chooser if there are back ends to choose.

    In that case the program is the all-native one, since each back end is compared with tuned native code.
    """
    if not tuner.choose_backends:
        return plan(model, options), None
    if setup.timing_mismatch or not setup.make_timed_model:
        cause = (
            f"back ends are chosen by the whole model, which cannot be timed here: {setup.timing_mismatch or EMULATED}"
        )
        raise OptionError(cause, fix="tune on a machine that it suits, or name one as the device")
    graph = imported(model, options)
    chooser = BackendChooser(lambda veto: plan(graph, options, veto=veto))
    names = chooser.native.graph.backends
    if "native" not in names or len(names) == 1:
        raise OptionError("there are no back ends to choose from", fix="list `native` and another, as in dnnl,native")
    if not chooser.parts:
        warnings.warn("native code runs every node, so there is nothing to choose", stacklevel=4)
        return chooser.native, None
    return chooser.native, chooser


def _benchmark_and_tasks(
    program: Program, tuner: TunerOptions, setup: TuningSetup, *, has_chooser: bool
) -> tuple[ModelBenchmark | None, list[Task]]:
    """Given real inputs or a language model, the tasks get their sizes and weights from runs of the whole model."""
    target, make_timed_model = setup.target, setup.make_timed_model
    if tuner.read_inputs is None:
        tasks = tasks_of(program, target)
        if not make_timed_model or not (tasks or has_chooser):
            return None, tasks
        benchmark = ModelBenchmark(program, target, make_timed_model)
        return benchmark, tasks_of(program, target, benchmark.observe()) if benchmark.regimes else tasks
    if not make_timed_model:
        raise OptionError("the whole model cannot run on this machine, so inputs are of no use", fix="leave them out")
    feeds = tuner.read_inputs([port.name for port in program.graph.inputs])
    benchmark = ModelBenchmark(program, target, make_timed_model, feeds)
    return benchmark, tasks_of(program, target, benchmark.observe())


def _search(
    scheduler: TaskScheduler,
    tasks: Sequence[Task],
    tuner: TunerOptions,
    setup: TuningSetup,
    database: Database,
    seconds: float | None,
) -> None:
    scheduler.tune(
        tasks,
        max_trials=tuner.trials,
        trials_per_round=None,
        time_limit=seconds,
        builder=setup.builder,
        runner=setup.runner,
        callbacks=tuner.callbacks,
        database=database,
        cost_model=tuner.cost_model,
        search=tuner.search,
    )
    _report_failures(tasks)


def _tuned_plans(
    tasks: Sequence[Task], program: Program, target: Target, database: Database, sources: Sources
) -> dict[Kernel, Plan]:
    """Store the settled tasks' choices, and return the non-default plans that `compile` would now use."""
    # A task whose default won gets a choice too, so that it overrides a slower schedule from the hub.
    chosen = {choice.key: choice for choice in database.choices() if choice.revision == CODE_REVISION}
    database.add(task.choice() for task in tasks if task.is_settled and _replaces(task, chosen.get(task.key)))
    sources.replace_stored(database.choices())
    plans = {
        kernel: lookup_schedule(sources, kernel, target) for kernel in program.kernels if kernel.backend == "native"
    }
    return {kernel: each for kernel, each in plans.items() if each.values != default_plan(kernel, target).values}


def _replaces(task: Task, stored: Record | None) -> bool:
    """Whether the task's best should be stored although no round has found a gain.

    A choice that `compile` would follow gives way if it won against another default, as one made without AMX did.
    """
    if stored is None:
        return True
    kernel, target = task.workload.kernel, task.workload.target
    return stored.default != task.space.default and fitted(kernel, target, stored.schedule) is not None


def _warn_if_not_validated(report: TuningReport) -> None:
    if any(each.gain for task in report.tasks for each in task.rounds):
        warnings.warn("the new schedules are checked singly, not in the whole model; tune again", stacklevel=4)


def _report_failures(tasks: Sequence[Task]) -> None:
    """Raise if no kernel could be measured, and warn if many trials failed."""
    if not (errors := [task.last_error for task in tasks if task.last_error]):
        return
    if not any(task.seconds for task in tasks):
        raise BuildError(errors[0], where="no kernel could be measured")
    failures = sum(each.failures for task in tasks for each in task.rounds)
    trials = sum(task.trial_count for task in tasks)
    if failures > ALARMING_FAILURES * trials:
        warnings.warn(f"{failures} of {trials} trials failed, as with {errors[0]}", stacklevel=5)


def _validate(
    report: TuningReport,
    benchmark: ModelBenchmark | None,
    plans: Mapping[Kernel, Plan],
    database: Database,
    deadline: float,
    timing_s: float,
    timing_mismatch: str,
) -> None:
    """Check and time `plans` in the whole model, fill in the report, and revert the kernels that lose."""
    if benchmark and not plans:
        report.untuned_bytes = report.tuned_bytes = benchmark.untuned.library_bytes
    if not plans:
        return
    if not (benchmark and benchmark.has_inputs):
        cause = f"a trial run failed ({benchmark.failure})" if benchmark else "it cannot be timed on this machine"
        fix = "; give real inputs with --inputs, or inputs= in Python" if benchmark else ""
        warnings.warn(f"only the kernels are checked, not the whole model: {cause}{fix}", stacklevel=4)
        return
    new = {task.work.text for task in report.tasks if any(each.gain for each in task.rounds)}
    # Choices that an earlier run has validated already:
    proven = {describe(kernel).text for kernel, each in plans.items() if not each.source.startswith("adapted")} - new
    seconds = None if timing_mismatch else timing_s
    validation = validate_schedules(benchmark, plans, proven, seconds, deadline)
    report.speedup, report.error, report.kept = validation.speedup, validation.error, validation.is_kept
    report.interval = validation.interval
    report.regimes = {
        each.name: gain for each, gain in zip(benchmark.regimes, validation.by_inputs, strict=False) if each.name
    }
    report.untuned_bytes, report.tuned_bytes = benchmark.untuned.library_bytes, validation.library_bytes
    if validation.speedup is None and validation.is_kept:
        warnings.warn(f"the whole model is checked, but not timed on this machine: {timing_mismatch}", stacklevel=4)
    elif validation.speedup is None:
        warnings.warn(
            f"the tuned model differs from the untuned by {validation.error:.1e}, and is not kept", stacklevel=4
        )
    losers = [task for task in report.tasks if task.work.text in validation.losers]
    for task in losers:
        task.best, task.speedup = task.space.default, 1.0
    database.add(task.choice() for task in losers)

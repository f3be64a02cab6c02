"""A task is one distinct kernel of a model, with all that is known of it so far."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from burnish.compiler.ir.program import Program
from burnish.measuring.activity import Activity, estimate_activity
from burnish.measuring.sizes import representative_sizes
from burnish.measuring.workload import Workload, workloads
from burnish.records.describe import describe, describe_cpu
from burnish.records.record import Decisions, Failure, Record, Work
from burnish.target import Target
from burnish.tuning.search.space import ScheduleKey, Space, key_of
from burnish.tuning.workers.jobs import BuildResult, RunResult
from burnish.version import CODE_REVISION

PROMISING_GAIN = 1.02  # a single timing that claims less is likely to be noise
LARGEST_SAVING = 0.5  # of a default's time: a schedule whose weights cost more is not worth a trial
TRANSIENT_FAILURES = ("build", "build timeout", "load", "run timeout")  # a full disk or a busy machine can cause these


@dataclass(frozen=True, slots=True)
class Round:
    """The outcome of one round of a task."""

    trials: int
    failures: int
    gain: float  # the share of the task's latency that the round removed
    seconds: float
    build_seconds: float = 0.0  # the part of `seconds` until all was built


@dataclass(eq=False, repr=False)
class Task:
    """One distinct kernel and the state of its search. docs/tuning.md describes the public members."""

    name: str
    work: Work
    workload: Workload
    space: Space
    weight: float
    flop: float
    ended: bool = False
    build_errors: int = 0
    run_errors: int = 0
    last_error: str = ""
    trials: list[Record] = field(default_factory=list)  # those of earlier runs too
    seeds: list[Decisions] = field(default_factory=list)  # from other records, to try first
    transferred_changes: dict[str, Decisions] = field(
        default_factory=dict
    )  # what won for similar tasks, by their names
    rounds: list[Round] = field(default_factory=list)  # of this run
    best: Decisions = field(default_factory=dict)
    speedup: float = 1.0  # of the best over the default
    default_seconds: float | None = None
    least_seconds: float = 0.0  # by the roofline, if the runner can measure one
    profiled_seconds: float = 0.0  # of one call within the untuned model, if that was timed
    byte_price: float = (
        0.0  # the share of the default's time that a schedule must save for each byte of weights it adds
    )
    timed_code: set[int] = field(default_factory=set)  # a hash of each candidate that this run has checked and timed
    # The round in flight:
    candidates: list[Decisions] = field(default_factory=list)
    build_results: list[Future[BuildResult]] = field(default_factory=list)
    run_results: list[Future[RunResult]] = field(default_factory=list)
    retimed: set[ScheduleKey] = field(default_factory=set)  # the schedules that got a longer timing in this run
    _tried: set[ScheduleKey] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.best = self.best or self.space.default

    def __repr__(self) -> str:
        return f"<Task {self.name}: {self.work.text}>"

    @property
    def cpu(self) -> str:
        return describe_cpu(self.workload.target)

    @property
    def threads(self) -> int:
        return self.workload.target.threads

    @property
    def key(self) -> tuple[str, int, str]:
        """The `Record.key` of this task's records."""
        return self.cpu, self.threads, self.work.text

    @property
    def seconds(self) -> float | None:
        """The best schedule's latency."""
        return None if self.default_seconds is None else self.default_seconds / self.speedup

    @property
    def trial_count(self) -> int:
        """The number of trials in this run."""
        return sum(each.trials for each in self.rounds)

    @property
    def unconfirmed_winner(self) -> Decisions | None:
        """The fastest schedule that seemed to beat the best, but has not been timed again in this run.

        A round that is cut short by the time limit or by Ctrl-C can leave one.
        """
        promising = [
            t for t in self.trials if self.merit(t) >= PROMISING_GAIN * self.net_speedup(self.best, self.speedup)
        ]
        for trial in sorted(promising, key=self.merit, reverse=True):
            schedule = self.space.complete(trial.schedule)
            if schedule != self.best and key_of(schedule) not in self.retimed:
                return schedule
        return None

    @property
    def is_settled(self) -> bool:
        """Whether the best schedule has been measured against everything that the records suggest."""
        if not self.seconds or not all(map(self.has_tried, self.seeds)):
            return False
        if any(trial.failure in TRANSIENT_FAILURES and trial.schedule in self.seeds for trial in self.trials):
            return False
        return not self.unconfirmed_winner

    def charge(self, schedule: Decisions) -> float:
        """The share of the default's time that the schedule must save, to pay for its larger weights."""
        return self.byte_price and self.byte_price * max(self.space.growth(schedule), 0)

    def may_pay(self, schedule: Decisions) -> bool:
        return self.charge(schedule) < LARGEST_SAVING

    def net_speedup(self, schedule: Decisions, speedup: float | None) -> float:
        """Reduce a speed-up over the default by the schedule's `charge`. A failure gives 0."""
        return speedup / (1 + speedup * self.charge(schedule)) if speedup else 0

    def merit(self, trial: Record) -> float:
        return self.net_speedup(trial.schedule, trial.speedup)

    def has_tried(self, schedule: Decisions) -> bool:
        return key_of(schedule) in self._tried

    def remember(self, trials: Iterable[Record]) -> None:
        for trial in trials:
            self.trials.append(trial)
            self._tried.add(key_of(trial.schedule))

    def trial(
        self, schedule: Decisions, seconds: float | None, speedup: float | None, failure: Failure | None = None
    ) -> Record:
        return Record(
            self.cpu, self.threads, self.work, schedule, CODE_REVISION, time.time(), seconds, speedup, failure
        )

    def choice(self) -> Record:
        """Return the record that tells `compile` to use the best schedule."""
        return replace(self.trial(self.best, self.seconds, self.speedup), default=self.space.default)


def tasks_of(program: Program, target: Target, observed: Sequence[Activity] = ()) -> list[Task]:
    """Make a task for each native kernel that has work to do and decisions to make. It gets the kernel's name.

    Kernels that differ only in what their description leaves out, such as a scalar, share their records and so a task.
    They are timed and weighted as in the `observed` runs, or else at several typical sizes.
    """
    runs = observed or [estimate_activity(program, sizes) for sizes in representative_sizes(program.graph)]
    found = workloads(runs, target)
    tasks: dict[str, Task] = {}
    for number, kernel in enumerate(program.kernels):
        if kernel not in found or kernel.backend != "native":
            continue
        space = Space(kernel, target)
        if not space.default:
            continue
        workload, call_count = found[kernel]
        work = describe(kernel)
        task = tasks.setdefault(work.text, Task(kernel.name(number), work, workload, space, 0, workload.flop))
        task.weight += call_count
    return list(tasks.values())

"""Checks and times candidates in a separate process, so that a crash or a hang fails only one candidate."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial

from burnish.compiler.linking.build_functions import warm_build_function
from burnish.errors import BuildError, LibraryError, RunError
from burnish.measuring.artifact import Artifact
from burnish.measuring.harness import Harness, LoadedKernel, TimingRules
from burnish.measuring.kernel_fixture import KernelFixture
from burnish.measuring.process import THIS_PROCESS, CallTimeout, Process, is_emulated
from burnish.measuring.roofline import Roofline, measure_roofline
from burnish.measuring.workload import Workload
from burnish.tuning.limits import check_seconds
from burnish.tuning.workers.jobs import RunJob, RunResult
from burnish.tuning.workers.processes import WorkerOwner, Workers

KEPT_FIXTURE_BYTES = 2 << 30
KEPT_ARTIFACTS = 4  # so that the rival stays loaded
EMULATED = "its CPU is emulated, and times under emulation mean nothing"

# No candidate is dropped after one pair of turns, which an interruption by the system may have spoilt.
_ORDINARY_RULES = TimingRules(fewest=3, most=8, seconds=0.05, cutoffs={2: 0.8, 3: 0.95, 4: 0.98, 5: 0.995, 6: 1})
_THOROUGH_RULES = TimingRules(fewest=8, most=60, seconds=0.15, cutoffs={8: 0.98, 14: 0.995, 24: 1.002})


class CandidateTimer:
    """Does run jobs in one process, here or on a device, and caches inputs and loaded code there."""

    def __init__(self, process: Process, kept_bytes: int = KEPT_FIXTURE_BYTES) -> None:
        self.process, self._kept_bytes = process, kept_bytes
        self._harness = lru_cache(maxsize=2)(partial(Harness, process=process))
        self._fixtures: OrderedDict[Workload, list[KernelFixture]] = OrderedDict()  # least recently used first
        self._code: list[LoadedKernel] = []

    def start(self, job: RunJob) -> Callable[[], RunResult]:
        """Submit the job's check and timing, and return a function that waits for the result.

        If the kernel has free dimensions, it is run at several sizes, which count equally.
        """
        try:
            candidate, rival = self._loaded(job.candidate), self._loaded(job.rival)
            fixtures = self._fixtures_for(job.workload, job.reference)
            pairs = [(fixture.bind(candidate), fixture.bind(rival)) for fixture in fixtures]
            checks = [fixture.check(bound) for fixture, (bound, _) in zip(fixtures, pairs, strict=True)]
            time_ab = fixtures[0].harness.time_ab(pairs, _THOROUGH_RULES if job.thorough else _ORDINARY_RULES)
        except (LibraryError, BuildError, RunError) as error:
            return partial(_failed, error)

        def result() -> RunResult:
            try:
                mistakes = [check() for check in checks]
                seconds, speedup, *_ = time_ab()
            except (LibraryError, RunError) as error:
                return _failed(error)
            if any(mistakes):
                return RunResult(failure="wrong answer", message=max(mistakes))
            return RunResult(seconds, speedup)

        return result

    def roofline(self, workload: Workload) -> Roofline:
        return measure_roofline(self._harness(workload.target.threads, workload.cycle_bytes), workload.target)

    def _loaded(self, artifact: Artifact) -> LoadedKernel:
        """Load the artifact, unless it is among the last KEPT_ARTIFACTS that were used."""
        known = next((each for each in self._code if each.artifact == artifact), None)
        others = [each for each in self._code if each is not known]
        self._code = [*others[1 - KEPT_ARTIFACTS :], known or LoadedKernel(artifact, self.process)]
        return self._code[-1]

    def _fixtures_for(self, workload: Workload, reference: Artifact) -> list[KernelFixture]:
        """Return a fixture for each of the workload's sizes, evicting the oldest to stay in budget."""
        kept = self._fixtures
        if workload not in kept:
            harness, loaded = self._harness(workload.target.threads, workload.cycle_bytes), self._loaded(reference)
            kept[workload] = [KernelFixture(workload.kernel, sizes, harness, loaded) for sizes in workload.sizes]
        kept.move_to_end(workload)
        while len(kept) > 1 and sum(each.bytes for group in kept.values() for each in group) > self._kept_bytes:
            kept.popitem(last=False)
        return kept[workload]


def _failed(error: Exception) -> RunResult:
    if isinstance(error, RunError):
        return _lost(isinstance(error, CallTimeout), str(error))
    return RunResult(failure="load", message=str(error))


def estimated_job_seconds(workload: Workload, kernel_s: float) -> float:
    """Return a rough upper bound on the time of a job that is not `thorough`."""
    return _ORDINARY_RULES.seconds + 2 * (_ORDINARY_RULES.fewest + 1) * len(workload.samples) * kernel_s


_timer = CandidateTimer(THIS_PROCESS)


def run_candidate(job: RunJob) -> RunResult:
    """Check and time one candidate, in this process."""
    try:
        if is_emulated(THIS_PROCESS):
            return RunResult(failure="load", message=f"this machine cannot tune: {EMULATED}")
    except BuildError as error:
        return _failed(error)
    return _timer.start(job)()


def _roofline(workload: Workload) -> Roofline | None:
    return _timer.roofline(workload)


def _warm() -> None:
    """Link the harness and prepare the toolchain, which a `tar` candidate needs, outside any job's timeout."""
    is_emulated(THIS_PROCESS)
    warm_build_function("default", THIS_PROCESS.triple)


class LocalRunner(WorkerOwner):
    def __init__(self, timeout: float = 30) -> None:
        """`timeout` is in seconds, for each candidate."""
        self._workers = Workers(1, check_seconds("timeout", timeout), __name__)

    def run(self, job: RunJob) -> Future[RunResult]:
        return self._workers.submit(_lost, run_candidate, job, setup=_warm)

    def roofline(self, workload: Workload) -> Future[Roofline | None]:
        return self._workers.submit(lambda *_: None, _roofline, workload, setup=_warm)


def _lost(timed_out: bool, message: str) -> RunResult:
    return RunResult(failure="run timeout" if timed_out else "run", message=message)

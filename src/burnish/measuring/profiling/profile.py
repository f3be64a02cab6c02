"""Times each kernel within the running model, and compares it with the roofline."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median

from burnish.compiler.assemble.sharing import among_variants
from burnish.compiler.frontend.reader import ModelSource
from burnish.compiler.ir.program import Kernel, Program
from burnish.compiler.ir.scalars import Array
from burnish.compiler.linking.bundle import Bundle
from burnish.compiler.pipeline import build_library, plan, target_of
from burnish.measuring.activity import ActiveCall, Activity
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_model import DeviceModel
from burnish.measuring.devices.timed_device_model import TimedDeviceModel
from burnish.measuring.harness import Harness
from burnish.measuring.probes import observe_activities, with_fixed_noise
from burnish.measuring.process import THIS_PROCESS, Process
from burnish.measuring.regimes import Regime, decoder_regimes
from burnish.measuring.roofline import Roofline, measure_roofline
from burnish.measuring.timed_model import TimedModel
from burnish.measuring.workload import Cost, call_costs, streamed_bytes
from burnish.model import CompiledModel
from burnish.options import Options
from burnish.records.database import Database, database_path
from burnish.records.describe import describe, describe_cpu
from burnish.records.lookup import lookup_schedule
from burnish.records.record import Record
from burnish.records.sources import Sources
from burnish.runtime.session import Session
from burnish.target import Target
from burnish.target.precision import at_precision
from burnish.target.variants import check_forced_variant

ROUNDS = 3  # the model and the roofline are measured in turn, so that both meet the same noise
MOST_INPUTS_SHOWN = 4
LONGEST_PAUSE_S = 30  # a longer gap between two records lies between tuning runs, and counts as only this long


@dataclass(frozen=True, slots=True)
class KernelProfile:
    name: str
    work: str
    calls: int
    ms: float  # of all its calls in one run
    share: float
    gflops: float  # counting the direct sum's operations, whatever the algorithm
    flop_per_byte: float
    of_roofline: float  # the least time that the machine allows, over the time taken
    limit: str  # "compute" or "memory"; or "" for an external region, of which only the time is known
    source: str
    schedule: Mapping[str, int]
    nodes: Sequence[str]


@dataclass(frozen=True, slots=True)
class Profile:
    cpu: str
    threads: int
    inputs: Mapping[str, Sequence[int]]
    runs: int
    ms: float
    roofline: Roofline
    kernels: Sequence[KernelProfile]  # slowest first
    curve: Sequence[tuple[float, float]]  # seconds of tuning, and the milliseconds that the model then took
    regime: str = ""  # of a language model: "step" or "prompt"

    @property
    def described_inputs(self) -> str:
        """The first few inputs' shapes. A language model has dozens of caches."""
        shapes = [f"{name} {'x'.join(map(str, shape))}" for name, shape in self.inputs.items()]
        if len(shapes) <= MOST_INPUTS_SHOWN:
            return ", ".join(shapes)
        return f"{', '.join(shapes[:MOST_INPUTS_SHOWN])} and {len(shapes) - MOST_INPUTS_SHOWN} more"


def profile_model(
    model: ModelSource,
    options: Options,
    feeds_for: Callable[[CompiledModel], Mapping[str, Array]],
    seconds: float,
    *,
    has_real_inputs: bool,
    device: Device | None = None,
) -> list[Profile]:
    """Compile the model, and run it for about `seconds` on the inputs that `feeds_for` makes.

    Unless those are real, a language model gets a profile of a step and one of a prompt instead.
    """
    target = at_precision(device.cpu.target(options.target, options.threads), options.precision) if device else None
    target, program = target or target_of(options), with_fixed_noise(plan(model, options))
    check_forced_variant(target)
    scheduler = among_variants(partial(lookup_schedule, Sources(options.db, options.records, options.hub)))

    def build(program: Program) -> Bundle:
        return build_library(program, target, scheduler, options.name, options.threads)

    def open_probed(probed: Program) -> Session:
        return (DeviceModel(build(probed), device) if device else CompiledModel(build(probed))).session()

    bundle = build(program)
    timed = TimedDeviceModel(device, bundle, target.threads) if device else TimedModel(bundle, target.threads)
    regimes = [] if has_real_inputs else decoder_regimes(program, timed.model, timed.session)
    regimes = regimes or [Regime(feeds_for(timed.model))]
    timed.run(regimes[0])  # reports inputs that do not suit
    activities = observe_activities(program, regimes, open_probed)
    cpu, profiles = describe_cpu(target), []
    with Database(database_path(options.db)) as database:
        records = [record for record in database.records() if (record.cpu, record.threads) == (cpu, target.threads)]
    for regime, activity in zip(regimes, activities, strict=True):
        runs, roofline = _measure(timed, regime, activity, target, seconds / len(regimes), device)
        times = {name: median(run[name] for run in runs) for name in runs[0]}
        kernels = [*_kernel_profiles(program, bundle, activity, target, times, roofline)]
        kernels += _region_profiles(bundle, times)
        kernels.sort(key=lambda kernel: -kernel.ms)
        shapes = {name: array.shape for name, array in regime.feeds.items()}
        ms, curve = sum(times.values()) * 1e3, _tuning_curve(kernels, records)
        profiles.append(Profile(cpu, target.threads, shapes, len(runs), ms, roofline, kernels, curve, regime.name))
    return profiles


def _measure(
    timed: TimedModel, regime: Regime, activity: Activity, target: Target, seconds: float, device: Device | None
) -> tuple[list[dict[str, float]], Roofline]:
    """Return the kernels' times in each run, and the best of each of the machine's limits that any round measured."""

    def roofline_in(process: Process) -> Roofline:
        return measure_roofline(Harness(target.threads, streamed_bytes(activity), process), target)

    runs, rooflines = [], []
    for _ in range(ROUNDS):
        rooflines.append(device.attempt(roofline_in) if device else roofline_in(THIS_PROCESS))
        timed.run(regime)  # warms the caches again
        end = time.monotonic() + seconds / ROUNDS
        runs.append(timed.run(regime))
        while time.monotonic() < end:
            runs.append(timed.run(regime))
    return runs, Roofline(*(max(getattr(each, name) for each in rooflines) for name in Roofline.__slots__))


def _kernel_profiles(
    program: Program, bundle: Bundle, activity: Activity, target: Target, times: Mapping[str, float], roofline: Roofline
) -> Iterator[KernelProfile]:
    """A kernel that did not run, as in a branch that was not taken, is left out."""
    total_s = max(sum(times.values()), 1e-9)
    calls: dict[Kernel, list[tuple[ActiveCall, Cost]]] = defaultdict(list)
    for each, cost in zip(activity, call_costs(activity, target), strict=True):
        calls[each.call.kernel].append((each, cost))
    for kernel, info in zip(program.kernels, bundle.manifest.kernels, strict=True):
        if not (own := calls[kernel]):
            continue
        own_s = max(times[info.name], 1e-9)
        flop = sum(each.times * cost.flop for each, cost in own)
        moved_bytes = sum(each.times * (cost.weight_bytes + cost.other_bytes) for each, cost in own)
        least_s: dict[str, float] = defaultdict(float)  # by what limits the calls
        for each, cost in own:
            seconds, limit = roofline.limit(cost)
            least_s[limit] += each.times * seconds
        yield KernelProfile(
            name=info.name,
            work=describe(kernel).text,
            calls=sum(each.times for each, _ in own),
            ms=own_s * 1e3,
            share=own_s / total_s,
            gflops=flop / own_s / 1e9,
            flop_per_byte=flop / max(moved_bytes, 1),
            of_roofline=sum(least_s.values()) / own_s,
            limit=max(least_s, key=least_s.__getitem__),
            source=info.source,
            schedule=info.schedule,
            nodes=list(dict.fromkeys(str(origin) for each, _ in own for origin in each.call.origins)),
        )


def _region_profiles(bundle: Bundle, times: Mapping[str, float]) -> Iterator[KernelProfile]:
    total_s = max(sum(times.values()), 1e-9)
    for row in bundle.rows:
        if external := row.step.external:
            own_s = times[row.step.name]
            yield KernelProfile(
                name=row.step.name,
                work=f"{external.backend} region",
                calls=1,
                ms=own_s * 1e3,
                share=own_s / total_s,
                gflops=0,
                flop_per_byte=0,
                of_roofline=0,
                limit="",
                source=external.backend,
                schedule={},
                nodes=list(map(str, external.origins)),
            )


def _tuning_curve(kernels: Sequence[KernelProfile], records: Iterable[Record]) -> list[tuple[float, float]]:
    """Estimate how the latency fell during tuning: today's times, scaled by the speed-ups confirmed at each moment."""
    works = {kernel.work for kernel in kernels}
    history = sorted((record for record in records if record.work.text in works), key=lambda record: record.created)
    final = {record.work.text: record.speedup or 1 for record in history if record.default is not None}
    speedups: dict[str, float] = {}

    def latency() -> float:
        return sum(kernel.ms * final.get(kernel.work, 1) / speedups.get(kernel.work, 1) for kernel in kernels)

    curve, clock = [(0.0, latency())], 0.0
    for before, record in pairwise(history):
        clock += min(record.created - before.created, LONGEST_PAUSE_S)
        if record.default is not None:
            speedups[record.work.text] = record.speedup or 1
            curve.append((clock, latency()))
    return [*curve, (clock, latency())] if history else []

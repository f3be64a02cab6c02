"""Decides where candidates are built and timed, and where the whole model is validated."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from burnish.compiler.linking.build_functions import BuildFunctionLike, check_build_function, find_build_function
from burnish.compiler.linking.bundle import Bundle
from burnish.compiler.pipeline import target_of
from burnish.errors import OptionError
from burnish.measuring.devices.cpu import before_connecting
from burnish.measuring.devices.timed_device_model import TimedDeviceModel
from burnish.measuring.process import THIS_PROCESS, is_emulated
from burnish.measuring.timed_model import TimedModel
from burnish.options import Options
from burnish.target import Target, runs_here
from burnish.target.host import this_cpu
from burnish.target.matching import mismatch, other_cpu
from burnish.target.precision import at_precision
from burnish.target.variants import check_forced_variant, chosen_variant
from burnish.tuning.workers.builder import LocalBuilder
from burnish.tuning.workers.device import DeviceRunner
from burnish.tuning.workers.jobs import Builder, Runner
from burnish.tuning.workers.runner import EMULATED, LocalRunner


@dataclass(frozen=True, slots=True)
class TuningSetup:
    """The target, the builder and the runner of one tuning run."""

    target: Target  # of the candidates
    library_target: Target  # of the library that the results are for, which may be for another system
    builder: Builder
    runner: Runner
    make_timed_model: Callable[[Bundle, int], TimedModel] | None  # None if the whole model can run nowhere
    target_option: str | Sequence[str]  # the `--target` with which `compile` finds this run's records
    timing_mismatch: str  # why the whole model's timing here would not hold for the target; or empty


@dataclass(frozen=True, slots=True)
class SetupOptions:
    """The arguments of `burnish.tune` that say where to build and measure. That function describes them."""

    build_func: BuildFunctionLike = "default"
    builder: Builder | None = None
    runner: Runner | None = None
    device: str | None = None
    cluster: str | None = None

    def __post_init__(self) -> None:
        given = {name for name in ("builder", "runner", "device", "cluster") if getattr(self, name) is not None}
        for pair in (("device", "runner"), ("cluster", "device"), ("cluster", "builder"), ("cluster", "runner")):
            if given.issuperset(pair):
                raise OptionError("`{}` and `{}` cannot be used together".format(*pair), fix="give one of them")
        if self.builder and self.build_func != "default":
            raise OptionError("a builder has its own build function", fix="give `builder` or `build_func`, not both")
        check_build_function(self.build_func)

    @contextmanager
    def open(self, options: Options) -> Iterator[TuningSetup]:
        """Start or connect to whatever the options name, and stop it again at the end."""
        option, builder, runner = options.target, self.builder, self.runner
        is_remote = self.device is not None or isinstance(runner, DeviceRunner)
        named = replace(options, target=before_connecting(option)) if is_remote else options
        target = library_target = target_of(named)
        make_timed_model: Callable[[Bundle, int], TimedModel] | None
        with ExitStack() as stack:
            if self.device is not None:
                runner = stack.enter_context(DeviceRunner(self.device))
            elif self.cluster is not None:
                from burnish.tuning.cluster import Cluster

                cluster = stack.enter_context(Cluster(self.cluster, self.build_func))
                builder, runner = cluster.builder, cluster.runner
            if isinstance(runner, DeviceRunner):
                cpu = runner.device.cpu
                make_timed_model, timing_mismatch = partial(TimedDeviceModel, runner.device), ""
                target = at_precision(cpu.target(option, options.threads), options.precision)
                library_target, option = target, cpu.expand_native(option)
                runner.check_target(target)
            elif runner is None:
                library_target = chosen_variant(target, lambda each: runs_here(_for_this_system(each)))
                target = _for_this_system(library_target)
                if obstacle := _why_not_timeable(target) or _why_wrong_cpu(target):
                    device, fix = target.system.device, "tune on a machine that it suits, or name one as the device"
                    raise OptionError(obstacle, fix=f"give {device} as the device" if device else fix)
                make_timed_model, timing_mismatch = TimedModel, ""
            else:
                # The candidates are timed elsewhere, so this machine may not suit the target.
                make_timed_model = None if _why_not_timeable(target) else TimedModel
                timing_mismatch = mismatch(this_cpu(), target)
            check_forced_variant(target)
            if builder is None:
                find_build_function(self.build_func, target.triple)  # fails now if its toolchain is missing
                builder = stack.enter_context(LocalBuilder(build_func=self.build_func))
            runner = runner or stack.enter_context(LocalRunner())
            yield TuningSetup(target, library_target, builder, runner, make_timed_model, option, timing_mismatch)


def _for_this_system(target: Target) -> Target:
    """Windows, musl and an old glibc have the kernels and the records of this machine's Linux, so it stands in."""
    return target if target.system.device else replace(target, environment="gnu")


def _why_not_timeable(target: Target) -> str:
    """Return why code for `target` cannot be timed on this machine, or an empty string."""
    if not runs_here(target):
        return f"code for {target.name} cannot run on this machine"
    return f"code cannot be tuned on this machine: {EMULATED}" if is_emulated(THIS_PROCESS) else ""


def _why_wrong_cpu(target: Target) -> str:
    reason = other_cpu(this_cpu().cpu, target)
    return f"this machine cannot tune for that target: {reason}" if reason else ""

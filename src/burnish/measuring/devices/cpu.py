"""A device's CPU, and the target that `native` would be there."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from burnish.errors import OptionError
from burnish.measuring.devices.cpu_names import cpu_name
from burnish.measuring.devices.device_process import DeviceProcess
from burnish.measuring.process import Reply, is_emulated
from burnish.target import FEATURES, KIB, Target, find_target, system_of, target_names, without_version
from burnish.target.caches import data_caches
from burnish.target.catalogue import best_preset
from burnish.target.description import usable_extras
from burnish.target.variants import chosen_variant

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


@dataclass(frozen=True, slots=True)
class DeviceCpu:
    triple: str
    name: str  # LLVM's name for it
    features: frozenset[str]
    cores: int
    cache_bytes: Mapping[int, int]  # of its biggest usable core, by level
    memory_bytes: int
    is_emulated: bool
    boot_id: str = field(default="", compare=False)  # Linux's id of the current boot, which identifies the machine

    @property
    def kind(self) -> str:
        """A description that is equal for two devices only if tuning records hold for both."""
        return f"{self.option}, emulated" if self.is_emulated else self.option

    @property
    def is_this_machine(self) -> bool:
        return self.boot_id == Path(_BOOT_ID).read_text().strip()

    @property
    def option(self) -> str:
        """The `--target` that gives, on any machine, the instructions and the tuning records of `native` there."""
        architecture, *_, environment = self.triple.split("-")
        if system_of(self.triple).is_engine:  # what ships runs in other engines too, so their features are opt-in
            return architecture
        preset = best_preset(architecture, self.features, environment)
        named = f"{architecture}-linux-{environment},{self.name}"
        usual, own = find_target(named).features, [*preset.features, *usable_extras(preset, self.features)]
        changes = [f"-{name}" for name in usual if name not in own] + [f"+{name}" for name in own if name not in usual]
        return ",".join([named, *changes])

    def expand_native(self, name: str | Sequence[str]) -> str | Sequence[str]:
        """Return a target's name, or a list of them, with `native` replaced by this CPU's `option`."""
        if not isinstance(name, str):
            return [str(self.expand_native(each)) for each in target_names(name)]
        first, comma, rest = name.partition(",")
        return self.option + comma + rest if first.strip() == "native" else name

    def target(self, name: str | Sequence[str] = "native", threads: int | None = None) -> Target:
        """Return what `find_target` would on the device. A target whose code cannot run there is refused."""
        expanded = self.expand_native(name)
        target = find_target(expanded, threads or self.cores)
        target = chosen_variant(target, lambda each: not self.incompatibility(each.triple, each.features))
        if target_names(expanded) != target_names(name):
            l1_bytes, l2_bytes = self.cache_bytes.get(1, target.l1_bytes), self.cache_bytes.get(2, target.l2_bytes)
            target = replace(target, l1_bytes=l1_bytes, l2_bytes=l2_bytes)
        if incompatibility := self.incompatibility(target.triple, target.features):
            raise OptionError(
                f"the target {name!r} {incompatibility}", fix="leave it out, and the device's CPU is the target"
            )
        return target

    def incompatibility(self, triple: str, features: Collection[str]) -> str:
        """Return why code for this triple and these features cannot run there, or an empty string."""
        if without_version(triple) != without_version(self.triple):
            return f"is for {triple}, and the device is {self.triple}"
        lacking = [feature for feature in features if feature not in self.features]
        return f"needs CPU features that the device lacks: {' '.join(lacking)}" if lacking else ""


def before_connecting(name: str | Sequence[str]) -> str | Sequence[str]:
    """Return the part of a target's name that can be checked before the device's CPU is known."""
    names = target_names(name)
    others = [each for each in names if each.partition(",")[0].strip() != "native"]
    return others if others or not names else "native"


def detect(process: DeviceProcess) -> DeviceCpu:
    """Ask a process on the device about its CPU. The requests are sent together, to save round trips."""

    def ask(function: str, text: str) -> Callable[[], Reply]:
        return process.call(function, [process.store_text(text)])

    def read_files(paths: Sequence[str]) -> list[str]:
        replies = [ask("read_file", path) for path in paths]
        return [reply().answer.decode(errors="replace").strip() for reply in replies]

    architecture = process.triple.partition("-")[0]
    lacks = {name: ask("lacks_feature", name) for name in FEATURES[architecture]}
    if system_of(process.triple).is_engine:
        features = frozenset(name for name, reply in lacks.items() if not reply().status)
        return DeviceCpu(process.triple, "generic", features, 1, {}, 2**32, False, Path(_BOOT_ID).read_text().strip())
    cores, allowed = process.call("count_cores", []), process.call("list_allowed_cpus", [])
    cpuinfo, meminfo, boot_id = read_files(["/proc/cpuinfo", "/proc/meminfo", _BOOT_ID])
    memory, emulated = re.search(r"MemTotal: *(\d+) kB", meminfo), is_emulated(process)
    return DeviceCpu(
        triple=process.triple,
        # An emulator may show its host's CPU.
        name="generic" if emulated else cpu_name(architecture, cpuinfo),
        features=frozenset(name for name, reply in lacks.items() if not reply().status),
        cores=cores().status,
        cache_bytes=data_caches(read_files, np.frombuffer(allowed().answer, np.int64).tolist()),
        memory_bytes=int(memory[1]) * KIB if memory else 0,
        is_emulated=emulated,
        boot_id=boot_id,
    )

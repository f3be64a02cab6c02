"""Describes this machine as a target. llvmlite is imported on use, because running a library must not need it."""

import ctypes
import platform
from collections.abc import Collection
from dataclasses import replace

from burnish.errors import OptionError
from burnish.target.caches import host_caches
from burnish.target.catalogue import CPUS, PRESETS, best_preset
from burnish.target.cores import most_parallel_threads
from burnish.target.description import AMX_FEATURES, FEATURES, Target, usable_extras, without_version

HOST_TRIPLE = f"{platform.machine()}-unknown-linux-gnu"

_SYS_ARCH_PRCTL, _ARCH_GET_XCOMP_SUPP, _XFEATURE_XTILEDATA = 158, 0x1021, 18

# Where Linux reports each Arm feature in a process's auxiliary vector. runtime/c/cpu.c checks the same bits.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_HWCAPS = {
    "neon": (_AT_HWCAP, 1 << 1),
    "lse": (_AT_HWCAP, 1 << 8),
    "fullfp16": (_AT_HWCAP, 1 << 9 | 1 << 10),  # scalar and vector
    "dotprod": (_AT_HWCAP, 1 << 20),
    "sve": (_AT_HWCAP, 1 << 22),
    "sve2": (_AT_HWCAP2, 1 << 1),
    "i8mm": (_AT_HWCAP2, 1 << 13),
    "bf16": (_AT_HWCAP2, 1 << 14),
}


def native_target() -> Target:
    """The best preset that this CPU supports, with the CPU's name, its caches, and those `EXTRAS` that it has."""
    from llvmlite import binding

    architecture = platform.machine()
    if not any(map(runs_here, PRESETS.values())):
        raise OptionError(f"burnish makes no code for {architecture}", fix=f"name one of {', '.join(PRESETS)}")
    present = _features()
    caches = host_caches()
    best = best_preset(architecture, present)
    cpu = binding.get_host_cpu_name()
    return replace(
        best,
        features=(*best.features, *usable_extras(best, present)),
        l1_bytes=caches.get(1, best.l1_bytes),
        l2_bytes=caches.get(2, best.l2_bytes),
        cpu=cpu,
        llvm_model=CPUS[cpu].llvm_model if cpu in CPUS else "generic",  # an untested model might abort LLVM
    )


def this_cpu() -> Target:
    """Like `native_target`, but with every feature that the CPU has, and as many threads as can run at once."""
    cpu = native_target()
    present = _features()
    features = tuple(name for name in FEATURES[cpu.architecture] if name in present)
    return replace(cpu, features=features, threads=most_parallel_threads())


def runs_here(target: Target) -> bool:
    return can_run(target.triple, target.features)


def can_run(triple: str, features: Collection[str]) -> bool:
    return without_version(triple) == HOST_TRIPLE and _features().issuperset(features)


def _features() -> set[str]:
    if platform.machine() == "aarch64":
        return _arm_features()
    from llvmlite import binding

    present = {name for name, is_present in binding.get_host_cpu_features().items() if is_present}
    return present if "amx-tile" in present and _linux_supports_amx() else present - set(AMX_FEATURES)


def _linux_supports_amx() -> bool:
    """Linux before 5.16 and some sandboxes do not. runtime/c/os.h asks for the permission to use it."""
    states, arguments = ctypes.c_uint64(), map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_GET_XCOMP_SUPP))
    ctypes.CDLL(None).syscall(*arguments, ctypes.byref(states))
    return bool(states.value >> _XFEATURE_XTILEDATA & 1)


def _arm_features() -> set[str]:
    """Ask Linux, because LLVM's detection on Linux knows nothing of dotprod, i8mm, bf16 and fullfp16."""
    return {name for name, (entry, bits) in _ARM_HWCAPS.items() if _auxiliary_value(entry) & bits == bits}


def _auxiliary_value(entry: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(entry))

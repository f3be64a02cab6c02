"""A target, and the CPU features that one may have."""

from collections.abc import Collection
from dataclasses import dataclass

from burnish.target.systems import System, system_of

KIB = 1024
CACHE_LINE_BYTES = 64
OLDEST_GLIBC = (2, 17)  # that the runtime links against. It is that of CentOS 7, and the first for AArch64.

# By architecture, LLVM's name for each feature, and the features that it implies. Those are always listed before it.
# runtime/c/cpu.c detects every one, so a library can refuse a CPU instead of meeting an illegal instruction.
FEATURES: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "sse3": (),
        "ssse3": ("sse3",),
        "sse4.1": ("ssse3",),
        "sse4.2": ("sse4.1",),
        "popcnt": (),
        "avx": ("sse4.2",),
        "avx2": ("avx",),
        "fma": ("avx",),
        "f16c": ("avx",),
        "bmi": (),
        "bmi2": (),
        "avx512f": ("avx2", "fma", "f16c"),
        "avx512bw": ("avx512f",),
        "avx512dq": ("avx512f",),
        "avx512vl": ("avx512f",),
        "avxvnni": ("avx2",),
        "avx512vnni": ("avx512f",),
        "avx512bf16": ("avx512bw",),
        "amx-tile": ("avx512bw",),  # burnish prepares AMX's operands with these
        "amx-int8": ("amx-tile", "avx512vnni"),
        "amx-bf16": ("amx-tile",),
    },
    "aarch64": {
        "neon": (),
        "lse": (),
        "fullfp16": (),
        "dotprod": ("neon",),
        "i8mm": ("neon",),
        "bf16": ("neon",),
        "sve": ("fullfp16",),
        "sve2": ("sve",),
    },
    "wasm32": {"simd128": (), "relaxed-simd": ("simd128",)},  # It is the engine that checks these.
}

# Features that are used wherever a CPU has them, and do not change the target's name. They speed up products.
AMX_FEATURES = ("amx-tile", "amx-int8", "amx-bf16")
EXTRAS = ("avxvnni", "avx512vnni", *AMX_FEATURES, "dotprod", "i8mm")
BF16_FEATURES = {"x86_64": "avx512bf16", "aarch64": "bf16"}  # A precision adds these, and keeps the name too.

_OTHER_SYSTEMS = {"windows": "windows-gnu", "wasi": "wasi"}  # how a triple ends, by environment


@dataclass(frozen=True, slots=True)
class Target:
    """A CPU and operating system to compile for."""

    name: str  # The instruction set's name. Together with `cpu`, it keys tuning records.
    architecture: str
    features: tuple[str, ...]  # Generated code uses these and no others.
    vector_bytes: int
    registers: int  # vector registers
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    cpu: str = "generic"  # Any name that a machine reports, so it is never passed to LLVM.
    threads: int = 1
    environment: str = "gnu"  # or "musl", "android", "windows" or "wasi"; or with a version, "gnu.2.17" or "android29"
    llvm_model: str = "generic"  # The CPU for LLVM's instruction scheduling, always one from catalogue.py.
    variants: tuple["Target", ...] = ()  # If its library holds code for several CPUs, all of those, the best first.

    @property
    def triple(self) -> str:
        system = _OTHER_SYSTEMS.get(self.environment, f"linux-{self.environment}")
        return f"{self.architecture}-unknown-{system}"

    @property
    def system(self) -> System:
        return system_of(self.triple)

    @property
    def shares_weights(self) -> bool:
        """Whether code for other CPUs reads the same weights, which must then be packed in a form that suits all."""
        return bool(self.variants)

    @property
    def has_memory_operands(self) -> bool:
        """Whether arithmetic instructions can take an operand from memory, and so need no register for it."""
        return self.architecture == "x86_64"

    @property
    def multiplies_bytes(self) -> bool:
        """Whether one instruction adds the products of unsigned and signed bytes to a whole vector of sums."""
        vnni = "avx512vnni" if self.vector_bytes == 64 else "avxvnni"
        return vnni in self.features or "i8mm" in self.features

    @property
    def splits_vectors(self) -> bool:
        """Whether the CPU runs a vector in two halves, so that vectors of half the width are as fast."""
        return self.cpu == "znver4" and self.vector_bytes == 64

    @property
    def prefetched_bytes(self) -> int:
        """How far ahead a core that waits for memory prefetches, in all its streams. A Zen 3 loses 4% at 4 kB."""
        return 2 * KIB if self.cpu.startswith("znver") else 4 * KIB

    def lanes(self, item_bytes: int) -> int:
        return self.vector_bytes // item_bytes


def usable_extras(preset: Target, present: Collection[str]) -> list[str]:
    """Those `EXTRAS` that a CPU has, and that need nothing beyond the preset and each other."""
    extras: list[str] = []
    for name in EXTRAS:
        if name in present and set(FEATURES[preset.architecture][name]) <= {*preset.features, *extras}:
            extras.append(name)
    return extras


def full_name(name: str, features: Collection[str]) -> str:
    """A target's name with the features that it leaves out, as in "x86-64-v4+avx512vnni"."""
    unnamed = (each for each in (*EXTRAS, *BF16_FEATURES.values()) if each in features)
    return "+".join(dict.fromkeys([*name.split("+"), *unnamed]))


def without_version(triple: str) -> str:
    """The triple without its glibc version or Android API level, which matter only to the linker."""
    return triple.rstrip(".0123456789")

"""The targets that have names: presets, which are instruction sets, and particular CPUs."""

from collections.abc import Collection
from dataclasses import replace

from burnish.target.description import EXTRAS, FEATURES, KIB, Target
from burnish.target.systems import is_android

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# For one triple, a CPU that has a preset's features can also run code for the presets before it.
PRESETS = {
    target.name: target
    for target in (
        Target("x86-64", "x86_64", (), 16, 16, l2_bytes=256 * KIB),
        Target("x86-64-v2", "x86_64", _V2, 16, 16, l2_bytes=256 * KIB),
        Target("x86-64-v3", "x86_64", _V3, 32, 16),
        Target("x86-64-v4", "x86_64", _V4, 64, 32, l2_bytes=1024 * KIB),
        Target("aarch64-android", "aarch64", ("neon",), 16, 32, l2_bytes=256 * KIB, environment="android"),
        Target("aarch64-linux", "aarch64", ("neon",), 16, 32, l1_bytes=64 * KIB),
        # Of x86's 16 registers, V8 keeps one for itself, and a product needs one until it is added.
        Target("wasm32", "wasm32", ("simd128",), 16, 14, environment="wasi"),
    )
}

# Names for several targets at once, which become the variants of one library. Each is a preset and its extras.
ANY_CPU = {
    "x86-64-any": (("x86-64-v2",), ("x86-64-v3",), ("x86-64-v4",), ("x86-64-v4", "avx512vnni")),
    "aarch64-any": (("aarch64-linux",), ("aarch64-linux", "dotprod"), ("aarch64-linux", "dotprod", "i8mm")),
}

# LLVM's names for CPUs, by the preset and the extras that they have.
_FAMILIES = {
    ("x86-64-v2",): "nehalem westmere sandybridge ivybridge silvermont goldmont goldmont-plus tremont",
    ("x86-64-v3",): "haswell broadwell skylake znver1 znver2 znver3",
    ("x86-64-v3", "avxvnni"): "alderlake raptorlake meteorlake arrowlake lunarlake gracemont sierraforest",
    ("x86-64-v4",): "skylake-avx512 cannonlake",
    ("x86-64-v4", "avx512vnni"): "cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake znver4",
    ("x86-64-v4", "avxvnni", "avx512vnni"): "sapphirerapids emeraldrapids graniterapids znver5",
    ("aarch64-linux",): """
        cortex-a35 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 cortex-a77 cortex-a78
        cortex-a78ae cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725
        cortex-x1 cortex-x2 cortex-x3 cortex-x4 cortex-x925
        neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3
        ampere1 ampere1a ampere1b apple-m1 apple-m2 apple-m3 apple-m4 a64fx carmel kryo oryon-1 thunderx2t99 tsv110""",
}

# CPUs whose scheduling model in LLVM cannot be used, and a similar core to use instead. Both models abort LLVM on a
# post-indexed vector load, and tuning for oryon-1 also switches on all the instructions of Armv8.6.
_STAND_IN_MODELS = {"ampere1b": "ampere1a", "oryon-1": "neoverse-v2"}

# Each product's CPU, and one core's first-level data cache and second-level cache in KiB.
_PRODUCTS = {
    "zen2": ("znver2", 32, 512),
    "zen3": ("znver3", 32, 512),
    "zen4": ("znver4", 32, 1024),
    "zen5": ("znver5", 48, 1024),
    "skylake-server": ("skylake-avx512", 32, 1024),
    "cascadelake": ("cascadelake", 32, 1024),
    "icelake-server": ("icelake-server", 48, 1280),
    "sapphirerapids": ("sapphirerapids", 48, 2048),
    "graviton2": ("neoverse-n1", 64, 1024),
    "graviton3": ("neoverse-v1", 64, 1024),
    "graviton4": ("neoverse-v2", 64, 2048),
    "ampere-altra": ("neoverse-n1", 64, 1024),
    "raspberry-pi-4": ("cortex-a72", 32, 256),  # four cores share 1 MiB
    "raspberry-pi-5": ("cortex-a76", 64, 512),
}


def _cpus() -> dict[str, Target]:
    cpus = {
        cpu: replace(
            PRESETS[preset],
            features=(*PRESETS[preset].features, *extras),
            cpu=cpu,
            llvm_model=_STAND_IN_MODELS.get(cpu, cpu),
        )
        for (preset, *extras), names in _FAMILIES.items()
        for cpu in names.split()
    }
    for product, (cpu, l1_kib, l2_kib) in _PRODUCTS.items():
        cpus[product] = cpus[cpu] = replace(cpus[cpu], l1_bytes=l1_kib * KIB, l2_bytes=l2_kib * KIB)
    return cpus


CPUS = _cpus()  # Each has the name that `native` gives on that CPU, so the two share tuning records.
PRODUCTS = tuple(_PRODUCTS)


def best_preset(architecture: str, features: Collection[str], environment: str = "gnu") -> Target:
    """The most capable preset that needs only these features. There must be one."""
    usable = [
        preset
        for preset in PRESETS.values()
        if preset.architecture == architecture and set(preset.features).issubset(features)
    ]
    wants_android = environment.startswith("android")
    best = max(usable, key=lambda preset: (len(preset.features), is_android(preset.triple) == wants_android))
    return replace(best, environment=environment)


def with_features(target: Target, features: Collection[str], environment: str) -> Target:
    """The same CPU with other features or another environment. It is named as in "x86-64-v2+avx"."""
    preset = best_preset(target.architecture, features, environment)
    ordered = tuple(name for name in FEATURES[target.architecture] if name in features)
    beyond = [name for name in ordered if name not in (*preset.features, *EXTRAS)]
    widest = preset  # the preset with this target's vector registers
    if "avx512f" in features:
        widest = PRESETS["x86-64-v4"]
    elif "avx" in features:
        widest = PRESETS["x86-64-v3"]
    caches = preset if target.cpu == "generic" else target
    return replace(
        preset,
        name="+".join([preset.name, *beyond]),
        features=ordered,
        vector_bytes=widest.vector_bytes,
        registers=widest.registers,
        l1_bytes=caches.l1_bytes,
        l2_bytes=caches.l2_bytes,
        cpu=target.cpu,
        llvm_model=target.llvm_model,
    )

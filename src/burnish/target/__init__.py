"""What the compiler knows of a CPU: its instructions, vectors, registers and caches."""

from burnish.target.catalogue import PRESETS
from burnish.target.cores import usable_cores
from burnish.target.description import CACHE_LINE_BYTES, FEATURES, KIB, OLDEST_GLIBC, Target, without_version
from burnish.target.host import HOST_TRIPLE, runs_here
from burnish.target.names import find_target, target_names
from burnish.target.systems import is_android, system_of
from burnish.target.variants import variant_name, variants_of

__all__ = [
    "CACHE_LINE_BYTES",
    "FEATURES",
    "HOST_TRIPLE",
    "KIB",
    "OLDEST_GLIBC",
    "PRESETS",
    "Target",
    "find_target",
    "is_android",
    "runs_here",
    "system_of",
    "target_names",
    "usable_cores",
    "variant_name",
    "variants_of",
    "without_version",
]

"""What the compiler knows of a CPU: its instructions, vectors, registers and caches."""

from burnish.target.catalogue import PRESETS
from burnish.target.cores import usable_cores
from burnish.target.description import (
    CACHE_LINE_BYTES,
    FEATURES,
    KIB,
    OLDEST_GLIBC,
    Target,
    is_android,
    system_of,
    without_version,
)
from burnish.target.host import HOST_TRIPLE, runs_here
from burnish.target.names import find_target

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
    "usable_cores",
    "without_version",
]

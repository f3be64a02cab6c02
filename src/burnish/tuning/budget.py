"""Divides the time limit between the search and what follows it: validating the model, and choosing back ends."""

import math
import time
from dataclasses import dataclass

from burnish.cache import cache_settings
from burnish.tuning.validation.benchmark import FEWEST_TURNS, PLACEMENTS, ModelBenchmark

CACHED_COMPILE_SHARE = 0.35  # of the first compilation's time, when the kernel cache has all the machine code
COPY_BYTES_PER_S = 5e8  # at which a library moves to new memory
TIMING_SHARES = (0.025, 0.07)  # the least and the most of the time limit that timing the whole model may take
TIMING_SECONDS = (0.3, 30)  # the same bounds in seconds, which take precedence
NOMINAL_LIMIT_S = 75  # stands in for the time limit when there is none
ENOUGH_TURNS = 16  # with fewer, noise can hide a gain of 10%
OVERRUN_FACTOR = 1.04  # if the models were slow to build, their timing may run past the limit by this factor


@dataclass(frozen=True, slots=True)
class Reservation:
    """Time that is set aside for comparing builds of the whole model."""

    timing_s: float = 0.0  # for timing one comparison
    total_s: float = 0.0  # for building and timing all of them


@dataclass(slots=True)
class Budget:
    start: float  # by time.monotonic
    limit: float | None
    reserved_s: float = 0.0

    def reserve(self, benchmark: ModelBenchmark, turn_s: float, comparisons: int = 1) -> Reservation:
        """Set time aside for comparisons that each need one more build of the model."""
        timing_s = timing_seconds(self.limit or NOMINAL_LIMIT_S, turn_s)
        build_s = benchmark.link_s + benchmark.compile_s * (CACHED_COMPILE_SHARE if cache_settings() else 1)
        moves_s = 2 * (PLACEMENTS // benchmark.blocks_per_copy - 1) * benchmark.untuned.library_bytes / COPY_BYTES_PER_S
        total_s = moves_s + comparisons * (build_s + max(timing_s, (FEWEST_TURNS + 1) * turn_s))
        self.reserved_s += total_s
        return Reservation(timing_s, total_s)

    @property
    def search_s(self) -> float | None:
        """The seconds now left for the search, or None if there is no limit."""
        if self.limit is None:
            return None
        return self.start + self.limit - time.monotonic() - self.reserved_s

    @property
    def overhead_s(self) -> float:
        """The time spent so far plus the time reserved: before the search, all that the run needs besides."""
        return time.monotonic() - self.start + self.reserved_s

    @property
    def is_spent(self) -> bool:
        return (left := self.search_s) is not None and left <= 0

    @property
    def final_deadline(self) -> float:
        return self.start + OVERRUN_FACTOR * (self.limit or math.inf)


def timing_seconds(limit: float, turn_s: float) -> float:
    """Return how long to time the whole model: enough for ENOUGH_TURNS, within the bounds."""
    least_s, most_s = (share * limit for share in TIMING_SHARES)
    seconds = _clamp(ENOUGH_TURNS * turn_s, least_s, most_s)
    return _clamp(seconds, *TIMING_SECONDS)


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)

"""The interval in which a later measurement of a speed-up is expected to fall."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

# Student's t for 95% on two sides, by the number of samples. More samples get the last, which errs on the wide side.
_STUDENT = {2: 12.71, 3: 4.30, 4: 3.18}
# What a few seconds cannot show: the clock rate, and other users of the caches and of memory, change what pays.
DRIFT = 0.01
DRIFT_OF_GAIN = 0.25


def prediction_interval(speedups: Sequence[float]) -> tuple[float, float]:
    """Return a 95% prediction interval from two or more independent speed-ups, widened for drift.

    It is for one more measurement and not for the mean, because a later process has one placement in memory too.
    """
    logs = list(map(math.log, speedups))
    mean, count = fmean(logs), len(logs)
    noise = _STUDENT[min(count, max(_STUDENT))] * stdev(logs) * math.sqrt(1 + 1 / count)
    margin = math.hypot(noise, DRIFT + DRIFT_OF_GAIN * abs(mean))
    return math.exp(mean - margin), math.exp(mean + margin)

"""Checks of the numbers that limit a tuning run."""

import math
from numbers import Integral, Real

from burnish.errors import OptionError


def check_count(name: str, count: int | None) -> int | None:
    if count is not None and (not isinstance(count, Integral) or isinstance(count, bool) or count < 1):
        raise OptionError(f"{name} must be a whole number from 1, not {count!r}")
    return count


def check_seconds(name: str, seconds: float) -> float:
    if not isinstance(seconds, Real) or isinstance(seconds, bool) or not 0 < seconds < math.inf:
        raise OptionError(f"{name} must be a positive number of seconds, not {seconds!r}")
    return seconds

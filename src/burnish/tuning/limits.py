"""Checks of the numbers that limit a tuning run."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypeVar

from burnish.errors import OptionError

C = TypeVar("C")


def check_count(name: str, count: int | None) -> int | None:
    if count is not None and (not isinstance(count, Integral) or isinstance(count, bool) or count < 1):
        raise OptionError(f"{name} must be a whole number from 1, not {count!r}")
    return count


def check_seconds(name: str, seconds: float) -> float:
    if not isinstance(seconds, Real) or isinstance(seconds, bool) or not 0 < seconds < math.inf:
        raise OptionError(f"{name} must be a positive number of seconds, not {seconds!r}")
    return seconds


def check_callbacks(callbacks: Sequence[C]) -> Sequence[C]:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise OptionError(f"callbacks must be a list of functions, not {callbacks!r}")
    return callbacks

"""Two ways to deal with a run that may never end: cancel it, or tell the user."""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class TimeLimit:
    """Options for `Session.run` that cancel it once `seconds` have passed."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic()

    @property
    def terminate(self) -> bool:
        return time.monotonic() - self._start > self.seconds


@contextmanager
def warning_after(seconds: float, message: str) -> Iterator[None]:
    """Warn, from another thread, if the block is still running after `seconds`."""
    timer = threading.Timer(seconds, warnings.warn, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()

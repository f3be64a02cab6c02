"""The profile that `SessionOptions.enable_profiling` asks for. It times whole runs; `burnish profile` times kernels."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from burnish.errors import OptionError

MOST_EVENTS = 1_000_000


class Trace:
    """Events in Chrome's trace format, under the names that onnxruntime gives them."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns // 10**6 % 1000:03}.json"
        self._origin_ns = time.perf_counter_ns()
        self._events: list[tuple[str, int, int, int]] = []  # name, thread, start and duration in microseconds

    @contextmanager
    def event(self, name: str) -> Iterator[None]:
        start_ns = time.perf_counter_ns()
        yield
        if len(self._events) < MOST_EVENTS:
            start_us, duration_us = (start_ns - self._origin_ns) // 1000, (time.perf_counter_ns() - start_ns) // 1000
            self._events.append((name, threading.get_native_id(), start_us, duration_us))

    def write(self) -> str:
        """Write the file, and return its path."""
        common = {"cat": "Session", "pid": os.getpid(), "ph": "X", "args": {}}
        events = [common | dict(zip(("name", "tid", "ts", "dur"), event, strict=True)) for event in self._events]
        try:
            with open(self._path, "w") as file:
                json.dump(events, file)
        except OSError as error:
            where = f"cannot write the profile {self._path}"
            raise OptionError(str(error.strerror), where=where, fix="change `profile_file_prefix`") from error
        return self._path

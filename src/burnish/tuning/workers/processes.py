"""A pool of worker processes with a timeout for each job. Jobs may be closures, and need no main guard."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

R = TypeVar("R")

START_TIMEOUT_S = 120
SETUP_TIMEOUT_S = 900

_WORKER_MAIN = Path(__file__).with_name("worker_main.py")
# glibc then keeps freed memory, so that each job's large arrays need no new page faults.
_MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


class _WorkerLost(Exception):
    """A worker crashed, timed out or was killed before it answered."""

    def __init__(self, timed_out: bool, message: str, status: int | None = None) -> None:
        self.timed_out, self.message = timed_out, message
        self.is_from_outside = status in (-signal.SIGKILL, -signal.SIGTERM)


class _WorkerProcess:
    def __init__(self, folder: str) -> None:
        self.connection: Connection
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", _WORKER_MAIN, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for the command's results, so a build function prints to stderr
                pass_fds=[theirs.fileno()],
                process_group=0,  # out of Ctrl-C's reach, and killed together with its linker
                env=_MALLOC_SETTINGS | os.environ | {"TMPDIR": folder, "OPENBLAS_NUM_THREADS": "1"},
            )

    def ask(self, message: bytes, timeout_s: float) -> Any:
        try:
            self.connection.send_bytes(message)
            if self.connection.poll(timeout_s):
                return self.connection.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise _WorkerLost(False, f"the worker ended: {cause}", status) from None
        raise _WorkerLost(True, f"it took more than {timeout_s:g} s")

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Workers:
    """Runs jobs in worker processes, which start with the first job, and start again after `close`."""

    def __init__(self, count: int, timeout_s: float, module: str) -> None:
        """`module` is imported before a job's time starts to count."""
        self._count, self._timeout_s, self._module = count, timeout_s, module
        self._pool: _WorkerPool | None = None

    def start(self) -> None:
        """Start the processes now, by giving each an empty job, so that the first real job need not wait."""
        for _ in range(self._count):
            self.submit(lambda *_: 0, int)

    def submit(
        self,
        lost: Callable[[bool, str], R],
        function: Callable[..., R],
        *arguments: object,
        setup: Callable[[], object] | None = None,
    ) -> Future[R]:
        """Call `function` in a worker. If it raises, crashes or hangs, the result is `lost(timed_out, message)`.

        `setup` is done once, by one worker, before the first job that names it, and outside any job's time.
        """
        if self._pool is None:
            self._pool = _WorkerPool(self._count, self._module)
            self._close = weakref.finalize(self, self._pool.close)
        return self._pool.threads.submit(self._call, self._pool, lost, cloudpickle.dumps((function, arguments)), setup)

    def _call(
        self, pool: "_WorkerPool", lost: Callable[[bool, str], R], message: bytes, setup: Callable[[], object] | None
    ) -> R:
        """Run one job. As a bound method, it keeps `self` alive, whose collection would close the pool."""
        if setup is not None:
            pool.set_up(setup)
        return pool.call(lost, message, self._timeout_s)

    def close(self) -> None:
        if self._pool is not None:
            self._pool = None
            self._close()


class WorkerOwner:
    """A base for the local builder and runner. As a context manager, it starts and stops their workers."""

    _workers: Workers

    def close(self) -> None:
        """End the workers. They start again if there is more to do."""
        self._workers.close()

    def __enter__(self) -> Self:
        self._workers.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _WorkerPool:
    """A thread pool in which each thread owns one worker process."""

    def __init__(self, count: int, module: str) -> None:
        self.threads = ThreadPoolExecutor(count, "burnish-worker")
        self._module = module
        self._folder = tempfile.TemporaryDirectory(prefix="burnish-", ignore_cleanup_errors=True)
        self._processes: dict[int, _WorkerProcess] = {}
        self._lock, self._closed = threading.Lock(), False
        self._setup_lock = threading.Lock()
        self._set_up: set[object] = set()

    def set_up(self, setup: Callable[[], object]) -> None:
        """Run `setup` unless it has been run. A failure is ignored: the jobs will fail too, and say why."""
        with self._setup_lock:
            if setup not in self._set_up:
                self._set_up.add(setup)
                self.call(lambda *_: None, cloudpickle.dumps((setup, ())), SETUP_TIMEOUT_S)

    def call(self, lost: Callable[[bool, str], R], message: bytes, timeout_s: float, may_retry: bool = True) -> R:
        """Run a pickled job in this thread's process, which is started or replaced as needed."""
        thread = threading.get_ident()
        try:
            with self._lock:
                if self._closed:
                    raise _WorkerLost(False, "the workers are closed")
                is_new = thread not in self._processes
                if is_new:
                    self._processes[thread] = _WorkerProcess(self._folder.name)
                process = self._processes[thread]
            if is_new:
                process.ask(pickle.dumps((sys.path, self._module)), START_TIMEOUT_S)
            returned, value = process.ask(message, timeout_s)
        except _WorkerLost as loss:
            with self._lock:
                if gone := self._processes.pop(thread, None):
                    gone.kill()
            if loss.is_from_outside and may_retry:  # probably not the job's doing
                return self.call(lost, message, timeout_s, may_retry=False)
            return lost(loss.timed_out, loss.message)
        result: R = value if returned else lost(False, value)
        return result

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
        self._folder.cleanup()

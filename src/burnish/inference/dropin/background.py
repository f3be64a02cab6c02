"""Compiles jobs in another process, one at a time, so that the program never waits for them.

One daemon thread works through the queue. Its worker process dies with the program, however that ends, and holds none
of the program's files open. The kernels that it had finished stay in the cache for the next start.

Under gevent the thread is a greenlet, and a blocking call would stop the whole program. So it waits only in functions
that gevent replaces, such as `time.sleep` and `select.poll`.
"""

import fcntl
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeAlias

from burnish.errors import BuildError, BurnishError, ModelError
from burnish.inference.cache.cached_model import COMPILING
from burnish.inference.cache.folder import CacheFolder, configured_folder
from burnish.inference.deferred import CompileJob
from burnish.inference.dropin.launch import VARIABLE

NICENESS = 10  # Beside a busy program this gets a tenth of a core. At 19 it would get a seventieth, and hardly finish.
MOST_ORPHANS = 4  # queued jobs whose sessions are gone: the program may make them again, but each holds a model's bytes

# The tuner's worker program, which is used by its path because importing the tuner takes as long as a small compile.
_WORKER_MAIN = Path(__file__).parents[2] / "tuning" / "workers" / "worker_main.py"

Listener: TypeAlias = Callable[[str | None], None]  # a bound method that takes None, or why the job failed


@dataclass(slots=True)
class _Request:
    job: CompileJob
    listeners: list[weakref.WeakMethod[Listener]] = field(default_factory=list)


class _Queue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: dict[str, _Request] = {}  # by key; the first is in progress
        self._failures: dict[str, str] = {}  # by key, so that a job that crashes does so only once
        self._is_served = False

    def submit(self, job: CompileJob, listener: Listener) -> None:
        """Have `listener` called, in another thread, when the job is done. It does not keep its object alive."""
        with self._lock:
            self._requests.setdefault(job.key, _Request(job)).listeners.append(weakref.WeakMethod(listener))
            waiting = list(self._requests.items())[1:]
            orphans = [key for key, request in waiting if not any(each() for each in request.listeners)]
            for key in orphans[:-MOST_ORPHANS]:
                del self._requests[key]
        self.resume()

    def resume(self) -> None:
        """Start the thread if there is work and none runs. After a fork that is left until a session is used."""
        with self._lock:
            if self._requests and not self._is_served:
                with suppress(RuntimeError):  # There is no thread to spare, or Python is shutting down.
                    threading.Thread(target=self._serve, name="burnish-compiler", daemon=True).start()
                    self._is_served = True

    def after_fork(self) -> None:
        self._lock, self._is_served = threading.Lock(), False

    def _serve(self) -> None:
        while job := self._next_job():
            if failure := self._failures.get(job.key) or _attempt(job):
                self._failures[job.key] = failure
            with COMPILING:  # A fork waits for this, so that a child never inherits a session that is half switched.
                with self._lock:
                    listeners = self._requests.pop(job.key).listeners
                _tell(listeners, failure)

    def _next_job(self) -> CompileJob | None:
        with self._lock:
            self._is_served = bool(self._requests)
            return next((request.job for request in self._requests.values()), None)


QUEUE = _Queue()
os.register_at_fork(after_in_child=QUEUE.after_fork)


def _tell(listeners: list[weakref.WeakMethod[Listener]], failure: str | None) -> None:
    for reference in listeners:
        if listener := reference():
            with suppress(Warning):  # Where warnings are errors, there is no caller here to raise one in.
                listener(failure)


def _attempt(job: CompileJob) -> str | None:
    """Bring the job's result into the cache, or return why that failed."""
    try:
        if (folder := configured_folder()) is None:
            return "the disk cache has been turned off"
        with _claimed(folder, job.key):
            return None if folder.find(job.key) else _run_in_worker(job)
    except (BurnishError, OSError) as error:
        return f"burnish cannot compile in the background: {error}"


@contextmanager
def _claimed(folder: CacheFolder, key: str) -> Iterator[None]:
    """Wait until no other program works on this job, so that a server's many processes start one compiler in all.

    The lock is one byte of a shared file. Unlike one from `flock`, a forked child does not inherit it.
    """
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder.path.parent / "background.lock", "ab", buffering=0) as file:
        while True:
            with suppress(BlockingIOError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:7], 16))
                break
            time.sleep(0.1)
        yield


def _run_in_worker(job: CompileJob) -> str | None:
    if not sys.executable or getattr(sys, "frozen", False):  # `sys.executable` is then the application itself.
        raise BuildError("there is no Python to start", fix="run the program once with install(fallback=False)")
    with ExitStack() as stack:
        job_file = stack.enter_context(open(os.memfd_create("burnish-job"), "w+b", buffering=0))
        pickle.dump(job, job_file, protocol=5)  # This protocol writes the model's bytes without copying them.
        job_file.seek(0)
        with COMPILING:  # A child forked meanwhile would hold the worker's end of the connection open.
            scratch = tempfile.mkdtemp(prefix="burnish-")  # The worker removes it if this process dies.
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            connection, theirs = map(stack.enter_context, Pipe())
            for end in (connection, theirs):  # gevent's sockets start as non-blocking, which a `Connection` cannot be.
                os.set_blocking(end.fileno(), True)
            worker = subprocess.Popen(
                [sys.executable, "-P", _WORKER_MAIN, str(theirs.fileno())],
                stdin=job_file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # out of Ctrl-C's reach, and killed together with its linker
                env=os.environ | {"TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1", VARIABLE: ""},
            )
            theirs.close()
        try:
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + NICENESS
            os.setpriority(os.PRIO_PROCESS, worker.pid, niceness)
            _ask(connection, (_import_path(), __name__))
            returned, failure = _ask(connection, (_run_from_stdin, ()))
        except (EOFError, ConnectionError, ProcessLookupError):
            status = worker.wait()
            return f"burnish's compiler crashed: {signal.strsignal(-status) if status < 0 else f'status {status}'}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
    result: str | None = failure if returned else f"burnish's compiler crashed: {failure}"
    return result


def _ask(connection: Connection, request: object) -> Any:
    connection.send(request)
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    poller.poll()
    return connection.recv()


def _import_path() -> list[str]:
    """Where the worker finds its modules. burnish's own place is added, since the working folder may have changed."""
    return [*map(str, sys.path), str(Path(__file__).parents[3])]


def _run_from_stdin() -> str | None:
    return do_job(pickle.load(sys.stdin.buffer))


def do_job(job: CompileJob) -> str | None:
    """Compile in this process, which is the worker, and return why that failed if it did."""
    try:
        job.run()
    except BurnishError as error:
        return f"burnish {'refuses' if isinstance(error, ModelError) else 'cannot compile'} the model: {error}"
    return None

"""Turns LLVM modules into objects: from the kernel cache where it has them, and otherwise on several cores.

llvmlite has a global lock, so threads would not help. The workers are processes that import only llvmlite.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

import llvmlite

from burnish.cache import kernel_store
from burnish.errors import BuildError
from burnish.target import Target, usable_cores

MOST_WORKERS = 3  # Python writes modules no faster than so many can compile them
BYTES_PER_WORKER = 30_000  # of new LLVM IR: compiling less takes no longer than starting a worker
_GREETING = b"ready"  # a worker repeats it once it has started


class ObjectCompiler:
    """A queue of modules. Workers take from it in the background, and so does a thread that waits for an object."""

    def __init__(self, target: Target, *, is_parallel: bool = True) -> None:
        self._target, self._store = target, kernel_store()
        # In a frozen application, `sys.executable` is the application itself.
        can_start = is_parallel and sys.executable and not getattr(sys, "frozen", False)
        self._workers_left = min(usable_cores() - 1, MOST_WORKERS) if can_start else 0
        self._workers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._new_bytes = 0  # submitted since the last worker started
        self._unsaved: deque[tuple[str, bytes]] = deque()  # modules and their objects
        self._changed = threading.Condition()  # guards the rest
        self._queue: deque[str] = deque()
        self._objects: dict[str, bytes | BuildError | None] = {}  # by the module's text; None until it is compiled
        self._is_closed = False

    def submit(self, module: str) -> None:
        self._save_finished()
        if module in self._objects:
            return
        self._objects[module] = self._store.find(self._key(module))
        if self._objects[module] is None:
            self._enqueue(module)
            self._new_bytes += len(module)
        if self._workers_left and self._new_bytes >= BYTES_PER_WORKER:
            self._workers_left, self._new_bytes = self._workers_left - 1, 0
            with suppress(OSError):  # then the waiting thread does the work
                self._start_worker()

    def result(self, module: str) -> bytes:
        self.submit(module)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._objects[module] or self._queue)
                if isinstance(result := self._objects[module], BuildError):
                    raise result
                if result:
                    break
                waiting = self._queue.popleft()
            from burnish.compiler.codegen.machine import compile_object  # a model that is all cached needs no LLVM

            self._finish(waiting, compile_object(waiting, self._target.architecture, self._target.features))
        self._save_finished()
        return result

    def _save_finished(self) -> None:
        """Cache objects soon, in case the process is ended. A feeder would wait for the GIL after each system call."""
        while self._unsaved:
            module, code = self._unsaved.popleft()
            self._store.keep(self._key(module), code)

    def close(self) -> None:
        """End the workers. What is left in the queue is then compiled only when it is asked for."""
        with self._changed:
            self._is_closed, self._workers_left = True, 0
            self._changed.notify_all()
        while self._workers:
            process, feeder = self._workers.pop()
            _kill(process)
            feeder.join()
            process.communicate()

    def _key(self, module: str) -> str:
        return f"object {llvmlite.__version__} {self._target.architecture} {self._target.features}\n{module}"

    def _enqueue(self, module: str) -> None:
        with self._changed:
            self._queue.append(module)
            self._changed.notify_all()

    def _finish(self, module: str, result: bytes | BuildError) -> None:
        if isinstance(result, bytes):
            self._unsaved.append((module, result))
        with self._changed:
            self._objects[module] = result
            self._changed.notify_all()

    def _start_worker(self) -> None:
        process = subprocess.Popen(
            [sys.executable, "-S", "-P", Path(__file__).with_name("machine.py"), _GREETING],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,  # out of Ctrl-C's reach; it ends when its input does
            env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
        )
        feeder = threading.Thread(target=self._feed, args=(process,), name="burnish-llvm", daemon=True)
        feeder.start()
        self._workers.append((process, feeder))

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """Hand one worker module after module. If the worker is lost, its module goes back into the queue."""
        assert process.stdin and process.stdout
        if process.stdout.read(len(_GREETING)) != _GREETING:  # `sys.executable` may be a wrapper, or no Python at all
            return
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                module = self._queue.popleft()
            try:
                pickle.dump((module, self._target.architecture, self._target.features), process.stdin)
                process.stdin.flush()
                self._finish(module, pickle.load(process.stdout))
            except Exception:  # unpickling may raise anything, and the module must not be lost
                _kill(process)
                if process.wait() in (-signal.SIGABRT, -signal.SIGSEGV):  # it would end this process too
                    self._finish(module, BuildError("LLVM crashed on a kernel", fix="try another --target"))
                else:
                    self._enqueue(module)
                return


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a worker with all that it has started, since a wrapper's child would hold the pipes open."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

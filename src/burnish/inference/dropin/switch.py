"""Serves a session's runs with burnish where it can, and with onnxruntime until then or otherwise."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from burnish.errors import BurnishError, CancelledError, ModelError
from burnish.inference.deferred import CompilationNeeded, CompileJob, DeferredSession
from burnish.inference.dropin.background import QUEUE
from burnish.inference.dropin.reference import Reference
from burnish.inference.dropin.source import Source
from burnish.inference.dropin.watching import check_run_options
from burnish.inference.feeds import Feed
from burnish.inference.notices import warn
from burnish.inference.variants import MOST_VARIANTS

COMPILING_REASON = "burnish is compiling the model in the background"

# Sessions of onnxruntime's that came through a fork. Freeing one would wait for threads that this process lacks.
_inherited: list[object] = []


class Switch:
    """Holds a session of burnish's, or one of onnxruntime's, or both.

    `_reason` decides which serves: burnish if it is None. A run takes its own reference to the session that it uses,
    so the other threads may switch, and drop that session, at any time.
    """

    def __init__(
        self,
        source: Source,
        open_deferred: Callable[[Any], DeferredSession],
        open_onnxruntime: Callable[[Any], Reference],
    ) -> None:
        self._source, self._open_deferred, self._open_onnxruntime = source, open_deferred, open_onnxruntime
        self._burnish: DeferredSession | None = None
        self._onnxruntime: Reference | None = None
        self._opened_in = 0  # the process that made `_onnxruntime`
        self._reason: str | None = COMPILING_REASON
        self._is_started = self._is_final = False
        self._awaited: set[str] = set()  # the keys of all the jobs that were asked for
        self._locks: dict[int, threading.Lock] = {}

    @property
    def _lock(self) -> threading.Lock:
        """Guards changes of state. Each process has its own, since a fork may copy one that is held."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def adopt(self, session: Reference) -> None:
        """Take a session of onnxruntime's that has been made already."""
        self._onnxruntime, self._opened_in = session, os.getpid()

    def start(self) -> Any:
        """Look in the cache, have the model compiled if need be, and return the session that serves for now.

        Only the first call does anything.
        """
        with self._lock:
            was_started, self._is_started = self._is_started, True
        return None if was_started else self._open_burnish()

    @property
    def reason(self) -> str | None:
        """Why onnxruntime serves the next run, or None if burnish does."""
        if self._reason and not self._is_final:
            if self._is_started:
                QUEUE.resume()
            else:
                self.start()
        return self._reason

    def onnxruntime(self) -> Reference:
        """onnxruntime's session, which is made again if it has been freed."""
        if session := self._onnxruntime:
            return session
        with self._lock:
            if not (session := self._onnxruntime):
                if (model := self._source.for_onnxruntime()) is None:
                    cause = "onnxruntime cannot take over, because the file has changed since the session was made"
                    raise ModelError(cause, where=self._source.name, fix="make a new session")
                self.adopt(session := self._open_onnxruntime(model))
            return session

    def run(self, output_names: Iterable[str] | None, feed: Feed, run_options: Any) -> list[Any]:
        names = list(output_names) if isinstance(output_names, Iterator) else output_names  # It may be read twice.
        reference = self._onnxruntime  # It is read first: a switch clears the reason, and then this.
        if self.reason or not (burnish := self._burnish):
            return (reference or self.onnxruntime()).run(names, feed, run_options)
        try:
            check_run_options(run_options)
            return burnish._run_model(names, feed, run_options)
        except CompilationNeeded as needed:
            job, failure = needed.job, None
        except Exception as error:
            if isinstance(error, CancelledError) or not (reference or self._source.for_onnxruntime()):
                raise
            job, failure = None, _describe(error)
        # If the feed is at fault, this raises just what the program would have got from onnxruntime.
        outputs = self.onnxruntime().run(names, feed, run_options)
        if job:
            self._await(job)
        else:
            self._give_up(f"burnish failed on a run: {failure}")
        return outputs

    def _open_burnish(self) -> Any:
        try:
            session = self._open_deferred(self._source.read())
        except CompilationNeeded as needed:
            job, failure = needed.job, None
        except Exception as error:  # Not even a bug in burnish may break the program.
            job, failure = None, _describe(error)
        else:
            self._burnish, self._reason = session, None
            self._source.release()
            if self._onnxruntime and self._opened_in != os.getpid():
                _inherited.append(self._onnxruntime)
            self._onnxruntime = None
            return session
        reference = self.onnxruntime()  # This comes first, so that a bad model gives onnxruntime's error and no more.
        if job:
            self._await(job)
        else:
            self._give_up(f"burnish refuses the model: {failure}")
        return reference.session

    def _await(self, job: CompileJob) -> None:
        with self._lock:
            if self._is_final or (self._burnish and self._reason):  # Another thread's run came first.
                return
            is_repeated = job.key in self._awaited
            self._awaited.add(job.key)
            self._reason = COMPILING_REASON
        if is_repeated:
            self._give_up("the library that was compiled for it is not in the disk cache")
        elif len(self._awaited) > MOST_VARIANTS:
            self._give_up(f"burnish would compile it for each of over {MOST_VARIANTS} sets of input values or shapes")
        else:
            QUEUE.submit(job, self._compiled)

    def _compiled(self, failure: str | None) -> None:
        if failure:
            self._give_up(failure)
        elif self._burnish:  # It was a variant. Since others may follow, onnxruntime's session is kept.
            with self._lock:
                self._reason = self._reason if self._is_final else None
        elif not self._is_final:
            self._open_burnish()

    def _give_up(self, reason: str) -> None:
        with self._lock:
            if self._is_final:
                return
            self._is_final, self._reason, self._burnish = True, reason, None
        self._source.release()
        warn(f"{self._source.name} stays on onnxruntime: {reason}")


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, BurnishError) else f"{type(error).__name__}: {error}"

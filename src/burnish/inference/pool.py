"""Lets several threads run one model at once, as onnxruntime does, if each run leaves cores idle."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from burnish.inference.feeds import Feed
from burnish.runtime.session import Session, number_runs
from burnish.target import usable_cores

if TYPE_CHECKING:
    from burnish.model import CompiledModel


def first_run_numbers() -> Iterator[int]:
    """Where each of a model's sessions starts to count its runs, so that seeded random numbers do not repeat."""
    return count(0, 2**32)


class SessionPool:
    """Sessions of one library, which share its weights. Another is opened when all are busy, while cores are left."""

    def __init__(self, compiled: "CompiledModel", first_runs: Iterator[int]) -> None:
        self._compiled, self._first_runs = compiled, first_runs
        self.sessions = [self._open()]
        self._idle = list(self.sessions)
        self._most = usable_cores() // self.sessions[0].threads
        self._turns = 0

    def run(self, output_names: Sequence[str] | None, feed: Feed, run_options: object) -> list[NDArray[Any]]:
        try:
            session = self._idle.pop()  # No lock is needed, so none can be left held by a fork.
        except IndexError:
            if len(self.sessions) >= self._most:
                self._turns += 1
                return self.sessions[self._turns % len(self.sessions)].run(output_names, feed, run_options)
            session = self._open()
            self.sessions.append(session)
        try:
            return session.run(output_names, feed, run_options)
        finally:
            self._idle.append(session)

    def _open(self) -> Session:
        session = self._compiled.session()
        number_runs(session, next(self._first_runs))
        return session

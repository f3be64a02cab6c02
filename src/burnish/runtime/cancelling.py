"""Lets Ctrl-C and `RunOptions.terminate` end a run, which is one long call into C."""

import threading
from collections.abc import Generator

from burnish.errors import CancelledError
from burnish.runtime.abi import NativeLibrary, ShouldStop

_ASK = ShouldStop(next)  # the context of each run is a generator of answers


def run_cancellably(library: NativeLibrary, arguments: tuple[object, ...], run_options: object) -> None:
    """Call the library's `session_run`. An exception from a signal handler ends the run, and is then raised."""
    if run_options is not None:
        stop_if_asked(run_options)
    can_stop = run_options is not None or threading.get_ident() == threading.main_thread().ident
    if not can_stop or "session_run_until" not in library.functions:
        library.call("session_run", *arguments)
        return
    raised: list[BaseException] = []
    answers = _answers(run_options, raised)
    next(answers)
    try:
        library.call("session_run_until", *arguments, _ASK, answers)
    except CancelledError:
        if not raised:
            raise
    if raised:
        raise raised.pop()


def stop_if_asked(run_options: object) -> None:
    if getattr(run_options, "terminate", False):
        raise CancelledError("the run was cancelled, because the terminate flag of its options is set")


def _answers(run_options: object, raised: list[BaseException]) -> Generator[bool]:
    """Answer the runtime's question whether to stop. Python runs signal handlers whenever it is asked.

    ctypes would discard their exceptions. A function could meet one before it has entered its `try`, but a generator
    that has been started is already inside.
    """
    try:
        while True:
            yield False
            stop_if_asked(run_options)
    except GeneratorExit:
        return
    except BaseException as error:
        raised.append(error)
    yield True

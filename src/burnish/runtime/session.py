"""Runs a loaded library on numpy arrays."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CDLL, byref, c_void_p, cast
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnish.errors import InputError, OptionError, RunError, suggest
from burnish.runtime.abi import NativeLibrary
from burnish.runtime.calls import PreparedCall, is_same_array
from burnish.runtime.cancelling import run_cancellably, stop_if_asked
from burnish.runtime.signature import TensorInfo, describe

MOST_THREADS = 1024
MOST_PREPARED_CALLS = 64


def check_threads(threads: int | None) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, Integral) or isinstance(threads, bool) or not 1 <= threads <= MOST_THREADS:
        raise OptionError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    return int(threads)


class InPlace(list[str]):
    """The names of a run's outputs, with the arrays that are bound to some.

    An input's own array is updated in place, and outputs that are not named are not computed.
    """

    def __init__(self, names: Iterable[str], bound: Mapping[str, NDArray[Any]]) -> None:
        super().__init__(names)
        self.bound = bound


class _Handle:
    """Owns the C session. Each run holds a reference, so that `close` cannot destroy it during the run."""

    def __init__(self, library: NativeLibrary, threads: int) -> None:
        self.library, self.pointer = library, c_void_p()
        library.call("session_create", threads, byref(self.pointer))
        weakref.finalize(self, _destroy, library, self.pointer).atexit = False
        self.calls: dict[object, PreparedCall] = {}  # by the inputs' shapes; a run takes its own out meanwhile
        self._locks: dict[int, threading.Lock] = {}  # by process, since another thread may hold one during a fork

    @contextmanager
    def turn(self, run_options: object) -> Iterator[None]:
        """Keep other threads from running the session meanwhile."""
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        while not lock.acquire(timeout=0.05):
            stop_if_asked(run_options)
        try:
            yield
        finally:
            lock.release()


def _destroy(library: NativeLibrary, pointer: c_void_p) -> None:
    library.functions["session_destroy"](pointer)


class Session:
    """Working memory and threads for one model. Runs from several threads take turns."""

    def __init__(self, library: NativeLibrary, threads: int | None) -> None:
        handle = _Handle(library, check_threads(threads) or 0)
        self._handle: _Handle | None = handle
        self._inputs = {info.name: info for info in library.manifest.inputs}
        self._outputs = library.manifest.outputs
        self._all = range(len(self._outputs))
        self._positions = {info.name: position for position, info in enumerate(self._outputs)}
        self.threads: int = library.functions["session_threads"](handle.pointer)
        variant = library.functions.get("session_variant")
        self.variant: str = variant(handle.pointer).decode() if variant else library.manifest.variants[0].name

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike], run_options: object = None
    ) -> list[NDArray[Any]]:
        """The named outputs, or for None all of them in the graph's order, as new arrays.

        `run_options` is like onnxruntime's: setting its `terminate` ends the run with a `RunError`.
        """
        if (handle := self._handle) is None:
            raise RunError("the session is closed")
        wanted = self._all if output_names is None else output_positions(output_names, self._positions)
        arrays = input_arrays(input_feed, self._inputs)
        shapes = tuple([array.shape for array in arrays])
        call = handle.calls.pop(shapes, None) or PreparedCall(handle.library, handle.pointer, arrays)
        results = call.point_at(arrays)
        if isinstance(output_names, InPlace):
            if handle.library.spares_outputs:
                call.spare(set(wanted))
            for position, source in handle.library.shared_inputs.items():
                bound, array = output_names.bound.get(self._outputs[position].name), arrays[source]
                if bound is not None and is_same_array(bound, array) and call.share(position, array):
                    results[position] = bound
        if call.late:
            with handle.turn(run_options):
                run_cancellably(handle.library, call.arguments, run_options)
                for position in call.late.intersection(wanted):
                    results[position] = call.copy_late(position)
        else:
            run_cancellably(handle.library, call.arguments, run_options)
        if len(handle.calls) >= MOST_PREPARED_CALLS:
            handle.calls.clear()
        handle.calls[shapes] = call
        return results if wanted is self._all else [results[position] for position in wanted]

    def close(self) -> None:
        """Free the threads and memory now, or once the runs in progress end."""
        self._handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def profile_steps(
    session: Session, output_names: Sequence[str] | None, feed: Mapping[str, ArrayLike], step_count: int
) -> NDArray[np.int64]:
    """Run the model once, and return the nanoseconds spent in each of its steps.

    `step_count` must be the library's own count, because the runtime writes that many numbers.
    """
    handle = session._handle
    if handle is None:
        raise RunError("the session is closed")
    set_time_buffer = handle.library.functions["private_profile"]
    step_ns = np.zeros(step_count, np.int64)
    set_time_buffer(handle.pointer, step_ns.ctypes.data)
    try:
        session.run(output_names, feed)
    finally:
        set_time_buffer(handle.pointer, None)
    return step_ns


def number_runs(session: Session, first: int) -> None:
    """Give the session's next run this number in place of 0. A run's random numbers depend on it."""
    assert session._handle
    session._handle.library.functions["private_number_runs"](session._handle.pointer, first)


def use_openmp(session: Session, runtime: CDLL) -> None:
    """End a new session's threads, and have it run on those of an OpenMP runtime, with which they would compete."""
    assert session._handle
    functions = (c_void_p * 2)(cast(runtime.GOMP_parallel, c_void_p), cast(runtime.omp_get_thread_num, c_void_p))
    session._handle.library.functions["private_use_openmp"](session._handle.pointer, functions)


def output_positions(names: Sequence[str] | None, positions: Mapping[str, int]) -> Sequence[int]:
    """Check the output names given to a run, and return their positions. No names means all outputs."""
    if isinstance(names, str | Mapping) or not (names is None or isinstance(names, Iterable)):
        raise InputError("the first argument must be a list of output names, or None for all")
    listed = [] if names is None else list(names)
    for name in listed:
        if not isinstance(name, str) or name not in positions:
            raise InputError(f"the model has no output named {name!r}", fix=suggest(str(name), positions))
    # A model may list an output twice, so there can be more outputs than names.
    return [positions[name] for name in listed] or range(max(positions.values()) + 1)


def input_arrays(feed: Mapping[str, ArrayLike], inputs: Mapping[str, TensorInfo]) -> list[NDArray[Any]]:
    """Check the feed given to a run, and return its arrays in the order of `inputs`."""
    if not isinstance(feed, (dict, Mapping)):  # the test for a dict is quicker
        raise InputError(f"the inputs must be a dict of arrays by name, not {type(feed).__name__}")
    if feed.keys() != inputs.keys():
        problems = [f"the model has no input named {name!r}" for name in feed if name not in inputs]
        problems += [f"input {name!r} is missing" for name in inputs if name not in feed]
        expected = ", ".join(f"{name!r} as {info.describe()}" for name, info in inputs.items())
        raise InputError(", and ".join(problems), fix=f"expected {expected or 'none'}; got {list(feed)}")
    return [as_input(feed[name], info) for name, info in inputs.items()]


def as_input(value: ArrayLike, info: TensorInfo) -> NDArray[Any]:
    """Return `value` as a contiguous, aligned array of the input's type.

    A numpy array must have that type already. Python numbers and lists are converted, but never floats to integers.
    """
    if (
        type(value) is np.ndarray
        and value.dtype == info.dtype
        and (flags := value.flags).c_contiguous
        and flags.aligned
    ):
        return value
    where = f"input {info.name!r}"
    try:
        array = np.asarray(value)
        if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
            convertible_kinds = {"i": "iub", "u": "iub", "b": "b"}.get(info.dtype.kind, "fiub")
            if array.dtype.kind in convertible_kinds or array.size == 0:
                array = np.asarray(value, info.dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:  # The last is from an `__array__` method.
        raise InputError(
            f"expected {info.describe()}, got a {type(value).__name__} that is none ({error})", where=where
        ) from error
    if array.dtype != info.dtype and array.dtype.newbyteorder() != info.dtype:
        fix = f"convert it with .astype('{info.dtype}')" if array.dtype.kind in "fiub" else ""
        raise InputError(f"expected {info.describe()}, got {describe(array.dtype, array.shape)}", where=where, fix=fix)
    if array.dtype == info.dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    try:
        return np.array(array, info.dtype, order="C")
    except (MemoryError, ValueError) as error:
        raise RunError(f"cannot allocate memory for a contiguous copy ({error})", where=where) from error

"""A compiled model whose sessions run on a device, through the library's C ABI. Nothing of it is loaded here."""

import math
import mmap
import operator
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnish.errors import BadValueError, CancelledError, DeviceError, InputError, LibraryError, RunError
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_process import DeviceBlock, DeviceProcess
from burnish.measuring.process import CallTimeout, Reply
from burnish.measuring.time_limit import TimeLimit
from burnish.model import CompiledModel, Contents, as_library_file
from burnish.runtime.manifest import Manifest
from burnish.runtime.session import Session, check_threads, input_arrays, output_positions
from burnish.runtime.signature import DTYPE_CODES

_FUNCTIONS = ("session_create", "session_threads", "session_destroy", "session_run", "private_profile")
_ERRORS = {1: InputError, 2: BadValueError, 4: LibraryError}  # by status; the others are RunErrors
_KEPT_FEEDS = 4  # sets of inputs that stay on the device; the tuner alternates between this many


class ModelCrash(DeviceError, RunError):
    """The device's process ended while it ran a model. Release 0.1.0 raised a RunError, so this is one too."""


class DeviceModel(CompiledModel):
    def __init__(self, contents: Contents, device: Device) -> None:
        manifest, where = contents.manifest, getattr(contents, "where", "the library")
        obstacles = [device.cpu.incompatibility(manifest.triple, each.features) for each in manifest.variants]
        if all(obstacles):
            raise LibraryError(f"it {obstacles[-1]}", where=where, fix=f"compile it with --target {device.cpu.option}")
        super().__init__(contents)
        self.device, self._library = device, _RemoteLibrary(device, manifest, _mapped(contents))

    def session(self, threads: int | None = None) -> "DeviceSession":
        return DeviceSession(self._library, check_threads(threads) or 0)


def _mapped(contents: Contents) -> memoryview:
    """Map the library's file into memory. The mapping outlives the file's descriptor."""
    file = as_library_file(contents)
    return memoryview(mmap.mmap(file.descriptor, 0, prot=mmap.PROT_READ))


@dataclass(slots=True)
class _RemoteLibrary:
    """A library on a device. It is sent once for all its sessions, and again if the process is lost."""

    device: Device
    manifest: Manifest
    content: memoryview
    _process: DeviceProcess | None = None
    _functions: dict[str, DeviceBlock] = field(default_factory=dict)

    def functions_in(self, process: DeviceProcess) -> Mapping[str, DeviceBlock]:
        if process is not self._process:
            self._process, library = process, process.open(self.content)
            names = (*_FUNCTIONS, "session_variant") if len(self.manifest.variants) > 1 else _FUNCTIONS
            self._functions = {name: process.find(library, f"{self.manifest.name}_{name}") for name in names}
        return self._functions


class DeviceSession(Session):
    """A session on a device. Input arrays are cached there by identity, so they must not be modified."""

    def __init__(self, library: _RemoteLibrary, threads: int) -> None:
        self._library, self.threads = library, threads
        self._inputs, self._outputs = {info.name: info for info in library.manifest.inputs}, library.manifest.outputs
        self._positions = {info.name: position for position, info in enumerate(self._outputs)}
        self._process: DeviceProcess | None = None
        library.device.attempt(self._open)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike], run_options: object = None
    ) -> list[NDArray[Any]]:
        """Of all `run_options`, only a `TimeLimit` can end a run here."""
        limit_s = run_options.seconds if isinstance(run_options, TimeLimit) else 0
        wanted, results, at = output_positions(output_names, self._positions), [], 0
        answer = self._ask("run_model", input_feed, *(info.dtype.itemsize for info in self._outputs), limit_s=limit_s)
        for info in self._outputs:
            shape = np.frombuffer(answer, np.int64, len(info.shape), at)
            data = np.frombuffer(answer, info.dtype, math.prod(shape), at + shape.nbytes)
            results.append(data.reshape(shape).copy())
            at += shape.nbytes + data.nbytes
        return [results[position] for position in wanted]

    def time(self, feeds: Mapping[str, ArrayLike], seconds: float) -> list[float]:
        """Run the model repeatedly for `seconds`, and return each run's time by the device's clock."""
        nanoseconds = np.frombuffer(self._ask("time_model", feeds, round(seconds * 1e9)), np.int64)
        return [time / 1e9 for time in nanoseconds.tolist()]

    def profile(self, feeds: Mapping[str, ArrayLike], steps: int) -> NDArray[np.int64]:
        """Run the model twice, and return each step's nanoseconds in the second run."""
        return np.frombuffer(self._ask("profile_model", feeds, steps), np.int64)

    def close(self) -> None:
        self._destroy()
        self._process = None

    def _open(self, process: DeviceProcess) -> None:
        """Create the C session in `process`, unless it has one already."""
        process.limit_s = 0
        if process is not self._process:
            self._functions, self._session = self._library.functions_in(process), process.allocate(8, huge=False)
            self._sent: deque[tuple[Sequence[NDArray[Any]], list[DeviceBlock]]] = deque(maxlen=_KEPT_FEEDS)
            functions = self._functions["session_create"], self._functions["session_threads"]
            answer = _checked(process.call("create_session", [*functions, self._session, self.threads])())
            self._process, self.threads = process, int.from_bytes(answer, "little")
            destroy_arguments = [self._functions["session_destroy"], self._session]
            self._destroy = weakref.finalize(self, process.call, "destroy_session", destroy_arguments)
            self.variant = self._library.manifest.variants[0].name
            if (variant := self._functions.get("session_variant")) is not None:
                self.variant = _checked(process.call("name_variant", [variant, self._session])()).decode()

    def _ask(self, function: str, feeds: Mapping[str, ArrayLike], *more: int, limit_s: float = 0) -> bytes:
        """Call a function of device_calls.c that runs the model on `feeds`, and return its answer."""

        def ask(process: DeviceProcess) -> bytes:
            self._open(process)
            process.limit_s = limit_s
            run = self._functions["session_run"], self._functions["private_profile"], self._session
            inputs = [
                word
                for array, block in zip(arrays, self._stored(process, arrays), strict=True)
                for word in (block, DTYPE_CODES[array.dtype.name], list(array.shape))
            ]
            return _checked(process.call(function, [*run, len(self._outputs), len(arrays), *inputs, *more])())

        def ask_or_crash(process: DeviceProcess) -> bytes:
            try:
                return ask(process)
            except CallTimeout as error:
                raise CancelledError(f"the run was cancelled, because {error}") from None
            except RunError as error:
                if error is process.exit_error:
                    raise ModelCrash(str(error), where="the model crashed") from None
                raise

        arrays = input_arrays(feeds, self._inputs)
        return self._library.device.attempt(ask_or_crash)

    def _stored(self, process: DeviceProcess, arrays: Sequence[NDArray[Any]]) -> list[DeviceBlock]:
        """Return the arrays' blocks on the device, sending them unless they are there already."""
        for known, blocks in self._sent:
            if all(map(operator.is_, known, arrays)):
                return blocks
        blocks = [process.store(array, huge=False) for array in arrays]
        self._sent.append((arrays, blocks))
        return blocks


def _checked(reply: Reply) -> bytes:
    if reply.status:
        raise _ERRORS.get(reply.status, RunError)(reply.answer.decode(errors="replace"))
    return reply.answer

"""The Python side of c/device.c and js/device.mjs: a process on a device, which lends its memory and functions."""

import signal
import struct
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.errors import DeviceError, LibraryError, RunError
from burnish.measuring.devices.connection import ConnectionLost, DeviceConnection
from burnish.measuring.process import CallTimeout, Reply, Words, flattened

_REQUEST, _REPLY = struct.Struct("<5q"), struct.Struct("<4q")
_REPLY_MARK = 0x6275726E
_Request = IntEnum("_Request", "ALLOCATE LOAD FIND FREE CALL", start=0)
_Kind = IntEnum("_Kind", "ANSWERED NO_MEMORY NOT_LOADED NO_SPACE ENDED", start=0)


class ProcessLost(Exception):
    """The process ended during an earlier call, or was killed from outside, and all that it held is lost."""


@dataclass(eq=False)
class DeviceBlock:
    """A handle to memory, a library or a symbol on the device, which is freed when the handle is collected."""

    number: int
    library: "DeviceBlock | None" = None  # for a symbol, its library, which must stay loaded


@dataclass(slots=True)
class _Call:
    limit_s: float
    outcome: Reply | Exception | None = None


def deflated(array: NDArray[Any]) -> bytes:
    """Compress an array with deflate's fixed codes, which are all that c/inflate.c reads."""
    packer = zlib.compressobj(wbits=-15, strategy=zlib.Z_FIXED)
    return packer.compress(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data) + packer.flush()


class DeviceProcess:
    """A `Process` on a device. Blocks are numbered on this side, so making one needs no round trip."""

    def __init__(self, connection: DeviceConnection, triple: str, token: str, where: str) -> None:
        self.triple = triple
        self.exit_error: RunError | None = None  # once the process has ended
        self.limit_s = 0.0  # for each call from now on; 0 for none
        self.is_retry = False  # on a retry, even SIGKILL and SIGTERM are blamed on the call
        self._connection, self._where = connection, where
        # A finaliser may add a request in any thread and at any moment, so each is appended in one step.
        self._requests: deque[tuple[bytes, bytes | memoryview, _Call | None]] = deque([(token.encode(), b"", None)])
        self._awaited: deque[_Call] = deque()
        self._numbers, self._freed = count(), deque[int]()

    def allocate(self, size: int, *, huge: bool = True) -> DeviceBlock:
        return self._block(_Request.ALLOCATE, size, huge)

    def store(self, array: NDArray[Any], *, huge: bool = True) -> DeviceBlock:
        return self._block(_Request.ALLOCATE, array.nbytes, huge, deflated(array))

    def store_text(self, text: str) -> DeviceBlock:
        return self.store(np.frombuffer(text.encode() + b"\0", np.uint8), huge=False)

    def load(self, library: bytes, symbol: str) -> DeviceBlock:
        return self.find(self.open(library), symbol)

    def open(self, library: bytes | memoryview) -> DeviceBlock:
        return self._block(_Request.LOAD, content=library)

    def find(self, library: DeviceBlock, symbol: str) -> DeviceBlock:
        block = self._block(_Request.FIND, library.number, content=symbol.encode())
        block.library = library
        return block

    def call(self, function: str, words: Words) -> Callable[[], Reply]:
        flat, call = flattened(words), _Call(self.limit_s)
        places = [place for place, word in enumerate(flat) if isinstance(word, DeviceBlock)]
        numbers = [word.number if isinstance(word, DeviceBlock) else word for word in flat]
        content = np.array([*numbers, *places], np.int64).tobytes() + function.encode()
        header = _REQUEST.pack(_Request.CALL, 0, round(call.limit_s * 1e6), len(places), len(content))
        self._requests.append((header, content, call))
        return lambda: self._reply_to(call)

    def _block(self, kind: int, first: int = 0, second: int = 0, content: bytes | memoryview = b"") -> DeviceBlock:
        block = DeviceBlock(self._freed.pop() if self._freed else next(self._numbers))
        self._requests.append((_REQUEST.pack(kind, block.number, first, second, len(content)), content, None))
        weakref.finalize(block, self._free, block.number).atexit = False
        return block

    def _free(self, number: int) -> None:
        self._requests.append((_REQUEST.pack(_Request.FREE, number, 0, 0, 0), b"", None))
        self._freed.append(number)

    def _reply_to(self, wanted: _Call) -> Reply:
        """Send all queued requests, and read replies in order until `wanted` has its own."""
        while wanted.outcome is None:
            if self.exit_error:
                raise ProcessLost(str(self.exit_error))
            while self._requests:
                header, content, call = self._requests.popleft()
                self._connection.send(header)
                self._connection.send(content)
                if call:
                    self._awaited.append(call)
            self._awaited[0].outcome = self._receive(self._awaited[0])
            self._awaited.popleft()
        if isinstance(wanted.outcome, Exception):
            raise wanted.outcome
        return wanted.outcome

    def _receive(self, call: _Call) -> Reply | Exception:
        mark, kind, status, size = _REPLY.unpack(self._connection.receive(_REPLY.size, may_take_long=True))
        if mark != _REPLY_MARK:
            raise ConnectionLost(
                "something else on the device writes to the connection; look in its shell's start-up files"
            )
        answer = self._connection.receive(size)
        if kind == _Kind.ANSWERED:
            return Reply(status, answer)
        message = answer.decode(errors="replace")
        if kind == _Kind.NO_MEMORY:
            return RunError(message, where=self._where)
        if kind == _Kind.NOT_LOADED:
            return LibraryError(message, where=f"{self._where} cannot load the library")
        if kind == _Kind.NO_SPACE:
            fix = "make room, or end the URL with another folder"
            return DeviceError(message, where=f"cannot write a library on {self._where}", fix=fix)
        # The process has ended.
        self._connection.drop_unsent()
        cause = message or (signal.strsignal(-status) if status < 0 else f"status {status}")
        if status == -signal.SIGALRM:
            self.exit_error = CallTimeout(f"it took more than {call.limit_s:g} s")
        else:
            self.exit_error = RunError(f"the process on {self._where} ended: {cause}")
        is_from_outside = status in (-signal.SIGKILL, -signal.SIGTERM) and not self.is_retry
        return ProcessLost(str(self.exit_error)) if is_from_outside else self.exit_error

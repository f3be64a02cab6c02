"""A device: one connection to it, which is made again if it is cut."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Self, TypeVar

from burnish.errors import DeviceError
from burnish.measuring.devices.connection import ConnectionLost, ConnectionSilent, DeviceConnection
from burnish.measuring.devices.cpu import DeviceCpu, detect
from burnish.measuring.devices.device_process import DeviceProcess, ProcessLost
from burnish.measuring.devices.install import install
from burnish.measuring.devices.routes import find_route
from burnish.target import HOST_TRIPLE, without_version

T = TypeVar("T")

FIRST_LOGIN_S, LATER_LOGIN_S = 120, 30  # the user may be asked for a password
RETRY_WAITS_S = (0.5, 2, 4, 8, 15)  # the wait before each attempt to reconnect
MOST_RESTARTS = 3  # how often one piece of work may restart the device's process


class Device:
    """A machine that is named by a URL. The connection is made on first use."""

    def __init__(self, url: str, emulated_triple: str = HOST_TRIPLE) -> None:
        """`emulated_triple` says which machine to emulate, if the URL is qemu://."""
        self.route, self._emulated_triple = find_route(url), without_version(emulated_triple)
        self._connection: DeviceConnection | None = None
        self._process: DeviceProcess | None = None
        self._token = ""  # empty until it has been reached
        self._cpu: DeviceCpu | None = None
        self._is_same_cpu = True  # false from a lost connection until the next has shown the same CPU
        self._lock, self._closed = threading.RLock(), threading.Event()

    @property
    def cpu(self) -> DeviceCpu:
        self._cpu = self._cpu or self.attempt(self._detect)
        return self._cpu

    def _detect(self, process: DeviceProcess) -> DeviceCpu:
        cpu = detect(process)
        return replace(cpu, is_emulated=True) if self.route.is_emulator else cpu

    def attempt(self, work: Callable[[DeviceProcess], T]) -> T:
        """Call `work` with the device's process, and again with a new one if the process or connection is lost."""
        waits, restarts, url = iter(RETRY_WAITS_S), 0, self.route.url
        with self._lock:
            while not self._closed.is_set():
                try:
                    process = self._live_process()
                    process.is_retry = restarts > 0
                    self._check_same_cpu(process)
                    return work(process)
                except ProcessLost as error:
                    restarts += 1
                    if restarts > MOST_RESTARTS:
                        raise DeviceError(str(error), where=f"cannot use {url}") from None
                except ConnectionLost as error:
                    self._disconnect()
                    self._is_same_cpu = False
                    if isinstance(error, ConnectionSilent):
                        self.route = self.route.unshared()
                    if not self._token:
                        raise DeviceError(str(error), where=f"cannot use {url}") from None
                    if (wait_s := next(waits, None)) is None:
                        where = f"the connection to {url} is lost, and {len(RETRY_WAITS_S)} retries failed"
                        raise DeviceError(str(error), where=where) from None
                    if not self._closed.wait(wait_s):
                        warnings.warn(f"connecting to {url} again, after: {error}", stacklevel=1)
        raise DeviceError("the connection has been closed", where=url)

    def _check_same_cpu(self, process: DeviceProcess) -> None:
        """After a reconnection, check that the CPU is the same. For example, adb's only device may have changed."""
        if self._cpu and not self._is_same_cpu:
            found = self._detect(process).kind
            if found != self._cpu.kind:
                cause, where = (
                    f"it was {self._cpu.kind}, and is now {found}",
                    f"{self.route.url} leads to another machine",
                )
                raise DeviceError(cause, where=where, fix="name the one that you mean")
        self._is_same_cpu = True

    def _live_process(self) -> DeviceProcess:
        if self._connection is None:
            self._connection = DeviceConnection(self.route.shell)
            try:
                if self._closed.is_set():  # `close` ran before this connection existed
                    self._connection.hang_up()
                timeout_s = LATER_LOGIN_S if self._token else FIRST_LOGIN_S
                self._triple, self._token = install(self._connection, self.route, self._emulated_triple, timeout_s)
            except BaseException:
                self._disconnect()
                raise
        if self._process is None or self._process.exit_error:
            self._process = DeviceProcess(self._connection, self._triple, self._token, self.route.url)
        return self._process

    def _disconnect(self) -> None:
        connection, self._connection, self._process = self._connection, None, None
        if connection:
            connection.close()

    def close(self) -> None:
        """Abandon any work in progress, and leave nothing on the device. Any thread may call this."""
        self._closed.set()
        if connection := self._connection:
            connection.hang_up()
        with self._lock:
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Puts c/device.c on a device and starts it, with nothing there but a POSIX shell and `dd`."""

import secrets
import shlex
import tempfile
from functools import cache
from pathlib import Path

from burnish.compiler.linking.toolchain import Toolchain, find_toolchain
from burnish.errors import DeviceError
from burnish.measuring.devices import node
from burnish.measuring.devices.connection import ConnectionLost, DeviceConnection
from burnish.measuring.devices.routes import NODE_URL, Route, emulator
from burnish.measuring.process import HARNESS_SOURCE
from burnish.target import FEATURES

DEVICE_SOURCE = Path(__file__).with_name("c") / "device.c"
_FOLDERS = '"$TMPDIR" /data/local/tmp /tmp /var/tmp "$HOME"'


def install(connection: DeviceConnection, route: Route, emulated_triple: str, timeout_s: float) -> tuple[str, str]:
    """Copy the program to the device and start it. Return the device's triple and the token that the program knows.

    The token marks the scripts' answers among the login's other output. Raises `ConnectionLost` if the device is out of
    reach.
    """
    token = f"T{secrets.token_hex(12)}"
    if route.url == NODE_URL:
        node.start_in_node(connection, token, timeout_s)
        return node.TRIPLE, token
    folders = shlex.quote(route.folder) if route.folder else _FOLDERS
    connection.send(_script("survey.sh", folders, token=token, name=f"burnish-{secrets.token_hex(6)}"))
    is_usable, libc, system, machine = connection.line_after(token, timeout_s).split("/", 3)
    if not route.is_emulator and (system != "Linux" or machine not in FEATURES):
        cause = f"it is {system} on {machine}, and burnish makes code for 64-bit Linux and Android"
        raise DeviceError(cause, where=route.url)
    if not is_usable:
        tried = repr(route.folder) if route.folder else f"any of {_FOLDERS}".replace('"', "")
        fix = "set $TMPDIR" if route.is_emulator else "end the URL with a folder that exists and is not mounted noexec"
        raise DeviceError(f"programs cannot be written and run in {tried}", where=route.url, fix=fix)
    triple = emulated_triple if route.is_emulator else f"{machine}-unknown-linux-{libc}"
    prefix = shlex.join(emulator(triple)) if route.is_emulator else ""
    program = _program(find_toolchain(triple), triple)
    connection.send(_script("start.sh", prefix, size=len(program)))
    connection.line_after(token, timeout_s)
    connection.send(program)
    try:
        connection.line_after(token, timeout_s)
    except ConnectionLost as error:
        hint = "if its C library is older, or 32-bit, set $CC to a compiler that suits it"
        raise ConnectionLost(f"the harness for {triple} did not start ({hint}):\n{error}") from error
    return triple, token


def _script(file: str, arguments: str, **variables: object) -> bytes:
    """Return the text that runs a script of sh/ with these variables and arguments. The arguments are shell words.

    A shell may read ahead. So each script is one compound command, and nothing more is sent until it has answered.
    """
    assignments = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    body = (Path(__file__).with_name("sh") / file).read_text()
    return f"{assignments}\nset -- {arguments}\n{body}".encode(errors="surrogateescape")


@cache
def _program(toolchain: Toolchain, triple: str) -> bytes:
    """Build the program for `triple`. It is linked dynamically, because it must load libraries."""
    with tempfile.TemporaryDirectory(prefix="burnish-") as name:
        folder = Path(name)
        flags = ["-s", "-pie", "-pthread", "-lm", "-ldl"]
        if triple.endswith("musl"):
            flags.append("-dynamic")  # zig links musl statically by default
        program = toolchain.cached_object(DEVICE_SOURCE, folder, HARNESS_SOURCE.parent)
        toolchain.run(program, "-o", "harness", *flags, folder=folder)
        return (folder / "harness").read_bytes()

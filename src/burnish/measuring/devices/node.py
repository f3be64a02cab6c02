"""Starts js/device.mjs in Node on this machine, which makes it a device for WebAssembly."""

import base64
import json
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from burnish.compiler.linking.platforms.base import LIBM_FUNCTIONS
from burnish.compiler.linking.platforms.webassembly import REACTOR_FLAGS, export_flags, loader_text
from burnish.compiler.linking.toolchain import C_FLAGS, find_toolchain
from burnish.errors import DeviceError
from burnish.measuring.devices.connection import DeviceConnection
from burnish.measuring.devices.routes import NODE_URL, require
from burnish.measuring.process import HARNESS_SOURCE
from burnish.target.catalogue import PRESETS

OLDEST_NODE = 18
TRIPLE = PRESETS["wasm32"].triple
_HARNESS_FUNCTIONS = ("open", "close", "time", "time_ab", "expect", "compare")


def start_in_node(connection: DeviceConnection, token: str, timeout_s: float) -> None:
    """Give the program its token, the harness, and the loader with those of its internals that the program uses."""
    _check_version(require("node"))
    loader = loader_text("model.wasm") + "export { engineHas, TYPES };"
    message = {"token": token, "harness": base64.b64encode(_harness()).decode(), "loader": loader}
    connection.send(json.dumps(message).encode() + b"\n")
    connection.line_after(token, timeout_s)


def _check_version(node: str) -> None:
    said = subprocess.run([node, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout.strip()
    version = re.match(r"v(\d+)\.", said)
    if not version or int(version[1]) < OLDEST_NODE:
        cause = f"{node} is version {said}" if version else f"{node} does not tell its version"
        raise DeviceError(cause, where=f"cannot use {NODE_URL}", fix=f"install Node.js {OLDEST_NODE} or later")


@cache
def _harness() -> bytes:
    """Build the harness. It also lends its C library to the kernels that it loads."""
    toolchain = find_toolchain(TRIPLE)
    exports = export_flags(["malloc", "free", *LIBM_FUNCTIONS, *(f"harness_{name}" for name in _HARNESS_FUNCTIONS)])
    with tempfile.TemporaryDirectory(prefix="burnish-") as name:
        folder = Path(name)
        flags = [*C_FLAGS, *REACTOR_FLAGS, *exports, "-Wl,--import-table"]
        toolchain.run(*flags, toolchain.cached_object(HARNESS_SOURCE, folder), "-o", "harness.wasm", folder=folder)
        return (folder / "harness.wasm").read_bytes()

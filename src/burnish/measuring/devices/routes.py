"""From a device's URL to the command that gives a shell on it, or that is the device."""

import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from burnish.errors import DeviceError, OptionError
from burnish.target import HOST_TRIPLE

NODE_URL = "node://"
_FORMS = "write ssh://[user@]host[:port][/folder], adb://[serial][/folder], qemu:// or node://"
# V8 would start with its baseline compiler, Liftoff, and switch to optimised code in the middle of a timing.
_NODE = ("node", "--no-liftoff", str(Path(__file__).with_name("js") / "device.mjs"))
# Whatever the user has configured for logging in, this is a plain pipe to one command, and it listens nowhere.
_SSH = ("ssh", "-T", "-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes")
_PACKAGES = {"ssh": "OpenSSH's client", "adb": "Android's platform tools", "node": "Node.js"}


@dataclass(frozen=True, slots=True)
class Route:
    """How to get a shell on a device. It reads commands from standard input, so no login shell has to unquote them."""

    url: str
    shell: tuple[str, ...]
    folder: str = ""  # to work in, if the URL names one
    is_emulator: bool = False

    def unshared(self) -> "Route":
        """Return a route that bypasses ssh's shared connection (ControlMaster), which may have died unnoticed."""
        if self.shell[0] != "ssh":
            return self
        return replace(self, shell=("ssh", "-o", "ControlPath=none", *self.shell[1:]))


def find_route(url: object) -> Route:
    def refuse(cause: str) -> OptionError:
        return OptionError(cause, where=f"{url!r} is no device", fix=_FORMS)

    if url == "qemu://":
        return Route("qemu://", ("sh",), is_emulator=True)
    if url == NODE_URL:
        return Route(NODE_URL, _NODE)
    if not isinstance(url, str):
        raise refuse("it is not of a known form")
    parts = re.fullmatch(r"(ssh|adb)://([^/]*)(/.*)?", url, re.DOTALL)
    if not parts:
        raise refuse("it is not of a known form")
    scheme, place, folder = parts[1], parts[2], unquote(parts[3] or "").rstrip("/")
    if "\0" in unquote(url):
        raise refuse("it holds a null character")
    if scheme == "adb":
        serial = ["-s", unquote(place)] if place else []
        return Route(url, ("adb", *serial, "shell", "-T", "sh"), folder)
    user, _, address = place.rpartition("@")
    try:
        port = urlsplit(f"//{address}").port
    except ValueError as error:
        raise refuse(str(error).lower()) from error
    user, host = unquote(user), re.sub(r":[0-9]*$", "", address).strip("[]")
    # ssh hands both to a shell if the user's configuration has a ProxyCommand.
    if not re.fullmatch(r"\w[\w.:%+-]*|::[\w.:%]*", host):
        raise refuse(f"{host!r} is not the name of a host")
    if user and not re.fullmatch(r"\w[\w.@+-]*", user):
        raise refuse(f"{user!r} is not the name of a user")
    options = ["-l", user] if user else []
    if port is not None:
        options += ["-p", str(port)]
    return Route(url, (*_SSH, *options, "--", host, "sh"), folder)


def emulator(triple: str) -> tuple[str, ...]:
    """Return the QEMU command that runs a program for `triple`. $QEMU_CPU and $QEMU_LD_PREFIX configure it."""
    architecture = triple.partition("-")[0]
    command = (require(f"qemu-{architecture}"),)
    if triple == HOST_TRIPLE or "QEMU_LD_PREFIX" in os.environ:
        return command
    root = f"/usr/{architecture}-linux-{triple.rpartition('-')[2]}"
    if not os.path.isdir(root):
        fix = "set $QEMU_LD_PREFIX to a folder that has them; for glibc, Debian has libc6-arm64-cross and its like"
        raise DeviceError(f"there are no system libraries for {triple} in {root}", where="qemu://", fix=fix)
    return (*command, "-L", root)


def require(program: str) -> str:
    if not (path := shutil.which(program)):
        raise DeviceError(f"there is no `{program}` on $PATH", fix=f"install {_PACKAGES.get(program, 'qemu-user')}")
    return path

"""What some tests need beyond Python and a C compiler, how to tell that it is there, and how to get it.

A test says so with `@needs("qemu", "clang")`. Where one is missing, conftest.py skips the test and says so at the end.
"""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pytest

needs = pytest.mark.needs

PATH_WITH_SBIN = f"{os.environ['PATH']}:/usr/sbin"  # a user's path often lacks sshd's folder


@dataclass
class Need:
    probe: Callable[[], object]
    fix: str
    is_installable: bool = True  # False for what depends on the machine itself, which .ci/run cannot change

    @cached_property
    def is_met(self) -> bool:
        return bool(self.probe())


def _programs(names: str, packages: str = "") -> Need:
    return Need(lambda: all(map(shutil.which, names.split())), f"apt install {packages or names}")


def _succeeds(*commands: list[str]) -> bool:
    """Whether all these commands do, in a folder that holds the C program main.c."""
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/main.c", "w") as source:
            source.write("#include <stdlib.h>\nint main(void) { return EXIT_SUCCESS; }\n")
        try:
            return not any(subprocess.run(each, cwd=folder, capture_output=True).returncode for each in commands)
        except OSError:
            return False


def _has_sanitisers() -> bool:
    run = ["setarch", "-R", "./a.out"]
    return all(_succeeds(["cc", f"-fsanitize={kind}", "main.c"], run) for kind in ("address,undefined", "thread"))


def _has_model_hub() -> bool:
    download = "import huggingface_hub as hub; hub.hf_hub_download('Xenova/all-MiniLM-L6-v2', 'onnx/model.onnx')"
    return _succeeds([sys.executable, "-c", download])


NEEDS = {
    "adb": _programs("adb"),
    "chromium": _programs("chromium"),
    "clang": _programs("clang"),
    "cross gcc": Need(
        lambda: _succeeds(["aarch64-linux-gnu-gcc", "main.c"]),
        "apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
    ),
    "gcc": _programs("gcc"),
    "git": _programs("git"),
    "glibc": Need(lambda: platform.libc_ver()[0] == "glibc", "use a system with glibc", is_installable=False),
    "gold": _programs("ld.gold", "binutils"),
    "ip": _programs("ip", "iproute2, and put /usr/sbin on $PATH"),
    "libgomp": Need(
        lambda: _succeeds([sys.executable, "-c", "import ctypes; ctypes.CDLL('libgomp.so.1')"]), "apt install libgomp1"
    ),
    "lld": _programs("ld.lld", "lld"),
    "mingw": _programs("x86_64-w64-mingw32-gcc", "gcc-mingw-w64-x86-64-win32"),
    "mksh": _programs("mksh"),
    "model hub": Need(_has_model_hub, "allow downloads from Hugging Face", is_installable=False),
    "musl": _programs("musl-gcc", "musl-tools"),
    "namespaces": Need(
        lambda: _succeeds(["unshare", "-rn", "true"], ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "."]),
        "allow unprivileged user namespaces, so that `unshare -rmn true` works",
        is_installable=False,
    ),
    "node": _programs("node", "nodejs"),
    "qemu": _programs("qemu-aarch64 qemu-x86_64", "qemu-user"),
    "ray": Need(lambda: importlib.util.find_spec("ray"), 'pip install ".[cluster]"'),
    "sanitisers": Need(_has_sanitisers, "install the C compiler's ASan, UBSan and TSan, and allow `setarch -R true`"),
    "ssh": Need(
        lambda: shutil.which("ssh") and shutil.which("sshd", path=PATH_WITH_SBIN),
        "apt install openssh-client openssh-server",
    ),
    "static libc": Need(lambda: _succeeds(["cc", "-static", "main.c"]), "install libc.a, as from glibc-static"),
    "strace": _programs("strace"),
    "tcc": _programs("tcc"),
    "toybox": _programs("toybox"),
    "tsc": _programs("tsc", "node-typescript"),
    "wine": _programs("/usr/lib/wine/wine64 wineserver", "wine wine64"),
    "x86-64": Need(lambda: platform.machine() == "x86_64", "use an x86-64 machine", is_installable=False),
}


def missing_for(item: pytest.Item) -> list[str]:
    """The needs of a test, its parameters and its module that this machine does not meet."""
    names = {name for mark in item.iter_markers("needs") for name in mark.args}
    return sorted(name for name in names if not NEEDS[name].is_met)

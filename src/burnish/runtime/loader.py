"""Loads a shared library with the system's dynamic loader, and finds the cause when the loader refuses it."""

import ctypes
import mmap
import os
import platform
import re
import tempfile
import weakref
from itertools import count

from burnish.errors import LibraryError
from burnish.runtime.elf import find_sections

_loads = count()


def load_library(descriptor: int, where: str, *, is_temporary: bool, fix: str = "") -> ctypes.CDLL:
    """Load an open file. `fix` is the advice to give if no cause is found."""
    path = _unused_path(descriptor)
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        cause = str(error).removeprefix(f"{path}: ")
        if diagnosis := _mounted_noexec(descriptor, is_temporary) or _needs_newer_glibc(descriptor, where):
            cause, fix = diagnosis
        raise LibraryError(cause, where=f"cannot load {where}", fix=fix) from error


def unload_with(owner: object, library: ctypes.CDLL) -> None:
    """Unload `library` when `owner` is collected, but not at exit, when another thread may still be inside it."""
    handle = ctypes.c_void_p(library._handle)  # ctypes documents this attribute as public
    weakref.finalize(owner, ctypes.CDLL(None).dlclose, handle).atexit = False


def _unused_path(descriptor: int) -> str:
    """A path to the open file that this process has never loaded.

    `dlopen` caches libraries by the text of their path, and descriptors are reused, so /proc/PID/fd/N could return an
    earlier library. To make the text unique, the count of loads is written into it in binary, with "./" for 1 and "/"
    for 0. Neither changes which file the path names.
    """
    unique_part = "".join("./" if bit == "1" else "/" for bit in f"{next(_loads):b}")
    return f"/proc/{os.readlink('/proc/self')}/fd/{unique_part}{descriptor}"


def _mounted_noexec(descriptor: int, is_temporary: bool) -> tuple[str, str] | None:
    """The cause and the fix, if the file is on a mount that forbids execution."""
    if not os.fstatvfs(descriptor).f_flag & os.ST_NOEXEC:
        return None
    if is_temporary:
        cause = f"the temporary folder {tempfile.gettempdir()} is mounted noexec"
        return cause, "set $TMPDIR to a folder that allows execution"
    return "its folder is mounted noexec", "move it to a folder that allows execution"


def _needs_newer_glibc(descriptor: int, where: str) -> tuple[str, str] | None:
    """The cause and the fix, if the library needs a later glibc than this machine's."""
    libc, version = platform.libc_ver()
    if libc != "glibc" or not os.fstat(descriptor).st_size:
        return None
    needed = needed_glibc(memoryview(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)), where)
    if needed <= tuple(map(int, version.split("."))):
        return None
    fix = f"compile it on this machine, or anywhere with --target {platform.machine()}-linux-gnu.{version}"
    return f"it needs glibc {needed[0]}.{needed[1]}, and this machine has {version}", fix


def needed_glibc(content: memoryview, where: str) -> tuple[int, int]:
    """The latest version of glibc that a library's dynamic string table names."""
    names = bytes(content[find_sections(content, where).get(".dynstr", slice(0))])
    return max(((int(a), int(b)) for a, b in re.findall(rb"\0GLIBC_(\d+)\.(\d+)", names)), default=(0, 0))

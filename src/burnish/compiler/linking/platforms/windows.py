"""Links a DLL, and writes its import library.

The DLL takes its few functions straight from Windows' own libraries, so that zig need not build MinGW's.
"""

import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from burnish.compiler.linking.data_object import DataSection
from burnish.compiler.linking.platforms.base import LIBM_FUNCTIONS, Link, Platform
from burnish.compiler.linking.toolchain import Toolchain
from burnish.runtime.containers import COFF_HEADER, COFF_SECTION, PE_NAMES
from burnish.runtime.header import exported_symbols, header_text
from burnish.runtime.manifest import Manifest

_KERNEL32 = """
    AcquireSRWLockExclusive CloseHandle GetCurrentProcess GetLogicalProcessorInformation GetProcessAffinityMask
    GetTickCount64 GlobalMemoryStatusEx InitializeConditionVariable InitializeSRWLock QueryPerformanceCounter
    QueryPerformanceFrequency ReleaseSRWLockExclusive Sleep SleepConditionVariableSRW SwitchToThread
    TryAcquireSRWLockExclusive VirtualAlloc VirtualFree WaitForSingleObject WakeAllConditionVariable"""
_UCRT = """
    __stdio_common_vsprintf _aligned_free _aligned_malloc _beginthreadex calloc free getenv malloc memcmp memcpy memmove
    memset strcmp strlen"""
IMPORTS = {"kernel32.dll": _KERNEL32.split(), "ucrtbase.dll": [*_UCRT.split(), *LIBM_FUNCTIONS]}  # all that it may use

_AMD64 = 0x8664
_READ_ONLY_DATA = 0x40000040
_SYMBOL = struct.Struct("<4xIIhHBB")  # the name's place among the strings, value, section, type, class, extra entries
_EXTERNAL = 2


class Windows(Platform):
    most_weight_bytes = 0x70000000  # Windows loads no image beyond 0x77000000 bytes
    most_memory_bytes = 2**63

    def link(self, link: Link, path: Path) -> None:
        with (link.folder / "data.obj").open("wb") as file:
            _write_data_object(file, link.sections)
        (link.folder / "exports.def").write_text(_definitions(exported_symbols(link.manifest.name)))
        support = link.toolchain.cached_object(Path(__file__).with_name("windows_support.c"), link.folder)
        libraries = [_import_library(dll, symbols, link.folder) for dll, symbols in IMPORTS.items()]
        # The DLL records this name, and a program that MinGW links against the DLL itself looks for it by that.
        output = Path(tempfile.mkdtemp(dir=link.folder), link.file_name)
        flags = ("-nostdlib", "-rtlib=none", "-shared", "-s", "-o", output)
        link.toolchain.run(*link.arguments, "data.obj", "exports.def", support, *libraries, *flags, folder=link.folder)
        shutil.copyfile(output, path)

    def side_files(self, manifest: Manifest, file_name: str) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
            library = _import_library(file_name, exported_symbols(manifest.name), Path(folder))
            return {".lib": library.read_bytes(), ".h": header_text(manifest).encode()}


def _definitions(symbols: Iterable[str]) -> str:
    return "\n".join(["EXPORTS", *symbols, ""])


def _import_library(dll: str, symbols: Iterable[str], folder: Path) -> Path:
    (folder / "imports.def").write_text(_definitions(symbols))
    path = folder / f"{dll}.lib"
    arguments = ("-m", "i386:x86-64", "-d", "imports.def", "-D", dll, "-l", path)
    Toolchain((sys.executable, "-m", "ziglang", "dlltool")).run(*arguments, folder=folder)
    return path


def _write_data_object(file: BinaryIO, sections: Sequence[DataSection]) -> None:
    """Write a COFF object that holds only data."""
    headers, symbols, strings = [], [], b""
    file.write(bytes(COFF_HEADER.size + len(sections) * COFF_SECTION.size))
    for number, section in enumerate(sections, start=1):
        start = file.tell()
        file.writelines(section.chunks)
        flags = _READ_ONLY_DATA | section.alignment.bit_length() << 20
        headers.append(COFF_SECTION.pack(PE_NAMES[section.name], 0, 0, file.tell() - start, start, flags))
        if section.symbol:
            symbols.append(_SYMBOL.pack(4 + len(strings), 0, number, 0, _EXTERNAL, 0))
            strings += section.symbol.encode() + b"\0"
    header = COFF_HEADER.pack(_AMD64, len(sections), 0, file.tell(), len(symbols), 0, 0)
    file.writelines([*symbols, struct.pack("<I", 4 + len(strings)), strings])  # the strings' size counts itself
    file.seek(0)
    file.writelines([header, *headers])

"""Links a DLL, and writes its import library."""

import shutil
import struct
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from burnish.compiler.linking.data_object import DataSection
from burnish.compiler.linking.platforms.base import Link, Platform
from burnish.compiler.linking.toolchain import Toolchain
from burnish.runtime.containers import COFF_HEADER, COFF_SECTION, PE_NAMES
from burnish.runtime.header import exported_symbols, header_text
from burnish.runtime.manifest import Manifest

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
        (link.folder / "exports.def").write_text(_exports(link.manifest))
        arguments = (*link.arguments, "data.obj", "exports.def", "-shared", "-s", "-o", "library.dll")
        link.toolchain.run(*arguments, folder=link.folder)
        shutil.copyfile(link.folder / "library.dll", path)

    def side_files(self, manifest: Manifest, file_name: str) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
            Path(folder, "exports.def").write_text(_exports(manifest))
            arguments = ("-m", "i386:x86-64", "-d", "exports.def", "-D", file_name, "-l", "import.lib")
            Toolchain((sys.executable, "-m", "ziglang", "dlltool")).run(*arguments, folder=Path(folder))
            return {".lib": Path(folder, "import.lib").read_bytes(), ".h": header_text(manifest).encode()}


def _exports(manifest: Manifest) -> str:
    return "\n".join(["EXPORTS", *exported_symbols(manifest.name), ""])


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

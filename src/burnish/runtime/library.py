"""A library on disk. It is checked and read as plain data; none of its code runs here."""

import json
import mmap
import os
import stat
import weakref
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from burnish.errors import LibraryError
from burnish.files import make_executable
from burnish.runtime.containers import find_sections
from burnish.runtime.manifest import (
    CONSTANTS_SECTION,
    DATA_SECTION,
    MANIFEST_SECTION,
    SOURCES_SECTION,
    Manifest,
)


class LibraryFile:
    """A mapped library file. It is held open, so it stays valid even if its path is deleted or replaced."""

    def __init__(self, path: Path, *, is_temporary: bool = False) -> None:
        self.is_temporary = is_temporary
        where = "the compiled model" if is_temporary else str(path)
        self.where = where  # for error messages
        try:
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe must not block.
            weakref.finalize(self, os.close, self.descriptor)
            status = os.fstat(self.descriptor)
            if not stat.S_ISREG(status.st_mode) or not status.st_size:
                raise LibraryError(
                    "it is empty, or not a file", where=where, fix="name a library from `burnish compile`"
                )
            self.content = memoryview(mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ))
        except OSError as error:
            raise LibraryError(error.strerror or str(error), where=f"cannot read {where}") from error
        places = find_sections(self.content, where)
        self.sections = {name: self.content[place] for name, place in places.items()}
        if MANIFEST_SECTION not in self.sections:
            raise LibraryError("it is not a burnish library", where=where, fix="make one with `burnish compile`")
        self.manifest = Manifest.decode(bytes(self.sections[MANIFEST_SECTION]), where)
        if len(self.sections.get(CONSTANTS_SECTION, b"")) < self.manifest.weight_bytes:
            raise LibraryError("its weights are truncated", where=where, fix="copy or compile it again")

    def read_constants(self) -> list[NDArray[np.generic]]:
        table = self.sections.get(CONSTANTS_SECTION, b"")
        return [
            np.frombuffer(table[entry.offset : entry.offset + entry.bytes], entry.dtype).reshape(entry.shape)
            for entry in self.manifest.constants
        ]

    def stream_constants(self) -> list[NDArray[np.generic]]:
        return self.read_constants()

    def read_data(self, module: int) -> bytes:
        start, end = self.manifest.modules[module].data or (0, 0)
        return bytes(self.sections.get(DATA_SECTION, b"")[start:end])

    def read_sources(self) -> dict[str, dict[str, str]]:
        try:
            sources: dict[str, dict[str, str]] = json.loads(zlib.decompress(self.sections[SOURCES_SECTION]))
        except (KeyError, ValueError, zlib.error) as error:
            fix = "inspect the model instead, with the same --target"
            raise LibraryError("its sources have been stripped or damaged", where=self.where, fix=fix) from error
        return sources

    def write_library(self, path: Path) -> None:
        path.write_bytes(self.content)
        make_executable(path)

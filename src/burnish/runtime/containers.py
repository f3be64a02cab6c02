"""Finds the sections of a library in any of its formats: ELF, Windows' PE, or WebAssembly."""

import struct

from burnish.errors import LibraryError
from burnish.runtime import elf
from burnish.runtime.manifest import (
    CONSTANTS_ALIGNMENT,
    CONSTANTS_SECTION,
    DATA_SECTION,
    MANIFEST_SECTION,
    SOURCES_SECTION,
)

# A DLL's sections have names of at most 8 characters.
PE_NAMES = {MANIFEST_SECTION: b".bmanif", SOURCES_SECTION: b".bsource", CONSTANTS_SECTION: b".bweight"}
COFF_HEADER = struct.Struct("<HHIIIHH")  # machine, sections, time, symbols' place and count, optional header, flags
COFF_SECTION = struct.Struct("<8sIIII12xI")  # name, size and address in memory, size and place in the file, flags
_WASM_MAGIC = b"\0asm\1\0\0\0"


def find_sections(content: memoryview, where: str) -> dict[str, slice]:
    """Where the contents of each section lie in the file."""
    if bytes(content[:2]) == b"MZ":
        find = _pe_sections
    elif content[: len(_WASM_MAGIC)] == _WASM_MAGIC:
        find = _wasm_sections
    else:
        return _elf_sections(content, where)
    damaged = LibraryError("it is truncated or damaged", where=where, fix="copy or compile it again")
    try:
        places = find(content)
    except (struct.error, IndexError) as error:
        raise damaged from error
    if any(place.stop > len(content) for place in places.values()):
        raise damaged
    return places


def _elf_sections(content: memoryview, where: str) -> dict[str, slice]:
    places = elf.find_sections(content, where)
    for name in places.keys() & {CONSTANTS_SECTION, DATA_SECTION}:
        # A linker may start these sections with padding. Their contents begin at the first aligned offset.
        places[name] = slice(places[name].start + -places[name].start % CONSTANTS_ALIGNMENT, places[name].stop)
    return places


def _pe_sections(content: memoryview) -> dict[str, slice]:
    header_at = struct.unpack_from("<I", content, 0x3C)[0] + len(b"PE\0\0")
    _, count, _, _, _, optional_size, _ = COFF_HEADER.unpack_from(content, header_at)
    long_names, places = {short: name for name, short in PE_NAMES.items()}, {}
    for number in range(count):
        at = header_at + COFF_HEADER.size + optional_size + number * COFF_SECTION.size
        short, size, _, _, start, _ = COFF_SECTION.unpack_from(content, at)
        if name := long_names.get(short.rstrip(b"\0")):
            places[name] = slice(start, start + size)
    return places


def _wasm_sections(content: memoryview) -> dict[str, slice]:
    """The custom sections, which are those of kind 0. Each starts with its name."""
    places, at = {}, len(_WASM_MAGIC)
    while at < len(content):
        size, start = _leb128(content, at + 1)
        if content[at] == 0:
            length, name_at = _leb128(content, start)
            name = bytes(content[name_at : name_at + length]).decode(errors="replace")
            places[name] = slice(name_at + length, start + size)
        at = start + size
    return places


def _leb128(content: memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = 0
    for length in range(5):
        value |= (content[at + length] & 0x7F) << 7 * length
        if content[at + length] < 0x80:
            break
    return value, at + length + 1

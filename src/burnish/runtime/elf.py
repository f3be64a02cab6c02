"""Just enough of ELF to find a library's sections, and to tell a whole one from one that would crash the loader."""

import struct

from burnish.errors import LibraryError

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = struct.Struct("<16xH2x4x8xQQ4x2xHHHHH")
_SEGMENT = struct.Struct("<8xQ16xQ")
_SECTION = struct.Struct("<II16xQQ")
_SHARED_OBJECT, _NO_BITS = 3, 8


def is_elf(start: bytes) -> bool:
    return start[:4] == _MAGIC[:4]


def find_sections(content: memoryview, where: str) -> dict[str, slice]:
    """Where each section lies in the file."""

    def part(offset: int, size: int) -> memoryview:
        if offset + size > len(content):
            cause = f"it is truncated or damaged: it has {len(content)} bytes and needs at least {offset + size}"
            raise LibraryError(cause, where=where, fix="copy or compile it again")
        return content[offset : offset + size]

    def table(entry: struct.Struct, offset: int, size: int, count: int) -> list[tuple[int, ...]]:
        return [entry.unpack_from(part(offset + n * size, max(size, entry.size))) for n in range(count)]

    foreign = LibraryError(
        "it is not a shared library for 64-bit Linux", where=where, fix="make one with `burnish compile`"
    )
    if not _MAGIC.startswith(content[: len(_MAGIC)]):
        raise foreign
    kind, segments_at, sections_at, *counts, names_index = _HEADER.unpack(part(0, _HEADER.size))
    if kind != _SHARED_OBJECT:
        raise foreign
    for offset, size in table(_SEGMENT, segments_at, *counts[:2]):
        part(offset, size)
    headers = table(_SECTION, sections_at, *counts[2:])
    names = bytes(part(*headers[names_index][2:])) if names_index < len(headers) else b""
    return {
        names[name:].partition(b"\0")[0].decode(errors="replace"): slice(offset, offset + len(part(offset, size)))
        for name, section_type, offset, size in headers
        if section_type != _NO_BITS
    }

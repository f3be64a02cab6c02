"""Makes the inputs of a link: program.c, the data sections, and the object files of the modules."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from burnish.compiler.linking.data_object import DataSection
from burnish.compiler.linking.modules import Module
from burnish.compiler.linking.splicing import FILLER_BYTE
from burnish.compiler.linking.tables import ProgramTables
from burnish.compiler.linking.toolchain import C_FLAGS, Toolchain
from burnish.runtime.header import fill_template
from burnish.runtime.manifest import (
    CONSTANTS_ALIGNMENT,
    CONSTANTS_SECTION,
    DATA_SECTION,
    MANIFEST_SECTION,
    SOURCES_SECTION,
    Manifest,
)

KERNELS_ARCHIVE = "kernels.a"
Chunks: TypeAlias = Iterable[bytes | memoryview]


def program_source(manifest: Manifest, kernel_symbols: Sequence[str], tables: ProgramTables) -> str:
    """Return program.c: the runtime's tables for this model, and the library's exported functions."""
    name = manifest.name
    program = [
        '#include "program.h"',
        f"extern const char {name}_weights[], {name}_module_data[];",
        f"#define BRT_WEIGHTS {name}_weights",
        f"#define BRT_DATA {name}_module_data",
        "#define BRT_FEATURES(...) (const char *const[]){__VA_ARGS__}",
        *(f"burnish_kernel {symbol};" for symbol in kernel_symbols),
        tables.text,
        fill_template("exports.c.in", name),
    ]
    return "\n".join(program)


def data_sections(
    manifest: Manifest, modules: Sequence[Module], sources: dict[str, dict[str, str]], table: Chunks
) -> list[DataSection]:
    """Return the sections of data.o: the manifest, the sources, any data of modules, and last the constant table."""
    name, data = manifest.name, bytearray()
    for module, info in zip(modules, manifest.modules, strict=True):
        if module.data is not None and info.data:
            padding = bytes(info.data[0] - len(data))
            data += padding + module.data
    sections = [
        DataSection(MANIFEST_SECTION, [manifest.encode()]),
        DataSection(SOURCES_SECTION, [zlib.compress(json.dumps(sources).encode(), 1)], is_mapped=False),
    ]
    if any(info.data for info in manifest.modules):
        chunks = memoryview(data), FILLER_BYTE
        sections.append(DataSection(DATA_SECTION, chunks, f"{name}_module_data", CONSTANTS_ALIGNMENT))
    return [*sections, DataSection(CONSTANTS_SECTION, table, f"{name}_weights", CONSTANTS_ALIGNMENT, is_large=True)]


def write_module_objects(modules: Sequence[Module], toolchain: Toolchain, folder: Path) -> Iterator[str]:
    """Write or compile each module's objects in `folder`, and yield their names. The last module is the root."""
    for number, module in enumerate(modules):
        stem = "kernels" if module is modules[-1] else f"module_{number}"
        if module is modules[-1] and len(module.objects) > 1 and not module.source:
            _write_archive(folder / KERNELS_ARCHIVE, module.objects)
            yield KERNELS_ARCHIVE
            continue
        for part, content in enumerate(module.objects):
            file = f"{stem}_{part}.o" if part or module.source else f"{stem}.o"
            (folder / file).write_bytes(content)
            yield file
        if module.source:
            (folder / f"{stem}.c").write_text(module.source, encoding="utf-8")
            # A module's code runs after the CPU check. The baseline's flags would override a CPU that it names.
            names_cpu = any(flag.startswith(("-march=", "-mcpu=")) for flag in module.compile_flags)
            compiler = Toolchain(toolchain.command) if names_cpu else toolchain
            compiler.run(*C_FLAGS, *module.compile_flags, "-c", f"{stem}.c", "-o", f"{stem}.o", folder=folder)
            yield f"{stem}.o"


def _write_archive(path: Path, objects: Iterable[bytes]) -> None:
    """Write a static library. It has no symbol index, since --whole-archive needs none.

    Linkers are slow with thousands of files, and zig holds them all open. One archive avoids both problems.
    """
    with path.open("wb") as file:
        file.write(b"!<arch>\n")
        for number, content in enumerate(objects):
            name, date, owner, group, mode = f"{number}.o/", 0, 0, 0, 644
            header = f"{name:<16}{date:<12}{owner:<6}{group:<6}{mode:<8}{len(content):<10}`\n"
            file.writelines([header.encode(), content])
            if len(content) % 2:  # members start at even offsets
                file.write(b"\n")


def link_arguments(objects: Iterable[str]) -> Iterator[str]:
    for file in objects:
        if file == KERNELS_ARCHIVE:
            yield from ("-Wl,--whole-archive", file, "-Wl,--no-whole-archive")
        else:
            yield file

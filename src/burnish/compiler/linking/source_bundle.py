"""Writes a source bundle: a model as C99 source and a file of weights, for the user's own compiler."""

import re
from collections.abc import Sequence
from pathlib import Path

from burnish.compiler.linking.tables import ProgramTables
from burnish.errors import BuildError
from burnish.runtime.header import C_FOLDER, fill_template, header_text
from burnish.runtime.manifest import CONSTANTS_ALIGNMENT, CONSTANTS_SECTION, Manifest

_RUNTIME = "burnish_runtime"


def _included_bytes(section: str, symbol: str, file: str) -> str:
    """Assembly that makes a file's bytes a hidden symbol."""
    return f"""\
    .section {section}, "a", %progbits
    .balign {CONSTANTS_ALIGNMENT}
    .globl {symbol}
    .hidden {symbol}
{symbol}:
    .incbin "{file}"
    .section .note.GNU-stack, "", %progbits
"""


def bundle_header(manifest: Manifest, tables: ProgramTables) -> str:
    name = manifest.name
    weight_bytes = manifest.weight_bytes + 1  # The table ends with a spare byte, so that it is never empty.
    sizes = [f"#define {name}_WEIGHT_BYTES {weight_bytes}"]
    if tables.memory_bytes is not None:
        sizes.append(f"#define {name}_MEMORY_BYTES {tables.memory_bytes} /* no dimension is free */")
    return "\n".join([header_text(manifest), fill_template("bundle.h.in", name, sizes="\n".join(sizes))])


def write_source_bundle(manifest: Manifest, kernels: Sequence[str], tables: ProgramTables, folder: Path) -> list[str]:
    """Write the sources into `folder`, which has the weights already. Return the names of the bundle's files."""
    name = manifest.name
    if any(f"<{name}.h>" in path.read_text() for path in C_FOLDER.glob("*.[ch]")):
        raise BuildError(f"the bundle's {name}.h would hide the C library's", fix="give the model another --name")
    head = f"""\
/* The model, as burnish {manifest.compiler} wrote it. {name}.h has its interface.
 * Compile this one file as C99, and link it with the maths library.
 * -DBURNISH_SESSIONS adds sessions with threads, which need C11, Linux and {name}_weights.s. */
#define BRT_VALUE_COUNT {tables.value_count}
#include "{_RUNTIME}/bundle.h"

#include "{name}.h"

#define BRT_FEATURES(...) (const char *const[]){{NULL}}
#ifdef BURNISH_SESSIONS
#define BRT_WEIGHTS {name}_weights
#else
#define BRT_WEIGHTS NULL
#endif"""
    static_kernels = (re.sub(r"^int32_t ", "static int32_t ", kernel, flags=re.MULTILINE) for kernel in kernels)
    parts = [
        head,
        *static_kernels,
        tables.text,
        *(fill_template(file, name) for file in ("exports.c.in", "bundle.c.in")),
    ]
    files = {
        f"{name}.c": "\n\n".join(parts),
        f"{name}.h": bundle_header(manifest, tables),
        f"{name}_weights.s": _included_bytes(CONSTANTS_SECTION, f"{name}_weights", f"{name}.weights"),
    }
    for file, text in files.items():
        (folder / file).write_text(text)
    _copy_runtime(folder / _RUNTIME)
    return [*files, f"{name}.weights", _RUNTIME]


def _copy_runtime(destination: Path) -> None:
    """Copy bundle.h, and every file of the runtime that it includes, directly or not."""
    destination.mkdir()
    waiting = ["bundle.h"]
    while waiting:
        file = waiting.pop()
        text = (C_FOLDER / file).read_text()
        (destination / file).write_text(text)
        waiting += re.findall(r'^#include "(.+)"', text, re.MULTILINE)

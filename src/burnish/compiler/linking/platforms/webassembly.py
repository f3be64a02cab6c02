"""Links a WebAssembly module, and writes its loader for JavaScript.

The manifest and the weights follow the code, as custom sections. The code reserves memory for the weights, and the
loader copies them there. So neither the linker nor the engine's compiler ever reads them.
"""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from string import Template
from typing import BinaryIO
from urllib.parse import quote

from burnish.compiler.linking.data_object import DataSection
from burnish.compiler.linking.platforms.base import Link, Platform
from burnish.compiler.linking.toolchain import Toolchain
from burnish.runtime.manifest import CONSTANTS_ALIGNMENT, SOURCES_SECTION, Manifest
from burnish.runtime.signature import TensorInfo

REACTOR_FLAGS = ("-mexec-model=reactor", "-s")  # for a module with no `main`
_EXPORTS = ("weights", "session_create", "session_run", "private_profile")
_SIZE_BYTES = 5  # of a section's size, which is padded so that it can be filled in afterwards
# JavaScript's array for each element type whose name does not give it, as float32 gives Float32Array.
_ARRAYS = {"bool": "Uint8Array", "float16": "Uint16Array", "bfloat16": "Uint16Array"}
_ARRAYS |= {"int64": "BigInt64Array", "uint64": "BigUint64Array"}
_INPUT_ARRAYS = _ARRAYS | {"uint8": "Uint8Array | Uint8ClampedArray"}  # the latter holds a canvas's pixels


class WebAssembly(Platform):
    most_weight_bytes = 2**31 - 2**26  # the file is read whole, and Node and browsers stop at 2 GiB
    most_memory_bytes = 2**32 - 2**26

    def link(self, link: Link, path: Path) -> None:
        name, size = link.manifest.name, link.manifest.weight_bytes + 1
        (link.folder / "weights.c").write_text(f"_Alignas({CONSTANTS_ALIGNMENT}) char {name}_weights[{size}];\n")
        flags = [*REACTOR_FLAGS, *export_flags(["malloc", "free", *(f"{name}_{each}" for each in _EXPORTS)])]
        link.toolchain.run(*link.arguments, "weights.c", *flags, "-o", "library.wasm", folder=link.folder)
        with path.open("wb") as file:
            file.write((link.folder / "library.wasm").read_bytes())
            for section in link.sections:
                if section.name != SOURCES_SECTION:  # The kernels' IR would more than double the code to download.
                    _write_custom_section(file, section)

    def side_files(self, manifest: Manifest, file_name: str) -> dict[str, bytes]:
        opening = f"/* Written by burnish {manifest.compiler} for the target {manifest.target}. */\n\n"
        inputs, outputs = _fields(manifest.inputs, _INPUT_ARRAYS), _fields(manifest.outputs, _ARRAYS)
        types = opening + _filled("loader.d.mts.in", inputs=inputs, outputs=outputs)
        # TypeScript looks for the last beside a .mjs file.
        texts = {".mjs": opening + loader_text(file_name), ".d.ts": types, ".d.mts": types}
        return {suffix: text.encode() for suffix, text in texts.items()}


class SideModule:
    """The build function for the tuner's candidates: a shared library, which imports its memory and the C library."""

    output_format = "wasm"

    def __call__(self, output: str, objects: list[str], /) -> None:
        flags = ("-shared", "--experimental-pic", "--unresolved-symbols=import-dynamic", "-s")
        linker = Toolchain((sys.executable, "-m", "ziglang", "wasm-ld"))
        linker.run(*flags, *objects, "-o", output, folder=Path(output).parent)


def export_flags(symbols: Iterable[str]) -> list[str]:
    return [f"-Wl,--export={symbol}" for symbol in symbols]


def loader_text(file_name: str) -> str:
    """The ES module that loads the model, by default from `file_name` beside it."""
    return _filled("loader.mjs.in", file=f'"./{quote(os.fsencode(file_name))}"')


def _filled(template: str, **values: str) -> str:
    return Template(Path(__file__).with_name(template).read_text()).safe_substitute(values)


def _fields(ports: list[TensorInfo], irregular: dict[str, str]) -> str:
    """The fields of a TypeScript interface."""
    arrays = {port.name: irregular.get(port.dtype.name, f"{port.dtype.name.capitalize()}Array") for port in ports}
    return "\n".join(f"  {json.dumps(name)}: Tensor<{array}>;" for name, array in arrays.items())


def _write_custom_section(file: BinaryIO, section: DataSection) -> None:
    file.write(bytes(1 + _SIZE_BYTES))
    start = file.tell()
    file.writelines([bytes([len(section.name)]), section.name.encode()])
    file.writelines(section.chunks)
    end = file.tell()
    groups = [(end - start) >> 7 * n & 0x7F for n in range(_SIZE_BYTES)]  # LEB128
    file.seek(start - _SIZE_BYTES)
    file.write(bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]]))
    file.seek(end)

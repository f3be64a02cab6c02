"""Links a WebAssembly module, and writes its loader for JavaScript.

The manifest and the weights follow the code, as custom sections. The code reserves memory for the weights, and the
loader copies them there. So neither the linker nor the engine's compiler ever reads them.
"""

import json
from pathlib import Path
from string import Template
from typing import BinaryIO

from burnish.compiler.linking.data_object import DataSection
from burnish.compiler.linking.platforms.base import Link, Platform
from burnish.runtime.manifest import CONSTANTS_ALIGNMENT, Manifest
from burnish.runtime.signature import TensorInfo

_SIZE_BYTES = 5  # of a section's size, which is padded so that it can be filled in afterwards
# JavaScript's array for each element type whose name does not give it, as float32 gives Float32Array.
_ARRAYS = {"bool": "Uint8Array", "float16": "Uint16Array", "bfloat16": "Uint16Array"}
_ARRAYS |= {"int64": "BigInt64Array", "uint64": "BigUint64Array"}


class WebAssembly(Platform):
    most_weight_bytes = 2**31 - 2**26  # the file is read whole, and Node and browsers stop at 2 GiB
    most_memory_bytes = 2**32 - 2**26

    def link(self, link: Link, path: Path) -> None:
        name, size = link.manifest.name, link.manifest.weight_bytes + 1
        (link.folder / "weights.c").write_text(f"_Alignas({CONSTANTS_ALIGNMENT}) char {name}_weights[{size}];\n")
        exports = ["malloc", "free", *(f"{name}_{each}" for each in ("weights", "session_create", "session_run"))]
        flags = ["-mexec-model=reactor", "-s", *(f"-Wl,--export={symbol}" for symbol in exports)]
        link.toolchain.run(*link.arguments, "weights.c", *flags, "-o", "library.wasm", folder=link.folder)
        with path.open("wb") as file:
            file.write((link.folder / "library.wasm").read_bytes())
            for section in link.sections:
                _write_custom_section(file, section)

    def side_files(self, manifest: Manifest, file_name: str) -> dict[str, bytes]:
        values = {
            "opening": f"/* Written by burnish {manifest.compiler} for the target {manifest.target}. */",
            "file": json.dumps(file_name),
            "inputs": _fields(manifest.inputs),
            "outputs": _fields(manifest.outputs),
        }
        loader, types = (
            Template(Path(__file__).with_name(file).read_text()).safe_substitute(values).encode()
            for file in ("loader.mjs.in", "loader.d.mts.in")
        )
        return {".mjs": loader, ".d.ts": types, ".d.mts": types}  # TypeScript looks for the last beside a .mjs file


def _fields(ports: list[TensorInfo]) -> str:
    """The fields of a TypeScript interface."""
    arrays = {port.name: _ARRAYS.get(port.dtype.name, f"{port.dtype.name.capitalize()}Array") for port in ports}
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

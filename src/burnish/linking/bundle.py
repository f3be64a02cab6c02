"""Everything that goes into a library, and the link that makes one of it."""

import json
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import BuildError
from burnish.ir.scalars import Array
from burnish.linking.constants import ConstantTable
from burnish.linking.tables import Step
from burnish.linking.toolchain import C_FLAGS, find_toolchain
from burnish.runtime.manifest import CONSTANTS_ALIGNMENT, CONSTANTS_SECTION, MANIFEST_SECTION, SOURCES_SECTION, Manifest

_DATA = f"""\
    .section {MANIFEST_SECTION}, "a", %progbits
    .incbin "manifest.json"

    .section {SOURCES_SECTION}, "", %progbits
    .incbin "sources.json.z"

    .section {CONSTANTS_SECTION}, "a", %progbits
    .balign {CONSTANTS_ALIGNMENT}
    .globl brt_constants
    .hidden brt_constants
brt_constants:
    .incbin "constants.bin"

    .section .note.GNU-stack, "", %progbits
"""


@dataclass(frozen=True, slots=True)
class Bundle:
    manifest: Manifest
    kernels_object: bytes
    program_source: str
    constants: ConstantTable
    sources: dict[str, dict[str, str]]  # by format, then by function
    steps: Sequence[Step]

    def read_constants(self) -> list[Array]:
        return [array.view() for array in self.constants.arrays]

    def read_sources(self) -> dict[str, dict[str, str]]:
        return self.sources

    def write_library(self, path: Path) -> None:
        toolchain = find_toolchain(self.manifest.architecture)
        with tempfile.TemporaryDirectory(prefix="burnish-") as name:
            folder = Path(name)
            files = {
                "kernels.o": self.kernels_object,
                "program.c": self.program_source.encode(),
                "data.s": _DATA.encode(),
                "manifest.json": self.manifest.encode(),
                "sources.json.z": zlib.compress(json.dumps(self.sources).encode(), 1),
            }
            try:
                for file, content in files.items():
                    (folder / file).write_bytes(content)
                self.constants.write(folder / "constants.bin")
            except OSError as error:
                raise BuildError(str(error.strerror), where=f"cannot write in {folder}", fix="set $TMPDIR") from error
            toolchain.run(
                *C_FLAGS,
                "-O0",  # tables, and a little code that runs once a run
                "-shared",
                "-pipe",
                *("program.c", "data.s", "kernels.o", toolchain.runtime_object(folder)),
                *("-o", path.absolute(), "-Wl,-z,defs", "-Wl,--no-gc-sections", "-lm", "-pthread"),
                folder=folder,
            )

"""What the platforms beside Linux have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.compiler.ir.scalars import TRANSCENDENTALS
from burnish.compiler.linking.data_object import DataSection
from burnish.compiler.linking.platforms.objects import ObjectFormat, Opaque
from burnish.compiler.linking.toolchain import Toolchain
from burnish.runtime.manifest import Manifest

# What a kernel may call in the C library. LLVM calls the rounding functions where a CPU has no instruction for them.
LIBM_FUNCTIONS = tuple(
    name + suffix for name in sorted({*TRANSCENDENTALS, "fmod", "floor", "ceil", "rint"}) for suffix in ("", "f")
)


@dataclass(frozen=True, slots=True)
class Link:
    """A link that is ready to run in `folder`."""

    manifest: Manifest
    toolchain: Toolchain
    folder: Path
    file_name: str  # what the library will be called
    arguments: Sequence[str]  # for the C compiler: its flags, program.c, the kernels and the runtime
    sections: Sequence[DataSection]  # the manifest, the sources and the weights


class Platform(ABC):
    objects: ObjectFormat = Opaque()
    most_weight_bytes: int
    most_memory_bytes: int  # for the weights and a session's tensors together

    @abstractmethod
    def link(self, link: Link, path: Path) -> None:
        """Write the library to `path`."""

    @abstractmethod
    def side_files(self, manifest: Manifest, file_name: str) -> dict[str, bytes]:
        """The files that go beside the library, by their suffixes."""

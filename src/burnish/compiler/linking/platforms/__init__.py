"""Links for the platforms whose files are not ELF. They take only native kernels, and ziglang links them."""

from burnish.compiler.linking.platforms.base import Platform
from burnish.compiler.linking.platforms.objects import Elf, ObjectFormat
from burnish.compiler.linking.platforms.webassembly import WebAssembly
from burnish.compiler.linking.platforms.windows import Windows
from burnish.target.systems import WEBASSEMBLY, WINDOWS, System, system_of

_PLATFORMS: dict[System, Platform] = {WINDOWS: Windows(), WEBASSEMBLY: WebAssembly()}


def other_platform(triple: str) -> Platform | None:
    """None for Linux and Android."""
    return _PLATFORMS.get(system_of(triple))


def object_format(triple: str) -> ObjectFormat:
    platform = other_platform(triple)
    return platform.objects if platform else Elf()

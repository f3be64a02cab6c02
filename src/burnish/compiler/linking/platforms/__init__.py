"""Links for the platforms whose files are not ELF. They take only native kernels, and ziglang links them."""

from burnish.compiler.linking.platforms.base import Platform
from burnish.compiler.linking.platforms.webassembly import WebAssembly
from burnish.compiler.linking.platforms.windows import Windows
from burnish.target import system_of

_PLATFORMS: dict[str, Platform] = {"Windows": Windows(), "WebAssembly": WebAssembly()}


def other_platform(triple: str) -> Platform | None:
    """None for Linux and Android."""
    return _PLATFORMS.get(system_of(triple))

"""The systems that a library can be for, and all in which they differ outside `compiler/linking/platforms`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class System:
    name: str
    is_elf: bool = True
    interface_suffix: str = ".h"  # of the file beside a library through which programs call it
    holds_file_name: bool = False  # Programs look for a library by a name inside it, which must be its file's.
    is_engine: bool = False  # An engine hides the CPU, has one thread, and must accept all of a library's code.
    device: str = ""  # the URL by which a Linux machine runs its libraries, if it has its own


LINUX = System("Linux")
ANDROID = System("Android", holds_file_name=True, device="adb://SERIAL")
WINDOWS = System("Windows", is_elf=False, holds_file_name=True)
WEBASSEMBLY = System("WebAssembly", is_elf=False, interface_suffix=".mjs", is_engine=True, device="node://")

_BY_WORD = {"-android": ANDROID, "-windows": WINDOWS, "-wasi": WEBASSEMBLY}


def system_of(triple: str) -> System:
    return next((system for word, system in _BY_WORD.items() if word in triple), LINUX)


def is_android(triple: str) -> bool:
    return system_of(triple) is ANDROID

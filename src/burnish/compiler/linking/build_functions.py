"""Build functions, which turn object files into one output file: a shared library, a tar, or the user's own."""

import importlib
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Protocol, TypeAlias, cast

from burnish.compiler.linking.platforms.webassembly import SideModule
from burnish.compiler.linking.toolchain import Toolchain, describe_failure, find_toolchain, ndk_toolchain
from burnish.errors import BuildError, BurnishError, OptionError, suggest
from burnish.target import system_of


class BuildFunction(Protocol):
    @property
    def output_format(self) -> str:
        """The suffix of the file that it writes, such as "so" or "tar"."""

    def __call__(self, output: str, objects: list[str], /) -> object: ...


BuildFunctionLike: TypeAlias = BuildFunction | str


@dataclass(frozen=True, slots=True)
class SharedLibrary:
    toolchain: Toolchain
    output_format: ClassVar = "so"

    def __call__(self, output: str, objects: list[str], /) -> None:
        link = partial(self.toolchain.run, "-shared", *objects, "-o", output, folder=Path(output).parent)
        try:
            link("-nostdlib", "-Wl,-z,defs")  # Most kernels need no libc, and linking without it is twice as fast.
        except BuildError:
            link("-lm")

    def warm(self) -> None:
        """Link a small library that needs libm. zig builds and caches its libc stubs the first time, which is slow."""
        with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
            Path(folder, "warm.c").write_text("double sin(double); double warm(double x) { return sin(x); }")
            self.toolchain.run("-fPIC", "-c", "warm.c", folder=Path(folder))
            self(str(Path(folder, "warm.so")), ["warm.o"])


class Archive:
    output_format = "tar"

    def __call__(self, output: str, objects: list[str], /) -> None:
        with tarfile.open(output, "w") as archive:
            for path in objects:
                archive.add(path, os.path.basename(path))


@dataclass(frozen=True, slots=True)
class _UsersFunction:
    """Wraps a user's build function, so that whatever it raises becomes a `BuildError`."""

    function: Callable[[str, list[str]], object]

    @property
    def output_format(self) -> str:
        return getattr(self.function, "output_format", "so")

    def __call__(self, output: str, objects: list[str], /) -> None:
        self._guarded(self.function, output, objects)

    def warm(self) -> None:
        if warm := getattr(self.function, "warm", None):
            self._guarded(warm)

    def _guarded(self, call: Callable[..., object], *arguments: object) -> None:
        where = f"the build function {getattr(self.function, '__name__', type(self.function).__name__)!r}"
        try:
            call(*arguments)
        except BurnishError:
            raise
        except subprocess.CalledProcessError as error:
            raise BuildError(f"a command {describe_failure(error)}", where=where) from error
        except (Exception, SystemExit) as error:
            raise BuildError(f"{type(error).__name__}: {error}", where=where) from error


def _shared_library(triple: str) -> BuildFunction:
    toolchain = find_toolchain(triple)
    return SideModule() if system_of(triple).is_engine else SharedLibrary(toolchain)


_NAMED: dict[str, Callable[[str], BuildFunction]] = {
    "default": _shared_library,
    "tar": lambda _: Archive(),
    "wheel": lambda triple: SharedLibrary(find_toolchain(triple)),  # `export_library` then packs the library
    "ndk": lambda triple: SharedLibrary(ndk_toolchain(triple)),
}


def check_build_function(wanted: BuildFunctionLike, *, needs_format: bool = True) -> BuildFunctionLike:
    """Validate a build function, and return it or its built-in name. "package.module:function" is imported.

    The tuner needs an `output_format`, to know how to load a candidate. An export does not (`needs_format=False`).
    """
    function: object = wanted
    if isinstance(wanted, str):
        if wanted in _NAMED:
            return wanted
        module, _, name = wanted.partition(":")
        if not name:
            fix = "name a function as package.module:function" if "." in wanted else suggest(wanted, _NAMED)
            raise OptionError(f"there is no build function {wanted!r}", fix=fix)
        try:
            function = getattr(importlib.import_module(module), name)
        except Exception as error:  # the module is the user's, and may raise anything
            fix = "install it, or add its folder to $PYTHONPATH" if isinstance(error, ModuleNotFoundError) else ""
            raise OptionError(repr(error), where=f"cannot import the build function {wanted!r}", fix=fix) from error
    suffix = getattr(function, "output_format", None if needs_format else "so")
    if not callable(function) or not isinstance(suffix, str) or not suffix.replace(".", "").isalnum():
        raise OptionError(
            f"{wanted!r} is no build function", fix='give a callable with an `output_format`, such as "so" or "tar"'
        )
    return cast(BuildFunction, function)


def find_build_function(wanted: BuildFunctionLike, triple: str) -> BuildFunction:
    checked = check_build_function(wanted, needs_format=False)
    if isinstance(checked, str):
        return _NAMED[checked](triple)
    return checked if isinstance(checked, SharedLibrary | Archive | _UsersFunction) else _UsersFunction(checked)


def warm_build_function(wanted: BuildFunctionLike, triple: str) -> None:
    """Do the function's slow one-time set-up now, so that it does not count against a candidate's timeout."""
    if warm := getattr(find_build_function(wanted, triple), "warm", None):
        warm()

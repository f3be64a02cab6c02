"""The compiled model, which opens sessions and exports libraries. Importing this module needs only numpy."""

import os
import tempfile
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from burnish import progress
from burnish.errors import BuildError, OptionError, suggest
from burnish.files import descriptor_path, replacing
from burnish.runtime.abi import NativeLibrary
from burnish.runtime.header import header_text, may_replace_header
from burnish.runtime.library import LibraryFile
from burnish.runtime.manifest import Manifest
from burnish.runtime.session import Session
from burnish.runtime.signature import TensorInfo
from burnish.target import system_of

if TYPE_CHECKING:
    from burnish.compiler.linking.build_functions import BuildFunctionLike
    from burnish.compiler.linking.bundle import LibraryCode

SOURCE_FORMATS = {
    "native": ("loops", "llvm", "asm"),
    "c": ("loops", "c"),
}  # by the kind of module; the first is the default


class Contents(Protocol):
    """The parts of a library: a `Bundle` that is fresh from the compiler, or a `LibraryFile` that is linked."""

    @property
    def manifest(self) -> Manifest: ...
    def read_constants(self) -> list[NDArray[Any]]: ...
    def stream_constants(self) -> Iterable[NDArray[Any]]: ...
    def read_data(self, module: int) -> bytes: ...
    def read_sources(self) -> dict[str, dict[str, str]]: ...
    def write_library(self, path: Path) -> None: ...


def as_library_file(contents: Contents) -> LibraryFile:
    """Link a fresh model into a temporary file."""
    return contents if isinstance(contents, LibraryFile) else temporary_library(contents)


def temporary_library(contents: Contents) -> LibraryFile:
    """Write a new temporary file. It has no name, so not even a kill leaves the weights behind."""
    try:
        with tempfile.TemporaryFile(prefix="burnish-") as file:
            path = descriptor_path(file.fileno())
            contents.write_library(path)
            return LibraryFile(path, is_temporary=True)
    except OSError as error:
        where = "cannot write the compiled model in the temporary folder"
        raise BuildError(error.strerror or str(error), where=where, fix="set $TMPDIR") from error


class _Store:
    """The one copy of code and weights that a model, its modules and its sessions share."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.code: LibraryCode | None = getattr(contents, "code", None)  # None if it was loaded from a file
        self._native: NativeLibrary | None = None
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child may inherit one that is held

    def native(self) -> NativeLibrary:
        """Return the loaded library. The first call links it if necessary, and loads it."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._native is None:
                self.contents = as_library_file(self.contents)
                self._native = NativeLibrary(self.contents)
            return self._native


class KernelModule:
    """One module in the tree of a model's code, without its weights."""

    def __init__(self, store: _Store, number: int, imported_modules: "tuple[KernelModule, ...]") -> None:
        self._store = store
        self._number = number
        self._info = store.contents.manifest.modules[number]
        self.kind = self._info.kind
        self.imported_modules = imported_modules

    def __repr__(self) -> str:
        return f"<{self.kind} module: {len(self.functions)} functions, {len(self.imported_modules)} imports>"

    @property
    def functions(self) -> list[str]:
        """The names of the module's functions. Kernels are listed in the order of their first use."""
        return list(self._info.functions)

    @property
    def constants(self) -> list[str]:
        """The names of the constants that the module needs, as keys of `CompiledModel.get_params`."""
        return list(self._info.constants)

    @property
    def data(self) -> bytes | None:
        return self._store.contents.read_data(self._number) if self._info.data else None

    def get_source(self, format: str | None = None, function: str | None = None) -> str:
        """Return the source of the kernel named `function`, or of all the kernels.

        `format` is "loops" (the default), "llvm" or "asm" for a native module, and "loops" or "c" for the C back end's.
        An external back end's module has only "c".
        """
        contents = self._store.contents
        sources = contents.read_sources()
        is_external = str(self._number) in sources.get("modules", {})
        formats = ("c",) if is_external else SOURCE_FORMATS[self.kind]
        format = format or formats[0]
        if format not in formats:
            cause = f"there is no source format {format!r} in a {self.kind} module"
            raise OptionError(cause, fix=suggest(str(format), formats))
        if function is not None and function not in self.functions:
            raise OptionError(f"there is no kernel named {function!r}", fix=suggest(str(function), self.functions))
        if is_external:
            return sources["modules"][str(self._number)]
        stored = sources["llvm" if format == "asm" else format]
        texts = {name: stored[name] for name in self.functions if function in (None, name)}
        if format == "asm":
            from burnish.compiler.codegen.machine import compile_assembly

            manifest = contents.manifest
            features = {name: variant.features for variant in manifest.variants for name in variant.kernels}
            texts = {
                name: compile_assembly(text, manifest.architecture, features[name]) for name, text in texts.items()
            }
        return "\n\n".join(texts.values())


class CompiledModel:
    """A model's code and weights, as `compile` and `load` return them."""

    def __init__(self, contents: Contents) -> None:
        self._store = _Store(contents)
        modules: list[KernelModule] = []
        for number, info in enumerate(contents.manifest.modules):
            modules.append(KernelModule(self._store, number, tuple(modules[n] for n in info.imports)))
        self.imported_modules = (modules[-1],)

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._store.contents.manifest.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._store.contents.manifest.outputs)

    def session(self, threads: int | None = None) -> Session:
        """Open a session. By default it has the threads given to `compile`, or else one for each usable core."""
        return Session(self._store.native(), threads)

    def get_lib(self) -> KernelModule:
        """Return the root of the tree of modules."""
        return self.imported_modules[0]

    def get_params(self) -> dict[str, NDArray[Any]]:
        """The constant table, as read-only arrays. Their names and packing may change from version to version."""
        contents = self._store.contents
        arrays = contents.read_constants()
        return {entry.name: array for entry, array in zip(contents.manifest.constants, arrays, strict=True)}

    def export_library(self, path: str | os.PathLike[str], build_func: "BuildFunctionLike" = "default") -> Path:
        """Write the library, and beside it a C header with the suffix .h. On failure both stay as they were.

        Return the library's path. That of a wheel has tags added, and a wheel has no header.
        """
        library, contents = _path(path), self._store.contents
        check_export(library, build_func)
        if build_func == "wheel":
            from burnish.compiler.linking.wheel import check_wheel_contents, write_wheel

            check_wheel_contents(contents.manifest)
            with progress.reporting():
                return write_wheel(as_library_file(contents), library)
        code = self._store.code
        if code is None and build_func != "default":
            raise OptionError("a loaded library is linked already", fix="compile the model, and export that")
        with progress.reporting(), ExitStack() as drafts:
            library_draft = drafts.enter_context(replacing(library))
            for side_path, content in _side_files(contents.manifest, code, library, build_func).items():
                drafts.enter_context(replacing(side_path)).write_bytes(content)
            if code is None or (build_func == "default" and not system_of(contents.manifest.triple).holds_file_name):
                contents.write_library(library_draft)
            else:
                code.link(contents.stream_constants(), library_draft, build_func, library.name)
        return library


def _side_files(
    manifest: Manifest, code: "LibraryCode | None", library: Path, build_func: "BuildFunctionLike"
) -> dict[Path, bytes]:
    """The files that go beside a library, such as its header."""
    if system_of(manifest.triple).is_elf:
        return {library.with_suffix(".h"): (code.header(build_func) if code else header_text(manifest)).encode()}
    from burnish.compiler.linking.platforms import other_platform

    platform = other_platform(manifest.triple)
    assert platform
    files = {library.with_suffix(suffix): text for suffix, text in platform.side_files(manifest, library.name).items()}
    if library in files:
        raise OptionError(f"a library cannot be named {str(library)!r}", fix="a file beside it needs that name")
    for path in files:
        if path.suffix != ".lib" and not may_replace_header(path):
            raise BuildError("burnish did not write it", where=f"will not replace {path}", fix="choose another name")
    return files


def check_export(library: Path, build_func: "BuildFunctionLike") -> None:
    """Refuse a bad path or build function early, before the compiler or the tuner has spent any time."""
    if build_func == "wheel":
        from burnish.compiler.linking.wheel import WheelName

        WheelName.of(library)
        return
    if build_func != "default":
        from burnish.compiler.linking.build_functions import check_build_function

        check_build_function(build_func, needs_format=False)
    if not library.name or library.suffix in (".h", ".onnx"):
        raise OptionError(f"a library cannot be named {str(library)!r}", fix="give it a name such as model.so")
    header = library.with_suffix(".h")
    if not may_replace_header(header):
        raise BuildError("burnish did not write it", where=f"will not replace {header}", fix="choose another name")


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"a library is named by a path, not by {type(path).__name__}")
    return Path(path)


def load(path: str | os.PathLike[str]) -> CompiledModel:
    """Open a library that `export_library` or `burnish compile` wrote. It is code: load only what you trust."""
    model = CompiledModel(LibraryFile(_path(path)))
    model._store.native()  # a library for another CPU is refused now, not at the first session
    return model


def manifest_of(model: CompiledModel) -> Manifest:
    return model._store.contents.manifest

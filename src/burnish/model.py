"""The compiled model, a factory of sessions, and the module of its kernels. Importing this needs numpy only."""

import os
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from burnish.errors import BuildError, OptionError, suggest
from burnish.files import replacing
from burnish.runtime.abi import NativeLibrary
from burnish.runtime.header import header_text, may_replace_header
from burnish.runtime.library import LibraryFile
from burnish.runtime.manifest import Manifest
from burnish.runtime.session import Session
from burnish.runtime.signature import TensorInfo

if TYPE_CHECKING:
    from burnish.linking.build_functions import BuildFunctionLike
    from burnish.linking.bundle import Code

SOURCE_FORMATS = ("loops", "llvm", "asm")


class Contents(Protocol):
    """A library's parts: fresh from the compiler, or in a file."""

    @property
    def manifest(self) -> Manifest: ...
    def read_constants(self) -> list[NDArray[Any]]: ...
    def read_sources(self) -> dict[str, dict[str, str]]: ...
    def write_library(self, path: Path) -> None: ...


class _Store:
    """The one copy of code and weights that a model, its modules and its sessions share."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.code: Code | None = getattr(contents, "code", None)  # if fresh from the compiler
        self._native: NativeLibrary | None = None
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child may inherit one that is held

    def native(self) -> NativeLibrary:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._native is None:
                if not isinstance(self.contents, LibraryFile):
                    with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
                        self.contents.write_library(Path(folder, "model.so"))
                        self.contents = LibraryFile(Path(folder, "model.so"))
                    self.contents.where = "the compiled model"
                self._native = NativeLibrary(self.contents)
            return self._native


class KernelModule:
    """A model's generated code, without its weights."""

    kind = "native"

    def __init__(self, store: _Store) -> None:
        self._store = store
        self.imported_modules: tuple[KernelModule, ...] = ()

    @property
    def functions(self) -> list[str]:
        """The kernels' names, in the order of their first use."""
        return [kernel.name for kernel in self._store.contents.manifest.kernels]

    def get_source(self, format: str = "loops", function: str | None = None) -> str:
        """The loop IR ("loops"), LLVM IR ("llvm") or assembly ("asm") of one function, or of all."""
        if format not in SOURCE_FORMATS:
            raise OptionError(f"there is no source format {format!r}", fix=suggest(str(format), SOURCE_FORMATS))
        if function is not None and function not in self.functions:
            raise OptionError(f"there is no kernel named {function!r}", fix=suggest(str(function), self.functions))
        contents = self._store.contents
        stored = contents.read_sources()["llvm" if format == "asm" else format]
        texts = [stored[name] for name in self.functions if function in (None, name)]
        if format == "asm":
            from burnish.codegen.machine import compile_assembly

            texts = [
                compile_assembly(text, contents.manifest.architecture, contents.manifest.features) for text in texts
            ]
        return "\n\n".join(texts)


class CompiledModel:
    """What `compile` and `load` return."""

    def __init__(self, contents: Contents) -> None:
        self._store = _Store(contents)
        self.imported_modules = (KernelModule(self._store),)

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._store.contents.manifest.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._store.contents.manifest.outputs)

    def session(self, threads: int | None = None) -> Session:
        """A new session. By default it has the threads given to `compile`, or else one for each usable core."""
        return Session(self._store.native(), threads)

    def get_lib(self) -> KernelModule:
        return self.imported_modules[0]

    def get_params(self) -> dict[str, NDArray[Any]]:
        """The constant table, as read-only arrays. Their names and packing may change from version to version."""
        contents = self._store.contents
        arrays = contents.read_constants()
        return {entry.name: array for entry, array in zip(contents.manifest.constants, arrays, strict=True)}

    def export_library(self, path: str | os.PathLike[str], build_func: "BuildFunctionLike" = "default") -> None:
        """Write the library, and beside it a C header with the suffix .h. On failure both stay as they were."""
        library, contents = _path(path), self._store.contents
        check_export(library, build_func)
        if (code := self._store.code) is None and build_func != "default":
            raise OptionError("a loaded library is linked already", fix="compile the model, and export that")
        with replacing(library) as library_draft, replacing(library.with_suffix(".h")) as header_draft:
            if code is None or build_func == "default":
                contents.write_library(library_draft)
            else:
                code.link(contents.read_constants(), library_draft, build_func)
            header_draft.write_text(header_text(contents.manifest))


def check_export(library: Path, build_func: "BuildFunctionLike") -> None:
    """What can be refused before the compiler, or the tuner, has spent its time."""
    if build_func != "default":
        from burnish.linking.build_functions import check_build_function

        check_build_function(build_func)
    if not library.name or library.suffix in (".h", ".onnx"):
        raise OptionError(f"a library cannot be named {str(library)!r}", fix="give it a name such as model.so")
    if not may_replace_header(header := library.with_suffix(".h")):
        raise BuildError("burnish did not write it", where=f"will not replace {header}", fix="choose another name")


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"a library is named by a path, not by {type(path).__name__}")
    return Path(path)


def load(path: str | os.PathLike[str]) -> CompiledModel:
    """Open a library that `export_library` or `burnish compile` wrote. It is code: load only what you trust."""
    model = CompiledModel(LibraryFile(_path(path)))
    model._store.native()  # refuses another CPU now, not at the first session
    return model


def manifest_of(model: CompiledModel) -> Manifest:
    return model._store.contents.manifest

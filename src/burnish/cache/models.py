"""Compiles a model through the cache.

An entry is a library, or the compiler's demand for values or shapes, which would otherwise take a compilation to learn.
"""

import hashlib
import json
import os
import threading
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

from google.protobuf.message import EncodeError
from onnx import ModelProto

from burnish.cache.folder import FOLDER_VARIABLE, CacheFolder, configured_folder, read_entry
from burnish.cache.keys import ModelKeys
from burnish.errors import BuildError, LibraryError, UnderspecifiedError
from burnish.frontend.encodings import LARGEST_MESSAGE
from burnish.frontend.reader import ModelFile, ModelSource, read_model
from burnish.model import CompiledModel, Contents, load
from burnish.options import Options
from burnish.runtime.elf import is_elf

# A fork waits for this, or the child could inherit locks, LLVM's among them, that no thread of its own will release.
COMPILING = threading.RLock()
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)

_unusable: set[Path] = set()  # the folders that have had their warning


class CachedModel:
    def __init__(self, source: ModelSource) -> None:
        if isinstance(source, ModelProto):
            source = _serialized(source) or source
        digests: list[str] = []
        self.file = read_model(source, lambda content: digests.append(hashlib.sha256(content).hexdigest()))
        self._keys = ModelKeys(self.file, digests[0]) if digests else None

    def compile(self, options: Options, overridden: Collection[str] = ()) -> CompiledModel:
        """`overridden` names initializers that become ordinary inputs."""

        @cache
        def build() -> Contents:
            from burnish.pipeline import compile_model

            return compile_model(_without_initializers(self.file, overridden), options)

        keys = None if options.custom_ops else self._keys  # no digest can tell what a function will do
        with COMPILING:
            if not keys or not (folder := configured_folder()):
                return _linked(build())
            try:
                return _through_cache(folder, lambda: keys.key(options, overridden), build)
            except (OSError, BuildError, LibraryError) as error:
                reason = str(error)
            model = _linked(build())  # if this fails too, the cache was not to blame
            if folder.path not in _unusable:
                _unusable.add(folder.path)
                warnings.warn(
                    f"burnish cannot keep libraries in {folder.path} ({reason}), so every session compiles its model; "
                    f"set ${FOLDER_VARIABLE} to another folder, or to NONE",
                    stacklevel=4,
                )
            return model


def _through_cache(folder: CacheFolder, find_key: Callable[[], str], build: Callable[[], Contents]) -> CompiledModel:
    key = find_key()
    folder.sweep()
    if model := _recall(folder, key):
        return model
    with folder.drafting(key) as draft:

        def keep() -> None:
            if find_key() == key:  # or else the external data changed under the compiler
                folder.keep(key, draft)

        if model := _recall(folder, key):  # from the process that this one waited for
            return model
        try:
            build().write_library(draft)
        except UnderspecifiedError as demand:
            draft.write_text(json.dumps([str(demand), demand.inputs]))
            keep()
            raise
        model = load(draft)  # first, as an entry may be evicted the moment that it exists
        keep()
        return model


def _recall(folder: CacheFolder, key: str) -> CompiledModel | None:
    if entry := folder.find(key):
        with suppress(OSError, LibraryError):  # evicted since
            with entry.open("rb") as file:
                if is_elf(file.read(4)):
                    return load(entry)
            raise UnderspecifiedError(*json.loads(read_entry(entry)))
    return None


def _linked(contents: Contents) -> CompiledModel:
    model = CompiledModel(contents)
    model.session(threads=1).close()
    return model


def _serialized(proto: ModelProto) -> bytes | None:
    """None for a model over 2 GB, which then has no digest and is not cached."""
    try:
        content: bytes = proto.SerializeToString(deterministic=True)
    except (EncodeError, ValueError):
        return None
    return content if len(content) <= LARGEST_MESSAGE else None


def _without_initializers(file: ModelFile, names: Collection[str]) -> ModelFile:
    if not names:
        return file
    proto = ModelProto()
    proto.CopyFrom(file.proto)
    for position in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[position].name in names:
            del proto.graph.initializer[position]
    return ModelFile(proto, file.folder, file.data_files)

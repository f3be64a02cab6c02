"""Compiles a model through the cache.

There are three kinds of entry: a library; a model's `Summary`; and the compiler's refusal, a `ModelError`, as JSON.
A refusal is cached because finding it takes a compilation, and it may only say that the model needs values or shapes.
"""

import hashlib
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from burnish import progress
from burnish.cache import FOLDER_VARIABLE
from burnish.compiler.frontend.content import LARGEST_MESSAGE, ModelContent, data_folder, read_content
from burnish.errors import BuildError, LibraryError, ModelError, OptionError, UnderspecifiedError
from burnish.inference.cache.folder import CacheFolder, configured_folder, read_entry
from burnish.inference.cache.keys import ModelKeys, summary_key
from burnish.inference.cache.loading import load_entry
from burnish.inference.cache.summary import Summary, summarize
from burnish.inference.edits import UNEDITED, Edits
from burnish.inference.encoding import Encoding
from burnish.inference.notices import warn
from burnish.model import CompiledModel, Contents
from burnish.options import Options
from burnish.records.sources import Sources
from burnish.runtime.elf import is_elf

if TYPE_CHECKING:
    from burnish.compiler.frontend.reader import ModelFile, ModelSource

# Held while compiling. A fork waits for it; otherwise the child could inherit a held lock, such as LLVM's, for ever.
COMPILING = threading.RLock()
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)

_unusable: set[Path] = set()  # cache folders about which a warning has been given


class CachedModel:
    """An ONNX model that is parsed only if the cache lacks its summary or a library that is asked for."""

    def __init__(self, source: "ModelSource", use_cache: bool = True, digest: str = "") -> None:
        """A model that is parsed already is cached only if the caller gives a `digest` of it and its weights."""
        content = content_of(source)
        self._source = content or source
        self._parsed: tuple[ModelFile, Encoding | None] | None = None
        self._folder = configured_folder() if use_cache and (content or digest) else None
        if content and self._folder:
            digest = hashlib.sha256(content.data).hexdigest()
        with COMPILING:
            self.summary = self._summarize(digest)
        data_files = self.summary.data_files
        self._data_folder = data_folder(content.path, data_files) if content and content.path else None
        self._keys = ModelKeys(digest, self._data_folder, data_files)

    def _read(self) -> tuple["ModelFile", Encoding | None]:
        from burnish.compiler.frontend.reader import read_model
        from burnish.inference.rewriting import rewrite_to_tensors

        if self._parsed is None:
            self._parsed = rewrite_to_tensors(read_model(self._source))
            self._source = self._parsed[0]  # The serialised bytes can now be freed.
        return self._parsed

    def _summarize(self, digest: str) -> Summary:
        if not self._folder:
            return summarize(*self._read())
        key = summary_key(digest)
        if summary := _lookup_summary(self._folder, key):
            return summary
        summary = summarize(*self._read())
        with suppress(OSError), self._folder.drafting(key) as draft:  # `compile` warns of an unusable folder.
            draft.write_bytes(summary.encode())
            self._folder.keep(key, draft)
        return summary

    def compile(self, options: Options, edits: Edits = UNEDITED) -> CompiledModel:
        """Load the library from the cache, or compile it."""
        # The tuning records are read lazily, after the key is computed, so they are never older than the key says.
        sources = cache(lambda: Sources(options.db, options.records, options.hub))

        def current_key() -> str | None:
            return None if sources().package_failed else self._keys.key(options, edits)

        @cache
        def build() -> Contents:
            from burnish.compiler.pipeline import compile_model

            file, _ = self._read()
            proto = edits.apply(file.proto)
            return compile_model(replace(file, proto=proto, folder=self._data_folder), options, sources())

        with COMPILING, progress.reporting():
            self._keys.require_same_data()
            folder = self._folder
            if not folder:
                return _linked(build())
            try:
                return _through_cache(folder, self._keys.key(options, edits), current_key, build)
            except (OSError, BuildError, LibraryError) as error:
                reason = str(error)
            model = _linked(build())  # if this fails too, the cache was not to blame
            if folder.path not in _unusable:
                _unusable.add(folder.path)
                warn(
                    f"burnish cannot keep libraries in {folder.path} ({reason}), so every session compiles its model; "
                    f"set ${FOLDER_VARIABLE} to another folder, or to NONE"
                )
            return model


class CacheMiss(Exception):
    """The cache lacks the entry `key`."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


class LookupOnlyModel(CachedModel):
    """Raises `CacheMiss` where a `CachedModel` would parse or compile, and never waits for another process to do so."""

    def _summarize(self, digest: str) -> Summary:
        if not self._folder:
            raise OptionError(
                "a model can be compiled in another process only through the disk cache, which does not take this one",
                fix=f"set ${FOLDER_VARIABLE} to a folder, and give the model as a path or as bytes",
            )
        if summary := _lookup_summary(self._folder, summary_key(digest)):
            return summary
        raise CacheMiss(summary_key(digest))

    def compile(self, options: Options, edits: Edits = UNEDITED) -> CompiledModel:
        assert self._folder
        self._keys.require_same_data()
        key = self._keys.key(options, edits)
        if model := _lookup(self._folder, key):
            return model
        raise CacheMiss(key)


def content_of(source: "ModelSource") -> ModelContent | None:
    """The bytes by which the cache knows a model, or None if it has none."""
    return read_content(source) or _serialized(source)


def _lookup_summary(folder: CacheFolder, key: str) -> Summary | None:
    if entry := folder.find(key):
        with suppress(OSError):  # It may have been evicted since `find`.
            return Summary.decode(read_entry(entry))
    return None


def _through_cache(
    folder: CacheFolder, key: str, current_key: Callable[[], str | None], build: Callable[[], Contents]
) -> CompiledModel:
    """Load the entry `key`, building it first if no other process has.

    `current_key` is called after the build. If the answer is no longer `key`, then the records or the model's data
    changed meanwhile, and the result is used but not stored.
    """
    folder.sweep()
    if model := _lookup(folder, key):
        return model
    with folder.drafting(key) as draft:

        def keep() -> None:
            if current_key() == key:
                folder.keep(key, draft)

        if model := _lookup(folder, key):  # Another process may have built it while this one waited.
            return model
        try:
            build().write_library(draft)
        except ModelError as error:
            if isinstance(error.__cause__, MemoryError | OSError):  # Another try may succeed.
                raise
            needed = error.inputs if isinstance(error, UnderspecifiedError) else None
            draft.write_text(json.dumps([str(error), needed]))
            keep()
            raise
        model = load_entry(draft)  # Load it first: once it is an entry, it may be evicted at any time.
        keep()
        return model


def _lookup(folder: CacheFolder, key: str) -> CompiledModel | None:
    """Load the cached library, or raise the cached error. None is a miss."""
    if entry := folder.find(key):
        with suppress(OSError, LibraryError):  # It may have been evicted since `find`.
            with entry.open("rb") as file:
                if is_elf(file.read(4)):
                    return load_entry(entry)
            message, needed = json.loads(read_entry(entry))
            raise ModelError(message) if needed is None else UnderspecifiedError(message, needed)
    return None


def _linked(contents: Contents) -> CompiledModel:
    """Link and load a model now, by opening a session, so that a failure is raised here."""
    model = CompiledModel(contents)
    model.session(threads=1).close()
    return model


def _serialized(source: object) -> ModelContent | None:
    """Serialise a ModelProto, to hash it. One over 2 GB cannot be serialised, and so is not cached."""
    from google.protobuf.message import EncodeError
    from onnx import ModelProto

    with suppress(EncodeError, ValueError):
        if isinstance(source, ModelProto):
            data = source.SerializeToString(deterministic=True)
            return ModelContent(data) if len(data) <= LARGEST_MESSAGE else None
    return None

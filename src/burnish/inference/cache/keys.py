"""Computes the key of a cache entry: a digest of everything that affects the compiler's output."""

import hashlib
import json
import os
import platform
from collections.abc import Collection
from dataclasses import astuple, fields
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np

from burnish import version
from burnish.cache import source_digest
from burnish.compiler.frontend.external import open_data_file
from burnish.errors import ModelError
from burnish.inference.edits import Edits
from burnish.options import Options
from burnish.records.sources import Sources
from burnish.target import usable_cores
from burnish.target.caches import host_caches
from burnish.target.system_files import read_system_file

# The lines of /proc/cpuinfo that tell one kind of CPU from another, on x86-64 and then on AArch64.
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "model name", "flags", "CPU implementer", "CPU part", "Features"}


def summary_key(content_digest: str) -> str:
    return _digest({"summary of": content_digest, "compiler": describe_compiler()})


class ModelKeys:
    """Computes the keys of one model's libraries. Each external data file is hashed once, unless it changes."""

    def __init__(self, content_digest: str, folder: Path | None, data_files: Collection[str]) -> None:
        self._content_digest, self._folder, self._data_files = content_digest, folder, data_files
        self._data_digests: dict[tuple[int, ...], str] = {}
        self._first_data: dict[str, str | None] | None = None

    def require_same_data(self) -> None:
        """Refuse external data that has changed since the first call: it would not match the graph held in memory."""
        data = {location: self._data_digest(location) for location in self._data_files}
        if self._first_data is None:
            self._first_data = data
        for location, first_digest in self._first_data.items():
            if first_digest is not None and first_digest != data[location]:
                cause = f"its external data {location!r} has changed"
                raise ModelError(cause, where="the model", fix="make a new session")

    def key(self, options: Options, edits: Edits) -> str:
        parts = {
            "model": self._content_digest,
            "data": {location: self._data_digest(location) for location in self._data_files},
            "edits": astuple(edits),
            "options": {field.name: getattr(options, field.name) for field in fields(options)},
            "cores": options.threads or usable_cores(),
            "machine": describe_machine(),
            "compiler": describe_compiler(),
            "records": Sources(options.db, options.records, options.hub).fingerprint(),
            "linker": os.environ.get("CC", ""),
        }
        return _digest(parts)

    def _data_digest(self, location: str) -> str | None:
        """Hash an external data file. An unusable one gives None: it is an error only if a tensor in it is needed."""
        try:
            with open_data_file(location, self._folder, "") as file:
                status = os.fstat(file.fileno())
                state = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                if state not in self._data_digests:
                    self._data_digests[state] = hashlib.file_digest(file, "sha256").hexdigest()
                return self._data_digests[state]
        except ModelError:
            return None


def _digest(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_to_json).encode()).hexdigest()


def _to_json(value: Any) -> object:
    if isinstance(value, np.integer):  # a size from numpy shares its entry with the same size from Python
        return int(value)
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.name, value.shape, value.tobytes().hex()]
    return repr(value)


def describe_machine() -> list[object]:
    """Identify the `native` target without importing LLVM.

    The result is not memoised, because the CPU's caches depend on the process's affinity, which may change.
    """
    return [platform.machine(), platform.libc_ver(), _describe_cores(), host_caches()]


@cache
def _describe_cores() -> list[str]:
    """Describe every kind of core, since two CPUs may have the same little cores and differ in their big ones."""
    lines = read_system_file("/proc/cpuinfo").splitlines()
    return sorted({line for line in lines if line.partition(":")[0].strip() in _CPU_FIELDS})


@cache
def describe_compiler() -> list[str]:
    return [version.__version__, source_digest(), _version_of("llvmlite"), _version_of("onnx")]


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # installed under another name, as nightly builds are
        return str(import_module(package).__version__)

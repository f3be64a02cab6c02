"""Reads or makes up the inputs of a run, and writes its outputs."""

import io
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from burnish.errors import InputError, ModelError, suggest
from burnish.files import replacing
from burnish.measuring.peers.accuracy import made_up_inputs
from burnish.model import CompiledModel
from burnish.runtime.signature import LATE_EXTENT

_FORMATS = "give a .npz or .npy file from numpy, or an ONNX TensorProto (.pb)"
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
# What numpy's header parser and zipfile raise on damaged or encrypted content.
_DAMAGE = (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError, EOFError, RuntimeError)
_DAMAGE_IN_ARCHIVE = (zipfile.BadZipFile, zlib.error)


def inputs_for_timing(model: CompiledModel, paths: Sequence[Path]) -> dict[str, NDArray[Any]]:
    """The arrays in `paths`, or else random ones of typical sizes."""
    if paths:
        return read_inputs(paths, [info.name for info in model.inputs])
    feeds = made_up_inputs(model, 1, (128, 224, 64, 16, 1))
    if any(LATE_EXTENT in info.shape for info in model.outputs):
        cause = "this model's work depends on its inputs' contents, which are made up"
        warnings.warn(f"{cause}; for typical times, give real ones with --inputs", stacklevel=1)
    return feeds


def inputs_for_verifying(model: CompiledModel, paths: Sequence[Path]) -> dict[str, NDArray[Any]]:
    """The arrays in `paths`, or else random ones. A batch of 2 and a length of 37 also test strides and loop tails."""
    if paths:
        return read_inputs(paths, [info.name for info in model.inputs])
    return made_up_inputs(model, 2, (37, 64, 224, 1))


def read_inputs(paths: Sequence[Path], names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """The arrays in `paths`, by the names of the model's inputs. The run reports those that are missing.

    An archive names its arrays. A file with one array is matched by the array's own name, then by the file's stem,
    and otherwise goes to the first input that is still without a value.
    """
    named: list[tuple[str, Path, NDArray[Any]]] = []
    unnamed: list[tuple[Path, NDArray[Any]]] = []
    for path in paths:
        content = _read_file(path)
        if isinstance(content, dict):
            named += [(name, path, array) for name, array in content.items()]
            continue
        own_name, array = content
        if own_name in names:
            named.append((own_name, path, array))
        elif path.stem in names:
            named.append((path.stem, path, array))
        else:
            unnamed.append((path, array))

    arrays: dict[str, NDArray[Any]] = {}
    sources: dict[str, Path] = {}
    for name, path, array in named:
        if name not in names:
            raise InputError(f"the model has no input named {name!r}", where=str(path), fix=suggest(name, names))
        if name in arrays:
            raise InputError(f"input {name!r} is also in {sources[name]}", where=str(path), fix="give it once")
        arrays[name], sources[name] = array, path
    free = [name for name in names if name not in arrays]
    if len(unnamed) > len(free):
        cause = f"no input is left for it: the model has {', '.join(map(repr, names)) or 'none'}"
        raise InputError(cause, where=str(unnamed[len(free)][0]), fix="leave it out")
    arrays.update((name, array) for name, (_, array) in zip(free, unnamed, strict=False))
    return {name: arrays[name] for name in names if name in arrays}


def _read_file(path: Path) -> dict[str, NDArray[Any]] | tuple[str, NDArray[Any]]:
    """An archive's arrays, or a lone array with its own name, which may be empty."""
    try:
        with path.open("rb") as opened:
            file: IO[bytes] = opened if opened.seekable() else io.BytesIO(opened.read())
            start = file.read(len(npy.MAGIC_PREFIX))
            file.seek(0)
            if start.startswith(b"PK"):
                return _read_archive(file, path)
            if start == npy.MAGIC_PREFIX:
                return "", _read_npy(file, str(path))
            if start.startswith(_PICKLE_STARTS):
                raise InputError("it is a pickle, which can run code and is never read", where=str(path), fix=_FORMATS)
            return _read_tensor(file.read(), path)
    except OSError as error:
        raise InputError(error.strerror or str(error), where=f"cannot read {path}") from error
    except MemoryError as error:
        raise InputError("it is damaged, or too large for this machine's memory", where=str(path)) from error
    except (*_DAMAGE, *_DAMAGE_IN_ARCHIVE) as error:
        raise InputError(f"it is damaged or truncated ({error})", where=str(path), fix="save it again") from error


def _read_archive(file: IO[bytes], path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                cause = f"it is a zip archive, but its member {member.filename!r} is not a numpy array"
                raise InputError(cause, where=str(path), fix=_FORMATS)
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                arrays[name] = _read_npy(stream, f"{path}, array {name!r}")
    return arrays


def _read_npy(file: IO[bytes], where: str) -> NDArray[Any]:
    try:
        return npy.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        cause = "it holds Python objects as a pickle, which can run code and is never read"
        raise InputError(cause, where=where, fix="save an array of numbers") from error


def _read_tensor(content: bytes, path: Path) -> tuple[str, NDArray[Any]]:
    from google.protobuf.message import DecodeError
    from onnx import TensorProto

    from burnish.compiler.frontend.reader import read_array

    unreadable = InputError("it holds no array that burnish can read, or is truncated", where=str(path), fix=_FORMATS)
    try:
        tensor = TensorProto.FromString(content)
    except DecodeError as error:
        raise unreadable from error
    if not tensor.data_type:
        raise unreadable
    try:
        return tensor.name, read_array(tensor, path.absolute().parent)
    except ModelError as error:
        raise InputError(str(error), where=str(path)) from error


def write_outputs(path: Path, names: Sequence[str], arrays: Sequence[NDArray[Any]]) -> None:
    """Write an .npz to exactly `path`, in order. A name that repeats gets a number, as in `y#2`.

    `numpy.savez` would add a suffix to the path, and take some names for its own arguments.
    """
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for key, array in zip(_distinct_keys(names), arrays, strict=True):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                # The format has no bfloat16, and would store it as opaque bytes.
                stored = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                npy.write_array(member, stored, allow_pickle=False)


def _distinct_keys(names: Sequence[str]) -> list[str]:
    """Make each name valid for a zip member, and number those that repeat."""
    # A zip member's name ends at a NUL, and its length is a 16-bit count of bytes.
    stems = [
        name.replace("\0", "\\0").encode(errors="backslashreplace")[:65000].decode(errors="ignore") for name in names
    ]
    reserved = set(stems)
    keys: dict[str, None] = {}  # an ordered set
    for stem in stems:
        key, number = stem, 1
        while key in keys or (key != stem and key in reserved):
            number += 1
            key = f"{stem}#{number}"
        keys[key] = None
    return list(keys)

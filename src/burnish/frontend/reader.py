"""Reads an ONNX model, in any of its encodings, and leaves it in the one form that the importer expects."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from onnx import GraphProto, ModelProto

from burnish.errors import ModelError
from burnish.frontend.encodings import LARGEST_MESSAGE, decode_model
from burnish.frontend.foreign import HEAD_BYTES, identify
from burnish.frontend.repairs import repair, survey
from burnish.frontend.tensors import element_type, read_array

__all__ = ["ModelFile", "ModelSource", "element_type", "initializer_names", "read_array", "read_model"]


@dataclass(frozen=True, slots=True)
class ModelFile:
    proto: ModelProto  # its strings are valid UTF-8, and its tensors dense
    folder: Path | None  # where its external data lies
    data_files: frozenset[str] = frozenset()  # as the model names them: they may be missing or out of bounds


ModelSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | ModelFile


def read_model(source: ModelSource, on_content: Callable[[bytes], object] = lambda _: None) -> ModelFile:
    """`on_content` is shown the bytes that are parsed, so that a digest is of this model even if the file changes."""
    if isinstance(source, ModelFile):
        return source
    path, where = None, "the model"
    if isinstance(source, ModelProto):
        proto = source
    else:
        if isinstance(source, bytes | bytearray | memoryview):
            content = bytes(source)
        elif isinstance(source, str | os.PathLike):
            path = Path(os.fsdecode(source))
            content, where = _read_file(path), str(path)
        else:
            raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
        on_content(content)
        proto = decode_model(content, where)
    if not proto.graph.output:
        raise ModelError("it has no graph with outputs", where=where, fix="check that it is a whole ONNX model")

    found = survey(proto)
    folder = path and _data_folder(path, found.data_files)
    if found.faulty:
        if proto is source:  # the caller's own stays as it is
            proto = ModelProto()
            proto.CopyFrom(source)
        repair(proto, folder)
    return ModelFile(proto, folder, found.data_files)


def initializer_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer}


def _read_file(path: Path) -> bytes:
    where = str(path)
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            inside = min([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")], default=None)
            fix = f"name a model in it, such as {inside}" if inside else "name an .onnx file"
            raise ModelError("it is a folder", where=where, fix=fix)
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISFIFO(status.st_mode):
            raise ModelError("it is a device or a socket", where=where, fix="name an .onnx file")
        with path.open("rb") as file:
            if status.st_size <= LARGEST_MESSAGE:
                return file.read()
            cause, fix = identify(file.read(HEAD_BYTES)) or (
                "it is over 2 GB, which is more than one ONNX file can hold",
                "export the model with its weights as external data",
            )
            raise ModelError(cause, where=where, fix=fix)
    except (OSError, ValueError) as error:  # ValueError: a NUL in the path
        cause = getattr(error, "strerror", None) or str(error)
        raise ModelError(cause, where=f"cannot read {path}", fix="check the path") from error


def _data_folder(path: Path, data_files: frozenset[str]) -> Path:
    """The model's folder. If it is a link, and none of its data is beside the link, the folder that it leads to."""
    folder, real = Path(os.path.realpath(path.parent)), Path(os.path.realpath(path)).parent

    def holds_data(candidate: Path) -> bool:
        return any(os.path.lexists(candidate / location) for location in data_files)

    return real if real != folder and not holds_data(folder) and holds_data(real) else folder

"""Reads an ONNX model and the arrays in it."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from burnish.errors import ModelError
from burnish.ir.scalars import Array, DType
from burnish.runtime.signature import DTYPES


@dataclass(frozen=True, slots=True)
class ModelFile:
    proto: ModelProto
    folder: Path | None  # where its external data lies


ModelSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | ModelFile


def initializer_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer}


def read_model(source: ModelSource) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    if isinstance(source, ModelProto):
        return ModelFile(_checked(source, "the model"), None)
    if isinstance(source, bytes | bytearray | memoryview):
        return ModelFile(_parse(bytes(source), "the model"), None)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(error.strerror or str(error), where=f"cannot read {path}") from error
    return ModelFile(_parse(content, str(path)), path.absolute().parent)


def _parse(content: bytes, where: str) -> ModelProto:
    if not content:
        raise ModelError("it is empty", where=where, fix="export or download it again")
    try:
        return _checked(ModelProto.FromString(content), where)
    except DecodeError as error:
        raise ModelError("it is not an ONNX model, or is truncated", where=where, fix="check its origin") from error


def _checked(proto: ModelProto, where: str) -> ModelProto:
    if not proto.graph.output:
        raise ModelError("it has no graph with outputs", where=where, fix="check that it is a whole ONNX model")
    return proto


def element_type(code: int, where: str) -> DType:
    if code not in DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ModelError(f"the element type {name} is not supported", where=where)
    return DTYPES[code]


def read_array(tensor: TensorProto, folder: Path | None) -> Array:
    where = f"tensor {tensor.name!r}"
    dtype = element_type(tensor.data_type, where)
    if any(extent < 0 for extent in tensor.dims):
        raise ModelError(f"its shape {list(tensor.dims)} has a negative dimension", where=where)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, dtype, folder, where)
        return numpy_helper.to_array(tensor)
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"its data does not fit its shape {list(tensor.dims)} ({error})", where=where) from error


def _read_external(tensor: TensorProto, dtype: DType, folder: Path | None, where: str) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if folder is None:
        raise ModelError(f"its data is in the file {location!r}", where=where, fix="give the model as a path")
    path = folder / location
    # In a Hugging Face cache, the model and its data are both links into the repository's folder of blobs.
    homes = [folder.resolve(), *(up.parent.resolve() / "blobs" for up in folder.parents if up.name == "snapshots")]
    if ".." in Path(location).parts or not any(map(path.resolve().is_relative_to, homes)):
        raise ModelError(f"its data file {location!r} is outside the model's folder", where=where, fix="move it there")
    count = math.prod(tensor.dims)
    try:
        if offset + count * dtype.itemsize > path.stat().st_size:
            raise ModelError(f"its data file {path} is too short", where=where, fix="copy or download it again")
        return np.fromfile(path, dtype, count, offset=offset).reshape(tensor.dims)
    except OSError as error:
        raise ModelError(f"cannot read its data file {path}: {error.strerror}", where=where) from error

"""Converts ONNX's tensors to numpy arrays."""

import math
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from burnish.compiler.frontend.blocked import unpacked
from burnish.compiler.frontend.external import read_external
from burnish.compiler.frontend.wire import LiftedData
from burnish.compiler.ir.scalars import FOUR_BIT, Array, DType
from burnish.errors import ModelError
from burnish.runtime.signature import dtype_of_code

LARGEST_SPARSE = 2**31  # bytes, once it is dense

_AGAIN = "export the model again"


def element_type(code: int, where: str) -> DType:
    if (dtype := dtype_of_code(code)) is None:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ModelError(f"the element type {name} is not supported", where=where)
    return dtype


def constant_type(code: int, where: str) -> DType:
    """Within a model the 4-bit integers are allowed too."""
    four_bit: dict[int, DType] = dict(zip((TensorProto.INT4, TensorProto.UINT4), FOUR_BIT, strict=True))
    return four_bit[code] if code in four_bit else element_type(code, where)


def read_array(tensor: TensorProto, folder: Path | None, lifted: LiftedData | None = None) -> Array:
    """Return the tensor's value, which may be read-only.

    A lifted tensor is a view of the model's bytes, so it may be unaligned. numpy copies such an array as fast as any
    other, and packing weights is mostly copying; arithmetic on it is slower, but not by the cost of aligning it.
    """
    where = f"tensor {tensor.name!r}"
    dtype, shape = constant_type(tensor.data_type, where), _shape(tensor, where)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            array = _from_bytes(read_external(tensor, _byte_count(dtype, shape), folder, where), dtype, shape)
        elif tensor.HasField("raw_data") and not tensor.HasField("segment"):
            raw = tensor.raw_data
            array = _from_bytes(lifted.get(raw, raw) if lifted else raw, dtype, shape)
        else:
            array = numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(
            f"its data does not fit its type and shape, {dtype}{shape}", where=where, fix=_AGAIN
        ) from error
    # In a file any byte but zero is true, but generated code relies on true being 1.
    return np.asarray(array.view(np.uint8) != 0) if dtype == np.bool_ else array


def _byte_count(dtype: DType, shape: list[int]) -> int:
    return -(-math.prod(shape) // 2) if dtype in FOUR_BIT else math.prod(shape) * dtype.itemsize


def _from_bytes(content: bytes | memoryview | Array, dtype: DType, shape: list[int]) -> Array:
    if dtype not in FOUR_BIT:
        return np.frombuffer(content, dtype).reshape(shape)
    packed = np.frombuffer(content, np.uint8).reshape(_byte_count(dtype, shape))
    return unpacked(packed, 4)[: math.prod(shape)].view(dtype).reshape(shape)


def read_sparse_array(tensor: SparseTensorProto, folder: Path | None) -> Array:
    where = f"sparse tensor {tensor.values.name!r}"
    shape, values = _shape(tensor, where), read_array(tensor.values, folder).reshape(-1)
    if math.prod(shape) * values.itemsize >= LARGEST_SPARSE:
        cause = f"its shape {shape} is too large: burnish makes it dense, and the limit is 2 GB"
        raise ModelError(cause, where=where, fix="store it as a dense tensor in external data")
    try:
        dense = np.zeros(shape, values.dtype)
        if values.size:
            # Each value has its position in the flattened tensor, or a row of coordinates.
            indices = read_array(tensor.indices, folder).reshape(values.size, -1)
            extents = (dense.size,) if indices.shape[1] == 1 else shape
            dense.reshape(-1)[np.ravel_multi_index(tuple(indices.T), extents)] = values
    except (ValueError, TypeError) as error:
        raise ModelError(f"its indices do not fit its shape {shape} ({error})", where=where, fix=_AGAIN) from error
    return dense


def _shape(tensor: TensorProto | SparseTensorProto, where: str) -> list[int]:
    if any(extent < 0 for extent in tensor.dims):
        raise ModelError(f"its shape {list(tensor.dims)} has a negative dimension", where=where, fix=_AGAIN)
    return list(tensor.dims)

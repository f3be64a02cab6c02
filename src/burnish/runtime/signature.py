"""The inputs and outputs of a compiled model."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

# ONNX's codes for element types, which the C ABI shares.
DTYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}

LATE_EXTENT = "?"  # in an output's shape, a size that is known only once the model has run


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # Importing it registers the name with numpy.
    return np.dtype(name)


def dtype_of_code(code: int) -> np.dtype[Any] | None:
    return next((dtype_named(name) for name, known in DTYPE_CODES.items() if known == code), None)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """An input or output. A dimension that is free is a name, a formula over names, or `LATE_EXTENT`."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]

    def describe(self) -> str:
        return describe(self.dtype, self.shape)


def describe(dtype: np.dtype[Any], shape: tuple[int | str, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"

"""The inputs and outputs of a compiled model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# ONNX's codes for element types, which the C ABI shares.
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {
        1: "float32",
        2: "uint8",
        3: "int8",
        4: "uint16",
        5: "int16",
        6: "int32",
        7: "int64",
        9: "bool",
        11: "float64",
        12: "uint32",
        13: "uint64",
    }.items()
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """An input or output. A dimension that is free is a name, or a formula over names."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]

    def describe(self) -> str:
        return describe(self.dtype, self.shape)


def describe(dtype: np.dtype[Any], shape: tuple[int | str, ...]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"

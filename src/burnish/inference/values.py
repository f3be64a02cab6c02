"""`OrtValue`, onnxruntime's handle on a tensor. Here it is always a numpy array in the CPU's memory."""

import ctypes
from collections.abc import Sequence
from math import prod
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from burnish.errors import InputError, OptionError
from burnish.inference.description import tensor_type
from burnish.runtime.signature import DTYPE_CODES, describe, dtype_of_code

_STRING_CODE = 8  # ONNX's


class OrtValue:
    """An input or output. It shares its memory with the array that it was made from, and with what `numpy` returns."""

    def __init__(self, content: Any, type_name: str | None = None) -> None:
        """`content` is an array; or a list, with its `type_name`; or None for an output that is not yet computed."""
        self._content, self._type_name = content, type_name

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """An array that is not contiguous is copied."""
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise InputError(f"an OrtValue is made from a numpy array, not from a {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, _dtype(numpy_obj.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> Self:
        """Take the bits of `data` as elements of another type of the same size."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), _dtype(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise InputError(f"the elements of {dtype} are not the size of those of {array.dtype}")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        require_cpu(device_type)
        return cls(np.zeros(_shape(shape), _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> NDArray[Any]:
        if not isinstance(self._content, np.ndarray):
            raise InputError(f"this OrtValue holds {f'a {self._type_name}' if self._type_name else 'no tensor yet'}")
        return self._content

    def update_inplace(self, data: "NDArray[Any] | OrtValue") -> None:
        """Copy in as many elements as this holds, of the same type."""
        own, new = self.numpy(), np.asarray(data)
        if (own.dtype, own.size) != (new.dtype, new.size) or not own.flags.writeable:
            held = f"{'' if own.flags.writeable else 'read-only '}{describe(own.dtype, own.shape)}"
            raise InputError(f"cannot copy {describe(new.dtype, new.shape)} into an OrtValue of {held}")
        own[...] = new.reshape(own.shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return self._type_name or tensor_type(self.numpy().dtype.name)

    def element_type(self) -> int:
        return DTYPE_CODES.get(self.numpy().dtype.name, _STRING_CODE)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return (self._type_name or "").startswith("seq(tensor")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def is_ort_value(value: object) -> bool:
    """Recognise burnish's class and onnxruntime's, without importing that."""
    return any(kind.__name__ == "OrtValue" for kind in type(value).__mro__) and hasattr(value, "device_name")


def as_array(value: Any) -> NDArray[Any]:
    """The elements of either engine's `OrtValue`, which must outlive the result."""
    if value.data_type() == tensor_type("bfloat16") and not isinstance(value, OrtValue):  # Its `numpy` refuses those.
        value = value_at(value.data_ptr(), value.element_type(), value.shape())
    array: NDArray[Any] = value.numpy()
    return array


def copy_into(value: Any, array: NDArray[Any]) -> None:
    """Fill either engine's `OrtValue` from an array of its type and shape."""
    if value.data_type() == tensor_type("bfloat16") and not isinstance(value, OrtValue):
        value = OrtValue(as_array(value))
    value.update_inplace(array)


def value_at(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> OrtValue:
    """View the caller's memory, which must stay allocated for as long as the view is used."""
    dtype, sizes = _dtype(element_type), _shape(shape)
    if not (size_bytes := prod(sizes) * dtype.itemsize):
        return OrtValue(np.empty(sizes, dtype))  # torch gives an empty tensor the address 0.
    if not isinstance(address, Integral) or int(address) <= 0:
        raise InputError(f"{address!r} is not the address of a buffer")
    memory = (ctypes.c_char * size_bytes).from_address(int(address))
    return OrtValue(np.frombuffer(memory, dtype).reshape(sizes))


def require_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise OptionError(f"burnish has no memory on the device {device_type!r}", fix="use 'cpu'")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """Take a numpy type, or ONNX's code for one."""
    try:
        dtype = dtype_of_code(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    except TypeError:
        dtype = None
    if dtype is None or element_type is None or dtype.name not in DTYPE_CODES:
        raise InputError(f"{element_type!r} is not a numeric type of element that burnish has")
    return dtype.newbyteorder("=")


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if np.iterable(shape) else (None,)
    if not all(isinstance(size, Integral) and int(size) >= 0 for size in sizes):
        raise InputError(f"{shape!r} is not a shape", fix="give a list of sizes")
    return tuple(map(int, sizes))

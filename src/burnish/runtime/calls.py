"""The arguments of `session_run`, which are built once for each set of input shapes. That is most of a call's cost."""

from collections.abc import Container, Sequence
from ctypes import Array, addressof, c_char, c_int64, c_void_p, memmove
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from burnish.errors import RunError
from burnish.runtime.abi import CTensor, NativeLibrary
from burnish.runtime.signature import DTYPE_CODES

UNWANTED = c_void_p(-1).value  # BURNISH_UNWANTED


class PreparedCall:
    """Describes the inputs and outputs of runs with these input shapes. Only one run at a time may use it."""

    def __init__(self, library: NativeLibrary, session: c_void_p, arrays: Sequence[NDArray[Any]]) -> None:
        inputs, infos = describe_arrays(arrays), library.manifest.outputs
        dimensions = (c_int64 * sum(len(info.shape) for info in infos))()
        library.call("output_shapes", inputs, len(arrays), dimensions)
        extents = iter(dimensions)
        shapes = [tuple(islice(extents, len(info.shape))) for info in infos]
        outputs = _describe([(shape, info.dtype) for shape, info in zip(shapes, infos, strict=True)])
        self.arguments = session, inputs, len(arrays), outputs, len(infos)
        self.late = {position for position, shape in enumerate(shapes) if -1 in shape}  # the run finds their shapes
        self._inputs = list(inputs)
        self._outputs = list(zip(outputs, shapes, [info.dtype for info in infos], strict=True))

    def point_at(self, arrays: Sequence[NDArray[Any]]) -> list[Any]:
        """Take `arrays` as the inputs, and return new arrays for the outputs, or None where the shape is late."""
        for tensor, array in zip(self._inputs, arrays, strict=True):
            tensor.data = _address(array)
        results = []
        for tensor, shape, dtype in self._outputs:
            result = None if self.late and -1 in shape else _empty(shape, dtype)
            tensor.data = None if result is None else _address(result)
            results.append(result)
        return results

    def share(self, position: int, array: NDArray[Any]) -> bool:
        """Have an output written into the array of its input, if the shapes agree and no other input is there too."""
        tensor, shape, _ = self._outputs[position]
        address = _address(array)
        if shape != array.shape or sum(each.data == address for each in self._inputs) != 1:
            return False
        tensor.data = address
        return True

    def spare(self, wanted: Container[int]) -> None:
        """Let the next run leave out the work that none of these outputs needs."""
        for position, (tensor, _, _) in enumerate(self._outputs):
            if position not in wanted:
                tensor.data = UNWANTED

    def copy_late(self, position: int) -> NDArray[Any]:
        """Copy an output from the session's memory, which its next run overwrites."""
        tensor, _, dtype = self._outputs[position]
        result = _empty(tensor.shape[: tensor.rank], dtype)
        memmove(_address(result), tensor.data, result.nbytes)
        return result


def is_same_array(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return (a.shape, a.dtype, a.strides, _address(a)) == (b.shape, b.dtype, b.strides, _address(b))


def describe_arrays(arrays: Sequence[NDArray[Any]]) -> Array[CTensor]:
    """Describe arrays for the C ABI. The result owns the shapes, but the caller must keep the arrays alive."""
    tensors = _describe([(array.shape, array.dtype) for array in arrays])
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.data = _address(array)
    return tensors


def _describe(forms: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> Array[CTensor]:
    tensors = (CTensor * len(forms))()
    for tensor, (shape, dtype) in zip(tensors, forms, strict=True):
        tensor.dtype, tensor.rank, tensor.shape = _code_of(dtype), len(shape), (c_int64 * len(shape))(*shape)
    return tensors


@cache
def _code_of(dtype: np.dtype[Any]) -> int:
    return DTYPE_CODES[dtype.name]  # numpy takes microseconds to spell a name


def _address(array: NDArray[Any]) -> int:
    """The buffer protocol is several times quicker than `array.ctypes`."""
    try:
        return addressof(c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only or empty, or has a type that buffers cannot describe
        return array.ctypes.data


def _empty(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise RunError(f"cannot allocate memory for the outputs of these shapes ({error})") from error

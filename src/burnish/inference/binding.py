"""`IOBinding`, with which a program names a run's inputs and outputs beforehand, and may supply their memory."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from burnish.errors import InputError
from burnish.inference.description import tensor_type
from burnish.inference.values import OrtValue, as_array, copy_into, is_ort_value, require_cpu, value_at
from burnish.runtime.session import InPlace
from burnish.runtime.signature import describe

if TYPE_CHECKING:
    from burnish.inference.session import InferenceSession


class IOBinding:
    """Inputs are read where they lie, at each run. Outputs are copied into the memory that is bound to them.

    But a key/value cache that is bound as both is updated in place.
    Wherever it takes an `OrtValue`, that may be burnish's or onnxruntime's.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # OrtValues, in the order in which they were first bound
        self._supplied: set[str] = set()  # the outputs whose memory is the caller's

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self._inputs[name] = value_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        is_collection = is_ort_value(ortvalue) and ortvalue.has_value() and not ortvalue.is_tensor()
        self._inputs[name] = ortvalue if is_collection else _on_cpu(ortvalue, f"input {name!r}")

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, the first run allocates the output, and later ones reuse it while its shape stays."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._supplied.discard(name)
        elif element_type is None or shape is None:
            raise InputError("a buffer needs its `element_type` and `shape`", where=f"output {name!r}")
        else:
            self.bind_ortvalue_output(name, value_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = _on_cpu(ortvalue, f"output {name!r}")
        self._supplied.add(name)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        if not all(value.has_value() for value in self._outputs.values()):
            raise InputError("the outputs are not computed yet", fix="call `run_with_iobinding` first")
        values = self._outputs.values()
        return [as_array(value).copy() if value.is_tensor() else deepcopy(value._content) for value in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._supplied.clear()

    def synchronize_inputs(self) -> None:
        """Has no effect: there is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """Has no effect: there is no device to wait for."""

    def _run(self, session: "InferenceSession", run_options: object) -> None:
        if session is not self._session:
            raise InputError("the binding belongs to another session", fix="get one from this session's `io_binding`")
        if not self._outputs:
            raise InputError("no output is bound", fix="call `bind_output` for each that you want")
        feed = {name: as_array(value) if _holds_array(value) else value for name, value in self._inputs.items()}
        names = InPlace(self._outputs, {name: as_array(self._outputs[name]) for name in self._supplied})
        results = dict(zip(names, session._run_model(names, feed, run_options), strict=True))
        for name in self._supplied:  # All are checked first, so that a failed run copies to none.
            if not _fits(results[name], self._outputs[name]):
                result, value = results[name], self._outputs[name]
                found = describe(result.dtype, result.shape) if isinstance(result, np.ndarray) else "a list"
                cause = f"it is {found}, but the memory bound to it is {value.data_type()} of shape {value.shape()}"
                raise InputError(cause, where=f"output {name!r}", fix="bind memory of that type and shape, or none")
        for name, result in results.items():
            if result is names.bound.get(name):
                continue
            if _fits(result, self._outputs[name]):
                copy_into(self._outputs[name], result)
            else:
                self._outputs[name] = session._as_ort_value(name, result)


def _holds_array(value: Any) -> bool:
    return is_ort_value(value) and value.is_tensor()


def _fits(result: object, value: OrtValue) -> bool:
    if not (isinstance(result, np.ndarray) and value.is_tensor()):
        return False
    return (tensor_type(result.dtype.name), result.shape) == (value.data_type(), tuple(value.shape()))


def _on_cpu(value: OrtValue, where: str) -> OrtValue:
    if not _holds_array(value):
        raise InputError(f"expected an OrtValue that holds a tensor, got a {type(value).__name__}", where=where)
    require_cpu(value.device_name())
    return value

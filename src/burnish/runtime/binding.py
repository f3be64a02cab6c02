"""A series of runs whose inputs and outputs are described once, so that a run costs no more for having many."""

from ctypes import c_int64
from typing import Any

from numpy.typing import NDArray

from burnish.errors import RunError
from burnish.runtime.abi import CTensor
from burnish.runtime.calls import UNWANTED, describe_arrays
from burnish.runtime.cancelling import run_cancellably
from burnish.runtime.session import Session


class Binding:
    """Ports go by their positions. It checks no overlap: only `library.shared_inputs` may have one array twice."""

    def __init__(self, session: Session) -> None:
        if session._handle is None:
            raise RunError("the session is closed")
        self._handle = session._handle
        self.library = self._handle.library
        manifest = self.library.manifest
        self._inputs, self._outputs = ((CTensor * len(ports))() for ports in (manifest.inputs, manifest.outputs))
        self._held: dict[tuple[bool, int], object] = {}  # keeps the arrays and their shapes alive

    def set_input(self, position: int, array: NDArray[Any]) -> None:
        self._set(self._inputs, position, array)

    def set_output(self, position: int, array: NDArray[Any] | None) -> None:
        """None stands for an output that is not wanted."""
        if array is not None:
            self._set(self._outputs, position, array)
        else:  # an old library computes it all the same
            self._outputs[position] = CTensor(UNWANTED if self.library.spares_outputs else None)

    def _set(self, tensors: Any, position: int, array: NDArray[Any]) -> None:
        described = describe_arrays([array])
        self._held[tensors is self._inputs, position] = array, described
        tensors[position] = described[0]

    def output_shapes(self) -> list[tuple[int, ...]]:
        """The shapes for the present inputs, with -1 where only a run can tell. It reads none of their elements."""
        ranks = [len(info.shape) for info in self.library.manifest.outputs]
        dimensions = (c_int64 * sum(ranks))()
        self.library.call("output_shapes", self._inputs, len(self._inputs), dimensions)
        extents = iter(dimensions)
        return [tuple(next(extents) for _ in range(rank)) for rank in ranks]

    def run(self) -> None:
        arguments = self._handle.pointer, self._inputs, len(self._inputs), self._outputs, len(self._outputs)
        run_cancellably(self.library, arguments, None)

"""Runs a library on PyTorch's tensors, where they lie, and on PyTorch's threads."""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import islice

import torch

from burnish.model import CompiledModel
from burnish.pytorch.tensors import TYPE_CODES
from burnish.runtime.abi import CTensor
from burnish.runtime.cancelling import run_cancellably
from burnish.runtime.session import MOST_PREPARED_CALLS, MOST_THREADS, Session, use_openmp


@cache
def _openmp_runtime() -> ctypes.CDLL | None:
    """A symbol is also looked up in a library's dependencies, so this finds the runtime that PyTorch itself uses."""
    runtime = ctypes.CDLL(torch._C.__file__)
    return runtime if hasattr(runtime, "GOMP_parallel") else None


def _describe(forms: Sequence[tuple[torch.dtype, Sequence[int]]]) -> ctypes.Array[CTensor]:
    described = (
        CTensor(None, TYPE_CODES[dtype], len(shape), (ctypes.c_int64 * len(shape))(*shape)) for dtype, shape in forms
    )
    return (CTensor * len(forms))(*described)


class _Call:
    """The arguments of `session_run` for inputs of certain shapes. Building them is most of a small run's cost."""

    def __init__(self, session: Session, inputs: Sequence[torch.Tensor]) -> None:
        assert session._handle
        self._library = session._handle.library
        infos, given = self._library.manifest.outputs, _describe([(each.dtype, each.shape) for each in inputs])
        dimensions = (ctypes.c_int64 * sum(len(info.shape) for info in infos))()
        self._library.call("output_shapes", given, len(inputs), dimensions)
        extents = iter(dimensions)
        forms = [(getattr(torch, info.dtype.name), tuple(islice(extents, len(info.shape)))) for info in infos]
        wanted = _describe(forms)
        self._arguments = session._handle.pointer, given, len(inputs), wanted, len(infos)
        self._inputs, self._outputs = list(given), list(zip(wanted, forms, strict=True))

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for described, tensor in zip(self._inputs, inputs, strict=True):
            described.data = tensor.const_data_ptr()
        results = []
        for described, (dtype, shape) in self._outputs:
            # The session supplies the memory of an output that is empty, or whose shape depends on the data.
            results.append(torch.empty(0 if -1 in shape else shape, dtype=dtype, device="cpu"))
            described.data = results[-1].data_ptr() or None
        run_cancellably(self._library, self._arguments, None)
        for result, (described, (_, shape)) in zip(results, self._outputs, strict=True):
            if -1 in shape:
                result.resize_(described.shape[: described.rank])
                ctypes.memmove(result.data_ptr(), described.data, result.nbytes)
        return results


class TensorRunner:
    """Sessions of one library. They start no threads, so each Python thread that runs it meanwhile can have one."""

    def __init__(self, model: CompiledModel) -> None:
        self._model = model
        self._idle: list[tuple[Session, dict[object, _Call]]] = []  # each with its calls, by the inputs' shapes

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs must be contiguous."""
        session, calls = self._take_session(min(torch.get_num_threads(), MOST_THREADS))
        try:
            shapes = tuple([tensor.shape for tensor in inputs])
            if (call := calls.get(shapes)) is None:
                if len(calls) >= MOST_PREPARED_CALLS:
                    calls.clear()
                call = calls[shapes] = _Call(session, inputs)
            return call.run(inputs)
        finally:
            self._idle.append((session, calls))

    def _take_session(self, threads: int) -> tuple[Session, dict[object, _Call]]:
        try:
            while (idle := self._idle.pop())[0].threads != threads:
                pass
        except IndexError:
            idle = self._model.session(threads), {}
            if runtime := _openmp_runtime():
                use_openmp(idle[0], runtime)
        return idle

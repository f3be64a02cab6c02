"""The Python side of c/harness.c: loads an artifact into a process, and checks and times it there."""

import io
import tarfile
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.index import size_at
from burnish.compiler.linking.build_functions import find_build_function
from burnish.errors import LibraryError, RunError
from burnish.measuring.artifact import TABLE_SYMBOL, Artifact
from burnish.measuring.process import THIS_PROCESS, Process, ProcessBlock, Words
from burnish.measuring.sizes import Sizes
from burnish.runtime.signature import DTYPE_CODES

LONGEST_CYCLE_BYTES = 256 << 20  # the largest ring of weights that is needed, since it exceeds any cache
_STATE_BYTES = 64
_FAULT, _NO_THREADS = 1, 2

Numbers: TypeAlias = Callable[[], list[float]]  # waits for a call to end, and returns its answer


class KernelFault(RunError):
    """A kernel met an index out of range, or an integer division by zero."""


class BufferRole(IntEnum):
    """What the harness does to a buffer before each timed run, to leave the caches as a model would."""

    PLAIN = 0
    INPUT = 1  # rewritten, as if by the previous kernel
    WEIGHTS = 2  # replaced by the next stretch of the ring, which is as cold as a model's weights


class Buffer(NamedTuple):
    block: ProcessBlock
    bytes: int
    role: BufferRole = BufferRole.PLAIN


class Differences(NamedTuple):
    """How a kernel's results differ from the expected ones."""

    elements: float  # the number of elements that differ
    not_finite: float  # how many of those are NaN or infinite on either side
    total: float  # the sum of the finite absolute differences
    widest: float  # the largest of them
    largest: float  # the largest finite magnitude among the expected results


@dataclass(frozen=True, slots=True)
class TimingRules:
    """When an A/B timing stops. It runs in pairs of turns: one of the candidate, and one of its rival."""

    fewest: int  # pairs, unless a cutoff ends it sooner
    most: int  # pairs
    seconds: float  # no new pair starts after this time
    cutoffs: Mapping[int, float]  # after so many pairs, a candidate with less than this speed-up is dropped


class LoadedKernel:
    """An artifact's code, loaded into a process. It is unloaded when nothing refers to it."""

    def __init__(self, artifact: Artifact, process: Process = THIS_PROCESS) -> None:
        self.artifact = artifact
        is_archive = artifact.output_format.startswith("tar")
        self.table = process.load(
            _linked(artifact.content, process.triple) if is_archive else artifact.content, TABLE_SYMBOL
        )


def _linked(objects_tar: bytes, triple: str) -> bytes:
    """Link a tar archive of object files into a shared library."""
    with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
        try:
            with tarfile.open(fileobj=io.BytesIO(objects_tar)) as archive:
                members = filter(None, map(archive.extractfile, archive))
                objects = {Path(folder, f"{n}.o"): member.read() for n, member in enumerate(members)}
            for place, data in objects.items():
                place.write_bytes(data)
        except (OSError, tarfile.TarError) as error:
            raise LibraryError(str(error), where="cannot load the kernel") from error
        path, link = Path(folder, "kernel.so"), find_build_function("default", triple)
        link(str(path), list(map(str, objects)))
        return path.read_bytes()


@dataclass(frozen=True, slots=True)
class BoundKernel:
    """A loaded kernel with its sizes and buffers, ready to run."""

    loaded: LoadedKernel
    sizes: Sizes
    buffers: Mapping[Tensor, Buffer]
    scratch: Buffer  # for all the threads
    temporaries: Sequence[Buffer] = ()  # among the buffers


class Harness:
    """A thread pool that runs kernels, and a ring buffer that stands in for a model's weights.

    Timed runs read successive stretches of the ring, so weights are as cold as in a model that reads `cycle_bytes`.
    """

    def __init__(self, threads: int, cycle_bytes: int, process: Process = THIS_PROCESS) -> None:
        self.threads, self.process, self.ring_bytes = threads, process, min(cycle_bytes, LONGEST_CYCLE_BYTES) // 4 * 4
        self._state = process.allocate(_STATE_BYTES, huge=False)
        self._ring = process.allocate(self.ring_bytes, huge=False)
        self._call("harness_open", [threads, self._ring, self.ring_bytes])()
        weakref.finalize(self, process.call, "harness_close", [self._state]).atexit = False

    def expect(self, bound: BoundKernel, output: Tensor, expected: ProcessBlock) -> bool:
        """Run the kernel, and copy its results to `expected`. Return whether all that it wrote is finite."""
        return not self._call("harness_expect", self._check_words(bound, output, expected))()[0]

    def compare(self, bound: BoundKernel, output: Tensor, expected: ProcessBlock) -> Callable[[], Differences]:
        """Submit a run whose results are compared with `expected`. Return a function that waits for it."""
        numbers = self._call("harness_compare", self._check_words(bound, output, expected))
        return lambda: Differences(*numbers()[: len(Differences._fields)])

    def time(self, bound: BoundKernel, seconds: float) -> list[float]:
        """Run the kernel repeatedly for `seconds`. Return the fastest time and the first quartile."""
        return self._call("harness_time", [*self._kernel_words(bound), round(seconds * 1e9)])()[:2]

    def time_ab(self, pairs: Sequence[tuple[BoundKernel, BoundKernel]], rules: TimingRules) -> Numbers:
        """Time a candidate against its rival in alternating turns. `pairs` holds the two at each size.

        The answer starts with the candidate's seconds and its speed-up.
        """
        cutoffs = [round(rules.cutoffs.get(number + 1, 0) * 1e6) for number in range(rules.most)]
        kernels = [word for pair in pairs for bound in pair for word in self._kernel_words(bound)]
        return self._call("harness_time_ab", [rules.fewest, round(rules.seconds * 1e9), cutoffs, len(pairs), *kernels])

    def _call(self, function: str, words: Words) -> Numbers:
        reply = self.process.call(function, [self._state, *words])

        def numbers() -> list[float]:
            status, answer = reply()
            if status == _FAULT:
                raise KernelFault("the kernel met an index out of range, or a zero divisor")
            if status == _NO_THREADS:
                raise RunError(f"cannot start {self.threads} threads")
            return list(map(float, np.frombuffer(answer)))

        return numbers

    def _kernel_words(self, bound: BoundKernel) -> Words:
        """Encode a kernel as `take_kernel` in harness.c reads it."""
        numbers = {tensor: number for number, tensor in enumerate(bound.buffers)}
        calls = [
            word
            for entry in bound.loaded.artifact.entries
            for word in (size_at(entry.tasks, bound.sizes), [numbers[tensor] for tensor in entry.parameters])
        ]
        buffers = [word for buffer in bound.buffers.values() for word in buffer]
        scratch = bound.scratch.block, bound.scratch.bytes // self.threads
        return [bound.loaded.table, *scratch, list(bound.sizes.values()), buffers, calls]

    def _check_words(self, bound: BoundKernel, output: Tensor, expected: ProcessBlock) -> Words:
        """Encode a checked run as `compute` in check.c reads it."""
        got, kind = bound.buffers[output], (DTYPE_CODES[output.dtype.name], output.dtype.itemsize)
        working = [word for buffer in (bound.scratch, *bound.temporaries) for word in (buffer.block, buffer.bytes)]
        return [*self._kernel_words(bound), *kind, got.bytes, got.block, expected, working]

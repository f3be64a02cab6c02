"""Random inputs for one kernel at one size, and the results that every schedule must give on them."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from burnish.compiler.ir.expr import Cast, Tensor
from burnish.compiler.ir.index import extents, product, size_at
from burnish.compiler.ir.node import find
from burnish.compiler.ir.program import Kernel, Recipe
from burnish.compiler.ir.scalars import FLOAT32, Array
from burnish.measuring.harness import BoundKernel, Buffer, BufferRole, Differences, Harness, KernelFault, LoadedKernel
from burnish.measuring.process import ProcessBlock
from burnish.measuring.sizes import Sizes
from burnish.measuring.workload import bytes_at
from burnish.target import CACHE_LINE_BYTES

T = TypeVar("T")
_Derivation: TypeAlias = tuple[Tensor, tuple[Recipe, ...]]  # a source tensor, and the recipes that pack or transform it

CANARY_BYTES = 256  # checked after the output's end, to catch writes out of bounds
TOLERANCE = {8: 1e-9, 4: 1e-4, 2: 1e-2}  # relative to the largest result, by the float's size in bytes
MOST_ROUNDED_APART = 0.01  # the share of the integers made from floats that may differ, each by one
KEPT_PACKINGS = 6  # how many packed copies of weights are cached

# The values repeat, so that they compress well on their way to a device, however they are packed. The periods are
# primes, so that a wrong index almost never reads the right value.
WEIGHTS_PERIOD, INPUT_PERIOD = 251, 4001

# The ranges of the floats and of the integers to try, until a kernel gives finite results and meets no fault.
_INPUT_RANGES = (((-1, 1), (0, 1)), ((0.5, 1.5), (1, 1)), ((0.1, 0.9), (0, 0)))


class KernelFixture:
    """The buffers that all candidates of a kernel share. The `reference` build gives the expected results."""

    def __init__(self, kernel: Kernel, sizes: Sizes, harness: Harness, reference: LoadedKernel) -> None:
        self.kernel, self.sizes, self.harness = kernel, sizes, harness
        self._result, *self._sources = kernel.parameters
        size = bytes_at(self._result, sizes) + CANARY_BYTES
        self._output, self._expected = Buffer(harness.process.allocate(size), size), harness.process.allocate(size)
        self._working: dict[object, Buffer] = {}
        fault = None
        for floats, integers in _INPUT_RANGES:
            self._fill(floats, integers)
            try:
                is_finite = harness.expect(self.bind(reference), self._result, self._expected)
            except KernelFault as error:
                fault = error
                continue
            fault = None
            if is_finite:
                break
        if fault:
            raise fault

    @property
    def bytes(self) -> int:
        """An upper bound on the memory that this fixture holds."""
        total = 2 * self._output.bytes + sum(buffer.bytes for buffer in self._working.values())
        for tensor in self._sources:
            copies = 1 + KEPT_PACKINGS if tensor.role == "constant" else 1
            total += copies * bytes_at(tensor, self.sizes)
        return total

    def _fill(self, floats: tuple[float, float], integers: tuple[int, int]) -> None:
        """Draw one period of each input from these ranges.

        Weights are divided by sqrt(K), as a model's are, so that sums stay near 1 and activations do not saturate.
        """
        random = np.random.default_rng(0)
        depths = {
            tensor: size_at(product(extents(stage.inner_axes)), self.sizes)
            for stage in self.kernel.stages
            for tensor in find(Tensor, *stage.reductions)
            if tensor.role == "constant" and stage.family != "row"
        }
        self._periods: dict[Tensor, Array] = {}
        for tensor in self._sources:
            period = WEIGHTS_PERIOD if tensor.role == "constant" else INPUT_PERIOD
            if tensor.dtype.kind in "iub":
                # Narrow integers are quantised values, not indices, so the first attempt gives them a wider range.
                low, high = (0, 100) if tensor.dtype.itemsize <= 2 and integers == (0, 1) else integers
                values: Array = random.integers(low, 1 if tensor.dtype.kind == "b" else high, period, endpoint=True)
            else:
                values = random.uniform(*floats, period) / max(depths.get(tensor, 1), 1) ** 0.5
            self._periods[tensor] = values.astype(tensor.dtype)
        self._inputs: dict[Tensor, Buffer] = {}
        self._packed: dict[_Derivation, Buffer] = {}
        self._made: dict[_Derivation, Array] = {}  # a transform serves several packings

    def _make(self, source: Tensor, recipes: tuple[Recipe, ...]) -> Array:
        """Return the values of `source` after `recipes` have been applied."""
        if recipes:
            return recipes[-1].apply(_lru_lookup(self._made, 2, self._make, (source, recipes[:-1])))
        count, period = bytes_at(source, self.sizes) // source.dtype.itemsize, self._periods[source]
        return np.tile(period, count // period.size + 1)[:count]

    def _store(self, source: Tensor, recipes: tuple[Recipe, ...]) -> Buffer:
        """Copy the values into the harness's process."""
        array = self._make(source, recipes)
        if source.role != "constant":
            role = BufferRole.INPUT
        elif recipes or array.dtype == FLOAT32:
            role = BufferRole.WEIGHTS
        else:
            role = BufferRole.PLAIN  # it may hold indices, so other values cannot stand in for it
        return Buffer(self.harness.process.store(array, huge=role is BufferRole.INPUT), array.nbytes, role)

    def _memory(self, use: object, size: int) -> ProcessBlock:
        """Return working memory. Candidates share it, so that none is timed with first-touch page faults."""
        if use not in self._working or self._working[use].bytes < size:
            self._working[use] = Buffer(self.harness.process.allocate(size), size)
        return self._working[use].block

    def bind(self, loaded: LoadedKernel) -> BoundKernel:
        """Give a candidate a buffer for each parameter, with the weights packed as its schedule needs them."""
        artifact, buffers = loaded.artifact, {self._result: self._output}
        temporaries: list[Buffer] = []
        for tensor in dict.fromkeys(tensor for entry in artifact.entries for tensor in entry.parameters):
            if tensor in artifact.made_from:
                buffers[tensor] = _lru_lookup(self._packed, KEPT_PACKINGS, self._store, artifact.made_from[tensor])
            elif tensor in self._periods:
                if tensor not in self._inputs:
                    self._inputs[tensor] = self._store(tensor, ())
                buffers[tensor] = self._inputs[tensor]
            elif tensor is not self._result:
                size = bytes_at(tensor, self.sizes)
                buffers[tensor] = Buffer(self._memory(len(temporaries), size), size)
                temporaries.append(buffers[tensor])
        size = max(CACHE_LINE_BYTES, *(size_at(e.scratch_bytes, self.sizes) for e in artifact.entries))
        size *= self.harness.threads
        return BoundKernel(loaded, self.sizes, buffers, Buffer(self._memory("scratch", size), size), temporaries)

    def check(self, bound: BoundKernel) -> Callable[[], str]:
        """Submit a check. Return a function that waits for it, and gives what is wrong or an empty string."""
        differences = self.harness.compare(bound, self._result, self._expected)
        return lambda: self._describe_difference(differences())

    def _describe_difference(self, differences: Differences) -> str:
        dtype = self._result.dtype
        if not differences.elements:
            return ""
        if dtype.kind in "iub":
            count = self._output.bytes // dtype.itemsize
            is_close = (
                rounds_floats(self.kernel)
                and differences.widest <= 1
                and differences.total / count <= MOST_ROUNDED_APART
            )
            return "" if is_close else f"{differences.elements:.0f} of {count} integers differ"
        if differences.not_finite:
            return "it wrote where it should not, or a NaN or an infinity differs"
        error = differences.widest / (differences.largest or 1)
        return "" if error <= TOLERANCE[dtype.itemsize] else f"its error is {error:.1e}"


def _lru_lookup(recent: dict[_Derivation, T], most: int, make: Callable[..., T], derivation: _Derivation) -> T:
    """Look up or make a value, and keep only the `most` that were used last.

    `lru_cache` on a method would form a reference cycle, and hold a device's memory until the next garbage collection.
    """
    value = recent.pop(derivation) if derivation in recent else make(*derivation)
    recent[derivation] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
    return value


def rounds_floats(kernel: Kernel) -> bool:
    """Whether the kernel rounds floats to integers. Summing in another order can then change a result by one."""
    casts = find(Cast, *(stage.body for stage in kernel.stages))
    return any(cast.dtype.kind in "iu" and cast.operand.dtype.kind == "f" and not cast.keep_bits for cast in casts)

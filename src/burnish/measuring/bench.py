"""Made-up inputs for one kernel at one size, and the results that every schedule must give on them."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from burnish.errors import RunError
from burnish.ir.expr import Cast, Tensor
from burnish.ir.index import extents, product
from burnish.ir.node import find
from burnish.ir.program import Kernel, Recipe
from burnish.ir.scalars import FLOAT32, Array
from burnish.measuring.harness import Bound, Harness, Loaded, Role, allocate
from burnish.measuring.workload import Sizes, bytes_at, size_at
from burnish.target import CACHE_LINE_BYTES

CANARY = 0xFF  # as a float, NaN
CANARY_BYTES = 256  # after the output
TOLERANCE = {8: 1e-9, 4: 1e-4, 2: 1e-2}  # of the largest result, by the bytes of a float
MOST_ROUNDED_APART = 0.01  # of the integers that are made from floats, which may then differ by one
KEPT_PACKINGS = 6

# The ranges of the floats and of the integers to try, until a kernel gives finite results and meets no fault.
_INPUT_RANGES = (((-1, 1), (0, 1)), ((0.5, 1.5), (1, 1)), ((0.1, 0.9), (0, 0)))


class Bench:
    def __init__(self, kernel: Kernel, sizes: Sizes, harness: Harness, reference: Loaded) -> None:
        self.kernel, self.sizes, self.harness = kernel, sizes, harness
        self._packed = lru_cache(KEPT_PACKINGS)(self._pack)
        self._working: dict[object, Array] = {}
        result, *inputs = kernel.parameters
        self._output = allocate(bytes_at(result, sizes) + CANARY_BYTES)
        self._inputs = {t: allocate(bytes_at(t, sizes), huge=t.role != "constant").view(t.dtype) for t in inputs}
        fault = None
        for floats, integers in _INPUT_RANGES:
            self._fill(floats, integers)
            try:
                self._expected, fault = self.results(self.bind(reference)).copy(), None
            except RunError as error:
                fault = error
                continue
            written = self._expected[
                (self._expected.view(np.uint8).reshape(-1, result.dtype.itemsize) != CANARY).any(1)
            ]
            if np.isfinite(written.astype(np.float32)).all():
                break
        if fault:
            raise fault

    @property
    def bytes(self) -> int:
        """At most."""
        weights = sum(data.nbytes for tensor, data in self._inputs.items() if tensor.role == "constant")
        arrays = (self._output, self._expected, *self._inputs.values(), *self._working.values())
        return sum(array.nbytes for array in arrays) + KEPT_PACKINGS * weights

    def _fill(self, floats: tuple[float, float], integers: tuple[int, int]) -> None:
        """Weights are scaled as a model's are, so that sums stay near 1 and activations do not saturate."""
        random = np.random.default_rng(0)
        depths = {
            tensor: size_at(product(extents(stage.inner_axes)), self.sizes)
            for stage in self.kernel.stages
            for tensor in find(Tensor, *stage.reductions)
            if tensor.role == "constant" and stage.family != "row"
        }
        for tensor, data in self._inputs.items():
            if tensor.dtype.kind in "iub":
                low, high = (0, 100) if tensor.dtype.itemsize <= 2 and integers == (0, 1) else integers
                data[:] = random.integers(
                    low, 1 if tensor.dtype.kind == "b" else high, data.shape, np.int8, endpoint=True
                )
            else:
                values = random.random(data.shape, np.float32) * (floats[1] - floats[0]) + floats[0]
                data[:] = values / max(depths.get(tensor, 1), 1) ** 0.5
        self._packed.cache_clear()

    def _pack(self, source: Tensor, recipes: tuple[Recipe, ...]) -> Array:
        if not recipes:
            return self._inputs[source]
        array = recipes[-1].apply(self._packed(source, recipes[:-1]))
        aligned = allocate(array.nbytes, huge=False).view(array.dtype).reshape(array.shape)
        aligned[...] = array
        return aligned

    def _memory(self, use: object, size: int) -> Array:
        """Shared among the candidates, so that none meets fresh pages."""
        if use not in self._working or self._working[use].nbytes < size:
            self._working[use] = allocate(size)
        return self._working[use][:size]

    def bind(self, loaded: Loaded) -> Bound:
        entries = loaded.artifact.entries
        scratch_bytes = max(CACHE_LINE_BYTES, *(size_at(entry.scratch_bytes, self.sizes) for entry in entries))
        buffers = dict(self._buffers(loaded))
        return Bound(
            self.harness, loaded, self.sizes, buffers, self._memory("scratch", scratch_bytes * self.harness.threads)
        )

    def _buffers(self, loaded: Loaded) -> Iterator[tuple[Tensor, tuple[Array, Role]]]:
        artifact, temporaries = loaded.artifact, 0
        for tensor in dict.fromkeys(tensor for entry in artifact.entries for tensor in entry.parameters):
            if tensor is self.kernel.parameters[0]:
                yield tensor, (self._output, Role.PLAIN)
            elif tensor in artifact.made_from:
                yield tensor, (self._packed(*artifact.made_from[tensor]), Role.WEIGHTS)
            elif tensor in self._inputs:
                role = (
                    Role.INPUT if tensor.role != "constant" else Role.WEIGHTS if tensor.dtype == FLOAT32 else Role.PLAIN
                )
                yield tensor, (self._inputs[tensor], role)
            else:
                temporaries += 1
                yield tensor, (self._memory(temporaries, bytes_at(tensor, self.sizes)), Role.PLAIN)

    def results(self, bound: Bound) -> Array:
        """With canaries where nothing was written. What an earlier candidate left behind cannot help this one."""
        for memory in (self._output, *self._working.values()):
            memory[:] = CANARY
        bound.run(as_in_model=False)
        return self._output.view(self.kernel.parameters[0].dtype)

    def mistake(self, bound: Bound) -> str:
        """What is wrong with the results, if anything."""
        got, want = self.results(bound), self._expected
        if np.array_equal(got.view(np.uint8), want.view(np.uint8)):
            return ""
        if want.dtype.kind in "iub":
            apart = np.abs(got.astype(np.float64) - want)
            is_close = rounds_floats(self.kernel) and apart.max() <= 1 and apart.mean() <= MOST_ROUNDED_APART
            return "" if is_close else f"{np.count_nonzero(got != want)} of {want.size} integers differ"
        with np.errstate(all="ignore"):
            finite, apart = np.isfinite(want), np.abs(got - want)
            error = float(apart.max(where=finite, initial=0)) / (float(np.abs(want).max(where=finite, initial=0)) or 1)
            if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
                return "it wrote where it should not, or a NaN or an infinity differs"
        return "" if error <= TOLERANCE[want.dtype.itemsize] else f"its error is {error:.1e}"


def rounds_floats(kernel: Kernel) -> bool:
    """Whether it makes integers of floats, as quantising does. Sums in another order then round apart."""
    casts = find(Cast, *(stage.body for stage in kernel.stages))
    return any(cast.dtype.kind in "iu" and cast.operand.dtype.kind == "f" and not cast.keep_bits for cast in casts)

"""A model as a list of calls to kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import ControlRegion, External, Graph, Origin, Stage
from burnish.compiler.ir.index import Index, Symbol, is_late
from burnish.compiler.ir.node import cached_property, substitute
from burnish.compiler.ir.scalars import Array

STRIP = 16  # columns of a product's weights that are stored together, step by step, whatever the target
PIECE_BYTES = 1 << 19  # constants are written to a library in pieces of this size, which stay in the L2 cache


@dataclass(frozen=True)
class Kernel:
    """The unit of scheduling: stages over flat tensors. Names are canonical, so equal work gives equal kernels."""

    stages: tuple[Stage, ...]  # each but the last writes a temporary that only the next reads
    parameters: tuple[Tensor, ...]  # the output, then the inputs
    dimensions: tuple[Symbol, ...] = ()  # the sizes and offsets that each call passes
    exact: bool = True  # false if Winograd's or Strassen's method suits it, and is allowed

    def name(self, number: int) -> str:
        return f"kernel_{number}_{self.family}"

    @property
    def backend(self) -> str:
        return self.stages[0].backend

    @property
    def family(self) -> str:
        """Its stages' families, joined by underscores. Maps are left out, unless there is nothing else."""
        return "_".join(stage.family for stage in self.stages if stage.family != "map") or "map"


@dataclass(frozen=True, slots=True)
class Recipe:
    """A compile-time transform, such as packing, of the flat constant `tensor`, which may itself have a recipe."""

    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def apply(self, weights: Array) -> Array:
        raise NotImplementedError

    def pieces(self, weights: Array) -> Iterator[Array]:
        """Yield the elements of `apply`'s result in order, as several arrays if that takes less memory."""
        return in_pieces(self.apply(weights))


def in_pieces(array: Array) -> Iterator[Array]:
    """Yield views that together hold the array in row-major order. Each is contiguous, or small enough to copy."""
    if array.flags.c_contiguous or array.nbytes <= PIECE_BYTES:
        yield array
    elif len(array) == 1:
        yield from in_pieces(array[0])
    else:
        yield from in_pieces(array[: len(array) // 2])
        yield from in_pieces(array[len(array) // 2 :])


@dataclass(frozen=True, slots=True)
class Call:
    """One use of a kernel, which binds its parameters and dimensions to the model's tensors and sizes."""

    kernel: Kernel
    arguments: tuple[Tensor, ...]
    dimensions: tuple[Index, ...]  # the value of each of the kernel's dimensions, in terms of the model's
    faults: tuple[str, ...]  # the messages for the kernel's numbered faults
    origins: tuple[Origin, ...]
    region: ControlRegion | None
    copies: Tensor | None = None  # as in `Stage`

    def bind(self, index: Index) -> Index:
        """Translate an index over the kernel's dimensions into one over the model's."""
        return index if isinstance(index, int) else _bound(index, self.kernel.dimensions, self.dimensions)


@lru_cache(maxsize=1024)
def _bound(index: Index, dimensions: tuple[Symbol, ...], values: tuple[Index, ...]) -> Index:
    return substitute(index, dict(zip(dimensions, values, strict=True)))


@dataclass(frozen=True)
class Program:
    graph: Graph  # for its ports, constants and checks
    steps: tuple[Call | External, ...]

    @cached_property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    @cached_property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(call.kernel for call in self.calls))

    @cached_property
    def in_place(self) -> dict[Tensor, Tensor]:
        """The outputs that may have the same memory as an input, each with that input.

        Such an output starts as a copy of the input, which nothing reads afterwards. Fusion moves reads, so that is
        checked only here.
        """
        graph, last_use = self.graph, {tensor: step for step in self.steps for tensor in step.arguments}
        inputs = {port.tensor.flat for port in graph.inputs} - {tensor.flat for tensor in graph.kept}
        outputs = {port.tensor.flat for port in graph.outputs if not is_late(*port.tensor.shape)}
        copies = ((call, call.copies) for call in self.calls if call.region is None and call.copies is not None)
        return {
            call.arguments[0]: source
            for call, source in copies
            if source in inputs and last_use.get(source) is call and call.arguments[0] in outputs
        }


def results(step: Call | External) -> tuple[Tensor, ...]:
    """The arguments that a step writes."""
    return step.arguments[:1] if isinstance(step, Call) else step.arguments[len(step.inputs) :]

"""A model as a list of stages, each of which fills a tensor, or a part of one, from a tensor expression."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self, TypeAlias

from burnish.compiler.ir.expr import TRUE, Choose, Expr, Load, Reduce, Tensor
from burnish.compiler.ir.index import Index, LateSymbol, Shape, Symbol, Var, extents, late_symbols, product
from burnish.compiler.ir.node import cached_property, find, rewrite, substitute
from burnish.compiler.ir.scalars import Array
from burnish.compiler.ir.stretching import Stride
from burnish.compiler.ir.sweeps import Sweep
from burnish.runtime.manifest import NodeInfo

Family: TypeAlias = Literal["map", "row", "window", "contraction", "strips", "scatter", "scan", "sort"]
Flushing: TypeAlias = Literal["nothing", "weights", "all"]
ORDERED_FAMILIES = ("scatter", "scan", "sort")  # their iterations depend on each other, so they cannot be tiled

# Values that the runtime gives each run, in the order of runtime/c/program.h. No dimension has their upper bound.
RUN_NUMBER = Symbol("run_number", 0, 2**60)  # how many runs the session has started before this one
SESSION_SEED = Symbol("session_seed", 0, 2**60)  # random bits, drawn anew for each session and process
MEMORY_BYTES = Symbol("memory_bytes", 0, 2**60)  # the size of the machine's memory
RUNTIME_SYMBOLS = (RUN_NUMBER, SESSION_SEED, MEMORY_BYTES)


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """The ONNX node that a stage came from."""

    op_type: str
    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    caller: "Origin | None" = None  # the model's node, if this one is from the body of an ONNX function

    @property
    def outermost(self) -> "Origin":
        return self if self.caller is None else self.caller.outermost

    def __str__(self) -> str:
        if self.caller is not None:
            return f"{self.op_type} within {self.caller}"
        return f"{self.op_type} node {self.name!r}"


@dataclass(frozen=True, eq=False, slots=True)
class ControlRegion:
    """Consecutive stages that run up to `count` times, for as long as the single element of `condition` is true.

    With a `counter` it is a loop, and otherwise a branch. No element is written twice within one iteration, so passes
    may move a stage within its region as freely as anywhere else. `Carry` passes values on to the next iteration.
    """

    parent: "ControlRegion | None"
    count: Index = 1
    counter: LateSymbol | None = None
    condition: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Carry:
    """A state of a loop. It is written before the loop, and becomes `update` at the end of each iteration.

    Nothing is copied for that: the two tensors have the same layout, and exchange their memory.
    """

    region: ControlRegion
    state: Tensor
    update: Tensor


def enclosing(region: ControlRegion | None) -> list[ControlRegion]:
    """The region and those around it, outermost first."""
    return [] if region is None else [*enclosing(region.parent), region]


def conditions(region: ControlRegion | None) -> list[Tensor]:
    """The tensors that decide whether the region runs."""
    return [each.condition for each in enclosing(region) if each.condition is not None]


def sources(*values: Index) -> list[Tensor]:
    """The tensors behind the late symbols in `values`."""
    return [symbol.source for symbol in late_symbols(*values) if symbol.source is not None]


@dataclass(frozen=True)
class Stage:
    """One loop nest with one store: for all values of `axes` at which `where` holds, output[index] = body.

    No axis has extent 1. All the reductions in the body run over the same axes. A scatter acts as if its iterations
    ran in order, and may read what it has written.
    """

    output: Tensor
    axes: tuple[Var, ...]
    index: Shape
    body: Expr
    family: Family = "map"
    origins: tuple[Origin, ...] = field(default=(), compare=False)
    region: ControlRegion | None = None
    where: Expr = TRUE
    backend: str = "native"  # the back end that generates its code
    # The stage copies this tensor, to be updated. It can be left out if its output is that tensor's own memory.
    copies: Tensor | None = None
    # The kernels pass grants these liberties, unless the user wants exact sums.
    may_pair: bool = False  # whether a contraction may use Winograd's inner product
    may_pack: bool = True  # whether a contraction's weights may be stored in panels; not if a Gather reads them too
    may_flush: Flushing = "nothing"  # which subnormal numbers may be taken as zero
    often_saturates: bool = False  # whether its bytes are so large that pairs of products often overflow 16 bits
    # The layout pass sets these strides to 1. Unless they all are at run time, `otherwise` runs in the stage's place.
    assumed: tuple[Stride, ...] = ()
    otherwise: tuple["Stage", ...] = ()

    @property
    def parts(self) -> tuple[Expr | Index, ...]:
        return self.body, self.where, *self.index

    @cached_property
    def loads(self) -> list[Load]:
        return find(Load, *self.parts)

    @cached_property
    def inputs(self) -> list[Tensor]:
        return find(Tensor, *self.parts)

    @cached_property
    def reductions(self) -> list[Reduce]:
        """The reductions in the body, each after those whose results it uses."""
        return find(Reduce, self.body)

    @cached_property
    def reads(self) -> list[Tensor]:
        """All that must be computed before the stage: its inputs, its regions' conditions, and its late sizes."""
        counts = (region.count for region in enclosing(self.region))
        return [*self.inputs, *conditions(self.region), *sources(*self.symbols, *counts)]

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The free dimensions, late symbols and loop counters that the stage uses."""
        tensors, axes = (self.output, *self.inputs), self.axes + self.inner_axes
        return find(Symbol, *self.parts, *extents(axes), *(tensor.size for tensor in tensors))

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        """The reduced axes. In a softmax or a norm the output has them too, so they are also among `axes`."""
        return next((reduction.axes for reduction in self.reductions), ())

    @cached_property
    def unrolled_axes(self) -> tuple[Var, ...]:
        """The axes whose loops must be fully unrolled, because a `Choose` depends on them."""
        picks = [choice.index for choice in find(Choose, self.body)]
        return tuple(axis for axis in self.axes if any(axis in pick.free for pick in picks))

    @property
    def outer_axes(self) -> tuple[Var, ...]:
        """The axes that are not reduced."""
        inner = self.inner_axes
        return tuple(axis for axis in self.axes if axis not in inner)

    @property
    def sweep(self) -> Sweep | None:
        """The body of a scan or a sort."""
        return self.body if isinstance(self.body, Sweep) else None

    @property
    def row_axes(self) -> tuple[Var, ...]:
        """The axes that number the rows of a scan or a sort."""
        assert self.sweep is not None
        return tuple(axis for axis in self.axes if axis is not self.sweep.index)

    @property
    def points(self) -> Index:
        """The size of the iteration space: how often the innermost expression is evaluated."""
        if self.sweep is not None:
            return product(extents((*self.row_axes, self.sweep.place)))
        return product(extents(self.outer_axes + self.inner_axes))

    @property
    def fills_output(self) -> bool:
        """Whether the stage has the form output[i, j, ...] = body, with each axis covering a whole dimension."""
        for index, extent in zip(self.index, self.output.shape, strict=True):
            if isinstance(index, Var) and index in self.axes:
                if extent != index.extent:
                    return False
            elif extent != 1 or not (isinstance(index, Var) or index == 0):
                return False
        return True

    def at(self, indices: Shape) -> Expr:
        """Return the expression for output[indices]. The stage must fill its output."""
        pairs = zip(self.index, indices, strict=True)
        return substitute(self.body, {axis: index for axis, index in pairs if isinstance(axis, Var)})

    def rewrite(self, rule: Callable[[Any], Any] | None, given: Mapping[Any, Any] | None = None) -> Self:
        parts: tuple[Any, ...] = rewrite((self.output, *self.parts), rule, given)
        return replace(self, output=parts[0], body=parts[1], where=parts[2], index=parts[3:])

    def substitute(self, replacements: Mapping[Any, Any]) -> Self:
        return self.rewrite(None, replacements)


@dataclass(frozen=True, slots=True)
class DimensionCheck:
    """A condition on sizes: `margin` must not be negative. It is tested as soon as its symbols have values."""

    margin: Index
    message: str
    region: ControlRegion | None = None  # the check applies only if this region runs


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of the model."""

    name: str
    tensor: Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """One ONNX node, in the form in which back ends are offered it. An If or a Scan includes its body."""

    kind: str  # the operator, with its domain unless that is the standard one
    origin: Origin
    opset: int
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]
    written: tuple[Tensor, ...]  # every tensor that its stages write
    unrounded: Mapping[Tensor, Tensor]  # for an output of a half type, the float32 that later nodes read instead


@dataclass(frozen=True, eq=False, slots=True)
class External:
    """A region of nodes that an external back end runs in one call, as soon as its inputs have been written."""

    backend: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origins: tuple[Origin, ...]
    region: ClassVar[None] = None

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return tuple(tensor.flat for tensor in self.inputs + self.outputs)


class LazyConstants(Mapping[Tensor, Array]):
    """Constants whose values are fetched at each look-up, so that folded weights need not all be in memory at once."""

    def __init__(self, getters: Mapping[Tensor, Callable[[], Array]]) -> None:
        self._getters = getters

    def __getitem__(self, tensor: Tensor) -> Array:
        return self._getters[tensor]()

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._getters

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._getters)

    def __len__(self) -> int:
        return len(self._getters)


@dataclass(frozen=True, slots=True)
class Graph:
    """The model as stages, which run in order. Inputs and outputs are row-major, and each has its own tensor."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    stages: tuple[Stage, ...]
    constants: Mapping[Tensor, Array]
    checks: tuple[DimensionCheck, ...]
    labels: Mapping[str, str]  # the model's names for tensors
    operations: tuple[Operation, ...] = ()
    late_symbols: tuple[LateSymbol, ...] = ()  # not counting the loops' counters
    carries: tuple[Carry, ...] = ()
    # The partition pass fills in the rest.
    backends: tuple[str, ...] = ("native",)
    externals: tuple[External, ...] = ()  # each after those that it depends on
    orders: Mapping[Tensor, tuple[int, ...]] = field(default_factory=dict)  # the dimension order of externals' tensors
    placements: tuple[NodeInfo, ...] = ()  # which back end each node went to

    @property
    def kept(self) -> list[Tensor]:
        """The tensors that must be in memory, because something other than a stage's loads reads them."""
        regions = dict.fromkeys(stage.region for stage in self.stages)
        return [
            *(port.tensor for port in self.outputs),
            *(tensor for external in self.externals for tensor in external.inputs),
            *(tensor for region in regions for tensor in conditions(region)),
            *(tensor for carry in self.carries for tensor in (carry.state, carry.update)),
            *sources(*self.late_symbols),
        ]

    @property
    def roots(self) -> list[Tensor]:
        """The tensors that every run needs: the outputs, and the late sizes in their shapes and in the checks."""
        outputs = [port.tensor for port in self.outputs]
        extents = (extent for tensor in outputs for extent in tensor.shape)
        return outputs + sources(*extents, *(check.margin for check in self.checks))

    @property
    def symbols(self) -> list[Symbol]:
        """The model's free dimensions."""
        return find(Symbol, *(extent for port in self.inputs for extent in port.tensor.shape))

    @property
    def counters(self) -> list[Symbol]:
        regions = (region for stage in self.stages for region in enclosing(stage.region))
        return list(dict.fromkeys(region.counter for region in regions if region.counter is not None))

    @property
    def all_symbols(self) -> list[Symbol]:
        return [*self.symbols, *RUNTIME_SYMBOLS, *self.counters, *self.late_symbols]

    def getter(self, constant: Tensor) -> Callable[[], Array]:
        """Return a function that fetches the constant's value, which may mean folding it again."""
        return partial(self.constants.__getitem__, constant)

    def with_stages(self, stages: Iterable[Stage]) -> Self:
        return replace(self, stages=tuple(stages))


def axes_for(shape: Iterable[Index], prefix: str = "i") -> tuple[tuple[Var, ...], Shape]:
    """Return loop variables over `shape`, and the index that they form. An extent of 1 has no loop, and index 0."""
    index = tuple(0 if extent == 1 else Var(extent, f"{prefix}{axis}") for axis, extent in enumerate(shape))
    return tuple(var for var in index if isinstance(var, Var)), index

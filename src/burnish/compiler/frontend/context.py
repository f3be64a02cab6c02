"""The interface that operator definitions use to read their node, define tensors and state conditions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

from burnish.compiler.frontend.builder import FIX_DIMENSIONS, GraphBuilder
from burnish.compiler.frontend.dimensions import as_index
from burnish.compiler.frontend.late import late_index, late_size, traced_elements
from burnish.compiler.ir import expr
from burnish.compiler.ir.expr import Const, Expr, Fault, Load, Tensor
from burnish.compiler.ir.graph import DimensionCheck, Origin, Stage, axes_for
from burnish.compiler.ir.index import MAX_EXTENT, Index, Shape, is_late, minimum, nonnegative
from burnish.compiler.ir.node import contains
from burnish.compiler.ir.scalars import DType
from burnish.errors import ModelError, UnderspecifiedError

MOST_LATE_ELEMENTS = 1024  # of an argument that gives sizes, since each may become a kernel call

Element: TypeAlias = Callable[[Shape], Expr]

# A model has few distinct shapes, and many tensors of each.
_axes_for = lru_cache(maxsize=1 << 12)(axes_for)


@lru_cache(maxsize=1 << 12)
def _is_negative(value: Index) -> bool:
    return nonnegative(-value - 1)


class ImpossibleSizesError(ModelError):
    """A node would fail in every run that reaches it. That refuses a model only if every run must reach the node."""


@dataclass(frozen=True, slots=True)
class Piece:
    """One part of a tensor: for each index `i` within `shape`, the element at `place(i)` is `element(i)`."""

    shape: Shape
    place: Callable[[Shape], Shape]
    element: Element


@dataclass(frozen=True, slots=True)
class Context:
    """The node being imported, as its definition sees it. Definitions call it `node`."""

    builder: GraphBuilder
    origin: Origin
    opset: int
    wanted: tuple[bool, ...]  # for each output that the node lists, whether it has a name
    subgraph: Callable[[str, Sequence[Tensor]], list[Tensor]]  # imports the graph in the named attribute

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return the node's own value, else the schema's default, else `default`."""
        return self.origin.attributes.get(name, default)

    def fail(self, cause: str, fix: str = "") -> NoReturn:
        raise ModelError(cause, where=str(self.origin), fix=fix)

    # Defining tensors

    def compute(self, shape: Sequence[Index], element: Element) -> Tensor:
        """Define the tensor whose element at the index tuple `i` is `element(i)`."""
        axes, i = _axes_for(tuple(shape))
        body = element(i)
        output = self.new_tensor(shape, body.dtype)
        return self.builder.add(output, [Stage(output, axes, i, body, origins=(self.origin,))])

    def reduce(
        self, operation: str, shape: Sequence[Index], over: Sequence[Index], term: Callable[[Shape, Shape], Expr]
    ) -> Tensor:
        """Define the tensor whose element `i` is the reduction of `term(i, r)` over all `r` within the shape `over`."""
        axes, r = _axes_for(tuple(over), "r")
        return self.compute(shape, lambda i: expr.reduce(operation, axes, term(i, r)))

    def assemble(self, shape: Sequence[Index], pieces: Sequence[Piece]) -> Tensor:
        """Define a tensor with one stage for each piece. Together the pieces must cover it."""
        parts = []
        for piece in pieces:
            axes, i = _axes_for(piece.shape)
            parts.append((axes, piece.place(i), piece.element(i)))
        output = self.builder.tensor(shape, parts[0][2].dtype, str(self.origin))
        return self.builder.add(output, [Stage(output, *part, origins=(self.origin,)) for part in parts])

    def new_tensor(self, shape: Sequence[Index], dtype: DType) -> Tensor:
        """Make a tensor that has no stages yet, for `write` to fill."""
        return self.builder.tensor(shape, dtype, str(self.origin))

    def write(self, output: Tensor, source: Tensor, *leading: Index) -> None:
        """Copy `source` into the part of `output` that has these leading indices."""
        axes, i = axes_for(source.shape)
        self.builder.write([Stage(output, axes, (*leading, *i), source[i], origins=(self.origin,))])

    def scatter(
        self,
        data: Tensor,
        shape: Sequence[Index],
        place: Callable[[Shape], Shape],
        update: Element,
        combine: str | None = None,
    ) -> Tensor:
        """Copy `data`, then for each `i` within `shape`, in order, store `update(i)` at `place(i)`.

        If `combine` names an operation, it is applied to the old element and the update.
        """
        return self.updated(data.shape, data.__getitem__, data, shape, place, update, combine)

    def updated(
        self,
        whole: Sequence[Index],
        earlier: Element,
        data: Tensor | None,
        shape: Sequence[Index],
        place: Callable[[Shape], Shape],
        update: Element,
        combine: str | None = None,
    ) -> Tensor:
        """Like `scatter`, but into a tensor of the shape `whole` that starts with the elements `earlier`.

        Where those matter they must be the elements of `data`, since a caller may have it updated in place instead.
        """
        axes, i = axes_for(whole)
        first = earlier(i)
        output = self.new_tensor(whole, first.dtype)
        copy = Stage(output, axes, i, first, origins=(self.origin,), copies=data)
        axes, i = axes_for(shape)
        index, value = tuple(place(i)), update(i)
        body = value if combine is None else expr.op(combine, output[index], value)
        return self.builder.add(output, [copy, Stage(output, axes, index, body, "scatter", (self.origin,))])

    def loop(
        self, count: Index, initial: Sequence[Tensor], step: Callable[[Index, list[Tensor]], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Add a loop that keeps every value of its states. `step(t, states)` returns the new ones, then other results.

        Returns all `count + 1` values of each state, and all `count` of each other result, along a new first axis.
        Where only the last values are needed, `control_flow.while_loop` takes less memory.
        """
        histories = [self.new_tensor((count + 1, *state.shape), state.dtype) for state in initial]
        for history, state in zip(histories, initial, strict=True):
            self.write(history, state, 0)
        with self.builder.in_region(count) as t:

            def current(history: Tensor) -> Tensor:
                return self.compute(history.shape[1:], lambda i: history[(t, *i)])

            results = step(t, list(map(current, histories)))
            for history, state, result in zip(histories, initial, results, strict=False):
                cause = f"a state changes from {state.dtype}{list(state.shape)} to {result.dtype}{list(result.shape)}"
                if (result.dtype, result.rank) != (state.dtype, state.rank):
                    self.fail(cause)
                for before, after in zip(state.shape, result.shape, strict=True):
                    self.require_equal(before, after, cause)
                self.write(history, result, t + 1)
            for result in results[len(initial) :]:
                histories.append(self.new_tensor((count, *result.shape), result.dtype))
                self.write(histories[-1], result, t)
        return histories

    # Conditions

    def require(self, margin: Index, cause: str) -> None:
        """Require `margin >= 0`. What cannot be decided at compile time is checked at each run."""
        if _is_negative(margin):
            raise ImpossibleSizesError(cause, where=str(self.origin))
        if not nonnegative(margin):
            self.builder.checks.append(DimensionCheck(margin, f"{self.origin}: {cause}", self.builder.region))

    def require_equal(self, left: Index, right: Index, cause: str) -> Index:
        """Require two extents to be equal, and return the one with the simpler expression."""
        if left == right:
            return left
        cause = f"{cause} ({left} must equal {right})"
        self.require(left - right, cause)
        self.require(right - left, cause)
        return min(left, right, key=lambda extent: 0 if isinstance(extent, int) else extent.depth)

    def lookup(self, position: Expr, extent: Index) -> Index:
        """Turn a value from data into an index. A negative one counts from the end; out of range, the run fails."""
        return expr.lookup(position, extent, Fault(f"{self.origin}: an index is out of range"))

    def divisor(self, value: Expr) -> Expr:
        """Wrap an integer divisor so that zero makes the run fail. A float is returned as it is."""
        if value.dtype.kind == "f":
            return value
        return expr.divisor(value, Fault(f"{self.origin}: integer division by zero"))

    # Arguments

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            self.fail(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        result = [self.axis(axis, rank) for axis in axes]
        if len(set(result)) != len(result):
            self.fail(f"the axes {list(axes)} name one twice")
        return result

    def fail_for_value(self, tensor: Tensor, what: str) -> NoReturn:
        """Refuse the model because `tensor` is not known at compile time, and say what would make it known."""
        if inputs := self.builder.inputs_affecting(tensor):
            cause = f"its {what} depends on the contents of the input {', '.join(map(repr, inputs))}"
            fix = (
                "export the model with a constant there, or use burnish.InferenceSession, which compiles for each value"
            )
            raise UnderspecifiedError(cause, inputs, where=str(self.origin), fix=fix)
        self.fail_for_dims(f"its {what} cannot be worked out before the run")

    def fail_for_dims(self, cause: str) -> NoReturn:
        """Refuse a model that would compile if its dimensions were fixed."""
        raise UnderspecifiedError(cause, where=str(self.origin), fix=FIX_DIMENSIONS)

    def elements(self, tensor: Tensor, what: str) -> list[Expr]:
        """Return the elements of a short argument. They may come from data, but their number must be fixed."""
        if (known := self.builder.elements(tensor)) is not None:
            return known
        if not isinstance(tensor.size, int):
            if is_late(tensor.size):
                self.fail(f"the length of its {what} is known only during the run, and ranks must be fixed")
            self.fail_for_dims(f"the length of its {what} depends on the dimensions")
        if tensor.size > MOST_LATE_ELEMENTS:
            self.fail_for_value(tensor, what)
        return traced_elements(self.builder, tensor)

    def indices(self, tensor: Tensor, what: str) -> list[Index]:
        """Return the elements of an integer argument. One that comes from data becomes a late symbol."""
        return [self.index(element, what) for element in self.elements(tensor, what)]

    def index(self, element: Expr, what: str) -> Index:
        """Convert an integer-valued expression to an index, which may be negative."""
        index = self.formula(element, what)
        return late_index(self.builder, element, self.origin) if index is None else index

    def extent(self, element: Expr, what: str) -> Index:
        """Convert an integer-valued expression to an index, and require that it is not negative."""
        if (index := self.formula(element, what)) is None:
            return late_size(self.builder, element, self.origin, what)
        self.require(index, f"its {what} {index} is negative")
        return index

    def late_size(self, value: Expr, most: Index | None = None) -> Index:
        """Return an extent for a count that the node itself computes, and that it knows never to exceed `most`."""
        if isinstance(value, Const) or most == 0:
            return 0 if most == 0 else self.extent(value, "size")
        size = late_size(self.builder, value, self.origin, "size", most if isinstance(most, int) else MAX_EXTENT)
        return size if most is None else minimum(size, most)

    def formula(self, element: Expr, what: str) -> Index | None:
        """Return an integer-valued expression as a formula of the sizes known so far, or None if there is none."""
        cause = f"computing its {what} would overflow, round or divide by zero"
        return as_index(element, lambda margin: self.require(margin, cause))

    def numbers(self, tensor: Tensor, what: str) -> list[Any]:
        """Return the elements of an argument that must be constant, as Python numbers."""
        elements = self.elements(tensor, what)
        if not all(isinstance(element, Const) for element in elements):
            if contains(Load, *elements) or is_late(*elements):
                self.fail_for_value(tensor, what)
            self.fail_for_dims(f"its {what} depends on the dimensions")
        return [element.value.item() for element in elements if isinstance(element, Const)]

    def listed(self, tensor: Tensor | None, name: str) -> Any:
        """Return a constant list that is an input in later opsets and an attribute in earlier ones, or None."""
        return self.attribute(name) if tensor is None else self.numbers(tensor, f"input {name!r}")

    def scalar(self, tensor: Tensor, what: str, dtype: DType | None = None) -> Expr:
        """Return the only element of an argument. It need not be known at compile time."""
        cause = f"its {what} must be a single value, but has shape {list(tensor.shape)}"
        if isinstance(tensor.size, int) and tensor.size != 1:
            self.fail(cause)
        self.require_equal(tensor.size, 1, cause)
        elements = self.builder.elements(tensor)
        return expr.cast(elements[0] if elements else tensor[(0,) * tensor.rank], dtype or tensor.dtype)

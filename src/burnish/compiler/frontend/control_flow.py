"""Loops and branches whose tensors may differ in shape from one iteration, or one branch, to the other.

An extent that differs becomes a late symbol, and each place that decides it assigns it.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from burnish.compiler.frontend.builder import GraphBuilder
from burnish.compiler.frontend.context import Context, ImpossibleSizesError
from burnish.compiler.frontend.late import assign, new_symbol
from burnish.compiler.ir.expr import TRUE, Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.graph import Carry, ControlRegion, Stage, axes_for, enclosing
from burnish.compiler.ir.index import MAX_EXTENT, Index, LateSymbol, Shape, flatten, late_symbols, nonnegative, product
from burnish.compiler.ir.scalars import INT64

NO_LIMIT = 2**60  # as a number of iterations

Step: TypeAlias = Callable[[Index, list[Tensor]], Sequence[Tensor]]


T = TypeVar("T")
U = TypeVar("U")


def require_that(node: Context, condition: Expr, cause: str) -> None:
    """Require a condition that may depend on data."""
    node.require(node.index(cast(condition, INT64), "condition") - 1, cause)


class Surroundings:
    """The late symbols that are known before a loop or a branch. Make it just before importing the body."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.outer_symbols = set(builder.late_symbols) | {region.counter for region in enclosing(builder.region)}

    def varies(self, extent: Index) -> bool:
        """Whether `extent` is decided within the body, and so may differ between iterations."""
        return not self.outer_symbols.issuperset(late_symbols(extent))


@contextmanager
def _body_of(builder: GraphBuilder, region: ControlRegion) -> Iterator[list[Stage]]:
    """Collect the stages of a new region in the list that is yielded. After an exception nothing is left of it."""
    mark = builder.mark()
    try:
        with builder.set_aside() as stages, builder.within(region):
            yield stages
    except Exception:
        builder.roll_back(mark)
        raise


@dataclass(frozen=True)
class Branch(Generic[T]):
    """The stages of one side of an If, which are not yet in the graph, and the values that they give."""

    region: ControlRegion
    stages: list[Stage]
    results: Sequence[T]

    def continued(self, node: Context, more: Callable[[Sequence[T]], Sequence[U]]) -> "Branch[U]":
        """Return the branch with further stages at its end, which make new results from its own."""
        with _body_of(node.builder, self.region) as stages:
            results = more(self.results)
        return Branch(self.region, self.stages + stages, results)


def make_branch(node: Context, condition: Expr, body: Callable[[], Sequence[T]]) -> Branch[T]:
    region = ControlRegion(node.builder.region, condition=node.compute((), lambda _: condition))
    with _body_of(node.builder, region) as stages:
        results = body()
    return Branch(region, stages, results)


def branch_on(
    node: Context,
    condition: Expr,
    sides: Mapping[str, Callable[[], Sequence[T]]],
    join: Callable[[Surroundings, Sequence[Branch[T]]], Sequence[T]],
) -> Sequence[T]:
    """Make a branch of each of two `sides`, the first for a true condition, and `join` them. The keys go into messages.

    If one side would fail whenever it is taken, only the other is kept, and the run checks the condition.
    """
    outside, mark, branches = Surroundings(node.builder), node.builder.mark(), []
    first, second = sides.values()
    for (case, side), is_taken, other in zip(sides.items(), (condition, ~condition), (second, first), strict=True):
        try:
            branches.append(make_branch(node, is_taken, side))
        except ImpossibleSizesError as error:
            node.builder.roll_back(mark)
            require_that(node, ~is_taken, f"{case}, which cannot run: {error}")
            return other()
    return join(outside, branches)


def join_branches(node: Context, *branches: Branch[Tensor]) -> list[Tensor]:
    """Add branches of which exactly one runs, and return its results. These must agree in types and ranks."""
    builder, outputs = node.builder, []
    for results in zip(*(branch.results for branch in branches), strict=True):
        choices = zip(*(result.shape for result in results), strict=True)
        shape = [extents[0] if len(set(extents)) == 1 else new_symbol(builder) for extents in choices]
        outputs.append(node.new_tensor(shape, results[0].dtype))
    for branch in branches:
        builder.stages += branch.stages
        with builder.within(branch.region):
            for output, result in zip(outputs, branch.results, strict=True):
                for joined, extent in zip(output.shape, result.shape, strict=True):
                    if isinstance(joined, LateSymbol) and joined != extent:
                        assign(builder, joined.source, value_of(extent), node.origin)
                node.write(output, result)
    return outputs


def while_loop(
    node: Context,
    count: Index,
    initial: Sequence[Tensor],
    step: Step,
    *,
    is_conditional: bool = False,
    unread: Container[int] = (),
) -> list[Tensor]:
    """Add a loop of up to `count` iterations. `step(t, states)` returns the new states, and then any other results.

    Returns the last value of each state, and then all the values of each other result, along a new first axis. A state
    may change its extents. If `is_conditional`, the first state is a bool, and the loop runs only while that is true.

    `step` is called again whenever it turns out that another extent changes. `unread` numbers the states that it only
    writes. Their first values may be placeholders of any rank, as Paddle exports them, provided that the loop runs.
    """
    builder, initial = node.builder, list(initial)
    changing: set[tuple[int, int]] = set()  # pairs of a state's number and an axis
    while True:
        mark = builder.mark()
        loop = _Loop(node, count, initial, changing, is_conditional)
        try:
            with builder.set_aside() as body, builder.within(loop.region):
                results = step(loop.counter, loop.states)
        except Exception:  # the caller may go on without this loop
            builder.roll_back(mark)
            raise
        if len(results) < len(initial):
            node.fail(f"its body gives {len(results)} outputs for {len(initial)} states")
        updates, others = results[: len(initial)], results[len(initial) :]
        placeholders = [k for k, update in enumerate(updates) if k in unread and update.rank != initial[k].rank]
        more = set() if placeholders else loop.changed_axes(updates) - changing
        if not placeholders and not more:
            break
        changing |= more
        builder.roll_back(mark)
        for k in placeholders:
            initial[k] = loop.stand_in(updates[k])
    never_stops_early = not is_conditional or all(builder.elements(x) == [TRUE] for x in initial[:1])
    if is_conditional and updates[0] is not loop.states[0] and builder.elements(updates[0]) != [TRUE]:
        never_stops_early = False
    stacks = [_Stack(loop, result, is_counted=never_stops_early) for result in others]
    loop.start()
    builder.stages += body
    with builder.within(loop.region):
        loop.carry(updates)
        for stack in stacks:
            stack.push()
    finals = [node.compute(state.shape, state.__getitem__) for state in loop.states]
    return [*finals, *(stack.stacked() for stack in stacks)]


class _Loop:
    """One attempt at a loop, which assumes that of its states' axes only those in `changing` change their extents."""

    def __init__(
        self, node: Context, count: Index, initial: Sequence[Tensor], changing: set[tuple[int, int]], conditional: bool
    ) -> None:
        builder = node.builder
        self.node, self.initial = node, initial
        self.varies = Surroundings(builder).varies
        self.extents = {place: new_symbol(builder) for place in sorted(changing)}
        self.states = [
            node.new_tensor([self.extents.get((number, axis), n) for axis, n in enumerate(x.shape)], x.dtype)
            for number, x in enumerate(initial)
        ]
        self.counter = LateSymbol(f"step{len(enclosing(builder.region))}", 0, NO_LIMIT, None, "")
        self.region = ControlRegion(builder.region, count, self.counter, self.states[0] if conditional else None)

    def changed_axes(self, results: Sequence[Tensor]) -> set[tuple[int, int]]:
        changed: set[tuple[int, int]] = set()
        for number, (state, update) in enumerate(zip(self.states, results, strict=True)):
            if (update.dtype, update.rank) != (state.dtype, state.rank):
                before, after = (f"{x.dtype}{list(x.shape)}" for x in (state, update))
                self.node.fail(f"a state changes from {before} to {after}", "only its extents may change")
            changed.update((number, axis) for axis in range(state.rank) if update.shape[axis] != state.shape[axis])
        return changed

    def stand_in(self, update: Tensor) -> Tensor:
        """Make a first value like `update`, and require that the loop runs, so that nobody sees that value."""
        node, runs = self.node, value_of(self.region.count) > 0
        if self.region.condition is not None:
            runs = runs & node.scalar(self.initial[0], "condition")
        require_that(node, runs, "it ran no iteration, and so a result has another rank than it would have after one")
        return node.compute([0 if self.varies(n) else n for n in update.shape], lambda _: const(0, update.dtype))

    def start(self) -> None:
        node = self.node
        for (number, axis), symbol in self.extents.items():
            assign(node.builder, symbol.source, value_of(self.initial[number].shape[axis]), node.origin)
        for state, value in zip(self.states, self.initial, strict=True):
            node.write(state, value)

    def carry(self, results: Sequence[Tensor]) -> None:
        node, builder = self.node, self.node.builder
        for (number, axis), symbol in self.extents.items():
            update = node.new_tensor((1,), symbol.source.dtype)
            assign(builder, update, value_of(results[number].shape[axis]), node.origin)
            builder.carries.append(Carry(self.region, symbol.source, update))
        for state, result in zip(self.states, results, strict=True):
            if result is not state:
                update = node.new_tensor(result.shape, result.dtype)
                node.write(update, result)
                builder.carries.append(Carry(self.region, state, update))


class _Stack:
    """Collects one result of every iteration. Make it before the loop, and call `push` within it.

    If the number of iterations or the result's shape is not known before the loop, the memory grows as the loop runs.
    """

    def __init__(self, loop: _Loop, result: Tensor, *, is_counted: bool) -> None:
        node, builder, count = loop.node, loop.node.builder, loop.region.count
        self.node, self.counter, self.result = node, loop.counter, result
        is_counted = is_counted and not nonnegative(count - MAX_EXTENT)
        fault = f"{node.origin}: a scan output changes its shape between iterations"
        wanted = (count, *result.shape)
        is_open = (not is_counted, *map(loop.varies, result.shape))
        self.symbols = {axis: new_symbol(builder, fault) for axis in range(len(wanted)) if is_open[axis]}
        self.shape: Shape = tuple(self.symbols.get(axis, extent) for axis, extent in enumerate(wanted))
        for symbol in self.symbols.values():
            assign(builder, symbol.source, value_of(0), node.origin)
        # What is written must stay in place as the tensor grows, so a growing one has no layout to choose.
        self.memory = node.new_tensor([product(self.shape)] if self.symbols else self.shape, result.dtype)

    def _place(self, i: Shape) -> Shape:
        return (flatten(i, self.shape),) if self.symbols else i

    def push(self) -> None:
        node, t = self.node, self.counter
        for axis, symbol in self.symbols.items():
            if axis == 0:
                value = value_of(t + 1)
            else:
                extent = value_of(self.result.shape[axis - 1])
                value = select(op("eq", value_of(t), 0) | op("eq", extent, symbol), extent, -1)  # -1 ends the run
            assign(node.builder, symbol.source, value, node.origin)
        axes, i = axes_for(self.result.shape)
        node.builder.write([Stage(self.memory, axes, self._place((t, *i)), self.result[i], origins=(node.origin,))])

    def stacked(self) -> Tensor:
        return self.node.compute(self.shape, lambda i: self.memory[self._place(i)])

"""Control flow: operators whose attributes are graphs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from onnx import GraphProto, ValueInfoProto

from burnish.compiler.frontend.builder import SHAPE_LIKE
from burnish.compiler.frontend.context import Context, ImpossibleSizesError
from burnish.compiler.frontend.control_flow import NO_LIMIT, Branch, Surroundings, branch_on, require_that
from burnish.compiler.frontend.forms import loop_over_values
from burnish.compiler.frontend.late import late_size
from burnish.compiler.frontend.ops.arguments import one_element
from burnish.compiler.frontend.ops.concat import concatenated
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.table import value_operator
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.frontend.ranks import join_ranks, with_rank
from burnish.compiler.frontend.structure import names_read
from burnish.compiler.frontend.values import AnyRank, Value, ValueContext, content_of, tensor_of
from burnish.compiler.ir.expr import Const, Expr, Load, Tensor, op, value_of
from burnish.compiler.ir.graph import enclosing
from burnish.compiler.ir.index import Index, Shape, clamp, is_late, maximum
from burnish.compiler.ir.node import contains
from burnish.compiler.ir.scalars import BOOL
from burnish.errors import ModelError, UnderspecifiedError


@value_operator("If")
def branch(node: ValueContext, condition: Tensor) -> Sequence[Value]:
    """Import only one branch if the condition is constant, or if the other one would fail whenever it is taken.

    Otherwise both must give the same types.
    """
    holds = one_element(node, condition, "condition")
    if isinstance(holds, Const):
        return node.subgraph_values("then_branch" if holds.value else "else_branch", [])

    def imported(name: str) -> list[Value]:
        try:
            return node.subgraph_values(name, [])
        except (UnderspecifiedError, ImpossibleSizesError):
            raise
        except ModelError as error:  # a branch may be valid only for the inputs that lead to it
            if not _may_be_fixed(node, condition, holds):
                raise
            node.fail_for_value(condition, f"{name} cannot be compiled ({error}), and whether it is needed")

    def mended(name: str, others: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        results = list(map(partial(_ranked_like, node), values, others, node.attribute(name).output))
        # PyTorch exports `a and bool(b)` as an If of which one side gives a scalar, and the other has the rank of b.
        for k, (x, other, is_condition) in enumerate(zip(results, others, node.is_condition, strict=False)):
            if is_condition and isinstance(x, Tensor) and isinstance(other, Tensor) and x.size == other.size == 1:
                results[k] = reshaped(node, x, ())
        return results

    def refuse_ranks() -> NoReturn:
        if _may_be_fixed(node, condition, holds):
            node.fail_for_value(condition, "branches give different ranks, and the choice")
        cause = "its branches give different ranks, only the run can choose, and no later node evens them out"
        node.fail(cause, "reshape its result to one rank")

    def join(outside: Surroundings, branches: Sequence[Branch[Value]]) -> list[Value]:
        first, second = branches
        first = first.continued(node, partial(mended, "then_branch", second.results))
        second = second.continued(node, partial(mended, "else_branch", first.results))
        pairs = list(zip(first.results, second.results, strict=True))
        # Where the choice can be fixed, a library for each case is much faster than one that follows every rank.
        differ = any(isinstance(a, Tensor) and isinstance(b, Tensor) and a.rank != b.rank for a, b in pairs)
        if differ and not is_repeated and _may_be_fixed(node, condition, holds):
            refuse_ranks()
        return join_ranks(node, outside, (first, second), refuse_ranks)

    if len(node.attribute("then_branch").output) != len(node.attribute("else_branch").output):
        node.fail("its branches differ in the number of their outputs")
    is_repeated = _needs_data(holds) and any(region.counter for region in enclosing(node.builder.region))
    sides = {f"it takes its {name}": partial(imported, name) for name in ("then_branch", "else_branch")}
    return branch_on(node, holds, sides, join)


def _needs_data(value: Expr) -> bool:
    return is_late(value) or contains(Load, value)


def _may_be_fixed(node: Context, condition: Tensor, holds: Expr) -> bool:
    """Whether a condition depends only on the dimensions and on short inputs, such as flags."""
    names = node.builder.inputs_affecting(condition)
    sizes = [port.tensor.size for port in node.builder.inputs if port.name in names]
    return all(isinstance(size, int) and size <= SHAPE_LIKE for size in sizes) if sizes else not _needs_data(holds)


def _single(node: Context, x: Tensor, what: str) -> Tensor:
    """Return the only element of `x` as a scalar."""
    return x if x.rank == 0 else node.compute((), lambda _: node.scalar(x, what))


@value_operator("Loop")
def loop(
    node: ValueContext, limit: Tensor | None = None, condition: Tensor | None = None, *initial: Value
) -> list[Value]:
    """As in onnxruntime, the body's condition counts even if the node is given none to start with."""
    count: Index = NO_LIMIT
    if limit is not None:
        most = one_element(node, limit, "trip count")
        if (known := node.formula(most, "trip count")) is None:
            count = late_size(node.builder, op("min", op("max", most, 0), NO_LIMIT), node.origin, "count", NO_LIMIT)
        else:
            count = clamp(known, 0, NO_LIMIT)
    starts = filled(node, (), True, BOOL) if condition is None else _single(node, condition, "condition")
    body = node.attribute("body")
    if len(body.input) < 2 + len(initial) or len(body.output) < 1 + len(initial):
        node.fail(f"its body must take the iteration's number, the condition and {len(initial)} states, and give them")
    # Exporters pass even the weights through the body as states. Those must stay constants, to be folded and packed.
    carried = [k for k in range(len(initial)) if not _passes_through(body, k + 2, k + 1)]

    def merged(values: Sequence[Value]) -> list[Value]:
        given = dict(zip(carried, values, strict=False))
        return [given.get(k, value) for k, value in enumerate(initial)]

    def step(t: Index, states: list[Value]) -> list[Value]:
        number = node.compute(_declared_ones(body.input[0]) or (), lambda _: value_of(t))
        goes_on = reshaped(node, tensor_of(node, states[0], "its condition"), _declared_ones(body.input[1]) or ())
        holds, *results = node.subgraph_values("body", [number, goes_on, *merged(states[1:])])
        holds = content_of(node, holds)
        if not isinstance(holds, Tensor) or holds.dtype != BOOL:
            node.fail("the first output of its body must be the condition")
        updates = [_next_state(node, results[k], initial[k], body.output[k + 1]) for k in carried]
        holds = states[0] if holds is goes_on else _single(node, holds, "body's condition")
        return [holds, *updates, *results[len(initial) :]]

    read = {name for each in body.node for name in names_read(each)} | {value.name for value in body.output}
    unread = [number for number, k in enumerate(carried, 1) if body.input[k + 2].name not in read]
    states = [starts, *(initial[k] for k in carried)]
    try:
        _, *results = _repeat(node, count, states, step, unread)
    except ImpossibleSizesError as error:
        # A loop over a list that an outer loop fills is like this at first. Scan outputs would have no shape.
        if len(body.output) > 1 + len(initial) or (node.builder.region is None and count != 0):
            raise
        runs = (value_of(count) > 0) & node.scalar(starts, "condition")
        require_that(node, ~runs, f"its body cannot run: {error}")
        return list(initial)
    return [*merged(results), *results[len(carried) :]]


class _RankChanged(Exception):
    pass


def _repeat(
    node: Context,
    count: Index,
    initial: list[Value],
    step: Callable[[Index, list[Value]], list[Value]],
    unread: list[int],
) -> list[Value]:
    """Add a conditional loop. If its first iteration changes a state's rank, that one is peeled off, and must run.

    A sum that starts as a scalar 0, and to which matrices are added, is such a state.
    """

    def watched(t: Index, states: list[Value]) -> list[Value]:
        results = step(t, states)
        for number, (state, update) in enumerate(zip(states, results, strict=False)):
            is_read = number not in unread
            if is_read and isinstance(state, Tensor) and isinstance(update, Tensor) and state.rank != update.rank:
                raise _RankChanged
        return results

    def stack(first: Value, others: Value) -> Tensor:
        x = tensor_of(node, first, "a scan output")
        return concatenated(node, [reshaped(node, x, (1, *x.shape)), tensor_of(node, others, "a scan output")], 0)

    with suppress(_RankChanged):
        return loop_over_values(node, count, initial, watched, is_conditional=True, unread=unread)
    runs = (value_of(count) > 0) & node.scalar(tensor_of(node, initial[0], "its condition"), "condition")
    require_that(node, runs, "it ran no iteration, and so a result has another rank than it would have after one")
    firsts, states = step(0, initial), len(initial)
    rest = loop_over_values(
        node, maximum(count - 1, 0), firsts[:states], lambda t, values: step(t + 1, values), is_conditional=True
    )
    return [*rest[:states], *map(stack, firsts[states:], rest[states:])]


def _passes_through(body: GraphProto, input_number: int, output_number: int) -> bool:
    """Whether an output of the body is one of its inputs, unchanged."""
    copies = {each.output[0]: each.input[0] for each in body.node if each.op_type == "Identity" and each.input}
    name = body.output[output_number].name
    while name in copies:
        name = copies.pop(name)
    return bool(name == body.input[input_number].name)


def _declared_ones(value: ValueInfoProto) -> Shape | None:
    """Return the shape that a subgraph declares for a single value, such as [] or [1]; None if it declares no rank."""
    tensor_type = value.type.tensor_type
    return (1,) * len(tensor_type.shape.dim) if tensor_type.HasField("shape") else None


def _next_state(node: Context, result: Value, first: Value, declared: ValueInfoProto) -> Value:
    if isinstance(result, AnyRank) and isinstance(first, Tensor):
        return with_rank(node, result, first.rank, f"its state {declared.name!r}")
    return _ranked_like(node, result, first, declared)


def _ranked_like(node: Context, result: Value, other: Value, declared: ValueInfoProto) -> Value:
    """Give a single value its declared rank, if `other` has another than it.

    Paddle's exporter mixes [] and [1], and onnxruntime lets that pass.
    """
    if not isinstance(result, Tensor) or not isinstance(other, Tensor) or result.rank == other.rank:
        return result
    shape = _declared_ones(declared)
    return reshaped(node, result, shape) if result.size == 1 and shape is not None else result

"""Control flow: operators whose attributes are graphs."""

from collections.abc import Sequence
from functools import partial

from onnx import GraphProto, ValueInfoProto

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import NO_LIMIT, Branch, join_branches, make_branch, while_loop
from burnish.compiler.frontend.late import late_size
from burnish.compiler.frontend.ops.arguments import one_element
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.structure import names_read
from burnish.compiler.ir.expr import Const, Tensor, op, value_of
from burnish.compiler.ir.index import Index, Shape, clamp
from burnish.compiler.ir.scalars import BOOL
from burnish.errors import ModelError, UnderspecifiedError


@operator("If", keeps_halves=True)
def branch(node: Context, condition: Tensor) -> list[Tensor]:
    """With a constant condition, import only one branch. Otherwise both must give the same types and ranks."""
    holds = one_element(node, condition, "condition")
    if isinstance(holds, Const):
        return node.subgraph("then_branch" if holds.value else "else_branch", [])

    def imported(name: str) -> list[Tensor]:
        try:
            return node.subgraph(name, [])
        except UnderspecifiedError:
            raise
        except ModelError as error:  # a branch may be valid only for the inputs that lead to it
            node.fail_for_value(condition, f"{name} cannot be compiled ({error}), and whether it is needed")

    def mended(branch: Branch, other: Branch, name: str) -> Branch:
        with node.builder.set_aside() as more, node.builder.within(branch.region):
            triples = zip(branch.results, other.results, node.attribute(name).output, strict=True)
            results = [x if x.rank == y.rank else _as_declared(node, x, declared) for x, y, declared in triples]
        return Branch(branch.region, branch.stages + more, results)

    first = make_branch(node, holds, partial(imported, "then_branch"))
    second = make_branch(node, ~holds, partial(imported, "else_branch"))
    if [result.dtype for result in first.results] != [result.dtype for result in second.results]:
        node.fail("its branches differ in the number or the types of their outputs")
    first, second = mended(first, second, "then_branch"), mended(second, first, "else_branch")
    if [result.rank for result in first.results] != [result.rank for result in second.results]:
        node.fail_for_value(condition, "branches give different ranks, and the choice")
    return join_branches(node, first, second)


def _single(node: Context, x: Tensor, what: str) -> Tensor:
    """Return the only element of `x` as a scalar."""
    return x if x.rank == 0 else node.compute((), lambda _: node.scalar(x, what))


@operator("Loop", keeps_halves=True)
def loop(node: Context, limit: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor) -> list[Tensor]:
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

    def merged(values: Sequence[Tensor]) -> list[Tensor]:
        given = dict(zip(carried, values, strict=False))
        return [given.get(k, value) for k, value in enumerate(initial)]

    def step(t: Index, states: list[Tensor]) -> list[Tensor]:
        number = node.compute(_declared_ones(body.input[0]) or (), lambda _: value_of(t))
        goes_on = reshaped(node, states[0], _declared_ones(body.input[1]) or ())
        holds, *results = node.subgraph("body", [number, goes_on, *merged(states[1:])])
        if holds.dtype != BOOL:
            node.fail("the first output of its body must be the condition")
        holds = states[0] if holds is goes_on else _single(node, holds, "body's condition")
        updates = [
            results[k] if results[k].rank == initial[k].rank else _as_declared(node, results[k], body.output[k + 1])
            for k in carried
        ]
        return [holds, *updates, *results[len(initial) :]]

    read = {name for each in body.node for name in names_read(each)} | {value.name for value in body.output}
    unread = [number for number, k in enumerate(carried, 1) if body.input[k + 2].name not in read]
    states = [starts, *(initial[k] for k in carried)]
    _, *results = while_loop(node, count, states, step, is_conditional=True, unread=unread)
    return [*merged(results), *results[len(carried) :]]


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


def _as_declared(node: Context, result: Tensor, declared: ValueInfoProto) -> Tensor:
    """Give a single value its declared rank. Paddle's exporter mixes [] and [1], and onnxruntime lets that pass."""
    shape = _declared_ones(declared)
    return reshaped(node, result, shape) if result.size == 1 and shape is not None else result


@operator("Scan", keeps_halves=True)
def scan(node: Context, *inputs: Tensor) -> list[Tensor]:
    if node.opset < 9:
        node.fail("the batched Scan of opset 8 is not supported", "export the model with opset 9 or later")
    count = node.attribute("num_scan_inputs")
    if not 1 <= count <= len(inputs):
        node.fail(f"it cannot scan {count} of {len(inputs)} inputs")
    initial, sequences = inputs[:-count], inputs[-count:]

    def listed(name: str, tensors: Sequence[Tensor]) -> list[int]:
        values: list[int] = node.attribute(name) or [0] * len(tensors)
        if len(values) != len(tensors):
            node.fail(f"it has {len(values)} {name} for {len(tensors)} tensors")
        return values

    axes = [node.axis(axis, x.rank) for axis, x in zip(listed("scan_input_axes", sequences), sequences, strict=True)]
    length = sequences[0].shape[axes[0]]
    for x, axis in zip(sequences, axes, strict=True):
        length = node.require_equal(length, x.shape[axis], "the scanned inputs differ in length")

    def slice_at(x: Tensor, axis: int, position: Index) -> Tensor:
        return node.compute(replaced(x.shape, axis), lambda i: x[(*i[:axis], position, *i[axis:])])

    def step(t: Index, states: list[Tensor]) -> list[Tensor]:
        positions = [length - 1 - t if back else t for back in listed("scan_input_directions", sequences)]
        results = node.subgraph("body", [*states, *map(slice_at, sequences, axes, positions)])
        return [*map(like, results, states), *results[len(states) :]]

    def like(update: Tensor, state: Tensor) -> Tensor:
        """Unlike a Loop's, a Scan's state must keep its shape."""
        cause = f"a state changes from {state.dtype}{list(state.shape)} to {update.dtype}{list(update.shape)}"
        if (update.dtype, update.rank) != (state.dtype, state.rank):
            node.fail(cause)
        for before, after in zip(state.shape, update.shape, strict=True):
            node.require_equal(before, after, cause)
        return update if update.shape == state.shape else node.compute(state.shape, update.__getitem__)

    def scan_output(stack: Tensor, axis: int, backwards: int) -> Tensor:
        """Move the iteration axis of a stacked result from the front to `axis`, reversed if `backwards`."""
        axis = node.axis(axis, stack.rank)
        shape = (*stack.shape[1 : axis + 1], length, *stack.shape[axis + 1 :])
        return node.compute(
            shape, lambda i: stack[(length - 1 - i[axis] if backwards else i[axis], *replaced(i, axis))]
        )

    results = while_loop(node, length, initial, step)
    finals, stacks = results[: len(initial)], results[len(initial) :]
    outputs = map(scan_output, stacks, listed("scan_output_axes", stacks), listed("scan_output_directions", stacks))
    return [*finals, *outputs]

"""Scan: a loop over the slices of its inputs, whose states keep their shapes."""

from collections.abc import Sequence

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import while_loop
from burnish.compiler.frontend.ops.arguments import require_rank, require_shape
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.ir.expr import Tensor, const, guard, inside
from burnish.compiler.ir.index import Index


@operator("Scan", keeps_halves=True)
def scan(node: Context, first: Tensor | None, *others: Tensor) -> list[Tensor]:
    inputs = others if node.opset < 9 or first is None else (first, *others)
    count = node.attribute("num_scan_inputs")
    if not 1 <= count <= len(inputs):
        node.fail(f"it cannot scan {count} of {len(inputs)} inputs")
    initial, sequences = inputs[:-count], inputs[-count:]
    if node.opset < 9:
        return _batched_scan(node, first, initial, sequences)
    listed_axes = _listed(node, "scan_input_axes", sequences)
    axes = [node.axis(axis, x.rank) for axis, x in zip(listed_axes, sequences, strict=True)]
    length = _common_extent(node, sequences, axes, "the scanned inputs differ in length")

    def scan_output(stack: Tensor, axis: int, backwards: int) -> Tensor:
        """Move the iteration axis of a stacked result from the front to `axis`, reversed if `backwards`."""
        axis = node.axis(axis, stack.rank)
        shape = (*stack.shape[1 : axis + 1], length, *stack.shape[axis + 1 :])
        return node.compute(
            shape, lambda i: stack[(length - 1 - i[axis] if backwards else i[axis], *replaced(i, axis))]
        )

    results = _run(node, length, initial, sequences, axes, _listed(node, "scan_input_directions", sequences))
    finals, stacks = results[: len(initial)], results[len(initial) :]
    places, directions = (_listed(node, name, stacks) for name in ("scan_output_axes", "scan_output_directions"))
    return [*finals, *map(scan_output, stacks, places, directions)]


def _batched_scan(
    node: Context, lengths: Tensor | None, initial: Sequence[Tensor], sequences: Sequence[Tensor]
) -> list[Tensor]:
    """The Scan of opset 8, which scans each item of a batch. As in onnxruntime, outputs are zero beyond its length."""
    for x in (*initial, *sequences):
        require_rank(node, x, "input", 2 if x in sequences else 1)
    inputs, count = (*initial, *sequences), len(sequences)
    batch = _common_extent(node, inputs, [0] * len(inputs), "its inputs differ in their batch")
    longest = _common_extent(node, sequences, [1] * count, "the scanned inputs differ in length")
    require_shape(node, lengths, "sequence_lens", [batch])

    def item(number: Index, _: list[Tensor]) -> list[Tensor]:
        length = longest if lengths is None else node.extent(lengths[number], "sequence length")
        node.require(longest - length, "a sequence length is beyond the inputs' own")

        def filled_up(x: Tensor) -> Tensor:
            zero = const(0, x.dtype)
            return node.compute((longest, *x.shape[1:]), lambda i: guard(inside(i[0], length), x[i], zero))

        own = [_slice_at(node, x, 0, number) for x in inputs]
        results = _run(node, length, own[:-count], own[-count:], [0] * count, _listed(node, "directions", sequences))
        return [*results[: len(initial)], *map(filled_up, results[len(initial) :])]

    return while_loop(node, batch, [], item)


def _listed(node: Context, name: str, tensors: Sequence[Tensor]) -> list[int]:
    values: list[int] = node.attribute(name) or [0] * len(tensors)
    if len(values) != len(tensors):
        node.fail(f"it has {len(values)} {name} for {len(tensors)} tensors")
    return values


def _common_extent(node: Context, tensors: Sequence[Tensor], axes: Sequence[int], cause: str) -> Index:
    extent = tensors[0].shape[axes[0]]
    for x, axis in zip(tensors, axes, strict=True):
        extent = node.require_equal(extent, x.shape[axis], cause)
    return extent


def _slice_at(node: Context, x: Tensor, axis: int, position: Index) -> Tensor:
    return node.compute(replaced(x.shape, axis), lambda i: x[(*i[:axis], position, *i[axis:])])


def _run(
    node: Context,
    length: Index,
    initial: Sequence[Tensor],
    sequences: Sequence[Tensor],
    axes: Sequence[int],
    directions: Sequence[int],
) -> list[Tensor]:
    """Apply the body to the first `length` slices. Return the last states, and then the stacked other results."""

    def step(t: Index, states: list[Tensor]) -> list[Tensor]:
        triples = zip(sequences, axes, directions, strict=True)
        slices = [_slice_at(node, x, axis, length - 1 - t if backwards else t) for x, axis, backwards in triples]
        results = node.subgraph("body", [*states, *slices])
        return [*map(like, results, states), *results[len(states) :]]

    def like(update: Tensor, state: Tensor) -> Tensor:
        """Unlike a Loop's, a Scan's state must keep its shape."""
        cause = f"a state changes from {state.dtype}{list(state.shape)} to {update.dtype}{list(update.shape)}"
        if (update.dtype, update.rank) != (state.dtype, state.rank):
            node.fail(cause)
        for before, after in zip(state.shape, update.shape, strict=True):
            node.require_equal(before, after, cause)
        return update if update.shape == state.shape else node.compute(state.shape, update.__getitem__)

    return while_loop(node, length, initial, step)

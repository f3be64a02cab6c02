"""Operators on sequences of tensors. `frontend/sequences.py` has the forms that a sequence takes."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import require_that, while_loop
from burnish.compiler.frontend.forms import loop_over_values
from burnish.compiler.frontend.ops.arguments import choice, one_index, require_rank
from burnish.compiler.frontend.ops.concat import concatenated, require_joinable
from burnish.compiler.frontend.ops.table import value_operator
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.sequences import (
    LONGEST_LIST,
    ElementType,
    Parts,
    TensorSequence,
    editable,
    holding,
    listed,
)
from burnish.compiler.frontend.sweeps import prefix_scan
from burnish.compiler.frontend.values import Value, ValueContext, tensor_of
from burnish.compiler.ir.expr import Const, Tensor, cast, op, select, value_of
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Index, ceil_div, clamp, minimum
from burnish.compiler.ir.scalars import INT64


@value_operator("SequenceConstruct", "SequenceEmpty")
def construct(node: Context, *tensors: Tensor) -> TensorSequence:
    return listed(tensors)


@value_operator("SequenceLength")
def length_of(node: Context, sequence: TensorSequence) -> Tensor:
    return node.compute((), lambda _: value_of(sequence.length))


def _position(node: Context, given: Tensor | None, length: Index, last: Index) -> Index:
    """Require a position to be from 0 to `last`, which is the default. A negative one counts back from `length`."""
    position = last if given is None else one_index(node, given, "position")
    cause = f"the position {position} is out of range for a sequence of length {length}"
    node.require(last, cause)
    node.require(position + length, cause)
    node.require(last - position, cause)
    return last if given is None else position + length * clamp(-position, 0, 1)


@value_operator("SequenceAt")
def element_at(node: Context, sequence: TensorSequence, position: Tensor) -> Tensor:
    return sequence.at(node, _position(node, position, sequence.length, sequence.length - 1))


@value_operator("SequenceInsert")
def insert(node: Context, sequence: TensorSequence, x: Tensor, position: Tensor | None = None) -> TensorSequence:
    if others := {each.dtype for each in sequence.types()} - {x.dtype}:
        node.fail(f"a tensor of {x.dtype} cannot go into a sequence of {others.pop()}")
    place = _position(node, position, sequence.length, sequence.length)
    if sequence.is_listable and isinstance(place, int):
        items = sequence.items(node)
        return listed([*items[:place], x, *items[place:]])
    return editable(node, sequence, x).inserted(node, place, x)


@value_operator("SequenceErase")
def erase(node: Context, sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    place = _position(node, position, sequence.length, sequence.length - 1)
    if sequence.is_listable and isinstance(place, int):
        return listed([x for number, x in enumerate(sequence.items(node)) if number != place])
    return editable(node, sequence).erased(node, place)


def _part(node: Context, x: Tensor, axis: int, start: Index, size: Index) -> Tensor:
    return node.compute(replaced(x.shape, axis, size), lambda i: x[replaced(i, axis, i[axis] + start)])


def _parts_type(x: Tensor, axis: int, *extent: Index | None) -> ElementType:
    return ElementType(x.dtype, (*x.shape[:axis], *extent, *x.shape[axis + 1 :]))


@value_operator("SplitToSequence")
def split_to_sequence(node: Context, x: Tensor, split: Tensor | None = None) -> TensorSequence:
    """As in onnxruntime, `keepdims` counts with a scalar split too. PyTorch exports `unbind` in that way."""
    axis = node.axis(node.attribute("axis"), x.rank)
    extent = x.shape[axis]
    if split is not None and split.rank > 0:
        return _split_by_sizes(node, x, axis, split)
    size = 1 if split is None else one_index(node, split, "split")
    node.require(size - 1, "its split must be at least 1")
    if not node.attribute("keepdims"):
        node.require_equal(minimum(size, extent), minimum(1, extent), "with keepdims=0, each part must have one slice")
        shape = replaced(x.shape, axis)
        return Parts(
            extent, _parts_type(x, axis), lambda n, at: n.compute(shape, lambda i: x[*i[:axis], at, *i[axis:]])
        )
    count = ceil_div(extent, size)
    is_even = count * size == extent

    def part(node: Context, at: Index) -> Tensor:
        return _part(node, x, axis, at * size, size if is_even else clamp(extent - at * size, 0, size))

    return Parts(count, _parts_type(x, axis, size if is_even else None), part)


def _uniform_value(node: Context, x: Tensor) -> int | None:
    """Return the one number that fills `x`, if there is one.

    PyTorch's repeat_interleave splits by a tensor of ones, and takes each part for an element of a shape.
    """
    if x in node.builder.constants:
        values = np.unique(node.builder.constants[x])
        return int(values[0]) if values.size == 1 else None
    # A loop's state has no stage while the body is imported, so its first value cannot mislead.
    bodies = [stage.body for stage in node.builder.stages if stage.output is x]
    return int(bodies[0].value) if len(bodies) == 1 and isinstance(bodies[0], Const) else None


def _split_by_sizes(node: Context, x: Tensor, axis: int, split: Tensor) -> TensorSequence:
    require_rank(node, split, "split", 0, 1)
    extent, count = x.shape[axis], split.size
    cause = f"its sizes must not be negative, and must add up to {extent}"
    if (same := _uniform_value(node, split)) is not None:
        node.require(same, cause)
        node.require_equal(count * same, extent, cause)
        return Parts(count, _parts_type(x, axis, same), lambda node, at: _part(node, x, axis, at * same, same))
    if isinstance(count, int) and count <= LONGEST_LIST and node.builder.elements(split) is not None:
        sizes = [node.extent(size, "size") for size in node.elements(split, "split")]
        node.require_equal(sum(sizes), extent, cause)
        starts = accumulate(sizes, initial=0)
        return listed([_part(node, x, axis, start, size) for start, size in zip(starts, sizes, strict=False)])

    wide = node.compute([count], lambda i: cast(split[i], INT64))
    # A size out of range counts as too large, but by so little that the total cannot wrap around.
    checked = node.compute([count], lambda i: select(wide[i] < 0, extent + 1, op("min", wide[i], extent + 1)))
    total = node.reduce("add", (), [count], lambda _, r: checked[r])
    require_that(node, op("eq", node.scalar(total, "total"), extent), cause)
    ends = prefix_scan(node, "add", (count,), 0, lambda i: checked[i])

    def part(node: Context, at: Index) -> Tensor:
        return _part(node, x, axis, node.late_size(ends[at] - checked[at]), node.late_size(checked[at]))

    return Parts(count, _parts_type(x, axis, None), part)


@value_operator("ConcatFromSequence")
def concat_from_sequence(node: Context, sequence: TensorSequence) -> Tensor:
    node.require(sequence.length - 1, "its sequence is empty")
    adds_axis = choice(node, "new_axis", (0, 1))
    extents = sequence.types()[0].extents
    axis = node.axis(node.attribute("axis"), len(extents) + adds_axis)

    def part(position: Index) -> Tensor:
        x = sequence.at(node, position)
        return reshaped(node, x, (*x.shape[:axis], 1, *x.shape[axis:])) if adds_axis else x

    if sequence.is_listable and isinstance(sequence.length, int):
        return concatenated(node, list(map(part, range(sequence.length))), axis)
    size = 1 if adds_axis else extents[axis]

    def measure(position: Index, totals: list[Tensor]) -> list[Tensor]:
        """Add up the lengths along the axis, and find the last part that has any. Concat ignores the others."""
        (_, total, last), length = totals[0].shape, part(position).shape[axis]
        return [holding(node, total + length, last + (position - last) * minimum(length, 1))]

    def copy(position: Index, starts: list[Tensor]) -> list[Tensor]:
        x, start = part(position), starts[0].shape[1] if size is None else position * size
        shape = replaced(result.shape, axis, x.shape[axis])
        for mine, wanted in zip(x.shape, shape, strict=True):
            require_joinable(
                node, x.shape[axis], mine, wanted, f"its elements differ in shape, other than along axis {axis}"
            )
        axes, i = axes_for(shape)
        node.builder.write([Stage(result, axes, replaced(i, axis, i[axis] + start), x[i], origins=(node.origin,))])
        return [holding(node, start + x.shape[axis]) for _ in starts]

    if size is None:
        _, total, place = while_loop(node, sequence.length, [holding(node, 0, 0)], measure)[0].shape
    else:
        total, place = sequence.length * size, 0
    example = part(place)
    result = node.new_tensor(replaced(example.shape, axis, total), example.dtype)
    while_loop(node, sequence.length, [holding(node, 0)] if size is None else [], copy)
    return result


@value_operator("SequenceMap")
def sequence_map(node: ValueContext, first: TensorSequence, *others: Tensor | TensorSequence) -> Sequence[Value]:
    for other in others:
        if isinstance(other, TensorSequence):
            node.require_equal(other.length, first.length, "its sequences differ in length")

    def step(position: Index, sequences: Sequence[Value]) -> list[Value]:
        inputs = [x if isinstance(x, Tensor) else x.at(node, position) for x in (first, *others)]
        results = [tensor_of(node, x, "an output of its body") for x in node.subgraph_values("body", inputs)]
        pairs = zip(sequences, results, strict=True)
        return [insert(node, sequence, x) for sequence, x in pairs if isinstance(sequence, TensorSequence)]

    results: list[Value] = [listed([]) for _ in node.attribute("body").output]
    if not (first.is_listable and isinstance(first.length, int)):
        return loop_over_values(node, first.length, results, step)
    for position in range(first.length):
        results = step(position, results)
    return results

"""Operators whose indices come from data. Every such index is checked when it is used."""

from collections.abc import Callable

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, fixed, require_rank, require_shape
from burnish.compiler.frontend.ops.narrow import table_of
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.ir.expr import Expr, Tensor, select, value_of
from burnish.compiler.ir.index import Shape


@operator("Gather", keeps_halves=True)
def gather(node: Context, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(node.attribute("axis"), x.rank)
    end, element = axis + indices.rank, table_of(node, x, axis)
    return node.compute(
        replaced(x.shape, axis, *indices.shape),
        lambda i: element((*i[:axis], node.lookup(indices[i[axis:end]], x.shape[axis]), *i[end:])),
    )


def element_indexer(node: Context, x: Tensor, indices: Tensor) -> Callable[[Shape], Shape]:
    """For GatherElements and ScatterElements: return the function from an index of `indices` to one of `x`.

    It replaces the coordinate along the node's axis by the element of `indices`.
    """
    axis = node.axis(node.attribute("axis"), x.rank)
    cause = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if indices.rank != x.rank:
        node.fail(cause)
    for other in range(x.rank):
        if other != axis:
            node.require(x.shape[other] - indices.shape[other], cause)
    return lambda i: replaced(i, axis, node.lookup(indices[i], x.shape[axis]))


@operator("GatherElements", keeps_halves=True)
def gather_elements(node: Context, x: Tensor, indices: Tensor) -> Tensor:
    place = element_indexer(node, x, indices)
    return node.compute(indices.shape, lambda i: x[place(i)])


def slice_indexer(node: Context, x: Tensor, indices: Tensor) -> tuple[Shape, Callable[[Shape], Shape]]:
    """For GatherND and ScatterND: return the shape of the gathered slices, and a function from its indices to `x`'s."""
    batch = node.attribute("batch_dims", 0)
    require_rank(node, indices, "indices", 1)
    (depth,) = fixed(node, indices.shape[-1:], "length of an index")
    cause = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if not 0 <= batch < indices.rank or batch + depth > x.rank:
        node.fail(cause)
    for axis in range(batch):
        node.require_equal(x.shape[axis], indices.shape[axis], cause)
    lead = indices.rank - 1

    def place(i: Shape) -> Shape:
        found = (node.lookup(indices[(*i[:lead], k)], x.shape[batch + k]) for k in range(depth))
        return (*i[:batch], *found, *i[lead:])

    return indices.shape[:-1] + x.shape[batch + depth :], place


@operator("GatherND", keeps_halves=True)
def gather_nd(node: Context, x: Tensor, indices: Tensor) -> Tensor:
    shape, place = slice_indexer(node, x, indices)
    return node.compute(shape, lambda i: x[place(i)])


@operator("ReverseSequence", keeps_halves=True)
def reverse_sequence(node: Context, x: Tensor, lengths: Tensor) -> Tensor:
    require_rank(node, x, "input", 2)
    time = choice(node, "time_axis", (0, 1))
    batch = choice(node, "batch_axis", (1 - time,))
    require_shape(node, lengths, "sequence_lens", [x.shape[batch]])

    def element(i: Shape) -> Expr:
        step, length = value_of(i[time]), lengths[i[batch]]
        return x[replaced(i, time, node.lookup(select(step < length, length - 1 - step, step), x.shape[time]))]

    return node.compute(x.shape, element)

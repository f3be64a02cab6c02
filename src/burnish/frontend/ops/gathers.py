"""Operators whose indices come from data. Every such index is checked when it is used."""

from burnish.frontend.context import Context
from burnish.frontend.ops.table import operator
from burnish.frontend.ops.views import replaced
from burnish.ir.expr import Expr, Tensor
from burnish.ir.index import Shape


@operator("Gather", exact_types=True)
def gather(node: Context, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(node.attribute("axis"), x.rank)
    end = axis + indices.rank
    return node.compute(
        replaced(x.shape, axis, *indices.shape),
        lambda i: x[(*i[:axis], node.lookup(indices[i[axis:end]], x.shape[axis]), *i[end:])],
    )


@operator("GatherElements", exact_types=True)
def gather_elements(node: Context, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(node.attribute("axis"), x.rank)
    cause = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    if indices.rank != x.rank:
        node.fail(cause)
    for other in range(x.rank):
        if other != axis:
            node.require(x.shape[other] - indices.shape[other], cause)
    return node.compute(indices.shape, lambda i: x[replaced(i, axis, node.lookup(indices[i], x.shape[axis]))])


@operator("GatherND", exact_types=True)
def gather_nd(node: Context, x: Tensor, indices: Tensor) -> Tensor:
    batch = node.attribute("batch_dims", 0)
    cause = f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}"
    depth = indices.shape[-1] if indices.rank else None
    if not isinstance(depth, int) or not 0 <= batch < indices.rank or batch + depth > x.rank:
        node.fail(cause)
    for axis in range(batch):
        node.same(x.shape[axis], indices.shape[axis], cause)
    lead = indices.rank - 1

    def element(i: Shape) -> Expr:
        found = (node.lookup(indices[(*i[:lead], k)], x.shape[batch + k]) for k in range(depth))
        return x[(*i[:batch], *found, *i[lead:])]

    return node.compute(indices.shape[:-1] + x.shape[batch + depth :], element)

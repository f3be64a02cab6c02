"""Operators that write at indices that come from data."""

from collections.abc import Callable

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.gathers import element_indexer, slice_indexer
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.index import Shape, minimum
from burnish.compiler.ir.scalars import BOOL

# With the first opset of each. ONNX added "max" and "min" in 18, but onnxruntime takes them in 16 too.
_REDUCTIONS = {"none": 1, "add": 16, "mul": 16, "max": 16, "min": 16, "mean": 29}


def _scattered(node: Context, x: Tensor, place: Callable[[Shape], Shape], updates: Tensor) -> Tensor:
    reduction = choice(node, "reduction", [name for name, since in _REDUCTIONS.items() if since <= node.opset], "none")
    if x.dtype == BOOL:
        if reduction == "mean":
            node.fail("booleans have no mean")
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction != "mean":
        return node.scatter(x, updates.shape, place, lambda i: updates[i], None if reduction == "none" else reduction)
    wide = np.dtype(f"{x.dtype.kind}8")  # a sum may not fit where the mean does
    widened = converted(node, x, wide)
    totals = node.scatter(widened, updates.shape, place, lambda i: cast(updates[i], wide), "add")
    counts = node.scatter(filled(node, x.shape, 1, wide), updates.shape, place, lambda _: const(1, wide), "add")

    def mean(total: Expr, count: Expr) -> Expr:
        quotient = total / count
        if wide.kind == "i":  # the division rounds towards zero, and the mean must round down
            quotient = select(quotient * count > total, quotient - 1, quotient)
        return cast(quotient, x.dtype)

    return pointwise(node, mean, totals, counts)


@operator("Scatter", "ScatterElements")
def scatter_elements(node: Context, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    require_shape(node, updates, "updates", indices.shape)
    place, axis = element_indexer(node, x, indices), node.axis(node.attribute("axis"), x.rank)
    # That the other axes lie within the data is checked in each run. The minima show the schedule that they do.
    shape = replaced(tuple(map(minimum, updates.shape, x.shape)), axis, updates.shape[axis])
    return _scattered(node, x, place, node.compute(shape, updates.__getitem__))


@operator("ScatterND")
def scatter_nd(node: Context, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    shape, place = slice_indexer(node, x, indices)
    require_shape(node, updates, "updates", shape)
    return _scattered(node, x, place, updates)


@operator("TensorScatter", keeps_halves=True)
def update_cache(node: Context, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = node.axis(node.attribute("axis"), cache.rank)
    if axis == 0 or update.rank != cache.rank:
        node.fail(f"an update of shape {list(update.shape)} does not fit axis {axis} of {list(cache.shape)}")
    circular, length = choice(node, "mode", ("linear", "circular")) == "circular", cache.shape[axis]
    require_shape(node, update, "update", replaced(cache.shape, axis, update.shape[axis]))
    require_shape(node, starts, "write_indices", cache.shape[:1])
    node.require(length - update.shape[axis], "its update is longer than the cache")

    def place(i: Shape) -> Shape:
        if starts is None:
            return i
        step, end = starts[i[0]] + i[axis], value_of(length)
        # `lookup` would count a negative position from the end, so it is replaced by one that is out of range.
        step = op("mod", step, end) if circular else select(step < 0, end, step)
        return replaced(i, axis, node.lookup(step, length))

    return node.scatter(cache, update.shape, place, lambda i: update[i])

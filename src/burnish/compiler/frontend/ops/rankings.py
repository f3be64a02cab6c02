"""Operators that find where the largest or smallest elements are. Among equals, the first wins."""

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import one_index
from burnish.compiler.frontend.ops.broadcast import at
from burnish.compiler.frontend.ops.norms import softmax_axes
from burnish.compiler.frontend.ops.reductions import reduced, without_axes
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.sweeps import argsort
from burnish.compiler.ir.expr import Expr, Tensor, cast, op, select, value_of
from burnish.compiler.ir.index import MAX_EXTENT, Shape, product
from burnish.compiler.ir.scalars import BOOL, UINT8, highest

NO_POSITION = 4 * MAX_EXTENT  # greater than any real position


def position_of_best(node: Context, operation: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Find the position of the "max" or "min" along `axis`, which is kept with extent 1. A NaN beats any number."""
    best = reduced(node, operation, x, [axis])

    def candidate(i: Shape) -> Expr:
        wins = op("eq", x[i], at(best, i)) | ~op("eq", x[i], x[i])
        return select(wins, value_of(i[axis]), -1 if last else NO_POSITION)

    return reduced(node, "max" if last else "min", node.compute(x.shape, candidate), [axis])


@operator("ArgMax", "ArgMin")
def arg_best(node: Context, x: Tensor) -> Tensor:
    axis = node.axis(node.attribute("axis"), x.rank)
    node.require(x.shape[axis] - 1, f"axis {axis} of {list(x.shape)} is empty")
    operation = "max" if node.origin.op_type == "ArgMax" else "min"
    places = position_of_best(node, operation, x, axis, last=bool(node.attribute("select_last_index")))
    return without_axes(node, places, [axis])


@operator("Hardmax")
def hardmax(node: Context, x: Tensor) -> Tensor:
    axes = softmax_axes(node, x)
    axis, end = axes[0], axes[-1] + 1
    rows = reshaped(node, x, (*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:]))
    places = position_of_best(node, "max", rows, axis)
    return reshaped(node, node.compute(rows.shape, lambda i: cast(op("eq", at(places, i), i[axis]), x.dtype)), x.shape)


def sort_key(x: Expr, *, descending: bool = False) -> Expr:
    """Map `x` to an integer that sorts as it does. The two zeros are equal, and NaN is greater than any number."""
    if x.dtype.kind == "f":
        whole = np.dtype(f"i{x.dtype.itemsize}")
        bits = cast(op("abs", x), whole, keep_bits=True)
        x = select(op("eq", x, x), select(x < 0, -bits, bits), highest(whole))
    elif x.dtype == BOOL:
        x = cast(x, UINT8)
    return ~x if descending else x


@operator("TopK")
def top_k(node: Context, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    axis = node.axis(node.attribute("axis"), x.rank)
    count, length = node.attribute("k") if k is None else one_index(node, k, "K"), x.shape[axis]
    for margin in (count, length - count):
        node.require(margin, f"cannot take {count} of {length} elements")
    places = argsort(node, x.shape, axis, count, key=lambda i: sort_key(x[i], descending=node.attribute("largest", 1)))
    return [node.compute(places.shape, lambda i: x[replaced(i, axis, node.lookup(places[i], length))]), places]

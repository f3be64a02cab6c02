"""One level of Strassen's method: a product with constant weights from seven products of half the size, not eight.

M, K and N are each cut in two. As with Winograd's method, one contraction becomes three stages:

    sums[row, s, k]     = a sum of two quarters of the input
    products[row, s, n] = reduce_add(sums[row, s, k] * weights[s, k, n] for k)
    output[...]         = the original epilogue, of a sum of products

Of the seven sums of the weights' quarters, four are made at compile time, and so take no more memory than the weights.
Each of the other three is the sum of two of those, which a task adds up as it goes (contraction/matrix_sums.py).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from burnish.compiler.graph.axes import dense_stage, merge_axes, rename_axes, split_axes
from burnish.compiler.graph.families import contraction_operands
from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr, Load, Op, Reduce, Tensor, choose, guard, inside, op, select, value_of
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, extents, minimum, nominal, product, unflatten
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.scalars import FLOAT32, Array
from burnish.compiler.schedule.algorithms.fast_sums import checked_sum, original_weight

T = TypeVar("T", bound=Any)


def _input_sums(a: Sequence[T]) -> list[T]:
    a11, a12, a21, a22 = a
    return [a21 + a22, a11 + a12, a11, a21 - a11, a22, a12 - a22, a11 + a22]


def _stored_sums(b: Sequence[T]) -> list[T]:
    """Product `s` takes the sum number `s // 2`. If `s` is odd, the last sum is added to that."""
    b11, b12, b21, b22 = b
    return [-b11, b12 - b22, b21 - b11, b11 + b22]


def _output_sums(m: Sequence[T]) -> list[T]:
    return [m[6] + m[4] - m[1] + m[5], m[2] + m[1], m[4] - m[0], m[6] + m[0] + m[2] + m[3]]


def _original_weight(stored: Sequence[Expr], z: Var, x: Var) -> Expr:
    """The weight in quarter (z, x), from the stored sums at the same place."""
    is_right, is_lower = op("eq", value_of(x), 1), op("eq", value_of(z), 1)
    return original_weight(
        [
            select(is_right, stored[0], -stored[0]),
            select(is_right & ~is_lower, stored[1], 0),
            select(~is_right & is_lower, stored[2], 0),
            select(is_right, stored[3], 0),
        ]
    )


@dataclass(frozen=True, slots=True)
class _WeightSums(Recipe):
    """The four stored sums of the weights' quarters."""

    stage: Stage

    @property
    def shape(self) -> tuple[int, ...]:
        return 4, nominal(product(extents(self.stage.inner_axes))) // 2, nominal(self.stage.axes[-1].extent) // 2

    def apply(self, weights: Array) -> Array:
        stage = self.stage
        axes = (*stage.inner_axes, stage.axes[-1])
        matrix = evaluate(contraction_operands(stage)[1], axes, {self.tensor: weights.reshape(-1)})
        halves = np.vsplit(matrix.reshape(-1, matrix.shape[-1]), 2)
        return np.stack(_stored_sums([quarter for half in halves for quarter in np.hsplit(half, 2)]))


@lru_cache(maxsize=256)
def rewrite(stage: Stage) -> tuple[tuple[Stage, ...], dict[Tensor, Recipe]]:
    """Return the three stages that replace a product, and the recipe for their weights.

    M is halved into even and odd rows, so that it need not be known. If one row is left over, it pairs with itself.
    """
    a, b = contraction_operands(stage)
    *rows, column = stage.axes
    first, *rest = stage.inner_axes
    assert isinstance(b, Load)
    row_count = product(extents(rows))
    pair = Var(ceil_div(row_count, 2), "p")
    s = Var(7, "s")  # which of the seven products
    n = Var(column.extent // 2, "n")
    half = Var(first.extent // 2, "h")
    k = Var(product(extents([half, *rest])), "k")
    depth = [axis for axis in (half, *rest) if axis.extent != 1]

    def at_row(row: Any) -> dict[Var, Any]:
        return dict(zip(rows, unflatten(row, extents(rows)), strict=True))

    # The sums of the input's quarters, and the seven products.
    start = half if half in depth else 0
    quarters = [
        substitute(a, at_row(minimum(2 * pair + y, row_count - 1)) | {first: x * half.extent + start})
        for y in (0, 1)
        for x in (0, 1)
    ]
    sums = dense_stage("sums", (pair, s, *depth), choose(s, _input_sums(quarters)), "map")
    weights = Tensor("weights", (4 * k.extent * n.extent,), FLOAT32, "constant")

    def stored(number: Index) -> Expr:
        return weights[(number * k.extent + k) * n.extent + n]

    weight_sum = stored(s // 2) + guard(inside(0, s % 2), stored(3), 0)
    term = Op("mul", (sums.output[(pair * 7 + s) * k.extent + k], weight_sum))
    products = dense_stage("products", (pair, s, n), Reduce("add", (k,), term), "contraction")

    # The epilogue, for each quarter (y, x) of the output.
    y, x = Var(2, "y"), Var(2, "x")
    seven = [products.output[(pair * 7 + m) * n.extent + n] for m in range(7)]
    z = Var(2, "z")  # the half of the depth, for falling back on the direct sum
    weight = _original_weight([stored(number) for number in range(4)], z, x)
    steps = unflatten(z * k.extent + k, extents(stage.inner_axes))
    direct = substitute(a, at_row(2 * pair + y) | dict(zip(stage.inner_axes, steps, strict=True))) * weight
    tested = seven[::-1]  # starting with the product that takes a part of both rows and of both halves of the depth
    result = checked_sum(choose(2 * y + x, _output_sums(seven)), tested, n, (z, k), direct)
    place = at_row(2 * pair + y) | {column: x * n.extent + n}
    epilogue = replace(
        stage.substitute({**place, stage.reductions[0]: result}),
        axes=(pair, y, x, n),
        where=inside(2 * pair + y, row_count),
        family="map",
    )
    three = tuple(rename_axes(merge_axes(split_axes(each))) for each in (sums, products, epilogue))
    return three, {weights: _WeightSums(b.tensor, stage)}

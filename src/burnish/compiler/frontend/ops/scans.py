"""Operators in which each step along an axis builds on the one before."""

from collections.abc import Sequence

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import while_loop
from burnish.compiler.frontend.ops.arguments import one_number, require_rank
from burnish.compiler.frontend.ops.rankings import position_of_best
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.frontend.sweeps import prefix_scan
from burnish.compiler.ir.expr import Expr, Tensor, guard, inside, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, nonnegative
from burnish.compiler.ir.scalars import identity

SHORT_AXIS = 8  # an axis up to this long uses a masked reduction, which unlike a scan can be folded into a shape


@operator("CumSum", "CumProd")
def cumulative(node: Context, x: Tensor, along: Tensor) -> Tensor:
    axis = node.axis(one_number(node, along, "axis"), x.rank)
    operation, length = "add" if node.origin.op_type == "CumSum" else "mul", x.shape[axis]
    neutral = identity(operation, x.dtype)

    def step_of(index: Index) -> Index:
        """Return the step at which position `index` is accumulated. The function is its own inverse."""
        return length - 1 - index if node.attribute("reverse") else index

    def terms_in(i: Shape) -> Index:
        """Return the number of elements that output `i` accumulates."""
        return step_of(i[axis]) + (0 if node.attribute("exclusive") else 1)

    def term(i: Shape, r: Shape) -> Expr:
        return select(value_of(r[0]) < terms_in(i), x[replaced(i, axis, step_of(r[0]))], neutral)

    def newest_term(i: Shape) -> Expr:
        step = terms_in(i) - 1
        return guard(inside(step, length), x[replaced(i, axis, step_of(step))], neutral)

    if nonnegative(SHORT_AXIS - length):
        return node.reduce(operation, x.shape, [length], term)
    return prefix_scan(node, operation, x.shape, axis, newest_term, reverse=bool(node.attribute("reverse")))


@operator("Det")
def determinant(node: Context, x: Tensor) -> Tensor:
    """Compute the determinant by Gaussian elimination with partial pivoting."""
    require_rank(node, x, "input", 2)
    batch, size = x.shape[:-2], node.require_equal(x.shape[-2], x.shape[-1], "its matrices must be square")

    def eliminate(t: Index, states: Sequence[Tensor]) -> list[Tensor]:
        matrix, result = states
        sizes = node.compute((*batch, size), lambda i: select(value_of(i[-1]) < t, -1, op("abs", matrix[(*i, t)])))
        chosen = position_of_best(node, "max", sizes, len(batch))
        pivots = node.compute(sizes.shape, lambda i: matrix[(*i[:-1], node.lookup(chosen[(*i[:-1], 0)], size), i[-1])])

        def eliminated(i: Shape) -> Expr:
            """Eliminate column t. Row t moves to where the pivot's row was; no later step reads the rows up to t."""
            outer, row, column = i[:-2], i[-2], i[-1]
            moved, pivot = op("eq", chosen[(*outer, 0)], row), pivots[(*outer, t)]
            own, lead = (select(moved, matrix[(*outer, t, c)], matrix[(*outer, row, c)]) for c in (column, t))
            return own - select(op("eq", pivot, 0), 0, lead / pivot) * pivots[(*outer, column)]

        def extended(i: Shape) -> Expr:
            return select(op("eq", chosen[(*i, 0)], t), result[i], -result[i]) * pivots[(*i, t)]

        return [node.compute(matrix.shape, eliminated), node.compute(batch, extended)]

    return while_loop(node, size, [x, filled(node, batch, 1, x.dtype)], eliminate)[1]

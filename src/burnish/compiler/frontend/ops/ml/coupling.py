"""Pairwise coupling: the probabilities of all classes, from those of each class against each other one.

This is the second method of Wu, Lin and Weng (2004): minimise p'Qp, where p sums to 1, one coordinate at a time.
libsvm and onnxruntime stop while p is still up to 1e-3 from the minimum, so only the same steps give the same result.
"""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import while_loop
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, nominal
from burnish.compiler.ir.scalars import FLOAT32, INT32

MOST_SWEEPS = 100
TOLERANCE = 0.005  # of the residuals, times the number of classes


def class_probabilities(node: Context, against: Tensor) -> Tensor:
    """`against[n, i, j]` is the probability of class i if sample n is in class i or j, and 0 on the diagonal."""
    rows, classes, _ = against.shape
    shape = (classes, rows)  # there are few classes, so vectors run across the samples
    diagonal = node.reduce("add", shape, [classes], lambda i, r: against[i[1], r[0], i[0]] * against[i[1], r[0], i[0]])

    def entry(place: Shape) -> Expr:
        i, j, n = place
        return select(op("eq", value_of(i), value_of(j)), diagonal[i, n], -against[n, i, j] * against[n, j, i])

    q = node.compute((classes, *shape), entry)

    def residuals(p: Tensor) -> Tensor:
        """p'Qp - Qp, which is 0 at the minimum."""
        qp = node.reduce("add", shape, [classes], lambda i, r: q[i[0], r[0], i[1]] * p[r[0], i[1]])
        pqp = node.reduce("add", [rows], [classes], lambda i, r: p[r[0], i[0]] * qp[r[0], i[0]])
        return pointwise(node, lambda pqp, qp: pqp - qp, pqp, qp)

    def with_progress(p: Tensor) -> list[Tensor]:
        """The loop's states: whether any sample is unsettled, 1 for each that is, and p."""
        errors, limit = residuals(p), TOLERANCE / nominal(classes)
        unsettled = node.reduce("max", [rows], [classes], lambda i, r: cast(op("abs", errors[r + i]) >= limit, INT32))
        count = node.reduce("max", [], [rows], lambda _, r: unsettled[r])
        return [pointwise(node, lambda count: count > 0, count), unsettled, p]

    def improved(p: Tensor, t: Index, unsettled: Tensor) -> Tensor:
        errors = residuals(p)
        change = node.compute([rows], lambda i: select(unsettled[i] > 0, errors[t, i[0]] / diagonal[t, i[0]], 0))

        def element(i: Shape) -> Expr:
            return (p[i] + select(op("eq", value_of(i[0]), value_of(t)), change[i[1]], 0)) / (1 + change[i[1]])

        return node.compute(shape, element)

    def sweep(_: Index, states: list[Tensor]) -> list[Tensor]:
        (p,) = while_loop(node, classes, states[2:], lambda t, inner: [improved(inner[0], t, states[1])])
        return with_progress(p)

    uniform = node.compute(shape, lambda _: const(1 / nominal(classes), FLOAT32))
    *_, p = while_loop(node, MOST_SWEEPS, with_progress(uniform), sweep, is_conditional=True)
    return node.compute((rows, classes), lambda i: p[i[1], i[0]])

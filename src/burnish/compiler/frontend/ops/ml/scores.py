"""From a model's raw scores, a matrix with a row for each sample, to its outputs: probabilities and labels."""

import math
from collections.abc import Callable

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.reductions import reduced
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.index import Shape
from burnish.compiler.ir.scalars import INT32, INT64, Array

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of TreeEnsemble's codes
NEARLY_ZERO = 1e-7  # SOFTMAX_ZERO takes a score up to this size for zero


def post_transform(node: Context) -> str:
    return str(choice(node, "post_transform", TRANSFORMS, "NONE"))


def logistic(x: Expr) -> Expr:
    return 1 / (1 + op("exp", -x))


def probit(p: Expr) -> Expr:
    """The normal distribution's quantile, by Winitzki's approximation of the inverse error function.

    It is only good to about 2e-3, but it is the one that onnxruntime and ONNX's reference use.
    """
    a, x = 0.147, 2 * p - 1
    logarithm = op("log", (1 - x) * (1 + x))
    half = 2 / (3.14159 * a) + 0.5 * logarithm
    size = op("sqrt", op("sqrt", half * half - logarithm * (1 / a)) - half)
    return math.sqrt(2) * select(x < 0, -size, size)


def transformed(node: Context, scores: Tensor, transform: str) -> Tensor:
    """Apply a post_transform to each row. onnxruntime leaves a single score as it is, except under PROBIT."""
    if transform == "PROBIT":
        return pointwise(node, probit, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return pointwise(node, logistic, scores)

    def power(score: Expr, top: Expr) -> Expr:
        plain = op("exp", score - top)
        return plain if transform == "SOFTMAX" else select(op("abs", score) <= NEARLY_ZERO, 0, plain)

    powers = pointwise(node, power, scores, reduced(node, "larger", scores, [1]))
    return pointwise(node, lambda power, total: power / total, powers, reduced(node, "add", powers, [1]))


def two_columns(node: Context, scores: Tensor, pair: Callable[[Expr], tuple[Expr, Expr]]) -> Tensor:
    """Give each row the two scores that `pair` makes of its first."""
    return node.compute((scores.shape[0], 2), lambda i: select(value_of(i[1]) < 1, *pair(scores[i[0], 0])))


def both_classes(node: Context, scores: Tensor, transform: str, *, is_probability: bool) -> Tensor:
    """Extend the scores of the positive class with those of the negative one, and apply the post_transform.

    The softmaxes have no effect here, as in onnxruntime. Under PROBIT it leaves one of the columns unwritten.
    """

    def pair(score: Expr) -> tuple[Expr, Expr]:
        if transform == "LOGISTIC":
            return logistic(-score), logistic(score)
        if transform == "PROBIT":
            return -probit(score), probit(score)
        return 1 - score if is_probability else -score, score

    return two_columns(node, scores, pair)


def binary_labels(node: Context, scores: Tensor, labels: Array, column: int = 0, threshold: float = 0) -> Tensor:
    """Choose the second of two labels where the score in `column` is above `threshold`, and else the first."""
    negative, positive = (const(label, INT64) for label in labels)
    return node.compute(scores.shape[:1], lambda i: select(scores[i[0], column] > threshold, positive, negative))


def best_labels(node: Context, scores: Tensor, labels: Array) -> Tensor:
    """Choose the label with the highest score in each row. A tie goes to the first, and so does a row of NaNs."""
    rows, top = scores.shape[:1], reduced(node, "larger", scores, [1])

    def place_unless_lower(i: Shape, r: Shape) -> Expr:
        return select(scores[i[0], r[0]] < top[i[0], 0], len(labels) - 1, cast(value_of(r[0]), INT32))

    best = node.reduce("min", rows, [len(labels)], place_unless_lower)
    table = node.builder.constant(labels)
    return node.compute(rows, lambda i: table[node.lookup(best[i], len(labels))])

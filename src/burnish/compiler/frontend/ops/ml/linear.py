"""Linear classifiers and regressors."""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.ml.attributes import class_labels, matrix, ml_operator, reals, samples
from burnish.compiler.frontend.ops.ml.scores import (
    best_labels,
    binary_labels,
    both_classes,
    post_transform,
    transformed,
)
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.scalars import FLOAT32, Array


def features(node: Context, x: Tensor, count: int) -> Tensor:
    """Return the input as a float32 matrix, which must have `count` columns."""
    x = samples(node, x)
    node.require_equal(x.shape[1], count, f"its weights are for {count} features, but its input has {x.shape[1]}")
    return converted(node, x, FLOAT32)


def affine(node: Context, x: Tensor, weights: Array, intercepts: Array | None = None) -> Tensor:
    """Compute x @ weights.T + intercepts in float32. There may be no intercept, or one for all the columns."""
    x, table = features(node, x, weights.shape[1]), node.builder.constant(weights)
    shape = (x.shape[0], len(weights))
    sums = node.reduce("add", shape, weights.shape[1:], lambda i, r: x[i[0], r[0]] * table[i[1], r[0]])
    if intercepts is None or len(intercepts) == 0:
        return sums
    bias = node.builder.constant(intercepts)
    return node.compute(shape, lambda i: sums[i] + bias[i[1] if len(intercepts) > 1 else 0])


@ml_operator("LinearRegressor")
def linear_regressor(node: Context, x: Tensor) -> Tensor:
    targets = node.attribute("targets", 1)
    scores = affine(node, x, matrix(node, "coefficients", targets), reals(node, "intercepts", targets, 0))
    return transformed(node, scores, post_transform(node))


@ml_operator("LinearClassifier")
def linear_classifier(node: Context, x: Tensor) -> list[Tensor]:
    labels, transform = class_labels(node, "classlabels_ints"), post_transform(node)
    classes = len(labels)
    intercepts = reals(node, "intercepts", classes, 1 if classes == 2 else classes, 0)
    count = len(intercepts) or classes
    scores = affine(node, x, matrix(node, "coefficients", count), intercepts)
    if count < classes:
        return [binary_labels(node, scores, labels), both_classes(node, scores, transform, is_probability=True)]
    return [best_labels(node, scores, labels), transformed(node, scores, transform)]

"""The operators for decision trees, random forests and gradient boosting."""

from dataclasses import replace

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, positive
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.ml.attributes import class_labels, ml_operator, reals, samples
from burnish.compiler.frontend.ops.ml.forest import LEAF, Forest, read_branches_and_leaves, read_listed_nodes
from burnish.compiler.frontend.ops.ml.scores import (
    TRANSFORMS,
    best_labels,
    binary_labels,
    both_classes,
    post_transform,
    transformed,
    two_columns,
)
from burnish.compiler.frontend.ops.ml.tree_kernels import evaluate_forest
from burnish.compiler.ir.expr import Tensor, op, select
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64, Array, DType, identity

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order of TreeEnsemble's codes
MAX_TARGETS = 1 << 20


def _precision(x: Tensor) -> DType:
    """The type in which a forest compares and adds. onnxruntime rounds integer features to float32 too."""
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def _target_count(node: Context) -> int:
    if (count := positive(node, "n_targets")) > MAX_TARGETS:
        node.fail(f"its {count:,} targets are beyond the limit of {MAX_TARGETS:,}")
    return count


def _aggregated(node: Context, x: Tensor, forest: Forest, aggregate: str = "SUM") -> Tensor:
    """Combine the trees' weights for each target. One that gets no weight is 0."""
    operation = aggregate.lower() if aggregate in ("MIN", "MAX") else "add"
    totals = evaluate_forest(node, samples(node, x), forest, operation)
    if aggregate == "AVERAGE":
        return pointwise(node, lambda total: total / len(forest.roots), totals)
    if aggregate == "SUM":
        return totals
    return pointwise(node, lambda total: select(op("eq", total, identity(operation, total.dtype)), 0, total), totals)


def _plus(node: Context, scores: Tensor, base: Array) -> Tensor:
    return (
        pointwise(node, lambda score, base: score + base, scores, node.builder.constant(base)) if len(base) else scores
    )


@ml_operator("TreeEnsemble")
def tree_ensemble(node: Context, x: Tensor) -> Tensor:
    forest = read_branches_and_leaves(node, _target_count(node), _precision(x))
    scores = _aggregated(node, x, forest, AGGREGATES[choice(node, "aggregate_function", range(len(AGGREGATES)), 1)])
    transform = TRANSFORMS[choice(node, "post_transform", range(len(TRANSFORMS)), 0)]
    return converted(node, transformed(node, scores, transform), x.dtype)


@ml_operator("TreeEnsembleRegressor")
def tree_ensemble_regressor(node: Context, x: Tensor) -> Tensor:
    forest = read_listed_nodes(node, "target", _target_count(node), _precision(x))
    scores = _aggregated(node, x, forest, choice(node, "aggregate_function", AGGREGATES, "SUM"))
    scores = _plus(node, scores, reals(node, "base_values", forest.targets, 0, dtype=scores.dtype))
    return transformed(node, converted(node, scores, FLOAT32), post_transform(node))


@ml_operator("TreeEnsembleClassifier")
def tree_ensemble_classifier(node: Context, x: Tensor) -> list[Tensor]:
    labels = class_labels(node, "classlabels_int64s")
    classes = len(labels)
    forest = read_listed_nodes(node, "class", classes, _precision(x))
    base = reals(node, "base_values", classes, 1 if classes == 2 else classes, 0, dtype=_precision(x))
    if classes == 2:
        return _binary_classifier(node, x, forest, labels, base)
    scores = _plus(node, _aggregated(node, x, forest), base)
    outputs = transformed(node, converted(node, scores, FLOAT32), post_transform(node))
    if classes == 1:  # onnxruntime ignores the label
        return [binary_labels(node, scores, np.arange(2)), outputs]
    if len(base) == 0 and not _best_class_has_weight(forest):
        ones = replace(forest.weights, values=np.ones_like(forest.weights.values))
        counts = _aggregated(node, x, replace(forest, weights=ones))
        scores = pointwise(node, lambda score, count: select(count > 0, score, -np.inf), scores, counts)
    return [best_labels(node, scores, labels), outputs]


def _best_class_has_weight(forest: Forest) -> bool:
    """Whether the highest score is sure to be that of a class that got a weight. No other class may be chosen.

    That is so if all weights are positive, or if each class is in all the leaves of some tree.
    """
    weights = forest.weights
    if (weights.values > 0).all():
        return True
    leaves = np.add.reduceat(forest.modes == LEAF, forest.roots, dtype=np.int64)
    trees = np.searchsorted(forest.roots, weights.leaves, side="right") - 1
    pairs, counts = np.unique(trees * forest.targets + weights.targets, return_counts=True)
    return len(np.unique(pairs[counts == leaves[pairs // forest.targets]] % forest.targets)) == forest.targets


def _binary_classifier(node: Context, x: Tensor, forest: Forest, labels: Array, base: Array) -> list[Tensor]:
    """Follow onnxruntime, where the meaning of the weights depends on the classes that have any, and on their signs."""
    transform, weighted = post_transform(node), np.unique(forest.weights.targets).tolist()
    is_probability = bool((forest.weights.values >= 0).all())
    threshold = 0.5 if is_probability and len(weighted) == 1 else 0
    if 1 not in weighted and len(base) < 2:  # the usual case: the weights of "class 0" are the positive class's score
        scores = _plus(node, _aggregated(node, x, replace(forest, targets=1)), base)
        outputs = both_classes(node, converted(node, scores, FLOAT32), transform, is_probability=is_probability)
        return [binary_labels(node, scores, labels, 0, threshold), outputs]
    scores = _aggregated(node, x, forest)
    if 1 in weighted and len(base) == 2:
        scores = two_columns(node, scores, lambda s: (-(s + base[1]) if 0 in weighted else s, s + base[1]))
    elif 0 in weighted:
        scores = _plus(node, scores, np.pad(base[:1], (0, len(base[:1]))))
    if len(weighted) != 1:  # onnxruntime ignores the labels
        labels = np.arange(2)
    chosen = binary_labels(node, scores, labels, int(1 in weighted), threshold)
    return [chosen, transformed(node, converted(node, scores, FLOAT32), transform)]

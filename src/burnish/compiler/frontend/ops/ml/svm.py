"""Support vector machines, in libsvm's form. One without support vectors is a linear model."""

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.ml.attributes import class_labels, integers, matrix, ml_operator, reals
from burnish.compiler.frontend.ops.ml.coupling import class_probabilities
from burnish.compiler.frontend.ops.ml.distances import squared_distances
from burnish.compiler.frontend.ops.ml.linear import affine, features
from burnish.compiler.frontend.ops.ml.scores import best_labels, both_classes, logistic, post_transform, transformed
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.index import Shape
from burnish.compiler.ir.scalars import FLOAT32, INT32, INT64, Array

LEAST_PROBABILITY = 1e-7  # of a class against another
MAX_WEIGHTS = 1 << 28  # pairs of classes times support vectors


def _kernel(node: Context, x: Tensor, count: int) -> Tensor:
    """Return the kernel function of each sample with each of the `count` support vectors."""
    vectors = matrix(node, "support_vectors", count)
    gamma, offset, degree = reals(node, "kernel_params", 3, 0).tolist() or (0, 0, 0)
    kind = choice(node, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    if kind == "RBF":
        distances = squared_distances(node, features(node, x, vectors.shape[1]), node.builder.constant(vectors))
        return pointwise(node, lambda distance: op("exp", -gamma * distance), distances)

    def of_product(product: Expr) -> Expr:
        base = gamma * product + offset
        if kind == "SIGMOID":
            return op("tanh", base)
        return base * base if degree == 2 else base * base * base if degree == 3 else op("pow", base, degree)

    products = affine(node, x, vectors)
    return products if kind == "LINEAR" else pointwise(node, of_product, products)


def _first_rho(node: Context) -> Array:
    rho = reals(node, "rho")
    if len(rho) == 0:
        node.fail("its attribute 'rho' is missing")
    return rho[:1]


@ml_operator("SVMRegressor")
def svm_regressor(node: Context, x: Tensor) -> Tensor:
    """onnxruntime ignores this operator's post_transform."""
    if (count := node.attribute("n_supports", 0)) > 0:
        scores = affine(node, _kernel(node, x, count), reals(node, "coefficients", count)[None], _first_rho(node))
    else:
        scores = affine(node, x, matrix(node, "coefficients", 1), _first_rho(node))
    if node.attribute("one_class"):
        return pointwise(node, lambda score: select(score > 0, const(1, FLOAT32), -1), scores)
    return scores


@ml_operator("SVMClassifier")
def svm_classifier(node: Context, x: Tensor) -> list[Tensor]:
    """Each pair of classes has a classifier of its own, and the class that wins the most pairs is the label."""
    labels, transform = class_labels(node, "classlabels_ints"), post_transform(node)
    classes = len(labels)
    sizes = integers(node, "vectors_per_class", classes, 0)
    if not sizes.any():
        return _linear_classifier(node, x, labels)
    if classes < 2 or sizes.min() < 0:
        node.fail("its attribute 'vectors_per_class' must have two or more values, and none may be negative")
    pairs = classes * (classes - 1) // 2
    rho = reals(node, "rho", pairs)
    scores = affine(node, _kernel(node, x, sum(sizes.tolist())), _pair_weights(node, sizes), rho)

    # numbers[i, j] and numbers[j, i] are the pair of the classes i and j. The diagonal means nothing.
    numbers = np.zeros((classes, classes), np.uint32)
    numbers[np.triu_indices(classes, 1)] = np.arange(pairs)
    pair_numbers = node.builder.constant(numbers + numbers.T)

    def of_pair(values: Tensor, i: Shape) -> Expr:
        return values[i[0], node.lookup(pair_numbers[i[1:]], pairs)]

    def win(i: Shape, r: Shape) -> Expr:
        own, other, first_wins = value_of(i[1]), value_of(r[0]), of_pair(scores, (*i, *r)) > 0
        return cast((own < other) & first_wins | (other < own) & ~first_wins, INT32)

    shape = (scores.shape[0], classes)
    chosen = best_labels(node, node.reduce("add", shape, [classes], win), labels)
    slopes = reals(node, "prob_a", pairs, 0)
    offsets = reals(node, "prob_b", len(slopes))
    if len(slopes):
        chances = pointwise(node, _platt_scaled, scores, node.builder.constant(slopes), node.builder.constant(offsets))

        def against(i: Shape) -> Expr:
            own, other, chance = value_of(i[1]), value_of(i[2]), of_pair(chances, i)
            return select(own < other, chance, select(other < own, 1 - chance, 0))

        probabilities = class_probabilities(node, node.compute((*shape, classes), against))
        return [chosen, transformed(node, probabilities, transform)]
    if classes == 2:
        return [chosen, both_classes(node, scores, transform, is_probability=transform != "NONE")]
    return [chosen, transformed(node, scores, transform)]


def _platt_scaled(score: Expr, slope: Expr, offset: Expr) -> Expr:
    """The probability of a pair's first class."""
    return op("min", op("max", logistic(-(score * slope + offset)), LEAST_PROBABILITY), 1 - LEAST_PROBABILITY)


def _pair_weights(node: Context, sizes: Array) -> Array:
    """Return each support vector's weight in each pair's classifier, which is 0 unless its class is in the pair.

    The node lists, for each support vector, its weight against each of the other classes.
    """
    classes, count = len(sizes), int(sizes.sum())
    coefficients = reals(node, "coefficients", (classes - 1) * count).reshape(classes - 1, count)
    if classes * (classes - 1) // 2 * count > MAX_WEIGHTS:
        node.fail(f"its {classes:,} classes and {count:,} support vectors need more than {MAX_WEIGHTS:,} weights")
    owners = np.repeat(np.arange(classes), sizes)
    firsts, seconds = np.triu_indices(classes, 1)
    weights = np.where(owners == firsts[:, None], coefficients[seconds - 1], 0)
    return np.where(owners == seconds[:, None], coefficients[firsts], weights)


def _linear_classifier(node: Context, x: Tensor, labels: Array) -> list[Tensor]:
    weights = matrix(node, "coefficients", len(labels))
    scores = affine(node, x, weights, _first_rho(node))
    chosen = best = best_labels(node, scores, labels)
    if len(labels) == 2:  # onnxruntime chooses the second class whenever either score is high enough

        def label(i: Shape) -> Expr:
            top = op("max", scores[i[0], 0], scores[i[0], 1])
            return select(top >= 0.5 if (weights >= 0).all() else top > 0, const(labels[1], INT64), best[i])

        chosen = node.compute(best.shape, label)
    return [chosen, transformed(node, scores, post_transform(node))]

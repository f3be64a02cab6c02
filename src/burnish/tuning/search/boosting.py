"""Gradient-boosted regression trees, in numpy. They use no BLAS, whose spinning threads would disturb the timings."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.intp]

TREES = 60
DEPTH = 6
LEARNING_RATE = 0.2
MOST_THRESHOLDS = 31  # for each feature
LEAST_LEAF_WEIGHT = 2.0
L2_PENALTY = 1.0  # on the leaves' values
# Each tree sees a random part of the data, which bounds its cost and reduces overfitting.
ROWS_PER_TREE = 1024
FEATURE_SHARE = 0.4


@dataclass(frozen=True, slots=True)
class Forest:
    """Complete binary trees, one in each row of the arrays. The children of node n are 2n + 1 and 2n + 2."""

    features: Integers  # the column that each inner node tests
    thresholds: Floats  # a value above this goes to the right
    leaves: Floats

    def predict(self, matrix: Floats) -> Floats:
        """For each row of `matrix`, the sum of the leaves that it reaches."""
        rows, trees = np.arange(len(matrix))[:, None], np.arange(len(self.leaves))
        nodes = np.zeros((len(matrix), len(trees)), np.intp)
        for _ in range(DEPTH):
            nodes = 2 * nodes + 1 + (matrix[rows, self.features[trees, nodes]] > self.thresholds[trees, nodes])
        sums: Floats = self.leaves[trees, nodes - self.features.shape[1]].sum(axis=1)
        return sums


def fit_forest(matrix: Floats, labels: Floats, weights: Floats) -> Forest:
    """Minimise the weighted squared error: each tree is fitted to what the earlier ones got wrong.

    `matrix` has a row for each label and a column for each feature. A missing value is given as -inf.
    """
    random = np.random.default_rng(0)
    thresholds = [_candidate_thresholds(column) for column in matrix.T]
    bins = np.stack([np.searchsorted(own, column) for own, column in zip(thresholds, matrix.T, strict=True)], axis=1)
    varying = [feature for feature, own in enumerate(thresholds) if len(own) > 1] or [0]
    residuals, trees = labels.copy(), []
    for _ in range(TREES):
        rows = random.permutation(len(labels))[:ROWS_PER_TREE]
        features = random.permutation(varying)[: 1 + int(FEATURE_SHARE * len(varying))]
        sample = bins[np.ix_(rows, features)]
        trees.append(_grow_tree(sample, features, [thresholds[f] for f in features], residuals[rows], weights[rows]))
        residuals -= trees[-1].predict(matrix)
    return Forest(
        np.concatenate([tree.features for tree in trees]),
        np.concatenate([tree.thresholds for tree in trees]),
        np.concatenate([tree.leaves for tree in trees]),
    )


def _candidate_thresholds(column: Floats) -> Floats:
    """The upper edges of a feature's histogram bins, the last of which is infinity."""
    values = np.unique(column)
    if len(values) > MOST_THRESHOLDS + 1:
        values = np.unique(np.sort(column)[np.linspace(0, len(column) - 1, MOST_THRESHOLDS + 1).astype(int)])
    return np.append(values[:-1], np.inf)


def _grow_tree(
    bins: Integers, features: Integers, thresholds: list[Floats], residuals: Floats, weights: Floats
) -> Forest:
    """Split all the nodes of a level at once, each where that reduces the squared error most.

    `bins` holds each row's bin for each of the `features`, and `thresholds` the upper edges of those bins.
    """
    # The features' histograms lie end to end, and a split is a position in that long histogram.
    sizes = [len(own) for own in thresholds]
    positions = bins + np.cumsum([0, *sizes[:-1]])
    column_at = np.repeat(np.arange(len(sizes)), sizes)
    no_split = len(column_at) - 1  # its threshold is infinite, so every row goes left
    rows, nodes, splits = np.arange(len(bins)), np.zeros(len(bins), np.intp), []

    def left_and_right(values: Floats, node_count: int) -> tuple[Floats, Floats]:
        """For each node and split, the sums of the values that would go to either side."""
        slots = (nodes[:, None] * len(column_at) + positions).ravel()
        histogram = np.bincount(slots, values.repeat(len(sizes)), node_count * len(column_at))
        totals = np.bincount(nodes, values, node_count)[:, None]
        # Each earlier feature has added the node's total to the running sum.
        left = histogram.reshape(node_count, -1).cumsum(axis=1, dtype=np.float64) - totals * column_at
        return left, totals - left

    for level in range(DEPTH):
        left, right = left_and_right(weights * residuals, 2**level)
        left_weight, right_weight = left_and_right(weights, 2**level)
        scores = left**2 / (left_weight + L2_PENALTY) + right**2 / (right_weight + L2_PENALTY)
        gains = (scores - scores[:, [no_split]]) * (np.minimum(left_weight, right_weight) >= LEAST_LEAF_WEIGHT)
        splits.append(best := np.where(gains.max(axis=1) > 0, gains.argmax(axis=1), no_split))
        nodes = 2 * nodes + (positions[rows, column_at[best[nodes]]] > best[nodes])

    leaves = np.bincount(nodes, weights * residuals, 2**DEPTH) / (np.bincount(nodes, weights, 2**DEPTH) + L2_PENALTY)
    chosen = np.concatenate(splits)[None]
    return Forest(features[column_at[chosen]], np.concatenate(thresholds)[chosen], LEARNING_RATE * leaves[None])

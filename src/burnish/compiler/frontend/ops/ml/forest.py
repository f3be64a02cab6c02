"""Reads a tree ensemble from either of its encodings in ONNX into one form, and checks it."""

from dataclasses import dataclass

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.ml.attributes import integers, reals
from burnish.compiler.ir.scalars import Array, DType

# The modes of a node, numbered as TreeEnsemble does.
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
_MODE_NAMES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_MODES = {name: mode for mode, name in enumerate(_MODE_NAMES)} | {"LEAF": LEAF}


@dataclass(frozen=True, slots=True)
class Weights:
    """What the leaves contribute: the node `leaves[n]` gives `values[n]` to the target `targets[n]`."""

    leaves: Array
    targets: Array
    values: Array


@dataclass(frozen=True, slots=True)
class Forest:
    """The nodes of all the trees, numbered together. A node may have several parents."""

    roots: Array
    # These have an entry for each node. That of a leaf means nothing, except in `modes`.
    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array
    members: list[Array]  # the set of each MEMBER node, in the order of the nodes
    weights: Weights
    targets: int


def read_listed_nodes(node: Context, prefix: str, targets: int, dtype: DType) -> Forest:
    """Read a TreeEnsembleClassifier or a TreeEnsembleRegressor, whose weights' attributes start with `prefix`.

    They name a node by its tree's id and its own. A tree's nodes are listed together, with the root first.
    """
    trees = integers(node, "nodes_treeids")
    count = len(trees)
    if count == 0:
        node.fail("it has no trees")
    ids = integers(node, "nodes_nodeids", count)
    names = node.attribute("nodes_modes", [])
    if len(names) != count or not _MODES.keys() >= set(names):
        node.fail(f"its attribute 'nodes_modes' must have {count} values, each one of {', '.join(_MODES)}")
    modes = np.fromiter(map(_MODES.__getitem__, names), np.int64, count)
    is_leaf = modes == LEAF
    directory = _Directory(node, trees, ids)

    def children(name: str) -> Array:
        return directory.find(trees, np.where(is_leaf, ids, integers(node, name, count)), name)

    weighted_trees = integers(node, f"{prefix}_treeids")
    entries = len(weighted_trees)
    leaves = directory.find(weighted_trees, integers(node, f"{prefix}_nodeids", entries), f"{prefix}_nodeids")
    kept = is_leaf[leaves]  # old converters also gave weights to branches
    target_ids = _indices(node, f"{prefix}_ids", entries, targets)
    values = reals(node, f"{prefix}_weights", entries, dtype=dtype)
    return Forest(
        roots=np.flatnonzero(np.append(True, trees[1:] != trees[:-1])),
        modes=modes,
        features=integers(node, "nodes_featureids", count),
        thresholds=reals(node, "nodes_values", count, dtype=dtype),
        missing_is_true=_missing_is_true(node, count),
        if_true=children("nodes_truenodeids"),
        if_false=children("nodes_falsenodeids"),
        members=[],
        weights=Weights(leaves[kept], target_ids[kept], values[kept]),
        targets=targets,
    )


def read_branches_and_leaves(node: Context, targets: int, dtype: DType) -> Forest:
    """Read a TreeEnsemble, which lists its branches and its leaves apart. Here the leaves follow the branches."""
    features, values = integers(node, "nodes_featureids"), reals(node, "leaf_weights", dtype=dtype)
    count, leaves = len(features), len(values)
    modes = _indices(node, "nodes_modes", count, MEMBER + 1)
    trees = len(node.attribute("tree_roots"))
    if trees == 0:
        node.fail("it has no trees")

    def children(side: str) -> Array:
        is_leaf = integers(node, f"nodes_{side}leafs", count) != 0
        ids = _indices(node, f"nodes_{side}nodeids", count, np.where(is_leaf, leaves, count))
        return np.where(is_leaf, count + ids, ids)

    def with_leaves(array: Array, value: int = 0) -> Array:
        return np.pad(array, (0, leaves), constant_values=value)

    # A NaN ends each set, though the last one may be left out.
    listed = reals(node, "membership_values", dtype=dtype)
    members = [part[~np.isnan(part)] for part in np.split(listed, np.flatnonzero(np.isnan(listed)) + 1) if len(part)]
    if len(members) != (wanted := np.count_nonzero(modes == MEMBER)):
        node.fail(f"it has {wanted} BRANCH_MEMBER nodes, but {len(members)} sets in its membership_values")
    return Forest(
        roots=_indices(node, "tree_roots", trees, count),
        modes=with_leaves(modes, LEAF),
        features=with_leaves(features),
        thresholds=with_leaves(reals(node, "nodes_splits", count, dtype=dtype)),
        missing_is_true=with_leaves(_missing_is_true(node, count)),
        if_true=with_leaves(children("true")),
        if_false=with_leaves(children("false")),
        members=members,
        weights=Weights(count + np.arange(leaves), _indices(node, "leaf_targetids", leaves, targets), values),
        targets=targets,
    )


def _missing_is_true(node: Context, count: int) -> Array:
    flags = integers(node, "nodes_missing_value_tracks_true", count, 0)
    return np.equal(flags, 1) if len(flags) else np.zeros(count, bool)


def _indices(node: Context, name: str, count: int, limit: int | Array) -> Array:
    """Return an attribute with `count` values, each of which must be below `limit` and not negative."""
    values = integers(node, name, count)
    if len(wrong := values[(values < 0) | (values >= limit)]):
        node.fail(f"the value {wrong[0]} in its attribute {name!r} is out of range")
    return values


class _Directory:
    """Finds the positions of nodes from their trees' ids and their own."""

    def __init__(self, node: Context, trees: Array, ids: Array) -> None:
        self.node = node
        keys = self._keys(trees, ids)
        self.order = np.argsort(keys, kind="stable")
        self.keys = keys[self.order]
        if len(twice := self.order[1:][self.keys[1:] == self.keys[:-1]]):
            node.fail(f"it lists node {ids[twice[0]]} of tree {trees[twice[0]]} twice")

    def _keys(self, trees: Array, ids: Array) -> Array:
        if any((values != values.astype(np.int32)).any() for values in (trees, ids)):
            self.node.fail("the ids of its trees and nodes must fit in 32 bits")
        keys: Array = (trees << 32) + ids
        return keys

    def find(self, trees: Array, ids: Array, attribute: str) -> Array:
        keys = self._keys(trees, ids)
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        if len(absent := np.flatnonzero(self.keys[places] != keys)):
            missing = f"node {ids[absent[0]]} of tree {trees[absent[0]]}"
            self.node.fail(f"its attribute {attribute!r} names {missing}, which does not exist")
        return self.order.take(places)

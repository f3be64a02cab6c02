"""Lays out a forest as the constant tables that its kernels read.

Each node becomes a *slot*. A tree's slots lie together, in breadth-first order, and a branch's high child follows its
low one, so one step down is `slot = low + (column > threshold)`. A leaf is its own low child, and stays where it is.

A slot's *record* has 64 bits, so that a step needs one load for the node and one for the column:

    63 ......... 32   31 ............................ column_bits   ........ 0
    threshold         low child, counted from the tree's root       column

In place of a threshold, a leaf has its weight as a float32, or the number of its row in a table of weights.
"""

from dataclasses import dataclass

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.ml.forest import Forest, Weights
from burnish.compiler.frontend.ops.ml.search import rounded_up
from burnish.compiler.frontend.ops.ml.splits import Splits
from burnish.compiler.ir.scalars import FLOAT32, Array, identity

LINK_BITS = 32  # of a record, for the low child and the column
MOST_TOP_BRANCHES = 31  # their exits are the bits of a 32-bit mask
MAX_TREE_DEPTH = 2048
MAX_ENTRIES = 1 << 27  # of one table
_COMBINE = {"add": np.add, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True, slots=True)
class Tops:
    """The first branches of each tree, which are all tested at once. Each array has a row for each tree.

    The slots just below those branches are the exits, numbered from the low side. A branch that takes its high side
    rules out the exits under its low child, and the sample leaves by the first exit that no branch rules out. This is
    the method of QuickScorer (Lucchese and others, 2015).
    """

    columns: Array
    thresholds: Array
    masks: Array  # the exits that remain if the branch takes its high side
    exits: Array  # their records
    depth_left: int  # the most steps from an exit to a leaf


@dataclass(frozen=True, slots=True)
class TreeTables:
    """If every tree serves one target, as in boosting, there is a group of trees for each target, and tree n is in
    group n % groups. Otherwise there is one group, and each leaf has a row with a weight for every target.
    """

    records: Array
    roots: Array  # each tree's first slot
    depth: int
    tops: Tops
    groups: int
    weights: Array | None  # the rows that the leaves name, unless their records hold their weights
    column_bits: int
    # If the columns do not fit in the records, those have only a bit that marks a branch, and its column is here, at
    # the slot of its low child.
    columns: Array | None


@dataclass(frozen=True, slots=True)
class _Slots:
    """For each slot, its tree, its node, the slot of its low child, and the most steps from it to a leaf."""

    trees: Array
    nodes: Array
    low: Array
    heights: Array


def make_tables(node: Context, forest: Forest, splits: Splits, operation: str) -> TreeTables:
    """`operation` combines the trees' weights: "add", "min" or "max"."""
    slots = _unfold(node, forest.roots, splits)
    roots = np.searchsorted(slots.trees, np.arange(len(forest.roots)))
    columns = splits.columns[slots.nodes]
    is_branch = columns != 0
    trees, groups = _grouped(forest, slots)
    payloads, empty, weights = _payloads(node, forest, groups, operation)
    thresholds = np.where(is_branch, splits.thresholds[slots.nodes].view(np.uint32), payloads[slots.nodes])

    # One more tree, a single leaf with no weight, fills up the groups.
    links = np.append(slots.low - roots[slots.trees], 0)
    low, heights = np.append(slots.low, len(columns)), np.append(slots.heights, 0)
    roots = np.append(roots, len(columns))[trees]
    thresholds, columns = np.append(thresholds, empty), np.append(columns, 0)

    column_bits, inline, apart = (splits.column_count - 1).bit_length(), columns, None
    if column_bits + int(links.max()).bit_length() > LINK_BITS:
        column_bits, inline, apart = 1, columns != 0, np.zeros(len(columns), np.uint32)
        apart[low[inline]] = columns[inline]
    records = thresholds.astype(np.uint64) << np.uint64(32) | (links << column_bits | inline).astype(np.uint64)
    branches, masks, exits = _top_branches(roots, low, heights)
    tops = Tops(
        columns=columns[branches].astype(np.uint32),
        thresholds=thresholds[branches].view(np.int32),
        masks=masks,
        exits=records[exits],
        depth_left=int(heights[exits].max()),
    )
    records, roots = rounded_up(records), roots.astype(np.uint32)
    return TreeTables(records, roots, int(heights.max()), tops, groups, weights, column_bits, apart)


def _unfold(node: Context, roots: Array, splits: Splits) -> _Slots:
    """Give slots to the nodes that the roots lead to, one level of all the trees at a time.

    Slots of one tree and level that hold the same branch share their children, so shared subtrees do not multiply.
    """
    trees, nodes = [np.arange(len(roots))], [roots]
    lows: list[Array] = []
    end = 0
    while len(nodes[-1]):
        start, end = end, end + len(nodes[-1])
        if len(lows) > MAX_TREE_DEPTH or end > MAX_ENTRIES:
            node.fail(f"a tree has a cycle, or is more than {MAX_TREE_DEPTH} levels deep")
        is_branch = splits.columns[nodes[-1]] != 0
        branches, numbers = np.unique((trees[-1] << 32 | nodes[-1])[is_branch], return_inverse=True)
        lows.append(np.arange(start, end))
        lows[-1][is_branch] = end + 2 * numbers
        parents = branches & 0xFFFFFFFF
        trees.append(np.repeat(branches >> 32, 2))
        nodes.append(np.column_stack([splits.low[parents], splits.high[parents]]).reshape(-1))

    low, heights = np.concatenate(lows), np.zeros(end, np.int64)
    for level in reversed(lows):
        level_slots = np.arange(end - len(level), end)
        branches, end = level_slots[level != level_slots], end - len(level)
        heights[branches] = 1 + np.maximum(heights[low[branches]], heights[low[branches] + 1])
    order = np.argsort(np.concatenate(trees), kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return _Slots(np.concatenate(trees)[order], np.concatenate(nodes)[order], places[low[order]], heights[order])


def _grouped(forest: Forest, slots: _Slots) -> tuple[Array, int]:
    """Return the order in which the kernels number the trees, and the number of groups. -1 stands for no tree."""
    count, weights = len(forest.roots), forest.weights
    ungrouped = np.arange(count), 1
    first, last = np.full(len(forest.modes), forest.targets - 1), np.zeros(len(forest.modes), np.int64)
    np.minimum.at(first, weights.leaves, weights.targets)
    np.maximum.at(last, weights.leaves, weights.targets)
    roots = np.searchsorted(slots.trees, np.arange(count))
    targets = np.maximum.reduceat(last[slots.nodes], roots)
    if (np.minimum.reduceat(first[slots.nodes], roots) < targets).any():
        return ungrouped
    sizes = np.bincount(targets)
    if sizes.max() * forest.targets > 2 * count:  # the groups would be mostly padding
        return ungrouped
    order = np.full((sizes.max(), forest.targets), -1)
    for target, size in enumerate(sizes):
        order[:size, target] = np.flatnonzero(targets == target)
    return order.reshape(-1), forest.targets


def _payloads(node: Context, forest: Forest, groups: int, operation: str) -> tuple[Array, Array, Array | None]:
    """Return the 32 bits that each node has if it is a leaf, those of a leaf with no weight, and the weights' table."""
    width = forest.targets // groups
    table, rows = _weight_rows(node, forest.weights, len(forest.modes), width, operation)
    if width == 1 and table.dtype == FLOAT32:
        bits = table.reshape(-1).view(np.uint32)
        return bits[rows], bits[0], None
    # Most leaves of a random forest hold a single class, so few rows are distinct.
    whole_rows = table.view(f"V{table.strides[0]}").reshape(-1)
    _, firsts, numbers = np.unique(whole_rows, return_index=True, return_inverse=True)
    numbers = numbers.astype(np.uint32)
    return numbers[rows], numbers[0], rounded_up(table[firsts])


def _weight_rows(node: Context, weights: Weights, nodes: int, width: int, operation: str) -> tuple[Array, Array]:
    """Return a table with a row of weights for each leaf, and each node's row. Row 0 is for those that have none."""
    has_weight = np.bincount(weights.leaves, minlength=nodes) > 0
    rows, leaves = np.cumsum(has_weight) * has_weight, int(has_weight.sum())
    if leaves * width > MAX_ENTRIES:
        node.fail(f"its {leaves:,} leaves with {width:,} targets each are beyond the limit of {MAX_ENTRIES:,} weights")
    dtype = weights.values.dtype
    table = np.full((leaves + 1, width), identity(operation, dtype), dtype)
    with np.errstate(all="ignore"):
        _COMBINE[operation].at(
            table.reshape(-1), rows[weights.leaves] * width + weights.targets % width, weights.values
        )
    return table, rows


def _top_branches(roots: Array, low: Array, heights: Array) -> tuple[Array, Array, Array]:
    """Choose each tree's top, breadth first. Return the slots of its branches, their masks, and its exits' slots.

    A tree with too few branches is filled up with leaves, which act as branches that always take their low side.
    """
    trees = np.arange(len(roots))
    # The queue of the search. Taking the n-th branch from it appends its children, as items 2n + 1 and 2n + 2.
    items = np.zeros((len(roots), 1 + 2 * MOST_TOP_BRANCHES), np.int64)
    is_exit = np.zeros(items.shape, bool)
    items[:, 0], is_exit[:, 0] = roots, True
    taken: list[Array] = []
    while len(taken) < MOST_TOP_BRANCHES and (is_open := is_exit & (heights[items] > 0)).any():
        item = np.where(is_open.any(axis=1), is_open.argmax(axis=1), is_exit.argmax(axis=1))
        slots, child = items[trees, item], 2 * len(taken) + 1
        items[:, child], items[:, child + 1] = low[slots], low[slots] + (heights[slots] > 0)
        is_exit[trees, item], is_exit[:, child : child + 2] = False, True
        taken.append(item)

    # The exits under an item are `widths` consecutive ones, from number `starts`.
    widths, starts = np.ones(items.shape, np.int64), np.zeros(items.shape, np.int64)
    for number, item in reversed(list(enumerate(taken))):
        widths[trees, item] = widths[:, 2 * number + 1] + widths[:, 2 * number + 2]
    branches, masks = (np.zeros((len(roots), len(taken)), np.int64) for _ in range(2))
    for number, item in enumerate(taken):
        start, width = starts[trees, item], widths[:, 2 * number + 1]
        starts[:, 2 * number + 1], starts[:, 2 * number + 2] = start, start + width
        branches[:, number], masks[:, number] = items[trees, item], ~((1 << width) - 1 << start)
    exits = np.zeros((len(roots), len(taken) + 1), np.int64)
    exits[np.nonzero(is_exit)[0], starts[is_exit]] = items[is_exit]
    return branches, masks.astype(np.uint32), exits

"""Reduces every kind of branch to one test, `column > threshold`, on 32-bit integers.

A column is computed once for each sample, from one feature, and shared by all the branches that can use it:

    x <= t, x < t, x >= t, x > t    x's sort key; for float64, its rank among the column's thresholds
    x == t, x != t, x in a set      0 for a member of the set, and else 1

For a NaN it is the lowest or the highest integer, so a feature has two columns if its branches disagree about NaNs.
Column 0 is always the lowest integer. Leaves test that, and so never take the high side.
"""

from dataclasses import dataclass

import numpy as np

from burnish.compiler.frontend.ops.ml.forest import EQ, GT, GTE, LEAF, LEQ, LT, MEMBER, NEQ, Forest
from burnish.compiler.frontend.ops.ml.search import sort_keys
from burnish.compiler.ir.scalars import FLOAT64, INT32, Array

LOWEST, HIGHEST = -(2**31), 2**31 - 1


@dataclass(frozen=True, slots=True)
class Columns:
    """For each of some columns, the feature that it is made from, and what it holds if that is NaN."""

    features: Array
    if_missing: Array


@dataclass(frozen=True, slots=True)
class Ranks:
    """The sort keys of each ordered column's distinct thresholds are keys[bounds[n]:bounds[n + 1]]."""

    keys: Array
    bounds: Array


@dataclass(frozen=True, slots=True)
class Splits:
    """Each node's test and its two children, and the columns: column 0, the ordered ones, and those of sets."""

    columns: Array
    thresholds: Array
    low: Array
    high: Array
    ordered: Columns
    ranks: Ranks | None
    categorical: Columns
    sets: Array  # a row for each categorical column, padded with NaN

    @property
    def column_count(self) -> int:
        return 1 + len(self.ordered.features) + len(self.categorical.features)


def make_splits(forest: Forest) -> Splits:
    modes = forest.modes
    true_is_low = np.isin(modes, (LEQ, LT, EQ, MEMBER))
    missing_is_low = (forest.missing_is_true | (modes == NEQ)) == true_is_low
    sources = forest.features * 2 + missing_is_low
    columns, thresholds = np.zeros(len(modes), np.int64), np.zeros(len(modes), INT32)

    is_ordered = modes <= GT
    ordered, numbers = np.unique(sources[is_ordered], return_inverse=True)
    columns[is_ordered] = 1 + numbers
    keys, ranks = _highest_low_keys(modes[is_ordered], forest.thresholds[is_ordered]), None
    if forest.thresholds.dtype == FLOAT64:
        keys, ranks = _ranked(numbers, keys)
    thresholds[is_ordered] = keys

    is_categorical = ~is_ordered & (modes != LEAF)
    sets = _sets(forest, is_categorical)
    _, firsts, numbers = np.unique(
        np.column_stack([sources[is_categorical], sort_keys(sets)]), axis=0, return_index=True, return_inverse=True
    )
    columns[is_categorical] = 1 + len(ordered) + numbers.reshape(-1)
    return Splits(
        columns=columns,
        thresholds=thresholds,
        low=np.where(true_is_low, forest.if_true, forest.if_false),
        high=np.where(true_is_low, forest.if_false, forest.if_true),
        ordered=_columns(ordered),
        ranks=ranks,
        categorical=_columns(sources[is_categorical][firsts]),
        sets=sets[firsts],
    )


def _columns(sources: Array) -> Columns:
    return Columns((sources // 2).astype(np.uint32), np.where(sources % 2, LOWEST, HIGHEST).astype(INT32))


def _highest_low_keys(modes: Array, thresholds: Array) -> Array:
    """For each comparison, the sort key of the largest value that takes its low side."""
    # No comparison with NaN is true. The same goes for x < -inf and for x > inf.
    is_void, is_less = np.isnan(thresholds), modes <= LT
    modes = np.where(is_void, np.where(is_less, LT, GT), modes)
    thresholds = np.where(is_void, np.where(is_less, -np.inf, np.inf).astype(thresholds.dtype), thresholds)
    keys: Array = sort_keys(thresholds) - np.isin(modes, (LT, GTE))
    return keys


def _ranked(columns: Array, keys: Array) -> tuple[Array, Ranks]:
    """Replace each key by its rank among the distinct keys of its column."""
    distinct, places = np.unique(keys, return_inverse=True)
    pairs, positions = np.unique(columns << 32 | places, return_inverse=True)
    bounds = np.searchsorted(pairs >> 32, np.arange(columns.max(initial=-1) + 2))
    return positions - bounds[columns], Ranks(distinct[pairs & 0xFFFFFFFF], bounds)


def _sets(forest: Forest, is_categorical: Array) -> Array:
    """Return a row for each categorical branch, with the values that it compares its feature with."""
    modes = forest.modes[is_categorical]
    sets = np.full((len(modes), max([1, *map(len, forest.members)])), np.nan, forest.thresholds.dtype)
    sets[:, 0] = np.where(modes == MEMBER, np.nan, forest.thresholds[is_categorical])
    for row, members in zip(np.flatnonzero(modes == MEMBER), forest.members, strict=True):
        sets[row, : len(members)] = np.sort(members)
    return sets

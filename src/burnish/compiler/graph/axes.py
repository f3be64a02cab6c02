"""Splitting, merging, ordering and renaming a stage's axes. None of them changes what it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from burnish.compiler.ir.expr import Choose, Expr, IndexValue, Inside, Load, Reduce, Tensor
from burnish.compiler.ir.graph import Family, Stage
from burnish.compiler.ir.index import (
    Index,
    Quotient,
    Var,
    extents,
    flatten,
    long_division,
    nonnegative,
    product,
    stride,
)
from burnish.compiler.ir.node import Node, find, substitute, walk
from burnish.compiler.ir.sweeps import Sweep


def dense_stage(name: str, axes: tuple[Var, ...], body: Expr, family: Family) -> Stage:
    """A stage that fills a new flat tensor in the order of its axes."""
    shape = extents(axes)
    return Stage(Tensor(name, (product(shape),), body.dtype, "variable"), axes, (flatten(axes, shape),), body, family)


def reindex(stage: Stage, values: Mapping[Any, Any], axes: Sequence[Var], inner: Sequence[Var]) -> Stage:
    """Change the stage's loop variables to `axes` and `inner`. `values` gives the old ones in terms of the new."""

    def rebind(node: Node) -> Expr | None:
        return Reduce(node.operation, tuple(inner), node.body) if isinstance(node, Reduce) else None

    return replace(stage.rewrite(rebind, values), axes=tuple(axes))


def _exchange(stage: Stage, values: Mapping[Any, Any], successors: Mapping[Var, Sequence[Var]]) -> Stage:
    """Like `reindex`, but each axis's place in the loop nest is taken by its `successors`."""

    def exchanged(axes: Sequence[Var]) -> list[Var]:
        return [new for old in axes for new in successors.get(old, [old])]

    return reindex(stage, values, exchanged(stage.axes), exchanged(stage.inner_axes))


def split_axes(stage: Stage) -> Stage:
    """Split the axes that an index divides, so that it becomes affine.

    t[i // 8, i % 8] for i < 32    becomes    t[ia, ib] for ia < 4, ib < 8
    """
    while found := _divided_axis(stage):
        axis, count, size = found
        high, low = Var(count, f"{axis.name}a"), Var(size, f"{axis.name}b")
        stage = _exchange(stage, {axis: high * size + low}, {axis: (high, low)})
    return stage


def _divided_axis(stage: Stage) -> tuple[Var, Index, Index] | None:
    """Find an axis that a quotient cuts into equal parts. Return it, the number of parts and their size."""
    for quotient in find(Quotient, *stage.parts):
        for axis in stage.axes + stage.inner_axes:
            if step := stride(quotient.left, axis):
                size, misfit = long_division(quotient.right, step)
                if misfit == 0 and size != 1 and size != 0 and nonnegative(size):
                    count, rest = long_division(axis.extent, size)
                    if rest == 0 and count != 1 and nonnegative(count):
                        return axis, count, size
    return None


def merge_axes(stage: Stage) -> Stage:
    """Merge neighbouring axes that every index steps through as one.

    t[8*i + j] for i < 4, j < 8    becomes    t[i] for i < 32
    """
    while pair := _contiguous_pair(stage):
        high, low = pair
        merged = Var(high.extent * low.extent, high.name)
        stage = _exchange(stage, {high: 0, low: merged}, {high: (), low: (merged,)})
    return stage


def _contiguous_pair(stage: Stage) -> tuple[Var, Var] | None:
    indices = list(stage.index)
    for node in walk(*stage.parts):
        if isinstance(node, Load):
            indices += node.indices
        elif isinstance(node, Inside | IndexValue | Choose | Sweep):
            indices.append(node.index)
    for high, low in (*pairwise(stage.outer_axes), *pairwise(stage.inner_axes)):
        steps = ((stride(index, high), stride(index, low)) for index in indices)
        if all(coarse is not None and fine is not None and coarse == fine * low.extent for coarse, fine in steps):
            return high, low
    return None


def rename_axes(stage: Stage, others: Mapping[Node, Node] | None = None) -> Stage:
    """Name the axes by position: i0, i1, ... outside and r0, r1, ... within the reductions.

    `others` are further nodes to rename, such as tensors, or dimensions that the axes' extents depend on.
    """
    others = others or {}
    names: dict[Var, Var] = {}
    for letter, axes in (("i", stage.outer_axes), ("r", stage.inner_axes)):
        for number, axis in enumerate(axes):
            names[axis] = Var(substitute(axis.extent, others), f"{letter}{number}")
    return _exchange(stage, {**others, **names}, {old: (new,) for old, new in names.items()})

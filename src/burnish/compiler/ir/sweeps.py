"""Sweeps: expressions for a row of results that is computed in one go from a row of operands.

A reduction could state a prefix sum or a sort, but with work that is quadratic in the row's length. A sweep is always
the whole body of its stage. Its `index` is one of the stage's axes, or 0, and the other axes number the rows.
"""

from __future__ import annotations

from typing import Any

from burnish.compiler.ir.expr import Expr
from burnish.compiler.ir.index import Index, Var
from burnish.compiler.ir.node import Node, cached_property, free_in
from burnish.compiler.ir.scalars import INT64, DType

NO_PLACE = -1  # what an `Argsort` gives after its last result


class Place(Var):
    """A position in the row that a sweep reads.

    The passes never split, merge or reorder it, since it is none of the stage's axes. Its extent is an operand, so
    whatever finds or renames the dimensions of an expression reaches the row's length too.
    """

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.extent,)

    def rebuild(self, *children: Any) -> Any:
        return Place(children[0], self.name)


class Sweep(Expr):
    """Result number `index` of a row. The operands depend on `place` and on the row, but not on `index`."""

    index: Index
    place: Place

    @property
    def operands(self) -> tuple[Expr, ...]:
        raise NotImplementedError

    @property
    def children(self) -> tuple[Any, ...]:
        return self.index, self.place, *self.operands

    @cached_property
    def free(self) -> frozenset[Node]:
        used = free_in(self.index).union(*(operand.free for operand in self.operands))
        return frozenset(variable for variable in used if not isinstance(variable, Place))

    @property
    def count(self) -> Index:
        """The number of results in a row."""
        return self.index.extent if isinstance(self.index, Var) else 1


class PrefixScan(Sweep):
    """`term` at the places up to and including `index`, combined in that order by `operation`."""

    operation: str
    term: Expr

    @cached_property
    def dtype(self) -> DType:
        return self.term.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.term,)

    def rebuild(self, *children: Any) -> Any:
        return PrefixScan(children[0], children[1], self.operation, children[2])


class Argsort(Sweep):
    """The places at which `wanted` holds, by rising `key`, which is an integer. Equal keys keep their order.

    A place is passed over if `conflict` holds between it and any result before it, for which `earlier` stands. An index
    within `conflict` may depend on one of the two, but not on both.

    So a constant key leaves a filter, as in NonZero; and overlap as the conflict gives non-maximum suppression.
    """

    key: Expr
    wanted: Expr
    conflict: Expr

    @property
    def dtype(self) -> DType:
        return INT64

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.key, self.wanted, self.conflict

    @property
    def earlier(self) -> Place:
        return places(self.place.extent)[1]

    def rebuild(self, *children: Any) -> Any:
        return Argsort(*children)


def places(length: Index) -> tuple[Place, Place]:
    """Return a sweep's `place` and an argsort's `earlier`, for a row of this length."""
    return Place(length, "p"), Place(length, "q")

"""The three forms of a sequence of tensors. Whichever it has, a sequence never changes once it is made.

Listed    a Python list of tensors, if the length is known at compile time: it costs nothing during the run
Parts     the parts of one tensor, each of which is a view
Stored    any other sequence, whose elements are copied into a `Store`
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import join_branches, make_branch, while_loop
from burnish.compiler.frontend.stores import Store
from burnish.compiler.ir.expr import Tensor, op, value_of
from burnish.compiler.ir.index import Index, flatten, minimum
from burnish.compiler.ir.scalars import BOOL, DType

LONGEST_LIST = 64  # of parts that are taken one by one at compile time; more are taken in a loop


class ElementType(NamedTuple):
    """What the elements of a sequence have in common. An extent in which they may differ is None."""

    dtype: DType
    extents: tuple[Index | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if extent is None else str(extent) for extent in self.extents)}]"


def type_of(x: Tensor) -> ElementType:
    return ElementType(x.dtype, x.shape)


def common_type(node: Context, types: Iterable[ElementType]) -> ElementType:
    common, *others = types
    for other in others:
        if (other.dtype, len(other.extents)) != (common.dtype, len(common.extents)):
            cause = f"a sequence whose length or positions only the run knows holds both {common} and {other}"
            node.fail(cause, "its elements may differ only in their extents")
        pairs = zip(common.extents, other.extents, strict=True)
        common = ElementType(common.dtype, tuple(mine if mine == theirs else None for mine, theirs in pairs))
    return common


@dataclass(frozen=True)
class TensorSequence(ABC):
    length: Index

    @abstractmethod
    def at(self, node: Context, position: Index) -> Tensor:
        """Return the element at a position that is known to be in range."""

    @abstractmethod
    def types(self) -> list[ElementType]:
        """The type of each element if the sequence `is_listable`, and otherwise the one type of all."""

    @property
    def is_listable(self) -> bool:
        """Whether to take the elements one by one at compile time."""
        return False

    def items(self, node: Context) -> list[Tensor]:
        assert isinstance(self.length, int)
        return [self.at(node, position) for position in range(self.length)]


@dataclass(frozen=True)
class Listed(TensorSequence):
    tensors: tuple[Tensor, ...]

    def at(self, node: Context, position: Index) -> Tensor:
        if isinstance(position, int):
            return self.tensors[position]
        common_type(node, self.types())
        conditions = (op("eq", value_of(position), number) for number in range(len(self.tensors)))
        branches = map(partial(make_branch, node), conditions, (partial(list, [x]) for x in self.tensors))
        return join_branches(node, *branches)[0]

    def types(self) -> list[ElementType]:
        return list(map(type_of, self.tensors))

    @property
    def is_listable(self) -> bool:
        return True


def listed(tensors: Sequence[Tensor]) -> Listed:
    return Listed(len(tensors), tuple(tensors))


@dataclass(frozen=True)
class Parts(TensorSequence):
    element_type: ElementType
    part: Callable[[Context, Index], Tensor]

    def at(self, node: Context, position: Index) -> Tensor:
        return self.part(node, position)

    def types(self) -> list[ElementType]:
        return [self.element_type] * (self.length if self.is_listable and isinstance(self.length, int) else 1)

    @property
    def is_listable(self) -> bool:
        return isinstance(self.length, int) and self.length <= LONGEST_LIST


@dataclass(frozen=True)
class Stored(TensorSequence):
    element_type: ElementType
    store: Store
    first: Index  # the offset of its first row in the store's table

    def at(self, node: Context, position: Index) -> Tensor:
        def entry(column: int) -> Index:
            return node.late_size(self.store.table.tensor[self._row(position) + column])

        shape = [entry(column) if n is None else n for column, n in enumerate(self.element_type.extents, 1)]
        start = entry(0)
        return node.compute(shape, lambda i: self.store.data.tensor[start + flatten(i, shape)])

    def types(self) -> list[ElementType]:
        return [self.element_type]

    def _row(self, position: Index) -> Index:
        return self.first + position * self.store.width

    def inserted(self, node: Context, position: Index, x: Tensor) -> "Stored":
        """Appending takes no more time than copying `x`, unless other rows have been added since this one's last."""
        store, element_type = self.store, common_type(node, [self.element_type, type_of(x)])
        end = store.table.end(node)
        moved = position * minimum(end - self._row(position), 1) if position == self.length else position
        store.copy_rows(node, self.first, end, moved)
        row = end + moved * store.width
        store.push(node, x, row)
        if position != self.length:
            store.copy_rows(node, self._row(position), row + store.width, self.length - position)
        first = node.late_size(value_of(row - position * store.width))  # a symbol, or formulas would nest ever deeper
        return Stored(self.length + 1, element_type, store, first)

    def erased(self, node: Context, position: Index) -> "Stored":
        store, length = self.store, self.length - 1
        if position in (0, length):
            return replace(self, length=length, first=self._row(int(position == 0)))
        end = store.table.end(node)
        store.copy_rows(node, self.first, end, position)
        store.copy_rows(node, self._row(position + 1), end + position * store.width, length - position)
        return replace(self, length=length, first=end)


def for_each(node: Context, sequence: TensorSequence, action: Callable[[Index, Tensor], None]) -> None:
    """Call `action` for the stages that handle each position and element, in a loop unless the sequence is listable."""

    def step(position: Index, _: list[Tensor]) -> list[Tensor]:
        action(position, sequence.at(node, position))
        return []

    if sequence.is_listable:
        for position, x in enumerate(sequence.items(node)):
            action(position, x)
    else:
        while_loop(node, sequence.length, [], step)


def stored_in(node: Context, sequence: TensorSequence, store: Store, element_type: ElementType) -> Stored:
    """Return the same sequence in `store`, to which its elements are copied unless they are there."""
    if isinstance(sequence, Stored) and sequence.store is store:
        return replace(sequence, element_type=element_type)
    if sequence.length == 0:
        return Stored(0, element_type, store, 0)
    first = store.table.end(node)
    for_each(node, sequence, lambda position, x: store.push(node, x, first + position * store.width))
    return Stored(sequence.length, element_type, store, first)


def editable(node: Context, sequence: TensorSequence, *added: Tensor) -> Stored:
    """Return the same sequence in a store that the node may write, and that suits the `added` elements."""
    element_type = common_type(node, [*sequence.types(), *map(type_of, added)])
    if isinstance(sequence, Stored) and not sequence.store.is_sealed:
        return sequence
    return stored_in(node, sequence, Store(node, element_type.dtype, len(element_type.extents)), element_type)


def holding(node: Context, *indices: Index) -> Tensor:
    """Return an empty tensor that has the indices as its further extents, which loops and branches can pass on."""
    return node.new_tensor((0, *indices), BOOL)

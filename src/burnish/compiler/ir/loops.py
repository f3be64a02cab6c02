"""The loop IR: statements over the expressions of `expr`, on tensors of one dimension.

Vectors are explicit: an index that contains a `Lane` is a vector of indices, and loads and stores a vector.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

from burnish.compiler.ir.expr import Expr, Load, Tensor
from burnish.compiler.ir.index import Index, Symbol, Var, ceil_div
from burnish.compiler.ir.node import cached_property
from burnish.compiler.ir.scalars import DType
from burnish.target import CACHE_LINE_BYTES

AMX_SIDE = 16  # the rows of an AMX register, and the 32-bit words in each


class Local(Expr):
    """A variable that lives in a register."""

    name: str
    type: DType
    width: int

    @property
    def dtype(self) -> DType:
        return self.type

    @property
    def lanes(self) -> int:
        return self.width


class Across(Expr):
    """A horizontal reduction: the lanes of a vector, combined pairwise into a scalar."""

    operation: str
    vector: Expr

    @cached_property
    def dtype(self) -> DType:
        return self.vector.dtype

    @property
    def lanes(self) -> int:
        return 1

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.vector,)

    def rebuild(self, *children: Any) -> Any:
        return Across(self.operation, children[0])


class Shuffle(Expr):
    """A vector of the lanes numbered `picks` in the concatenation of two vectors, like LLVM's shufflevector."""

    first: Expr
    second: Expr
    picks: tuple[int, ...]

    @cached_property
    def dtype(self) -> DType:
        return self.first.dtype

    @property
    def children(self) -> tuple[Any, ...]:
        return self.first, self.second

    def rebuild(self, *children: Any) -> Any:
        return Shuffle(children[0], children[1], self.picks)


@dataclass(frozen=True, slots=True)
class For:
    """Run `body` for each value of `var` in [start, stop), which lies within its extent."""

    var: Var
    start: Index
    stop: Index
    body: Block


@dataclass(frozen=True, slots=True)
class Let:
    """Give `var` a value, within its range, for the rest of the block. An expression must be of type int64."""

    var: Var | Symbol
    value: Index | Expr


@dataclass(frozen=True, slots=True)
class If:
    """A branch. If the condition is a vector, it masks the lanes of `body`, and there can be no `otherwise`."""

    condition: Expr
    body: Block
    otherwise: Block = ()
    is_rare: bool = False  # if so, nothing is hoisted out of `body`


@dataclass(frozen=True, slots=True)
class Assign:
    local: Local
    value: Expr


@dataclass(frozen=True, slots=True)
class Store:
    tensor: Tensor
    offset: Index
    value: Expr


@dataclass(frozen=True, slots=True)
class Prefetch:
    """Start moving a cache line into the second-level cache. The offset may be out of bounds."""

    tensor: Tensor
    offset: Index


@dataclass(frozen=True, slots=True)
class Amx:
    """An instruction of Intel's AMX, by LLVM's name. A matrix in memory starts at `memory`, in rows `stride` apart."""

    instruction: str
    registers: tuple[int, ...] = ()
    memory: Load | None = None
    stride: int = 0


@dataclass(frozen=True, slots=True)
class Run:
    """Run all the tasks of `function` on this thread, passing it `symbols` and `workspace` as its scratch memory."""

    function: Function
    symbols: tuple[Symbol, ...]
    workspace: Tensor


Statement: TypeAlias = For | Let | If | Assign | Store | Prefetch | Amx | Run
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Function:
    """`body` runs once for each value of `task`, in any order and on any thread."""

    parameters: tuple[Tensor, ...]  # the output, then the inputs
    scratch: tuple[Tensor, ...]  # each thread has its own
    task: Var
    body: Block
    flushes: bool = False  # whether it may take subnormal numbers as zero

    @property
    def scratch_offsets(self) -> list[Index]:
        """The byte offset of each scratch tensor, aligned to a cache line, followed by the total size."""
        lines = (ceil_div(tensor.size * tensor.dtype.itemsize, CACHE_LINE_BYTES) for tensor in self.scratch)
        return [count * CACHE_LINE_BYTES for count in accumulate(lines, initial=0)]


def statements(block: Iterable[Statement]) -> Iterator[Statement]:
    """Yield every statement of the block, including the nested ones."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def operands(statement: Statement) -> tuple[Expr | Index, ...]:
    """Return the expressions and indices that a statement evaluates, not counting those of nested statements."""
    match statement:
        case For(_, start, stop):
            return start, stop
        case If(condition):
            return (condition,)
        case Let(_, value) | Assign(_, value):
            return (value,)
        case Store(_, offset, value):
            return offset, value
        case Prefetch(_, offset):
            return (offset,)
        case Amx(memory=memory):
            return () if memory is None else (memory,)
        case Run(function):
            return (function.task.extent,)

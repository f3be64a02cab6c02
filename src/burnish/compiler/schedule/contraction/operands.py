"""A contraction seen as out[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column]."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

from burnish.compiler.graph.axes import dense_stage, merge_axes
from burnish.compiler.graph.families import contraction_operands, unconverted
from burnish.compiler.ir.expr import Expr, Load, Lookup, Reduce, Tensor, cast, guard, inside, op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import (
    Index,
    Symbol,
    Var,
    ceil_div,
    extents,
    minimum,
    nominal,
    nonnegative,
    product,
    stride,
)
from burnish.compiler.ir.node import contains, find, substitute
from burnish.compiler.ir.program import STRIP
from burnish.compiler.ir.scalars import BFLOAT16, DOT_ELEMENTS, FLOAT32, INT8, INT16, INT32
from burnish.compiler.schedule.builder import LONGEST_FLOAT32_SUM
from burnish.compiler.schedule.contraction.matrix_sums import MatrixSum, find_matrix_sum

DOT_PRODUCTS = {types: name for name, types in DOT_ELEMENTS.items()}  # by the types of `a` and `b`
LONGEST_SEGMENT = 1024
LARGEST_CHUNK = 16384  # elements: a task takes whole chunks, so larger ones would leave threads idle


@dataclass(frozen=True)
class Operands:
    """A contraction's two operands, and its axes sorted into batch, M (`rows`), N (`column`) and K (`depth`)."""

    a: Expr
    b: Expr
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    column: Var
    depth: tuple[Var, ...]
    may_pack: bool
    dot: str = ""  # the instruction, if `a` and `b` are words that each hold several steps along the depth
    widens: bool = False  # whether a word of `b` has bytes for two words of `a`, which the depth's last axis numbers

    @classmethod
    @lru_cache(maxsize=1024)
    def of(cls, stage: Stage, *, has_vectors: bool = True) -> Self:
        a, b = contraction_operands(stage)
        *outer, column = stage.axes
        batch = tuple(axis for axis in outer if axis in b.free)
        rows = tuple(axis for axis in outer if axis not in batch)
        plain = cls(
            a, unconverted(b), batch, rows, column, stage.inner_axes, stage.may_pack
        )  # a narrow `b` is packed narrow
        if a.dtype not in (INT32, FLOAT32) or not has_vectors:
            return plain
        types = unconverted(a).dtype, plain.b.dtype
        if types == (INT16, INT8):
            operands = plain if plain.is_packed else replace(plain, b=cast(plain.b, INT16))
            return operands.in_words("dot_i16", widens=plain.is_packed)
        return plain.in_words(DOT_PRODUCTS[types]) if types in DOT_PRODUCTS else plain

    def in_words(self, dot: str, *, widens: bool = False) -> Self:
        """Take as many steps along K at once as fit in 32 bits, for a dot-product instruction."""
        *outer, last = self.depth
        steps = INT32.itemsize // self.b.dtype.itemsize
        if not isinstance(last.extent, int):
            return self
        word = Var(ceil_div(last.extent, steps), last.name)
        # A last word that is not full moves back, so that `a` is still one load. `b` has zeros for the repeated steps.
        moves_back = self.a.dtype == INT32 and last.extent > steps
        first = minimum(steps * word, last.extent - steps) if moves_back else steps * word

        def packed(operand: Expr, lowest: Index, start: Index = 0) -> Expr:
            bits = cast(operand, INT16, keep_bits=True) if operand.dtype == BFLOAT16 else operand
            places = [first + start + step for step in range(INT32.itemsize // operand.dtype.itemsize)]
            values = (cast(substitute(bits, {last: place}), INT32) for place in places)
            held = (inside(place - lowest, last.extent - lowest) for place in places)
            return cast(op("pack", *map(guard, held, values, [0] * len(places))), self.a.dtype, keep_bits=True)

        halves = [Var(2, "half")] if widens else []
        a = packed(unconverted(self.a), 0, 2 * halves[0] if widens else 0)
        b = packed(self.b, steps * word if moves_back else 0)
        return replace(self, a=a, b=b, depth=(*outer, word, *halves), dot=dot, widens=widens)

    @property
    def stored_depth(self) -> tuple[Var, ...]:
        """The axes of the depth along which `b` changes."""
        return self.depth[:-1] if self.widens else self.depth

    def added(self, a: Expr, b: Expr, total: Expr) -> Expr:
        """`total` plus the product of an element of `a` and one of `b`."""
        return op(self.dot or "fma", a, cast(b, a.dtype), total)

    @cached_property
    def merged_depth(self) -> tuple[Expr, tuple[Var, ...]]:
        """Return `a` and the K axes, merging those that are contiguous in `a`. In a panel all of them are."""
        merged = merge_axes(dense_stage("", (), Reduce("add", self.depth, self.a), "row")).reductions[0]
        return merged.body, merged.axes

    @cached_property
    def is_long(self) -> bool:
        """Whether the sums may have so many terms that a float32 accumulator would drift."""
        return self.a.dtype == FLOAT32 and not nonnegative(LONGEST_FLOAT32_SUM - product(extents(self.depth)))

    @property
    def longest_segment(self) -> int:
        """The most terms that may be added in float32 before they join a float64 total; or 0 for any number."""
        return LONGEST_SEGMENT if self.is_long else 0

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Nominal values of batch, M, N and K."""
        groups = (self.batch, self.rows, [self.column], self.depth)
        return tuple(max(nominal(product(extents(axes))), 1) for axes in groups)

    @cached_property
    def is_in_strips(self) -> bool:
        """Whether `b` is a constant that lies as [strip, K, 16] already, as a tied embedding does."""
        b, (depth, *others), strips = self.b, self.depth, ceil_div(self.column.extent, STRIP)
        if not isinstance(b, Load) or b.tensor.role != "constant" or others or self.may_pack:
            return False
        offset = (self.column // STRIP * depth.extent + depth) * STRIP + self.column % STRIP
        return b.indices == (offset,) and nonnegative(b.tensor.size - strips * depth.extent * STRIP)

    @cached_property
    def is_in_chunks(self) -> bool:
        """Whether each matrix of `b` is a small, dense chunk of a variable, as in the attention of a step."""
        b, (depth, *others), column = self.b, self.depth, self.column
        if not isinstance(b, Load) or b.tensor.role == "constant" or others or contains(Lookup, b) or not self.batch:
            return False
        strides = stride(b.indices[0], depth), stride(b.indices[0], column)
        is_small = isinstance(size := depth.extent * column.extent, int) and size <= LARGEST_CHUNK
        return is_small and strides in ((column.extent, 1), (1, depth.extent))

    @cached_property
    def matrix_sum(self) -> MatrixSum | None:
        return find_matrix_sum(self.b, (*self.depth, self.column))

    @cached_property
    def is_packed(self) -> bool:
        """Whether `b` can be packed at compile time, without repeating its elements."""
        if self.matrix_sum:
            return True
        count = product(extents((*self.batch, *self.stored_depth, self.column)))
        match find(Tensor, self.b):
            case [Tensor(role="constant") as tensor] if not contains((Symbol, Lookup), self.b, count):
                return self.may_pack and nonnegative(tensor.size - count)
        return False

"""The sizes of AMX's matrices, and the pieces into which a product's operands are split for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from burnish.compiler.ir.expr import Expr, cast, op
from burnish.compiler.ir.loops import AMX_SIDE
from burnish.compiler.ir.scalars import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32
from burnish.compiler.schedule.contraction.operands import Operands

TILE_ROWS = 2 * AMX_SIDE
MATRIX_WORDS = AMX_SIDE * AMX_SIDE

_PIECES = {BFLOAT16: 1, INT8: 1, UINT8: 1, FLOAT16: 2}  # that narrow weights need, where a float32 needs three
# The pieces of `a` and of `b` in each product. From one to the next only one changes, so the other stays in registers.
_PRODUCTS = ((2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0))
_HIGH_HALF = 0xFFFF0000


@dataclass(frozen=True, slots=True)
class Pieces:
    """How many matrices each operand needs for one chunk. One that comes in words already is a single piece."""

    a: int
    b: int
    steps: int  # of the operands' depth, in a chunk
    instruction: str

    @classmethod
    def of(cls, operands: Operands) -> Self:
        if operands.dot:
            return cls(1, 1, AMX_SIDE, "tdpbusd" if operands.dot == "dot_u8" else "tdpbf16ps")
        return cls(3, _PIECES.get(operands.b.dtype, 3), 2 * AMX_SIDE, "tdpbf16ps")

    @property
    def splits(self) -> bool:
        return self.a > 1

    @property
    def products(self) -> list[tuple[int, int]]:
        return [(a, b) for a, b in _PRODUCTS if a < self.a and b < self.b]

    def words(self, vectors: Sequence[Expr], count: int) -> list[Expr]:
        """A vector of words for each of `count` pieces, from a vector of words or from two of floats.

        The halves of a word are from steps that lie 16 apart, which needs no shuffle. Any order will do for a sum.
        """
        if not self.splits:
            return [cast(vectors[0], INT32, keep_bits=True)]
        low, high = (_split(cast(vector, FLOAT32), count) for vector in vectors)
        pairs = (op("or", op("shr", x, 16), op("and", y, _HIGH_HALF)) for x, y in zip(low, high, strict=True))
        return [cast(pair, INT32, keep_bits=True) for pair in pairs]


def _split(value: Expr, count: int) -> list[Expr]:
    """The bits of `count` floats whose high halves add up to `value`. An infinity's later pieces are NaN."""
    pieces = [cast(value, UINT32, keep_bits=True)]
    while len(pieces) < count:
        value = value - cast(op("and", pieces[-1], _HIGH_HALF), FLOAT32, keep_bits=True)
        pieces.append(cast(value, UINT32, keep_bits=True))
    return pieces

"""The block formats of GGUF files, as expressions that decode one element of a block.

Each format stands for `scale * (code - zero) + offset` or for `scale * codebook[code]`. The IQ formats of 1 to 3 bits
take several elements at once from a row of a grid. Their code is the grid's entry, with the sign as its fourth bit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from burnish.compiler.frontend.blocked import unpacked
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.strips import codebook_entry
from burnish.compiler.ir.expr import Expr, Operand, Tensor, cast, op, select, value_of
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.scalars import FLOAT16, FLOAT32, INT8, INT16, INT32, Array


@dataclass(frozen=True, slots=True)
class Block:
    """Reads the little-endian fields of one block, as int32 or float32."""

    node: Context
    byte: Callable[[Index], Expr]  # by its offset in the block
    grids: Callable[[str], Tensor]  # the constants of `grid_rows`

    def integer(self, offset: Index, size: int = 1) -> Expr:
        low = cast(self.byte(offset), INT32)
        return low if size == 1 else _joined(low, self.integer(offset + 1, size - 1), 8)

    def half(self, offset: Index) -> Expr:
        return _as_half(self.integer(offset, 2))

    def field(self, offset: Index, bits: int, j: Index, width: int = 1) -> Expr:
        """Field `j` of an array in which each `width` bytes give all their lowest fields first, and then the next."""
        fields = 8 // bits
        return _bits(self.integer(offset + j // (width * fields) * width + j % width), j // width % fields * bits, bits)

    def grid(self, name: str, row: Expr, j: Index, is_negative: Expr) -> Expr:
        """The code of element `j`, from its row of one of the IQ grids."""
        rows, width = self.grids(name), _grid(name)[0]
        return _joined(_bits(rows[self.node.lookup(row, rows.shape[0])], j % width * 3, 3), is_negative, 3)


class Parts(NamedTuple):
    code: Expr  # int32, from 0
    scale: Expr
    offset: Operand = 0


class Format(NamedTuple):
    elements: int  # in a block
    size: int  # of a block, in bytes
    group: int  # so many elements in a row share their scale and offset
    decode: Callable[[Block, Index], Parts]
    zero: int = 0
    codebook: Callable[[], Sequence[float]] = tuple


def _bits(word: Expr, first: Index, count: int) -> Expr:
    return op("and", op("shr", word, cast(value_of(first), INT32)), 2**count - 1)


def _joined(low: Expr, high: Operand, low_bits: int) -> Expr:
    return op("or", low, op("shl", high, low_bits))


def _as_half(bits: Expr) -> Expr:
    return cast(cast(cast(bits, INT16), FLOAT16, keep_bits=True), FLOAT32)


def _as_float(bits: Expr) -> Expr:
    return cast(bits, FLOAT32, keep_bits=True)


def _times(scale: Expr, factor: Expr) -> Expr:
    return scale * cast(factor, FLOAT32)


# The codebooks come from the onnx package. Its evaluator is slow to import, so that waits until one is needed.


def _grid(name: str) -> tuple[int, tuple[int, ...], int, str]:
    from onnx.reference.ops._gguf_codebooks import CODEBOOKS

    return CODEBOOKS[f"{name}_grid"]


def grid_rows(name: str) -> Array:
    """Each row of a grid as one word with 3 bits for an entry, so that its elements share one lookup."""
    width, _, bits, digits = _grid(name)
    entries = unpacked(np.frombuffer(bytes.fromhex(digits), np.uint8), bits).reshape(-1, width)
    return np.asarray(entries @ 8 ** np.arange(width), np.int32)


def _grid_values(name: str) -> Any:
    return np.resize(np.array(_grid(name)[1], np.float32), 8)


def _signed_grid(name: str) -> list[float]:
    return [*_grid_values(name), *-_grid_values(name)]


def _shifted_grid() -> list[float]:
    return [*_grid_values("iq1s") + 1 / 8, *_grid_values("iq1s") - 1 / 8]


def _nonlinear() -> list[float]:
    from onnx.reference.ops.op_dequantize_packed import _IQ4

    return list(_IQ4)


def _doubled_float4() -> list[float]:
    """Adding zero takes the sign off -0."""
    return list(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2 + 0)


# Formats with one scale in a block


def _plain(b: Block, j: Index, *, bits: int, width: int = 1) -> Parts:
    return Parts(b.field(2, bits, j, width), b.half(0))


def _q4_1(b: Block, j: Index) -> Parts:
    return Parts(b.field(4, 4, j, 16), b.half(0), b.half(2))


def _q5_0(b: Block, j: Index) -> Parts:
    return Parts(_joined(b.field(6, 4, j, 16), b.field(2, 1, j), 4), b.half(0))


def _q5_1(b: Block, j: Index) -> Parts:
    return Parts(_joined(b.field(8, 4, j, 16), b.field(4, 1, j), 4), b.half(0), b.half(2))


def _q8(b: Block, j: Index, *, first: int) -> Parts:
    return Parts(op("xor", b.integer(first + j), 128), b.half(0))


def _q8_k(b: Block, j: Index) -> Parts:
    return Parts(op("xor", b.integer(4 + j), 128), _as_float(b.integer(0, 4)))


def _tq1_0(b: Block, j: Index) -> Parts:
    """A byte is a fraction with five digits in base 3, or four in the last bytes. Multiplying brings one to the top."""
    place = cast(value_of(j), INT32)

    def by_part(first: Expr, second: Expr, third: Expr) -> Expr:
        return select(place < 160, first, select(place < 240, second, third))

    byte = by_part(b.integer(j % 32), b.integer(32 + j % 16), b.integer(48 + j % 4))
    digit = by_part(_bits(place, 5, 3), _bits(place - 160, 4, 3), _bits(place, 2, 2))
    power = cast(codebook_entry([3**n for n in range(8)], digit), INT32)
    return Parts(op("shr", op("and", byte * power, 255) * 3, 8), b.half(52))


def _tq2_0(b: Block, j: Index) -> Parts:
    return Parts(b.field(0, 2, j, 32), b.half(64))


def _mxfp4(b: Block, j: Index) -> Parts:
    """The scale is 2 ** (exponent - 128), whose two smallest values are subnormal."""
    exponent = b.integer(0)
    bits = select(exponent < 2, op("shl", exponent + 1, 21), op("shl", exponent - 1, 23))
    return Parts(b.field(1, 4, j, 16), _as_float(bits))


# Formats with a scale for each group


def _nvfp4(b: Block, j: Index) -> Parts:
    """The scale is half of an unsigned float8 E4M3, whose bits in a float16 stand for 1/256 of it. NaN counts as 0."""
    byte = b.integer(j // 16)
    scale = select(op("eq", byte, 127), 0, _as_half(op("shl", _bits(byte, 0, 7), 7)) * 128)
    return Parts(b.field(4, 4, j, 8), scale)


def _q2_k(b: Block, j: Index) -> Parts:
    scale, minimum = (_times(b.half(80 + 2 * n), _bits(b.integer(j // 16), 4 * n, 4)) for n in range(2))
    return Parts(b.field(16, 2, j, 32), scale, -minimum)


def _q3_k(b: Block, j: Index) -> Parts:
    factor = _joined(b.field(96, 4, j // 16, 8), b.field(104, 2, j // 16, 4), 4) - 32
    return Parts(_joined(b.field(32, 2, j, 32), b.field(0, 1, j, 32), 2), _times(b.half(108), factor))


def _with_six_bit_scales(b: Block, j: Index, code: Expr) -> Parts:
    """The factors of the last four groups have their two upper bits above those of the first four."""

    def part(n: int) -> Expr:
        own, shared = b.integer(4 + 4 * n + j // 32 % 4), b.integer(12 + j // 32 % 4)
        late = _joined(_bits(shared, 4 * n, 4), _bits(own, 6, 2), 4)
        return _times(b.half(2 * n), select(value_of(j) < 128, _bits(own, 0, 6), late))

    return Parts(code, part(0), -part(1))


def _q4_k(b: Block, j: Index) -> Parts:
    return _with_six_bit_scales(b, j, b.field(16, 4, j, 32))


def _q5_k(b: Block, j: Index) -> Parts:
    return _with_six_bit_scales(b, j, _joined(b.field(48, 4, j, 32), b.field(16, 1, j, 32), 4))


def _q6_k(b: Block, j: Index) -> Parts:
    code = _joined(b.field(0, 4, j, 64), b.field(128, 2, j, 32), 4)
    return Parts(code, _times(b.half(208), cast(b.integer(192 + j // 16), INT8)))


def _iq4_xs(b: Block, j: Index) -> Parts:
    factor = _joined(b.field(4, 4, j // 32), b.field(2, 2, j // 32), 4) - 32
    return Parts(b.field(8, 4, j, 16), _times(b.half(0), factor))


# Formats with a grid


def _sign_with_parity(signs: Expr, j: Index) -> Expr:
    """Seven signs are stored, and the eighth makes the number of negative elements even."""
    parity = signs
    for shift in (4, 2, 1):
        parity = op("xor", parity, op("shr", parity, shift))
    return _bits(_joined(signs, parity, 7), j % 8, 1)


def _odd_multiple(scale: Expr, factor: Expr) -> Expr:
    return _times(scale, factor * 2 + 1)


def _with_sign_word(b: Block, j: Index, name: str, row: Expr, word: Expr, unit: float) -> Parts:
    """One word has the signs of 32 elements, and their scale in its top four bits."""
    code = b.grid(name, row, j, _sign_with_parity(_bits(word, j // 8 % 4 * 7, 7), j))
    return Parts(code, _odd_multiple(b.half(0), _bits(word, 28, 4)) * unit)


def _iq2_xxs(b: Block, j: Index) -> Parts:
    first = 2 + j // 32 * 8
    return _with_sign_word(b, j, "iq2xxs", b.integer(first + j // 8 % 4), b.integer(first + 4, 4), 1 / 8)


def _iq3_xxs(b: Block, j: Index) -> Parts:
    return _with_sign_word(b, j, "iq3xxs", b.integer(2 + j // 4), b.integer(66 + j // 32 * 4, 4), 1 / 4)


def _iq2_xs(b: Block, j: Index) -> Parts:
    word = b.integer(2 + j // 8 * 2, 2)
    code = b.grid("iq2xs", _bits(word, 0, 9), j, _sign_with_parity(_bits(word, 9, 7), j))
    return Parts(code, _odd_multiple(b.half(0), b.field(66, 4, j // 16)) / 8)


def _iq2_s(b: Block, j: Index) -> Parts:
    code = b.grid("iq2s", _joined(b.integer(2 + j // 8), b.field(66, 2, j // 8), 8), j, b.field(34, 1, j))
    return Parts(code, _odd_multiple(b.half(0), b.field(74, 4, j // 16)) / 8)


def _iq3_s(b: Block, j: Index) -> Parts:
    code = b.grid("iq3s", _joined(b.integer(2 + j // 4), b.field(66, 1, j // 4), 8), j, b.field(74, 1, j))
    return Parts(code, _odd_multiple(b.half(0), b.field(106, 4, j // 32)))


def _iq1_s(b: Block, j: Index) -> Parts:
    word = b.integer(34 + j // 32 * 2, 2)
    row = _joined(b.integer(2 + j // 8), _bits(word, j // 8 % 4 * 3, 3), 8)
    return Parts(b.grid("iq1s", row, j, _bits(word, 15, 1)), _odd_multiple(b.half(0), _bits(word, 12, 3)))


def _iq1_m(b: Block, j: Index) -> Parts:
    """The block's float16 scale is spread over the top four bits of the four words that hold the groups' factors."""
    high, scale = b.field(32, 4, j // 8), _bits(b.integer(49), 4, 4)
    for n in range(1, 4):
        scale = _joined(scale, _bits(b.integer(49 + 2 * n), 4, 4), 4 * n)
    code = b.grid("iq1s", _joined(b.integer(j // 8), _bits(high, 0, 3), 8), j, _bits(high, 3, 1))
    return Parts(code, _odd_multiple(_as_half(scale), _bits(b.integer(48 + j // 64 * 2, 2), j // 16 % 4 * 3, 3)))


FORMATS = {
    "gguf:q1_0": Format(128, 18, 128, partial(_plain, bits=1), codebook=lambda: (-1, 1, 0, 0)),
    "gguf:q2_0": Format(64, 18, 64, partial(_plain, bits=2), zero=1),
    "gguf:q4_0": Format(32, 18, 32, partial(_plain, bits=4, width=16), zero=8),
    "gguf:q4_1": Format(32, 20, 32, _q4_1),
    "gguf:q5_0": Format(32, 22, 32, _q5_0, zero=16),
    "gguf:q5_1": Format(32, 24, 32, _q5_1),
    "gguf:q8_0": Format(32, 34, 32, partial(_q8, first=2), zero=128),
    "gguf:q8_1": Format(32, 36, 32, partial(_q8, first=4), zero=128),
    "gguf:q2_k": Format(256, 84, 16, _q2_k),
    "gguf:q3_k": Format(256, 110, 16, _q3_k, zero=4),
    "gguf:q4_k": Format(256, 144, 32, _q4_k),
    "gguf:q5_k": Format(256, 176, 32, _q5_k),
    "gguf:q6_k": Format(256, 210, 16, _q6_k, zero=32),
    "gguf:q8_k": Format(256, 292, 256, _q8_k, zero=128),
    "gguf:tq1_0": Format(256, 54, 256, _tq1_0, zero=1),
    "gguf:tq2_0": Format(256, 66, 256, _tq2_0, zero=1),
    "gguf:mxfp4": Format(32, 17, 32, _mxfp4, codebook=_doubled_float4),
    "gguf:nvfp4": Format(64, 36, 16, _nvfp4, codebook=_doubled_float4),
    "gguf:iq4_nl": Format(32, 18, 32, partial(_plain, bits=4, width=16), codebook=_nonlinear),
    "gguf:iq4_xs": Format(256, 136, 32, _iq4_xs, codebook=_nonlinear),
    "gguf:iq3_xxs": Format(256, 98, 32, _iq3_xxs, codebook=partial(_signed_grid, "iq3xxs")),
    "gguf:iq3_s": Format(256, 110, 32, _iq3_s, codebook=partial(_signed_grid, "iq3s")),
    "gguf:iq2_xxs": Format(256, 66, 32, _iq2_xxs, codebook=partial(_signed_grid, "iq2xxs")),
    "gguf:iq2_xs": Format(256, 74, 16, _iq2_xs, codebook=partial(_signed_grid, "iq2xs")),
    "gguf:iq2_s": Format(256, 82, 16, _iq2_s, codebook=partial(_signed_grid, "iq2s")),
    "gguf:iq1_s": Format(256, 50, 32, _iq1_s, codebook=_shifted_grid),
    "gguf:iq1_m": Format(256, 56, 16, _iq1_m, codebook=_shifted_grid),
}

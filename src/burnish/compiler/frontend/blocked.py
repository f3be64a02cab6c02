"""Weights that are quantised in blocks along the depth of a product, and how a library stores them.

They are stored in strips of 16 columns, whatever the target, so that a vector holds neighbouring columns. Each column
has one 32-bit word for a few steps along the depth. Its fields are ordered so that a shift and a mask give the bytes
that a dot-product instruction takes. With 4 bits, the bytes of word w are:

    step 8w + 4 | step 8w      step 8w + 5 | step 8w + 1      step 8w + 6 | step 8w + 2      step 8w + 7 | step 8w + 3
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from burnish.compiler.ir.expr import Expr, Tensor
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.program import STRIP
from burnish.compiler.ir.scalars import BFLOAT16, FLOAT16, FLOAT32, Array

RUN = 32  # steps along the depth that a kernel takes at a time, unless the blocks are shorter
SHORTEST_BLOCK = 16


@dataclass(frozen=True)
class BlockedWeights:
    """weight[column, k] = (codes[column, k] - zeros[column, k // block]) * scales[column, k // block]"""

    codes: Array  # uint8, below 2**bits
    bits: int  # 2, 4 or 8
    block: int  # a multiple of SHORTEST_BLOCK
    scales: Array
    zeros: Array | int
    codebook: tuple[float, ...] = ()  # if given, what each code stands for, in place of its difference from the zero


@dataclass(frozen=True)
class PackedStrips:
    """Weights in a block format of their own, which keep its bytes, as [strip, byte, column]."""

    columns: int
    depth: int  # a multiple of RUN
    weight: Callable[[Index, Index], Expr]  # decodes the one of a column and a step


# How a matrix of floats was made, for each axis that may be a product's depth. The weights are unpacked only on demand.
Blocked: TypeAlias = dict[int, Callable[[], BlockedWeights | PackedStrips]]


@dataclass(frozen=True)
class Strips:
    """Blocked weights as flat constants: codes as [strip, word, column], and the others as [strip, block, column]."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | int
    bits: int
    block: int
    columns: int
    depth: int  # padded to whole runs
    codebook: tuple[float, ...]

    @staticmethod
    def of(weights: BlockedWeights, constant: Callable[[Array], Tensor]) -> "Strips":
        (columns, depth), fields = weights.codes.shape, 8 // weights.bits
        depth += -depth % _run(weights.block)
        codes = _padded(weights.codes, depth).reshape(columns, -1, fields, 4).view("<u4")[..., 0]
        words = codes[..., 0].copy()
        for field in range(1, fields):
            words |= codes[..., field] << field * weights.bits
        zeros = weights.zeros
        if not isinstance(zeros, int) and zeros.dtype.kind == "u" and (zeros == zeros.flat[0]).all():
            zeros = int(zeros.flat[0])
        return Strips(
            codes=constant(in_strips(words.view(np.int32))),
            scales=constant(in_strips(narrowest(weights.scales))),
            zeros=zeros if isinstance(zeros, int) else constant(in_strips(zeros)),
            bits=weights.bits,
            block=weights.block,
            columns=columns,
            depth=depth,
            codebook=weights.codebook,
        )

    @property
    def run(self) -> int:
        return _run(self.block)

    @property
    def word_steps(self) -> int:
        return 32 // self.bits


def narrowest(values: Array) -> Array:
    """Store floats in 16 bits if that changes none. It is so for scales of 4-bit weights from a 16-bit checkpoint."""
    if values.dtype != FLOAT32:
        return values
    with np.errstate(over="ignore"):
        halves = (values.astype(dtype) for dtype in (BFLOAT16, FLOAT16))
        return next((half for half in halves if np.array_equal(half.astype(FLOAT32), values)), values)


def _run(block: int) -> int:
    return RUN if block % RUN == 0 else SHORTEST_BLOCK


def _padded(matrix: Array, width: int) -> Array:
    missing = width - matrix.shape[1]
    return np.ascontiguousarray(np.pad(matrix, [(0, 0), (0, missing)]) if missing else matrix)


def in_strips(by_column: Array) -> Array:
    """Rearrange [column, element] into [strip, element, column], and flatten that."""
    whole = np.pad(by_column, [(0, -len(by_column) % STRIP), (0, 0)])
    return whole.reshape(-1, STRIP, whole.shape[1]).swapaxes(1, 2).flatten()


def unpacked(packed: Array, bits: int) -> Array:
    """Split each byte along the last axis into fields of so many bits, the lowest first."""
    fields = 8 // bits
    if fields == 1:
        return packed
    codes = np.empty((*packed.shape, fields), np.uint8)
    for field in range(fields):
        codes[..., field] = packed >> field * bits & 2**bits - 1
    return codes.reshape(*packed.shape[:-1], -1)

"""Exact products of bytes on an x86 CPU without VNNI, by an instruction that may saturate.

`vpmaddubsw` adds two neighbouring products in 16 bits. That takes a third fewer instructions than widening the operands
first, and the weights stay bytes. It can overflow only where two large weights of one sign meet two large inputs, which
in a trained model is rare. So a microkernel tests each run of steps first:

    for run of steps:
        if (the largest input of the tile's rows) . (the largest risky weights of the panel) saturates in any pair:
            multiply the first of each pair of inputs, and then the second
        else:
            multiply both at once
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.compiler.ir.expr import Expr, Load, combined, op
from burnish.compiler.ir.index import nominal, stride
from burnish.compiler.ir.loops import Across
from burnish.compiler.ir.node import find
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.scalars import INT8, INT16, INT32, Array
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.contraction.packing import Packing
from burnish.target import Target

FIRST_OF_PAIRS = 0x00FF00FF  # of a word's four bytes
SHORTEST_RUN = 4  # words, which fill the narrowest vector
LARGEST_SAFE_PAIR = 128  # the magnitude of a sum of two weights, whose product with 255 still fits in 16 bits


def is_needed(operands: Operands, target: Target) -> bool:
    """Whether the operands are bytes, and `vpmaddubsw` is the target's best instruction for those."""
    has_instruction = ("avx512bw" if target.vector_bytes == 64 else "avx2") in target.features
    return operands.dot == "dot_u8" and has_instruction and not target.multiplies_bytes


def can_test(operands: Operands) -> bool:
    """The weights must be known, and a run of each row must be one load."""
    a, (*_, last) = operands.merged_depth
    is_contiguous = all(stride(load.indices[0], last) == INT32.itemsize for load in find(Load, a))
    return operands.is_packed and is_contiguous and isinstance(last.extent, int) and last.extent >= SHORTEST_RUN


def run_length(operands: Operands, lanes: int) -> int:
    """The words that one test covers: those of the widest vector that a row fills."""
    words = nominal(operands.merged_depth[1][-1].extent)
    return min(lanes, 1 << (words.bit_length() - 1))


def may_saturate(rows: Sequence[Expr], risky_weights: Expr) -> Expr:
    """Each operand is a vector with a run of words."""
    return Across("or", ~op("eq", op("saturated_pairs", combined("larger_bytes", rows), risky_weights), 0))


@dataclass(frozen=True, slots=True)
class RiskyWeights(Recipe):
    """For each panel and step, the largest magnitude of a weight whose pair is not safe, or 0.

    It is negated, since 128 fits a signed byte only so.
    """

    packing: Packing
    width: int  # of a panel

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, _, words, _ = self.packing.shape
        return *batch, -(-nominal(self.packing.column.extent) // self.width), words

    def apply(self, weights: Array) -> Array:
        *_, panels, words = self.shape
        matrices = np.ascontiguousarray(self.packing.unpacked(weights))
        pairs = matrices.view(INT16).reshape(-1, words, matrices.shape[-1], 2)
        is_risky = np.abs((pairs << 8 >> 8) + (pairs >> 8)) > LARGEST_SAFE_PAIR
        batch, word, column, half = places = np.unravel_index(np.flatnonzero(is_risky), pairs.shape)
        largest = np.zeros((len(pairs), panels, words, 2, 2), INT8)
        np.minimum.at(largest, (batch, column // self.width, word, half), -np.abs(pairs[places][:, None].view(INT8)))
        return largest.reshape(-1).view(INT32).reshape(self.shape)

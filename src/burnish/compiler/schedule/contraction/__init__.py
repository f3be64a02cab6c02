"""Contractions: matrix products and convolutions, as y[batch, M, N] = sum over K of a[batch, M, K] * b[batch, K, N].

M counts the rows, N the columns and K the depth. A microkernel sums a register tile of `rows` x `vectors` over a
segment of the depth, which is usually all of it. It reads `a` where it lies, one scalar at a time, so any strides will
do and a convolution needs no im2col. It reads `b` from panels that are as wide as the tile. A constant is packed into
panels at compile time, and anything else by each task.

    for batch, for group of rows, for some panels, for block of the group's rows:    one task (blocking.py)
        for segment of the depth:                                                    (segments.py)
            for panel, for tile in the block:                                        (lowering.py)
                for k in the segment: tile += a[rows, k] * panel[k]                  (microkernel.py)
                add the tile to its totals; after the last segment, store its epilogue

A few rows that meet many small matrices have loops of their own (streaming.py).
"""

from burnish.compiler.schedule.contraction.decisions import ContractionSchedule, decide
from burnish.compiler.schedule.contraction.lowering import lower

__all__ = ["ContractionSchedule", "decide", "lower"]

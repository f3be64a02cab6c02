"""Constant tables, and binary search in them over integer keys that sort as the numbers that they stand for."""

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.ir.expr import Expr, Tensor, cast, op, select
from burnish.compiler.ir.scalars import INT64, Array, DType, highest

LONGEST_ROUNDED = 1 << 14


def key_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def sort_keys(values: Array) -> Array:
    """Map floats to integers in the same order. Both zeros become 0, and neighbouring floats differ by 1.

    All NaNs become the highest integer. Integers stay as they are.
    """
    if values.dtype.kind != "f":
        return values
    dtype = key_type(values.dtype)
    magnitudes = np.abs(values).view(dtype)
    return np.where(np.isnan(values), dtype.type(highest(dtype)), np.where(values < 0, -magnitudes, magnitudes))


def sort_key(value: Expr) -> Expr:
    """The same as `sort_keys`, at run time."""
    if value.dtype.kind != "f":
        return value
    dtype = key_type(value.dtype)
    bits = cast(value, dtype, keep_bits=True)
    key = select(bits < 0, -(bits & highest(dtype)), bits)
    return select(op("eq", value, value), key, highest(dtype))


def first_not_below(node: Context, table: Tensor, key: Expr, start: Expr, end: Expr, longest: int) -> Expr:
    """Find the first position in the sorted run table[start:end] whose entry is at least `key`, or else `end`.

    The run has from 1 to `longest` entries. The search takes the same steps for every key, so that it vectorises.
    """
    position, end = cast(start, INT64), cast(end, INT64)
    for bit in reversed(range(longest.bit_length())):
        probe = op("min", position + (1 << bit), end)
        position = select(table[node.lookup(probe - 1, table.size)] < key, probe, position)
    return position


def rounded_up(table: Array) -> Array:
    """Repeat a short table's last row until its length is a power of two.

    Bagging and isolation forests are exported with a node for each tree, and this lets those share their kernels.
    """
    if not 0 < len(table) <= LONGEST_ROUNDED:
        return table
    return table.take(np.arange(1 << (len(table) - 1).bit_length()), axis=0, mode="clip")

"""Keeps weights as narrow as the model stores them, where their reader can decode them as it goes.

Folding would turn float16 or quantised weights into float32, and store a tied table a second time.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from burnish.compiler.frontend.blocked import RUN, SHORTEST_BLOCK, BlockedWeights
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.strips import strips_of, weight
from burnish.compiler.ir.expr import Cast, Expr, Load, Tensor, cast
from burnish.compiler.ir.graph import axes_for
from burnish.compiler.ir.index import Shape, flatten, is_affine, nominal, unflatten
from burnish.compiler.ir.node import Node, find, rewrite
from burnish.compiler.ir.scalars import HALVES, Array

FEWEST_BLOCKED_WEIGHTS = 1 << 14  # fewer take little room as floats, and are faster so


def operand_of(node: Context, weights: Tensor) -> Callable[[Shape], Expr]:
    """The elements of a product's weights. They come from the stored constant if they only widen or rearrange it."""
    tables = node.builder.tables

    def from_table(load: Node) -> Expr | None:
        return tables[load.tensor](load.indices) if isinstance(load, Load) and load.tensor in tables else None

    def element(index: Shape) -> Expr:
        return rewrite(node.builder.constants.unfolded(weights, index), from_table)

    sample = element(axes_for(weights.shape)[1])
    load = sample.operand if isinstance(sample, Cast) and sample.operand.dtype in HALVES else sample
    if isinstance(load, Load) and (load is not sample or load.tensor in tables) and all(map(is_affine, load.indices)):
        return element
    return weights.__getitem__


def table_of(node: Context, table: Tensor, axis: int) -> Callable[[Shape], Expr]:
    """The elements of a table that is gathered from along `axis`. They are decoded after the lookup."""
    if table.rank == 2 and (strips := strips_of(node, table, 1 - axis)):
        return lambda index: cast(weight(strips, index[axis], index[1 - axis]), table.dtype)
    constants, tables, (_, i) = node.builder.constants, node.builder.tables, axes_for(table.shape)
    if table not in constants:
        return table.__getitem__
    sample = constants.unfolded(table, i)
    sources = find(Tensor, sample)
    if sum(map(_bytes, sources)) < _bytes(table):
        tables.update({source: source.__getitem__ for source in sources if source not in tables})
        return lambda index: constants.unfolded(table, index)
    tables[table] = table.__getitem__
    if isinstance(sample, Load) and sample.tensor.size == table.size:
        # A head may have the constant of which the table is a view. Rows suit both readers, so the table is stored.
        source, place = sample.tensor, sample.indices
        if len(place) == len(i) and set(place) == set(i):
            tables.setdefault(source, lambda index: table[tuple(index[place.index(axis)] for axis in i)])
        elif flatten(place, source.shape) == flatten(i, table.shape):
            tables.setdefault(source, lambda index: table[unflatten(flatten(index, source.shape), table.shape)])
    return table.__getitem__


def _bytes(tensor: Tensor) -> int:
    return nominal(tensor.size) * tensor.dtype.itemsize


def note_dequantised(node: Context, result: Tensor, x: Tensor, zero: Tensor | None, scale: Tensor, bits: int) -> None:
    """Note that DequantizeLinear made `result` from 8-bit weights, of which so many `bits` are used."""
    constants, block = node.builder.constants, node.attribute("block_size", 0)
    is_known = all(each in constants for each in (x, zero, scale) if each)
    if not is_known or x.rank != 2 or x.dtype.itemsize != 1 or nominal(x.size) < FEWEST_BLOCKED_WEIGHTS:
        return
    if block % SHORTEST_BLOCK != 0:
        return
    axis = node.axis(node.attribute("axis", 1), 2) if block or scale.size != 1 else None
    shift = 2 ** (bits - 1) if x.dtype.kind == "i" else 0

    def weights(depth_axis: int) -> BlockedWeights:
        codes = np.moveaxis(constants[x], depth_axis, 1)

        def by_block(parameter: Tensor) -> Array:
            value = constants[parameter]
            return (
                np.moveaxis(value, depth_axis, 1) if block else np.broadcast_to(value.reshape(-1, 1), (len(codes), 1))
            )

        zeros = shift if zero is None else by_block(zero).view(np.uint8) + np.uint8(shift)
        length = block or -(-codes.shape[1] // RUN) * RUN
        return BlockedWeights(codes.view(np.uint8) + np.uint8(shift), bits, length, by_block(scale), zeros)

    depth_axes = (0, 1) if axis is None else (axis if block else 1 - axis,)
    node.builder.blocked[result] = {each: partial(weights, each) for each in depth_axes}

"""The com.microsoft operators on weights of 2, 4 or 8 bits that are quantised in blocks."""

from typing import Any

import numpy as np

from burnish.compiler.frontend.blocked import SHORTEST_BLOCK, BlockedWeights, Strips, unpacked
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops import strips
from burnish.compiler.frontend.ops.arguments import choice, fixed, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.contrib.declarations import contrib
from burnish.compiler.frontend.ops.contrib.elementwise import with_bias
from burnish.compiler.frontend.ops.integers import in_bytes
from burnish.compiler.frontend.ops.products import matmul
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.ir.expr import Expr, Tensor, cast, select
from burnish.compiler.ir.index import Index, Shape, flatten
from burnish.compiler.ir.scalars import FLOAT32, FOUR_BIT, INT64, UINT8, Array

_INT8_ACTIVATIONS = 4  # the accuracy level that allows them

# What each code of bitsandbytes' two types stands for: a sign with 2 bits of exponent and 1 of fraction, over 12; and
# the quantiles of a normal distribution from the QLoRA paper.
_FP4 = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _value(node: Context, tensor: Tensor, what: str, *shape: int) -> Array:
    """The value of an input that must be a constant with the elements of `shape`. Older files have them flat."""
    if tensor not in node.builder.constants:
        node.fail(f"its {what} must be a constant", fix="store the weights in the model")
    if tensor.size != np.prod(shape):
        node.fail(f"its {what} must have shape {list(shape)}, not {list(tensor.shape)}")
    return node.builder.constants[tensor].reshape(shape)


def _block_size(node: Context) -> int:
    block = positive(node, "block_size")
    if block < SHORTEST_BLOCK or block & (block - 1):
        node.fail(f"its block_size must be a power of two from {SHORTEST_BLOCK} on, not {block}")
    return block


def _activations(node: Context, a: Tensor, depth: int) -> Tensor:
    require_rank(node, a, "input", 1)
    require_shape(node, a, "input", (*a.shape[:-1], depth))
    return converted(node, a, FLOAT32)


@contrib(
    "MatMulNBits",
    "A:F B:u scales:F zero_points:Z? g_idx:i? bias:F?",
    K=int,
    N=int,
    bits=4,
    block_size=int,
    accuracy_level=0,
    weight_prepacked=0,
)
def low_bit_matmul(node: Context, x: Tensor, b: Tensor, scales: Tensor, *optional: Any) -> Tensor:
    zeros, groups, bias = optional
    depth, columns, block = positive(node, "K"), positive(node, "N"), _block_size(node)
    bits, level = choice(node, "bits", (2, 4, 8)), choice(node, "accuracy_level", range(5))
    choice(node, "weight_prepacked", (0,))
    a, blocks = _activations(node, x, depth), -(-depth // block)
    if b.size == 0:  # a projection that is left out
        result = filled(node, (*a.shape[:-1], columns), 0, FLOAT32)
    else:
        codes = unpacked(_value(node, b, "B", columns, blocks * block * bits // 8), bits)[:, :depth]
        points: Array | int = 2 ** (bits - 1)
        if zeros is not None and zeros.dtype == UINT8:
            points = unpacked(_value(node, zeros, "zero_points", columns, -(-blocks * bits // 8)), bits)[:, :blocks]
        elif zeros is not None:
            points = _value(node, zeros, "zero_points", columns, blocks)
        weights = BlockedWeights(codes, bits, block, _value(node, scales, "scales", columns, blocks), points)
        if groups is not None:
            a, weights = _regrouped(node, a, weights, groups)
        product = strips.integer_product if level == _INT8_ACTIVATIONS else strips.float_product
        result = product(node, a, Strips.of(weights, node.builder.constant))
    return converted(node, with_bias(node, result, bias and converted(node, bias, FLOAT32)), x.dtype)


def _regrouped(node: Context, a: Tensor, weights: BlockedWeights, groups: Tensor) -> tuple[Tensor, BlockedWeights]:
    """Sort the depth by block, as `groups` assigns it in a model that GPTQ has quantised out of order."""
    depth, (count,) = weights.codes.shape[1], fixed(node, [groups.size], "length of g_idx")
    blocks = _value(node, groups, "g_idx", max(count, depth))[:depth]
    order = np.argsort(blocks, kind="stable")
    if not np.array_equal(blocks[order], np.arange(depth) // weights.block):
        node.fail(f"its g_idx must give each block {weights.block} steps, but for the last")
    places = node.builder.constant(order)
    moved = node.compute(a.shape, lambda i: a[(*i[:-1], node.lookup(places[i[-1]], depth))])
    return moved, BlockedWeights(weights.codes[:, order], weights.bits, weights.block, weights.scales, weights.zeros)


@contrib("MatMulBnb4", "A:F B:u absmax:F", K=int, N=int, block_size=int, quant_type=int, training_mode=0, transB=1)
def bitsandbytes_matmul(node: Context, x: Tensor, b: Tensor, largest: Tensor) -> Tensor:
    """The blocks run through all of the [N, K] weights, and a byte has its first code in its upper half."""
    depth, columns, block = positive(node, "K"), positive(node, "N"), _block_size(node)
    codebook, count = (_FP4, _NF4)[choice(node, "quant_type", (0, 1))], depth * columns
    codes = unpacked(_value(node, b, "B", -(-count // 2), 1), 4)[:, ::-1].reshape(-1)[:count].reshape(columns, depth)
    scales, is_transposed = _value(node, largest, "absmax", -(-count // block)), node.attribute("transB")
    a = _activations(node, x, depth if is_transposed else columns)
    if is_transposed and (common := int(np.gcd(depth, block))) >= SHORTEST_BLOCK:
        weights = BlockedWeights(
            codes, 4, common, _repeated(scales, block // common, columns, depth // common), 0, codebook
        )
        return converted(node, strips.float_product(node, a, Strips.of(weights, node.builder.constant)), x.dtype)
    matrix = np.array(codebook, np.float32)[codes] * _repeated(scales, block, columns, depth).astype(np.float32)
    return converted(node, matmul(node, a, node.builder.constant(matrix.T if is_transposed else matrix)), x.dtype)


def _repeated(scales: Array, times: int, rows: int, columns: int) -> Array:
    return np.repeat(scales, times)[: rows * columns].reshape(rows, columns)


@contrib(
    "GatherBlockQuantized",
    "data:Q indices:I scales:F zero_points:Q?",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def gather_blocks(node: Context, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """An index that is out of range gives zeros. A table is stored as for a product, so that a tied one is shared."""
    require_rank(node, data, "data", 1)
    axis, along = (node.axis(node.attribute(name), data.rank) for name in ("gather_axis", "quantize_axis"))
    block, bits = _block_size(node), 4 if data.dtype in FOUR_BIT else choice(node, "bits", (2, 4, 8))

    def unsigned(tensor: Tensor, what: str) -> Array:
        array = _value(node, in_bytes(node, tensor), what, *fixed(node, tensor.shape, "shape"))
        return (
            unpacked(array, bits) if tensor.dtype == UINT8 else (array + (array.dtype.kind == "i") * 8).view(np.uint8)
        )

    codes = unsigned(data, "data")
    shape = replaced(codes.shape, along, -(-codes.shape[along] // block))
    require_shape(node, scales, "scales", shape)
    factors = _value(node, scales, "scales", *fixed(node, shape, "shape"))
    points: Array | int = 0 if data.dtype.name == "uint4" else 2 ** (bits - 1)
    if zeros is not None:
        points = unsigned(zeros, "zero_points")[..., : factors.shape[-1]]
        if points.shape != factors.shape:
            node.fail(f"its zero_points of shape {list(zeros.shape)} do not fit scales of shape {list(scales.shape)}")

    def as_matrix(array: Array) -> Array:
        return np.moveaxis(array, along, -1).reshape(-1, array.shape[along])

    points = points if isinstance(points, int) else as_matrix(points)
    table = Strips.of(BlockedWeights(as_matrix(codes), bits, block, as_matrix(factors), points), node.builder.constant)
    end, extent = axis + indices.rank, codes.shape[axis]

    def element(i: Shape) -> Expr:
        index = cast(indices[i[axis:end]], INT64)
        is_valid = (index >= -extent) & (index < extent)
        place: list[Index] = [*i[:axis], node.lookup(select(is_valid, index, 0), extent), *i[end:]]
        k = place.pop(along)
        column = flatten(place, replaced(codes.shape, along))
        return cast(select(is_valid, strips.weight(table, column, k), 0), scales.dtype)

    return node.compute(replaced(codes.shape, axis, *indices.shape), element)

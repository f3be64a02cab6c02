"""DequantizePacked. A constant matrix becomes blocked weights, which products and Gathers keep narrow."""

import math
from collections.abc import Callable

import numpy as np

from burnish.compiler.frontend.blocked import BlockedWeights
from burnish.compiler.frontend.context import Context, Element
from burnish.compiler.frontend.ops.arguments import choice, require_shape
from burnish.compiler.frontend.ops.gguf import FORMATS, Block, Parts
from burnish.compiler.frontend.ops.narrow import FEWEST_BLOCKED_WEIGHTS
from burnish.compiler.frontend.ops.strips import codebook_entry
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.tensors import element_type
from burnish.compiler.ir.expr import Expr, Tensor, as_expr, cast
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Shape, flatten
from burnish.compiler.ir.scalars import FLOAT32, HALVES, INT32, UINT8, Array


@operator("DequantizePacked", keeps_halves=True)
def dequantise_packed(node: Context, x: Tensor) -> Tensor:
    kind, shape = FORMATS[choice(node, "format", FORMATS)], tuple(node.attribute("shape"))
    dtype = element_type(node.attribute("output_dtype"), str(node.origin))
    if dtype.kind != "f" and dtype not in HALVES:
        node.fail(f"its output_dtype must be a type of floats, not {dtype}")
    if not shape or min(shape) < 0 or shape[-1] % kind.elements:
        node.fail(f"its shape must have no negative size, and end in a multiple of {kind.elements}, not {list(shape)}")
    blocks, codebook = math.prod(shape) // kind.elements, tuple(map(float, kind.codebook()))
    require_shape(node, x, "input", [blocks * kind.size])
    if blocks == 0:
        return node.builder.add(node.new_tensor(shape, dtype), [])

    def define(shape: Shape, element: Element) -> Tensor:
        """Constants are always folded, though the result has more elements than the payload has bytes."""
        if x.role != "constant":
            return node.compute(shape, element)
        axes, i = axes_for(shape)
        body = element(i)
        output = node.new_tensor(shape, body.dtype)
        return node.builder.fold(output, [Stage(output, axes, i, body, origins=(node.origin,))])

    def decoded(places: Shape, step: int, part: Callable[[Parts], Expr]) -> Tensor:
        """One part of every `step`th element of each block, whose elements are arranged as `places`."""
        return define(
            (blocks, *places),
            lambda i: part(kind.decode(Block(node, x, i[0] * kind.size), flatten(i[1:], places) * step)),
        )

    # Eight elements in a row share most of their fields. With an axis for them, folding reads those only once.
    octets, groups = (kind.elements // 8, 8), (kind.elements // kind.group,)
    codes = decoded(octets, 1, lambda parts: cast(parts.code, UINT8))
    scales = decoded(groups, kind.group, lambda parts: parts.scale)
    has_offsets = isinstance(kind.decode(Block(node, x, 0), 0).offset, Expr)
    offsets = decoded(groups, kind.group, lambda parts: as_expr(parts.offset, FLOAT32)) if has_offsets else None

    def element(i: Shape) -> Expr:
        block, j = flatten(i, shape) // kind.elements, i[-1] % kind.elements
        code, group = cast(codes[block, j // 8, j % 8], INT32), (block, j // kind.group)
        value = scales[group] * (codebook_entry(codebook, code) if codebook else cast(code - kind.zero, FLOAT32))
        return cast(value if offsets is None else value + offsets[group], dtype)

    def weights() -> BlockedWeights:
        def by_column(tensor: Tensor) -> Array:
            return node.builder.constants[tensor].reshape(shape[0], -1)

        fields, factors = by_column(codes), by_column(scales)
        if offsets is None:
            return BlockedWeights(fields, kind.bits, kind.group, _narrowest(factors), kind.zero, codebook)
        fields, factors, zeros = _with_zero_points(fields, factors, by_column(offsets))
        return BlockedWeights(fields, kind.bits, kind.group, _narrowest(factors), zeros)

    result = define(shape, element)
    if x.role == "constant" and len(shape) == 2 and math.prod(shape) >= FEWEST_BLOCKED_WEIGHTS:
        node.builder.blocked[result] = {1: weights}
    return result


def _with_zero_points(codes: Array, scales: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """Write `scale * code + offset` as `scale * (code - zero)`. With a scale of 0 it becomes `offset * (0 + 1)`."""
    is_flat = scales == 0
    with np.errstate(all="ignore"):
        zeros = np.where(is_flat, np.float32(-1), -offsets / scales)
    grouped = codes.reshape(*scales.shape, -1) * ~is_flat[..., None]
    return grouped.reshape(codes.shape), np.where(is_flat, offsets, scales), zeros


def _narrowest(scales: Array) -> Array:
    """The scales in 16 bits, if that loses nothing."""
    with np.errstate(over="ignore"):
        return next((narrow for half in HALVES if np.array_equal(narrow := scales.astype(half), scales)), scales)

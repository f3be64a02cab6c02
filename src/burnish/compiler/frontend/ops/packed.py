"""DequantizePacked. A constant matrix keeps its bytes, which products and Gathers decode as they read."""

import math
from collections.abc import Callable
from functools import cache, partial

from burnish.compiler.frontend.blocked import PackedStrips, in_strips
from burnish.compiler.frontend.context import Context, Element
from burnish.compiler.frontend.ops.arguments import choice, require_shape
from burnish.compiler.frontend.ops.gguf import FORMATS, Block, Parts, grid_rows
from burnish.compiler.frontend.ops.narrow import FEWEST_BLOCKED_WEIGHTS
from burnish.compiler.frontend.ops.strips import codebook_entry
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.tensors import element_type
from burnish.compiler.ir.expr import Expr, Tensor, as_expr, cast
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Index, Shape, flatten
from burnish.compiler.ir.program import STRIP
from burnish.compiler.ir.scalars import FLOAT32, HALVES, INT32, UINT8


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

    grids = cache(lambda name: node.builder.constant(grid_rows(name)))

    def block_at(number: Index) -> Block:
        return Block(node, lambda offset: x[number * kind.size + offset], grids)

    def dequantised(parts: Parts) -> Expr:
        code = codebook_entry(codebook, parts.code) if codebook else cast(parts.code - kind.zero, FLOAT32)
        return parts.scale * code + parts.offset if isinstance(parts.offset, Expr) else parts.scale * code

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
        return define((blocks, *places), lambda i: part(kind.decode(block_at(i[0]), flatten(i[1:], places) * step)))

    # Eight elements in a row share most of their fields. With an axis for them, folding reads those only once.
    octets, groups = (kind.elements // 8, 8), (kind.elements // kind.group,)
    codes = decoded(octets, 1, lambda parts: cast(parts.code, UINT8))
    scales = decoded(groups, kind.group, lambda parts: parts.scale)
    has_offsets = isinstance(kind.decode(block_at(0), 0).offset, Expr)
    offsets = decoded(groups, kind.group, lambda parts: as_expr(parts.offset, FLOAT32)) if has_offsets else None

    def element(i: Shape) -> Expr:
        block, j = flatten(i, shape) // kind.elements, i[-1] % kind.elements
        code, group = cast(codes[block, j // 8, j % 8], INT32), (block, j // kind.group)
        return cast(dequantised(Parts(code, scales[group], 0 if offsets is None else offsets[group])), dtype)

    def strips() -> PackedStrips:
        columns, depth = shape
        row_bytes = depth // kind.elements * kind.size
        payload = node.builder.constant(in_strips(node.builder.constants[x].reshape(columns, row_bytes)))

        def byte(column: Index, start: Index, offset: Index) -> Expr:
            return payload[(column // STRIP * row_bytes + start + offset) * STRIP + column % STRIP]

        def weight(column: Index, k: Index) -> Expr:
            block = Block(node, partial(byte, column, k // kind.elements * kind.size), grids)
            return dequantised(kind.decode(block, k % kind.elements))

        return PackedStrips(columns, depth, weight)

    result = define(shape, element)
    if x.role == "constant" and len(shape) == 2 and math.prod(shape) >= FEWEST_BLOCKED_WEIGHTS:
        node.builder.blocked[result] = {1: strips}
    return result

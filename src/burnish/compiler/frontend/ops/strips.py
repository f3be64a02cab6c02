"""Products with blocked weights, and lookups in them. Both decode the strips of `frontend/blocked.py` as they read."""

from collections.abc import Callable, Sequence

from burnish.compiler.frontend.blocked import RUN, PackedStrips, Strips
from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.views import padded, reshaped
from burnish.compiler.ir.expr import Expr, Tensor, cast, combined, const, op, reduce, select, value_of
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Index, Shape, nominal
from burnish.compiler.ir.program import STRIP
from burnish.compiler.ir.scalars import FLOAT32, INT8, INT32

_LARGEST_ACTIVATION = 127
_CHAIN = 8  # FMAs that wait for each other


def strips_of(node: Context, matrix: Tensor, depth_axis: int) -> Strips | PackedStrips | None:
    """The strips behind a dequantised matrix, if it is blocked along that axis."""
    if (weights := node.builder.blocked.get(matrix, {}).get(depth_axis)) is None:
        return None
    if weights not in node.builder.strips:
        made = weights()
        node.builder.strips[weights] = (
            made if isinstance(made, PackedStrips) else Strips.of(made, node.builder.constant)
        )
    return node.builder.strips[weights]


def weight(strips: Strips | PackedStrips, column: Index, k: Index) -> Expr:
    """One dequantised weight."""
    if isinstance(strips, PackedStrips):
        return strips.weight(column, k)
    place = k % strips.word_steps
    shift = cast(value_of(place % 4 * 8 + place // 4 * strips.bits), INT32)
    code = op("and", op("shr", _word(strips, column, k // strips.word_steps), shift), 2**strips.bits - 1)
    return _centred(strips, code, column, k) * _of_block(strips, strips.scales, column, k)


def codebook_entry(codebook: Sequence[float], code: Expr) -> Expr:
    """A tree of selects, which vectorises better than a lookup. The codebook's length is a power of two."""
    values: list[Expr] = [const(value, FLOAT32) for value in codebook]
    for bit in range(len(codebook).bit_length() - 1):
        is_clear = op("eq", op("and", code, 1 << bit), 0)
        values = [select(is_clear, *pair) for pair in zip(values[0::2], values[1::2], strict=True)]
    return values[0]


def float_product(node: Context, a: Tensor, strips: Strips | PackedStrips) -> Tensor:
    """Multiply by the dequantised weights, one word at a time."""
    if isinstance(strips, PackedStrips):
        return _packed_product(node, a, strips)
    a, steps = _padded_depth(node, a, strips), strips.word_steps

    def term(i: Shape, word: Index) -> Expr:
        *row, column = i
        first, bits, total = word * steps, _word(strips, column, word), None
        for place in range(steps):
            code = _field(bits, place % 4 * 8 + place // 4 * strips.bits, 2**strips.bits - 1)
            x, w = a[(*row, first + place)], _centred(strips, code, column, first)
            total = x * w if total is None else op("fma", x, w, total)
        assert total is not None
        return total * _of_block(strips, strips.scales, column, first)

    return _product(node, a, strips.columns, strips.depth // steps, term)


def _packed_product(node: Context, a: Tensor, strips: PackedStrips) -> Tensor:
    """Take a run at a time, whose weights share the decoding of their scales."""

    def chain(i: Shape, first: Index) -> Expr:
        *row, column = i
        total = a[(*row, first)] * strips.weight(column, first)
        for k in (first + step for step in range(1, _CHAIN)):
            total = op("fma", a[(*row, k)], strips.weight(column, k), total)
        return total

    def term(i: Shape, number: Index) -> Expr:
        return combined("add", (chain(i, number * RUN + step) for step in range(0, RUN, _CHAIN)))

    return _product(node, a, strips.columns, strips.depth // RUN, term)


def integer_product(node: Context, a: Tensor, strips: Strips) -> Tensor:
    """Quantise each run of `a` to int8 by its own scale, and sum a run's products in integers.

    sum a * (code - zero) * scale  =  (a_scale * sum q * code  -  zero * a_scale * sum q) * scale
    """
    run, rows = strips.run, a.shape[:-1]
    runs = reshaped(node, _padded_depth(node, a, strips), (*rows, strips.depth // run, run))
    largest = node.reduce("max", runs.shape[:-1], [run], lambda i, k: op("abs", runs[i + k]))

    def quantised(i: Shape) -> Expr:
        return cast(op("round", runs[i] * select(largest[i[:-1]] > 0, _LARGEST_ACTIVATION / largest[i[:-1]], 0)), INT8)

    codes = node.compute(runs.shape, quantised)
    sums = node.reduce("add", largest.shape, [run], lambda i, k: cast(codes[i + k], INT32))
    # A zero point that all blocks share is multiplied in here, and the division by 127 comes after the product.
    shared_zero = strips.zeros if isinstance(strips.zeros, int) else 1
    offsets = node.compute(sums.shape, lambda i: cast(sums[i] * -shared_zero, FLOAT32) * largest[i])

    def term(i: Shape, number: Index) -> Expr:
        *row, column = i
        here, first, pairs = (*row, number), number * run, []
        for step in range(0, run, 4):
            word = _word(strips, column, (first + step) // strips.word_steps)
            mask = (2**strips.bits - 1) * 0x01010101
            quad = op("pack", *(cast(codes[(*here, step + n)], INT32) for n in range(4)))
            pairs.append(
                (word if strips.bits == 8 else _field(word, step % strips.word_steps // 4 * strips.bits, mask), quad)
            )
        if strips.bits == 8:
            total: Expr = const(0, INT32)
            for pair in pairs:
                total = op("dot_u8", *pair, total)
        else:
            total = op("dots_u4", *(operand for pair in pairs for operand in pair))
        offset = offsets[here]
        if not isinstance(strips.zeros, int):
            offset = offset * _of_block(strips, strips.zeros, column, first)
        return op("fma", cast(total, FLOAT32), largest[here], offset) * _of_block(strips, strips.scales, column, first)

    totals = _product(node, a, strips.columns, strips.depth // run, term)
    return node.compute(totals.shape, lambda i: totals[i] * (1 / _LARGEST_ACTIVATION))


def _product(node: Context, a: Tensor, columns: int, count: int, term: Callable[[Shape, Index], Expr]) -> Tensor:
    output = node.new_tensor((*a.shape[:-1], columns), FLOAT32)
    (axes, i), (inner, (step,)) = axes_for(output.shape), axes_for([count], "r")
    stage = Stage(output, axes, i, reduce("add", inner, term(i, step)), "strips" if inner else "map", (node.origin,))
    return node.builder.add(output, [stage])


def _padded_depth(node: Context, a: Tensor, strips: Strips) -> Tensor:
    none = (0,) * a.rank
    return padded(node, a, none, (*none[1:], strips.depth - a.shape[-1]), 0)


def _word(strips: Strips, column: Index, number: Index) -> Expr:
    return _in_strip(strips, strips.codes, column, number)


def _of_block(strips: Strips, tensor: Tensor, column: Index, k: Index) -> Expr:
    return cast(_in_strip(strips, tensor, column, k // strips.block), FLOAT32)


def _in_strip(strips: Strips, tensor: Tensor, column: Index, row: Index) -> Expr:
    strip_size = nominal(tensor.size) // -(-strips.columns // STRIP)
    return tensor[column // STRIP * strip_size + row * STRIP + column % STRIP]


def _field(word: Expr, shift: int, mask: int) -> Expr:
    return op("and", op("shr", word, shift) if shift else word, mask)


def _centred(strips: Strips, code: Expr, column: Index, k: Index) -> Expr:
    """What a code stands for, before its scale."""
    if strips.codebook:
        return codebook_entry(strips.codebook, code)
    zeros = strips.zeros
    return cast(code, FLOAT32) - (zeros if isinstance(zeros, int) else _of_block(strips, zeros, column, k))

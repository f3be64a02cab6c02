"""Matrix products. If both operands are dequantised, the product is computed exactly on their integers."""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.broadcast import broadcast_shape, pointwise, require_broadcast, stretched
from burnish.compiler.frontend.ops.integers import centred, less_product, stored_as, summed
from burnish.compiler.frontend.ops.narrow import operand_of
from burnish.compiler.frontend.ops.scales import integer_operands, rescaled
from burnish.compiler.frontend.ops.strips import float_product, strips_of
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import transposed
from burnish.compiler.ir.expr import Expr, Tensor, cast
from burnish.compiler.ir.index import Index, Shape
from burnish.compiler.ir.scalars import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8


def times(a: Expr, b: Expr) -> Expr:
    """Return one term of a contraction. Narrow operands are multiplied and summed in 32 bits."""
    if a.dtype.itemsize > 2:
        return a * b
    wide = FLOAT32 if a.dtype == BFLOAT16 else INT32
    return cast(a, wide) * cast(b, wide)


def rounded_operands(node: Context, x: Tensor, weights: Tensor, depth: Index) -> tuple[Tensor, Tensor]:
    """Round the operands of a product with weights to bfloat16, if the user asked for that.

    The instruction takes two steps along the innermost axis of the sum, whose extent is `depth`.
    """
    has_weights = weights.role == "constant" and x.role != "constant" and weights.dtype == FLOAT32
    if node.builder.precision != "bf16" or not has_weights or depth % 2 != 0:
        return x, weights
    return pointwise(node, lambda x: cast(x, BFLOAT16), x), pointwise(node, lambda w: cast(w, BFLOAT16), weights)


def matmul(node: Context, a: Tensor, b: Tensor) -> Tensor:
    cause = f"cannot multiply {list(a.shape)} by {list(b.shape)}"
    if not a.rank or not b.rank:
        node.fail(cause)
    rows = a.shape[-2:-1]  # (M,), or empty if `a` is a vector
    columns = b.shape[-1:] if b.rank > 1 else ()  # (N,), likewise
    depth = node.require_equal(a.shape[-1], b.shape[-1 - len(columns)], cause)
    if b.dtype == FLOAT32 and (strips := strips_of(node, b, 0)):
        return float_product(node, a, strips)
    batch = broadcast_shape(node, a.shape[:-2], b.shape[:-2])
    if columns not in ((), (1,)):  # one column is no matrix product, and would gain nothing
        a, b = rounded_operands(node, a, b, depth)

    element_of_b = operand_of(node, b) if a.role != "constant" else b.__getitem__

    def term(i: Shape, k: Shape) -> Expr:
        outer, row, column = i[: len(batch)], i[len(batch) : len(batch + rows)], i[len(batch + rows) :]
        return times(
            a[stretched(a.shape[:-2], outer) + row + k], element_of_b(stretched(b.shape[:-2], outer) + k + column)
        )

    return node.reduce("add", batch + rows + columns, [depth], term)


def integer_matmul(node: Context, a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """The product of a - a_zero and b - b_zero. A zero point broadcasts to its operand."""
    (a, a_zero), (b, b_zero) = stored_as(node, a, a_zero, UINT8), stored_as(node, b, b_zero, INT8)
    varies_along_depth = a_zero.shape[-1:] not in ((), (1,)) or b_zero.shape[-2:-1] not in ((), (1,))
    if a.rank < 2 or b.rank < 2 or varies_along_depth:
        return matmul(node, centred(node, a, a_zero), centred(node, b, b_zero))
    sums = matmul(node, a, b)
    sums = less_product(node, sums, a_zero, lambda: summed(node, centred(node, b, b_zero), range(b.rank)[-2:-1]))
    return less_product(node, sums, b_zero, lambda: summed(node, a, range(a.rank)[-1:]))


def _scaled(x: Expr, factor: float) -> Expr:
    if factor == 1:
        return x
    return x * factor if x.dtype.kind == "f" else cast(cast(x, FLOAT64) * factor, x.dtype)


def _swapped(node: Context, x: Tensor) -> Tensor:
    """Transpose the last two axes."""
    axes = list(range(x.rank))
    return transposed(node, x, axes[:-2] + axes[-2:][::-1])


def gemm(node: Context, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        node.fail(f"it needs two matrices, but has {list(a.shape)} and {list(b.shape)}")
    a, b = (_swapped(node, x) if node.attribute(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    result, alpha, beta = matmul(node, a, b), node.attribute("alpha"), node.attribute("beta")
    if c is None or beta == 0:
        return pointwise(node, lambda y: _scaled(y, alpha), result)
    require_broadcast(node, c, result.shape, "C")
    return pointwise(node, lambda y, c: _scaled(y, alpha) + _scaled(c, beta), result, c)


@operator("MatMul")
def matmul_operator(node: Context, a: Tensor, b: Tensor) -> Tensor:
    found = integer_operands(node, a, b, b.rank - 1, b.shape[-2]) if b.rank >= 2 else None
    if found is None:
        return matmul(node, a, b)
    x, w, scale = found
    return rescaled(node, integer_matmul(node, x.values, x.zero, w.values, w.zero), scale)


@operator("Gemm")
def gemm_operator(node: Context, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    axis = 0 if node.attribute("transB") else 1
    is_unscaled = node.attribute("alpha") == 1 and node.attribute("beta") == 1
    is_plain = is_unscaled and not node.attribute("transA") and a.rank == 2 and b.rank == 2
    found = integer_operands(node, a, b, axis, a.shape[1]) if is_plain else None
    if found is None:
        return gemm(node, a, b, c)
    x, (weights, zero, _), scale = found
    if axis == 0:
        weights, zero = _swapped(node, weights), zero and _swapped(node, zero)
    result = rescaled(node, integer_matmul(node, x.values, x.zero, weights, zero), scale)
    if c is None:
        return result
    require_broadcast(node, c, result.shape, "C")
    return pointwise(node, lambda y, c: y + c, result, c)

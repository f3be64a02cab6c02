"""Distances between the rows of two matrices, for nearest neighbours, Gaussian processes and RBF kernels."""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, require_rank
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.contrib.declarations import contrib
from burnish.compiler.ir.expr import Expr, Tensor, op
from burnish.compiler.ir.index import Shape


def squared_distances(node: Context, a: Tensor, b: Tensor) -> Tensor:
    """Expanding the square would make this a matrix product, but lose precision for features that are far from 0."""
    width = node.require_equal(a.shape[1], b.shape[1], "its inputs differ in their number of columns")
    columns = node.compute((width, b.shape[0]), lambda i: b[i[1], i[0]])

    def square(i: Shape, r: Shape) -> Expr:
        difference = a[i[0], r[0]] - columns[r[0], i[1]]
        return difference * difference

    return node.reduce("add", (a.shape[0], b.shape[0]), [width], square)


@contrib("CDist", "A:F B:F -> F", metric="sqeuclidean")
def cdist(node: Context, a: Tensor, b: Tensor) -> Tensor:
    """skl2onnx writes this operator of com.microsoft under its option optim="cdist"."""
    require_rank(node, a, "input A", 2, 2)
    require_rank(node, b, "input B", 2, 2)
    squares = squared_distances(node, a, b)
    is_squared = choice(node, "metric", ("sqeuclidean", "euclidean")) == "sqeuclidean"
    return squares if is_squared else pointwise(node, lambda square: op("sqrt", square), squares)

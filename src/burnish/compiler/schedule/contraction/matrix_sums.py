"""Recognises a right operand that is a sum of constant matrices, as in Strassen's method.

Only the matrices are stored. A task adds up a panel of them when it needs one, once for all its rows.
"""

from dataclasses import dataclass

from burnish.compiler.ir.expr import Expr, Guard, Load, Op
from burnish.compiler.ir.index import Index, Symbol, Var, extents, flatten, product
from burnish.compiler.ir.node import contains, substitute


@dataclass(frozen=True, slots=True)
class MatrixSum:
    """The matrix number `own`, plus the number `other` where `condition` holds. All three depend on the batch."""

    own: Index
    other: Index
    condition: Expr
    number: Var  # of a stored matrix
    element: Expr  # of that one


def find_matrix_sum(b: Expr, axes: tuple[Var, ...]) -> MatrixSum | None:
    """`axes` are those of one matrix, which must be dense."""
    match b:
        case Op("add", (Load(tensor) as own, Guard(condition, Load() as other))) if not contains(Symbol, b):
            size, corner = product(extents(axes)), dict.fromkeys(axes, 0)
            first, second = (substitute(load.indices[0], corner) // size for load in (own, other))
            number = Var(tensor.size // size, "matrix")
            return MatrixSum(first, second, condition, number, tensor[number * size + flatten(axes, extents(axes))])
    return None

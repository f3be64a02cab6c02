"""Roots of unity, and tables of them, for the Fourier transforms."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from burnish.compiler.frontend.context import Context, Element
from burnish.compiler.frontend.ops.resize import as_float
from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr, Tensor, cast, op, select, value_of
from burnish.compiler.ir.graph import axes_for
from burnish.compiler.ir.index import Index, Shape, Symbol, nominal, product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.scalars import FLOAT64, DType

LARGEST_STORED_TABLE = 1 << 21  # elements: a larger table is computed in each run, and does not enlarge the library


@dataclass(frozen=True, slots=True)
class Roots:
    """The powers of exp(2 * pi * i * sign / order), with parts of type `dtype`."""

    order: Index
    sign: int
    dtype: DType

    def power(self, a: Index, b: Index, part: Index) -> Expr:
        """Return the real (0) or imaginary (1) part of the power a * b."""
        return self.rotation(a, b, 0, part)

    def rotation(self, a: Index, b: Index, part: Index, result_part: Index) -> Expr:
        """Return an element of the 2x2 matrix that multiplies a complex number by the power a * b."""
        # Each element is a sine: a cosine is a quarter of a turn ahead. The angle is counted in quarters of a step,
        # which are whole numbers, so it is reduced exactly, and the zeros and ones of the matrix are exact.
        order = as_float(self.order, FLOAT64)
        lead = as_float(1 + part - result_part, FLOAT64) * order
        angle = as_float(a, FLOAT64) * as_float(b, FLOAT64) * (4 * self.sign) + lead
        angle = angle - 4 * order * op("round", angle / (4 * order))
        angle = op("max", op("min", angle, 2 * order - angle), -2 * order - angle)  # mirrored into a half turn
        # Where the table will be computed in each run, the sine of float32 is much the faster.
        working = FLOAT64 if isinstance(self.order, int) and self.order < LARGEST_STORED_TABLE else self.dtype
        return cast(op("sin", cast(angle * (math.pi / 2 / order), working)), self.dtype)


def table(node: Context, shape: Shape, entry: Element) -> Tensor:
    """Define a tensor that reads no other, as a constant unless it is large or depends on the dimensions."""
    axes, index = axes_for(shape)
    if find(Symbol, *shape, body := entry(index)) or nominal(product(shape)) > LARGEST_STORED_TABLE:
        return node.compute(shape, entry)
    return node.builder.constant(evaluate(body, axes, {}).reshape(tuple(map(nominal, shape))))


def complex_product(a: Callable[[Index], Expr], b: Callable[[Index], Expr], part: Index) -> Expr:
    """Return one part of a * b. Each factor is a function from 0 or 1 to its real or imaginary part."""
    cross = a(1 - part) * b(1)
    return a(part) * b(0) + select(op("eq", value_of(part), 0), -cross, cross)

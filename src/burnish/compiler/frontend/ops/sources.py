"""Operators that make a tensor from attributes or shapes."""

from collections.abc import Sequence

import numpy as np

from burnish.compiler.frontend.context import Context, Piece
from burnish.compiler.frontend.ops.arguments import one_element, require_rank, require_shape
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.reader import element_type
from burnish.compiler.ir.expr import Const, Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, ceil_div, maximum
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64, INT64, DType


@operator("Constant", keeps_halves=True)
def constant(node: Context) -> Tensor:
    forms = {"value": None, "value_float": FLOAT32, "value_floats": FLOAT32, "value_int": INT64, "value_ints": INT64}
    given = list(node.origin.attributes)
    if len(given) != 1 or given[0] not in forms:
        node.fail(f"it needs exactly one of the attributes {list(forms)}, but has {given}")
    return node.builder.constant(np.asarray(node.attribute(given[0]), forms[given[0]]))


def filled(node: Context, shape: Sequence[Index], value: float, dtype: DType) -> Tensor:
    return node.compute(shape, lambda _: const(value, dtype))


def requested_shape(node: Context, shape: Tensor) -> list[Index]:
    """Read an input that holds a shape, and require that no dimension is negative."""
    require_rank(node, shape, "shape", 0, 1)
    return [node.extent(element, "dimension") for element in node.elements(shape, "shape")]


@operator("ConstantOfShape", keeps_halves=True)
def constant_of_shape(node: Context, shape: Tensor) -> Tensor:
    value = node.attribute("value", np.zeros(1, FLOAT32))
    if value.size != 1:
        node.fail(f"its value must have one element, not {value.size}")
    return node.compute(requested_shape(node, shape), lambda _: const(value.flat[0], value.dtype))


def _vector(node: Context, values: Sequence[Index]) -> Tensor:
    def piece(place: int) -> Piece:
        return Piece((), lambda _: (place,), lambda _: value_of(values[place]))

    if all(isinstance(value, int) for value in values):
        return node.builder.constant(np.array(values, INT64))
    return node.assemble([len(values)], [piece(place) for place in range(len(values))])


@operator("Shape", keeps_halves=True)
def shape_of(node: Context, x: Tensor) -> Tensor:
    return _vector(node, x.shape[node.attribute("start") : node.attribute("end")])


@operator("Size", keeps_halves=True)
def size_of(node: Context, x: Tensor) -> Tensor:
    return node.compute((), lambda _: value_of(x.size))


@operator("Range")
def arithmetic_range(node: Context, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (one_element(node, *pair) for pair in ((start, "start"), (limit, "limit"), (delta, "delta")))
    if isinstance(step, Const) and step.value == 0:
        node.fail("its delta is zero")
    count = (_float_range_length if start.dtype.kind == "f" else _integer_range_length)(node, first, last, step)
    return node.compute([count], lambda i: first + cast(value_of(i[0]), start.dtype) * step)


def _float_range_length(node: Context, first: Expr, last: Expr, step: Expr) -> Index:
    steps = op("ceil", (last - first) / step)
    if isinstance(steps, Const) and not np.isfinite(steps.value):
        node.fail("its start, limit and delta must be finite")
    if (count := node.formula(steps, "length")) is not None:
        return maximum(count, 0)
    return node.extent(whole_size(select(op("eq", step, 0), -1, op("max", steps, 0))), "length")


def _integer_range_length(node: Context, first: Expr, last: Expr, step: Expr) -> Index:
    start, end = node.formula(first, "start"), node.formula(last, "limit")
    if isinstance(step, Const) and start is not None and end is not None:
        return maximum(ceil_div(end - start if step.value > 0 else start - end, abs(int(step.value))), 0)
    first, last, step = (cast(value, INT64) for value in (first, last, step))
    if (first, step) == (value_of(0), value_of(1)):
        return node.extent(op("max", last, 0), "length")
    low, high = select(step > 0, first, last), select(step > 0, last, first)
    # The span may not fit an int64, but it fits a uint64.
    span, stride = (cast(value, np.dtype(np.uint64)) for value in (high - low, op("abs", step)))
    count = cast((span - 1) / node.divisor(stride) + 1, INT64)
    return node.extent(select(op("eq", step, 0), -1, select(low < high, count, 0)), "length")


def whole_size(value: Expr) -> Expr:
    """Truncate a float to an int64. NaN gives a negative size and infinity a huge one, so that the run refuses both."""
    return select(value >= 0, cast(op("min", value, 2.0**62), INT64), -1)


@operator("EyeLike", keeps_halves=True)
def eye_like(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 2, 2)
    dtype = x.dtype if node.attribute("dtype") is None else element_type(node.attribute("dtype"), str(node.origin))
    one, diagonal = const(1, dtype), node.attribute("k")
    return node.compute(x.shape, lambda i: select(op("eq", value_of(i[1] - i[0]), diagonal), one, const(0, dtype)))


@operator("OneHot", keeps_halves=True)
def one_hot(node: Context, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    require_shape(node, values, "values", [2])
    axis = node.axis(node.attribute("axis"), indices.rank + 1)
    count = one_element(node, depth, "depth")
    if isinstance(count, Const) and not np.isfinite(count.value):
        node.fail(f"its depth is {count.value}")
    if depth.dtype.kind == "f":
        count = whole_size(cast(count, FLOAT64))
    classes = node.extent(count, "depth")

    def element(i: Shape) -> Expr:
        index = cast(indices[i[:axis] + i[axis + 1 :]], INT64)
        hot = op("eq", index, i[axis])
        if node.opset >= 11 and indices.dtype.kind != "u":
            hot = hot | op("eq", index, i[axis] - classes)
        return select(hot, values[1], values[0])

    return node.compute((*indices.shape[:axis], classes, *indices.shape[axis:]), element)

"""Slice, whose bounds count from the end if they are negative, and are clamped to the axis."""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import by_axis, is_constant
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.ir.expr import Const, Expr, Load, Tensor, cast, op, select, value_of
from burnish.compiler.ir.index import MAX_EXTENT, Index, ceil_div, clamp, maximum, minimum
from burnish.compiler.ir.node import contains
from burnish.compiler.ir.scalars import INT64


def _slice_bound(bound: Index, extent: Index) -> Index:
    """Resolve a start or end of a Slice, where a negative one counts from the end. The result is not clamped."""
    if isinstance(bound, int) and abs(bound) >= MAX_EXTENT:
        return extent if bound > 0 else -1
    return bound + extent * clamp(-bound, 0, 1)


def _end_for(step: Expr, end: Expr) -> Expr:
    """As in onnxruntime, the largest int32 or int64 means "to the end" backwards too, where ONNX would give nothing."""
    if not (isinstance(end, Const) or contains(Load, end)):
        return end
    end = cast(end, INT64)
    return select((step < 0) & (op("eq", end, 2**31 - 1) | op("eq", end, 2**63 - 1)), -2 * MAX_EXTENT, end)


def _slice_span(first: Index, last: Index, extent: Index, *, forwards: bool) -> tuple[Index, Index]:
    """Return a slice's first index and the distance that it covers.

    To keep the indices simple, a bound is not clamped on the side where exceeding it makes the slice empty anyway. The
    distance is then zero or negative.
    """
    start, end = maximum(_slice_bound(first, extent), 0), _slice_bound(last, extent)
    if forwards:
        return start, minimum(end, extent) - start
    start = minimum(start, extent - 1)
    return start, start - maximum(end, -1)


@operator("Slice", keeps_halves=True)
def slice_of(
    node: Context,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    if starts and ends and not all(is_constant(node, each) for each in (axes, steps)):
        return _sliced_by_data(node, x, starts, ends, axes, steps)
    firsts = node.attribute("starts") if starts is None else node.indices(starts, "starts")
    lasts = list(map(value_of, node.attribute("ends"))) if ends is None else node.elements(ends, "ends")
    chosen = node.axes(node.listed(axes, "axes") or range(len(firsts)), x.rank)
    strides = node.listed(steps, "steps") or [1] * len(firsts)
    if not len(firsts) == len(lasts) == len(chosen) == len(strides) or 0 in strides:
        node.fail("its starts, ends, axes and steps must be equally long, and no step may be zero")
    shape = list(x.shape)
    origin: list[Index] = [0] * x.rank
    axis_steps = [1] * x.rank
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        end = node.index(last if step > 0 else _end_for(value_of(step), last), "ends")
        origin[axis], span = _slice_span(first, end, x.shape[axis], forwards=step > 0)
        axis_steps[axis] = max(-MAX_EXTENT, min(step, MAX_EXTENT))
        shape[axis] = maximum(ceil_div(span, abs(axis_steps[axis])), 0)
    return node.compute(
        shape, lambda i: x[tuple(o + index * p for o, index, p in zip(origin, i, axis_steps, strict=True))]
    )


def _sliced_by_data(
    node: Context, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None
) -> Tensor:
    """A Slice whose axes or steps the run decides, so that it also has to work out each direction."""
    firsts, lasts = node.elements(starts, "starts"), node.elements(ends, "ends")
    strides = node.elements(steps, "steps") if steps else [value_of(1)] * len(firsts)
    if not len(firsts) == len(lasts) == len(strides):
        node.fail("its starts, ends and steps must be equally long")
    per_axis = (by_axis(node, axes, x.rank, *pair) for pair in ((firsts, 0), (lasts, MAX_EXTENT), (strides, 1)))
    origins, axis_steps, shape = [], [], []
    for extent, first, last, step in zip(x.shape, *per_axis, strict=True):
        if (first, last, step) == (value_of(0), value_of(MAX_EXTENT), value_of(1)):
            start, count = first, value_of(extent)
        else:
            step = op("min", op("max", step, -MAX_EXTENT), MAX_EXTENT)
            start, count = _late_span(first, _end_for(step, last), step, value_of(extent))
        origins.append(node.index(start, "starts"))
        axis_steps.append(node.index(step, "steps"))
        shape.append(node.extent(count, "length, which a step of 0 leaves undefined,"))
    return node.compute(
        shape, lambda i: x[tuple(o + index * p for o, index, p in zip(origins, i, axis_steps, strict=True))]
    )


def _late_span(first: Expr, last: Expr, step: Expr, extent: Expr) -> tuple[Expr, Expr]:
    """Return a slice's first index and its length, which is -1 if the step is 0."""
    backwards = cast(step < 0, INT64)

    def resolved(bound: Expr, least: Expr) -> Expr:
        return op("min", op("max", select(bound < 0, bound + extent, bound), least), extent - backwards)

    start, end = resolved(first, value_of(0)), resolved(last, -backwards)
    span, stride = select(step < 0, start - end, end - start), op("max", op("abs", step), 1)
    return start, select(op("eq", step, 0), -1, (op("max", span, 0) + stride - 1) / stride)

"""Resize and Upsample, one axis at a time.

Small tables hold the input positions that each output position reads, and their weights. Where an axis grows by an
integer factor, the positions come from index arithmetic instead, so that a nearest-neighbour resize is a view.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.activations import clamp_value
from burnish.compiler.frontend.ops.arguments import choice, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.sources import filled, requested_shape, whole_size
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.ir.expr import Const, Expr, Tensor, cast, combined, const, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, clamp, long_division, minimum, nominal
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64, INT64, DType, highest, lowest

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
TIE = 1e-6  # a coordinate this close to halfway between two elements is a tie
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: op("floor", x) + cast(x - op("floor", x) > 0.5 + TIE, x.dtype),
    "round_prefer_ceil": lambda x: op("floor", x) + cast(x - op("floor", x) >= 0.5 - TIE, x.dtype),
    "floor": lambda x: op("floor", x),
    "ceil": lambda x: op("ceil", x),
}
_RADII = {"linear": 1, "cubic": 2}
UNROLLED_TAPS = 4
MAX_DENOMINATOR = 1024  # of a scale that applies to a free dimension


def as_float(index: Index, dtype: DType) -> Expr:
    return cast(value_of(index), dtype)


def clamped_index(place: Expr, extent: Index) -> Expr:
    """Convert an integer-valued float to int64, clamped to [0, extent). NaN gives 0."""
    whole = cast(select(place > 0, op("min", place, as_float(extent, place.dtype)), 0), INT64)
    return op("min", whole, extent - 1)


def interpolation_weight(mode: str, offset: Expr, a: float = -0.75) -> Expr:
    """Return the weight of an element at distance `offset` from the sample. The cubic is Keys's, with parameter `a`."""
    d = op("abs", offset)
    if mode == "linear":
        return op("max", 1 - d, 0)
    return select(d >= 2, 0, select(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)))


@dataclass(frozen=True, slots=True)
class _ResizedAxis:
    number: int
    old: Index
    new: Index
    scale: Expr  # float64. It need not be new / old, for the size is rounded
    transform: str
    region: tuple[Expr, Expr] | None  # the start and end of tf_crop_and_resize's roi

    def coordinate(self, y: Index, dtype: DType) -> Expr:
        """Return the input coordinate that output position `y` samples."""
        place, scale = as_float(y, dtype), cast(self.scale, dtype)
        old, new = as_float(self.old, dtype), as_float(self.new, dtype)
        if self.region is not None:
            start, end = (cast(bound, dtype) for bound in self.region)
            spread = start * (old - 1) + place * (end - start) * (old - 1) / (new - 1)
            return select(new > 1, spread, (start + end) * (old - 1) / 2)
        centred = (place + 0.5) / scale - 0.5
        return {
            "half_pixel": centred,
            "half_pixel_symmetric": old / 2 * (1 - new / (scale * old)) + (place + 0.5) / scale - 0.5,
            "pytorch_half_pixel": select(new > 1, centred, 0),
            "tf_half_pixel_for_nn": (place + 0.5) / scale,
            "align_corners": select(new > 1, place * (old - 1) / (new - 1), 0),
            "asymmetric": place / scale,
        }[self.transform]

    @property
    def factor(self) -> int | None:
        """The integer by which the axis grows, if there is one and the sampling pattern repeats with that period."""
        if not isinstance(self.scale, Const) or self.region is not None:
            return None
        factor = round(self.scale.value)
        if factor == 0 or self.scale.value != factor or self.new != factor * self.old:
            return None
        is_periodic = self.transform != "align_corners" or factor == 1
        return factor if is_periodic else None

    def rounded(self, y: Index, factor: int, rounding: str) -> Index:
        """Return the rounded input coordinate of `y`, computed exactly in units of 1 / (2 * factor)."""
        shift = {"asymmetric": 0, "tf_half_pixel_for_nn": 1}.get(self.transform, 1 - factor)
        rounding_offsets = {
            "floor": 0,
            "round_prefer_floor": factor - 1,
            "round_prefer_ceil": factor,
            "ceil": 2 * factor - 1,
        }
        return (y + (shift + rounding_offsets[rounding]) // 2) // factor


def _nearest(node: Context, x: Tensor, axis: _ResizedAxis) -> Tensor:
    # Opset 10 has no such attribute. It rounds up where an axis shrinks, and down elsewhere.
    rounding, when_shrinking = (choice(node, "nearest_mode", _ROUNDINGS, default) for default in ("floor", "ceil"))

    def place(i: Shape) -> Expr:
        # In float32, as other engines have it: at a tie, the precision decides which element is taken.
        coordinate = axis.coordinate(i[0], FLOAT32)
        rounded = _ROUNDINGS[rounding](coordinate)
        if when_shrinking != rounding:
            rounded = select(axis.scale < 1, _ROUNDINGS[when_shrinking](coordinate), rounded)
        return clamped_index(rounded, axis.old)

    places = node.compute([axis.new], place)

    def source(y: Index) -> Index:
        if axis.factor:
            return clamp(axis.rounded(y, axis.factor, rounding), 0, axis.old - 1)
        return node.lookup(places[y], axis.old)

    shape = replaced(x.shape, axis.number, axis.new)
    return node.compute(shape, lambda i: x[replaced(i, axis.number, source(i[axis.number]))])


def _interpolated(node: Context, x: Tensor, axis: _ResizedAxis, mode: str) -> Tensor:
    # Antialiasing widens the filter by as much as the axis shrinks.
    sharpness = op("min", axis.scale, 1) if node.attribute("antialias") else const(1, FLOAT64)
    widest = op("ceil", _RADII[mode] / sharpness)
    radius = node.extent(whole_size(select(sharpness > 0, widest, 1)), "filter's radius")
    table = (axis.new, 2 * radius)

    def place(y: Index, tap: Index) -> Expr:
        below = op("floor", axis.coordinate(y, FLOAT64))
        if axis.factor:
            below = as_float(axis.rounded(y, axis.factor, "floor"), FLOAT64)
        return below + as_float(tap + 1 - radius, FLOAT64)

    def raw_weight(i: Shape) -> Expr:
        offset = (place(*i) - axis.coordinate(i[0], FLOAT64)) * sharpness
        weight = interpolation_weight(mode, offset, node.attribute("cubic_coeff_a"))
        if node.attribute("exclude_outside"):
            return select((place(*i) >= 0) & (place(*i) < axis.old), weight, 0)
        return weight

    raw_weights = node.compute(table, raw_weight)
    totals = node.reduce("add", (axis.new, 1), table[1:], lambda i, tap: raw_weights[i[0], tap[0]])
    weights = pointwise(
        node, lambda w, total: cast(select(op("eq", total, 0), w, w / total), x.dtype), raw_weights, totals
    )
    places = node.compute(table, lambda i: clamped_index(place(*i), axis.old))

    def term(i: Shape, tap: Shape) -> Expr:
        y = i[axis.number]
        if axis.factor:
            source = clamp(axis.rounded(y, axis.factor, "floor") + tap[0] + 1 - radius, 0, axis.old - 1)
        else:
            source = node.lookup(places[y, tap[0]], axis.old)
        return x[replaced(i, axis.number, source)] * weights[y, tap[0]]

    shape = replaced(x.shape, axis.number, axis.new)
    if not isinstance(radius, int) or 2 * radius > UNROLLED_TAPS:
        return node.reduce("add", shape, table[1:], term)
    return node.compute(shape, lambda i: combined("add", (term(i, (tap,)) for tap in range(2 * radius))))


def _by_scales(node: Context, old: Shape, scales: Sequence[Expr]) -> list[tuple[Index, Expr]]:
    """Return the new extent and the scale of each axis, for a node that gives scales."""
    if len(scales) != len(old) or any(isinstance(s, Const) and not 0 < s.value < math.inf for s in scales):
        node.fail(f"its scales must be {len(old)} positive numbers, not {scales}")

    def size(extent: Index, scale: Expr) -> Index:
        if isinstance(scale, Const) and (ratio := Fraction(scale.value.item())).denominator <= MAX_DENOMINATOR:
            return extent * ratio.numerator // ratio.denominator
        product = as_float(extent, FLOAT32) * cast(scale, FLOAT32)  # the size depends on how this rounds
        return node.extent(whole_size(select(scale > 0, product, -1)), "new size, which needs a positive scale,")

    return [(size(extent, scale), cast(scale, FLOAT64)) for extent, scale in zip(old, scales, strict=True)]


def _by_sizes(node: Context, old: Shape, sizes: Sequence[Index]) -> list[tuple[Index, Expr]]:
    """Return the new extent and the scale of each axis, for a node that gives sizes."""
    if len(sizes) != len(old):
        node.fail(f"it has {len(sizes)} sizes for {len(old)} axes")
    policy = choice(node, "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if policy != "stretch" and all(extent != 0 for extent in old):
        return _keeping_ratio(node, old, sizes, "min" if policy == "not_larger" else "max")

    def scale(size: Index, extent: Index) -> Expr:
        whole, rest = long_division(size, extent) if extent != 0 else (1, 0)
        return as_float(whole, FLOAT64) if rest == 0 else as_float(size, FLOAT64) / as_float(extent, FLOAT64)

    return [(size, scale(size, extent)) for size, extent in zip(sizes, old, strict=True)]


def _keeping_ratio(node: Context, old: Shape, sizes: Sequence[Index], pick: str) -> list[tuple[Index, Expr]]:
    """Scale every axis alike, by the "min" or the "max" of the ratios that `sizes` ask for."""
    pairs = [(as_float(size, FLOAT64), as_float(extent, FLOAT64)) for size, extent in zip(sizes, old, strict=True)]

    def scaled(extent: Index) -> Expr:
        """The product comes before the division, so that a size halfway between two is exact."""
        return combined(pick, (size * extent / before for size, before in pairs))

    return [(node.extent(whole_size(scaled(extent) + 0.5), "new size"), scaled(1)) for extent in old]


def _axes(
    node: Context, x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None
) -> list[_ResizedAxis]:
    chosen = node.axes(node.attribute("axes") or range(x.rank), x.rank)
    old = tuple(x.shape[axis] for axis in chosen)
    scales, sizes = (None if tensor is None or tensor.size == 0 else tensor for tensor in (scales, sizes))
    factors = node.elements(scales, "scales") if scales else [const(s, FLOAT32) for s in node.attribute("scales", ())]
    if bool(factors) == bool(sizes):
        node.fail("it needs either scales or sizes")
    targets = _by_scales(node, old, factors) if sizes is None else _by_sizes(node, old, requested_shape(node, sizes))
    transform = choice(node, "coordinate_transformation_mode", _TRANSFORMS, "asymmetric")
    regions: list[tuple[Expr, Expr] | None] = [None] * len(chosen)
    if transform == "tf_crop_and_resize":
        if roi is None:
            node.fail("tf_crop_and_resize needs a roi")
        require_shape(node, roi, "roi", [2 * len(chosen)])
        regions = [(roi[k], roi[len(chosen) + k]) for k in range(len(chosen))]
    return [
        _ResizedAxis(number, extent, size, scale, transform, region)
        for number, extent, (size, scale), region in zip(chosen, old, targets, regions, strict=True)
    ]


def _extrapolated(node: Context, x: Tensor, axes: Sequence[_ResizedAxis]) -> Tensor:
    """Put the extrapolation value wherever tf_crop_and_resize samples outside the input."""

    def element(i: Shape) -> Expr:
        value = x[i]
        for axis in axes:
            point = axis.coordinate(i[axis.number], FLOAT64)
            value = select((point < 0) | (point > axis.old - 1), node.attribute("extrapolation_value"), value)
        return value

    return node.compute(x.shape, element)


def _in_type(value: Expr, dtype: DType) -> Expr:
    """Convert an interpolated value to the input's type. Integers are rounded and saturated."""
    if dtype.kind == "f":
        return value
    return cast(clamp_value(op("round", value), lowest(dtype), np.nextafter(highest(dtype) + 1.0, 0) // 1), dtype)


def _resize_order(axis: _ResizedAxis) -> tuple[int, int]:
    """Sort shrinking axes first, outermost first, and then growing ones, innermost first.

    Resizing the last axis cannot use vector loads, and in this order it happens while the tensor is smallest.
    """
    if nominal(axis.new) > nominal(axis.old):
        return 1, -axis.number
    return 0, axis.number


@operator("Resize", "Upsample")
def resize(
    node: Context, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    if node.opset < 11 or node.origin.op_type == "Upsample":
        roi, scales = None, roi
    mode = choice(node, "mode", ("nearest", "linear", "cubic") if node.opset >= 11 else ("nearest", "linear"))
    axes = [axis for axis in _axes(node, x, roi, scales, sizes) if axis.factor != 1]
    for axis in axes:
        node.require(axis.old - minimum(axis.new, 1), f"axis {axis.number} is empty, and cannot be resized")
    if any(axis.new == 0 for axis in axes):
        sizes_of = {axis.number: axis.new for axis in axes}
        return filled(node, [sizes_of.get(number, extent) for number, extent in enumerate(x.shape)], 0, x.dtype)
    result = x
    if mode != "nearest" and x.dtype.kind != "f":
        result = converted(node, x, FLOAT32 if x.dtype.itemsize <= 2 else FLOAT64)
    for axis in sorted(axes, key=_resize_order):
        result = _nearest(node, result, axis) if mode == "nearest" else _interpolated(node, result, axis, mode)
    if cropped := [axis for axis in axes if axis.region is not None]:
        result = _extrapolated(node, result, cropped)
    return result if result.dtype == x.dtype else pointwise(node, lambda value: _in_type(value, x.dtype), result)

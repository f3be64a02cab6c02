"""Operators that interpolate an image at coordinates that come from data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import while_loop
from burnish.compiler.frontend.ops.activations import clamp_value
from burnish.compiler.frontend.ops.arguments import choice, divided, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.products import matmul
from burnish.compiler.frontend.ops.resize import as_float, clamped_index, interpolation_weight
from burnish.compiler.frontend.ops.sources import filled, requested_shape
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.frontend.ops.windows import biased, require_groups, sliding_window
from burnish.compiler.ir.expr import Expr, Tensor, cast, combined, const, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, ceil_div, flatten, minimum, product
from burnish.compiler.ir.scalars import BOOL

REGION_TILE = 16  # pixels along each side
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
NEAR_SAMPLES = 6  # RoiAlign's adaptive samples are over half a pixel apart, so at most this many touch one pixel


@dataclass(frozen=True, slots=True)
class _Taps:
    """Tables of the pixels around some points on one axis of an image, and of their interpolation weights."""

    extent: Index
    places: Tensor
    weights: Tensor


def _taps(
    node: Context,
    points: Tensor,
    extent: Index,
    mode: str = "linear",
    pad: Callable[[Expr], Expr] | None = None,
    *,
    tap_first: bool = False,
) -> _Taps:
    """Build the tables for `points`. Pixels outside the image count as zero, unless `pad` maps them into it.

    The tables have one more axis than `points`, for the tap. It is the last, or with `tap_first` the first.
    """
    node.require(extent - 1, "its image is empty")
    count = _TAPS[mode]

    def point(i: Shape) -> Expr:
        return points[i[1:] if tap_first else i[:-1]]

    def pixel(i: Shape) -> Expr:
        if count == 1:
            return op("round", point(i))
        tap = i[0] if tap_first else i[-1]
        return op("floor", point(i)) + as_float(tap + 1 - count // 2, points.dtype)

    def place(i: Shape) -> Expr:
        return clamped_index(pixel(i) if pad is None else pad(pixel(i)), extent)

    def weight(i: Shape) -> Expr:
        share = const(1, points.dtype) if count == 1 else interpolation_weight(mode, pixel(i) - point(i))
        return select((pixel(i) < 0) | (pixel(i) > extent - 1), 0, share) if pad is None else share

    shape = (count, *points.shape) if tap_first else (*points.shape, count)
    return _Taps(extent, node.compute(shape, place), node.compute(shape, weight))


def _weighted(node: Context, x: Tensor, plane: Shape, axes: Sequence[_Taps], taps: Sequence[Shape]) -> Expr:
    """Return one pixel of x[plane] times its weight. `taps` has an index into the tables of each axis."""
    pairs = list(zip(axes, taps, strict=True))
    pixel = x[(*plane, *(node.lookup(axis.places[tap], axis.extent) for axis, tap in pairs))]
    weight = combined("mul", (axis.weights[tap] for axis, tap in pairs))
    return select(op("eq", weight, 0), 0, cast(pixel, weight.dtype) * weight)  # an unused pixel may be NaN


def _reflected(point: Expr, low: float, high: Expr) -> Expr:
    """Reflect `point` at the bounds `low` and `high` until it lies between them."""
    span = high - low
    return select(span > 0, high - op("abs", span - op("rem", op("abs", point - low), 2 * span)), 0)


@operator("GridSample")
def grid_sample(node: Context, x: Tensor, grid: Tensor) -> Tensor:
    require_rank(node, x, "input", 3)
    require_rank(node, grid, "grid", x.rank, x.rank)
    require_shape(node, grid, "grid", (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    mode = choice(node, "mode", _TAPS if node.opset >= 20 else ("nearest", "bilinear", "bicubic")).removeprefix("bi")
    padding = choice(node, "padding_mode", ("zeros", "border", "reflection"))
    margin = 0 if node.attribute("align_corners") else 0.5

    def taps(axis: int) -> _Taps:
        size = as_float(x.shape[axis], grid.dtype)

        def point(i: Shape) -> Expr:
            shifted = grid[(*i, x.rank - 1 - axis)] + 1
            return (shifted * size - 1) / 2 if margin else shifted / 2 * (size - 1)

        def pad(pixel: Expr) -> Expr:
            if padding == "reflection":
                pixel = _reflected(pixel, -margin, size - 1 + margin)
            return clamp_value(pixel, 0, size - 1)

        points = node.compute(grid.shape[:-1], point)
        # With the tap first, a vector of points is one load, instead of one load for each lane.
        return _taps(node, points, x.shape[axis], mode, None if padding == "zeros" else pad, tap_first=True)

    axes = [taps(axis) for axis in range(2, x.rank)]

    def term(i: Shape, r: Shape) -> Expr:
        if mode == "nearest":  # no arithmetic, which would round large integers
            tap = (0, i[0], *i[2:])
            pixel = x[(*i[:2], *(node.lookup(axis.places[tap], axis.extent) for axis in axes))]
            return select(combined("and", (axis.weights[tap] > 0 for axis in axes)), pixel, 0)
        return _weighted(node, x, i[:2], axes, [(tap, i[0], *i[2:]) for tap in r])

    result = node.reduce("add", x.shape[:2] + grid.shape[1:-1], [_TAPS[mode]] * len(axes), term)
    return converted(node, result, x.dtype)


@operator("AffineGrid")
def affine_grid(node: Context, theta: Tensor, size: Tensor) -> Tensor:
    shape = requested_shape(node, size)
    if len(shape) not in (4, 5):
        node.fail(f"its size must have 4 or 5 numbers, not {shape}")
    rank = len(shape) - 2
    require_shape(node, theta, "theta", (shape[0], rank, rank + 1))

    def normalised(index: Index, extent: Index) -> Expr:
        place, count = as_float(index, theta.dtype), as_float(extent, theta.dtype)
        if node.attribute("align_corners"):
            return 2 * place / op("max", count - 1, 1) - 1
        return (2 * place + 1) / count - 1

    def element(i: Shape) -> Expr:
        terms = (theta[i[0], i[-1], k] * normalised(i[rank - k], shape[-1 - k]) for k in range(rank))
        return combined("add", terms) + theta[i[0], i[-1], rank]

    return node.compute((shape[0], *shape[2:], rank), element)


@operator("DeformConv")
def deformable_conv(
    node: Context, x: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    window = sliding_window(node, x.shape, weights.shape[2:])
    groups, fields = require_groups(node, x, weights), positive(node, "offset_group")
    (batch, channels), rank, area = x.shape[:2], x.rank - 2, product(window.kernel)
    per_field = divided(node, channels, fields, "channels")
    require_shape(node, offsets, "offset", (batch, fields * area * rank, *window.positions))
    require_shape(node, mask, "mask", (batch, fields * area, *window.positions))
    outer = (fields, *window.kernel)

    def taps(axis: int) -> _Taps:
        def point(i: Shape) -> Expr:
            position, row = i[-rank:], flatten(i[1:-rank], outer)
            regular = window.source(position, i[2:-rank])[axis] - window.before[axis]
            return offsets[(i[0], row * rank + axis, *position)] + regular

        return _taps(node, node.compute((batch, *outer, *window.positions), point), x.shape[2 + axis])

    axes = [taps(axis) for axis in range(rank)]

    def term(i: Shape, r: Shape) -> Expr:
        point = (i[0], i[1] // per_field, *i[2:])
        value = _weighted(node, x, i[:2], axes, [(*point, tap) for tap in r])
        return value if mask is None else value * mask[(i[0], flatten(point[1:-rank], outer), *i[-rank:])]

    samples = node.reduce("add", (batch, channels, *window.kernel, *window.positions), [2] * rank, term)
    filters, depth = weights.shape[0], weights.shape[1] * area
    columns = reshaped(node, samples, (batch, groups, depth, product(window.positions)))
    result = matmul(node, reshaped(node, weights, (groups, filters // groups, depth)), columns)
    return biased(node, reshaped(node, result, (batch, filters, *window.positions)), bias)


@dataclass(frozen=True, slots=True)
class _Bins:
    """RoiAlign's division of each region into bins, along one axis of the image."""

    node: Context
    regions: Tensor
    side: int  # 0 for the horizontal axis, 1 for the vertical
    count: int
    extent: Index

    def bounds(self, region: Index, number: Index) -> tuple[Expr, Expr]:
        """Return the start and the size of bin `number` of a region."""
        transforms = ("half_pixel", "output_half_pixel")
        centred = choice(self.node, "coordinate_transformation_mode", transforms, transforms[1]) == transforms[0]
        scale, shift = self.node.attribute("spatial_scale"), 0.5 if centred else 0
        start, end = (self.regions[region, self.side + k] * scale - shift for k in (0, 2))
        size = (end - start if centred else op("max", end - start, 1)) / self.count
        return start + size * number, size

    def onto_image(self, point: Expr) -> Expr:
        """Clamp a sample that is within a pixel of the image. Move any other to -2, where all its weights are zero."""
        return select((point < -1) | (point > self.extent), -2, clamp_value(point, 0, self.extent - 1))

    def taps(self, samples: int) -> _Taps:
        def point(i: Shape) -> Expr:
            start, size = self.bounds(*i[:2])
            return self.onto_image(start + (as_float(i[2], size.dtype) + 0.5) * size / samples)

        return _taps(self.node, self.node.compute((self.regions.shape[0], self.count, samples), point), self.extent)

    @property
    def tile(self) -> Index:
        return minimum(self.extent, REGION_TILE)

    def tiles(self, region: Index) -> tuple[Expr, Expr]:
        """Return the first pixel that a region's samples may touch, and how many tiles cover them all."""
        start, (last_start, size) = self.bounds(region, 0)[0], self.bounds(region, self.count - 1)
        first, last = (clamped_index(op("floor", end), self.extent) for end in (start, last_start + size + 1))
        return first, op("max", last - first, 0) / REGION_TILE + 1

    def pixel_weights(self, region: Index, first: Expr) -> tuple[Index, Tensor]:
        """Weigh the pixels of the tile from `first` on in each bin, for sampling_ratio=0: a bin has ceil(size) samples.

        Returns where the tile starts, and the weights. At the image's end it moves back, over pixels of no weight.
        """
        origin = op("min", first, self.extent - self.tile)

        def term(i: Shape, r: Shape) -> Expr:
            start, size = self.bounds(region, i[0])
            samples, pixel = op("ceil", size), cast(origin + i[1], size.dtype)
            sample = op("max", op("floor", (pixel - 1 - start) * samples / size - 0.5), 0) + r[0]
            point = self.onto_image(start + (sample + 0.5) * size / samples)
            counts = (sample < samples) & (origin + i[1] >= first)
            return select(counts, interpolation_weight("linear", pixel - point) / samples, 0)

        weights = self.node.reduce("add", (self.count, self.tile), [NEAR_SAMPLES], term)
        return self.node.lookup(_stored(self.node, origin), self.extent - self.tile + 1), weights


def _stored(node: Context, value: Expr) -> Expr:
    """Compute a scalar once, in a stage of its own."""
    return node.compute((), lambda _: value)[()]


def _adaptive_average(node: Context, x: Tensor, image: Index, region: Index, down: _Bins, across: _Bins) -> Tensor:
    """Average one region's bins, for sampling_ratio=0. The data decides its size, so a loop covers it with tiles."""
    bounds = (*down.tiles(region), *across.tiles(region))
    top, rows, left, columns = (_stored(node, bound) for bound in bounds)
    shape = (x.shape[1], down.count, across.count)

    def add_tile(t: Index, states: list[Tensor]) -> list[Tensor]:
        y0, vertical = down.pixel_weights(region, top + value_of(t) / columns * REGION_TILE)
        x0, horizontal = across.pixel_weights(region, left + op("rem", value_of(t), columns) * REGION_TILE)
        strips = node.reduce(
            "add",
            (*shape[:2], across.tile),
            [down.tile],
            lambda i, r: vertical[i[1], r[0]] * x[image, i[0], y0 + r[0], x0 + i[2]],
        )
        sums = node.reduce("add", shape, [across.tile], lambda i, r: strips[(*i[:2], *r)] * horizontal[i[2], r[0]])
        goes_on = node.compute((), lambda _: value_of(t + 1) < rows * columns)
        return [goes_on, node.compute(shape, lambda i: states[1][i] + sums[i])]

    most = ceil_div(down.extent, REGION_TILE) * ceil_div(across.extent, REGION_TILE)
    initial = [filled(node, (), True, BOOL), filled(node, shape, 0, x.dtype)]
    return while_loop(node, most, initial, add_tile, is_conditional=True)[1]


@operator("RoiAlign")
def roi_align(node: Context, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    require_rank(node, x, "input", 4, 4)
    require_rank(node, images, "batch_indices", 1, 1)
    require_shape(node, regions, "rois", (images.shape[0], 4))
    down = _Bins(node, regions, 1, positive(node, "output_height"), x.shape[2])
    across = _Bins(node, regions, 0, positive(node, "output_width"), x.shape[3])
    shape = (regions.shape[0], x.shape[1], down.count, across.count)
    samples, averages = node.attribute("sampling_ratio"), choice(node, "mode", ("avg", "max")) == "avg"

    def plane(i: Shape) -> Shape:
        return node.lookup(images[i[0]], x.shape[0]), i[1]

    if samples > 0:
        axes = [down.taps(samples), across.taps(samples)]

        def term(i: Shape, r: Shape) -> Expr:
            return _weighted(node, x, plane(i), axes, [(i[0], i[2], *r[:2]), (i[0], i[3], *r[2:])])

        result = node.reduce("add" if averages else "max", shape, (samples, 2, samples, 2), term)
        return pointwise(node, lambda total: total / samples**2, result) if averages else result
    if not averages:
        node.fail("mode 'max' needs a fixed number of samples", "export the model with a positive sampling_ratio")

    def average(region: Index, _: list[Tensor]) -> list[Tensor]:
        return [_adaptive_average(node, x, node.lookup(images[region], x.shape[0]), region, down, across)]

    return while_loop(node, shape[0], [], average)[0]

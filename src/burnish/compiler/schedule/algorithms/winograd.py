"""Winograd's method: a convolution along up to three axes, with 1.5 to 4 times fewer multiplications.

A tile of the output needs a patch of the input. Patch and weights are evaluated at some points along each axis,
multiplied there, and interpolated, as minimal_filter.py describes. One contraction becomes three stages:

    patches[tile, u, v, c]  = the input transform
    products[tile, u, v, k] = reduce_add(patches[tile + s, u, v, c] * weights[u, v, s, c, k] for s, c)
    output[...]             = the original epilogue, of the output transform

`s` numbers the segments of a long filter. With a dilation of d, a tile holds every d-th output, so d tiles interleave.
An 8-bit convolution has its patches and weights in int16, and stays exact (integer_filter.py).
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from burnish.compiler.graph.axes import dense_stage, merge_axes, rename_axes
from burnish.compiler.graph.patterns import Convolution, Slide, find_convolution
from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr, Op, Reduce, Tensor, cast, choose, combined, inside
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import (
    Index,
    Shape,
    Var,
    ceil_div,
    extents,
    flatten,
    minimum,
    nominal,
    product,
    unflatten,
)
from burnish.compiler.ir.node import substitute
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.scalars import FLOAT32, INT16, INT32, Array, DType
from burnish.compiler.schedule.algorithms.fast_sums import checked_sum, original_weight
from burnish.compiler.schedule.algorithms.integer_filter import IntegerFilter, are_exact, unscaled
from burnish.compiler.schedule.algorithms.minimal_filter import MinimalFilter
from burnish.target import Target

# By the number of axes. Each axis multiplies the rounding error, which these keep below 9 times the direct sum's.
MOST_POINTS = {1: 8, 2: 6, 3: 4}
TILE_SIZES = (2, 4, 6)

WEIGHT_BYTES_PER_CYCLE = 3  # that one core gets from main memory
TRANSFORM_CYCLES = 3  # for each vector of a patch or of its products, and each axis
DOWNLOAD_CYCLES = 2  # that a run must save for each byte that it adds to a web page's download
LEAST_GAIN = 1.2  # the estimated speed-up over the direct sum at which the method becomes the default

_FILTERS_AT_ONCE = 1024  # that are transformed together, so that their float64 values stay in the cache

Filters: TypeAlias = tuple[MinimalFilter | IntegerFilter, ...]  # one for each axis


@lru_cache(maxsize=256)
def tilings(conv: Convolution) -> dict[int, Filters]:
    """The tile sizes that are possible, each with its filters."""
    return {size: filters for size in TILE_SIZES if (filters := _filters(conv, size))}


def _filters(conv: Convolution, size: int) -> Filters:
    if conv.is_quantised:
        exact = tuple(IntegerFilter(size, slide.taps) for slide in conv.slides)
        return exact if are_exact(exact, nominal(conv.channel.extent)) else ()
    ways = [MinimalFilter.fitting(size, slide.taps, MOST_POINTS[len(conv.slides)]) for slide in conv.slides]
    return tuple(filter(None, ways)) if all(ways) else ()


def _operand_type(conv: Convolution) -> DType:
    """That of the transformed pixels and weights."""
    return INT16 if conv.is_quantised else FLOAT32


@lru_cache(maxsize=256)
def best_tile(conv: Convolution, target: Target) -> int:
    """Return the tile size that is estimated to be fastest, or 0 for the direct sum.

    Larger tiles need fewer multiplications but have larger weights, so memory bandwidth may limit them. WebAssembly
    is also charged for downloading those. A CPU that multiplies bytes does so at twice the rate of int16.
    """
    targets, item_bytes = target.variants or [target], _operand_type(conv).itemsize
    if conv.is_quantised and any(each.multiplies_bytes or "dotprod" in each.features for each in targets):
        return 0
    # The lanes that a unit computes in a cycle. Variants share one choice, which is made for a CPU in their middle.
    rates = [each.lanes(FLOAT32.itemsize) // (2 if each.splits_vectors else 1) for each in targets]
    lanes = math.isqrt(min(rates) * max(rates))
    channels, columns = nominal(conv.channel.extent), nominal(conv.column.extent)
    images = nominal(product(extents(conv.batch)), unknown=1)

    taps = math.prod(slide.taps for slide in conv.slides)
    download_cycles = DOWNLOAD_CYCLES * item_bytes * channels * columns if target.architecture == "wasm32" else 0

    def product_cycles(count: int, rows: int) -> float:
        cycles_per_byte = max(rows / (2 * lanes * FLOAT32.itemsize), 1 / WEIGHT_BYTES_PER_CYCLE)
        return count * channels * columns * item_bytes * cycles_per_byte

    def cycles(size: int) -> float:
        if size == 0:
            pixels = images * math.prod(map(_typical_extent, conv.slides))
            return product_cycles(taps, pixels) / LEAST_GAIN
        filters = tilings(conv)[size]
        tiles = images * math.prod(-(-_typical_extent(s) // (size * s.dilation)) * s.dilation for s in conv.slides)
        points, vectors = math.prod(each.span for each in filters), -(-channels // lanes) + -(-columns // lanes)
        transforms = tiles * points * vectors * TRANSFORM_CYCLES * len(filters)
        matrices = points * math.prod(each.segments for each in filters)
        return product_cycles(matrices, tiles) + transforms + (matrices - taps) * download_cycles

    return min((0, *tilings(conv)), key=cycles)


def _typical_extent(slide: Slide) -> int:
    """A long filter suggests a long axis, if that is free, even if it is only a fraction of a dimension."""
    extent = slide.place.extent
    return extent if isinstance(extent, int) else max(nominal(extent), 4 * slide.taps**2)


@dataclass(frozen=True, slots=True)
class _TransformedWeights(Recipe):
    """The filters evaluated at the points, as [*points, segments and channel, column]."""

    convolution: Convolution
    filters: Filters

    @property
    def shape(self) -> tuple[int, ...]:
        conv = self.convolution
        depth = math.prod(each.segments for each in self.filters) * nominal(conv.channel.extent)
        return *(each.span for each in self.filters), depth, nominal(conv.column.extent)

    def apply(self, weights: Array) -> Array:
        conv = self.convolution
        matrix: Array = np.ones((1, 1, 1))
        for each, slide in zip(self.filters, conv.slides, strict=True):
            matrix = np.kron(matrix, each.weight_transform(slide.taps))
        axes = (*(slide.tap for slide in conv.slides), conv.channel, conv.column)
        taps = evaluate(conv.weight, axes, {self.tensor: weights.reshape(-1)}).reshape(matrix.shape[-1], -1)
        matrix = matrix.reshape(-1, len(taps))
        transformed = np.empty((len(matrix), taps.shape[1]), _operand_type(conv))
        for start in range(0, taps.shape[1], _FILTERS_AT_ONCE):
            part = slice(start, start + _FILTERS_AT_ONCE)
            transformed[:, part] = matrix @ taps[:, part].astype(np.float64)
        return transformed.reshape(self.shape)


@lru_cache(maxsize=256)
def rewrite(stages: tuple[Stage, ...], size: int) -> tuple[tuple[Stage, ...], dict[Tensor, Recipe]]:
    """Return the three stages that replace a convolution and any padding before it, and their weights' recipe."""
    conv = find_convolution(stages[-1])
    assert conv is not None
    method = _Method(conv, size, stages[:-1])
    patches = method.patches()
    products = method.products(patches.output)
    three = patches, products, method.output(products, stages[-1])
    recipe = _TransformedWeights(conv.weight.tensor, conv, method.filters)
    return tuple(rename_axes(merge_axes(each)) for each in three), {method.weights: recipe}


@lru_cache(maxsize=256)
def products_stage(conv: Convolution, size: int) -> Stage:
    """Return only the stage that multiplies. It tells the cost, and is far quicker to write than the transforms."""
    method = _Method(conv, size, ())
    shape = (*method.grid(for_patches=True), *extents(method.points), method.channel.extent)
    return method.products(Tensor("patches", (product(shape),), method.weights.dtype, "variable"))


class _Method:
    """Writes the three stages. A tile's coordinates are those of the batch, and a number and a phase for each axis."""

    def __init__(self, conv: Convolution, size: int, padding: Sequence[Stage]) -> None:
        self.conv, self.size, self.padding, self.filters = conv, size, padding, tilings(conv)[size]
        self.points = tuple(Var(each.span, f"u{n}") for n, each in enumerate(self.filters))
        self.channel, self.column = Var(conv.channel.extent, "c"), Var(conv.column.extent, "k")
        self.segments = tuple(each.segments for each in self.filters)
        self.weight_shape = (*extents(self.points), *self.segments, self.channel.extent, self.column.extent)
        self.weights = Tensor("weights", (product(self.weight_shape),), _operand_type(conv), "constant")

    def grid(self, *, for_patches: bool) -> Shape:
        """The extents of the tiles' coordinates. The last tile's further segments need patches beyond it."""
        sizes = list(extents(self.conv.batch))
        for slide, segments in zip(self.conv.slides, self.segments, strict=True):
            count = ceil_div(slide.place.extent, self.size * slide.dilation)
            sizes += [count + segments - 1 if for_patches else count, slide.dilation]
        return tuple(sizes)

    def places(self, tile: Shape, offsets: Shape) -> list[Index]:
        """The position, along each axis, of the pixel at `offsets` in a tile."""
        numbers, phases = tile[len(self.conv.batch) :: 2], tile[len(self.conv.batch) + 1 :: 2]
        parts = zip(self.conv.slides, numbers, phases, offsets, strict=True)
        return [(number * self.size + offset) * slide.dilation + phase for slide, number, phase, offset in parts]

    def pixel(self, tile: Shape, places: Sequence[Index]) -> Expr:
        """One pixel of the padded input, with the padding stage inlined."""
        conv = self.conv
        padded = [Var(_padded_extent(slide), f"p{n}") for n, slide in enumerate(conv.slides)]
        names: dict[Var, Index] = dict(zip(conv.batch, tile, strict=False)) | {conv.channel: self.channel}
        for slide, axis in zip(conv.slides, padded, strict=True):
            names |= {slide.place: axis, slide.tap: 0}
        load = substitute(conv.pixel, names)
        source: Expr = load
        for stage in self.padding:
            index = unflatten(load.indices[0], extents(stage.axes))
            source = substitute(stage.body, dict(zip(stage.axes, index, strict=True)))
        return substitute(source, dict(zip(padded, places, strict=True)))

    def weight(self, points: Shape, segments: Shape) -> Expr:
        return self.weights[flatten((*points, *segments, self.channel, self.column), self.weight_shape)]

    def patches(self) -> Stage:
        axes, tile = axes_for(self.grid(for_patches=True), "t")

        def pixel(offsets: tuple[int, ...]) -> Expr:
            """A patch that overhangs the input repeats its edge there, for outputs that are not stored."""
            ends = zip(self.places(tile, offsets), self.conv.slides, strict=True)
            value = self.pixel(tile, [minimum(place, _padded_extent(slide) - 1) for place, slide in ends])
            return cast(value, self.weights.dtype)

        values = self._along_each_axis([each.transform_input for each in self.filters], pixel)
        spectrum = choose(flatten(self.points, extents(self.points)), values)
        return dense_stage("patches", (*axes, *self.points, self.channel), spectrum, "map")

    def products(self, patches: Tensor) -> Stage:
        """One matrix product for each point."""
        axes, tile = axes_for(self.grid(for_patches=False), "t")
        segment_axes, segments = axes_for(self.segments, "s")
        further = list(tile)
        for number, segment in enumerate(segments):
            further[len(self.conv.batch) + 2 * number] += segment
        rest = (*self.points, self.channel)
        patch = patches[flatten((*further, *rest), (*self.grid(for_patches=True), *extents(rest)))]
        factors: tuple[Expr, ...] = patch, self.weight(self.points, segments)
        if self.conv.is_quantised:
            factors = tuple(cast(factor, INT32) for factor in factors)
        total = Reduce("add", (*segment_axes, self.channel), Op("mul", factors))
        return dense_stage("products", (*axes, *self.points, self.column), total, "contraction")

    def output(self, products: Stage, stage: Stage) -> Stage:
        """The output transform, and the epilogue of the original `stage`."""
        conv, (axes, tile) = self.conv, axes_for(self.grid(for_patches=False), "t")
        offsets = tuple(Var(self.size, f"y{n}") for n in range(len(conv.slides)))
        places = self.places(tile, offsets)

        def product_at(points: tuple[int, ...]) -> Expr:
            return substitute(products.output[products.index], dict(zip(self.points, points, strict=True)))

        results = self._along_each_axis([each.transform_output for each in self.filters], product_at)
        fast = choose(flatten(offsets, extents(offsets)), results)
        if conv.is_quantised:
            result = unscaled(fast, math.prod(each.scale for each in self.filters if isinstance(each, IntegerFilter)))
        else:
            result = self._checked(fast, product_at, tile, places)
        values: dict[Var, Index] = dict(zip(conv.batch, tile, strict=False)) | {conv.column: self.column}
        values.update(zip((slide.place for slide in conv.slides), places, strict=True))
        epilogue = stage.substitute({**values, stage.reductions[0]: result})
        within = combined("and", (inside(values[slide.place], slide.place.extent) for slide in conv.slides))
        return replace(epilogue, axes=(*axes, *offsets, self.column), where=within, family="map")

    def _checked(
        self, fast: Expr, product_at: Callable[[tuple[int, ...]], Expr], tile: Shape, places: Sequence[Index]
    ) -> Expr:
        """A sum in float32, with the direct one to fall back on."""
        slides, filters = self.conv.slides, [each for each in self.filters if isinstance(each, MinimalFilter)]
        tested = list(map(product_at, itertools.product(*(each.telling_points for each in filters))))
        taps = tuple(Var(slide.taps, f"tap{n}") for n, slide in enumerate(slides))
        reached = [place + tap * slide.dilation for place, tap, slide in zip(places, taps, slides, strict=True)]
        term = self.pixel(tile, reached) * self._original_weight(filters, taps)
        return checked_sum(fast, tested, self.column, (*taps, self.channel), term)

    def _original_weight(self, filters: Sequence[MinimalFilter], taps: Sequence[Var]) -> Expr:
        """A weight of the direct sum, to fall back on, recovered from the transformed ones."""
        parts = []
        for triples in itertools.product(*map(MinimalFilter.inverse_weight_transform, filters, taps)):
            factors, points, segments = zip(*triples, strict=True)
            parts.append(combined("mul", factors) * self.weight(points, segments))
        return original_weight(parts)

    def _along_each_axis(
        self,
        transforms: Sequence[Callable[[Sequence[Expr]], list[Expr]]],
        element: Callable[[tuple[int, ...]], Expr],
    ) -> list[Expr]:
        """Transform a line, a square or a cube of elements along one axis after another, to a row-major list."""
        values = np.empty([each.span for each in self.filters], object)
        for place in np.ndindex(values.shape):
            values[place] = element(place)
        for axis, transform in enumerate(transforms):
            values = np.apply_along_axis(lambda line, apply: np.array(apply(list(line))), axis, values, transform)
        return list(values.flat)


def _padded_extent(slide: Slide) -> Index:
    return slide.place.extent + (slide.taps - 1) * slide.dilation

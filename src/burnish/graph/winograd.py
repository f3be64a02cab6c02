"""Winograd's minimal filtering: a 3x3 convolution with 2.25 or 4 times fewer multiplications.

An m x m tile of the output needs an n x n patch of the input, where n = m + 2. Patch and weights are evaluated as
polynomials at n points along each axis, multiplied there, and interpolated. One contraction becomes three stages:

    patches[tile, u, v, c]  = the input transform
    products[tile, u, v, k] = reduce_add(patches[tile, u, v, c] * weights[u, v, c, k] for c)
    output[...]             = the original epilogue, of the output transform

The points are 0, infinity and pairs of opposite numbers, whose even and odd terms are shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from burnish.graph.families import column_axes, contraction_operands
from burnish.graph.fusion import is_padding
from burnish.graph.simplify import definitions, remove_unused
from burnish.ir.evaluate import evaluate
from burnish.ir.expr import Expr, Load, Lookup, Op, Reduce, Tensor, choose, inside, op
from burnish.ir.graph import Graph, Stage, axes_for
from burnish.ir.index import Pair, Symbol, Var, ceil_div, extents, minimum, nominal, product
from burnish.ir.node import contains, free_in, substitute
from burnish.ir.scalars import FLOAT32, Array
from burnish.target import Target

# By tile size. Points whose product is near 1 round several times less than the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}

WEIGHT_BYTES_PER_CYCLE = 3  # that one core gets from main memory
TRANSFORM_CYCLES = 6  # for each vector of a patch or of its products
LEAST_GAIN = 1.2


@dataclass(frozen=True, slots=True)
class _Convolution:
    """sum of pixel[*batch, channel, y + dy, x + dx] * weight[channel, dy, dx, column], with the axes in any order."""

    pixel: Load
    weight: Load
    batch: tuple[Var, ...]
    places: tuple[Var, ...]  # y and x
    taps: tuple[Var, ...]  # dy and dx
    channel: Var
    column: Var


def use_winograd(graph: Graph, target: Target) -> Graph:
    paddings = {tensor: stage for tensor, stage in definitions(graph).items() if is_padding(stage.body)}
    constants, labels, stages = dict(graph.constants), dict(graph.labels), []
    for number, stage in enumerate(graph.stages):
        if (convolution := _match(stage)) and (size := _best_tile(convolution, target)):
            filters = evaluate(
                convolution.weight, (*convolution.taps, convolution.channel, convolution.column), constants
            )
            array = _transform_weights(filters, _POINTS[size])
            weights = Tensor(f"w{number}", array.shape, FLOAT32, "constant")
            constants[weights], labels[weights.name] = array, labels.get(convolution.weight.tensor.name, weights.name)
            stages += _rewrite(stage, convolution, size, weights, paddings.get(convolution.pixel.tensor))
        else:
            stages.append(stage)
    return remove_unused(replace(graph, stages=tuple(stages), constants=constants, labels=labels))


def _match(stage: Stage) -> _Convolution | None:
    if stage.family != "contraction" or extents(stage.inner_axes)[1:] != (3, 3):
        return None
    (pixel, weight), (channel, *taps), columns = contraction_operands(stage), stage.inner_axes, column_axes(stage)
    if not isinstance(pixel, Load) or not isinstance(weight, Load) or len(columns) != 1:
        return None
    if weight.dtype != FLOAT32 or weight.tensor.role != "constant" or weight.free != {channel, *taps, *columns}:
        return None
    if contains(Lookup, pixel, weight) or contains(Symbol, weight, channel.extent, columns[0].extent):
        return None
    # A place slides with a tap if a step forward along one and back along the other changes nothing.
    places = [
        axis
        for tap in taps
        for axis in stage.axes
        if tap in pixel.free and substitute(pixel, {axis: axis + 1, tap: tap - 1}) is pixel
    ]
    batch = tuple(axis for axis in stage.axes if axis not in (*places, *columns))
    if len(set(places)) != 2 or len(places) != 2 or contains(Pair, *(i for i in pixel.indices if free_in(i) & {*taps})):
        return None
    return _Convolution(pixel, weight, batch, tuple(places), tuple(taps), channel, columns[0])


def _best_tile(convolution: _Convolution, target: Target) -> int | None:
    """The tile size that is expected to be fastest, or None for the direct sum. Larger tiles swell the weights."""
    lanes = target.lanes(FLOAT32.itemsize)
    channels, columns, height, width = map(
        nominal, extents((convolution.channel, convolution.column, *convolution.places))
    )
    images = nominal(product(extents(convolution.batch)), unknown=1)

    def cycles(size: int) -> float:
        tiles, points = images * -(-height // size) * -(-width // size), (size + 2) ** 2
        products = points * channels * columns * max(tiles / (2 * lanes), FLOAT32.itemsize / WEIGHT_BYTES_PER_CYCLE)
        vectors = -(-channels // lanes) + -(-columns // lanes)
        return products / LEAST_GAIN if size == 1 else products + tiles * points * vectors * TRANSFORM_CYCLES

    best = min((1, *_POINTS), key=cycles)
    return best if best in _POINTS else None


def _rewrite(stage: Stage, conv: _Convolution, size: int, weights: Tensor, padding: Stage | None) -> list[Stage]:
    points, span = _POINTS[size], size + 2
    counts = [ceil_div(place.extent, size) for place in conv.places]
    tile_axes, tile = axes_for([*extents(conv.batch), *counts], "t")
    corner = [index * size for index in tile[-2:]]
    batch = dict(zip(conv.batch, tile, strict=False))
    u, v, channel, column = Var(span, "u"), Var(span, "v"), Var(conv.channel.extent, "c"), Var(conv.column.extent, "k")

    def buffer(name: str, last: Var) -> Tensor:
        shape = (*extents(conv.batch), *counts, span, span, last.extent)
        return Tensor(f"{weights.name}_{name}", shape, FLOAT32, "variable")

    def pixel(*offset: int) -> Expr:
        """A patch that overhangs the input repeats its edge there, for outputs that are not stored."""
        place = [
            minimum(start + n, axis.extent + 1) for start, n, axis in zip(corner, offset, conv.places, strict=True)
        ]
        values = batch | dict(zip((*conv.places, *conv.taps, conv.channel), (*place, 0, 0, channel), strict=True))
        load = substitute(conv.pixel, values)
        return load if padding is None or padding.region is not stage.region else padding.at(load.indices)

    patches, products = buffer("patches", channel), buffer("products", column)
    spectrum = choose(u * span + v, _both_axes(_transform_input, points, span, pixel))
    total = Reduce("add", (channel,), Op("mul", (patches[(*tile, u, v, channel)], weights[u, v, channel, column])))

    dy, dx = Var(size, "y"), Var(size, "x")
    place = [corner[0] + dy, corner[1] + dx]
    results = _both_axes(_transform_output, points, span, lambda u, v: products[(*tile, u, v, column)])
    values = batch | dict(zip((*conv.places, conv.column), (*place, column), strict=True))
    epilogue = stage.substitute({**values, stage.reductions[0]: choose(dy * size + dx, results)})
    within = inside(place[0], conv.places[0].extent) & inside(place[1], conv.places[1].extent)

    def filling(tensor: Tensor, last: Var, body: Expr) -> Stage:
        return replace(stage, output=tensor, axes=(*tile_axes, u, v, last), index=(*tile, u, v, last), body=body)

    return [
        replace(filling(patches, channel, spectrum), family="map"),
        filling(products, column, total),
        replace(epilogue, axes=(*tile_axes, dy, dx, column), where=within, family="map"),
    ]


def _both_axes(
    transform: Callable[[Sequence[Expr], Sequence[float]], list[Expr]],
    points: Sequence[float],
    span: int,
    element: Callable[[int, int], Expr],
) -> list[Expr]:
    """The transformed square, row by row."""
    columns = [transform([element(y, x) for y in range(span)], points) for x in range(span)]
    return [value for row in zip(*columns, strict=True) for value in transform(row, points)]


def _weighted(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    (factor, total), *rest = sorted(zip(factors, values, strict=False), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else op("fma", value, factor, total)
    return total


def _vanishing_at(points: Sequence[float]) -> list[float]:
    """The polynomial in x*x that is zero at these points and their opposites, lowest power first."""
    return [float(factor) for factor in np.polynomial.polynomial.polyfromroots(np.square(points))]


def _transform_input(pixels: Sequence[Expr], points: Sequence[float]) -> list[Expr]:
    """The values for 0, for each pair of points, and for infinity."""
    values = [_weighted(_vanishing_at(points), pixels[0::2])]
    for point in points:
        others = _vanishing_at([other for other in points if other != point])
        even, odd = _weighted(others, pixels[2::2]), _weighted(others, pixels[1::2])
        values += [op("fma", odd, point, even), op("fma", odd, -point, even)]
    return [*values, _weighted(_vanishing_at(points), pixels[1::2])]


def _transform_output(products: Sequence[Expr], points: Sequence[float]) -> list[Expr]:
    at_zero, *paired, at_infinity = products
    pairs = list(zip(paired[0::2], paired[1::2], strict=True))
    values = []
    for power in range(len(paired)):
        terms = [plus - minus if power % 2 else plus + minus for plus, minus in pairs]
        ends = [at_zero] if power == 0 else [at_infinity] if power == len(paired) - 1 else []
        values.append(_weighted([*(point**power for point in points), 1], terms + ends))
    return values


def _transform_weights(filters: Array, points: Sequence[float]) -> Array:
    """From [3, 3, channel, column] to [u, v, channel, column]. The interpolation's divisors are folded in."""
    finite = [0.0, *(sign * point for point in points for sign in (1, -1))]
    rows = [np.power(p, range(3)) / np.prod([p - other for other in finite if other != p]) for p in finite]
    matrix = np.array([*rows, [0, 0, 1]])
    both = np.kron(matrix, matrix) @ filters.reshape(9, -1).astype(np.float64)
    return np.asarray(both, FLOAT32).reshape(len(matrix), len(matrix), *filters.shape[2:])

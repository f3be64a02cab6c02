"""Recognises the contractions that Winograd's or Strassen's method can compute."""

from dataclasses import dataclass
from functools import lru_cache

from burnish.compiler.graph.families import column_axes, contraction_operands, unconverted
from burnish.compiler.ir.expr import Load, Lookup
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import (
    Index,
    Symbol,
    Var,
    extents,
    is_affine,
    long_division,
    nominal,
    nonnegative,
    product,
    stride,
)
from burnish.compiler.ir.node import contains
from burnish.compiler.ir.scalars import FLOAT32, INT8, INT32, UINT8

FEWEST_CHANNELS = 8  # with fewer input channels, Winograd's transforms cost more than they save


@dataclass(frozen=True, slots=True)
class Slide:
    """One axis along which a filter slides: the input is read at place + tap * dilation."""

    place: Var
    tap: Var
    dilation: int

    @property
    def taps(self) -> int:
        return nominal(self.tap.extent)


@dataclass(frozen=True, slots=True)
class Convolution:
    """The sum of pixel[*batch, channel, y + dy, x + dx] * weight[channel, dy, dx, column], in any axis order."""

    pixel: Load
    weight: Load
    batch: tuple[Var, ...]
    slides: tuple[Slide, ...]  # one to three
    channel: Var
    column: Var

    @property
    def is_quantised(self) -> bool:
        return self.weight.dtype == INT8


@lru_cache(maxsize=256)
def find_convolution(stage: Stage) -> Convolution | None:
    """Match a flattened convolution of stride 1 along up to three axes, with constant weights and enough channels.

    It is of float32, or of uint8 pixels and int8 weights.
    """
    if stage.family != "contraction" or len(stage.inner_axes) not in (2, 3, 4):
        return None
    pixel, weight = contraction_operands(stage)
    if (unconverted(pixel).dtype, unconverted(weight).dtype, weight.dtype) == (UINT8, INT8, INT32):
        pixel, weight = unconverted(pixel), unconverted(weight)
    elif weight.dtype != FLOAT32:
        return None
    columns = column_axes(stage)
    *taps, channel = sorted(stage.inner_axes, key=lambda axis: nominal(axis.extent))
    if not isinstance(pixel, Load) or not isinstance(weight, Load) or len(columns) != 1:
        return None
    if weight.tensor.role != "constant" or weight.free != {channel, *taps, *columns}:
        return None
    if contains(Lookup, pixel, weight) or contains(Symbol, weight, *extents((*stage.inner_axes, *columns))):
        return None
    (offset,) = pixel.indices
    if not is_affine(offset) or nominal(channel.extent) < FEWEST_CHANNELS:
        return None
    slides = tuple(slide for tap in stage.inner_axes if tap in taps and (slide := _slide(stage, offset, tap)))
    places = {slide.place for slide in slides}
    if len(places) != len(taps):
        return None
    batch = tuple(axis for axis in stage.axes if axis not in (*places, *columns))
    return Convolution(pixel, weight, batch, slides, channel, columns[0])


def _slide(stage: Stage, offset: Index, tap: Var) -> Slide | None:
    """Find the output axis of which `tap` takes a whole number of steps in the input, and the fewest."""
    slides = []
    for place in stage.axes:
        if step := stride(offset, place):
            dilation, rest = long_division(stride(offset, tap) or 0, step)
            # A tap that goes beyond the end of the axis moves along another one, such as the rows of an image.
            if rest == 0 and isinstance(dilation, int) and dilation > 0 and not nonnegative(dilation - place.extent):
                slides.append(Slide(place, tap, dilation))
    return min(slides, key=lambda slide: slide.dilation, default=None)


# Below these sizes (M, and both N and K), Strassen's extra additions cost more than the product that it saves.
FEWEST_ROWS = 48
SHORTEST_SIDE = 256


@lru_cache(maxsize=256)
def suits_strassen(stage: Stage) -> bool:
    """Whether the stage is a large matrix product with constant float32 weights, and with even K and N."""
    if stage.family != "contraction" or column_axes(stage) != [stage.axes[-1]] or len(stage.axes) < 2:
        return False
    a, b = contraction_operands(stage)
    *rows, column = stage.axes
    depth = extents(stage.inner_axes)
    if not isinstance(a, Load) or not isinstance(b, Load) or b.dtype != FLOAT32 or b.tensor.role != "constant":
        return False
    if contains(Lookup, a, b) or contains(Symbol, b, column.extent, *depth) or b.free != {*stage.inner_axes, column}:
        return False
    if not is_affine(b.indices[0]):  # a tied embedding, which must not be stored again
        return False
    is_window = nominal(product(extents(rows)) * product(depth)) > nominal(a.tensor.size)  # its rows overlap
    sides = nominal(product(depth)), nominal(column.extent)
    is_even = depth[0] % 2 == 0 and column.extent % 2 == 0
    return is_even and not is_window and min(sides) >= SHORTEST_SIDE and nominal(product(extents(rows))) >= FEWEST_ROWS


SHORTEST_PAIRED_SIDE = 128  # N and K: below that, scaling the rows costs more than Winograd's inner product saves


def suits_pairing(stage: Stage) -> bool:
    """Whether the stage is a product or a convolution with constant float32 weights that is wide and deep enough."""
    if stage.family != "contraction" or column_axes(stage) != list(stage.axes[-1:]):
        return False
    a, b = contraction_operands(stage)
    if not isinstance(a, Load) or not isinstance(b, Load) or b.dtype != FLOAT32 or b.tensor.role != "constant":
        return False
    sides = product(extents(stage.inner_axes)), stage.axes[-1].extent
    return not contains(Lookup, a) and all(nonnegative(side - SHORTEST_PAIRED_SIDE) for side in sides)

"""Windows that slide along any number of spatial axes, and convolution."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add, sub

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.integers import centred, less_product, stored_as, summed
from burnish.compiler.frontend.ops.norms import per_channel
from burnish.compiler.frontend.ops.products import rounded_operands, times
from burnish.compiler.frontend.ops.scales import broadcast_parameter, integer_operands, rescaled
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import padded, reshaped
from burnish.compiler.ir.expr import Expr, Operand, Tensor, cast, combined
from burnish.compiler.ir.index import Index, Shape, ceil_div, maximum, minimum, nominal, product
from burnish.compiler.ir.scalars import INT8, INT32, UINT8

# With this many output pixels, Winograd's method in float32 beats the direct sum in bfloat16, so float32 is kept.
# With AMX the direct sum in bfloat16 is faster at every size.
FEWEST_WINOGRAD_POSITIONS = 100
# A convolution is summed tap by tap if it is dilated this widely, and at most this share of its products meets a pixel.
WIDE_DILATION, MOST_USEFUL_SHARE, MOST_SEPARATE_TAPS = 8, 0.6, 9
LARGE_SIDE = 1024  # what a free height or width is taken to be for that


@dataclass(frozen=True, slots=True)
class Window:
    """The geometry of a sliding window. Each field has one entry for each spatial axis."""

    kernel: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape  # padding
    after: Shape
    overhang: Shape  # how far ceil_mode lets the last window reach beyond the padding
    positions: Shape  # the output's extents

    def source(self, position: Shape, tap: Shape) -> Shape:
        """Return the index in the padded input of one tap of the window at an output position."""
        parts = zip(position, self.strides, tap, self.dilations, strict=True)
        return tuple(index * stride + offset * dilation for index, stride, offset, dilation in parts)

    @property
    def taps(self) -> Iterator[Shape]:
        return itertools.product(*(range(nominal(extent)) for extent in self.kernel))

    def overlap(self, shape: Shape, tap: Shape) -> tuple[Shape, Shape]:
        """The first output position at which a tap meets an input of this shape, and how many do. Strides are 1."""
        starts, counts = [], []
        for axis, extent in enumerate(shape):
            shift, positions = self.before[axis] - tap[axis] * self.dilations[axis], self.positions[axis]
            starts.append(minimum(maximum(shift, 0), positions))
            counts.append(maximum(minimum(extent + shift, positions) - maximum(shift, 0), 0))
        return tuple(starts), tuple(counts)

    def pad(self, node: Context, x: Tensor, fill: Operand) -> Tensor:
        after = (end + more for end, more in zip(self.after, self.overhang, strict=True))
        return padded(node, x, (0, 0, *self.before), (0, 0, *after), fill)

    def pool(self, node: Context, operation: str, x: Tensor) -> Tensor:
        shape = x.shape[:2] + self.positions
        return node.reduce(operation, shape, self.kernel, lambda i, tap: x[i[:2] + self.source(i[2:], tap)])


def per_axis(node: Context, name: str, least: int, count: int) -> list[int]:
    """Return a list attribute that has `count` entries of at least `least`, which is also their default."""
    values: list[int] = node.attribute(name) or [least] * count
    if len(values) != count or min(values) < least:
        node.fail(f"its {name} must be {count} numbers of at least {least}, not {values}")
    return values


def spacing(node: Context, shape: Shape, kernel: Shape) -> tuple[list[int], list[int], list[int]]:
    """Return the node's strides, dilations and pads, checked against the input's and the kernel's shapes."""
    rank = len(kernel)
    if rank == 0 or len(shape) != rank + 2:
        node.fail(f"the kernel shape {list(kernel)} does not fit an input of shape {list(shape)}")
    declared = node.attribute("kernel_shape") or kernel
    cause = f"its kernel_shape differs from that of its weights, {list(kernel)}"
    if len(declared) != rank:
        node.fail(cause)
    for extent, other in zip(kernel, declared, strict=True):
        node.require_equal(extent, other, cause)
        node.require(extent - 1, f"the kernel shape {list(kernel)} is empty")
    return per_axis(node, "strides", 1, rank), per_axis(node, "dilations", 1, rank), per_axis(node, "pads", 0, 2 * rank)


def padding_mode(node: Context) -> str:
    return str(choice(node, "auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""), "") or "NOTSET")


def sliding_window(node: Context, shape: Shape, kernel: Shape) -> Window:
    strides, dilations, pads = spacing(node, shape, kernel)
    rank, mode = len(kernel), padding_mode(node)
    window_fields = []
    for axis, (extent, stride) in enumerate(zip(shape[2:], strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before: Index = pads[axis] if mode == "NOTSET" else 0
        after: Index = pads[rank + axis] if mode == "NOTSET" else 0
        if mode.startswith("SAME"):
            total = maximum((ceil_div(extent, stride) - 1) * stride + span - extent, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        room = extent + before + after - span
        positions = ceil_div(extent, stride) if mode.startswith("SAME") else room // stride + 1
        overhang: Index = 0
        if node.attribute("ceil_mode") and not mode.startswith("SAME"):
            # A window that would start in the end padding is dropped.
            positions = minimum(ceil_div(room, stride) + 1, ceil_div(extent + before, stride))
            overhang = maximum((positions - 1) * stride - room, 0)
        node.require(positions - 1, f"the kernel size {list(kernel)} is larger than the padded input {list(shape)}")
        window_fields.append((before, after, overhang, positions))
    return Window(kernel, strides, dilations, *zip(*window_fields, strict=True))


def require_groups(node: Context, x: Tensor, weights: Tensor) -> int:
    groups: int = node.attribute("group")
    cause = f"weights of shape {list(weights.shape)} in {groups} groups do not fit an input of shape {list(x.shape)}"
    if groups < 1:
        node.fail(cause)
    node.require_equal(weights.shape[1] * groups, x.shape[1], cause)
    node.require_equal(weights.shape[0] % groups, 0, cause)
    return groups


def convolved(node: Context, x: Tensor, weights: Tensor, window: Window, fill: Operand = 0) -> Tensor:
    groups = require_groups(node, x, weights)
    filters, depth = weights.shape[:2]
    is_for_winograd = set(window.strides) == {1} and product(window.kernel) != 1 and not node.builder.has_amx
    if not is_for_winograd or nominal(product(window.positions)) < FEWEST_WINOGRAD_POSITIONS:
        x, weights = rounded_operands(node, x, weights, depth)
    if groups == 1 and isinstance(fill, int) and fill == 0 and _is_mostly_padding(x, window):
        return _convolved_tap_by_tap(node, x, weights, window)
    source = window.pad(node, x, fill)

    def term(i: Shape, r: Shape) -> Expr:
        (image, group, member), channel, tap = i[:3], r[0], r[1:]
        pixel = source[(image, group * depth + channel, *window.source(i[3:], tap))]
        return times(pixel, weights[(group * (filters // groups) + member, channel, *tap)])

    grouped = node.reduce("add", (x.shape[0], groups, filters // groups, *window.positions), weights.shape[1:], term)
    return reshaped(node, grouped, (x.shape[0], filters, *window.positions))


def _is_mostly_padding(x: Tensor, window: Window) -> bool:
    """Whether most products would be with zeros, as in the widely dilated convolutions of DeepLab."""
    if len(window.kernel) != 2 or min(window.dilations) < WIDE_DILATION or set(window.strides) != {1}:
        return False
    if not isinstance(taps := product(window.kernel), int) or taps > MOST_SEPARATE_TAPS:
        return False
    useful = sum(nominal(product(window.overlap(x.shape[2:], tap)[1]), LARGE_SIDE) for tap in window.taps)
    return 0 < useful <= MOST_USEFUL_SHARE * taps * nominal(product(window.positions), LARGE_SIDE)


def _convolved_tap_by_tap(node: Context, x: Tensor, weights: Tensor, window: Window) -> Tensor:
    """Add up a 1x1 convolution for each tap, of only those pixels that the tap meets."""

    def part(tap: Shape, starts: Shape, counts: Shape) -> Tensor:
        def term(i: Shape, r: Shape) -> Expr:
            source = window.source(tuple(map(add, starts, i[2:])), tap)
            return times(x[(i[0], r[0], *map(sub, source, window.before))], weights[(i[1], r[0], *tap)])

        sums = node.reduce("add", (x.shape[0], weights.shape[0], *counts), weights.shape[1:2], term)
        rests = map(sub, window.positions, map(add, starts, counts))
        return padded(node, sums, (0, 0, *starts), (0, 0, *rests), 0)

    overlaps = {tap: window.overlap(x.shape[2:], tap) for tap in window.taps}
    parts = [part(tap, starts, counts) for tap, (starts, counts) in overlaps.items() if 0 not in counts]
    return pointwise(node, lambda *values: combined("add", values), *parts)


def biased(node: Context, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else pointwise(node, lambda y, bias: y + bias, x, per_channel(node, bias, x, "bias"))


def conv(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return biased(node, convolved(node, x, weights, sliding_window(node, x.shape, weights.shape[2:])), bias)


def integer_conv(node: Context, x: Tensor, x_zero: Tensor | None, w: Tensor, w_zero: Tensor | None) -> Tensor:
    """The convolution of x - x_zero and w - w_zero. `x_zero` is a scalar, and `w_zero` one or one for each filter."""
    window, groups = sliding_window(node, x.shape, w.shape[2:]), require_groups(node, x, w)
    if groups > 1:  # rarely a matrix product, and so it would gain nothing from 8 bits
        return convolved(node, centred(node, x, x_zero), centred(node, w, w_zero), window)
    (x, x_zero), (w, w_zero) = stored_as(node, x, x_zero, UINT8), stored_as(node, w, w_zero, INT8)
    fill, ones = node.scalar(x_zero, "zero point"), (1,) * len(window.kernel)

    def by_filter(values: Tensor) -> Tensor:
        return reshaped(node, values, (values.size, *ones))

    def window_sums() -> Tensor:
        pixels = window.pad(node, summed(node, x, range(1, 2)), cast(fill, INT32) * x.shape[1])
        return window.pool(node, "add", pixels)

    sums = convolved(node, x, w, window, fill)
    sums = less_product(node, sums, x_zero, lambda: by_filter(summed(node, centred(node, w, w_zero), range(1, w.rank))))
    return less_product(node, sums, by_filter(w_zero), window_sums)


@operator("Conv")
def conv_operator(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """If both operands are dequantised, the convolution is computed exactly on their integers."""
    found = integer_operands(node, x, weights, 0, product(weights.shape[1:]))
    if found is None:
        return conv(node, x, weights, bias)
    pixels, filters, scale = found
    sums = integer_conv(node, pixels.values, pixels.zero, filters.values, filters.zero)
    return biased(node, rescaled(node, sums, broadcast_parameter(node, scale, sums, 1, "scale")), bias)

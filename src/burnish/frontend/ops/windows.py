"""Convolution and pooling: reductions over a window that slides along any number of spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.frontend.context import Context
from burnish.frontend.ops.broadcast import pointwise
from burnish.frontend.ops.norms import per_channel
from burnish.frontend.ops.products import times
from burnish.frontend.ops.table import operator
from burnish.frontend.ops.views import padded, reshaped
from burnish.ir.expr import Expr, Tensor, const
from burnish.ir.index import Index, Shape, ceil_div, maximum, minimum, product
from burnish.ir.scalars import lowest


@dataclass(frozen=True, slots=True)
class Window:
    """Each field has one entry for each spatial axis."""

    kernel: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    overhang: Shape  # how far ceil_mode lets the last window reach beyond the padding
    positions: Shape

    def source(self, position: Shape, tap: Shape) -> Shape:
        """Where a tap falls in the padded input."""
        parts = zip(position, self.strides, tap, self.dilations, strict=True)
        return tuple(index * stride + offset * dilation for index, stride, offset, dilation in parts)

    def pad(self, node: Context, x: Tensor, fill: float) -> Tensor:
        after = (end + more for end, more in zip(self.after, self.overhang, strict=True))
        return padded(node, x, (0, 0, *self.before), (0, 0, *after), fill)

    def pool(self, node: Context, operation: str, x: Tensor) -> Tensor:
        shape = x.shape[:2] + self.positions
        return node.reduce(operation, shape, self.kernel, lambda i, tap: x[i[:2] + self.source(i[2:], tap)])


def _window(node: Context, x: Tensor, kernel: Shape) -> Window:
    rank = len(kernel)
    if rank == 0 or x.rank != rank + 2:
        node.fail(f"the kernel shape {list(kernel)} does not fit an input of shape {list(x.shape)}")

    def per_axis(name: str, least: int, count: int = rank) -> list[int]:
        values: list[int] = node.attribute(name) or [least] * count
        if len(values) != count or min(values) < least:
            node.fail(f"its {name} must be {count} numbers of at least {least}, not {values}")
        return values

    strides, dilations, pads = per_axis("strides", 1), per_axis("dilations", 1), per_axis("pads", 0, 2 * rank)
    mode = node.attribute("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        node.fail(f"there is no auto_pad {mode!r}")
    columns = []
    for axis, (extent, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        node.require(kernel[axis] - 1, f"the kernel shape {list(kernel)} is empty")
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
        node.require(positions - 1, f"the kernel size {list(kernel)} is larger than the padded input {list(x.shape)}")
        columns.append((before, after, overhang, positions))
    return Window(kernel, strides, dilations, *zip(*columns, strict=True))


@operator("Conv")
def conv(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    window = _window(node, x, weights.shape[2:])
    groups, (filters, depth) = node.attribute("group"), weights.shape[:2]
    cause = f"weights of shape {list(weights.shape)} in {groups} groups do not fit an input of shape {list(x.shape)}"
    if groups < 1:
        node.fail(cause)
    node.same(depth * groups, x.shape[1], cause)
    node.same(filters % groups, 0, cause)
    if tuple(node.attribute("kernel_shape") or window.kernel) != window.kernel:
        node.fail(f"its kernel_shape differs from that of its weights, {list(window.kernel)}")
    source = window.pad(node, x, 0)

    def term(i: Shape, r: Shape) -> Expr:
        (image, group, member), channel, tap = i[:3], r[0], r[1:]
        pixel = source[(image, group * depth + channel, *window.source(i[3:], tap))]
        return times(pixel, weights[(group * (filters // groups) + member, channel, *tap)])

    grouped = node.reduce("add", (x.shape[0], groups, filters // groups, *window.positions), weights.shape[1:], term)
    result = reshaped(node, grouped, (x.shape[0], filters, *window.positions))
    if bias is None:
        return result
    return pointwise(node, lambda y, bias: y + bias, result, per_channel(node, bias, result, "bias"))


@operator("MaxPool")
def max_pool(node: Context, x: Tensor) -> Tensor:
    window = _window(node, x, tuple(node.attribute("kernel_shape")))
    return window.pool(node, "max", window.pad(node, x, lowest(x.dtype)))


@operator("AveragePool")
def average_pool(node: Context, x: Tensor) -> Tensor:
    window = _window(node, x, tuple(node.attribute("kernel_shape")))
    total = window.pool(node, "add", window.pad(node, x, 0))
    margin = 1 if node.attribute("count_include_pad") else 0
    if all(amount == 0 for amount in window.overhang + (() if margin else window.before + window.after)):
        return pointwise(node, lambda total: total / product(window.kernel), total)
    # The divisor is the same sum over ones.
    ones = node.compute((1, 1, *x.shape[2:]), lambda _: const(1, x.dtype))
    ones = padded(node, ones, (0, 0, *window.before), (0, 0, *window.after), margin)
    ones = padded(node, ones, (0,) * x.rank, (0, 0, *window.overhang), 0)
    return pointwise(node, lambda total, count: total / count, total, window.pool(node, "add", ones))

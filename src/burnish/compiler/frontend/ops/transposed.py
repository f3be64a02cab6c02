"""The transposes of the window operators. Each spreads an input element over a window of the output."""

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import divided, fixed, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.concat import concatenated
from burnish.compiler.frontend.ops.sources import filled, requested_shape
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.ops.windows import (
    Window,
    biased,
    convolved,
    padding_mode,
    per_axis,
    sliding_window,
    spacing,
)
from burnish.compiler.ir.expr import Expr, Tensor, guard, inside
from burnish.compiler.ir.index import Index, Shape, ceil_div, flatten, maximum, product, unflatten


def _zero_extended(node: Context, x: Tensor, axis: int, extent: Index) -> Tensor:
    """Append zeros along `axis` up to `extent`. This uses concatenation because, unlike padding, that is folded."""
    if extent == x.shape[axis]:
        return x
    rest = node.builder.tensor(replaced(x.shape, axis, extent - x.shape[axis]), x.dtype, str(node.origin))
    zeros = np.broadcast_to(np.zeros((), x.dtype), fixed(node, rest.shape, "shape of weights"))
    return concatenated(node, [x, node.builder.constant(zeros)], axis)


def _dilated(node: Context, weights: Tensor, axis: int, dilation: int) -> Tensor:
    """Put `dilation - 1` zeros after each weight along `axis`."""
    apart = reshaped(node, weights, replaced(weights.shape, axis, weights.shape[axis], 1))
    apart = _zero_extended(node, apart, axis + 1, dilation)
    return reshaped(node, apart, replaced(weights.shape, axis, weights.shape[axis] * dilation))


def _crop(node: Context, x: Tensor, kernel: Shape) -> tuple[list[Index], list[Index]]:
    """Return, for each spatial axis, where the output starts within the uncropped result, and its size."""
    strides, dilations, pads = spacing(node, x.shape, kernel)
    rank, mode = len(kernel), padding_mode(node)
    extra = per_axis(node, "output_padding", 0, rank)
    wanted = node.attribute("output_shape")
    if wanted and len(wanted) not in (rank, rank + 2):
        node.fail(f"its output_shape {wanted} does not fit an input of shape {list(x.shape)}")
    starts: list[Index] = []
    sizes: list[Index] = []
    for axis, extent in enumerate(x.shape[2:]):
        reach = strides[axis] * (extent - 1) + (kernel[axis] - 1) * dilations[axis] + 1 + extra[axis]
        if wanted or mode.startswith("SAME"):
            size = wanted[axis - rank] if wanted else extent * strides[axis]
            excess = maximum(reach - size, 0)
            start = excess // 2 if mode == "SAME_UPPER" else excess - excess // 2
        else:
            start, end = (pads[axis], pads[rank + axis]) if mode == "NOTSET" else (0, 0)
            size = reach - start - end
        node.require(size - 1, f"its output would have the size {size}")
        starts.append(start)
        sizes.append(size)
    return starts, sizes


@operator("ConvTranspose")
def conv_transpose(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute a transposed convolution by polyphase decomposition, which needs no zeros between the input's pixels.

    Output positions that are equal modulo the stride form a phase, and use the same taps of the kernel. So this is an
    ordinary convolution with a set of filters for each phase, whose results are then interleaved.
    """
    starts, sizes = _crop(node, x, weights.shape[2:])
    strides, dilations, _ = spacing(node, x.shape, weights.shape[2:])
    node.require_equal(
        weights.shape[0], x.shape[1], f"weights of shape {list(weights.shape)} do not fit {list(x.shape)}"
    )
    groups, members = positive(node, "group"), weights.shape[1]
    depth = divided(node, x.shape[1], groups, "channels")
    window_fields = []  # for each spatial axis, the fields of the equivalent convolution's Window
    for axis, (stride, dilation, start, size) in enumerate(zip(strides, dilations, starts, sizes, strict=True), 2):
        if stride > 1 and dilation > 1:
            weights, dilation = _dilated(node, weights, axis, dilation), 1
        count = ceil_div(weights.shape[axis], stride)
        weights = _zero_extended(node, weights, axis, count * stride)
        positions = (start + size - 1) // stride - start // stride + 1
        before = (count - 1) * dilation - start // stride
        after = positions + start // stride - x.shape[axis]
        window_fields.append((count, 1, dilation, before, after, 0, positions))
    window = Window(*zip(*window_fields, strict=True))
    filters = (groups, *strides, members)

    def weight(i: Shape) -> Expr:
        group, *phases, member = unflatten(i[0], filters)
        parts = zip(window.kernel, i[2:], strides, phases, strict=True)
        taps = ((count - 1 - tap) * stride + phase for count, tap, stride, phase in parts)
        return weights[(group * depth + i[1], member, *taps)]

    phased = convolved(node, x, node.compute((product(filters), depth, *window.kernel), weight), window)

    def element(i: Shape) -> Expr:
        parts = zip(i[2:], starts, strides, strict=True)
        places = [(index + start % stride, stride) for index, start, stride in parts]
        channel = flatten((i[1] // members, *(place % stride for place, stride in places), i[1] % members), filters)
        return phased[(i[0], channel, *(place // stride for place, stride in places))]

    return biased(node, node.compute((x.shape[0], groups * members, *sizes), element), bias)


@operator("Col2Im")
def columns_to_image(node: Context, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    require_rank(node, x, "input", 3, 3)
    block = tuple(requested_shape(node, block_shape))
    shape = (x.shape[0], divided(node, x.shape[1], product(block), "rows"), *requested_shape(node, image_shape))
    window = sliding_window(node, shape, block)
    node.require_equal(product(window.positions), x.shape[2], "it has the wrong number of blocks for the image")
    blocks = reshaped(node, x, (*shape[:2], *block, *window.positions))

    def term(i: Shape, tap: Shape) -> Expr:
        parts = zip(i[2:], window.before, tap, window.dilations, strict=True)
        corner = [index + before - offset * dilation for index, before, offset, dilation in parts]
        value = blocks[(*i[:2], *tap, *(start // stride for start, stride in zip(corner, window.strides, strict=True)))]
        for start, stride, count in zip(corner, window.strides, window.positions, strict=True):
            value = guard(inside(start // stride, count) & inside(start % stride, 1), value, 0)
        return value

    return node.reduce("add", shape, block, term)


@operator("MaxUnpool")
def max_unpool(node: Context, x: Tensor, offsets: Tensor, output_shape: Tensor | None = None) -> Tensor:
    kernel = tuple(node.attribute("kernel_shape"))
    strides, _, pads = spacing(node, x.shape, kernel)
    require_shape(node, offsets, "indices", x.shape)
    shape = list(x.shape[:2])
    for axis, extent in enumerate(x.shape[2:]):
        shape.append((extent - 1) * strides[axis] + kernel[axis] - pads[axis] - pads[len(kernel) + axis])
    if output_shape is not None:
        require_shape(node, output_shape, "output_shape", [x.rank])
        shape = requested_shape(node, output_shape)
    for extent in shape:
        node.require(extent, f"the shape {shape} has a negative dimension")
    zeros = filled(node, [product(shape)], 0, x.dtype)
    spread = node.scatter(zeros, x.shape, lambda i: (node.lookup(offsets[i], zeros.size),), lambda i: x[i])
    return reshaped(node, spread, shape)

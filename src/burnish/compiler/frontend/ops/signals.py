"""Fourier transforms, as products with a matrix of sines and cosines, and the mel filter bank."""

import math

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import one_index, one_number, require_rank, require_shape
from burnish.compiler.frontend.ops.resize import as_float
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.reader import element_type
from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr, Tensor, cast, op, select, value_of
from burnish.compiler.ir.graph import axes_for
from burnish.compiler.ir.index import Index, Shape, Symbol, minimum, nominal, product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.scalars import FLOAT64

MAX_STORED_BASIS = 1 << 23  # elements: a larger DFT matrix is computed at run time, not stored
# The first and middle terms of a real signal's spectrum are real, and a negative one has the phase +pi. But PyTorch
# exports atan2 in a form that gives -pi unless the imaginary part is above 0. Vocoders still work on onnxruntime, whose
# rounding errors tip it that way at lengths that are no power of two. So at those, the terms are turned by this angle.
TILT = 1e-18


def _transformed(node: Context, x: Tensor, axis: int, length: Index) -> Tensor:
    """Compute the DFT of the first `length` elements along `axis`. The last axis has the real and imaginary parts."""
    inverse, onesided = node.attribute("inverse"), node.attribute("onesided")
    to_real = bool(inverse and onesided)
    allowed = [1, 2]  # real or complex input
    if onesided:
        allowed = [2] if inverse else [1]
    if x.shape[-1] not in allowed:
        node.fail(f"the last dimension of its input must be {' or '.join(map(str, allowed))}, not {x.shape[-1]}")
    node.require(length - 1, f"its length must be at least 1, not {length}")
    half = length // 2 + 1
    input_extents = (minimum(x.shape[axis], half if to_real else length), x.shape[-1])
    output_extents = (half if onesided and not inverse else length, 1 if to_real else 2)
    tilts = not inverse and x.shape[-1] == 1 and isinstance(length, int) and length.bit_count() > 1

    def entry(i: Shape) -> Expr:
        """Return an element of the DFT matrix, indexed by the position and part of the input and then of the output."""
        n, part, k, result_part = i
        turn = as_float(n * k % length, FLOAT64) / as_float(length, FLOAT64)
        angle = turn * (2 * math.pi if inverse else -2 * math.pi)
        # Quarter turns are exact, so that a real signal's first and middle terms have no imaginary part.
        cosine = select(op("eq", op("abs", turn - 0.5), 0.25), 0, op("cos", angle))
        sine = select(op("eq", turn, 0.5), 0, op("sin", angle))
        value = select(op("eq", value_of(part), result_part), cosine, sine * as_float(result_part - part, FLOAT64))
        if tilts:
            is_real_term = op("eq", value_of(2 * k % length), 0) & op("eq", value_of(result_part), 1)
            value = select(is_real_term, cosine * -TILT, value)
        if to_real:  # the omitted conjugate terms double all but the zero and Nyquist frequencies
            value = select(op("eq", value_of(2 * n % length), 0), value, 2 * value)
        return cast(value / as_float(length, FLOAT64) if inverse else value, x.dtype)

    shape = input_extents + output_extents
    if find(Symbol, length, *shape) or nominal(product(shape)) > MAX_STORED_BASIS:
        basis = node.compute(shape, entry)
    else:
        axes, index = axes_for(shape)
        basis = node.builder.constant(evaluate(entry(index), axes, {}).reshape(tuple(map(nominal, shape))))
    return node.reduce(
        "add",
        (*replaced(x.shape, axis, output_extents[0])[:-1], output_extents[1]),
        input_extents,
        lambda i, r: x[(*replaced(i, axis, r[0])[:-1], r[1])] * basis[(*r, i[axis], i[-1])],
    )


@operator("DFT")
def fourier_transform(node: Context, x: Tensor, length: Tensor | None = None, along: Tensor | None = None) -> Tensor:
    axis = node.axis(node.attribute("axis", -2) if along is None else one_number(node, along, "axis"), x.rank)
    if axis == x.rank - 1:
        node.fail("the last axis holds the real and imaginary parts, and cannot be transformed")
    whole = 2 * (x.shape[axis] - 1) if node.attribute("inverse") and node.attribute("onesided") else x.shape[axis]
    return _transformed(node, x, axis, whole if length is None else one_index(node, length, "dft_length"))


@operator("STFT")
def short_time_transform(
    node: Context, x: Tensor, frame_step: Tensor, window: Tensor | None = None, frame_length: Tensor | None = None
) -> Tensor:
    require_rank(node, x, "signal", 2, 3)
    if x.rank == 2:  # PyTorch exports a real signal so, and onnxruntime takes it
        x = reshaped(node, x, (*x.shape, 1))
    step, length = one_index(node, frame_step, "frame_step"), x.shape[1] if window is None else window.size
    if frame_length is not None:
        length = one_index(node, frame_length, "frame_length")
    require_shape(node, window, "window", [length])
    node.require(minimum(step, length) - 1, "its frame_step and frame_length must be at least 1")
    node.require(x.shape[1] - length, f"its signal is shorter than a frame of {length}")

    def sample(i: Shape) -> Expr:
        value = x[i[0], i[1] * step + i[2], i[3]]
        return value if window is None else value * window[i[2]]

    frames = node.compute((x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]), sample)
    return _transformed(node, frames, 2, length)


@operator("MelWeightMatrix")
def mel_weights(node: Context, *inputs: Tensor) -> Tensor:
    names = ("num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz")
    bands, length, rate, low, high = (one_number(node, x, name) for x, name in zip(inputs, names, strict=True))
    if min(bands, length, rate) < 1 or not 0 <= low <= high < math.inf:
        node.fail("its sizes and sample rate must be positive, and its edges in order")
    dtype = element_type(node.attribute("output_datatype"), str(node.origin))
    start, end = np.log1p(np.array([low, high]) / 700).tolist()  # the mel scale, without its constant factor

    def corner(band: Index) -> Expr:
        hertz = 700 * op("expm1", start + as_float(band, FLOAT64) * ((end - start) / (bands + 2)))
        return op("floor", hertz * (length + 1) / rate)

    def weight(i: Shape) -> Expr:
        line, (left, peak, right) = as_float(i[0], FLOAT64), (corner(i[1] + k) for k in range(3))
        slope = select(line < peak, (line - left) / (peak - left), (right - line) / (right - peak))
        return cast(select(op("eq", line, peak), 1, op("max", slope, 0)), dtype)

    return node.compute((length // 2 + 1, bands), weight)

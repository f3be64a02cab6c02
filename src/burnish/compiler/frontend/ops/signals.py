"""Fourier transforms, as products with matrices of sines and cosines, and the mel filter bank."""

import math
from dataclasses import dataclass

import numpy as np

from burnish.compiler.frontend.context import Context, Element
from burnish.compiler.frontend.ops.arguments import one_index, one_number, require_rank, require_shape
from burnish.compiler.frontend.ops.resize import as_float
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.reader import element_type
from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr, Tensor, cast, guard, inside, op, select, value_of
from burnish.compiler.ir.graph import axes_for
from burnish.compiler.ir.index import Index, Shape, Symbol, minimum, nominal, product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.scalars import FLOAT64

LONGEST_DIRECT = 1024  # a longer transform is split into two shorter ones, if its length is fixed and no prime
MAX_STORED_BASIS = 1 << 23  # elements: a larger DFT matrix is computed at run time, not stored
# The first and middle terms of a real signal's spectrum are real, and a negative one has the phase +pi. But PyTorch
# exports atan2 in a form that gives -pi unless the imaginary part is above 0. Vocoders still work on onnxruntime, whose
# rounding errors tip it that way at lengths that are no power of two. So at those, the terms are turned by this angle.
TILT = 1e-18


def _transformed(node: Context, x: Tensor, axis: int, length: Index) -> Tensor:
    """Compute the DFT of the first `length` elements along `axis`. The last axis has the real and imaginary parts."""
    inverse, onesided = bool(node.attribute("inverse")), bool(node.attribute("onesided"))
    allowed = [1, 2]  # real or complex input
    if onesided:
        allowed = [2] if inverse else [1]
    if x.shape[-1] not in allowed:
        node.fail(f"the last dimension of its input must be {' or '.join(map(str, allowed))}, not {x.shape[-1]}")
    node.require(length - 1, f"its length must be at least 1, not {length}")
    tilts = not inverse and x.shape[-1] == 1 and isinstance(length, int) and length.bit_count() > 1
    return _Transform(length, inverse, onesided, tilts).apply(node, x, axis)


@dataclass(frozen=True, slots=True)
class _Transform:
    length: Index
    inverse: bool
    onesided: bool = False
    tilts: bool = False

    @property
    def to_real(self) -> bool:
        return self.inverse and self.onesided

    def apply(self, node: Context, x: Tensor, axis: int) -> Tensor:
        half = self.length // 2 + 1
        inputs = (minimum(x.shape[axis], half if self.to_real else self.length), x.shape[-1])
        outputs = (half if self.onesided and not self.inverse else self.length, 1 if self.to_real else 2)
        shape = (*replaced(x.shape, axis, outputs[0])[:-1], outputs[1])
        if isinstance(self.length, int) and self.length > LONGEST_DIRECT and (rows := _factor(self.length)) > 1:
            return node.compute(shape, self._factored(node, x, axis, inputs[0], rows))

        def entry(i: Shape) -> Expr:
            """Return an element of the DFT matrix, indexed by the input's position and part, and then the output's."""
            n, part, k, result_part = i
            value = self._rotation(n * k, part, result_part)
            if self.tilts:
                value = select(self._is_tilted(k, result_part), self._rotation(n * k, 0, 0) * -TILT, value)
            value = self._weighted(n, value)
            return cast(value / as_float(self.length, FLOAT64) if self.inverse else value, x.dtype)

        basis = _table(node, inputs + outputs, entry)
        return node.reduce(
            "add", shape, inputs, lambda i, r: x[(*replaced(i, axis, r[0])[:-1], r[1])] * basis[(*r, i[axis], i[-1])]
        )

    def _factored(self, node: Context, x: Tensor, axis: int, count: Index, rows: int) -> Element:
        """Take one step of Cooley and Tukey's method, on the first `count` elements and zeros after them.

        The signal is read as a matrix, row by row. Its columns are transformed, each element is turned by its twiddle
        factor, and then its rows are transformed. The spectrum is the result, read column by column.
        """
        columns = self.length // rows

        def sample(i: Shape) -> Expr:
            n = i[axis] * columns + i[axis + 1]
            return guard(inside(n, count), self._weighted(n, x[(*i[:axis], n, *i[axis + 2 :])]), 0)

        def turned(i: Shape) -> Expr:
            real, imaginary = (first[(*i[:-1], part)] * twiddles[i[axis], i[axis + 1], part, i[-1]] for part in (0, 1))
            return real + imaginary

        def term(i: Shape) -> Expr:
            place = (*i[:axis], i[axis] % rows, i[axis] // rows, *i[axis + 1 : -1])
            value = second[(*place, i[-1])]
            return select(self._is_tilted(i[axis], i[-1]), second[(*place, 0)] * -TILT, value) if self.tilts else value

        matrix = node.compute((*x.shape[:axis], rows, columns, *x.shape[axis + 1 :]), sample)
        first = _Transform(rows, self.inverse).apply(node, matrix, axis)
        twiddles = _table(node, (rows, columns, 2, 2), lambda i: cast(self._rotation(i[0] * i[1], *i[2:]), x.dtype))
        second = _Transform(columns, self.inverse).apply(node, node.compute(first.shape, turned), axis + 1)
        return term

    def _rotation(self, steps: Index, part: Index, result_part: Index) -> Expr:
        """Return an element of the 2x2 matrix that turns a complex number by `steps / length` of a circle."""
        turn = as_float(steps % self.length, FLOAT64) / as_float(self.length, FLOAT64)
        angle = turn * (2 * math.pi if self.inverse else -2 * math.pi)
        # Quarter turns are exact, so that a real signal's first and middle terms have no imaginary part.
        cosine = select(op("eq", op("abs", turn - 0.5), 0.25), 0, op("cos", angle))
        sine = select(op("eq", turn, 0.5), 0, op("sin", angle))
        return select(op("eq", value_of(part), result_part), cosine, sine * as_float(result_part - part, FLOAT64))

    def _is_first_or_middle(self, position: Index) -> Expr:
        return op("eq", value_of(2 * position % self.length), 0)

    def _is_tilted(self, position: Index, part: Index) -> Expr:
        return self._is_first_or_middle(position) & op("eq", value_of(part), 1)

    def _weighted(self, position: Index, value: Expr) -> Expr:
        """In half a spectrum, the omitted conjugate terms double all but the zero and Nyquist frequencies."""
        return select(self._is_first_or_middle(position), value, 2 * value) if self.to_real else value


def _factor(length: int) -> int:
    """Return the largest divisor up to the square root, or 1.

    An even length keeps an even quotient, so that its middle term meets no twiddle factor, and stays exactly real.
    """
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0 and length // n % 2 == length % 2)


def _table(node: Context, shape: Shape, entry: Element) -> Tensor:
    """Define a tensor that reads no other, as a constant unless it is large or depends on the dimensions."""
    axes, index = axes_for(shape)
    if find(Symbol, *shape, body := entry(index)) or nominal(product(shape)) > MAX_STORED_BASIS:
        return node.compute(shape, entry)
    return node.builder.constant(evaluate(body, axes, {}).reshape(tuple(map(nominal, shape))))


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

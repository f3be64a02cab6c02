"""Fourier transforms and the mel filter bank. A short transform is one matrix product, and a long one an FFT."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import join_branches, make_branch
from burnish.compiler.frontend.ops.arguments import one_index, one_number, require_rank, require_shape
from burnish.compiler.frontend.ops.fft import fft
from burnish.compiler.frontend.ops.resize import as_float
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.unit_roots import Roots, table
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.reader import element_type
from burnish.compiler.ir.expr import Const, Expr, Tensor, cast, guard, inside, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, minimum, nonnegative, product
from burnish.compiler.ir.scalars import FLOAT64

MOST_DIRECT_TERMS = 256  # multiply-adds for each point: up to here a product with the DFT matrix beats the FFT
LONGEST_FREE_DIRECT = 256  # the same for a free length, whose FFT costs more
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
    return _Transform(node, x, axis, length, inverse, onesided).result()


@dataclass(frozen=True, slots=True)
class _Transform:
    """The transform of `x` along `axis`, and the two ways to compute it."""

    node: Context
    x: Tensor
    axis: int
    length: Index
    inverse: bool
    onesided: bool

    @property
    def to_real(self) -> bool:
        return self.inverse and self.onesided

    @property
    def from_real(self) -> bool:
        return not self.inverse and self.x.shape[-1] == 1

    @property
    def tilts(self) -> bool:
        return self.from_real and isinstance(self.length, int) and self.length.bit_count() > 1

    @property
    def inputs(self) -> Shape:
        """The numbers of terms and of parts that are read."""
        return minimum(self.x.shape[self.axis], self.length // 2 + 1 if self.to_real else self.length), self.x.shape[-1]

    @property
    def outputs(self) -> tuple[Index, int]:
        return self.length // 2 + 1 if self.onesided and not self.inverse else self.length, 1 if self.to_real else 2

    @property
    def roots(self) -> Roots:
        return Roots(self.length, 1 if self.inverse else -1, self.x.dtype)

    def result(self) -> Tensor:
        if isinstance(self.length, int):
            longest = (self.length // 2 + 1 if self.to_real else self.length, self.x.shape[-1])
            is_short = nonnegative(MOST_DIRECT_TERMS * self.length - product(longest + self.outputs))
            return self._direct(self.inputs, self.outputs) if is_short else self._fast()
        is_short_now = value_of(self.length) <= LONGEST_FREE_DIRECT
        if isinstance(is_short_now, Const):
            return self._bounded_direct() if is_short_now.value else self._fast()
        short = make_branch(self.node, is_short_now, lambda: [self._bounded_direct()])
        return join_branches(self.node, short, make_branch(self.node, ~is_short_now, lambda: [self._fast()]))[0]

    def _shape(self, outputs: Shape) -> Shape:
        return *replaced(self.x.shape, self.axis, outputs[0])[:-1], outputs[1]

    def _direct(self, inputs: Shape, outputs: Shape) -> Tensor:
        """Multiply by the DFT matrix."""
        x, axis = self.x, self.axis

        def entry(i: Shape) -> Expr:
            """Return an element of the matrix, indexed by the input's position and part, and then the output's."""
            n, part, k, result_part = i
            value = self.roots.rotation(n, k, part, result_part)
            if self.tilts:
                value = select(self._vanishes(k, result_part), self.roots.power(n, k, 0) * -TILT, value)
            return self._scaled(self._weighted(n, value))

        basis = table(self.node, inputs + outputs, entry)

        def term(i: Shape, r: Shape) -> Expr:
            return x[(*replaced(i, axis, r[0])[:-1], r[1])] * basis[(*r, i[axis], i[-1])]

        return self.node.reduce("add", self._shape(outputs), inputs, term)

    def _bounded_direct(self) -> Tensor:
        """The direct form for a free length. Its matrix takes memory even in runs that skip it, so it is bounded."""
        inputs, outputs = ((minimum(n, LONGEST_FREE_DIRECT), parts) for n, parts in (self.inputs, self.outputs))
        result = self._direct(inputs, outputs)
        return self.node.compute(
            self._shape(self.outputs), lambda i: guard(inside(i[self.axis], outputs[0]), result[i], 0)
        )

    def _fast(self) -> Tensor:
        x, axis = self.x, self.axis

        def sample(i: Shape) -> Expr:
            return self._weighted(i[-2], x[(*i[:axis], i[-2], *i[axis:-2], i[-1])])

        def element(i: Shape) -> Expr:
            term = partial(spectrum, replaced(i, axis)[:-1], i[axis])
            if not self.from_real:
                return self._scaled(term(i[-1]))
            # Twiddle factors leave rounding errors in the parts that vanish, and their signs would decide the phase.
            vanishing = term(0) * -TILT if self.tilts else term(0) - term(0)
            return select(self._vanishes(i[axis], i[-1]), vanishing, term(i[-1]))

        signals = self.node.compute((*replaced(x.shape, axis)[:-1], *self.inputs), sample)
        spectrum = fft(self.node, signals, self.roots, *self.outputs)
        return self.node.compute(self._shape(self.outputs), element)

    def _is_first_or_middle(self, position: Index) -> Expr:
        return op("eq", value_of(position), 0) | op("eq", value_of(2 * position), self.length)

    def _vanishes(self, position: Index, part: Index) -> Expr:
        """Whether this part of a real signal's spectrum is always zero."""
        return self._is_first_or_middle(position) & op("eq", value_of(part), 1)

    def _weighted(self, position: Index, value: Expr) -> Expr:
        """In half a spectrum, the omitted conjugate terms double all but the zero and Nyquist frequencies."""
        return select(self._is_first_or_middle(position), value, 2 * value) if self.to_real else value

    def _scaled(self, value: Expr) -> Expr:
        return value / as_float(self.length, value.dtype) if self.inverse else value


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

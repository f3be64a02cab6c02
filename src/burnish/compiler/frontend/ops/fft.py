"""The fast Fourier transform, as ordinary stages: products with small DFT matrices, and maps between them.

A position is written in mixed radix, with an axis for each digit. Cooley and Tukey's method transforms along one digit
after the other, and multiplies by twiddle factors in between. For 512 points:

    y[k0, n1] = sum of x[32*n0 + n1] * w16**(n0*k0) over n0
    z[k0, k1] = sum of y[k0, n1] * w512**(k0*n1) * w32**(n1*k1) over n1        the spectrum at k0 + 16*k1

A radix as large as that takes more arithmetic than butterflies do, but it runs at a matrix product's rate, in few
passes over the data. A length that is free, or has a large prime factor, becomes a convolution by Bluestein's method.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeAlias

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.resize import as_float
from burnish.compiler.frontend.ops.unit_roots import Roots, complex_product, table
from burnish.compiler.frontend.ops.views import replaced
from burnish.compiler.ir.expr import Expr, Tensor, guard, inside
from burnish.compiler.ir.index import Index, Shape, ceil_div, flatten, minimum, product, unflatten

LARGEST_RADIX = 256  # for a larger prime factor, Bluestein's method takes less time
PASS_COST = 40  # a pass and its twiddle factors take as long as this much more radix would
FREE_RADIX = 32  # the one fixed radix in the transforms of a free length

# An element of a batch of complex sequences, by its index in the batch, its position and its part.
Sequences: TypeAlias = Callable[[Shape, Index, Index], Expr]


def fft(node: Context, x: Tensor, roots: Roots, count: Index, parts: int) -> Sequences:
    """Transform x[*batch, position, part], which is cut or padded with zeros to the length `roots.order`.

    Only the first `count` terms of the result may be read, and only `parts` parts of each.
    """
    if not isinstance(roots.order, int) or not (radices := _radices(roots.order)):
        return _bluestein(node, x, roots)
    given = minimum(x.shape[-2], roots.order)
    digits = _in_digits(node, x.shape[:-2], radices, x.shape[-1], given, lambda b, n, part: x[(*b, n, part)])
    wanted = (ceil_div(count, product(radices[:-1])), parts)
    spectrum = _cooley_tukey(node, digits, range(x.rank - 2, digits.rank - 1), roots.sign, wanted)
    return lambda b, k, part: spectrum[(*b, *unflatten(k, radices[::-1])[::-1], part)]


@cache
def _radices(length: int) -> tuple[int, ...]:
    """Return the factors of `length` that cost least, largest first, or none if a prime factor is too large."""
    options: list[tuple[int, ...]] = [(length,)] if length <= LARGEST_RADIX else []
    for radix in range(2, min(math.isqrt(length), LARGEST_RADIX) + 1):
        if length % radix == 0 and (rest := _radices(length // radix)):
            options.append(tuple(sorted((radix, *rest), reverse=True)))
    return min(options, key=lambda radices: sum(radices) + PASS_COST * len(radices), default=())


def _in_digits(node: Context, batch: Shape, radices: Shape, parts: Index, given: Index, element: Sequences) -> Tensor:
    """Define t[*batch, *digits, part], the most significant digit first. From position `given` on it is zero."""

    def padded(i: Shape) -> Expr:
        position = flatten(i[len(batch) : -1], radices)
        return guard(inside(position, given), element(i[: len(batch)], position, i[-1]), 0)

    return node.compute((*batch, *radices, parts), padded)


def _cooley_tukey(node: Context, x: Tensor, axes: Sequence[int], sign: int, wanted: Shape | None = None) -> Tensor:
    """Transform along the digits `axes`, the most significant first. In the result, the first is the least significant.

    `wanted` may give smaller extents for the result's last digit and for its parts.
    """
    *early, last = axes
    for number, axis in enumerate(early):
        x = _twiddled(node, _small_transform(node, x, axis, sign, (x.shape[axis], 2)), axis, axes[number + 1 :], sign)
    return _small_transform(node, x, last, sign, wanted or (x.shape[last], 2))


def _small_transform(node: Context, x: Tensor, axis: int, sign: int, wanted: Shape) -> Tensor:
    """Multiply by the DFT matrix along one digit. `wanted` has the numbers of terms and of parts in the result."""
    roots, (count, parts) = Roots(x.shape[axis], sign, x.dtype), wanted
    inputs = (x.shape[axis], x.shape[-1])
    # The matrix's last axes become those of the result in memory, and so real and imaginary parts get separate vectors.
    matrix = table(node, (*inputs, parts, count), lambda i: roots.rotation(i[0], i[3], i[1], i[2]))
    shape = (*replaced(x.shape, axis, count)[:-1], parts)
    return node.reduce(
        "add", shape, inputs, lambda i, r: x[(*replaced(i, axis, r[0])[:-1], r[1])] * matrix[(*r, i[-1], i[axis])]
    )


def _twiddled(node: Context, x: Tensor, done: int, rest: Sequence[int], sign: int) -> Tensor:
    """Multiply by the twiddle factors between the digit that is `done` and the `rest`."""
    radices = tuple(x.shape[axis] for axis in rest)
    roots = Roots(x.shape[done] * product(radices), sign, x.dtype)
    factors = table(node, (*radices, 2, x.shape[done]), lambda i: roots.power(flatten(i[:-2], radices), i[-1], i[-2]))

    def element(i: Shape) -> Expr:
        place = tuple(i[axis] for axis in rest)
        return complex_product(partial(_part, x, i[:-1]), lambda part: factors[(*place, part, i[done])], i[-1])

    return node.compute(x.shape, element)


def _part(x: Tensor, place: Shape, part: Index) -> Expr:
    return x[(*place, part)]


def _bluestein(node: Context, x: Tensor, roots: Roots) -> Sequences:
    """Since 2*n*k is n*n + k*k - (k - n)**2, the transform is c * convolve(x * c, conj(c)), for the chirp w**(n*n / 2).

    The convolution may be padded to any length, and is done by two transforms of a convenient one.
    """
    length, batch = roots.order, x.shape[:-2]
    radices = _padded_radices(2 * length - 1)
    size = product(radices)
    halves, conjugates = (Roots(2 * length, sign, x.dtype) for sign in (roots.sign, -roots.sign))
    chirp = table(node, (2, length), lambda i: halves.power(i[1], i[1], i[0]))

    def chirped(b: Shape, n: Index, part: Index) -> Expr:
        if x.shape[-1] == 1:
            return x[(*b, n, 0)] * chirp[part, n]
        return complex_product(partial(_part, x, (*b, n)), lambda part: chirp[part, n], part)

    def tap(i: Shape) -> Expr:
        """An element of the filter, which wraps around, and holds the scale of the inverse transform."""
        position = flatten(i[:-1], radices)
        distance = minimum(position, size - position)
        return conjugates.power(distance, distance, i[-1]) / as_float(size, x.dtype)

    def filtered(i: Shape) -> Expr:
        return complex_product(partial(_part, spectrum, i[:-1]), partial(_part, response, i[len(batch) : -1]), i[-1])

    axes = range(len(batch), len(batch) + len(radices))
    response = _cooley_tukey(node, table(node, (*radices, 2), tap), range(len(radices)), -1)
    spectrum = _cooley_tukey(node, _in_digits(node, batch, radices, 2, minimum(x.shape[-2], length), chirped), axes, -1)
    # Transforming back from the last digit on restores the natural order, so the spectrum is never rearranged.
    result = _cooley_tukey(node, node.compute(spectrum.shape, filtered), axes[::-1], 1)
    return lambda b, k, part: complex_product(
        partial(_part, result, (*b, *unflatten(k, radices))), lambda part: chirp[part, k], part
    )


def _padded_radices(least: Index) -> Shape:
    """Return small radices whose product is `least`, or a little more."""
    if isinstance(least, int):
        unit = 1 << (least.bit_length() - 3)
        return _radices(ceil_div(least, unit) * unit)
    # The number of passes must be fixed, so two radices grow as the square root, for which three tangents stand in.
    rest = ceil_div(least, FREE_RADIX)
    root = minimum(minimum(2 + rest // 8, 16 + rest // 64), 128 + rest // 512)
    return root, ceil_div(rest, root), FREE_RADIX

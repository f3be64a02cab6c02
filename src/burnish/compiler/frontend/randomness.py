"""Random numbers as tensor expressions. Each is a hash of a key and of its element's position, so none needs a state.

The generator is SplitMix64: number `n` of a stream is mix(key + n * gamma). A key is made in the same way, from a seed,
the number of the run and the iteration of every enclosing loop.
"""

import math
from collections.abc import Sequence

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.late import assign
from burnish.compiler.ir.expr import Expr, cast, const, op, value_of
from burnish.compiler.ir.graph import RUN_NUMBER, SESSION_SEED, enclosing
from burnish.compiler.ir.index import Index, Shape, flatten
from burnish.compiler.ir.scalars import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

_UINT64: DType = np.dtype(np.uint64)
_GAMMA = 0x9E3779B97F4A7C15
_SIGNIFICANT_BITS = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}


class Stream:
    """The random numbers of one node, for the elements of a tensor of `shape`. Use one kind of number from each stream.

    With a `seed` attribute they depend on nothing else about the node, so two nodes with one seed agree, as they do in
    onnxruntime.
    """

    def __init__(self, node: Context, shape: Shape) -> None:
        self._shape, self._key = shape, node.new_tensor((1,), INT64)
        if (seed := node.attribute("seed")) is None:
            node_number = int.from_bytes(self._key.name.encode()[-7:])  # no other tensor has this name
            words = [value_of(SESSION_SEED), value_of(node_number)]
        else:
            words = [cast(const(seed, FLOAT64), INT64, keep_bits=True)]
        counters = [region.counter for region in enclosing(node.builder.region) if region.counter is not None]
        key: Expr = const(0, _UINT64)
        for word in (*words, *map(value_of, (RUN_NUMBER, *counters))):
            key = _split_mix(key, word)
        assign(node.builder, self._key, key, node.origin)

    def _bits(self, number: Index) -> Expr:
        return _split_mix(cast(self._key[0], _UINT64), value_of(number))

    def uniform(self, i: Shape, dtype: DType) -> Expr:
        """A number in [0, 1) that `dtype` holds exactly. For a half type it is given as a float32."""
        return _fraction(self._bits(flatten(i, self._shape)), _SIGNIFICANT_BITS[dtype])

    def normal(self, i: Shape, dtype: DType) -> Expr:
        """A standard normal number, by the method of Box and Muller. For a half type it is given as a float32."""
        number = flatten(i, self._shape)
        if dtype == FLOAT64:
            first, second = (_fraction(self._bits(2 * number + half), 53) for half in (0, 1))
            return op("sqrt", -2 * op("log", 1 - first)) * op("cos", 2 * math.pi * second)
        # The C library's log and sin take one element at a time, so polynomials stand in for them.
        bits = self._bits(number)
        first = _fraction(bits, 31) + 2.0**-32  # in (0, 1], which allows 6.6 standard deviations
        second = _fraction(op("shl", bits, 32), 24) + (2.0**-25 - 0.5)  # symmetric about 0
        return op("sqrt", -2 * _log(first)) * _sin(math.pi * second)


def _split_mix(key: Expr, number: Expr) -> Expr:
    z = key + (cast(number, _UINT64) + 1) * _GAMMA
    z = op("xor", z, op("shr", z, 30)) * 0xBF58476D1CE4E5B9
    z = op("xor", z, op("shr", z, 27)) * 0x94D049BB133111EB
    return op("xor", z, op("shr", z, 31))


def _fraction(bits: Expr, count: int) -> Expr:
    """Read the highest `count` of 64 bits as a binary fraction."""
    whole, real = (INT32, FLOAT32) if count < 32 else (INT64, FLOAT64)
    return cast(cast(op("shr", bits, 64 - count), whole), real) * 2.0**-count


def _log(x: Expr) -> Expr:
    """The logarithm of a positive, normal float32.

    With x = m * 2**e and m within a factor of sqrt(2) of 1, it is e * log(2) + 2 * atanh((m - 1) / (m + 1)).
    """
    bits, least = (cast(value, INT32, keep_bits=True) for value in (x, const(math.sqrt(0.5), FLOAT32)))
    exponent = op("shr", bits - least + (127 << 23), 23) - 127  # biased, since a shift does not keep the sign
    m = cast(bits - exponent * 2**23, FLOAT32, keep_bits=True)
    return cast(exponent, FLOAT32) * math.log(2) + _odd_series((m - 1) / (m + 1), [2 / n for n in range(1, 11, 2)])


def _sin(x: Expr) -> Expr:
    """The sine of a float32 between -pi/2 and pi/2."""
    return _odd_series(x, [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)])


def _odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """c[0] * x + c[1] * x**3 + c[2] * x**5 + ..."""
    total: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * (x * x) + coefficient
    return total * x

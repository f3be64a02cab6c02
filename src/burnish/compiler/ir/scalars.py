"""Element types, and the meaning of every scalar operation, in numpy."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FOUR_BIT = (np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4))  # only the front end sees these
HALVES = (FLOAT16, BFLOAT16)  # stored, selected and converted, but never computed with


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero, as in C."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _pack(*elements: Array) -> Any:
    """Put the low bits of each element into one int32, the first one lowest."""
    bits = 32 // len(elements)
    return reduce(np.bitwise_or, ((element & 2**bits - 1) << bits * step for step, element in enumerate(elements)))


def _dot(types: tuple[DType, DType], a: Array, b: Array, total: Array) -> Any:
    """Add to `total` the products of the elements that are packed in `a` and in `b`."""
    x, y = (
        np.array(word)[..., None].view(dtype).astype(total.dtype) for word, dtype in zip((a, b), types, strict=True)
    )
    return total + (x * y).sum(-1, dtype=total.dtype)


def _widen(half: int, words: Array) -> Any:
    """Two of each word's four signed bytes, as a word of two int16."""
    return np.array(words)[..., None].view(INT8).astype(INT16).view(INT32)[..., half]


def _pair_sums(a: Array, b: Array) -> Any:
    """For each half of a word, the sum of its two products of an unsigned and a signed byte, saturated to 16 bits."""
    products = np.array(a)[..., None].view(UINT8).astype(INT32) * np.array(b)[..., None].view(INT8)
    return np.clip(products[..., 0::2] + products[..., 1::2], -(2**15), 2**15 - 1)


def _saturated_pairs(a: Array, b: Array) -> Any:
    """A word in which each half is all ones if its sum has the lowest value, and else zero."""
    return np.where(_pair_sums(a, b) == -(2**15), -1, 0).astype(INT16).view(INT32)[..., 0]


def _larger_bytes(a: Array, b: Array) -> Any:
    return np.maximum(*(np.array(word)[..., None].view(UINT8) for word in (a, b))).view(INT32)[..., 0]


def _dots_u4(*words: Array) -> Any:
    """The sum of `dot_u8` over up to eight pairs of words. Each first has bytes below 16, and no second has -128."""
    pairs = (np.broadcast_arrays(*pair) for pair in zip(words[0::2], words[1::2], strict=True))
    return sum(_dot((UINT8, INT8), a, b, np.zeros((), INT32)) for a, b in pairs)


# The dot products, with the types of the elements that their first two operands hold.
DOT_ELEMENTS = {
    "dot_u8": (UINT8, INT8),
    "dot_i8": (INT8, INT8),
    "dot_i16": (INT16, INT16),
    "dot_bf16": (BFLOAT16, BFLOAT16),
}


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "div_ordinary": np.divide,  # by a constant, with no overflow; it may be inexact if the quotient is tiny
    "rem": np.fmod,
    "mod": np.mod,
    "pow": np.power,
    "fma": lambda a, b, c: a * b + c,  # rounded once or twice, as the target prefers
    "fma_in_place": lambda a, b, c: a * b + c,  # the result should take the register of `c`
    "pack": _pack,
    "widen_low": partial(_widen, 0),
    "widen_high": partial(_widen, 1),
    "dots_u4": _dots_u4,
    "dot_u8_saturating": lambda a, b, total: total + _pair_sums(a, b).sum(-1, dtype=INT32),
    "saturated_pairs": _saturated_pairs,
    "larger_bytes": _larger_bytes,
    **{name: partial(_dot, types) for name, types in DOT_ELEMENTS.items()},
    "max": np.maximum,
    "min": np.minimum,
    "larger": lambda a, b: np.where(a > b, a, b),  # cheaper than max, and may lose a NaN
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "log1p": np.log1p,
    "expm1": np.expm1,
}
TRANSCENDENTALS = frozenset(
    {"pow", "exp", "expm1", "log", "log1p", "erf", "sin", "cos", "tan", "asin", "acos", "atan"}
    | {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
COMPARISONS = frozenset({"lt", "le", "eq"})


def _limits(dtype: DType) -> tuple[int, int]:
    if dtype in FOUR_BIT:
        return (-8, 7) if dtype == FOUR_BIT[0] else (0, 15)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def lowest(dtype: DType) -> float:
    if dtype.kind == "f":
        return -math.inf
    return 0 if dtype == BOOL else _limits(dtype)[0]


def highest(dtype: DType) -> float:
    if dtype.kind == "f":
        return math.inf
    return 1 if dtype == BOOL else _limits(dtype)[1]


def identity(operation: str, dtype: DType) -> float:
    """The identity element of a reduction: its result for no elements."""
    return {"add": 0, "mul": 1, "max": lowest(dtype), "larger": lowest(dtype), "min": highest(dtype)}[operation]

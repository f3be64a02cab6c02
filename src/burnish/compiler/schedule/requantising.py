"""Shortens the arithmetic of a quantised model's epilogues, without changing any result.

Fusion puts a QuantizeLinear and the next DequantizeLinear into one expression. The rounded and clamped value is a small
whole number, so it need not leave float32 in between:

    float32(int16(uint8(clamped)) - 142)    becomes    clamped - 142.0

A division takes as long as twenty multiplications. One by a constant scale has a faster form, if the value is clamped
before it and not after. The quotient is then also small enough to be rounded by an addition:

    clamp(round(x / scale) + zero, low, high)    becomes    (clamp(x, ...) / scale + ROUNDER) - (ROUNDER - zero)
"""

from burnish.compiler.ir.expr import Cast, Const, Expr, Op, cast, op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.node import Node
from burnish.compiler.ir.scalars import FLOAT32, INT16, INT32, highest, lowest

_ORDINARY_SCALES = (2.0**-60, 2.0**60)  # with these, nothing overflows, and no remainder that matters underflows
_LARGEST_CODE = 2**17
_ROUNDER = 1.5 * 2**23  # A sum with this has no bits for a fraction, and its low bits are the rounded value's.


def shorten_requantising(stage: Stage) -> Stage:
    return stage.rewrite(_without_round_trip).rewrite(_clamped_first).rewrite(_without_rounder)


def _without_round_trip(node: Node) -> Expr | None:
    match node:
        case Cast(Op("sub", (Cast(byte), Const() as zero)), dtype) if (dtype, zero.dtype) == (FLOAT32, INT16):
            if (clamped := _clamped(byte)) is not None and abs(zero.value) < 256:
                return clamped - cast(zero, FLOAT32)
    return None


def _clamped_first(node: Node) -> Expr | None:
    """The new bounds are rounded, but by far too little to change the whole numbers that they turn into."""
    match node:
        case Op("min", (Op("larger", (Op("add", (Op("round", (Op("div", (x, scale)),)), zero)), low)), high)):
            is_ordinary = isinstance(scale, Const) and _ORDINARY_SCALES[0] < scale.value < _ORDINARY_SCALES[1]
            if is_ordinary and x.dtype == FLOAT32 and all(map(_is_code, (zero, low, high))):
                clamped = op("min", op("larger", x, (low - zero) * scale), (high - zero) * scale)
                return (op("div_ordinary", clamped, scale) + _ROUNDER) - (_ROUNDER - zero)
    return None


def _is_code(value: Expr) -> bool:
    return isinstance(value, Const) and abs(value.value) <= _LARGEST_CODE and value.value % 1 == 0


def _without_rounder(node: Node) -> Expr | None:
    """Merge two subtractions of whole numbers, and take an integer straight from the low bits of the rounded sum."""
    match node:
        case Op("sub", (Op("sub", (shifted, first)), second)) if _is_shifted(shifted) and _is_code(second):
            return shifted - (first + second)
        case Cast(Op("sub", (shifted, first)), dtype, False) if _is_shifted(shifted):
            if dtype.kind in "iu" and dtype.itemsize <= 2:
                zero = cast(cast(_ROUNDER - first, INT32), dtype)
                return cast(cast(shifted, INT32, keep_bits=True), dtype) + zero
    return None


def _is_shifted(value: Expr) -> bool:
    match value:
        case Op("add", (Op("div_ordinary"), _)):  # which only `_clamped_first` writes
            return True
    return False


def _clamped(byte: Expr) -> Expr | None:
    """If `byte` is converted from a float32 that is whole and within its range, return that."""
    if not isinstance(byte, Cast) or byte.keep_bits or byte.dtype.kind not in "iu" or byte.dtype.itemsize != 1:
        return None
    match byte.operand:
        case Op("min", (Op("larger", (Op("add", (Op("round"), Const() as zero)), Const() as low)), Const() as high)):
            is_whole = all(each.value % 1 == 0 for each in (zero, low, high))
            fits = lowest(byte.dtype) <= low.value <= high.value <= highest(byte.dtype)
            return byte.operand if is_whole and fits and byte.operand.dtype == FLOAT32 else None
    return None

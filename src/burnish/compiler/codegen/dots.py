"""Machine code for the dot products of `ir/scalars.py`: one instruction if the target has it, or else plain steps."""

from collections.abc import Callable
from functools import partial, reduce

from burnish.compiler.codegen.writer import LlvmValue, Writer, literal
from burnish.compiler.ir.scalars import DOT_ELEMENTS, FLOAT32, INT8, INT16, INT32, UINT8, DType

# For an operation and a number of lanes: the features of which one is needed, and the intrinsic.
_VNNI, _BF16 = ("avx512vnni", "avxvnni"), ("avx512bf16",)
_INTRINSICS = {
    ("dot_u8", 16): (_VNNI[:1], "x86.avx512.vpdpbusd.512"),
    ("dot_u8", 8): (_VNNI, "x86.avx512.vpdpbusd.256"),
    ("dot_u8", 4): (("i8mm",), "aarch64.neon.usdot.v4i32.v16i8"),
    ("dot_i8", 4): (("dotprod",), "aarch64.neon.sdot.v4i32.v16i8"),
    ("dot_bf16", 16): (_BF16, "x86.avx512bf16.dpbf16ps.512"),
    ("dot_bf16", 8): (_BF16, "x86.avx512bf16.dpbf16ps.256"),
    ("dot_bf16", 4): (("bf16",), "aarch64.neon.bfdot.v4f32.v8bf16"),
    # These take no total. LLVM joins them with the addition where the target has VNNI.
    ("dot_i16", 16): (("avx512bw",), "x86.avx512.pmaddw.d.512"),
    ("dot_i16", 8): (("avx2",), "x86.avx2.pmadd.wd"),
    ("dot_i16", 4): (("x86_64",), "x86.sse2.pmadd.wd"),
}
_PARTS = {"dot_u8": "i8", "dot_i8": "i8", "dot_i16": "i16", "dot_bf16": "bfloat"}


def dot(out: Writer, name: str, a: LlvmValue, b: LlvmValue, total: LlvmValue) -> LlvmValue:
    types = DOT_ELEMENTS[name]
    steps = INT32.itemsize // types[0].itemsize
    if intrinsic := _instruction(out, name, a.lanes):
        kind = f"<{steps * a.lanes} x {_PARTS[name]}>"
        parts = ", ".join(f"{kind} {out.name(f'bitcast {x} to {kind}')}" for x in (a, b))
        if name == "dot_i16":
            products = out.like(f"{out.declare(a.type, f'llvm.{intrinsic}', [kind, kind])}({parts})", a)
            return out.binary("add", products, total)
        return out.like(f"{out.declare(a.type, f'llvm.{intrinsic}', [a.type, kind, kind])}({total}, {parts})", a)
    if name == "dot_u8" and "simd128" in out.features and a.lanes == 4:  # the even bytes, and then the odd ones
        for x, y in zip(_even_and_odd_bytes(out, a, "lshr"), _even_and_odd_bytes(out, b, "ashr"), strict=True):
            total = dot(out, "dot_i16", x, y, total)
        return total
    for step in range(steps):
        x, y = (_element(out, word, step, dtype) for word, dtype in zip((a, b), types, strict=True))
        if name == "dot_bf16":
            total = out.intrinsic("fmuladd", x, y, total)
        elif name == "dot_i16" and "neon" in out.features and a.lanes == 4:
            # Left to itself, LLVM widens first and multiplies in 32 bits.
            x, y = (out.convert("trunc", each, INT16) for each in (x, y))
            head = out.declare(a.type, "llvm.aarch64.neon.smull.v4i32", [x.type, y.type])
            total = out.binary("add", out.like(f"{head}({x}, {y})", a), total)
        else:
            total = out.binary("add", out.binary("mul", x, y), total)
    return total


_PMADDUBSW = {
    4: ("ssse3", "ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "avx2.pmadd.ub.sw"),
    16: ("avx512bw", "avx512.pmaddubs.w.512"),
}


def small_dots(out: Writer, *words: LlvmValue) -> LlvmValue:
    """The operation `dots_u4`. Its codes are so small that they are signed bytes too, and its sums fit in 16 bits."""
    pairs, lanes = list(zip(words[0::2], words[1::2], strict=True)), words[0].lanes
    name = next((name for name in ("dot_u8", "dot_i8") if _instruction(out, name, lanes)), None)
    feature, _ = _PMADDUBSW.get(lanes, ("", ""))
    total = literal(0, INT32, lanes)
    if name or feature not in out.features:
        for pair in pairs:
            total = dot(out, name or "dot_u8", *pair, total)
        return total
    sums = [_pair_sums(out, *pair) for pair in pairs]
    return _add_halves(out, reduce(partial(out.binary, "add"), sums), total)


def saturating_dot(out: Writer, a: LlvmValue, b: LlvmValue, total: LlvmValue) -> LlvmValue:
    return _add_halves(out, _pair_sums(out, a, b), total)


def saturated_pairs(out: Writer, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    is_lowest = out.compare("icmp eq", _pair_sums(out, a, b), literal(-(2**15), INT16))
    return out.like(f"bitcast {out.convert('sext', is_lowest, INT16)} to {a.type}", a)


def larger_bytes(out: Writer, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    parts = (out.value(f"bitcast {x} to <{4 * a.lanes} x i8>", UINT8, 4 * a.lanes) for x in (a, b))
    return out.like(f"bitcast {out.intrinsic('umax', *parts)} to {a.type}", a)


def _pair_sums(out: Writer, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """x86's `pmaddubsw`, whose result has two int16 for each word."""
    kind = f"<{4 * a.lanes} x i8>"
    head = out.declare(f"<{2 * a.lanes} x i16>", f"llvm.x86.{_PMADDUBSW[a.lanes][1]}", [kind, kind])
    parts = ", ".join(f"{kind} {out.name(f'bitcast {x} to {kind}')}" for x in (a, b))
    return out.value(f"{head}({parts})", INT16, 2 * a.lanes)


def _add_halves(out: Writer, halves: LlvmValue, total: LlvmValue) -> LlvmValue:
    words = out.value(f"bitcast {halves} to {total.type}", INT32, total.lanes)
    return dot(out, "dot_i16", words, literal(0x00010001, INT32, total.lanes), total)


def _instruction(out: Writer, name: str, lanes: int) -> str:
    """The intrinsic for an operation, or an empty string if the target lacks it."""
    if (name, lanes) == ("dot_i16", 4) and "simd128" in out.features:
        return "wasm.dot"
    features, intrinsic = _INTRINSICS.get((name, lanes), ((), ""))
    return intrinsic if any(feature in out.features for feature in features) else ""


def pack(out: Writer, *elements: LlvmValue) -> LlvmValue:
    """Put the low bits of each element into one int32, the first one lowest."""
    bits, word = 32 // len(elements), literal(0, INT32)
    for step, element in enumerate(elements):
        low = out.binary("and", element, literal(2**bits - 1, INT32))
        word = out.binary("or", word, out.binary("shl", low, literal(bits * step, INT32)))
    return word


def widen_bytes(out: Writer, words: LlvmValue, *, is_high: bool) -> LlvmValue:
    """Two of each word's signed bytes as int16. Each is copied into both halves of its place, and then shifted down."""
    lanes, first = words.lanes, 2 if is_high else 0
    parts = out.value(f"bitcast {words} to <{4 * lanes} x i8>", INT8, 4 * lanes)
    doubled = out.shuffle(parts, tuple(4 * lane + first + n // 2 for lane in range(lanes) for n in range(4)))
    halves = out.value(f"bitcast {doubled} to <{2 * lanes} x i16>", INT16, 2 * lanes)
    return out.like(f"bitcast {out.binary('ashr', halves, literal(8, INT16))} to {words.type}", words)


def _even_and_odd_bytes(out: Writer, word: LlvmValue, shift_right: str) -> list[LlvmValue]:
    """Two words of 16-bit elements: those from the low byte of each half, and those from the high byte."""
    halves = out.value(f"bitcast {word} to <{2 * word.lanes} x i16>", INT16, 2 * word.lanes)
    eight = literal(8, INT16)
    both = (out.binary(shift_right, each, eight) for each in (out.binary("shl", halves, eight), halves))
    return [out.like(f"bitcast {each} to {word.type}", word) for each in both]


def _element(out: Writer, word: LlvmValue, step: int, dtype: DType) -> LlvmValue:
    """One element of each word, widened to 32 bits."""
    bits = 8 * dtype.itemsize
    top = out.binary("shl", out.convert("bitcast", word, INT32), literal(32 - bits * (step + 1), INT32))
    if word.dtype == FLOAT32:
        return out.convert("bitcast", out.binary("and", top, literal(-(2**16), INT32)), FLOAT32)
    return out.binary("ashr" if dtype.kind == "i" else "lshr", top, literal(32 - bits, INT32))


# The other operations on words that hold several narrow elements.
ON_WORDS: dict[str, Callable[..., LlvmValue]] = {
    "pack": pack,
    "widen_low": partial(widen_bytes, is_high=False),
    "widen_high": partial(widen_bytes, is_high=True),
    "dots_u4": small_dots,
    "dot_u8_saturating": saturating_dot,
    "saturated_pairs": saturated_pairs,
    "larger_bytes": larger_bytes,
}

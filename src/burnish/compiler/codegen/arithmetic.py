"""The LLVM instructions for each scalar operation and conversion. None of them can trap, and none uses fast-math."""

import platform

from burnish.compiler.codegen.dots import ON_WORDS, dot
from burnish.compiler.codegen.halves import narrow, widen
from burnish.compiler.codegen.writer import LlvmValue, Writer, literal
from burnish.compiler.ir.scalars import BOOL, DOT_ELEMENTS, FLOAT32, HALVES, INT32, INT64, DType

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq"}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "rint", "fma": "fmuladd"} | {
    name: name for name in ("floor", "ceil", "sqrt", "exp", "log", "sin", "cos", "pow")
}


def operate(out: Writer, name: str, *operands: LlvmValue) -> LlvmValue:
    if name == "select":
        return out.select(*operands)
    if name in DOT_ELEMENTS:
        return dot(out, name, *out.matched(*operands))
    if name in ON_WORDS:
        return ON_WORDS[name](out, *out.matched(*operands))
    if operands[0].dtype.kind == "f":
        return _on_floats(out, name, *out.matched(*operands))
    return _on_integers(out, name, *out.matched(*operands))


def _on_floats(out: Writer, name: str, *operands: LlvmValue) -> LlvmValue:
    a = operands[0]
    if name in _FLOAT_INSTRUCTIONS:
        return out.binary(_FLOAT_INSTRUCTIONS[name], *operands)
    if name in _FLOAT_COMPARISONS:
        return out.compare(f"fcmp {_FLOAT_COMPARISONS[name]}", *operands)
    if name in _FLOAT_INTRINSICS:
        return out.intrinsic(_FLOAT_INTRINSICS[name], *operands)
    match name:
        case "neg":
            return out.like(f"fneg {a}", a)
        case "fma_in_place":
            return _fma_in_place(out, *operands)
        case "div_ordinary":
            return _divide_by_constant(out, *operands)
        case "larger":
            return _first_if_beyond(out, "max", *operands)
        case "max" | "min":
            # A NaN must propagate. A comparison with one fails and picks `b`, so only `a` needs a test of its own,
            # which LLVM drops if `a` is a literal.
            a, b = sorted(operands, key=lambda operand: not operand.is_literal)
            best = _first_if_beyond(out, name, a, b)
            return out.select(out.compare("fcmp uno", a, a), a, best)
    # Everything else is a call to libm for each lane.
    function = f"{name}f" if a.dtype.itemsize == 4 else name
    return out.gather([out.call(function, *(out.extract(x, lane) for x in operands)) for lane in range(a.lanes)])


def _first_if_beyond(out: Writer, name: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """`a if a > b else b` for "max", and likewise for "min". With relaxed SIMD, a select would take more steps."""
    if "relaxed-simd" in out.features and a.lanes * a.dtype.itemsize == 16:
        return out.intrinsic(f"wasm.p{name}", b, a)
    return out.select(out.compare("fcmp ogt" if name == "max" else "fcmp olt", a, b), a, b)


def _divide_by_constant(out: Writer, x: LlvmValue, divisor: LlvmValue) -> LlvmValue:
    """Multiply by the reciprocal, and correct that by its remainder. With FMAs this rounds just as a division does."""
    if "fma" not in out.features and "neon" not in out.features:
        return out.binary("fdiv", x, divisor)
    reciprocal = out.binary("fdiv", literal(1, x.dtype), divisor)
    estimate = out.binary("fmul", x, reciprocal)
    remainder = out.intrinsic("fma", estimate, out.like(f"fneg {divisor}", divisor), x)
    return out.intrinsic("fma", remainder, reciprocal, estimate)


def _fma_in_place(out: Writer, a: LlvmValue, b: LlvmValue, total: LlvmValue) -> LlvmValue:
    """If the factors are not needed again, LLVM puts the result in one of their registers, and then copies and spills.

    Inline assembly prevents that. llvmlite can assemble only for the architecture that it runs on.
    """
    fills_register = {8: "fma", 16: "avx512f"}.get(a.lanes) in out.features
    if not fills_register or platform.machine() != "x86_64":
        return out.intrinsic("fmuladd", a, b, total)
    return out.like(f'call {a.type} asm "vfmadd231ps $2, $1, $0", "=v,v,v,0"({a}, {b}, {total}) nounwind readnone', a)


def _on_integers(out: Writer, name: str, *operands: LlvmValue) -> LlvmValue:
    a, b = operands[0], operands[-1]
    sign = "s" if a.dtype.kind == "i" else "u"

    def number(value: int) -> LlvmValue:
        return literal(value, a.dtype, a.lanes)

    match name:
        case "add" | "sub" | "mul" | "and" | "or" | "xor":
            return out.binary(name, a, b)
        case "fma":
            return out.binary("add", out.binary("mul", a, operands[1]), b)
        case "lt" | "le" | "eq":
            return out.compare("icmp eq" if name == "eq" else f"icmp {sign}{name}", a, b)
        case "max" | "min" | "larger":
            return out.intrinsic(f"{sign}{'min' if name == 'min' else 'max'}", a, b)
        case "not":
            return out.binary("xor", a, number(-1))
        case "neg":
            return out.binary("sub", number(0), a)
        case "abs":
            return out.intrinsic("smax", a, out.binary("sub", number(0), a)) if sign == "s" else a
        case "shl" | "shr":
            fits = out.compare("icmp ult", b, number(8 * a.dtype.itemsize))
            return out.select(fits, out.binary("shl" if name == "shl" else "lshr", a, b), number(0))
        case "div" | "rem":
            # Divide by 1 in place of the divisors that could trap: 0, which remains only in masked-off lanes, and -1.
            flips = out.compare("icmp eq", b, number(-1)) if sign == "s" else literal(False, BOOL, a.lanes)
            avoided = out.binary("or", flips, out.compare("icmp eq", b, number(0)))
            result = out.binary(f"{sign}{name}", a, out.select(avoided, number(1), b))
            return out.select(flips, out.binary("sub", number(0), result), result)
    raise AssertionError(name)


def convert(out: Writer, value: LlvmValue, dtype: DType) -> LlvmValue:
    source = value.dtype
    if source == dtype:
        return value
    if source in HALVES:
        return convert(out, widen(out, value), dtype)
    if dtype in HALVES:
        return narrow(out, convert(out, value, FLOAT32), dtype)
    if dtype == BOOL:
        return out.compare("fcmp une" if source.kind == "f" else "icmp ne", value, literal(0, source))
    if dtype.kind == "f":
        if source.kind == "f":
            return out.convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", value, dtype)
        return out.convert("sitofp" if source.kind == "i" else "uitofp", value, dtype)
    if source.kind == "f":
        wide = INT32
        if dtype.itemsize == 8:
            wide = dtype
        elif dtype.itemsize == 4 and dtype != INT32:
            wide = INT64  # holds every uint32
        # Out of range, the result is undefined in ONNX and poison in LLVM. Frozen, it is a number that can be checked.
        whole = out.convert("fptosi" if wide.kind == "i" else "fptoui", value, wide)
        return convert(out, out.like(f"freeze {whole}", whole), dtype)
    if source != BOOL and dtype.itemsize == source.itemsize:
        return LlvmValue(value.name, dtype, value.lanes)
    if dtype.itemsize < source.itemsize:
        return out.convert("trunc", value, dtype)
    return out.convert("sext" if source.kind == "i" else "zext", value, dtype)

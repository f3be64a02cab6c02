"""The C text of each scalar operation and conversion, with the functions of runtime/c/scalars.h."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from burnish.compiler.ir.expr import Const
from burnish.compiler.ir.scalars import BFLOAT16, BOOL, FLOAT32, HALVES, INT64, UINT8, DType


class Binding(IntEnum):
    """The precedence of an expression's outermost operator."""

    LOOSE = 0  # comparisons, logic and choices, which get parentheses wherever they are operands
    SUM = 1
    PRODUCT = 2
    UNARY = 3
    ATOM = 4


@dataclass(frozen=True, slots=True)
class Text:
    """A C expression, with the precedence that tells when it needs parentheses."""

    code: str
    binding: Binding = Binding.ATOM

    def __str__(self) -> str:
        return self.code

    def bound(self, least: int) -> str:
        """Return the code, in parentheses if its precedence is below `least`."""
        return self.code if self.binding >= least else f"({self.code})"


_BINDINGS = {"+": Binding.SUM, "-": Binding.SUM, "*": Binding.PRODUCT, "/": Binding.PRODUCT}
_FLOAT_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "div_ordinary": "/",
    "lt": "<",
    "le": "<=",
    "eq": "==",
}
_LIBM_NAMES = {"abs": "fabs", "round": "rint", "rem": "fmod"}


def c_type(dtype: DType, *, in_memory: bool = False) -> str:
    if dtype == BOOL:
        return "uint8_t" if in_memory else "bool"
    if dtype in HALVES:
        return "uint16_t"
    return {"float32": "float", "float64": "double"}.get(dtype.name, f"{dtype}_t")


def _suffix(dtype: DType) -> str:
    return "bf16" if dtype == BFLOAT16 else f"{dtype.kind}{8 * dtype.itemsize}"


def _float_suffix(dtype: DType) -> str:
    """The ending of a literal or of a libm function's name."""
    return "f" if dtype == FLOAT32 else ""


def call(function: str, *arguments: object) -> Text:
    return Text(f"{function}({', '.join(map(str, arguments))})")


def infix(a: Text, operator: str, b: Text) -> Text:
    binding = _BINDINGS.get(operator, Binding.LOOSE)
    return Text(f"{a.bound(max(binding, Binding.SUM))} {operator} {b.bound(binding + 1)}", binding)


def prefix(operator: str, a: Text) -> Text:
    return Text(operator + a.bound(Binding.ATOM), Binding.UNARY)


def choice(condition: Text, a: Text, b: Text) -> Text:
    return Text("{} ? {} : {}".format(*(part.bound(Binding.SUM) for part in (condition, a, b))), Binding.LOOSE)


def integer(number: int) -> Text:
    if number == -(2**63):
        return Text("INT64_MIN")
    if number >= 2**63:
        return Text(f"{number}u")
    return Text(str(number), Binding.UNARY if number < 0 else Binding.ATOM)


def constant(node: Const) -> Text:
    dtype, value = node.dtype, node.value
    if dtype in HALVES:
        return Text(hex(int.from_bytes(node.bits, "little")))
    if dtype.kind != "f":
        return Text(str(bool(value)).lower()) if dtype == BOOL else integer(int(value))
    if np.isnan(value):
        magnitude = Text("NAN")
    elif np.isinf(value):
        magnitude = Text("INFINITY")
    else:
        magnitude = Text(str(abs(value)) + _float_suffix(dtype))
    return prefix("-", magnitude) if np.signbit(value) else magnitude


def operate(name: str, dtype: DType, *operands: Text) -> Text:
    """Return the C text of an operation. `dtype` is the type of its last operand."""
    a, b = operands[0], operands[-1]
    if name == "select":
        return choice(*operands)
    if name == "dots_u4":
        total = integer(0)
        for pair in zip(operands[0::2], operands[1::2], strict=True):
            total = call("dot_u8_i32", *pair, total)
        return total
    if dtype == BOOL and name in ("and", "or", "not"):
        return prefix("!", a) if name == "not" else infix(a, "&&" if name == "and" else "||", b)
    if dtype.kind != "f" or name in ("min", "max", "larger"):
        return call(f"{name}_{_suffix(UINT8 if dtype == BOOL else dtype)}", *operands)
    if name in _FLOAT_OPERATORS:
        return infix(a, _FLOAT_OPERATORS[name], b)
    if name == "fma":
        return infix(infix(a, "*", operands[1]), "+", b)
    if name == "neg":
        return prefix("-", a)
    return call(_LIBM_NAMES.get(name, name) + _float_suffix(dtype), *operands)


def convert(value: Text, source: DType, dtype: DType) -> Text:
    if source == dtype:
        return value
    if source in HALVES:
        return convert(call(f"f32_of_{_suffix(source)}", value), FLOAT32, dtype)
    if dtype in HALVES:
        return call(f"{_suffix(dtype)}_of_f32", convert(value, source, FLOAT32))
    if dtype == BOOL:
        return infix(value, "!=", integer(0))
    if source.kind == "f" and dtype.kind != "f":
        wide = dtype if dtype.itemsize == 8 else INT64
        return convert(call(f"whole_{_suffix(wide)}", value), wide, dtype)
    return prefix(f"({c_type(dtype)})", value)


def reinterpret(value: Text, source: DType, dtype: DType) -> Text:
    if source.kind == "f" and source not in HALVES:
        value = call(f"bits_of_{_suffix(source)}", value)
    if dtype.kind == "f" and dtype not in HALVES:
        return call(f"{_suffix(dtype)}_of_bits", prefix(f"(uint{8 * dtype.itemsize}_t)", value))
    return prefix(f"({c_type(dtype)})", value)

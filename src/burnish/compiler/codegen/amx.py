"""LLVM IR for the instructions of Intel's AMX. The loop IR names their registers, so LLVM allocates none."""

from burnish.compiler.codegen.expressions import Expressions
from burnish.compiler.codegen.writer import literals
from burnish.compiler.ir.loops import AMX_SIDE, Amx
from burnish.compiler.ir.scalars import INT8

_REGISTERS = 8
# The operand of ldtilecfg: palette 1, the bytes in a row of each register as 16 bits, and then each one's rows.
_CONFIGURATION = b"".join(
    (
        b"\1".ljust(16, b"\0"),
        ((4 * AMX_SIDE).to_bytes(2, "little") * _REGISTERS).ljust(32, b"\0"),
        (AMX_SIDE.to_bytes() * _REGISTERS).ljust(16, b"\0"),
    )
)


def emit_amx(code: Expressions, statement: Amx) -> None:
    out, operands = code.out, [f"i8 {register}" for register in statement.registers]
    if (memory := statement.memory) is not None:
        operands += [code.address(memory.tensor, *memory.indices), f"i64 {statement.stride * memory.dtype.itemsize}"]
    elif statement.instruction == "ldtilecfg":
        configuration = literals(tuple(_CONFIGURATION), INT8)
        operands.append(f"ptr {out.allocate(configuration.type)}")
        out.emit(f"store {configuration}, {operands[0]}")
    head = out.declare("void", f"llvm.x86.{statement.instruction}", [each.split()[0] for each in operands])
    out.emit(f"{head}({', '.join(operands)})")

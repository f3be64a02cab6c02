"""Runs AMX's schedules on any CPU, by writing each of its instructions as loops."""

from contextlib import contextmanager
from unittest import mock

from burnish.compiler.ir.expr import cast, const, op
from burnish.compiler.ir.index import Lane
from burnish.compiler.ir.loops import Amx
from burnish.compiler.ir.scalars import FLOAT32, INT32
from burnish.compiler.schedule import families
from burnish.compiler.schedule.builder import LoopBuilder

WITH_AMX = "x86-64-v4,+amx-int8,+amx-bf16"
_DOTS = {"tdpbusd": ("dot_u8", INT32), "tdpbf16ps": ("dot_bf16", FLOAT32)}
_plain_add, _LANE = LoopBuilder.add, Lane(16)


def _add(code, statement):
    def at(register, row, word=_LANE):
        return (register * 16 + row) * 16 + word

    def read(place, dtype):
        return cast(code.registers[place], dtype, keep_bits=True)

    def write(place, value):
        code.store(code.registers, place, cast(value, INT32, keep_bits=True))

    match statement:
        case Amx("ldtilecfg"):
            code.registers = code.scratch(8 * 16 * 16, INT32)
        case Amx("tilerelease"):
            del code.registers
        case Amx("tilezero", (register,)):
            for row in code.loop(16):
                write(at(register, row), const(0, INT32))
        case Amx("tileloaddt164", (register,), first, stride):
            for row in code.loop(16):
                write(at(register, row), first.tensor[first.indices[0] + row * stride + _LANE])
        case Amx("tilestored64", (register,), first, stride):
            for row in code.loop(16):
                code.store(first.tensor, first.indices[0] + row * stride + _LANE, read(at(register, row), first.dtype))
        case Amx(instruction, (c, a, b)):
            dot, dtype = _DOTS[instruction]
            for row in code.loop(16):
                total = code.local(const(0, dtype), 16)
                for word in code.loop(16):
                    splat = code.local(read(at(a, row, word), dtype), 16)
                    code.assign(total, op(dot, splat, read(at(b, word), dtype), total))
                write(at(c, row), read(at(c, row), dtype) + total)
        case _:
            _plain_add(code, statement)


@contextmanager
def emulated_amx():
    families.lower.cache_clear()
    try:
        with mock.patch.object(LoopBuilder, "add", _add):
            yield
    finally:
        families.lower.cache_clear()

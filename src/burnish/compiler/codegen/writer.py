"""Writes the text of an LLVM function: typed values, instructions, blocks and calls.

As it writes, it eliminates common subexpressions and hoists loop invariants: an instruction without side effects is
written once, in the preheader of the outermost loop that it does not depend on. That is all that the kernels need of
LLVM's general optimiser, which would take as long as the rest of LLVM together.
"""

import re
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from burnish.compiler.ir.scalars import BOOL, FLOAT32, FLOAT64, HALVES, INT32, INT64, DType

_NAME = re.compile(r"%v\d+")


def element_type(dtype: DType) -> str:
    """The LLVM type of one element. Half types are i16: for `half`, LLVM calls helpers that old libgccs lack."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype == FLOAT32 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def _type_name(dtype: DType, lanes: int) -> str:
    return vector_type(element_type(dtype), lanes)


class LlvmValue(NamedTuple):
    """An SSA value such as %v3, or a literal. `str` gives it with its type, as an operand is written."""

    name: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return _type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type, as the name of an overloaded intrinsic spells it."""
        element = {"float": "f32", "double": "f64"}.get(kind := element_type(self.dtype), kind)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def is_literal(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{_type_name(self.dtype, self.lanes)} {self.name}"


def literal(number: Any, dtype: DType, lanes: int = 1) -> LlvmValue:
    if dtype.kind in "iu":
        text = str(int(number))
    elif dtype in HALVES:
        text = str(np.asarray(number).astype(dtype).view(np.uint16))
    elif dtype.kind == "f":
        text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    else:
        text = str(bool(number)).lower()
    return LlvmValue(text if lanes == 1 else f"splat ({element_type(dtype)} {text})", dtype, lanes)


@cache
def literals(numbers: range | tuple[int, ...], dtype: DType = INT32) -> LlvmValue:
    return LlvmValue(f"<{', '.join(str(literal(number, dtype)) for number in numbers)}>", dtype, len(numbers))


class Reach(IntEnum):
    """How far an instruction may be hoisted. It moves out of a scope only if the scope's `barrier` is lower."""

    NOWHERE = 0  # it has an effect, or reads memory that changes
    LOOPS = 1  # it reads constant memory, which may be out of bounds where a condition fails
    CONDITIONS = 2  # it is harmless anywhere


@dataclass(slots=True)
class _CodeScope:
    """A loop's body, or code that runs only under a condition."""

    barrier: Reach
    preheader: list[str] | None  # for a loop, the lines that run once, just before its first iteration
    instructions: list[str] = field(default_factory=list)  # those whose results can be reused until it ends


class Writer:
    def __init__(self, function: str, features: Collection[str]) -> None:
        self.function = function
        self.features = features  # the target's features, and the name of its architecture
        self.declarations: dict[str, None] = {}
        self.before_return: list[str] = []  # instructions that precede every return
        self.block = "entry"
        self._allocations: list[str] = []
        # The text is in pieces, so that a hoisted instruction can be appended to an earlier one.
        self._pieces: list[list[str]] = [["entry:"], self._allocations, []]
        self._scopes = [_CodeScope(Reach.NOWHERE, None)]
        self._names: dict[str, str] = {}  # the result of each instruction that can be reused here
        self._depths: dict[str, int] = {}  # for each result, the depth of the scope that defines it
        self._numbers = count()

    def text(self) -> str:
        return "\n".join(line for piece in self._pieces for line in piece)

    def emit(self, instruction: str) -> None:
        self._pieces[-1].append(f"  {instruction}")

    def name(self, instruction: str, reach: Reach = Reach.CONDITIONS) -> str:
        """Write an instruction, as far out as `reach` allows, and return its result's name. An equal one is reused."""
        if name := self._names.get(instruction):
            return name
        name, lines, depth = f"%v{next(self._numbers)}", self._pieces[-1], len(self._scopes) - 1
        if reach != Reach.NOWHERE:
            # It cannot leave the innermost scope that defines one of its operands.
            needed = max(map(self._depths.__getitem__, _NAME.findall(instruction)), default=0)
            for level in range(depth, needed, -1):
                scope = self._scopes[level]
                if scope.barrier >= reach:
                    break
                if scope.preheader is not None:
                    lines, depth = scope.preheader, level - 1
            self._names[instruction] = name
            self._scopes[depth].instructions.append(instruction)
        lines.append(f"  {name} = {instruction}")
        self._depths[name] = depth
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1, reach: Reach = Reach.CONDITIONS) -> LlvmValue:
        return LlvmValue(self.name(instruction, reach), dtype, lanes)

    def like(self, instruction: str, model: LlvmValue, reach: Reach = Reach.CONDITIONS) -> LlvmValue:
        """Write an instruction whose result has the type of `model`."""
        return LlvmValue(self.name(instruction, reach), model.dtype, model.lanes)

    def allocate(self, kind: str, length: int = 1) -> str:
        """Reserve room on the stack, and return the pointer's name."""
        name = f"%stack{next(self._numbers)}"
        elements = "" if length == 1 else f", i64 {length}"
        self._allocations.append(f"  {name} = alloca {kind}{elements}")
        return name

    def depth(self, value: LlvmValue) -> int:
        """How many scopes lie around the value's definition."""
        return self._depths.get(value.name, 0)

    @contextmanager
    def scope(self, barrier: Reach = Reach.LOOPS, preheader: list[str] | None = None) -> Iterator[None]:
        """Enclose code that may not run. An instruction is hoisted out of it only if its reach exceeds `barrier`."""
        self._scopes.append(_CodeScope(barrier, preheader))
        yield
        for instruction in self._scopes.pop().instructions:
            del self._names[instruction]

    def mark_checked(self) -> None:
        """Note that a bounds check has just been written, so that later loads are not hoisted above it."""
        self._scopes[-1].barrier = max(self._scopes[-1].barrier, Reach.LOOPS)

    @contextmanager
    def loop(self, start: LlvmValue, stop: LlvmValue) -> Iterator[LlvmValue]:
        """Yields the counter of a loop that tests its condition at the end, so it must run at least once."""
        body, latch, done = map(self.label, ("loop", "next", "done"))
        before, preheader = self.block, self._pieces[-1]
        self._pieces.append([])
        self.jump(body)
        self.start(body)
        with self.scope(Reach.NOWHERE, preheader):
            phi = f"phi i64 [{start.name}, %{before}], [%{latch}.index, %{latch}]"
            index = self.value(phi, INT64, reach=Reach.NOWHERE)
            yield index
        self.jump(latch)
        self.start(latch)
        self.emit(f"%{latch}.index = add nsw {index}, 1")
        self.emit(f"%{latch}.again = icmp slt i64 %{latch}.index, {stop.name}")
        self.branch(LlvmValue(f"%{latch}.again", BOOL), body, done)
        self.start(done)

    def label(self, purpose: str) -> str:
        return f"{purpose}{next(self._numbers)}"

    def start(self, label: str) -> None:
        self._pieces[-1].append(f"{label}:")
        self.block = label

    def leave(self, result: LlvmValue) -> None:
        for instruction in (*self.before_return, f"ret {result}"):
            self.emit(instruction)

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def branch(self, condition: LlvmValue, yes: str, no: str, *, is_rare: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if is_rare else ""
        self.emit(f"br {condition}, label %{yes}, label %{no}{weights}")

    def declare(self, result: str, function: str, types: Sequence[str]) -> str:
        """Declare a function, and return the text of a call to it, up to the arguments."""
        self.declarations[f"declare {result} @{function}({', '.join(types)})"] = None
        return f"call {result} @{function}"

    def call(self, function: str, *arguments: LlvmValue) -> LlvmValue:
        """Call a function that returns the type of its first argument."""
        head = self.declare(arguments[0].type, function, [argument.type for argument in arguments])
        return self.like(f"{head}({', '.join(map(str, arguments))})", arguments[0])

    def intrinsic(self, name: str, *arguments: LlvmValue) -> LlvmValue:
        return self.call(f"llvm.{name}.{arguments[0].suffix}", *arguments)

    def binary(self, instruction: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        a, b = self.matched(a, b)
        return self.like(f"{instruction} {a}, {b.name}", a)

    def compare(self, instruction: str, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        a, b = self.matched(a, b)
        return self.value(f"{instruction} {a}, {b.name}", BOOL, a.lanes)

    def select(self, condition: LlvmValue, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        condition, a, b = self.matched(condition, a, b)
        if "relaxed-simd" in self.features and a.lanes > 1 and a.dtype in (FLOAT32, FLOAT64):
            # LLVM would turn `x > y ? x : y` into relaxed_max, whose result for a NaN is up to the engine.
            kind = INT32 if a.dtype == FLOAT32 else INT64
            mask, yes, no = self.convert("sext", condition, kind), *(self.convert("bitcast", x, kind) for x in (a, b))
            chosen = self.binary("xor", no, self.binary("and", mask, self.binary("xor", yes, no)))
            return self.convert("bitcast", chosen, a.dtype)
        return self.like(f"select {condition}, {a}, {b}", a)

    def convert(self, instruction: str, value: LlvmValue, dtype: DType) -> LlvmValue:
        return self.value(
            f"{instruction} {value} to {vector_type(element_type(dtype), value.lanes)}", dtype, value.lanes
        )

    def extract(self, vector: LlvmValue, lane: LlvmValue | int) -> LlvmValue:
        position = literal(lane, INT32) if isinstance(lane, int) else lane
        return vector if vector.lanes == 1 else self.value(f"extractelement {vector}, {position}", vector.dtype)

    def gather(self, scalars: Sequence[LlvmValue]) -> LlvmValue:
        """Build a vector from scalars."""
        if len(scalars) == 1:
            return scalars[0]
        vector = LlvmValue("poison", scalars[0].dtype, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = self.like(f"insertelement {vector}, {scalar}, i32 {lane}", vector)
        return vector

    def shuffle(self, vector: LlvmValue, lanes: range | tuple[int, ...]) -> LlvmValue:
        if len(lanes) == 1:
            return self.extract(vector, lanes[0])
        return self.value(f"shufflevector {vector}, {vector.type} poison, {literals(lanes)}", vector.dtype, len(lanes))

    def splat(self, value: LlvmValue, lanes: int) -> LlvmValue:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, (value, lanes)
        if value.is_literal:
            return LlvmValue(f"splat ({value})", value.dtype, lanes)
        empty = LlvmValue("poison", value.dtype, lanes)
        return self.shuffle(self.like(f"insertelement {empty}, {value}, i32 0", empty), (0,) * lanes)

    def matched(self, *values: LlvmValue) -> Sequence[LlvmValue]:
        """Give the values one width, by broadcasting the scalars if any of them is a vector."""
        widths = {value.lanes for value in values}
        return values if len(widths) == 1 else [self.splat(value, max(widths)) for value in values]

    def any(self, mask: LlvmValue) -> LlvmValue:
        if mask.lanes == 1:
            return mask
        return self.value(f"{self.declare('i1', f'llvm.vector.reduce.or.{mask.suffix}', [mask.type])}({mask})", BOOL)

"""LLVM IR for expressions, indices and memory accesses, under the mask of the lanes that count."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from burnish.codegen.arithmetic import convert, operate
from burnish.codegen.writer import Value, Writer, element_type, literal, literals, vector_type
from burnish.ir import expr
from burnish.ir.expr import Cast, Const, Fault, Guard, Inside, Load, Lookup, NonZero, Op, Tensor
from burnish.ir.index import Index, Lane, Max, Min, Polynomial, Quotient, Symbol, nonnegative, stride, terms
from burnish.ir.loops import Across, Local, Shuffle
from burnish.ir.node import Node
from burnish.ir.scalars import BOOL, INT16, INT32, INT64, UINT8, DType

READ_ONLY = ", !invariant.load !{}"


@dataclass(frozen=True, eq=False, repr=False)
class _Element(Node):
    """Stands for an address among the known values."""

    tensor: Tensor
    offset: Index

    @property
    def children(self) -> tuple[Any, ...]:
        return (self.offset,)


def integer(number: int) -> Value:
    return literal(number, INT64)


def _in_memory(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


def _split_lanes(index: Index) -> tuple[Index, Index] | None:
    """(first, step) for a vector of indices that are evenly spaced."""
    if isinstance(index, int) or index.lanes == 1:
        return None
    lane = Lane(index.lanes)
    step = stride(index, lane)
    return None if step is None else (index - step * lane, step)


class Expressions:
    def __init__(
        self, out: Writer, pointers: Mapping[Tensor, str], written: set[Tensor], symbols: tuple[Symbol, ...]
    ) -> None:
        self.out, self.pointers, self.written, self.symbols = out, pointers, written, symbols
        self.mask: Value | None = None
        self.values: ChainMap[Node, Value] = ChainMap()  # what the code so far has computed on every path to here
        self._locals: dict[Local, str] = {}
        self._assigned: dict[Local, tuple[str, Value]] = {}  # last, and in which block: this spares LLVM the loads
        self._changing: dict[Node, bool] = {}

    @contextmanager
    def scope(self, condition: Value | None = None) -> Iterator[None]:
        """Code that may not run, or, given a vector condition, that counts only in some lanes."""
        before = self.mask, self.values
        self.values = self.values.new_child()
        if condition is not None and condition.lanes > 1:
            self.mask = condition if self.mask is None else self.out.binary("and", self.mask, condition)
        yield
        self.mask, self.values = before

    def enter_if(self, condition: Value, yes: str, no: str) -> None:
        """Branch, within the condition's scope. Scalar accesses under a mask are safe only if some lane counts."""
        self.out.branch(self.out.any(self.mask) if self.mask and condition.lanes > 1 else condition, yes, no)
        self.out.start(yes)

    def evaluate(self, node: Node | int) -> Value:
        """The value now. What depends on locals or written memory is not remembered for later statements."""
        outer = self.values
        self.values = outer.new_child()
        result = self._value(node)
        fresh, self.values = self.values.maps[0], outer
        outer.update((known, value) for known, value in fresh.items() if not self._changes(known))
        return result

    def _changes(self, node: Node) -> bool:
        if node not in self._changing:
            inherited = any(isinstance(child, Node) and self._changes(child) for child in node.children)
            self._changing[node] = inherited or isinstance(node, Local) or node in self.written
        return self._changing[node]

    def _value(self, node: Node | int) -> Value:
        if isinstance(node, int):
            return integer(node)
        if (known := self.values.get(node)) is None:
            known = self.values[node] = self._compute(node)
        return known

    def _compute(self, node: Node) -> Value:
        out, value = self.out, self._value
        match node:
            case Const():
                return literal(node.value, node.dtype)
            case Op("pair", (Cast(Load(tensor, (low,))), Cast(Load(other, (high,))))) if (
                tensor is other and tensor.dtype == INT16 and high - low == 1 and node.lanes == 1
            ):  # LLVM merges the two loads only at some addresses
                note = "" if tensor in self.written else READ_ONLY
                return out.value(f"load i32, {self.address(tensor, low)}, align 2{note}", INT32)
            case Op(name, operands):
                return operate(out, name, *map(value, operands))
            case Local(_, dtype, lanes):
                block, assigned = self._assigned.get(node, (None, None))
                if assigned and block == out.block:
                    return assigned
                return out.value(
                    f"load {vector_type(element_type(dtype), lanes)}, ptr {self._slot(node)}", dtype, lanes
                )
            case Load(tensor, (offset,)):
                return self._load(tensor, offset)
            case Polynomial(monomials):
                parts = ([*map(value, atoms), *([] if atoms and n == 1 else [integer(n)])] for atoms, n in monomials)
                return reduce(partial(out.binary, "add"), (reduce(partial(out.binary, "mul"), part) for part in parts))
            case Lane(lanes):
                return literals(range(lanes), INT64)
            case Quotient(left, right):
                return self._quotient(left, right)
            case Min(left, right):
                return operate(out, "min", value(left), value(right))
            case Max(left, right):
                return operate(out, "max", value(left), value(right))
            case expr.Value(index):
                return value(index)
            case Cast(operand, dtype, keep_bits):
                return (
                    out.convert("bitcast", value(operand), dtype) if keep_bits else convert(out, value(operand), dtype)
                )
            case Inside(index, extent):
                return self._inside(index, extent)
            case Guard():
                return self._guard(node)
            case Across(operation, vector):
                total = value(vector)
                while half := total.lanes // 2:
                    total = operate(out, operation, *(out.shuffle(total, range(n, n + half)) for n in (0, half)))
                return total
            case Shuffle(first, second, picks):
                return out.like(f"shufflevector {value(first)}, {value(second)}, {literals(picks)}", value(first))
            case Lookup(extent, position, fault):
                found, size = value(position), value(extent)
                wrapped = out.select(out.compare("icmp slt", found, integer(0)), out.binary("add", found, size), found)
                self._stop_if(out.compare("icmp uge", wrapped, size), fault, found, size)
                return wrapped
            case NonZero(operand, fault):
                is_zero = out.compare("icmp eq", value(operand), literal(0, node.dtype))
                self._stop_if(is_zero, fault, integer(0), integer(-1))
                return value(operand)
        raise AssertionError(node)

    def assign(self, local: Local, value: Value) -> None:
        value = self.out.splat(value, local.lanes)
        if self.mask is not None and local.lanes > 1 and local in self._locals:
            value = self.out.select(self.mask, value, self.evaluate(local))
        self.out.emit(f"store {value}, ptr {self._slot(local)}")
        self._assigned[local] = self.out.block, value

    def _slot(self, local: Local) -> str:
        if local not in self._locals:
            kind = vector_type(element_type(local.dtype), local.lanes)
            self._locals[local] = self.out.name(f"alloca {kind}", in_entry=True)
        return self._locals[local]

    def _quotient(self, left: Index, right: Index) -> Value:
        out, dividend = self.out, self._value(left)
        divisor = self._value(right) if isinstance(right, int) else operate(out, "max", self._value(right), integer(1))
        if nonnegative(left):
            return out.binary("udiv", dividend, divisor)
        sign = out.binary("ashr", dividend, integer(63))  # a // d is ~(~a // d) for a negative a
        return out.binary("xor", out.binary("udiv", out.binary("xor", dividend, sign), divisor), sign)

    def _inside(self, index: Index, extent: Index) -> Value:
        out = self.out
        match _split_lanes(index):
            case (first, 1) if not isinstance(index, int):
                # Comparing 64-bit lanes would take twice the registers: bound the lane's number instead.
                def lanes_below(bound: Index) -> Value:
                    limit = operate(
                        out, "min", operate(out, "max", self._value(bound), integer(0)), integer(index.lanes)
                    )
                    return out.compare("icmp slt", literals(range(index.lanes)), out.convert("trunc", limit, INT32))

                below = lanes_below(extent - first)
                return (
                    below if nonnegative(first) else out.binary("and", below, operate(out, "not", lanes_below(-first)))
                )
        return out.compare("icmp ult", self._value(index), self._value(extent))

    def _guard(self, node: Guard) -> Value:
        out = self.out
        condition, otherwise = self._value(node.condition), out.splat(self._value(node.otherwise), node.lanes)
        yes, join = out.label("guarded"), out.label("join")
        with self.scope(condition):
            before = out.block
            self.enter_if(condition, yes, join)
            chosen = out.splat(self._value(node.value), node.lanes)
            chosen = out.select(condition, chosen, otherwise) if condition.lanes > 1 else chosen
        inside = out.block
        out.jump(join)
        out.start(join)
        return out.like(f"phi {chosen.type} [{chosen.name}, %{inside}], [{otherwise.name}, %{before}]", chosen)

    def _stop_if(self, wrong: Value, fault: Fault, found: Value, extent: Value) -> None:
        """Return the fault's number plus one, with what was found and the extent for the message."""
        out = self.out
        if wrong.lanes > 1 and self.mask is not None:
            wrong = out.binary("and", wrong, self.mask)
        stop, proceed = out.label("fault"), out.label("checked")
        out.branch(out.any(wrong), stop, proceed)
        out.start(stop)
        culprit = integer(0)
        for lane in reversed(range(wrong.lanes)):
            culprit = out.select(out.extract(wrong, lane), out.extract(found, lane), culprit)
        out.emit(f"store {culprit}, ptr %detail")
        out.emit(f"store {extent}, ptr {out.name('getelementptr i64, ptr %detail, i64 1')}")
        out.emit(f"ret i32 {int(fault.message) + 1}")
        out.start(proceed)

    def address(self, tensor: Tensor, offset: Index) -> str:
        """A pointer, or a vector of them, with its type. Neighbouring elements share all but a last constant step."""
        kind, step = element_type(_in_memory(tensor.dtype)), terms(offset).get((), 0)
        start = _Element(tensor, offset - step)
        if (base := self.values.get(start)) is None:
            index = self.evaluate(start.offset)
            base = self.out.value(f"getelementptr {kind}, ptr {self.pointers[tensor]}, {index}", INT64, index.lanes)
            if not (isinstance(start.offset, Node) and self._changes(start.offset)):
                self.values[start] = base
        pointer = f"{vector_type('ptr', base.lanes)} "
        return pointer + (
            self.out.name(f"getelementptr {kind}, {pointer}{base.name}, i64 {step}") if step else base.name
        )

    def _masked(self, operation: str, data: Value, address: str, *, stores: bool) -> str:
        """A call to one of LLVM's masked accesses, where `data` is what is stored, or what unread lanes hold."""
        mask = self.mask or literal(True, BOOL, data.lanes)
        kind, pointer = address.rsplit(" ", 1)
        name = f"llvm.masked.{operation}.{data.suffix}.{'p0' if kind == 'ptr' else f'v{data.lanes}p0'}"
        place = f"{kind} align {data.dtype.itemsize} {pointer}"
        if stores:
            return f"{self.out.declare('void', name, [data.type, kind, mask.type])}({data}, {place}, {mask})"
        return f"{self.out.declare(data.type, name, [kind, mask.type, data.type])}({place}, {mask}, {data})"

    def _load(self, tensor: Tensor, offset: Index) -> Value:
        out, lanes = self.out, 1 if isinstance(offset, int) else offset.lanes
        zero = literal(0, _in_memory(tensor.dtype), lanes)

        def plain(first: Index, model: Value) -> Value:
            note = "" if tensor in self.written else READ_ONLY
            return out.like(
                f"load {model.type}, {self.address(tensor, first)}, align {zero.dtype.itemsize}{note}", model
            )

        match _split_lanes(offset), self.mask:
            case _ if lanes == 1:
                data = plain(offset, zero)
            case (first, 1), None:
                data = plain(first, zero)
            case (first, 1), _:
                data = out.like(self._masked("load", zero, self.address(tensor, first), stores=False), zero)
            case (first, step), None:
                data = out.gather([plain(first + step * lane, literal(0, zero.dtype)) for lane in range(lanes)])
            case _:
                data = out.like(self._masked("gather", zero, self.address(tensor, offset), stores=False), zero)
        return convert(out, data, BOOL) if tensor.dtype == BOOL else data

    def store(self, tensor: Tensor, offset: Index, value: Value) -> None:
        out, lanes = self.out, 1 if isinstance(offset, int) else offset.lanes
        data = convert(out, value, UINT8) if tensor.dtype == BOOL else value
        # Lanes beyond an axis of one element are masked off, so the first is the one to store.
        data = out.extract(data, 0) if lanes == 1 else out.splat(data, lanes)

        def plain(first: Index, part: Value) -> None:
            out.emit(f"store {part}, {self.address(tensor, first)}, align {data.dtype.itemsize}")

        match _split_lanes(offset), self.mask:
            case _ if lanes == 1:
                plain(offset, data)
            case (first, 1), None:
                plain(first, data)
            case (first, 1), _:
                out.emit(self._masked("store", data, self.address(tensor, first), stores=True))
            case (first, step), None:
                for lane in range(lanes):
                    plain(first + step * lane, out.extract(data, lane))
            case _:
                out.emit(self._masked("scatter", data, self.address(tensor, offset), stores=True))

"""LLVM IR for expressions, indices and memory accesses. Under a vector condition, accesses are masked."""

from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial, reduce
from itertools import groupby

from burnish.compiler.codegen.arithmetic import convert, operate
from burnish.compiler.codegen.writer import LlvmValue, Reach, Writer, element_type, literal, literals, vector_type
from burnish.compiler.ir.expr import Cast, Const, Divisor, Fault, Guard, IndexValue, Inside, Load, Lookup, Op, Tensor
from burnish.compiler.ir.index import (
    Index,
    Lane,
    Max,
    Min,
    Polynomial,
    Quotient,
    Symbol,
    Terms,
    from_terms,
    nonnegative,
    stride,
    terms,
)
from burnish.compiler.ir.loops import Across, Local, Shuffle
from burnish.compiler.ir.node import Node
from burnish.compiler.ir.scalars import BOOL, INT32, INT64, UINT8, DType

READ_ONLY = ", !invariant.load !{}"


def integer(number: int) -> LlvmValue:
    return LlvmValue(str(number), INT64)


def _in_memory(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


def _split_lanes(index: Index) -> tuple[Index, Index] | None:
    """Return (first, step) if `index` is a vector of evenly spaced indices, first + step * lane."""
    if isinstance(index, int) or index.lanes == 1:
        return None
    lane = Lane(index.lanes)
    if (step := stride(index, lane)) is None:
        return None
    return from_terms({atoms: factor for atoms, factor in terms(index).items() if lane not in atoms}), step


def _first_of_word(elements: Sequence[Node]) -> Load | None:
    """Return the first load, if the elements are the widened bits of adjacent loads that fill 32 bits.

    In a vector, the words must be adjacent too.
    """
    loads = []
    for element in elements:
        while isinstance(element, Cast) and (element.keep_bits or element.operand.dtype.kind in "iu"):
            element = element.operand
        loads.append(element)
    first = loads[0]
    if not isinstance(first, Load) or first.dtype.itemsize * len(loads) != INT32.itemsize:
        return None
    if first.lanes > 1 and stride(first.indices[0], Lane(first.lanes)) != len(loads):
        return None
    return first if loads == [first.tensor[first.indices[0] + step] for step in range(len(loads))] else None


class Expressions:
    """Writes the instructions for expressions, and remembers each node's value so that it is computed once."""

    def __init__(
        self, out: Writer, pointers: Mapping[Tensor, str], changing: Set[Tensor | Local], symbols: tuple[Symbol, ...]
    ) -> None:
        """`changing` holds the tensors that the function writes, and the locals that it assigns more than once."""
        self.out, self.pointers, self.changing, self.symbols = out, pointers, changing, symbols
        self.mask: LlvmValue | None = None
        self._values: dict[Hashable, LlvmValue] = {}  # the nodes and addresses whose definitions dominate this point
        self._defined: list[Hashable] = []  # the keys of `_values`, oldest first
        # A value that depends on something in `changing` is valid for one statement only. It is recognised by
        # `_changing_reads` having grown while it was computed.
        self._changing_reads = 0
        self._statement_values: dict[Node, LlvmValue] = {}
        self._slots: dict[Local, str] = {}  # the stack slots of the changing locals
        # Each one's last assignment, as (basic block, value). Within that block, a read needs no load.
        self._assigned: dict[Local, tuple[str, LlvmValue]] = {}

    def define(self, node: Hashable, value: LlvmValue) -> None:
        """Give a node its value, until the current scope ends."""
        self._values[node] = value
        self._defined.append(node)

    @contextmanager
    def _forgetting(self) -> Iterator[None]:
        """Forget afterwards the values that were computed inside, since they do not dominate what follows."""
        count, statement_values = len(self._defined), dict(self._statement_values)
        yield
        while len(self._defined) > count:
            del self._values[self._defined.pop()]
        self._statement_values = statement_values

    @contextmanager
    def only_if(self, condition: LlvmValue, otherwise: str, *, is_rare: bool = False) -> Iterator[None]:
        """Enclose code that runs if `condition` holds; otherwise jump to `otherwise`. A vector masks the lanes."""
        out, mask, body = self.out, self.mask, self.out.label("then")
        if condition.lanes > 1:  # a scalar access under a mask is safe only if some lane is active
            self.mask = condition if mask is None else out.binary("and", mask, condition)
            condition = out.any(self.mask)
        out.branch(condition, body, otherwise, is_rare=is_rare)
        out.start(body)
        with self.scope(Reach.CONDITIONS if is_rare else Reach.LOOPS):
            yield
        self.mask = mask

    @contextmanager
    def scope(self, barrier: Reach = Reach.LOOPS) -> Iterator[None]:
        """Enclose code that may not run."""
        with self.out.scope(barrier), self._forgetting():
            yield

    @contextmanager
    def loop(self, var: Node, start: LlvmValue, stop: LlvmValue) -> Iterator[None]:
        """Enclose the body of a loop that runs at least once."""
        with self.out.loop(start, stop) as index, self._forgetting():
            self.define(var, index)
            yield

    def evaluate(self, node: Node | int) -> LlvmValue:
        """Compute one operand of a statement."""
        self._statement_values = {}
        return self._value(node)

    def _value(self, node: Node | int) -> LlvmValue:
        if isinstance(node, int):
            return integer(node)
        if known := self._values.get(node):
            return known
        if known := self._statement_values.get(node):
            self._changing_reads += 1
            return known
        before = self._changing_reads
        known = self._compute(node)
        if self._changing_reads == before:
            self.define(node, known)
        else:
            self._statement_values[node] = known
        return known

    def _read(self, tensor: Tensor, instruction: str, model: LlvmValue, note: str = READ_ONLY) -> LlvmValue:
        """Write a load. It may be hoisted out of loops if the function never writes `tensor`."""
        if tensor not in self.changing:
            return self.out.like(instruction + note, model, Reach.LOOPS)
        self._changing_reads += 1
        return self.out.like(instruction, model, Reach.NOWHERE)

    def _compute(self, node: Node) -> LlvmValue:
        out, value = self.out, self._value
        match node:
            case Const():
                return literal(node.value, node.dtype)
            case Op("pack", elements) if (first := _first_of_word(elements)) is not None:
                return self._load_words(first)
            case Op(name, operands):
                return operate(out, name, *map(value, operands))
            case Local():
                return self._read_local(node)
            case Load(tensor, (offset,)):
                return self._load(tensor, offset)
            case Polynomial():
                return reduce(partial(out.binary, "add"), self._terms(terms(node)))
            case Lane(lanes):
                return literals(range(lanes), INT64)
            case Quotient(left, right):
                return self._quotient(left, right)
            case Min(left, right):
                return operate(out, "min", value(left), value(right))
            case Max(left, right):
                return operate(out, "max", value(left), value(right))
            case IndexValue(index):
                return value(index)
            case Cast(operand, dtype, keep_bits):
                if keep_bits:
                    return out.convert("bitcast", value(operand), dtype)
                return convert(out, value(operand), dtype)
            case Inside(index, extent):
                return self._inside(index, extent)
            case Guard():
                return self._guard(node)
            case Across("or", vector) if vector.dtype == BOOL:
                return out.any(value(vector))
            case Across(operation, vector):
                total = value(vector)
                while half := total.lanes // 2:
                    lower, upper = out.shuffle(total, range(half)), out.shuffle(total, range(half, 2 * half))
                    total = operate(out, operation, lower, upper)
                return total
            case Shuffle(first, second, picks):
                return out.like(f"shufflevector {value(first)}, {value(second)}, {literals(picks)}", value(first))
            case Lookup(extent, position, fault):
                found, size = value(position), value(extent)
                wrapped = out.select(out.compare("icmp slt", found, integer(0)), out.binary("add", found, size), found)
                self._stop_if(out.compare("icmp uge", wrapped, size), fault, found, size)
                return wrapped
            case Divisor(operand, fault):
                is_zero = out.compare("icmp eq", value(operand), literal(0, node.dtype))
                self._stop_if(is_zero, fault, integer(0), integer(-1))
                return value(operand)
        raise AssertionError(node)

    def _terms(self, parts: Terms) -> list[LlvmValue]:
        """Compute a polynomial's terms, and sort those of outer loops first, so that partial sums can be hoisted."""
        out, values = self.out, []
        for atoms, factor in parts.items():
            factors = [] if atoms and factor == 1 else [integer(factor)]
            factors += map(self._value, atoms)
            values.append(reduce(partial(out.binary, "mul"), sorted(factors, key=out.depth)))
        return sorted(values, key=lambda value: (value.lanes, value.is_literal, out.depth(value)))

    def assign(self, local: Local, value: LlvmValue) -> None:
        out = self.out
        value = out.splat(value, local.lanes)
        if local not in self.changing:
            self.define(local, value)
            return
        if local not in self._slots:
            self._slots[local] = out.allocate(value.type)
        elif self.mask is not None and local.lanes > 1:
            value = out.select(self.mask, value, self._read_local(local))
        out.emit(f"store {value}, ptr {self._slots[local]}")
        self._assigned[local] = out.block, value

    def _read_local(self, local: Local) -> LlvmValue:
        self._changing_reads += 1
        block, value = self._assigned[local]
        if block == self.out.block:
            return value
        return self.out.like(f"load {value.type}, ptr {self._slots[local]}", value, Reach.NOWHERE)

    def _quotient(self, left: Index, right: Index) -> LlvmValue:
        out, dividend = self.out, self._value(left)
        divisor = self._value(right) if isinstance(right, int) else operate(out, "max", self._value(right), integer(1))
        if nonnegative(left):
            return out.binary("udiv", dividend, divisor)
        sign = out.binary("ashr", dividend, integer(63))  # a // d is ~(~a // d) for a negative a
        return out.binary("xor", out.binary("udiv", out.binary("xor", dividend, sign), divisor), sign)

    def _inside(self, index: Index, extent: Index) -> LlvmValue:
        out = self.out
        match _split_lanes(index):
            case (first, 1) if not isinstance(index, int):
                # Comparing 64-bit lanes would take twice the registers: bound the lane's number instead.
                def lanes_below(bound: Index) -> LlvmValue:
                    limit = operate(out, "max", self._value(bound), integer(0))
                    limit = operate(out, "min", limit, integer(index.lanes))
                    return out.compare("icmp slt", literals(range(index.lanes)), out.convert("trunc", limit, INT32))

                below = lanes_below(extent - first)
                if nonnegative(first):
                    return below
                return out.binary("and", below, operate(out, "not", lanes_below(-first)))
        return out.compare("icmp ult", self._value(index), self._value(extent))

    def _guard(self, node: Guard) -> LlvmValue:
        out = self.out
        condition, otherwise = self._value(node.condition), out.splat(self._value(node.otherwise), node.lanes)
        before, join = out.block, out.label("join")
        with self.only_if(condition, join):
            chosen = out.splat(self._value(node.value), node.lanes)
            chosen = out.select(condition, chosen, otherwise) if condition.lanes > 1 else chosen
        inside = out.block
        out.jump(join)
        out.start(join)
        phi = f"phi {chosen.type} [{chosen.name}, %{inside}], [{otherwise.name}, %{before}]"
        return out.like(phi, chosen, Reach.NOWHERE)

    def _stop_if(self, wrong: LlvmValue, fault: Fault, found: LlvmValue, extent: LlvmValue) -> None:
        """Where `wrong` holds, make the kernel return the fault's number plus one.

        The first offending lane's `found`, and `extent`, go into `detail` for the error message.
        """
        out, proceed = self.out, self.out.label("checked")
        with self.only_if(wrong, proceed, is_rare=True):
            lanes = self.mask if self.mask and wrong.lanes > 1 else wrong
            culprit = integer(0)
            for lane in reversed(range(wrong.lanes)):
                culprit = out.select(out.extract(lanes, lane), out.extract(found, lane), culprit)
            out.emit(f"store {culprit}, ptr %detail")
            out.emit(f"store {extent}, ptr {out.name('getelementptr i64, ptr %detail, i64 1')}")
            out.leave(literal(int(fault.message) + 1, INT32))
        out.start(proceed)
        out.mark_checked()

    def address(self, tensor: Tensor, offset: Index) -> str:
        """Return an element's address (or a vector of them) as a typed operand.

        Elements whose offsets differ by a constant share a base pointer.
        """
        parts = terms(offset)
        step = parts.pop((), 0)
        key = (tensor, *parts.items())
        if (base := self._values.get(key)) is None:
            before = self._changing_reads
            base = self._base_address(tensor, parts)
            if self._changing_reads == before:
                self.define(key, base)
        pointer_type, pointer = vector_type("ptr", base.lanes), base.name
        if step:
            kind = element_type(_in_memory(tensor.dtype))
            # WebAssembly's loads and stores add a constant without wrapping, so LLVM must be told that this does not.
            never_wraps = "wasm32" in self.out.features and step > 0 and nonnegative(offset - step)
            flag = "nuw " if never_wraps else ""
            if never_wraps:  # strength reduction would forget it
                pointer = self.out.name(f"freeze {pointer_type} {pointer}")
            pointer = self.out.name(f"getelementptr {flag}{kind}, {pointer_type} {pointer}, i64 {step}")
        return f"{pointer_type} {pointer}"

    def _base_address(self, tensor: Tensor, offset: Terms) -> LlvmValue:
        """Advance from the tensor's start by one getelementptr per loop, so each loop adds only its own terms."""
        out, kind = self.out, element_type(_in_memory(tensor.dtype))
        pointer, lanes = self.pointers[tensor], 1
        for _, group in groupby(self._terms(offset), key=lambda term: (term.lanes, out.depth(term))):
            step = reduce(partial(out.binary, "add"), group)
            if step.lanes == 1 and pointer != self.pointers[tensor]:
                # LLVM's strength reduction stops at a freeze. Otherwise it takes nearly half of LLVM's time.
                pointer = out.name(f"freeze ptr {pointer}")
            pointer = out.name(f"getelementptr {kind}, {vector_type('ptr', lanes)} {pointer}, {step}")
            lanes = step.lanes
        return LlvmValue(pointer, INT64, lanes)

    def _masked(self, operation: str, data: LlvmValue, address: str, *, stores: bool, align: int = 0) -> str:
        """Return a call to a masked load or store. `data` is what is stored, or what inactive lanes load."""
        mask = self.mask or literal(True, BOOL, data.lanes)
        kind, pointer = address.rsplit(" ", 1)
        name = f"llvm.masked.{operation}.{data.suffix}.{'p0' if kind == 'ptr' else f'v{data.lanes}p0'}"
        place = f"{kind} align {align or data.dtype.itemsize} {pointer}"
        if stores:
            return f"{self.out.declare('void', name, [data.type, kind, mask.type])}({data}, {place}, {mask})"
        return f"{self.out.declare(data.type, name, [kind, mask.type, data.type])}({place}, {mask}, {data})"

    def _load(self, tensor: Tensor, offset: Index) -> LlvmValue:
        out, lanes = self.out, 1 if isinstance(offset, int) else offset.lanes
        zero, size = literal(0, _in_memory(tensor.dtype), lanes), tensor.dtype.itemsize

        def plain(first: Index, model: LlvmValue) -> LlvmValue:
            return self._read(tensor, f"load {model.type}, {self.address(tensor, first)}, align {size}", model)

        def masked(operation: str, place: Index) -> LlvmValue:
            return self._read(
                tensor, self._masked(operation, zero, self.address(tensor, place), stores=False), zero, ""
            )

        match _split_lanes(offset), self.mask:
            case _ if lanes == 1:
                data = plain(offset, zero)
            case (first, 1), None:
                data = plain(first, zero)
            case (first, 1), _:
                data = masked("load", first)
            case (first, step), None:
                data = out.gather([plain(first + step * lane, literal(0, zero.dtype)) for lane in range(lanes)])
            case _:
                data = masked("gather", offset)
        return convert(out, data, BOOL) if tensor.dtype == BOOL else data

    def _load_words(self, first: Load) -> LlvmValue:
        """Adjacent elements are one 32-bit load, which LLVM itself finds only at some addresses."""
        (offset,), zero = first.indices, literal(0, INT32, first.lanes)
        address = self.address(first.tensor, (_split_lanes(offset) or (offset,))[0])
        if first.lanes > 1 and self.mask is not None:
            return self._read(first.tensor, self._masked("load", zero, address, stores=False, align=1), zero, "")
        return self._read(first.tensor, f"load {zero.type}, {address}, align 1", zero)

    def store(self, tensor: Tensor, offset: Index, value: LlvmValue) -> None:
        out, lanes = self.out, 1 if isinstance(offset, int) else offset.lanes
        data = convert(out, value, UINT8) if tensor.dtype == BOOL else value
        # Lanes beyond an axis of one element are masked off, so the first is the one to store.
        data = out.extract(data, 0) if lanes == 1 else out.splat(data, lanes)

        def plain(first: Index, part: LlvmValue) -> None:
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

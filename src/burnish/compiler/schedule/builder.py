"""A builder for loop IR, and the loop patterns that all the kernel families share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, product

from burnish.compiler.ir.expr import FALSE, TRUE, Expr, Op, Reduce, Tensor, cast, const, inside, op
from burnish.compiler.ir.index import Index, Lane, Shape, Var, ceil_div, extents, minimum, nonnegative, unflatten
from burnish.compiler.ir.index import product as size_of
from burnish.compiler.ir.loops import (
    Assign,
    For,
    Function,
    If,
    Let,
    Local,
    Shuffle,
    Statement,
    Store,
    operands,
    statements,
)
from burnish.compiler.ir.node import find
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64, INT64, DType, identity

NO_AXIS = Var(1, "none")  # a loop of one iteration, for a stage with fewer axes than its schedule expects
LONGEST_FLOAT32_SUM = 4096  # terms in one accumulator; beyond it rounding errors would pile up


class LoopBuilder:
    """Collects the statements of one task.

    Its loops and conditions are generators. The body of the Python `for` writes the body of the generated statement:

        for i in code.loop(n):
            code.store(y, i, x[i])
    """

    def __init__(self, grid: Sequence[Index], suffix: str = "") -> None:
        """There is one task for each point of `grid`. `place` holds the current task's coordinates.

        All names end in `suffix`, which keeps apart those of two functions that will be joined.
        """
        self._block: list[Statement] = []
        self._suffix = suffix
        self._numbers = (f"{number}{suffix}" for number in count())
        self._scratch: list[Tensor] = []
        self._task = Var(size_of(grid), f"task{suffix}")
        self.place = tuple(map(self.let, unflatten(self._task, grid), grid))

    def function(self, output: Tensor) -> Function:
        """Finish the function. Its parameters are `output` and each tensor that it reads, except for scratch."""
        read = find(Tensor, *(node for statement in statements(self._block) for node in operands(statement)))
        parameters = tuple(dict.fromkeys((output, *(tensor for tensor in read if tensor not in self._scratch))))
        return Function(parameters, tuple(self._scratch), self._task, tuple(self._block))

    def add(self, statement: Statement) -> None:
        self._block.append(statement)

    def let(self, value: Index, extent: Index) -> Index:
        """Bind `value`, which must lie in [0, extent), to a variable, unless it is that simple already."""
        if extent == 1:
            return 0
        if isinstance(value, int | Var):
            return value
        var = Var(extent, f"n{next(self._numbers)}")
        self.add(Let(var, value))
        return var

    def index(self, value: Expr, extent: Index) -> Index:
        """Use the present value of an integer expression as an index. Nothing checks that it lies in [0, extent)."""
        var = Var(extent, f"n{next(self._numbers)}")
        self.add(Let(var, cast(value, INT64)))
        return var

    def local(self, value: Expr, lanes: int = 1) -> Local:
        local = Local(f"v{next(self._numbers)}", value.dtype, max(lanes, value.lanes))
        self.assign(local, value)
        return local

    def assign(self, local: Local, value: Expr) -> None:
        self.add(Assign(local, value))

    def store(self, tensor: Tensor, offset: Index, value: Expr) -> None:
        self.add(Store(tensor, offset, value))

    def scratch(self, size: Index, dtype: DType) -> Tensor:
        self._scratch.append(Tensor(f"s{len(self._scratch)}{self._suffix}", (size,), dtype, "scratch"))
        return self._scratch[-1]

    @contextmanager
    def _nested(self) -> Iterator[list[Statement]]:
        outer, self._block = self._block, []
        yield self._block
        self._block = outer

    def loop(self, extent: Index, start: Index = 0, stop: Index | None = None) -> Iterator[Index]:
        """Yields the loop's variable once, for the caller to write the body; or never, if the loop is empty."""
        stop = extent if stop is None else stop
        if stop - start == 1:
            yield start
        elif not nonnegative(start - stop):
            var = Var(extent, f"j{next(self._numbers)}")  # a kernel's own axes are i and r, and must not be captured
            with self._nested() as body:
                yield var
            self.add(For(var, start, stop, tuple(body)))

    def when(self, condition: Expr) -> Iterator[None]:
        """Yields once, for the caller to write the body; or never, if the condition cannot hold."""
        if condition is TRUE:
            yield
        elif condition is not FALSE:
            with self._nested() as body:
                yield
            self.add(If(condition, tuple(body)))

    def either(self, condition: Expr, *, is_rare: bool = False) -> Iterator[bool]:
        """Yields True for the caller to write what happens if the condition holds, and False for the rest."""
        if condition in (TRUE, FALSE):
            yield condition is TRUE
            return
        with self._nested() as body:
            yield True
        with self._nested() as otherwise:
            yield False
        self.add(If(condition, tuple(body), tuple(otherwise), is_rare))

    def nest(self, axes: Sequence[Var], unroll: int = 1) -> Iterator[dict[Var, Index]]:
        """Loop over `axes`. The innermost loops are fully unrolled, as long as that makes at most `unroll` copies."""
        sizes = [size for size in extents(axes) if isinstance(size, int)]
        if len(sizes) == len(axes) and nonnegative(unroll - size_of(sizes)):
            for point in product(*map(range, sizes)):
                yield dict(zip(axes, point, strict=True))
            return
        for index in self.loop(axes[0].extent):
            for inner in self.nest(axes[1:], unroll):
                yield {axes[0]: index, **inner}

    def tiles(self, extent: Index, lanes: int, count: int, block: Index = 0, per_block: int = 0) -> Iterator[Shape]:
        """Strip-mine an axis into tiles of `count` vectors, then single vectors, then one masked vector for the tail.

        Yields a vector index for each vector of a tile. With `per_block`, only the tiles of block number `block` are
        covered, and the last block takes the remainder. For 45 elements, 8 lanes and a count of 2:

            for j < 2: (16*j + lane, 16*j + 8 + lane);    (32 + lane,);    where 40 + lane < 45: (40 + lane,)
        """
        size, lane = lanes * count, lane_of(lanes)
        whole = extent // size
        start: Index = 0
        stop, is_last = whole, TRUE
        if per_block and ceil_div(extent, size * per_block) != 1:
            start, stop = block * per_block, minimum((block + 1) * per_block, whole)
            is_last = inside(extent - 1 - block * per_block * size, per_block * size)
        for tile in self.loop(whole, start, stop):
            yield tuple(tile * size + vector * lanes + lane for vector in range(count))
        left = extent - whole * size
        for _ in self.when(FALSE if left == 0 else is_last):
            for vector in self.loop(left // lanes if count > 1 else 0):
                yield (whole * size + vector * lanes + lane,)
            end = extent // lanes * lanes
            for _ in self.when(inside(end, extent)):
                for _ in self.when(inside(end + lane, extent)):
                    yield (end + lane,)


def either_function(is_first: Index, first: Function, second: Function) -> Function:
    """A function that is `first` in a run in which `is_first` is 1, and `second` in one in which it is 0."""
    task = Var(is_first * first.task.extent + (1 - is_first) * second.task.extent, f"either_{first.task.name}")
    branch = If(inside(0, is_first), (Let(first.task, task), *first.body), (Let(second.task, task), *second.body))
    parameters = tuple(dict.fromkeys(first.parameters + second.parameters))
    return Function(parameters, first.scratch + second.scratch, task, (branch,))


def lane_of(lanes: int) -> Index:
    return Lane(lanes) if lanes > 1 else 0


def transposed(rows: Sequence[Expr]) -> Sequence[Expr]:
    """Transpose a square matrix whose rows are vectors, by exchanging ever smaller blocks across the diagonal."""
    for block, low, high in _exchanges(len(rows)):
        rows = [Shuffle(rows[n & ~block], rows[n | block], high if n & block else low) for n in range(len(rows))]
    return rows


def sums_of_each(rows: Sequence[Expr]) -> Expr:
    """The vector of the sums of as many vectors as it has lanes. It is `transposed`, with pairs added on the way."""
    for block, low, high in _exchanges(len(rows)):
        pairs = zip(rows[:block], rows[block:], strict=True)
        rows = [Shuffle(*pair, low) + Shuffle(*pair, high) for pair in pairs]
    return rows[0]


def _exchanges(size: int) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """For each size of block, the lanes that two rows that far apart take from both when they exchange blocks."""
    for block in (size >> n for n in range(1, size.bit_length())):
        low = tuple(size + n - block if n & block else n for n in range(size))
        yield block, low, tuple(pick + block for pick in low)


def accumulator(code: LoopBuilder, reduction: Reduce, lanes: int, partials: int = 1) -> Local:
    """Declare an accumulator that starts at the reduction's identity. A long float32 sum gets a float64 one.

    `partials` is the number of partial sums, counting lanes, among which the terms are divided.
    """
    dtype = reduction.dtype
    is_short = nonnegative(LONGEST_FLOAT32_SUM * partials - size_of(extents(reduction.axes)))
    if reduction.operation == "add" and dtype == FLOAT32 and not is_short:
        dtype = FLOAT64
    return code.local(const(identity(reduction.operation, dtype), dtype), lanes)


def added(total: Local, operation: str, term: Expr) -> Expr:
    """Combine `term` with `total`, by a fused multiply-add where possible."""
    match term:
        case Op("mul", (a, b)) if operation == "add" and term.dtype == total.dtype:
            return op("fma", a, b, total)
    return op(operation, cast(term, total.dtype), total)


def accumulate(code: LoopBuilder, total: Local, operation: str, term: Expr) -> None:
    code.assign(total, added(total, operation, term))

"""Contractions: matrix products and convolutions, as out[row, column] = sum of a[row, k] * b[k, column].

A register tile of `rows` x `vectors` accumulates over all of k. The operand `a` is read where it lies, one scalar at a
time, so any strides will do and a convolution needs no im2col. The operand `b` is read from panels as wide as the
tile: a constant is packed at compile time, anything else by each task.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from burnish.graph.families import contraction_operands, unconverted
from burnish.ir.expr import TRUE, Expr, Lookup, Tensor, const, guard, inside, op
from burnish.ir.graph import Stage
from burnish.ir.index import (
    Index,
    Symbol,
    Var,
    ceil_div,
    clamp,
    extents,
    flatten,
    maximum,
    nominal,
    nonnegative,
    product,
    unflatten,
)
from burnish.ir.loops import Local, Prefetch
from burnish.ir.node import contains, find, substitute, walk
from burnish.ir.program import Kernel
from burnish.ir.scalars import INT16, INT32
from burnish.schedule.code import Code, accumulate, lane_of
from burnish.schedule.lowered import Lowered, Packing
from burnish.target import CACHE_LINE_BYTES, Target

FMA_IN_FLIGHT = 8  # two units with a latency of four: a tile with fewer accumulators waits
LOADS_PER_FMA = 0.9  # beyond which loading, not multiplying, sets the pace


@dataclass(frozen=True, slots=True)
class ContractionSchedule:
    lanes: int
    vectors: int  # of a tile
    rows: int  # of a tile, at most: tiles are evened out, so some may have one less
    block_tiles: int  # tiles in one task, at most; a task has one panel
    rows_outside: bool  # whether a thread keeps to its rows and visits every panel, or the reverse
    unroll: int  # of the innermost reduced axis
    prefetch: bool  # the next panel of a constant
    loop_epilogue: bool  # whether the epilogue is a loop over the tile's rows in memory, or written out for each


@dataclass(frozen=True, slots=True)
class _Parts:
    a: Expr
    b: Expr
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    column: Var
    depth: tuple[Var, ...]
    multiply: str  # the operation that makes a term of `a` and `b`

    @staticmethod
    def of(stage: Stage) -> "_Parts":
        a, b = contraction_operands(stage)
        *outer, column = stage.axes
        batch = tuple(axis for axis in outer if axis in b.free)
        parts = _Parts(a, b, batch, tuple(axis for axis in outer if axis not in batch), column, stage.inner_axes, "mul")
        return parts.paired() if unconverted(a).dtype == unconverted(b).dtype == INT16 and a.dtype == INT32 else parts

    def paired(self) -> "_Parts":
        """Two steps of k at once, since vector units multiply pairs of int16 and add the products."""
        *outer, last = self.depth
        if not isinstance(last.extent, int):
            return self
        pair = Var(ceil_div(last.extent, 2), last.name)

        def both(operand: Expr) -> Expr:
            low, high = (substitute(operand, {last: 2 * pair + half}) for half in (0, 1))
            return (low & 0xFFFF) | op("shl", guard(inside(2 * pair + 1, last.extent), high, 0), 16)

        return replace(self, a=both(self.a), b=both(self.b), depth=(*outer, pair), multiply="dot2")

    def packing(self, width: int) -> Packing | None:
        """How to pack `b` at compile time, if that is possible and does not repeat its elements."""
        count = product(extents((*self.batch, *self.depth, self.column)))
        match find(Tensor, self.b):
            case [Tensor(role="constant") as tensor] if not contains((Symbol, Lookup), self.b, count):
                if nonnegative(tensor.size - count):
                    return Packing(self.b, tensor, self.batch, self.depth, self.column, width)
        return None


def default_schedule(kernel: Kernel, target: Target) -> ContractionSchedule:
    stage = kernel.stage
    parts = _Parts.of(stage)
    item = parts.a.dtype.itemsize
    lanes = target.lanes(item)
    batch, m, n, k = (
        max(nominal(product(extents(axes))), 1) for axes in (parts.batch, parts.rows, [parts.column], parts.depth)
    )

    def cycles(tile: tuple[int, int]) -> tuple[float, int, int]:
        """For one step of k over the whole output. Among equals the largest, then the tallest, loads least."""
        rows, vectors = tile
        tiles, panels = -(-m // rows), -(-n // (vectors * lanes))
        height = m / tiles
        step = max(height * vectors, FMA_IN_FLIGHT, (height + vectors) / LOADS_PER_FMA) + (height + vectors) / 8
        return round(tiles * panels * step / (m * n / lanes), 1), -rows * vectors, -rows

    # Besides the accumulators, registers hold one row of the panel and two elements of `a`.
    tiles_that_fit = [
        (r, v) for r in range(1, 7) for v in (1, 2, 3, 4, 6, 8) if r * v + v + min(r, 2) - (v > 2) <= target.registers
    ]
    rows, vectors = min((tile for tile in tiles_that_fit if tile[0] <= m), key=cycles)

    panels, tiles = -(-n // (vectors * lanes)), -(-m // rows)
    is_packed = parts.packing(1) is not None
    weights_stay = is_packed and batch * n * k * item <= target.l2_bytes // 2
    cache = target.l1_bytes if weights_stay else target.l2_bytes
    block_tiles = max(cache // 2 // (rows * k * item), 1)
    if weights_stay:
        block_tiles = min(block_tiles, 8)
    while batch * panels * -(-tiles // block_tiles) < 4 * target.threads and block_tiles > 1 and target.threads > 1:
        block_tiles = -(-min(block_tiles, tiles) // 2)
    return ContractionSchedule(
        lanes=lanes,
        vectors=vectors,
        rows=rows,
        block_tiles=block_tiles,
        rows_outside=weights_stay or m >= n,
        unroll=4,
        prefetch=is_packed and not weights_stay and tiles > 1,
        loop_epilogue=len(walk(stage.body)) > 32,
    )


def lower(kernel: Kernel, schedule: ContractionSchedule) -> Lowered:
    return _Lowering(kernel, schedule).run()


class _Lowering:
    def __init__(self, kernel: Kernel, schedule: ContractionSchedule) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.parts = parts = _Parts.of(kernel.stage)
        self.width = schedule.vectors * schedule.lanes
        self.row_count = product(extents(parts.rows))
        self.panel_size = product(extents(parts.depth)) * self.width
        self.panels = ceil_div(parts.column.extent, self.width)
        self.tiles = ceil_div(self.row_count, schedule.rows)
        self.blocks = ceil_div(self.tiles, schedule.block_tiles)
        grid = (self.blocks, self.panels) if schedule.rows_outside else (self.panels, self.blocks)
        self.code = Code([*extents(parts.batch), *grid])
        *batch, outer, inner = self.code.place
        self.block, self.panel = (outer, inner) if schedule.rows_outside else (inner, outer)
        self.batch = dict(zip(parts.batch, batch, strict=True))
        self.lanes = [vector * schedule.lanes + lane_of(schedule.lanes) for vector in range(schedule.vectors)]

    def run(self) -> Lowered:
        code, parts = self.code, self.parts
        if packing := parts.packing(self.width):
            grid = (*extents(parts.batch), self.panels)
            panel = Tensor("packed", (product(grid) * self.panel_size,), parts.b.dtype, "constant")
            self.run_tiles(panel, flatten((*self.batch.values(), self.panel), grid) * self.panel_size)
            return Lowered(code.function((*self.kernel.parameters, panel)), {panel: packing})
        panel = code.scratch(self.panel_size, parts.b.dtype)
        for is_full in self.full_or_last_panel():
            for k in code.nest(parts.depth):
                for lane in self.lanes:
                    column = self.panel * self.width + lane
                    value = substitute(parts.b, {**self.batch, **k, parts.column: column})
                    value = value if is_full else guard(inside(column, parts.column.extent), value, 0)
                    code.store(panel, self.in_panel(k) + lane, value)
        self.run_tiles(panel, 0)
        return Lowered(code.function(self.kernel.parameters))

    def full_or_last_panel(self) -> Iterator[bool]:
        return self.code.either(inside((self.panel + 1) * self.width - 1, self.parts.column.extent))

    def in_panel(self, k: dict[Var, Index]) -> Index:
        return flatten([k[axis] for axis in self.parts.depth], extents(self.parts.depth)) * self.width

    def at_row(self, row: Index) -> dict[Var, Index]:
        place = unflatten(row, extents(self.parts.rows))
        return self.batch | {
            axis: self.code.let(i, axis.extent) if len(place) > 1 else i
            for axis, i in zip(self.parts.rows, place, strict=True)
        }

    def run_tiles(self, panel: Tensor, base: Index) -> None:
        code, schedule, tiles = self.code, self.schedule, self.tiles
        # The first tiles have `height` rows and the others one less: a last tile of one row would cost as much as four.
        height = code.let(ceil_div(self.row_count, maximum(tiles, 1)), schedule.rows + 1)
        tall = code.let(self.row_count - tiles * (height - 1), tiles + 1)
        heights = (
            [height, height - 1][: 1 if tall == tiles else 2]
            if isinstance(height, int)
            else range(schedule.rows, 0, -1)
        )
        first, stop = (code.let(block * tiles // self.blocks, tiles + 1) for block in (self.block, self.block + 1))
        looped = schedule.loop_epilogue or self.panels * self.width != self.parts.column.extent or len(heights) > 2
        results = code.scratch(schedule.rows * self.width, self.parts.a.dtype) if looped else None
        for tile in code.loop(tiles, first, stop):
            top = code.let(tile * (height - 1) + clamp(tile, 0, tall), self.row_count)
            rows = code.let(height - 1 + clamp(tall - tile, 0, 1), schedule.rows + 1)
            share = (tile - first, tiles // self.blocks) if schedule.rows_outside else (tile, tiles)
            for count in heights:
                for _ in code.when(inside(rows - count, 1)):
                    points = [self.at_row(top + row) for row in range(count)]
                    sums = self.multiply(points, panel, base, share)
                    for n, point in enumerate(points):
                        if results is None:
                            self.finish(point, list(sums[n]), is_full=True)
                        else:
                            for lane, total in zip(self.lanes, sums[n], strict=True):
                                code.store(results, n * self.width + lane, total)
            if results is not None:
                for is_full in self.full_or_last_panel():
                    for row in code.loop(schedule.rows, 0, rows):
                        totals = [results[row * self.width + lane] for lane in self.lanes]
                        self.finish(self.at_row(top + row), totals, is_full=is_full)

    def multiply(
        self, points: list[dict[Var, Index]], panel: Tensor, base: Index, share: tuple[Index, Index]
    ) -> list[list[Local]]:
        """One tile's sums. It is the `share[0]`th of `share[1]` that prefetch the next panel between them."""
        code, parts, schedule = self.code, self.parts, self.schedule
        sums = [[code.local(const(0, parts.a.dtype), schedule.lanes) for _ in self.lanes] for _ in points]
        last = parts.depth[-1]
        unroll = nominal(last.extent) if nonnegative(2 * schedule.unroll - 1 - last.extent) else schedule.unroll
        unroll = max(unroll, 1)
        pace = code.let(ceil_div(self.width, maximum(share[1], 1)), self.width + 1)
        for outer in code.nest(parts.depth[:-1]):
            for steps in code.tiles(last.extent, 1, unroll):
                if schedule.prefetch and panel.role == "constant" and len(steps) == unroll:
                    done = (
                        share[0] * product(extents(parts.depth)) + self.in_panel(outer | {last: steps[0]}) // self.width
                    )
                    line = CACHE_LINE_BYTES // panel.dtype.itemsize
                    for extra in range(0, -(-self.width // max(nominal(share[1]), 1)) * unroll, line):
                        code.add(Prefetch(panel, base + self.panel_size + done * pace + extra))
                for step in steps:
                    k = outer | {last: step}
                    vectors = [code.local(panel[base + self.in_panel(k) + lane]) for lane in self.lanes]
                    for point, totals in zip(points, sums, strict=True):
                        element = substitute(parts.a, point | k)
                        for vector, total in zip(vectors, totals, strict=True):
                            accumulate(code, total, "add", op(parts.multiply, element, vector))
        return sums

    def finish(self, point: dict[Var, Index], totals: list[Expr], *, is_full: bool) -> None:
        """The epilogue for one row of a tile."""
        stage, column = self.kernel.stage, self.parts.column
        for lane, total in zip(self.lanes, totals, strict=True):
            index = self.panel * self.width + lane
            element = stage.substitute({**point, column: index, stage.reductions[0]: total})
            for _ in self.code.when(TRUE if is_full else inside(index, column.extent)):
                self.code.store(stage.output, element.index[0], element.body)

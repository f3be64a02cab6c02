"""Products of a few rows with many small matrices, such as the chunks of keys and values in a language model's step.

Each matrix is used once, so the time goes into reading it. It is not packed, but read in the order of memory, a small
piece at a time. A task takes turns between several matrices, since a core reads faster from two places.

    for some matrices of the batch:                 one task
        for piece, for matrix:
            prefetch the next piece
            if `b` is contiguous along the depth:   the piece is some columns, and vectors run along the depth
            or else:                                the piece is some steps, which are added to totals in memory
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from burnish.compiler.ir.expr import TRUE, Expr, Load, const, inside
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, extents, minimum, product, stride, unflatten
from burnish.compiler.ir.loops import Function, Local, Prefetch
from burnish.compiler.ir.node import find, substitute
from burnish.compiler.ir.scalars import FLOAT32
from burnish.compiler.schedule.builder import LoopBuilder, lane_of, sums_of_each
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.decisions import Decider
from burnish.compiler.schedule.sizes import STREAM_COUNTS, decide_prefetch, usual_streams
from burnish.target import CACHE_LINE_BYTES, Target

MOST_ROWS = 12  # all of which are in one register tile
PIECE_BYTES = 512  # with longer pieces the streams overlap less: 1,024 loses a tenth on a Zen 3
PIECE_STEPS = 2  # along the depth, between two trips of the totals through memory

_Point = dict[Var, Index]


@dataclass(frozen=True, slots=True)
class StreamingSchedule:
    lanes: int
    vectors: int  # in a row of the register tile
    streams: int  # matrices in one task
    prefetch: int  # if not 0, `b` is prefetched so many elements ahead


def can_run(operands: Operands, target: Target) -> bool:
    row_count, lanes = product(extents(operands.rows)), target.lanes(FLOAT32.itemsize)
    is_float = operands.a.dtype == FLOAT32 and not operands.dot and not operands.is_long
    if not (is_float and operands.is_in_chunks and isinstance(row_count, int) and 0 < row_count <= MOST_ROWS):
        return False
    (depth,), columns = operands.depth, operands.column.extent
    if columns % lanes != 0 or lanes == 1 or 0 in (columns, depth.extent):
        return False
    rows_run_along_depth = all(stride(load.indices[0], depth) == 1 for load in find(Load, operands.a))
    return not _runs_along_depth(operands) or (depth.extent % lanes == 0 and rows_run_along_depth)


def _runs_along_depth(operands: Operands) -> bool:
    assert isinstance(operands.b, Load)
    return stride(operands.b.indices[0], operands.column) != 1


def decide(operands: Operands, target: Target, decider: Decider) -> StreamingSchedule:
    (batch, m, n, k), lanes, item_bytes = operands.sizes, target.lanes(FLOAT32.itemsize), operands.b.dtype.itemsize
    widths = [count for count in (1, 2, 4, 8) if m * (count + 1) < target.registers]
    if _runs_along_depth(operands):  # each of the tile's vectors is a column
        widths = [count for count in widths if count <= lanes]
        usual = [count for count in widths if count * k * item_bytes <= PIECE_BYTES or count * m <= 4]
    else:
        widths = [count for count in widths if count * lanes <= n]
        usual = [count for count in widths if m * (count + PIECE_STEPS) < target.registers]
    vectors = decider.among("vectors", max(usual, default=1), widths)
    streams = decider.among("streams", usual_streams(batch, target), (each for each in STREAM_COUNTS if each <= batch))
    return StreamingSchedule(lanes, vectors, streams, decide_prefetch(streams, item_bytes, target, decider))


def lower(stage: Stage, schedule: StreamingSchedule) -> Function:
    task = _Task(stage, schedule)
    if _runs_along_depth(task.operands):
        task.multiply_along_depth()
    else:
        task.multiply_along_columns()
    return task.code.function(stage.output)


class _Task:
    """The batch is cut into as many parts as there are streams, and a task takes one matrix from each."""

    def __init__(self, stage: Stage, schedule: StreamingSchedule) -> None:
        self.stage, self.schedule, self.operands = stage, schedule, Operands.of(stage)
        _, self.row_count, self.column_count, self.step_count = self.operands.sizes
        self.lane = lane_of(schedule.lanes)
        grid = extents(self.operands.batch)
        count = product(grid)
        per_stream = ceil_div(count, schedule.streams)
        self.code = code = LoopBuilder([per_stream])
        self.matrices: list[tuple[Expr, _Point]] = []  # whether each exists, and its place in the batch
        for stream in range(schedule.streams):
            number = code.place[0] + stream * per_stream
            place = map(code.let, unflatten(code.let(minimum(number, count - 1), count), grid), grid)
            exists = inside(number, count) if stream else TRUE
            self.matrices.append((exists, dict(zip(self.operands.batch, place, strict=True))))

    def multiply_along_depth(self) -> None:
        """Each accumulator holds the parts of one sum. Those of a vector of columns are then added up together."""
        code, lanes, vectors = self.code, self.schedule.lanes, self.schedule.vectors
        parts = [code.scratch(self.row_count * lanes * lanes, FLOAT32) for _ in self.matrices]
        for group in code.loop(self.column_count // lanes):
            for piece in code.loop(lanes // vectors):
                columns = [group * lanes + piece * vectors + n for n in range(vectors)]
                for stream, matrix in self._each_matrix():
                    self._prefetch(matrix, 0, columns[0], vectors * self.step_count)
                    zero = const(0, FLOAT32)
                    sums = [[code.local(zero, lanes) for _ in columns] for _ in range(self.row_count)]
                    for step in code.loop(self.step_count // lanes):
                        self._add_products(sums, matrix, step * lanes + self.lane, columns)
                    for m, totals in enumerate(sums):
                        for n, total in enumerate(totals):
                            code.store(parts[stream], (m * lanes + piece * vectors + n) * lanes + self.lane, total)
            for stream, matrix in self._each_matrix():
                for row in code.loop(self.row_count):
                    own = [parts[stream][(row * lanes + n) * lanes + self.lane] for n in range(lanes)]
                    self._store(matrix, row, group * lanes + self.lane, code.local(sums_of_each(own)))

    def multiply_along_columns(self) -> None:
        """The registers may not hold all of a row's sums, so they pass through memory after each piece."""
        code, lanes, width = self.code, self.schedule.lanes, self.column_count
        totals = [code.scratch(self.row_count * width, FLOAT32) for _ in self.matrices]
        for (place,) in code.tiles(self.row_count * width, lanes, 1):
            for own in totals:
                code.store(own, place, const(0, FLOAT32))
        for steps in code.tiles(self.step_count, 1, PIECE_STEPS):
            for stream, matrix in self._each_matrix():
                self._prefetch(matrix, steps[0], 0, len(steps) * width)
                for columns in code.tiles(width, lanes, self.schedule.vectors):
                    places = [[row * width + column for column in columns] for row in range(self.row_count)]
                    sums = [[code.local(totals[stream][place]) for place in row] for row in places]
                    for step in steps:
                        self._add_products(sums, matrix, step, columns)
                    for row_places, row_sums in zip(places, sums, strict=True):
                        for place, total in zip(row_places, row_sums, strict=True):
                            code.store(totals[stream], place, total)
        for stream, matrix in self._each_matrix():
            for row in code.loop(self.row_count):
                for (column,) in code.tiles(width, lanes, 1):
                    self._store(matrix, row, column, totals[stream][row * width + column])

    def _each_matrix(self) -> Iterator[tuple[int, _Point]]:
        for stream, (exists, matrix) in enumerate(self.matrices):
            for _ in self.code.when(exists):
                yield stream, matrix

    def _at_row(self, matrix: _Point, row: Index) -> _Point:
        axes = self.operands.rows
        return matrix | dict(zip(axes, unflatten(row, extents(axes)), strict=True))

    def _b(self, matrix: _Point, step: Index, column: Index) -> Load:
        element = substitute(self.operands.b, matrix | {self.operands.depth[0]: step, self.operands.column: column})
        assert isinstance(element, Load)
        return element

    def _add_products(
        self, sums: Sequence[Sequence[Local]], matrix: _Point, step: Index, columns: Sequence[Index]
    ) -> None:
        code, operands = self.code, self.operands
        of_rows = [
            substitute(operands.a, self._at_row(matrix, n) | {operands.depth[0]: step}) for n in range(len(sums))
        ]
        elements = [code.local(element, self.schedule.lanes) for element in of_rows]
        for n, column in enumerate(columns):
            vector = code.local(self._b(matrix, step, column))
            for element, totals in zip(elements, sums, strict=True):
                code.assign(totals[n], operands.added(element, vector, totals[n]))

    def _prefetch(self, matrix: _Point, step: Index, column: Index, length: int) -> None:
        """Prefetch ahead of the piece of `length` elements that starts at that step and column."""
        first = self._b(matrix, step, column)
        for line in range(0, length if self.schedule.prefetch else 0, CACHE_LINE_BYTES // first.dtype.itemsize):
            self.code.add(Prefetch(first.tensor, first.indices[0] + self.schedule.prefetch + line))

    def _store(self, matrix: _Point, row: Index, column: Index, total: Expr) -> None:
        stage = self.stage
        element = stage.substitute(
            {**self._at_row(matrix, row), self.operands.column: column, stage.reductions[0]: total}
        )
        self.code.store(stage.output, element.index[0], element.body)

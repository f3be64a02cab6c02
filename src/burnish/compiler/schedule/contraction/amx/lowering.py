"""The loops of a task on AMX, and its microkernel."""

from itertools import pairwise

from burnish.compiler.ir.expr import FALSE, Load, combined, inside, op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, ceil_div, minimum
from burnish.compiler.ir.loops import AMX_SIDE, Across, Amx, Prefetch
from burnish.compiler.schedule.contraction.amx.matrices import ColumnMatrices, RowMatrices
from burnish.compiler.schedule.contraction.amx.pieces import TILE_ROWS, Pieces
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.microkernel import Microkernel
from burnish.compiler.schedule.contraction.panels import Panels
from burnish.compiler.schedule.contraction.results import StoredSums
from burnish.target import CACHE_LINE_BYTES

_ROW_REGISTERS, _COLUMN_REGISTERS = (4, 5), (6, 7)  # the first four hold the sums
# A chunk's copying and prefetching are spread over its first products. Any later would delay the next chunk.
_MOST_SHARES = 4


class AmxTiles:
    """All tiles have 32 rows but the last, which takes half the time if it has at most 16.

    AMX falls asleep after 0.3 microseconds without work, and takes as long to wake up. An epilogue may take longer
    than that, so it runs only once for each panel, on all of the task's tiles.
    """

    def __init__(self, stage: Stage, task: Blocking, panels: Panels) -> None:
        self.task, self.panels, self.pieces = task, panels, Pieces.of(task.operands)
        self.rows, self.columns = RowMatrices(task, self.pieces), ColumnMatrices(task, self.pieces)
        self.sums = StoredSums(stage, task, task.schedule.block_tiles)
        first, most_tiles = task.first_tile(task.block), task.schedule.block_tiles
        self.tiles = task.code.let(task.first_tile(task.block + 1) - first, most_tiles + 1)
        self.top = task.code.let(first * TILE_ROWS, task.row_count)
        self.height = self._at_most(self.tiles * TILE_ROWS, task.row_count - self.top, self.sums.rows)

    def write(self) -> None:
        task, code, most_tiles = self.task, self.task.code, self.task.schedule.block_tiles
        pace = self.panels.pace(task.tile_count // task.group_count)
        code.add(Amx("ldtilecfg"))
        for segment in task.segments.each(code):
            for tile in code.loop(most_tiles, 0, self.tiles):
                self.rows.fill(tile, self.top + tile * TILE_ROWS, self._height_of(tile), segment)
            for panel in self.panels.each(segment):
                following = self.panels.following(panel, segment)
                for tile in code.loop(most_tiles, 0, self.tiles):
                    ahead = self.panels.lookahead(panel, following, tile, pace)
                    self._tile(Microkernel(task, panel, segment, ahead), tile)
                if self.pieces.splits:
                    self._mend_infinities(Microkernel(task, panel, segment, None))
                self.sums.finish(panel, segment, 0, self.top, self.height)
        code.add(Amx("tilerelease"))

    def _at_most(self, rows: Index, left: Index, bound: int) -> Index:
        """The rows of some whole tiles, or those that are `left` if the last tile may have fewer."""
        return self.task.code.let(rows if self.task.row_count % TILE_ROWS == 0 else minimum(rows, left), bound + 1)

    def _height_of(self, tile: Index) -> Index:
        return self._at_most(TILE_ROWS, self.height - tile * TILE_ROWS, TILE_ROWS)

    def _tile(self, kernel: Microkernel, tile: Index) -> None:
        rest = self.task.row_count % TILE_ROWS
        may_be_low = not isinstance(rest, int) or 0 < rest <= AMX_SIDE
        for is_low in self.task.code.either(inside(self._height_of(tile), AMX_SIDE + 1) if may_be_low else FALSE):
            self._multiply(kernel, tile, halves=1 if is_low else 2)

    def _multiply(self, kernel: Microkernel, tile: Index, halves: int) -> None:
        """Sum a tile of one or two times 16 rows.

        The first tile also copies the panel, one chunk ahead. That work and the prefetches are shared out among the
        products, because the CPU looks too few instructions ahead to overlap them otherwise.
        """
        task, code, pieces, panel, segment = self.task, self.task.code, self.pieces, kernel.panel, kernel.segment
        chunks, vectors = ceil_div(segment.length, pieces.steps), range(task.schedule.vectors)
        places = [(half, vector) for half in range(halves) for vector in vectors]
        count = min(len(pieces.products), _MOST_SHARES)
        shares = [range(*ends) for ends in pairwise(n * AMX_SIDE // count for n in range(count + 1))]

        def copy(chunk: Index, words: range) -> None:
            if self.columns.is_copied:
                for _ in code.when(inside(tile, 1)):
                    for _ in code.when(inside(chunk, chunks)):
                        self.columns.fill(panel, segment, chunk, words)

        copy(0, range(AMX_SIDE))
        for half, vector in places:
            code.add(Amx("tilezero", (2 * half + vector,)))
        for chunk in code.loop(chunks):
            held: dict[int, Load] = {}
            for number, (a, b) in enumerate(pieces.products):
                for half, vector in places:
                    registers = _ROW_REGISTERS[half], _COLUMN_REGISTERS[vector]
                    wanted = (
                        self.rows.matrix(tile, chunk, a, half),
                        self.columns.matrix(panel, segment, chunk, b, vector),
                    )
                    for register, matrix in zip(registers, wanted, strict=True):
                        if held.get(register) is not matrix.first:
                            held[register] = matrix.first
                            code.add(Amx("tileloaddt164", (register,), matrix.first, matrix.stride))
                    code.add(Amx(pieces.instruction, (2 * half + vector, *registers)))
                if number < count:
                    copy(chunk + 1, shares[number])
                    self._prefetch(kernel, chunk, shares[number])
        for half, vector in places:
            first = Load(self.sums.tensor, (((2 * tile + half) * task.width + vector) * AMX_SIDE,))
            code.add(Amx("tilestored64", (2 * half + vector,), first, task.width))

    def _prefetch(self, kernel: Microkernel, chunk: Index, words: range) -> None:
        """Prefetch the cache lines that are due during some of a chunk's words."""
        code, ahead, per_word = self.task.code, kernel.ahead, self.pieces.steps // AMX_SIDE
        if ahead is not None:
            line_size = CACHE_LINE_BYTES // ahead.tensor.dtype.itemsize
            offset = (chunk * AMX_SIDE + words.start) * per_word * ahead.pace
            lines = ceil_div(len(words) * per_word * ahead.pace, line_size)
            for line in range(lines) if isinstance(lines, int) else code.loop(lines):
                for start in ahead.starts:
                    code.add(Prefetch(ahead.tensor, start + offset + line * line_size))

    def _mend_infinities(self, kernel: Microkernel) -> None:
        """An infinity turns its products into NaN when it is split. So the FMA units sum any row with a NaN again."""
        task, code = self.task, self.task.code
        for row in code.loop(self.sums.rows, 0, self.height):
            total = combined("add", self.sums.row(row))
            for has_nan in code.either(Across("or", op("not", op("eq", total, total))), is_rare=True):
                if has_nan:
                    self.sums.store_row(row, kernel.multiply([task.at_row(self.top + row)], unroll=1)[0])

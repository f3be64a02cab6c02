"""A task's operands as matrices of 16 x 16 words, in the form that AMX loads."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.compiler.ir.expr import TRUE, Expr, Load, guard, inside
from burnish.compiler.ir.index import Index, Lane, Var, ceil_div, extents, flatten, is_affine, product
from burnish.compiler.ir.loops import AMX_SIDE
from burnish.compiler.ir.node import find, substitute
from burnish.compiler.ir.scalars import INT32
from burnish.compiler.schedule.contraction.amx.pieces import MATRIX_WORDS, TILE_ROWS, Pieces
from burnish.compiler.schedule.contraction.blocking import Blocking
from burnish.compiler.schedule.contraction.panels import Panel
from burnish.compiler.schedule.contraction.segments import Segment

_LANE = Lane(AMX_SIDE)


@dataclass(frozen=True, slots=True)
class Matrix:
    first: Load  # its first word
    stride: int = AMX_SIDE  # from one row to the next


class RowMatrices:
    """A copy of the task's rows for one segment, as [tile, chunk, piece, row, word], with zeros beyond its end."""

    def __init__(self, task: Blocking, pieces: Pieces) -> None:
        self.task, self.pieces = task, pieces
        chunks = ceil_div(task.segments.longest, pieces.steps)
        self.shape = (task.schedule.block_tiles, chunks, pieces.a, TILE_ROWS, AMX_SIDE)
        self.tensor = task.code.scratch(product(self.shape), INT32)

    def matrix(self, tile: Index, chunk: Index, piece: int, half: int) -> Matrix:
        return Matrix(Load(self.tensor, (flatten((tile, chunk, piece, half * AMX_SIDE, 0), self.shape),)))

    def fill(self, tile: Index, top: Index, height: Index, segment: Segment) -> None:
        """Copy `height` rows from row `top` on. The tile's other rows keep any value, since their sums are not used."""
        task, code, (*loops, last) = self.task, self.task.code, segment.axes
        a = substitute(task.operands.merged_depth[0], segment.values)
        if _is_affine(a) and (not loops or last.extent % self.pieces.steps == 0):
            for row in code.loop(TILE_ROWS, 0, height):
                self._fill_row(tile, row, substitute(a, task.at_row(top + row)), segment.axes)
            return
        # A chunk may take steps from several runs of memory, so each row is first joined into one.
        longest, step = task.segments.longest, Var(segment.length, "step")
        joined = code.scratch(TILE_ROWS * longest, a.dtype)
        for row in code.loop(TILE_ROWS, 0, height):
            self._join_row(Load(joined, (row * longest,)), substitute(a, task.at_row(top + row)), segment.axes)
        for row in code.loop(TILE_ROWS, 0, height):
            self._fill_row(tile, row, joined[row * longest + step], [step])

    def _join_row(self, start: Load, element: Expr, axes: Sequence[Var]) -> None:
        """Copy one row's elements along `axes` to consecutive places from `start`."""
        code, (*loops, last) = self.task.code, axes
        # A last word of bytes that is not full overlaps the one before (`Operands.in_words`), so it is copied apart.
        even = last if _is_affine(element) else Var(last.extent - 1, last.name)
        for outer in code.nest(loops):
            first = start.indices[0] + flatten((*outer.values(), 0), extents(axes))
            of_run = substitute(element, outer)
            for (steps,) in code.tiles(even.extent, AMX_SIDE, 1):
                code.store(start.tensor, first + steps, substitute(substitute(of_run, {last: even}), {even: steps}))
            if even is not last:
                code.store(start.tensor, first + even.extent, substitute(of_run, {last: even.extent}))

    def _fill_row(self, tile: Index, row: Index, element: Expr, axes: Sequence[Var]) -> None:
        code, pieces, (*loops, last) = self.task.code, self.pieces, axes
        whole = last.extent // pieces.steps

        def store(outer: dict[Var, Index], chunk: Index, *, is_whole: bool) -> None:
            vectors = []
            for offset in range(0, pieces.steps, AMX_SIDE):
                step = chunk * pieces.steps + offset + _LANE
                exists = TRUE if is_whole else inside(step, last.extent)
                vectors.append(code.local(guard(exists, substitute(element, outer | {last: step}), 0), AMX_SIDE))
            number = flatten((*outer.values(), chunk), (*extents(loops), whole))
            for piece, words in enumerate(pieces.words(vectors, pieces.a)):
                code.store(self.tensor, flatten((tile, number, piece, row, _LANE), self.shape), words)

        for outer in code.nest(loops):
            for chunk in code.loop(whole):
                store(outer, chunk, is_whole=True)
            for _ in code.when(inside(whole * pieces.steps, last.extent)):
                store(outer, whole, is_whole=False)


def _is_affine(element: Expr) -> bool:
    return all(is_affine(load.indices[0]) for load in find(Load, element))


class ColumnMatrices:
    """One segment of a panel. Whole chunks of words are read where they lie.

    Anything else is copied, as [chunk, piece, vector, word, column], with zeros beyond the segment's end.
    """

    def __init__(self, task: Blocking, pieces: Pieces) -> None:
        self.task, self.pieces = task, pieces
        self.has_whole_chunks = task.segments.are_multiples_of(pieces.steps)
        self.is_copied = pieces.splits or not self.has_whole_chunks
        self.shape = (ceil_div(task.segments.longest, pieces.steps), pieces.b, task.schedule.vectors, MATRIX_WORDS)
        if self.is_copied:
            self.tensor = task.code.scratch(product(self.shape), INT32)

    def matrix(self, panel: Panel, segment: Segment, chunk: Index, piece: int, vector: int) -> Matrix:
        if self.is_copied:
            return Matrix(Load(self.tensor, (flatten((chunk, piece, vector, 0), self.shape),)))
        first = panel.starts[vector] + (segment.first + chunk * self.pieces.steps) * panel.stride
        return Matrix(Load(panel.tensor, (first,)), panel.stride)

    def fill(self, panel: Panel, segment: Segment, chunk: Index, words: range) -> None:
        """Copy some of the 16 rows of a chunk's matrices."""
        code, pieces = self.task.code, self.pieces
        for word in code.loop(AMX_SIDE, words.start, words.stop):
            steps = [chunk * pieces.steps + offset + word for offset in range(0, pieces.steps, AMX_SIDE)]
            for vector, start in enumerate(panel.starts):
                loads = (panel.at(start + (segment.first + step) * panel.stride + _LANE) for step in steps)
                exist = (TRUE if self.has_whole_chunks else inside(step, segment.length) for step in steps)
                vectors = [code.local(guard(*each, 0), AMX_SIDE) for each in zip(exist, loads, strict=True)]
                for piece, value in enumerate(pieces.words(vectors, pieces.b)):
                    code.store(self.tensor, flatten((chunk, piece, vector, word * AMX_SIDE + _LANE), self.shape), value)

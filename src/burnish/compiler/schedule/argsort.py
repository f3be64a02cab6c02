"""Lowers argsorts. One thread reads a row once, block by block, and lists the places that may be among its results.

    for each block of the row:
        if any place in it is wanted and has a key below the bound:             (tested with vectors)
            append those to the list
        if the list is full, or the row has ended:
            sort the list, and keep as many as there are results;  bound = the last one's key
    write the listed places out, but for those in conflict with an earlier result

So a few results from a long row cost little more than reading it, and the worst case is linear too. With no key there
is nothing to sort, and a full list is written out. With conflicts any wanted place may be needed, so all are listed.

The time depends on the data, which the tuner would make up. So there are no decisions.
"""

from collections.abc import Iterator

from burnish.compiler.ir.expr import FALSE, TRUE, Expr, Tensor, cast, const, inside, op, value_of
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Var, ceil_div, extents, minimum, nominal, nonnegative
from burnish.compiler.ir.loops import Across, Function
from burnish.compiler.ir.node import Node, substitute, walk
from burnish.compiler.ir.scalars import BOOL, INT64
from burnish.compiler.ir.sweeps import NO_PLACE, Argsort
from burnish.compiler.schedule.builder import NO_AXIS, LoopBuilder, lane_of
from burnish.compiler.schedule.nest import NestSchedule
from burnish.compiler.schedule.radix import PairList
from burnish.compiler.schedule.sizes import TASK_WORK
from burnish.target import Target

BLOCK = 16  # places that are tested together
LISTED_PER_RESULT, LEAST_LISTED = 2, 4  # a longer list is sorted less often, but tightens the bound later
UNSORTED_LIST = 512  # places
WORK_PER_PLACE = 8  # element operations, for sizing a task


def decide(argsort: Argsort, target: Target) -> NestSchedule:
    rows = TASK_WORK // max(nominal(argsort.place.extent) * WORK_PER_PLACE, 1)
    return NestSchedule(lanes=min(target.lanes(4), BLOCK), column_tiles=max(rows, 1))


def lower(stage: Stage, argsort: Argsort, schedule: NestSchedule) -> Function:
    *rest, last = (NO_AXIS, *stage.row_axes)
    code = LoopBuilder([*extents(rest), ceil_div(last.extent, schedule.column_tiles)])
    *outer, block = code.place
    for (row,) in code.tiles(last.extent, 1, 1, block, schedule.column_tiles):
        one_row = stage.substitute(dict(zip([*rest, last], [*outer, row], strict=True)))
        assert isinstance(one_row.body, Argsort)
        for _ in code.when(value_of(argsort.count) > 0):
            _RowWriter(code, one_row.body, stage.output, one_row.index[0], schedule.lanes).write()
    return code.function(stage.output)


class _RowWriter:
    """Writes the loops for one row. `offset` is where result number `argsort.index` goes in `output`."""

    def __init__(self, code: LoopBuilder, argsort: Argsort, output: Tensor, offset: Index, lanes: int) -> None:
        self.code, self.argsort, self.output, self.offset, self.lanes = code, argsort, output, offset, lanes
        self.length, self.count = argsort.place.extent, argsort.count
        is_keyed = argsort.place in argsort.key.free
        self.full: Index = UNSORTED_LIST  # the length at which the list is sorted or written out
        if is_keyed:
            self.full = LISTED_PER_RESULT * self.count + LEAST_LISTED if argsort.conflict is FALSE else self.length
        self.has_bound = is_keyed and not nonnegative(self.full - self.length)
        self.capacity = minimum(self.full + BLOCK, self.length)
        self.pairs = PairList(code, self.capacity, argsort.key.dtype, lanes) if is_keyed else None
        self.places = self.pairs.places if self.pairs else code.scratch(self.capacity, INT64)
        self.block_flags, self.block_keys = code.scratch(BLOCK, BOOL), code.scratch(BLOCK, argsort.key.dtype)
        self.listed, self.written = code.local(value_of(0)), code.local(value_of(0))
        self.is_unbounded, self.bound = code.local(TRUE), code.local(const(0, argsort.key.dtype))

    def write(self) -> None:
        code, blocks = self.code, ceil_div(self.length, BLOCK)
        for block in code.loop(blocks):
            start, is_last = block * BLOCK, op("eq", value_of(block), blocks - 1)
            for _ in code.when(self._read_block(start) | is_last):
                for n in code.loop(BLOCK, 0, minimum(BLOCK, self.length - start)):
                    self._append(start, n)
                for _ in code.when(is_last | (self.listed >= self.full)):
                    self._flush(is_last)
        for number in code.loop(self.count, code.index(self.written, self.count + 1)):
            self._store(number, value_of(NO_PLACE))

    def _at(self, expr: Expr, place: Index) -> Expr:
        return substitute(expr, {self.argsort.place: place})

    def _read_block(self, start: Index) -> Expr:
        """Note each place's key and whether it qualifies for the list, and return whether any does."""
        code, lanes, argsort = self.code, self.lanes, self.argsort
        # A key that equals the bound loses, since its place is a later one.
        qualifies = argsort.wanted & (self.is_unbounded | (argsort.key < self.bound) if self.has_bound else TRUE)
        hits = code.local(FALSE, lanes)
        for is_whole in code.either(inside(start + BLOCK - 1, self.length)):
            for vector in code.loop(BLOCK // lanes):
                n = vector * lanes + lane_of(lanes)
                for _ in code.when(TRUE if is_whole else inside(start + n, self.length)):
                    flags = code.local(self._at(qualifies, start + n), lanes)
                    code.assign(hits, hits | flags)
                    code.store(self.block_flags, n, flags)
                    if self.pairs:
                        code.store(self.block_keys, n, self._at(argsort.key, start + n))
        return Across("or", hits)

    def _append(self, start: Index, n: Index) -> None:
        """Store a place after the list's end, and keep it if it qualifies. A branch would often be mispredicted."""
        code = self.code
        end = code.index(self.listed, self.capacity)
        if self.pairs:
            code.store(self.pairs.keys, end, self.block_keys[n])
        code.store(self.places, end, value_of(start + n))
        code.assign(self.listed, self.listed + cast(self.block_flags[n], INT64))

    def _flush(self, is_last: Expr) -> None:
        code = self.code
        kept = listed = code.index(self.listed, self.capacity + 1)
        if self.pairs:
            kept = minimum(listed, self.count) if self.argsort.conflict is FALSE else listed
            self.pairs.sort(listed, kept)
        for is_final in code.either(is_last if self.has_bound else TRUE):
            if is_final:
                self._write_out(kept)
                code.assign(self.listed, value_of(0))
            elif self.pairs:
                code.assign(self.listed, value_of(kept))
                code.assign(self.bound, self.pairs.keys[kept - 1])
                code.assign(self.is_unbounded, FALSE)

    def _write_out(self, listed: Index) -> None:
        code = self.code
        for n in code.loop(self.capacity, 0, listed):
            for _ in code.when(self.written < self.count):
                place, number = code.index(self.places[n], self.length), code.index(self.written, self.count)
                for _ in self._if_free_of_conflict(place, number):
                    self._store(number, value_of(place))
                    code.assign(self.written, self.written + 1)

    def _if_free_of_conflict(self, place: Index, number: Index) -> Iterator[None]:
        """Enclose what happens if `place` conflicts with none of the `number` results so far.

        What the test needs to know of each result is kept in arrays, so that it compares a vector of them at a time.
        """
        code, lanes, argsort = self.code, self.lanes, self.argsort
        if argsort.conflict is FALSE:
            yield
            return
        own = {part: code.local(self._at(part, place)) for part in _parts(argsort, argsort.place, argsort.earlier)}
        arrays = {
            part: code.scratch(self.count + lanes, part.dtype)
            for part in _parts(argsort, argsort.earlier, argsort.place)
        }
        is_free = code.local(TRUE)
        for vector in code.loop(self.count, 0, ceil_div(number, lanes)):
            for _ in code.when(is_free):
                tile = vector * lanes + lane_of(lanes)
                conflicts = substitute(argsort.conflict, {**own, **{part: each[tile] for part, each in arrays.items()}})
                code.assign(is_free, ~Across("or", inside(tile, number) & conflicts))
        for _ in code.when(is_free):
            for part, array in arrays.items():
                code.store(array, number, substitute(part, {argsort.earlier: place}))
            yield

    def _store(self, number: Index, value: Expr) -> None:
        index = self.argsort.index
        self.code.store(self.output, substitute(self.offset, {index: number} if isinstance(index, Var) else {}), value)


def _parts(argsort: Argsort, own: Var, other: Var) -> list[Expr]:
    """Find the largest subexpressions of the conflict that depend on the place `own`, and not on `other`."""

    def is_mixed(node: Node) -> bool:
        return own in node.free and other in node.free

    reached = walk(argsort.conflict, into=is_mixed)
    return [node for node in reached if isinstance(node, Expr) and own in node.free and other not in node.free]

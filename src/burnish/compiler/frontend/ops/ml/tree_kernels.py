"""The stages that run a forest. None has a branch for a node, so none is slowed down by mispredictions.

Samples are taken in blocks of 16, and vectors run across a block. Those that are left over, such as a batch of one, are
taken singly, and vectors run across the trees instead.

    for each chunk of blocks:                           for each sample left over:
        compute the columns                                 compute the columns
        test all the top branches of each tree              start at each tree's root
        walk down from there, a few steps a stage           walk down, a few steps a stage
        add up the leaves' weights                          add up the leaves' weights

A chunk's buffers fit in the cache, and their size does not depend on the batch. Either way the weights are added in the
order of the trees, as onnxruntime does on one thread, so that tied votes are decided alike.

The buffers are flat, and indexed here, so that the later passes neither transpose them nor fuse their stages.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.ml.forest import LEAF, Forest
from burnish.compiler.frontend.ops.ml.search import first_not_below, sort_key
from burnish.compiler.frontend.ops.ml.splits import LOWEST, Columns, Splits, make_splits
from burnish.compiler.frontend.ops.ml.tree_tables import TreeTables, make_tables
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, guard, op, reduce, select, value_of
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Index, Shape, ceil_div, maximum, minimum
from burnish.compiler.ir.scalars import FLOAT32, INT32, UINT32, Array

UINT64 = np.dtype(np.uint64)
BLOCK = 16  # samples
STEPS_PER_STAGE = 4  # before each stage, a vector whose lanes are all at leaves drops out
MOST_CHUNK_BLOCKS = 64
CHUNK_BYTES = 1 << 20  # of columns and records


def evaluate_forest(node: Context, x: Tensor, forest: Forest, operation: str) -> Tensor:
    """Return a matrix with the weights of each sample's leaves, combined for each target by "add", "min" or "max"."""
    used = forest.features[forest.modes != LEAF]
    if used.min(initial=0) < 0 or used.max(initial=0) >= 2**31:
        node.fail("a value in its attribute 'nodes_featureids' is out of range")
    last = int(used.max(initial=-1))
    node.require(x.shape[1] - last - 1, f"it reads feature {last}, but its input has only {x.shape[1]} features")
    splits = make_splits(forest)
    tables = make_tables(node, forest, splits, operation)
    rows = x.shape[0]
    totals = node.new_tensor((rows, max(forest.targets, 2)), forest.thresholds.dtype)  # see `add_up` about the 2
    writer = _ForestWriter(node, x, splits, tables, operation, totals)
    if rows // BLOCK != 0:
        writer.in_blocks(rows // BLOCK)
    if rows % BLOCK != 0:
        writer.singly(rows // BLOCK * BLOCK, rows % BLOCK)
    return node.compute((rows, forest.targets), lambda i: totals[i])


@dataclass(frozen=True, slots=True)
class _Batch:
    """A chunk, or a single sample, as `count` blocks of `lanes` samples from row `start` on."""

    start: Index
    count: Index
    room: int  # the blocks that the buffers can hold
    lanes: int
    by_tree: bool  # whether the walk takes each tree through all the blocks, or each block through all the trees

    def row(self, block: Index, lane: Index) -> Index:
        return self.start + block * self.lanes + lane


def _unsigned(index: Index) -> Expr:
    return cast(value_of(index), UINT32)


class _ForestWriter:
    def __init__(
        self, node: Context, x: Tensor, splits: Splits, tables: TreeTables, operation: str, totals: Tensor
    ) -> None:
        self.node, self.x, self.splits, self.tables = node, x, splits, tables
        self.operation, self.totals = operation, totals
        self.trees = len(tables.roots)
        self.column_limit = 1 << (splits.column_count - 1).bit_length()
        self._constants: dict[int, Tensor] = {}

    def constant(self, array: Array) -> Tensor:
        """Make a constant of one of the tables. Both ways through the forest share it."""
        if id(array) not in self._constants:
            self._constants[id(array)] = self.node.builder.constant(array)
        return self._constants[id(array)]

    def write(self, output: Tensor, shape: Sequence[Index], element: Callable[..., tuple[Shape, Expr]]) -> None:
        """Add a stage. For each index within `shape`, `element(*index)` gives a place in `output` and its value."""
        axes, index = axes_for(shape)
        self.node.builder.write([Stage(output, axes, *element(*index), origins=(self.node.origin,))])

    def in_blocks(self, blocks: Index) -> None:
        """Take the first `blocks` blocks in chunks of equal size. The last is shifted inwards to fit."""
        block_bytes = BLOCK * (4 * self.splits.column_count + 8 * self.trees)
        room = min(max(CHUNK_BYTES // block_bytes, 1), MOST_CHUNK_BLOCKS)
        chunks = ceil_div(blocks, room)
        count = minimum(ceil_div(blocks, maximum(chunks, 1)), room)
        with self.node.builder.in_region(chunks) as chunk:
            start = minimum(chunk * count, blocks - count) * BLOCK
            batch = _Batch(start, count, room, BLOCK, by_tree=self.tables.tops.depth_left > 0)
            columns = self.columns(batch)
            records = self.records(batch, partial(self.leave_top, columns))
            self.add_up(batch, self.walk(batch, columns, records, self.tables.tops.depth_left))

    def singly(self, start: Index, count: Index) -> None:
        roots = self.node.builder.constant(self.tables.records[self.tables.roots])
        with self.node.builder.in_region(count) as sample:
            batch = _Batch(start + sample, 1, 1, 1, by_tree=False)
            columns = self.columns(batch)
            records = self.records(batch, lambda block, tree, lane: roots[tree])
            self.add_up(batch, self.walk(batch, columns, records, self.tables.depth))

    def columns(self, batch: _Batch) -> Tensor:
        """Compute the batch's columns, as [block, column, lane]."""
        splits, width = self.splits, self.splits.column_count
        columns = self.node.new_tensor([((batch.room - 1) * width + self.column_limit) * batch.lanes], INT32)

        def fill(first: int, count: int, value: Callable[[Index, Index], Expr]) -> None:
            def element(block: Index, column: Index, lane: Index) -> tuple[Shape, Expr]:
                place = (block * width + first + column) * batch.lanes + lane
                return (place,), value(batch.row(block, lane), column)

            if count:
                self.write(columns, (batch.count, count, batch.lanes), element)

        ordered = len(splits.ordered.features)
        fill(0, 1, lambda row, column: const(LOWEST, INT32))
        fill(1, ordered, self.ordered_column)
        fill(1 + ordered, len(splits.sets), self.categorical_column)
        return columns

    def feature(self, columns: Columns, row: Index, column: Index) -> Expr:
        number = self.node.lookup(self.constant(columns.features)[column], self.x.shape[1])
        return cast(self.x[row, number], self.totals.dtype)

    def ordered_column(self, row: Index, column: Index) -> Expr:
        value = self.feature(self.splits.ordered, row, column)
        key = sort_key(value)
        if ranks := self.splits.ranks:
            bounds, longest = self.constant(ranks.bounds), int(np.diff(ranks.bounds).max())
            start, end = bounds[column], bounds[column + 1]
            key = cast(first_not_below(self.node, self.constant(ranks.keys), key, start, end, longest) - start, INT32)
        return select(op("eq", value, value), key, self.constant(self.splits.ordered.if_missing)[column])

    def categorical_column(self, row: Index, column: Index) -> Expr:
        value, sets = self.feature(self.splits.categorical, row, column), self.constant(self.splits.sets)
        axes, (member,) = axes_for(sets.shape[1:], "r")
        differs = cast(~op("eq", value, sets[column, member]), INT32)
        if_missing = self.constant(self.splits.categorical.if_missing)[column]
        return reduce("min", axes, select(op("eq", value, value), differs, if_missing))

    def place(self, batch: _Batch, block: Index, tree: Index, lane: Index) -> Index:
        """Where a buffer of records keeps a sample's record for a tree."""
        return (tree * batch.room + block if batch.by_tree else block * self.trees + tree) * batch.lanes + lane

    def records(self, batch: _Batch, record: Callable[[Index, Index, Index], Expr]) -> Tensor:
        """Fill a buffer with `record(block, tree, lane)`: the node that each sample has reached in each tree."""
        records = self.node.new_tensor([batch.room * self.trees * batch.lanes + 1], UINT64)  # one spare for `add_up`

        def element(block: Index, tree: Index, lane: Index) -> tuple[Shape, Expr]:
            return (self.place(batch, block, tree, lane),), record(block, tree, lane)

        if batch.by_tree:
            self.write(records, (self.trees, batch.count, batch.lanes), lambda t, b, lane: element(b, t, lane))
        else:
            self.write(records, (batch.count, self.trees, batch.lanes), element)
        return records

    def leave_top(self, columns: Tensor, block: Index, tree: Index, lane: Index) -> Expr:
        """Test every top branch of a tree on a block, with plain vector loads, and return the exits' records."""
        tops, lookup = self.tables.tops, self.node.lookup
        exits, first = self.constant(tops.exits), block * self.splits.column_count * BLOCK + lane
        remaining: Expr = const(2**32 - 1, UINT32)
        for branch in range(tops.masks.shape[1]):
            # The mask changes no column, but it lets LLVM drop the bounds check.
            column = lookup(self.constant(tops.columns)[tree, branch] & self.column_limit - 1, self.column_limit)
            is_high = columns[first + column * BLOCK] > self.constant(tops.thresholds)[tree, branch]
            remaining = select(is_high, remaining & self.constant(tops.masks)[tree, branch], remaining)
        # The lowest set bit is a power of two. As a float, it has the bit's number in its exponent.
        lowest = cast(cast(remaining & -remaining, INT32, keep_bits=True), FLOAT32)
        number = (op("shr", cast(lowest, UINT32, keep_bits=True), 23) - 127) & 31
        return exits[tree, lookup(number, exits.shape[1])]

    def walk(self, batch: _Batch, columns: Tensor, records: Tensor, depth: int) -> Tensor:
        """Move every record `depth` steps down. The stages are all the same kernel, which is compiled once."""
        stages = -(-depth // STEPS_PER_STAGE)

        def descended(records: Tensor, block: Index, tree: Index, lane: Index) -> Expr:
            record = before = records[self.place(batch, block, tree, lane)]
            first = _unsigned(block * self.splits.column_count * batch.lanes + lane)
            for _ in range(-(-depth // stages)):
                record = self.step(record, tree, columns, first, batch.lanes)
            return guard(self.column_field(before) > 0, record, before)

        for _ in range(stages):
            records = self.records(batch, partial(descended, records))
        return records

    def column_field(self, record: Expr) -> Expr:
        return cast(record, UINT32) & (1 << self.tables.column_bits) - 1

    def step(self, record: Expr, tree: Index, columns: Tensor, first: Expr, stride: int) -> Expr:
        """Return the record of the child that a sample goes to. Its column n is columns[first + n * stride]."""
        tables, lookup = self.tables, self.node.lookup
        low = self.constant(tables.roots)[tree] + op("shr", cast(record, UINT32), tables.column_bits)
        column = self.column_field(record)
        if tables.columns is not None:
            column *= self.constant(tables.columns)[lookup(low, len(tables.columns))]
        # Without its top bit, an unsigned offset can serve as the signed 32-bit index that gather instructions take.
        value = columns[lookup((first + column * stride) & 2**31 - 1, columns.size)]
        is_high = value > cast(op("shr", record, 32), INT32)
        return self.constant(tables.records)[lookup(select(is_high, low + 1, low) & 2**31 - 1, len(tables.records))]

    def add_up(self, batch: _Batch, records: Tensor) -> None:
        """Combine the weights of the leaves that `records` holds, and store them in the batch's rows of the totals."""
        groups, weights = self.tables.groups, self.tables.weights
        width = 1 if weights is None else weights.shape[1]
        axes, (turn,) = axes_for([self.trees // groups], "r")

        def element(block: Index, group: Index, lane: Index, column: Index) -> tuple[Shape, Expr]:
            payload = cast(op("shr", records[self.place(batch, block, turn * groups + group, lane)], 32), UINT32)
            if weights is None:
                weight = cast(payload, FLOAT32, keep_bits=True)
            else:
                number = op("min", payload, len(weights) - 1)  # the spare sum below ends on a stale record
                weight = self.constant(weights)[self.node.lookup(number, len(weights)), column]
            return (batch.row(block, lane), group + column), reduce(self.operation, axes, weight)

        # A lone sum would be split among the lanes of a vector, which changes its order. So a second one, whose terms
        # start a tree later and whose result nothing reads, makes the vectors run across the sums.
        sums = 2 if batch.lanes * groups * width == 1 else groups
        self.write(self.totals, (batch.count, sums, batch.lanes, width), element)

"""Memory for the elements of sequences whose lengths only the run knows.

A store is only ever appended to. So a sequence in it never changes, and is just a run of rows in its table:

    table    | 1, 2, 3 | 7, 1, 3 | ...      each row has an element's offset into `data`, and then its extents
    data     | a a a a a a | b b b | ...

Since nothing is overwritten, the passes may move a read as late as they like, as with any other tensor.
"""

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.late import assign, new_symbol
from burnish.compiler.ir.expr import Expr, Tensor, const, op, select, value_of
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Index, flatten
from burnish.compiler.ir.scalars import INT64, DType


class _GrowingList:
    """A flat tensor whose size is assigned again and again. The runtime keeps its contents as it grows."""

    def __init__(self, node: Context, dtype: DType) -> None:
        self.size = new_symbol(node.builder, f"{node.origin}: a sequence is too large")
        self.tensor = node.new_tensor([self.size], dtype)
        # A loop's body may read before it appends, and every read must follow some write. So place 0 is a dummy.
        self.resize(node, 1)
        node.write(self.tensor, node.compute((), lambda _: const(0, dtype)), 0)

    def resize(self, node: Context, size: Index) -> None:
        assign(node.builder, self.size.source, value_of(size), node.origin)

    def end(self, node: Context) -> Index:
        """Return the present size, as an index that keeps its value."""
        end = new_symbol(node.builder)
        assign(node.builder, end.source, value_of(self.size), node.origin)
        return end

    def write(self, node: Context, start: Index, x: Tensor) -> None:
        """Copy `x` to `start`. It may be computed from this same list, which only a scatter is allowed to read."""
        axes, i = axes_for(x.shape)
        node.builder.write([Stage(self.tensor, axes, (start + flatten(i, x.shape),), x[i], "scatter", (node.origin,))])


class Store:
    """Holds tensors of one type and rank. It is emptied each time that the run passes the place where it was made.

    Back ends divide a model by its outermost nodes, and need each tensor to have one writer. So the importer seals a
    store when the outermost node that made it is done.
    """

    def __init__(self, node: Context, dtype: DType, rank: int) -> None:
        self.data, self.table = _GrowingList(node, dtype), _GrowingList(node, INT64)
        self.width = rank + 1  # of a row
        self.is_sealed = False

    def push(self, node: Context, x: Tensor, row: Index) -> None:
        """Add `x`, and describe it at `row`, which becomes the table's last."""
        start = self.data.end(node)
        self.data.resize(node, start + x.size)
        self.data.write(node, start, x)

        def entry(column: Index) -> Expr:
            value = value_of(start)
            for axis, extent in enumerate(x.shape):
                value = select(op("eq", value_of(column), axis + 1), value_of(extent), value)
            return value

        self.table.resize(node, row + self.width)
        self.table.write(node, row, node.compute([self.width], lambda i: entry(i[0])))

    def copy_rows(self, node: Context, source: Index, target: Index, count: Index) -> None:
        """Copy `count` rows from the offset `source` in the table to `target`, which becomes its last part."""
        self.table.resize(node, target + count * self.width)
        self.table.write(node, target, node.compute([count * self.width], lambda i: self.table.tensor[source + i[0]]))

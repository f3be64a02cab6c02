"""Operators that select some of their input's elements, so that the size of the result depends on the data."""

from burnish.compiler.frontend.context import Context, Element, Piece
from burnish.compiler.frontend.control_flow import while_loop
from burnish.compiler.frontend.ops.arguments import choice, require_rank
from burnish.compiler.frontend.ops.rankings import sort_key
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.frontend.sweeps import argsort, prefix_scan
from burnish.compiler.ir.expr import Expr, Tensor, cast, guard, inside, op, value_of
from burnish.compiler.ir.index import Index, Shape, minimum, product, unflatten
from burnish.compiler.ir.scalars import BOOL, INT64


def positions_where(node: Context, length: Index, holds: Element) -> Tensor:
    """List the positions below `length` at which a condition holds."""
    total = node.reduce("add", (), [length], lambda _, r: cast(holds(r), INT64))
    count = node.late_size(node.scalar(total, "count"), length)
    return argsort(node, (length,), 0, count, wanted=holds)


def taken(node: Context, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Gather the slices of `x` along `axis` at a list of positions."""
    return node.compute(
        replaced(x.shape, axis, positions.size),
        lambda i: x[replaced(i, axis, node.lookup(positions[i[axis]], x.shape[axis]))],
    )


def _with_axis(node: Context, x: Tensor) -> tuple[Tensor, int]:
    """Return `x` and the node's axis. If it has none, `x` is flattened."""
    if (axis := node.attribute("axis")) is None:
        return reshaped(node, x, [x.size]), 0
    return x, node.axis(axis, x.rank)


@operator("NonZero")
def non_zero(node: Context, x: Tensor) -> Tensor:
    flat = reshaped(node, x, [x.size])
    offsets = positions_where(node, x.size, lambda i: cast(flat[i], BOOL))
    if x.rank <= 1:  # onnxruntime takes a scalar for a list of one
        return reshaped(node, offsets, (1, offsets.size))

    def coordinates(axis: int) -> Piece:
        def element(i: Shape) -> Expr:
            return value_of(unflatten(node.lookup(offsets[i], x.size), x.shape)[axis])

        return Piece(offsets.shape, lambda i: (axis, *i), element)

    return node.assemble((x.rank, offsets.size), list(map(coordinates, range(x.rank))))


@operator("Compress", keeps_halves=True)
def compress(node: Context, x: Tensor, condition: Tensor) -> Tensor:
    require_rank(node, x, "input", 1)
    x, axis = _with_axis(node, x)
    flags = reshaped(node, condition, [condition.size])
    return taken(node, x, axis, positions_where(node, minimum(flags.size, x.shape[axis]), lambda i: flags[i]))


def _lexicographic_order(node: Context, keys: Tensor) -> Tensor:
    """Sort the rows of a matrix of keys: by each column in turn, from the last, as a radix sort does."""
    rows, columns = keys.shape
    if columns == 1:
        return argsort(node, (rows,), 0, rows, key=lambda i: keys[i[0], 0])

    def step(t: Index, states: list[Tensor]) -> list[Tensor]:
        (order,) = states
        moves = argsort(node, (rows,), 0, rows, key=lambda i: keys[node.lookup(order[i], rows), columns - 1 - t])
        return [taken(node, order, 0, moves)]

    return while_loop(node, columns, [node.compute((rows,), lambda i: value_of(i[0]))], step)[0]


def _scattered_to(node: Context, order: Tensor, value: Element) -> Tensor:
    """Define the list that has `value(i)` at position `order[i]`. `order` must be a permutation."""
    blank = filled(node, order.shape, 0, INT64)
    return node.scatter(blank, order.shape, lambda i: (node.lookup(order[i], order.size),), value)


@operator("Unique")
def unique(node: Context, x: Tensor) -> list[Tensor]:
    """Sort the slices, so that equal ones form runs. The sort is stable, so a run starts with its first occurrence."""
    x, axis = _with_axis(node, x)
    length, others = x.shape[axis], replaced(x.shape, axis)

    def key(i: Shape) -> Expr:
        rest = unflatten(i[1], others)
        return sort_key(x[(*rest[:axis], i[0], *rest[axis:])])

    keys = node.compute((length, product(others)), key)
    order = _lexicographic_order(node, keys)
    ordered = taken(node, keys, 0, order)

    def differs(i: Shape, r: Shape) -> Expr:
        return guard(inside(i[0] - 1, length), ~op("eq", ordered[i[0], r[0]], ordered[i[0] - 1, r[0]]), False)

    changes = node.reduce("max", (length,), keys.shape[1:], differs)
    starts = positions_where(node, length, lambda i: changes[i] | op("eq", value_of(i[0]), 0))
    count = starts.size
    firsts = taken(node, order, 0, starts)
    sizes = node.compute((count,), lambda i: guard(inside(i[0] + 1, count), starts[i[0] + 1], length) - starts[i])
    runs = prefix_scan(node, "add", (length,), 0, lambda i: cast(changes[i], INT64))
    if not choice(node, "sorted", (0, 1)):
        by_occurrence = argsort(node, (count,), 0, count, key=lambda i: firsts[i])
        firsts, sizes = taken(node, firsts, 0, by_occurrence), taken(node, sizes, 0, by_occurrence)
        runs = taken(node, _scattered_to(node, by_occurrence, lambda i: value_of(i[0])), 0, runs)
    return [taken(node, x, axis, firsts), firsts, _scattered_to(node, order, lambda i: runs[i]), sizes]

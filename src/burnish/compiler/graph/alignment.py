"""Finds how the stages of a chain line up row by row, so that a schedule may run them tile by tile.

A chain is a sequence of stages of which each is the only reader of the one before. It is aligned if every stage can
be written as `for *outer, row, ...`, with each row reading only a few neighbouring rows of the stage before. Here a
row is everything that one iteration of that loop writes: a line of an image, or a query's scores in attention.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from burnish.compiler.graph.axes import reindex
from burnish.compiler.ir.expr import Guard, Inside, Load, Tensor, const
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import (
    Index,
    Shape,
    Var,
    extents,
    flatten,
    is_affine,
    long_division,
    nominal,
    product,
    stride,
    unflatten,
)
from burnish.compiler.ir.node import find, free_in, substitute


@dataclass(frozen=True, slots=True)
class ChainLink:
    """Row r of a stage reads `span` rows of the stage before, starting at row step * r + first.

    A span above 1 is a halo, as in a convolution. Each of the rows that are read has `size` elements.
    """

    step: int
    first: int
    span: int
    size: Index

    def rows_for(self, count: Index) -> Index:
        """The number of rows that `count` consecutive rows of the reader need."""
        return self.step * (count - 1) + self.span


@dataclass(frozen=True, slots=True)
class Alignment:
    """A chain whose stages all start with the axes `outer`, and then an axis of rows."""

    outer: tuple[Var, ...]
    stages: tuple[Stage, ...]
    links: tuple[ChainLink, ...]

    @property
    def rows(self) -> list[Var]:
        return [stage.axes[len(self.outer)] for stage in self.stages]

    def row_counts(self, last: int) -> list[int]:
        """The most rows that each stage computes for a tile in which the last stage computes `last` rows."""
        counts = [last]
        for link in reversed(self.links):
            counts.insert(0, nominal(link.rows_for(counts[0])))
        for number, row in enumerate(self.rows):
            if isinstance(row.extent, int):
                counts[number] = min(counts[number], row.extent)
        return counts


@lru_cache(maxsize=256)
def alignments(stages: tuple[Stage, ...]) -> dict[int, Alignment]:
    """Find the ways to tile a chain, keyed by the number of tiled axes: the outer axes and the row."""
    grids = {extents(stage.outer_axes[:count]) for stage in stages for count in range(1, len(stage.outer_axes) + 1)}
    found: dict[int, Alignment] = {}
    for grid in sorted(grids, key=lambda grid: (-nominal(product(grid)), str(grid))):
        if len(grid) not in found and (alignment := _align(stages, grid)):
            found[len(grid)] = alignment
    return found


def _align(stages: Sequence[Stage], grid: Shape) -> Alignment | None:
    """Align the chain from its last stage backwards. `grid` has the extents of that stage's outer axes and row."""
    outer = tuple(Var(extent, f"o{n}") for n, extent in enumerate(grid[:-1]))
    reader = _regrouped(stages[-1], (*outer, Var(grid[-1], "row")))
    if reader is None:
        return None
    aligned = [reader]
    links: list[ChainLink] = []
    for writer in reversed(stages[:-1]):
        for link, rows in _links(aligned[0], writer.output, outer):
            if is_dense(writer) and (regrouped := _regrouped(writer, (*outer, Var(rows, "row")))):
                aligned.insert(0, regrouped)
                links.insert(0, link)
                break
        else:
            return None
    return Alignment(outer, tuple(aligned), tuple(links))


def is_dense(stage: Stage) -> bool:
    """Whether the stage writes its whole flat output, contiguously and in the order of its loops."""
    shape = extents(stage.axes)
    return stage.index == (flatten(stage.axes, shape),) and product(shape) == stage.output.size


def _regrouped(stage: Stage, leading: tuple[Var, ...]) -> Stage | None:
    """Split or merge the stage's first axes into `leading`. Return None if an index would need a division."""
    wanted = product(extents(leading))
    for count in range(1, len(stage.outer_axes) + 1):
        old = stage.axes[:count]
        rest, misfit = long_division(product(extents(old)), wanted)
        if misfit != 0 or old != stage.outer_axes[:count] or set(old) & set(stage.unrolled_axes):
            continue
        new = leading if rest == 1 else (*leading, Var(rest, "rest"))
        axes = (*new, *stage.axes[count:])
        if 1 in extents(leading) or (axes == leading and stage.family != "row"):  # vectors need an axis
            return None
        values = dict(zip(old, unflatten(flatten(new, extents(new)), extents(old)), strict=True))
        return reindex(stage, values, axes, stage.inner_axes) if all(map(is_affine, values.values())) else None
    return None


def _links(reader: Stage, tensor: Tensor, outer: tuple[Var, ...]) -> Iterator[tuple[ChainLink, Index]]:
    """Yield each way to view `tensor` as [*outer, rows, size] in which a row of `reader` reads a bounded window.

    Each comes with the number of rows.
    """
    row = reader.axes[len(outer)]
    loads = [load for load in reader.loads if load.tensor is tensor]
    if not loads or any(_is_guarded_along(reader, load, outer) for load in loads):
        return
    offsets = [_guarded_offset(reader, load, row) for load in loads]
    sizes = (stride(offsets[0], axis) for axis in (row, *reader.inner_axes))
    for size in dict.fromkeys(size for size in sizes if size and nominal(size) > 0):
        rows, misfit = long_division(tensor.size, product(extents(outer)) * size)
        places = [offset // size - flatten(outer, extents(outer)) * rows for offset in offsets]
        step = stride(places[0], row)
        if misfit != 0 or not isinstance(step, int) or step <= 0:
            continue
        halos = [_ends(place - step * row, outer) for place in places]
        if all(halos):
            ends = [end for halo in halos for end in halo]
            yield ChainLink(step, min(ends), max(ends) - min(ends) + 1, size), rows


def _is_guarded_along(reader: Stage, load: Load, outer: tuple[Var, ...]) -> bool:
    """Whether a guard of the load depends on an outer axis, as that of a window does which slides along one.

    A tile holds only the rows of its own place on those axes. Without such a guard a load keeps to them, or else it
    would leave the tensor at the first place or the last.
    """
    guards = (guard for guard in find(Guard, reader.body) if load in find(Load, guard.value))
    return any(not guard.condition.free.isdisjoint(outer) for guard in guards)


def _guarded_offset(stage: Stage, load: Load, row: Var) -> Index:
    """Return the load's offset, with each index that a guard bounds replaced by a variable of that range.

        x[w*row + j - 1] if 0 <= j - 1 < w    becomes    x[w*row + g] for g < w

    Otherwise the padding at the ends of a row would seem to read the neighbouring rows.
    """
    (offset,) = load.indices
    for number, guard in enumerate(find(Guard, stage.body)):
        if load not in find(Load, guard.value):
            continue
        elsewhere = stage.substitute({guard: const(0, guard.dtype)}).loads + find(Load, guard.otherwise)
        if isinstance(bounds := guard.condition, Inside) and row not in bounds.free and load not in elsewhere:
            for axis in (*stage.inner_axes, *stage.axes):
                if stride(bounds.index, axis) == 1:
                    offset = substitute(offset, {axis: Var(bounds.extent, f"g{number}") - (bounds.index - axis)})
                    break
    return offset


def _ends(halo: Index, outer: Sequence[Var]) -> tuple[int, ...]:
    """Return the lowest and the highest value of `halo`, or () if they are not known at compile time."""
    steps = {axis: stride(halo, axis) for axis in find(Var, halo)}
    if free_in(halo) & {*outer} or not all(isinstance(step, int) for step in steps.values()):
        return ()
    lowest: dict[Var, Index] = {}
    highest: dict[Var, Index] = {}
    for axis, step in steps.items():
        if nominal(step or 0) > 0:
            lowest[axis], highest[axis] = 0, axis.extent - 1
        else:
            lowest[axis], highest[axis] = axis.extent - 1, 0
    ends = [substitute(halo, lowest), substitute(halo, highest)]
    return tuple(map(nominal, ends)) if all(isinstance(end, int) for end in ends) else ()

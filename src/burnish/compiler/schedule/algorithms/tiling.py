"""Runs a chain of stages tile by tile, so that what passes between them stays in one core's cache.

    for h, i, j: s[h, i, j] = ...              for h, for each tile of i:
    for h, i, j: p[h, i, j] = f(s[h, i, :])        for i in the tile, j: s[i, j] = ...
    for h, i, d: y[h, i, d] = g(p[h, i, :])        ...

Where a stage reads a window of rows, tiles overlap, and each recomputes its halo. All tiles have the same size: the
last is shifted inwards to fit, and stores some results a second time.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from burnish.compiler.graph.alignment import Alignment
from burnish.compiler.graph.axes import merge_axes, rename_axes
from burnish.compiler.ir.expr import Load, Tensor
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import (
    MAX_EXTENT,
    Index,
    Symbol,
    Var,
    ceil_div,
    clamp,
    extents,
    flatten,
    maximum,
    minimum,
    nominal,
    product,
    unflatten,
)

SMALLEST_TILE_WORK = 400_000  # innermost iterations, which take some microseconds


class TileSymbol(Symbol):
    """A tile's position or size. The stages within the tile treat it like a free dimension."""


@dataclass(frozen=True, slots=True)
class Tiles:
    """A tiled chain. For each value of `task`, the symbols are bound in order, and then the stages run."""

    task: Var
    symbols: tuple[tuple[Symbol, Index], ...]
    stages: tuple[Stage, ...]


def is_in_tile(stage: Stage) -> bool:
    return any(tensor.role == "scratch" for tensor in (stage.output, *stage.inputs))


@lru_cache(maxsize=256)
def cut(alignment: Alignment, most_rows: int, fewest_tiles: int = 1) -> Tiles:
    """Tile an aligned chain so that its last stage computes at most `most_rows` rows in each tile.

    A small input gets smaller tiles, so that there are `fewest_tiles` in all, as far as its work is worth sharing.
    """
    outer, rows = alignment.outer, alignment.rows
    symbols: list[tuple[Symbol, Index]] = []

    def named(value: Index, highest: Index) -> Index:
        if isinstance(value, int | TileSymbol):
            return value
        symbol = TileSymbol(f"p{len(symbols)}", 0, highest if isinstance(highest, int) else MAX_EXTENT)
        symbols.append((symbol, value))
        return symbol

    tile_count = ceil_div(rows[-1].extent, most_rows)
    if fewest_tiles > 1:
        wanted = ceil_div(fewest_tiles, maximum(product(extents(outer)), 1))
        work, all_rows = sum(nominal(stage.points) for stage in alignment.stages), product(extents((*outer, rows[-1])))
        fewest_rows = -(-SMALLEST_TILE_WORK * nominal(all_rows) // max(work, 1))
        # Give each thread equally many tiles, unless there is only one. By default `wanted` is twice the threads.
        tile_count += minimum(-tile_count % ceil_div(wanted, 2), maximum(tile_count - 1, 0))
        tile_count = maximum(tile_count, minimum(wanted, rows[-1].extent // max(fewest_rows, 1)))
    grid = (*extents(outer), tile_count)
    task = Var(product(grid), "task")
    *place, tile = (named(index, extent - 1) for index, extent in zip(unflatten(task, grid), grid, strict=True))
    limits = alignment.row_counts(most_rows)
    count = named(ceil_div(rows[-1].extent, maximum(tile_count, 1)), most_rows)
    start = named(minimum(tile * count, rows[-1].extent - count), rows[-1].extent - count)
    # Bounds inference: from the last stage backwards, find the first row and the number of rows that each computes.
    windows = [(start, count)]
    for link, row, reader, limit in reversed([*zip(alignment.links, rows, rows[1:], limits, strict=False)]):
        is_row_for_row = (link.step, link.first, link.span) == (1, 0, 1) and row == reader
        if not is_row_for_row:
            count = named(minimum(link.rows_for(count), row.extent), limit)
            start = named(clamp(link.step * start + link.first, 0, row.extent - count), row.extent - count)
        windows.insert(0, (start, count))

    # Each intermediate shrinks to a scratch buffer for one tile, which starts at some offset of the whole tensor.
    buffers: dict[Tensor, tuple[Tensor, Index]] = {}
    for stage, link, row, limit, (start, _) in zip(
        alignment.stages, alignment.links, rows, limits, windows, strict=False
    ):
        buffer = Tensor(stage.output.name, (minimum(limit, row.extent) * link.size,), stage.output.dtype, "scratch")
        buffers[stage.output] = buffer, (flatten(place, extents(outer)) * row.extent + start) * link.size

    def buffered(node: object) -> Load | None:
        if isinstance(node, Load) and node.tensor in buffers:
            buffer, first = buffers[node.tensor]
            return Load(buffer, (node.indices[0] - first,))
        return None

    def restricted(stage: Stage, row: Var, window: tuple[Index, Index]) -> Stage:
        start, count = window
        own = () if count == 1 else (Var(count, "row"),)
        values = dict(zip(outer, place, strict=True))
        values[row] = start + own[0] if own else start
        stage = replace(stage.rewrite(buffered, values), axes=(*own, *stage.axes[len(outer) + 1 :]))
        if (store := buffered(Load(stage.output, stage.index))) is not None:
            stage = replace(stage, output=store.tensor, index=store.indices)
        return rename_axes(merge_axes(stage))

    return Tiles(task, tuple(symbols), tuple(map(restricted, alignment.stages, rows, windows)))

"""Decides the layout of the tensors that pass between a kernel's stages, which nothing outside it sees.

    dense        t[(row*P + point)*C + c]
    padded       t[(row*P + point)*(C + 16) + c]     so that the rows fall into different sets of the cache
    by matrix    t[point*(R*C + 16) + row*C + c]     so that each of a product's P matrices is contiguous

Which is fastest depends on the sizes and on the caches' ways, so only tuning departs from the first.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from burnish.compiler.ir.expr import Load, Tensor
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, ceil_div, extents, is_affine, product, stride
from burnish.compiler.ir.node import Node
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.compiler.schedule.decisions import Decider
from burnish.target import CACHE_LINE_BYTES

DENSE, PADDED, BY_MATRIX = range(3)


def decide_layout(stages: tuple[Stage, ...], decider: Decider) -> tuple[Stage, ...]:
    """Return the stages with the chosen layout, for each tensor that can have it."""
    layout = decider.among("layout", DENSE, (each for link in pairwise(stages) for each in _options(*link)))
    done = list(stages[:1])
    for reader in stages[1:]:
        writer = done.pop()
        done += _laid_out(writer, reader, layout) if layout in _options(writer, reader) else (writer, reader)
    return tuple(done)


@lru_cache(maxsize=1024)
def _options(writer: Stage, reader: Stage) -> tuple[int, ...]:
    """The layouts besides the dense one. They need rows of a known length, and several of those."""
    if len(writer.axes) < 2 or stride(writer.index[0], last := writer.axes[-1]) != 1:
        return ()
    if not isinstance(last.extent, int) or last.extent * writer.output.dtype.itemsize < 2 * CACHE_LINE_BYTES:
        return ()
    return (PADDED, BY_MATRIX) if _matrix_count(writer, reader) > 1 else (PADDED,)


def _matrix_count(*stages: Stage) -> int:
    counts = (product(extents(Operands.of(stage).batch)) for stage in stages if stage.family == "contraction")
    return max((count for count in counts if isinstance(count, int)), default=1)


@lru_cache(maxsize=256)
def _laid_out(writer: Stage, reader: Stage, layout: int) -> tuple[Stage, Stage]:
    length, count = writer.axes[-1].extent, _matrix_count(writer, reader)
    rows, padding = ceil_div(writer.output.size, length), CACHE_LINE_BYTES // writer.output.dtype.itemsize
    if layout == PADDED:
        return _moved(writer, reader, rows * (length + padding), lambda offset: offset + offset // length * padding)
    matrix_size = ceil_div(rows, count) * length + padding

    def by_matrix(offset: Index) -> Index:
        return offset // length % count * matrix_size + offset // (length * count) * length + offset % length

    return _moved(writer, reader, count * matrix_size, by_matrix)


def _moved(writer: Stage, reader: Stage, size: Index, place: Callable[[Index], Index]) -> tuple[Stage, Stage]:
    """Move each element to its new `place`, unless an index would then need a division."""
    old = writer.output
    new = Tensor(old.name, (size,), old.dtype, old.role)

    def moved(node: Node) -> Load | None:
        return Load(new, (place(node.indices[0]),)) if isinstance(node, Load) and node.tensor is old else None

    new_writer, new_reader = replace(writer, output=new, index=(place(writer.index[0]),)), reader.rewrite(moved)
    offsets = [new_writer.index[0], *(load.indices[0] for load in new_reader.loads if load.tensor is new)]
    return (new_writer, new_reader) if all(map(is_affine, offsets)) else (writer, reader)

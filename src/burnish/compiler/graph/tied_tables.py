"""Stores a tied embedding once, in a layout that serves both the Gather and the product that makes the logits.

The product needs neighbouring columns in a vector, and the table has one row for each column. So its rows are
interleaved in strips, which the product reads in place of panels. The Gather reads few rows, and pays little:

    table[row*K + k]    becomes    strips[row // 16 * 16*K + k*16 + row % 16]
"""

from dataclasses import replace
from functools import partial

import numpy as np

from burnish.compiler.graph.families import contraction_operands, unconverted
from burnish.compiler.ir.expr import Load, Lookup, Tensor
from burnish.compiler.ir.graph import Graph, LazyConstants, Stage
from burnish.compiler.ir.index import nominal
from burnish.compiler.ir.node import Node, contains
from burnish.compiler.ir.program import STRIP
from burnish.compiler.ir.scalars import Array

SMALLEST_SHARED_TABLE_BYTES = 1 << 20  # a smaller table is simply stored twice


def large_tables(graph: Graph) -> set[Tensor]:
    """The constants that are gathered from, and too large to store again in a product's panels."""
    gathered = {load.tensor for stage in graph.stages for load in stage.loads if contains(Lookup, load)}
    return {
        tensor
        for tensor in gathered
        if tensor.role == "constant" and nominal(tensor.size) * tensor.dtype.itemsize >= SMALLEST_SHARED_TABLE_BYTES
    }


def interleave_tied_tables(graph: Graph) -> Graph:
    """Put each large table that a product reads by rows into strips. The graph's tensors must be flat."""
    tables = large_tables(graph)
    depths = dict(found for stage in graph.stages if (found := _read_by_rows(stage)) and found[0] in tables)
    if not depths:
        return graph
    strips = {
        table: Tensor(
            f"{table.name}_strips",
            (-(-nominal(table.size) // (STRIP * depth)) * STRIP * depth,),
            table.dtype,
            "constant",
        )
        for table, depth in depths.items()
    }

    def from_strips(node: Node) -> Load | None:
        if not isinstance(node, Load) or node.tensor not in strips:
            return None
        depth, (offset,) = depths[node.tensor], node.indices
        row, step = offset // depth, offset % depth
        return Load(strips[node.tensor], ((row // STRIP * depth + step) * STRIP + row % STRIP,))

    def rewritten(stage: Stage) -> Stage:
        return replace(stage.rewrite(from_strips), otherwise=tuple(map(rewritten, stage.otherwise)))

    def value(table: Tensor) -> Array:
        return _interleaved(graph.constants[table].reshape(-1, depths[table]))

    getters = {tensor: graph.getter(tensor) for tensor in graph.constants if tensor not in strips}
    getters |= {tensor: partial(value, table) for table, tensor in strips.items()}
    labels = {tensor.name: graph.labels.get(table.name, table.name) for table, tensor in strips.items()}
    return replace(
        graph,
        stages=tuple(map(rewritten, graph.stages)),
        constants=LazyConstants(getters),
        labels={**graph.labels, **labels},
    )


def _read_by_rows(stage: Stage) -> tuple[Tensor, int] | None:
    """If a product has a whole row of a tensor for each of its columns, return that tensor and the rows' length."""
    if stage.family != "contraction" or len(stage.inner_axes) != 1:
        return None
    b, (step,), column = unconverted(contraction_operands(stage)[1]), stage.inner_axes, stage.axes[-1]
    if not isinstance(b, Load) or not isinstance(step.extent, int) or b.indices != (column * step.extent + step,):
        return None
    return (b.tensor, step.extent) if b.tensor.size % step.extent == 0 else None


def _interleaved(rows: Array) -> Array:
    """Rearrange [rows, K] into [strip, K, 16]. Unless zeros must fill the last strip, the result is a view."""
    if missing := -len(rows) % STRIP:
        rows = np.pad(rows, [(0, missing), (0, 0)])
    return rows.reshape(-1, STRIP, rows.shape[1]).swapaxes(1, 2)

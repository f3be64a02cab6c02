"""Arranges a contraction's constant weights in panels for its register tile, or in strips that suit any tile."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr, Tensor
from burnish.compiler.ir.index import Index, Var, ceil_div, extents, nominal, product
from burnish.compiler.ir.program import PIECE_BYTES, Recipe
from burnish.compiler.ir.scalars import Array


@dataclass(frozen=True, slots=True)
class Packing(Recipe):
    """Packs B from [*batch, K, N] into [*batch, panel, K, width]. The last panel is padded with zeros."""

    tensor: Tensor
    source: Expr  # an element of the right operand, which reads `tensor`
    batch: tuple[Var, ...]
    depth: tuple[Var, ...]
    column: Var
    width: int
    flushes: bool  # whether subnormal weights become zero

    @property
    def shape(self) -> tuple[int, ...]:
        panels = ceil_div(self.column.extent, self.width)
        rows = product(extents(self.depth)) + self.extra_rows
        return tuple(map(nominal, (*extents(self.batch), panels, rows, self.width)))

    @property
    def extra_rows(self) -> int:
        """How many rows at the end of each panel `finished` fills."""
        return 0

    def finished(self, panels: Array) -> Array:
        """A subclass may change the packed panels, and fills their extra rows."""
        return panels

    def apply(self, weights: Array) -> Array:
        return self._packed(self.unpacked(weights))

    def pieces(self, weights: Array) -> Iterator[Array]:
        view = self.unpacked(weights)
        if view.nbytes <= PIECE_BYTES:
            yield self._packed(view)
            return
        for index in np.ndindex(view.shape[: len(self.batch)]):
            matrix = view[index]
            step = self.width * max(PIECE_BYTES // (matrix[..., 0].nbytes * self.width), 1)
            for start in range(0, matrix.shape[-1], step):
                yield self._packed(matrix[..., start : start + step])

    def unpacked(self, weights: Array) -> Array:
        """The right operand, as [*batch, *depth, column]."""
        return evaluate(self.source, (*self.batch, *self.depth, self.column), {self.tensor: weights.reshape(-1)})

    def _packed(self, view: Array) -> Array:
        """Rearrange [..., *depth, columns] into [..., panel, K, width]."""
        panel_axis = view.ndim - 1 - len(self.depth)
        whole, rest = divmod(view.shape[-1], self.width)
        panels = whole + 1 if rest else whole
        outer, (rows, width) = (*view.shape[:panel_axis], panels), self.shape[-2:]
        packed = np.empty((*outer, rows, width), view.dtype)
        weights = packed[..., : rows - self.extra_rows, :].reshape(*outer, *view.shape[panel_axis:-1], width)
        by_panel = np.moveaxis(weights, panel_axis, -2)
        by_panel[..., :whole, :] = view[..., : whole * self.width].reshape(*view.shape[:-1], whole, self.width)
        if rest:
            by_panel[..., whole, :rest] = view[..., whole * self.width :]
            by_panel[..., whole, rest:] = 0
        if self.flushes:
            weights[np.abs(weights) < np.finfo(np.float32).smallest_normal] = 0
        return self.finished(packed)

    def offset(self, flat: Index) -> Index:
        """Map an offset in `tensor`, which must be laid out as [*batch, *depth, column], to the packed offset."""
        depth, columns = product(extents(self.depth)), self.column.extent
        batch, step, column = flat // (depth * columns), flat // columns % depth, flat % columns
        panel = batch * ceil_div(columns, self.width) + column // self.width
        return (panel * depth + step) * self.width + column % self.width

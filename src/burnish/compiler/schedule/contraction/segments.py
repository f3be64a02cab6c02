"""Cuts a contraction's depth into segments. That keeps the operands in the cache, and long sums accurate."""

from collections.abc import Iterator
from dataclasses import dataclass

from burnish.compiler.ir.index import (
    Index,
    Shape,
    Var,
    ceil_div,
    clamp,
    extents,
    flatten,
    maximum,
    minimum,
    product,
    unflatten,
)
from burnish.compiler.schedule.builder import LoopBuilder

STEP_MULTIPLE = 16  # the length of a segment of the innermost axis: whole vectors, and whole unrolled iterations


@dataclass(frozen=True, slots=True)
class Segment:
    """A part of the depth. `axes` range over it, and `values` gives the depth's other axes in terms of those."""

    number: Index
    first: Index  # its position within the whole depth
    axes: tuple[Var, ...]
    values: dict[Var, Index]

    @property
    def length(self) -> Index:
        return product(extents(self.axes))


class Segments:
    """The depth `axes` in parts of about `most_terms` at most, or in one part if that is 0.

    The innermost axes go into a segment whole, as far as they fit. The next one is cut into runs of `steps`.
    """

    def __init__(self, axes: tuple[Var, ...], most_terms: int) -> None:
        self.axes, self.cut, self.terms = axes, len(axes) - 1, 1
        while self.cut >= 0 and isinstance(size := axes[self.cut].extent, int) and self.terms * size <= most_terms:
            self.cut, self.terms = self.cut - 1, self.terms * size
        self.is_split = most_terms > 0 and self.cut >= 0
        self.grid: Shape = ()
        self.longest = product(extents(axes))
        if self.is_split:
            extent, self.steps = axes[self.cut].extent, most_terms // self.terms
            if isinstance(extent, int):
                multiple = STEP_MULTIPLE if self.terms == 1 else 1
                self.steps = -(-extent // (-(-extent // self.steps) * multiple)) * multiple
            self.grid = (*extents(axes[: self.cut]), ceil_div(extent, self.steps))
            self.longest = self.steps * self.terms
        self.count = maximum(product(self.grid), 1)  # an empty depth gets one segment, which makes the sums zero

    def are_multiples_of(self, steps: int) -> bool:
        """Whether every segment's length is sure to be one."""
        return self.longest % steps == 0 and product(extents(self.axes[max(self.cut, 0) :])) % steps == 0

    def first_of(self, number: Index) -> Index:
        """The position within the whole depth at which a segment starts."""
        if not self.is_split:
            return 0
        *outer, run = unflatten(number, self.grid)
        return flatten((*outer, run * self.steps), extents(self.axes[: self.cut + 1])) * self.terms

    def each(self, code: LoopBuilder) -> Iterator[Segment]:
        """Write the loop over the segments."""
        if not self.is_split:
            yield Segment(0, 0, self.axes, {})
            return
        grid = (*self.grid[:-1], maximum(self.grid[-1], 1))
        for number in code.loop(self.count):
            *outer, run = map(code.let, unflatten(number, grid), grid)
            length = clamp(self.axes[self.cut].extent - run * self.steps, 0, self.steps)
            for axis in self.axes[: self.cut]:
                length *= minimum(axis.extent, 1)
            own = Var(code.let(length, self.steps + 1), "segment")
            start = (*outer, run * self.steps)
            first = flatten(start, extents(self.axes[: self.cut + 1])) * self.terms
            values = dict(zip(self.axes, (*outer, start[-1] + own), strict=False))
            yield Segment(number, first, (own, *self.axes[self.cut + 1 :]), values)

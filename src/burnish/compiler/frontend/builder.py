"""Collects stages into a graph, and does constant folding on each tensor as it is defined.

Folding cannot wait for a later pass: the value of one node is often the shape of the next. For the same reason, a small
tensor that depends only on free dimensions, such as the output of Shape, is evaluated symbolically, element by element.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import count, product
from typing import NamedTuple

import numpy as np

from burnish.compiler.frontend.blocked import Blocked, PackedStrips, Strips
from burnish.compiler.frontend.constants import Constants
from burnish.compiler.ir.evaluate import matrix_factors
from burnish.compiler.ir.expr import Const, Expr, Load, Reduce, Tensor, combined, const
from burnish.compiler.ir.graph import Carry, ControlRegion, DimensionCheck, Port, Stage, enclosing
from burnish.compiler.ir.index import MAX_EXTENT, Index, LateSymbol, Shape, Symbol, Var, extents, nominal, nonnegative
from burnish.compiler.ir.index import product as size_of
from burnish.compiler.ir.node import Node, find, rewrite, substitute
from burnish.compiler.ir.scalars import Array, DType
from burnish.errors import ModelError, UnderspecifiedError

MAX_RANK = 32
MAX_EXTENT_DEPTH = 128  # of the formula for a size, into which the passes recurse; those of the zoo reach 4
FIX_DIMENSIONS = "fix the model's dimensions with --dim or --shape"
SMALL_CONSTANT = 4096  # elements: folding may grow a constant up to this size
FOLDING_WORK = 1 << 24  # the most terms that a folded reduction may have
MATRIX_PRODUCT_SPEED = 256  # numpy sums a matrix product about so many times as fast as another reduction
LARGEST_FACTOR = 1 << 22  # elements, of such a product: it is copied into float64
SHAPE_LIKE = 64  # elements: a tensor up to this size is evaluated symbolically


class Quantised(NamedTuple):
    values: Tensor
    zero: Tensor | None
    scale: Tensor


class GraphBuilder:
    def __init__(self, precision: str = "float32", has_amx: bool = False) -> None:
        self.precision = precision  # of the operands of products with weights
        self.has_amx = has_amx  # for products in bfloat16
        self.inputs: tuple[Port, ...] = ()
        self.region: ControlRegion | None = None  # of the stages being added
        self.quantised: dict[Tensor, Quantised] = {}  # for a dequantised tensor, what it was made from
        self.unsigned: dict[Tensor, Tensor] = {}  # for an int8 tensor, the uint8 one that is 128 more, if there is one
        self.bytes: dict[Tensor, Tensor] = {}  # for a 4-bit tensor that no stage writes, its values in 8 bits
        self.blocked: dict[Tensor, Blocked] = {}  # for a matrix of dequantised weights, what it was made from
        self.strips: dict[object, Strips | PackedStrips] = {}  # those that are stored, by the function that gave them
        self.tables: dict[Tensor, Callable[[Shape], Expr]] = {}  # for a constant, its elements as a Gather stores them
        self.stages: list[Stage] = []
        self.constants = Constants()
        self.checks: list[DimensionCheck] = []
        self.late_symbols: list[LateSymbol] = []
        self.symbols_by_value: dict[tuple[Expr, ControlRegion | None], LateSymbol] = {}
        self.carries: list[Carry] = []
        self.small_tensors: dict[Tensor, Sequence[Stage]] = {}  # the stages of those like shapes that need data
        self._symbolic: dict[Tensor, dict[Shape, Expr]] = {}  # the elements of tensors like shapes
        self._numbers = count()

    def tensor(self, shape: Sequence[Index], dtype: DType, where: str) -> Tensor:
        """Make a new tensor, for an input or for stages to write. `where` names the node in error messages."""
        shape = tuple(shape)
        if any(isinstance(extent, Node) and extent.depth > MAX_EXTENT_DEPTH for extent in shape):
            too_deep = f"its size is a formula of the free dimensions that nests more than {MAX_EXTENT_DEPTH} deep"
            raise UnderspecifiedError(too_deep, where=where, fix=FIX_DIMENSIONS)
        if cause := _shape_error(shape):
            raise ModelError(cause, where=where)
        return Tensor(f"t{next(self._numbers)}", shape, dtype, "variable")

    def constant(self, array: Array) -> Tensor:
        tensor = Tensor(f"c{next(self._numbers)}", array.shape, array.dtype, "constant")
        self.constants.store(tensor, array)
        return tensor

    def add(self, output: Tensor, stages: Sequence[Stage]) -> Tensor:
        """Add the stages that write `output`. Return `output`, or the constant that they fold to."""
        stages = [self._with_known_elements(stage) for stage in stages if 0 not in extents(stage.axes)]
        if 0 in output.shape:
            fixed = all(isinstance(extent, int) for extent in output.shape)
            return self.constant(np.empty(tuple(map(nominal, output.shape)), output.dtype)) if fixed else output
        if self._worth_folding(output, stages):
            return self.fold(output, stages)
        if elements := self._evaluate_symbolically(output, stages):
            values = [element.value for _, element in sorted(elements.items()) if isinstance(element, Const)]
            if len(values) == len(elements):
                return self.constant(np.array(values, output.dtype).reshape(tuple(map(nominal, output.shape))))
            self._symbolic[output] = elements
        elif isinstance(output.size, int) and output.size <= SHAPE_LIKE:
            self.small_tensors[output] = stages
        self.write(stages)
        return output

    def fold(self, output: Tensor, stages: Sequence[Stage]) -> Tensor:
        """Return the constant that stands for `output`, whose stages read only constants."""
        folded = Tensor(f"c{next(self._numbers)}", output.shape, output.dtype, "constant")
        self.constants.fold(folded, stages)
        return folded

    def write(self, stages: Sequence[Stage]) -> None:
        """Add stages to the current region, without folding them."""
        for stage in stages:
            if 0 not in extents(stage.axes):
                self.stages.append(stage if stage.region is self.region else replace(stage, region=self.region))

    @contextmanager
    def within(self, region: ControlRegion) -> Iterator[None]:
        """Put the stages that are added meanwhile into `region`, whose parent must be the current one."""
        self.region = region
        try:
            yield
        finally:
            self.region = region.parent

    @contextmanager
    def in_region(self, count: Index) -> Iterator[LateSymbol]:
        """Put the stages that are added meanwhile into a new loop of `count` iterations, and yield its counter."""
        # No dimension has this upper bound, so the counter is distinct even from a dimension of the same name.
        counter = LateSymbol(f"step{len(enclosing(self.region))}", 0, MAX_EXTENT + 1, None, "")
        with self.within(ControlRegion(self.region, count, counter)):
            yield counter

    @contextmanager
    def set_aside(self) -> Iterator[list[Stage]]:
        """Move the stages that are added meanwhile to the list that is yielded, so that others can go before them."""
        start, stages = len(self.stages), list[Stage]()
        yield stages
        stages += self.stages[start:]
        del self.stages[start:]

    def mark(self) -> list[int]:
        return [len(each) for each in (self.stages, self.checks, self.late_symbols, self.carries)]

    def roll_back(self, mark: Sequence[int]) -> None:
        """Forget what was added since `mark`. It must all be in regions that are not used again."""
        stages, checks, symbols, carries = mark
        del self.stages[stages:], self.checks[checks:], self.late_symbols[symbols:], self.carries[carries:]

    def elements(self, tensor: Tensor) -> list[Expr] | None:
        """Return the elements in row-major order, or None if they depend on the contents of an input."""
        if tensor in self.constants:
            return [const(value, tensor.dtype) for value in self.constants[tensor].flat]
        if tensor in self._symbolic:
            return [element for _, element in sorted(self._symbolic[tensor].items())]
        return None

    def inputs_affecting(self, tensor: Tensor) -> list[str]:
        """List the model's inputs on whose contents `tensor` depends."""
        needed = {tensor}
        for _ in range(2):  # twice, to follow a loop's state into earlier iterations
            needed.update([carry.update for carry in self.carries if carry.state in needed])
            for stage in reversed(self.stages):
                if stage.output in needed:
                    needed.update(stage.reads)
        return [port.name for port in self.inputs if port.tensor in needed]

    def known_element(self, node: Node) -> Expr | None:
        """A rewrite rule that replaces a load at fixed indices by the element, if that is known."""
        if not isinstance(node, Load):
            return None
        place = tuple(index for index in node.indices if isinstance(index, int))
        if len(place) != len(node.indices):
            return None
        if node.tensor in self.constants:
            array = self.constants[node.tensor]
            inside = all(0 <= index < extent for index, extent in zip(place, array.shape, strict=True))
            return const(array[place] if inside else 0, node.dtype)  # a load out of bounds is always guarded
        return self._symbolic.get(node.tensor, {}).get(place)

    def _with_known_elements(self, stage: Stage) -> Stage:
        for load in stage.loads:
            if all(isinstance(index, int) for index in load.indices):
                return stage.rewrite(self.known_element)
        return stage

    def _worth_folding(self, output: Tensor, stages: Sequence[Stage]) -> bool:
        """Fold what reads only constants, unless that is slow or, like a broadcast, would enlarge the library."""
        inputs = {tensor for stage in stages for tensor in stage.inputs}
        if any(tensor.role != "constant" for tensor in inputs) or not isinstance(output.size, int):
            return False
        most_work = max(FOLDING_WORK, sum(nominal(tensor.size) for tensor in inputs))  # one pass over them is fine
        for stage in stages:
            work = size_of(extents(stage.axes + stage.inner_axes))
            if find(Symbol, work, *stage.parts) or (stage.inner_axes and _folding_work(stage) > most_work):
                return False
        return output.size <= max(SMALL_CONSTANT, sum(nominal(tensor.size) for tensor in inputs))

    def _evaluate_symbolically(self, output: Tensor, stages: Sequence[Stage]) -> dict[Shape, Expr] | None:
        """Express each element of a small tensor in terms of the free dimensions. Return None if data is needed."""
        if not all(isinstance(extent, int) for extent in output.shape) or nominal(output.size) > SHAPE_LIKE:
            return None
        elements = {}
        for stage in stages:
            work = size_of(extents(stage.axes + stage.inner_axes))
            known = all(tensor in self.constants or tensor in self._symbolic for tensor in stage.inputs)
            if not known or not isinstance(work, int) or work > SHAPE_LIKE:
                return None
            for point in points(stage.axes):
                body = stage.body
                if isinstance(body, Reduce):
                    terms = (substitute(body.body, inner) for inner in points(body.axes))
                    body = combined(body.operation, terms)
                element = rewrite(body, self.known_element, point)
                place = rewrite(stage.index, self.known_element, point)
                if find(Load, element) or element.depth > SHAPE_LIKE or not all(isinstance(i, int) for i in place):
                    return None
                elements[place] = element
        return elements


def _folding_work(stage: Stage) -> int:
    """The terms of its reduction; or for a matrix product, as many as would take the same time."""
    axes = stage.axes + stage.inner_axes
    terms = nominal(size_of(extents(axes)))
    if not (factors := matrix_factors(stage.body)):
        return terms
    sizes = (size_of(axis.extent for axis in axes if axis in factor.free) for factor in factors)
    return terms // MATRIX_PRODUCT_SPEED if max(map(nominal, sizes)) <= LARGEST_FACTOR else terms


@lru_cache(maxsize=1 << 12)
def _shape_error(shape: Shape) -> str | None:
    if len(shape) > MAX_RANK:
        return f"a tensor of rank {len(shape)} is beyond the limit of {MAX_RANK}"
    if any(isinstance(extent, int) and extent < 0 for extent in shape):
        return f"the shape {list(shape)} has a negative dimension"
    if nonnegative(size_of(extent for extent in shape if extent != 0) - MAX_EXTENT - 1):
        return f"a tensor of shape {list(shape)} is too large: the limit is 2**40 elements"
    return None


def points(axes: Sequence[Var]) -> list[dict[Var, int]]:
    return [dict(zip(axes, point, strict=True)) for point in product(*(range(nominal(a.extent)) for a in axes))]

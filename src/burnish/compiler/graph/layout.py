"""Layout: orders each stage's loops and the dimensions of what it writes, and makes every tensor flat.

A contraction stores its columns (N) innermost, and every other stage follows the layout of its largest input.
Channels-last follows from this, because a convolution's columns are its output channels:

    t[c, h, w] = ... for c, h, w    becomes    t[(h*W + w)*C + c] = ... for h, w, c

The exception is a product's first operand whose steps along K would conflict in the cache. It gets K innermost.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from burnish.compiler.graph.axes import dense_stage, merge_axes, reindex, split_axes
from burnish.compiler.graph.families import column_axes, contraction_operands, unconverted, weight_axes
from burnish.compiler.graph.patterns import find_convolution
from burnish.compiler.graph.tied_tables import interleave_tied_tables
from burnish.compiler.ir.expr import TRUE, Expr, Guard, Load, Lookup, Op, Reduce, Tensor, cast
from burnish.compiler.ir.graph import ORDERED_FAMILIES, Family, Graph, LazyConstants, Stage
from burnish.compiler.ir.index import Index, Shape, Var, extents, flatten, is_affine, nominal, product, stride
from burnish.compiler.ir.node import Node, contains, find, free_in, rewrite, substitute
from burnish.compiler.ir.program import STRIP
from burnish.compiler.ir.scalars import Array
from burnish.compiler.ir.stretching import Stride

SHORTEST_ROW = 8  # elements: vectors run across shorter rows, not along them
SHORT_GROUPS = {size for size in range(2, 64) if size % STRIP}  # of channels, which leave lanes idle
FEWEST_USES = 64  # of each value of a group, for it to be repeated in memory
SHORTEST_SIDE = 64  # N and K of a product whose first operand is worth transposing
CONFLICTING_STRIDE = 1024  # bytes: with a multiple of this between steps, they all fall into a few sets of the cache


def choose_layouts(graph: Graph) -> Graph:
    """Afterwards every load and store has one index, and a stage's last axis is the one to vectorise."""
    layouts = _Layouts(graph)
    for stage in graph.stages:
        if strides := tuple(symbol for symbol in stage.symbols if isinstance(symbol, Stride)):
            layouts.place_both_versions(stage, strides)
        else:
            layouts.place(stage)
    constants = LazyConstants(layouts.constants)
    return interleave_tied_tables(
        replace(graph, stages=tuple(layouts.stages), constants=constants, labels=layouts.labels)
    )


def step(offset: Index, axis: Var) -> int:
    """Estimate the stride of `offset` along `axis`, even if it is not affine. 0 means that it does not depend on it."""
    if isinstance(offset, int) or axis not in offset.free:
        return 0
    last = max(nominal(axis.extent) - 1, 1)
    moved = {lookup: last for lookup in find(Lookup, offset) if axis in lookup.free}
    distance = substitute(offset, {**moved, axis: last}) - substitute(offset, {axis: 0})
    # The other axes are put in their middles, since an index that is clamped to an edge may not move there.
    middle = {other: nominal(other.extent) // 2 for other in free_in(distance) if isinstance(other, Var)}
    return max(abs(nominal(substitute(distance, middle))) // last, 1)


def _by_step(axes: Sequence[Var], offset: Index) -> list[Var]:
    """Sort axes by falling stride in `offset`. Those on which it does not depend keep their places."""
    steps = {axis: step(offset, axis) for axis in axes}
    moving = iter(sorted(filter(steps.get, axes), key=lambda axis: -steps[axis]))
    return [next(moving) if steps[axis] else axis for axis in axes]


class _Layouts:
    """Lays out the stages in order. `orders` has each tensor's dimensions as they lie in memory, outermost first."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stages: list[Stage] = []
        self.constants: dict[Tensor, Callable[[], Array]] = {}
        self.labels = dict(graph.labels)
        self.inputs = {port.tensor.flat for port in graph.inputs}
        ports = graph.inputs + graph.outputs
        self.orders: dict[Tensor, Sequence[int]] = {port.tensor: range(port.tensor.rank) for port in ports}
        self.orders.update(graph.orders)
        self.states = {carry.update: carry.state for carry in graph.carries}
        self.tables = {load.tensor for stage in graph.stages for load in stage.loads if contains(Lookup, load)}
        self.summed_dimensions = dict(filter(None, map(_summed_dimension, graph.stages)))
        self.numbers = count()

    def place(self, stage: Stage) -> None:
        """Order the stage's loops, choose its output's layout unless that is fixed already, and flatten it."""
        if state := self.states.get(stage.output):
            self.orders[stage.output] = self.orders.get(state, range(state.rank))
        stage = split_axes(stage.rewrite(self.flat_variable))
        is_contraction = stage.family == "contraction" and bool(column_axes(stage))
        if is_contraction:
            stage = self.order_contraction(self.copy_awkward_rows(stage))
            innermost: Sequence[Var] = ()  # the schedule packs the columns' operand
        elif stage.family == "strips":
            stage, innermost = _order_strips(stage), ()
        elif stage.family in ORDERED_FAMILIES or stage.unrolled_axes:
            innermost = stage.axes[-1:]
        else:
            stage = self.order_like_input(stage)
            innermost = (stage.inner_axes if stage.family == "row" else stage.outer_axes)[-1:]
        stored = _stored_axes(stage) if is_contraction else stage.axes
        stage = stage.rewrite(lambda node: self.flat_constant(node, innermost))
        order = self.orders.setdefault(stage.output, _dimensions_along(stage.index, stored))
        store = _flat(Load(stage.output, stage.index), order)
        stage = split_axes(replace(stage, output=store.tensor, index=store.indices))
        if stage.family == "map":
            stage = self.widen_group_values(stage)
        # Winograd's method needs a convolution's height and width as separate axes.
        self.stages.append(stage if find_convolution(stage) else merge_axes(stage))

    def place_both_versions(self, stage: Stage, strides: tuple[Stride, ...]) -> None:
        """Place a stage that may have to stretch an operand. The version that need not decides the layout."""
        start = len(self.stages)
        self.place(stage.substitute(dict.fromkeys(strides, 1)))
        usual = [replace(each, assumed=strides) for each in self.stages[start:]]
        self.place(stage)
        usual[-1] = replace(usual[-1], otherwise=tuple(self.stages[start + len(usual) :]))
        self.stages[start:] = usual

    def flat_variable(self, node: Node) -> Load | None:
        if isinstance(node, Load) and node.tensor.role != "constant":
            return _flat(node, self.orders.get(node.tensor, range(node.tensor.rank)))
        return None

    def flat_constant(self, node: Node, innermost: Sequence[Var]) -> Load | None:
        """Flatten a load of a constant. It keeps its layout, except that the vectorised dimension moves innermost."""
        if not isinstance(node, Load) or node.tensor not in self.graph.constants:
            return None
        value = self.graph.getter(node.tensor)
        array = value()
        along = [not free_in(index).isdisjoint(innermost) for index in node.indices]
        # A table may be a transposed view. All its readers take it by rows, so that it is stored once.
        strides = (0,) * array.ndim if node.tensor in self.tables else array.strides
        order = sorted(range(array.ndim), key=lambda d: (array.shape[d] > 1, along[d], -abs(strides[d])))
        load = _flat(node, order)
        moved = [dimension for dimension in order if array.shape[dimension] > 1]
        name = node.tensor.name if moved == sorted(moved) else f"{node.tensor.name}_{'_'.join(map(str, moved))}"
        tensor = Tensor(name, load.tensor.shape, array.dtype, "constant")
        self.constants[tensor] = lambda: np.transpose(value(), order)  # not copied until it is packed or written
        self.labels[name] = self.labels.get(node.tensor.name, name)
        return Load(tensor, load.indices)

    def order_contraction(self, stage: Stage) -> Stage:
        """Order the loops as batch, M, N. The K axes go in the order in which `a` stores them."""
        a, b = contraction_operands(stage)
        own = column_axes(stage)
        batch = [axis for axis in stage.axes if axis in b.free and axis not in own]
        rows = [axis for axis in stage.axes if axis not in b.free]
        columns = _by_step(own, _offset(b))
        if nominal(columns[-1].extent) < SHORTEST_ROW:  # as after a pixel shuffle; `b` is packed in any order
            columns.sort(key=lambda axis: nominal(axis.extent))
        axes = [*batch, *_by_step(rows, _offset(a)), *columns]
        return reindex(stage, {}, axes, _by_step(stage.inner_axes, _offset(a)))

    def copy_awkward_rows(self, stage: Stage) -> Stage:
        """Copy `a` first if its index has divisions, which every step along K would redo, or if its steps conflict."""
        a, b = contraction_operands(stage)
        if is_affine(_offset(a)) and not _steps_conflict(stage):
            return stage
        wide, a = a.dtype, unconverted(a)  # the copy stays narrow, for the dot-product instructions
        axes = tuple(axis for axis in stage.axes + stage.inner_axes if axis in a.free)
        copy = Tensor(f"v{next(self.numbers)}", extents(axes), a.dtype, "variable")
        store = _flat(Load(copy, axes), range(len(axes)))
        source = rewrite(a, lambda node: self.flat_constant(node, axes[-1:]))
        copying = replace(
            stage, output=store.tensor, axes=axes, index=store.indices, body=source, family="map", where=TRUE
        )
        self.stages.append(merge_axes(copying))
        (reduction,) = stage.reductions
        return stage.substitute({reduction: Reduce("add", reduction.axes, Op("mul", (cast(store, wide), b)))})

    def widen_group_values(self, stage: Stage) -> Stage:
        """Repeat each group's statistics for its channels, so that a vector can span several short groups.

        y[p, g, c] = x[p, g, c] - mean[g]    becomes    means[g, c] = mean[g];  y[p, g, c] = x[p, g, c] - means[g, c]
        """
        if len(stage.axes) < 3 or stage.axes[-1].extent not in SHORT_GROUPS or contains((Guard, Lookup), *stage.parts):
            return stage
        (*_, group, member), copies = stage.axes, {}
        for load in stage.loads:
            axes = (*(axis for axis in stage.axes if axis in load.free), member)
            is_small = nominal(product(extents(axes))) * FEWEST_USES <= nominal(stage.points)
            if group in load.free and member not in load.free and is_small:
                copies[load] = replace(
                    dense_stage(f"v{next(self.numbers)}", axes, load, "map"),
                    origins=stage.origins,
                    region=stage.region,
                    backend=stage.backend,
                )
        widened = stage.substitute({load: copy.output[copy.index] for load, copy in copies.items()})
        if not copies or merge_axes(widened).axes[-1].extent == member.extent:
            return stage
        self.stages += copies.values()
        return widened

    def precedence(self, tensor: Tensor) -> tuple[bool, bool]:
        """Rank inputs of equal size for `order_like_input`.

        An intermediate ranks first, since it was laid out for speed and a model's input was not. A constant ranks last,
        since it can be stored in any order.
        """
        return tensor.role != "constant", tensor not in self.inputs

    def order_like_input(self, stage: Stage) -> Stage:
        """Order the loops as the largest input is stored, and decide whether a reduction is a row or a window."""
        loads = find(Load, *stage.reductions) or stage.loads
        every = list(dict.fromkeys(stage.axes + stage.inner_axes))
        coverage = {load: nominal(product(axis.extent for axis in every if axis in load.free)) for load in loads}
        main = max(loads, key=lambda load: (coverage[load], *self.precedence(load.tensor)), default=None)
        offset = 0 if main is None else _offset(main)
        inner = _by_step(stage.inner_axes, offset)
        axes = _by_step(stage.axes, offset)
        moving = [axis for axis in axes if axis in free_in(offset)]
        if not inner and any(_is_repeated(place, moving) for place in stage.index):
            self.orders.setdefault(stage.output, _dimensions_along(stage.index, moving))
        if not inner and (depth := self.summed_dimensions.get(stage.output)) is not None:
            order = _dimensions_along(stage.index, axes)
            if _conflicts(product(stage.output.shape[d] for d in order[order.index(depth) + 1 :]), stage.output):
                self.orders.setdefault(stage.output, sorted(order, key=lambda dimension: dimension == depth))
        if stage.output in self.orders and not inner:
            axes = _by_step(axes, _flat(Load(stage.output, stage.index), self.orders[stage.output]).indices[0])
        outer = [axis for axis in axes if axis not in inner]
        family: Family
        if not inner:
            family = "map"
        elif not outer or _is_row(inner, outer[-1], offset):
            family = "row"
        else:
            family = "window"
        return replace(reindex(stage, {}, axes, inner), family=family)


def _order_strips(stage: Stage) -> Stage:
    """Order the loops as strips, rows, and the columns of a strip. So all rows use a strip while it is cached."""
    weights = next(load for load in find(Load, *stage.reductions) if load.tensor.role == "constant")
    columns = _by_step(weight_axes(stage), _offset(weights))
    rows = [axis for axis in stage.axes if axis not in columns]
    return reindex(stage, {}, [*columns[:-1], *rows, *columns[-1:]], stage.inner_axes)


def _stored_axes(stage: Stage) -> list[Var]:
    """Order a contraction's axes for storing its output, with the N axes innermost.

    A batch axis that `b` stores between K and N stays just outside N. Attention's values have their heads there.
    """
    offset, columns = _offset(contraction_operands(stage)[1]), column_axes(stage)
    column_step = max(step(offset, axis) for axis in columns)
    depth_step = min(step(offset, axis) for axis in stage.inner_axes)
    others = [axis for axis in stage.axes if axis not in columns]
    between = [axis for axis in others if column_step < step(offset, axis) < depth_step]
    return [axis for axis in others if axis not in between] + between + columns


def _is_repeated(place: Index, moving: Sequence[Var]) -> bool:
    """Whether only some of an output dimension's axes move through the input, as in upsampling."""
    return not free_in(place).isdisjoint(moving) and not free_in(place) <= set(moving)


def _large_operand(stage: Stage) -> Load | None:
    """The first operand of a large matrix product, if that is a variable."""
    if stage.family != "contraction" or len(stage.inner_axes) != 1:
        return None
    a, sides = unconverted(contraction_operands(stage)[0]), (stage.inner_axes, column_axes(stage))
    is_large = all(nominal(product(extents(axes))) >= SHORTEST_SIDE for axes in sides)
    return a if is_large and isinstance(a, Load) and a.tensor.role != "constant" else None


def _summed_dimension(stage: Stage) -> tuple[Tensor, int] | None:
    """The tensor that is a large product's first operand, and its dimension along which the product sums."""
    a = _large_operand(stage)
    if a is None or stage.inner_axes[0] not in a.indices:
        return None
    return a.tensor, a.indices.index(stage.inner_axes[0])


def _steps_conflict(stage: Stage) -> bool:
    a = _large_operand(stage)
    return a is not None and _conflicts(stride(_offset(a), stage.inner_axes[0]), a.tensor)


def _conflicts(distance: Index | None, tensor: Tensor) -> bool:
    return isinstance(distance, int) and distance > 0 and distance * tensor.dtype.itemsize % CONFLICTING_STRIDE == 0


def _is_row(inner: Sequence[Var], across: Var, offset: Index) -> bool:
    """Whether to vectorise along the reduced axes: they are contiguous for long enough, and `across` is not."""
    run = 1
    for axis in reversed(inner):
        if step(offset, axis) != run:
            break
        run *= nominal(axis.extent)
    return run >= SHORTEST_ROW and step(offset, across) != 1


def _offset(operand: Expr) -> Index:
    load = unconverted(operand)
    return flatten(load.indices, load.tensor.shape) if isinstance(load, Load) else 0


def _flat(load: Load, order: Sequence[int]) -> Load:
    tensor = load.tensor
    offset = flatten([load.indices[d] for d in order], [tensor.shape[d] for d in order])
    return Load(tensor.flat, (offset,))


def _dimensions_along(index: Shape, axes: Sequence[Var]) -> list[int]:
    """Sort the output's dimensions by the innermost loop that indexes each. Those with no loop keep their places."""
    innermost_loop: dict[int, int] = {}
    for dimension, place in enumerate(index):
        for loop, axis in enumerate(axes):
            if axis in free_in(place):
                innermost_loop[dimension] = loop
    looped = iter(sorted(innermost_loop, key=innermost_loop.__getitem__))
    return [next(looped) if dimension in innermost_loop else dimension for dimension in range(len(index))]

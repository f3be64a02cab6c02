"""Fusion: a stage with a single reader is computed inside that reader, if no element is then computed twice.

Stages are visited last to first, so a reader has already become part of its own final kernel. Each of the three rules
substitutes the producer's expression for the reader's load of it:

    inline_map            t2[i] = relu(t0[i] + t1[i])
    absorb_as_epilogue    t2[i, j] = relu(reduce_add(a[i, k] * b[k, j] for k) + bias[j])
    absorb_into_row       t2[i, j] = t0[i, j] / reduce_add(t0[i, j] for j)

A row's reductions reuse the output's own variable `j`, so all the passes over the row share their expressions.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from burnish.compiler.graph.axes import split_axes
from burnish.compiler.graph.families import column_axes
from burnish.compiler.graph.simplify import definitions, has_nested_divisions
from burnish.compiler.ir.expr import Expr, Guard, Load, Lookup, Op, Reduce, Tensor
from burnish.compiler.ir.graph import Family, Graph, Stage
from burnish.compiler.ir.index import Shape, Var, extents, is_affine, nominal, product, stride
from burnish.compiler.ir.node import Node, find, free_in, substitute
from burnish.compiler.ir.scalars import TRANSCENDENTALS
from burnish.compiler.ir.stretching import Stride

MAX_DEPTH = 64  # of a fused expression, since passes recurse over it
MAX_NESTED_FUNCTIONS = 6  # such as exp and sin, each of which later becomes an expression up to 50 deep
MAX_STAGES = 96  # fused into one, since each fusion rebuilds the whole expression
FEWEST_FUSED_COLUMNS = 4


@dataclass(eq=False, slots=True)
class _FusedGroup:
    """The original stages `members`, last first, and the one stage that they have been fused into so far."""

    stage: Stage
    row: tuple[Var, ...]  # the axes that its reductions run over, or will once a row's reduction is absorbed
    members: list[Stage] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Use:
    """How a reader uses the output of a producer."""

    load: Load
    is_reduced: bool  # the load is inside a reduction
    is_guarded: bool  # the load is evaluated only under a condition, as in padding
    row: tuple[Var, ...]  # the group's row, or if it has none yet, the axes along which the load is broadcast
    is_per_row: bool  # it loads one statistic for each row, which can be computed outside the loop along the row
    is_once: bool  # fusion would compute no more elements than the producer has


def fuse(graph: Graph) -> Graph:
    movable = definitions(graph)
    for tensor in graph.kept:
        movable.pop(tensor, None)
    statistics = _row_statistics(graph.stages)
    readers: dict[Tensor, set[_FusedGroup]] = defaultdict(set)
    groups = []
    for stage in reversed(graph.stages):
        users = readers[stage.output]
        group = next(iter(users)) if len(users) == 1 and stage.output in movable else None
        if group is None or not _absorb(group, stage, statistics.get(stage.output)):
            group = _FusedGroup(stage, stage.inner_axes)
            groups.append(group)
        group.members.append(stage)
        for tensor in stage.inputs:
            readers[tensor].add(group)
    return graph.with_stages(map(_with_origins, reversed(groups)))


def _with_origins(group: _FusedGroup) -> Stage:
    origins = dict.fromkeys(origin for member in reversed(group.members) for origin in member.origins)
    return replace(group.stage, origins=tuple(origins))


def _row_statistics(stages: Iterable[Stage]) -> dict[Tensor, Shape]:
    """Map each tensor that has one value per row, such as a sum or the mean made from it, to that row's extents."""
    rows: dict[Tensor, Shape] = {}
    for stage in stages:
        if stage.family == "row":
            rows[stage.output] = extents(stage.inner_axes)
        elif stage.family == "map":
            for tensor in stage.inputs:
                if tensor in rows and tensor.size == stage.output.size:
                    rows[stage.output] = rows[tensor]
    return rows


def _absorb(group: _FusedGroup, producer: Stage, row_extents: Shape | None) -> bool:
    """Fuse `producer` into the group if a rule allows it, and return whether one did."""
    use = _find_use(group, producer, row_extents)
    if use is None or producer.sweep is not None:
        return False
    if producer.family == "map":
        fused = inline_map(group.stage, producer, use)
    elif producer.family == "row" and use.is_per_row:
        fused = absorb_into_row(group.stage, producer, use)
    else:
        fused = absorb_as_epilogue(group.stage, producer, use)
    if fused is None:
        return False
    group.stage = fused
    if fused.inner_axes:
        group.row = fused.inner_axes
    elif use.is_per_row and use.is_once:
        group.row = use.row
    return True


def _find_use(group: _FusedGroup, producer: Stage, row_extents: Shape | None) -> _Use | None:
    """Describe the group's only load of the producer's output. Return None if no rule may fuse the two."""
    reader = group.stage
    if (producer.region, producer.backend) != (reader.region, reader.backend):
        return None
    if len(group.members) >= MAX_STAGES or reader.body.depth + producer.body.depth > MAX_DEPTH:
        return None
    if (nested := _nested_functions(producer.body)) and nested + _nested_functions(reader.body) > MAX_NESTED_FUNCTIONS:
        return None
    loads = [load for load in reader.loads if load.tensor is producer.output]
    if len(loads) != 1:
        return None
    (load,) = loads
    if load not in find(Load, reader.body) or find(Lookup, load):
        return None
    is_reduced = any(load in reduction.descendants for reduction in reader.reductions)
    is_guarded = any(load in find(Load, node.value) for node in find(Guard, reader.body))
    broadcast_axes = tuple(axis for axis in reader.axes if axis not in load.free)
    row = group.row or broadcast_axes
    is_per_row = (
        reader.family in ("map", "row")
        and not is_guarded
        and extents(row) == row_extents
        and load.free.isdisjoint(row)
        and set(broadcast_axes) <= set(row)
    )
    loops = list(dict.fromkeys(reader.axes + reader.inner_axes if is_reduced else reader.axes))
    if is_per_row:
        loops = [axis for axis in loops if axis not in row]
    unstretched = {stride.wanted: stride.extent for stride in find(Stride, load)}  # as is usual
    evaluations = product(unstretched.get(n, n) for n in extents(loops)) if reader.sweep is None else reader.points
    is_once = nominal(evaluations) <= nominal(producer.output.size)
    return _Use(load, is_reduced, is_guarded, row, is_per_row, is_once)


def _nested_functions(body: Expr) -> int:
    """The most transcendental functions on any path through an expression."""
    counts: dict[object, int] = {}
    for node in find(Node, body):
        below = max((counts.get(child, 0) for child in node.children), default=0)
        counts[node] = below + 1 if isinstance(node, Op) and node.name in TRANSCENDENTALS else below
    return counts[body]


def inline_map(reader: Stage, producer: Stage, use: _Use) -> Stage | None:
    """Compute an elementwise producer where it is read.

    t1[i] = a[i] + b[i];  t2[i] = relu(t1[i])    becomes    t2[i] = relu(a[i] + b[i])

    A contraction's operands must stay plain loads. A window takes in its padding although it reads each element
    several times, since that costs only a branch.
    """
    element = producer.at(use.load.indices)
    is_contraction_operand = use.is_reduced and reader.family == "contraction"
    is_window_padding = reader.family == "window" and is_padding(element)
    if (use.is_once and not is_contraction_operand) or is_window_padding:
        return _substituted(reader, use.load, element, reader.family)
    return None


def absorb_into_row(reader: Stage, producer: Stage, use: _Use) -> Stage | None:
    """Make a reduction along each row one more pass of the stage that uses it along the same row.

    s[i] = reduce_add(x[i, k] for k);  y[i, j] = x[i, j] / s[i]    becomes
    y[i, j] = x[i, j] / reduce_add(x[i, j] for j)
    """
    if not use.is_once:
        return None
    return _substituted(reader, use.load, _over_axes(producer, use.load, use.row), "row")


def absorb_as_epilogue(reader: Stage, producer: Stage, use: _Use) -> Stage | None:
    """Make a map the epilogue of the reduction that it reads. The result has the reduction's family.

    t[i] = reduce_add(x[i, k] for k);  y[i] = relu(t[i])    becomes    y[i] = relu(reduce_add(x[i, k] for k))
    """
    if reader.family != "map" or use.row:  # it has a reduction or a row already, or it broadcasts the result
        return None
    if use.is_guarded or not use.is_once:
        return None
    fused = _substituted(reader, use.load, producer.at(use.load.indices), producer.family)
    if fused is None or not _stays_affine(fused, producer) or _fragments_columns(fused, producer):
        return None
    return fused


def _substituted(reader: Stage, load: Load, element: Expr, family: Family) -> Stage | None:
    if has_nested_divisions(element):
        return None
    return replace(reader.substitute({load: element}), family=family)


def _over_axes(producer: Stage, load: Load, row: tuple[Var, ...]) -> Expr:
    """Return the producer's element at `load`, with its reduced axes renamed to `row`."""
    reduction = producer.body
    assert isinstance(reduction, Reduce)
    pairs = zip(producer.index + reduction.axes, load.indices + row, strict=True)
    renamed = substitute(reduction.body, {old: new for old, new in pairs if isinstance(old, Var)})
    return Reduce(reduction.operation, row, renamed)


def is_padding(element: Expr) -> bool:
    """Whether `element` is a plain load under any number of guards, as an element of a padded tensor is."""
    while isinstance(element, Guard):
        element = element.value
    return isinstance(element, Load) and not find(Lookup, element)


def _fragments_columns(fused: Stage, producer: Stage) -> bool:
    """Whether fusion cuts a contraction's columns so short that the epilogue would use only a few lanes.

    Interleaving the phases of a transposed convolution with one output channel does. A convolution of stride 1 must
    keep its columns whole, or a pixel shuffle would rule out Winograd's method.
    """
    if producer.family != "contraction":
        return False
    before, after = (max(map(nominal, extents(column_axes(split_axes(each)))), default=1) for each in (producer, fused))
    return after < (before if _slides_by_one(producer) else min(before, FEWEST_FUSED_COLUMNS))


def _slides_by_one(stage: Stage) -> bool:
    indices = (index for load in stage.loads for index in load.indices)
    sliding = (index for index in indices if not free_in(index).isdisjoint(stage.inner_axes))
    return any(stride(index, axis) == 1 for index in sliding for axis in stage.axes)


def _stays_affine(fused: Stage, producer: Stage) -> bool:
    """Whether fusion adds no divisions to the reduction's indices, as an epilogue behind a reshape might."""

    def non_affine_indices(stage: Stage) -> int:
        loads = find(Load, *split_axes(stage).reductions)
        return sum(not is_affine(index) for load in loads for index in load.indices)

    return non_affine_indices(fused) <= non_affine_indices(producer)

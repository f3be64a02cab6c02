"""A kernel's whole schedule: its algorithm, its tiles, its layout, and each stage's own schedule."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from burnish.compiler.graph.alignment import Alignment, alignments
from burnish.compiler.graph.patterns import find_convolution
from burnish.compiler.ir.expr import Load, Tensor
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Quotient, Symbol, extents, maximum, nominal, product
from burnish.compiler.ir.loops import Block, Function, Let, Run
from burnish.compiler.ir.node import Node, contains
from burnish.compiler.ir.program import Kernel, Recipe
from burnish.compiler.ir.scalars import UINT8
from burnish.compiler.schedule import families
from burnish.compiler.schedule.algorithms import strassen, winograd
from burnish.compiler.schedule.algorithms.tiling import Tiles, cut
from burnish.compiler.schedule.contraction import instructions
from burnish.compiler.schedule.contraction.packing import Packing
from burnish.compiler.schedule.decisions import Decider, Decision, Pick, following, part_sizes
from burnish.compiler.schedule.layouts import decide_layout
from burnish.compiler.schedule.sizes import LONG_EXTENT
from burnish.target import Target

TILES_PER_THREAD = 3  # with fewer, the last tile would keep the other threads waiting
EVEN_TILE_COUNTS = (6, 8, 10, 12, 16, 24, 32, 48, 64)  # which the usual numbers of threads divide
TILE_OVERHEAD = 0.05  # what any tile is taken to cost besides its rows, relative to the largest suitable one
MOST_RECOMPUTED = 1.3  # the factor by which the tiles' overlapping halos may increase the first stage's work


@dataclass(frozen=True, slots=True)
class Plan:
    """The stages that will run, after any rewriting by an algorithm or tiling, and a schedule for each."""

    stages: tuple[Stage, ...]
    schedules: tuple[families.Schedule, ...]
    tiles: Tiles | None
    recipes: Mapping[Tensor, Recipe]  # for the constants that the algorithm brings in
    decisions: Mapping[str, Decision]
    source: str = "default"  # where the decisions came from

    @property
    def values(self) -> dict[str, int]:
        return {name: decision.value for name, decision in self.decisions.items()}


@dataclass(frozen=True, slots=True)
class Signature:
    """What a caller must know about one of a kernel's functions."""

    parameters: tuple[Tensor, ...]
    tasks: Index
    scratch_bytes: Index  # for each thread


@dataclass(frozen=True, slots=True)
class Interface:
    """How to call a kernel: its functions run in order, on the kernel's tensors, temporaries or derived constants."""

    signatures: tuple[Signature, ...]
    temporaries: tuple[Tensor, ...]
    # For each derived constant, the kernel's constant that it is made from, and the recipes to apply in order.
    derived: Mapping[Tensor, tuple[Tensor, tuple[Recipe, ...]]]


@dataclass(frozen=True, slots=True)
class Lowered:
    """A kernel in loop IR."""

    functions: tuple[Function, ...]
    temporaries: tuple[Tensor, ...]
    recipes: Mapping[Tensor, Recipe]

    @property
    def interface(self) -> Interface:
        signatures = tuple(Signature(f.parameters, f.task.extent, f.scratch_offsets[-1]) for f in self.functions)
        parameters = [tensor for function in self.functions for tensor in function.parameters]
        derived = {tensor: self._origin(tensor) for tensor in parameters if tensor in self.recipes}
        return Interface(signatures, self.temporaries, derived)

    def _origin(self, constant: Tensor) -> tuple[Tensor, tuple[Recipe, ...]]:
        if constant not in self.recipes:
            return constant, ()
        source, earlier = self._origin(self.recipes[constant].tensor)
        return source, (*earlier, self.recipes[constant])


def default_plan(kernel: Kernel, target: Target) -> Plan:
    return make_plan(kernel, target, following({}))


def make_plan(kernel: Kernel, target: Target, pick: Pick) -> Plan:
    decider = Decider(pick)
    stages, recipes = _decide_algorithm(kernel, target, decider)
    if not (is_transformed := bool(recipes)):
        stages, recipes = instructions.for_target(stages, target)
    if tiles := _decide_tiles(stages, target, decider, is_transformed=is_transformed):
        stages = tiles.stages
        target = replace(target, threads=1)  # each tile runs on one thread
    stages = decide_layout(stages, decider)
    seen: Counter[str] = Counter()
    schedules = []
    for stage in stages:
        seen[stage.family] += 1
        name = stage.family if seen[stage.family] == 1 else f"{stage.family}{seen[stage.family]}"
        schedules.append(families.decide(stage, target, decider.within(name)))
    return Plan(stages, tuple(schedules), tiles, recipes, decider.taken)


def _decide_algorithm(
    kernel: Kernel, target: Target, decider: Decider
) -> tuple[tuple[Stage, ...], Mapping[Tensor, Recipe]]:
    stages = kernel.stages
    if kernel.exact:
        return stages, {}
    if conv := find_convolution(stages[-1]):
        size = decider.among("winograd", winograd.best_tile(conv, target), (0, *winograd.tilings(conv)))
        rewritten, recipes = winograd.rewrite(stages, size) if size else (stages, {})
    else:
        rewritten, recipes = strassen.rewrite(stages[0]) if decider.flag("strassen", False) else (stages, {})
    if recipes:  # all three stages are parts of the product
        rewritten = tuple(replace(each, may_flush=stages[-1].may_flush) for each in rewritten)
    return rewritten, recipes


def algorithms(kernel: Kernel) -> list[tuple[Stage, ...]]:
    """List the stages of each algorithm for the kernel, the direct one first. Winograd's transforms are left out."""
    stages = kernel.stages
    if kernel.exact:
        return [stages]
    if conv := find_convolution(stages[-1]):
        return [stages, *((winograd.products_stage(conv, size),) for size in winograd.tilings(conv))]
    return [stages, strassen.rewrite(stages[0])[0]]


def _decide_tiles(stages: tuple[Stage, ...], target: Target, decider: Decider, *, is_transformed: bool) -> Tiles | None:
    """Decide whether a chain runs tile by tile. The default is to tile the fewest axes that give a suitable tile."""
    ways = alignments(stages) if len(stages) > 1 else {}
    best = _best_tiles(stages, target, is_transformed)
    default = min((axes for axes, rows in best.items() if rows), default=0)
    axes = decider.among("tile_axes", default, (0, *ways))
    if axes == 0:
        return None
    alignment, fewest_tiles = ways[axes], 1
    rows = decider.among("tile_rows", best.get(axes) or 1, _tile_heights(alignment.rows[-1].extent))
    if not isinstance(alignment.rows[-1].extent, int):
        counts = (1, *(count * target.threads for count in (1, 2, 4)))
        fewest_tiles = decider.among("fewest_tiles", 2 * target.threads if target.threads > 1 else 1, counts)
    return cut(alignment, rows, fewest_tiles)


@lru_cache(maxsize=256)  # a search plans one kernel thousands of times
def _best_tiles(stages: tuple[Stage, ...], target: Target, is_transformed: bool) -> dict[int, int]:
    """For each number of axes that may be tiled, the best rows of a tile, or 0. It is empty if none suits."""
    ways = alignments(stages) if len(stages) > 1 else {}
    for room_bytes in _rooms_for_buffers(stages, ways, target, is_transformed=is_transformed):
        best = {axes: _best_rows(way, room_bytes, target, is_finest=axes == max(ways)) for axes, way in ways.items()}
        if any(best.values()):
            return best
    return {}


def _rooms_for_buffers(
    stages: tuple[Stage, ...], ways: Mapping[int, Alignment], target: Target, *, is_transformed: bool
) -> Iterator[int]:
    """Yield the bytes that a tile's buffers may take, the best first. Usually that is what the weights leave of L2.

    Winograd's weights may leave too little, and each tile must then fetch them anew. That pays if the whole
    intermediates are much larger, and if the L3 cache keeps up. Vectors of 64 bytes ask more of it, and so does a free
    image that turns out small, so those get such tiles for small weights only.
    """
    weights = {tensor for stage in stages for tensor in stage.inputs if tensor.role == "constant"}
    weight_bytes = sum(nominal(tensor.size) * tensor.dtype.itemsize for tensor in weights)
    cache_bytes = target.l2_bytes * 3 // 4
    left_bytes = cache_bytes - weight_bytes
    if not is_transformed or left_bytes >= weight_bytes // 4:
        yield left_bytes
    whole_bytes = max((_intermediate_bytes(way, is_finest=axes == max(ways)) for axes, way in ways.items()), default=0)
    is_free = contains(Symbol, stages[-1].points)
    keeps_up = (target.vector_bytes < 64 and not is_free) or weight_bytes <= 2 * cache_bytes
    if is_transformed and keeps_up and whole_bytes >= 2 * max(weight_bytes, target.l2_bytes):
        yield max(cache_bytes, weight_bytes // 4)


def _intermediate_bytes(alignment: Alignment, *, is_finest: bool) -> int:
    """The bytes that pass between a chain's stages if it is not tiled, for a batch of one."""
    rows = nominal(alignment.rows[-1].extent, 1 if _may_be_batch(alignment, is_finest) else LONG_EXTENT)
    return nominal(product(extents(alignment.outer)), unknown=1) * _buffer_bytes(alignment, rows)


def _may_be_batch(alignment: Alignment, is_finest: bool) -> bool:
    """A free number of rows may be a batch of one, if that is a plain outermost axis and others can be shared out."""
    return not (alignment.outer or is_finest or contains(Quotient, alignment.rows[-1].extent))


def _buffer_bytes(alignment: Alignment, rows: int) -> int:
    parts = zip(alignment.row_counts(rows), alignment.links, alignment.stages, strict=False)
    return sum(count * nominal(link.size, LONG_EXTENT) * stage.output.dtype.itemsize for count, link, stage in parts)


def _tile_heights(rows: Index) -> list[int]:
    """The usual sizes, and those that give a number of tiles which threads can share evenly."""
    even = [-(-max(rows, 1) // count) for count in EVEN_TILE_COUNTS] if isinstance(rows, int) else []
    return sorted({*part_sizes(rows), *even})


def _best_rows(alignment: Alignment, room_bytes: int, target: Target, is_finest: bool) -> int:
    """Return a large tile, in rows, whose buffers fit and that leaves tiles for every thread; 0 if none does.

    A smaller one wins if the busiest thread then has less to do: of 7 tiles, one of two threads would get 4.
    """
    first_rows, last_rows = nominal(alignment.rows[0].extent), alignment.rows[-1].extent
    outer_count = nominal(product(extents(alignment.outer)), unknown=1)
    enough_tiles = TILES_PER_THREAD * target.threads
    rows_to_share = nominal(last_rows, unknown=1)
    is_sized_by_run = not isinstance(last_rows, int) and not _may_be_batch(alignment, is_finest)

    def suits(rows: int) -> bool:
        counts = alignment.row_counts(rows)
        fits = _buffer_bytes(alignment, rows) <= room_bytes
        tile_count = outer_count * -(-rows_to_share // rows)
        occupies_threads = target.threads == 1 or is_sized_by_run or tile_count >= enough_tiles
        computed_rows = -(-nominal(last_rows) // rows) * min(counts[0], first_rows)
        return fits and occupies_threads and computed_rows <= MOST_RECOMPUTED * first_rows

    def busiest_work(rows: int) -> float:
        counts = zip(alignment.stages, alignment.rows, alignment.row_counts(rows), strict=True)
        work = sum(nominal(stage.points) * min(count / max(nominal(row.extent), 1), 1) for stage, row, count in counts)
        tiles = -(-outer_count * -(-rows_to_share // rows) // target.threads)
        return tiles * work * (1 + TILE_OVERHEAD * largest / rows)

    suitable = list(filter(suits, _tile_heights(last_rows)))
    largest = max(suitable, default=0)
    return min(suitable, key=busiest_work, default=0) if isinstance(last_rows, int) else largest


def lower(kernel: Kernel, plan: Plan) -> Lowered:
    """Lower a kernel to one function for each stage, or if it is tiled, to one that runs them all for each tile.

    This is a pure function of its arguments.
    """
    functions, recipes = [], dict(plan.recipes)

    def from_packed(node: Node) -> Load | None:
        """Redirect a later stage's load of an algorithm's weights to the packed copy, so they are stored once."""
        if isinstance(node, Load) and node.tensor in plan.recipes:
            for tensor, recipe in recipes.items():
                if isinstance(recipe, Packing) and recipe.tensor is node.tensor:
                    return Load(tensor, (recipe.offset(*node.indices),))
        return None

    for stage, schedule in zip(plan.stages, plan.schedules, strict=True):
        function, packed = families.lower(stage.rewrite(from_packed) if plan.recipes else stage, schedule)
        functions.append(replace(function, flushes=stage.may_flush == "all"))
        recipes |= packed
    between = tuple(stage.output for stage in plan.stages[:-1])
    if plan.tiles is None:
        return Lowered(tuple(functions), between, recipes)
    workspace_bytes = reduce(maximum, (function.scratch_offsets[-1] for function in functions))
    workspace = Tensor("workspace", (workspace_bytes,), UINT8, "scratch")
    known = tuple(symbol for symbol, _ in plan.tiles.symbols)
    body: Block = (
        *(Let(*pair) for pair in plan.tiles.symbols),
        *(Run(function, known, workspace) for function in functions),
    )
    read = (tensor for function in functions for tensor in function.parameters if tensor not in between)
    parameters = tuple(dict.fromkeys((kernel.parameters[0], *read)))
    return Lowered((Function(parameters, (*between, workspace), plan.tiles.task, body),), (), recipes)

"""Gathers stages into kernels, and names them canonically, so that equal work is scheduled and compiled once.

A kernel is one stage, or a short chain whose schedule may run it tile by tile or replace it by another algorithm.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from burnish.compiler.graph.alignment import alignments, is_dense
from burnish.compiler.graph.axes import rename_axes
from burnish.compiler.graph.fusion import is_padding
from burnish.compiler.graph.large_bytes import often_saturates
from burnish.compiler.graph.patterns import find_convolution, suits_pairing, suits_strassen
from burnish.compiler.graph.rounding import rounding_sensitive
from burnish.compiler.graph.subnormals import may_flush
from burnish.compiler.graph.tied_tables import large_tables
from burnish.compiler.ir.expr import Fault, Load, Op, Tensor
from burnish.compiler.ir.graph import ORDERED_FAMILIES, ControlRegion, External, Graph, Stage, enclosing
from burnish.compiler.ir.index import MAX_EXTENT, Index, Symbol, nominal, product, terms
from burnish.compiler.ir.node import Node, find, substitute
from burnish.compiler.ir.program import Call, Kernel, Program
from burnish.compiler.ir.scalars import FLOAT32
from burnish.compiler.ir.stretching import equal_symbols

# These do not depend on the target, so that a model has the same kernels, and finds its records, on any.
LONGEST_CHAIN = 4
SMALLEST_LINK_BYTES = 64 * 1024  # a smaller tensor between two stages stays in the cache without tiling
MOST_CHAIN_WEIGHT_BYTES = 512 * 1024  # every tile reads all of a chain's weights
LARGE_EXTENT = 1024  # at which to compare free sizes, since every level of an image pyramid then divides evenly
MOST_OPERATIONS_IN_PADDING = 6  # as in a LeakyRelu of a sum
MAX_OFFSET = MAX_EXTENT + 2  # no dimension or loop counter has this bound, so none is mistaken for an offset


def extract_kernels(graph: Graph, exact: bool) -> Program:
    """Turn the graph into calls to kernels. `exact` rules out algorithms that round unlike the direct sum."""
    uses = Counter(tensor for stage in graph.stages for tensor in (stage.output, *stage.inputs))
    uses.update(tensor for stage in graph.stages for tensor in _inputs(stage.otherwise) - set(stage.inputs))
    uses.update(tensor.flat for tensor in graph.kept)
    ranks = {symbol: rank for rank, symbol in enumerate(graph.all_symbols)}
    chains: dict[int, tuple[Stage, ...]] = {}  # by the number of their last stage, which is where they run
    open_ends: dict[Tensor, int] = {}  # the outputs from which a chain may go on, with that chain's number
    for number, stage in enumerate(graph.stages):
        chains[number] = (stage,)
        for tensor in stage.inputs:
            if tensor in open_ends and _continues(chains[open_ends[tensor]], stage, exact, ranks):
                chains[number] = (*chains.pop(open_ends[tensor]), stage)
                break
        if uses[stage.output] == 2 and stage.family not in ORDERED_FAMILIES:  # one writer and one reader
            open_ends[stage.output] = number

    candidates = {chain[-1] for chain in chains.values() if not exact and _has_faster_algorithm(chain)}
    pairable = {stage for stage in graph.stages if not exact and stage.backend == "native" and suits_pairing(stage)}
    sensitive = rounding_sensitive(
        graph, {each for each in candidates | pairable if each.reductions[0].dtype == FLOAT32}
    )
    tables = large_tables(graph)
    calls = []
    for chain in chains.values():
        granted = [
            replace(
                stage,
                may_pair=stage in pairable and stage not in sensitive,
                may_pack=stage.family != "contraction" or tables.isdisjoint(find(Tensor, *stage.reductions)),
                may_flush="nothing" if exact else may_flush(stage),
                often_saturates=often_saturates(graph, stage),
            )
            for stage in chain
        ]
        calls += _calls(granted, chain[-1] not in candidates or chain[-1] in sensitive, ranks)
    return Program(graph, tuple(_interleaved(calls, graph.externals)))


def _inputs(stages: Sequence[Stage]) -> set[Tensor]:
    return {tensor for stage in stages for tensor in stage.inputs}


def _calls(chain: Sequence[Stage], exact: bool, ranks: Mapping[Symbol, int]) -> list[Call]:
    """Return the chain's call. If it assumes that nothing is stretched, add calls for the other runs."""
    call = _call(chain, exact, ranks)
    strides = dict.fromkeys(stride for stage in chain for stride in stage.assumed)
    if not strides:
        return [call]
    usual, unusual = (ControlRegion(call.region, count) for count in (product(strides), 1 - product(strides)))
    general = (each for stage in chain for each in (stage.otherwise if stage.assumed else [stage]))
    return [replace(call, region=usual), *(replace(_call([each], True, ranks), region=unusual) for each in general)]


def _interleaved(calls: Sequence[Call], externals: Sequence[External]) -> Iterator[Call | External]:
    """Place each external region as soon as its inputs are written, but never within a loop or a branch."""
    writes_left, waiting = Counter(call.arguments[0] for call in calls), deque(externals)
    # A group is a whole outermost control region, or a single call that is in none.
    for _, group in groupby(calls, key=lambda call: enclosing(call.region)[:1] or id(call)):
        while waiting and not any(writes_left[tensor.flat] for tensor in waiting[0].inputs):
            yield waiting.popleft()
        for call in group:
            writes_left[call.arguments[0]] -= 1
            yield call
    yield from waiting


def _continues(chain: tuple[Stage, ...], stage: Stage, exact: bool, ranks: Mapping[Symbol, int]) -> bool:
    """Whether `stage` should join `chain`. Chains end where the data is smallest, since that goes through memory."""
    link = chain[-1].output
    if {stage.backend, chain[-1].backend} != {"native"}:
        return False
    if stage.region is not chain[-1].region or stage.family in ORDERED_FAMILIES or not is_dense(chain[-1]):
        return False
    if any(each.assumed and not each.otherwise for each in (*chain, stage)):  # it serves a usual version only
        return False
    if not exact and (find_convolution(stage) or find_convolution(chain[-1])):
        return _is_padding_of_convolution(chain, stage)
    if stage.family == "window" and not _is_worth_a_halo(chain, stage):
        return False
    longer = (*chain, stage)
    weights = {tensor for each in longer for tensor in each.inputs if tensor.role == "constant"}
    return (
        len(longer) <= LONGEST_CHAIN
        and _bytes(link) >= SMALLEST_LINK_BYTES
        and nominal(link.size) >= nominal(stage.output.size)
        and sum(map(_bytes, weights)) <= MOST_CHAIN_WEIGHT_BYTES
        and bool(alignments(_call(longer, exact, ranks).kernel.stages))
    )


def _is_worth_a_halo(chain: tuple[Stage, ...], window: Stage) -> bool:
    """Whether the window's input is larger than its output or than the chain's input.

    Otherwise the window had better start the next chain, in which no tile has to compute its halo a second time.
    """
    link_size, output_size = (nominal(stage.output.size, LARGE_EXTENT) for stage in (chain[-1], window))
    input_sizes = (nominal(tensor.size, LARGE_EXTENT) for tensor in chain[0].inputs if tensor.role != "constant")
    return link_size > min(output_size, max(input_sizes, default=0))


def _is_padding_of_convolution(chain: tuple[Stage, ...], stage: Stage) -> bool:
    """A convolution that suits Winograd's method is chained only with its padding, which may hold an activation."""
    convolution = find_convolution(stage)
    if convolution is None or len(chain) != 1 or chain[0].family != "map":
        return False
    # Patches overlap, so the stage will be computed more than once for each pixel, and written out for each of a patch.
    body = chain[0].body
    if not is_padding(body) and (len(convolution.slides) > 1 or len(find(Op, body)) > MOST_OPERATIONS_IN_PADDING):
        return False
    # Winograd's method never stores the padded tensor, so the epilogue must not read it.
    return [load for load in stage.loads if load.tensor is chain[0].output] == [convolution.pixel]


def _bytes(tensor: Tensor) -> int:
    return nominal(tensor.size) * tensor.dtype.itemsize


def _has_faster_algorithm(chain: Sequence[Stage]) -> bool:
    """Whether Winograd's or Strassen's method suits the chain."""
    last = chain[-1]
    return last.backend == "native" and bool(find_convolution(last) or (len(chain) == 1 and suits_strassen(last)))


def _call(chain: Sequence[Stage], exact: bool, ranks: Mapping[Symbol, int]) -> Call:
    """Make a kernel of the chain, with canonical names, and the call that binds them to the model's.

    The output is y, the inputs x1, x2, ..., the temporaries t0, t1, ... and the dimensions d0, d1, ..., in the order
    that `ranks` gives them.
    """
    written = [stage.output for stage in chain]
    inputs = dict.fromkeys(tensor for stage in chain for tensor in stage.inputs if tensor not in written)
    arguments = (written[-1], *inputs)
    offsets: dict[Symbol, Index] = {}
    if len(chain) == 1 and chain[0].family == "map":
        chain = [_without_offsets(chain[0], offsets)]
    equal = equal_symbols(stride for stage in chain for stride in stage.assumed)
    symbols = {equal.get(symbol, symbol) for stage in chain for symbol in stage.symbols if symbol not in offsets}
    given = [*sorted(symbols, key=lambda symbol: (ranks.get(symbol, -1), symbol.order)), *offsets]
    dimensions = {symbol: Symbol(f"d{number}", symbol.low, symbol.high) for number, symbol in enumerate(given)}
    own = tuple(dimensions.values())
    dimensions |= {symbol: dimensions[leader] for symbol, leader in equal.items() if leader in dimensions}

    labels = ["y", *(f"x{n + 1}" for n in range(len(inputs))), *(f"t{n}" for n in range(len(chain) - 1))]
    tensors = {
        old: Tensor(new, substitute(old.shape, dimensions), old.dtype, old.role)
        for old, new in zip((*arguments, *written[:-1]), labels, strict=True)
    }
    faults = find(Fault, *(part for stage in chain for part in stage.parts))
    names: dict[Node, Node] = dict([*tensors.items(), *dimensions.items()])
    names.update((fault, Fault(str(number))) for number, fault in enumerate(faults))
    stages = tuple(
        replace(rename_axes(stage, names), origins=(), region=None, copies=None, assumed=(), otherwise=())
        for stage in chain
    )
    kernel = Kernel(stages, tuple(tensors[tensor] for tensor in arguments), own, exact)
    values = tuple(offsets.get(symbol, symbol) for symbol in given)
    origins = tuple(dict.fromkeys(origin for stage in chain for origin in stage.origins))
    copies = chain[0].copies.flat if len(chain) == 1 and chain[0].copies else None
    return Call(kernel, arguments, values, tuple(fault.message for fault in faults), origins, chain[-1].region, copies)


def _without_offsets(stage: Stage, offsets: dict[Symbol, Index]) -> Stage:
    """Turn a map's constant offset into each tensor into a new symbol, and add its value to `offsets`.

    So all the pieces of a Concat or a Split share one kernel:    y[24 + i] = x[i]    becomes    y[d + i] = x[i]
    """
    shifts: dict[Tensor, Index] = {}

    def shifted(node: Node) -> Load | None:
        if not isinstance(node, Load):
            return None
        (index,) = node.indices
        if node.tensor not in shifts:
            shifts[node.tensor] = 0
            if start := terms(index).get((), 0):
                symbol = Symbol(f"offset{len(offsets)}", -MAX_OFFSET, MAX_OFFSET)
                offsets[symbol] = start
                shifts[node.tensor] = symbol - start
        return Load(node.tensor, (index + shifts[node.tensor],))

    store = shifted(Load(stage.output, stage.index))
    assert store is not None
    return replace(stage.rewrite(shifted), index=store.indices)

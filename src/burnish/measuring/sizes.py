"""Chooses typical values for a model's free dimensions and late symbols, such that its checks pass."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from burnish.compiler.ir.graph import (
    MEMORY_BYTES,
    RUN_NUMBER,
    SESSION_SEED,
    ControlRegion,
    DimensionCheck,
    Graph,
    enclosing,
)
from burnish.compiler.ir.index import MAX_EXTENT, Index, LateSymbol, Symbol, base_symbols, size_at
from burnish.compiler.linking.rows import is_early

Sizes: TypeAlias = Mapping[Symbol, int]

SAMPLE_SIZES = (1, 16, 128, 512)  # at which a free dimension is timed; they are scaled to its range if it is bounded
RUNTIME_VALUES: Sizes = {RUN_NUMBER: 0, SESSION_SEED: 0, MEMORY_BYTES: MEMORY_BYTES.high}
_LARGEST_MENDED = 1 << 24
_MENDING_ROUNDS = 8  # mending one check may break another


def representative_sizes(graph: Graph) -> list[Sizes]:
    """Choose sizes at which to time the kernels, from small to large.

    The first dimension of an input is taken to be a batch, and stays small unless no other dimension is free. A late
    symbol grows as a free dimension does, and `late_sizes` then fits it to the checks.
    """
    leading = {port.tensor.shape[0] for port in graph.inputs if port.tensor.rank > 1}
    varied = [symbol for symbol in graph.symbols if symbol not in leading] or graph.symbols
    samples: list[Sizes] = []
    for size in SAMPLE_SIZES:
        sizes = {symbol: _spread(symbol, size if symbol in varied else 1) for symbol in graph.symbols}
        sizes |= {symbol: _spread(symbol, size) for symbol in graph.late_symbols}
        sizes.update(RUNTIME_VALUES)
        sizes, unmet = _fitted(graph, is_early, sizes, graph.symbols)
        if not unmet:
            samples.append(sizes)
    return samples


def late_sizes(graph: Graph, region: ControlRegion | None, sample: Sizes) -> Sizes:
    """Fit a sample's late symbols to the checks that hold within `region`.

    The symbols of a check that still fails are left out. Each region gets values of its own, since the two
    branches of an If may ask for different ones.
    """
    regions = {None, *enclosing(region)}
    sizes, unmet = _fitted(
        graph, lambda check: check.region in regions and not is_early(check), sample, set(graph.late_symbols)
    )
    unfit = set(base_symbols(*unmet)).difference(RUNTIME_VALUES)
    return {symbol: size for symbol, size in sizes.items() if symbol not in unfit}


def _fitted(
    graph: Graph, applies: Callable[[DimensionCheck], bool], sample: Sizes, movable: Collection[Symbol]
) -> tuple[dict[Symbol, int], list[Index]]:
    """Return sizes near the sample, and the margins of the checks that they still fail.

    If possible no extent of 1 is stretched, since it is the kernels for that usual case that should be timed.
    """
    unstretched = dict.fromkeys(
        DimensionCheck(sign * (stride.extent - stride.wanted), "", stage.region)
        for stage in graph.stages
        for stride in stage.assumed
        for sign in (1, -1)
    )
    for checks in ((*unstretched, *graph.checks), graph.checks):
        sizes = dict(sample)
        _mend([check.margin for check in checks if applies(check)], sizes, movable)
        unmet = [check.margin for check in graph.checks if applies(check) and size_at(check.margin, sizes) < 0]
        if not unmet:
            break
    return sizes, unmet


def _spread(symbol: Symbol, size: int) -> int:
    """Map one of SAMPLE_SIZES into the dimension's range, on a logarithmic scale if that has an upper bound."""
    low = min(max(symbol.low, 1), symbol.high)
    if symbol.high >= MAX_EXTENT or not low:
        return min(size + low - 1 if low > SAMPLE_SIZES[1] else max(size, low), symbol.high)
    return round(low * math.pow(symbol.high / low, math.log(size, SAMPLE_SIZES[-1])))


def _mend(margins: Sequence[Index], sizes: dict[Symbol, int], movable: Collection[Symbol]) -> None:
    """Change the `movable` sizes until no margin is negative. A mask's length may have to be the sum of two others."""
    for _ in range(_MENDING_ROUNDS):
        if not (negative := [margin for margin in margins if size_at(margin, sizes) < 0]):
            return
        for margin in negative:
            for symbol in base_symbols(margin):
                if symbol in movable and (size := _nearest_size(margin, symbol, sizes)) is not None:
                    sizes[symbol] = size
                    break


def _nearest_size(margin: Index, symbol: Symbol, sizes: Sizes) -> int | None:
    """Bisect for the nearest size at which `margin` is not negative: upwards, and for a late symbol then downwards."""
    upwards = range(sizes[symbol], min(symbol.high, _LARGEST_MENDED) + 1)
    downwards = range(sizes[symbol], max(symbol.low, 0) - 1, -1)
    for tried in (upwards, downwards) if isinstance(symbol, LateSymbol) else (upwards,):
        place = bisect_left(tried, True, key=lambda size: size_at(margin, {**sizes, symbol: size}) >= 0)
        if place < len(tried) and size_at(margin, {**sizes, symbol: tried[place]}) >= 0:
            return tried[place]
    return None

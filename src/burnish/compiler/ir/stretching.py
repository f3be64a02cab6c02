"""Broadcasting that only the run decides, because a free dimension may be 1.

Such an operand is read with a stride of 0 or 1:    y[i] = a[i * stride(n)] + b[i]  for i < m

Usually nothing is stretched. So a stage with such strides is compiled twice, and its usual version, in which they are
all 1, has the loops, the chains and the algorithms that it would have had if the extents were known to be equal.
"""

from collections.abc import Iterable
from functools import lru_cache, reduce

from burnish.compiler.ir.index import (
    MAX_EXTENT,
    DerivedSymbol,
    Index,
    Symbol,
    maximum,
    minimum,
    nonnegative,
    size_at,
)
from burnish.compiler.ir.node import find, substitute

SIZES_TRIED = 64  # of a free dimension, in proving that an extent is never stretched


class Stride(DerivedSymbol):
    """1 if `extent` equals `wanted`, and 0 if it is 1 and has to be stretched."""

    extent: Index
    wanted: Index


class BroadcastExtent(DerivedSymbol):
    """The extent to which `members` broadcast, when any of them may be the one that is not 1."""

    members: tuple[Index, ...]


def stride_for(extent: Index, wanted: Index) -> Stride:
    return Stride(f"stride({extent})", 0, 1, 1 - minimum(distance(extent, wanted), 1), extent, wanted)


def distance(a: Index, b: Index) -> Index:
    return maximum(a - b, b - a)


def equal_symbols(strides: Iterable[Stride]) -> dict[Symbol, Symbol]:
    """Where these strides are 1, their extents are equal. Map the symbols among them to one of each equal set."""
    leaders: dict[Symbol, Symbol] = {}
    for stride in strides:
        if isinstance(stride.extent, Symbol) and isinstance(stride.wanted, Symbol):
            old, new = (leaders.setdefault(symbol, symbol) for symbol in (stride.extent, stride.wanted))
            leaders = {symbol: new if leader is old else leader for symbol, leader in leaders.items()}
    return leaders


def members_of(extent: Index) -> set[Index]:
    return set(extent.members) if isinstance(extent, BroadcastExtent) else {extent}


def broadcast_extent(extents: Iterable[Index]) -> Index:
    members = tuple(sorted(set().union(*map(members_of, extents)), key=str))
    formula = reduce(maximum, members) * minimum(reduce(minimum, members), 1)  # 0 and 1 broadcast to 0
    low = int(all(nonnegative(member - 1) for member in members))
    return BroadcastExtent(f"broadcast({', '.join(map(str, members))})", low, MAX_EXTENT, formula, members)


@lru_cache(maxsize=1 << 12)
def may_stretch(extent: Index, wanted: Index) -> bool:
    """Whether `extent` may be 1 while `wanted` is not. `min(n, 512)` and `n`, for example, are only ever 1 together."""
    if extent == wanted or wanted == 1 or nonnegative(extent - 2) or extent == 0:
        return False
    if isinstance(extent, BroadcastExtent):  # it is 1 only if all its members are
        return not members_of(wanted) <= members_of(extent) and all(may_stretch(x, wanted) for x in extent.members)
    symbols = find(Symbol, extent, wanted)
    if len(symbols) != 1 or isinstance(symbols[0], DerivedSymbol):
        return True
    (symbol,) = symbols
    small = range(symbol.low, min(symbol.low + SIZES_TRIED, symbol.high + 1))
    if any(size_at(extent, {symbol: n}) == 1 != size_at(wanted, {symbol: n}) for n in small):
        return True
    large = Symbol(symbol.name, small.stop, symbol.high)
    return small.stop <= symbol.high and not nonnegative(substitute(extent, {symbol: large}) - 2)

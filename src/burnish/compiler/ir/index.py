"""Indices and extents: integers, or polynomials over symbols, loop variables, quotients, minima and maxima.

The form is canonical, so `==` proves equality. There is no remainder: `a % d` is `a - d * (a // d)`, so the indices of
an axis that is split and merged again cancel by ordinary arithmetic.

The prover of bounds (`nonnegative`) is in this file because it and the algebra call each other: `//`, `minimum` and
`maximum` simplify by proving bounds, and a proof does arithmetic on polynomials.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from operator import attrgetter
from typing import Any, TypeAlias

from burnish.compiler.ir.node import Node, cached_property, find, free_in, rewrite, substitute

MAX_EXTENT = 2**40  # of one dimension, and the elements of one tensor
NOMINAL_EXTENT = 128  # what heuristics take an unknown size to be
SHORTEST_NOMINAL = 16  # the least that heuristics take a quotient of an unknown size to be
_LONGEST_TEXT = 1000  # characters; a longer index is abbreviated
_SAMPLES = 4  # points at which the prover looks for a counterexample before it tries a proof


class Symbolic(Node):
    """An index that is not a plain integer."""

    def spell(self) -> str:
        raise NotImplementedError

    @cached_property
    def samples(self) -> tuple[int | None, ...]:
        """The index's value at each of a few sample points, or None where a point is outside some range."""
        return tuple(_sample(self, choice) for choice in range(_SAMPLES))

    @cached_property
    def text(self) -> str:
        """The printed form. A long one is abbreviated, since shared parts could make it exponentially long."""
        text = self.spell()
        return text if len(text) <= _LONGEST_TEXT else f"({text[:40]} ... {zlib.crc32(ascii(text).encode()):08x})"

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Index) -> Index:
        return _sum(self, other, 1)

    def __sub__(self, other: Index) -> Index:
        return _sum(self, other, -1)

    def __rsub__(self, other: Index) -> Index:
        return _sum(other, self, -1)

    def __neg__(self) -> Index:
        return _sum(0, self, -1)

    def __mul__(self, other: Index) -> Index:
        return _product(self, other)

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)

    def __mod__(self, other: Index) -> Index:
        return self - other * (self // other)

    def __rmod__(self, other: Index) -> Index:
        return other - self * (other // self)

    __radd__ = __add__
    __rmul__ = __mul__


class Atom(Symbolic):
    """An index that is neither a sum nor a product. Polynomials are built from atoms."""

    @cached_property
    def order(self) -> tuple[int, str, str]:
        """A sort key that puts an atom after those on which its range depends.

        It includes the symbols' kinds and bounds, because the model chooses some names, and so names alone could tie.
        """
        return self.depth, self.label, " ".join(f"{type(s).__name__}{s.low}:{s.high}" for s in find(Symbol, self))

    @property
    def label(self) -> str:
        return self.text


Index: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Index, ...]
Monomial: TypeAlias = tuple[Atom, ...]  # a product of atoms, sorted
Terms: TypeAlias = dict[Monomial, int]  # a polynomial's coefficients: 2*i*n + 3 is {(i, n): 2, (): 3}
_ONE: Terms = {(): 1}


class Symbol(Atom):
    """A dimension of the model's inputs that is known only at run time. Its bounds are inclusive."""

    name: str
    low: int
    high: int

    def spell(self) -> str:
        return self.name


class LateSymbol(Symbol):
    """A size that becomes known only during the run, such as the number of boxes that a detector keeps.

    It takes the value of `source`, a tensor of one int64, each time that is written. A value beyond the bounds ends the
    run with the message `fault`, so the prover may rely on them. A loop's counter is a late symbol without a source.
    """

    source: Any
    fault: str


class DerivedSymbol(Symbol):
    """A name for `formula`. The passes see only the name, which keeps their indices simple."""

    formula: Index


class Ranged(Atom):
    """An atom about which the algebra knows only that it lies in [0, extent)."""

    extent: Index


class Var(Ranged):
    """A loop variable."""

    name: str

    def spell(self) -> str:
        return self.name

    @property
    def label(self) -> str:
        return f"{self.name}<{self.extent}"

    @cached_property
    def depth(self) -> int:
        return 2 if isinstance(self.extent, int) else 1 + self.extent.depth

    @property
    def free(self) -> frozenset[Node]:
        return frozenset([self])


class Lane(Ranged):
    """The vector (0, 1, ..., extent - 1). Whatever depends on it is a vector too."""

    extent: int

    def spell(self) -> str:
        return f"lane<{self.extent}>"

    @property
    def lanes(self) -> int:
        return self.extent


class Pair(Atom):
    """An atom that is a function of two indices: a quotient, a minimum or a maximum."""

    left: Index
    right: Index

    @property
    def children(self) -> tuple[Any, ...]:
        return self.left, self.right


class Quotient(Pair):
    """Division that rounds down. The divisor is positive wherever the value matters."""

    def spell(self) -> str:
        left, right = (f"({side})" if isinstance(side, Polynomial) else f"{side}" for side in self.children)
        return f"({left} // {right})"

    def rebuild(self, *children: Any) -> Any:
        return _divide(*children)


class Min(Pair):
    def spell(self) -> str:
        return f"min({self.left}, {self.right})"

    def rebuild(self, *children: Any) -> Any:
        return minimum(*children)


class Max(Pair):
    def spell(self) -> str:
        return f"max({self.left}, {self.right})"

    def rebuild(self, *children: Any) -> Any:
        return maximum(*children)


class Polynomial(Symbolic):
    """A sum of monomials with non-zero coefficients, in canonical order. Build one with `from_terms`."""

    terms: tuple[tuple[Monomial, int], ...]

    def spell(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            parts = list(map(repr, monomial))
            if abs(factor) != 1 or not monomial:
                parts.append(str(abs(factor)))
            text += (" - " if factor < 0 else " + ") + "*".join(parts)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    @cached_property
    def children(self) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    def rebuild(self, *children: Any) -> Any:
        new = dict(zip(self.children, children, strict=True))
        total: Terms = {}
        for monomial, factor in self.terms:
            _accumulate(total, reduce(_times, [terms(new[atom]) for atom in monomial]) if monomial else _ONE, factor)
        return from_terms(total)


def terms(value: Index) -> Terms:
    """Return any index as a new dict of coefficients."""
    if isinstance(value, Polynomial):
        return dict(value.terms)
    if isinstance(value, Atom):
        return {(value,): 1}
    assert isinstance(value, int), value
    return {(): value} if value else {}


def from_terms(parts: Terms) -> Index:
    """Return the canonical index with these coefficients: an integer, a lone atom, or a `Polynomial`."""
    kept = [term for term in parts.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=_term_order)
    elif not kept or not kept[0][0]:
        return parts.get((), 0)
    elif len(kept[0][0]) == 1 and kept[0][1] == 1:
        return kept[0][0][0]
    return Polynomial(tuple(kept))


def _term_order(term: tuple[Monomial, int]) -> tuple[bool, list[tuple[int, str, str]]]:
    """A sort key for terms, which puts the constant last."""
    return not term[0], [atom.order for atom in term[0]]


_atom_order = attrgetter("order")


def _accumulate(total: Terms, parts: Terms, factor: int) -> None:
    for monomial, coefficient in parts.items():
        total[monomial] = total.get(monomial, 0) + coefficient * factor


def _plus(left: Terms, right: Terms, factor: int = 1) -> Terms:
    """Return left + right * factor."""
    total = dict(left)
    _accumulate(total, right, factor)
    return total


def _times(left: Terms, right: Terms) -> Terms:
    total: Terms = {}
    for first, a in left.items():
        for second, b in right.items():
            monomial = tuple(sorted(first + second, key=_atom_order)) if first and second else first or second
            total[monomial] = total.get(monomial, 0) + a * b
    return total


def _sum(left: Index, right: Index, sign: int) -> Index:
    if not isinstance(right, (int, Symbolic)):
        return NotImplemented
    return left if right == 0 else from_terms(_plus(terms(left), terms(right), sign))


def _product(left: Index, right: Index) -> Index:
    if not isinstance(right, (int, Symbolic)):
        return NotImplemented
    return left if right == 1 else from_terms(_times(terms(left), terms(right)))


def product(values: Iterable[Index]) -> Index:
    result: Index = 1
    for value in values:
        result = value * result
    return result


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Divide `monomial` by `factors`. Return None if it lacks one of them."""
    for atom in factors:
        if atom not in monomial:
            return None
        place = monomial.index(atom)
        monomial = monomial[:place] + monomial[place + 1 :]
    return monomial


def _split(value: Terms, lead: Monomial, coefficient: int = 1) -> tuple[Terms, Terms]:
    """Return (whole, rest) such that value == whole * coefficient * lead + rest."""
    whole: Terms = {}
    rest: Terms = {}
    for monomial, factor in value.items():
        if factor % coefficient == 0 and (others := _without(monomial, lead)) is not None:
            whole[others] = factor // coefficient
        else:
            rest[monomial] = factor
    return whole, rest


def long_division(value: Index, divisor: Index) -> tuple[Index, Index]:
    """Return (whole, rest) such that value == whole * divisor + rest. `whole` takes the terms that divide evenly.

    long_division(8*i + j, 4)    is    (2*i, j)
    """
    parts, rest = terms(divisor), terms(value)
    lead = max(parts, key=lambda monomial: (len(monomial), [atom.order for atom in monomial]))
    whole: Terms = {}
    while even := _split(rest, lead, parts[lead])[0]:
        whole, rest = _plus(whole, even), _nonzero(_plus(rest, _times(even, parts), -1))
    return from_terms(whole), from_terms(rest)


def _nonzero(parts: Terms) -> Terms:
    return {monomial: factor for monomial, factor in parts.items() if factor}


@lru_cache(maxsize=1 << 14)
def _divide(value: Index, divisor: Index) -> Index:
    """Floor division, simplified: (8*i + j) // 8 is i if 0 <= j < 8."""
    if divisor == 0:
        return 0  # an axis of no elements: the index is never used
    if isinstance(value, int) and isinstance(divisor, int):
        return value // divisor
    whole, rest = long_division(value, divisor)
    if isinstance(divisor, int):
        carry = terms(rest).get((), 0) // divisor
        whole, rest = whole + carry, rest - carry * divisor
    if within(rest, divisor) or rest == 0:
        return whole
    # (g*x + y) // (g*d) is x // d when 0 <= y < g.
    for common in _common_factors(rest, divisor):
        high, low = long_division(rest, common)
        if low == 0 or within(low, common):
            return whole + high // long_division(divisor, common)[0]
    # (a // b + y) // d is (a + y*b) // (b*d).
    for monomial, factor in terms(rest).items():
        if factor == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Quotient):
            return whole + (inner.left + (rest - inner) * inner.right) // (inner.right * divisor)
    return whole + Quotient(rest, divisor)


def _common_factors(value: Index, divisor: Index) -> Iterator[Index]:
    """Yield each factor that `divisor` shares with a term of `value`, other than 1 and `divisor` itself."""
    parts = terms(divisor)
    for monomial, factor in terms(value).items():
        shared: Monomial = ()
        for atom in monomial:
            if all(_without(other, (*shared, atom)) is not None for other in parts) and nonnegative(atom):
                shared = (*shared, atom)
        common = from_terms({shared: math.gcd(factor, *parts.values())})
        if common not in (1, divisor):
            yield common


def ceil_div(value: Index, divisor: Index) -> Index:
    return (value + divisor - 1) // divisor


def minimum(left: Index, right: Index) -> Index:
    return _extreme(Min, -1, left, right)


def maximum(left: Index, right: Index) -> Index:
    return _extreme(Max, 1, left, right)


def _extreme(kind: type[Pair], sign: int, left: Index, right: Index) -> Index:
    """Build a simplified minimum (`sign` is -1) or maximum (`sign` is 1)."""
    for first, second in ((left, right), (right, left)):
        if nonnegative(sign * (first - second)):
            return first
    # max(max(a, b) + c, d) is max(a + c, d) if b + c <= d.
    for first, second in ((left, right), (right, left)):
        for monomial, factor in terms(first).items():
            if factor == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], kind):
                for kept, dropped in (inner.children, reversed(inner.children)):
                    if nonnegative(sign * (second - (first - inner + dropped))):
                        return _extreme(kind, sign, first - inner + kept, second)
    return kind(*sorted((left, right), key=repr))


def clamp(value: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(value, low), high)


def within(value: Index, extent: Index) -> bool:
    """Whether 0 <= value < extent can be proved."""
    return nonnegative(value) and nonnegative(extent - 1 - value)


def nonnegative(value: Index) -> bool:
    """Whether value >= 0 can be proved. False means "unknown", not "negative"."""
    return value >= 0 if isinstance(value, int) else _prove(value)


_PROOF_STEPS = 300  # minima and maxima split cases, so the search needs a limit


@lru_cache(maxsize=1 << 16)
def _prove(claim: Symbolic) -> bool:
    """Try to prove claim >= 0, by eliminating one atom at a time, the outermost first.

    The claim is written as slope * atom + rest. If the slope is not negative, the claim is smallest at the atom's lower
    bound, which replaces the atom; if it is not positive, the upper bound does; and otherwise both must be tried.

        n - 1 - i  for i < n    becomes    n - 1 - (n - 1) = 0
    """
    # Most claims are false, and a counterexample is much quicker to find than a failed proof.
    if any(sample is not None and sample < 0 for sample in claim.samples):
        return False
    steps = iter(range(_PROOF_STEPS))

    def holds(parts: Terms) -> bool:
        parts = _nonzero(parts)
        if not (atoms := {atom for monomial in parts for atom in monomial}):
            return parts.get((), 0) >= 0
        if next(steps, None) is None:
            return False
        atom = max(atoms, key=_atom_order)
        slope, rest = _split(parts, (atom,))
        rising = holds(slope)
        falling = not rising and holds(_plus({}, slope, -1))
        if not falling and not holds_at(atom, slope, rest, low=True):
            return False
        return rising or holds_at(atom, slope, rest, low=False)

    def holds_at(atom: Atom, slope: Terms, rest: Terms, *, low: bool) -> bool:
        """Whether slope * atom + rest >= 0 at the atom's lower bound if `low`, or else at its upper bound."""

        def holds_for(value: Terms) -> bool:
            return holds(_plus(_times(slope, value), rest))

        match atom:
            case Symbol():
                return holds_for(terms(atom.low if low else atom.high))
            case Ranged(extent):
                return holds_for({} if low else _plus(terms(extent), _ONE, -1))
            case Quotient(left, right):
                # a // d lies between (a - d + 1) / d and a / d, so the claim is multiplied by d. The claim is an
                # integer, and so it is enough to show that it exceeds -1.
                value, divisor = terms(left), terms(right)
                bound = _plus(_plus(value, divisor, -1), _ONE) if low else value
                scaled = _plus(_times(slope, bound), _times(_plus(rest, _ONE), divisor))
                return holds(_plus(scaled, _ONE, -1)) or (low and holds(value) and holds(rest))
            case Pair(left, right):
                # Bounding a minimum from below takes both operands, and from above only one. A maximum is the reverse.
                cases = (holds_for(terms(side)) for side in (left, right))
                return all(cases) if isinstance(atom, Min) == low else any(cases)
        raise AssertionError(atom)

    return holds(terms(claim))


def _sample(index: Symbolic, choice: int) -> int | None:
    """Evaluate `index` at sample point number `choice`, or return None if that point is outside some range.

    Point 0 puts every symbol and variable at the low end of its range, point 1 high in it, and the rest in between.
    """

    def value(part: Index) -> int | None:
        return part if isinstance(part, int) else part.samples[choice]

    def pick(name: str, low: int, high: int) -> int | None:
        if high < low:
            return None
        if choice == 0:
            return min(max(low, 1), high)
        if choice == 1:
            return min(high, low + 5039)
        return low + zlib.crc32(f"{choice}{name!a}".encode()) % min(high - low + 1, 10**choice)

    match index:
        case Symbol(name, low, high):
            return pick(name, low, high)
        case Ranged(extent):
            count = value(extent)
            if count is None or count <= 0:
                return None
            return 0 if choice == 0 else pick(index.text, 0, count - 1)
        case Pair(left, right):
            a, b = value(left), value(right)
            if a is None or b is None:
                return None
            if isinstance(index, Quotient):
                return a // b if b > 0 else None
            return min(a, b) if isinstance(index, Min) else max(a, b)
        case Polynomial(parts) if None not in map(value, index.children):
            return sum(factor * math.prod(value(atom) or 0 for atom in monomial) for monomial, factor in parts)
    return None


def stride(value: Index, atom: Atom) -> Index | None:
    """Return the coefficient of `atom` in `value`, or None if `value` is not linear in it."""
    if isinstance(value, int) or not _mentions(value, atom):
        return 0
    slope, rest = _split(terms(value), (atom,))
    is_linear = not any(_mentions(other, atom) for part in (slope, rest) for monomial in part for other in monomial)
    return from_terms(slope) if is_linear else None


def _mentions(value: Symbolic, atom: Atom) -> bool:
    return value.lanes > 1 if isinstance(atom, Lane) else atom in value.free


def is_affine(value: Index) -> bool:
    """Whether `value` is linear in each of its loop variables."""
    return all(isinstance(var, Var) and stride(value, var) is not None for var in free_in(value))


@lru_cache(maxsize=1 << 12)
def nominal(value: Index, unknown: int = NOMINAL_EXTENT) -> int:
    """Return a typical value for heuristics, with each free dimension set to `unknown` and each variable to 0."""

    def guess(node: Node) -> int | None:
        return min(max(unknown, node.low), node.high) if isinstance(node, Symbol) else None

    # If a model divides a length by hundreds, as audio models do, the length is large and the quotient is not tiny.
    derived = {
        part: max(nominal(part.left, unknown) // max(nominal(part.right, unknown), 1), SHORTEST_NOMINAL)
        for part in find(Quotient, value)
        if not part.free and not nonnegative(SHORTEST_NOMINAL * part.right - part.left)
    }
    result = rewrite(value, guess, dict.fromkeys(find(Ranged, value), 0) | derived)
    assert isinstance(result, int)
    return result


def size_at(value: Index, sizes: Mapping[Symbol, int]) -> int:
    """Evaluate `value` at the given sizes of the dimensions. Loop counters, which `sizes` lacks, are at their start."""
    if isinstance(value, int):
        return value

    def size(symbol: Symbol) -> int:
        return size_at(symbol.formula, sizes) if isinstance(symbol, DerivedSymbol) else sizes.get(symbol, symbol.low)

    result = substitute(value, {symbol: size(symbol) for symbol in find(Symbol, value)})
    assert isinstance(result, int)
    return result


def base_symbols(*values: object) -> list[Symbol]:
    """The symbols on which the values depend, with each derived one replaced by those of its formula."""
    found = (base_symbols(s.formula) if isinstance(s, DerivedSymbol) else [s] for s in find(Symbol, *values))
    return list(dict.fromkeys(symbol for symbols in found for symbol in symbols))


def late_symbols(*values: object) -> list[LateSymbol]:
    return [symbol for symbol in base_symbols(*values) if isinstance(symbol, LateSymbol)]


def is_late(*values: object) -> bool:
    """Whether any of the values is known only during the run."""
    return bool(late_symbols(*values))


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major offset of an element."""
    offset: Index = 0
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return offset


def unflatten(offset: Index, shape: Sequence[Index]) -> Shape:
    """The indices of the element at a row-major offset."""
    indices: list[Index] = []
    above: Index = 0
    for axis, extent in enumerate(shape):
        position = offset // product(shape[axis + 1 :])
        indices.append(0 if extent == 1 else position - above * extent)
        above = above if extent == 1 else position
    return tuple(indices)


def extents(axes: Iterable[Var]) -> Shape:
    return tuple(axis.extent for axis in axes)

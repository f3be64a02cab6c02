"""Finds the axes of a scatter along which no two iterations can meet at an element, whatever the data says.

In y[100*i + checked(indices[i, j], 100)] += updates[i, j], each value of `i` has a hundred elements to itself. So
tasks may share out `i`, while each runs through `j` in order. Every element then gets its updates in the same order.
"""

from functools import lru_cache

from burnish.compiler.ir.expr import Lookup
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Ranged, Var, long_division, nonnegative, terms
from burnish.compiler.ir.node import free_in


@lru_cache(maxsize=256)
def independent_axes(stage: Stage) -> dict[Var, Index]:
    """Return those axes, each with its stride in the output."""
    (offset,) = stage.index
    if any(load.tensor is stage.output and load.indices != stage.index for load in stage.loads):
        return {}
    strides: dict[Ranged, Index] = {}
    for monomial, factor in terms(offset).items():
        moving = [atom for atom in monomial if free_in(atom)]
        if not moving:
            continue
        if len(moving) > 1 or not isinstance(moving[0], Var | Lookup):
            return {}
        step: Index = factor
        for atom in monomial:
            step = step if atom is moving[0] else step * atom
        strides[moving[0]] = strides.get(moving[0], 0) + step
    if not all(map(nonnegative, strides.values())):
        return {}
    return {axis: strides[axis] for axis in stage.axes if axis in strides and _is_digit(axis, strides)}


def _is_digit(axis: Var, strides: dict[Ranged, Index]) -> bool:
    """Whether the offset determines the axis's value, as a number does each of its digits.

    It does if the other terms are either multiples of some period that the axis stays within, or so small that
    together they stay below one step of the axis.
    """
    own, others = strides[axis], {atom: step for atom, step in strides.items() if atom is not axis}

    def is_separated(period: Index | None) -> bool:
        span: Index = 0
        for atom, step in others.items():
            if period is None or long_division(step, period)[1] != 0:
                span += step * (atom.extent - 1)
        fits = period is None or nonnegative(period - 1 - own * (axis.extent - 1) - span)
        return fits and nonnegative(own - 1 - span)

    return any(map(is_separated, (None, *others.values())))

"""Evaluates tensor expressions of fixed size with numpy. This is how constants are folded and packed."""

import math
from collections.abc import Mapping, Sequence
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from burnish.compiler.ir.expr import (
    FALSE,
    Cast,
    Const,
    Divisor,
    Expr,
    Guard,
    IndexValue,
    Inside,
    Load,
    Lookup,
    Op,
    Reduce,
    Tensor,
)
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Index, Max, Min, Polynomial, Quotient, Var, is_affine, nominal, stride
from burnish.compiler.ir.node import Node, find, substitute
from burnish.compiler.ir.scalars import OPERATIONS, Array, identity
from burnish.compiler.ir.sweeps import NO_PLACE, Argsort, PrefixScan, Sweep
from burnish.errors import ModelError


def evaluate(expr: Expr | Index, axes: Sequence[Var], data: Mapping[Tensor, Array]) -> Array:
    """Evaluate `expr` at every point of `axes`. An affine load returns a numpy view, with nothing copied."""
    with np.errstate(all="ignore"):
        result = _Evaluator(tuple(axes), data, None).value(expr)
    return np.broadcast_to(result, [nominal(axis.extent) for axis in axes])


def run_stages(stages: Sequence[Stage], data: Mapping[Tensor, Array]) -> Array:
    """Compute the one tensor that `stages` write together."""
    output = stages[0].output
    shape = tuple(map(nominal, output.shape))
    if len(stages) == 1 and stages[0].fills_output:
        return evaluate(stages[0].body, stages[0].axes, data).reshape(shape)
    result = np.empty(shape, output.dtype)
    for stage in stages:
        where = tuple(evaluate(index, stage.axes, data) for index in stage.index)
        result[where] = evaluate(stage.body, stage.axes, data)
    return result


def matrix_factors(node: Expr) -> tuple[Expr, Expr] | None:
    """The two factors, if `node` is a matrix product that float64 can sum. Its terms then never lie in memory."""
    match node:
        case Reduce("add", _, Op("mul", (a, b))) if not a.free <= b.free and not b.free <= a.free:
            are_bytes = all(isinstance(each, Cast) and each.operand.dtype.itemsize == 1 for each in (a, b))
            return (a, b) if node.dtype.kind == "f" or are_bytes else None
    return None


class _Evaluator:
    """Evaluates nodes to arrays that broadcast over `axes`. Under a guard, `mask` marks the points where it holds."""

    def __init__(self, axes: tuple[Var, ...], data: Mapping[Tensor, Array], mask: Array | None) -> None:
        self.axes, self.data, self.mask = axes, data, mask
        self.known: dict[Node, Array] = {}

    def value(self, node: Node | int) -> Array:
        if isinstance(node, int):
            return np.asarray(node, np.int64)
        if node not in self.known:
            self.known[node] = np.asarray(self.compute(node), node.dtype if isinstance(node, Expr) else np.int64)
        return self.known[node]

    def compute(self, node: Node) -> Any:
        match node:
            case Var(extent):
                return np.arange(nominal(extent)).reshape([-1] + [1] * (len(self.axes) - 1 - self.axes.index(node)))
            case Polynomial(terms):
                return sum(factor * math.prod(map(self.value, atoms)) for atoms, factor in terms)
            case Quotient(left, right):
                return self.value(left) // self.value(right)
            case Min(left, right):
                return np.minimum(self.value(left), self.value(right))
            case Max(left, right):
                return np.maximum(self.value(left), self.value(right))
            case Lookup(extent, position, fault):
                found, size = self.value(position), self.value(extent)
                self.refuse((found < -size) | (found >= size), fault.message)
                return np.where(found < 0, found + size, found)
            case Divisor(operand, fault):
                self.refuse(self.value(operand) == 0, fault.message)
                return self.value(operand)
            case Const():
                return node.value
            case IndexValue(index):
                return self.value(index)
            case Inside(index, extent):
                return (self.value(index) >= 0) & (self.value(index) < self.value(extent))
            case Op(name, operands):
                return OPERATIONS[name](*map(self.value, operands))
            case Cast(operand, dtype, keep_bits):
                return self.value(operand).view(dtype) if keep_bits else self.value(operand).astype(dtype)
            case Guard(condition, value, otherwise):
                holds = self.value(condition)
                guarded = _Evaluator(self.axes, self.data, holds if self.mask is None else holds & self.mask)
                return np.where(holds, guarded.value(value), self.value(otherwise))
            case Load():
                return self.load(node)
            case Reduce():
                return self.reduce(node)
            case Sweep():
                return self.sweep(node)
        raise AssertionError(node)

    def refuse(self, wrong: Array, message: str) -> None:
        if np.any(wrong if self.mask is None else wrong & self.mask):
            raise ModelError(message)

    def load(self, load: Load) -> Array:
        array = self.data[load.tensor]
        indices = load.indices
        if array.size == 0:
            return np.zeros((), array.dtype)  # only masked-off points can load from an empty tensor
        if self.mask is not None:
            clipped = (
                np.clip(self.value(index), 0, size - 1) for index, size in zip(indices, array.shape, strict=True)
            )
            return np.asarray(array[tuple(clipped)])
        offset: Index = sum(index * step for index, step in zip(indices, array.strides, strict=True))
        if not is_affine(offset) or find(Lookup, *indices):
            return np.asarray(array[tuple(map(self.value, indices))])
        steps = [nominal(stride(offset, axis) or 0) for axis in self.axes]
        shape = [nominal(axis.extent) if step else 1 for axis, step in zip(self.axes, steps, strict=True)]
        corner: Any = (*(slice(nominal(index), None) for index in indices), ...)
        return as_strided(array[corner], shape, steps, writeable=False)

    def reduce(self, node: Reduce) -> Array:
        outer = tuple(axis for axis in self.axes if axis not in node.axes)
        inner = _Evaluator(outer + node.axes, self.data, None)
        whole = (1,) * len(outer) + tuple(nominal(axis.extent) for axis in node.axes)

        def terms(part: Expr) -> Array:
            values = inner.value(part)
            return np.broadcast_to(values, np.broadcast_shapes(values.shape, whole))

        if factors := matrix_factors(node):
            result = _summed_products(terms(factors[0]), terms(factors[1]), len(outer))
            result = result if node.dtype.kind == "f" else result.astype(np.int64)  # which then wraps around
        else:
            combine = OPERATIONS["max" if node.operation == "larger" else node.operation]
            result = combine.reduce(  # type: ignore[attr-defined]
                terms(node.body),
                axis=tuple(range(len(outer), len(whole))),
                dtype=np.float64 if node.dtype.kind == "f" else node.dtype,
                initial=identity(node.operation, node.dtype),
            )
        return np.expand_dims(result, [place for place, axis in enumerate(self.axes) if axis in node.axes])

    def sweep(self, node: Sweep) -> Array:
        rows = tuple(axis for axis in self.axes if axis is not node.index)
        if isinstance(node, Argsort):
            results = _argsort(node, rows, self.data)
        else:
            assert isinstance(node, PrefixScan)
            terms = evaluate(node.term, (*rows, node.place), self.data)
            results = OPERATIONS[node.operation].accumulate(terms, -1, node.dtype)  # type: ignore[attr-defined]
        return np.moveaxis(results, -1, self.axes.index(node.index)) if node.index in self.axes else results[..., 0]


def _summed_products(a: Array, b: Array, kept: int) -> Array:
    """The sums of a * b over all axes but the first `kept`. einsum uses BLAS only if no axis has to broadcast."""

    def subscripts(shape: Sequence[int]) -> str:
        return "".join(ascii_letters[axis] for axis, extent in enumerate(shape) if extent != 1)

    shape = np.broadcast_shapes(a.shape, b.shape)[:kept]
    equation = f"{subscripts(a.shape)},{subscripts(b.shape)}->{subscripts(shape)}"
    return np.reshape(np.einsum(equation, *(x.squeeze().astype(np.float64) for x in (a, b)), optimize=True), shape)


def _argsort(node: Argsort, rows: tuple[Var, ...], data: Mapping[Tensor, Array]) -> Array:
    """Return the results along a last axis, after those of `rows`."""
    keys, wanted = (evaluate(operand, (*rows, node.place), data) for operand in (node.key, node.wanted))
    results = np.full((*keys.shape[:-1], nominal(node.count)), NO_PLACE)
    for row in np.ndindex(keys.shape[:-1]):
        order = np.argsort(keys[row], kind="stable")
        order = order[wanted[row][order]]
        taken = 0
        while node.conflict is not FALSE and taken < min(len(order), nominal(node.count)):
            known = {**dict(zip(rows, row, strict=True)), node.earlier: int(order[taken])}
            conflicts = evaluate(substitute(node.conflict, known), (node.place,), data)
            taken += 1
            order = np.append(order[:taken], order[taken:][~conflicts[order[taken:]]])
        results[row][: len(order)] = order[: nominal(node.count)]
    return results

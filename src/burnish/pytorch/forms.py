"""Describes the tensors and the sizes that pass between a graph from Dynamo and a library.

A library takes and gives only contiguous tensors. So that a tensor in another layout needs no copy, it passes with its
axes in the order in which they lie in memory: the library sees a channels-last image as [N, H, W, C].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

_FUNCTIONS = dict(SYMPY_INTERP)  # those that PyTorch's formulas call


@dataclass(frozen=True, slots=True)
class TensorForm:
    dtype: torch.dtype
    sizes: tuple[int | str, ...]  # A size that may vary is a formula in Dynamo's symbols.
    order: tuple[int, ...]  # the axes, from the outermost in memory to the innermost
    is_permuted: bool  # whether that differs from their own order

    def to_library(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(self.order) if self.is_permuted else tensor

    def from_library(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(tuple(range(len(self.order))), self.order) if self.is_permuted else tensor


@dataclass(frozen=True, slots=True)
class SizePlace:
    """Where a size is found among a graph's arguments: it is a tensor's axis, or an integer of its own."""

    position: int
    axis: int | None

    def read(self, arguments: Any) -> Any:
        argument = arguments[self.position]
        return argument if self.axis is None else argument.shape[self.axis]


def example_of(node: object) -> Any:
    """The fake tensor or the symbolic number that Dynamo has traced a node with."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_tensor(node: object) -> bool:
    return isinstance(example_of(node), torch.Tensor)


def form_of(example: torch.Tensor) -> TensorForm:
    sizes = tuple(map(_number_or_formula, example.shape))
    order = _memory_order(example, sizes)
    return TensorForm(example.dtype, sizes, order, is_permuted=list(order) != sorted(order))


def _number_or_formula(size: int | torch.SymInt) -> int | str:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else str(size.node.expr)


def _memory_order(example: torch.Tensor, sizes: tuple[int | str, ...]) -> tuple[int, ...]:
    # Comparing symbolic strides would add guards, so their values in this call are compared.
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in example.stride()]
    order = list(range(len(sizes)))
    if None in strides:  # A stride that depends on the data has no value yet.
        return tuple(order)
    # An axis of size 1, or one that is broadcast, has no place in memory, and stays where it is.
    movable = [axis for axis in order if sizes[axis] != 1 and strides[axis] != 0]
    outermost_first = sorted(movable, key=lambda axis: -strides[axis])
    for place, axis in zip(movable, outermost_first, strict=True):
        order[place] = axis
    return tuple(order)


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    """Compute a Python expression that PyTorch has printed for a symbolic size or a guard."""
    return eval(_parse(formula), _FUNCTIONS, values)


@cache
def _parse(formula: str) -> CodeType:
    return compile(formula, "<sizes>", "eval")

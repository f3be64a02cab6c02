"""The values of a graph's constant tensors. Large results of constant folding are computed only when looked up."""

import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from burnish.compiler.ir.evaluate import run_stages
from burnish.compiler.ir.expr import Expr, Fault, Load, Tensor
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Shape, nominal
from burnish.compiler.ir.node import find
from burnish.compiler.ir.scalars import Array

SMALLEST_DEFERRED = 1 << 16  # bytes
LONGEST_DEFERRED_CHAIN = 8  # this bounds the recursion of a look-up, and the work that it may repeat
RECENT_BYTES = 64 << 20


class _DeferredFold(NamedTuple):
    stages: Sequence[Stage]
    chain_length: int  # the number of deferred folds on the longest path to it, itself included


class Constants(Mapping[Tensor, Array]):
    """Maps each constant tensor to its value.

    A model may cast, scale or dequantise every weight. Storing each step would multiply the memory that the weights
    take, although the compiled model needs only one of the steps. So a large fold is stored as its stages, and only
    the most recently used values are kept.
    """

    def __init__(self) -> None:
        self._listed: dict[Tensor, None] = {}
        self._stored: dict[Tensor, Array] = {}
        self._deferred: dict[Tensor, _DeferredFold] = {}
        self._recent: dict[Tensor, Array] = {}  # values of deferred folds, the least recently used first
        self._recent_bytes = 0
        self._lock = threading.Lock()  # several threads may export one compiled model

    def store(self, tensor: Tensor, array: Array) -> None:
        self._listed[tensor] = None
        self._stored[tensor] = array

    def fold(self, tensor: Tensor, stages: Sequence[Stage]) -> None:
        """Define `tensor` as the output of `stages`, which read only constants."""
        if nominal(tensor.size) * tensor.dtype.itemsize >= SMALLEST_DEFERRED:
            sources = [self._deferred[x] for stage in stages for x in stage.inputs if x in self._deferred]
            chain_length = 1 + max((source.chain_length for source in sources), default=0)
            can_fail = any(find(Fault, *stage.parts) for stage in stages)  # errors must be raised while importing
            if chain_length <= LONGEST_DEFERRED_CHAIN and not can_fail:
                self._listed[tensor] = None
                self._deferred[tensor] = _DeferredFold(stages, chain_length)
                return
        self.store(tensor, self._evaluate(stages))

    def unfolded(self, tensor: Tensor, index: Shape) -> Expr:
        """One element in terms of the stored constants, as far as large folds that have no reduction lead back."""
        stages = self._deferred[tensor].stages if tensor in self._deferred else ()
        if len(stages) != 1 or not stages[0].fills_output or stages[0].reductions or stages[0].sweep is not None:
            return tensor[index]
        # The indices go in last, since they may hold loads of their own.
        stage = stages[0].rewrite(
            lambda node: self.unfolded(node.tensor, node.indices) if isinstance(node, Load) else None
        )
        return stage.at(index)

    def restrict_to(self, needed: Container[Tensor]) -> None:
        """Remove the other tensors from the mapping. Deferred folds can still read them."""
        self._listed = {tensor: None for tensor in self._listed if tensor in needed}

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._listed

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, tensor: Tensor) -> Array:
        if tensor not in self._listed:
            raise KeyError(tensor)
        with self._lock:
            return self._value(tensor)

    def _evaluate(self, stages: Sequence[Stage]) -> Array:
        return run_stages(stages, {tensor: self._value(tensor) for stage in stages for tensor in stage.inputs})

    def _value(self, tensor: Tensor) -> Array:
        if tensor in self._stored:
            return self._stored[tensor]
        array = self._recent.pop(tensor, None)
        if array is None:
            array = self._evaluate(self._deferred[tensor].stages)
            self._recent_bytes += array.nbytes
        while self._recent and self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= self._recent.pop(next(iter(self._recent))).nbytes
        self._recent[tensor] = array
        return array

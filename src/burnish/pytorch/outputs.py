"""Makes a graph's outputs from a library's results, with the strides and the aliases that they have in eager mode.

A library's results do not overlap, but the Python code around a graph may count on an output being a view of an input
or of another output. So the library computes each piece of memory once, and the views are taken afterwards. The graph

    y = x.relu()                                      results = library(x)
    return y.t(), y[0], x.view(-1)       becomes      return results[0].as_strided(...), results[0].as_strided(...),
                                                             x.as_strided(...)
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from burnish.errors import ModelError
from burnish.pytorch.forms import TensorForm, evaluate, example_of, form_of, is_tensor


@dataclass(frozen=True, slots=True)
class _Constant:
    value: Any


@dataclass(frozen=True, slots=True)
class _Number:
    formula: str  # in Dynamo's symbols


@dataclass(frozen=True, slots=True)
class _Argument:
    position: int


@dataclass(frozen=True, slots=True)
class _Result:
    position: int
    form: TensorForm


@dataclass(frozen=True, slots=True)
class _View:
    base: _Argument | _Result
    formula: str  # of its sizes, its strides, and its offset from the base


_Source: TypeAlias = _Constant | _Number | _Argument | _Result | _View


class OutputPlan:
    """Finds where each of a graph's outputs comes from. `results` are the nodes that the library must compute."""

    def __init__(self, graph: Graph, returned: Sequence[Any], symbols: Mapping[int, str]) -> None:
        self.results: list[Node] = []
        self._symbols = {name: position for position, name in symbols.items() if name.isidentifier()}
        distinct = list(dict.fromkeys(returned))
        sharers = Counter(_storage(example_of(node)) for node in distinct if is_tensor(node))
        self._sources = [self._source_of(node, graph, sharers) for node in distinct]
        self._picks = [distinct.index(node) for node in returned]  # An output that is listed twice is one object.

    def make(self, arguments: Sequence[Any], results: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        symbols = {name: arguments[position] for name, position in self._symbols.items()}
        made = [_make(source, arguments, results, symbols) for source in self._sources]
        return tuple([made[pick] for pick in self._picks])

    def _source_of(self, node: Any, graph: Graph, sharers: Mapping[int, int]) -> _Source:
        """`sharers` counts the outputs in each storage."""
        if not isinstance(node, Node):
            return _Constant(node)
        example = example_of(node)
        if not isinstance(example, torch.Tensor):
            return _Number(self._formula(example))
        base = _base_of(node)
        if base.op == "placeholder":
            argument = _Argument(graph.find_nodes(op="placeholder").index(base))
            return argument if example is example_of(base) else self._view(example, example_of(base), argument)
        if sharers[_storage(example)] == 1:
            return self._result(node)
        if not torch.ops.aten.is_non_overlapping_and_dense(example_of(base)):
            raise ModelError("it returns several views of a tensor that has gaps")
        return self._view(example, example_of(base), self._result(base))

    def _result(self, node: Node) -> _Result:
        if node not in self.results:
            self.results.append(node)
        return _Result(self.results.index(node), form_of(example_of(node)))

    def _view(self, view: torch.Tensor, base: torch.Tensor, source: _Argument | _Result) -> _View:
        if view.dtype != base.dtype:
            raise ModelError("it returns a view with another element type")
        sizes = ", ".join(map(self._formula, view.shape))
        strides = ", ".join(map(self._formula, view.stride()))
        offset = self._formula(view.storage_offset() - base.storage_offset())
        return _View(source, f"[{sizes}], [{strides}], {offset}")

    def _formula(self, number: Any) -> str:
        if isinstance(number, int | float):
            return repr(number)
        if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            expression = number.node.expr
            if all(str(symbol) in self._symbols for symbol in expression.free_symbols):
                return str(PythonPrinter().doprint(expression))
        raise ModelError(f"it returns {number!r}, which is no tensor and does not follow from the sizes")


def _make(
    source: _Source, arguments: Sequence[Any], results: Sequence[torch.Tensor], symbols: Mapping[str, int]
) -> Any:
    match source:
        case _Result(position, form):
            return form.from_library(results[position])
        case _Argument(position):
            return arguments[position]
        case _Constant(value):
            return value
        case _Number(formula):
            return evaluate(formula, symbols)
        case _View(base, formula):
            tensor = _make(base, arguments, results, symbols)
            if tensor.requires_grad:  # No view that the graph takes records gradients, or it would run in PyTorch.
                tensor = tensor.detach()
            sizes, strides, offset = evaluate(formula, symbols)
            return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def _base_of(node: Node) -> Node:
    """Follow a tensor back through views, to the argument or the operation that its memory comes from.

    The storage alone would not tell: arguments that share one in this call need not do so in the next.
    """
    storage = _storage(example_of(node))

    def shares_it(other: Node) -> bool:
        tensors = [each for each in pytree.tree_leaves(example_of(other)) if isinstance(each, torch.Tensor)]
        return storage in map(_storage, tensors)

    base = node
    while sources := list(filter(shares_it, node.all_input_nodes)):
        node = sources[0]  # A view is of its first operand, as in `a.view_as(b)`.
        if is_tensor(node):  # and not a tuple of them, as from `chunk`
            base = node
    return base


def _storage(example: torch.Tensor) -> int:
    return int(example.untyped_storage()._cdata)

"""Reads a graph from Dynamo: whether a library can stand in for it, and what its arguments and outputs are."""

import copy
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from burnish.errors import ModelError
from burnish.pytorch.fast_paths import SPELLED_OUT
from burnish.pytorch.forms import SizePlace, TensorForm, example_of, form_of, is_tensor
from burnish.pytorch.outputs import OutputPlan
from burnish.pytorch.tensors import TYPE_CODES


class Capture:
    """It must be made during Dynamo's call of the back end, while the nodes have their example values.

    An argument is known by its position. The tensors that the graph itself holds, `held`, count as the last arguments.
    """

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        graph = copy.deepcopy(module.graph)
        self.held = _make_attributes_arguments(module, graph)
        (returned,) = graph.output_node().args
        assert isinstance(returned, tuple | list)
        _check_supported(graph, [*example_inputs, *self.held], returned)

        self.used: list[int] = []
        self.tensors: dict[int, TensorForm] = {}
        self.weights: list[int] = []  # the tensors that can be frozen
        self.floats: list[int] = []  # Dynamo wraps a float that may vary in a tensor.
        self.symbols: dict[int, str] = {}  # the integers that may vary, as formulas in Dynamo's symbols
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            self._add_argument(position, node, is_held=position >= len(example_inputs))
        self.varying_sizes = self._find_varying_sizes()

        self.outputs = OutputPlan(graph, returned, self.symbols)
        self.results = [form_of(example_of(node)) for node in self.outputs.results]
        self.final_grad_mode = _remove_grad_switches(graph)
        self.computation = _returning(module, graph, self.outputs.results)

    def _add_argument(self, position: int, node: Node, is_held: bool) -> None:
        example = example_of(node)
        if node.users:
            self.used.append(position)
        if isinstance(example, torch.SymInt):
            self.symbols[position] = str(example.node.expr)
        if not isinstance(example, torch.Tensor):
            return
        form = self.tensors[position] = form_of(example)
        belongs_to_module = is_held or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        if belongs_to_module and all(isinstance(size, int) and size > 0 for size in form.sizes):
            self.weights.append(position)
        if node.users and not is_held and not node.meta["grapharg"].is_tensor:
            self.floats.append(position)

    def _find_varying_sizes(self) -> dict[str, SizePlace]:
        """Where each formula is first found. A tensor's axis is preferred, since the library needs no input for it."""
        places: dict[str, SizePlace] = {}
        for position in self.used:
            if position in self.tensors:
                for axis, size in enumerate(self.tensors[position].sizes):
                    if isinstance(size, str):
                        places.setdefault(size, SizePlace(position, axis))
        for position in self.used:
            if position in self.symbols:
                places.setdefault(self.symbols[position], SizePlace(position, None))
        return places


def mutation_error() -> ModelError:
    return ModelError("it changes an input, a parameter or a buffer in place", fix="call `.eval()` if it is training")


def _make_attributes_arguments(module: GraphModule, graph: Graph) -> list[torch.Tensor]:
    """Dynamo makes weights attributes of the graph if Inductor's freezing is on. They must be watched all the same."""
    held: list[torch.Tensor] = []
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    attributes = [node for node in graph.find_nodes(op="get_attr") if is_tensor(node)]
    for node in attributes:
        with graph.inserting_before(first_operation):
            argument = graph.placeholder(f"held_{len(held)}")
        node.replace_all_uses_with(argument, propagate_meta=True)
        held.append(attrgetter(str(node.target))(module))
    for node in attributes:
        graph.erase_node(node)
    return held


def _check_supported(graph: Graph, inputs: Sequence[Any], returned: Sequence[Any]) -> None:
    placeholders = graph.find_nodes(op="placeholder")
    computed = [example_of(node) for node in returned if is_tensor(node) and node.op != "placeholder"]
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    if in_forward_mode or any(map(_records_gradients, computed)):
        fix = "for inference, call it under `torch.no_grad()` or `torch.inference_mode()`"
        raise ModelError("it needs gradients", fix=fix)
    if torch.is_autocast_enabled("cpu"):
        raise ModelError("autocast is on", fix="leave it off, and give torch.compile `options={'precision': 'bf16'}`")
    for value in [*inputs, *computed]:
        if isinstance(value, torch.Tensor):
            _check_array(value)
    for value, node in zip(inputs, placeholders, strict=True):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(value)
        if not is_plain and not isinstance(value, int | torch.SymInt):
            raise ModelError(f"its argument {node.name} is a {type(value).__name__}, and not a plain tensor")
    if _writes_to_arguments(placeholders, inputs):
        raise mutation_error()
    if any("as_strided" in str(node.target) for node in graph.nodes if node.op.startswith("call")):
        raise ModelError("it uses as_strided, which depends on how tensors lie in memory")


def _records_gradients(example: torch.Tensor) -> bool:
    """A view of a parameter has `requires_grad` even under `no_grad`, but then it has no history."""
    return bool(example.requires_grad and not (example._is_view() and example.grad_fn is None))


def _writes_to_arguments(placeholders: Sequence[Node], inputs: Sequence[Any]) -> bool:
    """Go by the fake tensors' counts of writes. The export finds the writes that this misses, but takes longer."""
    tensors = [(example_of(node), value) for node, value in zip(placeholders, inputs, strict=True) if is_tensor(node)]
    sharers = Counter(value.untyped_storage()._cdata for _, value in tensors)
    for example, value in tensors:
        storage = value.untyped_storage()
        # Pointing a fake tensor at a storage that is not all its own may have counted as a write.
        owns_storage = sharers[storage._cdata] == 1 and value.nbytes == storage.nbytes()
        writes_before = 0 if owns_storage else 1
        if not example.is_inference() and example._version > writes_before:
            return True
    return False


def _check_array(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu":
        raise ModelError(f"it has a tensor on {tensor.device}, and burnish makes code for the CPU")
    if tensor.dtype not in TYPE_CODES or tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise ModelError(f"it has a tensor that is not a plain array of real numbers ({tensor.dtype})")


def _remove_grad_switches(graph: Graph) -> bool | None:
    """Return the grad mode that the graph left behind, or None if it never set one."""
    mode = None
    for node in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        mode = bool(node.args[0])
        graph.erase_node(node)
    return mode


def _returning(module: GraphModule, graph: Graph, results: list[Node]) -> GraphModule:
    """Turn the graph into the one to export, which returns `results` and takes no fast path."""
    graph.output_node().args = (tuple(results),)
    for node in graph.nodes:
        node.meta = {}
        node.target = SPELLED_OUT.get(node.target, node.target)
    return GraphModule(module, graph)

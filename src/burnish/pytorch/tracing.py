"""Exports a graph from Dynamo to ONNX, and notes what the export assumed of its sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from burnish.errors import ModelError
from burnish.pytorch.capture import Capture, mutation_error
from burnish.pytorch.exporter import dimension_limits, export, serialize
from burnish.pytorch.tensors import TYPE_CODES
from burnish.pytorch.translation import Translation

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")  # how the names of ONNX's random operators start


class _Float:
    """Stands for the tensor in which Dynamo has wrapped a float, so that the export sees a constant."""

    def __init__(self, value: float) -> None:
        self._value = value

    def item(self) -> float:
        return self._value


class _Traced(torch.nn.Module):  # type: ignore[misc]
    """The graph as the library sees it: with each tensor's axes in the order of memory, and no redundant argument."""

    def __init__(self, capture: Capture, floats: Mapping[int, float], count: int) -> None:
        super().__init__()
        self.capture, self.floats, self.count = capture, floats, count
        tensors = [position for position in capture.used if position in capture.tensors and position not in floats]
        integers = [place.position for place in capture.varying_sizes.values() if place.axis is None]
        self.positions = tensors + integers  # of its inputs, among the graph's `count` arguments

    def forward(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        capture = self.capture
        arguments: list[Any] = [None] * self.count
        for position, value in zip(self.positions, inputs, strict=True):
            form = capture.tensors.get(position)
            arguments[position] = form.from_library(value) if form else value
        sizes = {formula: place.read(arguments) for formula, place in capture.varying_sizes.items()}
        for position in capture.used:
            if position in self.floats:
                arguments[position] = _Float(self.floats[position])
            elif position in capture.symbols:
                arguments[position] = sizes[capture.symbols[position]]
            else:
                for size, formula in zip(arguments[position].shape, capture.tensors[position].sizes, strict=True):
                    if isinstance(formula, str):
                        torch._check(size == sizes[formula])  # Sizes that Dynamo knows to be equal get one name.
        results = capture.computation(*arguments)
        return tuple(form.to_library(result) for result, form in zip(results, capture.results, strict=True))


def export_graph(capture: Capture, arguments: Sequence[Any], floats: Mapping[int, float]) -> Translation:
    """`floats` are the arguments to take for constants, by their positions."""
    traced = _Traced(capture, floats, len(arguments))
    examples = tuple(_example(capture, position, arguments[position]) for position in traced.positions)
    free = tuple(_free_sizes(capture, position) for position in traced.positions)
    program = export(traced, examples, dynamic_shapes=(free,) if capture.varying_sizes else None)
    _check_export(program, capture)

    # The exporter's own constants come first among the placeholders.
    placeholders = program.exported_program.graph.find_nodes(op="placeholder")
    nodes = dict(zip(traced.positions, placeholders[len(placeholders) - len(examples) :], strict=True))
    names = {value.name for value in program.model.graph.inputs}
    inputs = {position: node.name for position, node in nodes.items() if node.name in names}
    guard = _guard(capture, {position: node.meta["val"] for position, node in nodes.items()})
    limits = dimension_limits(program)
    return Translation(serialize(program).SerializeToString(), inputs, limits, guard)


def _example(capture: Capture, position: int, argument: Any) -> Any:
    if position not in capture.tensors:
        return argument
    form = capture.tensors[position]
    with torch.inference_mode(False):  # The values are never read, so the memory is never touched.
        return torch.empty([argument.shape[axis] for axis in form.order], dtype=form.dtype)


def _free_sizes(capture: Capture, position: int) -> Any:
    """An argument's entry in `dynamic_shapes`."""
    free = torch.export.Dim.AUTO
    if position not in capture.tensors:
        return free
    form = capture.tensors[position]
    return {place: free for place, axis in enumerate(form.order) if isinstance(form.sizes[axis], str)}


def _check_export(program: Any, capture: Capture) -> None:
    graph = program.model.graph
    if program.exported_program.graph_signature.user_inputs_to_mutate:
        raise mutation_error()
    if any(node.op_type.startswith(_RANDOM) for node in graph.all_nodes()):
        raise ModelError("it draws random numbers", fix="call `.eval()` if it is training")
    exported = [(value.dtype, len(value.shape)) for value in graph.outputs]
    expected = [(TYPE_CODES[form.dtype], len(form.sizes)) for form in capture.results]
    if exported != expected:
        raise ModelError("its export has outputs of other types")


def _guard(capture: Capture, inputs: Mapping[int, Any]) -> str:
    """What the export has assumed of the varying sizes, as a Python expression. `inputs` are those that it traced."""
    sizes = []
    for place in capture.varying_sizes.values():
        value = inputs[place.position]
        if place.axis is not None:
            value = value.shape[capture.tensors[place.position].order.index(place.axis)]
        sizes.append(value)
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    if not symbolic:
        return " and ".join(f"L['t{number}'] == {size}" for number, size in enumerate(sizes)) or "True"
    return symbolic[0].node.shape_env.produce_guards_expression(sizes, ignore_static=False) or "True"

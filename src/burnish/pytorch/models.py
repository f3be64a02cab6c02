"""Converts a module, an exported program or a .pt2 file to ONNX, for `burnish.compile` and the commands."""

import importlib
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from onnx.external_data_helper import set_external_data
from onnxscript import ir
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils import _pytree as pytree

from burnish.compiler.frontend.reader import ModelFile, ModelSource, read_model
from burnish.compiler.frontend.wire import SMALLEST_LIFTED
from burnish.errors import ModelError, OptionError
from burnish.pytorch.exporter import dimension_limits, export, quietly, serialize, summary_of
from burnish.pytorch.tensors import with_weights


def convert_model(model: Any, example_inputs: object, dynamic_shapes: object, copy_weights: bool) -> ModelFile:
    if isinstance(model, torch.nn.Module):
        program = _export_module(model, example_inputs, dynamic_shapes)
    else:
        program = export(model if isinstance(model, torch.export.ExportedProgram) else _load(model))
    signature = program.exported_program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        cause = f"the model changes its own {changed[0]!r} as it runs, and a library keeps no state"
        raise ModelError(cause, fix="export it after `.eval()`, or make the state an input and an output")
    if not program.model.graph.outputs:
        raise ModelError("the model returns no tensor")
    # PyTorch reports a lower bound of 2 for any free dimension, but traces code that is meant for 0 and 1 as well.
    limits = {name: (low if low > 2 else 0, high) for name, (low, high) in dimension_limits(program).items()}
    _name_outputs(program)
    weights = _take_weights(program.model.graph)
    if copy_weights:
        weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
    return with_weights(serialize(program), weights, limits)


def save_onnx(source: ModelSource, folder: Path) -> Path:
    """Write a converted model in `folder`, with its larger weights as external data."""
    file = read_model(source)
    proto = deepcopy(file.proto)
    with open(folder / "weights", "wb") as weights:
        for tensor in proto.graph.initializer:
            if (data := file.lifted.get(tensor.raw_data)) is None:
                continue
            if data.nbytes < SMALLEST_LIFTED:  # onnxruntime infers shapes only from data that is inside the model
                tensor.raw_data = data.tobytes()
                continue
            set_external_data(tensor, "weights", weights.tell(), data.nbytes)
            tensor.ClearField("raw_data")
            weights.write(data.data)
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    return path


def _load(path: "str | os.PathLike[str]") -> torch.export.ExportedProgram:
    try:
        with open(path, "rb") as file, quietly():
            _import_container_types(file)
            return torch.export.load(file)
    except OSError as error:
        raise ModelError(error.strerror or str(error), where=f"cannot read {path}", fix="check the path") from error
    except Exception as error:  # A damaged archive fails in many ways.
        fix = "write it with `torch.export.save`, and install any package whose classes the model takes or returns"
        raise ModelError(summary_of(error), where=f"PyTorch cannot load {path}", fix=fix) from error


def _import_container_types(file: BinaryIO) -> None:
    """PyTorch can load a program that returns, say, a ModelOutput only once that class's module has registered it."""
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if re.search(r"/models/[^/]+\.json$", name):
                for module in set(re.findall(rb'\\"type\\": \\"([\w.]+)\.\w+\\"', archive.read(name))):
                    with suppress(ModuleNotFoundError):
                        importlib.import_module(module.decode())
    file.seek(0)


def _export_module(module: torch.nn.Module, example_inputs: object, dynamic_shapes: object) -> Any:
    if example_inputs is None:
        fix = "give `example_inputs`: a tuple of its arguments, or a dict of them by name"
        raise OptionError("a torch.nn.Module is compiled by tracing a call", fix=fix)
    _check_plain(dict([*module.named_parameters(), *module.named_buffers()]))
    inputs = dict(example_inputs) if isinstance(example_inputs, Mapping) else example_inputs
    inputs = pytree.tree_map_only(np.ndarray, torch.tensor, inputs)
    if isinstance(inputs, dict):
        args, kwargs = (), inputs
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    # The tracer would take a tensor that is given twice, such as a mask and token types of zeros, for one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` has wrapped
    with _evaluating(module):
        return export(module, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, names_axes=dynamic_shapes is not None)


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Like `module.eval()`, but each submodule gets its own mode back."""
    modes = {each: each.training for each in module.modules()}
    try:
        for each in modes:
            each.training = False
        yield
    finally:
        for each, training in modes.items():
            each.training = training


def _name_outputs(program: Any) -> None:
    """Name each output by its place in what the model returns: `output`, `output.1`, `logits`, `hidden_states.0`."""
    exported, graph = program.exported_program, program.model.graph
    returned = [spec.arg for spec in exported.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    places, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(returned, exported.call_spec.out_spec))
    names = [_output_name(path) for path, leaf in places if not isinstance(leaf, ConstantArgument)]
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    taken = {value.name for value in graph.inputs}
    for position, (name, value) in enumerate(zip(names, list(graph.outputs), strict=True)):
        while name in taken:
            name = f"output.{name}"
        taken.add(name)
        for other in inner:
            if other.name == name:
                other.name = f"inner/{name}"
        port = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[port]))
        graph.outputs[position] = port


def _output_name(path: tuple[Any, ...]) -> str:
    keys = [pytree.keystr((key,)).strip("[].'") for key in path]
    return ".".join(keys if keys and not keys[0].isdigit() else ["output", *keys])


def _take_weights(graph: Any) -> dict[str, torch.Tensor]:
    """Remove the initializers that are PyTorch's tensors from the graph, and return those that it uses."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        tensor = getattr(value.const_value, "raw", None)
        if isinstance(tensor, torch.Tensor):
            del graph.initializers[name]
            if value.uses():
                weights[name] = tensor
    _check_plain(weights)
    return weights


def _check_plain(weights: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in weights.items():
        if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            fix = "load the weights first" if tensor.is_meta else "replace it by a plain, dense tensor"
            raise ModelError("it does not hold its own values", where=f"tensor {name!r}", fix=fix)

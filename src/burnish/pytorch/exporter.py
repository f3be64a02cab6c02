"""Calls PyTorch's ONNX exporter, and reads what it has made."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from onnx import ModelProto
from onnxscript import ir
from torch.onnx._internal.exporter import _core, _registration

from burnish.compiler.ir.index import MAX_EXTENT
from burnish.errors import ModelError
from burnish.pytorch.corrections import CORRECTIONS, refuse_ignored_arguments

OPSET = 20  # the first with Gelu. Later ones have nothing that compiles to better code.


def summary_of(error: BaseException) -> str:
    """The first sentence of the innermost cause. PyTorch wraps it in pages of advice on how to report it."""
    while error.__cause__ and isinstance(error, torch.onnx.OnnxExporterError):
        error = error.__cause__
    sentence = re.split(r"\n|\.\s", str(error).strip())[0]
    return f"{type(error).__name__}: {sentence}"


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the exporter's remarks on its own deprecations, and on packages that the model does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _recurrent_layers_as_loops() -> Iterator[None]:
    """PyTorch finds the shapes of an LSTM or a GRU by unrolling it, which is slow, and fixes the sequence's length."""
    from torch.export import _patches

    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        yield


@cache
def _core_exporter() -> Any:
    registry = _registration.ONNXRegistry.from_torchlib(OPSET)
    for target, translation in CORRECTIONS.items():
        registry.register_op(target, translation)
    return partial(_core.export, registry=registry)


def export(model: Any, args: tuple[Any, ...] = (), *, names_axes: bool = False, **how: Any) -> Any:
    """Return the exporter's ONNXProgram. Its optimiser is off: it copies weights, and the importer folds anyway.

    `torch.onnx.export` spends a second on its table of operators at each call, and a model may have many graphs. So
    it is called only for what it adds to its core: the user's names in `dynamic_shapes`.
    """
    how |= {"opset_version": OPSET, "optimize": False, "verbose": False}
    try:
        with quietly(), torch.inference_mode(False), torch.no_grad(), _recurrent_layers_as_loops():
            if names_axes:
                program = torch.onnx.export(model, args, dynamo=True, custom_translation_table=CORRECTIONS, **how)
            else:
                program = _core_exporter()(model, args, **how)
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        cause = summary_of(error)
        fix = "return only tensors; with transformers, give `use_cache=False`" if "not a known type" in cause else ""
        raise ModelError(cause, where="PyTorch cannot export it", fix=fix) from error
    refuse_ignored_arguments(program.exported_program)
    return program


def dimension_limits(program: Any) -> dict[str, tuple[int, int]]:
    """The range that the export holds for, of each free dimension of the inputs, by its name in ONNX."""
    traced = {node.name: node.meta["val"] for node in program.exported_program.graph.find_nodes(op="placeholder")}
    limits = {}
    for value in program.model.graph.inputs:
        for dim, size in zip(value.shape, getattr(traced[value.name], "shape", ()), strict=False):
            if isinstance(size, torch.SymInt) and not isinstance(dim, int):
                bounds = size.node.shape_env.bound_sympy(size.node.expr)
                limits[dim.value] = int(max(bounds.lower, 0)), int(min(bounds.upper, MAX_EXTENT))
    return limits


def serialize(program: Any) -> ModelProto:
    """The ONNX model, without the stack traces and the other notes that the exporter attaches to every node."""
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    proto: ModelProto = ir.to_proto(program.model)
    del proto.graph.value_info[:]
    return proto

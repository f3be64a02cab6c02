"""Mends or refuses the few operators that PyTorch's exporter is known to translate wrongly, without a word."""

import math
from collections.abc import Callable

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import nn as translations
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from onnxscript.onnx_types import TensorType

from burnish.errors import ModelError

aten = torch.ops.aten


def attention(
    query: TFloat,
    key: TFloat,
    value: TFloat,
    attn_mask: TensorType | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TFloat:
    """A query that may attend to nothing, as a padding token's, gives zeros. The exporter gives NaNs or a mean."""
    rest = dropout_p, is_causal, scale, enable_gqa
    if attn_mask is None:
        return translations.aten_scaled_dot_product_attention(query, key, value, None, *rest)
    zero, hidden = (op.Constant(value=ir.tensor(each, dtype=query.dtype)) for each in (0.0, -math.inf))
    bias = op.Where(attn_mask, zero, hidden) if attn_mask.dtype == ir.DataType.BOOL else op.CastLike(attn_mask, query)
    bias.dtype = query.dtype
    result = translations.aten_scaled_dot_product_attention(query, key, value, bias, *rest)
    return op.Where(op.Equal(op.ReduceMax(bias, [-1]), hidden), zero, result)


def log_sigmoid(self: TFloat) -> TFloat:
    """The exporter's log(sigmoid(x)) is minus infinity for a large negative x."""
    return op.Neg(op.Softplus(op.Neg(self)))


CORRECTIONS = {aten.scaled_dot_product_attention.default: attention, aten.log_sigmoid.default: log_sigmoid}

# The exporter ignores these arguments: each one's position and name, and the test of a value that matters.
_IGNORED: dict[object, tuple[int, str, Callable[[object], bool]]] = {
    aten.avg_pool2d.default: (6, "divisor_override", lambda value: value is not None),
    aten.avg_pool3d.default: (6, "divisor_override", lambda value: value is not None),
    aten.scatter_reduce.two: (4, "reduce", lambda value: value == "mean"),
}


def refuse_ignored_arguments(program: torch.export.ExportedProgram) -> None:
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if node.target in _IGNORED:
                position, name, matters = _IGNORED[node.target]
                if matters(value := node.args[position] if position < len(node.args) else node.kwargs.get(name)):
                    raise ModelError(f"PyTorch's exporter would ignore {name}={value!r} in {node.target}")

"""Hands PyTorch's tensors to the compiler where they lie. They stay out of the ONNX model, whose limit is 2 GB."""

import ctypes
from collections.abc import Mapping

import numpy as np
import torch
from onnx import ModelProto, TensorProto

from burnish.compiler.frontend.reader import ModelFile
from burnish.compiler.ir.scalars import Array
from burnish.errors import ModelError
from burnish.runtime.signature import DTYPE_CODES

TYPE_CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}


def bytes_of(tensor: torch.Tensor) -> Array:
    """A read-only view of a tensor's elements in row-major order; of a copy if they do not lie so, on the CPU.

    `Tensor.numpy` would count as a write to the tensor, and would forbid resizing it from then on.
    """
    dense = tensor.detach().cpu().resolve_neg().contiguous()
    memory = (ctypes.c_uint8 * dense.nbytes).from_address(dense.const_data_ptr())
    memory.owner = dense.untyped_storage()
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def with_weights(
    proto: ModelProto, weights: Mapping[str, torch.Tensor], limits: Mapping[str, tuple[int, int]]
) -> ModelFile:
    """Add initializers to `proto`, which has placeholders for their data, as if it had been read from a file."""
    lifted = {}
    for name, tensor in weights.items():
        if tensor.dtype not in TYPE_CODES:
            raise ModelError(f"the element type {tensor.dtype} is not supported", where=f"tensor {name!r}")
        placeholder = f"data of PyTorch's tensor {name}".encode()
        lifted[placeholder] = bytes_of(tensor)
        proto.graph.initializer.append(
            TensorProto(name=name, data_type=TYPE_CODES[tensor.dtype], dims=tensor.shape, raw_data=placeholder)
        )
    return ModelFile(proto, None, lifted=lifted, limits=limits)

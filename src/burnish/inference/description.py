"""Describes a model's inputs, outputs and metadata with the same classes as onnxruntime."""

from collections.abc import Collection
from dataclasses import dataclass

from burnish.inference.cache.summary import Declaration
from burnish.options import Dims
from burnish.runtime.signature import TensorInfo

# Other types have the same name in ONNX as in numpy.
_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True, slots=True)
class NodeArg:
    """An input or output. A free dimension is its name or None, and an unknown rank shows as no dimensions."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def describe_value(declared: Declaration, dims: Dims) -> NodeArg:
    fixed = {name: size for name, size in dims.items() if not isinstance(size, tuple)}
    shape = [fixed.get(extent, extent) if isinstance(extent, str) else extent for extent in declared.shape or ()]
    return NodeArg(declared.name, tensor_type(declared.dtype), shape)


def refine_output(declared: NodeArg, compiled: TensorInfo, dim_names: Collection[str]) -> NodeArg:
    """Combine an output's declaration with what the compiler inferred.

    The type, the rank and the fixed sizes come from the compiler. A free dimension keeps its declared name. If it has
    none, it gets the name of the input dimension that it equals, if there is one among `dim_names`.
    """
    stated = declared.shape if len(declared.shape) == len(compiled.shape) else [None] * len(compiled.shape)

    def merged(found: int | str, given: int | str | None) -> int | str | None:
        if isinstance(found, str) and isinstance(given, str):
            return given
        return found if isinstance(found, int) or found in dim_names else given

    return NodeArg(declared.name, tensor_type(compiled.dtype.name), list(map(merged, compiled.shape, stated)))


def tensor_type(dtype: str) -> str:
    return f"tensor({_ONNX_NAMES.get(dtype, dtype)})"

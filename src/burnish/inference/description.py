"""What a session says about its model, in onnxruntime's terms."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from burnish.runtime.signature import TensorInfo

_NO_VERSION = 2**63 - 1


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


def read_metadata(proto: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=proto.producer_name,
        graph_name=proto.graph.name,
        graph_description=proto.graph.doc_string,
        domain=proto.domain,
        description=proto.doc_string,
        version=proto.model_version if proto.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
    )


def describe_value(value: ValueInfoProto, dims: Mapping[str, int]) -> NodeArg:
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dims.get(dim.dim_param, dim.dim_param or None)
        for dim in value.type.tensor_type.shape.dim
    ]
    return NodeArg(value.name, _type_name(value.type.tensor_type.elem_type), shape)


def refine_output(declared: NodeArg, compiled: TensorInfo, dim_names: Collection[str]) -> NodeArg:
    """The compiler knows the type, rank and fixed sizes better than the file, whose names for the rest are kept."""
    stated = declared.shape if len(declared.shape) == len(compiled.shape) else [None] * len(compiled.shape)

    def merged(found: int | str, given: int | str | None) -> int | str | None:
        if isinstance(found, str) and isinstance(given, str):
            return given
        return found if isinstance(found, int) or found in dim_names else given

    code = helper.np_dtype_to_tensor_dtype(compiled.dtype)
    return NodeArg(declared.name, _type_name(code), list(map(merged, compiled.shape, stated)))


def _type_name(code: int) -> str:
    return f"tensor({TensorProto.DataType.Name(code if code in TensorProto.DataType.values() else 0).lower()})"

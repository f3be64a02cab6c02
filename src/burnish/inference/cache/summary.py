"""A model's declared inputs, outputs and metadata, as plain data. Caching these saves parsing the model."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from burnish.errors import ModelError
from burnish.inference.encoding import EncodedOutput, Encoding
from burnish.runtime.signature import dtype_of_code

if TYPE_CHECKING:
    from onnx import NodeProto, ValueInfoProto

    from burnish.compiler.frontend.reader import ModelFile

_FIRST_IR_WITH_DEFAULTS = 4  # before it every initializer had to be listed as an input, and none could be fed
_NO_VERSION = 2**63 - 1  # as onnxruntime reports it


@dataclass(frozen=True, slots=True)
class Declaration:
    """An input or output, as the file states it."""

    name: str
    dtype: str  # numpy's name, or "undefined"
    shape: list[int | str | None] | None
    optional: bool = False  # An initializer supplies its default.
    unused: bool = False  # It is an input that nothing reads.


@dataclass(frozen=True, slots=True)
class Summary:
    """It describes the model that is compiled. If that was rewritten, `encoding` leads back to the original."""

    inputs: list[Declaration]
    outputs: list[Declaration]
    metadata: dict[str, Any]
    data_files: list[str]  # where its external tensors are, relative to the model
    encoding: Encoding | None

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def decode(content: bytes) -> "Summary":
        fields = json.loads(content)
        sides = {side: [Declaration(**entry) for entry in fields[side]] for side in ("inputs", "outputs")}
        if encoding := fields["encoding"]:
            outputs = [EncodedOutput(**entry) for entry in encoding["outputs"]]
            fields["encoding"] = Encoding(**encoding | {"outputs": outputs})
        return Summary(**fields | sides)


def summarize(file: "ModelFile", encoding: Encoding | None) -> Summary:
    from burnish.compiler.frontend.reader import element_type

    proto, graph = file.proto, file.proto.graph
    initialized = {tensor.name for tensor in graph.initializer}
    read = names_read(graph.node) | {value.name for value in graph.output}
    inputs = []
    for value in graph.input:
        where = f"input {value.name!r}"
        optional = value.name in initialized
        code = value.type.tensor_type.elem_type
        if optional and (proto.ir_version < _FIRST_IR_WITH_DEFAULTS or dtype_of_code(code) is None):
            continue
        if not value.type.HasField("tensor_type"):
            raise ModelError("only tensors are supported, not sequences, maps or optionals", where=where)
        unused = value.name not in read
        inputs.append(Declaration(value.name, element_type(code, where).name, _shape(value), optional, unused))
    outputs = []
    for value in graph.output:
        dtype = dtype_of_code(value.type.tensor_type.elem_type)
        outputs.append(Declaration(value.name, "undefined" if dtype is None else dtype.name, _shape(value)))
    metadata = {
        "producer_name": proto.producer_name,
        "graph_name": graph.name,
        "graph_description": graph.doc_string,
        "domain": proto.domain,
        "description": proto.doc_string,
        "version": proto.model_version if proto.HasField("model_version") else _NO_VERSION,
        "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
    }
    return Summary(inputs, outputs, metadata, sorted(file.data_files), encoding)


def names_read(nodes: Iterable["NodeProto"]) -> set[str]:
    """The names of the tensors that these nodes read, or that anything in their subgraphs does."""
    from burnish.compiler.frontend.structure import subgraphs

    names: set[str] = set()
    for node in nodes:
        names.update(node.input)
        for graph in subgraphs(node):
            names.update(names_read(graph.node), (value.name for value in graph.output))
    return names


def _shape(value: "ValueInfoProto") -> list[int | str | None] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    shape: list[int | str | None] = []
    for dim in value.type.tensor_type.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            shape.append(dim.dim_param or None)
    return shape

"""A library's description of itself, stored as JSON in a section. docs/architecture.md describes the format."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from burnish.errors import LibraryError
from burnish.runtime.signature import TensorInfo, dtype_named
from burnish.target.description import full_name

FORMAT_VERSION = 3
MANIFEST_SECTION = ".burnish.manifest"
SOURCES_SECTION = ".burnish.sources"
DATA_SECTION = ".burnish.data"
CONSTANTS_SECTION = ".lrodata"  # Linkers put it apart from code and data, which must lie within 2 GB together.
CONSTANTS_ALIGNMENT = 4096


@dataclass(frozen=True, slots=True)
class ConstantInfo:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class KernelInfo:
    name: str
    family: str
    schedule: dict[str, int]
    source: str  # where the schedule came from, such as "database" or "default"
    calls: int
    nodes: list[str]  # the ONNX nodes that its first call computes
    backend: str = "native"


@dataclass(frozen=True, slots=True)
class ModuleInfo:
    kind: str
    functions: list[str]
    constants: list[str]
    imports: list[int]  # positions in `Manifest.modules`, all lower than its own
    data: list[int] | None = None  # its data's start and end, from the data section's first 4096-byte boundary
    libraries: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class NodeInfo:
    name: str
    op_type: str
    backend: str
    region: int | None
    pattern: str
    declined: dict[str, str]  # for each back end of higher priority, why it did not take the node


@dataclass(frozen=True, slots=True)
class VariantInfo:
    """The model's code for one instruction set."""

    name: str
    features: list[str]
    kernels: list[str]  # it may share some with the variants after it


@dataclass(frozen=True, slots=True)
class Manifest:
    compiler: str
    name: str
    target: str
    architecture: str
    triple: str
    features: list[str]  # those that every variant needs
    threads: int | None
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    dims: dict[str, list[int]]
    kernels: list[KernelInfo]
    constants: list[ConstantInfo]
    modules: list[ModuleInfo]  # the root is the last
    nodes: list[NodeInfo]  # none if `native` was the only back end
    variants: list[VariantInfo]  # the best first
    # For a free dimension, the sizes from which on the model takes another branch.
    thresholds: dict[str, list[int]] = field(default_factory=dict)

    @property
    def format(self) -> int:
        """A library keeps to format 2 if that can describe it, so that earlier versions of burnish can load it."""
        return FORMAT_VERSION if len(self.variants) > 1 or self.thresholds else 2

    @property
    def weight_bytes(self) -> int:
        return max((entry.offset + entry.bytes for entry in self.constants), default=0)

    def encode(self) -> bytes:
        fields = {"format": self.format, **asdict(self)}
        if self.format == 2:
            del fields["variants"], fields["thresholds"]
        return json.dumps(fields, default=str).encode()

    @staticmethod
    def decode(content: bytes, where: str) -> "Manifest":
        def typed(entry: dict[str, Any]) -> dict[str, Any]:
            return entry | {"dtype": dtype_named(entry["dtype"]), "shape": tuple(entry["shape"])}

        try:
            fields = json.loads(content)
            version = fields.pop("format")
            if version > FORMAT_VERSION:
                cause = f"it has format {version}, and this version of burnish reads up to {FORMAT_VERSION}"
                raise LibraryError(cause, where=where, fix="upgrade burnish")
            if "modules" not in fields:
                fields = _upgraded(fields)
            kernels = [entry["name"] for entry in fields["kernels"]]
            name, features = full_name(fields["target"], fields["features"]), fields["features"]
            only = {"name": name, "features": features, "kernels": kernels}
            fields["variants"] = [VariantInfo(**entry) for entry in fields.get("variants", [only])]
            for side in ("inputs", "outputs"):
                fields[side] = [TensorInfo(**typed(entry)) for entry in fields[side]]
            fields["constants"] = [ConstantInfo(**typed(entry)) for entry in fields["constants"]]
            for name, kind in (("kernels", KernelInfo), ("modules", ModuleInfo), ("nodes", NodeInfo)):
                fields[name] = [kind(**entry) for entry in fields[name]]
            return Manifest(**fields)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LibraryError("its manifest is damaged", where=where, fix="copy or compile it again") from error


def _upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that format 1 lacks. Its libraries all have one native module, and are for glibc."""
    functions = [entry["name"] for entry in fields["kernels"]]
    constants = [entry["name"] for entry in fields["constants"]]
    root = {"kind": "native", "functions": functions, "constants": constants, "imports": []}
    return {"triple": f"{fields['architecture']}-unknown-linux-gnu", "modules": [root], "nodes": []} | fields

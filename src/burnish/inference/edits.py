"""Changes to a model's list of inputs, for the feeds that onnxruntime runs although the declarations rule them out."""

from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True, slots=True)
class Edits:
    """Each is listed in the order of the model's inputs, so that equal edits share their libraries."""

    overridden: tuple[str, ...] = ()  # initializers that become inputs
    dropped: tuple[str, ...] = ()  # inputs that nothing reads
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()  # new declarations; None is a free dimension of its own

    def apply(self, proto: "ModelProto") -> "ModelProto":
        if self == UNEDITED:
            return proto
        proto = deepcopy(proto)
        graph = proto.graph
        for entries, names in ((graph.initializer, self.overridden), (graph.input, self.dropped)):
            for position in reversed(range(len(entries))):
                if entries[position].name in names:
                    del entries[position]
        shapes = dict(self.shapes)
        for value in graph.input:
            if value.name in shapes:
                declared = value.type.tensor_type.shape
                declared.Clear()
                declared.SetInParent()  # Otherwise a scalar would have no shape at all.
                for size in shapes[value.name]:
                    declared.dim.add(dim_value=size)
        return proto


UNEDITED = Edits()

"""A graph from Dynamo as an ONNX model. The weights are inputs like any other, so it serves whatever their values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from burnish.pytorch.forms import evaluate


@dataclass(frozen=True, slots=True)
class Translation:
    model: bytes
    inputs: Mapping[int, str]  # the names of the model's inputs, by their positions among the graph's arguments
    limits: Mapping[str, tuple[int, int]]  # of its free dimensions
    guard: str  # what the export assumed of the graph's varying sizes, beyond what Dynamo checks

    def holds_for(self, sizes: Sequence[int]) -> bool:
        # PyTorch's guards call the sizes L["t0"], L["t1"] and so on.
        return bool(evaluate(self.guard, {"L": {f"t{number}": size for number, size in enumerate(sizes)}}))

    def encode(self) -> bytes:
        header = json.dumps([list(self.inputs.items()), self.limits, self.guard])
        return header.encode() + b"\n" + self.model

    @classmethod
    def decode(cls, data: bytes) -> Self:
        header, _, model = data.partition(b"\n")
        inputs, limits, guard = json.loads(header)
        return cls(model, dict(inputs), {name: (low, high) for name, (low, high) in limits.items()}, guard)

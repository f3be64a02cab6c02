"""Converts between the strings, maps and lists that a caller sees and the plain tensors that a library takes.

`rewriting.py` changes the model to match. This half needs no onnx, so that it works on a cache hit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from burnish.errors import RunError


@dataclass(frozen=True, slots=True)
class EncodedOutput:
    """One of the original model's outputs, and the outputs of the rewritten model that make it up."""

    name: str
    kind: Literal["tensor", "maps", "sequence"]
    tensors: list[str]
    of_strings: bool = False  # The elements are positions in the table of strings.
    keys: list[Any] = field(default_factory=list)  # of the maps, one for each column

    def decode(self, arrays: Mapping[str, NDArray[Any]], strings: NDArray[np.object_]) -> Any:
        parts = [arrays[name] for name in self.tensors]
        if self.of_strings:
            parts = [strings[part.reshape(-1)].reshape(part.shape) for part in parts]
        if self.kind == "maps":
            return self._zip(parts[0])
        return parts if self.kind == "sequence" else parts[0]

    def _zip(self, scores: NDArray[Any]) -> list[dict[Any, float]]:
        """Make a dict of each row. As in onnxruntime, the keys are sorted, and of equal ones the last counts."""
        if scores.ndim not in (1, 2) or scores.shape[-1] != len(self.keys):
            cause = f"ZipMap has {len(self.keys)} labels, but its scores have the shape {list(scores.shape)}"
            raise RunError(cause, where=f"output {self.name!r}", fix="export the model without ZipMap")
        columns = {key: column for column, key in enumerate(self.keys)}
        keys = sorted(columns)
        rows = np.atleast_2d(scores)[:, [columns[key] for key in keys]].tolist()
        return [dict(zip(keys, row, strict=True)) for row in rows]


@dataclass(frozen=True, slots=True)
class Encoding:
    """In the rewritten model, a string is its position in `strings`, as an int64."""

    strings: list[str]  # every distinct string in the model
    string_inputs: list[str]
    outputs: list[EncodedOutput]  # all of them, in the graph's order


class StringTable:
    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = np.array(strings, object)
        self._positions = {text: position for position, text in enumerate(strings)}

    def encode(self, arrays: Mapping[str, NDArray[Any]]) -> tuple[dict[str, NDArray[Any]], NDArray[np.object_]]:
        """Replace each object by the position of its `str`, and return the table that decodes this run's outputs.

        Strings that the model does not know are appended to that table, so they equal only themselves.
        """
        unknown: dict[str, int] = {}

        def position(text: str) -> int:
            known = self._positions.get(text)
            return unknown.setdefault(text, len(self.strings) + len(unknown)) if known is None else known

        encoded = {
            name: np.array([position(str(item)) for item in array.flat], np.int64).reshape(array.shape)
            for name, array in arrays.items()
        }
        return encoded, np.concatenate([self.strings, np.array([*unknown], object)]) if unknown else self.strings

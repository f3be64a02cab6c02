"""Recognises a decoder's inputs and outputs by the names that exporters give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.errors import ModelError
from burnish.runtime.signature import TensorInfo

TOKEN_AXIS = -2  # of a cache
_PAST = re.compile(r"(past_key_values|past)(.*)")
_PRESENT = re.compile(r"(?:present_key_values|present)(.*)")
_HELPERS = ("attention_mask", "position_ids", "cache_position", "token_type_ids", "use_cache_branch")
_FIX = "export it for text generation with a key/value cache, as onnxruntime-genai's builder or optimum does"


@dataclass(frozen=True, slots=True)
class DecoderPorts:
    """The positions of the ports."""

    ids: int
    helpers: dict[str, int]  # the other inputs that follow from the tokens, by name
    logits: int
    caches: list[tuple[int, int]]  # each as (input, output)

    @staticmethod
    def find(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> "DecoderPorts":
        given = {info.name: position for position, info in enumerate(inputs)}
        made = {info.name: position for position, info in enumerate(outputs)}
        if "input_ids" not in given or "logits" not in made:
            lacking = "input 'input_ids'" if "input_ids" not in given else "output 'logits'"
            raise ModelError(f"the model is no decoder: it has no {lacking}", fix=_FIX)
        ids, logits = given.pop("input_ids"), made["logits"]
        helpers = {name: given.pop(name) for name in _HELPERS if name in given}
        presents = {match[1]: position for name, position in made.items() if (match := _PRESENT.fullmatch(name))}
        caches = []
        for name, position in given.items():
            if not (match := _PAST.fullmatch(name)):
                raise ModelError(f"the model is no plain decoder: it also needs the input {name!r}", fix=_FIX)
            if match[2] not in presents or len(inputs[position].shape) < 3:
                raise ModelError(f"the model has no cache output that matches its input {name!r}", fix=_FIX)
            caches.append((position, presents[match[2]]))
        if not caches:
            raise ModelError("the model is no decoder with a cache: it has no inputs 'past_key_values...'", fix=_FIX)
        if len(inputs[ids].shape) != 2 or len(outputs[logits].shape) not in (2, 3):
            raise ModelError("the model is no decoder: its 'input_ids' or 'logits' has the wrong rank", fix=_FIX)
        return DecoderPorts(ids, helpers, logits, caches)

    def token_inputs(
        self,
        inputs: Sequence[TensorInfo],
        tokens: Sequence[int],
        before: int,
        *,
        shortest_mask: int = 0,
        is_probe: bool = False,
    ) -> dict[int, NDArray[Any]]:
        """All inputs but the caches, for a run that appends `tokens` to a sequence of length `before`.

        Zeros pad the mask to `shortest_mask`. A probe only has its shapes looked at, so its mask takes no memory.
        """
        arrays, after = {self.ids: np.array([tokens], inputs[self.ids].dtype)}, before + len(tokens)
        for name, position in self.helpers.items():
            info = inputs[position]
            values: NDArray[Any]
            if name == "attention_mask" and is_probe:
                values = np.broadcast_to(np.ones((), info.dtype), after)
            elif name == "attention_mask":
                values = np.zeros(max(after, shortest_mask), info.dtype)
                values[:after] = 1
            elif name == "use_cache_branch":
                values = np.array([before > 0], info.dtype)
            elif name == "token_type_ids":
                values = np.zeros(len(tokens), info.dtype)
            else:
                values = np.arange(before, after, dtype=info.dtype)
            arrays[position] = values.reshape((1,) * (len(info.shape) - 1) + (-1,) * bool(info.shape))
        return arrays


def cache_shape(past: TensorInfo, present: TensorInfo) -> list[int]:
    """A cache's shape, with 1 for each free size. The input may leave a size free that the output fixes."""
    pairs = zip(past.shape, present.shape, strict=False)
    return [next((size for size in pair if isinstance(size, int)), 1) for pair in pairs]


def with_tokens(shape: Sequence[int], rows: int) -> list[int]:
    """The same cache's shape, if it has room for so many tokens."""
    return [*shape[:TOKEN_AXIS], rows, shape[-1]]


def is_window(past: TensorInfo, present: TensorInfo) -> bool:
    """Whether a cache keeps its length, as a sliding window does, and one that TensorScatter writes."""
    return past.shape[TOKEN_AXIS] == present.shape[TOKEN_AXIS]

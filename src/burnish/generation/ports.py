"""Recognises a decoder's inputs and outputs by the names that exporters give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.errors import ModelError
from burnish.runtime.signature import TensorInfo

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

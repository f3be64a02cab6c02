"""Runs a decoder on one growing sequence, and keeps its key/value cache."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from burnish.errors import BadValueError, InputError, ModelError
from burnish.generation.ports import DecoderPorts
from burnish.runtime.binding import Binding
from burnish.runtime.session import Session

# Tokens in one run. Longer pieces would need more memory, and compute more scores that the causal mask then hides.
PIECE = 128
MOST_SPARE_TOKENS = 4096  # that the caches have room for at first, if so many may follow
_TOKEN_AXIS = -2  # of a cache


@dataclass(slots=True)
class _Cache:
    past: int  # the positions of its ports
    present: int
    shape: list[int]  # with a batch of one, and no tokens
    dtype: np.dtype[Any]
    kind: Literal["in place", "growing", "window"]
    buffers: list[NDArray[Any]] = field(default_factory=list)  # the last has the latest contents
    capacity: int = 0

    def sized(self, rows: int) -> list[int]:
        return [*self.shape[:_TOKEN_AXIS], rows, self.shape[-1]]

    def array(self, buffer: int, length: int) -> NDArray[Any]:
        """One of the buffers, as the model sees it when the sequence has that length."""
        shape = self.sized(length if self.kind == "growing" else self.capacity)
        return self.buffers[buffer][: math.prod(shape)].reshape(shape)

    def grow(self, capacity: int, length: int) -> None:
        """Move into longer buffers. Those are written now, so that the steps meet no page faults."""
        old = self.array(-1, length) if self.buffers else None
        size, self.capacity = math.prod(self.sized(capacity)), capacity
        self.buffers = [np.full(size, 0, self.dtype) for _ in range(1 if self.kind == "in place" else 2)]
        if old is not None:
            self.array(-1, length)[..., : old.shape[_TOKEN_AXIS], :] = old


class Decoder:
    """If the library can update a cache in place, that is one array for the whole sequence.

    Otherwise each run copies a cache from one array into another, and the two buffers behind them take turns. The new
    array is longer, unless the cache is a sliding window.
    """

    def __init__(self, session: Session, prompt: Sequence[int], most_new_tokens: int) -> None:
        self._binding = binding = Binding(session)
        self._inputs, self._outputs = binding.library.manifest.inputs, binding.library.manifest.outputs
        self._ports = ports = DecoderPorts.find(self._inputs, self._outputs)
        self._caches = [self._describe_cache(*pair) for pair in ports.caches]
        self._length = self._capacity = 0  # tokens in the cache, and that it has room for
        vocabulary = self._outputs[ports.logits].shape[-1]
        if not isinstance(vocabulary, int):
            raise ModelError("the size of the model's vocabulary is not fixed", where="output 'logits'")
        for token in prompt:
            if not 0 <= token < vocabulary:
                raise InputError(f"the token id {token} is out of range: the model has ids from 0 to {vocabulary - 1}")
        wanted = len(prompt) + max(most_new_tokens - 1, 0)
        self._longest = self._context(wanted)
        if self._longest < len(prompt):
            cause = f"the prompt has {len(prompt)} tokens, and the model's context holds only {self._longest}"
            raise InputError(cause, fix="shorten it")
        self.most_new_tokens = min(most_new_tokens, self._longest - len(prompt) + 1)
        self._logits = np.empty(
            (1,) * (len(self._outputs[ports.logits].shape) - 1) + (vocabulary,), self._outputs[ports.logits].dtype
        )
        for position in range(len(self._outputs)):
            binding.set_output(position, None)

    def logits_after(self, tokens: Sequence[int]) -> NDArray[Any]:
        """Append the tokens, and return the logits of the next, which the following call overwrites."""
        if self._length + len(tokens) > self._capacity:
            self._make_room(self._length + len(tokens))
        for start in range(0, len(tokens) - 1, PIECE):
            self._run(tokens[start : min(start + PIECE, len(tokens) - 1)], None)
        self._run(tokens[-1:], self._logits)
        return self._logits.reshape(-1).astype(np.float32, copy=False)

    def _describe_cache(self, past: int, present: int) -> _Cache:
        """An input may leave a size free that the output fixes."""
        given, made = self._inputs[past], self._outputs[present]
        pairs = zip(given.shape, made.shape, strict=False)
        shape = [next((size for size in pair if isinstance(size, int)), 1) for pair in pairs]
        if isinstance(given.shape[_TOKEN_AXIS], int):
            cause = "the length of the model's cache is fixed, or is not its last dimension but one"
            raise ModelError(cause, where=f"input {given.name!r}", fix="compile it with that length free")
        shape[_TOKEN_AXIS] = 0
        if self._binding.library.shared_inputs.get(present) == past:
            return _Cache(past, present, shape, given.dtype, "in place")
        keeps_length = made.shape[_TOKEN_AXIS] == given.shape[_TOKEN_AXIS]
        return _Cache(past, present, shape, given.dtype, "window" if keeps_length else "growing")

    def _refusal(self, length: int, window: int) -> InputError | None:
        """Why the library would not take the step to that length, if its sliding windows had so many rows."""
        self._set_tokens([0], length - 1, is_probe=True)
        for cache in self._caches:
            shape = cache.sized(window if cache.kind == "window" else length - 1)
            self._binding.set_input(cache.past, np.broadcast_to(np.zeros((), cache.dtype), shape))
        try:
            self._binding.output_shapes()
        except InputError as error:
            return error
        return None

    def _context(self, wanted: int) -> int:
        """The longest sequence, up to `wanted`, whose sizes the library accepts for a step."""
        if self._refusal(wanted, wanted) is None:
            return wanted
        if error := self._refusal(1, 1):
            raise ModelError(f"the model cannot take one token at a time: {error}")
        return bisect.bisect_left(range(1, wanted), True, key=lambda length: self._refusal(length, length) is not None)

    def _make_room(self, length: int) -> None:
        """A sliding window is copied in each step, so it gets the fewest rows that the library accepts."""
        self._capacity = window = capacity = min(max(length + MOST_SPARE_TOKENS, 2 * length), self._longest)
        if any(cache.kind == "window" for cache in self._caches):
            window = bisect.bisect_left(range(capacity), True, key=lambda rows: self._refusal(capacity, rows) is None)
        for cache in self._caches:
            cache.grow(window if cache.kind == "window" else capacity, self._length)
            if cache.kind == "in place":
                self._binding.set_input(cache.past, cache.array(0, capacity))
                self._binding.set_output(cache.present, cache.array(0, capacity))

    def _run(self, tokens: Sequence[int], logits: NDArray[Any] | None) -> None:
        before, after = self._length, self._length + len(tokens)
        self._set_tokens(tokens, before)
        self._binding.set_output(self._ports.logits, logits)
        for cache in self._caches:
            if cache.kind != "in place":
                cache.buffers.reverse()
                self._binding.set_input(cache.past, cache.array(0, before))
                self._binding.set_output(cache.present, cache.array(1, after))
        try:
            self._binding.run()
        except BadValueError as error:  # the ids are in range, so a position is not
            raise InputError(f"the model's context cannot hold {after} tokens ({error})") from error
        self._length = after

    def _set_tokens(self, tokens: Sequence[int], before: int, *, is_probe: bool = False) -> None:
        """A probe only has its shapes looked at, so its mask takes no memory."""
        self._binding.set_input(self._ports.ids, np.array([tokens], self._inputs[self._ports.ids].dtype))
        for name, position in self._ports.helpers.items():
            info, after = self._inputs[position], before + len(tokens)
            values: NDArray[Any]
            if name == "attention_mask":
                values = np.broadcast_to(np.ones((), info.dtype), after) if is_probe else np.ones(after, info.dtype)
            elif name == "use_cache_branch":
                values = np.array([before > 0], info.dtype)
            elif name == "token_type_ids":
                values = np.zeros(len(tokens), info.dtype)
            else:
                values = np.arange(before, after, dtype=info.dtype)
            self._binding.set_input(position, values.reshape((1,) * (len(info.shape) - 1) + (-1,) * bool(info.shape)))

"""Runs a decoder on one growing sequence, and keeps its key/value cache."""

import bisect
from collections.abc import Sequence
from typing import Any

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


class Decoder:
    """If the library can update its caches in place, each is one array for the whole sequence.

    Otherwise each run copies a cache from one array into a longer one, and the two buffers behind them take turns.
    """

    def __init__(self, session: Session, prompt: Sequence[int], most_new_tokens: int) -> None:
        self._binding = binding = Binding(session)
        self._inputs, self._outputs = binding.library.manifest.inputs, binding.library.manifest.outputs
        self._ports = ports = DecoderPorts.find(self._inputs, self._outputs)
        self._is_in_place = all(binding.library.shared_inputs.get(new) == old for old, new in ports.caches)
        self._shapes = [self._cache_shape(*pair) for pair in ports.caches]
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
        self._buffers: list[list[NDArray[Any]]] = []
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

    def _cache_shape(self, past: int, present: int) -> list[int]:
        """With a batch of one, and no tokens. An input may leave a size free that the output fixes."""
        pairs = zip(self._inputs[past].shape, self._outputs[present].shape, strict=False)
        shape = [next((size for size in pair if isinstance(size, int)), 1) for pair in pairs]
        if isinstance(self._inputs[past].shape[_TOKEN_AXIS], int):
            cause = "the length of the model's cache is fixed, or is not its last dimension but one"
            raise ModelError(cause, where=f"input {self._inputs[past].name!r}", fix="compile it with that length free")
        shape[_TOKEN_AXIS] = 0
        return shape

    def _cache(self, buffer: NDArray[Any], shape: Sequence[int], length: int) -> NDArray[Any]:
        sized = [*shape[:_TOKEN_AXIS], length, shape[-1]]
        return buffer[: np.prod(sized)].reshape(sized)

    def _context(self, wanted: int) -> int:
        """The longest sequence, up to `wanted`, whose sizes the library accepts for a step."""

        def refusal(length: int) -> InputError | None:
            self._set_tokens([0], length - 1, is_probe=True)
            for (past, _), shape in zip(self._ports.caches, self._shapes, strict=True):
                sized = [*shape[:_TOKEN_AXIS], length - 1, shape[-1]]
                self._binding.set_input(past, np.broadcast_to(np.zeros((), self._inputs[past].dtype), sized))
            try:
                self._binding.output_shapes()
            except InputError as error:
                return error
            return None

        if refusal(wanted) is None:
            return wanted
        if error := refusal(1):
            raise ModelError(f"the model cannot take one token at a time: {error}")
        return bisect.bisect_left(range(1, wanted), True, key=lambda length: refusal(length) is not None)

    def _make_room(self, length: int) -> None:
        """Move the caches into longer buffers. Those are written now, so that the steps meet no page faults."""
        capacity, old = min(max(length + MOST_SPARE_TOKENS, 2 * length), self._longest), self._buffers
        self._buffers = []
        for number, ((past, present), shape) in enumerate(zip(self._ports.caches, self._shapes, strict=True)):
            size, dtype = capacity * np.prod(np.delete(shape, _TOKEN_AXIS)), self._inputs[past].dtype
            buffers = [np.full(size, 0, dtype) for _ in range(1 if self._is_in_place else 2)]
            lengths = (capacity, self._capacity) if self._is_in_place else (self._length, self._length)
            cache = self._cache(buffers[-1], shape, lengths[0])
            if old:
                cache[..., : lengths[1], :] = self._cache(old[number].pop(), shape, lengths[1])
            if self._is_in_place:
                self._binding.set_input(past, cache)
                self._binding.set_output(present, cache)
            self._buffers.append(buffers)
        self._capacity = capacity

    def _run(self, tokens: Sequence[int], logits: NDArray[Any] | None) -> None:
        before, after = self._length, self._length + len(tokens)
        self._set_tokens(tokens, before)
        self._binding.set_output(self._ports.logits, logits)
        if not self._is_in_place:
            for (past, present), shape, buffers in zip(self._ports.caches, self._shapes, self._buffers, strict=True):
                buffers.reverse()
                self._binding.set_input(past, self._cache(buffers[0], shape, before))
                self._binding.set_output(present, self._cache(buffers[1], shape, after))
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

"""Runs a decoder on one growing sequence, and keeps its key/value cache."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.errors import BadValueError, InputError, ModelError
from burnish.generation.ports import TOKEN_AXIS, DecoderPorts, cache_shape, is_window, with_tokens
from burnish.runtime.binding import Binding
from burnish.runtime.session import Session

# Tokens in one run. Longer pieces would need more memory, and compute more scores that the causal mask then hides.
PIECE = 128
MOST_SPARE_TOKENS = 4096  # that the caches have room for at first, if so many may follow
# Rows of a sliding window in place, beyond those that it needs. It moves its contents back whenever they run out.
SPARE_WINDOW_ROWS = 128
_LONGEST_CONTEXT = 2**31 - 1
_LINE_BYTES = 64


class ContextFullError(InputError):
    """A run met the end of a table of positions, which the shapes alone did not show."""


@dataclass(slots=True)
class _Cache:
    past: int  # the positions of its ports
    present: int
    shape: list[int]  # with a batch of one
    dtype: np.dtype[Any]
    is_in_place: bool
    is_window: bool
    buffers: list[NDArray[Any]] = field(default_factory=list)  # the last has the latest contents
    capacity: int = 0

    @property
    def grows(self) -> bool:
        return not self.is_in_place and not self.is_window

    def sized(self, rows: int) -> list[int]:
        return with_tokens(self.shape, rows)

    def array(self, buffer: int, length: int) -> NDArray[Any]:
        """One of the buffers, as the model sees it when the sequence has that length."""
        shape = self.sized(length if self.grows else self.capacity)
        return self.buffers[buffer][: math.prod(shape)].reshape(shape)

    def buffer_bytes(self, capacity: int) -> list[int]:
        return [math.prod(self.sized(capacity)) * self.dtype.itemsize] * (1 if self.is_in_place else 2)

    def move(self, buffers: Sequence[NDArray[np.uint8]], capacity: int, length: int) -> None:
        """Move into longer buffers."""
        old = self.array(-1, length) if self.buffers else None
        self.buffers, self.capacity = [buffer.view(self.dtype) for buffer in buffers], capacity
        if old is not None:
            self.array(-1, length)[..., : old.shape[TOKEN_AXIS], :] = old


def _zeroed_buffers(sizes: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
    """Cut buffers that start at cache lines from one block, which is large enough for numpy to ask for huge pages.

    It is written now, so that the steps meet no page faults.
    """
    block = np.full(sum(size + _LINE_BYTES for size in sizes), 0, np.uint8)
    start = 0
    for size in sizes:
        start += -(block.ctypes.data + start) % _LINE_BYTES
        yield block[start : start + size]
        start += size


class Decoder:
    """If the library can update a cache in place, that is one array for the whole sequence.

    Otherwise each run copies a cache from one array into another, and the two buffers behind them take turns. The new
    array is longer, unless the cache is a sliding window.

    A model may branch on the length of its mask, as one with long rope does to choose its rotary tables. The whole
    cache must then come from one branch. So it is computed again when the sequence reaches such a threshold, and the
    masks of the pieces that lie before the threshold are padded up to it.
    """

    def __init__(self, session: Session, prompt: Sequence[int], most_new_tokens: int) -> None:
        self._binding = binding = Binding(session)
        self._inputs, self._outputs = binding.library.manifest.inputs, binding.library.manifest.outputs
        self._ports = ports = DecoderPorts.find(self._inputs, self._outputs)
        self._caches = [self._describe_cache(*pair) for pair in ports.caches]
        self._tokens: list[int] = []
        self._length = self._capacity = 0  # tokens in the cache, and that it has room for
        self._thresholds, self._threshold = self._find_thresholds(), 0  # and the last of them that has been reached
        vocabulary = self._outputs[ports.logits].shape[-1]
        if not isinstance(vocabulary, int):
            raise ModelError("the size of the model's vocabulary is not fixed", where="output 'logits'")
        for token in prompt:
            if not 0 <= token < vocabulary:
                raise InputError(f"the token id {token} is out of range: the model has ids from 0 to {vocabulary - 1}")
        wanted = min(len(prompt) + max(most_new_tokens - 1, 0), _LONGEST_CONTEXT)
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
        self._tokens += tokens
        if len(self._tokens) > self._capacity:
            self._make_room(len(self._tokens))
        if reached := [size for size in self._thresholds if self._threshold < size <= len(self._tokens)]:
            self._threshold, self._length, tokens = reached[-1], 0, self._tokens
        for start in range(0, len(tokens) - 1, PIECE):
            self._run(tokens[start : min(start + PIECE, len(tokens) - 1)], None)
        self._run(tokens[-1:], self._logits)
        return self._logits.reshape(-1).astype(np.float32, copy=False)

    def _describe_cache(self, past: int, present: int) -> _Cache:
        given, made = self._inputs[past], self._outputs[present]
        if isinstance(given.shape[TOKEN_AXIS], int):
            cause = "the length of the model's cache is fixed, or is not its last dimension but one"
            raise ModelError(cause, where=f"input {given.name!r}", fix="compile it with that length free")
        is_in_place = self._binding.library.shared_inputs.get(present) == past
        return _Cache(past, present, cache_shape(given, made), given.dtype, is_in_place, is_window(given, made))

    def _find_thresholds(self) -> list[int]:
        """The lengths of the mask at which the model changes its branch. A cache that grows allows no padding."""
        mask = self._ports.helpers.get("attention_mask")
        if mask is None or any(cache.grows for cache in self._caches):
            return []
        return self._binding.library.manifest.thresholds.get(str(self._inputs[mask].shape[-1]), [])

    def _refusal(self, length: int, window: int) -> InputError | None:
        """Why the library would not take the step to that length, if its sliding windows had so many rows."""
        self._set_tokens([0], length - 1, is_probe=True)
        for cache in self._caches:
            shape = cache.sized(window if cache.is_window else length - 1)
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

    def _window_rows(self, capacity: int) -> int:
        """How many rows a sliding window gets, for a sequence of up to `capacity` tokens."""
        fewest = bisect.bisect_left(range(capacity), True, key=lambda rows: self._refusal(capacity, rows) is None)
        # If one row will do, the library says nothing of a window, and the cache is a plain one of a constant length.
        return capacity if fewest <= 1 else min(fewest + SPARE_WINDOW_ROWS, capacity)

    def _make_room(self, length: int) -> None:
        self._capacity = capacity = min(max(length + MOST_SPARE_TOKENS, 2 * length), self._longest)
        window = self._window_rows(capacity) if any(cache.is_window for cache in self._caches) else capacity
        rows = [window if cache.is_window else capacity for cache in self._caches]
        sizes = list(map(_Cache.buffer_bytes, self._caches, rows))
        buffers = _zeroed_buffers([size for own in sizes for size in own])
        for cache, own_rows, own_sizes in zip(self._caches, rows, sizes, strict=True):
            cache.move([next(buffers) for _ in own_sizes], own_rows, self._length)
            if cache.is_in_place:
                self._binding.set_input(cache.past, cache.array(0, capacity))
                self._binding.set_output(cache.present, cache.array(0, capacity))

    def _run(self, tokens: Sequence[int], logits: NDArray[Any] | None) -> None:
        before, after = self._length, self._length + len(tokens)
        self._set_tokens(tokens, before)
        self._binding.set_output(self._ports.logits, logits)
        for cache in self._caches:
            if not cache.is_in_place:
                cache.buffers.reverse()
                self._binding.set_input(cache.past, cache.array(0, before))
                self._binding.set_output(cache.present, cache.array(1, after))
        try:
            self._binding.run()
        except BadValueError as error:  # the ids are in range, so a position is not
            raise ContextFullError(f"the model's context cannot hold {after} tokens ({error})") from error
        self._length = after

    def _set_tokens(self, tokens: Sequence[int], before: int, *, is_probe: bool = False) -> None:
        arrays = self._ports.token_inputs(
            self._inputs, tokens, before, shortest_mask=self._threshold, is_probe=is_probe
        )
        for position, array in arrays.items():
            self._binding.set_input(position, array)

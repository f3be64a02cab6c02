"""Compiles a graph's weights into libraries, and finds the library that has the values which they have now."""

import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import ModelProto

from burnish.inference.cache.cached_model import CachedModel
from burnish.options import Options
from burnish.pytorch.capture import Capture
from burnish.pytorch.running import TensorRunner
from burnish.pytorch.tensors import with_weights
from burnish.pytorch.translation import Translation
from burnish.pytorch.watching import WATCHER, is_untouched

PATIENCE = 100  # runs: at first, a library that serves fewer was not worth compiling
MOST_INSTANCES = 128  # of a module, whose weights are frozen at one time


@dataclass(slots=True)
class _Instance:
    """One set of weights. Dynamo gives the same graph to every instance of a class, with the weights as arguments."""

    digests: dict[int, bytes]  # of the weights that are frozen, by their positions among the graph's arguments
    storages: list[Callable[[], object]]  # weak references to the memory of those weights
    inputs: list[int]  # the positions of the arguments that the library takes
    runner: TensorRunner
    epoch: int  # the watcher's, when the digests were last found to be right
    runs: int = 0

    def is_current(self, arguments: Sequence[Any]) -> bool:
        """Whether the weights are sure to be unchanged. If not, their digests must tell."""
        # The flags are read before the epoch, which rises before another thread sets one.
        untouched = all(is_untouched(arguments[position]) for position in self.digests)
        return untouched and self.epoch == WATCHER.epoch

    def is_freed(self) -> bool:
        return any(storage() is None for storage in self.storages)


class Freezer:
    """Runs a translation with its weights frozen.

    A weight that changes is frozen again. If it twice changes soon after being frozen, as when training alternates with
    inference, it is thawed: it becomes an input of the library for a while, and for twice as long the next time.
    """

    def __init__(self, capture: Capture, translation: Translation, options: Options) -> None:
        self._capture, self._translation, self._options = capture, translation, options
        self._weights = [position for position in capture.weights if position in translation.inputs]
        self._instances: dict[tuple[int, ...], _Instance] = {}  # by the addresses of the freezable weights
        self._runners = weakref.WeakValueDictionary[str, TensorRunner]()  # Instances with equal values share one.
        self._changed_soon: set[int] = set()  # the weights that have done so at least once
        self._thawed: set[int] = set()
        self._freezable = self._weights  # the others
        self._patience = PATIENCE
        self._runs_since_thawing = 0

    def run(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        instance = self._instances.get(self._addresses(arguments))
        if instance is None or not instance.is_current(arguments):
            with WATCHER.lock:
                instance = self._find_instance(arguments)
        instance.runs += 1
        if self._thawed:
            self._count_thawed_run()
        return instance.runner.run([self._input_tensor(arguments, position) for position in instance.inputs])

    def _addresses(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([arguments[position].const_data_ptr() for position in self._freezable])

    def _find_instance(self, arguments: Sequence[Any]) -> _Instance:
        """Return the instance for weights that are new, or that may have changed."""
        found = WATCHER.digests([arguments[position] for position in self._freezable])
        digests = {position: digest for position, digest in zip(self._freezable, found, strict=True) if digest}
        storages: list[Callable[[], object]] = [weakref.ref(arguments[each].untyped_storage()) for each in digests]
        addresses = self._addresses(arguments)  # only now, since the watcher may have moved weights

        known = self._instances.get(addresses)
        if known is not None and known.digests == digests:
            known.storages, known.epoch = storages, WATCHER.epoch
            return known

        changed_soon = self._drop_outdated(addresses, digests)
        has_room = len(self._instances) < MOST_INSTANCES
        to_thaw = changed_soon & self._changed_soon if has_room else set(self._freezable)
        self._changed_soon |= changed_soon
        if to_thaw:
            self._set_thawed(self._thawed | to_thaw)
            return self._find_instance(arguments)

        inputs = [position for position in self._translation.inputs if position not in digests]
        instance = _Instance(digests, storages, inputs, self._runner(arguments, digests), WATCHER.epoch)
        self._instances[addresses] = instance
        return instance

    def _drop_outdated(self, addresses: tuple[int, ...], digests: Mapping[int, bytes]) -> set[int]:
        """Drop the instances whose weights were overwritten or freed. Return the weights that changed soon."""
        changed: set[int] = set()
        for key, instance in list(self._instances.items()):
            if key == addresses or instance.is_freed():
                del self._instances[key]
                if instance.runs < self._patience:
                    changed.update(each for each, old in instance.digests.items() if digests.get(each) != old)
        return changed

    def _count_thawed_run(self) -> None:
        self._runs_since_thawing += 1
        if self._runs_since_thawing >= self._patience:
            with WATCHER.lock:
                self._patience *= 2
                self._set_thawed(set())

    def _set_thawed(self, positions: set[int]) -> None:
        self._instances = {}
        self._thawed, self._runs_since_thawing = positions, 0
        self._freezable = [position for position in self._weights if position not in positions]

    def _runner(self, arguments: Sequence[Any], digests: Mapping[int, bytes]) -> TensorRunner:
        """Compile the library in which the weights of `digests` are constants, or find it in memory or on disk."""
        translation = self._translation
        digest = hashlib.sha256(translation.model + repr((translation.limits, digests)).encode()).hexdigest()
        runner = self._runners.get(digest)
        if runner is None:
            weights = {translation.inputs[each]: self._input_tensor(arguments, each) for each in digests}
            file = with_weights(ModelProto.FromString(translation.model), weights, translation.limits)
            runner = self._runners[digest] = TensorRunner(CachedModel(file, digest=digest).compile(self._options))
        return runner

    def _input_tensor(self, arguments: Sequence[Any], position: int) -> torch.Tensor:
        """An argument as the library takes it. It is copied only if it has gaps, or is misaligned in a mapped file."""
        form = self._capture.tensors.get(position)
        if form is None:
            return torch.tensor(arguments[position], device="cpu")
        tensor = form.to_library(arguments[position]).contiguous()
        is_aligned = tensor.const_data_ptr() % form.dtype.itemsize == 0
        return tensor if is_aligned else tensor.clone()

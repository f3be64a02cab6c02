"""Notices any write to a weight, without reading the weight.

A tensor's `_version` will not do: it misses writes through `.data` and numpy, those of fused optimizers and batch
normalisation, and all in inference mode. But whatever writes to a storage must first ask PyTorch for a mutable pointer,
and that clears the storage's copy-on-write flag. So the flag is set here, by a lazy clone that is dropped at once. With
no second owner left, clearing it copies nothing. A cleared flag means that the weight may have changed, and a digest of
its bytes then tells whether it has.
"""

import hashlib
import os
import threading
from contextlib import suppress
from weakref import WeakKeyDictionary, WeakSet

import torch

from burnish.pytorch.tensors import bytes_of

is_untouched = torch._C._is_cow_tensor


class Watcher:
    """There is one for the process, since graphs share weights, and one graph must not hide a write from another."""

    def __init__(self) -> None:
        self.epoch = 0  # Rises when a flag is set. While it stays the same, an untouched weight is unchanged.
        self.lock = threading.RLock()
        self._digests: WeakKeyDictionary[torch.UntypedStorage, dict[object, bytes]] = WeakKeyDictionary()
        self._unwatchable: WeakSet[torch.UntypedStorage] = WeakSet()

    def digests(self, weights: list[torch.Tensor]) -> list[bytes | None]:
        """Identify each weight's values, and watch it from now on. None stands for one that cannot be watched."""
        with self.lock:
            _leave_files([weight for weight in weights if not is_untouched(weight)])
            return [self._digest(weight) for weight in weights]

    def _digest(self, weight: torch.Tensor) -> bytes | None:
        storage = weight.untyped_storage()
        if not is_untouched(weight) or storage not in self._digests:
            # `Tensor.numpy` makes a storage unresizable. An array that still exists could write to it unseen.
            if storage in self._unwatchable or (not storage.resizable() and _has_views(weight)):
                return None
            self.epoch += 1
            self._digests[storage] = {}
            try:
                torch._lazy_clone(weight.detach())
            except RuntimeError:  # The memory is numpy's, or is shared with other processes.
                self._unwatchable.add(storage)
                return None
        known, part = self._digests[storage], (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
        if part not in known:
            known[part] = hashlib.sha256(bytes_of(weight).data).digest()
        return known[part]


def _has_views(weight: torch.Tensor) -> bool:
    storage = weight.untyped_storage()
    known_owners = 2 if weight._base is None else 3  # `storage`, the tensor, and any that it is itself a view of
    return bool(torch._C._storage_Use_Count(storage._cdata) > known_owners)


def _leave_files(weights: list[torch.Tensor]) -> None:
    """Move weights that lie in a private mapping of a file, as safetensors leaves them, into PyTorch's own memory.

    Only that has a copy-on-write flag. A weight that has views stays, since one of them may be a numpy array.
    """
    foreign = [weight for weight in weights if not weight.untyped_storage().resizable()]
    mappings = _private_file_mappings() if foreign else []
    for weight in foreign:
        address = weight.const_data_ptr()
        if any(address in mapping for mapping in mappings) and not _has_views(weight):
            storage = weight.untyped_storage()
            storage._swap_data_ptr_(storage.clone())


def _private_file_mappings() -> list[range]:
    mappings = []
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for addresses, permissions, _, _, inode, *_ in map(bytes.split, lines):
            if permissions.endswith(b"p") and int(inode):
                mappings.append(range(*(int(each, 16) for each in addresses.split(b"-"))))
    return mappings


WATCHER = Watcher()
os.register_at_fork(
    before=WATCHER.lock.acquire, after_in_parent=WATCHER.lock.release, after_in_child=WATCHER.lock.release
)

"""A library's one table of constants."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from burnish.ir.scalars import Array
from burnish.runtime.manifest import ConstantInfo
from burnish.target import CACHE_LINE_BYTES


class ConstantTable:
    def __init__(self) -> None:
        self.entries: list[ConstantInfo] = []
        self.arrays: list[Array] = []
        self._names: set[str] = set()
        self._alike: dict[object, list[int]] = defaultdict(list)

    def add(self, name: str, array: Array) -> int:
        """The array's offset. The same bits in the same shape are stored once."""
        array = np.array(array, order="C", copy=None if array.flags.owndata else True)
        array.flags.writeable = False
        bits = array.reshape(-1).view(np.uint8)
        candidates = self._alike[array.dtype, array.shape, zlib.crc32(bits.data)]
        for number in candidates:
            if np.array_equal(bits, self.arrays[number].reshape(-1).view(np.uint8)):
                return self.entries[number].offset
        while name in self._names:
            name = f"{name}#{len(self.entries)}"
        end = self.entries[-1].offset + self.entries[-1].bytes if self.entries else 0
        candidates.append(len(self.entries))
        self._names.add(name)
        self.entries.append(ConstantInfo(name, array.dtype, array.shape, end + -end % CACHE_LINE_BYTES))
        self.arrays.append(array)
        return self.entries[-1].offset


def write_constants(entries: Sequence[ConstantInfo], arrays: Sequence[Array], path: Path) -> None:
    with path.open("wb") as file:
        for entry, array in zip(entries, arrays, strict=True):
            file.write(bytes(entry.offset - file.tell()))
            file.write(array.reshape(-1).view(np.uint8).data)
        file.write(b"\0")  # an empty section would be dropped

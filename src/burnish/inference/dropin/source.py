"""Keeps hold of a session's model, which onnxruntime may have to load again long after the session was made."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path

from burnish.compiler.frontend.content import ModelContent, read_content


class Source:
    """The model as it was when the session was made. The program may then delete the file, or write another there."""

    def __init__(self, given: str | os.PathLike[str] | bytes) -> None:
        self.name = "a model in memory" if isinstance(given, bytes) else os.fsdecode(given)
        self._given = given if isinstance(given, bytes) else str(Path(self.name).absolute())
        self._state = self._file_state()
        self._content: ModelContent | None = None
        self._data: Callable[[], bytes | memoryview | None] = lambda: None

    def read(self) -> ModelContent:
        if not self._content:
            self._content = read_content(self._given)
            assert self._content
            if isinstance(self._content.data, memoryview):
                self._data = weakref.ref(self._content.data)
        return self._content

    def release(self) -> None:
        """Keep the file's bytes only for as long as burnish's session does, which is if it may need a variant."""
        self._content = None

    def for_onnxruntime(self) -> str | bytes | None:
        """The path if the file is unchanged, since external data is found through it; or else the bytes, if known."""
        if self._file_state() == self._state:
            return self._given
        return None if (data := self._data()) is None else bytes(data)

    def _file_state(self) -> tuple[int, ...] | None:
        try:
            status = None if isinstance(self._given, bytes) else os.stat(self._given)
        except OSError:
            return None
        return status and (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)

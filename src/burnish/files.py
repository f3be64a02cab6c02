"""Writing files so that a failure leaves the old ones intact."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from burnish.errors import BuildError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a new file to write, which takes the place of `path` if the block succeeds."""
    final = Path(os.path.realpath(path))  # write through a symbolic link
    draft = final.with_name(f".burnish-{secrets.token_hex(6)}{final.suffix}")
    try:
        if final.exists() and not final.is_file():
            raise BuildError("it is a folder or a device", where=f"cannot write {path}", fix="name a file")
        draft.touch(exist_ok=False)
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(final)
    except OSError as error:
        raise BuildError(error.strerror or str(error), where=f"cannot write {path}") from error
    finally:
        with suppress(OSError):
            draft.unlink()

"""Every expected failure is one of these; any other exception is a bug in burnish."""

from collections.abc import Iterable
from difflib import get_close_matches


class BurnishError(Exception):
    """A failure that the user can mend. The message names the place, the cause and the fix."""

    def __init__(self, cause: str, *, where: str = "", fix: str = "") -> None:
        message = f"{where}: {cause}" if where else cause
        super().__init__(f"{message}; {fix}" if fix else message)


class ModelError(BurnishError):
    """The model cannot be read, is not valid, or uses something that burnish lacks."""


class UnderspecifiedError(ModelError):
    """The model compiles only if the values of `inputs` are given. If `inputs` is empty, it needs fixed shapes."""

    def __init__(self, cause: str, inputs: Iterable[str] = (), *, where: str = "", fix: str = "") -> None:
        super().__init__(cause, where=where, fix=fix)
        self.inputs = tuple(inputs)


class OptionError(BurnishError):
    """An option's value is invalid, or does not suit this model."""


class BuildError(BurnishError):
    """The C toolchain is missing or failed, or a file could not be written."""


class LibraryError(BurnishError):
    """A file is not a burnish library that this machine can run."""


class RecordsError(BurnishError):
    """A tuning database, a record file or a hub cannot be used."""


class InputError(BurnishError):
    """The arrays given to a run do not fit the model."""


class UnsuitedShapesError(InputError):
    """Each array fits its declaration, but an operator cannot take these sizes in this library."""


class RunError(BurnishError):
    """A run failed: an operation had no defined result, a back end failed, or memory or threads ran out."""


class BadValueError(RunError):
    """A run met an index or a size out of range, or an integer division by zero. Other inputs may succeed."""


class CancelledError(RunError):
    """A run was ended through the `terminate` flag of its options."""


class DeviceError(BurnishError):
    """A device cannot be reached or used, or the connection to it is lost for good."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Write the `fix` for an unknown name: the closest of `choices`, or else a list of them all."""
    known = list(choices)
    if close := get_close_matches(word, known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(map(repr, known))}" if known else "there are none"

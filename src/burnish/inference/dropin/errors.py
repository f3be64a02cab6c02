"""Gives burnish's errors onnxruntime's classes as well, so that a program's `except` clauses still catch them."""

import builtins
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from burnish.errors import BurnishError, InputError, ModelError, OptionError, UnsuitedShapesError

STATUS_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
STATUS_NAMES = (
    *("DeviceReset", "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf"),
    *("ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel", "NoSuchFile", "NotFound"),
    *("NotImplemented", "RuntimeException"),
)


class MissingInputError(InputError):
    """A feed lacks a required input. onnxruntime finds that in Python, and so raises ValueError."""


def status_names(error: BurnishError) -> tuple[str, ...]:
    """The classes that onnxruntime raises for such a failure. Where that depends on the operator, all are named."""
    match error:
        case ModelError() if isinstance(error.__cause__, FileNotFoundError):
            return ("NoSuchFile",)
        case ModelError():
            return ("Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NotImplemented", "TypeError")
        case MissingInputError():
            return ("ValueError",)
        case InputError() if not isinstance(error, UnsuitedShapesError):
            return ("InvalidArgument",)
        case OptionError():
            return ("Fail", "InvalidArgument", "TypeError", "ValueError")
    return ("Fail", "InvalidArgument", "RuntimeException")


def binding_names(error: BurnishError) -> tuple[str, ...]:
    """Wherever an `IOBinding` is involved, onnxruntime raises Python's own classes."""
    return ("RuntimeError", "ValueError")


def translating(
    function: Callable[..., Any], names_for: Callable[[BurnishError], tuple[str, ...]]
) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except BurnishError as error:
            if isinstance(error, _Translated):
                raise
            translated = _make(type(error), names_for(error), error.args)
            vars(translated).update(vars(error))
            raise translated.with_traceback(error.__traceback__) from error.__cause__

    return call


class _Translated(BurnishError):
    origin: tuple[type[BurnishError], tuple[str, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pool of processes pickles a worker's error, and pickle cannot find these classes by their names."""
        return _make, (*self.origin, self.args), vars(self)


def _make(kind: type, names: tuple[str, ...], arguments: tuple[object, ...]) -> BurnishError:
    status = import_module(STATUS_MODULE)
    others = tuple(getattr(status if name in STATUS_NAMES else builtins, name) for name in names)
    error = Exception.__new__(_combined(kind, names, others))
    error.args = arguments
    return error


@cache
def _combined(kind: type, names: tuple[str, ...], others: tuple[type, ...]) -> type[BurnishError]:
    bases = (kind, _Translated) if kind is not BurnishError else (_Translated,)
    new_bases = [other for other in others if not issubclass(kind, other)]
    return type(kind.__name__, (*bases, *new_bases), {"__module__": kind.__module__, "origin": (kind, names)})

"""Notes the calls on onnxruntime's option objects that cannot be read back from them.

Some replace the model's weights, so burnish would give wrong results if it did not know. Each call still has its usual
effect, and is later repeated on burnish's own options, which either follow it or refuse it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from burnish.inference.settings import RunOptions, SessionOptions, copy_options

WATCHED_METHODS = {
    "SessionOptions": (
        "add_external_initializers",
        "add_external_initializers_from_files_in_memory",
        "add_free_dimension_override_by_name",
        "add_initializer",
    ),
    "RunOptions": ("add_active_adapter",),
}

_calls: WeakKeyDictionary[Any, list[tuple[str, tuple[object, ...]]]] = WeakKeyDictionary()


def watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(options: object, /, *arguments: object) -> Any:
        result = method(options, *arguments)
        _calls.setdefault(options, []).append((name, arguments))
        return result

    call.__name__, call.__doc__ = name, method.__doc__
    return call


def read_session_options(given: object) -> SessionOptions:
    """Convert onnxruntime's options to burnish's, or raise the `OptionError` that says which one it cannot follow."""
    options = copy_options(given)
    _repeat_calls(given, options)
    return options


def check_run_options(given: object) -> None:
    if given is not None and _calls:
        _repeat_calls(given, RunOptions())


def _repeat_calls(given: object, own: SessionOptions | RunOptions) -> None:
    if not isinstance(given, SessionOptions | RunOptions):  # Those cannot be hashed, and are not watched.
        for name, arguments in _calls[given] if given in _calls else ():  # noqa: SIM401 (`get` fails on None)
            getattr(own, name)(*arguments)

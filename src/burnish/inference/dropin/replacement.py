"""Builds the classes that a program sees, and puts them into onnxruntime's modules."""

import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partialmethod, wraps
from types import ModuleType
from typing import Any

from burnish.errors import OptionError
from burnish.inference.binding import IOBinding
from burnish.inference.dropin.errors import binding_names, status_names, translating
from burnish.inference.dropin.leaving import Onnxruntime
from burnish.inference.dropin.session import DropInSession
from burnish.inference.dropin.switch import Switch
from burnish.inference.dropin.watching import WATCHED_METHODS, watched

CLASSES_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"


def replace_session_class(module: ModuleType, undo: ExitStack) -> None:
    def patch(owner: object, name: str, value: object) -> None:
        undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    replacement = session_class(Onnxruntime(module, module.InferenceSession))
    for owner in (module, sys.modules[CLASSES_MODULE]):
        patch(owner, "InferenceSession", replacement)
    patch(module.IOBinding, "__init__", _binding_constructor(module.IOBinding.__init__))
    for class_name, names in WATCHED_METHODS.items():
        owner = getattr(module, class_name)
        for name in vars(owner).keys() & names:  # An older release may lack some.
            patch(owner, name, watched(name, getattr(owner, name)))


@cache
def session_class(real: Onnxruntime | None) -> type[DropInSession]:
    """Make a subclass of both engines' sessions. Each public method goes to the class that fits the session's state."""
    original = real.session_class if real else object
    namespace: dict[str, Any] = {"__module__": CLASSES_MODULE, "__doc__": original.__doc__ if real else None}
    for name in {"__init__", *_public_methods(DropInSession), *_public_methods(original)}:
        method = getattr(DropInSession, name, None) or wraps(getattr(original, name))(_only_in_onnxruntime(name))
        own = translating(method, binding_names if name == "run_with_iobinding" else status_names)
        namespace[name] = wraps(method)(_by_state(name, own, original) if real else own)

    def accept_originals(cls: type, other: type) -> Any:
        """The sessions from before `install` are still instances of `onnxruntime.InferenceSession`."""
        return True if real and cls is made and issubclass(other, original) else NotImplemented

    namespace |= {
        "_real": real,
        "_binding_class": binding_class(real),
        "__subclasshook__": classmethod(accept_originals),
    }
    made = ABCMeta("InferenceSession", (DropInSession, original), namespace)
    return made  # type: ignore[return-value]


@cache
def binding_class(real: Onnxruntime | None) -> type[IOBinding]:
    methods = {name: getattr(IOBinding, name) for name in _public_methods(IOBinding)}
    namespace: dict[str, Any] = {
        name: wraps(method)(translating(method, binding_names)) for name, method in methods.items()
    }
    if real:
        namespace["get_outputs_as_ortvaluevector"] = partialmethod(_outputs_as_vector, real.module)
    bases = (IOBinding, real.module.IOBinding) if real else (IOBinding,)
    return type("IOBinding", bases, {**namespace, "__module__": CLASSES_MODULE})


def _outputs_as_vector(binding: Any, module: ModuleType) -> Any:
    vector = module.capi._pybind_state.OrtValueVector()
    for value in binding.get_outputs():
        if not isinstance(value, module.OrtValue):
            raise RuntimeError("burnish gives a vector only of computed tensors that onnxruntime's `OrtValue`s hold")
        vector.push_back(value._get_c_value())
    return vector


def _public_methods(owner: type) -> list[str]:
    return [name for name, _ in inspect.getmembers(owner, inspect.isfunction) if not name.startswith("_")]


def _by_state(name: str, own: Callable[..., Any], original: type) -> Callable[..., Any]:
    def call(session: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # A subclass from before `install` may call `onnxruntime.InferenceSession.run(self)`, and is no `DropInSession`.
        is_left = not isinstance(session, DropInSession) or (name != "__init__" and session._left_because)
        return (getattr(original, name) if is_left else own)(session, *arguments, **keywords)

    return call


def _only_in_onnxruntime(name: str) -> Callable[..., Any]:
    def call(session: DropInSession, /, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(session._sess, Switch):
            raise OptionError(f"burnish's sessions have no `{name}`", fix="turn fallback on to have onnxruntime's")
        return getattr(session._sess.onnxruntime().session, name)(*arguments, **keywords)

    return call


def _binding_constructor(original: Callable[..., None]) -> Callable[..., None]:
    """Make `onnxruntime.IOBinding(session)` work as `session.io_binding()` does. Its own needs a C++ session."""

    @wraps(original)
    def construct(binding: Any, session: Any) -> None:
        if isinstance(session, DropInSession) and not session._left_because:
            own, kind = session._binding_class, type(binding)
            binding.__class__ = own if issubclass(own, kind) else type(kind.__name__, (kind, own), {})
            IOBinding.__init__(binding, session)
        else:
            original(binding, session)

    return construct

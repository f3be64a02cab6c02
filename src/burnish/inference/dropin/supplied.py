"""The `onnxruntime` module that burnish supplies where that package is not installed."""

import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from burnish.inference import settings
from burnish.inference.description import ModelMetadata, NodeArg
from burnish.inference.dropin.distribution import ONNXRUNTIME_VERSION
from burnish.inference.dropin.errors import STATUS_MODULE, STATUS_NAMES
from burnish.inference.dropin.replacement import CLASSES_MODULE, binding_class, session_class
from burnish.inference.values import OrtValue

_FROM_SETTINGS = (
    *("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"),
    *("disable_telemetry_events", "get_available_providers", "get_device", "set_default_logger_severity"),
)
_WITHOUT_EFFECT = ("enable_telemetry_events", "preload_dlls", "set_default_logger_verbosity", "set_seed")

# These are made once, so that an `except` clause still matches after the module has been supplied again.
_STATUS_CLASSES = {name: type(name, (Exception,), {"__module__": STATUS_MODULE}) for name in STATUS_NAMES}


def _do_nothing(*arguments: object, **keywords: object) -> None:
    """Has no effect: burnish has no telemetry, no log, no GPU libraries and no global seed."""


def supply(package: ModuleType, undo: ExitStack) -> None:
    """Fill the empty package, and add the modules of `onnxruntime.capi` that programs import."""
    native = {name: getattr(settings, name) for name in _FROM_SETTINGS} | dict.fromkeys(_WITHOUT_EFFECT, _do_nothing)
    native |= {
        "ModelMetadata": ModelMetadata,
        "NodeArg": NodeArg,
        "get_all_providers": settings.get_available_providers,
        "get_version_string": lambda: ONNXRUNTIME_VERSION,
        "get_build_info": lambda: "onnxruntime's interface, supplied by burnish",
    }
    classes = {"InferenceSession": session_class(None), "IOBinding": binding_class(None), "OrtValue": OrtValue}
    vars(package).update(native, **classes, __version__=ONNXRUNTIME_VERSION)
    undo.callback(sys.modules.pop, package.__name__, None)
    submodules: dict[str, dict[str, Any]] = {
        "onnxruntime.capi": {},
        "onnxruntime.capi._pybind_state": native | _STATUS_CLASSES,
        STATUS_MODULE: native | _STATUS_CLASSES,
        CLASSES_MODULE: classes | {"Session": classes["InferenceSession"]},
    }
    for name, contents in submodules.items():
        module = module_from_spec(ModuleSpec(name, None, origin="burnish", is_package=not contents))
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
        sys.modules[name] = module
        undo.callback(sys.modules.pop, name, None)

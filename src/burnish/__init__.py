"""Compiles an ONNX model into one fast native library that needs only libc.

Public names are imported on first use. Every worker process and every command imports this file, and should pay only
for the parts that it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from burnish.errors import (
    BuildError,
    BurnishError,
    DeviceError,
    InputError,
    LibraryError,
    ModelError,
    OptionError,
    RecordsError,
    RunError,
)
from burnish.version import __version__

if TYPE_CHECKING:
    from burnish.api import compile, tune
    from burnish.generation import generate
    from burnish.inference.binding import IOBinding
    from burnish.inference.dropin import install, uninstall
    from burnish.inference.session import InferenceSession
    from burnish.inference.settings import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from burnish.inference.values import OrtValue
    from burnish.model import CompiledModel, KernelModule, load
    from burnish.runtime.session import Session
    from burnish.runtime.signature import TensorInfo

__all__ = [
    "BuildError",
    "BurnishError",
    "CompiledModel",
    "DeviceError",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "KernelModule",
    "LibraryError",
    "ModelError",
    "OptionError",
    "OrtValue",
    "RecordsError",
    "RunError",
    "RunOptions",
    "Session",
    "SessionOptions",
    "TensorInfo",
    "__version__",
    "compile",
    "disable_telemetry_events",
    "generate",
    "get_available_providers",
    "get_device",
    "install",
    "load",
    "set_default_logger_severity",
    "tune",
    "uninstall",
]

_SUBMODULES = ("backends", "expr", "tuning")
_NAMES_BY_MODULE = {
    "api": ("compile", "tune"),
    "generation": ("generate",),
    "inference.binding": ("IOBinding",),
    "inference.dropin": ("install", "uninstall"),
    "inference.session": ("InferenceSession",),
    "inference.settings": (
        "ExecutionMode",
        "ExecutionOrder",
        "GraphOptimizationLevel",
        "RunOptions",
        "SessionOptions",
        "disable_telemetry_events",
        "get_available_providers",
        "get_device",
        "set_default_logger_severity",
    ),
    "inference.values": ("OrtValue",),
    "model": ("CompiledModel", "KernelModule", "load"),
    "runtime.session": ("Session",),
    "runtime.signature": ("TensorInfo",),
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})

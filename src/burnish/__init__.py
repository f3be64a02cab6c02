"""Compiles an ONNX model into one fast native library that needs only libc."""

from burnish.api import compile
from burnish.errors import BuildError, BurnishError, InputError, LibraryError, ModelError, OptionError, RunError
from burnish.model import CompiledModel, KernelModule, load
from burnish.runtime.session import Session
from burnish.runtime.signature import TensorInfo
from burnish.version import __version__

__all__ = [
    "BuildError",
    "BurnishError",
    "CompiledModel",
    "InputError",
    "KernelModule",
    "LibraryError",
    "ModelError",
    "OptionError",
    "RunError",
    "Session",
    "TensorInfo",
    "__version__",
    "compile",
    "load",
]

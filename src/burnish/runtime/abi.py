"""A library loaded into this process, and its C ABI as ctypes sees it."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from ctypes import POINTER, byref, c_char, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from burnish.errors import (
    BadValueError,
    BurnishError,
    CancelledError,
    InputError,
    LibraryError,
    RunError,
    UnsuitedShapesError,
)
from burnish.runtime.library import LibraryFile
from burnish.runtime.loader import load_library, unload_with
from burnish.target.systems import LINUX, system_of

# By the status codes in c/burnish.h.
_ERRORS: dict[int, type[BurnishError]] = dict(
    enumerate([InputError, BadValueError, RunError, LibraryError, RunError, CancelledError], start=1)
)
# Which arguments are the inputs and their count.
_INPUTS_AT = {"output_shapes": slice(0, 2), "session_run": slice(1, 3), "session_run_until": slice(1, 3)}


class CTensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("rank", c_int32), ("shape", POINTER(c_int64)))


class CError(ctypes.Structure):
    _fields_ = (("message", c_char * 1024),)


ShouldStop = ctypes.CFUNCTYPE(c_int32, ctypes.py_object)

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "check_cpu": (POINTER(CError),),
    "output_shapes": (POINTER(CTensor), c_int32, POINTER(c_int64), POINTER(CError)),
    "session_create": (c_int32, POINTER(c_void_p), POINTER(CError)),
    "session_threads": (c_void_p,),
    "session_destroy": (c_void_p,),
    "private_profile": (c_void_p, c_void_p),
    "session_run": (c_void_p, POINTER(CTensor), c_int32, POINTER(CTensor), c_int32, POINTER(CError)),
}


class NativeLibrary:
    """A loaded library and its exported functions. Calls release the GIL. It is unloaded when it is collected."""

    def __init__(self, file: LibraryFile) -> None:
        manifest = file.manifest
        self.manifest = manifest
        if (system := system_of(manifest.triple)) is not LINUX:
            fix = f"run it with `--device {system.device}`, or " if system.device else ""
            cause = f"it was built for {system.name}, and this machine runs Linux"
            raise LibraryError(cause, where=file.where, fix=f"{fix}compile the model for this machine")
        if manifest.architecture != platform.machine():
            cause = f"it was built for {manifest.architecture}, and this machine is {platform.machine()}"
            raise LibraryError(cause, where=file.where, fix="compile the model for this machine")
        fix = "it was built for musl: compile the model for this machine" if manifest.triple.endswith("musl") else ""
        library = load_library(file.descriptor, file.where, is_temporary=file.is_temporary, fix=fix)
        try:
            self.functions = {name: library[f"{manifest.name}_{name}"] for name in _SIGNATURES}
        except AttributeError as error:
            raise LibraryError(str(error), where=f"cannot load {file.where}") from error
        unload_with(self, library)
        for name, function in self.functions.items():
            function.argtypes = _SIGNATURES[name]
        # Release 0.1.0 lacks these.
        shares = getattr(library, f"{manifest.name}_output_shares", None)
        self.spares_outputs = shares is not None  # whether it knows BURNISH_UNWANTED
        pairs = ((output, shares(output)) for output in range(len(manifest.outputs))) if shares else ()
        self.shared_inputs = {output: each for output, each in pairs if each >= 0}  # by their positions
        self._inputs_fit = getattr(library, f"{manifest.name}_private_inputs_fit", None)
        if number_runs := getattr(library, f"{manifest.name}_private_number_runs", None):
            number_runs.argtypes = (c_void_p, c_int64)
            self.functions["private_number_runs"] = number_runs
        if use_openmp := getattr(library, f"{manifest.name}_private_use_openmp", None):
            use_openmp.argtypes = (c_void_p, c_void_p)
            self.functions["private_use_openmp"] = use_openmp
        if run_until := getattr(library, f"{manifest.name}_session_run_until", None):
            run_until.argtypes = (*_SIGNATURES["session_run"][:-1], ShouldStop, ctypes.py_object, POINTER(CError))
            self.functions["session_run_until"] = run_until
        if variant := getattr(library, f"{manifest.name}_session_variant", None):
            variant.argtypes, variant.restype = (c_void_p,), c_char_p
            self.functions["session_variant"] = variant
        self.call("check_cpu", where=file.where)
        if len(manifest.modules) > 1:  # Only then can it have an external back end's module.
            self.functions["private_init"] = library[f"{manifest.name}_private_init"]
            self._initialise_modules(file.where)

    def _initialise_modules(self, where: str) -> None:
        """Initialise the back ends' modules.

        If that fails, a shared library that they need may be in Python's own lib folder, where pip and conda install
        and the system's loader does not look. So load those libraries by their full paths, and try again.
        """
        with suppress(RunError):
            return self.call("private_init")
        for name in {name for module in self.manifest.modules for name in module.libraries}:
            with suppress(OSError):
                ctypes.CDLL(os.path.join(sys.prefix, "lib", name))
        try:
            self.call("private_init")
        except RunError as error:
            raise LibraryError(str(error), where=f"cannot load {where}") from None

    def call(self, name: str, *arguments: object, where: str = "") -> None:
        """Call a function that reports errors, and raise them."""
        error = CError()
        if status := self.functions[name](*arguments, byref(error)):
            kind = _ERRORS[status]
            # The C ABI has one status both for an input that breaks its declaration and for sizes that an operator
            # refuses. If the inputs fit, it was the operator.
            may_be_unsuited = kind is InputError and name in _INPUTS_AT
            if may_be_unsuited and self._inputs_fit and self._inputs_fit(*arguments[_INPUTS_AT[name]]):
                kind = UnsuitedShapesError
            raise kind(error.message.decode(errors="replace"), where=where)

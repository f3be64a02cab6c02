"""Decides which sessions are left to onnxruntime from the start."""

import os
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from burnish.inference.dropin import installation
from burnish.inference.settings import CPU_PROVIDER

# The CPU's build lists Azure's too, which only adds operators. Many programs ask for all that is listed.
_CPU_PROVIDERS = {CPU_PROVIDER, "AzureExecutionProvider"}


@dataclass(frozen=True, slots=True)
class Onnxruntime:
    """The real package, with the session class that it had before `install`."""

    module: ModuleType
    session_class: type[Any]


def obstacle(real: Onnxruntime, model: object, options: Any) -> str | None:
    """Why these arguments are better left to onnxruntime, if they are. It also has the errors for the wrong ones."""
    if not installation.current():  # A module may have imported the class before that.
        return "burnish has been uninstalled"
    if not isinstance(model, str | os.PathLike | bytes) or not isinstance(options, real.module.SessionOptions | None):
        return "the arguments are not those of onnxruntime"
    if not isinstance(model, bytes) and not os.path.isfile(model):
        return "the model is not in a regular file, so it cannot be read twice"
    if options and options.enable_profiling:
        return "the session's options ask for a profile of onnxruntime's nodes"
    return None


def accelerators(real: Onnxruntime, providers: object) -> set[str]:
    """The providers in the list that this build of onnxruntime has, other than the CPU's."""
    entries = providers if isinstance(providers, list | tuple) else ()
    names = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
    return {name for name in real.module.get_available_providers() if name in names} - _CPU_PROVIDERS


def accelerator_in_use(real: Onnxruntime, session: Any, wanted: set[str]) -> str | None:
    """A build for GPUs lists its providers even on a machine that has none. Its session then drops them."""
    in_use = set(session.get_providers())
    dropped = set(real.module.capi._pybind_state.get_available_providers()) - in_use
    names = (wanted | in_use) - dropped - _CPU_PROVIDERS
    return f"the session asks for {', '.join(sorted(names))}" if names else None


def names_devices(options: object) -> bool:
    """Whether providers were added to the options. Only a session can tell which."""
    return hasattr(options, "has_providers") and bool(options.has_providers())

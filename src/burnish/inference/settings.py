"""The options and providers that onnxruntime's users pass to a session."""

import os
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, fields
from enum import IntEnum
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

from burnish.errors import OptionError
from burnish.inference.notices import warn
from burnish.runtime.session import MOST_THREADS, check_threads
from burnish.target import usable_cores

CPU_PROVIDER = "CPUExecutionProvider"
DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"  # for a model that is given as bytes

Providers: TypeAlias = str | Sequence[str | tuple[str, dict[Any, Any]]]


class MissingEntryError(OptionError, RuntimeError):
    """Programs test for a configuration entry by catching onnxruntime's RuntimeError."""


class GraphOptimizationLevel(IntEnum):
    """Has no effect: burnish always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Has no effect: kernels run one after another, each on all of the threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Has no effect: the compiler orders the kernels."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """The threads, profiling, the overrides of dimensions by name and `DATA_FOLDER_KEY` have an effect."""

    intra_op_num_threads: int = 0  # 0 or less is one for each usable core
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str | os.PathLike[str] = ""
    dimension_overrides: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    config_entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, value: int, /) -> None:
        """Fix a named dimension, if the model has it."""
        self.dimension_overrides[name] = value

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int, /) -> None:
        """Has no effect: the dimension stays free, which gives the same results."""

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self.config_entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self.config_entries, key)

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        cause = f"burnish cannot call the operators in {path}, which is a library for onnxruntime"
        raise OptionError(cause, fix="define them with the session's `custom_ops`")

    def add_initializer(self, name: str, value: object, /) -> NoReturn:
        _refuse_weights("add_initializer")

    def add_external_initializers(self, names: Sequence[str], values: Sequence[object], /) -> NoReturn:
        _refuse_weights("add_external_initializers")

    def add_external_initializers_from_files_in_memory(self, *files: object) -> NoReturn:
        _refuse_weights("add_external_initializers_from_files_in_memory")


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """Only `terminate` has an effect. While it is true, the runs that were given these options fail."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config_entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self.config_entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self.config_entries, key)

    def add_active_adapter(self, adapter: object, /) -> NoReturn:
        _refuse_weights("add_active_adapter")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise MissingEntryError(f"these options have no entry {key!r}")
    return entries[key]


def _refuse_weights(method: str) -> NoReturn:
    cause = f"burnish compiles a model's weights into its library, so `{method}` cannot replace them"
    raise OptionError(cause, fix="save them in the model, or make them inputs")


def copy_options(given: Any) -> SessionOptions:
    """Copy burnish's options, or all that can be read of onnxruntime's.

    onnxruntime does not give back overrides of dimensions. They stay free, which changes no result of a run.
    """
    if isinstance(given, SessionOptions | None):
        return deepcopy(given) or SessionOptions()
    if isinstance(given, type) or not hasattr(given, "get_session_config_entry"):
        kind = f"{type(given).__module__}.{type(given).__name__}"
        raise OptionError(f"sess_options is a {kind}", fix="pass a SessionOptions, burnish's or onnxruntime's")
    names = [each.name for each in fields(SessionOptions) if each.init and hasattr(given, each.name)]
    options = SessionOptions(**{name: getattr(given, name) for name in names})
    with suppress(RuntimeError):  # It has no such entry.
        options.add_session_config_entry(DATA_FOLDER_KEY, given.get_session_config_entry(DATA_FOLDER_KEY))
    return options


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int, /) -> None:
    """Has no effect: burnish keeps no log."""


def disable_telemetry_events() -> None:
    """Has no effect: burnish sends none."""


def thread_count(options: SessionOptions) -> int:
    """Resolve the default to a number, so that it shares cache entries with an explicit request for that number."""
    threads = options.intra_op_num_threads
    is_default = isinstance(threads, Integral) and threads <= 0
    requested = None if is_default else check_threads(threads)
    return requested or min(usable_cores(), MOST_THREADS)


def check_providers(providers: Providers | None) -> None:
    """Warn if the list does not name the CPU. The session uses it anyway, as onnxruntime does."""
    if providers is None:
        return
    if isinstance(providers, str):
        providers = [providers]
    if not isinstance(providers, Sequence):
        raise OptionError(f"providers must be a list, not {providers!r}", fix=f"pass [{CPU_PROVIDER!r}]")
    names = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in providers]
    if names and CPU_PROVIDER not in names:
        warn(f"burnish lacks the providers {names}, and uses {CPU_PROVIDER} instead")

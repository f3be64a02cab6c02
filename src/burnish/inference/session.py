"""Defines `InferenceSession`. It imports the cache when a session is made, and the compiler only on a cache miss."""

import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish.errors import InputError
from burnish.inference.binding import IOBinding
from burnish.inference.description import ModelMetadata, NodeArg
from burnish.inference.feeds import Feed, check_names
from burnish.inference.notices import warn
from burnish.inference.runner import Runner
from burnish.inference.settings import (
    CPU_PROVIDER,
    DATA_FOLDER_KEY,
    Providers,
    RunOptions,
    SessionOptions,
    check_providers,
    copy_options,
    thread_count,
)
from burnish.inference.trace import Trace
from burnish.inference.values import OrtValue
from burnish.options import Options

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from onnx import ModelProto

    from burnish.compiler.frontend.reader import ModelSource
    from burnish.inference.variants import Variants
    from burnish.runtime.session import Session


class InferenceSession:
    """Compiles an ONNX model, or finds it in the disk cache, and runs it as onnxruntime's class of this name does.

    Options and values may be burnish's objects or onnxruntime's. Programs read onnxruntime's private attributes too,
    such as `_model_path` and `_providers`, so those have the same names here.
    """

    engine: str = "burnish"  # which one serves the next run; only a session made under `install` has another
    fallback_reason: str | None = None

    def __init__(
        self,
        path_or_bytes: "str | os.PathLike[str] | bytes | ModelProto",
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        disabled_optimizers: Iterable[str] | None = None,
        custom_ops: Mapping[str, Any] | None = None,
        exact: bool = False,
        precision: str = "float32",
        **kwargs: Any,  # As in onnxruntime, unknown keywords are ignored.
    ) -> None:
        settings = copy_options(sess_options)
        check_providers(providers)
        if path := settings.optimized_model_filepath:
            warn(f"burnish makes no optimised ONNX model, so it does not write {path}")
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options_initial = sess_options
        self._sess_options = settings if isinstance(sess_options, SessionOptions | None) else sess_options
        self._providers, self._fallback_providers = [CPU_PROVIDER], [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._enable_fallback = bool(kwargs.get("enable_fallback", True))
        self._run_trace = Trace(settings.profile_file_prefix) if settings.enable_profiling else None
        self._profiling_start_time_ns = self._run_trace.start_ns if self._run_trace else 0

        dims = settings.dimension_overrides
        threads = thread_count(settings)
        options = Options(dims, threads=threads, custom_ops=custom_ops or {}, exact=bool(exact), precision=precision)
        with self._traced("session_initialization"):
            self._variants = self._open_variants(_with_data_folder(path_or_bytes, settings), options)
        self._sess = Runner(self._variants, dims)
        self._inputs_meta = [each.argument for each in self._sess.inputs.values() if not each.optional]
        self._overridable_initializers = [each.argument for each in self._sess.inputs.values() if each.optional]
        self._outputs_meta = self._sess.outputs
        self._model_meta = ModelMetadata(**self._variants.summary.metadata)

    def _open_variants(self, source: "ModelSource", options: Options) -> "Variants":
        from burnish.inference.cache.cached_model import CachedModel
        from burnish.inference.variants import Variants

        # Python functions cannot be hashed into a key.
        return Variants(CachedModel(source, use_cache=not options.custom_ops), options)

    def _run_model(self, output_names: Iterable[str] | None, feed: Feed, run_options: object) -> list[Any]:
        """Every kind of run comes here. They do not call `run`, since a subclass's `run` may call them."""
        with self._traced("model_run"):
            return self._sess.run(output_names, feed, run_options)

    def _library_session(self) -> "Session":
        """A session of the library that serves all sizes, for `burnish.generate`."""
        return self._variants.general_session()

    def _traced(self, event: str) -> AbstractContextManager[None]:
        return self._run_trace.event(event) if self._run_trace else nullcontext()

    def _as_ort_value(self, name: str, result: object) -> OrtValue:
        if isinstance(result, np.ndarray):
            return OrtValue(result)
        return OrtValue(result, next(output.type for output in self._outputs_meta if output.name == name))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or for None all of them in the graph's order, as new arrays. A ZipMap's is a list."""
        return self._run_model(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = output_names or [output.name for output in self._outputs_meta]
        results = self._run_model(names, input_dict_ort_values, run_options)
        return [self._as_ort_value(name, result) for name, result in zip(names, results, strict=True)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise InputError(f"a {type(iobinding).__name__} is not a binding of burnish's", fix="use `io_binding()`")
        iobinding._run(self, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`. The error is "" on success.

        The feed's arrays must not change until then.
        """
        check_names(input_feed, self._sess.inputs)
        feed = dict(input_feed)

        def run_and_call_back() -> None:
            try:
                outputs, message = self._run_model(output_names, feed, run_options), ""
            except Exception as error:  # The caller would otherwise wait for ever.
                outputs, message = [], str(error) or repr(error)
            try:
                callback(outputs, user_data, message)
            except Exception:  # The executor would hide it.
                traceback.print_exc()

        _executor(os.getpid()).submit(run_and_call_back)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every run must be given."""
        return _copies(self._inputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model."""
        return _copies(self._overridable_initializers)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._outputs_meta)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._model_meta)

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """Checks the list as the constructor does. The session stays on the CPU."""
        check_providers(providers)

    def disable_fallback(self) -> None:
        """Has no effect: there is no other provider to fall back on."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        """Has no effect: there is no other provider to fall back on."""
        self._enable_fallback = True

    def get_session_options(self) -> SessionOptions:
        """A copy of the options. onnxruntime's own cannot be copied, so for those it is the object that was given."""
        return deepcopy(self._sess_options) if isinstance(self._sess_options, SessionOptions) else self._sess_options

    def end_profiling(self) -> str:
        """Stop profiling and write the profile. Return its path, or "" if the session was not profiling."""
        trace, self._run_trace = self._run_trace, None
        return trace.write() if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns


def _copies(arguments: Iterable[NodeArg]) -> list[NodeArg]:
    """Copy quickly, since many programs ask for the names of the inputs at every run."""
    return [NodeArg(each.name, each.type, each.shape.copy()) for each in arguments]


def _with_data_folder(source: "ModelSource", settings: SessionOptions) -> "ModelSource":
    """Give a model in memory the folder for its external data, if the options name one."""
    from burnish.compiler.frontend.content import read_content

    folder = settings.config_entries.get(DATA_FOLDER_KEY)
    if folder and not isinstance(source, str | os.PathLike) and (content := read_content(source)) and not content.path:
        return replace(content, path=Path(folder, "the model in memory").absolute())
    return source


@cache
def _executor(process: int) -> "Executor":
    """The threads for `run_async`. A forked child needs its own, since it inherits none of its parent's."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="burnish-run")

"""The session class that takes the place of onnxruntime's."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import cache, partial
from typing import Any

import numpy as np

from burnish.compiler.frontend.content import read_content
from burnish.errors import InputError, ModelError, OptionError
from burnish.inference.binding import IOBinding
from burnish.inference.cache.summary import Declaration
from burnish.inference.deferred import DeferredSession
from burnish.inference.description import ModelMetadata, NodeArg, tensor_type
from burnish.inference.dropin import installation
from burnish.inference.dropin.errors import STATUS_MODULE, MissingInputError
from burnish.inference.dropin.leaving import Onnxruntime, accelerator_in_use, accelerators, names_devices, obstacle
from burnish.inference.dropin.reference import Reference
from burnish.inference.dropin.source import Source
from burnish.inference.dropin.switch import Switch
from burnish.inference.dropin.watching import check_run_options, read_session_options
from burnish.inference.feeds import DeclaredInput, Feed, declare_input
from burnish.inference.notices import warn
from burnish.inference.session import InferenceSession
from burnish.inference.settings import CPU_PROVIDER, Providers, SessionOptions, check_providers
from burnish.inference.values import OrtValue, copy_into
from burnish.runtime.session import Session
from burnish.runtime.signature import DTYPE_CODES


class _Computed:
    """A read-only property that a subclass may still assign to, since it may have an `engine` of its own."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._function(instance)


class DropInSession(InferenceSession):
    """A session in one of three states, which `_sess` tells apart.

    - With fallback off, it is a plain session of burnish's.
    - With fallback on, `_sess` is a `Switch` between the two engines.
    - One that is *left to onnxruntime* has onnxruntime's attributes, and replacement.py gives it its methods.
    """

    _real: Onnxruntime | None = None  # None where burnish supplies the module
    _binding_class: type[IOBinding] = IOBinding
    _left_because: str | None = "onnxruntime made this session itself"  # until `__init__` says otherwise
    _plain: InferenceSession | None = None  # of the same model, once `burnish.generate` needs it
    _sess: Any

    fallback_reason: Any = _Computed(lambda self: self._why_onnxruntime())
    engine: Any = _Computed(lambda self: "onnxruntime" if self._why_onnxruntime() else "burnish")

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        self._left_because = None
        if not (real := self._real):
            super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
            return

        def open_onnxruntime(model: object) -> Any:
            return real.session_class(model, sess_options, providers, provider_options, **kwargs)

        fallback = not (installed := installation.current()) or installed.fallback
        reason = obstacle(real, path_or_bytes, sess_options) if fallback else None
        wanted = accelerators(real, providers)
        needs_onnxruntime = reason or wanted or names_devices(sess_options) or _writes_model(sess_options)
        opened = open_onnxruntime(path_or_bytes) if needs_onnxruntime else None
        if opened and (reason := reason or accelerator_in_use(real, opened, wanted)):
            self._leave_to(opened, reason)
            return
        try:
            settings = read_session_options(sess_options)
        except OptionError as error:
            if not fallback:
                raise
            self._leave_to(opened or open_onnxruntime(path_or_bytes), str(error))
            warn(f"{self._model_path or 'a model in memory'} stays on onnxruntime: {error}")
            return

        # Quantisers and optimisers make a session only to have a file written, so compiling waits for its first use.
        is_postponed, settings.optimized_model_filepath = _writes_model(sess_options), ""
        if fallback:
            wrapped = partial(Reference, value_class=real.module.OrtValue)
            open_deferred = partial(DeferredSession, sess_options=settings, **kwargs)
            self._sess = Switch(Source(path_or_bytes), open_deferred, lambda model: wrapped(open_onnxruntime(model)))
            if opened:
                self._sess.adopt(wrapped(opened))
            self._describe_as(opened if is_postponed else self._sess.start())
        elif is_postponed:
            self._sess = _Postponed(path_or_bytes, settings, kwargs)
            self._describe_as(opened)
        else:
            super().__init__(path_or_bytes, settings, providers, provider_options, **kwargs)
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options_initial, self._sess_options = sess_options, sess_options or real.module.SessionOptions()

    def _why_onnxruntime(self) -> str | None:
        return self._left_because or (self._sess.reason if isinstance(self._sess, Switch) else None)

    def _leave_to(self, session: object, reason: str) -> None:
        vars(self).update(vars(session))
        self._left_because = reason

    def _describe_as(self, session: Any) -> None:
        """Take the description of either engine's session. Without a copy, that would keep onnxruntime's alive."""

        def copied(arguments: Iterable[Any]) -> list[NodeArg]:
            return [NodeArg(each.name, each.type, list(each.shape)) for each in arguments]

        self._inputs_meta, self._outputs_meta = copied(session.get_inputs()), copied(session.get_outputs())
        self._overridable_initializers = copied(session.get_overridable_initializers())
        metadata = session.get_modelmeta()
        self._model_meta = ModelMetadata(**{each.name: getattr(metadata, each.name) for each in fields(ModelMetadata)})
        self._providers, self._fallback_providers = [CPU_PROVIDER], [CPU_PROVIDER]
        self._provider_options = {CPU_PROVIDER: {}}
        self._enable_fallback, self._run_trace, self._profiling_start_time_ns = True, None, 0
        self._sess.inputs = {  # `run_async` checks a feed's names against these.
            each.name: _declared(each, optional=each in self._overridable_initializers or "optional" in each.type)
            for each in (*self._inputs_meta, *self._overridable_initializers)
        }

    def _run_model(self, output_names: Iterable[str] | None, feed: Feed, run_options: object) -> list[Any]:
        if not isinstance(self._sess, Switch):  # That checks them itself, since it can fall back.
            check_run_options(run_options)
        try:
            return super()._run_model(output_names, feed, run_options)
        except InputError as error:
            raise self._told_apart(error, feed) from error.__cause__

    def _library_session(self) -> Session:
        """onnxruntime cannot stand in here, so this waits for the compiler, unless the cache has the library."""
        if self._left_because:
            raise ModelError(f"the session is left to onnxruntime: {self._left_because}", fix="use `burnish.compile`")
        if not isinstance(self._sess, Switch | _Postponed):
            return super()._library_session()
        if self._plain is None:
            settings = read_session_options(self._sess_options_initial)
            settings.optimized_model_filepath = ""
            self._plain = InferenceSession(self._model_path or self._model_bytes or b"", settings)
        return self._plain._library_session()

    def run_async(
        self, output_names: Any, input_feed: Feed, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        try:
            super().run_async(output_names, input_feed, callback, user_data, run_options)
        except InputError as error:
            raise self._told_apart(error, input_feed) from None

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        try:
            super().run_with_iobinding(iobinding, run_options)
        except Exception as error:
            if type(error) is not ValueError and type(error).__module__ != STATUS_MODULE:
                raise
            # A plain run of onnxruntime's has failed. With a binding of its own, it would have raised this.
            raise RuntimeError(f"Error in execution: {error}") from None

    def _told_apart(self, error: InputError, feed: Feed) -> InputError:
        is_missing = isinstance(feed, Mapping) and any(each.name not in feed for each in self._inputs_meta)
        return MissingInputError(str(error)) if is_missing else error

    def _as_ort_value(self, name: str, result: object) -> OrtValue:
        """Give onnxruntime's own class where it can hold the result, since the program may pass it on to that."""
        if not (self._real and isinstance(result, np.ndarray) and result.dtype.name in DTYPE_CODES):
            return super()._as_ort_value(name, result)
        # A value that only borrowed the array would not keep it alive for the views that `numpy()` gives.
        element_type = result.dtype.type if result.dtype.kind in "fiub" else DTYPE_CODES[result.dtype.name]
        value: OrtValue = self._real.module.OrtValue.ortvalue_from_shape_and_type(list(result.shape), element_type)
        copy_into(value, result)
        return value

    def io_binding(self) -> IOBinding:
        return self._binding_class(self)

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> OrtValue:
        value_class: type[OrtValue] = self._real.module.OrtValue if self._real else OrtValue
        return value_class.ortvalue_from_shape_and_type(*arguments, **keywords)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Has no effect, as with onnxruntime's provider for the CPU."""

    def set_providers(self, providers: Providers | None = None, provider_options: Any = None) -> None:
        """Start again if the list names an accelerator. Otherwise the session stays on the CPU."""
        if self._real and accelerators(self._real, providers):
            model = self._model_path or self._model_bytes
            DropInSession.__init__(self, model, self._sess_options_initial, providers, provider_options)
        else:
            check_providers(providers)


class _Postponed:
    """A plain session of burnish's that is compiled by its first run."""

    def __init__(self, model: Any, settings: SessionOptions, keywords: Mapping[str, Any]) -> None:
        self._open = cache(partial(InferenceSession, read_content(model), settings, **keywords))  # type: ignore[arg-type]

    def run(self, output_names: Iterable[str] | None, feed: Feed, run_options: object) -> list[Any]:
        return self._open()._run_model(output_names, feed, run_options)


def _declared(argument: NodeArg, optional: bool) -> DeclaredInput:
    dtype = next((name for name in DTYPE_CODES if tensor_type(name) == argument.type), "object")
    return declare_input(Declaration(argument.name, dtype, argument.shape, optional, unused=True), {})


def _writes_model(options: object) -> bool:
    return bool(getattr(options, "optimized_model_filepath", ""))

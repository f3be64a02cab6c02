"""Defines `InferenceSession`. It imports the cache when a session is made, and the compiler only on a cache miss."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, NDArray

from burnish.errors import OptionError
from burnish.inference.description import ModelMetadata, NodeArg, describe_value, refine_output
from burnish.inference.settings import (
    CPU_PROVIDER,
    Providers,
    RunOptions,
    SessionOptions,
    check_providers,
    thread_count,
)
from burnish.options import Options

if TYPE_CHECKING:
    from onnx import ModelProto

    from burnish.compiler.frontend.reader import ModelSource
    from burnish.inference.variants import Variants


class InferenceSession:
    """Compiles an ONNX model, or finds it in the disk cache, and runs it as onnxruntime's class of this name does."""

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
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            kind = f"{type(sess_options).__module__}.{type(sess_options).__name__}"
            raise OptionError(f"sess_options is a {kind}", fix="pass a burnish.SessionOptions")
        check_providers(providers)
        self._settings = deepcopy(sess_options) or SessionOptions()
        if path := self._settings.optimized_model_filepath:
            warnings.warn(f"burnish makes no optimised ONNX model, so it does not write {path}", stacklevel=2)
        dims = self._settings.dimension_overrides
        threads = thread_count(self._settings)
        options = Options(dims, threads=threads, custom_ops=custom_ops or {}, exact=bool(exact))
        self._variants = self._open(path_or_bytes, options)
        self._inputs = self._variants.inputs
        self._metadata = ModelMetadata(**self._variants.summary.metadata)
        self._outputs = [describe_value(declared, dims) for declared in self._variants.summary.outputs]
        if compiled := self._variants.outputs:
            names = {name for declared in self._inputs.values() for name in declared.dim_names}
            self._outputs = [refine_output(*pair, names) for pair in zip(self._outputs, compiled, strict=True)]

    def _open(self, source: "ModelSource", options: Options) -> "Variants":
        from burnish.inference.cache.cached_model import CachedModel
        from burnish.inference.variants import Variants

        # Python functions cannot be hashed into a key.
        return Variants(CachedModel(source, use_cache=not options.custom_ops), options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """The named outputs, or for None all of them in the graph's order, as new arrays."""
        return self._variants.run(output_names, input_feed)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every run must be given."""
        return [deepcopy(declared.argument) for declared in self._inputs.values() if not declared.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model."""
        return [deepcopy(declared.argument) for declared in self._inputs.values() if declared.optional]

    def get_outputs(self) -> list[NodeArg]:
        return deepcopy(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._metadata)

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

    def get_session_options(self) -> SessionOptions:
        return deepcopy(self._settings)

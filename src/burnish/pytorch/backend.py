"""The back end of `torch.compile(module, backend="burnish")`, which PyTorch finds through an entry point."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from burnish.errors import BadValueError, InputError, ModelError, OptionError, suggest
from burnish.options import Options
from burnish.pytorch import require_packages
from burnish.pytorch.caching import translate
from burnish.pytorch.capture import Capture
from burnish.pytorch.freezing import Freezer
from burnish.pytorch.translation import Translation
from burnish.pytorch.watching import WATCHER

OPTIONS = ("exact", "precision", "db", "records", "hub")
MOST_TRANSLATIONS = 8  # of one graph
GROSS_ERROR = 0.05  # relative to an output's largest value: more than rounding explains, even in bfloat16

_warned: WeakSet[Any] = WeakSet()


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`options` are keywords of `burnish.compile`. `mode` names a preset of Inductor's, and has no effect."""
    require_packages()
    for name in options or {}:
        if name not in OPTIONS:
            raise OptionError(f"the back end has no option {name!r}", fix=suggest(name, OPTIONS))
    fallback = _Fallback(module)
    try:
        capture = Capture(module, example_inputs)
    except ModelError as error:
        fallback.reason = str(error)
        return fallback
    if not capture.results:  # It only takes views or sizes.
        return module.forward
    return _CompiledGraph(capture, Options.of(**options or {}), fallback)


class _Fallback:
    """Runs a graph in PyTorch. All the graphs of one call of `torch.compile` give one warning between them."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self.reason = module, ""
        translator = InstructionTranslator.current_tx()
        self._owner = translator.output.compiler_fn  # Each call of `torch.compile` wraps the back end anew.
        self._code = translator.f_code  # the user's function, to which the warning points

    def __call__(self, *arguments: Any) -> Any:
        self.warn()
        return self.module.forward(*arguments)

    def warn(self) -> None:
        if self._owner not in _warned:
            _warned.add(self._owner)
            message = f"burnish leaves a graph to PyTorch: {self.reason}"
            warnings.warn_explicit(message, UserWarning, self._code.co_filename, self._code.co_firstlineno)


@dataclass(slots=True)
class _Variant:
    """One translation of a graph. Other floats need another, as do sizes that its export did not allow for."""

    translation: Translation
    floats: Mapping[int, float]  # the arguments that were taken for constants, by their positions
    freezer: Freezer
    needs_check: bool  # whether its results are still to be compared with PyTorch's

    def serves(self, sizes: Sequence[int], floats: Mapping[int, float]) -> bool:
        same_floats = all(floats[position] == value for position, value in self.floats.items())
        return same_floats and self.translation.holds_for(sizes)


class _CompiledGraph:
    """Compiles at its first call, when Dynamo has finished: the exporter does its own tracing."""

    def __init__(self, capture: Capture, options: Options, fallback: _Fallback) -> None:
        self._capture, self._options, self._fallback = capture, options, fallback
        self._variants: list[_Variant] = []
        self._may_add_variants = True

    def __call__(self, *given: Any) -> Any:
        capture = self._capture
        arguments = (*given, *capture.held)
        variant = self._choose_variant(arguments)
        if variant is None:
            return self._fallback(*given)
        try:
            outputs = capture.outputs.make(arguments, variant.freezer.run(arguments))
            if variant.needs_check:
                _check(outputs, self._fallback.module.forward(*given))
                variant.needs_check = False
        except ModelError as error:  # The compiler refused it, or its results are wrong.
            self._variants, self._may_add_variants = [], False
            self._fallback.reason = str(error)
            return self._fallback(*given)
        except (InputError, BadValueError) as error:
            # Most likely PyTorch refuses these inputs too, and its exception is the one that the caller expects.
            outputs = self._fallback.module.forward(*given)
            self._fallback.reason = f"its library refused the inputs ({error})"
            self._fallback.warn()
            return outputs
        if capture.final_grad_mode is not None:
            torch._C._set_grad_enabled(capture.final_grad_mode)
        return outputs

    def _choose_variant(self, arguments: Sequence[Any]) -> _Variant | None:
        """Find or make the variant for these arguments. None leaves the call to PyTorch."""
        sizes = [place.read(arguments) for place in self._capture.varying_sizes.values()]
        floats = {position: arguments[position].item() for position in self._capture.floats}
        if variant := self._find_variant(sizes, floats):
            return variant
        with WATCHER.lock:
            variant = self._find_variant(sizes, floats)  # Another thread may have made it meanwhile.
            if variant is None and self._may_add_variants:
                try:
                    variant = self._add_variant(arguments, floats)
                except ModelError as error:
                    self._may_add_variants = False
                    self._fallback.reason = str(error)
            return variant

    def _find_variant(self, sizes: Sequence[int], floats: Mapping[int, float]) -> _Variant | None:
        return next((variant for variant in self._variants if variant.serves(sizes, floats)), None)

    def _add_variant(self, arguments: Sequence[Any], floats: Mapping[int, float]) -> _Variant:
        if len(self._variants) >= MOST_TRANSLATIONS:
            raise ModelError("its export holds only for some sizes, and new ones keep coming")
        # A float is a constant until it is seen to vary.
        before = self._variants[-1].floats if self._variants else floats
        steady = {position: value for position, value in floats.items() if before.get(position) == value}
        translation = translate(self._capture, arguments, steady, attempt=len(self._variants))
        freezer = Freezer(self._capture, translation, self._options)
        variant = _Variant(translation, steady, freezer, needs_check=self._options.precision == "float32")
        self._variants.append(variant)
        return variant


def _check(outputs: Sequence[Any], expected: Sequence[Any]) -> None:
    """Guard against a mistake of the exporter's. Integers and half precision may differ by rounding alone."""
    for got, want in zip(outputs, expected, strict=True):
        if not isinstance(want, torch.Tensor):
            continue
        if got.shape != want.shape:
            raise ModelError(f"its export gives the shape {list(got.shape)}, where PyTorch gives {list(want.shape)}")
        if want.dtype in (torch.float32, torch.float64) and want.numel() > 0:
            largest = want.nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()
            if not torch.allclose(got, want, rtol=0, atol=GROSS_ERROR * max(largest, 1e-2), equal_nan=True):
                raise ModelError("the results of its export differ from PyTorch's")

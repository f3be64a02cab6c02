"""Defines `install` and `uninstall`.

Nothing heavy is imported until the program imports onnxruntime. So a program can still set variables such as
$OMP_NUM_THREADS before numpy reads them, and a child process that runs no model pays nothing.
"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from burnish.errors import OptionError

PACKAGE = "onnxruntime"


class Installation:
    """An import finder that adapts onnxruntime once it is imported, or supplies it if it is not installed."""

    def __init__(self, fallback: bool) -> None:
        self.fallback = fallback
        self.undo = ExitStack()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name != PACKAGE:
            return None
        if spec := self._find_onnxruntime():
            spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
            return spec
        return ModuleSpec(PACKAGE, _SupplyingLoader(), origin="burnish", is_package=True)  # type: ignore[arg-type]

    def find_distributions(self, context: Any = None) -> list[object]:
        """Answer `importlib.metadata`, through which programs check that onnxruntime is there and recent enough."""
        name = getattr(context, "name", None)
        if (name or PACKAGE).lower() != PACKAGE or self._find_onnxruntime():
            return []
        from burnish.inference.dropin.distribution import SuppliedDistribution

        return [SuppliedDistribution()]

    def invalidate_caches(self) -> None:
        """`importlib` calls this on every finder. This one has no cache."""

    def _find_onnxruntime(self) -> ModuleSpec | None:
        """Ask the later finders. A mere folder of that name, such as pip may leave behind, does not count."""
        position = sys.meta_path.index(self)
        with suppress(ImportError):  # A finder may hide a package in this way.
            for finder in sys.meta_path[position + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(PACKAGE, None)):
                    return spec if spec.origin else None
        return None


class _AdaptingLoader:
    """Stands in for onnxruntime's own loader until the package has been executed."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adapt(module)


class _SupplyingLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        from burnish.inference.dropin.supplied import supply

        supply(module, _installation.undo if _installation else ExitStack())


_installation: Installation | None = None


def current() -> Installation | None:
    return _installation


def install(fallback: bool = True) -> None:
    """From now on, have `onnxruntime.InferenceSession` make burnish's sessions.

    With `fallback`, onnxruntime serves while another process compiles, and whatever burnish cannot serve. Without it,
    a session waits for its compilation, and a refusal is an error. A second call only changes that choice.
    """
    global _installation
    if not isinstance(fallback, bool):
        raise OptionError(f"fallback must be True or False, not {fallback!r}")
    if _installation:
        _installation.fallback = fallback
        return
    _installation = Installation(fallback)
    sys.meta_path.insert(0, _installation)
    _installation.undo.callback(sys.meta_path.remove, _installation)
    if module := sys.modules.get(PACKAGE):
        _adapt(module)


def uninstall() -> None:
    """Undo `install`, if it is in force. The sessions that were made meanwhile keep working."""
    global _installation
    if installation := _installation:
        _installation = None
        installation.undo.close()


def _adapt(module: ModuleType) -> None:
    if _installation:
        from burnish.inference.dropin.replacement import replace_session_class

        replace_session_class(module, _installation.undo)

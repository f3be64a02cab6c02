"""Takes models from PyTorch: modules, exported programs and the graphs of `torch.compile`.

This file does not import PyTorch, and nothing imports the package's other files until a model needs them.
"""

import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from burnish.errors import BurnishError, OptionError

if TYPE_CHECKING:
    from burnish.compiler.frontend.reader import ModelSource


def require_packages() -> None:
    if missing := [name for name in ("torch", "onnxscript") if not importlib.util.find_spec(name)]:
        raise BurnishError(
            f"a model from PyTorch needs {' and '.join(missing)}", fix="install burnish's extra `pytorch`"
        )


def is_saved_program(model: object) -> bool:
    """It goes by the name alone, since loading such a file can run code: one that is named .onnx never does."""
    return isinstance(model, str | os.PathLike) and os.fsdecode(model).endswith(".pt2")


def is_live_model(model: object) -> bool:
    """Whether it is a module or an exported program, whose weights the caller can still change."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def as_onnx(
    model: Any, example_inputs: object = None, dynamic_shapes: object = None, *, copy_weights: bool = False
) -> "ModelSource":
    """Convert a model from PyTorch, and return any other as it is. By default the weights are views of PyTorch's."""
    is_module = is_live_model(model) and isinstance(model, sys.modules["torch"].nn.Module)
    if not is_module and (example_inputs is not None or dynamic_shapes is not None):
        cause = f"`example_inputs` and `dynamic_shapes` go with a torch.nn.Module, not with {type(model).__name__}"
        raise OptionError(cause, fix="leave them out")
    if not is_live_model(model) and not is_saved_program(model):
        source: ModelSource = model
        return source
    require_packages()
    from burnish.pytorch.models import convert_model

    return convert_model(model, example_inputs, dynamic_shapes, copy_weights)

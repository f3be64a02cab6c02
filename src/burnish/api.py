"""`burnish.compile`, which imports the compiler only when it is called."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from burnish.model import CompiledModel
from burnish.options import Options

if TYPE_CHECKING:
    from onnx import ModelProto


def compile(
    model: "str | os.PathLike[str] | bytes | ModelProto",
    *,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str = "native",
    threads: int | None = None,
    name: str = "model",
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    exact: bool = False,
) -> CompiledModel:
    """Compile an ONNX model, given as a path, bytes or a ModelProto.

    Args:
        dims: Fixes named dimensions, or bounds them as (lowest, highest). The others stay free.
        shapes: Fixes the whole shape of inputs.
        target: The CPU to compile for.
        threads: The count to schedule for, and the sessions' default. Default: the usable cores.
        name: The prefix of every exported C symbol.
        custom_ops: The user's operators, by "domain.OpType", written with `burnish.expr`.
        exact: Computes every convolution as a direct sum, with no Winograd transform.
    """
    from burnish.pipeline import compile_model

    return CompiledModel(
        compile_model(model, Options(dims or {}, shapes or {}, target, threads, name, custom_ops or {}, exact))
    )

"""Builds one kernel into a small library of its own, so that the tuner can check and time it."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from burnish.compiler.codegen.llvm import emit_exports, emit_kernel, emit_module
from burnish.compiler.codegen.objects import ObjectCompiler
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.index import Symbol
from burnish.compiler.ir.program import Recipe
from burnish.compiler.linking.build_functions import BuildFunction
from burnish.compiler.linking.platforms import object_format
from burnish.compiler.linking.platforms.objects import PLACEHOLDER_SYMBOL
from burnish.compiler.schedule.plans import Lowered, Signature
from burnish.errors import BuildError
from burnish.target import Target

TABLE_SYMBOL = "burnish_functions"


@dataclass(frozen=True, slots=True)
class Artifact:
    """The library's bytes, and what a caller must know to run the kernel in it."""

    content: bytes
    output_format: str
    entries: tuple[Signature, ...]  # one for each function in the library's table; they run in order
    made_from: Mapping[Tensor, tuple[Tensor, tuple[Recipe, ...]]]  # each derived constant's source and recipes


@lru_cache(maxsize=256)  # the kernel cache may be turned off
def _object_of(module: str, target: Target) -> bytes:
    return ObjectCompiler(target, is_parallel=False).result(module)  # the tuner has a process for each core already


def build_artifact(lowered: Lowered, symbols: Sequence[Symbol], target: Target, build_func: BuildFunction) -> Artifact:
    """Compile and link a lowered kernel.

    Each LLVM function is an object of its own, from the cache that `compile` uses, since candidates share most of them.
    """
    width = len(PLACEHOLDER_SYMBOL) - len("function_")
    names = [f"function_{number:0{width}}" for number in range(len(lowered.functions))]
    definitions = [
        (name, definition)
        for name, function in zip(names, lowered.functions, strict=True)
        for definition in emit_kernel(PLACEHOLDER_SYMBOL, function, tuple(symbols), target)
    ]
    definitions.append((TABLE_SYMBOL, emit_exports(TABLE_SYMBOL, names)))
    objects = [_object_of(emit_module([each], target), target) for _, each in definitions]
    with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
        paths = [Path(folder, f"{each.name.replace(PLACEHOLDER_SYMBOL, name)}.o") for name, each in definitions]
        for path, (name, _), content in zip(paths, definitions, objects, strict=True):
            path.write_bytes(object_format(target.triple).renamed(content, name))
        output = Path(folder, f"kernel.{build_func.output_format}")
        build_func(str(output), list(map(str, paths)))
        if not output.is_file():
            raise BuildError("the build function did not write its output")
        content = output.read_bytes()
    interface = lowered.interface
    return Artifact(content, build_func.output_format, interface.signatures, interface.derived)

"""Compiles a model as often as a session needs."""

import os
import threading
from collections.abc import Collection

from onnx import ModelProto

from burnish.frontend.reader import ModelFile, ModelSource, read_model
from burnish.model import CompiledModel
from burnish.options import Options

# A fork waits for this, or the child could inherit locks, LLVM's among them, that no thread of its own will release.
COMPILING = threading.RLock()
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


class CachedModel:
    def __init__(self, source: ModelSource) -> None:
        self.file = read_model(source)

    def compile(self, options: Options, overridden: Collection[str] = ()) -> CompiledModel:
        from burnish.pipeline import compile_model

        with COMPILING:
            return CompiledModel(compile_model(_without_initializers(self.file, overridden), options))


def _without_initializers(file: ModelFile, names: Collection[str]) -> ModelFile:
    if not names:
        return file
    proto = ModelProto()
    proto.CopyFrom(file.proto)
    for position in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[position].name in names:
            del proto.graph.initializer[position]
    return ModelFile(proto, file.folder)

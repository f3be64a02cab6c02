"""Reads an ONNX model in any of its encodings, and normalises it for the importer."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from onnx import ModelProto

from burnish.compiler.frontend.content import ModelContent, data_folder, read_content
from burnish.compiler.frontend.encodings import decode_model
from burnish.compiler.frontend.repairs import repair, scan_model
from burnish.compiler.frontend.tensors import element_type, read_array
from burnish.compiler.frontend.wire import LiftedData
from burnish.errors import ModelError

__all__ = ["ModelFile", "ModelSource", "element_type", "read_array", "read_model"]


@dataclass(frozen=True, slots=True)
class ModelFile:
    """A parsed model, with what is needed to find the data of its tensors."""

    proto: ModelProto  # its strings are valid UTF-8, and its tensors dense
    folder: Path | None  # where its external data lies
    data_files: frozenset[str] = frozenset()  # as the model names them: they may be missing or outside the folder
    lifted: LiftedData = field(default_factory=dict)  # the data of large tensors, for which `proto` has placeholders
    limits: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # of free dimensions; ONNX cannot state them


ModelSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | ModelContent | ModelFile


def read_model(source: ModelSource) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    lifted: LiftedData = {}
    if content := read_content(source):
        path, where = content.path, content.where
        proto, lifted = decode_model(content.data, where)
    elif isinstance(source, ModelProto):
        proto, path, where = source, None, "the model"
    else:
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not proto.graph.output:
        raise ModelError("it has no graph with outputs", where=where, fix="check that it is a whole ONNX model")

    found = scan_model(proto)
    folder = None if path is None else data_folder(path, found.data_files)
    if found.needs_repair:
        if proto is source:  # the caller's object must not be modified
            proto = ModelProto()
            proto.CopyFrom(source)
        repair(proto, folder)
    return ModelFile(proto, folder, found.data_files, lifted)

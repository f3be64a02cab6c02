"""Keeps the translations of graphs in the disk cache, so that a later process need not export them again."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
from torch.fx import GraphModule, Node

from burnish.errors import ModelError
from burnish.inference.cache.folder import configured_folder, read_entry
from burnish.inference.cache.keys import describe_compiler
from burnish.pytorch.capture import Capture
from burnish.pytorch.translation import Translation

_LITERALS = (Node, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


def translate(capture: Capture, arguments: Sequence[Any], floats: Mapping[int, float], attempt: int) -> Translation:
    """Find a translation that holds for these arguments in the cache, or export one.

    `floats` are the arguments to take for constants. A graph has several translations if the export assumes too much
    of its sizes, and `attempt` counts them.
    """
    sizes = [place.read(arguments) for place in capture.varying_sizes.values()]
    folder = configured_folder() if _is_self_contained(capture.computation) else None
    key = _cache_key(capture, floats, attempt)
    if folder and (entry := folder.find(key)):
        with suppress(OSError):  # It may have been evicted since `find`.
            cached = Translation.decode(read_entry(entry))
            if cached.holds_for(sizes):
                return cached

    from burnish.pytorch.tracing import export_graph  # Importing the exporter takes over a second.

    translation = export_graph(capture, arguments, floats)
    if not translation.holds_for(sizes):
        raise ModelError(f"its export holds only if {translation.guard}")
    if folder:
        with suppress(OSError), folder.drafting(key) as draft:  # Compiling the library warns of an unusable folder.
            draft.write_bytes(translation.encode())
            folder.keep(key, draft)
    return translation


def _cache_key(capture: Capture, floats: Mapping[int, float], attempt: int) -> str:
    code = [module.code for module in capture.computation.modules() if isinstance(module, GraphModule)]
    signature = [capture.tensors, capture.symbols, capture.results, floats]
    versions = [describe_compiler(), torch.__version__, torch.version.git_version, metadata.version("onnxscript")]
    return hashlib.sha256(repr([code, signature, attempt, torch.get_default_dtype(), versions]).encode()).hexdigest()


def _is_self_contained(module: torch.nn.Module) -> bool:
    """Whether the graph's text says all that it does. A function or an operator of the user's may have been edited."""
    if not isinstance(module, GraphModule):
        return False
    operands: list[object] = []
    for node in module.graph.nodes:
        torch.fx.node.map_aggregate((node.args, node.kwargs), operands.append)
        if node.op == "get_attr" and not isinstance(getattr(module, node.target, None), GraphModule):
            return False
        if node.op == "call_function" and not _is_built_in(node.target):
            return False
    are_literals = all(isinstance(operand, _LITERALS) for operand in operands)
    return are_literals and all(map(_is_self_contained, module.children()))


def _is_built_in(function: object) -> bool:
    home = getattr(function, "__module__", None) or ""
    if home.startswith(("torch._ops.", "torch.ops.")):  # The user's operators are registered here too.
        return home.endswith((".aten", ".higher_order"))
    return home.partition(".")[0] in ("torch", "_operator", "math", "builtins", "burnish")

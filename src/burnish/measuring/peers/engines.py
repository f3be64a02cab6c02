"""Opens a model in burnish or in a peer. A peer runs at its best settings, by default in float32, with no telemetry."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from burnish.errors import BurnishError, OptionError, suggest
from burnish.model import load

Feeds: TypeAlias = Mapping[str, NDArray[Any]]
RunFunction: TypeAlias = Callable[[], list[NDArray[Any]]]


def _import_peer(name: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # OpenVINO then uses its own stub
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BurnishError(f"{name} is not installed", fix=f"run `pip install {name}`") from error


def _burnish(path: Path, feeds: Feeds, threads: int, dims: Mapping[str, int]) -> RunFunction:
    session = load(path).session(threads)
    return lambda: session.run(None, feeds)


def _onnxruntime(path: Path, feeds: Feeds, threads: int, dims: Mapping[str, int]) -> RunFunction:
    onnxruntime = _import_peer("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: list(session.run(None, dict(feeds)))


def _openvino(path: Path, feeds: Feeds, threads: int, dims: Mapping[str, int], precision: str = "f32") -> RunFunction:
    core = _import_peer("openvino").Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(dict(feeds), share_inputs=True, share_outputs=True).to_tuple())


_OPENERS: dict[str, Callable[..., RunFunction]] = {
    "burnish": _burnish,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "openvino-bf16": partial(_openvino, precision="bf16"),
}
PEERS = ("onnxruntime", "openvino")


def check_peer(name: str) -> None:
    if name not in PEERS:
        raise OptionError(f"there is no peer {name!r}", fix=suggest(name, PEERS))


def open_engine(
    engine: str, path: Path, feeds: Feeds, threads: int, dims: Mapping[str, int]
) -> tuple[RunFunction, list[NDArray[Any]]]:
    """Return a function that runs the model on `feeds`, and its first results. `dims` are the fixed dimensions."""
    try:
        run = _OPENERS[engine](path, feeds, threads, dims)
        return run, run()
    except Exception as error:  # the peers' errors have no common base
        if engine == "burnish" or isinstance(error, BurnishError):
            raise
        raise BurnishError(str(error).strip(), where=f"{engine} cannot run {path}") from error

"""Compiles the published MiniLM, checks it against onnxruntime, and times both. `make demo` runs this."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

FOLDER = Path("build/demo")


def built_in_model() -> Path:
    """One feed-forward block of a transformer, with seeded weights."""
    graph = onnx.parser.parse_graph("""
        block (float[batch_size, sequence_length, 384] x) => (float[batch_size, sequence_length, 384] y) {
            wide = MatMul(x, up)
            active = Gelu(wide)
            narrow = MatMul(active, down)
            total = Add(narrow, x)
            y = LayerNormalization(total, scale)
        }""")
    random = np.random.default_rng(0)
    for name, shape in {"up": (384, 1536), "down": (1536, 384), "scale": (384,)}.items():
        weights = random.standard_normal(shape) / np.sqrt(shape[0])
        graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), name))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)
    onnx.save(model, FOLDER / "block.onnx")
    return FOLDER / "block.onnx"


def demo_model() -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:  # the hub's client raises many kinds
        print(f"warning: cannot fetch MiniLM ({type(error).__name__}); using a small built-in model", file=sys.stderr)
        return built_in_model()


def burnish(*arguments: object) -> None:
    print("\n$ burnish", *arguments, flush=True)
    if status := subprocess.call([sys.executable, "-m", "burnish", *map(str, arguments)]):
        sys.exit(status)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    model, library = demo_model(), FOLDER / "model.so"
    burnish("compile", model, "-o", library)
    burnish("verify", library, "--against", model)
    burnish("bench", library, "--against", model, "--vs", "onnxruntime")

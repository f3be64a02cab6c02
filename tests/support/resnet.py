"""The published ResNet-18, as a graph that is written here, since exporting it would need PyTorch."""

import json
from pathlib import Path

import numpy as np
from models import parse


def _published_weights():
    """A safetensors file is the length of a JSON table, that table, and the data."""
    from huggingface_hub import hf_hub_download

    content = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    data, table = memoryview(content)[start:], json.loads(content[8:start])
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], np.float32).reshape(entry["shape"])
        for name, entry in table.items()
        if entry.get("dtype") == "F32"
    }


def resnet18():
    weights, lines = _published_weights(), []

    def node(operator, *inputs):
        lines.append(f"t{len(lines)} = {operator}({', '.join(map(json.dumps, inputs))})")
        return f"t{len(lines) - 1}"

    def convolution(x, name, norm, stride=1):
        pads = [weights[f"{name}.weight"].shape[-1] // 2] * 4
        y = node(f"Conv<strides={[stride] * 2}, pads={pads}>", x, f"{name}.weight")
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", y, *parts)

    x = node("Relu", convolution("x", "conv1", "bn1", 2))
    x = node("MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>", x)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = node("Relu", convolution(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = convolution(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = convolution(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", node("Add", x, y))
    y = node("Gemm<transB=1>", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias")
    return parse(f"g (float[1, 3, 224, 224] x) => (float[1, 1000] {y}) {{ {' '.join(lines)} }}", **weights)

"""The benchmark's models: where each comes from, and the inputs that it is timed on.

`python benchmarks/suite.py FOLDER [NAME ...]` fetches or exports the models that FOLDER lacks.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]
Free = dict[str, dict[int, str]]  # for each input, the names of the axes that stay free


def floats(name: str, *shape: int) -> Feeds:
    return {name: np.random.default_rng(0).standard_normal(shape).astype(np.float32)}


def tokens(length: int, *, batch: int = 1, types: bool = True) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length), dtype=np.int64)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feeds | {"token_type_ids": np.zeros_like(ids)} if types else feeds


def targets(length: int) -> Feeds:
    return {"decoder_input_ids": tokens(length)["input_ids"]}


def past(length: int, layers: int = 6) -> Feeds:
    """distilgpt2's key/value cache."""
    return {f"past_{n}": floats("x", 1, 12, length, 64)["x"] for n in range(2 * layers)}


def export(network, feeds: Feeds, path: Path, call: Callable, *, dynamo: bool = True, free: Free | None = None) -> None:
    """Write `call(network, **feeds)`, weights included, to one file."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *values):
            return call(self.network, **dict(zip(feeds, values, strict=True)))

    axes = {"dynamic_shapes": (tuple(map(free.get, feeds)),)} if free and dynamo else {"dynamic_axes": free}
    torch.onnx.export(
        Wrapper().eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        output_names=["output"],
        opset_version=20 if dynamo else 17,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **axes,
    )


def first_output(network, **inputs):
    return network(**inputs)[0]


def without_cache(network, **inputs):
    return network(**inputs, use_cache=False)[0]


def classes_and_boxes(network, **inputs):
    return tuple(network(**inputs)[:2])


def with_cache(network, input_ids, attention_mask, **keys_and_values):
    """The last position's logits, then the longer cache."""
    import transformers

    cache, tensors = transformers.DynamicCache(), list(keys_and_values.values())
    for layer in range(len(tensors) // 2):
        cache.update(*tensors[2 * layer : 2 * layer + 2], layer)
    result = network(input_ids, attention_mask=attention_mask, past_key_values=cache, use_cache=True, logits_to_keep=1)
    return result.logits, *(each for layer in result.past_key_values.layers for each in (layer.keys, layer.values))


def pretrained(kind, repository, feeds: Feeds, path: Path, call=first_output, attention=None, **how) -> None:
    import torch
    import transformers

    network = getattr(transformers, kind).from_pretrained(
        repository, dtype=torch.float32, attn_implementation=attention
    )
    export(network, feeds, path, call, **how)


def seeded_mobilenet(feeds: Feeds, path: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000)
    network = transformers.MobileNetV2ForImageClassification(config)
    # With default statistics the activations vanish, and would hide wrong results.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.randn(8, 3, 224, 224))
    export(network, feeds, path, first_output)


def detr(feeds: Feeds, path: Path, **how) -> None:
    """DETR's published transformer on a published ResNet-50. Its own backbone needs timm and torchvision."""
    import transformers

    backbone = transformers.AutoBackbone.from_pretrained("microsoft/resnet-50", out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone.config, num_labels=91)
    network = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", config=config)
    (own,) = (module for module in network.modules() if isinstance(module, type(backbone)))
    assert not own.load_state_dict(backbone.state_dict(), strict=False).missing_keys
    export(network, feeds, path, classes_and_boxes, **how)


def published(repository: str, file: str, feeds: Feeds, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def statically_quantised(source: str, activations: str, feeds: Feeds, path: Path) -> None:
    """The QDQ form, as onnxruntime's quantiser writes it, with int8 weights that have a scale for each channel."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    fetch(source, folder := path.parents[1])
    how = {"per_channel": True, "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(folder / f"{source}.onnx", path, Calibration(), **how)


@dataclass(frozen=True)
class Entry:
    write: Callable[[Feeds, Path], None]
    feeds: Callable[[], Feeds]
    dims: dict[str, int] = field(default_factory=dict)


IMAGE = partial(floats, "pixel_values", 1, 3, 224, 224)
TEXT = partial(tokens, 64, types=False)
CLASSIFIER = partial(pretrained, "AutoModelForImageClassification")
GENERATOR = partial(pretrained, "AutoModelForCausalLM")
MINILM = partial(published, "Xenova/all-MiniLM-L6-v2")
MINILM_DIMS = {"batch_size": 1, "sequence_length": 128}
FREE_TEXT = {"input_ids": {1: "length"}, "attention_mask": {1: "length"}}

SUITE = {
    "resnet18": Entry(partial(CLASSIFIER, "microsoft/resnet-18"), IMAGE),
    "resnet50": Entry(partial(CLASSIFIER, "microsoft/resnet-50"), IMAGE),
    "mobilenetv2": Entry(seeded_mobilenet, IMAGE),
    "minilm": Entry(partial(MINILM, "onnx/model.onnx"), partial(tokens, 128), MINILM_DIMS),
    "bert": Entry(partial(pretrained, "AutoModel", "google-bert/bert-base-uncased"), partial(tokens, 128)),
    "vit": Entry(partial(CLASSIFIER, "google/vit-base-patch16-224"), IMAGE),
    "distilgpt2": Entry(partial(GENERATOR, "distilbert/distilgpt2", call=without_cache), TEXT),
}

IMAGES = partial(floats, "pixel_values", 8, 3, 224, 224)
BATCHED = {
    **{f"{name}-8": Entry(SUITE[name].write, IMAGES) for name in ("resnet18", "resnet50", "mobilenetv2", "vit")},
    "minilm-8": Entry(SUITE["minilm"].write, partial(tokens, 128, batch=8), MINILM_DIMS | {"batch_size": 8}),
    "bert-8": Entry(SUITE["bert"].write, partial(tokens, 128, batch=8)),
    "distilgpt2-8": Entry(SUITE["distilgpt2"].write, partial(TEXT, batch=8)),
}

# Other kinds of model, each from both of PyTorch's exporters, with its lengths free where it has any.
_OTHERS = {
    "whisper": (
        partial(pretrained, "AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", call=without_cache),
        lambda: (
            floats("input_features", 1, 80, 3000) | targets(16) | {"decoder_attention_mask": np.ones((1, 16), np.int64)}
        ),
        {"decoder_attention_mask": {1: "targets"}, "decoder_input_ids": {1: "targets"}},
    ),
    "wav2vec2": (
        partial(pretrained, "AutoModelForCTC", "facebook/wav2vec2-base-960h"),
        partial(floats, "input_values", 1, 32000),
        {"input_values": {1: "samples"}},
    ),
    "detr": (detr, partial(floats, "pixel_values", 1, 3, 320, 416), None),
    "t5": (
        partial(pretrained, "AutoModelForSeq2SeqLM", "google-t5/t5-small", call=without_cache, attention="eager"),
        lambda: TEXT() | targets(16),
        FREE_TEXT | {"decoder_input_ids": {1: "targets"}},
    ),
    "dinov2": (partial(pretrained, "AutoModel", "facebook/dinov2-small"), IMAGE, None),
    "smollm2": (partial(GENERATOR, "HuggingFaceTB/SmolLM2-135M-Instruct", call=without_cache), TEXT, FREE_TEXT),
}
OTHERS = {
    f"{name}-{exporter}": Entry(partial(write, dynamo=exporter == "dynamo", free=free), feeds)
    for name, (write, feeds, free) in _OTHERS.items()
    for exporter in ("dynamo", "script")
}

FREE_CACHE = {"input_ids": {1: "length"}, "attention_mask": {1: "total"}} | {name: {2: "past"} for name in past(0)}
MODELS = {
    **SUITE,
    **OTHERS,
    **BATCHED,
    "minilm-int8": Entry(partial(MINILM, "onnx/model_quantized.onnx"), partial(tokens, 128), MINILM_DIMS),
    "resnet50-int8": Entry(partial(statically_quantised, "resnet50", "QInt8"), IMAGE),
    "resnet50-uint8": Entry(partial(statically_quantised, "resnet50", "QUInt8"), IMAGE),
    "distilgpt2-cache": Entry(
        partial(GENERATOR, "distilbert/distilgpt2", call=with_cache, free=FREE_CACHE),
        lambda: tokens(3, types=False) | {"attention_mask": np.ones((1, 8), np.int64)} | past(5),
    ),
}


def fetch(name: str, folder: Path) -> None:
    path, entry = folder / f"{name}.onnx", MODELS[name]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            entry.write(entry.feeds(), Path(scratch) / path.name)
            os.replace(Path(scratch) / path.name, path)


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for model in sys.argv[2:] or MODELS:
        fetch(model, Path(sys.argv[1]))

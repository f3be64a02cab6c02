"""The benchmark suite: where each model comes from, and the inputs that it is timed on.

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


def image() -> Feeds:
    pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224))
    return {"pixel_values": pixels.astype(np.float32)}


def tokens(length: int, *, types: bool = True) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length), dtype=np.int64)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feeds | {"token_type_ids": np.zeros_like(ids)} if types else feeds


def export(network, feeds: Feeds, path: Path, **options) -> None:
    """Write the network's first output as a function of `feeds`, weights included, to one file."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *values):
            return self.network(**dict(zip(feeds, values, strict=True)), **options)[0]

    arguments = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(
        FirstOutput().eval(),
        arguments,
        path,
        input_names=list(feeds),
        output_names=["output"],
        opset_version=20,
        external_data=False,
        verbose=False,
    )


def pretrained(kind: str, repository: str, feeds: Feeds, path: Path, **options) -> None:
    import transformers

    export(getattr(transformers, kind).from_pretrained(repository), feeds, path, **options)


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
    export(network, feeds, path)


def published(repository: str, file: str, feeds: Feeds, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


@dataclass(frozen=True)
class Entry:
    write: Callable[[Feeds, Path], None]
    feeds: Callable[[], Feeds]
    dims: dict[str, int] = field(default_factory=dict)


CLASSIFIER = partial(pretrained, "AutoModelForImageClassification")
SUITE = {
    "resnet18": Entry(partial(CLASSIFIER, "microsoft/resnet-18"), image),
    "resnet50": Entry(partial(CLASSIFIER, "microsoft/resnet-50"), image),
    "mobilenetv2": Entry(seeded_mobilenet, image),
    "minilm": Entry(
        partial(published, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        partial(tokens, 128),
        {"batch_size": 1, "sequence_length": 128},
    ),
    "bert": Entry(partial(pretrained, "AutoModel", "google-bert/bert-base-uncased"), partial(tokens, 128)),
    "vit": Entry(partial(CLASSIFIER, "google/vit-base-patch16-224"), image),
    "distilgpt2": Entry(
        partial(pretrained, "AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
        partial(tokens, 64, types=False),
    ),
}


def fetch(name: str, folder: Path) -> Path:
    """The model's file in `folder`, made if it is not there, with its inputs beside it as .npz."""
    path = folder / f"{name}.onnx"
    entry = SUITE[name]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            entry.write(entry.feeds(), Path(scratch) / path.name)
            os.replace(Path(scratch) / path.name, path)
    np.savez(path.with_suffix(".npz"), **entry.feeds())
    return path


if __name__ == "__main__":
    for model in sys.argv[2:] or SUITE:
        fetch(model, Path(sys.argv[1]))

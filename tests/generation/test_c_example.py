"""examples/generate.c, which generates with no Python."""

import subprocess

import numpy as np
import pytest
from decoders import CONTEXT, VOCABULARY, decoder, reference_logits
from paths import ROOT

import burnish


def build_example(model, folder):
    burnish.compile(model).export_library(folder / "model.so")
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-I."]
    subprocess.run(["cc", *flags, ROOT / "examples/generate.c", "./model.so"], cwd=folder, check=True)
    return lambda *arguments: subprocess.run(
        ["./a.out", *map(str, arguments)], cwd=folder, env={}, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build_example(decoder(True), tmp_path_factory.mktemp("example"))


@pytest.mark.parametrize("length", [1, 5, 129, 200])
def test_each_token_is_onnxruntimes_likeliest(example, length):
    prompt = np.random.default_rng(length).integers(VOCABULARY, size=length).tolist()
    tokens = list(map(int, example(8, *prompt).stdout.split()))
    assert len(tokens) == 8
    assert tokens == reference_logits(decoder(True), prompt + tokens[:-1])[-8:].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([3], "usage"), ([3, "x"], "whole number"), ([3, VOCABULARY], "token id"), ([2 * CONTEXT, 1], "error: ")],
)
def test_bad_arguments_end_with_a_message(example, arguments, message):
    done = example(*arguments)
    assert done.returncode == 1 and message in done.stderr


def test_a_model_whose_caches_cannot_stay_in_place_is_refused(tmp_path):
    done = build_example(decoder(False), tmp_path)(3, 1)
    assert done.returncode == 1 and "a cache in place" in done.stderr

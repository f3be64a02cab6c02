import subprocess
import sys
from collections import Counter
from functools import cache

import numpy as np
import onnxruntime
import pytest
from decoders import CONTEXT, VOCABULARY, decoder, reference_logits
from dropin import finish_compiling
from models import dense, encoder

import burnish
from burnish.generation.sampling import Sampler
from burnish.runtime.binding import Binding

BOTH = pytest.mark.parametrize("in_place", [True, False])


@cache
def compiled(in_place):
    return burnish.compile(decoder(in_place))


def prompt_of(length):
    return np.random.default_rng(length).integers(0, VOCABULARY, length).tolist()


@BOTH
@pytest.mark.parametrize("length", [1, 2, 140])
def test_greedy_tokens_are_the_likeliest_after_all_before_them(in_place, length):
    prompt = prompt_of(length)
    new = list(burnish.generate(compiled(in_place).session(), prompt, max_new_tokens=12))
    assert new == reference_logits(decoder(in_place), prompt + new)[length - 1 : -1].argmax(1).tolist()
    assert len(new) == 12


@BOTH
def test_the_cache_grows_when_it_is_full(in_place, monkeypatch):
    want = list(burnish.generate(compiled(in_place).session(), [4, 2], max_new_tokens=20))
    monkeypatch.setattr("burnish.generation.decoder.MOST_SPARE_TOKENS", 1)
    assert list(burnish.generate(compiled(in_place).session(), [4, 2], max_new_tokens=20)) == want


def test_a_layer_whose_cache_is_a_sliding_window(monkeypatch):
    """The short prompt starts with a cache that is shorter than the window."""
    session = burnish.compile(decoder(True, local_window_size=7, sliding_window_cache=1)).session()
    assert len(Binding(session).library.shared_inputs) == 4
    monkeypatch.setattr("burnish.generation.decoder.SPARE_WINDOW_ROWS", 3)
    monkeypatch.setattr("burnish.generation.decoder.MOST_SPARE_TOKENS", 1)
    for prompt in map(prompt_of, (2, 140)):
        new = list(burnish.generate(session, prompt, max_new_tokens=20))
        logits = reference_logits(decoder(True, local_window_size=7), prompt + new)
        assert new == logits[len(prompt) - 1 : -1].argmax(1).tolist()


def test_long_rope_gives_the_whole_sequence_the_tables_of_its_length():
    """The prompts end before the short context does, at its end, just after it, and a piece after it."""
    model, short = decoder(True, short_context=130), 130
    session = burnish.compile(model).session()
    for prompt in map(prompt_of, (125, 130, 131, 270)):
        whole = prompt + list(burnish.generate(session, prompt, max_new_tokens=12))
        logits = np.concatenate([reference_logits(model, whole[:short]), reference_logits(model, whole)[short:]])
        assert whole[len(prompt) :] == logits[len(prompt) - 1 : -1].argmax(1).tolist()
    assert len(list(burnish.generate(session, prompt_of(CONTEXT - 3)))) == 4


def test_an_inference_session_stop_tokens_and_two_generations_at_once():
    session, prompt = burnish.InferenceSession(decoder(True)), prompt_of(5)
    whole = list(burnish.generate(compiled(True).session(), prompt, max_new_tokens=20))
    stop = next(token for token in whole if token != whole[0])
    assert list(burnish.generate(session, np.array([prompt]), stop_tokens=[stop])) == whole[: whole.index(stop)]
    first, second = (burnish.generate(session, each, max_new_tokens=20) for each in (prompt, prompt_of(9)))
    assert [token for token, _ in zip(first, second, strict=True)] == whole
    assert list(burnish.generate(session, prompt, max_new_tokens=0)) == []


@pytest.mark.parametrize("fallback", [True, False])
def test_a_session_of_the_drop_in_layer(fallback):
    burnish.install(fallback=fallback)
    try:
        new = list(
            burnish.generate(onnxruntime.InferenceSession(decoder(True).SerializeToString()), [4], max_new_tokens=5)
        )
        finish_compiling()
    finally:
        burnish.uninstall()
    assert new == reference_logits(decoder(True), [4, *new[:4]]).argmax(1).tolist()


def test_a_seed_repeats_the_draws():
    def drawn(seed):
        return list(burnish.generate(compiled(True).session(), [1], max_new_tokens=30, temperature=20, seed=seed))

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1, 0, 1), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, 0, 1), np.array([1, 16, 4, 9]) / 30),
        ((1, 2, 1), [0, 4 / 7, 0, 3 / 7]),
        ((1, 0, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        ((1, 3, 0.5), [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_draws_follow_temperature_top_k_and_top_p(options, shares):
    sampler, logits = Sampler(*options, seed=0), np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    counts = Counter(sampler.choose(logits) for _ in range(4000))
    np.testing.assert_allclose([counts[token] / 4000 for token in range(4)], shares, atol=0.025)
    assert all(shares[token] for token in counts)


@BOTH
def test_generation_ends_when_the_context_is_full(in_place):
    tokens = burnish.generate(compiled(in_place).session(), prompt_of(CONTEXT - 3), max_new_tokens=sys.maxsize)
    assert len(list(tokens)) == 4


@BOTH
def test_a_prompt_beyond_the_context_is_an_error(in_place):
    with pytest.raises(burnish.InputError, match="context"):
        next(burnish.generate(compiled(in_place).session(), prompt_of(CONTEXT + 1)))


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([3, VOCABULARY], {}, "token id 50 is out of range: the model has ids from 0 to 49"),
        ([-1], {}, "token id -1 is out of range"),
        ([], {}, "the prompt is empty"),
        ("Hello", {}, "must be one sequence of token ids"),
        ([[1], [2]], {}, "must be one sequence of token ids"),
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"top_p": 0}, "top_p must be"),
        ([1], {"max_new_tokens": 1.5}, "max_new_tokens must be"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(prompt, options, cause):
    with pytest.raises(burnish.BurnishError, match=cause):
        burnish.generate(compiled(True).session(), prompt, **options)


@pytest.mark.parametrize("model", [dense, encoder])
def test_a_model_that_is_no_decoder_is_refused(model):
    with pytest.raises(burnish.ModelError, match="no decoder: it has no input 'input_ids'"):
        burnish.generate(burnish.compile(model()).session(), [1])


def test_it_needs_only_numpy_and_the_library(tmp_path):
    compiled(True).export_library(tmp_path / "model.so")
    program = """
import sys, burnish
print(*burnish.generate(burnish.load("model.so").session(), [1, 2], max_new_tokens=3))
assert not {"onnx", "llvmlite", "click", "burnish.compiler"} & set(sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert list(map(int, printed.split())) == list(burnish.generate(compiled(True).session(), [1, 2], max_new_tokens=3))

"""`burnish generate`, on a folder with a tiny decoder and a tokenizer that has a token for each of some bytes."""

import codecs
import json
import re
import shutil
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner
from decoders import CONTEXT, VOCABULARY, decoder, reference_logits

from burnish import BurnishError
from burnish.cli.commands import app
from burnish.generation.text import Tokenizer

TOKENS = ["<s>", "</s>", "<user>", "<bot>", *"▁abcdefghijklmnopqrstuvwxyz"]
TOKENS += [f"▁{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"][: VOCABULARY - len(TOKENS)]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% generation %}<{{ message.role }}>{{ message.content }}{% endgeneration %}
    {% break %}
{% endfor %}
{% if add_generation_prompt and tools is none %}<bot>{% endif %}"""
CHAT = ["<s>", "<user>", *"hi", "<bot>"]


def tokenizer_file(tokens):
    """In the style of Llama 2: a text starts with <s>, bytes stand in for other characters, and ▁ is a space."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    pieces = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    decoders += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": n, "content": token, "special": True, **flags} for n, token in enumerate(tokens[:4])],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [],
            "byte_fallback": "<0x00>" in tokens,
        },
    }


def write(folder, files):
    """Each file is bytes, text, what JSON can hold, or None to remove it."""
    for name, content in files.items():
        if content is None:
            (folder / name).unlink()
        else:
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture
def folder(tmp_path):
    onnx.save(decoder(True), tmp_path / "model.onnx")
    files = {"tokenizer.json": tokenizer_file(TOKENS), "tokenizer_config.json": {"bos_token": "<s>"}}
    write(tmp_path, files | {"chat_template.jinja": TEMPLATE})
    return tmp_path


def generate(folder, *flags, prompt="hi"):
    arguments = ["generate", str(folder), "--prompt", prompt, "--max-new-tokens", "12", *flags]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def greedy(prompt, count=12):
    """onnxruntime's continuation."""
    ids = [TOKENS.index(token) for token in prompt]
    for _ in range(count):
        ids.append(int(reference_logits(decoder(True), ids)[-1].argmax()))
    return ids[len(prompt) :]


def text_of(ids):
    return "".join(TOKENS[token] for token in ids if token >= 4).replace("▁", " ") + "\n"


def answer(count=12):
    return text_of(greedy(CHAT, count)).removeprefix(" ")


def test_the_text_goes_to_stdout_and_the_rates_to_stderr(folder):
    command = [sys.executable, "-m", "burnish", "generate", folder, "--prompt=hi", "--max-new-tokens=12", "--threads=1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == answer() and len(set(done.stdout)) > 3
    assert re.fullmatch(r"prompt: 5 tokens, [\d.]+ tokens/s; generated: 12 tokens, [\d.]+ tokens/s\n", done.stderr)


def test_a_raw_prompt_or_a_folder_with_no_template_gets_the_tokenizers_own_first_token(folder):
    want = text_of(greedy(["<s>", *"hi▁there"]))
    assert generate(folder, "--raw", prompt="hi there").stdout == want
    write(folder, {"chat_template.jinja": None})
    assert generate(folder, prompt="hi there").stdout == want


@pytest.mark.parametrize(
    "template", [TEMPLATE, [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]]
)
def test_the_hubs_layout_and_older_settings(folder, template):
    (folder / "onnx").mkdir()
    shutil.move(folder / "model.onnx", folder / "onnx")
    files = {"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": template}}
    write(folder, files | {"special_tokens_map.json": {"bos_token": {"content": "<s>"}}})
    assert generate(folder).stdout == answer()


def test_a_flag_chooses_among_the_hubs_quantised_files(folder):
    (folder / "onnx").mkdir()
    shutil.move(folder / "model.onnx", folder / "onnx/model_q4.onnx")
    with pytest.raises(BurnishError, match=r"--model can name onnx/model_q4\.onnx"):
        generate(folder)
    assert generate(folder, "--model=onnx/model_q4.onnx").stdout == answer()


def test_files_may_start_with_a_byte_order_mark(folder):
    (folder / "model.onnx").rename(folder / "é.onnx")
    write(folder, {"genai_config.json": '{"model": {"decoder": {"filename": "é.onnx"}}}'})
    write(folder, {path.name: codecs.BOM_UTF8 + path.read_bytes() for path in folder.glob("*.j*")})
    assert generate(folder).stdout == answer()


@pytest.mark.parametrize(
    "settings",
    [
        lambda stop: {"genai_config.json": {"model": {"eos_token_id": stop}}},
        lambda stop: {"generation_config.json": {"eos_token_id": [VOCABULARY, stop]}},
        lambda stop: {"config.json": {"eos_token_id": stop}},
        lambda stop: {"special_tokens_map.json": {"eos_token": TOKENS[stop]}},
    ],
)
def test_it_ends_at_a_stop_token(folder, settings):
    tokens = greedy(CHAT)
    write(folder, settings(tokens[5]))
    assert generate(folder).stdout == answer(tokens.index(tokens[5]))


def test_it_ends_when_the_context_is_full(folder):
    write(folder, {"config.json": {"max_position_embeddings": len(CHAT) + 2}})
    assert generate(folder).stdout == answer(3)
    write(folder, {"genai_config.json": {"model": {"context_length": len(CHAT)}}})
    done = generate(folder)
    assert done.stdout == answer(1) and done.stderr.endswith("generated: 1 token\n")


def test_sampling_follows_its_flags(folder):
    first, again, other = (generate(folder, "--temperature=50", f"--seed={seed}").stdout for seed in (1, 1, 2))
    assert first == again != other
    for flag in ("--top-k=1", "--top-p=0.001"):
        assert generate(folder, "--temperature=50", flag).stdout == answer()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.onnx": None}, "has no model.onnx or onnx/model.onnx"),
        ({"genai_config.json": {"model": {"decoder": {"filename": "big.onnx"}}}}, "has no big.onnx"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"tokenizer.json": {}}, "tokenizer.json: it is not a valid tokenizer"),
        ({"config.json": "{"}, "config.json: it is not valid JSON"),
        ({"config.json": "{}".encode("utf-16")}, "config.json: it is not UTF-8"),
        ({"config.json": []}, "config.json: expected an object"),
        ({"config.json": {"eos_token_id": ["2"]}}, "eos_token_id cannot be"),
        ({"genai_config.json": {"model": {"context_length": "8"}}}, "model.context_length cannot be '8'"),
        ({"config.json": {"n_positions": 4}}, "the prompt has 5 tokens, and the model's context holds only 4"),
        ({"chat_template.jinja": "a" * (CONTEXT + 1)}, f"context holds only {CONTEXT}"),
        ({"chat_template.jinja": "{{ '' }}"}, "the prompt is empty"),
        ({"chat_template.jinja": "{% if %}"}, "the chat template failed"),
        ({"chat_template.jinja": "{{ raise_exception('no users') }}"}, "failed: no users; --raw"),
        ({"chat_template.jinja": "{{ messages.append(1) }}"}, "unsafe"),
    ],
)
def test_a_bad_folder_gets_a_clear_error(folder, files, message):
    write(folder, files)
    with pytest.raises(BurnishError, match=message):
        generate(folder)


def test_bad_arguments_and_a_missing_extra_get_clear_errors(folder, monkeypatch):
    with pytest.raises(BurnishError, match="no such folder"):
        generate(folder / "absent")
    with pytest.raises(BurnishError, match="is not a folder"):
        generate(folder / "model.onnx")
    with pytest.raises(BurnishError, match="not valid UTF-8"):
        generate(folder, prompt="\udcff")
    assert generate(folder, "--top-p=0").exit_code == 2
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(BurnishError, match="needs tokenizers; install burnish's extra `generate`"):
        generate(folder)


def test_text_streams_in_whole_characters_and_keeps_its_spaces(tmp_path):
    write(tmp_path, {"tokenizer.json": tokenizer_file([*TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))])})
    tokenizer, text = Tokenizer(tmp_path / "tokenizer.json"), "a é語 🙂"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert len(ids) == len(text.encode())
    assert "".join(pieces := list(tokenizer.stream(ids))) == text and pieces[-4:] == list("é語 🙂")
    assert "".join(tokenizer.stream(ids[:-1])) == text[:-1]
    a, word = TOKENS.index("a"), TOKENS.index("▁b")
    assert list(tokenizer.stream([word, TOKENS.index("<bot>"), word], before=[a])) == [" b", " b"]

"""WebAssembly modules and the example page, in headless Chromium."""

import json
import runpy

import numpy as np
import onnx
import pytest
from chromium import browsing
from models import assert_same, dense, normal, parse, reference
from needs import needs
from paths import ROOT
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import burnish

pytestmark = needs("chromium")
EXAMPLE = runpy.run_path(ROOT / "examples/browser/serve.py")

SHOWN = """
    const [results, status] = ["results", "status"].map((id) => document.getElementById(id));
    while (results.ariaBusy !== "false") await new Promise((resume) => setTimeout(resume, 20));
    const rows = [...results.children].map((row) => [row.firstChild.textContent, Number(row.lastChild.textContent)]);
    return [rows, status.textContent];"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def page(site):
    with browsing(site) as page:
        yield page


def search(page, query, lines):
    """Type into the example's two fields. Return each line that it then shows, with its score."""
    for field, text in {"query": query, "text": "\n".join(lines)}.items():
        page.evaluate(f"const field = document.getElementById('{field}'); field.focus(); field.select();")
        page.ask("Input.insertText", text=text)
    return dict(page.evaluate(SHOWN)[0])


def similarities(model, vocabulary, query, lines):
    """The same by onnxruntime, and Hugging Face's tokenizer."""
    known = {piece: number for number, piece in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.WordPiece(known, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # as from version 1 it must be

    def embedding(sentence):
        ids = np.int64([[known["[CLS]"], *encoder.encode(sentence).ids, known["[SEP]"]]])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = reference(model, feeds)[0][0].mean(0)
        return mean / np.linalg.norm(mean)

    return {line: embedding(query) @ embedding(line) for line in lines}


def test_the_example_ranks_what_the_user_types(page, site, tmp_path):
    vocabulary = ["[UNK]", "[CLS]", "[SEP]", "cafe", "cat", "##s", "dog", "the", "!", "<", ">", "b", "猫"]
    ports = ", ".join(f"int64[batch_size, n] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    text = f"g ({ports}) => (last_hidden_state) {{ e = Gather(table, input_ids) last_hidden_state = MatMul(e, w) }}"
    model = parse(text, table=normal(len(vocabulary), 24), w=normal(24, 16))
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    EXAMPLE["build"](tmp_path / "model.onnx", tmp_path / "vocab.txt", site / "tiny")
    page.open("tiny/index.html")
    query, lines = "The CATS!", ["dogs  dogsx", "<b>Café", "the cat", "猫猫 cats", "the cats!"]
    shown, want = search(page, query, lines), similarities(model, vocabulary, query, lines)
    assert shown == pytest.approx(want, abs=0.0051) and list(shown) == sorted(want, key=want.get, reverse=True)

    (site / "tiny/model.wasm").unlink()
    page.open("tiny/index.html")
    rows, status = page.evaluate(SHOWN)
    assert not rows and status.startswith("The model cannot run: cannot fetch") and status.endswith("status 404")


@needs("model hub")
@pytest.mark.slow
def test_the_example_with_minilm(page, site):
    model, vocabulary = EXAMPLE["download"]()
    EXAMPLE["build"](model, vocabulary, site / "minilm")
    page.open("minilm/index.html")
    query, lines = "Something to eat?", ["The train's late.", "A crème brûlée, please!", "Tokenizers don't rhyme"]
    shown = search(page, query, lines)
    want = similarities(onnx.load(model), (site / "minilm/vocab.txt").read_text().split("\n"), query, lines)
    # The activations are rounded to 8 bits, so the last digit may differ.
    assert shown == pytest.approx(want, abs=0.02) and next(iter(shown)) == lines[1]


def test_relaxed_simd(page, site):
    model, x = dense(), normal(5, 24)
    burnish.compile(model, target="wasm32,+relaxed-simd").export_library(site / "relaxed.wasm")
    (site / "blank.html").write_text("<!doctype html>")
    page.open("blank.html")
    y = page.evaluate(f"""
        const session = await (await import("./relaxed.mjs")).load();
        const data = Float32Array.from({json.dumps(x.ravel().tolist())});
        return [...session.run({{ x: {{ data, dims: [5, 24] }} }}).y.data];""")
    assert_same([np.float32(y).reshape(5, 40)], reference(model, {"x": x}))

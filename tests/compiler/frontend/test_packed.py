"""DequantizePacked in every format that its schema lists, against ONNX's reference evaluator."""

import re

import numpy as np
import onnx
import pytest
from guarded import run_guarded
from models import assert_same, normal, parse
from onnx.reference import ReferenceEvaluator

import burnish

ROWS = re.findall(r"\| gguf:(\w+) \| \w+ \| (\d+) \| (\d+) \|", onnx.defs.get_schema("DequantizePacked").doc)
BLOCKS = {name: (int(elements), int(size)) for name, elements, size in ROWS}


def node(name, shape, dtype=1):
    return f'DequantizePacked<format="gguf:{name}", shape={list(shape)}, output_dtype={dtype}>(x)'


def random_bytes(name, count):
    return np.random.default_rng(count).integers(0, 256, count * BLOCKS[name][1], np.uint8)


def decoded(name, x, shape, dtype=1):
    model = parse(f"g (uint8[n] x) => (y) {{ y = {node(name, shape, dtype)} }}", 29)
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": x})[0]


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.sampled(every=3)
def test_a_payload_from_an_input_is_decoded_exactly(name):
    shape, x = (3, 5, 2 * BLOCKS[name][0]), random_bytes(name, 30)
    x[:4] = [0, 1, 127, 255]  # as scales of one byte, these are special
    (got,) = run_guarded(parse(f"g (uint8[{x.size}] x) => (y) {{ y = {node(name, shape)} }}", 29), {"x": x})
    np.testing.assert_array_equal(got, decoded(name, x, shape), strict=True)


@pytest.mark.parametrize("dtype", [1, 10, 11, 16])
def test_a_constant_payload_is_decoded_to_each_type(dtype):
    x = random_bytes("q5_k", 2)
    model = parse(f"g () => (y) {{ y = {node('q5_k', [512], dtype)} }}", 29, x=x)
    (got,), want = burnish.compile(model).session().run(None, {}), decoded("q5_k", x, [512], dtype)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(np.float64(got), np.float64(want))


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.sampled(every=3)
def test_constant_weights_stay_narrow_and_are_stored_once(name):
    """Random bytes give scales of any size, so the matrix repeats the blocks whose values are moderate."""
    (elements, size), shape = BLOCKS[name], (64, 256)
    blocks = random_bytes(name, 64).reshape(64, size)
    blocks[:8, :2] = 0  # in many formats a scale of 0, beside an offset that is not
    largest = np.abs(decoded(name, blocks.ravel(), (64, elements))).max(1)
    x = np.resize(blocks[largest < 500], 64 * 256 // elements * size)
    text = f"""g (int64[3] at, float[2, 256] a) => (e, y) {{
        w = {node(name, shape)}  e = Gather(w, at)  y = Gemm<transB=1>(a, w) }}"""
    compiled, feeds = burnish.compile(parse(text, 29, x=x)), {"at": np.array([0, 63, 17]), "a": normal(2, 256)}
    matrix = decoded(name, x, shape)
    assert_same(compiled.session().run(None, feeds), [matrix[feeds["at"]], feeds["a"] @ matrix.T])
    stored = sum(array.nbytes for array in compiled.get_params().values())
    assert stored <= x.size + (4 * 2048 if name.startswith(("iq1", "iq2", "iq3")) else 0)  # the largest grid


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "cause"),
    [
        ("q4_9", [32], 1, "format"),
        ("q4_0", [2, 16], 1, "multiple of 32"),
        ("q4_0", [64], 1, "36"),
        ("q4_0", [32], 6, "int32"),
    ],
)
def test_bad_attributes_are_refused(name, shape, dtype, cause):
    with pytest.raises(burnish.ModelError, match=cause):
        burnish.compile(parse(f"g (uint8[18] x) => (y) {{ y = {node(name, shape, dtype)} }}", 29))

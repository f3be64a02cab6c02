"""onnxruntime's attention operators, against its own kernels."""

import numpy as np
import onnx
import pytest
from contrib_nodes import integers, one_node
from guarded import run_guarded
from models import assert_same, check, normal, reference

import burnish

F = np.float32
X, WEIGHTS, BIAS = normal(2, 5, 7), normal(7, 24) / 2, normal(24)
QKV = [normal(2, 5, 8), normal(2, 3, 8), normal(2, 3, 12)]


def flags(*shape):
    """A mask whose first key is visible, since a row with none is noise of the size of 10,000's last bit."""
    return np.int32((normal(*shape) > -0.3) | (np.arange(shape[-1]) == 0))


@pytest.mark.parametrize(
    ("arguments", "outputs", "attributes"),
    [
        ([BIAS, flags(2, 5)], "y", {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.7}),
        ([BIAS, flags(2, 5, 5), None, normal(1, 2, 5, 5)], "y", {"mask_filter_value": -1.5, "unidirectional": 1}),
        ([BIAS, np.int32([3, 9])], "yp", {}),
        ([BIAS, np.int32([5, 7, 1, 2]), normal(2, 2, 2, 3, 4)], "yp", {"unidirectional": 1}),
        ([BIAS, np.int32([4, 2, 0, 5, 10, 0, 5, 10])], "y", {}),
        (
            [BIAS, np.int32([[0, 0, 1, 1, 1], [0] * 5])],
            "y",
            {"mask_filter_value": float(np.finfo(F).min), "unidirectional": 1},
        ),
    ],
)
def test_attention(arguments, outputs, attributes):
    model, feeds = one_node("Attention", [X, WEIGHTS, *arguments], outputs, num_heads=2, **attributes)
    assert_same(run_guarded(model, feeds), reference(model, feeds))


def test_attention_without_a_bias():
    model, feeds = one_node("Attention", [X, WEIGHTS], num_heads=4)
    assert_same(run_guarded(model, feeds), reference(*one_node("Attention", [X, WEIGHTS, 0 * BIAS], num_heads=4)))


def test_one_library_serves_every_step_of_a_decoder():
    shapes = {0: ["batch", "new", 7], 3: ["batch", "total"], 4: [2, "batch", 2, "past", 4]}
    model, _ = one_node("Attention", [X, WEIGHTS, BIAS, flags(1), X], "yp", shapes, num_heads=2, unidirectional=1)
    steps = [(1, 19, 0), (1, 1, 19), (3, 2, 4)]
    feeds = [{"x0": normal(b, n, 7), "x3": flags(b, n + p), "x4": normal(2, b, 2, p, 4)} for b, n, p in steps]
    check(model, *feeds)


def test_the_length_of_a_mask_says_at_run_time_whether_it_has_starts():
    model, _ = one_node(
        "Attention", [X, WEIGHTS, BIAS, np.int32([0])], "y", {0: ["batch", 5, 7], 3: ["bounds"]}, num_heads=2
    )
    session = check(model, {"x0": X, "x3": np.int32([4, 2])}, {"x0": X[:1], "x3": np.int32([4, 2])}).session()
    with pytest.raises(burnish.BurnishError, match="a mask of one dimension must have"):
        session.run(None, {"x0": X, "x3": np.int32([4, 2, 1])})


@pytest.mark.parametrize(
    ("arguments", "outputs", "attributes"),
    [
        (QKV, "y", {}),
        ([QKV[1], *normal(2, 2, 5, 8)], "y", {"unidirectional": 1}),
        ([*QKV, normal(28), flags(2, 3), normal(1, 1, 5, 3)], "ykv", {"scale": 0.2}),
        ([*QKV, None, np.int32([1, 3])], "y", {}),
        ([QKV[0], normal(2, 2, 9, 4), normal(2, 2, 9, 4, seed=1), BIAS, flags(2, 5, 9)], "y", {}),
        (
            [*normal(3, 2, 3, 8), BIAS, flags(2, 7), normal(2, 1, 3, 7), *normal(2, 2, 2, 4, 4)],
            "ykv",
            {"unidirectional": 1},
        ),
    ],
)
def test_multi_head_attention(arguments, outputs, attributes):
    model, feeds = one_node("MultiHeadAttention", arguments, outputs, num_heads=2, **attributes)
    assert_same(run_guarded(model, feeds), reference(model, feeds))


def test_the_scores_are_an_output_before_the_softmax():
    model, feeds = one_node("MultiHeadAttention", [*QKV, None, flags(2, 3), normal(2, 2, 5, 3)], "ykvs", num_heads=2)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # onnxruntime cannot infer it
    assert_same(run_guarded(model, feeds), reference(model, feeds), tolerance=2e-7)


def test_packed_inputs_mean_what_separate_ones_do():
    packed = normal(2, 5, 2, 3, 4)
    separate = [packed[:, :, :, n].reshape(2, 5, 8) for n in range(3)]
    want = reference(*one_node("MultiHeadAttention", [*separate, BIAS], num_heads=2))
    for arguments in ([packed, None, None], [separate[0], packed[:, :, :, 1:].copy(), None]):
        assert_same(run_guarded(*one_node("MultiHeadAttention", [*arguments, BIAS], num_heads=2)), want)


@pytest.mark.parametrize(
    ("weights", "scale", "zero"),
    [
        (integers("int8", 7, 24) // 2, F(0.01), None),
        (integers("uint8", 7, 24), F(np.linspace(0.002, 0.006, 24)), np.arange(120, 144, dtype="uint8")),
    ],
)
def test_quantised_attention(weights, scale, zero):
    x, past = integers("uint8", 2, 5, 7), normal(2, 2, 2, 3, 4)
    arguments = [x, weights, BIAS, F(0.02), scale, flags(2, 8), np.uint8(130), zero, past]
    model, feeds = one_node("QAttention", arguments, "yp", num_heads=2, unidirectional=1)
    assert_same(run_guarded(model, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes", "message"),
    [
        ("Attention", [X], {}, "'weights' is missing"),
        ("Attention", [X[0], WEIGHTS], {}, "input must have 3 dimensions"),
        ("Attention", [X, WEIGHTS[:6]], {}, "cannot multiply"),
        ("Attention", [X, WEIGHTS[:, :23]], {}, "23 columns do not divide into 3"),
        ("Attention", [X, WEIGHTS, BIAS[:8]], {}, r"bias must have shape \[24\]"),
        ("Attention", [X, WEIGHTS], {"num_heads": 3}, "8 features do not divide into 3"),
        ("Attention", [X, WEIGHTS], {"num_heads": 0}, "num_heads must be at least 1"),
        ("Attention", [X, WEIGHTS], {"num_heads": None}, "'num_heads' is missing"),
        ("Attention", [X, WEIGHTS], {"qkv_hidden_sizes": [4, 8, 12]}, "the first two equal"),
        ("Attention", [X, WEIGHTS], {"qkv_hidden_sizes": [4, 4, 4]}, r"weights must have shape \[7, 12\]"),
        ("Attention", [X, WEIGHTS], {"do_rotary": 1}, "do_rotary is not supported"),
        ("Attention", [X, WEIGHTS], {"past_present_share_buffer": 1}, "cannot share a buffer"),
        ("Attention", [X, WEIGHTS, BIAS, np.ones((2, 5), "int64")], {}, "'mask_index' must be int32, not int64"),
        ("Attention", [X, WEIGHTS, BIAS, flags(2, 4)], {}, "mask of shape .* does not broadcast"),
        ("Attention", [X, WEIGHTS, BIAS, flags(2, 1, 5, 5)], {}, "mask must have 1 or 2 or 3 dimensions"),
        ("Attention", [X, WEIGHTS, BIAS, np.int32([1, 2, 3])], {}, "must have 2, 4 or 8 elements, not 3"),
        ("Attention", [X, WEIGHTS, BIAS, None, normal(3, 2, 2, 1, 4)], {}, "past must have shape"),
        ("Attention", [X, WEIGHTS, BIAS, None, None, normal(2, 2, 5, 4)], {}, "attention_bias .* does not broadcast"),
        ("MultiHeadAttention", QKV[:2], {}, "'value' is missing"),
        ("MultiHeadAttention", [QKV[0], QKV[2], QKV[2]], {}, "key must have shape"),
        ("MultiHeadAttention", [*QKV, BIAS], {}, r"bias must have shape \[28\]"),
        ("MultiHeadAttention", [*QKV, None, None, None, normal(2, 2, 1, 4)], {}, "both past_key and past_value"),
        ("MultiHeadAttention", [*QKV, *[None] * 5, np.int32(0)], {}, "cannot share a buffer"),
        ("QAttention", [np.uint8(X > 0), np.int8(WEIGHTS), BIAS, F(1), BIAS[:5]], {}, "weight_scale must have shape"),
    ],
)
def test_malformed_nodes_are_refused(op_type, arguments, attributes, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(one_node(op_type, arguments, **{"num_heads": 2} | attributes)[0])

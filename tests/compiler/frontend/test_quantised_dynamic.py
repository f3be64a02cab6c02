"""The com.microsoft operators of dynamically quantised models, against onnxruntime.

Weights have 7 bits, since with 8 onnxruntime's kernels may saturate.
"""

import numpy as np
import pytest
from contrib_nodes import integers, one_node
from guarded import run_guarded
from models import assert_same, check, normal, reference

import burnish

F = np.float32


def weights(dtype, *shape, scales=()):
    """Integers, their scales and their zero points."""
    scale = F(np.random.default_rng(shape).uniform(0.004, 0.008, scales))
    return integers(dtype, *shape) // 2, scale, np.full(scales, 64 if dtype == "uint8" else 0, dtype)


B, SCALE, ZERO = weights("uint8", 19, 7, scales=[7])
SIGNED = weights("int8", 19, 7)


@pytest.mark.parametrize(
    ("op_type", "arguments"),
    [
        ("DynamicQuantizeMatMul", [normal(2, 5, 19), B, SCALE, ZERO + np.arange(7, dtype="uint8"), normal(7)]),
        ("DynamicQuantizeMatMul", [normal(5, 19), *SIGNED[:2]]),
        ("DynamicQuantizeMatMul", [np.zeros((5, 19), F), *SIGNED, normal(1, 7)]),
        ("MatMulIntegerToFloat", [integers("uint8", 2, 5, 19), B, F(0.02), SCALE, np.uint8(90), ZERO, normal(7)]),
        ("MatMulIntegerToFloat", [integers("int8", 5, 19), SIGNED[0], F([0.02]), SIGNED[1]]),
        ("MatMulIntegerToFloat", [integers("uint8", 5, 19), B, SCALE, F(0.02)]),  # the optimiser may swap the scales
        ("MatMulIntegerToFloat", [integers("uint8", 2, 5, 19), B, normal(2, 5, 1), SCALE]),
    ],
)
def test_products_match_onnxruntime(op_type, arguments):
    model, feeds = one_node(op_type, arguments)
    assert_same(run_guarded(model, feeds), reference(model, feeds))


def lstm_arguments(dtype, directions, per_channel, optional=(None,) * 5):
    scales = (directions, 24) if per_channel else (directions,)
    (w, *w_parameters), (r, *r_parameters) = (weights(dtype, directions, n, 24, scales=scales) for n in (9, 6))
    return [normal(4, 2, 9), w, r, *optional, *w_parameters, *r_parameters]


def test_lstm_quantises_its_input_and_each_state_as_onnxruntime_does():
    arguments = lstm_arguments("int8", 2, True, [normal(2, 48), None, None, None, None])
    model, _ = one_node(
        "DynamicQuantizeLSTM", arguments, "yhc", {0: ["steps", "batch", 9]}, direction="bidirectional", hidden_size=6
    )
    check(model, {"x0": normal(4, 2, 9)}, {"x0": normal(1, 1, 9)}, {"x0": normal(7, 3, 9)})


def test_lstm_with_every_input():
    optional = [normal(1, 48), np.int32([4, 4]), normal(1, 2, 6), normal(1, 2, 6, seed=1), normal(1, 18)]
    attributes = {"hidden_size": 6, "direction": "reverse", "activations": ["Sigmoid", "Relu", "Tanh"]}
    model, feeds = one_node("DynamicQuantizeLSTM", lstm_arguments("uint8", 1, False, optional), "yhc", **attributes)
    assert_same(run_guarded(model, feeds), reference(model, feeds))


LSTM = lstm_arguments("int8", 1, False)


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes", "message"),
    [
        ("DynamicQuantizeMatMul", [normal(5, 19), B], {}, "'b_scale' is missing"),
        ("DynamicQuantizeMatMul", [normal(5, 18), B, SCALE], {}, "cannot multiply"),
        ("DynamicQuantizeMatMul", [normal(5, 19), B, SCALE[:3]], {}, "scale of shape .* does not broadcast"),
        ("DynamicQuantizeMatMul", [normal(5, 19), B, SCALE, None, normal(6)], {}, r"bias must have shape \[7\]"),
        ("MatMulIntegerToFloat", [B.T, B, F(1), F(1), np.int8(0)], {}, "'a_zero_point' must be uint8"),
        ("DynamicQuantizeLSTM", LSTM[:3], {}, "'W_scale' is missing"),
        ("DynamicQuantizeLSTM", [*LSTM[:8], F([1, 2]), *LSTM[9:]], {}, r"W_scale must have shape \[1\]"),
        ("DynamicQuantizeLSTM", [LSTM[0], LSTM[1][0], *LSTM[2:]], {}, "W must have 3 dimensions"),
        ("DynamicQuantizeLSTM", LSTM, {"direction": "up"}, "direction must be one of"),
        ("DynamicQuantizeLSTM", LSTM, {"activations": "Tanh"}, "'activations' must be of type strings"),
        ("DynamicQuantizeLSTM", LSTM, {"clip": 1}, "'clip' must be of type float"),
    ],
)
def test_malformed_nodes_are_refused(op_type, arguments, attributes, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(one_node(op_type, arguments, **attributes)[0])

"""The com.microsoft operators of quantised models: within one step of onnxruntime, and QGemm exactly as numpy."""

import numpy as np
import onnx
import pytest
from contrib_nodes import integers, one_node
from guarded import run_guarded
from models import assert_same, normal, parse, reference
from onnxruntime import quantization

import burnish
from burnish.compiler.frontend.ops import OPERATORS
from burnish.compiler.frontend.ops.table import operator

F = np.float32


def cases(dtype):
    def zero(offset):
        return np.array(np.iinfo(dtype).min + offset, dtype)

    def filters(channels):
        """Of 7 bits, or onnxruntime's kernels may saturate."""
        return [integers("int8", 4, channels, 3, 2) // 2, F([0.002, 0.001, 0.003, 0.004]), np.zeros(4, "int8")]

    a, b = [integers(dtype, 2, 3, 6, 7), F(0.031), zero(120)], [integers(dtype, 3, 1, 7), F(0.017), zero(140)]
    y, unit = [F(0.027), zero(110)], [F(1 / 256), zero(0)]
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    return [
        ("QLinearAdd", a + b + y, {}),
        ("QLinearAdd", [*a, *b, F(0.043)], {}),
        ("QLinearLeakyRelu", [*a[:2], None, F(0.043), None], {"alpha": 0.5}),
        ("QLinearMul", a + b + y, {}),
        ("QLinearSigmoid", a + unit, {}),
        ("QLinearLeakyRelu", a + y, {"alpha": 0.3}),
        ("QLinearLeakyRelu", [*a, F(0.003), zero(110)], {}),
        ("QLinearSoftmax", a + unit, {"opset": 13}),
        ("QLinearSoftmax", a + unit, {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", a + unit, {"opset": 11, "axis": 2}),
        ("QLinearWhere", [normal(6, 7) > 0, *a, *b, *y], {}),
        ("QLinearConcat", [*y, *a, integers(dtype, 2, 3, 2, 7), *b[1:]], {"axis": -2}),
        ("QLinearGlobalAveragePool", [*a, F(0.007), zero(99)], {}),
        ("QLinearGlobalAveragePool", [*a, F(0.007), zero(99)], {"channels_last": 1}),
        ("NhwcMaxPool", a[:1], window | {"ceil_mode": 1}),
        ("QLinearConv", [*a, *filters(7), *y, np.int32([500, -900, 0, 70])], window | {"channels_last": 1}),
        ("QLinearConv", [*a, *filters(3), *y], {"dilations": [2, 1]}),
        ("QLinearAveragePool", a + y, window | {"count_include_pad": 1}),
        ("QLinearAveragePool", a + y, window | {"channels_last": 1, "ceil_mode": 1}),
    ]


@pytest.mark.parametrize(("op_type", "arguments", "attributes"), cases("uint8") + cases("int8"))
def test_operators_are_within_one_step_of_onnxruntime(op_type, arguments, attributes):
    model, feeds = one_node(op_type, arguments, **attributes)
    (got,), (want,) = run_guarded(model, feeds), reference(model, feeds)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert np.abs(got - want.astype(int)).max() <= 1
    assert np.mean(got != want) < 0.05  # only near ties: truncating would also be within one step


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_quantising_and_back_matches_onnxruntime(dtype):
    parameters = [F([0.5, 0.03, 0.007]), integers(dtype, 3)]
    for op_type, x in (("QuantizeLinear", normal(3, 9)), ("DequantizeLinear", integers(dtype, 3, 9))):
        model, feeds = one_node(op_type, [x, *parameters], axis=0)
        assert_same(run_guarded(model, feeds), reference(model, feeds), tolerance=0)


@pytest.mark.parametrize(("dtype", "flip_a", "flip_b"), [("uint8", 0, 1), ("int8", 1, 0)])
def test_gemm_is_exact(dtype, flip_a, flip_b):
    a, a_zero, b, b_zero = integers(dtype, 5, 67), integers(dtype), integers("int8", 67, 9), integers("int8", 9)
    c, scales, info = np.arange(9, dtype=np.int32) * 999, F(2.0 ** -(np.arange(9) % 3 + 7)), np.iinfo(dtype)
    real = ((a - np.int64(a_zero)) @ (b - np.int64(b_zero)) + c) * scales * 0.25 * 0.5
    arguments = [a.T.copy() if flip_a else a, F(0.25), a_zero, b.T.copy() if flip_b else b, scales, b_zero, c]
    attributes = {"alpha": 0.5, "transA": flip_a, "transB": flip_b}
    assert_same(run_guarded(*one_node("QGemm", arguments, **attributes)), [F(real)], tolerance=0)
    want = np.clip(np.rint(real / 2) + 50, info.min, info.max).astype(dtype)
    assert_same(run_guarded(*one_node("QGemm", [*arguments, F(2), np.array(50, dtype)], **attributes)), [want])


X = [integers("uint8", 4, 4), F(0.1), np.uint8(3)]


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes", "message"),
    [
        ("QLinearAdd", X + X, {}, "input 'C_scale' is missing"),
        ("QLinearAdd", X * 3, {}, "cannot take 9 inputs"),
        ("QLinearSigmoid", [normal(4, 4), *X[1:], *X[1:]], {}, "input 'X' must be uint8 or int8, not float32"),
        ("QLinearSigmoid", [*X, F(1), np.int8(0)], {}, "'Y_zero_point' must be uint8 like those before it, not int8"),
        ("QLinearSigmoid", [*X, F([1, 2, 3, 4])], {}, "scale must be a single value"),
        ("QLinearSigmoid", X + X[1:], {"alpha": 1.0}, "no attribute 'alpha'"),
        ("QLinearSoftmax", X + X[1:], {}, "'opset' is missing"),
        ("QLinearConcat", X[1:] + X + X[:1], {"axis": 0}, "input 'X1_scale' is missing"),
        ("QLinearConcat", X[1:] + X, {"axis": "last"}, "'axis' must be of type int"),
        ("QLinearAveragePool", X + X[1:], {"kernel_shape": [1.5]}, "must be of type ints"),
        ("QLinearGlobalAveragePool", X + X[1:], {}, "at least 3 dimensions"),
        ("QGemm", [*X, *X, None, F(1)], {}, "both y_scale and y_zero_point"),
        ("QGemm", [*X, X[0], F([1, 2]), X[2]], {}, "does not fit axis 1"),
    ],
)
def test_malformed_nodes_are_refused(op_type, arguments, attributes, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(one_node(op_type, arguments, **attributes)[0])


def test_a_network_from_the_quantiser(tmp_path):
    text = """g (float[n, 3, 12, 12] x) => (float[n, 10] y) {
        c1 = Conv<pads=[1, 1, 1, 1]>(x, w1)  r = Relu(c1)  p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        s = Sigmoid(p)  m = Mul(p, s)  c2 = Conv(m, w2)  t = Add(c2, p)  l = LeakyRelu(t)  c = Concat<axis=1>(l, p)
        a = AveragePool<kernel_shape=[2, 2]>(c)  g = GlobalAveragePool(a)  f = Flatten(g)
        z = Gemm<transB=1>(f, w3, b)  y = Softmax(z) }"""
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 1, 1), "w3": (10, 16), "b": (10,)}
    onnx.save(parse(text, 17, **{name: normal(*shape) / 5 for name, shape in shapes.items()}), tmp_path / "float.onnx")
    samples = iter([{"x": normal(4, 3, 12, 12)}])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "quantised.onnx",
        Samples(),
        quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,  # else onnxruntime's kernels may saturate
    )
    model = onnx.load(tmp_path / "quantised.onnx")
    assert len({node.op_type for node in model.graph.node if node.domain == "com.microsoft"}) == 9
    session = burnish.compile(model).session()
    for feeds in ({"x": normal(1, 3, 12, 12)}, {"x": normal(3, 3, 12, 12)}):
        assert_same(session.run(None, feeds), reference(model, feeds), tolerance=1 / 255)  # one step of the softmax


def test_an_operator_cannot_be_defined_twice():
    with pytest.raises(AssertionError, match="defined twice"):
        operator("Conv")(OPERATORS["Conv"])


def test_a_view_of_a_half_tensor_does_not_round():
    text = """g (float16[4, 6] x) => (y) <int64[2] shape = {3, 8}> {
        squares = Mul(x, x)  r = Reshape(squares, shape)  t = Transpose(r)  y = Sqrt(t) }"""
    x = np.float16(300 + normal(4, 6))  # its square overflows float16
    assert_same(run_guarded(parse(text), {"x": x}), [x.reshape(3, 8).T], tolerance=0)

"""What onnxruntime runs although the specification does not allow it."""

import numpy as np
import pytest
from models import assert_same, check, normal, parse, reference

import burnish

IMAGE = "float[n, 3, h, 6] x"
FEEDS = [{"x": normal(2, 3, 5, 6) * 3 + 1}, {"x": normal(1, 3, 9, 6) * 40}]


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Affine<alpha=2.5, beta=-1.0>(x)"),
        (7, "a = Affine(x)  s = Scale<scale=0.3>(a)  y = ScaledTanh<alpha=1.7, beta=0.6>(s)"),
        (8, "y = ParametricSoftplus<alpha=0.5, beta=3.0>(x)"),
        (8, "y = ImageScaler<scale=0.1, bias=[1.0, -2.0, 3.0]>(x)"),
        (8, "y = Crop<border=[1, 2, 3, 0]>(x)"),
        (8, "y = Crop<border=[2, 1, 0, 0], scale=[3, 4]>(x)"),
        (9, "y = DynamicSlice(x, starts, ends, axes)"),
        (8, "y = ThresholdedRelu<alpha=0.5>(x)"),
        (8, "y = MeanVarianceNormalization<across_channels=0, normalize_variance=1>(x)"),
        (8, "y = MeanVarianceNormalization<across_channels=1, normalize_variance=1>(x)"),
        (7, "y = MeanVarianceNormalization<across_channels=0, normalize_variance=0>(x)"),
        (9, "y = MeanVarianceNormalization<axes=[1, 3]>(x)"),
        (11, "y = LayerNormalization<epsilon=0.1>(x, gain)"),
        (16, "z, mean, inverse = LayerNormalization(x, gain, gain)  y = Sum(z, mean, inverse)"),
        (14, "y = SimplifiedLayerNormalization<epsilon=0.1, axis=-1, stash_type=1>(x, gain)"),
        (21, "z, inverse = SimplifiedLayerNormalization(x, gain)  y = Sum(z, inverse)"),
        (6, "r = Relu(x)  t = Transpose(r)  y = MaxPool<kernel_shape=[2, 1]>(t)"),
        (1, "y = Softmax(x)"),
    ],
)
def test_operators_outside_their_opsets(opset, nodes):
    bounds = {"starts": np.int64([1, -4]), "ends": np.int64([3, 99]), "axes": np.int64([1, 2])}
    check(parse(f"g ({IMAGE}) => (y) {{ {nodes} }}", opset, gain=normal(6), **bounds), *FEEDS)


def test_half_precision_is_computed_in_float32_and_rounded():
    model = parse("g (float16[3, 8] x) => (y) { y = SimplifiedLayerNormalization(x, g) }", g=np.float16(normal(8)))
    feed = {"x": np.float16(normal(3, 8) * 300)}
    assert_same(burnish.compile(model).session().run(None, feed), reference(model, feed), 1e-3)


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_scatters_take_the_extremes_in_opset_16(reduction):
    text = f"""g (float[4, 3] x, int64[5, 3] at, float[5, 3] u, int64[5, 1] rows) => (y, z) {{
        y = ScatterElements<reduction="{reduction}">(x, at, u)  z = ScatterND<reduction="{reduction}">(x, rows, u) }}"""
    at = np.random.default_rng(0).integers(-4, 4, (5, 3))
    check(parse(text, 16), {"x": normal(4, 3), "at": at, "u": normal(5, 3), "rows": at[:, :1].copy()})


def test_the_last_of_two_imports_of_the_standard_domain_counts():
    model = parse(f"g ({IMAGE}) => (y) {{ y = Softmax<axis=1>(x) }}", 11)
    model.opset_import.add(domain="", version=13)
    check(model, FEEDS[0])


@pytest.mark.parametrize(
    ("opset", "nodes", "message"),
    [
        (6, "y = Add(x, x)", "Add node 'y': its form in opset 6 is not supported.*version_converter"),
        (8, "y = ScaledTanh<alpha=1.0>(x)", "its attribute 'beta' is missing"),
        (8, "y = Affine<alpha=1>(x)", "its attribute 'alpha' must be of type float"),
        (8, "y = Scale(x, x)", "it cannot take 2 inputs"),
        (8, "y = ImageScaler<bias=[1.0]>(x)", "does not match the channels"),
        (8, "y = Crop<border=[4, 0, 3, 0]>(x)", "too small"),
        (8, "y = Crop<border=[1, 1]>(x)", "it needs 4 borders"),
    ],
)
def test_refusals(opset, nodes, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(parse(f"g ({IMAGE}) => (y) {{ {nodes} }}", opset))


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_the_largest_end_of_a_backward_slice_means_the_start_of_the_axis(end):
    values = {"starts": np.int64([-2]), "ends": np.int64([end]), "axes": np.int64([2]), "steps": np.int64([-1])}
    for given in ([], ["ends"], ["ends", "steps"]):
        inputs = ", ".join([IMAGE, *(f"int64[1] {name}" for name in given)])
        constants = {name: value for name, value in values.items() if name not in given}
        model = parse(f"g ({inputs}) => (y) {{ y = Slice(x, starts, ends, axes, steps) }}", **constants)
        check(model, FEEDS[0] | {name: values[name] for name in given})


@pytest.mark.parametrize("opset", [0, 1, 6])
def test_an_old_opset_does_not_matter_if_none_of_its_operators_is_used(opset):
    model = parse("g (float[2, 3] x) => (y) { y = ai.onnx.ml.Binarizer(x) }")
    model.opset_import[0].version = opset
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    check(model, {"x": normal(2, 3)})

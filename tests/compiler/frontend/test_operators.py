"""What ONNX's node tests miss: older opsets, free dimensions, constant arguments and awkward values."""

import importlib.util

import numpy as np
import pytest
from models import assert_same, build, check, normal, parse, reference
from onnx import helper
from paths import ROOT

import burnish


def single(op_type, inputs, constants=(), *, outputs=1, opset=22, **attributes):
    """A model of one node, whose arguments are `inputs` and then `constants`. None is an argument left out."""
    names = [f"x{n}" if value is not None else "" for n, value in enumerate([*inputs, *constants])]
    given, fixed = (
        {name: value for name, value in pairs if name}
        for pairs in (zip(names, inputs, strict=False), zip(names[len(inputs) :], constants, strict=True))
    )
    results = [f"y{n}" for n in range(outputs)]
    return build([helper.make_node(op_type, names, results, name="it", **attributes)], given, results, fixed, opset)


def feeds_of(*arrays):
    return {f"x{n}": np.asarray(array) for n, array in enumerate(arrays) if array is not None}


def run(op_type, inputs, constants=(), **details):
    return burnish.compile(single(op_type, inputs, constants, **details)).session().run(None, feeds_of(*inputs))


def agree(op_type, inputs, constants=(), **details):
    check(single(op_type, inputs, constants, **details), feeds_of(*inputs))


def agree_at_sizes(op_type, declared, shapes, constants=(), **details):
    """One library, for an input with the free dimensions `declared`."""
    check(single(op_type, [(np.float32, declared)], constants, **details), *(feeds_of(normal(*s)) for s in shapes))


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def test_the_operator_page_is_up_to_date():
    spec = importlib.util.spec_from_file_location("operator_table", ROOT / "tools/operator_table.py")
    tool = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(tool)
    assert tool.PAGE.read_text() == tool.page(), "run tools/operator_table.py"


# Arithmetic


@pytest.mark.parametrize("constant", [False, True])
def test_integer_powers_are_exact(constant):
    pairs = [
        (3, 39),
        (-7, 21),
        (2, 62),
        (-2, 63),
        (0, 0),
        (0, 64),
        (-1, 2**40 + 1),
        (1, -5),
        (-1, -3),
        (-1, -4),
        (5, -1),
    ]
    bases, exponents = map(np.array, zip(*pairs, strict=True))
    (got,) = run("Pow", [], [bases, exponents]) if constant else run("Pow", [bases, exponents])
    assert got.tolist() == [b**e if e >= 0 else b**-e if abs(b) == 1 else 0 for b, e in pairs]


@pytest.mark.parametrize("exponent", [floats(3, 2, 0.5, 0, -1), ints(3, 2, 5, 0, -1)])
def test_powers_of_negative_bases(exponent):
    agree("Pow", [floats(-2, -3, -4, 0, -0.5), exponent])


def test_a_floored_remainder_of_dimensions_is_a_shape():
    model = parse(
        "g (float[n] x) => (float[?] y) { s = Shape(x)  m = Mod(s, three)  y = ConstantOfShape(m) }", three=ints(3)
    )
    check(model, {"x": normal(5)}, {"x": normal(7)})


@pytest.mark.parametrize(
    ("op_type", "attributes", "function"),
    [
        ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
        ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ("Sigmoid", {}, lambda x: np.exp(-np.logaddexp(-x, 0))),
        ("Tanh", {}, np.tanh),
        ("Gelu", {"approximate": "tanh"}, lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    ],
)
def test_activations_do_not_overflow(op_type, attributes, function):
    x = floats(-1e30, -1e4, -100, -1, 0, 2, 19, 100, 1e4, 1e30)
    np.testing.assert_allclose(run(op_type, [x], **attributes)[0], function(x.astype(float)), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("slope", [(3, 1, 1), (5,), (4, 5)])
def test_prelu_slopes_align_with_the_last_axes(slope):
    agree("PRelu", [normal(2, 3, 4, 5)], [normal(*slope)])


# Reductions and norms


def test_log_sum_exp_of_extreme_rows():
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-np.inf, 3]], np.float32)
    (got,) = run("ReduceLogSumExp", [x], axes=[1], keepdims=0, opset=11)
    np.testing.assert_allclose(got, [1000 + np.log(2), -np.inf, np.inf, np.nan, 3], rtol=1e-6)


def test_layer_normalization_of_rows_with_a_large_mean():
    x = normal(3, 64) + np.float32(1000)
    centred = x - x.mean(1, keepdims=True, dtype=float)
    want = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(run("LayerNormalization", [x], [np.ones(64, np.float32)])[0], want, atol=3e-4)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_before_opset_13_a_row_runs_to_the_last_axis(op_type):
    agree_at_sizes(op_type, ["n", 3, "w"], [(2, 3, 4), (1, 3, 19)], opset=11)


def test_batch_normalization_with_parameters_for_each_pixel():
    parameters = [np.abs(normal(3, 4, seed=seed)) for seed in range(4)]
    agree("BatchNormalization", [normal(2, 3, 4)], parameters, spatial=0, opset=7)


@pytest.mark.parametrize(("opset", "count"), [(18, 2), (21, 6)])
def test_group_normalization_scales_groups_or_channels(opset, count):
    x, scale, bias = normal(2, 6, 5), normal(count), normal(count, seed=1)
    groups = x.reshape(2, 2, -1)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = (standard.reshape(2, count, -1) * scale[:, None] + bias[:, None]).reshape(x.shape)
    assert_same(run("GroupNormalization", [x], [scale, bias], num_groups=2, opset=opset), [want])


# Rankings and scans


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
def test_a_nan_is_the_best_element(op_type):
    x = normal(4, 37)
    x[1, 20] = x[1, 30] = x[2, 0] = np.nan
    assert_same(run(op_type, [x], axis=1, keepdims=0), [getattr(np, op_type.lower())(x, 1)])


@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 1), (np.float64, 0), (np.int64, 1), (np.uint8, 0)])
def test_top_k_keeps_ties_in_order_at_any_length(dtype, largest):
    session = burnish.compile(
        single("TopK", [(dtype, ["n", 3])], [ints(9)], outputs=2, axis=0, largest=largest)
    ).session()
    extremes = [-np.inf, np.inf, -0.0] if np.dtype(dtype).kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    for length in (9, 130, 1000):
        x = np.random.default_rng(length).integers(-60, 60, (length, 3)).astype(dtype)
        x[-len(extremes) :] = np.array(extremes, dtype)[:, None]
        order = np.argsort(x.astype(float) * (-1 if largest else 1), axis=0, kind="stable")[:9]
        assert_same(session.run(None, feeds_of(x)), [np.take_along_axis(x, order, 0), order])
    with pytest.raises(burnish.InputError, match="cannot take 9"):
        session.run(None, feeds_of(x[:8]))


def test_top_k_as_an_attribute():
    agree("TopK", [normal(3, 50)], outputs=2, k=50, opset=9)


@pytest.mark.parametrize(("reverse", "exclusive"), [(0, 0), (1, 1)])
def test_cumulative_sums_of_any_length(reverse, exclusive):
    shapes = [(2, 1, 3), (1, 40, 3), (2, 0, 3)]
    agree_at_sizes("CumSum", ["b", "n", 3], shapes, [np.array(1)], reverse=reverse, exclusive=exclusive)


def test_determinants_need_pivots():
    x = normal(4, 5, 5)
    x[0, 0, 0], x[1, :, 2], x[2] = 0, 0, np.eye(5)[[1, 2, 0, 4, 3]]
    assert_same(run("Det", [x]), [np.linalg.det(x)])


# Moving elements


def test_attribute_forms_of_opset_9():
    text = """g (float[1, 3, 1, 4] x) => (float[?, ?, ?, ?] y) {
        p = Pad<pads = [0, 1, 0, 0, 0, 0, 0, 2], value = 1.5>(x)
        c = Clip<min = -0.5, max = 1.25>(p)
        s = Slice<starts = [1, -5], ends = [100, -1], axes = [1, 3]>(c)
        q = Squeeze<axes = [2]>(s)
        y = Unsqueeze<axes = [3]>(q) }"""
    check(parse(text, opset=9), {"x": normal(1, 3, 1, 4)})


def test_optional_inputs_may_be_left_out():
    x = normal(3, 8)
    agree("Clip", [x], [None, np.float32(0.5)])
    agree("Pad", [x], [ints(1, 2), None, ints(-1)])
    agree("Slice", [x], [ints(0, 7), ints(3, 0), None, ints(2, -3)])


def test_an_empty_slice_joins_and_sums():
    text = """g (float[3, 4] x) => (float[?, ?] e, float[?, ?] j, float[?, ?] s) {
        e = Slice(x, two, one, one)  j = Concat<axis = 1>(e, x, e)  s = ReduceSum(e, one) }"""
    check(parse(text, one=ints(1), two=ints(2)), {"x": normal(3, 4)})


def test_reshape_with_zero_and_minus_one():
    agree_at_sizes("Reshape", ["n", 4, 6], [(2, 4, 6), (5, 4, 6)], [ints(0, -1, 3)])
    agree("Reshape", [normal(0, 4)], [ints(4, 0)], allowzero=1)


def test_scalars_as_input_index_and_output():
    text = "g (float[5] x, int64 i, float k) => (float y) { g = Gather(x, i)  m = Mul(g, k)  y = ReduceSum(m) }"
    check(parse(text), {"x": normal(5), "i": np.array(-2), "k": np.array(3, np.float32)})


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements"])
def test_negative_indices_count_from_the_end(op_type):
    agree(op_type, [normal(2, 5), np.array([[-1, 0, -5], [4, -2, 1]])], axis=1)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("ScatterElements", [normal(4), ints(1, 4), normal(2)]),
        ("ScatterND", [normal(4), ints(-5)[None], normal(1)]),
        ("TensorScatter", [normal(1, 4, 2), normal(1, 2, 2), ints(3)]),
        ("TensorScatter", [normal(1, 4, 2), normal(1, 2, 2), ints(-2)]),
        ("ReverseSequence", [normal(3, 1), ints(4)]),
    ],
)
def test_an_index_out_of_range_stops_the_run(op_type, inputs):
    with pytest.raises(burnish.RunError, match=f"{op_type} node 'it'.*out of range"):
        run(op_type, inputs, opset=24)


def test_scatter_accumulates_repeated_indices():
    indices = np.random.default_rng(0).integers(-3, 3, (500, 20))
    agree("ScatterElements", [normal(3, 20), indices, normal(500, 20)], reduction="add")


@pytest.mark.parametrize(("opset", "want"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_takes_negative_indices_from_opset_11(opset, want):
    assert run("OneHot", [ints(-1)], [np.array(3), floats(0, 1)], opset=opset)[0].tolist() == [want]


def test_blocks_of_free_images():
    agree_at_sizes("DepthToSpace", ["n", 12, "h", "w"], [(1, 12, 2, 3), (2, 12, 5, 1)], blocksize=2, mode="CRD")
    agree_at_sizes("SpaceToDepth", ["n", 2, "h", "w"], [(1, 2, 3, 6), (2, 2, 9, 3)], blocksize=3)


# Products


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl,l", [(3, 4), (4, 17), (17, 5), (5,)]),
        ("b...qd, b...kd -> b...qk", [(2, 1, 3, 5, 4), (2, 2, 1, 7, 4)]),
        ("iij,jK", [(3, 3, 4), (4, 2)]),
        ("ab,cd->ca", [(2, 3), (4, 5)]),
        ("...a,->a...", [(2, 3), ()]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [np.asarray(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    assert_same(run("Einsum", inputs, equation=equation), [np.einsum(equation, *inputs)])


def test_attention_with_a_growing_cache():
    kinds = [["b", "q", 32], ["b", "q", 16], ["b", "q", 16], None, ["b", 2, "past", 8], ["b", 2, "past", 8]]
    inputs = [kind and (np.float32, kind) for kind in kinds]
    model = single("Attention", inputs, outputs=3, q_num_heads=4, kv_num_heads=2, is_causal=1, opset=23)

    def feeds(batch, queries, past):
        sizes = {"b": batch, "q": queries, "past": past}
        return feeds_of(*(kind and normal(*(sizes.get(d, d) for d in kind), seed=n) for n, kind in enumerate(kinds)))

    check(model, feeds(1, 5, 0), feeds(2, 1, 5), feeds(1, 3, 20))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_of_any_length(interleaved):
    inputs = [(np.float32, ["b", "t", 24]), (np.float32, [20, 4]), (np.float32, [20, 4]), (np.int64, ["b", "t"])]
    model = single("RotaryEmbedding", inputs, num_heads=2, rotary_embedding_dim=8, interleaved=interleaved, opset=23)
    positions = (np.arange(b * t).reshape(b, t) for b, t in [(1, 1), (2, 7)])
    check(model, *(feeds_of(normal(*p.shape, 24), normal(20, 4), normal(20, 4, seed=1), p) for p in positions))


@pytest.mark.parametrize(
    ("op_type", "gates", "attributes"),
    [
        (
            "RNN",
            1,
            {"activations": ["LeakyRelu", "ScaledTanh"], "activation_alpha": [0.1, 2.0], "activation_beta": [0.5]},
        ),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", 4, {"clip": 0.9}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_with_ragged_batches(op_type, gates, attributes):
    units, states = 5, 2 if op_type == "LSTM" else 1
    weights = {
        "w": normal(2, gates * units, 3),
        "r": normal(2, gates * units, units) / 3,
        "b": normal(2, 2 * gates * units),
    }
    names = ["x", *weights, "lengths", *["initial"] * states]
    if op_type == "LSTM":
        weights["p"] = normal(2, 3 * units)
        names.append("p")
    outputs = ["y", "h", "c"][: 1 + states]
    node = helper.make_node(op_type, names, outputs, hidden_size=units, direction="bidirectional", **attributes)
    inputs = {"x": (np.float32, ["t", "n", 3]), "lengths": (np.int32, ["n"]), "initial": (np.float32, [2, "n", units])}
    check(
        build([node], inputs, outputs, weights),
        *(
            {"x": normal(max(n), len(n), 3), "lengths": np.array(n, np.int32), "initial": normal(2, len(n), units)}
            for n in ([1], [3, 6, 1])
        ),
    )


# Windows


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_strides(mode):
    shapes = [(1, 2, 6, 7), (1, 2, 9, 4)]
    agree_at_sizes("Conv", [1, 2, "h", "w"], shapes, [normal(3, 2, 3, 4)], strides=[2, 3], auto_pad=mode)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(op_type):
    shapes = [(1, 2, 5), (1, 2, 6)]
    agree_at_sizes(op_type, [1, 2, "w"], shapes, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_explicit_zeros_are_not_a_pools_own_padding(pool):
    text = f"g (float[1, 2, 5] x) => (float[?, ?, ?] y) {{ p = Pad(x, pads)  y = {pool}<kernel_shape = [3]>(p) }}"
    check(parse(text, pads=ints(0, 0, 1, 0, 0, 1)), {"x": -np.abs(normal(1, 2, 5))})


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices(order):
    model = single(
        "MaxPool", [(np.float32, ["n", 3, "h", 5])], outputs=2, kernel_shape=[3, 2], pads=[1] * 4, storage_order=order
    )
    check(model, *(feeds_of(np.minimum(normal(n, 3, h, 5).round(), 0)) for n, h in [(1, 4), (2, 7)]))


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((4, 5, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((4, 3, 3, 2), {"strides": [2, 3], "pads": [2, 0, 0, 1], "output_padding": [1, 2], "group": 2}),
        ((4, 1, 3, 3), {"strides": [2, 1], "dilations": [3, 2], "group": 4}),
        ((4, 2, 5, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_conv_transpose_of_free_images(weights, attributes):
    constants = [normal(*weights), normal(weights[1] * attributes.get("group", 1))]
    agree_at_sizes("ConvTranspose", ["n", 4, "h", "w"], [(1, 4, 2, 1), (2, 4, 5, 9)], constants, **attributes)


# Resizing and sampling

IMAGES = [(1, 2, 3, 4), (2, 2, 7, 10)]


@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.sampled(every=2)
def test_interpolation_by_whole_factors(mode, transform):
    scales = [None, floats(1, 1, 2, 3)]
    agree_at_sizes("Resize", ["n", 2, "h", "w"], IMAGES, scales, mode=mode, coordinate_transformation_mode=transform)


@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "tf_half_pixel_for_nn"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_neighbours_by_whole_factors(rounding, transform):
    details = {"nearest_mode": rounding, "coordinate_transformation_mode": transform, "opset": 11}
    agree_at_sizes("Resize", ["n", 2, "h", "w"], IMAGES, [floats(), floats(1, 1, 2, 4)], **details)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_fractional_scale_maps_coordinates_though_the_size_is_rounded(mode):
    agree("Resize", [normal(1, 2, 7, 10)], [None, floats(1, 1, 1.7, 0.7)], mode=mode)
    agree_at_sizes("Resize", ["n", 2, "h", "w"], IMAGES, [None, floats(1, 1, 1.5, 0.75)], mode=mode)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_to_the_size_of_another_image(mode):
    text = f"""g (float[1, 2, h, w] x, float[1, 2, H, W] like) => (float[?, ?, ?, ?] y) {{
        sizes = Shape(like)  y = Resize<mode = "{mode}">(x, , , sizes) }}"""
    pairs = [((3, 4), (7, 9)), ((8, 5), (3, 10)), ((14, 22), (19, 13))]  # the last has ties
    check(parse(text), *({"x": normal(1, 2, *old), "like": normal(1, 2, *new)} for old, new in pairs))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_before_opset_11(mode):
    agree("Upsample", [normal(1, 2, 3, 4)], scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    agree("Resize", [normal(1, 2, 7, 4)], [floats(1, 1, 0.6, 2.5)], mode=mode, opset=10)


def test_resized_integers_saturate():
    x = np.array([[0, 0, 255, 255]], np.uint8)
    real = reference(
        single("Resize", [x.astype(np.float32)], [None, floats(1, 3)], mode="cubic"), feeds_of(x.astype(np.float32))
    )
    assert real[0].min() < -1 and real[0].max() > 256
    assert_same(run("Resize", [x], [None, floats(1, 3)], mode="cubic"), [real[0].round().clip(0, 255).astype(np.uint8)])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "corners"), [("nearest", 0), ("bilinear", 1), ("bicubic", 0)])
@pytest.mark.sampled(every=3)
def test_grid_points_far_outside_the_image(mode, corners, padding):
    inputs = [(np.float32, [2, 3, "h", "w"]), (np.float32, [2, 4, "k", 2])]
    model = single("GridSample", inputs, mode=mode, padding_mode=padding, align_corners=corners, opset=16)
    check(model, feeds_of(normal(2, 3, 5, 6), normal(2, 4, 9, 2) * 2))


@pytest.mark.parametrize(("mode", "samples"), [("avg", 0), ("avg", 2), ("max", 2)])
def test_regions_of_any_size(mode, samples):
    regions = np.array([[1, 2, 9, 7], [-6, -4, 40, 31], [3, 3, 3.5, 3.2], [0.3, 0.1, 22.5, 6.7]], np.float32)
    details = {"mode": mode, "sampling_ratio": samples, "output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    agree("RoiAlign", [normal(2, 3, 9, 12), regions, ints(0, 1, 1, 0)], opset=16, **details)


# Refusals

IMAGE = normal(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "constants", "attributes", "cause"),
    [
        ("ArgMax", [normal(0, 3)], [], {}, "is empty"),
        ("Attention", [normal(1, 2, 6)] * 3, [], {"q_num_heads": 4, "kv_num_heads": 2}, "do not divide"),
        ("BitCast", [IMAGE], [], {"to": 11}, "differ in width"),
        ("BitShift", [ints(1), ints(1)], [], {"direction": "UP"}, "'LEFT', 'RIGHT'"),
        ("ConvTranspose", [IMAGE], [normal(3, 2, 2, 2)], {}, "do not fit"),
        ("ConvTranspose", [IMAGE], [normal(2, 2, 2, 2)], {"pads": [3] * 4}, "size -1"),
        ("DepthToSpace", [IMAGE], [], {"blocksize": 0}, "at least 1"),
        ("Det", [normal(2, 3)], [], {}, "square"),
        ("DFT", [normal(1, 4, 3)], [], {}, "must be 1 or 2"),
        ("Dropout", [IMAGE], [np.float32(1), np.True_], {}, "less than 1"),
        ("Einsum", [IMAGE], [], {"equation": "ab->a"}, "rank 4"),
        ("Einsum", [IMAGE], [], {"equation": "a..b"}, "malformed"),
        ("Einsum", [IMAGE], [], {"equation": "abcd->e"}, "in an input too"),
        ("GridSample", [IMAGE, normal(1, 2, 2, 3)], [], {}, "grid must have shape"),
        ("LSTM", [normal(2, 1, 3)], [normal(1, 8, 3), normal(1, 7, 2)], {}, "R must have shape"),
        ("RNN", [normal(2, 1, 3)], [normal(1, 2, 3), normal(1, 2, 2)], {"activations": ["Cosine"]}, "Cosine"),
        ("Resize", [IMAGE], [], {}, "either scales or sizes"),
        ("Resize", [IMAGE], [None, floats(1, 1, 2, np.nan)], {}, "positive numbers"),
        ("ScatterND", [normal(4), ints(1)[None], normal(2)], [], {}, "updates must have shape"),
        ("TopK", [IMAGE], [ints(5)], {"outputs": 2}, "cannot take 5 of 4"),
    ],
)
def test_a_malformed_node_is_refused_by_name(op_type, inputs, constants, attributes, cause):
    with pytest.raises(burnish.ModelError, match=f"{op_type} node 'it'.*{cause}"):
        burnish.compile(single(op_type, inputs, constants, opset=29, **attributes))


def test_an_argument_that_chooses_axes_must_be_known():
    model, feeds = single("ReduceSum", [IMAGE, np.int64([1])]), feeds_of(IMAGE, np.int64([1]))
    with pytest.raises(burnish.ModelError, match=r"'x1'.*InferenceSession"):
        burnish.compile(model)
    assert_same(burnish.InferenceSession(model.SerializeToString()).run(None, feeds), reference(model, feeds))

"""The fused operators that onnxruntime's optimiser writes, against its kernels or against the standard operators."""

import numpy as np
import pytest
from contrib_nodes import integers, one_node
from guarded import run_guarded
from models import assert_same, check, normal, parse, reference

import burnish

F = np.float32
X, GAMMA, BETA, BIAS = normal(2, 3, 10), normal(10), normal(10, seed=1), normal(10, seed=2)
IMAGE, FILTERS = normal(2, 4, 6, 5), normal(6, 2, 3, 2)
CONV = {"group": 2, "pads": [1, 0, 1, 1], "strides": [2, 1]}
IDS, SEGMENT_IDS = np.int32([[4, 0, 8], [1, 1, 7]]), np.int32([[0, 0, 1], [1, 0, 1]])
MASK = np.int32([[1, 1, 0], [1, 0, 0]])
WORDS, POSITIONS, SEGMENTS = normal(9, 10), normal(5, 10), normal(2, 10)
EMBEDDING = [IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, GAMMA, BETA]


def quantised_embedding(dtype, has_segments):
    def each(values):
        return [x if has_segments or n != 2 else None for n, x in enumerate(values)]

    tables = each(integers(dtype, *x.shape[:-1], 10 + n)[..., n:] for n, x in enumerate(EMBEDDING[2:]))
    scales, zeros = each(F([0.01, 0.02, 0.03, 0.04, 0.05])), each(integers(dtype, 5))
    return [IDS, SEGMENT_IDS if has_segments else None, *tables, MASK, *scales, *zeros]


CASES = [
    ("Gelu", [3 * X], "y", {}),
    ("BiasGelu", [X, BIAS], "y", {}),
    ("FastGelu", [3 * X], "y", {}),
    ("FastGelu", [X, BIAS], "y", {}),
    ("QuickGelu", [40 * X], "y", {}),
    ("QuickGelu", [X], "y", {"alpha": 1.0}),
    ("FusedConv", [IMAGE, FILTERS], "y", CONV),
    ("FusedConv", [IMAGE, FILTERS, normal(6), normal(2, 6, 3, 5)], "y", CONV | {"activation": "Relu"}),
    ("FusedConv", [IMAGE, FILTERS], "y", CONV | {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
    ("FusedConv", [IMAGE, FILTERS], "y", CONV | {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
    ("FusedConv", [IMAGE, FILTERS], "y", CONV | {"activation": "LeakyRelu", "activation_params": [0.1]}),
    ("FusedConv", [IMAGE, FILTERS], "y", CONV | {"activation": "HardSwish"}),
    ("FusedGemm", [X[0], WORDS, normal(9)], "y", {"transB": 1, "alpha": 0.5, "beta": 2.0, "activation": "Tanh"}),
    *[
        ("FusedGemm", [X[0], X[1]], "y", {"transA": 1, "activation": name} | parameters)
        for name, parameters in [
            ("Selu", {"activation_alpha": 1.5, "activation_gamma": 0.7}),
            ("ScaledTanh", {"activation_alpha": 1.5, "activation_beta": 0.7}),
            ("ParametricSoftplus", {"activation_alpha": 1.5, "activation_beta": 0.7}),
        ]
    ],
    ("TransposeMatMul", [X, WORDS], "y", {"transB": 1, "alpha": 0.3}),
    ("FusedMatMul", [GAMMA, WORDS], "y", {"transA": 1, "transB": 1}),
    ("FusedMatMul", [normal(5, 2, 3, 4), normal(2, 3, 5, 6)], "y", {"transBatchA": 1, "transA": 1}),
    ("FusedMatMul", [normal(5, 2, 4), normal(4, 2, 6)], "y", {"transBatchA": 1, "transBatchB": 1}),
    ("SkipLayerNormalization", [X, normal(2, 3, 10, seed=1), GAMMA], "y", {}),
    ("SkipLayerNormalization", [X, X[1], GAMMA, BETA, BIAS], ["y", "mean", "inverse", "sum"], {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [*EMBEDDING, MASK], "yms", {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [IDS, None, WORDS, POSITIONS, None, GAMMA, BETA, None, IDS[:1] // 2], "ym", {}),
    ("QEmbedLayerNormalization", quantised_embedding("uint8", True), "ym", {}),
    ("QEmbedLayerNormalization", quantised_embedding("int8", False), "ym", {}),
]


@pytest.mark.parametrize(("op_type", "arguments", "outputs", "attributes"), CASES)
def test_operators_match_onnxruntime(op_type, arguments, outputs, attributes):
    model, feeds = one_node(op_type, arguments, outputs, **attributes)
    assert_same(run_guarded(model, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "arguments", "outputs", "attributes"),
    [
        ("SkipLayerNormalization", [200 * X, X[::-1], GAMMA, BETA], ["y", "mean", "", "sum"], {}),
        ("EmbedLayerNormalization", [*EMBEDDING, MASK], "yms", {}),
        ("Attention", [X, normal(10, 12), normal(12), MASK], "yp", {"num_heads": 2}),
    ],
)
def test_float16_is_computed_in_float32_and_rounded(op_type, arguments, outputs, attributes):
    halves = [np.float16(x) if x.dtype == F else x for x in arguments]
    model, feeds = one_node(op_type, halves, outputs, **attributes)
    assert_same(run_guarded(model, feeds), reference(model, feeds), tolerance=2**-10)


GROUP_NORM = "g0 = Transpose<perm=[0, 3, 1, 2]>({})  g1 = GroupNormalization<num_groups=2>(g0, x1, x2) "
PIXELS = normal(2, 3, 4, 10)


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes", "nodes"),
    [
        ("BiasAdd", [X, BIAS, X[::-1]], {}, "a = Add(x0, x1)  y = Add(a, x2)"),
        (
            "BiasSplitGelu",
            [X, BIAS],
            {},
            "a = Add(x0, x1)  b, c = Split<axis=2, num_outputs=2>(a)  d = Gelu(c)  y = Mul(b, d)",
        ),
        (
            "GemmFastGelu",
            [X, WORDS.T, normal(9)],
            {},
            'a = MatMul(x0, x1)  b = Add(a, x2)  y = Gelu<approximate="tanh">(b)',
        ),
        (
            "GroupNorm",
            [PIXELS, GAMMA, BETA],
            {"groups": 2, "activation": 1},
            GROUP_NORM.format("x0") + "a = Transpose<perm=[0, 2, 3, 1]>(g1)  b = Sigmoid(a)  y = Mul(a, b)",
        ),
        (
            "SkipGroupNorm",
            [PIXELS, GAMMA, BETA, normal(2, 1, 1, 10), BIAS],
            {"groups": 2, "activation": 0},
            "a = Sum(x0, x3, x4) " + GROUP_NORM.format("a") + "y = Transpose<perm=[0, 2, 3, 1]>(g1)",
        ),
        (
            "SkipGroupNorm",
            [normal(2, 10, 3, 4), GAMMA, BETA, SEGMENTS, BIAS],
            {"groups": 2, "activation": 0, "channels_last": 0},
            "axes = Constant<value_ints=[2, 3]>()  a = Add(x3, x4)  b = Unsqueeze(a, axes)  c = Add(x0, b)"
            " y = GroupNormalization<num_groups=2>(c, x1, x2)",
        ),
        (
            "NhwcConv",
            [PIXELS, normal(6, 2, 3, 10), normal(6)],
            {},
            "a = Transpose<perm=[0, 3, 1, 2]>(x0)  w = Transpose<perm=[0, 3, 1, 2]>(x1)  b = Conv(a, w, x2)"
            " y = Transpose<perm=[0, 2, 3, 1]>(b)",
        ),
        (
            "NhwcFusedConv",
            [PIXELS, normal(6, 10, 2, 3), normal(6), normal(2, 2, 2, 6)],
            {"activation": "Relu"},
            "a = Transpose<perm=[0, 3, 1, 2]>(x0)  b = Conv(a, x1, x2)  c = Transpose<perm=[0, 2, 3, 1]>(b)"
            " d = Add(c, x3)  y = Relu(d)",
        ),
    ],
)
def test_operators_with_no_cpu_kernel_match_the_nodes_that_they_replace(op_type, arguments, attributes, nodes):
    plain = parse(f"g () => (y) {{ {nodes} }}", 21, **{f"x{n}": x for n, x in enumerate(arguments)})
    assert_same(run_guarded(*one_node(op_type, arguments, **attributes)), reference(plain, {}))


def test_embeddings_check_their_ids_and_the_length_of_the_text():
    shapes = dict.fromkeys([0, 1], ("batch", "tokens"))
    model, feeds = one_node("EmbedLayerNormalization", EMBEDDING, "ym", shapes)
    session = check(model, feeds, dict.fromkeys(feeds, np.ones((1, 5), "int32"))).session()
    for ids in (IDS + 1, IDS - 1):
        with pytest.raises(burnish.RunError, match=r"EmbedLayerNormalization .* an index is out of range"):
            session.run(None, feeds | {"x0": ids})
    with pytest.raises(burnish.BurnishError, match="rows for only 5 tokens"):
        session.run(None, dict.fromkeys(feeds, np.ones((1, 6), "int32")))


@pytest.mark.parametrize(
    ("op_type", "arguments", "attributes", "message"),
    [
        ("Gelu", [IDS], {}, "'X' must be float32 or"),
        ("Gelu", [X, BIAS], {}, "cannot take 2 inputs"),
        ("BiasGelu", [X, np.float16(BIAS)], {}, "'B' must be float32 like those before it"),
        ("FastGelu", [X, X], {}, r"bias must have shape \[10\]"),
        ("BiasSplitGelu", [X[..., :3], BIAS[:3]], {}, "3 features do not divide into 2"),
        ("FusedConv", [IMAGE, FILTERS], CONV | {"activation": "Swish"}, "activation must be one of"),
        ("FusedConv", [IMAGE, FILTERS], CONV | {"activation": "Clip"}, "needs a value for low and high"),
        ("FusedConv", [IMAGE, FILTERS, None, IMAGE], CONV, "Z must have shape"),
        ("FusedConv", [IMAGE, FILTERS], {}, "in 1 groups do not fit"),
        ("FusedGemm", [X[0], WORDS.T], {"activation": "Elu"}, "needs a value for alpha"),
        ("FusedMatMul", [X, WORDS.T], {"transBatchB": 1}, "B must have at least 3 dimensions"),
        ("SkipLayerNormalization", [X, WORDS, GAMMA], {}, "skip of shape .* does not broadcast"),
        ("SkipLayerNormalization", [X, X, X[0]], {}, r"gamma must have shape \[10\]"),
        ("EmbedLayerNormalization", [IDS, None, *EMBEDDING[2:]], {}, "both segment_ids and segment_embedding"),
        ("EmbedLayerNormalization", [IDS[0], *EMBEDDING[1:]], {}, "input_ids must have 2 dimensions"),
        ("EmbedLayerNormalization", [*EMBEDDING[:3], WORDS.T, *EMBEDDING[4:]], {}, "position_embedding must have"),
        ("GroupNorm", [PIXELS, GAMMA, BETA], {"groups": 3, "activation": 0}, "10 channels do not divide into 3"),
        ("GroupNorm", [PIXELS, GAMMA, BETA], {"groups": 2}, "'activation' is missing"),
    ],
)
def test_malformed_nodes_are_refused(op_type, arguments, attributes, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(one_node(op_type, arguments, **attributes)[0])

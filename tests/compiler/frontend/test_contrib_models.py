"""Whole models as onnxruntime's tools save them."""

import onnx
import onnxruntime
import pytest
from contrib_nodes import one_node
from models import assert_same, check, convnet, encoder, minilm, normal, parse, reference, sentences, tokens
from needs import needs

import burnish
from burnish.compiler.pipeline import plan
from burnish.options import Options
from burnish.records.describe import describe


def optimised(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def contrib_operators(model):
    return {node.op_type for node in model.graph.node if node.domain == "com.microsoft"}


def test_an_optimised_convolutional_network(tmp_path):
    model = optimised(convnet("n, 3, h, w"), tmp_path)
    assert "FusedConv" in contrib_operators(model)
    check(model, {"x": normal(1, 3, 19, 23)}, {"x": normal(2, 3, 8, 5)})


def test_an_optimised_encoder(tmp_path):
    model = optimised(encoder(), tmp_path)
    assert "FusedMatMul" in contrib_operators(model)
    check(model, tokens(1, 1), tokens(3, 21))


def test_attention_becomes_the_kernels_of_its_standard_spelling():
    weights, bias = normal(128, 384), normal(384)
    text = """g (float[batch, length, 128] x) => (y)
        <int64[4] split = {0, 0, 2, 64}, int64[3] merged = {0, 0, 128}, float scale = {0.125}> {
        wq, wk, wv = Split<axis=1, num_outputs=3>(weights)  bq, bk, bv = Split<num_outputs=3>(bias)
        q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, split)  q = Transpose<perm=[0, 2, 1, 3]>(q2)
        k0 = MatMul(x, wk)  k1 = Add(k0, bk)  k2 = Reshape(k1, split)  k = Transpose<perm=[0, 2, 3, 1]>(k2)
        v0 = MatMul(x, wv)  v1 = Add(v0, bv)  v2 = Reshape(v1, split)  v = Transpose<perm=[0, 2, 1, 3]>(v2)
        s0 = MatMul(q, k)  s1 = Mul(s0, scale)  s = Softmax(s1)
        c0 = MatMul(s, v)  c1 = Transpose<perm=[0, 2, 1, 3]>(c0)  y = Reshape(c1, merged) }"""
    fused, _ = one_node(
        "Attention", [normal(1, 1, 128), weights, bias], "y", {0: ["batch", "length", 128]}, num_heads=2
    )
    ours, plain = (plan(model, Options()).kernels for model in (fused, parse(text, weights=weights, bias=bias)))
    assert ["contraction", "row", "contraction"] in [[stage.family for stage in kernel.stages] for kernel in ours]
    assert list(map(describe, ours)) == list(map(describe, plain))


def test_a_model_saved_for_one_cpu_is_refused_with_the_level_to_save_it_at():
    model, _ = one_node("Conv", [normal(1, 16, 4, 4), normal(16, 16, 1, 1)])
    model.graph.node[0].domain = model.opset_import[-1].domain = "com.microsoft.nchwc"
    with pytest.raises(burnish.ModelError, match="save it with graph_optimization_level = ORT_ENABLE_EXTENDED"):
        burnish.compile(model)


@pytest.mark.slow
@needs("model hub")
@pytest.mark.parametrize(
    ("form", "expected", "tolerance"),
    [
        ("plain", {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"}, 1e-5),
        ("multi-head", {"MultiHeadAttention", "FastGelu"}, 1e-5),
        ("float16", {"EmbedLayerNormalization", "Attention"}, 5e-3),
    ],
)
def test_minilm_from_the_transformers_optimiser(form, expected, tolerance):
    from onnxruntime.transformers import float16, fusion_options, optimizer

    fusions = fusion_options.FusionOptions("bert")
    fusions.enable_shape_inference = False  # which needs sympy
    fusions.use_multi_head_attention = fusions.enable_gelu_approximation = form == "multi-head"
    model = optimizer.optimize_model(minilm("model.onnx"), "bert", opt_level=0, optimization_options=fusions).model
    if form == "float16":
        model = float16.convert_float_to_float16(model, disable_shape_infer=True)
    assert contrib_operators(model) >= expected
    session = burnish.compile(model).session()
    for feeds in (sentences(1, 1), sentences(3, 37), sentences(1, 256)):
        assert_same(session.run(None, feeds), reference(model, feeds), tolerance)

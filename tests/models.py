"""Small ONNX models for tests, and onnxruntime as the independent reference for what they compute."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

import burnish

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def parse(text, opset=20, **weights):
    """A model from a graph in ONNX's text syntax, with `weights` as initializers."""
    imports = [helper.make_opsetid("", opset)]
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return helper.make_model(graph, opset_imports=imports, ir_version=max(helper.find_min_ir_version_for(imports), 4))


def build(nodes, inputs, outputs, weights=None, opset=20):
    """A model whose inputs have the types and shapes of the arrays `inputs`, or of (dtype, shape) pairs."""
    kinds = {name: x if isinstance(x, tuple) else (x.dtype, x.shape) for name, x in inputs.items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in kinds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()],
    )
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=max(helper.find_min_ir_version_for(imports), 4))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(got, want, tolerance=2e-5):
    """Shapes, types and integers exactly; floats to within `tolerance` of the largest finite value, or of 1."""
    assert [(g.dtype, g.shape) for g in got] == [(w.dtype, w.shape) for w in want]
    for g, w in zip(got, want, strict=True):
        if w.dtype.kind == "f":
            scale = np.abs(w[np.isfinite(w)]).max(initial=1)
            np.testing.assert_allclose(g, w, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(g, w)


def check(model, *feeds, **options):
    """Compile once, and compare with the reference on each set of inputs."""
    compiled = burnish.compile(model, **options)
    session = compiled.session()
    for feed in feeds:
        assert_same(session.run(None, feed), reference(model, feed))
    return compiled

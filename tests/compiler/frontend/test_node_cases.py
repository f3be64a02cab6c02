"""ONNX's node tests, each at its own tolerance. One case of every operator is quick; the rest are marked slow."""

import re
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import needs_dnnl
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import burnish
from burnish.compiler.frontend.ops import OPERATORS
from burnish.compiler.pipeline import compile_model
from burnish.errors import UnderspecifiedError
from burnish.options import Options

PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in (
        "BOOL",
        "FLOAT16",
        "FLOAT",
        "DOUBLE",
        *(f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)),
    )
}
REFUSALS = {
    line for line in Path(__file__).with_name("known_refusals.txt").read_text().splitlines() if line.startswith("test_")
}
# These store a composite operator's exact result beside its function body, which adds a tiny term to 1 and loses it.
BEYOND_THE_BODY = re.compile(r"test_logsoftmax_small_log_probability_float(32|64)_.*_expanded")
# These store a float32 FFT's rounding noise where the answer is 0, and more of it than their tolerance allows.
NOISY = re.compile(r"test_dft_inverse")
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def is_applicable(case):
    """It has only tensors of plain types, and only operators of the standard domain."""
    graph = case.model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return types <= PLAIN_TYPES and not any(node.domain for node in graph.node)


def is_random(case):
    """Its stored result is one draw of numpy's generator. test_random.py tests the distributions instead."""
    is_training = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
    return is_training or any(node.op_type in RANDOM for node in case.model.graph.node)


with warnings.catch_warnings(action="ignore"):  # making the cases divides by zero on purpose
    CASES = {case.name: case for case in collect_testcases() if is_applicable(case) and not is_random(case)}


def sample():
    """For each operator, the case with the most attributes among those that have it alone and are not refused."""
    ranked = sorted(
        CASES.values(), key=lambda c: (c.name not in REFUSALS, len(c.model.graph.node[0].attribute), c.name)
    )
    return {case.model.graph.node[0].op_type: case.name for case in ranked if len(case.model.graph.node) == 1}


QUICK = sample()


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


def expected(case, feeds, stored):
    if BEYOND_THE_BODY.match(case.name):
        return ReferenceEvaluator(case.model).run(None, feeds)
    if NOISY.match(case.name):
        wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feeds.items()}
        return [y.astype(np.float32) for y in ReferenceEvaluator(case.model).run(None, wide)]
    return stored


def check_case(name, run):
    case = CASES[name]
    for inputs, outputs in case.data_sets:
        feeds = dict(zip((value.name for value in case.model.graph.input), arrays(inputs), strict=True))
        if name in REFUSALS:
            with pytest.raises(burnish.BurnishError):
                run(case.model, feeds)
            continue
        for got, want in zip(run(case.model, feeds), expected(case, feeds, arrays(outputs)), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(got, want)


def marked(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in sorted(names)]


@pytest.mark.parametrize("name", marked(CASES, QUICK.values()))
def test_node_case(name):
    check_case(name, lambda model, feeds: burnish.InferenceSession(model.SerializeToString()).run(None, feeds))


def run_on(backends, model, feeds):
    """Like InferenceSession, it makes constants of the inputs that decide a shape."""
    values = {}
    while True:
        try:
            options = Options(shapes={k: x.shape for k, x in feeds.items()}, values=values, backends=backends)
            return burnish.CompiledModel(compile_model(model, options)).session().run(None, feeds)
        except UnderspecifiedError as error:
            values |= {name: feeds[name] for name in error.inputs}
            feeds = {name: x for name, x in feeds.items() if name not in values}
            assert error.inputs


@pytest.mark.parametrize("name", marked(set(QUICK.values()) - REFUSALS, sorted(QUICK.values())[::8]))
@pytest.mark.sampled(every=3)
def test_every_operator_in_c(name):
    check_case(name, partial(run_on, "c"))


DNNL_OPERATORS = {"Conv", "Gemm", "MatMul", "MaxPool", "AveragePool", "Softmax", "LogSoftmax", "LayerNormalization"}
DNNL_CASES = {name for name, case in CASES.items() if case.model.graph.node[0].op_type in DNNL_OPERATORS}


@needs_dnnl
@pytest.mark.parametrize("name", marked(DNNL_CASES - REFUSALS, QUICK.values()))
def test_node_case_on_dnnl(name):
    check_case(name, partial(run_on, "dnnl"))


def test_the_quick_cases_cover_every_operator():
    standard = {name for name in OPERATORS if "." not in name}  # ONNX has no cases for the others
    standard -= {name for name in standard if "Sequence" in name} | {"Optional"}  # their cases take or give sequences
    assert standard - RANDOM <= {op_type for op_type, name in QUICK.items() if name not in REFUSALS}


def test_every_known_refusal_is_a_case():
    assert CASES.keys() >= REFUSALS

"""ONNX's node tests of ai.onnx.ml, except those on strings."""

import warnings

import numpy as np
import pytest
from models import assert_same
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases

import burnish


def is_applicable(case):
    graph = case.model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return graph.node[0].domain == "ai.onnx.ml" and TensorProto.STRING not in types


with warnings.catch_warnings(action="ignore"):  # making the cases divides by zero on purpose
    CASES = {case.name: case for case in collect_testcases() if is_applicable(case)}


@pytest.mark.parametrize("name", CASES)
def test_node_case(name):
    case = CASES[name]
    session = burnish.compile(case.model).session()
    for inputs, outputs in case.data_sets:
        feeds = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
        assert_same(session.run(None, feeds), list(map(np.asarray, outputs)))

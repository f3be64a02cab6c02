"""Chains of operators that invite a wrong shortcut in folding, layout, fusion or memory planning."""

from itertools import pairwise

import numpy as np
import pytest
from models import build, check, normal, parse
from onnx import helper, numpy_helper

IMAGE = {"x": normal(1, 4, 4, 4)}
WEIGHTS = {
    "w": normal(4, 4, 3, 3),
    "scale": normal(4),
    "shift": normal(4, seed=1),
    "variance": np.abs(normal(4, seed=2)),
    "pair": normal(2, 1, 1, 1),
    "rows": np.array([4, 16]),
    "columns": np.array([16, 4]),
}
CONV = "Conv<pads = [1, 1, 1, 1]>"
STATISTICS = "scale, shift, shift, variance"

CHAINS = {
    "batch norm after an activation": ("y", f"c = {CONV}(x, w)  r = Relu(c)  y = BatchNormalization(r, {STATISTICS})"),
    "batch norm ahead of padding": ("y", f"b = BatchNormalization(x, {STATISTICS})  y = {CONV}(b, w)"),
    "a constant along the width": ("y", f"c = {CONV}(x, w)  y = Add(c, shift)"),
    "a constant that adds a batch": ("y z", f"m = Mul(x, pair)  y = {CONV}(m, w)  c = {CONV}(x, w)  z = Mul(c, pair)"),
    "intermediates that are outputs": (
        "c b s y",
        f"c = {CONV}(x, w)  b = BatchNormalization(c, {STATISTICS})  s = Sigmoid(b)  y = Mul(s, b)",
    ),
    "an output listed twice": ("y y z same", "y = Relu(x)  z = Relu(x)  same = Identity(y)"),
    "a transpose that keeps the last axes": ("y", "t = Transpose<perm = [0, 2, 1, 3]>(x)  y = MatMul(x, t)"),
    "transposes between convolutions": (
        "y",
        f"a = {CONV}(x, w)  t = Transpose<perm = [0, 1, 3, 2]>(a)  b = {CONV}(t, w)"
        f"  u = Transpose<perm = [0, 2, 1, 3]>(b)  y = {CONV}(u, w)",
    ),
    "a view that outlives a chain": (
        "y",
        "t = Tanh(x)  a = Reshape(t, rows)  b = Reshape(t, columns)  e = Exp(a)  n = Neg(e)  y = MatMul(n, b)",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.sampled(every=3)
def test_chain(name):
    outputs, body = CHAINS[name]
    model = parse(f"g (float[1, 4, 4, 4] x) => () {{ {body} }}", **WEIGHTS)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs.split()))
    check(model, IMAGE)


def test_initializers_that_are_listed_as_inputs():
    model = parse(
        "g (int64[2] rows, float[1, 4, 4, 4] x, float[16] b) => (float[4, 16] y)"
        "{ r = Reshape(x, rows)  y = Add(r, b) }",
        8,
    )
    model.graph.initializer.extend(
        [numpy_helper.from_array(WEIGHTS["rows"], "rows"), numpy_helper.from_array(normal(16), "b")]
    )
    model.ir_version = 3
    check(model, IMAGE)


def test_names_that_are_no_identifiers_and_collide_when_cleaned():
    names = ["a.b", "a/b", "a b", "0", "int", "größe", '"*/\\']
    nodes = [helper.make_node("Add", [names[0], before], [after]) for before, after in pairwise(names)]
    feeds = {names[0]: normal(3)}
    check(build(nodes, feeds, names[1:]), feeds)

"""If, Scan and functions."""

import numpy as np
import onnx
import pytest
from models import build, check, normal, parse
from onnx.helper import make_function, make_node, make_opsetid

import burnish

YES, NO = np.array(True), np.array(False)


def test_only_the_branch_that_is_taken_runs():
    text = """g (bool c, float[n, 9] x, int64[n] k) => (y, z) {
        h = MatMul(x, w)
        p, z = If(c) <
            then_branch = a () => (t, u) { t = Gather(h, k) u = Identity(h) },
            else_branch = b () => (e, f) { s = Softmax(h) e = MatMul(s, w) f = Neg(e) }>
        y = Add(p, h) }"""
    model, feeds = parse(text, w=normal(9, 9)), {"x": normal(3, 9), "k": np.int64([2, 0, 1])}
    wild = feeds | {"k": np.int64([7, 7, 7])}
    session = check(model, feeds | {"c": YES}, feeds | {"c": NO}, wild | {"c": NO}).session()
    with pytest.raises(burnish.RunError, match="Gather node 't'"):
        session.run(None, wild | {"c": YES})


def test_a_branch_checks_its_shapes_only_if_it_is_taken():
    text = """g (bool c, float[n] x, float[m] v) => (y) {
        y = If(c) <then_branch = a () => (t) { t = Add(x, v) }, else_branch = b () => (e) { e = Neg(x) }> }"""
    feeds = {"x": normal(5), "v": normal(3)}
    session = check(parse(text), feeds | {"c": NO}, {"c": YES, "x": normal(5), "v": normal(5)}).session()
    with pytest.raises(burnish.InputError, match="Add node 't'"):
        session.run(None, feeds | {"c": YES})


def test_a_condition_on_a_dimension_is_decided_when_that_is_fixed():
    text = """g (float[n, 4] x) => (y) <int64[1] zero = {0}, int64[1] one = {1}> {
        rows = Shape<end=1>(x)  c = Equal(rows, one)
        y = If(c) <then_branch = a () => (t) { t = Squeeze(x, zero) }, else_branch = b () => (e) { e = Abs(x) }> }"""
    check(parse(text), {"x": normal(1, 4)}, dims={"n": 1})
    check(parse(text), {"x": normal(2, 4)}, {"x": normal(5, 4)}, dims={"n": (2, 9)})
    with pytest.raises(burnish.ModelError, match=r"If node 'y'.*different ranks.*--dim"):
        burnish.compile(parse(text))


SCAN = """g (float[2, 6] h, float[2, n, 6] x, bool c) => (last, all) {
    bias = Tanh(h)
    last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [2], scan_output_directions = [1],
        body = b (float[2, 6] state, float[2, 6] row) => (float[2, 6] next, float[2, 6] seen) {
            early = Softmax(row)  mixed = MatMul(early, w)  turned = MatMul(state, w)
            sum = Sum(mixed, turned, bias)  seen = Softmax<axis=0>(sum)  wide = MatMul(seen, w)
            next = If(c) <then_branch = p () => (float[2, 6] t) { t = Tanh(wide) },
                          else_branch = q () => (float[2, 6] e) { e = MatMul(wide, w) }>
        }> }"""


def test_scan_carries_state_over_any_length():
    cases = [{"h": normal(2, 6), "x": normal(2, n, 6), "c": c} for n in (1, 2, 11) for c in (YES, NO)]
    session = check(parse(SCAN, w=normal(6, 6) / 3), *cases).session()
    last, stacked = session.run(None, {"h": normal(2, 6), "x": normal(2, 0, 6), "c": YES})
    assert (last.tolist(), stacked.shape) == (normal(2, 6).tolist(), (2, 6, 0))


def test_local_functions_take_attributes_and_call_each_other():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19, "local" : 1]>
        g (float[3, 5] x) => (float[3, 5] y) { a = local.Twice<slope = 0.5>(x)  y = local.Twice(a) }
        <domain: "local", opset_import: ["" : 19, "local" : 1]>
        Twice <slope: float = 0.25> (x) => (y) { a = local.Leaky<alpha: float = @slope>(x)  y = Add(a, x) }
        <domain: "local", opset_import: ["" : 19]>
        Leaky <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }""")
    x = normal(3, 5)
    np.testing.assert_allclose(
        burnish.compile(model).session().run(None, {"x": x})[0], x * np.where(x < 0, 1.5 * 1.25, 4), rtol=1e-6
    )


def test_functions_that_would_expand_beyond_the_limit_are_refused_at_once():
    model = build([make_node("F0", ["x"], ["y"], domain="local")], {"x": normal(2)}, ["y"])
    for level in range(15):
        inner = {"op_type": f"F{level + 1}", "domain": "local"} if level < 14 else {"op_type": "Neg"}
        body = [make_node(inputs=[f"t{n}"], outputs=[f"t{n + 1}"], **inner) for n in range(10)]
        model.functions.append(make_function("local", f"F{level}", ["t0"], ["t10"], body, [make_opsetid("", 20)]))
    with pytest.raises(burnish.ModelError, match="the limit is 1,000,000"):
        burnish.compile(model)

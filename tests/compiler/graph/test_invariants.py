"""What does not change within a loop is computed once, and only if the loop runs."""

import numpy as np
import pytest
from models import check, normal, parse

import burnish
from burnish.compiler.pipeline import plan
from burnish.options import Options


def decoder(keys, given="float[m, 6] k", **constants):
    """Each step adds the mean of `keys`, which is made from a product, to its state."""
    text = f"""g (int64 n, bool c, float[1, 6] x, {given}) => (y) <int64[1] zero = {{0}}> {{
        y = Loop(n, c, x) <body = b (int64 t, bool go, float[1, 6] h) => (bool on, float[1, 6] next) {{
            on = Identity(go)  {keys}
            s = Add(keys, h)  e = Tanh(s)  next = ReduceMean(e, zero) }}> }}"""
    return parse(text, w=normal(6, 6), **constants)


def feeds(n, runs=True, **others):
    return {"n": np.array(n), "c": np.array(runs), "x": normal(1, 6), "k": normal(5, 6), **others}


@pytest.mark.parametrize(
    ("keys", "is_hoisted"),
    [
        ("keys = MatMul(k, w)", True),
        ("a = Relu(k)  p = MatMul(a, w)  keys = Sin(p)", True),
        ("a = Mul(k, h)  keys = MatMul(a, w)", False),
        ("f = Cast<to=1>(t)  a = Add(k, f)  keys = MatMul(a, w)", False),
        ("u = Unsqueeze(t, zero)  v = Add(u, one)  a = Slice(k, zero, v)  keys = MatMul(a, w)", False),
    ],
)
def test_only_a_product_that_never_changes_leaves_the_loop(keys, is_hoisted):
    model = decoder(keys, one=np.int64([1]))
    (product,) = (call for call in plan(model, Options()).calls if "contraction" in call.kernel.family)
    assert (product.region.counter is None) == is_hoisted
    check(model, feeds(4), feeds(0), feeds(3, runs=False), feeds(1))


@pytest.mark.parametrize("backends", [["native"], ["c"]], ids=str)
def test_an_inner_loop_computes_its_invariant_in_each_outer_step(backends):
    text = """g (int64 n, float[3, 6] x) => (y) {
        y = Loop(n, "", x) <body = b (int64 t, bool go, float[3, 6] h) => (bool on, float[3, 6] next) {
            on = Identity(go)
            next = Loop(t, "", x) <body = c (int64 s, bool og, float[3, 6] a) => (bool no, float[3, 6] r) {
                no = Identity(og)  p = MatMul(h, w)  q = Add(p, a)  r = Tanh(q) }> }> }"""
    check(parse(text, w=normal(6, 6)), *({"n": np.array(n), "x": normal(3, 6)} for n in (4, 1)), backends=backends)


@pytest.mark.parametrize(
    ("keys", "given", "bad", "message"),
    [
        ("a = Gather(k, i)  keys = MatMul(a, w)", "float[5, 6] k, int64[2] i", {"i": np.int64([0, 9])}, "Gather"),
        ("keys = MatMul(k, v)", "float[5, d] k, float[e, 6] v", {"v": normal(2, 6)}, "MatMul"),
    ],
)
def test_a_hoisted_stage_fails_only_if_the_loop_runs(keys, given, bad, message):
    session = burnish.compile(decoder(keys, given)).session()
    for idle in (feeds(0, **bad), feeds(3, runs=False, **bad)):
        assert np.array_equal(session.run(None, idle)[0], idle["x"])
    with pytest.raises(burnish.BurnishError, match=message):
        session.run(None, feeds(1, **bad))

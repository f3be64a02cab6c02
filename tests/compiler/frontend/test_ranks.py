"""Ranks that differ between the branches of an If, and that only the run can choose."""

import numpy as np
import pytest
from guarded import run_guarded
from models import assert_same, check, needs_dnnl, normal, parse, reference

import burnish

WEIGHTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "rows": np.int64([-1, 4]),
    "nought": np.float32(0),
    "first": np.int64(0),
    "w": normal(4, 4),
    "placeholder": np.float32(7),
}
# PyTorch's export of x[x[:, 0] > 0].squeeze(0)
SQUEEZED = """g (float[n, 4] x) => (y) {{
    column = Gather<axis=1>(x, first)  wanted = Greater(column, nought)  chosen = Compress<axis=0>(x, wanted)
    count = Shape<end=1>(chosen)  single = Equal(count, one)
    a = If(single) <then_branch = p () => (t) {{ t = Squeeze(chosen, zero) }},
                    else_branch = q () => (e) {{ e = Identity(chosen) }}>
    {} }}"""


def with_positive_rows(count):
    x = np.abs(normal(5, 4, seed=count))
    x[count:, 0] *= -1
    return {"x": x}


FEEDS = list(map(with_positive_rows, (3, 1, 0, 5)))


@pytest.mark.parametrize("backends", ["native", "c", pytest.param("dnnl,native", marks=needs_dnnl)])
def test_nodes_follow_each_rank_until_one_evens_them_out(backends):
    nodes = "m = MatMul(a, w)  s = Add(m, a)  r = Reshape(s, rows)  y = MatMul(r, w)"
    check(parse(SQUEEZED.format(nodes), **WEIGHTS), *FEEDS, backends=backends)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(a)  ones = ConstantOfShape<value=float[1] {1}>(s)  b = Add(ones, a)  y = Reshape(b, rows)",
        "s = Shape(a)  y = Size(s)",
        "b, c = Split<axis=-1, num_outputs=2>(a)  d = Sub(b, c)  y = ReduceSum<keepdims=0>(d)",
        """b = If(single) <then_branch = u () => (f) { f = Neg(a) }, else_branch = v () => (h) { h = Identity(x) }>
           y = Reshape(b, rows)""",
    ],
)
def test_shapes_several_outputs_and_further_branches(nodes):
    model = parse(SQUEEZED.format(nodes), **WEIGHTS)
    check(model, *FEEDS)
    assert_same(run_guarded(model, FEEDS[1]), reference(model, FEEDS[1]))


def test_a_rank_that_a_node_cannot_take_fails_only_the_runs_that_meet_it():
    model = parse(SQUEEZED.format("y = Transpose<perm=[1, 0]>(a)"), **WEIGHTS)
    session = burnish.compile(model).session()
    with pytest.raises(burnish.RunError, match=r"Transpose node 'y'.*has the shape \[4\].*not an order of 1 axes"):
        session.run(None, FEEDS[1])
    assert_same(session.run(None, FEEDS[0]), reference(model, FEEDS[0]))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(a)", "If node 'a': its branches give different ranks.*reshape its result"),
        ("y = Softmax<axis=2>(a)", "Softmax node 'y': axis 2 is out of range"),
    ],
)
def test_refusals_do_not_suggest_compiling_for_each_value(nodes, message):
    with pytest.raises(burnish.ModelError, match=message) as caught:
        burnish.compile(parse(SQUEEZED.format(nodes), **WEIGHTS))
    assert "InferenceSession" not in str(caught.value)


# PyTorch's export of a loop with `break`: each side gives a scalar for the value that only the other side defines.
BREAKING = """g (float[4] x, int64 k) => (y) <int64 most = {{9}}> {{
    y = Loop(most, "", x) <body = b (int64 t, bool go, h) => (bool on, next) {{
        stops = Equal(t, k)
        last, usual = If(stops) <
            then_branch = p () => (a1, a2) {{ a1 = Neg(h)  a2 = Identity(placeholder) }},
            else_branch = q () => (b1, b2) {{ b1 = Identity(placeholder)  b2 = Add(h, h) }}>
        next = If(stops) <then_branch = r () => (c) {{ c = Identity({}) }},
                          else_branch = s () => (d) {{ d = Identity(usual) }}>
        on = Not(stops) }}> }}"""


def test_placeholders_of_a_loop_with_break():
    check(parse(BREAKING.format("last"), **WEIGHTS), *({"x": normal(4), "k": np.array(k)} for k in (0, 3, 99)))


def test_a_state_that_does_change_its_rank_fails_the_run():
    session = check(parse(BREAKING.format("usual"), **WEIGHTS), {"x": normal(4), "k": np.array(99)}).session()
    with pytest.raises(burnish.RunError, match="its state 'next' must keep its rank of 1"):
        session.run(None, {"x": normal(4), "k": np.array(2)})


@pytest.mark.parametrize("condition", ["Identity(go)", "Less(t, limit)"])
def test_a_sum_that_starts_as_a_scalar(condition):
    text = f"""g (float[n, 4] x, int64 count, int64 limit) => (y, seen) {{
        y, seen = Loop(count, "", nought) <body = b (int64 t, bool go, total) => (bool on, next, float[?, 4] term) {{
            on = {condition}  f = Cast<to=1>(t)  term = Mul(x, f)
            more = Add(total, term)  next = Add(more, x) }}> }}"""
    cases = [(4, 9), (1, 9), (9, 2), (9, 0), (0, 9)]
    *feeds, idle = ({"x": normal(3, 4), "count": np.array(count), "limit": np.array(limit)} for count, limit in cases)
    session = check(parse(text, **WEIGHTS), *feeds).session()
    with pytest.raises(burnish.RunError, match="it ran no iteration"):
        session.run(None, idle)

"""Tensors without elements, where ONNX says little and models rely on what onnxruntime does."""

import numpy as np
import pytest
from guarded import run_guarded
from models import assert_same, check, normal, parse, reference

import burnish

ZERO = np.int64([0])


def first_rows(*counts):
    return [{"x": normal(6, 4), "k": np.int64([k])} for k in counts]


@pytest.mark.parametrize("node", ["Add(a, nothing)", "Mul(nothing, a)", "Expand(a, shape)"])
def test_a_size_of_one_from_the_run_broadcasts_to_a_constant_zero(node):
    weights = {"zero": ZERO, "nothing": normal(0, 4), "shape": np.int64([0, 1])}
    check(parse(f"g (float[n, 4] a) => (y) {{ y = {node} }}", **weights), {"a": normal(1, 4)}, {"a": normal(0, 4)})
    late = parse(f"g (float[6, 4] x, int64[1] k) => (y) {{ a = Slice(x, zero, k)  y = {node} }}", **weights)
    session = check(late, *first_rows(1, 0)).session()
    with pytest.raises(burnish.RunError, match="do not broadcast"):
        session.run(None, *first_rows(2))


def test_the_mean_of_nothing_is_zero():
    text = """g (float[6, 4] x, int64[1] k) => (y, z, c) {
        a = Slice(x, zero, k)  y = ReduceMean(a, zero)  whole = Cast<to=7>(a)  z = ReduceMean(whole)
        c = ReduceMean(nothing, zero) }"""
    check(parse(text, zero=ZERO, nothing=normal(0, 4)), *first_rows(0, 1, 5))


def test_concat_ignores_the_other_extents_of_a_constant_empty_part():
    text = "g (float[n, m] x) => (y) { y = Concat<axis=0>(nothing, x, nothing) }"
    check(parse(text, nothing=normal(0, 0)), {"x": normal(3, 4)})


def test_a_loop_appends_to_a_placeholder_of_another_width():
    text = """g (float[n, m] x, int64 count) => (y) {
        y = Loop(count, "", nothing) <body = b (int64 t, bool go, float[?, ?] rows) => (bool on, float[?, ?] more) {
            on = Identity(go)  f = Cast<to=1>(t)  scaled = Mul(x, f)  more = Concat<axis=0>(rows, scaled) }> }"""
    feeds = [{"x": normal(n, m), "count": np.array(count)} for n, m, count in [(2, 3, 4), (1, 1, 1), (2, 3, 0)]]
    check(parse(text, nothing=normal(0, 0)), *feeds)


def test_concat_takes_its_other_extents_from_a_part_that_is_not_empty():
    text = """g (int64[2] s, int64[2] t) => (y) {
        a = ConstantOfShape<value=float[1] {1}>(s)  b = ConstantOfShape<value=float[1] {2}>(t)
        y = Concat<axis=0>(a, b) }"""
    pairs = [([2, 19], [3, 19]), ([0, 1], [3, 19]), ([0, 40], [3, 19]), ([2, 19], [0, 0]), ([0, 2], [0, 5])]
    model, feeds = parse(text), [{"s": np.int64(s), "t": np.int64(t)} for s, t in pairs]
    session = check(model, *feeds).session()
    assert_same(run_guarded(model, feeds[1]), reference(model, feeds[1]))
    for s in ([2, 5], [2, 0]):  # onnxruntime leaves two rows unwritten for the second
        with pytest.raises(burnish.RunError, match="cannot join"):
            session.run(None, {"s": np.int64(s), "t": np.int64([3, 19])})


def test_a_sequence_of_late_length_may_start_with_a_placeholder():
    text = """g (float[n, 4] x, int64 count) => (y) {
        first = SequenceConstruct(nothing)
        all = Loop(count, "", first) <body = b (int64 t, bool go, seq(float[]) list) => (bool on, seq(float[]) more) {
            on = Identity(go)  start = Unsqueeze(t, zero)  rest = Slice(x, start, end)
            more = SequenceInsert(list, rest) }>
        y = ConcatFromSequence<axis=0>(all) }"""
    model = parse(text, nothing=normal(0, 0), zero=ZERO, end=np.int64([99]))
    feeds = [{"x": normal(3, 4), "count": np.array(count)} for count in (5, 1, 0)]
    check(model, *feeds)
    assert_same(run_guarded(model, feeds[0]), reference(model, feeds[0]))

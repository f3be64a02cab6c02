"""A free dimension that is 1 at run time broadcasts, and costs nothing when it is not."""

from itertools import product

import numpy as np
import pytest
from guarded import run_guarded
from models import assert_same, check, normal, parse, reference

import burnish
from burnish.compiler.graph.kernels import SMALLEST_LINK_BYTES
from burnish.compiler.ir.index import MAX_EXTENT, Symbol, minimum
from burnish.compiler.ir.stretching import may_stretch
from burnish.compiler.pipeline import plan
from burnish.options import Options

ATTENTION = """g (float[{b}, {s}, 16] x, float[{mask_b}, 1, {mask_s}] mask) => (y) {{
    q = MatMul(x, w)  k = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(q, k)  masked = Add(scores, mask)
    p = Softmax(masked)  mixed = MatMul(p, x)  y = Add(mixed, x) }}"""


def attention(**names):
    return parse(ATTENTION.format(**{"b": "b", "s": "s", "mask_b": "b", "mask_s": "s"} | names), w=normal(16, 16) / 4)


@pytest.mark.parametrize("backends", ["native", "c"])
def test_either_operand_may_be_stretched_along_any_axis(backends):
    model = parse("g (float[a, b] x, float[c, d] v) => (y, z) { e = Exp(x)  y = Sub(e, v)  z = ReduceSum(y) }")
    pairs = [(19, 19), (1, 19), (19, 1), (1, 1), (0, 1), (1, 0)]
    feeds = [{"x": normal(a, b), "v": normal(c, d, seed=1)} for (a, c), (b, d) in product(pairs, pairs)]
    session = check(model, *feeds, backends=backends).session()
    with pytest.raises(burnish.InputError, match=r"Sub node 'y'.*do not broadcast"):
        session.run(None, {"x": normal(2, 5), "v": normal(3, 5)})


@pytest.mark.parametrize(("b", "s", "mask_b", "mask_s"), [(3, 21, 3, 21), (3, 21, 1, 1), (1, 21, 3, 21), (1, 1, 1, 1)])
def test_attention_with_a_mask_of_its_own_dimensions(b, s, mask_b, mask_s):
    model, feeds = attention(mask_b="c", mask_s="t"), {"x": normal(b, s, 16), "mask": normal(mask_b, 1, mask_s)}
    assert_same(run_guarded(model, feeds), reference(model, feeds))


def test_the_usual_case_has_the_kernels_of_a_model_whose_dimensions_share_names():
    def families(model):
        calls = plan(model, Options()).calls
        return [call.kernel.family for call in calls if not call.region or not str(call.region.count).startswith("-")]

    assert SMALLEST_LINK_BYTES < 128**3
    assert families(attention(mask_b="c", mask_s="t")) == families(attention())
    assert any(family.startswith("contraction_row") for family in families(attention()))


def test_a_convolution_may_be_stretched_into_a_skip_connection():
    text = """g (float[1, 16, h, k] x) => (y) <float[4] twice = {1, 1, 2, 2}> {
        c = Conv<pads=[1, 1, 1, 1]>(x, w)  p = MaxPool<kernel_shape=[1, 1], strides=[2, 2]>(x)
        u = Resize(p, "", twice)  y = Add(c, u) }"""
    sizes = [(8, 12), (1, 12), (8, 1), (1, 1)]
    check(parse(text, w=normal(16, 16, 3, 3) / 12), *({"x": normal(1, 16, h, k)} for h, k in sizes))


def test_a_late_size_of_one_is_stretched_too():
    text = """g (float[n, 3] x, int64[2] s, int64[1] k) => (y) <int64[1] zero = {0}> {
        part = Slice(x, zero, k)  y = Expand(part, s) }"""
    cases = [([4, 3], 1), ([1, 1], 5), ([2, 1], 2), ([0, 3], 1)]
    check(parse(text), *({"x": normal(6, 3), "s": np.int64(s), "k": np.int64([k])} for s, k in cases))


def test_extents_that_are_only_ever_1_together_need_no_second_version():
    n = Symbol("n", 0, MAX_EXTENT)
    assert not may_stretch(n, minimum(n, 512))
    assert not may_stretch(minimum(n, 512), n)
    assert may_stretch((n + 1) // 2, n)
    assert may_stretch(n // 1000, n)

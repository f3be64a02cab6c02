"""Sizes that come from data: one library serves them all, and a bad one is a RunError."""

import numpy as np
import pytest
from models import assert_same, check, normal, parse, reference

import burnish

BACKENDS = pytest.mark.parametrize("backends", ["native", "c"])


def ints(*values):
    return np.int64(values)


def fed(**columns):
    """One feed for each position in the lists. Other values are in every feed."""
    count = max(len(values) for values in columns.values() if isinstance(values, list))
    return [{name: v[k] if isinstance(v, list) else v for name, v in columns.items()} for k in range(count)]


X = normal(4, 6)
CASES = {
    "reshape": (
        "g (float[4, 6] x, int64[3] s) => (y) { r = Reshape(x, s) y = Softmax(r) }",
        fed(x=X, s=[ints(2, 3, 4), ints(0, -1, 2), ints(-1, 1, 1), ints(0, 0, -1)]),
    ),
    "reshape, partly known": (
        """g (float[n, 6] x, int64[1] k) => (y) <int64[1] rest = {-1}> {
            rows = Shape<end=1>(x)  s = Concat<axis=0>(rows, k, rest)  r = Reshape(x, s)  y = Softmax(r) }""",
        fed(x=[X, normal(9, 6), X], k=[ints(2), ints(3), ints(0)]),
    ),
    "constant of shape": (
        "g (int64[2] s, float[1] x) => (y) { z = ConstantOfShape<value=float[1] {2}>(s) y = Mul(z, x) }",
        fed(x=normal(1), s=[ints(3, 5), ints(0, 4), ints(700, 900), ints(1, 1)]),
    ),
    "expand and tile": (
        "g (float[1, 1] x, int64[2] s, int64[2] r) => (y) { e = Expand(x, s) y = Tile(e, r) }",
        fed(x=normal(1, 1), s=[ints(3, 5), ints(1, 2)], r=[ints(2, 3), ints(0, 1)]),
    ),
    "slice": (
        "g (float[4, 6] x, int64[2] a, int64[2] b) => (y) { s = Slice(x, a, b) y = Exp(s) }",
        fed(x=X, a=[ints(1, 2), ints(-3, -(2**63)), ints(3, 0)], b=[ints(3, 2**63 - 1), ints(-1, 4), ints(1, 6)]),
    ),
    "slice by axes and steps": (
        "g (float[4, 6] x, int64[1] a, int64[1] b, int64[1] k, int64[1] p) => (y) { y = Slice(x, a, b, k, p) }",
        fed(
            x=X,
            a=[ints(1), ints(-1), ints(9), ints(2)],
            b=[ints(6), ints(-99), ints(0), ints(2)],
            k=[ints(1), ints(-2), ints(-1), ints(0)],
            p=[ints(2), ints(-1), ints(-3), ints(1)],
        ),
    ),
    "pad": (
        """g (float[4, 6] x, int64[2] p, int64[1] k) => (y, z) {
            y = Pad(x, p, "", k)  z = Pad<mode="edge">(x, p, "", k) }""",
        fed(x=X, p=[ints(1, 2), ints(-1, 3), ints(0, 0)], k=[ints(0), ints(-1), ints(1)]),
    ),
    "range": (
        "g (int64 a, int64 b, int64 d) => (y) { y = Range(a, b, d) }",
        fed(a=list(ints(0, 9, 2**50, 3)), b=list(ints(7, -4, 2**50 + 5, 1)), d=list(ints(1, -3, 2, 1))),
    ),
    "range of floats": (
        "g (float b, float d) => (y) <float a = {1}> { y = Range(a, b, d) }",
        fed(b=list(np.float32([5, -2.5, 0])), d=list(np.float32([0.75, -1, 1]))),
    ),
    "resize by scales": (
        """g (float[1, 2, h, 6] x, float[2] s) => (y, z) <float[2] ones = {1, 1}> {
            all = Concat<axis=0>(ones, s)  y = Resize<mode="linear">(x, "", all)
            z = Resize<mode="linear", antialias=1>(x, "", all) }""",
        fed(x=normal(1, 2, 8, 6), s=[np.float32([2, 1.5]), np.float32([0.5, 0.5])]),
    ),
    "resize by sizes": (
        """g (float[1, 2, h, 6] x, int64[2] s) => (y, z) {
            y = Resize<axes=[2, 3]>(x, "", "", s)
            z = Resize<axes=[2, 3], keep_aspect_ratio_policy="not_larger">(x, "", "", s) }""",
        fed(x=normal(1, 2, 8, 6), s=[ints(16, 9), ints(4, 6)]),
    ),
    "inexact float arithmetic on a dimension": (
        """g (float[n] x) => (y) <float[1] part = {0.6}, int64[1] zero = {0}> {
            s = Shape(x)  f = Cast<to=1>(s)  m = Mul(f, part)  k = Cast<to=7>(m)  y = Slice(x, zero, k) }""",
        fed(x=[normal(n) for n in (0, 1, 5, 10, 333)]),
    ),
    "split and one-hot": (
        """g (float[4, 6] x, int64[2] s, int64 d) => (a, b, y) <int64[2] i = {0, 2}, float[2] v = {0, 1}> {
            a, b = Split<axis=1>(x, s)  y = OneHot(i, d, v) }""",
        fed(x=X, s=[ints(1, 5), ints(6, 0)], d=list(ints(3, 8))),
    ),
    "a network behind a late size": (
        """g (float[1, 8, n] x, int64[n] lengths) => (y) <int64[1] zero = {0}, int64[1] last = {2}> {
            k = ReduceMax(lengths)  s = Slice(x, zero, k, last)  c = Conv<pads=[1, 1]>(s, w)
            t = Transpose<perm=[0, 2, 1]>(c)  m = MatMul(t, c)  p = Softmax(m)  y = MatMul(p, t) }""",
        fed(x=normal(1, 8, 300) / 4, lengths=[np.full(300, k) for k in (3, 300, 1, 77)]),
    ),
}


@BACKENDS
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=3)
def test_one_library_serves_every_size(name, backends):
    text, feeds = CASES[name]
    feeds = [{name: np.asarray(value) for name, value in feed.items()} for feed in feeds]
    check(parse(text, w=normal(8, 8, 3) / 4), *feeds, backends=[backends])


def test_only_the_sizes_from_data_are_late():
    compiled = burnish.compile(parse(CASES["resize by scales"][0]))
    assert compiled.outputs[0].shape == (1, 2, "?", "?")


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("constant of shape", {"s": ints(3, -5)}, r"ConstantOfShape node 'z': its dimension is out of range \(-5\)"),
        ("constant of shape", {"s": ints(2**62, 0)}, "ConstantOfShape node 'z'.*out of range"),
        ("constant of shape", {"s": ints(2**39, 2**39)}, "larger than the machine's memory, where size0 is 5497"),
        ("reshape", {"s": ints(5, 5, 1)}, "Reshape node 'r': cannot reshape"),
        ("reshape", {"s": ints(-1, -1, 2)}, "Reshape node 'r': cannot reshape"),
        ("reshape", {"s": ints(-2, -3, 4)}, "Reshape node 'r'.*out of range"),
        ("range", {"d": np.int64(0)}, "Range node 'y'"),
        ("range", {"a": np.int64(-(2**63)), "b": np.int64(2**63 - 1)}, "Range node 'y'.*out of range"),
        ("range of floats", {"b": np.float32("nan")}, "Range node 'y'.*out of range"),
        ("range of floats", {"b": np.float32("inf")}, "Range node 'y'.*out of range"),
        ("range of floats", {"d": np.float32(0)}, "Range node 'y'.*out of range"),
        ("pad", {"p": ints(-3, -3)}, "Pad node 'y'.*remove more than all"),
        ("pad", {"p": ints(2**62, 0)}, "Pad node 'y'.*memory"),
        ("pad", {"k": ints(2)}, "Pad node 'y'.*out of range"),
        ("slice by axes and steps", {"p": ints(0)}, "Slice node 'y'.*step of 0"),
        ("resize by scales", {"s": np.float32([0, 1])}, "Resize node 'y'.*positive scale"),
        ("split and one-hot", {"s": ints(7, -1)}, "Split node 'a'.*cannot split"),
    ],
)
def test_a_bad_size_is_a_run_error_and_the_session_goes_on(name, bad, message):
    text, (feed, *_) = CASES[name]
    model, feed = parse(text), {name: np.asarray(value) for name, value in feed.items()}
    session = burnish.compile(model).session()
    with pytest.raises(burnish.RunError, match=message):
        session.run(None, feed | bad)
    assert_same(session.run(None, feed), reference(model, feed))


def test_an_absurd_size_is_refused_even_if_its_tensor_needs_no_memory():
    text = "g (int64[1] s) => (y) { z = ConstantOfShape<value=float[1] {2}>(s) y = ReduceSum(z) }"
    with pytest.raises(burnish.RunError, match="larger than the machine's memory"):
        burnish.compile(parse(text)).session().run(None, {"s": ints(2**40)})


def test_a_size_is_checked_even_if_no_later_shape_has_it():
    text = """g (float[9] x, int64[1] k, float[5] v) => (y) <int64[1] zero = {0}> {
        s = Slice(x, zero, k)  y = MatMul(s, v) }"""
    feed = {"x": normal(9), "v": normal(5)}
    session = check(parse(text), feed | {"k": ints(5)}).session()
    with pytest.raises(burnish.RunError, match="MatMul node 'y'"):
        session.run(None, feed | {"k": ints(4)})

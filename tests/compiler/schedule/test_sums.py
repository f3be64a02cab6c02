"""Sums that must be exact, long sums that must not drift, and NaNs that must stay within their windows."""

import numpy as np
import pytest
from guarded import check_working_memory, random_scheduler, run_guarded, scheduled_as
from models import assert_same, check, normal, parse, reference

import burnish
from burnish import tuning

IMAGE = "float[1, 16, 24, 24] x"
CONV = "c = Conv<pads=[1, 1, 1, 1]>(x, w)"
TWO_FREE_AXES = '(float[a, 3, b] x, float[a, 9, b] w) => (y) { y = Einsum<equation="aib,ajb->ij">(x, w) }'
LEARNED = normal(16, 16, 3, 3) / 12


def fast_algorithms(model):
    """The decisions for Winograd's and Strassen's methods that the model's kernels offer."""
    offered = (name for task in tuning.extract_tasks(model) for name in task.space.default)
    return sorted(name for name in offered if name in ("winograd", "strassen"))


@pytest.mark.parametrize(
    "after",
    [
        "p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(c)  y = Cast<to=6>(p)",
        "p = AveragePool<kernel_shape=[3, 3]>(c)  y = Greater(p, zero)",
        "p = Concat<axis=1>(c, x)  q = Transpose(p)  y = Floor(q)",
        "p = ReduceSum<keepdims=1>(c, one)  y = Div(x, p)",
        "p = MaxPool<kernel_shape=[2, 2]>(c)  y = Pow(p, half)",
        "p = Relu(c)  q = MaxPool<kernel_shape=[2, 2]>(p)  y = Sqrt(q)",
        "y = ThresholdedRelu<alpha=1.0>(c)",
        "y = Sign(c)",
        "p = Greater(c, zero)  y = Where(p, x, state)",
        "p = Relu(c)  q = Add(p, tiny)  y = Log(q)",
        "p = Abs(c)  q = Add(p, tiny)  y = Div(c, q)",
        "y = LayerNormalization<epsilon=1e-12>(c, half)",
        "y = ArgMax<axis=1>(c)",
        "p = Conv<pads=[1, 1, 1, 1]>(c, ones)  y = Equal(p, zero)",
        "p = Scan<num_scan_inputs=1, body=b(s, r) => (t) { t = Add(s, r) }>(state, c)  y = Round(p)",
    ],
)
def test_a_sum_that_reaches_a_step_or_a_pole_is_direct(after):
    constants = {"zero": np.float32(0), "half": np.float32(0.5), "one": np.int64([1]), "state": normal(16, 24, 24)}
    constants["tiny"] = np.float32(1e-8)
    ones = np.ones((16, 16, 3, 3), np.float32)
    assert fast_algorithms(parse(f"g ({IMAGE}) => (y) {{ {CONV} {after} }}", w=LEARNED, ones=ones, **constants)) == []


@pytest.mark.parametrize(
    "after",
    [
        "y = LeakyRelu(c)",
        "y = PRelu(c, slopes)",
        "y = Selu(c)",
        "s = Sigmoid(c)  y = Mul(s, c)",
        "y = Mish(c)",
        "y = Softplus(c)",
        "y = Softsign(c)",
        "n = IsNaN(c)  i = IsInf(c)  m = Or(n, i)  y = Where(m, slopes, c)",
        "y = Softmax<axis=1>(c)",
        "y = InstanceNormalization<epsilon=1e-6>(c, scale, scale)",
        "y = LRN<size=3>(c)",
        "b = Add(c, slopes)  y = InstanceNormalization<epsilon=1e-12>(b, scale, scale)",
        "p = Conv(c, next)  y = Cast<to=6>(p)",
    ],
)
def test_smooth_operators_and_learned_products_leave_winograd_on(after):
    weights = {"slopes": normal(16, 1, 1), "scale": normal(16), "next": normal(8, 16, 1, 1)}
    assert fast_algorithms(parse(f"g ({IMAGE}) => (y) {{ {CONV} {after} }}", w=LEARNED, **weights)) == ["winograd"]


@pytest.mark.parametrize("weights", [np.rint(LEARNED * 400), np.float32(LEARNED > 0), np.full_like(LEARNED, 1 / 144)])
def test_hand_made_filters_are_direct_whatever_follows(weights):
    model = parse(f"g ({IMAGE}) => (y) {{ {CONV} y = Identity(c) }}", w=weights)
    assert fast_algorithms(model) == []
    x = np.zeros((1, 16, 24, 24), np.float32)
    x[0, :, ::7, ::5] = 255
    (got,), (want,) = burnish.compile(model).session().run(None, {"x": x}), reference(model, {"x": x})
    np.testing.assert_array_equal(got[want == 0], 0)


def test_whole_numbers_survive_a_pool_and_a_cast():
    text = f"g ({IMAGE}) => (y) {{ {CONV} p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(c)  y = Cast<to=6>(p) }}"
    check(parse(text, w=np.rint(LEARNED * 12)), {"x": np.rint(normal(1, 16, 24, 24) * 50)})


@pytest.mark.parametrize(("after", "offered"), [("Tanh(s)", ["strassen"]), ("Floor(s)", []), ("Reciprocal(s)", [])])
def test_strassen_follows_the_same_rule(after, offered):
    text = f"g (float[64, 256] x) => (y) {{ m = MatMul(x, w)  s = Concat<axis=1>(m, m)  y = {after} }}"
    assert fast_algorithms(parse(text, w=normal(256, 256))) == offered


def assert_contained(got, want):
    """NaNs and infinities are in the same places, and a huge value blurs no ordinary one."""
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("missing", [np.nan, np.inf, -np.inf, -(2.0**31), 1e20, -3e38])
@pytest.mark.parametrize(
    "decisions", [{"winograd": 4}, {"winograd": 2, "tile_axes": 0}, {"winograd": 4, "tile_axes": 1}]
)
@pytest.mark.sampled(every=3)
def test_a_missing_pixel_spoils_only_the_windows_that_hold_it(missing, decisions):
    weights = normal(21, 16, 3, 3) / 12 * (normal(21, 16, 3, 3, seed=1) > -1)  # some are zero, as after pruning
    text = "g (float[2, 16, 45, 42] x) => (y) { c = Conv<pads=[1, 2, 1, 0]>(x, w, b)  y = LeakyRelu(c) }"
    model, x, plans = parse(text, w=weights, b=normal(21)), normal(2, 16, 45, 42), []
    x[0, 3, ::7, ::7] = x[1, 15, 44, 41] = missing  # at each place within a tile, and in the last corner
    (got,) = run_guarded(model, {"x": x}, scheduled_as(decisions, plans))
    assert [plan.values["winograd"] for plan in plans if "winograd" in plan.values] == [decisions["winograd"]]
    assert_contained(got, reference(model, {"x": x})[0])


def test_a_missing_region_with_free_dimensions():
    model, x = parse(f"g (float[n, 16, h, w] x) => (y) {{ {CONV} y = Tanh(c) }}", w=LEARNED), normal(2, 16, 21, 18)
    x[1, :, 5:13, :9] = np.nan
    assert fast_algorithms(model) == ["winograd"]
    check(model, {"x": x})


@pytest.mark.parametrize("missing", [np.nan, -np.inf, 1e20])
def test_strassen_keeps_a_missing_value_within_its_row(missing):
    weights = normal(256, 258) / 16 * (normal(256, 258, seed=1) > -1)
    model, x, plans = parse("g (float[n, 256] x) => (y) { y = MatMul(x, w) }", w=weights), normal(13, 256), []
    x[0, 3] = x[3, 200] = x[4, 128] = x[7, 127] = x[12, 255] = missing
    (got,) = run_guarded(model, {"x": x}, scheduled_as({"strassen": 1}, plans))
    assert [plan.values["strassen"] for plan in plans] == [1]
    assert_contained(got, reference(model, {"x": x})[0])


@pytest.mark.parametrize("backends", ["native", "c"])
@pytest.mark.parametrize("depth", [1_000_000, "k"])
def test_a_long_product_keeps_its_precision(depth, backends):
    model = parse(f"g (float[3, {depth}] a, float[{depth}, 5] b) => (y) {{ y = MatMul(a, b) }}")
    a, b = np.full((3, 1_000_000), 0.1, np.float32), np.abs(normal(1_000_000, 5))
    (got,) = burnish.compile(model, backends=backends).session().run(None, {"a": a, "b": b})
    np.testing.assert_allclose(got, a.astype(np.float64) @ b.astype(np.float64), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("(float[7, k] x, float[k, 19] w) => (y) { y = MatMul(x, w) }", [(7, 0), (0, 19)]),
        ("(float[m, k] x, float[k, 19] w) => (y) { y = MatMul(x, w) }", [(8, 1024), (1024, 19)]),
        ("(float[m, k] x, float[k, 19] w) => (y) { y = MatMul(x, w) }", [(5, 2051), (2051, 19)]),
        ("(float[1, 500, 5, 6] x, float[9, 500, 3, 3] w) => (y) { y = Conv(x, w) }", [(1, 500, 5, 6), (9, 500, 3, 3)]),
        ("(float[1, c, 5, 6] x, float[9, c, 3, 3] w) => (y) { y = Conv(x, w) }", [(1, 300, 5, 6), (9, 300, 3, 3)]),
        (TWO_FREE_AXES, [(2, 3, 1500), (2, 9, 1500)]),
        (TWO_FREE_AXES, [(0, 3, 5), (0, 9, 5)]),
    ],
)
def test_segments_cover_the_depth(text, shapes):
    model, feeds = parse(f"g {text}"), {"x": normal(*shapes[0]), "w": normal(*shapes[1])}
    want = [np.zeros((3, 9), np.float32)] if shapes[0][0] == 0 else reference(model, feeds)
    assert_same(run_guarded(model, feeds), want)
    assert_same(run_guarded(model, feeds, random_scheduler(1)), want)
    check_working_memory(model, feeds, random_scheduler(2))

"""NonZero, Compress, Unique, NonMaxSuppression and TopK, whose results have sizes that depend on the data."""

import numpy as np
import pytest
from guarded import random_scheduler, run_guarded
from models import assert_same, check, normal, parse, reference

import burnish

BACKENDS = pytest.mark.parametrize("backend", ["native", pytest.param("c", marks=pytest.mark.slow)])
HUGE = np.int64([2**63 - 1])


def sparse(share, *shape):
    return normal(*shape) * (np.random.default_rng(shape).random(shape) < share)


def whole_numbers(below, *shape):
    return np.random.default_rng(shape).integers(-below // 2, below // 2, shape)


@BACKENDS
def test_non_zero_at_any_size_and_density(backend):
    shapes = [(0, 3, 2), (1, 1, 1), (2, 0, 5), (3, 5, 7), (4, 30, 33)]
    feeds = [{"x": sparse(share, *shape)} for shape in shapes for share in (0, 0.02, 0.5, 1)]
    feeds.append({"x": np.float32([[[np.nan, -0.0, 0.0, 1e-45, -np.inf]]])})
    check(parse("g (float[a, b, c] x) => (y) { y = NonZero(x) }"), *feeds, backends=backend)


@pytest.mark.parametrize(("kind", "dtype"), [("bool", bool), ("int64", np.int64), ("uint8", np.uint8)])
def test_non_zero_of_other_types_and_of_scalars(kind, dtype):
    check(parse(f"g ({kind}[n] x) => (y) {{ y = NonZero(x) }}"), {"x": whole_numbers(4, 700).astype(dtype)})
    check(parse(f"g ({kind} x) => (y) {{ y = NonZero(x) }}"), *({"x": np.array(x, dtype)} for x in (0, 1)))


def test_non_zero_as_boolean_indexing_behind_a_convolution():
    text = """g (float[1, 4, h, 9] x) => (y) {
        c = Conv(x, w)  m = Greater(c, zero)  n = NonZero(m)  t = Transpose(n)  y = GatherND(c, t) }"""
    model = parse(text, w=normal(16, 4, 1, 1), zero=np.float32(0))
    check(model, {"x": normal(1, 4, 5, 9)}, {"x": np.zeros((1, 4, 2, 9), np.float32)})


def test_selections_of_constants_have_fixed_shapes():
    text = "g () => (n, c, u) { n = NonZero(x)  c = Compress<axis=1>(x, flags)  u = Unique(x) }"
    model = parse(text, x=np.int64([[0, 4, 4], [7, 0, 0]]), flags=np.array([True, False, True]))
    assert [tuple(info.shape) for info in check(model, {}).outputs] == [(2, 3), (2, 2), (3,)]


@pytest.mark.parametrize("axis", ["", "<axis=0>", "<axis=-1>"])
def test_compress_with_a_shorter_or_longer_condition(axis):
    model = parse(f"g (float[a, b] x, bool[n] c) => (y) {{ y = Compress{axis}(x, c) }}")
    conditions = [sparse(share, length) != 0 for length in (0, 5, 40, 900) for share in (0, 0.4, 1)]
    check(model, *({"x": normal(*shape), "c": c} for shape in ((40, 19), (0, 3)) for c in conditions))


@BACKENDS
@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", ["", ", axis=0", ", axis=-2"])
def test_unique_in_every_mode(axis, is_sorted, backend):
    text = f"g (int64[a, b, c] x) => (y, i, j, n) {{ y, i, j, n = Unique<sorted={is_sorted}{axis}>(x) }}"
    cases = [(2, 1, 1, 1), (2, 300, 2, 2), (2, 2, 300, 2), (9, 40, 30, 1), (2**62, 20, 20, 3)]
    check(parse(text), *({"x": whole_numbers(*case)} for case in cases), backends=backend)


def test_unique_takes_the_zeros_as_one_value_and_the_nans_as_one():
    """onnxruntime's result for a NaN is an accident of its search tree, so numpy is the reference."""
    model = parse("g (float[n] x) => (y, i, j, n) { y, i, j, n = Unique(x) }")
    session = burnish.compile(model).session()
    for x in (np.float32([2, np.nan, -0.0, 0, -np.nan, np.inf, 2, -np.inf]), np.float32([]), np.float32([5])):
        assert_same(session.run(None, {"x": x}), np.unique(x, True, True, True))


@pytest.mark.parametrize(("shape", "want"), [((0, 3), [0, 0, 0]), ((3, 0), [1, 3, 1])])
def test_unique_of_no_slices_or_of_empty_ones(shape, want):
    for declared in ("a, b", ", ".join(map(str, shape))):
        model = parse(f"g (float[{declared}] x) => (y, i, j, n) {{ y, i, j, n = Unique<axis=0>(x) }}")
        y, *lists = burnish.compile(model).session().run(None, {"x": normal(*shape)})
        assert y.shape == (want[0], shape[1]) and [len(each) for each in lists] == want
        assert lists[-1].sum() == shape[0]


def test_top_k_with_k_from_an_input():
    model = parse("g (float[r, n] x, int64[1] k) => (y, i) { y, i = TopK(x, k) }")
    x = normal(3, 1000).round(1)
    x[0, ::97] = np.nan
    session = check(model, *({"x": x, "k": np.int64([k])} for k in (0, 1, 50, 1000))).session()
    for k in (-1, 1001):
        with pytest.raises(burnish.RunError, match="TopK"):
            session.run(None, {"x": x, "k": np.int64([k])})


def detections(batch, classes, count):
    """Boxes that often overlap, some flipped, flat or NaN, and scores with many ties."""
    random = np.random.default_rng([batch, classes, count])
    corners = random.integers(0, 60, (batch, count, 2))
    boxes = np.concatenate([corners, corners + random.integers(-12, 30, corners.shape)], 2).astype(np.float32)
    boxes[random.random(boxes.shape) < 0.003] = np.nan
    return {"b": boxes, "s": random.random((batch, classes, count), np.float32).round(2)}


def suppression(arguments, inputs="", centred=0, **constants):
    text = f"""g (float[batch, n, 4] b, float[batch, classes, n] s{inputs}) => (y) {{
        y = NonMaxSuppression<center_point_box={centred}>(b, s{arguments}) }}"""
    return parse(text, **constants)


@BACKENDS
@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_with_every_argument_from_an_input(centred, backend):
    model = suppression(", m, i, t", ", int64[1] m, float[1] i, float[1] t", centred)
    settings = [(HUGE[0], 0.5, 0.3), (7, 0.25, -1), (1, 0, 0.9), (0, 0.5, 0), (-3, 0.5, 0), (99, 1, 0.5), (9, 0.5, 1)]
    feeds = [
        {**detections(*sizes), "m": np.int64([m]), "i": np.float32([i]), "t": np.float32([t])}
        for sizes in [(2, 3, 500), (1, 1, 1), (1, 2, 0), (1, 0, 5), (0, 2, 5), (3, 1, 37)]
        for m, i, t in settings
    ]
    feeds[0]["s"][0, 0, ::9] = np.nan  # which passes no threshold
    session = check(model, *feeds, backends=backend).session()
    for wrong in (-0.1, 1.5, np.nan):
        with pytest.raises(burnish.BurnishError, match=r"NonMaxSuppression.*iou_threshold must be from 0 to 1"):
            session.run(None, feeds[0] | {"i": np.float32([wrong])})


@pytest.mark.parametrize("arguments", ["", ", m", ", m, i", ', m, "", t'])
def test_suppression_with_arguments_left_out(arguments):
    model = suppression(arguments, m=np.int64([20]), i=np.float32([0.4]), t=np.float32([0.6]))
    check(model, detections(2, 2, 300), detections(1, 3, 4))


def test_suppression_at_the_size_of_a_detector():
    feeds = detections(1, 80, 25200)
    feeds["b"] *= 10
    feeds["s"] = np.random.default_rng(0).random(feeds["s"].shape, np.float32) ** 200
    check(suppression(", m, i, t", m=HUGE, i=np.float32([0.45]), t=np.float32([0.25])), feeds)


def test_a_malformed_suppression_is_refused():
    with pytest.raises(burnish.ModelError, match="iou_threshold must be from 0 to 1"):
        burnish.compile(suppression(", m, i", m=HUGE, i=np.float32([2])))
    with pytest.raises(burnish.ModelError, match="boxes must have shape"):
        burnish.compile(parse("g (float[1, 5, 3] b, float[1, 2, 5] s) => (y) { y = NonMaxSuppression(b, s) }"))


@pytest.mark.parametrize("seed", range(2))
def test_selections_stay_within_their_tensors(seed):
    text = """g (float[1, n, 4] b, float[1, 3, n] s) => (kept, places, u, i, j, k, some) {
        kept = NonMaxSuppression(b, s, m, half, half)
        high = Greater(s, half)  places = NonZero(high)  u, i, j, k = Unique<sorted=0>(s)  some = Compress(b, high) }"""
    model, feeds = parse(text, m=HUGE, half=np.float32([0.5])), detections(1, 3, 77 + 300 * seed)
    assert_same(run_guarded(model, feeds, random_scheduler(seed)), reference(model, feeds))

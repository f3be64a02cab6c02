import numpy as np
import pytest
from guarded import guarded_session, random_scheduler, run_guarded, run_with_guarded_ports, scheduled_as
from models import assert_same, check, normal, parse, reference

import burnish
from burnish.compiler.pipeline import plan
from burnish.compiler.schedule.plans import default_plan
from burnish.options import Options
from burnish.target import find_target


def residual_block(shape, channels, attributes="<pads=[1, 1, 1, 1]>", taps=(3, 3), groups=1):
    text = f"g (float[{shape}] x) => (y) {{ r = Relu(x) c = Conv{attributes}(r, w, b) t = Tanh(c) y = Add(t, c) }}"
    return parse(
        text,
        w=normal(channels + 3 * (groups == 1), channels // groups, *taps) / 30,
        b=normal(channels + 3 * (groups == 1)),
    )


def points(compiled):
    """How many products of transformed weights there are: 16 for 2x2 tiles, 36 for 4x4, and 0 for a direct sum."""
    packed = compiled.get_params()["w"]
    return packed.shape[0] if packed.ndim == 4 and packed.shape[0] in (16, 36) else 0


@pytest.mark.parametrize(
    ("shape", "pads", "expected"),
    [
        ((1, 64, 16, 16), [1, 1, 1, 1], 36),
        ((1, 253, 14, 14), [1, 1, 1, 1], 36),
        ((2, 61, 13, 19), [2, 0, 1, 3], 36),
        ((1, 64, 17, 18), [0, 0, 0, 0], 36),
        ((1, 256, 7, 7), [1, 1, 1, 1], 16),
        ((1, 3, 32, 32), [1, 1, 1, 1], 0),
    ],
)
@pytest.mark.sampled(every=2)
def test_tiles_of_either_size_match_the_direct_sum(shape, pads, expected):
    model, feeds = residual_block(", ".join(map(str, shape)), shape[1], f"<pads={pads}>"), {"x": normal(*shape)}
    assert points(burnish.compile(model, target="x86-64-v3")) == expected
    assert_same(run_guarded(model, feeds), reference(model, feeds))


@pytest.mark.parametrize("seed", range(3))
def test_random_schedules(seed):
    model, feeds = residual_block("1, 64, 14, 15", 64), {"x": normal(1, 64, 14, 15)}
    assert_same(run_guarded(model, feeds, random_scheduler(seed)), reference(model, feeds))


def test_free_dimensions():
    sizes = [(1, 64, 1, 1), (2, 64, 5, 8), (1, 64, 18, 3), (3, 64, 12, 13)]
    assert points(check(residual_block("n, 64, h, w", 64), *({"x": normal(*size)} for size in sizes))) == 36


@pytest.mark.parametrize(
    "form",
    [
        {"attributes": "<strides=[1, 2]>"},
        {"attributes": "<group=2>", "groups": 2},
    ],
)
def test_other_convolutions_stay_direct(form):
    assert points(check(residual_block("1, 64, 20, 20", 64, **form), {"x": normal(1, 64, 20, 20)})) == 0


# Taps, dilations, and the tile size. Long filters are cut into segments.
FILTERS = [
    *(((taps,), (1,), 4) for taps in (2, 3, 4, 5, 7, 9, 11)),
    *(((taps,), (1,), 2) for taps in (2, 7, 8)),
    ((2,), (1,), 6),
    ((3,), (5,), 6),
    ((7,), (3,), 4),
    ((1, 7), (1, 1), 4),
    ((5, 1), (2, 1), 4),
    ((3, 2), (1, 1), 4),
    ((3, 3), (2, 3), 2),
    ((5, 7), (1, 2), 2),
]


def filtered(taps, dilations, shape):
    pads = [dilation * (count - 1) // 2 for count, dilation in zip(taps, dilations, strict=True)]
    text = f"""g (float[{shape}] x) => (y) {{
        r = LeakyRelu(x)  y = Conv<dilations={list(dilations)}, pads={pads * 2}>(r, w, b) }}"""
    return parse(text, w=normal(19, 17, *taps) / 8, b=normal(19))


@pytest.mark.parametrize(("taps", "dilations", "size"), FILTERS)
@pytest.mark.sampled(every=3)
def test_any_filter_length_and_dilation(taps, dilations, size):
    """The second image has a NaN and an infinity, which must reach exactly the sums that contain them."""
    x = normal(2, 17, *((61,) if len(taps) == 1 else (14, 17)))
    x[1, 3].flat[9], x[1, 5].flat[-20] = np.nan, np.inf
    model, plans = filtered(taps, dilations, ", ".join(map(str, x.shape))), []
    got = run_guarded(model, {"x": x}, scheduled_as({"winograd": size}, plans))
    assert plans[-1].values["winograd"] == size
    assert_same(got, reference(model, {"x": x}))


@pytest.mark.parametrize("tile_axes", [0, 2])
def test_a_long_dilated_filter_at_any_length(tile_axes):
    model, plans = filtered((11,), (3,), "n, 17, length"), []
    scheduler = scheduled_as({"winograd": 4, "tile_axes": tile_axes, "tile_rows": 3}, plans)
    session = guarded_session(model, scheduler)
    assert (plans[-1].values["winograd"], plans[-1].values["tile_axes"]) == (4, tile_axes)
    for shape in [(1, 17, 1), (2, 17, 12), (1, 17, 13), (3, 17, 100)]:
        feeds = {"x": normal(*shape)}
        assert_same(run_with_guarded_ports(session, feeds), reference(model, feeds))


def test_exact_keeps_an_infinity_within_its_window():
    model, x = residual_block("1, 64, 16, 16", 64), normal(1, 64, 16, 16)
    x[0, 0, 5, 5] = np.inf
    assert points(check(model, {"x": x}, exact=True)) == 0
    (got,) = burnish.InferenceSession(model, exact=True).run(None, {"x": x})
    assert np.isfinite(got[:, :, 7:, 7:]).all()


@pytest.mark.parametrize("after", ["Sqrt", "Floor", "Cast<to=6>"])
def test_zeros_and_whole_numbers_stay_exact_where_it_matters(after):
    text = f"g (float[1, 32, 20, 20] x) => (y) {{ c = Conv<pads=[1, 1, 1, 1]>(x, w)  y = {after}(c) }}"
    check(parse(text, w=np.float32(normal(32, 32, 3, 3) > 1)), {"x": np.float32(normal(1, 32, 20, 20) > 2.5)})


def test_the_epilogue_may_read_the_padded_input():
    text = """g (float[1, 32, 20, 20] x) => (y)
        <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, int64[2] a = {1, 1}, int64[2] b = {-1, -1}, int64[2] axes = {2, 3}> {
        p = Pad(x, pads)  c = Conv(p, w)  s = Slice(p, a, b, axes)  y = Add(c, s) }"""
    assert points(check(parse(text, w=normal(32, 32, 3, 3)), {"x": normal(1, 32, 20, 20)})) == 36


@pytest.mark.parametrize("tile_axes", [0, 2])
def test_three_axes(tile_axes):
    model, plans = residual_block("1, 16, d, 6, 7", 16, "<pads=[1, 1, 0, 1, 1, 2]>", taps=(3, 3, 3)), []
    session = guarded_session(model, scheduled_as({"winograd": 2, "tile_axes": tile_axes}, plans))
    assert plans[-1].values["winograd"] == 2
    x = normal(1, 16, 5, 6, 7)
    assert_same(run_with_guarded_ports(session, {"x": x}), reference(model, {"x": x}))
    x[0, 3, 2, 2, 2] = np.nan
    assert_same(run_with_guarded_ports(session, {"x": x}), reference(model, {"x": x}))


@pytest.mark.parametrize(
    ("target", "channels", "side", "is_tiled"),
    [
        ("zen3", 64, 128, True),
        ("zen3", 256, 28, False),
        ("zen3", 192, 128, True),
        ("skylake-server", 192, 128, False),
        ("zen3", 64, "h", True),
        ("zen3", 192, "h", False),
    ],
)
def test_a_large_image_is_tiled_even_if_the_weights_overflow_the_cache(target, channels, side, is_tiled):
    kernel = plan(residual_block(f"1, {channels}, {side}, {side}", channels), Options()).kernels[-1]
    decisions = default_plan(kernel, find_target(target, 2)).values
    assert (decisions["winograd"], decisions["tile_axes"] > 0) == (4, is_tiled)

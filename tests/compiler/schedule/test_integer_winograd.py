"""Winograd's method on 8-bit convolutions, which must give the direct sum's every bit."""

import numpy as np
import pytest
from guarded import guarded_session, run_with_guarded_ports, scheduled_as
from models import assert_same, parse

from burnish.compiler.pipeline import plan
from burnish.compiler.schedule.plans import default_plan
from burnish.options import Options
from burnish.target import find_target


def codes(dtype, *shape, extreme=False):
    limits, random = np.iinfo(dtype), np.random.default_rng(shape)
    values = (
        random.choice([limits.min, limits.max], shape)
        if extreme
        else random.integers(limits.min, limits.max + 1, shape)
    )
    return values.astype(dtype)


def convolution(shape, w, attributes="", x_zero=0, w_zero=0):
    text = f"g (uint8[{shape}] x) => (y) {{ y = ConvInteger{attributes}(x, w, x_zero, w_zero) }}"
    return parse(text, w=w, x_zero=np.uint8(x_zero), w_zero=w.dtype.type(w_zero))


def direct_sum(x, w, dilations, pad, x_zero=0, w_zero=0):
    """In int64, since onnxruntime's sums may saturate."""
    axes = range(2, x.ndim)
    padded = np.pad(x.astype(np.int64) - x_zero, [(0, 0)] * 2 + [(pad, pad)] * len(axes))
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)[
        ..., *(slice(0, None, d) for d in dilations)
    ]
    summed = [1, *range(x.ndim, windows.ndim)], [1, *axes]
    return np.int32(np.moveaxis(np.tensordot(windows, w.astype(np.int64) - w_zero, summed), -1, 1))


def session_with_tile(model, size):
    plans = []
    session = guarded_session(model, scheduled_as({"winograd": size}, plans))
    assert [each.values["winograd"] for each in plans if "winograd" in each.values] == [size]
    return session


@pytest.mark.parametrize(
    ("taps", "dilations", "size"),
    [((3, 3), (1, 1), 4), ((3, 3), (2, 1), 2), ((2, 3), (1, 1), 2), ((3,), (3,), 4), ((5,), (1,), 2)],
)
@pytest.mark.parametrize("extreme", [False, True])
def test_any_pixels_and_weights_give_the_exact_sum(taps, dilations, size, extreme):
    w, free = codes(np.int8, 21, 19, *taps, extreme=extreme), ", ".join("hw"[: len(taps)])
    attributes = f"<dilations={list(dilations)}, pads={[2] * 2 * len(taps)}>"
    session = session_with_tile(convolution(f"n, 19, {free}", w, attributes, x_zero=77), size)
    for batch, *sides in [(1, 3, 3), (2, 23, 10)]:
        x = codes(np.uint8, batch, 19, *sides[: len(taps)], extreme=extreme)
        assert_same(run_with_guarded_ports(session, {"x": x}), [direct_sum(x, w, dilations, 2, x_zero=77)])


def test_unsigned_weights_with_a_zero_point():
    w, x = codes(np.uint8, 16, 24, 3, 3), codes(np.uint8, 1, 24, 9, 12)
    session = session_with_tile(convolution("1, 24, 9, 12", w, x_zero=3, w_zero=140), 4)
    assert_same(run_with_guarded_ports(session, {"x": x}), [direct_sum(x, w, (1, 1), 0, 3, 140)])


def test_the_largest_sum_that_is_allowed_is_exact():
    w, x = np.full((8, 1827, 3, 3), -128, np.int8), np.full((1, 1827, 6, 6), 255, np.uint8)
    session = session_with_tile(convolution("1, 1827, 6, 6", w), 4)
    assert_same(run_with_guarded_ports(session, {"x": x}), [direct_sum(x, w, (1, 1), 0)])


def decisions(channels, target, **options):
    model = convolution(f"1, {channels}, 30, 30", codes(np.int8, 64, channels, 3, 3))
    return default_plan(plan(model, Options(**options)).kernels[-1], find_target(target, 2)).values


def test_a_sum_that_could_lose_bits_stays_direct():
    assert "winograd" not in decisions(1828, "zen3")


@pytest.mark.parametrize(
    ("target", "size"), [("zen3", 4), ("skylake-server", 4), ("zen4", 0), ("graviton2,+dotprod", 0)]
)
def test_it_is_the_default_only_without_products_of_bytes(target, size):
    assert decisions(64, target)["winograd"] == size

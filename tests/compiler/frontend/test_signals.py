"""Fourier transforms against numpy's, in each of the forms that a length can select."""

import numpy as np
import pytest
from guarded import guarded_session, random_scheduler, run_with_guarded_ports
from models import assert_same, check, normal, parse

import burnish
from burnish.compiler.frontend.ops.signals import TILT

KINDS = ["fft", "ifft", "rfft", "irfft", "fft of reals"]


def transform(kind, element, length):
    """A model that transforms the second of four axes. With a `length` of None, that is an input."""
    parts = 1 if kind in ("rfft", "fft of reals") else 2
    settings = f"inverse={int(kind.startswith('i'))}, onesided={int(kind.endswith('rfft'))}"
    inputs = f"{element}[b, n, 3, {parts}] x" + (", int64 length" if length is None else "")
    constants = {"axis": np.array(1)} | ({} if length is None else {"length": np.array(length)})
    return parse(f"g ({inputs}) => (y) {{ y = DFT<{settings}>(x, length, axis) }}", **constants), parts


def expected(kind, x, length):
    wide = x.astype(np.float64)
    want = getattr(np.fft, kind.split()[0])((wide if x.shape[-1] == 1 else wide.view(complex))[..., 0], length, axis=1)
    return np.stack([want] if kind == "irfft" else [want.real, want.imag], -1).astype(x.dtype)


@pytest.mark.parametrize(
    ("length", "given"), [(30, 17), (4096, 4096), (1030, 700), (1155, 1300), (1031, 1031), (526, 99)]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(every=3)
def test_fixed_lengths(kind, length, given):
    """They are short, a cube, twice an odd number, odd, prime, and twice a prime. Some pad or cut the signal."""
    model, parts = transform(kind, "double", length)
    x = normal(2, given, 3, parts).astype(np.float64)
    assert_same(burnish.compile(model).session().run(None, {"x": x}), [expected(kind, x, length)], 1e-14)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
@pytest.mark.sampled(every=3)
def test_lengths_that_come_from_data(seed, kind):
    model, parts = transform(kind, "float", None)
    session = guarded_session(model, random_scheduler(seed))
    for length, given in [(2, 2), (13, 20), (256, 100), (257, 257), (1000, 1100), (4099, 1500)]:
        x = normal(2, given, 3, parts)
        got = run_with_guarded_ports(session, {"x": x, "length": np.array(length)})
        assert_same(got, [expected(kind, x, length)], 2e-6)


def test_a_free_length_takes_no_quadratic_memory():
    session = burnish.compile(parse("g (float[1, n, 2] x) => (y) { y = DFT(x) }")).session()
    for length in (1, 13, 300_007):
        x = normal(1, length, 2)
        assert_same(session.run(None, {"x": x}), [expected("fft", x, length)], 2e-6)


@pytest.mark.parametrize("length", [20, 512])
@pytest.mark.parametrize("rest", [(), (1,)])
def test_short_time_transform_of_any_length(length, rest):
    text = f"g (float[b, n{', 1' * len(rest)}] x) => (y) {{ y = STFT(x, step, window) }}"
    model = parse(text, step=np.array(7), window=normal(length))
    check(model, {"x": normal(1, length, *rest)}, {"x": normal(2, length + 55, *rest)})


@pytest.mark.parametrize("length", [20, 400])
def test_the_real_terms_of_a_spectrum_get_their_true_phase_from_an_exported_atan2(length):
    x, window = normal(1, 800), np.hanning(length).astype(np.float32)
    model = parse("g (float[1, 800] x) => (y) { y = STFT(x, step, window) }", step=np.array(5), window=window)
    (spectrum,) = burnish.compile(model).session().run(None, {"x": x})
    real, imaginary = np.moveaxis(spectrum[0][:, [0, -1]], -1, 0)
    phase = np.arctan(imaginary / real) + np.where(real < 0, np.where(imaginary > 0, np.pi, -np.pi), 0)
    frames = np.lib.stride_tricks.sliding_window_view(x[0], length)[::5] * np.hanning(length)
    np.testing.assert_allclose(phase, np.angle(np.fft.rfft(frames)[:, [0, -1]]), atol=1e-6)


@pytest.mark.parametrize("length", [64, 2048, 1030, 526])
def test_a_real_signals_first_and_middle_terms_have_no_rounding_noise(length):
    x = normal(8, length, 1)
    model = parse(f"g (float[8, {length}, 1] x) => (y) {{ y = DFT<onesided=1>(x) }}")
    (spectrum,) = burnish.compile(model).session().run(None, {"x": x})
    real, imaginary = np.moveaxis(spectrum[:, [0, -1]], -1, 0)
    np.testing.assert_allclose(real, np.fft.rfft(x[..., 0])[:, [0, -1]].real, atol=1e-4)
    np.testing.assert_array_equal(imaginary, real * np.float32(0 if length in (64, 2048) else -TILT))
    assert length not in (64, 2048) or not np.signbit(imaginary).any()

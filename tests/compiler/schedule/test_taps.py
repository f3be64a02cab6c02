"""Windows: tiles that move back to fit, lines in the padding, and terms in the order of their inputs."""

import numpy as np
import pytest
from guarded import guarded_session, plain_scheduler, run_with_guarded_ports, scheduled_as
from models import assert_same, normal, parse, reference

import burnish

FILTERS = normal(24, 1, 5, 5)
WINDOWS = [
    "Conv<group=24, pads=[2, 2, 2, 2]>(x, w)",
    "Conv<group=24, pads=[5, 1, 3, 4], strides=[1, 2], dilations=[2, 1]>(x, w)",
    "MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(x)",
    "AveragePool<kernel_shape=[3, 2], pads=[2, 1, 2, 0]>(x)",
]


def channels_last(window, sides, w=FILTERS):
    text = f"""g (float[1, {sides}, 24] image) => (y) {{
        x = Transpose<perm=[0, 3, 1, 2]>(image)  z = {window}  y = Transpose<perm=[0, 2, 3, 1]>(z) }}"""
    return parse(text, w=w)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("decisions", [{}, {"rows": 7, "vectors": 1, "unroll": 25, "row_tiles": 2}], ids=str)
def test_any_size_gives_the_bits_of_the_plain_nest(window, decisions):
    model, wanted = channels_last(window, "h, w"), {f"window.{name}": value for name, value in decisions.items()}
    session, plain = guarded_session(model, scheduled_as(wanted, [])), guarded_session(model, plain_scheduler)
    for sides in [(1, 1), (2, 3), (3, 7), (9, 8), (6, 45)]:
        feeds = {"image": normal(1, *sides, 24)}
        got = run_with_guarded_ports(session, feeds)
        assert_same(got, reference(model, feeds))
        assert np.array_equal(got[0], plain.run(None, feeds)[0])


def test_a_padding_that_is_not_neutral_is_not_passed_over():
    text = """g (float[1, 4, 9, 8] image) => (y) <int64[8] pads = {0, 0, 2, 0, 0, 0, 2, 0}, float fill = {-3}> {
        x = Transpose<perm=[0, 3, 1, 2]>(image)  p = Pad(x, pads, fill)  y = Conv<group=8>(p, w) }"""
    model, feeds = parse(text, w=normal(8, 1, 3, 3)), {"image": normal(1, 4, 9, 8)}
    assert_same(run_with_guarded_ports(guarded_session(model), feeds), reference(model, feeds))


def test_exact_keeps_the_nan_of_an_infinite_weight_in_the_padding():
    w, feeds = FILTERS.copy(), {"image": normal(1, 6, 9, 24)}
    w[:, :, 0, 2] = np.inf
    (y,) = burnish.compile(channels_last(WINDOWS[0], "6, 9", w), exact=True).session().run(None, feeds)
    assert np.isnan(y[:, :2]).all() and np.isinf(y[:, 2:]).all()

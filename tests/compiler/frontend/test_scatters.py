"""Scatters keep the order of their updates on any number of threads, and bend the specification as onnxruntime does."""

import numpy as np
import pytest
from guarded import random_scheduler, run_guarded
from models import check, normal, parse

import burnish


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_scatters_take_max_and_min_from_opset_16(reduction):
    text = f"""g (float[5] x, int64[9] i, int64[9, 1] j, float[9] u) => (y, z) {{
        y = ScatterElements<reduction="{reduction}">(x, i, u)  z = ScatterND<reduction="{reduction}">(x, j, u) }}"""
    places = np.arange(9) % 4
    check(parse(text, opset=16), {"x": normal(5), "i": places, "j": places[:, None], "u": normal(9)})


def declared(shape, letter, is_free):
    return ", ".join(f"{letter}{n}" if is_free else str(size) for n, size in enumerate(shape))


def assert_in_order(model, feeds, places, reduction, seed):
    """Floats that are added in another order round differently, so the results must have the same bits."""
    want = feeds["x"].copy()
    for place, update in zip(places.flat, feeds["u"].flat, strict=True):
        want.flat[place] = update if reduction == "none" else want.flat[place] + update
    for backend in ("native", "c"):
        compiled = burnish.compile(model, threads=3, backends=[backend])
        for threads in (1, 3):
            np.testing.assert_array_equal(compiled.session(threads).run(None, feeds)[0], want)
    np.testing.assert_array_equal(run_guarded(model, feeds, random_scheduler(seed))[0], want)


@pytest.mark.parametrize(
    ("data", "updates", "axis", "reduction", "is_free"),
    [
        ((300, 7), (290, 90), 1, "add", False),
        ((5, 333), (120, 301), 0, "add", True),
        ((9, 4, 70), (8, 50, 70), 1, "none", True),
        ((3, 90, 3), (80, 90, 2), 0, "none", False),
    ],
)
def test_scattered_elements_keep_their_order(data, updates, axis, reduction, is_free):
    x, u = declared(data, "a", is_free), declared(updates, "b", is_free)
    text = f"""g (float[{x}] x, int64[{u}] i, float[{u}] u) => (y) {{
        y = ScatterElements<axis={axis}, reduction="{reduction}">(x, i, u) }}"""
    indices = np.random.default_rng(0).integers(-data[axis], data[axis], updates)
    coordinates = np.indices(updates)
    coordinates[axis] = indices % data[axis]
    feeds = {"x": normal(*data), "i": indices, "u": normal(*updates)}
    assert_in_order(parse(text), feeds, np.ravel_multi_index(coordinates, data), reduction, axis)


@pytest.mark.parametrize(
    ("data", "indices", "reduction", "is_free"),
    [
        ((6, 333), (100, 1), "add", False),
        ((3, 2, 9, 31), (7, 20, 2), "none", True),
        ((40_000,), (3, 9000, 1), "none", False),
    ],
)
def test_scattered_slices_keep_their_order(data, indices, reduction, is_free):
    *count, depth = indices
    x, lead = declared(data, "a", is_free), declared(count, "b", is_free)
    u = ", ".join([lead, *x.split(", ")[depth:]])
    text = f"""g (float[{x}] x, int64[{lead}, {depth}] i, float[{u}] u) => (y) {{
        y = ScatterND<reduction="{reduction}">(x, i, u) }}"""
    chosen = np.random.default_rng(0).integers(0, data[:depth], indices)
    places = np.arange(np.prod(data)).reshape(data)[tuple(np.moveaxis(chosen, -1, 0))]
    assert_in_order(
        parse(text), {"x": normal(*data), "i": chosen, "u": normal(*places.shape)}, places, reduction, depth
    )

"""The layouts of the tensors between a kernel's stages, none of which may change a bit of the results."""

import pytest
from guarded import check_working_memory, run_guarded, scheduled_as
from models import assert_same, normal, parse, reference

from burnish.compiler.schedule.layouts import BY_MATRIX, DENSE, PADDED

CONVOLUTION = "g (float[1, 32, {}] x) => (y) {{ c = Conv<pads=[1, 1, 1, 1]>(x, w)  y = Relu(c) }}"
FILTERS = {"w": normal(40, 32, 3, 3) / 17}
CASES = {
    "winograd": (parse(CONVOLUTION.format("13, 10"), **FILTERS), (1, 32, 13, 10), {"winograd": 4, "tile_axes": 0}),
    "winograd, tiled and free": (
        parse(CONVOLUTION.format("h, w"), **FILTERS),
        (1, 32, 21, 9),
        {"winograd": 2, "tile_axes": 1, "tile_rows": 3},
    ),
    "strassen": (
        parse("g (float[n, 256] x) => (y) { y = MatMul(x, w) }", w=normal(256, 260) / 16),
        (51, 256),
        {"strassen": 1},
    ),
    "two products": (
        parse(
            "g (float[50, 20] x) => (y) { h = MatMul(x, a)  t = Tanh(h)  y = MatMul(t, b) }",
            a=normal(20, 64) / 4,
            b=normal(64, 10) / 8,
        ),
        (50, 20),
        {"tile_axes": 1, "tile_rows": 13},
    ),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (name, layout)
        for name in CASES
        for layout in (PADDED, BY_MATRIX)
        if (name, layout) != ("two products", BY_MATRIX)
    ],
)
def test_a_layout_moves_the_intermediates_and_keeps_the_results(name, layout):
    model, shape, decisions = CASES[name]
    feeds, dense, moved = {"x": normal(*shape)}, [], []
    want = run_guarded(model, feeds, scheduled_as({**decisions, "layout": DENSE}, dense))
    got = run_guarded(model, feeds, scheduled_as({**decisions, "layout": layout}, moved))
    assert_same(got, reference(model, feeds))
    assert got[0].tobytes() == want[0].tobytes()
    (before,), (after,) = ([plan for plan in plans if "layout" in plan.values] for plans in (dense, moved))
    assert all(old.index != new.index for old, new in zip(before.stages[:-1], after.stages[:-1], strict=True))
    check_working_memory(model, feeds, scheduled_as({**decisions, "layout": layout}, []))

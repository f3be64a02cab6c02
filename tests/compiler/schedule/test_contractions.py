"""Segments of the depth, several panels in a task, and Winograd's inner product, against float64 sums."""

import numpy as np
import pytest
from guarded import check_working_memory, guarded_session, run_guarded, run_with_guarded_ports, scheduled_as
from models import assert_same, check, normal, parse, reference
from needs import needs

import burnish
from burnish.compiler.pipeline import plan
from burnish.compiler.schedule.plans import default_plan
from burnish.options import Options
from burnish.records.lookup import fitted
from burnish.target import find_target


def scheduled(model, **decisions):
    """A guarded session, and the decisions of its last kernel."""
    plans, wanted = [], {f"contraction.{name}": value for name, value in decisions.items()} | {"winograd": 0}
    session = guarded_session(model, scheduled_as(wanted, plans))
    return session, {name.removeprefix("contraction."): value for name, value in plans[-1].values.items()}


def product(rows, w):
    return parse(f"g (float[{rows}, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w)


@pytest.mark.parametrize("pairing", [0, pytest.param(1, marks=needs("x86-64"))])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "segment"), [(37, 400, 200, 128), ("m", 272, 130, 192), (13, 4112, 128, 1024)]
)
def test_a_product_in_segments_and_several_panels(rows, depth, columns, segment, pairing):
    w = normal(depth, columns)
    session, taken = scheduled(product(rows, w), segment=segment, panels=3, vectors=2, block_tiles=3, pairing=pairing)
    assert (taken["segment"], taken["pairing"], taken["panels"] > 1) == (segment, pairing, True)
    for count in [rows] if isinstance(rows, int) else [0, 1, 2, 7, 41]:
        x = normal(count, depth)
        assert_same(run_with_guarded_ports(session, {"x": x}), [np.float32(np.float64(x) @ w)], tolerance=3e-6)


@pytest.mark.parametrize("pairing", [0, pytest.param(1, marks=needs("x86-64"))])
@pytest.mark.parametrize("segment", [0, 128, 384])
@pytest.mark.sampled(every=2)
def test_a_strided_convolution_in_segments(segment, pairing):
    text = """g (float[2, 8, 11, 12] x) => (y) {
        a = Conv(x, v)  r = Relu(a)  c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(r, w, b)  y = Relu(c) }"""
    model = parse(text, v=normal(48, 8, 1, 1), w=normal(140, 48, 3, 3), b=normal(140))
    session, taken = scheduled(model, segment=segment, pairing=pairing, panels=2)
    assert (taken["segment"], taken["pairing"]) == (segment, pairing)
    feeds = {"x": normal(2, 8, 11, 12)}
    assert_same(run_with_guarded_ports(session, feeds), reference(model, feeds))


@pytest.mark.parametrize("rows", ["m", 1])
@pytest.mark.parametrize(("depth", "columns"), [(500, 1535), (4200, 1536)])
def test_a_single_row_reads_large_weights_in_streams(rows, depth, columns):
    w, plans = normal(depth, columns), []
    session = guarded_session(product(rows, w), scheduled_as({"contraction.amx": 0}, plans))
    (schedule,) = plans[-1].schedules
    single = schedule if rows == 1 else schedule.for_few_rows[1]
    assert 0 < single.strip < single.vectors * single.lanes
    for count in [1] if rows == 1 else [0, 1, 2]:
        x = normal(count, depth)
        assert_same(run_with_guarded_ports(session, {"x": x}), [np.float32(np.float64(x) @ w)], tolerance=3e-6)


@pytest.mark.parametrize("loop_epilogue", [0, 1])
@pytest.mark.parametrize("epilogue_rows", [2, 3, 6])
def test_interleaved_epilogues_and_prefetched_rows_change_no_bit(epilogue_rows, loop_epilogue):
    text = "g (float[n, 1200] x) => (y) { m = MatMul(x, w)  s = Sigmoid(m)  y = Mul(m, s) }"
    model, feeds, plans = parse(text, w=normal(1200, 70) / 35), {"x": normal(29, 1200)}, []
    decisions = {"prefetch": 0, "loop_epilogue": loop_epilogue, "segment": 0, "amx": 0, "vectors": 2, "rows": 6}

    def run(**more):
        wanted = {f"contraction.{name}": value for name, value in (decisions | more).items()}
        return run_guarded(model, feeds, scheduled_as(wanted, plans))

    got = run(epilogue_rows=epilogue_rows, prefetch_rows=1)
    assert plans[0].schedules[0].epilogue_rows == epilogue_rows and plans[0].schedules[0].prefetch_rows
    assert_same(got, reference(model, feeds))
    assert np.array_equal(got[0], run(epilogue_rows=1, prefetch_rows=0)[0])


def test_working_memory_is_not_overrun():
    decisions = {"contraction.segment": 128, "contraction.pairing": 1, "contraction.panels": 2}
    check_working_memory(product("m", normal(272, 200)), {"x": normal(23, 272)}, scheduled_as(decisions, []))


@needs("x86-64")
def test_pairing_is_accurate_for_each_row_and_column_whatever_its_size():
    """Rows and columns differ by many powers of ten. Half of each are all positive, and some are zero."""
    x, w = normal(48, 512), normal(512, 192)
    x[::2], w[:, ::2] = abs(x[::2]) + 3, abs(w[:, ::2]) + 3
    x *= np.logspace(-22, 12, 48, dtype=np.float32)[:, None]
    w *= np.logspace(-6, 6, 192, dtype=np.float32)
    x[20], w[:, 7] = 0, 0
    session, taken = scheduled(product(48, w), pairing=1)
    (got,) = session.run(None, {"x": x})
    assert taken["pairing"] == 1
    assert (abs(got - np.float64(x) @ w) <= 2e-6 * (abs(np.float64(x)) @ abs(w))).all()  # the direct sum needs 1.3e-6


@needs("x86-64")
@pytest.mark.parametrize("odd", [np.nan, np.inf, -(2.0**31)])
def test_pairing_sums_a_row_with_an_odd_value_directly(odd):
    x, w = normal(30, 128), normal(128, 128)
    x[11, 5], w[5, ::2] = odd, 0
    (got,) = scheduled(product(30, w), pairing=1)[0].run(None, {"x": x})
    with np.errstate(invalid="ignore"):
        want = (np.float64(x)[:, :, None] * w).sum(1)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=5e-5)


@needs("x86-64")
@pytest.mark.parametrize("segment", [0, 128])
@pytest.mark.parametrize("weight", [1e-6, 0])
def test_pairing_is_accurate_if_small_weights_make_up_for_large_inputs(weight, segment):
    x, w = normal(2, 30, 384), normal(2, 384, 128)
    for batch, steps in enumerate([[4, 200], [129, 380]]):
        x[batch, :, steps] *= 5e5
        w[batch, steps] *= weight
    model = parse("g (float[2, 30, 384] x) => (y) { y = MatMul(x, w) }", w=w)
    session, taken = scheduled(model, pairing=1, segment=segment)
    assert (taken["pairing"], taken["segment"]) == (1, segment)
    assert_same(run_with_guarded_ports(session, {"x": x}), [np.float32(np.float64(x) @ w)], tolerance=3e-6)


@needs("x86-64")
@pytest.mark.parametrize("odd", [1e-25, 1e25, np.inf])
def test_pairing_is_accurate_for_a_column_of_odd_weights(odd):
    x, w = normal(30, 128), normal(128, 128)
    w[0 if odd == np.inf else slice(None), 5] *= np.float32(odd)
    (got,) = scheduled(product(30, w), pairing=1)[0].run(None, {"x": x})
    want = np.einsum("mk,kn->mn", np.float64(x), w)
    units = np.where(np.isinf(w).any(0), 1, abs(w).max(0))
    np.testing.assert_allclose(got / units, want / units, rtol=0, atol=2e-5)


def decisions_for(model, target, **options):
    return default_plan(plan(model, Options(**options)).kernels[-1], find_target(target, 2)).values


def test_pairing_is_offered_only_where_it_cannot_show_and_is_no_default():
    model = product(128, normal(384, 768))
    assert decisions_for(model, "zen4")["contraction.pairing"] == 0
    assert decisions_for(model, "icelake-server")["contraction.pairing"] == 0
    floored = parse("g (float[128, 384] x) => (y) { m = MatMul(x, w)  y = Floor(m) }", w=normal(384, 768))
    whole_numbers = product(128, np.rint(normal(384, 768)))
    for each, exact in [(model, True), (floored, False), (whole_numbers, False)]:
        assert "contraction.pairing" not in decisions_for(each, "zen4", exact=exact)


def test_only_a_depth_that_overflows_the_cache_is_cut():
    assert decisions_for(product(197, normal(3072, 768)), "skylake-server")["contraction.segment"] == 512
    assert decisions_for(product(64, normal(384, 768)), "skylake-server")["contraction.segment"] == 0


def test_an_old_record_keeps_the_code_that_it_measured():
    (kernel,) = plan(product(128, normal(3072, 768)), Options()).kernels
    recorded = {"strassen": 0, "contraction.vectors": 4, "contraction.rows": 6, "contraction.unroll": 2}
    (schedule,) = fitted(kernel, find_target("zen4", 2), recorded, is_old=True).schedules
    assert (schedule.rows, schedule.unroll, schedule.pairing, schedule.segment) == (6, 2, False, 0)


TINY = np.float32(1e-40)


@needs("x86-64")
def test_products_take_subnormals_as_zero_unless_exact():
    model, x = product(3, abs(normal(8, 4)) * TINY), np.full((3, 8), 1e10, np.float32)
    flushed, kept = (burnish.compile(model, exact=exact).session().run(None, {"x": x})[0] for exact in (False, True))
    assert not flushed.any()
    np.testing.assert_allclose(kept, reference(model, {"x": x})[0], rtol=1e-5)
    assert TINY * np.float32(1) != 0  # the caller's mode is as it was


def test_subnormal_weights_are_flushed_whatever_the_epilogue():
    model = parse("g (float[3, 8] x) => (y) { m = MatMul(x, w)  y = Log(m) }", w=abs(normal(8, 4)) * TINY)
    feeds = {"x": np.full((3, 8), 1e10, np.float32)}
    assert np.isneginf(burnish.compile(model).session().run(None, feeds)[0]).all()
    assert_same(burnish.compile(model, exact=True).session().run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    "rest",
    [
        "c = Greater(z, zero)  f = Cast<to=1>(c)  y = Add(m, f)",
        "c = Cast<to=9>(z)  f = Cast<to=1>(c)  y = Add(m, f)",
        "c = Greater(z, zero)  y = Where(c, m, zero)",
        "c = Greater(z, zero)  y = Where(c, z, m)",
        "r = Relu(m)  s = Add(r, z)  y = Greater(s, zero)",
    ],
)
def test_a_comparison_after_a_product_sees_subnormals(rest):
    text = f"g (float[3, 8] x, float[3, 4] z) => (y) <float zero = {{0}}> {{ m = MatMul(x, w)  {rest} }}"
    check(parse(text, w=normal(8, 4)), {"x": normal(3, 8), "z": np.full((3, 4), TINY)})


@pytest.mark.parametrize("activation", ["Relu(a)", "LeakyRelu(a)", "PRelu(a, b)", "Gelu(a)", "HardSwish(a)"])
def test_the_usual_activations_do_not_prevent_flushing(activation):
    text = f"g (float[3, 8] x) => (y) {{ m = MatMul(x, w)  a = Add(m, b)  y = {activation} }}"
    (kernel,) = plan(parse(text, w=normal(8, 4), b=normal(4)), Options()).kernels
    assert kernel.stages[0].may_flush == "all"


@pytest.mark.parametrize(
    "rest", ["y = Mul(m, z)", "y = Div(z, m)", "n = Sub(m, big)  y = Exp(n)", "y = Mul(m, tiny)", "y = Add(z, z)"]
)
def test_other_operators_keep_subnormals_after_a_product(rest):
    text = f"g (float[3, 8] x, float[3, 4] z) => (y, p) {{ p = MatMul(x, v)  m = MatMul(x, w)  {rest} }}"
    weights = {"v": normal(8, 4), "w": abs(normal(8, 4)) / 4, "big": np.float32(92), "tiny": TINY}
    model, feeds = parse(text, **weights), {"x": np.ones((3, 8), np.float32), "z": np.full((3, 4), TINY)}
    m, z = np.float64(feeds["x"] @ weights["w"]), np.float64(TINY)
    want = {"Mul": m * z, "Div": z / m, "Sub": np.exp(m - 92), "Add": z + z}[rest[4:7]]
    np.testing.assert_allclose(burnish.compile(model).session().run(["y"], feeds)[0], want, rtol=1e-3)

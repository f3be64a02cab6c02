"""Products of bytes on AVX2, whose instruction may saturate. The reference is int64, since onnxruntime's saturates."""

from dataclasses import replace

import numpy as np
import pytest
from guarded import check_working_memory, guarded_session, run_with_guarded_ports, scheduled_as
from models import assert_same, parse

import burnish
from burnish import tuning
from burnish.compiler.pipeline import plan
from burnish.compiler.schedule.plans import default_plan
from burnish.model import manifest_of
from burnish.options import Options
from burnish.records.lines import write_records
from burnish.target import find_target

AVX2 = find_target("x86-64-v3", 3)


def product(w, rows="n", zero=0):
    text = f"g (uint8[{rows}, {len(w)}] x) => (y) {{ y = MatMulInteger(x, w, zero) }}"
    return parse(text, w=w, zero=np.uint8(zero))


def session_on_bytes(model, **decisions):
    plans, wanted = [], {f"contraction.{name}": value for name, value in decisions.items()}
    session = guarded_session(model, scheduled_as({"winograd": 0, **wanted}, plans), AVX2)
    assert any(getattr(schedule, "may_saturate", False) for each in plans for schedule in each.schedules)
    return session


def with_outliers(random, shape, usual, extremes, dtype):
    """Small values among which some are extreme, so that some runs of steps saturate and others do not."""
    values = random.integers(*usual, shape)
    return np.where(random.random(shape) < 0.08, random.choice(extremes, shape), values).astype(dtype)


def operands(x_shape, w_shape):
    random = np.random.default_rng([*x_shape, *w_shape])
    x = with_outliers(random, x_shape, (0, 120), [255, 254, 200], np.uint8)
    return x, with_outliers(random, w_shape, (-60, 60), [-128, 127, 100], np.int8)


@pytest.mark.parametrize(
    ("depth", "columns", "decisions"),
    [
        (16, 16, {}),
        (28, 5, {}),
        (64, 43, {"vectors": 3}),
        (100, 24, {"unroll": 4}),
        (1100, 40, {"segment": 128}),
        (1024, 600, {}),  # whose single row has a tile of its own
    ],
)
def test_the_sums_are_exact_where_pairs_saturate_and_where_they_do_not(depth, columns, decisions):
    _, w = operands((1, depth), (depth, columns))
    session = session_on_bytes(product(w), **decisions)
    for rows in (1, 7, 33):
        x, _ = operands((rows, depth), w.shape)
        assert_same(run_with_guarded_ports(session, {"x": x}), [np.int32(np.int64(x) @ np.int64(w))])


@pytest.mark.parametrize("pair", [(127, 2), (-128, -1), (127, 127), (-128, -128), (64, 64), (-128, 0), (127, -128)])
def test_one_large_pair_is_found_at_any_step_row_and_column(pair):
    """Row r meets large weights only at pair r, and each pair has them in another column."""
    pairs, columns = np.arange(22), 37
    x, w = np.zeros((22, 22, 2), np.uint8), np.zeros((22, 2, columns), np.int8)
    x[pairs, pairs], w[pairs, :, pairs * 5 % columns] = 255, pair
    x, w = x.reshape(22, 44), w.reshape(44, columns)
    session = session_on_bytes(product(w, rows=22))
    assert_same(run_with_guarded_ports(session, {"x": x}), [np.int32(np.int64(x) @ np.int64(w))])


def test_a_strided_convolution():
    x, w = operands((1, 9, 11, 24), (20, 24, 3, 3))
    text = """g (uint8[1, 9, 11, 24] x) => (y) {
        t = Transpose<perm=[0, 3, 1, 2]>(x)  y = ConvInteger<strides=[2, 2]>(t, w) }"""
    windows = np.lib.stride_tricks.sliding_window_view(np.int64(x), (3, 3), (1, 2))[:, ::2, ::2]
    got = run_with_guarded_ports(session_on_bytes(parse(text, w=w)), {"x": x})
    assert_same(got, [np.int32(np.einsum("nhwcij,kcij->nkhw", windows, w))])


def test_a_batch_of_weights():
    x, w = operands((3, 11, 40), (3, 40, 21))
    session = session_on_bytes(parse("g (uint8[3, 11, 40] x) => (y) { y = MatMulInteger(x, w) }", w=w))
    assert_same(run_with_guarded_ports(session, {"x": x}), [np.int32(np.int64(x) @ np.int64(w))])


def test_it_stays_within_its_working_memory():
    x, w = operands((13, 100), (100, 21))
    check_working_memory(product(w), {"x": x}, lambda kernel, _: default_plan(kernel, AVX2))


@pytest.mark.parametrize(
    ("target", "zero", "largest_weight", "depth", "keeps_bytes"),
    [
        ("x86-64-v3", 0, 127, 64, True),
        ("x86-64-v4", 0, 127, 64, True),
        ("x86-64-v3", 128, 60, 64, True),
        ("x86-64-v3", 128, 127, 64, False),  # which would often saturate
        ("x86-64-v3", 0, 127, 12, False),
        ("x86-64-v3", 0, 127, 66, False),
        ("x86-64-v3,+avx512f", 0, 127, 64, False),  # whose widest vectors have no instructions for bytes
        ("x86-64-v2", 0, 127, 64, False),
        ("x86-64-v3,+avxvnni", 0, 127, 64, False),
    ],
)
def test_it_is_used_only_where_it_pays(target, zero, largest_weight, depth, keeps_bytes):
    w = np.random.default_rng(0).integers(-largest_weight, largest_weight, (depth, 32), np.int8)
    (kernel,) = plan(product(w, zero=zero), Options()).kernels
    assert default_plan(kernel, find_target(target)).schedules[-1].may_saturate == keeps_bytes


def test_products_that_are_widened_for_their_weights_have_records_of_their_own():
    models = (product(np.full((64, 32), value, np.int8), zero=128) for value in (3, 127))
    small, large = (tuning.extract_tasks(model, target="x86-64-v3")[0] for model in models)
    assert small.space.default.keys() != large.space.default.keys() and small.key != large.key


@pytest.mark.parametrize(("revision", "source"), [(5, "default"), (6, "records")])
def test_a_tile_that_was_tuned_for_widened_operands_is_not_used(tmp_path, revision, source):
    model, options = product(np.ones((64, 32), np.int8)), {"target": "x86-64-v3"}
    (task,) = tuning.extract_tasks(model, **options)
    write_records(tmp_path / "r", [replace(task.choice(), schedule={"contraction.rows": 6}, revision=revision)])
    (kernel,) = manifest_of(burnish.compile(model, records=tmp_path / "r", **options)).kernels
    assert kernel.source == source

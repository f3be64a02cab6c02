"""Products of a few rows with many small matrices, against float64 sums."""

import numpy as np
import pytest
from guarded import check_working_memory, guarded_session, run_with_guarded_ports, scheduled_as
from models import assert_same, normal, parse

from burnish.compiler.pipeline import plan
from burnish.compiler.schedule.contraction import ContractionSchedule
from burnish.compiler.schedule.contraction.streaming import StreamingSchedule
from burnish.compiler.schedule.plans import default_plan
from burnish.options import Options
from burnish.records.lookup import fitted
from burnish.target import find_target


def products(rows, depth, columns, *, by_columns):
    """Relu(x @ m + bias) for a free batch of matrices `m`."""
    shape, order = (f"{columns}, {depth}", "0, 2, 1") if by_columns else (f"{depth}, {columns}", "0, 1, 2")
    text = f"""g (float[n, {rows}, {depth}] x, float[n, {shape}] m) => (y) {{
        t = Transpose<perm=[{order}]>(m)  p = MatMul(x, t)  s = Add(p, bias)  y = Relu(s) }}"""
    return parse(text, bias=normal(columns))


def feeds_for(count, rows, depth, columns, *, by_columns):
    matrices = normal(count, depth, columns, seed=1)
    return {"x": normal(count, rows, depth), "m": matrices.swapaxes(1, 2).copy() if by_columns else matrices}


@pytest.mark.parametrize(
    ("sizes", "by_columns", "decisions"),
    [
        ((3, 64, 64), False, {}),
        ((3, 64, 64), True, {}),
        ((2, 7, 80), False, {"vectors": 4, "streams": 3}),
        ((2, 16, 80), True, {"vectors": 4, "streams": 3}),
        ((7, 128, 48), True, {"streams": 1, "prefetch": 0}),
        ((12, 48, 16), False, {"streams": 4}),
    ],
)
def test_few_rows_times_many_matrices(sizes, by_columns, decisions):
    plans, (_, depth, columns) = [], sizes
    scheduler = scheduled_as({f"contraction.{name}": value for name, value in decisions.items()}, plans)
    session = guarded_session(products(*sizes, by_columns=by_columns), scheduler)
    assert isinstance(plans[-1].schedules[-1], StreamingSchedule)
    for count in (0, 1, 2, 5, 8):
        feeds = feeds_for(count, *sizes, by_columns=by_columns)
        expected = np.maximum(np.float64(feeds["x"]) @ normal(count, depth, columns, seed=1) + normal(columns), 0)
        assert_same(run_with_guarded_ports(session, feeds), [np.float32(expected)], tolerance=3e-6)


@pytest.mark.parametrize("by_columns", [False, True])
def test_working_memory_is_not_overrun(by_columns):
    model, feeds = products(3, 32, 48, by_columns=by_columns), feeds_for(5, 3, 32, 48, by_columns=by_columns)
    check_working_memory(model, feeds, scheduled_as({"contraction.streams": 2}, []))


@pytest.mark.parametrize(("sizes", "by_columns"), [((13, 64, 64), False), ((3, 64, 66), False), ((3, 66, 64), True)])
def test_more_rows_and_partial_vectors_take_the_usual_microkernel(sizes, by_columns):
    (kernel,) = plan(products(*sizes, by_columns=by_columns), Options()).kernels
    assert isinstance(default_plan(kernel, find_target("zen3", 2)).schedules[-1], ContractionSchedule)


@pytest.mark.parametrize("columns", [64, 66])
def test_a_record_of_the_usual_microkernel_keeps_it(columns):
    (kernel,) = plan(products(3, 64, columns, by_columns=False), Options()).kernels
    recorded = {"contraction.vectors": 2, "contraction.rows": 3, "contraction.loop_epilogue": 0}
    (schedule,) = fitted(kernel, find_target("zen3", 2), recorded).schedules
    assert (type(schedule), schedule.rows) == (ContractionSchedule, 3)

"""Maps that transpose squares of their inputs in registers, against numpy."""

import numpy as np
import pytest
from guarded import guarded_session, run_with_guarded_ports, scheduled_as
from models import assert_same, normal, parse


def transposing_session(model):
    plans = []
    session = guarded_session(model, scheduled_as({}, plans))
    assert any(getattr(schedule, "transposes", False) for plan in plans for schedule in plan.schedules)
    return session


@pytest.mark.parametrize("kind", ["float", "double", "uint8", "int64", "float16", "bool"])
def test_any_type_and_any_number_of_rows(kind):
    session = transposing_session(parse(f"g ({kind}[2, 48, n] x) => (y) {{ y = Transpose<perm=[0, 2, 1]>(x) }}"))
    for rows in (0, 1, 16, 53):
        values = normal(2, 48, rows) * 30
        x = values > 0 if kind == "bool" else abs(values).astype({"float": np.float32}.get(kind, kind))
        np.testing.assert_array_equal(run_with_guarded_ports(session, {"x": x})[0], x.swapaxes(1, 2))


def test_other_operands_are_read_as_usual():
    text = """g (float[32, 41] x, float[41, 32] z, float[41] scales) => (y) {
        m = Mul(x, scales)  t = Transpose(m)  s = Add(t, z)  y = Relu(s) }"""
    feeds = {"x": normal(32, 41), "z": normal(41, 32), "scales": normal(41)}
    expected = np.maximum((feeds["x"] * feeds["scales"]).T + feeds["z"], 0)
    assert_same(run_with_guarded_ports(transposing_session(parse(text)), feeds), [expected])


def test_padding_is_not_read():
    text = """g (float[16, 5, n] x) => (y) <int64[6] pads = {0, 1, 3, 0, 1, 18}> {
        p = Pad(x, pads)  y = Transpose<perm=[1, 2, 0]>(p) }"""
    session = transposing_session(parse(text))
    for x in (normal(16, 5, 2), normal(16, 5, 60)):
        expected = np.pad(x, [(0, 0), (1, 1), (3, 18)]).transpose(1, 2, 0)
        assert_same(run_with_guarded_ports(session, {"x": x}), [expected], tolerance=0)

"""The scan and the sort as primitives: in every way of running them, against plain Python."""

import itertools

import numpy as np
import pytest
from guarded import check_working_memory, random_scheduler, run_guarded
from models import assert_same, check, normal, parse, reference

import burnish
from burnish.compiler.frontend.ops import OPERATORS
from burnish.compiler.frontend.sweeps import argsort
from burnish.compiler.ir.expr import op
from burnish.compiler.pipeline import ir_after, plan
from burnish.compiler.schedule.plans import default_plan, lower
from burnish.options import Options
from burnish.records.describe import describe
from burnish.target import find_target

SLOW = pytest.mark.slow
LENGTHS = (1, 2, 15, 16, 17, 41, 160, 161, 700, 3000)  # around a block, the counting sort's limits and a full list


def expected_places(keys, count, is_keyed, is_filtered, has_conflicts):
    rows = []
    for row in keys.tolist():
        chosen = []
        for place in sorted(range(len(row)), key=lambda place: row[place] * is_keyed):
            is_wanted = not is_filtered or row[place] % 4 != 0
            if is_wanted and not (has_conflicts and any(row[place] ^ row[each] == 1 for each in chosen)):
                chosen.append(place)
            if len(chosen) >= count:
                break
        rows.append((chosen + [-1] * count)[:count])
    return np.array(rows, np.int64).reshape(len(keys), count)


def define_argsort(monkeypatch, is_keyed, is_filtered, has_conflicts):
    """Turn Sub(x, y) into an argsort of the rows of x, with as many results as y has elements."""

    def definition(node, x, y):
        parts = {
            "key": is_keyed and (lambda i: x[i]),
            "wanted": is_filtered and (lambda i: ~op("eq", x[i] & 3, 0)),
            "conflict": has_conflicts and (lambda i, earlier: op("eq", op("xor", x[i], x[earlier]), 1)),
        }
        return argsort(node, x.shape, 1, y.size, **{name: part for name, part in parts.items() if part})

    monkeypatch.setitem(OPERATORS, "Sub", definition)


@pytest.mark.parametrize("parts", list(itertools.product([True, False], repeat=3)))
@pytest.mark.parametrize("backend", ["native", "c"])
def test_an_argsort_with_any_of_its_parts(parts, backend, monkeypatch):
    define_argsort(monkeypatch, *parts)
    model = parse("g (int32[rows, n] x, int32[k] y) => (z) { z = Sub(x, y) }")
    session = burnish.compile(model, backends=backend).session(threads=3)
    random = np.random.default_rng(0)
    for length, count in itertools.product((0, *LENGTHS), (0, 1, 7, 100, 750)):
        x = random.integers(-length, length + 1, (3, length), np.int32)
        x[1] = np.sort(x[1])[::-1]  # each key beats all those before it
        (got,) = session.run(None, {"x": x, "y": np.zeros(count, np.int32)})
        np.testing.assert_array_equal(got, expected_places(x, count, *parts))


@pytest.mark.parametrize("parts", list(itertools.product([True, False], repeat=3)))
@pytest.mark.parametrize("count", [1, 30])
def test_an_argsort_of_constants_is_folded(parts, count, monkeypatch):
    define_argsort(monkeypatch, *parts)
    x = np.random.default_rng(1).integers(-9, 9, (3, 28), np.int32)
    model = parse("g () => (z) { z = Sub(x, y) }", x=x, y=np.zeros(count, np.int32))
    assert [kernel.family for kernel in plan(model, Options()).kernels] == ["map"]
    assert_same(burnish.compile(model).session().run(None, {}), [expected_places(x, count, *parts)])


@pytest.mark.parametrize("seed", range(8))
def test_an_argsort_stays_within_its_memory(seed, monkeypatch):
    parts = (seed % 4 != 3, seed % 2 == 1, seed % 4 == 1)
    define_argsort(monkeypatch, *parts)
    length, count = [(37, 37), (333, 40), (1111, 90), (1500, 1400), (9, 2), (40, 5), (600, 600), (20, 1)][seed]
    x = np.random.default_rng(seed).integers(-999, 999, (2, length), np.int32)

    def case(count):
        text = f"g (int32[2, {'n' if seed < 4 else length}] x, int32[{count}] y) => (z) {{ z = Sub(x, y) }}"
        return parse(text), {"x": x, "y": np.zeros(count, np.int32)}, random_scheduler(seed)

    assert_same(run_guarded(*case(count)), [expected_places(x, count, *parts)])
    check_working_memory(*case(count + 1))  # another kernel, since the first one's code is cached without canaries


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
def test_keys_may_span_their_whole_type(dtype):
    model = parse(f"g ({dtype}[n] x, float[k] y) => (v, i) {{ k = Shape(y)  v, i = TopK<largest=0>(x, k) }}")
    session, limits = burnish.compile(model).session(), np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 2000, dtype, endpoint=True)
    x[::7], x[3::11] = limits.max, limits.min
    for values, count in [(x, 2000), (x, 200), (x, 3), (x[:30], 30), (np.full(900, limits.max, dtype), 300)]:
        order = np.argsort(values, kind="stable")[:count]
        assert_same(session.run(None, {"x": values, "y": normal(count)}), [values[order], order])


@SLOW
def test_a_million_floats_are_sorted_in_memory_like_their_own():
    model = parse("g (float[1000000] x) => (y, i) { y, i = TopK(x, k) }", k=np.int64([10**6]))
    (kernel,) = [kernel for kernel in plan(model, Options()).kernels if kernel.family == "sort"]
    scratch = lower(kernel, default_plan(kernel, find_target("native", 1))).interface.signatures[0].scratch_bytes
    assert scratch < 7 * 4 * 10**6
    x = normal(10**6)
    order = np.argsort(-x, kind="stable")
    assert_same(burnish.compile(model).session().run(None, {"x": x}), [x[order], order], tolerance=0)


@pytest.mark.parametrize("seed", [n if n in (0, 4, 8, 9, 11) else pytest.param(n, marks=SLOW) for n in range(12)])
def test_a_scan_adds_in_order_under_any_schedule(seed):
    axis, reverse, exclusive = seed % 3, seed // 3 % 2, seed // 6
    shape = "a, b, c" if seed % 2 else "11, 9, 75"
    text = (
        f"g (float[{shape}] x) => (y) {{ m = Abs(x)  y = CumSum<reverse={reverse}, exclusive={exclusive}>(m, axis) }}"
    )
    model, feeds = parse(text, axis=np.int64(axis)), {"x": normal(11, 9, 75)}
    assert [kernel.family for kernel in plan(model, Options()).kernels] == ["scan"]
    assert_same(run_guarded(model, feeds, random_scheduler(seed)), reference(model, feeds), tolerance=0)


@pytest.mark.parametrize("backend", ["native", pytest.param("c", marks=SLOW)])
def test_sweeps_among_views_and_other_layouts(backend):
    text = """g (float[1, 8, h, 12] x) => (sums, best, where, ramp) {
        c = Conv(x, w)  sums = CumSum<reverse=1>(c, last)
        flat = Flatten<axis=2>(x)  t = Transpose(flat)  best, where = TopK<axis=0>(t, k)
        shape = Shape(x)  ones = ConstantOfShape<value = float[1] {1}>(shape)  steps = CumSum(ones, last)
        ramp = Add(steps, x) }"""
    model = parse(text, w=normal(16, 8, 1, 1), last=np.int64(3), k=np.int64([5]))
    check(model, *({"x": normal(1, 8, height, 12)} for height in (1, 20)), backends=backend)


@pytest.mark.parametrize(("reverse", "exclusive"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_a_scan_of_constants_is_folded(reverse, exclusive):
    text = f"g () => (y) {{ y = CumSum<reverse={reverse}, exclusive={exclusive}>(x, axis) }}"
    model = parse(text, x=normal(3, 20, 2), axis=np.int64(1))
    assert [kernel.family for kernel in plan(model, Options()).kernels] == ["map"]
    check(model, {})


def test_sweeps_are_printed_and_described():
    text = "g (int32[4, 50] x) => (y, i) { s = CumSum(x, axis)  y, i = TopK(s, k) }"
    model = parse(text, axis=np.int64(1), k=np.int64([3]))
    printed = ir_after(["kernels"], model, Options())["kernels"]
    assert "y[i0*50 + i1] = scan_add(x1[i0*50 + p] for p < 50)[i1]" in printed
    assert "y[i0*3 + i1] = argsort(not(x1[i0*50 + p]) for p < 50)[i1]" in printed
    assert [describe(kernel).text for kernel in plan(model, Options()).kernels[:2]] == [
        "scan 4x50 over 50: i32[50,1,0] = i32[50,0,1]; scan_add",
        "sort 4x3 over 50: i64[3,1,0] = i32[50,0,1]; not",
    ]


@SLOW
def test_the_tuner_accepts_every_scan_and_leaves_sorts_alone(tmp_path):
    text = "g (float[n, 70] x) => (y, i) { s = CumSum(x, axis)  y, i = TopK(s, k) }"
    model = parse(text, axis=np.int64(0), k=np.int64([3]))
    tasks = burnish.tune(model, trials=12, threads=1, db=tmp_path / "db", scheduler="round-robin").tasks
    (scan,) = [task for task in tasks if not task.name.endswith("map")]
    assert scan.name.endswith("scan") and scan.trials and not any(trial.failure for trial in scan.trials)
    check(model, {"x": normal(50, 70)}, threads=1, db=tmp_path / "db")

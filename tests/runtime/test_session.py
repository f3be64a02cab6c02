"""Sessions: what they accept, how they fail, and how they live with threads and fork."""

import ctypes
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from models import assert_same, check, dense, encoder, normal, parse, reference, tokens
from needs import needs

import burnish
from burnish import InputError, RunError


@pytest.fixture(scope="module")
def layer():
    return burnish.compile(dense())


@pytest.fixture(scope="module")
def transformer():
    return burnish.compile(encoder(), dims={"batch": (1, 8)})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"input 'x' is missing; expected 'x' as float32\[rows, 24\]; got \[\]"),
        ({"x": normal(2, 24), "z": 1}, "no input named 'z'"),
        ({"x": np.ones((2, 24))}, r"input 'x': expected float32\[rows, 24\], got float64\[2, 24\]; convert"),
        ({"x": np.full((2, 24), "a")}, r"got <U1\[2, 24\]"),
        ({"x": normal(2, 25)}, r"input 'x': expected float32\[rows, 24\], got float32\[2, 25\]"),
        ({"x": normal(24)}, r"got float32\[24\]"),
        ({"x": None}, r"got object\[\]"),
        ({"x": [[1], [1, 2]]}, "got a list"),
        ([normal(2, 24)], "must be a dict"),
    ],
)
def test_a_wrong_input_is_described(layer, feeds, message):
    with pytest.raises(InputError, match=message):
        layer.session().run(None, feeds)


def test_a_wrong_output_name_is_described(layer):
    with pytest.raises(InputError, match="no output named 'yy'; did you mean 'y'"):
        layer.session().run(["yy"], {"x": normal(2, 24)})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (tokens(9, 4), "input 'ids'.*batch must be from 1 to 8"),
        (tokens(2, 4) | {"mask": np.ones((2, 5), np.int64)}, "input 'mask'.*length is 4 in input 'ids'"),
        (tokens(1, 65), r"length = 65, Add node 'x'.*min\(64, length\)"),
    ],
)
def test_sizes_that_do_not_fit_are_described(transformer, feeds, message):
    with pytest.raises(InputError, match=message):
        transformer.session().run(None, feeds)


def test_output_names_may_come_from_any_iterable(layer):
    assert len(layer.session().run(iter(["y", "y"]), {"x": normal(2, 24)}, None)) == 2


@pytest.mark.parametrize("view", ["Unsqueeze(x, zero)", "Expand(x, wide)", "Reshape(x, row)"])
def test_an_index_is_checked_even_where_a_view_ignores_it(view):
    text = f"g (float[4] x, int64[1] i) => (y) {{ v = {view} y = Gather(v, i) }}"
    model = parse(text, zero=np.int64([0]), wide=np.int64([3, 4]), row=np.int64([1, 4]))
    session = check(model, {"x": normal(4), "i": np.int64([-1])}).session()
    with pytest.raises(RunError, match="out of range: 7"):
        session.run(None, {"x": normal(4), "i": np.int64([7])})


def test_the_callers_rounding_mode_neither_matters_nor_changes(layer):
    libm, feeds = ctypes.CDLL("libm.so.6"), {"x": normal(500, 24)}
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    want = layer.session(1).run(None, feeds)[0].tobytes()
    assert libm.fesetround(upward) == 0
    try:
        got, mode = layer.session(3).run(None, feeds)[0].tobytes(), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert (got, mode) == (want, upward)


def test_any_memory_layout_works(layer):
    x = normal(6, 24)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    session = layer.session()
    for given in (
        x[::-2],
        np.asfortranarray(x),
        np.broadcast_to(x[0], x.shape),
        x.astype(">f4"),
        unaligned,
        x.tolist(),
    ):
        assert_same(session.run(None, {"x": given}), reference(dense(), {"x": np.array(given, np.float32, order="C")}))


def test_an_empty_batch_gives_an_empty_result(layer):
    assert layer.session().run(None, {"x": normal(0, 24)})[0].shape == (0, 40)


def test_results_are_not_overwritten_by_the_next_run(layer):
    session = layer.session()
    first = session.run(None, {"x": normal(3, 24)})
    session.run(None, {"x": normal(3, 24, seed=1)})
    assert_same(first, reference(dense(), {"x": normal(3, 24)}))


@pytest.mark.parametrize("index", [100, -101, 2**62, -(2**63)])
def test_an_index_out_of_range_is_an_error_and_the_session_goes_on(transformer, index):
    session, feeds = transformer.session(3), tokens(8, 64)
    feeds["ids"][5, 60] = index
    with pytest.raises(RunError, match=f"Gather node 'words': an index is out of range: {index} on an axis of 100"):
        session.run(None, feeds)
    assert_same(session.run(None, tokens(8, 64)), reference(encoder(), tokens(8, 64)))


@pytest.mark.parametrize("place", [0, 9, 18])
@pytest.mark.parametrize(
    ("operation", "bad", "message"), [("Div", 0, "division by zero"), ("Mod", 0, "by zero"), ("Gather", 19, ": 19 on")]
)
def test_a_bad_value_is_found_in_any_lane(operation, bad, message, place):
    session = burnish.compile(parse(f"g (int32[19] a, int32[19] b) => (y) {{ y = {operation}(a, b) }}")).session()
    feeds = {"a": np.arange(19, dtype=np.int32), "b": np.ones(19, np.int32)}
    session.run(None, feeds)
    feeds["b"][place] = bad
    with pytest.raises(RunError, match=message):
        session.run(None, feeds)


@pytest.mark.parametrize(
    ("operation", "message"), [("Div(a, b)", "division by zero"), ("Gather(a, c)", "out of range")]
)
@pytest.mark.parametrize("inputs", ["int64[2] a", "int64[2] unused"])
def test_a_bad_constant_is_an_error_too(operation, message, inputs):
    weights = {"b": np.int64([1, 0]), "c": np.int64([2])} | ({"a": np.int64([4, 5])} if "unused" in inputs else {})
    with pytest.raises(burnish.BurnishError, match=message):
        compiled = burnish.compile(parse(f"g ({inputs}) => (y) {{ y = {operation} }}", **weights))
        compiled.session().run(None, {inputs.split()[1]: np.int64([4, 5])})


def test_an_absurd_size_is_an_error():
    text = (
        "g (float[n, 0] a, float[0, n] b) => (y) { m = MatMul(a, b) s = Softmax(m) t = MatMul(s, s) y = ReduceSum(t) }"
    )
    feeds = {"a": np.empty((2**39, 0), np.float32), "b": np.empty((0, 2**39), np.float32)}
    with pytest.raises(RunError, match="cannot allocate"):
        burnish.compile(parse(text)).session().run(None, feeds)


@pytest.mark.parametrize("shared", [True, False])
def test_python_threads_can_run_at_once(transformer, shared):
    cases = [tokens(1 + n % 3, 5 + 7 * n) for n in range(6)]
    one = transformer.session(2)
    wanted = [one.run(None, feeds)[0].tobytes() for feeds in cases]

    def work(n):
        session = one if shared else transformer.session(2)
        return {session.run(None, cases[n])[0].tobytes() for _ in range(50)}

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [{want} for want in wanted]


def test_the_gil_is_released_while_kernels_run():
    """The interpreter is told never to take the GIL away, so the other thread can count only if the run gives it up."""
    model = parse("g (float[700, 700] x) => (y) { a = MatMul(x, x) y = MatMul(a, x) }")
    session, feeds, ticks, stop = burnish.compile(model).session(1), {"x": normal(700, 700)}, [], threading.Event()

    def tick():
        while not stop.wait(0.0005):
            ticks.append(None)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    (thread := threading.Thread(target=tick)).start()
    try:
        for _ in range(10):
            session.run(None, feeds)
        count = len(ticks)
    finally:
        stop.set()
        sys.setswitchinterval(interval)
    thread.join()
    assert count > 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_session_works_after_fork_even_in_the_middle_of_a_run(transformer):
    session, idle, feeds, stop = transformer.session(2), transformer.session(2), tokens(8, 64), threading.Event()
    want = session.run(None, feeds)[0].tobytes()

    def keep_running():
        while not stop.is_set():
            session.run(None, feeds)

    (thread := threading.Thread(target=keep_running)).start()
    try:
        for _ in range(8):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(60)
                    idle.close()
                    results = [each.run(None, feeds)[0].tobytes() for each in (session, transformer.session(2))]
                    os._exit(0 if results == [want, want] else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_idle_threads_sleep_and_end_with_their_session(transformer):
    before = set(os.listdir("/proc/self/task"))
    with transformer.session(4) as session:
        session.run(None, tokens(8, 64))
        workers = [Path("/proc/self/task", task) for task in set(os.listdir("/proc/self/task")) - before]
        assert len(workers) == 3
        assert eventually(lambda: all("State:\tS" in (task / "status").read_text() for task in workers))
    assert eventually(lambda: not any(task.exists() for task in workers))
    with pytest.raises(RunError, match="closed"):
        session.run(None, tokens(1, 1))


@needs("libgomp")
@pytest.mark.parametrize("team", [3, 2])
def test_sessions_can_share_the_threads_of_openmp(transformer, tmp_path, team):
    """The team may be smaller than a session asks for."""
    transformer.export_library(tmp_path / "model.so")
    np.savez(tmp_path / "inputs.npz", **tokens(8, 64))
    program = """
import ctypes, os, numpy, burnish
from burnish.runtime.session import use_openmp
model, feeds = burnish.load("model.so"), dict(numpy.load("inputs.npz"))
before, sessions = len(os.listdir("/proc/self/task")), [model.session(3) for _ in range(4)]
for session in sessions:
    use_openmp(session, ctypes.CDLL("libgomp.so.1"))
results = {session.run(None, feeds)[0].tobytes() for session in [model.session(1), *sessions * 3]}
print(len(results), len(os.listdir("/proc/self/task")) - before + 1)"""
    environment = os.environ | {"OMP_THREAD_LIMIT": str(team)}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["1", str(team)]


def test_the_default_thread_count_follows_affinity_unless_compiled_in(layer, tmp_path):
    layer.export_library(tmp_path / "free.so")
    burnish.compile(dense(), threads=3).export_library(tmp_path / "three.so")
    program = """
import os, burnish
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(*(burnish.load(name).session().threads for name in ("free.so", "three.so")))"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split() == ["1", "3"]

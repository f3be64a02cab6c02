"""A run that would never end can be cancelled, and late outputs are safe to use from C and from several threads."""

import os
import signal
import subprocess
import threading
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import onnxruntime, parse
from paths import C_PROGRAMS, ROOT

import burnish

COUNT = """g (int64 limit) => (y) <int64 one = {1}> {
    y = Loop("", "") <body = b (int64 t, bool go) => (bool on, int64 seen) {
        seen = Identity(t)  next = Add(t, one)  done = Equal(next, limit)  on = Not(done) }> }"""
ENDLESS = {"limit": np.array(-1)}
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror"]


@pytest.fixture(scope="module")
def compiled():
    return burnish.compile(parse(COUNT), name="count")


def assert_usable(session):
    assert session.run(None, {"limit": np.array(4)})[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [burnish.RunOptions, onnxruntime.RunOptions])
def test_terminate_ends_a_run_and_those_that_wait_for_it(compiled, kind):
    session, options = compiled.session(), kind()
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(session.run, None, ENDLESS, options) for _ in range(2)]
        threading.Timer(0.1, setattr, (options, "terminate", True)).start()
        assert all(isinstance(run.exception(120), burnish.RunError) for run in runs)
    with pytest.raises(burnish.RunError, match="terminate"):
        session.run(None, {"limit": np.array(1)}, options)
    assert_usable(session)


def test_ctrl_c_ends_a_run(compiled):
    session = compiled.session()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        session.run(None, ENDLESS)
    assert_usable(session)


def test_threads_get_their_own_late_outputs(compiled):
    session = compiled.session()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: session.run(None, {"limit": np.array(n)})[0], range(1, 400))
        assert all(y.tolist() == list(range(n)) for n, y in enumerate(results, 1))


def test_from_c(compiled, tmp_path):
    compiled.export_library(tmp_path / "count.so")
    subprocess.run(["cc", *STRICT, C_PROGRAMS / "late.c", "-I.", "./count.so", "-o", "late"], cwd=tmp_path, check=True)
    assert subprocess.check_output(["./late"], cwd=tmp_path, text=True).splitlines() == [
        "shape: -1",
        "own: 0 2",
        "too small: 1 output 'y': expected int64[?], got int64[3]; dimension 0 must be 4",
        "endless: 1 3 the run was cancelled",
        "supplied: 0 5000 4999",
    ]


def test_the_speech_example_writes_a_wav_file(tmp_path):
    voice = """g (int64[1, n] ids, int64[1] lengths, float[3] scales) => (y) <float zero = {0}, float step = {1}> {
        total = ReduceSum<keepdims=0>(ids)  end = Cast<to=1>(total)  times = Range(zero, end, step)  y = Sin(times) }"""
    burnish.compile(parse(voice)).export_library(tmp_path / "model.so")
    subprocess.run(["cc", *STRICT, ROOT / "examples/speak.c", "-I.", "./model.so"], cwd=tmp_path, check=True)
    subprocess.run(["./a.out", "out.wav", "8000"], input="30 40\n7\n", text=True, cwd=tmp_path, check=True)
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert file.getparams()[:4] == (1, 2, 8000, 77)
        np.testing.assert_allclose(np.frombuffer(file.readframes(77), "<i2"), np.sin(np.arange(77)) * 32767, atol=1)

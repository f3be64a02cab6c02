"""The session that leaves compiling to another process."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import assert_same, normal, parse, reference

import burnish
from burnish.compiler import pipeline
from burnish.inference.deferred import CompilationNeeded, DeferredSession

ADD = "g (float[N, 8] x) => (float[N, 8] y) { y = Add(x, w) }"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE_DIR", str(tmp_path / "cache"))


def job_of(call, *arguments):
    with pytest.raises(CompilationNeeded) as caught:
        call(*arguments)
    return pickle.loads(pickle.dumps(caught.value.job))


def test_another_process_fills_the_cache_although_the_file_is_gone(tmp_path):
    onnx.save(model := parse(ADD, w=normal(8)), path := tmp_path / "model.onnx")
    program = """if True:
        import pickle, sys
        from burnish.inference.deferred import CompilationNeeded, DeferredSession
        try:
            DeferredSession(sys.argv[1])
        except CompilationNeeded as needed:
            assert not {"onnx", "llvmlite", "burnish.compiler.pipeline"} & sys.modules.keys()
            pickle.dump(needed.job, sys.stdout.buffer)
    """
    job = pickle.loads(subprocess.check_output([sys.executable, "-c", program, path]))
    path.unlink()
    job.run()
    session, feed = DeferredSession(model.SerializeToString()), {"x": normal(3, 8)}
    assert_same(session.run(None, feed), reference(model, feed))
    assert (session.engine, session.fallback_reason) == ("burnish", None)


def test_one_job_compiles_all_that_a_run_needs():
    model = parse("g (float[] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    job_of(DeferredSession, model.SerializeToString()).run()
    session = DeferredSession(model.SerializeToString())
    for axis in (0, 1):
        feed = {"x": normal(2, 3), "axes": np.array([axis])}
        job_of(session.run, None, feed).run()
        assert_same(session.run(None, feed), reference(model, feed))


def test_a_refusal_is_raised_by_the_job_and_then_from_the_cache(monkeypatch):
    model = parse("g (float[2] x) => (float[2] y) { y = com.example.Unknown(x) }")
    model.opset_import.add(domain="com.example", version=1)
    with pytest.raises(burnish.ModelError, match="Unknown") as first:
        job_of(DeferredSession, model.SerializeToString()).run()
    monkeypatch.delattr(pipeline, "compile_model")
    for kind in (DeferredSession, burnish.InferenceSession):
        with pytest.raises(burnish.ModelError) as again:
            kind(model.SerializeToString())
        assert (again.type, str(again.value)) == (first.type, str(first.value))


def test_says_when_the_cache_cannot_carry_the_library(monkeypatch):
    data = parse(ADD, w=normal(8)).SerializeToString()
    monkeypatch.setenv("BURNISH_CACHE_SIZE", "2K")
    with pytest.raises(burnish.BuildError, match="did not keep"):
        job_of(DeferredSession, data).run()
    monkeypatch.setenv("BURNISH_CACHE_DIR", "NONE")
    with pytest.raises(burnish.OptionError, match="BURNISH_CACHE_DIR"):
        DeferredSession(data)

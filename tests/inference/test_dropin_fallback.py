"""`install` with fallback on: which engine serves, and when. Here jobs run in this process, once a test lets them."""

import ctypes
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from dropin import ORIGINAL, finish_compiling, refused_model, status
from models import assert_same, dense, normal, parse

import burnish
from burnish.inference.deferred import DeferredSession
from burnish.inference.dropin import background, switch

pytestmark = pytest.mark.filterwarnings("error")

MODEL = dense().SerializeToString()
FEED = {"x": normal(3, 24)}
WANT = ORIGINAL(MODEL).run(None, FEED)


class Compiler:
    """Stands in for the worker process."""

    def __init__(self):
        self.jobs, self._allowed = [], threading.Event()

    def __call__(self, job):
        self._allowed.wait()
        self.jobs.append(job.key)
        return background.do_job(job)

    def finish(self):
        self._allowed.set()
        finish_compiling()
        self._allowed.clear()


@pytest.fixture(autouse=True)
def compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("BURNISH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(background, "_run_in_worker", compiler := Compiler())
    monkeypatch.setattr(background.QUEUE, "_failures", {})
    burnish.install()
    yield compiler
    compiler.finish()
    burnish.uninstall()


@pytest.fixture
def served(monkeypatch):
    """The engine of every run, as seen from within the engines themselves."""
    engines = []

    def recording(method, engine):
        def call(*arguments):
            outputs = method(*arguments)
            engines.append(engine)
            return outputs

        return call

    monkeypatch.setattr(ORIGINAL, "run", recording(ORIGINAL.run, "onnxruntime"))
    monkeypatch.setattr(DeferredSession, "_run_model", recording(DeferredSession._run_model, "burnish"))
    return engines


def test_onnxruntime_serves_until_the_compilation_is_done_and_is_then_freed(compiler, served):
    session = onnxruntime.InferenceSession(MODEL)
    described = session.get_inputs(), session.get_outputs(), session.get_modelmeta()
    native = weakref.ref(session._sess.onnxruntime().session._sess)
    binding = onnxruntime.IOBinding(session)
    binding.bind_ortvalue_input("x", burnish.OrtValue.ortvalue_from_numpy(FEED["x"]))
    binding.bind_output("y")
    for engine, reason in [("onnxruntime", switch.COMPILING_REASON), ("burnish", None)]:
        assert (session.engine, session.fallback_reason) == (engine, reason)
        assert_same(session.run(iter(["y"]), FEED), WANT)
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), WANT)
        results, done = [], threading.Event()
        session.run_async(
            None, FEED, lambda outputs, data, _: (data[0].extend(outputs), data[1].set()), (results, done)
        )
        done.wait()
        assert_same(results, WANT)
        assert served == [engine] * 3
        served.clear()
        compiler.finish()
    assert native() is None

    warm = onnxruntime.InferenceSession(MODEL)
    assert warm.engine == "burnish" and warm._sess._onnxruntime is None and len(compiler.jobs) == 1
    assert (warm.get_inputs(), warm.get_outputs(), warm.get_modelmeta()) == described
    assert len(warm.get_input_memory_infos()) == 1  # Only onnxruntime has this.


def test_bfloat16_passes_through_values_and_bindings_on_both_engines(compiler):
    body = "f = Cast<to=1>(x)  z = Mul(f, s)  y = Cast<to=16>(z)"
    model = parse(f"g (bfloat16[n] x, float[1] s) => (bfloat16[n] y, float[n] z) {{ {body} }}").SerializeToString()
    bits, scale, bfloat16 = np.uint16([0x3F80, 0xC040]), np.float32([2]), onnx.TensorProto.BFLOAT16

    def outcomes(session):
        values = onnxruntime.OrtValue
        feed = {"x": values.ortvalue_from_numpy_with_onnx_type(bits, bfloat16), "s": values.ortvalue_from_numpy(scale)}
        results = session.run_with_ort_values(None, feed)
        binding, memory = session.io_binding(), np.zeros_like(bits)
        binding.bind_ortvalue_input("x", feed["x"])
        binding.bind_cpu_input("s", scale)
        binding.bind_output("y")
        for _ in range(2):  # The second run fills the value that the first has made.
            session.run_with_iobinding(binding)
        results += binding.get_outputs()
        binding.bind_input("x", "cpu", 0, bfloat16, [2], bits.ctypes.data)
        binding.bind_output("y", "cpu", 0, bfloat16, [2], memory.ctypes.data)
        session.run_with_iobinding(binding)
        seen = [(type(y), y.data_type(), ctypes.string_at(y.data_ptr(), y.tensor_size_in_bytes())) for y in results]
        return seen, memory.tolist()

    session, want = onnxruntime.InferenceSession(model), outcomes(ORIGINAL(model))
    for engine in ("onnxruntime", "burnish"):
        assert outcomes(session) == want and session.engine == engine
        compiler.finish()


def test_a_sequence_can_be_bound_to_a_model_that_stays_on_onnxruntime(compiler):
    making = parse("g (float[n] x) => (seq(float[n]) s) { s = SequenceConstruct(x, x) }").SerializeToString()
    counting = parse("g (seq(float[n]) s) => (int64 n) { n = SequenceLength(s) }").SerializeToString()
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(normal(3))}
    with pytest.warns(UserWarning, match="only tensors"):
        session = onnxruntime.InferenceSession(counting)
        compiler.finish()
    for make in (ORIGINAL, onnxruntime.InferenceSession):
        binding = session.io_binding()
        binding.bind_ortvalue_input("s", make(making).run_with_ort_values(None, feed)[0])
        binding.bind_output("n")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu() == [2]


@pytest.mark.parametrize("feed", [{}, {"x": normal(3, 5)}], ids=["missing", "unsuited"])
def test_a_binding_fails_with_onnxruntimes_error_on_both_engines(compiler, feed):
    session = onnxruntime.InferenceSession(MODEL)
    for each in (ORIGINAL(MODEL), session, session):
        binding = each.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        with pytest.raises(RuntimeError, match="Error in execution"):
            each.run_with_iobinding(binding)
        if each is session:
            compiler.finish()
    assert session.engine == "burnish"


def test_threads_run_on_through_the_switch(compiler, served):
    session = onnxruntime.InferenceSession(MODEL)

    def run_until_switched(_):
        for _ in iter(lambda: session.engine, "burnish"):
            assert_same(session.run(None, FEED), WANT)
            threading.Event().wait(0.002)  # leaves the GIL to the compiler
        assert_same(session.run(None, FEED), WANT)

    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(run_until_switched, range(3))
        compiler.finish()
        list(runs)
    assert served.count("burnish") >= 3


def test_sessions_share_one_job_and_few_jobs_outlive_their_sessions(compiler):
    sessions = [onnxruntime.InferenceSession(MODEL) for _ in range(3)]
    for seed in range(1, 10):
        onnxruntime.InferenceSession(dense(seed).SerializeToString())
    compiler.finish()
    assert [session.engine for session in sessions] == ["burnish"] * 3
    assert len(set(compiler.jobs)) == len(compiler.jobs) == 2 + background.MOST_ORPHANS


def test_a_refused_model_stays_on_onnxruntime_with_one_warning(compiler):
    for _ in ("the job finds the refusal", "it is known already"):
        with pytest.warns(UserWarning, match="stays on onnxruntime: burnish refuses .*StringConcat") as caught:
            session = onnxruntime.InferenceSession(refused_model().SerializeToString())
            for _ in range(2):
                assert session.run(None, {"x": np.array(["ab"], object)})[0].tolist() == ["abab"]
                compiler.finish()
        assert len(caught) == 1 and session.engine == "onnxruntime" and "StringConcat" in session.fallback_reason
    assert len(compiler.jobs) == 1


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("BURNISH_CACHE_DIR", "NONE", "disk cache"),
        ("BURNISH_CACHE_DIR", f"{os.devnull}/folder", "Not a directory"),
        ("BURNISH_CACHE_SIZE", "1K", "did not keep"),
        ("BURNISH_CACHE_SIZE", "much", "not a size"),
        ("CC", "false", "C compiler failed"),
    ],
)
def test_a_machine_that_cannot_compile_stays_on_onnxruntime(compiler, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    with pytest.warns(UserWarning, match=reason) as caught:
        session = onnxruntime.InferenceSession(MODEL)
        compiler.finish()
    assert len(caught) == 1 and session.engine == "onnxruntime" and reason in session.fallback_reason
    assert_same(session.run(None, FEED), WANT)


def test_a_library_that_keeps_vanishing_is_not_compiled_for_ever(compiler, monkeypatch):
    monkeypatch.setattr(background, "do_job", lambda job: None)
    with pytest.warns(UserWarning, match="not in the disk cache"):
        session = onnxruntime.InferenceSession(MODEL)
        compiler.finish()
    assert session.engine == "onnxruntime" and len(compiler.jobs) == 1


def test_mistakes_give_onnxruntimes_own_errors_and_no_warning(compiler):
    for model, kind in [("missing.onnx", status.NoSuchFile), (b"junk", status.InvalidProtobuf), (dense(), TypeError)]:
        with pytest.raises(kind) as caught:
            onnxruntime.InferenceSession(model)
        assert caught.type is kind
    session = onnxruntime.InferenceSession(MODEL)
    compiler.finish()
    cancelled = onnxruntime.RunOptions()
    cancelled.terminate = True
    with pytest.raises(status.Fail, match="terminate"):
        session.run(None, FEED, cancelled)
    assert session._sess._onnxruntime is None  # A cancelled run is not tried again.
    for feed, kind in [({}, ValueError), ({"x": normal(3, 5)}, status.InvalidArgument)]:
        with pytest.raises(kind) as caught:
            session.run(None, feed)
        assert caught.type is kind
    assert session.engine == "burnish" and len(compiler.jobs) == 1


def _fail(*_):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize("fate", ["kept", "deleted", "overwritten", "left behind"])
def test_a_run_that_burnish_fails_is_served_by_onnxruntime(compiler, monkeypatch, tmp_path, fate):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    if fate == "deleted":
        os.remove("model.onnx")
    elif fate == "overwritten":
        onnx.save(dense(seed=1), "other.onnx")
        shutil.copyfile("other.onnx", "model.onnx")
    elif fate == "left behind":
        monkeypatch.chdir("/")
    compiler.finish()
    assert session.engine == "burnish" and session._model_path == "model.onnx"
    assert_same(session.run(None, FEED), WANT)
    monkeypatch.setattr(DeferredSession, "_run_model", _fail)
    with pytest.warns(UserWarning, match="failed on a run: ZeroDivisionError: a bug") as caught:
        for _ in range(2):
            assert_same(session.run(None, FEED), WANT)
    assert len(caught) == 1 and caught[0].filename == __file__ and session.engine == "onnxruntime"


def test_onnxruntime_serves_while_a_variant_is_compiled(compiler, served):
    model = dense()
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [40]))
    overriding = FEED | {"b": normal(40, seed=1)}  # It needs a library in which `b` is an input.
    want = ORIGINAL(model.SerializeToString()).run(None, overriding)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    compiler.finish()
    served.clear()
    assert_same(session.run(None, FEED), WANT)
    for engine in ("onnxruntime", "burnish"):
        assert_same(session.run(None, overriding), want)
        assert session.engine == engine
        compiler.finish()
    assert served == ["burnish", "onnxruntime", "burnish"]


def test_options_that_only_onnxruntime_can_follow(compiler, tmp_path):
    onnxruntime.InferenceSession(MODEL)
    compiler.finish()
    options, bias = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(normal(40, seed=1))
    options.add_initializer("b", bias)
    with pytest.warns(UserWarning, match="add_initializer"):
        session = onnxruntime.InferenceSession(MODEL, options)
    assert_same(session.run(None, FEED), ORIGINAL(MODEL, options).run(None, FEED))
    assert session.engine == "onnxruntime" and not np.allclose(session.run(None, FEED), WANT)

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(MODEL, options)
    session.run(None, FEED)
    with open(session.end_profiling()) as profile:
        assert "FusedGemm" in profile.read() and "profile" in session.fallback_reason


def test_a_model_that_can_be_read_only_once_is_left_to_onnxruntime():
    def outcome(make):
        reading, writing = os.pipe()
        os.write(writing, MODEL)
        os.close(writing)
        with open(reading):
            return make(f"/dev/fd/{reading}").run(None, FEED)

    assert_same(outcome(onnxruntime.InferenceSession), outcome(ORIGINAL))


def test_a_session_that_only_writes_the_optimised_model_is_not_compiled(compiler, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = onnxruntime.InferenceSession(MODEL, options)
    compiler.finish()
    assert (tmp_path / "optimised.onnx").exists() and not compiler.jobs
    assert_same(session.run(None, FEED), WANT)
    compiler.finish()
    assert session.engine == "burnish"


def test_a_plain_session_never_falls_back():
    with pytest.raises(burnish.ModelError, match="StringConcat"):
        burnish.InferenceSession(refused_model())
    assert burnish.InferenceSession(MODEL).engine == "burnish"

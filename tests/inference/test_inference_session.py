"""InferenceSession, compared with onnxruntime's."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import assert_same, normal, onnxruntime, parse, reference
from onnx import helper

import burnish
from burnish.compiler import pipeline
from burnish.errors import UnderspecifiedError, UnsuitedShapesError
from burnish.inference import pool, variants

RESHAPE = "g (float[N, 6] x, int64[2] s) => (float[?, ?] y) { r = Relu(x)\n y = Reshape(r, s) }"
SUM = "g (float[N, 3, 2] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }"  # a variant for each axis
SCALE = "g (float[N, 300] x, float[300] w) => (float[N, 300] y) { y = Mul(x, w) }"


@pytest.fixture
def compiled(monkeypatch):
    """The options of each compilation that succeeds. The disk cache is off, so none is hidden."""
    monkeypatch.setenv("BURNISH_CACHE_DIR", "NONE")
    calls, compile_model = [], pipeline.compile_model

    def counted(model, options, sources):
        bundle = compile_model(model, options, sources)
        calls.append(options)
        return bundle

    monkeypatch.setattr(pipeline, "compile_model", counted)
    return calls


@pytest.fixture
def attempts(monkeypatch):
    """The options of each compilation, whether or not it succeeds."""
    monkeypatch.setenv("BURNISH_CACHE_DIR", "NONE")
    calls, compile_model = [], pipeline.compile_model
    monkeypatch.setattr(pipeline, "compile_model", lambda *given: calls.append(given[1]) or compile_model(*given))
    return calls


def open_session(model, *arguments, **keywords):
    return burnish.InferenceSession(model.SerializeToString(), *arguments, **keywords)


def agree(session, model, **feed):
    assert_same(session.run(None, feed), reference(model, feed))


def check_sum(session, axis, seed=0):
    x = normal(2, 3, 2, seed=seed)
    assert_same(session.run(None, {"x": x, "axes": [axis]}), [x.sum(axis, keepdims=True)])


def described_model():
    model = parse(
        """g (float[batch, ?, 3] x, int64[2] k, float[3] w, bool flag)
            => (float[batch, ?, 3] y, double[] z, int64[pair] n, bool other) {
            y = Add(x, w)
            z = Cast<to = 11>(y)
            n = Neg(k)
            other = Not(flag)
        }""",
        w=normal(3),
    )
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "maker", "org.example", "A.", "B."
    helper.set_model_props(model, {"labels": "cat,dog"})
    return model


def everyday_use(ort, path, batch):
    """A program written for onnxruntime, and all that it sees."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if batch:
        options.add_free_dimension_override_by_name("batch", batch)
        options.add_free_dimension_override_by_name("absent", 5)
    session = ort.InferenceSession(path, sess_options=options, providers=["CPUExecutionProvider"])
    lists = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    meta = session.get_modelmeta()
    fields = ("producer_name", "graph_name", "graph_description", "domain", "description", "version")
    facts = (
        [[(argument.name, argument.type, argument.shape) for argument in arguments] for arguments in lists],
        [getattr(meta, field) for field in (*fields, "custom_metadata_map")],
        session.get_providers(),
        session.get_session_options().intra_op_num_threads,
        "CPUExecutionProvider" in ort.get_available_providers(),
    )
    feed = {"x": normal(2, 4, 3), "k": [4, 5], "flag": np.array(True)}
    results = session.run(output_names=["n", "y"], input_feed=feed, run_options=ort.RunOptions())
    return facts, results + session.run(None, feed) + session.run([], feed)


@pytest.mark.parametrize("batch", [None, 2])
def test_changing_the_import_changes_nothing(tmp_path, batch):
    model = described_model()
    if batch:
        model.model_version = 7
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    (facts, results), (their_facts, their_results) = (everyday_use(ort, path, batch) for ort in (burnish, onnxruntime))
    assert facts == their_facts
    assert_same(results, their_results)


def test_setup_lines_match():
    def use(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = -1
        session = ort.InferenceSession(model.SerializeToString(), options, disabled_optimizers=["ConstantFolding"])
        return (
            ort.set_default_logger_severity(2),
            ort.disable_telemetry_events(),
            ort.get_device(),
            options.optimized_model_filepath,
            session.disable_fallback(),
            session.set_providers(["CPUExecutionProvider"], provider_options=[{}]),
            session.get_provider_options(),
            session.get_session_options().intra_op_num_threads,
            session.run(None, {"x": [-1.0, 2.0]})[0].tolist(),
        )

    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    with warnings.catch_warnings(action="error"):
        assert use(burnish) == use(onnxruntime)


def test_warns_that_no_optimised_model_is_written(tmp_path):
    options = burnish.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    with pytest.warns(UserWarning, match="does not write .*optimised.onnx"):
        open_session(parse(RESHAPE), options)


def test_a_scalar_input_takes_any_array(compiled):
    session = open_session(model := parse("g (float[2, 3] x, float gain) => (float[2, 3] y) { y = Mul(x, gain) }"))
    for gain in (normal(1), normal(1, 1, seed=1), [2.0]):
        agree(session, model, x=normal(2, 3), gain=gain)
    assert len(compiled) == 1
    agree(session, model, x=normal(2, 3), gain=normal(3))


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums_match(name):
    ours, theirs = ({k: int(v) for k, v in getattr(ort, name).__members__.items()} for ort in (burnish, onnxruntime))
    assert ours == theirs


def test_options_reach_the_compiler(compiled):
    options = burnish.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_free_dimension_override_by_name("N", 2)
    session = open_session(parse(SUM), options)
    options.add_free_dimension_override_by_name("N", 4)  # too late for that session
    with pytest.raises(burnish.InputError, match=r"input 'x': expected float32\[2, 3, 2\], got float32\[4, 3, 2\]"):
        session.run(None, {"x": normal(4, 3, 2), "axes": [0]})
    check_sum(session, 0)
    assert [(call.threads, call.dims) for call in compiled] == [(3, {"N": 2})]


def test_providers():
    model = parse(RESHAPE)
    with warnings.catch_warnings(action="error"):
        open_session(model, providers=[("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"])
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        assert open_session(model, providers=["CUDAExecutionProvider"]).get_providers() == ["CPUExecutionProvider"]
    session = open_session(model)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session.set_providers(["CUDAExecutionProvider"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"providers": 1}, "must be a list"),
        ({"sess_options": ["CPUExecutionProvider"]}, "pass a SessionOptions"),
        ({"sess_options": burnish.SessionOptions(intra_op_num_threads=1.5)}, "threads must be"),
    ],
)
def test_wrong_options(keywords, message):
    with pytest.raises(burnish.OptionError, match=message):
        open_session(parse(RESHAPE), **keywords)


def test_one_library_serves_every_size(compiled):
    session = open_session(model := parse(SCALE, w=normal(300)))
    assert len(compiled) == 1
    for rows in (1, 5, 0):
        agree(session, model, x=normal(rows, 300))
    assert len(compiled) == 1


def test_compiles_once_for_each_axis_but_not_for_each_size(compiled):
    model = parse("""g (float[N, 6] x, int64[2] s, int64[1] axes, float gain) => (float[] y) {
        r = Reshape(x, s)
        t = ReduceSum(r, axes)
        y = Mul(t, gain)
    }""")
    session, axes = open_session(model), np.zeros(1, np.int64)
    for run, (rows, axis) in enumerate([(3, 0), (2, 0), (3, 1), (3, 0), (2, 1)]):
        axes[:] = axis  # in place: the session must not have kept this array
        agree(session, model, x=normal(run + 1, 6), s=np.array([rows, -1]), axes=axes, gain=np.array(run, np.float32))
    assert [set(call.values) for call in compiled] == [{"axes"}] * 2


def test_a_list_of_sizes_of_free_length_compiles_once_for_each_length(compiled):
    session = open_session(model := parse(RESHAPE.replace("int64[2]", "int64[?]").replace("float[?, ?]", "float[]")))
    for rows, sizes in [(2, [3, -1]), (5, [-1, 2]), (4, [2, 2, -1]), (3, [3, 1, 6])]:
        agree(session, model, x=normal(rows, 6), s=np.array(sizes))
    assert len(compiled) == 2


def test_compiles_for_each_rank_when_the_rank_is_unknown(compiled):
    session = open_session(model := parse("g (float[] x) => (float[] y) { y = Transpose(x) }"))
    for shape in [(2, 3), (2, 3, 4), (5, 1)]:
        agree(session, model, x=normal(*shape))
    assert len(compiled) == 2


def test_one_more_library_serves_every_feed_that_gives_a_name_two_sizes(compiled):
    model = parse("""g (float[batch, sequence, 8] q, float[batch, sequence, 8] k) => (float[batch, sequence, 8] y) {
        t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, k)
    }""")
    session = open_session(model)
    for batch, queries, keys in [(2, 3, 3), (2, 3, 5), (1, 1, 7), (3, 6, 1), (1, 4, 4)]:
        agree(session, model, q=normal(batch, queries, 8), k=normal(batch, keys, 8, seed=1))
    assert len(compiled) == 2
    with pytest.raises(burnish.InputError, match=r"q\[0\] = 2, .*k\[0\] = 3, .*MatMul"):
        session.run(None, {"q": normal(2, 3, 8), "k": normal(3, 3, 8)})


def test_a_name_may_have_two_sizes_in_one_input_and_an_override_still_holds():
    options = burnish.SessionOptions()
    options.add_free_dimension_override_by_name("B", 2)
    session = open_session(model := parse("g (float[B, N, N] x) => (float[] y) { y = Transpose(x) }"), options)
    agree(session, model, x=normal(2, 3, 4))
    with pytest.raises(burnish.InputError, match=r"expected float32\[2, N, N\]"):
        session.run(None, {"x": normal(3, 3, 4)})


@pytest.mark.parametrize(
    "change",
    [{"k": [1.5, -2.5]}, {"k": [np.array(3.0), 4]}, {"flag": [0, 2]}, {"w": None}, {"spare": None}, {"other": None}],
)
def test_takes_the_odd_feeds_that_onnxruntime_does(change):
    text = """g (int64[2] k, bool[2] flag, int64[2] w, float[3] spare) => (int64[2] y) { y = Where(flag, k, w) }"""
    model = parse(text, w=np.array([7, 8]))
    agree(open_session(model), model, **{"k": [1, 2], "flag": [True, False], "spare": normal(3)} | change)


def test_keeps_only_the_recent_variants(compiled, monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 2)
    session = open_session(parse(SUM))
    with pytest.warns(UserWarning, match="compiles it again") as caught:
        for axis in (0, 1, 0, 2, 0, 1):
            check_sum(session, axis)
    assert [call.values["axes"][0] for call in compiled] == [0, 1, 2, 1]
    assert [warning.filename for warning in caught] == [__file__]


def test_does_not_compile_for_the_contents_of_data(compiled):
    text = "g (int64[%s] data, float[2, 3] x) => (float[] y) { low = ReduceMin(data)\n y = ReduceSum(x, low) }"
    with pytest.raises(burnish.ModelError, match=r"input 'data'.* 1000 elements"):
        open_session(parse(text % 1000))
    with warnings.catch_warnings(action="error"):
        session = open_session(parse(text % "N"))
    with pytest.raises(burnish.ModelError, match=r"input 'data'.* 1000 elements"):
        session.run(None, {"data": np.arange(1000), "x": normal(2, 3)})
    assert not compiled


def test_warns_at_once_of_data_that_may_outgrow_the_limit():
    text = """g (int64[1, N] mask, float[2, 3] x) => (float[] y) {
        n = ReduceSum<keepdims = 0>(mask, axes)  y = ReduceSum(x, n)
    }"""
    with pytest.warns(UserWarning, match="input 'mask'.* over 256 elements") as caught:
        open_session(parse(text, axes=np.array([1])))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_free_dimension_of_one_broadcasts(compiled):
    session = open_session(model := parse("g (float[N, 3] a, float[M, 3] b) => (float[] y) { y = Sub(a, b) }"))
    for n, m in [(4, 1), (1, 4), (4, 1), (5, 5), (6, 6)]:
        agree(session, model, a=normal(n, 3), b=normal(m, 3, seed=1))
    assert len(compiled) == 1
    with pytest.raises(burnish.InputError, match=r"N = 4, M = 2.*Sub"):
        session.run(None, {"a": normal(4, 3), "b": normal(2, 3)})


def test_a_computed_size_of_zero_in_a_reshape_fixes_only_its_own_shapes(compiled, monkeypatch):
    """A size of 0 copies the input's, which the general library does not expect of a free dimension."""
    text = """g (float[N, M] a, float[K] b) => (float[] y) {
        k = Shape(b)  s = Concat<axis = 0>(k, rest)  y = Reshape(a, s)
    }"""
    session = open_session(model := parse(text, rest=np.array([-1])))
    agree(session, model, a=normal(4, 3), b=normal(0))
    runs, run = [], burnish.Session.run
    monkeypatch.setattr(burnish.Session, "run", lambda *arguments: runs.append(1) or run(*arguments))
    for size in (2, 0, 6):
        agree(session, model, a=normal(4, 3), b=normal(size))
    assert [call.shapes for call in compiled] == [{}, {"a": (4, 3), "b": (0,)}]
    assert len(runs) == 3  # Each went straight to its library.


def test_a_test_for_one_compiles_once_for_each_outcome(attempts):
    text = """g (float[B, N] x) => (float[] y) {
        batch = Shape<end = 1>(x)
        single = Equal(batch, one)
        y = If<then_branch = a () => (float[] p) { p = Squeeze(x, zero) },
               else_branch = b () => (float[] q) { q = Identity(x) }>(single)
    }"""
    session = open_session(model := parse(text, one=np.array([1]), zero=np.array([0])))
    for shape in [(1, 2), (2, 2), (1, 3), (4, 5), (1, 6)]:
        agree(session, model, x=normal(*shape))
    assert len(attempts) == 3  # the first is refused


def test_remembers_that_fixing_the_ones_was_not_enough(attempts):
    def twice_as_needs_sizes(node, a, x):
        if not isinstance(x.shape[0], int):
            raise UnderspecifiedError("it needs fixed sizes")
        return node.compute(x.shape, lambda i: x[i] * 2)

    model = parse("g (float[B] a, float[N] x) => (float[] y) { y = com.example.Twice(a, x) }")
    model.opset_import.add(domain="com.example", version=1)
    session = open_session(model, custom_ops={"com.example.Twice": twice_as_needs_sizes})
    for length in (2, 3, 2):
        assert_same(session.run(None, {"a": normal(1), "x": normal(length)}), [normal(length) * 2])
    assert [(call.dims.get("B"), call.shapes.get("x")) for call in attempts[1:]] == [
        (1, None),
        (None, (2,)),
        (None, (3,)),
    ]


def test_a_computed_size_of_one_broadcasts(attempts):
    text = "g (float[N] a, float[M] b) => (float[] y) { rest = Slice(b, one, end)\n y = Sub(a, rest) }"
    session = open_session(model := parse(text, one=np.array([1]), end=np.array([2**62])))
    for n, m in [(4, 2), (4, 5), (4, 2), (6, 7)]:
        agree(session, model, a=normal(n), b=normal(m, seed=1))
    assert len(attempts) == 1


def test_only_an_operators_check_raises_the_error_that_is_retried():
    model = parse("g (float[N, 3] a, float[M, 3] b) => (float[] y) { y = Sub(a, b) }")
    session = burnish.compile(model).session()
    for shape, kind in [((2, 3), UnsuitedShapesError), ((4, 2), burnish.InputError)]:
        with pytest.raises(burnish.InputError) as caught:
            session.run(None, {"a": normal(4, 3), "b": normal(*shape)})
        assert caught.type is kind


def test_an_initializer_can_be_overridden_without_compiling_for_each_value(compiled):
    session = open_session(model := parse(SCALE, w=normal(300)))
    for feed in ({"w": normal(300, seed=1)}, {}, {"w": normal(300, seed=2)}):
        agree(session, model, x=normal(2, 300), **feed)
    assert len(compiled) == 2


def test_an_overridden_initializer_can_decide_a_shape():
    session = open_session(model := parse(RESHAPE, s=np.array([-1, 2])))
    for feed in ({}, {"s": np.array([-1, 3])}, {}):
        agree(session, model, x=normal(2, 6), **feed)


def test_old_models_have_no_overridable_initializers():
    model = parse(SCALE, opset=8, w=normal(300))
    model.ir_version = 3
    session = open_session(model)
    assert not session.get_overridable_initializers()
    with pytest.raises(burnish.InputError, match="no input named 'w'"):
        session.run(None, {"x": normal(1, 300), "w": normal(300)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s": None}, "input 's' is missing"),
        ({"t": [1]}, "no input named 't'"),
        ({"s": np.array([3, 4], np.int32)}, r"input 's': expected int64\[2\], got int32\[2\]"),
        ({"s": [3, 2, 2]}, r"input 's': expected int64\[2\], got int64\[3\]"),
        ({"a": normal(12)}, r"input 'a': expected float32\[N, 6\], got float32\[12\]"),
    ],
)
def test_wrong_inputs_are_refused_before_compiling(compiled, change, message):
    model = parse("g (float[N, 6] a, int64[2] s) => (float[] y) { y = ReduceSum(a, s) }")
    feed = {"a": normal(2, 6), "s": [0, 1]} | change
    with pytest.raises(burnish.InputError, match=message):
        open_session(model).run(None, {name: value for name, value in feed.items() if value is not None})
    assert not compiled


@pytest.mark.parametrize(
    ("text", "bad", "good"), [(RESHAPE, [5, 5], [4, 3]), (RESHAPE.replace("Reshape", "ReduceSum"), [0, 5], [0, 1])]
)
def test_a_bad_value_spoils_nothing_and_compiles_nothing(compiled, text, bad, good):
    session = open_session(model := parse(text))
    with pytest.raises(burnish.BurnishError, match="node 'y'"):
        session.run(None, {"x": normal(2, 6), "s": bad})
    agree(session, model, x=normal(2, 6), s=np.array(good))
    assert len(compiled) == 1


def test_outlives_its_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(parse(SUM).SerializeToString())
    session = burnish.InferenceSession(str(path))
    path.unlink()
    check_sum(session, -1)


def test_threads_share_compilations(compiled):
    session = open_session(parse(SUM))
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda number: check_sum(session, number % 2, seed=number), range(60)))
    assert len(compiled) == 2


def test_works_in_a_child_forked_while_another_thread_compiles(compiled, monkeypatch):
    session = open_session(parse(SUM))
    started, compile_model = threading.Event(), pipeline.compile_model
    check_sum(session, 0)
    monkeypatch.setattr(pipeline, "compile_model", lambda *arguments: started.set() or compile_model(*arguments))
    (thread := threading.Thread(target=check_sum, args=(session, 1))).start()
    assert started.wait(120)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)  # a deadlock ends as a failure
            for axis in (0, 1, 2):
                check_sum(session, axis)
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_runs_overlap_while_cores_are_left(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    endless = """g (bool c) => (int64[] y) {
        y = Loop("", c) <body = b (int64 t, bool go) => (bool on, int64 u) { on = Identity(go)  u = Identity(t) }> }"""
    options, stop = burnish.SessionOptions(), burnish.RunOptions()
    options.intra_op_num_threads = 1
    session = burnish.InferenceSession(parse(endless).SerializeToString(), options)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(session.run, None, {"c": np.array(True)}, stop)
        while session._variants._general._idle:
            time.sleep(0.001)
        try:
            assert threads.submit(session.run, None, {"c": np.array(False)}).result(120)[0].size == 0
        finally:
            stop.terminate = True
    assert isinstance(first.exception(), burnish.RunError)


def test_seeded_random_numbers_do_not_repeat_among_overlapping_runs_or_variants(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    model = parse("g (float[] x) => (float[] y) { y = RandomUniformLike<seed = 1.0>(x) }")
    model.graph.input[0].type.tensor_type.ClearField("shape")  # Each rank needs a variant.
    options = burnish.SessionOptions()
    options.intra_op_num_threads = 1

    def draw():
        session = burnish.InferenceSession(model, options)
        runs = [session.run(None, {"x": normal(*shape)}) for shape in ([4], [2, 2])]
        for variant in session._variants._sessions.values():
            variant._idle.clear()  # as if a run were in progress
        runs.append(session.run(None, {"x": normal(4)}))
        return [number for (y,) in runs for number in y.flat]

    assert len(set(numbers := draw())) == 12 and draw() == numbers


def test_importing_needs_numpy_only():
    program = "import sys, burnish; burnish.SessionOptions(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"onnx", "llvmlite", "platformdirs", "rich", "google"} & set(modules.split())

"""Options, values, bindings and the other kinds of run. Each program also runs on onnxruntime, as the reference."""

import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import assert_same, normal, onnxruntime, parse

import burnish

MODEL = parse(
    "g (float[N, 3] x, int64[N] k) => (float[N, 3] y, int64[N] n) { y = Add(x, w)  n = Neg(k) }", w=normal(3)
).SerializeToString()
FEED = {"x": normal(2, 3), "k": np.array([4, 5])}
EXPECTED = [normal(2, 3) + normal(3), np.array([-4, -5])]

either_makers_objects = pytest.mark.parametrize("objects", [burnish, onnxruntime], ids=lambda each: each.__name__)


@pytest.fixture
def session():
    return burnish.InferenceSession(MODEL)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_all_of_onnxruntimes_settings_and_its_defaults(name):
    theirs, ours = getattr(onnxruntime, name)(), getattr(burnish, name)()
    settings = [each for each in dir(theirs) if not each.startswith("_") and not callable(getattr(theirs, each))]
    for setting in settings:
        default = getattr(theirs, setting)
        assert getattr(ours, setting) == getattr(default, "value", default), setting
    assert settings


@either_makers_objects
def test_options_take_effect(objects, tmp_path):
    options = objects.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(MODEL), path, save_as_external_data=True, location="w", size_threshold=0)
    session = burnish.InferenceSession(path.read_bytes(), options, "CPUExecutionProvider", enable_fallback=0, odd=1)
    assert_same(session.run(None, FEED, objects.RunOptions()), EXPECTED)
    assert session._variants._general.sessions[0].threads == session.get_session_options().intra_op_num_threads == 3


@either_makers_objects
def test_configuration_entries(objects):
    for options, kind in ((objects.SessionOptions(), "session"), (objects.RunOptions(), "run")):
        getattr(options, f"add_{kind}_config_entry")("key", "value")
        assert getattr(options, f"get_{kind}_config_entry")("key") == "value"
        with pytest.raises(RuntimeError, match="absent"):
            getattr(options, f"get_{kind}_config_entry")("absent")


def test_an_override_that_cannot_be_read_leaves_the_dimension_free():
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("N", 2)
    session = burnish.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == ["N", 3]
    assert_same(session.run(None, FEED), EXPECTED)


def test_refuses_what_would_change_the_results():
    options, value = burnish.SessionOptions(), burnish.OrtValue.ortvalue_from_numpy(normal(3))
    with pytest.raises(burnish.OptionError, match=r"ops\.so.*custom_ops"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(burnish.OptionError, match="add_initializer"):
        options.add_initializer("w", value)
    with pytest.raises(burnish.OptionError, match="add_external_initializers"):
        options.add_external_initializers(["w"], [value])


@pytest.mark.parametrize("as_path", [False, True])
def test_private_attributes_match(tmp_path, as_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)

    def facts(ort):
        session = ort.InferenceSession(path if as_path else MODEL, providers=["CPUExecutionProvider"])
        plain = ("_model_path", "_model_bytes", "_providers", "_provider_options", "_fallback_providers")
        lists = ("_inputs_meta", "_outputs_meta", "_overridable_initializers")
        return (
            [getattr(session, name) for name in (*plain, "_enable_fallback", "_sess_options_initial")],
            [[(each.name, each.type, each.shape) for each in getattr(session, name)] for name in lists],
            (session._model_meta.graph_name, session._sess_options.intra_op_num_threads),
            session._sess.run(["n"], FEED, None)[0].tolist(),
        )

    assert facts(burnish) == facts(onnxruntime)


class BindingSession(burnish.InferenceSession):
    """A subclass of the kinds that programs have: it can be pickled, and its `run` goes through a binding."""

    def __reduce__(self):
        return type(self), (self._model_bytes,)

    def run(self, output_names, input_feed):
        binding = self.io_binding()
        for name, array in input_feed.items():
            binding.bind_cpu_input(name, array)
        for name in output_names:
            binding.bind_output(name)
        self.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def test_a_subclass():
    assert_same(pickle.loads(pickle.dumps(BindingSession(MODEL))).run(["y", "n"], FEED), EXPECTED)


def test_values_match():
    def facts(ort):
        array = normal(2, 3)
        value = ort.OrtValue.ortvalue_from_numpy(array)
        value.update_inplace(normal(2, 3, seed=1))
        values = [
            value,
            ort.OrtValue.ortvalue_from_shape_and_type([4, 0], np.int64),
            ort.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.DOUBLE, "cpu", 0),
            ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), onnx.TensorProto.BFLOAT16),
            ort.OrtValue.from_dlpack(array),
        ]
        queries = ("shape", "data_type", "element_type", "tensor_size_in_bytes", "device_name", "has_value")
        kinds = ("is_tensor", "is_sparse_tensor", "is_tensor_sequence")
        return (
            [[getattr(each, query)() for query in (*queries, *kinds)] for each in values],
            [each.tolist() for each in (array, value.numpy(), np.asarray(value), np.from_dlpack(value))],
            value.data_ptr() == values[-1].data_ptr() == array.ctypes.data,
        )

    assert facts(burnish) == facts(onnxruntime)


@either_makers_objects
def test_values_as_feeds(session, objects):
    feed = {name: objects.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert_same(session.run(None, feed), EXPECTED)
    assert_same([value.numpy() for value in session.run_with_ort_values(None, feed)], EXPECTED)
    assert_same([value.numpy() for value in session.run_with_ort_values(["n"], feed)], EXPECTED[1:])


@either_makers_objects
def test_bindings_match(objects):
    def use(ort, objects):
        session, seen = ort.InferenceSession(MODEL), []
        binding = ort.IOBinding(session)

        def run():
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            seen.extend([*binding.copy_outputs_to_cpu(), *(value.numpy().copy() for value in binding.get_outputs())])

        x, k, y = normal(2, 3), np.array([4, 5]), np.zeros((2, 3), np.float32)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("k", k)
        binding.bind_output("n")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        run()
        first = binding.get_outputs()[0]
        x *= 2  # The next run must see both changes.
        k += 1
        run()
        seen.extend([y.copy(), first.numpy().copy()])

        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
        out = objects.OrtValue.ortvalue_from_shape_and_type([1, 3], np.float32)
        binding.bind_ortvalue_input("x", objects.OrtValue.ortvalue_from_numpy(normal(1, 3)))
        binding.bind_cpu_input("k", k[:1])
        binding.bind_ortvalue_output("y", out)
        run()
        binding.bind_ortvalue_input("x", binding.get_outputs()[0])  # as a decoder feeds its state back
        binding.bind_output("y")
        run()
        return [*seen, out.numpy().copy()]

    assert_same(use(burnish, objects), use(onnxruntime, onnxruntime))


def test_an_empty_tensor_may_have_no_address(session):
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [0, 3], 0)
    binding.bind_input("k", "cpu", 0, np.int64, [0], 0)
    binding.bind_output("y", "cpu", 0, np.float32, [0, 3], 0)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 3]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda binding, y: binding.bind_output("y", "cpu", 0, np.float32, [3, 2], y.ctypes.data), r"'y'.*\[3, 2\]"),
        (lambda binding, y: binding.bind_output("y", "cpu", 0, np.int32, [2, 3], y.ctypes.data), r"'y'.*int32"),
        (lambda binding, y: binding.bind_output("y", buffer_ptr=y.ctypes.data), "needs its `element_type`"),
        (lambda binding, y: binding.bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "not the address"),
        (lambda binding, y: binding.bind_input("x", "cpu", 0, np.float32, [-1, 3], y.ctypes.data), "not a shape"),
        (lambda binding, y: binding.bind_input("x", "cpu", 0, object, [2, 3], y.ctypes.data), "not a numeric type"),
        (lambda binding, y: binding.bind_ortvalue_input("x", y), "expected an OrtValue"),
        (lambda binding, y: binding.bind_output("y", "cuda"), "device 'cuda'"),
        (lambda binding, y: binding.bind_output("z"), "no output named 'z'"),
        (lambda binding, y: binding.clear_binding_inputs(), "input 'x' is missing"),
        (lambda binding, y: binding.clear_binding_outputs(), "no output is bound"),
    ],
)
def test_a_wrong_binding_writes_nothing(session, mistake, message):
    binding, y, n = session.io_binding(), np.zeros((2, 3), np.float32), np.zeros(2, np.int64)
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("n", burnish.OrtValue.ortvalue_from_numpy(n))
    with pytest.raises(burnish.BurnishError, match=message):
        mistake(binding, y)
        session.run_with_iobinding(binding)
    assert not y.any() and not n.any()


def test_run_async_calls_back_with_outputs_or_an_error(session):
    calls = queue.Queue()
    session.run_async(None, FEED, lambda *given: calls.put(given), "first")
    outputs, *rest = calls.get(timeout=120)
    assert_same(outputs, EXPECTED)
    assert rest == ["first", ""]
    session.run_async(["y"], FEED | {"x": normal(2, 4)}, lambda *given: calls.put(given), "second")
    outputs, user_data, error = calls.get(timeout=120)
    assert (outputs, user_data) == ([], "second") and "input 'x'" in error
    with pytest.raises(burnish.InputError, match="missing"):
        session.run_async(None, {}, print, None)


@either_makers_objects
def test_terminate_ends_a_loop_that_never_would(objects):
    text = """g (bool go, float[2] x) => (float[2] y) {
        y = Loop<body = b (int64 i, bool again, float[2] a) => (bool still, float[2] c) {
            still = Identity(again)  c = Neg(a)
        }>("", go, x)
    }"""
    session, options, errors = burnish.InferenceSession(parse(text)), objects.RunOptions(), queue.Queue()
    session.run_async(None, {"go": np.array(True), "x": normal(2)}, lambda *given: errors.put(given[2]), None, options)
    options.terminate = True
    assert "cancelled" in errors.get(timeout=120)
    feed = {"go": np.array(False), "x": normal(2)}
    with pytest.raises(burnish.RunError, match="cancelled"):
        session.run(None, feed | {"go": np.array([False])}, options)  # This feed takes the way of the variants.
    options.terminate = False
    assert_same(session.run(None, feed, options), [normal(2)])


@either_makers_objects
def test_a_profile_has_onnxruntimes_events_for_the_session(tmp_path, objects):
    def events(ort, objects):
        options = objects.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / ort.__name__)
        session = ort.InferenceSession(MODEL, options)
        for _ in range(3):
            session.run(None, FEED)
        assert session.get_profiling_start_time_ns() > 0
        path = session.end_profiling()
        assert path.startswith(options.profile_file_prefix) and ort.InferenceSession(MODEL).end_profiling() == ""
        wanted = ("session_initialization", "model_run")
        listed = json.loads(Path(path).read_text())
        return [(each["name"], each["cat"], each["ph"], sorted(each)) for each in listed if each["name"] in wanted]

    assert events(burnish, objects) == events(onnxruntime, onnxruntime)

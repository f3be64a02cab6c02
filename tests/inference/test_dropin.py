"""`install` with fallback off: what it replaces, what it leaves, and the errors that programs catch."""

import abc
import importlib.metadata
import pickle
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from dropin import ORIGINAL, python, refused_model, status
from models import assert_same, dense, normal, parse
from onnxruntime.capi import onnxruntime_inference_collection as collection

import burnish

MODEL = dense().SerializeToString()
FEED = {"x": normal(3, 24)}
WANT = ORIGINAL(MODEL).run(None, FEED)


@pytest.fixture(autouse=True)
def installed():
    burnish.install(fallback=False)
    yield
    burnish.uninstall()


def test_only_the_session_class_is_replaced_and_uninstall_restores_everything():
    def snapshot():
        owners = onnxruntime, collection, onnxruntime.IOBinding, onnxruntime.SessionOptions, onnxruntime.RunOptions
        return [dict(vars(owner)) for owner in owners], list(sys.meta_path)

    during = snapshot()
    session, replacement = onnxruntime.InferenceSession(MODEL), onnxruntime.InferenceSession
    burnish.uninstall()
    burnish.uninstall()
    after = snapshot()
    for old, new in zip(during[0][:2], after[0], strict=False):
        assert [name for name in old if old[name] is not new[name]] == ["InferenceSession"]
    assert onnxruntime.InferenceSession is collection.InferenceSession is ORIGINAL
    burnish.install()
    burnish.install(fallback=False)
    assert onnxruntime.InferenceSession is collection.InferenceSession is replacement
    burnish.uninstall()
    assert snapshot() == after

    assert (session.engine, session.fallback_reason) == ("burnish", None)
    assert_same(session.run(None, FEED), WANT)
    late = replacement(MODEL)  # as a module that imported the name meanwhile would make it
    assert (late.engine, late.fallback_reason) == ("onnxruntime", "burnish has been uninstalled")
    assert_same(late.run(None, FEED), WANT)


def test_fallback_must_be_a_bool():
    with pytest.raises(burnish.OptionError, match="True or False"):
        burnish.install("off")


def test_instances_and_subclasses():
    class Doubling(onnxruntime.InferenceSession, abc.ABC):
        def __init__(self, model):
            super().__init__(model, providers=onnxruntime.get_available_providers())
            self.served_by, self.engine = self.engine, "V8"

        def run(self, names, feed):
            return [2 * y for y in super().run(names, feed)]

    class Older(ORIGINAL):
        def __init__(self, model):
            onnxruntime.InferenceSession.__init__(self, model)

    session = Doubling(MODEL)
    assert (session.served_by, session.engine, session.fallback_reason) == ("burnish", "V8", None)
    assert_same(session.run(None, FEED), [2 * WANT[0]])
    assert_same(onnxruntime.InferenceSession.run(Older(MODEL), None, FEED), WANT)
    for kind in (ORIGINAL, onnxruntime.InferenceSession, collection.Session, burnish.InferenceSession):
        assert isinstance(session, kind)
    assert isinstance(ORIGINAL(MODEL), onnxruntime.InferenceSession)
    assert not isinstance(ORIGINAL(MODEL), Doubling) and not isinstance(MODEL, onnxruntime.InferenceSession)
    assert pickle.loads(pickle.dumps(onnxruntime.InferenceSession)) is onnxruntime.InferenceSession


def test_bindings_and_values_are_of_onnxruntimes_classes():
    class Counting(onnxruntime.IOBinding):
        count = 3

    for session in (onnxruntime.InferenceSession(MODEL), ORIGINAL(MODEL)):
        for binding in (session.io_binding(), onnxruntime.IOBinding(session), Counting(session)):
            binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"]))
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            assert isinstance(binding, onnxruntime.IOBinding)
            assert isinstance(binding.get_outputs()[0], onnxruntime.OrtValue)
            assert_same(binding.copy_outputs_to_cpu(), WANT)
            assert_same([value.numpy() for value in binding.get_outputs_as_ortvaluevector()], WANT)
        assert binding.count == 3
        session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})
        value = session.create_ortvalue_from_shape_and_type([2, 3], np.int64, "cpu")
        assert (type(value), value.shape(), value.data_type()) == (onnxruntime.OrtValue, [2, 3], "tensor(int64)")


def test_an_output_value_may_be_freed_before_its_array():
    session, feed = onnxruntime.InferenceSession(MODEL), {"x": onnxruntime.OrtValue.ortvalue_from_numpy(FEED["x"])}
    array = session.run_with_ort_values(None, feed)[0].numpy()
    session.run(None, {"x": normal(3, 24, seed=1)})
    assert_same([array], WANT)


def _bind_unsuited(make):
    session = make(MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", normal(3, 5))
    binding.bind_output("y")
    session.run_with_iobinding(binding)


def _cancel(make):
    options = onnxruntime.RunOptions()
    options.terminate = True
    make(MODEL).run(None, FEED, options)


def _text(body):
    return parse(f"g (float[n] x, int64[m] i) => (float[k] y) {{ {body} }}", s=[3, 5]).SerializeToString()


VECTORS = {"x": normal(4), "i": np.array([1, 99, 2])}
MISTAKES = {
    "no file": lambda make: make("missing.onnx"),
    "no model": lambda make: make(b"not a model"),
    "empty": lambda make: make(b""),
    "a number": lambda make: make(3),
    "unknown operator": lambda make: make(_text("y = Unheard(x)")),
    "bad options": lambda make: make(MODEL, 3),
    "missing input": lambda make: make(MODEL).run(None, {}),
    "unknown input": lambda make: make(MODEL).run(None, FEED | {"z": FEED["x"]}),
    "unknown output": lambda make: make(MODEL).run(["z"], FEED),
    "type": lambda make: make(MODEL).run(None, {"x": FEED["x"].astype(np.float64)}),
    "shape": lambda make: make(MODEL).run(None, {"x": normal(3, 5)}),
    "index": lambda make: make(_text("y = Gather(x, i)")).run(None, VECTORS),
    "broadcast": lambda make: make(_text("f = Cast<to=1>(i) y = Add(x, f)")).run(None, VECTORS),
    "missing input, async": lambda make: make(MODEL).run_async(None, {}, print, None),
    "cancelled": _cancel,
    "binding": _bind_unsuited,
    "buffer": lambda make: make(MODEL).io_binding().bind_output("y", buffer_ptr=64),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_errors_are_of_the_class_that_onnxruntime_raises(mistake):
    with pytest.raises(Exception) as wanted:
        mistake(ORIGINAL)
    with pytest.raises(wanted.type) as caught:
        mistake(onnxruntime.InferenceSession)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, burnish.BurnishError) and isinstance(copy, wanted.type) and str(copy) == str(caught.value)


def test_a_refusal_is_an_error():
    with pytest.raises(status.NotImplemented, match="StringConcat"):
        onnxruntime.InferenceSession(refused_model().SerializeToString())
    with pytest.raises(burnish.OptionError, match="get_tuning_results"):
        onnxruntime.InferenceSession(MODEL).get_tuning_results()


def test_options_that_cannot_be_read_back_are_followed_or_refused():
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("rows", 3)
    session = onnxruntime.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == ORIGINAL(MODEL, options).get_inputs()[0].shape == [3, 24]
    assert session.get_session_options() is options
    options.add_initializer("b", onnxruntime.OrtValue.ortvalue_from_numpy(normal(40, seed=1)))
    with pytest.raises(burnish.OptionError, match="add_initializer"):
        onnxruntime.InferenceSession(MODEL, options)


@pytest.fixture
def gpu_build(monkeypatch):
    """Makes onnxruntime look like its build for CUDA. Sessions get that provider only while `gpus` is not empty."""
    gpus, listed, create = (
        ["one"],
        ["CUDAExecutionProvider", "CPUExecutionProvider"],
        ORIGINAL._create_inference_session,
    )

    def create_on_gpu(session, providers, *_):
        create(session, None, None)
        session._providers = listed if gpus and providers else listed[1:]

    monkeypatch.setattr(ORIGINAL, "_create_inference_session", create_on_gpu)
    for module in (onnxruntime, onnxruntime.capi._pybind_state):
        monkeypatch.setattr(module, "get_available_providers", lambda: listed)
    return gpus


def test_a_gpu_that_is_really_there_is_left_to_onnxruntime(gpu_build):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    session, moved = onnxruntime.InferenceSession(MODEL, providers=providers), onnxruntime.InferenceSession(MODEL)
    assert moved.engine == "burnish"
    moved.set_providers(providers)
    for each in (session, moved):
        assert (each.engine, each.fallback_reason) == ("onnxruntime", "the session asks for CUDAExecutionProvider")
        assert each.get_providers()[0] == "CUDAExecutionProvider"
        assert type(each.io_binding()) is onnxruntime.IOBinding
        assert_same(each.run(None, FEED), WANT)
    gpu_build.clear()
    assert onnxruntime.InferenceSession(MODEL, providers=providers).engine == "burnish"


def test_a_gpu_that_the_build_lacks_is_passed_over():
    session = onnxruntime.InferenceSession(MODEL, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert (session.engine, session.get_providers()) == ("burnish", ["CPUExecutionProvider"])


@pytest.mark.filterwarnings("error")
def test_the_optimised_model_is_written_and_only_a_run_compiles(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = onnxruntime.InferenceSession(MODEL, options)
    assert [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node] == ["FusedGemm"]
    assert session.engine == "burnish" and session.get_outputs()[0].name == "y"
    assert_same(session.run(None, FEED), WANT)
    session = onnxruntime.InferenceSession(refused_model().SerializeToString(), options)
    with pytest.raises(burnish.ModelError, match="StringConcat"):
        session.run(None, {"x": ["a"]})


def test_the_quantiser_calibrates_on_burnish(tmp_path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        def __init__(self):
            self.feeds = [FEED, {"x": normal(5, 24)}]

        def get_next(self):
            return self.feeds.pop() if self.feeds else None

    onnx.save(dense(), tmp_path / "model.onnx")
    quantize_static(tmp_path / "model.onnx", tmp_path / "ours.onnx", Reader())
    burnish.uninstall()
    quantize_static(tmp_path / "model.onnx", tmp_path / "theirs.onnx", Reader())
    ours, theirs = (onnx.load(tmp_path / name).graph.initializer for name in ("ours.onnx", "theirs.onnx"))
    assert_same(*([onnx.numpy_helper.to_array(tensor) for tensor in each] for each in (ours, theirs)))


def test_install_imports_nothing_heavy_and_waits_for_onnxruntime(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    program = """
        import importlib.metadata, importlib.util, sys, burnish
        burnish.install(fallback=False)
        print(importlib.util.find_spec("onnxruntime").origin, {"numpy", "onnxruntime"} & {*sys.modules})
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        import onnxruntime
        print(InferenceSession is onnxruntime.InferenceSession, InferenceSession("model.onnx").engine)
        print(type(onnxruntime.__loader__).__name__, len([*importlib.metadata.distributions(name="onnxruntime")]))
    """
    assert python(tmp_path, program) == [f"{onnxruntime.__file__} set()", "True burnish", "SourceFileLoader 1"]


def test_burnish_supplies_the_module_where_onnxruntime_is_not_installed(tmp_path):
    packages = tmp_path / "packages"
    (packages / "onnxruntime").mkdir(parents=True)  # An empty folder, as pip may leave behind.
    for entry in importlib.metadata.distribution("onnxruntime").locate_file("").iterdir():
        if not entry.name.startswith(("onnxruntime", "burnish")):
            (packages / entry.name).symlink_to(entry)
    onnx.save(dense(), tmp_path / "model.onnx")
    program = f"""
        import importlib.metadata, importlib.util, sys
        sys.path += [{burnish.__path__[0]!r} + "/..", "packages"]
        import burnish, numpy as np
        burnish.install()
        print(importlib.util.find_spec("onnxruntime").origin, importlib.metadata.version("onnxruntime"))
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        import onnxruntime as ort
        ort.set_seed(0)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = ort.InferenceSession("model.onnx", options, ort.get_available_providers())
        binding = ort.IOBinding(session)
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(np.float32({FEED["x"].tolist()})))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        np.save("y.npy", binding.copy_outputs_to_cpu()[0])
        try:
            session.run(None, dict(x=np.ones(3)))
        except InvalidArgument:
            print(session.engine, session.fallback_reason, ort.__version__)
        print(importlib.util.find_spec("onnxruntime.quantization"))
        burnish.uninstall()
        print([name for name in sys.modules if "onnxruntime" in name])
        print([*importlib.metadata.distributions(name="onnxruntime")])
    """
    assert python(tmp_path, program, "-S") == ["burnish 1.32.0", "burnish None 1.32.0", "None", "[]", "[]"]
    assert_same([np.load(tmp_path / "y.npy")], WANT)

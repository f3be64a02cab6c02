"""The commands and the tuner on models whose work depends on data: late sizes, loops, branches and noise."""

import json
import signal
import subprocess
import sys

import cross
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from fakes import Fake
from models import assert_same, normal, parse, reference

import burnish
from burnish import tuning
from burnish.cli.commands import app
from burnish.compiler.pipeline import PASS_NAMES, plan
from burnish.errors import CancelledError
from burnish.measuring.activity import TYPICAL_ITERATIONS
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_model import DeviceModel
from burnish.measuring.time_limit import TimeLimit
from burnish.options import Options
from burnish.target import find_target
from burnish.tuning.validation import benchmark

# It keeps the positive rows, multiplies them `n` times unless they grow too large, and then takes one of two branches.
MODEL = parse(
    """g (float[rows, 24] x, int64 n, bool wide) => (y, seen)
        <int64 first = {0}, float zero = {0}, float most = {1e30}, bool yes = {1}> {
        column = Gather<axis=1>(x, first)  keep = Greater(column, zero)  kept = Compress<axis=0>(x, keep)
        last, seen = Loop(n, yes, kept) <body = b (int64 t, bool go, float[?, 24] h) => (bool on, next, size) {
            next = MatMul(h, u)  size = ReduceL1<keepdims=0>(next)  on = Less(size, most) }>
        y = If(wide) <then_branch = p () => (l) { l = MatMul(last, v) },
                      else_branch = q () => (r) { r = MatMul(last, w) }> }""",
    u=normal(24, 24) / 5,
    v=normal(24, 64),
    w=normal(24, 40),
)
ENDLESS = parse(
    """g (float[8, 24] x) => (y) <bool yes = {1}, float low = {-2}> {
        y = Loop("", yes, x) <body = b (int64 t, bool go, float[8, 24] h) => (bool on, float[8, 24] next) {
            m = MatMul(h, w)  next = Tanh(m)  least = ReduceMin<keepdims=0>(next)  on = Greater(least, low) }> }""",
    w=normal(24, 24),
)
NOISY = parse(
    """g (float[8, 24] x, float[1] scale) => (y, z) {
        z = MatMul(x, w)  noise = RandomNormalLike(z)  scaled = Mul(noise, scale)  y = Add(z, scaled) }""",
    w=normal(24, 40),
)


def feeds(kept=30, steps=7):
    x = np.abs(normal(100, 24))
    x[kept:] *= -1
    return {"x": x, "n": np.array(steps), "wide": np.array(False)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", **feeds())


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


def products(tasks):
    return [task for task in tasks if "contraction" in task.name]


def short_tiles(work, schedule):
    return schedule.get("contraction.rows", 1) * 1e-5


def test_run_verify_bench_and_inspect():
    command("compile m.onnx -o m.so")
    command("run m.so --inputs in.npz -o out.npz")
    assert_same(list(np.load("out.npz").values()), reference(MODEL, feeds()))
    assert json.loads(command("verify m.so --against m.onnx --json"))["ok"]
    with pytest.warns(UserWarning, match="depends on its inputs' contents, which are made up"):
        assert json.loads(command("bench m.so --rounds 1 --json"))["engines"]["burnish"]["runs"] > 1
    assert "float32[?, ?]" in command("inspect m.so")
    assert len(json.loads(command("inspect m.onnx --after all --json"))) == len(PASS_NAMES)


def test_the_profile_has_the_calls_and_sizes_of_the_run():
    kernels = json.loads(command("profile m.onnx --inputs in.npz --time 0.05 --json --html p.html"))["kernels"]
    found = {
        node: (kernel["calls"], round(kernel["gflops"] * kernel["ms"] * 1e6))
        for kernel in kernels
        for node in kernel["nodes"]
        if node.startswith("MatMul")
    }
    assert found == {"MatMul node 'next'": (7, 7 * 2 * 30 * 24 * 24), "MatMul node 'r'": (1, 2 * 30 * 24 * 40)}


def test_without_inputs_late_sizes_are_sampled_and_an_open_loop_has_a_typical_count():
    in_loop, *branches = products(tuning.extract_tasks(MODEL))
    assert [cost.flop for cost in in_loop.workload.costs] == [2 * rows * 24 * 24 for rows in (1, 16, 128, 512)]
    assert [task.weight for task in branches] == [1, 1]
    assert [task.weight for task in products(tuning.extract_tasks(ENDLESS))] == [TYPICAL_ITERATIONS]


def test_late_sizes_obey_the_models_checks():
    text = """g (float[300, 8] x, int64[1] k) => (y) <int64[1] width = {8}> {
        s = Concat<axis=0>(k, width)  r = Reshape(x, s)  y = Softmax(r) }"""
    assert tuning.extract_tasks(parse(text))[-1].workload.samples == ((300,),)


def test_no_kernel_is_timed_at_sizes_at_which_it_would_overrun():
    """No check says that the state starts with 300 elements, but the kernel that writes its first value needs that."""
    text = """g (int64 n, float[300] x) => (y) { e = Exp(x)
        y = Loop(n, "", e) <body = b (int64 t, bool go, float[?] v) => (bool on, float[?] twice) {
            on = Identity(go)  twice = Concat<axis=0>(v, v) }> }"""
    (first,) = (task for task in tuning.extract_tasks(parse(text)) if "exp" in task.work.text)
    assert first.workload.samples == ((512,),)


def test_nor_at_sizes_that_its_branch_would_refuse():
    text = """g (bool c, float[n, 8] x) => (y) { y = If(c) <
        then_branch = p () => (l) { l = MatMul(v, x) }, else_branch = q () => (r) { r = MatMul(x, w) }> }"""
    tasks = tuning.extract_tasks(parse(text, v=normal(4, 16), w=normal(8, 8)))
    assert [len(task.workload.samples) for task in products(tasks)] == [1, 4]


def test_given_inputs_set_the_sizes_and_weights():
    tasks = json.loads(command("tune m.onnx --inputs in.npz --trials 1 --json"))["tasks"]
    found = [(task["weight"], round(task["flop"])) for task in tasks if "contraction" in task["name"]]
    assert found == [(7, 2 * 30 * 24 * 24), (1, 2 * 30 * 24 * 40)]
    assert not any(task["run_errors"] for task in tasks)


def test_python_takes_inputs_as_a_run_does():
    given = feeds() | {"x": feeds()["x"].tolist(), "n": 3, "wide": True}
    tasks = products(burnish.tune(MODEL, inputs=given, trials=1, **Fake(short_tiles).parts).tasks)
    assert [(task.weight, round(task.flop)) for task in tasks] == [(3, 2 * 30 * 24 * 24), (1, 2 * 30 * 24 * 64)]
    with pytest.raises(burnish.InputError, match="input 'wide' is missing"):
        burnish.tune(MODEL, inputs={"x": given["x"], "n": 3}, trials=1)


def test_the_tuner_gives_up_on_a_run_that_never_ends(monkeypatch):
    monkeypatch.setattr(benchmark, "PATIENCE_S", 0.1)
    with pytest.warns(UserWarning, match="only the kernels are checked.* had not ended after 0.1 s on made-up inputs"):
        burnish.tune(ENDLESS, trials=32, scheduler="round-robin", **Fake(short_tiles).parts)


def test_a_command_warns_of_a_run_that_never_ends_and_ctrl_c_ends_it():
    burnish.compile(ENDLESS).export_library("endless.so")
    script = "import burnish.cli, burnish.measuring.peers.accuracy as a; a.PATIENCE_S = 0.1; burnish.cli.main()"
    words = [sys.executable, "-c", script, "bench", "endless.so"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        warning = process.stderr.readline()
        process.send_signal(signal.SIGINT)
    assert "a Loop may never end" in warning and process.returncode == 128 + signal.SIGINT


def test_the_tuned_model_is_checked_on_the_same_noise():
    report = burnish.tune(NOISY, trials=32, scheduler="round-robin", **Fake(short_tiles).parts)
    assert report.error < 1e-5


def test_a_build_whose_late_sizes_differ_is_wrong():
    first, second = (
        plan(parse("g (float[99] x) => (y) { k = Less(x, t) y = NonZero(k) }", t=np.float32(t)), Options())
        for t in (0, 1)
    )
    untuned = benchmark.ModelBenchmark(first, find_target("native"))
    assert untuned.check(untuned.build(second, benchmark.default_plan)) == (np.inf, False)


def test_verify_tells_noise_from_a_wrong_result():
    onnx.save(NOISY, "noisy.onnx")
    command("compile noisy.onnx -o noisy.so")
    result = CliRunner().invoke(app, ["verify", "noisy.so", "--against", "noisy.onnx", "--json"])
    assert [(each["ok"], each["random"]) for each in json.loads(result.stdout)["outputs"]] == [(0, 1), (1, 0)]
    assert "cannot be verified: the model draws random numbers" in str(result.exception)
    np.savez("quiet.npz", x=normal(8, 24), scale=np.float32([0]))
    assert json.loads(command("verify noisy.so --against noisy.onnx --inputs quiet.npz --json"))["ok"]


def test_verify_warns_if_made_up_inputs_leave_nothing_to_compare():
    onnx.save(parse("g (float[9] x) => (y) { k = Less(x, t) y = NonZero(k) }", t=np.float32(-99)), "none.onnx")
    command("compile none.onnx -o none.so")
    with pytest.warns(UserWarning, match="an output is empty"):
        command("verify none.so --against none.onnx")


def on_device(model, device):
    return DeviceModel(burnish.compile(model, target="x86-64-v2")._store.contents, device).session()


@cross.emulated
def test_a_device_returns_late_outputs_and_obeys_a_time_limit():
    with Device("qemu://", find_target("x86-64-v2").triple) as device:
        session = on_device(MODEL, device)
        with pytest.raises(CancelledError, match=r"more than 0\.2 s"):
            on_device(ENDLESS, device).run(None, {"x": normal(8, 24)}, TimeLimit(0.2))
        for each in (feeds(), feeds(kept=0), feeds(kept=100, steps=1)):
            assert_same(session.run(None, each), reference(MODEL, each))

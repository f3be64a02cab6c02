"""Node as a device, for WebAssembly."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from fakes import layers, with_format
from models import assert_same, encoder, normal, parse, reference, tokens
from needs import needs
from records import invoke

import burnish
from burnish import tuning
from burnish.cli.commands import app
from burnish.compiler.linking.platforms.webassembly import SideModule
from burnish.compiler.linking.toolchain import find_toolchain
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.node import TRIPLE
from burnish.model import manifest_of

pytestmark = pytest.mark.filterwarnings("ignore:the new schedules are checked singly")
in_node = needs("node")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line):
    done = invoke(app, *line.split(), "--device", "node://")
    assert done.exit_code == 0, done.output
    return done.stdout


def built(task, build_func="default"):
    return tuning.build_candidate(tuning.BuildJob(task.workload, task.best), build_func).artifact


def from_c(body):
    """A build function that ignores the objects, and makes a kernel of `body`, in which `y` is the output."""
    source = f"""
        static int f(float **given, void *dims, long long begin, long long end, void *scratch, void *detail) {{
            float *y = given[0]; {body}; return 0; }}
        __attribute__((visibility("default"))) void *burnish_functions[] = {{f}};"""

    def build(output, _):
        Path("kernel.c").write_text(source)
        find_toolchain(TRIPLE).run("-O1", "-mno-extended-const", "-c", "kernel.c", folder=Path.cwd())
        SideModule()(output, [str(Path("kernel.o").resolve())])

    return with_format(build, "wasm")


@in_node
def test_compile_run_verify_and_bench():
    onnx.save(encoder(), "model.onnx")
    np.savez("in.npz", **tokens(3, 17))
    command("compile model.onnx -o model.wasm")
    command("run model.wasm --inputs in.npz -o out.npz")
    assert_same(list(np.load("out.npz").values()), reference(encoder(), tokens(3, 17)))
    assert json.loads(command("verify model.wasm --against model.onnx --inputs in.npz --json"))["ok"]
    report = json.loads(command("bench model.wasm --inputs in.npz --rounds 1 --json"))
    assert report["threads"] == 1 and report["engines"]["burnish"]["median_ms"] > 0 and not report["emulated"]
    np.savez("in.npz", **tokens(3, 17) | {"ids": np.full((3, 17), 100)})
    with pytest.raises(burnish.RunError, match="100"):
        command("run model.wasm --inputs in.npz -o out.npz")
    with pytest.raises(burnish.LibraryError, match="run it with `--device node://`"):
        invoke(app, "run", "model.wasm", "--inputs", "in.npz", "-o", "out.npz")


@in_node
def test_a_model_is_compiled_for_it_and_profiled():
    onnx.save(layers(64, 96), "model.onnx")
    report = json.loads(command("profile model.onnx --time 0.01s --json"))
    assert report["cpu"] == "wasm32/generic" and report["roofline"]["flop_per_s"] > 0
    assert [kernel["ms"] > 0 for kernel in report["kernels"]] == [True]


@in_node
def test_code_for_a_cpu_is_refused():
    burnish.compile(layers(8, 8)).export_library("model.so")
    with pytest.raises(burnish.LibraryError, match=r"the device is wasm32.*compile it with --target wasm32$"):
        command("bench model.so")
    with Device("node://") as device, pytest.raises(burnish.OptionError, match="runs on one thread, not on 2"):
        device.cpu.target(threads=2)
    with pytest.raises(burnish.OptionError, match="cannot run on this machine; give node:// as the device"):
        burnish.tune(layers(8, 8), target="wasm32")


@in_node
def test_tuning_is_judged_there_and_its_records_serve_later_builds():
    def insist(scheduler, task_id, _):
        """Whether or not anything beats the default today, there must be something to judge."""
        task = scheduler.tasks[task_id]
        task.best = next(trial.schedule for trial in task.trials if trial.schedule != task.space.default)
        scheduler._database.add([task.choice()])

    model = layers(64, 96)
    with tuning.LocalBuilder(workers=1) as builder:
        report = burnish.tune(model, device="node://", trials=4, db="t.db", builder=builder, callbacks=[insist])
    with tuning.Database(Path("t.db")) as database:
        trials = [record for record in database.records() if record.default is None]
    assert [(each.cpu, each.failure) for each in trials] == [("wasm32/generic", None)] * 4
    assert report.options == {"target": "wasm32", "threads": 1} and report.speedup > 0 and report.error < 1e-5
    assert [each.source for each in manifest_of(burnish.compile(model, target="wasm32", db="t.db")).kernels] == [
        "database"
    ]


@in_node
def test_each_failure_costs_one_candidate():
    task = tuning.extract_tasks(layers(24, 40), target="wasm32")[0]
    good = built(task)
    bodies = ["for (;;)", "*(volatile int *)-4 = 1", "y[0] = 1"]
    hanging, *candidates = (built(task, from_c(body)) for body in bodies)
    candidates += [replace(good, content=good.content[:-9]), replace(good, content=b"junk"), built(task, "tar")]
    with tuning.DeviceRunner("node://", timeout=0.5) as runner:
        assert runner.run(tuning.RunJob(task.workload, hanging, good, good)).result().failure == "run timeout"
        runner._timeout_s = 600
        futures = [runner.run(tuning.RunJob(task.workload, each, good, good)) for each in candidates]
        results = [future.result() for future in futures]
    assert [each.failure for each in results] == ["run", "wrong answer", "load", "load", None]
    assert "memory access out of bounds" in results[0].message and results[-1].speedup > 0


@in_node
def test_a_candidate_may_call_the_c_library():
    model = parse("g (double[50] x) => (y) { s = Sin(x) e = Erf(s) m = Mod<fmod=1>(e, x) y = Pow(m, e) }")
    (task,) = tuning.extract_tasks(model, target="wasm32")
    with tuning.DeviceRunner("node://") as runner:
        assert runner.run(tuning.RunJob(task.workload, *[built(task)] * 3)).result().failure is None


@in_node
def test_relaxed_simd_fuses_multiply_adds():
    if subprocess.check_output(["node", "--version"]) < b"v20":
        pytest.skip("relaxed SIMD needs Node 20")
    onnx.save(model := layers(64, 96), "model.onnx")
    np.savez("in.npz", x0=normal(40, 64))
    command("compile model.onnx --target wasm32,+relaxed-simd -o model.wasm")
    assert "f32x4.relaxed_madd" in burnish.compile(model, target="wasm32,+relaxed-simd").imported_modules[0].get_source(
        "asm"
    )
    command("run model.wasm --inputs in.npz -o out.npz")
    assert_same(list(np.load("out.npz").values()), reference(model, {"x0": normal(40, 64)}))


@in_node
@pytest.mark.parametrize("kind", ["float", "double"])
def test_relaxed_simd_leaves_no_nan_up_to_the_engine(kind):
    if subprocess.check_output(["node", "--version"]) < b"v20":
        pytest.skip("relaxed SIMD needs Node 20")
    text = f"""g ({kind}[18] a, {kind}[18] b) => (high, low, positive, picked) {{
        high = Max(a, b)  low = Min(a, b)  positive = Relu(a)  is_less = Less(a, b)  picked = Where(is_less, a, b) }}"""
    onnx.save(model := parse(text), "model.onnx")
    a, b = np.tile(np.array([[np.nan, 1, -2], [3, np.nan, 4]], "f4" if kind == "float" else "f8"), 6)
    np.savez("in.npz", a=a, b=b)
    command("run model.onnx --target wasm32,+relaxed-simd --inputs in.npz -o out.npz")
    want = [np.maximum(a, b), np.minimum(a, b), np.maximum(a, 0), np.where(a < b, a, b)]
    assert_same(list(np.load("out.npz").values()), want, 0)
    assembly = burnish.compile(model, target="wasm32,+relaxed-simd").get_lib().get_source("asm")
    assert "relaxed_max" not in assembly and "relaxed_min" not in assembly


def test_a_missing_or_old_node_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(burnish.DeviceError, match=r"there is no `node` on \$PATH; install Node.js"):
        burnish.tune(layers(8, 8), device="node://")
    Path("node").write_text("#!/bin/sh\necho v12.22.12\n")
    Path("node").chmod(0o755)
    with pytest.raises(burnish.DeviceError, match=r"is version v12.22.12; install Node.js 18 or later"):
        burnish.tune(layers(8, 8), device="node://")

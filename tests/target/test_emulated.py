"""Code for other CPUs, run through `qemu://`."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cross
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from fakes import layers
from guarded import _planned, random_scheduler
from late_graphs import late_graph
from models import assert_same, convnet, encoder, minilm, normal, reference, residual_layers, sentences
from needs import needs
from random_graphs import random_graph, seeds

import burnish
from burnish import tuning
from burnish.cli.commands import app
from burnish.compiler.pipeline import build_library
from burnish.compiler.schedule.plans import default_plan
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_model import DeviceModel
from burnish.measuring.process import THIS_PROCESS, is_emulated
from burnish.target import find_target
from burnish.tuning.workers.runner import CandidateTimer

pytestmark = cross.emulated


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", params=[("aarch64-linux", "cortex-a53"), ("x86-64-v2", "Nehalem")], ids=lambda p: p[0])
def emulated(request):
    """A target, and the oldest CPU that should run its code."""
    target = find_target(request.param[0], 3)
    with Device("qemu://", target.triple) as device:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("QEMU_CPU", request.param[1])
            assert device.cpu.target().name == target.name
        yield target, device


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "qemu://"], catch_exceptions=False)


@pytest.mark.parametrize("is_random", [False, True], ids=["default", "random"])
@pytest.mark.parametrize("free_dims", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("make_graph", [random_graph, late_graph])
@pytest.mark.parametrize("seed", seeds(0, 1, 19))
@pytest.mark.sampled(every=3)
def test_random_graphs(emulated, seed, make_graph, free_dims, is_random):
    (target, device), seed = emulated, 7000 + 100 * seed + 10 * free_dims + is_random
    model, feeds = make_graph(seed, free_dims)
    bundle = build_library(_planned(model), target, random_scheduler(seed) if is_random else default_plan, "model", 3)
    with DeviceModel(bundle, device).session() as session:
        assert_same(session.run(None, feeds), reference(model, feeds))


def test_the_harness_knows_it_is_emulated_and_checks_candidates_there(emulated):
    target, device = emulated
    assert device.attempt(is_emulated) and not is_emulated(THIS_PROCESS)
    (task,), (other,) = (tuning.extract_tasks(layers(24, n, rows=5), target=target.name) for n in (40, 32))
    schedules = [(task, task.best), (task, task.space.complete({"contraction.vectors": 1})), (other, other.best)]
    default, repacked, wrong = (tuning.build_candidate(tuning.BuildJob(t.workload, s)).artifact for t, s in schedules)
    wrong = replace(default, content=wrong.content)
    jobs = [tuning.RunJob(task.workload, each, default, default) for each in (repacked, wrong)]
    results = device.attempt(lambda process: [CandidateTimer(process).start(job)() for job in jobs])
    assert [result.failure for result in results] == [None, "wrong answer"]


def test_a_library_for_another_architecture_is_verified_run_and_timed():
    onnx.save(encoder(), "model.onnx")
    burnish.compile("model.onnx", target="aarch64-linux").export_library("model.so")
    assert json.loads(command("verify", "model.so", "--against", "model.onnx", "--json").stdout)["ok"]
    with pytest.warns(UserWarning, match="emulated, so these times mean nothing"):
        done = command("bench", "model.so", "--rounds", "1", "--json")
    assert json.loads(done.stdout)["emulated"]
    assert command("bench", "model.so", "--vs", "onnxruntime", "--against", "model.onnx").exit_code == 2

    onnx.save(convnet(), "conv.onnx")
    np.savez("in.npz", **(feeds := {"x": normal(1, 3, 19, 23)}))
    command("run", "conv.onnx", "--target", "raspberry-pi-5", "--inputs", "in.npz", "-o", "out.npz")
    assert_same(list(np.load("out.npz").values()), reference(convnet(), feeds))


def test_code_that_the_cpu_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("QEMU_CPU", "Nehalem")
    onnx.save(layers(8, 8), "model.onnx")
    with pytest.raises(burnish.OptionError, match="'x86-64-v3' needs CPU features that the device lacks: avx avx2"):
        command("bench", "model.onnx", "--target", "x86-64-v3")
    burnish.compile("model.onnx", target="x86-64-v3").export_library("model.so")
    with pytest.raises(burnish.LibraryError, match=r"model\.so: it needs .*--target x86_64-linux-gnu,generic,\+sse3"):
        command("bench", "model.so")


def test_missing_tools_are_named(monkeypatch):
    triple = find_target("aarch64-linux").triple
    monkeypatch.setenv("QEMU_LD_PREFIX", str(Path.cwd()))
    with (
        pytest.raises(burnish.DeviceError, match=r"(?s)did not start.*ld-linux-aarch64"),
        Device("qemu://", triple) as d,
    ):
        _ = d.cpu
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with pytest.raises(burnish.DeviceError, match="no `ssh` on \\$PATH; install OpenSSH"):
        burnish.tune(layers(8, 8), device="ssh://board")


def test_nothing_is_tuned_under_emulation(monkeypatch):
    with pytest.raises(burnish.OptionError, match="cannot tune on qemu://: its CPU is emulated"):
        burnish.tune(layers(8, 8), device="qemu://")
    (task,) = tuning.extract_tasks(layers(8, 8))
    artifact = tuning.build_candidate(tuning.BuildJob(task.workload, task.best)).artifact
    monkeypatch.setattr("burnish.tuning.workers.runner.is_emulated", lambda _: True)
    result = tuning.run_candidate(tuning.RunJob(task.workload, artifact, artifact, artifact))
    assert result.seconds is None and "its CPU is emulated" in result.message


@pytest.mark.slow
def test_an_emulated_python_refuses_to_tune():
    onnx.save(layers(8, 8), "model.onnx")
    words = ["qemu-x86_64", sys.executable, "-m", "burnish", "tune", "model.onnx", "--db", "t.db"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "cannot be tuned on this machine: its CPU is emulated" in done.stderr


@pytest.mark.slow
@needs("model hub")
def test_minilm_is_right_on_aarch64():
    burnish.compile(minilm("model.onnx"), target="aarch64-linux").export_library("model.so")
    np.savez("in.npz", **sentences(2, 13))
    report = command("verify", "model.so", "--against", minilm("model.onnx"), "--inputs", "in.npz", "--json").stdout
    assert json.loads(report)["outputs"][0]["error"] < 1e-5


@pytest.mark.slow
def test_a_residual_network_is_right_on_aarch64():
    onnx.save(residual_layers(), "model.onnx")
    burnish.compile("model.onnx", target="aarch64-linux").export_library("model.so")
    report = command("verify", "model.so", "--against", "model.onnx", "--json").stdout
    assert json.loads(report)["outputs"][0]["error"] < 1e-5


def test_masked_loads_at_the_edge_of_an_input_do_not_fault():
    """A CPU ignores the unused lanes, and QEMU does not."""
    onnx.save(convnet("1, 3, 224, 224"), "model.onnx")
    burnish.compile("model.onnx", target="x86-64-v3").export_library("model.so")
    assert json.loads(command("verify", "model.so", "--against", "model.onnx", "--json").stdout)["ok"]


def test_a_temporary_folder_that_cannot_be_written_is_a_build_error(tmp_path, monkeypatch):
    contents = burnish.compile(layers(8, 8), target="x86-64")._store.contents
    with Device("qemu://", contents.manifest.triple) as device:
        assert device.cpu.is_emulated  # connects while the folder still works
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
        with pytest.raises(burnish.BuildError, match=r"set \$TMPDIR"):
            DeviceModel(contents, device)


def test_a_process_that_keeps_ending_is_given_up():
    def work(process):
        process.call("no_such_function", [])  # which aborts it
        return process.call("count_cores", [])()

    with Device("qemu://") as device:
        with pytest.raises(burnish.DeviceError, match="the process on qemu:// ended: Aborted"):
            device.attempt(work)
        assert device.cpu.cores >= 1


@pytest.mark.filterwarnings("ignore:.*is emulated")
def test_a_crash_is_not_blamed_on_the_inputs():
    """The library's run function is overwritten with an illegal instruction."""
    burnish.compile(layers(8, 8), target="x86-64").export_library("model.so")
    listing = subprocess.check_output(["objdump", "-dF", "--disassemble=model_session_run", "model.so"], text=True)
    with open("model.so", "r+b") as library:
        library.seek(int(re.search(r"<model_session_run\S*> \(File Offset: (\w+)\):", listing)[1], 16))
        library.write(b"\x0f\x0b")
    with pytest.raises(
        burnish.DeviceError, match=r"^the model crashed: the process on qemu:// ended: Illegal"
    ) as crash:
        command("bench", "model.so")
    assert isinstance(crash.value, burnish.RunError)

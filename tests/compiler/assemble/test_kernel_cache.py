"""Kernels are compiled once: across models, across processes, and between the tuner and the compiler."""

import os
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from models import check, convnet, dense, encoder, normal, parse, tokens

import burnish
from burnish import cache, tuning
from burnish.compiler.assemble import steps
from burnish.compiler.codegen import machine, objects
from burnish.tuning.workers.builder import build_candidate


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/kernels"


@pytest.fixture
def work(monkeypatch):
    """Counts the kernels that this process lowers, and the objects that it compiles. It does all of that itself."""
    counts = Counter()

    def counting(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: counts.update([name]) or function(*arguments))

    counting(steps, "lower")
    counting(machine, "compile_object")
    monkeypatch.setattr(objects, "MOST_WORKERS", 0)
    return counts


def test_other_weights_names_and_neighbours_find_the_same_kernel(work):
    check(dense(), {"x": normal(5, 24)})
    assert work == {"lower": 1, "compile_object": 1}
    text = """g (float[k, 2] other, float[batch, 24] a) => (z, y) {
        z = Neg(other)  m = MatMul(a, weights)  s = Add(m, bias)  y = Relu(s) }"""
    model = parse(text, weights=normal(24, 40, seed=1), bias=normal(40, seed=1))
    check(model, {"other": normal(3, 2), "a": normal(7, 24)}, name="another")
    assert work == {"lower": 2, "compile_object": 2}  # only the negation is new


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("y = LeakyRelu<alpha=0.1>(x)", "y = LeakyRelu<alpha=0.2>(x)"),
        ("y = Sub(x, z)", "y = Sub(z, x)"),
        ("y = Cast<to=6>(x)", "y = Cast<to=12>(z)"),
        ("y = ReduceMax(x)", "y = ReduceMin(x)"),
    ],
)
def test_kernels_that_differ_a_little_do_not_share_an_entry(first, second):
    feeds = {"x": normal(9) * 9, "z": np.abs(normal(9, seed=1))}
    for body in (first, second):
        check(parse(f"g (float[n] x, float[n] z) => (y) {{ {body} }}"), feeds)


def test_targets_and_schedules_do_not_share_an_entry(work):
    for target in ("x86-64", "x86-64-v3", "aarch64-linux", "x86-64-v3,+avxvnni"):
        burnish.compile(dense(), target=target)
    assert work == {"lower": 4, "compile_object": 4}


def test_a_cached_model_is_the_same_library(work, tmp_path):
    for name in ("first", "second"):
        work.clear()
        burnish.compile(encoder()).export_library(tmp_path / f"{name}.so")
    assert not work and (tmp_path / "first.so").read_bytes() == (tmp_path / "second.so").read_bytes()


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[:-9], lambda old: old[:-99] + b"\xcc" * 99, "swapped", "folder"]
)
def test_a_damaged_entry_is_rebuilt(folder, work, damage):
    burnish.compile(dense())
    entries = {path: path.read_bytes() for path in folder.iterdir()}
    for path, other in zip(entries, reversed(entries), strict=True):
        if damage == "folder":
            path.unlink()
            path.mkdir()
        else:
            path.write_bytes(entries[other] if damage == "swapped" else damage(entries[path]))
    check(dense(), {"x": normal(5, 24)})
    assert work == {"lower": 2, "compile_object": 2}
    burnish.compile(dense())
    assert work["lower"] == (3 if damage == "folder" else 2)


@pytest.mark.parametrize("setting", ["NONE", "/proc/nowhere"])
def test_it_compiles_without_a_cache(setting, monkeypatch, work, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BURNISH_CACHE_DIR", setting)
    for _ in range(2):
        check(dense(), {"x": normal(5, 24)})
    assert work["compile_object"] == 2 and not list(tmp_path.iterdir())


def test_the_store_stays_within_its_limit_and_keeps_what_is_used(folder):
    store = cache.KernelStore(folder, limit_bytes=400_000)
    store.keep("used", b"often")
    for number in range(2000):
        store.keep(str(number), bytes(1000))
        os.utime(folder / cache._name(str(number)), (number, number))  # long ago, and with no ties
        if number % 50 == 0:
            assert sum(path.stat().st_size for path in folder.iterdir()) <= store.limit_bytes
    assert store.find("used") == b"often" and store.find("1999") and not store.find("0")


def test_processes_may_fill_it_at_once(tmp_path):
    onnx.save(convnet(), tmp_path / "model.onnx")
    commands = [[sys.executable, "-m", "burnish", "compile", "model.onnx", "-o", f"{n}.so"] for n in range(3)]
    assert [each.wait() for each in [subprocess.Popen(command, cwd=tmp_path) for command in commands]] == [0] * 3
    assert len({(tmp_path / f"{n}.so").read_bytes() for n in range(3)}) == 1


def test_the_compiler_takes_the_tuners_objects(work):
    (task,) = tuning.extract_tasks(dense())
    assert build_candidate(tuning.BuildJob(task.workload, task.space.default)).artifact
    work.clear()
    check(dense(), {"x": normal(5, 24)})
    assert work == {"lower": 1}


@pytest.fixture
def workers(monkeypatch):
    """Two workers start at once, with no cache to spare them their work."""
    monkeypatch.setenv("BURNISH_CACHE_DIR", "NONE")
    monkeypatch.setattr(objects, "usable_cores", lambda: 3)
    monkeypatch.setattr(objects, "BYTES_PER_WORKER", 1)


def leave_all_to_workers(patch):
    def patient(self, module, result=objects.ObjectCompiler.result):
        with self._changed:
            assert self._changed.wait_for(lambda: self._objects[module], 600)
        return result(self, module)

    patch.setattr(objects.ObjectCompiler, "result", patient)


def recording(popen, started):
    class Recording(popen):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            started.append(self)

    return Recording


def test_workers_make_the_same_code_and_do_not_linger(workers, monkeypatch, tmp_path):
    started = []
    monkeypatch.setattr(subprocess, "Popen", recording(subprocess.Popen, started))
    with monkeypatch.context() as patch:
        leave_all_to_workers(patch)
        burnish.compile(encoder()).export_library(tmp_path / "workers.so")
    assert [each.returncode is None for each in started if "machine.py" in str(each.args)] == [False, False]
    monkeypatch.setattr(objects, "MOST_WORKERS", 0)
    burnish.compile(encoder()).export_library(tmp_path / "alone.so")
    assert (tmp_path / "workers.so").read_bytes() == (tmp_path / "alone.so").read_bytes()


def python_that(command, folder):
    (folder / "python").write_text(f"#!/bin/sh\nulimit -c 0\n{command}\n")
    (folder / "python").chmod(0o755)
    return str(folder / "python")


@pytest.mark.parametrize(
    "command",
    [
        "exit 1",
        "sleep 6000",
        f'echo Loading environment; {sys.executable} "$@"',
        "printf ready; read line; kill -9 $$",
        "printf ready; read line; echo Loading environment; sleep 6000",
        None,
    ],
)
@pytest.mark.sampled(every=2)
def test_a_lost_worker_costs_only_time(workers, command, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", python_that(command, tmp_path) if command else "/no/such/python")
    check(encoder(), tokens(2, 5))


def test_a_crash_in_llvm_is_an_error(workers, monkeypatch, tmp_path):
    monkeypatch.setattr(
        sys, "executable", python_that(f"printf ready; read line; kill -{signal.SIGABRT.value} $$", tmp_path)
    )
    leave_all_to_workers(monkeypatch)
    with pytest.raises(burnish.BuildError, match="LLVM crashed"):
        burnish.compile(dense())


def test_the_pieces_of_a_concat_or_a_split_are_one_kernel():
    names = [f"t{n}" for n in range(60)]
    text = f"""g (float[n, 480] x) => (y, {", ".join(names)}) {{
        {", ".join(names)} = Split<axis=1, num_outputs=60>(x)  y = Concat<axis=1>({", ".join(reversed(names))}) }}"""
    assert len(check(parse(text), {"x": normal(3, 480)}).get_lib().functions) <= 5

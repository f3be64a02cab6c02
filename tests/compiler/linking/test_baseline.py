"""Whatever CPU the C compiler is set for, the code that it makes for burnish runs on the architecture's oldest."""

import re
import shlex
import subprocess
import sys

import pytest
from cross import CROSS_GCC, QEMU, build_example, check_example, emulated, run_example
from models import dense
from ndk import needs_clang
from needs import needs

import burnish
from burnish.compiler.linking.toolchain import find_toolchain
from burnish.measuring.devices.install import _program
from burnish.target import HOST_TRIPLE

ZIG = shlex.join([sys.executable, "-m", "ziglang", "cc"])
OLDEST_X86 = ("qemu-x86_64", "-cpu", "qemu64,-pni,-cx16,-lahf-lm")
pytestmark = [emulated, needs("gcc")]


def wrapper(folder, command):
    """A compiler whose name and flags cannot be read off $CC, like a distribution's gcc that defaults to AVX2."""
    (path := folder / "compiler").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("command", "is_wrapped"),
    [
        ("gcc -march=x86-64-v4", True),
        ("gcc -mavx2 -mbmi2 -mlzcnt -mmovbe", True),
        pytest.param("clang -march=haswell -mavx512f", False, marks=needs_clang),
        (f"{ZIG} -target x86_64-linux-gnu -march=haswell", True),
        (f"{ZIG} -target x86_64-linux-gnu -mavx2", False),
    ],
    ids=["gcc -march", "gcc -mavx2", "clang", "zig -march", "zig -mavx2"],
)
@pytest.mark.sampled(every=2)
def test_the_oldest_x86_runs_its_own_library_and_refuses_a_newer_one(tmp_path, monkeypatch, command, is_wrapped):
    monkeypatch.setenv("CC", wrapper(tmp_path, command) if is_wrapped else command)
    burnish.compile(dense(), target="x86-64").export_library(tmp_path / "model.so")
    build_example(tmp_path, ["cc"])
    check_example(tmp_path, dense(), *OLDEST_X86)
    burnish.compile(dense(), target="x86-64-v3").export_library(tmp_path / "model.so")
    done = run_example(tmp_path, *OLDEST_X86)
    assert done.returncode == 1 and "CPU features that this machine lacks" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        f"{CROSS_GCC} -march=armv8.4-a+sve",
        f"{CROSS_GCC} -mcpu=neoverse-v1",
        pytest.param("clang --target=aarch64-linux-gnu -mcpu=neoverse-v1", marks=needs_clang),
        pytest.param(f"{ZIG} -target aarch64-linux-gnu -mcpu=neoverse_v1", id="zig"),
    ],
)
@pytest.mark.sampled(every=2)
def test_the_oldest_arm_runs_its_own_library(tmp_path, monkeypatch, command):
    monkeypatch.setenv("CC", command)
    burnish.compile(dense(), target="aarch64-linux").export_library(tmp_path / "model.so")
    build_example(tmp_path, [CROSS_GCC])
    check_example(tmp_path, dense(), *QEMU, "-cpu", "cortex-a53")


def uses_avx(path):
    return bool(re.search(r"\tv(mov|p?xor|add|mul)", subprocess.check_output(["objdump", "-d", path], text=True)))


def test_the_device_program_is_for_the_baseline_too(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc -mavx2")
    (tmp_path / "program").write_bytes(_program(find_toolchain(HOST_TRIPLE), HOST_TRIPLE))
    assert not uses_avx(tmp_path / "program")


@pytest.mark.parametrize(
    "command", ["gcc -march=haswell", pytest.param(f"{ZIG} -target x86_64-linux-gnu -march=haswell", id="zig")]
)
@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3"])
@pytest.mark.sampled(every=2)
def test_c_kernels_use_the_targets_features_and_not_the_compilers(tmp_path, monkeypatch, command, target):
    monkeypatch.setenv("CC", command)
    burnish.compile(dense(), target=target, backends=["c"]).export_library(tmp_path / "model.so")
    assert uses_avx(tmp_path / "model.so") == (target == "x86-64-v3")

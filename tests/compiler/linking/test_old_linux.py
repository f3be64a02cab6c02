"""Libraries for an old glibc, and for musl."""

import os
import re
import sys

import numpy as np
import pytest
from cross import QEMU, build_example, check_example, emulated, readelf
from models import assert_same, convnet, dense, encoder, normal, parse, reference
from needs import needs

import burnish
from burnish.target import find_target, runs_here

MACHINE = os.uname().machine


def rounding():
    """SSE2 has no instruction for these, and glibc has had `roundeven` only since 2.25."""
    return parse(
        """g (float[40] x, double[40] d) => (float[40] y, float16[40] h, double[40] e) {
            r = Round(x) f = Floor(x) y = Add(r, f) h = Cast<to=10>(x)
            s = Round(d) t = Exp(d) u = Pow(t, d) e = Add(s, u) }"""
    )


def newest_glibc(path):
    return max((int(a), int(b)) for a, b in re.findall(r"GLIBC_(\d+)\.(\d+)", readelf("--version-info", path)))


@needs("glibc")
@pytest.mark.parametrize("minor", [17, 28])
def test_no_symbol_is_newer_than_the_floor(tmp_path, monkeypatch, minor):
    monkeypatch.setenv("CC", "cc")  # which would link against this machine's glibc
    model, feeds = rounding(), {"x": normal(40) * 3, "d": np.float64(normal(40))}
    burnish.compile(model, target=f"{MACHINE}-linux-gnu.2.{minor}").export_library(tmp_path / "m.so")
    assert newest_glibc(tmp_path / "m.so") <= (2, minor)
    assert "libpthread.so.0" in readelf("--dynamic", tmp_path / "m.so")  # it was a library of its own until 2.34
    assert_same(burnish.load(tmp_path / "m.so").session(2).run(None, feeds), reference(model, feeds))


@emulated
def test_a_floor_for_another_architecture_with_a_cpu(tmp_path):
    model = convnet()
    burnish.compile(model, target="aarch64-linux-gnu.2.17,cortex-a76").export_library(tmp_path / "model.so")
    assert newest_glibc(tmp_path / "model.so") == (2, 17)
    build_example(tmp_path, ["aarch64-linux-gnu-gcc"])
    check_example(tmp_path, model, *QEMU)


@needs("glibc")
def test_a_floor_changes_nothing_but_the_link():
    assert runs_here(find_target(f"{MACHINE}-linux-gnu.2.17"))
    models = [burnish.compile(encoder(), target=f"{MACHINE}-linux-gnu{floor}") for floor in ("", ".2.17")]
    assert models[0].get_lib().get_source("llvm") == models[1].get_lib().get_source("llvm")


@pytest.mark.parametrize("version", ["2.12", "3.0"])
def test_a_floor_that_cannot_be_met_is_refused(version):
    with pytest.raises(burnish.OptionError, match=f"cannot link for glibc {version}; name a version from 2.17 on"):
        find_target(f"x86_64-linux-gnu.{version}")


def test_a_floor_needs_ziglang(tmp_path, monkeypatch):
    model = burnish.compile(dense(), target=f"{MACHINE}-linux-gnu.2.17")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(burnish.BuildError, match="needs ziglang"):
        model.export_library(tmp_path / "m.so")


@needs("musl")
def test_a_musl_library_runs_on_musl(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    model = convnet()
    burnish.compile(model, target=f"{MACHINE}-linux-musl", threads=2).export_library(tmp_path / "model.so")
    build_example(tmp_path, ["musl-gcc"])
    assert "ld-musl" in readelf("--program-headers", tmp_path / "example")
    check_example(tmp_path, model)

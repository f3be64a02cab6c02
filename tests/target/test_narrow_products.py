"""Products of 8-bit and of bfloat16 operands, on each instruction that a target may have for them."""

import re

import ml_dtypes
import numpy as np
import pytest
from cross import CROSS_GCC, QEMU, build_example, emulated, printed, run_example
from guarded import random_scheduler, run_guarded
from models import assert_same, normal, parse
from needs import needs

import burnish
from burnish.target import find_target, runs_here
from burnish.target.host import this_cpu

BYTES = np.random.default_rng(0).integers(-128, 128, (70, 37)).astype(np.int8)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-v2", r"\tpmaddwd"),
        ("skylake-server", r"vpmaddwd.*zmm"),
        ("alderlake", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("zen4", r"vpdpbusd.*zmm"),
        ("aarch64-linux", r"\tsmlal"),
        ("graviton2,+dotprod", r"\tsdot"),
        ("graviton3,+i8mm", r"\tusdot"),
    ],
)
def test_integer_products_use_the_best_instruction(target, instruction):
    model = parse("g (uint8[n, 64] x) => (y) { y = MatMulInteger(x, w) }", w=np.tile(BYTES[:64], 2)[:, :64])
    assembly = burnish.compile(model, target=target).get_lib().get_source("asm")
    assert len(re.findall(instruction, assembly)) >= 12
    assert not re.search(r"\t(movzwl|ldrh)\s.*\n.*\t(shll|orr)", assembly)  # a word of `a` is one load


@needs("x86-64")
@pytest.mark.parametrize("target", ["x86-64-v2", "native"])
@pytest.mark.parametrize("depth", [3, 6, 70])
def test_integer_products_are_exact_at_any_depth(target, depth):
    text = f"g (uint8[9, {depth}] x) => (y) <uint8 zero = {{201}}> {{ y = MatMulInteger(x, w, zero) }}"
    x = BYTES.T[:9, :depth].astype(np.uint8, order="C")
    for scheduler in ({}, {"scheduler": random_scheduler(depth)}):
        got = run_guarded(parse(text, w=BYTES[:depth]), {"x": x}, target=find_target(target, 3), **scheduler)
        assert_same(got, [(np.int32(x) - 201) @ BYTES[:depth]])


def on_arm(folder, model, target, cpu, **options):
    """The first four results, for an input of ones."""
    burnish.compile(model, target=target, **options).export_library(folder / "model.so")
    build_example(folder, [CROSS_GCC])
    return printed(run_example(folder, *QEMU, "-cpu", cpu))[0]


@emulated
@pytest.mark.parametrize(
    ("target", "cpu"),
    [("raspberry-pi-4", "cortex-a72"), ("graviton2,+dotprod", "cortex-a76"), ("graviton3,+i8mm", "max")],
)
def test_integer_products_are_exact_on_arm(tmp_path, monkeypatch, target, cpu):
    """Every sum counts, through its remainder, which a float32 prints exactly."""
    monkeypatch.setenv("CC", CROSS_GCC)
    text = """g (float[7, 70] ones) => (y) <uint8 zero = {3}, int32 prime = {997}, int64[1] axes = {1}> {
        f = Mul(ones, values)  x = Cast<to=2>(f)  m = MatMulInteger(x, w, zero)
        r = Mod(m, prime)  s = ReduceSum(r, axes)  y = Cast<to=1>(s) }"""
    x = BYTES.T[:7].astype(np.uint8)
    want = ((np.int64(x) - 3) @ BYTES % 997).sum(1)[:4]
    assert on_arm(tmp_path, parse(text, values=np.float32(x), w=BYTES), target, cpu).tolist() == want.tolist()


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float64)


@emulated
def test_bfloat16_on_arm(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", CROSS_GCC)
    x, w = normal(5, 24), normal(24, 20) / 5
    model = parse("g (float[5, 24] ones) => (y) { x = Mul(ones, values)  y = MatMul(x, w) }", values=x, w=w)
    got = on_arm(tmp_path, model, "graviton3", "max", precision="bf16")
    np.testing.assert_allclose(got, (rounded(x) @ rounded(w))[0, :4], rtol=0, atol=2e-5)


@needs("x86-64")
def test_bfloat16_rounds_the_operands_and_sums_in_float32():
    """Where this CPU lacks the instruction, that must be said, and only the code for one that has it is checked."""
    x, w, k = normal(2, 6, 9, 10), normal(14, 6, 2, 2), normal(14, 19)
    text = """g (float[n, 6, 9, 10] x) => (c, y) {
        c = Conv<strides=[1, 2]>(x, w)  t = Transpose<perm=[0, 2, 3, 1]>(c)  y = MatMul(t, k) }"""
    model = parse(text, w=w, k=k)
    assert "vdpbf16ps" in burnish.compile(model, target="zen4", precision="bf16").get_lib().get_source("asm")
    if "avx512bf16" not in this_cpu().features or not runs_here(find_target("x86-64-v4")):
        with pytest.raises(burnish.OptionError, match="needs the CPU feature avx512bf16"):
            burnish.compile(model, precision="bf16")
        return
    windows = np.lib.stride_tricks.sliding_window_view(rounded(x), (2, 2), (2, 3))[:, :, :, ::2]
    for backends in ("native", "c"):
        c, y = burnish.compile(model, precision="bf16", backends=backends).session().run(None, {"x": x})
        want = np.einsum("nchwij,ocij->nohw", windows, rounded(w)), rounded(c).transpose(0, 2, 3, 1) @ rounded(k)
        assert_same([c, y], list(map(np.float32, want)), tolerance=1e-6)


def test_bfloat16_is_no_default_and_is_refused_without_the_instruction():
    model = parse("g (float[5, 24] x) => (y) { y = MatMul(x, w) }", w=normal(24, 20))
    assert "bf16" not in burnish.compile(model, target="zen4").get_lib().get_source("asm")
    for target in ("zen3", "icelake-server", "x86-64-v4", "graviton2"):
        with pytest.raises(burnish.OptionError, match=r"precision bf16 needs the CPU feature .*bf16, which .* lacks"):
            burnish.compile(model, target=target, precision="bf16")
    with pytest.raises(burnish.OptionError, match=r"no precision 'bf17'.*did you mean 'bf16'"):
        burnish.compile(model, precision="bf17")

"""Other CPUs: their assembly, their results under emulation, and the refusal of what this one cannot run."""

import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from assembly import STACK, product_loops
from cross import CROSS_GCC, QEMU, build_example, check_example, emulated, printed, run_example
from guarded import run_guarded
from huggingface_hub import hf_hub_download
from models import assert_same, convnet, dense, encoder, normal, parse, reference, residual_layers
from needs import needs
from random_graphs import random_graph

import burnish
from burnish.target import find_target, runs_here
from burnish.target.catalogue import CPUS, PRODUCTS

NEON_FMA, AVX512_FMA = r"fmla\s+v\d+\.4s", r"vfmadd\d+ps.*zmm"
ARM_CPUS = {CPUS[name].cpu: name for name in PRODUCTS if CPUS[name].architecture == "aarch64"}
ARM_TARGETS = ["aarch64-linux", "aarch64-android", *ARM_CPUS.values()]


def assembly(model, target):
    return burnish.compile(model, target=target).get_lib().get_source("asm")


def check_products(model, target, fma, **options):
    """Every contraction has loops of vector FMAs, and none of these touches the stack."""
    library = burnish.compile(model, target=target, threads=4, **options).get_lib()
    names = [name for name in library.functions if "contraction" in name]
    assert names
    for name in names:
        loops = product_loops(library.get_source("asm", name), fma)
        assert len(loops) >= name.count("contraction"), name
        assert not [loop for loop in loops if re.search(STACK, loop)], name


@pytest.mark.parametrize(
    ("target", "fma", "accumulators", "steps"),
    [("x86-64-v3", r"vfmadd\d+ps.*ymm", 12, 4), ("x86-64-v4", AVX512_FMA, 24, 4), ("aarch64-linux", NEON_FMA, 20, 2)],
)
def test_the_product_loop_is_vector_fma_with_no_spills(target, fma, accumulators, steps):
    model = parse("g (float[120, 256] x) => (y) { m = MatMul(x, w) y = Gelu(m) }", w=normal(256, 384))
    (loop,) = product_loops(assembly(model, target), fma)
    assert len(re.findall(fma, loop)) == steps * accumulators
    assert not re.search(STACK, loop)


def test_a_strided_convolution_does_not_spill_on_arm():
    """It did with 24 accumulators."""
    text = "g (float[1, 64, 56, 56] x) => (y) { c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w, b) y = Relu(c) }"
    check_products(parse(text, w=normal(128, 64, 3, 3), b=normal(128)), "aarch64-linux", NEON_FMA)


@pytest.mark.slow
@pytest.mark.parametrize("target", ARM_TARGETS)
def test_no_product_of_a_residual_network_spills_on_arm(target):
    check_products(residual_layers(), target, NEON_FMA)


@pytest.mark.slow
@pytest.mark.parametrize("target", ARM_TARGETS)
@needs("model hub")
def test_no_product_of_minilm_spills_on_arm(target):
    minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for dims in ({}, {"batch_size": 1, "sequence_length": 128}):
        check_products(minilm, target, NEON_FMA, dims=dims)


def test_avx512_masks_its_tails():
    tail = assembly(parse("g (float[n] x) => (y) { y = Sigmoid(x) }"), "x86-64-v4")
    assert re.search(r"vmovups\s+%zmm\d+, \S+ \{%k\d\}", tail)


@pytest.mark.parametrize("target", ["x86-64-v4", "zen4"])
@needs("x86-64")
def test_avx512_code_runs_where_the_cpu_has_it_and_is_refused_elsewhere(target):
    if runs_here(found := find_target(target, 3)):
        for seed in range(7000, 7008):
            model, feeds = random_graph(seed, seed % 2 == 1)
            assert_same(run_guarded(model, feeds, target=found), reference(model, feeds))
    else:
        with pytest.raises(burnish.LibraryError, match=r"features that this machine lacks:.* avx512"):
            burnish.compile(dense(), target=target).session()


@emulated
def test_missing_cpu_features_are_refused_not_executed(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # numpy would obey it, whatever the emulated CPU
    burnish.compile(convnet(), target="x86-64-v3").export_library(tmp_path / "model.so")
    build_example(tmp_path, ["cc"])
    for command in (["./example"], [sys.executable, "-c", "import burnish; burnish.load('model.so')"]):
        done = subprocess.run(
            ["qemu-x86_64", "-cpu", "Nehalem", *command], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 1
        assert "needs CPU features that this machine lacks: avx avx2 fma" in done.stderr


@emulated
def test_arms_optional_features_are_run_or_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", CROSS_GCC)
    target = "graviton4,+lse,+dotprod,+i8mm,+bf16,+sve2"
    burnish.compile(encoder(), target=target).export_library(tmp_path / "model.so")
    build_example(tmp_path, [CROSS_GCC])
    check_example(tmp_path, encoder(), *QEMU, "-cpu", "max")
    lacking = {"cortex-a53": "lse fullfp16 dotprod i8mm bf16 sve sve2", "cortex-a76": "i8mm bf16 sve sve2"}
    for cpu, features in (lacking | {"a64fx": "dotprod i8mm bf16 sve2"}).items():
        done = run_example(tmp_path, *QEMU, "-cpu", cpu)
        assert (done.returncode, f"this machine lacks: {features};" in done.stderr) == (1, True), done.stderr


@emulated
@pytest.mark.parametrize(
    ("target", "chosen", "emulator"),
    [
        ("x86-64-v2", "cc", ["qemu-x86_64", "-cpu", "Nehalem"]),
        ("raspberry-pi-4", CROSS_GCC, [*QEMU, "-cpu", "cortex-a72"]),
        pytest.param("graviton4", "", [*QEMU, "-cpu", "cortex-a53"], id="zig"),
    ],
)
def test_results_on_another_cpu(tmp_path, monkeypatch, target, chosen, emulator):
    monkeypatch.setenv("CC", chosen)
    for model in (encoder(), convnet()):
        burnish.compile(model, target=target).export_library(tmp_path / "model.so")
        build_example(tmp_path, [chosen or CROSS_GCC])
        check_example(tmp_path, model, *emulator)
    if chosen != "cc":
        with pytest.raises(burnish.LibraryError, match="built for aarch64, and this machine is x86_64"):
            burnish.load(tmp_path / "model.so")


@emulated
@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["", CROSS_GCC], ids=["zig", "gcc"])
def test_a_model_over_2_gb_links_for_arm_and_runs(tmp_path, monkeypatch, chosen):
    """The example feeds the index 1, whose negative is each table's last row."""
    monkeypatch.setenv("CC", chosen)
    rows, columns, tables = 180_000, 1024, range(3)
    gathers = " ".join(f"y{n} = Gather(table{n}, last)" for n in tables)
    model = parse(f"g (int64[1] x) => (y0, y1, y2) {{ last = Neg(x) {gathers} }}")
    try:
        with (tmp_path / "weights").open("wb") as file:
            for n in tables:
                tensor = model.graph.initializer.add(name=f"table{n}", data_type=1, dims=[rows, columns])
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in {"location": "weights", "offset": file.tell()}.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.seek(4 * (rows - 1) * columns, 1)
                file.write(normal(columns, seed=n).tobytes())
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        burnish.compile(tmp_path / "model.onnx", target="aarch64-linux").export_library(tmp_path / "model.so")
        assert (tmp_path / "model.so").stat().st_size > 2**31
        build_example(tmp_path, [CROSS_GCC])
        want = [normal(columns, seed=n)[:4] for n in tables]
        np.testing.assert_allclose(printed(run_example(tmp_path, *QEMU)), want, rtol=1e-6)  # it prints seven digits
    finally:
        shutil.rmtree(tmp_path)

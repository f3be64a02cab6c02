"""Libraries with code for several CPUs."""

import json
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from amx import WITH_AMX
from contrib_nodes import integers, one_node
from cross import emulated, readelf
from decoders import decoder
from models import assert_same, dense, needs_dnnl, normal, parse, reference
from needs import needs
from records import invoke

import burnish
import burnish.tuning
from burnish.cli.commands import app
from burnish.compiler.pipeline import Compilation, run_passes
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_model import DeviceModel
from burnish.model import manifest_of
from burnish.options import Options
from burnish.records.lines import write_records
from burnish.records.record import Record
from burnish.runtime.library import LibraryFile
from burnish.target import find_target, runs_here, variant_name, variants_of
from burnish.version import CODE_REVISION

X86 = ["x86-64-v4+avx512vnni", "x86-64-v4", "x86-64-v3", "x86-64-v2"]
ARM = ["aarch64-linux+dotprod+i8mm", "aarch64-linux+dotprod", "aarch64-linux"]
RUNNABLE = [variant_name(each) for each in variants_of(find_target("x86-64-any")) if runs_here(each)]
TWO = ["x86-64", "x86-64-v2"]  # quick to compile and link, and any machine runs both
on_x86 = needs("x86-64", "glibc")


def mixed():
    """A convolution that suits Winograd's method, and products of floats and of bytes that end in part of a strip."""
    text = """g (float[1, 32, 12, 12] image, float[7, 50] x, uint8[7, 70] q) => (c, y, z) {
        c = Conv<pads=[1, 1, 1, 1]>(image, filters)  y = MatMul(x, w)  z = MatMulInteger(q, codes) }"""
    codes = np.random.default_rng(0).integers(-128, 128, (70, 100)).astype(np.int8)
    return parse(text, filters=normal(32, 32, 3, 3) / 17, w=normal(50, 72), codes=codes)


FEEDS = {"image": normal(1, 32, 12, 12), "x": normal(7, 50), "q": np.arange(490).astype(np.uint8).reshape(7, 70)}


def check_mixed(session):
    *floats, _ = reference(mixed(), FEEDS)  # Without VNNI, onnxruntime's integer sums saturate.
    codes = onnx.numpy_helper.to_array(mixed().graph.initializer[-1])
    assert_same(session.run(None, FEEDS), [*floats, np.int32(FEEDS["q"]) @ codes])


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    def library(target):
        if not (path := tmp_path_factory.getbasetemp() / f"{target}.so").exists():
            burnish.compile(mixed(), target=target, threads=2).export_library(path)
        return path

    return library


@pytest.mark.parametrize(
    ("target", "names", "triple"),
    [
        ("x86-64-any", X86, "x86_64-unknown-linux-gnu.2.17"),
        ("aarch64-any", ARM, "aarch64-unknown-linux-gnu.2.17"),
        ("x86_64-linux-gnu.2.28,x86-64-any", X86, "x86_64-unknown-linux-gnu.2.28"),
        ("x86_64-linux-musl,x86-64-any", X86, "x86_64-unknown-linux-musl"),
        ("x86_64-windows,x86-64-any", X86, "x86_64-unknown-windows-gnu"),
        ("x86-64-any,-avx512f", X86[2:], "x86_64-unknown-linux-gnu.2.17"),
        (["x86-64-v2", "x86-64-v4", "x86-64-v2"], ["x86-64-v4", "x86-64-v2"], "x86_64-unknown-linux-gnu"),
        (["alderlake", "x86-64-any"], [*X86[:2], "x86-64-v3+avxvnni", *X86[2:]], "x86_64-unknown-linux-gnu.2.17"),
    ],
)
def test_names_stand_for_variants_with_the_best_first(target, names, triple):
    variants = variants_of(find_target(target, 3))
    assert list(map(variant_name, variants)) == names
    assert {(each.triple, each.threads) for each in variants} == {(triple, 3)}


def test_targets_with_the_same_features_are_one_and_a_named_cpu_wins():
    assert find_target(["x86-64-v3", "zen3", "zen2"]) == find_target(["zen3"]) == find_target("zen3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ["x86-64-v3", "aarch64-any"]}, "two architectures, x86_64-linux-gnu and aarch64-linux-gnu"),
        ({"target": ["x86-64-v3", "x86_64-windows"]}, "two systems, .* as in x86_64-windows-gnu,x86-64"),
        ({"target": ["x86-64-any", "x86_64-linux-musl"]}, "two systems"),
        ({"target": "aarch64-linux-musl,x86-64-any"}, "x86-64-any is a CPU for x86_64"),
        ({"target": ["wasm32", "wasm32,+relaxed-simd"]}, "cannot hold several variants"),
        ({"target": []}, "list of targets is empty"),
        ({"target": "x86_64-any"}, "did you mean 'x86-64-any'"),
        ({"target": ["zen4", "zen3"], "precision": "bf16"}, "x86-64-v3/znver3 lacks"),
    ],
)
def test_bad_lists_are_refused(options, message):
    with pytest.raises(burnish.OptionError, match=message):
        burnish.compile(dense(), **options)


@on_x86
def test_a_session_runs_the_best_variant_or_the_one_that_is_named(libraries, monkeypatch):
    model = burnish.load(libraries("x86-64-any"))
    assert model.session().variant == RUNNABLE[0]
    for name in RUNNABLE:
        monkeypatch.setenv("BURNISH_VARIANT", name)
        session = model.session()
        assert session.variant == name
        check_mixed(session)
    monkeypatch.setenv("BURNISH_VARIANT", "x86-64-v9")
    with pytest.raises(burnish.LibraryError, match=re.escape(f"'x86-64-v9', and the library has only: {X86[0]} ")):
        model.session()


@on_x86
def test_each_variant_has_its_own_instructions_and_glibc_is_old(libraries):
    root = burnish.load(libraries("x86-64-any")).get_lib()
    wanted = [r"vpdpbusd.*zmm", r"vpmaddwd.*zmm", r"vpmaddwd.*ymm", r"\tpmaddwd"]
    for variant, instruction in zip(LibraryFile(libraries("x86-64-any")).manifest.variants, wanted, strict=True):
        assert re.search(instruction, root.get_source("asm", variant.kernels[-1]))
    versions = re.findall(r"GLIBC_2\.(\d+)", readelf("--version-info", libraries("x86-64-any")))
    assert max(map(int, versions)) <= 17


@pytest.mark.parametrize(("target", "points", "sums"), [("x86-64-any", 16, []), ("aarch64-any", 36, [100 * 4])])
def test_weights_are_stored_once(libraries, target, points, sums):
    """Columns are padded to strips of 16, and bytes to words. Arm's `sdot` also needs the sums of the columns."""
    sizes = [entry.bytes for entry in LibraryFile(libraries(target)).manifest.constants]
    assert sizes == [points * 32 * 32 * 4, 50 * 80 * 4, 72 * 112, *sums]


@on_x86
def test_4_bit_weights_are_stored_once_and_serve_every_variant(monkeypatch):
    sizes = {"K": 64, "N": 20, "bits": 4, "block_size": 32, "accuracy_level": 4}
    model, feeds = one_node(
        "MatMulNBits", [normal(5, 64), integers(np.uint8, 20, 2, 16), normal(20, 2)], shapes={0: (5, 64)}, **sizes
    )
    several, one = (burnish.compile(model, target=name) for name in ("x86-64-any", "x86-64-v2"))
    assert manifest_of(several).weight_bytes == manifest_of(one).weight_bytes
    for name in RUNNABLE:
        monkeypatch.setenv("BURNISH_VARIANT", name)
        assert_same(several.session().run(None, feeds), reference(model, feeds))


def test_variants_share_the_kernels_that_have_no_use_for_their_features(libraries):
    manifest = LibraryFile(libraries("aarch64-any")).manifest
    assert [len(set(names)) for names in zip(*(each.kernels for each in manifest.variants), strict=True)] == [1, 1, 3]
    assert len(manifest.kernels) == 5


@on_x86
def test_a_variant_with_amx_has_float_products_of_its_own(tmp_path, monkeypatch):
    x, w, targets = normal(128, 256), normal(256, 250), [WITH_AMX, "x86-64-v4", "x86-64-v2"]
    model = parse("g (float[m, 256] x) => (y) { y = MatMul(x, w) }", w=w)
    burnish.compile(model, target=targets).export_library(path := tmp_path / "model.so")
    loaded, manifest = burnish.load(path), LibraryFile(path).manifest
    sources = (loaded.get_lib().get_source("asm", each.kernels[0]) for each in manifest.variants)
    assert ["tdpbf16ps" in each for each in sources] == [True, False, False]
    assert len(manifest.constants) == 1
    for variant in filter(runs_here, variants_of(find_target(targets))):
        monkeypatch.setenv("BURNISH_VARIANT", variant_name(variant))
        for rows in (x[:1], x):
            assert_same(loaded.session().run(None, {"x": rows}), [np.float32(np.float64(rows) @ w)], tolerance=2e-6)


@on_x86
def test_inspect_lists_the_variants(libraries, monkeypatch):
    text = invoke(app, "inspect", libraries("x86-64-any")).stdout
    assert re.findall(r"^variant +(\S+)", text, re.MULTILINE) == X86
    assert f"this machine would run {RUNNABLE[0]}\n" in text
    assert "this machine would run none" in invoke(app, "inspect", libraries("aarch64-any")).stdout
    monkeypatch.setenv("BURNISH_VARIANT", "x86-64-v2")
    report = json.loads(invoke(app, "inspect", libraries("x86-64-any"), "--json").stdout)
    assert (report["format"], report["variant_here"]) == (3, "x86-64-v2")


@emulated
@pytest.mark.parametrize(
    ("target", "cpu", "name"),
    [
        ("x86-64-any", "Nehalem", "x86-64-v2"),
        ("x86-64-any", "Haswell", "x86-64-v3"),
        ("aarch64-any", "cortex-a53", ARM[2]),
        ("aarch64-any", "neoverse-n1", ARM[1]),
        ("aarch64-any", "max", ARM[0]),
    ],
)
def test_other_cpus_get_their_variants(libraries, monkeypatch, target, cpu, name):
    monkeypatch.setenv("QEMU_CPU", cpu)
    file = LibraryFile(libraries(target))
    with Device("qemu://", file.manifest.triple) as device:
        session = DeviceModel(file, device).session()
        assert session.variant == name
        check_mixed(session)


@emulated
@pytest.mark.parametrize(
    ("cpu", "forced", "message"),
    [
        ("Conroe", "", "the library needs CPU features that this machine lacks: sse4.1 sse4.2 popcnt;"),
        ("SandyBridge", "x86-64-v3", "is 'x86-64-v3', which needs CPU features that this machine lacks: avx2 fma"),
    ],
)
def test_a_c_program_is_told_what_its_cpu_lacks(libraries, tmp_path, cpu, forced, message):
    library = libraries("x86-64-any")
    (tmp_path / "main.c").write_text(f"""#include <stdio.h>
        #include "{library.with_suffix(".h")}"
        int main(void) {{
            burnish_error error;
            burnish_session *session;
            int status = model_session_create(1, &session, &error);
            puts(status ? error.message : model_session_variant(session));
            return status;
        }}""")
    subprocess.run(["cc", "main.c", library], cwd=tmp_path, check=True)
    command, variables = ["qemu-x86_64", "-cpu", cpu, "./a.out"], os.environ | {"BURNISH_VARIANT": forced}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 4 and message in done.stdout


def plans_with(tmp_path, model, schedules):
    """Each variant's plan for a model's only kernel, given a record's decisions for some of them."""
    (task,) = burnish.tuning.extract_tasks(model, target="x86-64-v3", threads=2)
    records = [
        Record(f"{name}/generic", 2, task.work, schedule, CODE_REVISION, 0.0, default={})
        for name, schedule in schedules.items()
    ]
    write_records(tmp_path / "tuned.jsonl", records)
    options = Options(target=X86[1:], threads=2, records=[tmp_path / "tuned.jsonl"])
    return [
        plan for each in run_passes(model, Compilation(options), "import", "schedule") for plan in each.plans.values()
    ]


def test_records_apply_to_each_variant_unless_they_need_other_weights(tmp_path):
    conv = parse("g (float[1, 64, 30, 30] x) => (y) { y = Conv(x, w) }", w=normal(64, 64, 3, 3))
    schedules = {"x86-64-v3": {"winograd": 2, "contraction.rows": 2}, "x86-64-v2": {"winograd": 4}}
    plans = plans_with(tmp_path, conv, schedules)
    assert [(plan.values["winograd"], plan.source) for plan in plans] == [
        (2, "default"),
        (2, "records"),
        (2, "default"),
    ]
    assert [plan.values["contraction.rows"] == 2 for plan in plans] == [False, True, False]

    product = parse("g (float[256, 256] x) => (y) { y = MatMul(x, w) }", w=normal(256, 256))
    schedules = {
        "x86-64-v4": {"contraction.pairing": 1},
        "x86-64-v3": {"contraction.pairing": 0, "contraction.rows": 3},
    }
    assert [plan.source for plan in plans_with(tmp_path, product, schedules)] == ["default", "records", "default"]
    assert plans_with(tmp_path, product, {"x86-64-v4": {"contraction.rows": 3}})[0].source == "records"


def test_tiling_that_would_leave_the_weights_unpacked_needs_all_variants(tmp_path):
    text = "g (float[4, 512, 32] x) => (y) { m = MatMul(x, w)  y = Softmax(m) }"
    model = parse(text, w=normal(4, 32, 512))
    for tiled, axes in ((X86[1:], 1), (X86[2:], 0)):
        schedules = {name: {"tile_axes": int(name in tiled)} for name in X86[1:]}
        assert [plan.values["tile_axes"] for plan in plans_with(tmp_path, model, schedules)] == [axes] * 3


@on_x86
@pytest.mark.parametrize("backends", ["c", pytest.param("dnnl,native", marks=needs_dnnl)])
def test_other_back_ends_serve_every_variant(monkeypatch, backends):
    model, feeds = dense(), {"x": normal(5, 24)}
    compiled = burnish.compile(model, target=TWO, backends=backends)
    assert len(manifest_of(compiled).constants) == len(manifest_of(burnish.compile(model, backends=backends)).constants)
    for name in TWO:
        monkeypatch.setenv("BURNISH_VARIANT", name)
        assert_same(compiled.session().run(None, feeds), reference(model, feeds))


@on_x86
def test_the_commands_take_the_flag_twice(tmp_path, monkeypatch):
    onnx.save(dense(), path := tmp_path / "m.onnx")
    flags = ["--target", TWO[0], "--target", TWO[1]]
    invoke(app, "compile", path, *flags, "--build-func", "wheel", "-o", tmp_path / "several.whl")
    zipfile.ZipFile(next(tmp_path.glob("several-*.whl"))).extractall(tmp_path)
    program = "import several; print(several.session().variant)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "x86-64-v2\n"
    monkeypatch.setenv("BURNISH_VARIANT", "x86-64")
    assert invoke(app, "verify", tmp_path / "several/model.so", "--against", path).exit_code == 0
    assert "# variant x86-64-v2\n" in invoke(app, "inspect", path, *flags, "--after", "schedule").stdout
    monkeypatch.setenv("BURNISH_VARIANT", "x86-64-v3")
    for command in ("tune", "profile"):
        with pytest.raises(burnish.OptionError, match="the target has only: x86-64-v2 x86-64"):
            invoke(app, command, path, *flags)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "variant"), [("x86_64-windows,x86-64-any", RUNNABLE[:1]), ("x86_64-linux-musl", ["x86-64"])]
)
def test_a_library_for_another_system_is_tuned_here(tmp_path, target, variant):
    model = parse("g (float[64, 96] x) => (y) { y = MatMul(x, w) }", w=normal(96, 80))
    options = {"target": target, "db": tmp_path / "t.db", "threads": 1}
    tuned_for = burnish.tune(model, trials=4, **options).tuned_for  # the target of `compile --tune`
    assert (tuned_for.triple, [variant_name(tuned_for)]) == (find_target(target).triple, variant)
    manifest = manifest_of(burnish.compile(model, **options))
    (kernels,) = (each.kernels for each in manifest.variants if each.name in variant)
    assert [kernel.name for kernel in manifest.kernels if kernel.source == "database"] == kernels


@on_x86
@pytest.mark.slow
def test_the_variant_that_would_run_is_tuned_and_profiled(tmp_path, monkeypatch):
    onnx.save(parse("g (float[64, 96] x) => (y) { y = MatMul(x, w) }", w=normal(96, 80)), path := tmp_path / "m.onnx")
    monkeypatch.setenv("BURNISH_VARIANT", "x86-64-v2")
    flags = ["--target", "x86-64-any", "--db", tmp_path / "t.db", "--threads", 1]
    assert "tuned the variant x86-64-v2" in invoke(app, "tune", path, "--trials", 8, *flags).stderr
    kernels = json.loads(invoke(app, "inspect", path, *flags, "--json").stdout)["kernels"]
    assert [kernel["source"] for kernel in kernels] == ["default", "default", "database"]
    profile = json.loads(invoke(app, "profile", path, *flags, "--time", "0.1s", "--json").stdout)
    assert (profile["cpu"], profile["kernels"][0]["source"]) == ("x86-64-v2/generic", "database")


@on_x86
@pytest.mark.slow
def test_every_variant_generates_the_same_text(monkeypatch):
    model, prompt = decoder(in_place=True), [1, 5, 3]
    want = list(burnish.generate(burnish.compile(model).session(), prompt, max_new_tokens=6))
    compiled = burnish.compile(model, target="x86-64-any")
    for name in RUNNABLE:
        monkeypatch.setenv("BURNISH_VARIANT", name)
        assert list(burnish.generate(compiled.session(), prompt, max_new_tokens=6)) == want

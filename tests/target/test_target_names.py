"""What `target` may be, and that each name means what LLVM and the runtime take it to."""

import pickle
import re
import subprocess
import sys

import pytest
from models import normal, parse

import burnish
from burnish.compiler.codegen.machine import compile_object
from burnish.model import manifest_of
from burnish.records.describe import describe_cpu
from burnish.runtime.header import C_FOLDER
from burnish.target import FEATURES, KIB, PRESETS, find_target, runs_here
from burnish.target.catalogue import CPUS, EXTRAS, best_preset


@pytest.mark.parametrize(
    ("name", "key", "vector_bytes", "registers", "l1_kib", "l2_kib"),
    [
        ("x86-64", "x86-64/generic", 16, 16, 32, 256),
        ("x86-64-v2", "x86-64-v2/generic", 16, 16, 32, 256),
        ("x86-64-v3", "x86-64-v3/generic", 32, 16, 32, 512),
        ("x86-64-v4", "x86-64-v4/generic", 64, 32, 32, 1024),
        ("aarch64-linux", "aarch64-linux/generic", 16, 32, 64, 512),
        ("aarch64-android", "aarch64-android/generic", 16, 32, 32, 256),
        ("zen3", "x86-64-v3/znver3", 32, 16, 32, 512),
        ("sapphirerapids", "x86-64-v4/sapphirerapids", 64, 32, 48, 2048),
        ("graviton4", "aarch64-linux/neoverse-v2", 16, 32, 64, 2048),
        ("raspberry-pi-5", "aarch64-linux/cortex-a76", 16, 32, 64, 512),
        ("aarch64-android,cortex-a76", "aarch64-android/cortex-a76", 16, 32, 64, 512),
        ("aarch64-linux-gnu,neoverse-v1,+sve", "aarch64-linux+fullfp16+sve/neoverse-v1", 16, 32, 64, 1024),
        ("zen4,-avx512f", "x86-64-v3/znver4", 32, 16, 32, 1024),
        ("x86-64-v2,+avx", "x86-64-v2+avx/generic", 32, 16, 32, 256),
    ],
)
def test_what_a_name_stands_for(name, key, vector_bytes, registers, l1_kib, l2_kib):
    """The keys are in users' databases."""
    target = find_target(name, 3)
    assert (describe_cpu(target), target.vector_bytes, target.registers) == (key, vector_bytes, registers)
    assert (target.l1_bytes, target.l2_bytes, target.threads) == (l1_kib * KIB, l2_kib * KIB, 3)
    assert pickle.loads(pickle.dumps(target)) == target


@pytest.mark.parametrize(
    "names",
    [
        ("aarch64-linux", "aarch64-unknown-linux-gnu", "arm64-linux-gnu,generic,+neon", "graviton2,generic"),
        ("aarch64-android", "aarch64-linux-android", "aarch64-none-linux-android"),
        ("graviton3", "neoverse-v1", "aarch64-linux-gnu, neoverse-v1", "graviton3,+sve2,-fullfp16"),
        ("x86-64-v3", "x86_64-pc-linux-gnu,x86-64-v3", "x86-64-v4,-avx512f", "x86-64-v2,+avx2,+fma,+f16c,+bmi,+bmi2"),
        ("zen5", "x86_64-linux-gnu,znver5,+sse2"),
    ],
)
def test_spellings_of_one_target(names):
    assert len({find_target(name) for name in names}) == 1


@pytest.mark.parametrize("name", ["aarch64-linux-musl", "x86_64-linux-android", "aarch64-linux-android29"])
def test_a_triples_system_outlives_its_cpu_and_features(name):
    rest = ",zen3,-fma" if name.startswith("x86") else ",graviton2,+dotprod"
    target = find_target(name + rest)
    assert (target.triple, runs_here(target)) == (name.replace("-", "-unknown-", 1), False)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gravitron3", "no target 'gravitron3'; did you mean 'graviton3'"),
        ("RaspberryPi5", "did you mean 'raspberry-pi-5'"),
        ("android", "did you mean 'aarch64-android'"),
        ("amd64", "did you mean 'x86-64'"),
        ("arm64", "did you mean 'aarch64-any'"),
        ("aarch64-unknown-linux-gun", "did you mean 'aarch64-unknown-linux-gnu'"),
        ("", "choose from 'native', .*'graviton2'"),
        ("armv7-linux-gnueabihf", "x86_64 and aarch64 on Linux and Android"),
        ("arm64-apple-darwin", "x86_64 and aarch64 on Linux and Android"),
        ("aarch64-linux-gnu -mcpu=cortex-a76", "put commas between"),
        ("aarch64-linux-gnu,neoverse_n1", "no CPU 'neoverse_n1' for aarch64; did you mean 'neoverse-n1'"),
        ("aarch64-linux-gnu,zen3", "zen3 is a CPU for x86_64"),
        ("aarch64-linux-gnu,dotprod", r"write a feature as \+dotprod"),
        ("graviton3,+dotprd", "no feature 'dotprd' .* did you mean 'dotprod'"),
        ("graviton3,+avx2", "no feature 'avx2' that burnish uses on aarch64"),
        ("graviton3,-neon", "cannot do without neon"),
        ("zen3,+avx2,zen4", "'zen4' is out of place"),
        ("zen3,+avx2,", "'' is out of place"),
    ],
)
def test_a_wrong_name_gets_a_suggestion(name, message):
    with pytest.raises(burnish.OptionError, match=message):
        burnish.compile(parse("g (float[4] x) => (y) { y = Relu(x) }"), target=name)


def test_a_named_cpu_finds_what_was_tuned_on_it(monkeypatch):
    monkeypatch.delenv("BURNISH_HUB")
    weights = {"w": normal(1000, 1280)}
    model = parse("g (float[1, 1280] x) => (y) { y = Gemm<transB=1>(x, w) }", **weights)
    sources = [
        manifest_of(burnish.compile(model, target=name, threads=2)).kernels[0].source for name in ("zen3", "haswell")
    ]
    assert sources == ["hub", "default"]


def test_llvm_knows_every_cpu_and_feature(capfd):
    """It would print a warning."""
    for target in (*CPUS.values(), *PRESETS.values()):
        source = f'target triple = "{target.triple}"\ndefine void @f() "tune-cpu"="{target.llvm_model}" {{ ret void }}'
        compile_object(source, target.architecture, FEATURES[target.architecture])
    assert capfd.readouterr().err == ""


def test_the_runtime_can_check_every_feature():
    checked = re.findall(r'^    \{"([\w.-]+)",', (C_FOLDER / "cpu.c").read_text(), flags=re.MULTILINE)
    assert sorted(checked) == sorted([*FEATURES["x86_64"], *FEATURES["aarch64"]])  # WebAssembly's engine checks its own


def test_each_x86_cpu_has_the_features_that_clang_gives_it():
    """Those of its preset, and of the next one not all."""

    def by_clang(cpu):
        command = [sys.executable, "-m", "ziglang", "clang", "--target=x86_64-linux-gnu", f"-march={cpu}"]
        text = subprocess.check_output([*command, "-dM", "-E", "-x", "c", "/dev/null"], text=True)
        return {name for name in FEATURES["x86_64"] if f"__{name.upper().replace('.', '_')}__ " in text}

    for cpu in {each.cpu for each in CPUS.values() if each.architecture == "x86_64"}:
        present = by_clang(cpu)
        assert {*CPUS[cpu].features} == {*best_preset("x86_64", present).features, *(present & {*EXTRAS})}, cpu


@pytest.mark.parametrize(
    ("name", "triple"), [("aarch64-alpine-linux-musl", "aarch64-musl"), ("x86_64-redhat-linux", "x86_64-gnu")]
)
def test_any_vendor_will_do(name, triple):
    assert find_target(name).triple == triple.replace("-", "-unknown-linux-")

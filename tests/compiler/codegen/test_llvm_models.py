"""The CPU models that LLVM is asked to tune for. A bad one aborts the process, or switches instructions on."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from llvmlite import binding
from models import convnet, encoder, parse
from paths import SUPPORT

import burnish
from burnish.compiler.codegen.llvm import Definition, emit_module
from burnish.compiler.codegen.machine import compile_assembly
from burnish.measuring.devices.cpu import DeviceCpu
from burnish.records.describe import describe_cpu
from burnish.target import FEATURES, PRESETS, find_target
from burnish.target.catalogue import CPUS

NAMES = [*PRESETS, *CPUS]
NAME_BY_MODEL = {(target.architecture, target.llvm_model): name for name, target in (PRESETS | CPUS).items()}

# Operations on two values of a type, for which an optional feature of either architecture has its own instruction.
TEMPTATIONS = [
    ("half", "%r = fadd half %a, %b"),
    ("bfloat", "%f = load float, ptr %p\n %r = fptrunc float %f to bfloat"),
    ("float", "%r = call float @llvm.floor(float %a)"),
    ("float", "%r = call float @llvm.fmuladd(float %a, float %b, float %a)"),
    ("i64", "%r = atomicrmw add ptr %p, i64 %a monotonic"),
    ("i64", "%r = load atomic i64, ptr %p acquire, align 8"),
    ("i64", "%r = call i64 @llvm.smax(i64 %a, i64 %b)"),
    ("i64", "%r = call i64 @llvm.ctpop(i64 %a)"),
    ("i64", "%r = call i64 @llvm.ctlz(i64 %a, i1 false)"),
    ("i64", "%r = shl i64 %a, %b"),
    ("i64", "%n = xor i64 %a, -1\n %r = and i64 %n, %b"),
    ("i64", "%v = load i64, ptr %p\n %r = call i64 @llvm.bswap(i64 %v)"),
    ("<2 x i64>", "%r = mul <2 x i64> %a, %b"),
    ("<4 x i32>", "%r = mul <4 x i32> %a, %b"),
    ("<4 x i32>", "%v = load <4 x i32>, ptr %p\n %x = xor <4 x i32> %a, %b\n %r = xor <4 x i32> %x, %v"),
    ("<16 x i8>", "%r = call <16 x i8> @llvm.ctpop(<16 x i8> %a)"),
    (
        "i32",
        "%v = load <16 x i8>, ptr %p\n %w = zext <16 x i8> %v to <16 x i32>\n"
        "%r = call i32 @llvm.vector.reduce.add(<16 x i32> %w)",
    ),
]
OPTIONAL_INSTRUCTIONS = {
    "x86_64": r"v\w+|round\w+|popcnt\w|lzcnt\w|shlx\w|andn[lq]|movbe\w|pmulld|pshufb|pmovzx\w+|phadd\w+",
    "aarch64": r"fadd\th\d|bfcvt|ldadd|ldapr|smax\tx\d|cnt\tx\d|mul\tz\d|eor3|udot",
}


def optional_instructions(target):
    functions = [
        Definition(f"f{n}", f"define {kind} @f{n}({kind} %a, {kind} %b, ptr %p) #0 {{ {body}\n ret {kind} %r }}", ())
        for n, (kind, body) in enumerate(TEMPTATIONS)
    ]
    text = compile_assembly(emit_module(functions, target), target.architecture, target.features)
    return set(re.findall(rf"^\t({OPTIONAL_INSTRUCTIONS[target.architecture]})\b", text, re.MULTILINE))


def small_product():
    """On Arm, its loop has the post-indexed loads that some of LLVM's models do not describe."""
    return parse("g (float[64, 64] a, float[64, 64] b) => (y) { p = MatMul(a, b) y = Relu(p) }")


def compile_for_each(make_model, names):
    """In another process, so that an abort fails this test alone. LLVM warns on stderr of a name that it lacks."""
    program = f"""if True:
        import sys, burnish
        sys.path.append({str(SUPPORT)!r})
        from {__name__} import {make_model.__name__} as make_model
        for name in sys.argv[1:]:
            print(name, flush=True)
            burnish.compile(make_model(), target=name, threads=1)
    """
    done = subprocess.run(
        [sys.executable, "-c", program, *names], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert (done.stdout.split()[-1], done.returncode, done.stderr) == (names[-1], 0, "")


def test_every_name_compiles():
    compile_for_each(small_product, NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [convnet, encoder])
def test_every_model_compiles_every_kernel_family(make_model):
    compile_for_each(make_model, list(NAME_BY_MODEL.values()))


def test_every_arm_model_compiles_with_all_features():
    features = ",".join(f"+{name}" for name in FEATURES["aarch64"])
    names = [f"{name},{features}" for (architecture, _), name in NAME_BY_MODEL.items() if architecture == "aarch64"]
    compile_for_each(small_product, names)


def test_no_name_switches_on_instructions():
    for (architecture, _), name in NAME_BY_MODEL.items():
        if architecture == "wasm32":  # It has no models of CPUs, and an engine chooses the instructions.
            continue
        bare = replace(find_target(name), features=())
        assert not optional_instructions(bare), name


@pytest.mark.parametrize("name", ["zen5", "aarch64-linux,+lse,+dotprod,+bf16,+sve2"])
def test_the_optional_instructions_would_be_seen(name):
    assert len(optional_instructions(find_target(name))) >= 5


@pytest.mark.parametrize("name", ["oryon-1", "ampere1b"])
def test_a_cpu_with_a_stand_in_model_keeps_its_name_in_records(name):
    device = DeviceCpu("aarch64-unknown-linux-gnu", name, frozenset(["neon"]), 4, {}, 1 << 30, False)
    for target in (find_target(name), find_target(f"aarch64-linux-gnu,{name}"), device.target()):
        assert describe_cpu(target) == f"aarch64-linux/{name}"
        assert target.llvm_model not in (name, "generic")


def test_an_unknown_host_keeps_its_name_in_records_and_out_of_llvm(monkeypatch):
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "next-years-core")
    assert describe_cpu(find_target("native")).endswith("/next-years-core")
    assert '"tune-cpu"="generic"' in burnish.compile(small_product()).get_lib().get_source("llvm")


@pytest.mark.parametrize(("cpu", "model"), [("znver3", "znver3"), ("oryon-1", "neoverse-v2")])
def test_a_known_host_gets_the_catalogues_model(monkeypatch, cpu, model):
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: cpu)
    target = find_target("native")
    assert (target.cpu, target.llvm_model) == (cpu, model)

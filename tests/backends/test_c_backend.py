"""The back end for portable C, and its source bundle."""

import io
import math
import re
import subprocess
import sys
import tarfile

import ml_dtypes
import numpy as np
import pytest
from late_graphs import late_graph
from models import assert_same, build, check, convnet, encoder, normal, parse, reference, tokens
from needs import needs
from onnx import TensorProto, helper
from paths import C_PROGRAMS, ROOT
from random_graphs import random_graph, seeds

import burnish

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITISERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
SANITISED = ["cc", *STRICT, *SANITISERS]


def unpack(model, folder, **options):
    compiled = burnish.compile(model, backends="c", **options)
    compiled.export_library(folder / "bundle.tar", "tar")
    with tarfile.open(folder / "bundle.tar") as archive:
        archive.extractall(folder, filter="data")
    return compiled


def run_program(model, feeds, folder, compiler, *sources):
    """Build the bundle with a program from tests/support/c, run that on `feeds`, and return what it printed."""
    arrays = [feeds[info.name] for info in unpack(model, folder).inputs]
    (folder / "inputs.bin").write_bytes(
        b"".join(np.int64([*a.shape, a.nbytes]).tobytes() + a.tobytes() for a in arrays)
    )
    subprocess.run([*compiler, *sources, "-I.", "-lm", "-o", "bundled"], cwd=folder, check=True)
    # Sanitisers cannot cope with the wider address randomisation of newer kernels.
    launcher = ["setarch", "-R"] if SANITISERS[0] in compiler else []
    done = subprocess.run([*launcher, "./bundled"], cwd=folder, capture_output=True)
    if done.returncode:
        raise burnish.RunError(f"status {done.returncode}: {done.stderr.decode()}")
    return done.stdout


def run_bundle(model, feeds, folder, want, compiler=SANITISED):
    """The outputs, which are taken to have the types and shapes of `want`."""
    printed = run_program(model, feeds, folder, compiler, "model.c", C_PROGRAMS / "bundled.c")
    *parts, rest = np.split(np.frombuffer(printed, np.uint8), np.cumsum([each.nbytes for each in want]))
    assert not rest.size
    return [part.view(each.dtype).reshape(each.shape) for part, each in zip(parts, want, strict=True)]


def check_bundle(model, feeds, folder, compiler=SANITISED):
    want = reference(model, feeds)
    assert_same(run_bundle(model, feeds, folder, want, compiler), want)


@pytest.mark.parametrize("seed", seeds(7000, 10, 150))
@needs("sanitisers")
@pytest.mark.sampled(every=3)
def test_random_graphs_under_sanitisers(seed, tmp_path):
    check_bundle(*random_graph(seed, free_dims=seed % 3 == 0), tmp_path)


@pytest.mark.parametrize("seed", seeds(11_000, 3, 100))
@needs("sanitisers")
def test_late_graphs_under_sanitisers(seed, tmp_path):
    model, feeds = late_graph(seed, free_dims=seed % 3 == 0)
    compiler, sources = ["cc", *SANITISERS, "-pthread"], [C_PROGRAMS / "bundled_session.c", "model_weights.s"]
    printed, got = io.BytesIO(run_program(model, feeds, tmp_path, compiler, *sources)), []
    for each in (want := reference(model, feeds)):
        shape = np.frombuffer(printed.read(8 * each.ndim), np.int64)
        got.append(np.frombuffer(printed.read(each.itemsize * math.prod(shape)), each.dtype).reshape(shape))
    assert_same(got, want)


@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param(["gcc", *STRICT, "-O2", "-Wshadow", "-Wconversion"], marks=needs("gcc")),
        pytest.param(["clang", *STRICT, "-O1"], marks=needs("clang")),
        pytest.param(["tcc", "-std=c99", "-Wall", "-Werror"], marks=needs("tcc")),
    ],
    ids=lambda command: command[0],
)
def test_any_compiler_builds_the_bundle_without_warnings(compiler, tmp_path):
    check_bundle(encoder(), tokens(2, 11), tmp_path, compiler)


@needs("x86-64")  # it reads x86 assembly
@pytest.mark.parametrize("compiler", [pytest.param(name, marks=needs(name)) for name in ("gcc", "clang")])
def test_compilers_keep_a_products_tile_in_vector_registers(compiler, tmp_path):
    unpack(parse("g (float[8, 384] x) => (y) { y = MatMul(x, w) }", w=normal(384, 64)), tmp_path, target="x86-64-v3")
    command = [compiler, "-O2", "-march=x86-64-v3", "-S", "model.c", "-o", "-"]
    assembly = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert len(re.findall(r"vfmadd\d+ps.*ymm", assembly)) >= 8 and not re.search(r"v(add|mul|fmadd\d+)ss", assembly)


def test_the_bundle_needs_no_heap_and_no_threads_and_spells_out_no_weight(tmp_path):
    unpack(convnet(), tmp_path, name="net")
    subprocess.run(["cc", *STRICT, "-O1", "-fno-stack-protector", "-c", "net.c"], cwd=tmp_path, check=True)
    symbols = subprocess.check_output(["nm", "-g", "net.o"], cwd=tmp_path, text=True)
    assert set(re.findall(r" U (?:__)?(\w+?)(?:_chk)?$", symbols, re.MULTILINE)) <= {"vsnprintf", "strlen", "memcpy"}
    assert all(name.startswith("net_") for name in re.findall(r" [A-TV-Z] (\w+)", symbols))
    source = (tmp_path / "net.c").read_text()
    assert len(set(re.findall(r"\d\.\d+f", source))) < 10 and "Conv node 'c1'" in source
    assert "net_MEMORY_BYTES" in (tmp_path / "net.h").read_text() == (tmp_path / "bundle.h").read_text()


def run_example(model, folder):
    """The numbers that examples/run_model.c prints of the model's only output, which it gets from a session."""
    unpack(model, folder)
    sources = ["model.c", "model_weights.s", ROOT / "examples/run_model.c"]
    flags = ["-DBURNISH_SESSIONS", "-Wall", "-Wextra", "-Werror", "-I.", "-lm", "-pthread"]
    subprocess.run(["cc", *sources, *flags, "-o", "example"], cwd=folder, check=True)
    return np.float32(subprocess.check_output(["./example"], cwd=folder, text=True).split(":")[1].split())


def test_the_bundle_has_sessions_on_request(tmp_path):
    (want,) = reference(encoder(), dict.fromkeys(["ids", "mask"], np.ones((4, 4), np.int64)))
    np.testing.assert_allclose(run_example(encoder(), tmp_path), want.flat[:4], atol=1e-5)


def test_late_sizes_need_sessions(tmp_path):
    model = parse("g (float[3] x, bool[3] keep) => (y) { kept = Compress(x, keep)  y = Neg(kept) }")
    assert run_example(model, tmp_path).tolist() == [-1, -1, -1]
    with pytest.raises(burnish.RunError, match="it needs a session: build with -DBURNISH_SESSIONS"):
        run_program(
            model,
            {"x": normal(3), "keep": np.ones(3, bool)},
            tmp_path,
            ["cc", *STRICT],
            "model.c",
            C_PROGRAMS / "bundled.c",
        )


def test_the_bundle_is_written_with_no_c_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    unpack(convnet(), tmp_path)
    assert (tmp_path / "model.weights").stat().st_size > 4 * 16 * 27


@needs("sanitisers")
def test_faults_are_reported_by_the_bundle(tmp_path):
    text = "g (int64[2] index, int64[2] divisor) => (y) { found = Gather(table, index) y = Div(found, divisor) }"
    model, want = parse(text, table=np.int64([10, 20, 30])), [np.int64([0, 0])]
    for index, divisor, message in [([0, 3], [1, 1], "out of range: 3 on an axis of 3"), ([0, -1], [1, 0], "by zero")]:
        with pytest.raises(burnish.RunError, match=f"status 1: .*{message}"):
            run_bundle(model, {"index": np.int64(index), "divisor": np.int64(divisor)}, tmp_path, want)


@needs("sanitisers")
def test_integer_extremes_have_no_undefined_behaviour_and_match_native_code(tmp_path):
    nodes, feeds = [], {}
    for dtype in (np.int8, np.int32, np.int64, np.uint16, np.uint64):
        values = np.array([int(v) for v in (np.iinfo(dtype).min or 3, np.iinfo(dtype).max, 1, 7, 33, 64)], dtype)
        values = np.append(values, ~dtype(0))
        a, b = f"a{len(feeds)}", f"b{len(feeds)}"
        feeds |= {a: values[:, None], b: values}
        kinds = [(kind, {}) for kind in ("Add", "Sub", "Mul", "Div", "Mod", "Less", "BitwiseXor")]
        kinds += [("BitShift", {"direction": way}) for way in ("LEFT", "RIGHT") if values.dtype.kind == "u"]
        nodes += [helper.make_node(kind, [a, b], [f"{a}_{n}"], **given) for n, (kind, given) in enumerate(kinds)]
        nodes.append(helper.make_node("Abs", [a], [f"{a}_abs"]))
    model = build(nodes, feeds, [node.output[0] for node in nodes])
    want = burnish.compile(model).session().run(None, feeds)
    assert_same(run_bundle(model, feeds, tmp_path, want), want)


@needs("sanitisers")
def test_conversions_of_every_half_and_of_floats_out_of_range(tmp_path):
    halves = np.arange(2**16).astype(np.uint16).view(np.float16)
    random = np.random.default_rng(0)
    ties = halves[:0x7C00].astype(np.float32).view(np.uint32) + 0x1000
    subnormal_ties = (np.float32(np.arange(2048) + 0.5) * np.float32(2**-24)).view(np.uint32)
    floats = np.concatenate([random.integers(0, 2**32, 50_000, np.uint32), ties, subnormal_ties]).view(np.float32)
    casts = [("h", "FLOAT"), ("f", "FLOAT16"), ("f", "BFLOAT16"), ("f", "INT32"), ("f", "UINT64")]
    nodes = [helper.make_node("Cast", [x], [to], to=getattr(TensorProto, to)) for x, to in casts]
    feeds = {"h": halves, "f": floats}
    with np.errstate(all="ignore"):
        want = [halves.astype(np.float32), *map(floats.astype, (np.float16, ml_dtypes.bfloat16, np.int32, np.uint64))]
        got = run_bundle(build(nodes, feeds, [to for _, to in casts]), feeds, tmp_path, want)
        for ours, theirs in zip(got[:3], want, strict=False):
            np.testing.assert_array_equal(ours.astype(np.float32), theirs.astype(np.float32))
    for ours, theirs, low, high in zip(got[3:], want[3:], (-(2.0**31), 0), (2.0**31, 2.0**64), strict=True):
        defined = (low <= floats) & (floats < high)
        np.testing.assert_array_equal(ours[defined], theirs[defined])


def test_a_library_of_c_alone_runs_in_a_new_process_and_keeps_its_source(tmp_path):
    feeds = {"x": normal(1, 3, 19, 23)}
    check(convnet(), feeds, backends="c").export_library(tmp_path / "model.so")
    np.savez(tmp_path / "in.npz", **feeds)
    command = [sys.executable, "-m", "burnish", "run", "model.so", "--inputs", "in.npz", "-o", "out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_same([np.load(tmp_path / "out.npz")["y"]], reference(convnet(), feeds))
    root = burnish.load(tmp_path / "model.so").get_lib()
    assert (root.kind, root.imported_modules) == ("c", ())
    assert f"int32_t model_{root.functions[0]}(" in root.get_source("c", root.functions[0])


def test_names_that_would_collide_are_refused(tmp_path):
    with pytest.raises(burnish.OptionError, match="kept for the runtime"):
        unpack(convnet(), tmp_path, name="brt")
    with pytest.raises(burnish.BuildError, match=r"math\.h would hide the C library's"):
        unpack(convnet(), tmp_path, name="math")

"""WebAssembly modules, run in Node."""

import json
import os
import re
import subprocess

import numpy as np
import onnx
import pytest
from contrib_nodes import contrib_model
from decoders import decoder, feeds_for
from late_graphs import late_graph
from models import assert_same, convnet, dense, encoder, minilm, normal, parse, reference, sentences, tokens
from needs import needs
from random_graphs import random_graph, seeds
from resnet import resnet18

import burnish
from burnish.runtime.library import LibraryFile

in_node = needs("node")

RUNNER = """
const arrays = { float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array };
const feeds = {};
for (const [name, dtype, dims, hex] of JSON.parse(fs.readFileSync("inputs.json")))
  feeds[name] = { data: new arrays[dtype](Uint8Array.from(Buffer.from(hex, "hex")).buffer), dims };
session.run(feeds);
const results = session.run(feeds);
print(session.outputs.map(({ name }) => [results[name].dims, Buffer.from(results[name].data.buffer).toString("hex")]));
"""


def node(folder, program):
    """Run `program` with the model's session, from another folder than the model's. Return what it prints."""
    opening = """
        import fs from "node:fs";
        import { load, BurnishError } from "./built/model.mjs";
        const session = await load(), print = (value) => console.log(JSON.stringify(value));"""
    (folder / "main.mjs").write_text(opening + program)
    return json.loads(subprocess.check_output(["node", "main.mjs"], cwd=folder))


def export(folder, model):
    (folder / "built").mkdir()
    compiled = burnish.compile(model, target="wasm32")
    compiled.export_library(folder / "built/model.wasm")
    return compiled


def run(folder, model, feeds):
    ports = export(folder, model).outputs
    inputs = [(name, each.dtype.name, each.shape, each.tobytes().hex()) for name, each in feeds.items()]
    (folder / "inputs.json").write_text(json.dumps(inputs))
    results = zip(ports, node(folder, RUNNER), strict=True)
    return [np.frombuffer(bytes.fromhex(text), port.dtype).reshape(dims) for port, (dims, text) in results]


@in_node
@pytest.mark.parametrize(
    ("make", "feeds"), [(convnet, {"x": normal(1, 3, 19, 23)}), (encoder, tokens(3, 17))], ids=["convnet", "encoder"]
)
def test_models(tmp_path, make, feeds):
    assert_same(run(tmp_path, make(), feeds), reference(make(), feeds))


@in_node
def test_a_decoder(tmp_path):
    model = decoder(in_place=True)
    feeds = feeds_for(model, [3, 1, 4, 1, 5])
    assert_same(run(tmp_path, model, feeds), reference(model, feeds))


@in_node
@pytest.mark.parametrize("seed", seeds(8000, 6, 100))
def test_random_graphs(tmp_path, seed):
    model, feeds = (late_graph if seed % 2 else random_graph)(seed, free_dims=True)
    assert_same(run(tmp_path, model, feeds), reference(model, feeds))


@in_node
def test_integer_products_are_exact(tmp_path):
    w = np.random.default_rng(0).integers(-128, 128, (70, 37)).astype(np.int8)
    model = parse("g (uint8[n, 70] x) => (y) <uint8 zero = {201}> { y = MatMulInteger(x, w, zero) }", w=w)
    x = w.T[:9].astype(np.uint8, order="C")
    assert_same(run(tmp_path, model, {"x": x}), [(np.int32(x) - 201) @ w])
    assembly = burnish.compile(model, target="wasm32").get_lib().get_source("asm")
    assert "i32x4.dot_i16x8_s" in assembly and re.search(r"v128.load\s+16:", assembly)  # the offset is the load's own


@in_node
def test_4_bit_weights_with_8_bit_activations(tmp_path):
    codes = np.random.default_rng(0).integers(0, 256, (20, 2, 16)).astype(np.uint8)
    attributes = {"K": 64, "N": 20, "bits": 4, "block_size": 32, "accuracy_level": 4, "domain": "com.microsoft"}
    product = onnx.helper.make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], **attributes)
    model = contrib_model([product], {"x": ("float32", [5, 64])}, {"codes": codes, "scales": normal(20, 2)})
    feeds = {"x": normal(5, 64)}
    assert_same(run(tmp_path, model, feeds), burnish.compile(model).session().run(None, feeds))


@needs("node", "model hub")
@pytest.mark.slow
def test_minilm(tmp_path):
    model, feeds = onnx.load(minilm("model.onnx")), sentences(2, 40)
    assert_same(run(tmp_path, model, feeds), reference(model, feeds))


@needs("node", "model hub")
@pytest.mark.slow
def test_resnet18_is_right_and_not_much_larger_than_its_weights(tmp_path):
    model, feeds = resnet18(), {"x": normal(1, 3, 224, 224)}
    assert_same(run(tmp_path, model, feeds), reference(model, feeds))
    assert (tmp_path / "built/model.wasm").stat().st_size < 1.3 * model.ByteSize()


@in_node
def test_errors_are_exceptions_and_the_session_goes_on(tmp_path):
    text = "g (float[n] x, int64[1] i) => (float[1] y, float[m] z) { y = Gather(x, i) z = ConstantOfShape(i) }"
    export(tmp_path, parse(text))
    program = """
        const x = { data: Float32Array.of(5, 6, 7), dims: [3] }, at = (i) => ({ data: BigInt64Array.of(i), dims: [1] });
        const caught = async (action) => {
          try { await action(); } catch (e) { return `${e instanceof BurnishError} ${e.code} ${e.message}`; }
        };
        const feeds = [{ x }, { x, i: at(0n), j: 1 }, { x: { data: [5, 6, 7], dims: [3] }, i: at(0n) },
          { x: { ...x, dims: [4] }, i: at(0n) }, { x: { ...x, dims: [1, 3] }, i: at(0n) }, { x, i: at(3n) }];
        const errors = await Promise.all(feeds.map((each) => caught(() => session.run(each))));
        const whole = fs.readFileSync("built/model.wasm"), damaged = Buffer.from(whole);
        damaged[damaged.indexOf('{"format"')] = 0;
        for (const source of [whole.subarray(0, -1), damaged, "missing.wasm"])
          errors.push(await caught(() => load(source)));
        print([errors, [...session.run({ x, i: at(2n) }).y.data]]);"""
    errors, y = node(tmp_path, program)
    assert y == [7]
    starts = [
        "BAD_ARGUMENT input 'i' is missing",
        "BAD_ARGUMENT the model has no input named 'j'",
        "BAD_ARGUMENT input 'x' must be { data, dims }, with a Float32Array",
        "BAD_ARGUMENT input 'x' has 3 elements, and its dims [4] need 4",
        "BAD_ARGUMENT input 'x'",
        "BAD_VALUE ",
        "BAD_FILE the file is not a whole model",
        "BAD_FILE the file is not a whole model",
        "BAD_FILE cannot fetch missing.wasm: ENOENT",
    ]
    assert [error[5 : 5 + len(start)] for error, start in zip(errors, starts, strict=True)] == starts
    assert all(error.startswith("true ") for error in errors)


@in_node
def test_an_odd_file_name_and_arrays_from_a_sandbox(tmp_path):
    model = export(tmp_path, parse("g (uint8[n] x) => (uint8[n] y) { y = Add(x, x) }"))
    model.export_library(tmp_path / 'a "b" #1 100%.wasm')
    (tmp_path / 'a "b" #1 100%.mjs').rename(tmp_path / "odd.mjs")
    program = """
        const { runInNewContext } = await import("node:vm"), odd = await (await import("./odd.mjs")).load();
        const arrays = runInNewContext("[Uint8Array.of(1, 2), Uint8ClampedArray.of(3, 4)]");
        print(arrays.map((data) => [...odd.run({ x: { data, dims: [2] } }).y.data]));"""
    assert node(tmp_path, program) == [[2, 4], [6, 8]]


@in_node
def test_a_run_beyond_32_bits_of_memory_is_an_error(tmp_path):
    export(tmp_path, parse("g (float[n, 1] x, float[1, n] w) => (float[n, n] y) { y = Add(x, w) }"))
    program = """
        const data = new Float32Array(32769);  // the output has 262,148 bytes more than 2^32
        const feeds = { x: { data, dims: [32769, 1] }, w: { data, dims: [1, 32769] } };
        try { session.run(feeds); } catch (e) { print(e.code); }"""
    assert node(tmp_path, program) == "NO_RESOURCES"


@in_node
def test_a_run_may_take_nearly_4_gb(tmp_path):
    """The bad index ends each large run after it has its memory, and before it writes there."""
    export(
        tmp_path,
        parse("""g (float[n, 1] x, int64[1] i) => (y) {
        picked = Gather(x, i) t = Transpose(x) scaled = Mul(t, picked) y = MatMul(x, scaled) }"""),
    )
    program = """
        const run = (n, i) => session.run({
          x: { data: new Float32Array(n).fill(2), dims: [n, 1] }, i: { data: BigInt64Array.of(i), dims: [1] } });
        const code = (n) => { try { run(n, BigInt(n)); } catch (e) { return e.code; } };
        print([[...run(2, 0n).y.data], [1000, 2000, 31000].map(code), [...run(2, 0n).y.data]]);"""
    assert node(tmp_path, program) == [[8] * 4, ["BAD_VALUE"] * 3, [8] * 4]


@in_node
def test_a_feature_that_the_engine_lacks_is_named(tmp_path):
    """Node before 21 lacks relaxed SIMD by itself. For a later one, the engine's answer is replaced."""
    export(tmp_path, dense())
    burnish.compile(dense(), target="wasm32,+relaxed-simd").export_library(tmp_path / "relaxed.wasm")
    program = """
        if (parseInt(process.versions.node) > 20) WebAssembly.validate = (bytes) => !bytes.includes(0x85);
        await load("relaxed.wasm").catch((e) => print(`${e instanceof BurnishError} ${e.code} ${e.message}`));"""
    assert node(tmp_path, program).startswith("true UNSUPPORTED this engine lacks WebAssembly's relaxed-simd; compile")


@needs("tsc")
def test_typescript_finds_the_types(tmp_path):
    export(tmp_path, parse("g (float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"))
    (tmp_path / "main.mts").write_text("""
        import { load, BurnishError } from "./built/model.mjs";
        const session = await load(new URL("file:///model.wasm")), x = { data: Float32Array.of(1), dims: [1] };
        export const y: Float32Array = session.run({ x, i: { data: BigInt64Array.of(0n), dims: [1] } }).y.data;
        export const isFatal = (error: unknown) => error instanceof BurnishError && error.code === "UNSUPPORTED";
        // @ts-expect-error: an input is missing
        session.run({ x });
        // @ts-expect-error: an input has another type
        session.run({ x, i: x });""")
    flags = ["--strict", "--noEmit", "--skipDefaultLibCheck", "--module", "nodenext", "--target", "es2022"]
    subprocess.run(["tsc", *flags, "main.mts"], cwd=tmp_path, check=True)


def test_the_files(tmp_path):
    model = export(tmp_path, dense())
    folder = tmp_path / "built"
    assert sorted(os.listdir(folder)) == ["model.d.mts", "model.d.ts", "model.mjs", "model.wasm"]
    assert '"x": Tensor<Float32Array>;' in (folder / "model.d.mts").read_text()
    assert 'new URL("./model.wasm", import.meta.url)' in (folder / "model.mjs").read_text()  # as bundlers expect it
    assert sum(path.stat().st_size for path in folder.iterdir()) < 200_000
    assert_same(LibraryFile(folder / "model.wasm").read_constants(), list(model.get_params().values()), 0)
    with pytest.raises(burnish.LibraryError, match=r"sources have been stripped.*inspect the model instead"):
        LibraryFile(folder / "model.wasm").read_sources()
    with pytest.raises(burnish.LibraryError, match="it was built for WebAssembly"):
        burnish.load(folder / "model.wasm")
    (folder / "model.mjs").write_text("// the user's own")
    with pytest.raises(burnish.BuildError, match=r"will not replace .*model\.mjs"):
        model.export_library(folder / "model.wasm")


def test_what_it_cannot_do_is_refused(tmp_path):
    with pytest.raises(burnish.OptionError, match="runs on one thread, not on 2"):
        burnish.compile(dense(), target="wasm32", threads=2)
    with pytest.raises(burnish.OptionError, match="the precision bf16 needs"):
        burnish.compile(dense(), target="wasm32", precision="bf16")
    huge = parse("""g (float[40000, 8] x, float[8, 40000] w) => (float[40000, 8] y) {
        t = MatMul(x, w) u = Transpose(t) v = MatMul(u, t) y = MatMul(v, x) }""")
    huge_output = parse("g (float[40000, 1] x, float[1, 40000] w) => (y) { y = Add(x, w) }")
    with_late_size = parse("""g (float[40000, 8] x, float[8, 40000] w) => (places) {
        t = MatMul(x, w) u = Transpose(t) v = MatMul(u, t) y = MatMul(v, x) places = NonZero(y) }""")
    for model in (huge, huge_output, with_late_size):
        with pytest.raises(burnish.BuildError, match=r"weights and tensors take .* and WebAssembly allows 4.23 GB"):
            burnish.compile(model, target="wasm32").export_library(tmp_path / "m.wasm")

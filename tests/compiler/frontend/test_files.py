"""Model files as they come: awkward ones work, and broken ones are named for what they are."""

import gzip
import io
import json
import lzma
import os
import pickle
import random
import sys
import tarfile
import threading
import zipfile

import numpy as np
import onnx
import pytest
from model_files import LFS_POINTER, B, W, X, Y, dense, move_out, refusal, works, write
from models import assert_same, build, normal, parse, reference
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import burnish
from burnish.compiler import pipeline
from burnish.compiler.frontend.reader import read_array, read_model
from burnish.options import Options


@pytest.fixture
def folder(tmp_path_factory):
    """Unlike `tmp_path` it is not named after the test, whose words an error would then seem to contain."""
    return tmp_path_factory.mktemp("f")


# Encodings and paths


@pytest.mark.parametrize("encoding", ["protobuf", "onnxtxt", "textproto", "json"])
def test_the_encoding_is_found_from_the_content(folder, encoding):
    onnx.save(dense(), path := folder / "modèle (1).JSON", format=encoding)
    works(path)
    assert read_model(path.read_bytes()).proto == read_model(str(path)).proto


@pytest.mark.parametrize("encoding", ["onnxtxt", "textproto"])
def test_text_may_start_with_a_byte_order_mark_and_comments(encoding):
    text = onnx.serialization.registry.get(encoding).serialize_proto(dense())
    assert read_model(b"\xef\xbb\xbf# " + b"(" * 200 + b"\r\n\r\n" + text).proto == read_model(text).proto


def test_a_pipe(folder):
    os.mkfifo(path := folder / "pipe")
    (writer := threading.Thread(target=write, args=(path, dense()))).start()
    assert read_model(path).proto == dense()
    writer.join()


def test_paths_that_are_not_files(folder):
    assert "No such file" in refusal(folder / "absent.onnx")
    assert "null" in refusal("a\0b")
    assert "device" in refusal(os.devnull)
    inside = write(folder / "onnx" / "model.onnx", b"")
    assert f"it is a folder; name a model in it, such as {inside}" in refusal(folder)
    assert "not int" in refusal(3)


# Files that are something else


def zipped(*members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for member in members:
            archive.writestr(zipfile.ZipInfo(member), b"data")
    return file.getvalue()


def tarred():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return file.getvalue()


def safetensors(header_bytes):
    header = json.dumps({"w": {"dtype": "F32", "shape": W.shape, "data_offsets": [0, W.nbytes]}}).encode()
    return header_bytes.to_bytes(8, "little") + header.ljust(header_bytes) + W.tobytes()


def nested_graphs(levels):
    graph = (model := dense()).graph
    for _ in range(levels):
        graph = graph.node.add().attribute.add().g
    graph.name = "innermost"
    return model.SerializeToString()


WHOLE = dense().SerializeToString()
FOREIGN = {
    "empty": (b"", "empty"),
    "cut download": (WHOLE[: len(WHOLE) // 2], "truncated"),
    "cut before the graph": (WHOLE[:2], "truncated"),
    "zeros": (bytes(5000), "incomplete download"),
    "git-LFS": (LFS_POINTER, "git lfs pull"),
    "page": (b"\n<!DOCTYPE html>\n<title>Sign in</title>", "web page"),
    "bare page": (b'<HTML lang="en">', "web page"),
    "storage error": (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "web page"),
    "server's message": (b"Entry not found", "starts with 'Entry not found'"),
    "configuration": (b'{"hidden_size": 768}', "JSON, but not a whole ONNX model"),
    "cut onnxtxt": (onnx.printer.to_text(dense()).encode()[:150], "ONNX text, but"),
    "cut textproto": (str(dense()).encode()[:150], "protobuf text, but"),
    "deep json": (b'{"graph":' * 5000, "nested too deeply"),
    "deep textproto": (b"graph {" + b"node { attribute { g {" * 5000, "nested too deeply"),
    "deep onnxtxt": (b"g (" + b"seq(" * 500_000, "nested too deeply"),
    "deep binary": (nested_graphs(40), "nested too deeply"),
    "torch": (zipped("net/data.pkl", "net/data/0"), "PyTorch checkpoint"),
    "old torch": (pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2), "PyTorch checkpoint"),
    "pickle": (pickle.dumps({"w": W}), "pickle"),
    "safetensors": (safetensors(80), "safetensors"),
    "safetensors that starts like ONNX": (safetensors(0x808), "safetensors"),
    "gguf": (b"GGUF\x03\0\0\0" + bytes(16), "GGUF"),
    "ort": (b"\x14\0\0\0ORTM" + bytes(16), "ORT format"),
    "tflite": (b"\x1c\0\0\0TFL3" + bytes(16), "TensorFlow Lite"),
    "tensorflow": (b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder", "TensorFlow graph"),
    "keras": (b"\x89HDF\r\n\x1a\n" + bytes(16), "HDF5"),
    "npz": (zipped("x.npy"), "numpy"),
    "tensor": (numpy_helper.from_array(W).SerializeToString(), "single ONNX tensor"),
    "zip": (zipped("model.onnx"), "zip archive; unpack"),
    "tar": (tarred(), "tar archive"),
    "gzip": (gzip.compress(WHOLE), "gzip archive"),
    "xz": (lzma.compress(WHOLE), "xz archive"),
    "noise": (random.Random(0).randbytes(1000), "not an ONNX model"),
}


@pytest.mark.parametrize(("content", "words"), FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_file_is_named(folder, content, words):
    message = refusal(path := write(folder / "model.onnx", content))
    assert message.startswith(f"{path}: ")
    assert words in message
    assert words in refusal(content)


def test_a_compiled_library_is_named(folder):
    burnish.compile(dense()).export_library(folder / "model.so")
    assert "burnish.load" in refusal(folder / "model.so")


@pytest.mark.parametrize(("start", "words"), [(safetensors(80), "safetensors"), (WHOLE, "external data")], ids=[0, 1])
def test_a_file_over_2_gb_is_refused_from_its_start(folder, start, words):
    os.truncate(path := write(folder / "model.onnx", start), 2**40)  # a hole, far too large to read
    assert words in refusal(path)
    path.unlink()


# Tensors


def sparse(array, name, coordinates=False):
    indices = np.argwhere(array) if coordinates else np.flatnonzero(array)
    values = numpy_helper.from_array(array[array != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), array.shape)


@pytest.mark.parametrize("coordinates", [False, True])
def test_sparse_tensors(coordinates):
    weight, bias = np.maximum(W, 0), np.minimum(B, 0)
    model = dense()
    model.graph.ClearField("initializer")
    model.graph.sparse_initializer.append(sparse(weight, "weight", coordinates))
    model.graph.node.insert(0, make_node("Constant", [], ["bias"], sparse_value=sparse(bias, "", coordinates)))
    assert_same(burnish.compile(model).session().run(None, {"x": X}), [np.maximum(X @ weight + bias, 0)])
    assert model.graph.sparse_initializer, "the caller's model must stay as it was"


@pytest.mark.parametrize(("dims", "words"), [([2, 2], "indices do not fit"), ([10**6, 10**6], "too large")])
def test_bad_sparse_tensors(dims, words):
    (model := dense()).graph.sparse_initializer.append(sparse(W, "extra"))
    model.graph.sparse_initializer[0].dims[:] = dims
    assert words in refusal(model)


def test_any_byte_but_zero_is_true():
    tensor = TensorProto(data_type=TensorProto.BOOL, dims=[3], raw_data=b"\x00\x02\xff")
    assert read_array(tensor, None).tobytes() == b"\x00\x01\x01"


# Names


@pytest.mark.parametrize(
    "names",
    [
        ["/in:0", "onnx::MatMul_1", "../up", "back\\slash", "7", "out put"],
        ['x"', "it's", "line\nbreak", "*/", "// %s {0} $a", "??/"],
        ["вход", "重み", "🙂", "void", "main", "NULL"],
        ["a.b", "a_b", "a/b", "A_B", "a-b", "a:b"],
    ],
    ids=["exporters", "syntax", "unicode and keywords", "alike"],
)
def test_odd_names(names):
    compiled = burnish.compile(dense(names))
    assert_same(compiled.session().run([names[-1]], {names[0]: X}), [Y])


def test_names_that_are_not_utf8(folder):
    model = dense(["in@1", "w@1", "w@2", "t@1", "t@2", "out@1"])
    model.graph.node[0].name = model.producer_name = "@1"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n@1"
    move_out(model.graph.initializer[0], "data@1")
    write(folder / os.fsdecode(b"data\xe9\xff"), W.tobytes())
    content = model.SerializeToString().replace(b"@1", b"\xe9\xff").replace(b"@2", b"\xe9\xfe")
    session = burnish.InferenceSession(write(folder / "model.onnx", content))
    assert session.get_inputs()[0].shape == [r"n\xe9\xff", 8]
    assert_same(session.run([r"out\xe9\xff"], {r"in\xe9\xff": X}), [Y])


# Graphs


def unsorted(model):
    model.graph.node.reverse()


def stale_notes(model):
    for name in ("product", "deleted"):
        model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.INT8, [5, 5, 5]))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 99


def untyped_output(model):
    model.graph.output[0].ClearField("type")


def domains(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    model.opset_import.add(domain="com.microsoft", version=1)


def same_node_names(model):
    for node in model.graph.node:
        node.name = "layer"


def initializers_as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )


def local_function(model):
    arguments = ["x", "weight", "bias"]
    model.functions.append(helper.make_function("own", "Dense", arguments, ["y"], model.graph.node, model.opset_import))
    model.opset_import.add(domain="own", version=1)
    model.graph.ClearField("node")
    model.graph.node.append(make_node("Dense", arguments, ["y"], domain="own"))


def newest_opset(model):
    model.opset_import[0].version = onnx.defs.onnx_opset_version()


@pytest.mark.parametrize(
    "change",
    [
        unsorted,
        stale_notes,
        untyped_output,
        domains,
        same_node_names,
        initializers_as_inputs,
        local_function,
        newest_opset,
    ],
)
def test_awkward_graphs(change):
    change(model := dense())
    works(model.SerializeToString())


@pytest.mark.parametrize("opset", [7, 11, 13])
def test_each_opset_keeps_its_meaning_and_an_input_may_be_unused(opset):
    model = parse("g (float[2, 3, 4] x, int64 idle) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }", opset)
    feed = {"x": normal(2, 3, 4), "idle": np.array(0)}
    assert_same(burnish.compile(model).session().run(None, feed), reference(model, feed))


def test_a_chain_deeper_than_pythons_stack():
    length = sys.getrecursionlimit() + 200
    nodes = [make_node("Add", [f"t{n}", "one"], [f"t{n + 1}"]) for n in range(length)]
    model = build(nodes, {"t0": (np.int32, [3])}, [f"t{length}"], {"one": np.int32(1)})
    assert burnish.compile(model).session().run(None, {"t0": [0, 1, 2]})[0].tolist() == [length + n for n in range(3)]


def changed(change):
    change(model := dense())
    return model


def recursive_function(model):
    local_function(model)
    model.functions[0].node[2].CopyFrom(make_node("Dense", ["total", "weight", "bias"], ["y"], domain="own"))


BROKEN = {
    "short data": (changed(lambda m: setattr(m.graph.initializer[0], "raw_data", b"1234")), "'weight'.*does not fit"),
    "negative dimension": (changed(lambda m: m.graph.initializer[0].dims.insert(0, -1)), "negative"),
    "cycle": (changed(lambda m: m.graph.node[1].input.__setitem__(1, "y")), "cycle"),
    "undefined": (changed(lambda m: m.graph.node[1].input.__setitem__(1, "phantom")), "phantom"),
    "unknown operator": (changed(lambda m: setattr(m.graph.node[2], "op_type", "Levitate")), "Levitate"),
    "future opset": (changed(lambda m: setattr(m.opset_import[0], "version", 500)), "opset 500"),
    "no outputs": (changed(lambda m: m.graph.ClearField("output")), "no graph with outputs"),
    "recursive function": (changed(recursive_function), "call themselves"),
    "mismatch": (parse("g (float[2, 7] x) => (float[] y) { y = MatMul(x, w) }", w=W), "MatMul.*7 must equal 8"),
    "window": (parse("g (float[1, 1, 2] x) => (float[] y) { y = Conv(x, w) }", w=normal(1, 1, 5)), "larger than"),
    "size": (parse("g () => (float[] y) { y = ConstantOfShape(s) }", s=[10**7, 10**7]), "too large"),
    "rank": (parse("g (float x) => (float[] y) { y = Reshape(x, s) }", s=[1] * 100), "rank 100"),
}


@pytest.mark.parametrize(("model", "pattern"), BROKEN.values(), ids=BROKEN)
def test_broken_graphs(model, pattern):
    with pytest.raises(burnish.ModelError, match=pattern):
        burnish.compile(model.SerializeToString())


# Damage


def damaged(whole, count, seed):
    chance = random.Random(seed)
    for _ in range(count):
        content = bytearray(whole)
        if chance.random() < 0.2:
            del content[chance.randrange(len(content)) :]
        else:
            content[chance.randrange(len(content))] ^= chance.choice(
                [1 << chance.randrange(8), chance.randrange(1, 256)]
            )
        yield bytes(content)


def small_model():
    """Nearly all of its bytes are structure."""
    return parse(
        """g (float[N, 2] x) => (float[N, 1] y) {
            p = Gemm<transB = 1, alpha = 0.5>(x, w)
            s = Constant<value = int64[2] {-1, 1}>()
            r = Reshape(p, s)
            y = Softmax<axis = 0>(r)
        }""",
        w=normal(1, 2),
    )


@pytest.mark.parametrize("encoding", ["protobuf", "onnxtxt", "textproto", "json"])
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.sampled(every=2)
def test_damage_is_refused_or_planned(encoding):
    """Stops short of generating code, so as to afford many cases."""
    whole, refused = onnx.serialization.registry.get(encoding).serialize_proto(small_model()), 0
    for content in damaged(whole, count := 1000 if encoding == "protobuf" else 250, seed=0):
        try:
            pipeline.plan(content, Options())
        except burnish.BurnishError:
            refused += 1
    assert 0 < refused < count


def test_damage_is_refused_or_runs():
    ran = 0
    for content in damaged(small_model().SerializeToString(), 100, seed=1):
        try:
            session = burnish.InferenceSession(content)
            shapes = {x.name: [size if isinstance(size, int) else 3 for size in x.shape] for x in session.get_inputs()}
            ran += bool(session.run(None, {name: normal(*shape) for name, shape in shapes.items()}))
        except burnish.BurnishError:
            continue
    assert ran

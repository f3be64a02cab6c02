"""The compiled model as a factory, its options, and its life as a file."""

import gc
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import assert_same, build, check, dense, encoder, normal, parse, reference, tokens
from onnx.helper import make_node

import burnish
from burnish import BuildError, LibraryError, ModelError, OptionError
from burnish.errors import UnsuitedShapesError

FEEDS = {"x": normal(5, 24)}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "model.so"
    burnish.compile(dense()).export_library(path)
    return path


def mappings(path):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]


def test_a_path_bytes_and_a_proto_compile_alike(tmp_path):
    (tmp_path / "m.onnx").write_bytes(content := dense().SerializeToString())
    for source in (tmp_path / "m.onnx", str(tmp_path / "m.onnx"), content):
        assert_same(burnish.compile(source).session().run(None, FEEDS), reference(dense(), FEEDS))


def test_fresh_loaded_and_exported_again_give_the_same_bits(library, tmp_path):
    fresh, loaded = burnish.compile(dense()), burnish.load(library)
    loaded.export_library(tmp_path / "again.so")
    assert (tmp_path / "again.h").read_text() == library.with_suffix(".h").read_text()
    before = fresh.get_params(), fresh.get_lib().get_source()
    for model in (fresh, loaded, burnish.load(tmp_path / "again.so")):
        assert type(model) is burnish.CompiledModel
        assert model.session().run(None, FEEDS)[0].tobytes() == fresh.session().run(["y"], FEEDS)[0].tobytes()
        np.testing.assert_equal((model.get_params(), model.get_lib().get_source()), before)


def test_get_lib_is_the_kernel_module(library):
    for model in (burnish.compile(dense()), burnish.load(library)):
        module = model.get_lib()
        assert module is model.imported_modules[0] and not isinstance(module, burnish.CompiledModel)
        (function,) = module.functions
        assert f"def {function}(" in module.get_source()
        assert f"@model_{function}(" in module.get_source("llvm", function)
        assert f"{function}:" in module.get_source("asm")
    with pytest.raises(OptionError, match=f"did you mean '{function}'"):
        module.get_source("asm", function[:-1])


def test_get_params_gives_the_weights_read_only(library):
    for model in (burnish.compile(dense()), burnish.load(library)):
        params = model.get_params()
        assert set(params) == {"w", "b"}
        assert sorted(params["w"][params["w"] != 0]) == sorted(normal(24, 40).flat)
        with pytest.raises(ValueError, match="read-only"):
            params["b"][0] = 1


def test_equal_weights_are_stored_once():
    text = "g (float[4, 8] x) => (y) { a = MatMul(x, u) y = MatMul(a, v) }"
    assert len(check(parse(text, u=normal(8, 8), v=normal(8, 8)), {"x": normal(4, 8)}).get_params()) == 1


def test_sessions_share_one_copy_which_goes_with_the_last_of_them(library, tmp_path):
    (path := tmp_path / "own.so").write_bytes(library.read_bytes())
    model = burnish.load(path)
    before = mappings(path)
    sessions = [model.session(1) for _ in range(20)]
    assert mappings(path) == before != []
    del model
    assert_same(sessions[7].run(None, FEEDS), reference(dense(), FEEDS))
    del sessions
    gc.collect()
    assert mappings(path) == []


def test_recompiling_to_the_same_path_leaves_old_sessions_running(tmp_path):
    sessions = []
    for seed in range(3):
        burnish.compile(dense(seed)).export_library(tmp_path / "model.so")
        sessions.append(burnish.load(tmp_path / "model.so").session())
    for seed, session in enumerate(sessions):
        assert_same(session.run(None, FEEDS), reference(dense(seed), FEEDS))


def test_a_failed_link_leaves_the_old_files_and_no_others(tmp_path, monkeypatch):
    burnish.compile(dense()).export_library(tmp_path / "model.so")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setenv("CC", "cc --no-such-flag")
    with pytest.raises(BuildError, match=r"(?s)\$ cc --no-such-flag.*no-such-flag"):
        burnish.compile(encoder()).export_library(tmp_path / "model.so")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["missing/model.so", "folder", "model.h", "model.onnx"])
def test_an_unusable_output_path_is_refused(library, tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(burnish.BurnishError, match=name.split("/")[0]):
        burnish.load(library).export_library(tmp_path / name)
    assert os.listdir(tmp_path) == ["folder"]


def test_the_users_own_header_is_not_replaced(library, tmp_path):
    (tmp_path / "model.h").write_text("int mine;")
    with pytest.raises(BuildError, match=r"will not replace .*model\.h"):
        burnish.load(library).export_library(tmp_path / "model.so")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int mine;"]


def test_a_library_cut_anywhere_is_refused(library, tmp_path):
    content = library.read_bytes()
    for size in [0, 3, 40, 64, *range(500, len(content), len(content) // 23), len(content) - 1]:
        (tmp_path / "cut.so").write_bytes(content[:size])
        with pytest.raises(LibraryError, match=r"cut\.so: it is (truncated|empty)"):
            burnish.load(tmp_path / "cut.so")


def test_a_foreign_library_is_refused_before_it_can_run(tmp_path):
    source = "#include <stdlib.h>\n__attribute__((constructor)) static void start(void) { abort(); }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "foreign.so"], input=source.encode(), check=True)
    (tmp_path / "model.onnx").write_bytes(dense().SerializeToString())
    causes = {
        "foreign.so": "not a burnish library",
        "model.onnx": "not a shared library",
        "none.so": "No such file",
        ".": "not a file",
    }
    for name, cause in causes.items():
        with pytest.raises(LibraryError, match=cause):
            burnish.load(tmp_path / name)


def test_a_newer_format_is_refused(library, tmp_path):
    (tmp_path / "new.so").write_bytes(library.read_bytes().replace(b'{"format": 2', b'{"format": 9'))
    with pytest.raises(LibraryError, match=r"format 9.*upgrade burnish"):
        burnish.load(tmp_path / "new.so")


def test_damaged_headers_are_refused(library, tmp_path):
    for offset in (32, 40):  # where the segments and the sections are listed
        content = bytearray(library.read_bytes())
        struct.pack_into("<Q", content, offset, 2**40)
        (tmp_path / "bad.so").write_bytes(content)
        with pytest.raises(LibraryError, match="damaged"):
            burnish.load(tmp_path / "bad.so")


def test_a_stripped_library_still_runs(library, tmp_path):
    subprocess.run(["strip", library, "-o", tmp_path / "small.so"], check=True)
    assert_same(burnish.load(tmp_path / "small.so").session().run(None, FEEDS), reference(dense(), FEEDS))


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (b"shapes do not suit", b"sizes are no good.", UnsuitedShapesError),
        (b"private_inputs_fit", b"absent_from_0_1_0_", burnish.InputError),
    ],
    ids=["another wording", "the first release's exports"],
)
def test_an_errors_class_does_not_depend_on_its_message(tmp_path, old, new, kind):
    model = parse("g (float[n, 3] a, float[m, 3] b) => (float[] y) { y = Sub(a, b) }")
    burnish.compile(model).export_library(tmp_path / "m.so")
    content = (tmp_path / "m.so").read_bytes()
    assert old in content
    (tmp_path / "m.so").write_bytes(content.replace(old, new))
    session = burnish.load(tmp_path / "m.so").session()
    assert not session.run(None, {"a": normal(4, 3), "b": normal(4, 3)})[0].any()
    for shape, expected in [((2, 3), kind), ((4, 2), burnish.InputError)]:
        with pytest.raises(burnish.InputError) as caught:
            session.run(None, {"a": normal(4, 3), "b": normal(*shape)})
        assert caught.type is expected


def test_loading_and_running_import_numpy_only(library):
    program = f"""
import sys, numpy
before = set(sys.modules)
import burnish
model = burnish.load({str(library)!r})
model.session().run(None, {{"x": numpy.ones((2, 24), "f")}}), model.get_params(), model.get_lib().get_source()
print(*{{name.split(".")[0] for name in set(sys.modules) - before}} - set(sys.stdlib_module_names) - {{"numpy"}})"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["burnish"]


def test_dims_and_shapes_fix_and_bound_dimensions():
    compiled = check(encoder(), tokens(2, 5), tokens(2, 9), dims={"batch": 2, "length": (4, 9)})
    assert compiled.outputs == [burnish.TensorInfo("y", np.dtype("float32"), (2, "length", 32))]
    assert [info.shape for info in burnish.compile(encoder(), shapes={"ids": (1, 3)}).inputs] == [(1, 3), (1, 3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"lenght": 3}}, "no dimension named 'lenght'; did you mean 'length'"),
        ({"dims": {"batch": -1}}, "dimension 'batch': -1 is not a size"),
        ({"dims": {"batch": (5, 2)}}, "rising order"),
        ({"dims": {"batch": 1.5}}, "not a size"),
        ({"shapes": {"id": (1, 2)}}, "no input named 'id'"),
        ({"shapes": {"ids": (1, 2, 3)}}, r"declares \['batch', 'length'\]"),
        ({"shapes": {"ids": (1, 2)}, "dims": {"batch": 4}}, "makes 'batch' 1, but another option makes it 4"),
        ({"target": "x86-64-v5"}, "no target 'x86-64-v5'; did you mean"),
        ({"dims": [("batch", 1)]}, "dims must be a dict"),
        ({"target": [["native"]]}, "no target"),
        ({"threads": 0}, "threads must be"),
        ({"name": "a-b"}, "cannot start a C symbol"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(OptionError, match=message):
        burnish.compile(encoder(), **options)


def test_all_unsupported_operators_are_listed_with_their_nodes():
    nodes = [
        make_node("Frobnicate", ["x"], ["a"], "first"),
        make_node("Frobnicate", ["a"], ["b"], "second"),
        make_node("ImageDecoder", ["b"], ["c"], "third"),
        make_node("Relu", ["c"], ["y"], "fourth", domain="org.example"),
    ]
    with pytest.raises(ModelError) as error:
        burnish.compile(build(nodes, FEEDS, ["y"]))
    listed = [line.strip() for line in str(error.value).splitlines()[1:]]
    assert listed == ["Frobnicate: 'first', 'second'", "ImageDecoder: 'third'", "org.example.Relu: 'fourth'"]


def test_a_value_that_chooses_axes_is_refused_by_name():
    model = parse("g (float[6] x, int64[2] axes) => (y) { y = Unsqueeze(x, axes) }")
    with pytest.raises(ModelError, match=r"Unsqueeze node 'y'.*input 'axes'.*InferenceSession"):
        burnish.compile(model)


def test_odd_names_reach_no_code(tmp_path):
    names = ['"; system("touch x"); /*', "*/ #error\n??/", "%s%n\\", "$(touch y)`z`", "größe 🙂"]
    x, index, w, y, dim = names
    nodes = [make_node("Add", [x, w], ["a"], names[1]), make_node("Gather", ["a", index], [y], names[2])]
    model = build(nodes, {x: ("float32", [dim, 3]), index: ("int64", [2])}, [y], {w: normal(3)})
    compiled = check(model, {x: normal(4, 3), index: np.int64([3, -1])})
    assert not any(name in compiled.get_lib().get_source("llvm") for name in names)
    with pytest.raises(burnish.RunError, match="%s%n"):
        compiled.session().run([y], {x: normal(4, 3), index: np.int64([3, 4])})
    compiled.export_library(tmp_path / "-a b;$(x).so")
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-trigraphs", "-fsyntax-only", "-xc", tmp_path / "-a b;$(x).h"], check=True
    )
    assert [info.name for info in burnish.load(tmp_path / "-a b;$(x).so").inputs] == [x, index]

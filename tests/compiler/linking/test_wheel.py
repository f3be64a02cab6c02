"""A wheel is installed by pip where there is only numpy, and run there."""

import json
import os
import subprocess
import sys
import venv
import zipfile
from importlib import metadata

import numpy as np
import onnx
import pytest
from decoders import decoder
from models import assert_same, dense, normal, parse, reference
from needs import needs

import burnish

MACHINE = os.uname().machine
OLD_LINUX = f"{MACHINE}-linux-gnu.2.17"
pytestmark = needs("glibc")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The interpreter of a new environment that has numpy and nothing else."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    numpy = metadata.distribution("numpy")
    for name in {file.parts[0] for file in numpy.files} - {".."}:
        (packages / name).symlink_to(numpy.locate_file(name))
    return folder / "bin/python"


def install(python, wheel):
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-index", wheel], check=True)


def printed(python, program):
    return json.loads(subprocess.check_output([python, "-I", "-c", f"import json\n{program}"], cwd=python.parent))


def test_the_command_writes_a_wheel_that_runs_without_burnish(tmp_path, python):
    model, x = dense(), normal(5, 24)
    onnx.save(model, tmp_path / "m.onnx")
    command = ["compile", "m.onnx", "--target", OLD_LINUX, "--build-func", "wheel", "-o", "My-Model-1.2.whl"]
    done = subprocess.run([sys.executable, "-m", "burnish", *command], cwd=tmp_path, capture_output=True, text=True)
    name = f"my_model-1.2-py3-none-manylinux_2_17_{MACHINE}.whl"
    assert f"wrote {name}: " in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", name]
    install(python, tmp_path / name)
    program = f"""
import importlib.util, my_model
session = my_model.session(threads=2)
try:
    session.run(None, {{}})
except my_model.InputError as error:
    message = str(error)
y = session.run(None, {{my_model.inputs[0].name: {x.tolist()}}})[0]
print(json.dumps([y.tolist(), message, importlib.util.find_spec("burnish")]))"""
    y, message, found = printed(python, program)
    assert_same([np.float32(y)], reference(model, {"x": x}))
    assert "input 'x' is missing" in message
    assert found is None


def test_a_language_model_generates_from_its_wheel(tmp_path, python):
    model = burnish.compile(decoder(in_place=True))
    install(python, model.export_library(tmp_path / "talker.whl", "wheel"))
    program = "import talker; print(list(talker.generate(talker.session(), [3, 1, 4], max_new_tokens=5)))"
    assert printed(python, program) == list(burnish.generate(model.session(), [3, 1, 4], max_new_tokens=5))


def test_a_loaded_library_is_tagged_by_the_glibc_that_it_needs(tmp_path):
    burnish.compile(dense(), target=f"{MACHINE}-linux-gnu.2.34").export_library(tmp_path / "m.so")
    wheel = burnish.load(tmp_path / "m.so").export_library(tmp_path / "m.whl", "wheel")
    assert wheel.name == f"m-0-py3-none-manylinux_2_34_{MACHINE}.whl"
    assert zipfile.ZipFile(wheel).read("m/model.so") == (tmp_path / "m.so").read_bytes()


def test_musl_and_another_architecture_are_in_the_tag(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    wheel = burnish.compile(dense(), target="aarch64-linux-musl").export_library(tmp_path / "m-2.0rc1.whl", "wheel")
    assert wheel.name == "m-2.0rc1-py3-none-musllinux_1_2_aarch64.whl"


def test_bfloat16_adds_its_package_to_the_requirements(tmp_path):
    model = burnish.compile(parse("g (float[4] x) => (bfloat16[4] y) { y = Cast<to=16>(x) }"))
    wheel = model.export_library(tmp_path / "m-1.whl", "wheel")
    assert b"Requires-Dist: ml_dtypes" in zipfile.ZipFile(wheel).read("m-1.dist-info/METADATA")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.so", "a wheel cannot be named 'model.so'"),
        ("3d-1.0.whl", "a wheel cannot be named"),
        ("model-1.x.whl", "a wheel cannot be named"),
        ("json-1.0.whl", "cannot be 'json', as that name is taken"),
        ("model-1.0-py3-none-any.whl", r"tags are py3-none-manylinux\S+, not py3-none-any"),
    ],
)
def test_a_bad_name_is_refused(tmp_path, name, message):
    with pytest.raises(burnish.OptionError, match=message):
        burnish.compile(dense()).export_library(tmp_path / name, "wheel")
    assert not list(tmp_path.iterdir())


def test_android_is_refused(tmp_path):
    with pytest.raises(burnish.OptionError, match="a wheel is for Linux"):
        burnish.compile(dense(), target="aarch64-android").export_library(tmp_path / "m.whl", "wheel")

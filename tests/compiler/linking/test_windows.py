"""DLLs, run under Wine."""

import io
import os
import re
import subprocess

import numpy as np
import onnx
import pytest
from cross import EXAMPLE, check_example
from late_graphs import late_graph
from models import assert_same, convnet, dense, encoder, minilm, normal, parse, reference, sentences, tokens
from needs import needs
from paths import C_PROGRAMS
from random_graphs import random_graph, seeds
from records import invoke
from resnet import resnet18

import burnish
from burnish.cli.commands import app
from burnish.compiler.linking.platforms.windows import IMPORTS, Windows
from burnish.runtime.header import C_FOLDER
from burnish.runtime.library import LibraryFile
from burnish.runtime.signature import DTYPE_CODES, dtype_of_code
from burnish.target import find_target

MINGW = ("x86_64-w64-mingw32-gcc", "-w")  # for the programs, since zig would first have to build a C library
THIS_CPU = f"x86_64-windows,{find_target('native').name}"
under_wine = needs("x86-64", "wine", "mingw")


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """The command that runs a Windows program, in a prefix of its own. Wine is told not to fetch its add-ons."""
    prefix = f"WINEPREFIX={tmp_path_factory.mktemp('wine')}"
    settings = [
        "env",
        "-u",
        "DISPLAY",
        prefix,
        "WINEDEBUG=-all",
        "WINEDLLOVERRIDES=mscoree,mshtml,winemenubuilder.exe=",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([*settings, "wineserver", "-p60"], check=True, **quiet)
    subprocess.run([*settings, "/usr/lib/wine/wine64", "wineboot"], check=True, **quiet)
    yield [*settings, "/usr/lib/wine/wine64"]
    subprocess.run([*settings, "wineserver", "-k"], check=False)


@pytest.fixture(scope="module")
def run(wine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    subprocess.run(
        [*MINGW, f"-I{C_FOLDER}", C_PROGRAMS / "windows_runner.c", "-o", "runner.exe"], cwd=folder, check=True
    )

    def run(model, feeds, target=THIS_CPU):
        compiled = burnish.compile(model, target=target, threads=2)
        compiled.export_library(folder / "model.dll")
        with open(folder / "inputs", "wb") as file:
            for array in (np.asarray(feeds[port.name]) for port in compiled.inputs):
                file.write(np.int64([DTYPE_CODES[array.dtype.name], array.ndim, array.nbytes, *array.shape]))
                file.write(array.tobytes())
        command = [*wine, "runner.exe", "model.dll", "inputs", "outputs"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise burnish.RunError(f"{done.returncode}: {done.stderr}")
        file, outputs = io.BytesIO((folder / "outputs").read_bytes()), []
        for _ in compiled.outputs:
            code, rank, size = np.frombuffer(file.read(24), np.int64)
            shape = np.frombuffer(file.read(8 * rank), np.int64)
            outputs.append(np.frombuffer(file.read(size), dtype_of_code(code)).reshape(shape))
        return outputs

    return run


@under_wine
def test_the_example_links_with_the_import_library_or_with_the_dll_itself(tmp_path, wine):
    model = convnet()
    burnish.compile(model, target="x86_64-windows").export_library(tmp_path / "model.dll")
    assert sorted(os.listdir(tmp_path)) == ["model.dll", "model.h", "model.lib"]
    for library in ("model.lib", "model.dll"):
        subprocess.run([*MINGW, EXAMPLE, "-I.", library, "-o", "example.exe"], cwd=tmp_path, check=True)
        os.rename(tmp_path / "example.exe", tmp_path / "example")
        check_example(tmp_path, model, *wine)


@under_wine
def test_a_transformer_with_free_dimensions(run):
    model, feeds = encoder(), tokens(3, 17)
    assert_same(run(model, feeds), reference(model, feeds))


@under_wine
@pytest.mark.parametrize("seed", seeds(7000, 4, 60))
def test_random_graphs(run, seed):
    model, feeds = (late_graph if seed % 2 else random_graph)(seed, free_dims=True)
    assert_same(run(model, feeds), reference(model, feeds))


@under_wine
@needs("model hub")
@pytest.mark.slow
def test_resnet18(run):
    model, feeds = resnet18(), {"x": normal(1, 3, 224, 224)}
    assert_same(run(model, feeds), reference(model, feeds))


@under_wine
@needs("model hub")
@pytest.mark.slow
def test_minilm(run):
    model, feeds = onnx.load(minilm("model.onnx")), sentences(2, 40)
    assert_same(run(model, feeds), reference(model, feeds))


@under_wine
def test_a_dll_has_variants(run, monkeypatch):
    model, feeds, target = dense(), {"x": normal(5, 24)}, "x86_64-windows,x86-64-any"
    monkeypatch.setenv("BURNISH_VARIANT", "x86-64-v2")
    assert_same(run(model, feeds, target), reference(model, feeds))
    monkeypatch.setenv("BURNISH_VARIANT", "x86-64")
    with pytest.raises(burnish.RunError, match="the library has only: x86-64-v4"):
        run(model, feeds, target)


@under_wine
def test_the_c_librarys_functions(run):
    """The oldest CPU has no instructions for rounding, and a sine and a cosine become one call."""
    names = "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Exp Log Floor Ceil Round"
    nodes = " ".join(f"{name.lower()} = {name}(x)" for name in names.split())
    text = f"""g (double[9] x) => (y, z) {{ {nodes}  p = Pow(x, x)  m = Mod<fmod=1>(p, x)
        y = Sum(m, {names.lower().replace(" ", ", ")})  f = Cast<to=1>(y)  z = Round(f) }}"""
    x = np.linspace(0.1, 0.9, 9)
    y = np.fmod(x**x, x) + sum(getattr(np, name.lower())(x) for name in names.split())
    assert_same(run(parse(text), {"x": x}, "x86_64-windows"), [y, np.round(np.float32(y))], 1e-12)


@needs("mingw")
@pytest.mark.parametrize("dll", IMPORTS)
def test_windows_has_every_function_that_a_dll_may_import(dll):
    """MinGW's import libraries list what the real ones export."""
    library = subprocess.check_output([*MINGW, f"-print-file-name=lib{dll[:-4]}.a"], text=True).strip()
    symbols = subprocess.check_output(["x86_64-w64-mingw32-nm", library], text=True, stderr=subprocess.DEVNULL)
    assert set(IMPORTS[dll]) - set(re.findall(r" I __imp_(\w+)", symbols)) == set()


@under_wine
def test_errors_have_their_messages(run):
    with pytest.raises(burnish.RunError, match=r"^1: input 'x'.*\b7\b"):
        run(dense(), {"x": normal(5, 7)})


def test_a_dll_needs_only_the_systems_libraries_and_can_be_inspected(tmp_path):
    model = burnish.compile(dense(), target="x86_64-windows,x86-64-v3")
    path = model.export_library(tmp_path / "m.dll")
    headers = subprocess.check_output(["objdump", "-p", path], text=True)
    assert set(re.findall(r"DLL Name: (\S+)", headers)) == {"kernel32.dll", "ucrtbase.dll"}
    assert "system   x86_64-unknown-windows-gnu\n" in invoke(app, "inspect", path).stdout
    library = LibraryFile(path)
    assert library.manifest.inputs == model.inputs
    assert_same(library.read_constants(), list(model.get_params().values()), 0)
    with pytest.raises(burnish.LibraryError, match="it was built for Windows, and this machine runs Linux"):
        burnish.load(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(burnish.LibraryError, match="truncated or damaged"):
        burnish.load(path)


def test_what_a_dll_cannot_hold_is_refused(tmp_path, monkeypatch):
    with pytest.raises(burnish.OptionError, match="for Windows cannot hold the back end 'c'"):
        burnish.compile(dense(), target="x86_64-windows", backends="c").export_library(tmp_path / "m.dll")
    model = burnish.compile(dense(), target="x86_64-windows")
    with pytest.raises(burnish.OptionError, match="for Windows takes no build function"):
        model.export_library(tmp_path / "m.tar", "tar")
    monkeypatch.setattr(Windows, "most_weight_bytes", 100)
    with pytest.raises(burnish.BuildError, match=r"the model's weights take .* and Windows allows"):
        model.export_library(tmp_path / "m.dll")
    assert not os.listdir(tmp_path)

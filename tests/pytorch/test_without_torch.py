"""PyTorch is optional, and is imported only for a model that comes from it."""

import subprocess
import sys

import onnx
import pytest
from models import dense

import burnish


def test_nothing_else_tries_to_import_pytorch(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    script = """
import os, sys

class Tripwire:
    def find_spec(self, name, path, target=None):
        if name in ("torch", "onnxscript"):
            os._exit(3)

sys.meta_path.insert(0, Tripwire())
import burnish, burnish.cli
for name in burnish.__all__:
    getattr(burnish, name)
burnish.compile("model.onnx").session()
sys.argv[1:] = ["compile", "model.onnx", "-o", "model.so"]
burnish.cli.main()"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "model.so").exists()


@pytest.mark.parametrize("package", ["torch", "onnxscript"])
def test_a_missing_package_is_named(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(burnish.BurnishError, match=f"needs .*{package}.*extra `pytorch`"):
        burnish.compile("model.pt2")

"""What the tests of `install` share."""

import subprocess
import sys
import textwrap
import threading

import onnx
import onnxruntime
from onnx import helper

ORIGINAL = onnxruntime.InferenceSession
status = onnxruntime.capi.onnxruntime_pybind11_state


def finish_compiling():
    """Wait until the queue of background jobs is empty, and its sessions have switched."""
    while threads := [thread for thread in threading.enumerate() if thread.name == "burnish-compiler"]:
        threads[0].join()


def refused_model():
    """onnxruntime runs it, and burnish does not: it works on the characters of strings."""
    value = helper.make_tensor_value_info
    x, y = value("x", onnx.TensorProto.STRING, ["n"]), value("y", onnx.TensorProto.STRING, ["n"])
    graph = helper.make_graph([helper.make_node("StringConcat", ["x", "x"], ["y"])], "g", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def python(folder, program, *prefix, **keywords):
    """Run a program as the file main.py, with its output captured. It must succeed, and write nothing to stderr."""
    (folder / "main.py").write_text(textwrap.dedent(program))
    command = [sys.executable, *prefix, "main.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **keywords)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()

"""The background compiler as a real process: its priority, its crashes, forks, and the program's exit."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import onnxruntime
import pytest
from dropin import finish_compiling, python
from models import dense

import burnish
from burnish.inference.dropin.background import NICENESS

# A C compiler that notes who called it, and then does not link until the file `go` exists.
LINKER = """#!/bin/sh
case "$*" in *-shared*)
    echo $PPID $$ > "$GATE/draft" && mv "$GATE/draft" "$GATE/linking"
    echo $PPID >> "$GATE/workers"
    until [ -e "$GATE/go" ]; do sleep 0.05; done
esac
exec cc "$@"
"""
PRELUDE = """
        import os, sys, time, burnish, numpy as np, onnxruntime
        def wait_until(condition):
            while not condition():
                time.sleep(0.01)
        def run():
            return session.run(None, {"x": np.ones((2, 24), np.float32)})[0]
        burnish.install()
        session = onnxruntime.InferenceSession("model.onnx")
        first = run()
"""


@pytest.fixture(scope="module")
def linker(tmp_path_factory):
    path = tmp_path_factory.mktemp("linker") / "cc"
    path.write_text(LINKER)
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def gate(monkeypatch, tmp_path, linker):
    (tmp_path / "tmp").mkdir()
    onnx.save(dense(), tmp_path / "model.onnx")
    variables = {"CC": linker, "GATE": tmp_path, "BURNISH_CACHE_DIR": tmp_path / "cache", "TMPDIR": tmp_path / "tmp"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield
    (tmp_path / "go").touch()


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def linking_processes(folder):
    wait_until((folder / "linking").exists)
    return [int(pid) for pid in (folder / "linking").read_text().split()]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("ending", ["pass", pytest.param("os.kill(os.getpid(), 9)", marks=pytest.mark.slow)])
def test_the_compiler_ends_with_the_program_and_its_kernels_are_kept(tmp_path, ending):
    """The linker never finishes here, so this would hang if the exit or the captured output waited for it."""
    program = f"{PRELUDE}        wait_until(lambda: os.path.exists('linking'))\n        {ending}"
    (tmp_path / "main.py").write_text(f"if True:{program}")
    done = subprocess.run([sys.executable, "-X", "dev", "main.py"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0 if ending == "pass" else -signal.SIGKILL, b"")
    for pid in linking_processes(tmp_path):
        wait_until(lambda pid=pid: is_gone(pid))
    assert not any((tmp_path / "tmp").iterdir())

    kernels = {path.name for path in (tmp_path / "cache" / "kernels").iterdir()}
    (tmp_path / "go").touch()
    burnish.InferenceSession(tmp_path / "model.onnx")
    assert kernels and kernels == {path.name for path in (tmp_path / "cache" / "kernels").iterdir()}


def test_a_crash_leaves_the_session_on_onnxruntime(tmp_path):
    burnish.install()
    try:
        with pytest.warns(UserWarning, match="compiler crashed: Killed") as caught:
            session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
            worker, linker = linking_processes(tmp_path)
            assert os.getpriority(os.PRIO_PROCESS, linker) == min(os.nice(0) + NICENESS, 19)
            assert os.getpgid(worker) != os.getpgrp()  # Ctrl-C is the program's alone.
            os.kill(worker, signal.SIGKILL)
            finish_compiling()
    finally:
        burnish.uninstall()
    assert len(caught) == 1 and session.engine == "onnxruntime" and "crashed" in session.fallback_reason
    wait_until(lambda: is_gone(linker))


def test_the_compiler_is_awaited_in_a_way_that_suits_gevent(tmp_path):
    """gevent makes every socket non-blocking, and lets the program go on only while the thread is in `poll`."""
    program = f"""
        import select, socket, threading
        socket.socket.setblocking = lambda self, _: self.settimeout(0)
        is_polling, system_poll = threading.Event(), select.poll
        class Poll:
            def __init__(self):
                self.own = system_poll()
                self.register = self.own.register
            def poll(self):
                is_polling.set()
                self.own.poll()
                is_polling.clear()
        select.poll = Poll
        {PRELUDE}
        wait_until(lambda: os.path.exists("linking") or "compiling" not in session.fallback_reason)
        print(is_polling.is_set())
        open("go", "w").close()
        wait_until(lambda: "compiling" not in str(session.fallback_reason))
        print(session.engine)
    """
    assert python(tmp_path, program) == ["True", "burnish"]


def test_forked_children_switch_too_with_one_compiler_in_all(tmp_path):
    program = f"""{PRELUDE}
        wait_until(lambda: os.path.exists("linking"))
        children = []
        while len(children) < 2 and (child := os.fork()):
            children.append(child)
        assert session.engine == "onnxruntime" and np.array_equal(run(), first)
        if child:
            open("go", "w").close()
        wait_until(lambda: session.engine == "burnish")
        assert np.allclose(run(), first, atol=1e-4)
        if not child:
            os._exit(0)
        print([os.waitpid(each, 0)[1] for each in children])
    """
    assert python(tmp_path, program, "-W", "ignore::DeprecationWarning") == ["[0, 0]"]
    assert len((tmp_path / "workers").read_text().split()) == 1

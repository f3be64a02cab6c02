"""`burnish exec` is compared with Python itself."""

import os
import signal
import subprocess
import sys

import onnx
import pytest
from dropin import python
from models import dense

EXEC = ("-m", "burnish", "exec")
REPORT = """
import gc, os, sys
own = {"PYTHONPATH", "BURNISH_EXEC", "_"}
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, gc.get_threshold(), sys.stdin.read())
print({name: os.environ[name] for name in sorted(os.environ.keys() - own)}, sys.modules["sitecustomize"].MARK)
"""
ENDINGS = {
    "status": ("sys.exit(7)", ["app/main.py", "--help", "-m", "--", "--no-fallback", ""]),
    "traceback": ("def f():\n    1 / 0\nf()", ["-m", "app.main", "-m", "x"]),
    "ctrl-c": (f"sys.stdout.flush()\nos.kill(os.getpid(), {signal.SIGINT:d})", ["app/main.py"]),
    "no script": ("", ["missing.py"]),
    "no module": ("", ["-m", "missing"]),
}


@pytest.mark.parametrize(("ending", "arguments"), ENDINGS.values(), ids=ENDINGS)
def test_a_program_sees_and_does_what_it_would_under_python(tmp_path, monkeypatch, ending, arguments):
    for folder in ("app", "site"):
        (tmp_path / folder).mkdir()
    (tmp_path / "app" / "main.py").write_text(REPORT + ending)
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'the site is still customised'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)

    def outcome(*prefix):
        done = subprocess.run([sys.executable, *prefix, *arguments], cwd=tmp_path, input=b"typed", capture_output=True)
        return done.returncode, done.stdout, done.stderr

    want = outcome()
    assert want[0] and outcome(*EXEC) == want and (b"customised" in want[1]) == bool(ending)


def test_the_program_and_its_children_run_on_burnish(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    program = """
        import multiprocessing, subprocess, sys

        def engine():
            import onnxruntime
            return onnxruntime.InferenceSession("model.onnx").engine

        if __name__ == "__main__":
            print(engine())
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(engine))
    """
    environment = os.environ | {"BURNISH_CACHE_DIR": str(tmp_path / "cache"), "PYTHONWARNINGS": "ignore"}
    assert python(tmp_path, program, *EXEC, "--no-fallback", env=environment) == ["burnish"] * 3


def test_fallback_is_the_default_and_burnishs_own_commands_get_the_real_onnxruntime(tmp_path):
    program = """
        import contextlib, io, sys
        from burnish.cli import main
        from burnish.inference.dropin.installation import current
        print(current().fallback)
        sys.argv[1:] = ["--version"]
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            main()
        print(current())
    """
    assert python(tmp_path, program, *EXEC) == ["True", "None"]

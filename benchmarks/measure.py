"""Measurements: of compiling, of starting up, and of small differences between libraries."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import burnish

_OPENERS = {
    "burnish": "import burnish; session = burnish.load(path).session(threads)",
    "onnxruntime": """
import os; os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path, options)""",
}
_FIRST_RESULT = """
import sys, numpy
path, inputs, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
{opener}
session.run(None, dict(numpy.load(inputs)))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
"""


def _resident_bytes(pid: int) -> tuple[int, int]:
    """Now, of the process and its descendants together; and the process's own peak."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        now, peak = (1024 * int(status.split(field)[1].split()[0]) for field in ("VmRSS:", "VmHWM:"))
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (OSError, IndexError):  # it has just ended
        return 0, 0
    return now + sum(_resident_bytes(int(child))[0] for child in children), peak


def compile_model(
    model: Path,
    library: Path,
    dims: dict[str, int],
    threads: int,
    db: Path | str = "NONE",
    backends: str = "native",
    precision: str = "float32",
) -> tuple[float, float]:
    """Seconds with no kernel cached, and peak megabytes of the compiler together with its linker."""
    options = [f"--db={db}", "--hub=NONE", f"--backends={backends}", f"--precision={precision}"]
    options += [f"--dim={name}={size}" for name, size in dims.items()]
    command = [sys.executable, "-m", "burnish", "compile", model, "-o", library, f"--threads={threads}", *options]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, env=os.environ | {"BURNISH_CACHE_DIR": "NONE"}) as process:
        while process.poll() is None:
            peak = max(peak, *_resident_bytes(process.pid))
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{model} does not compile")
    return time.perf_counter() - start, peak / 1e6


def first_result(engine: str, path: Path, inputs: Path, threads: int) -> tuple[float, float]:
    """Seconds from the start of a process to its first result, and its peak megabytes: medians of three."""
    samples = []
    for _ in range(3):
        start = time.perf_counter()
        command = [sys.executable, "-c", _FIRST_RESULT.format(opener=_OPENERS[engine]), path, inputs, str(threads)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            kibibytes = json.loads(process.stdout.readline())
            samples.append((time.perf_counter() - start, kibibytes * 1024 / 1e6))
    seconds, megabytes = map(statistics.median, zip(*samples, strict=True))
    return seconds, megabytes


def paired_speedups(libraries: list[Path], feeds: dict, threads: int, seconds: float) -> list[float]:
    """Of each library over the first: the median ratio of runs that follow one another, in rotating order."""
    sessions, turns = [burnish.load(path).session(threads) for path in libraries], []

    def timed(session: burnish.Session) -> float:
        time.sleep(0.0005)  # for the last session's threads to fall asleep
        session.run(None, feeds)
        start = time.perf_counter()
        session.run(None, feeds)
        return time.perf_counter() - start

    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(turns) < 15:
        order = [(n + len(turns)) % len(sessions) for n in range(len(sessions))]
        turns.append({n: timed(sessions[n]) for n in order})
    return [statistics.median(turn[0] / turn[n] for turn in turns) for n in range(1, len(sessions))]

"""Times torch.compile's back end "burnish" against eager mode and Inductor, and prints the table of docs/benchmarks.md.

Each engine compiles once, with empty caches, and the same process then takes its turns in the timing.
"""

import argparse
import ctypes
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from bench import Row, milliseconds, print_machine, print_table
from suite import SUITE

from burnish.measuring.peers.accuracy import relative_error

MODELS = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
}
ROUND_S = 0.2
_PR_SET_PDEATHSIG = 1


def serve(engine: str, name: str, threads: int) -> None:
    """Report the first call's time and error, and then answer each line with the times of one round."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # A stopped orphan would never end.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch
    import transformers

    warnings.filterwarnings("error", "burnish leaves")  # That would time PyTorch under burnish's name.
    torch.set_num_threads(threads)
    kind, repository = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
    inputs = {key: torch.from_numpy(array) for key, array in SUITE[name].feeds().items()}
    with torch.no_grad():
        expected = model(**inputs).to_tuple()
        start = time.perf_counter()
        options = {"burnish": {"db": "NONE", "hub": "NONE"}}.get(engine)
        run = model if engine == "eager" else torch.compile(model, backend=engine, options=options)
        outputs = run(**inputs).to_tuple()
        seconds = time.perf_counter() - start
        error = max(relative_error(got.numpy(), want.numpy()) for got, want in zip(outputs, expected, strict=True))
        print(json.dumps([seconds, error]), file=replies, flush=True)
        for _ in sys.stdin:
            run(**inputs)  # warms the caches, which the other engines have used
            times, end = [], time.perf_counter() + ROUND_S
            while (start := time.perf_counter()) < end or len(times) < 2:
                run(**inputs)
                times.append(time.perf_counter() - start)
            print(json.dumps(times), file=replies, flush=True)


class Engine:
    """A process that is stopped except during its turns, since idle pools spin."""

    def __init__(self, engine: str, name: str, threads: int, caches: str, stack: ExitStack) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        # Inductor keeps its precompiled headers under $TMPDIR, and burnish its runtime under $XDG_CACHE_HOME.
        variables = dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "BURNISH_CACHE_DIR"), caches)
        variables |= {"TORCHINDUCTOR_FREEZING": str(int(engine == "inductor")), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment = {"HF_HOME": f"{home}/huggingface", "HF_HUB_DISABLE_TELEMETRY": "1", **os.environ, **variables}
        command = [sys.executable, Path(__file__), "--serve", engine, "--models", name, "--threads", str(threads)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self.first_call_s, self.error = self._reply()
        self.times: list[float] = []

    def _reply(self) -> list[float]:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._process.args} failed")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def take_turn(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        os.write(self._process.stdin.fileno(), b"\n")
        self.times += self._reply()


def rows(names: list[str], threads: int, rounds: int) -> Iterator[Row]:
    for name in names:
        with ExitStack() as stack:
            caches = stack.enter_context(tempfile.TemporaryDirectory())
            engines = {each: Engine(each, name, threads, caches, stack) for each in ("burnish", "eager", "inductor")}
            for _ in range(rounds):
                for engine in engines.values():
                    engine.take_turn()
            again = Engine("burnish", name, threads, caches, stack)
        ours, eager, inductor = (statistics.median(engine.times) * 1e3 for engine in engines.values())
        yield {
            "Model": name,
            "burnish ms": milliseconds(ours),
            "Eager ms": milliseconds(eager),
            "Inductor ms": milliseconds(inductor),
            "Speed-up": f"{min(eager, inductor) / ours:.2f}",
            "Error": f"{engines['burnish'].error:.0e}",
            "First call s": f"{engines['burnish'].first_call_s:.1f}",
            "Inductor's s": f"{engines['inductor'].first_call_s:.1f}",
            "In a second process s": f"{again.first_call_s:.1f}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve, arguments.models[0], arguments.threads)
    else:
        print_machine()
        print_table("pytorch", rows(arguments.models, arguments.threads, arguments.rounds))

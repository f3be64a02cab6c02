"""Times WebAssembly against onnxruntime-web, on one thread in Node, and prints the tables of docs/benchmarks.md."""

import base64
import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs
from bench import Bench, Row, main, milliseconds, with_means
from suite import MODELS

import burnish
from burnish.measuring.peers.accuracy import relative_error
from burnish.measuring.peers.engines import open_engine
from burnish.runtime.library import LibraryFile

NAMES = ("mobilenetv2", "resnet18", "minilm")
PEER = "onnxruntime-web@1.31.1"
WARM_MS, ROUND_MS = 1500, 200  # V8 optimises the hot functions in the background, during the first runs
STARTS = 5

Command = Sequence[str | Path]


@cache
def peer_module() -> Path:
    """Install the peer in the user's cache, and return a module that stands for it."""
    folder = platformdirs.user_cache_path("burnish-benchmarks") / PEER.replace("@", "-")
    if not (module := folder / "peer.mjs").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", "--silent", PEER], check=True)
        module.write_text('export * from "onnxruntime-web";\n')
    return module


@cache
def compiled(model: Path, target: str) -> Path:
    options = {"dims": MODELS[model.stem].dims, "db": "NONE", "hub": "NONE"}
    library = model.with_name(f"{model.stem}-{target.replace(',+', '-')}.wasm")
    return burnish.compile(model, target=target, **options).export_library(library)


def commands(bench: Bench, name: str, *targets: str) -> list[Command]:
    """Those that start web_engine.mjs with burnish's module for each target, and then with the peer."""
    model, file = bench.model(name).resolve(), bench.folder / f"{name}-inputs.json"
    feeds = MODELS[name].feeds().items()
    inputs = [(key, each.dtype.name, each.shape, base64.b64encode(each).decode()) for key, each in feeds]
    file.write_text(json.dumps({"inputs": inputs, "dims": MODELS[name].dims}))
    script, own = Path(__file__).with_name("web_engine.mjs"), []
    is_node_20 = subprocess.check_output(["node", "--version"]).startswith(b"v20.")
    for target in targets:
        flags = ["--experimental-wasm-relaxed-simd"] if is_node_20 and "relaxed" in target else []
        library = compiled(model, target)
        own.append(["node", *flags, script, library.with_suffix(".mjs").as_uri(), library, file])
    return [*own, ["node", script, peer_module().as_uri(), model, file]]


def start(command: Command) -> subprocess.Popen[str]:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_for(engine: subprocess.Popen[str], length_ms: int) -> list[float]:
    print(length_ms, file=engine.stdin, flush=True)
    return json.loads(engine.stdout.readline())


def speed(bench: Bench) -> Iterator[Row]:
    """The error is the larger of the two targets', from native onnxruntime's result."""

    def row(name: str) -> Row:
        want = open_engine("onnxruntime", bench.model(name), MODELS[name].feeds(), 1, {})[1][0]
        engines, errors = [], []
        with ExitStack() as stack:
            for command in commands(bench, name, "wasm32", "wasm32,+relaxed-simd"):
                engines.append(engine := stack.enter_context(start(command)))
                got = np.frombuffer(base64.b64decode(engine.stdout.readline()), want.dtype)
                errors.append(relative_error(got.reshape(want.shape), want))
                run_for(engine, WARM_MS)
                os.sched_setaffinity(engine.pid, {max(os.sched_getaffinity(0))})  # virtual cores may differ in speed
            rounds = [[run_for(engine, ROUND_MS) for engine in engines] for _ in range(bench.rounds)]
        ours, relaxed, theirs = (np.median(np.concatenate(times)) for times in zip(*rounds, strict=True))
        return {
            "Model": name,
            "burnish ms": milliseconds(ours),
            "onnxruntime-web ms": milliseconds(theirs),
            "Speed-up": f"{theirs / ours:.2f}",
            "With relaxed SIMD": f"{theirs / relaxed:.2f}",
            "Error": f"{max(errors[:2]):.0e}",
        }

    return with_means(map(row, bench.only or NAMES), "Speed-up", "With relaxed SIMD")


def first_result_s(command: Command) -> float:
    begin = time.perf_counter()
    with start(command) as engine:
        if not engine.stdout.readline():
            raise SystemExit(f"{command} gave no result")
        return time.perf_counter() - begin


def costs(bench: Bench) -> Iterator[Row]:
    """Each pair of figures is burnish's and the peer's. The code is all that is not weights."""
    runtime = peer_module().parent / "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm"
    for name in bench.only or NAMES:
        both, model = commands(bench, name, "wasm32"), bench.model(name).resolve()
        starts = [list(map(first_result_s, both)) for _ in range(STARTS)]
        ours, theirs = map(statistics.median, zip(*starts, strict=True))
        library = compiled(model, "wasm32")
        weights = LibraryFile(library).manifest.weight_bytes
        code = library.stat().st_size + library.with_suffix(".mjs").stat().st_size - weights
        yield {
            "Model": name,
            "First result s": f"{ours:.2f} / {theirs:.2f}",
            "Code MB": f"{code / 1e6:.2f} / {runtime.stat().st_size / 1e6:.1f}",
            "Weights MB": f"{weights / 1e6:.1f} / {model.stat().st_size / 1e6:.1f}",
        }


if __name__ == "__main__":
    main(__doc__, speed, costs)

"""Language models: burnish against onnxruntime-genai, llama.cpp and the speed of memory. Prints Markdown tables."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from bench import Row, print_machine, print_table
from language_engines import ENGINES
from language_models import MODELS, Model
from measure import compile_model

import burnish
from burnish.generation.text import Tokenizer
from burnish.measuring.peers.accuracy import relative_error

HERE = Path(__file__).parent
PROMPTS = (128, 1024)
NEW_TOKENS = 33  # The first comes from the prompt's run, so 32 steps are timed.
SCORED_TOKENS = 1024
PEERS = ("onnxruntime-genai", "llama.cpp")


@dataclass
class Bench:
    folder: Path
    models: list[Model]
    threads: int
    rounds: int
    compile_seconds: dict[Path, float] = field(default_factory=dict)

    def library(self, model: Model, precision: str = "int4") -> Path:
        """Untuned, and compiled once in a run."""
        path = self.folder / f"{model.name}-{precision}.so"
        if path not in self.compile_seconds:
            self.compile_seconds[path], _ = compile_model(model.onnx(precision) / "model.onnx", path, {}, self.threads)
        return path

    def files(self, model: Model) -> dict[str, Path]:
        """What each engine runs in 4 bits."""
        own = {"burnish": self.library(model), "onnxruntime-genai": model.onnx("int4", last_logits=True)}
        return {engine: own.get(engine) or model.gguf() for engine in ENGINES}

    @contextmanager
    def engine(self, name: str, path: Path) -> Iterator[Callable[[int, int], dict]]:
        """Yield a function that has the engine generate, in its own process: see language_engines.py."""
        command = [sys.executable, HERE / "language_engines.py", name, path, str(self.threads)]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as it:

            def generate(prompt: int, new: int) -> dict:
                it.send_signal(signal.SIGCONT)
                print(prompt, new, file=it.stdin, flush=True)
                result = json.loads(it.stdout.readline() or "{}")
                it.send_signal(signal.SIGSTOP)  # Its idle threads would spin while another engine is timed.
                if len(result.get("arrivals", ())) != new:
                    raise SystemExit(f"{name} did not generate {new} tokens")
                return result

            try:
                yield generate
            finally:
                it.kill()

    def reads_per_second(self, size: int) -> list[float]:
        """For each pattern of reading."""
        program, flags = self.folder / "read_memory", ["-O2", "-march=native", "-pthread"]
        subprocess.run(["cc", *flags, HERE / "read_memory.c", "-o", program], check=True)
        return list(map(float, subprocess.check_output([program.absolute(), str(size), str(self.threads)]).split()))

    def race(self, model: Model, files: dict[str, Path], prompts: tuple[int, ...]) -> Iterator[Row]:
        """The engines take turns. One with several settings gets the best of their medians, and so does memory."""
        with ExitStack() as stack:
            engines = {name: stack.enter_context(self.engine(name, path)) for name, path in files.items()}
            for generate in engines.values():
                generate(32, 8)
            for length in prompts:
                size = model.step_bytes(files["burnish"], length + NEW_TOKENS // 2)
                prompt_rates, step_rates, memory_rates = defaultdict(list), defaultdict(list), []
                for _ in range(self.rounds):
                    for name, generate in engines.items():
                        result = generate(length, NEW_TOKENS)
                        first, *_, last = result["arrivals"]
                        prompt_rates[name].append(length / (first - result["start"]))
                        step_rates[name].append((NEW_TOKENS - 1) / (last - first))
                    memory_rates.append(self.reads_per_second(size))
                head = {"Model": model.name, "Prompt": str(length)}
                memory = max(map(statistics.median, zip(*memory_rates, strict=True)))
                share = statistics.median(step_rates["burnish"]) / memory
                limit = {"Memory allows": f"{memory:.0f} ({memory * size / 1e9:.1f} GB/s)", "Share": f"{share:.0%}"}
                yield head | {"Tokens/s of": "generation"} | _against_peers(step_rates) | limit
                yield head | {"Tokens/s of": "prompt"} | _against_peers(prompt_rates)


def _best_medians(samples: dict[str, list[float]], best: Callable) -> dict[str, float]:
    """By engine. What follows a comma in a name is a setting."""
    medians = defaultdict(list)
    for name, values in samples.items():
        medians[name.partition(",")[0]].append(statistics.median(values))
    return {engine: best(values) for engine, values in medians.items()}


def _against_peers(rates: dict[str, list[float]]) -> Row:
    best = _best_medians(rates, max)
    speed_up = best["burnish"] / max(best.get(peer, 0) for peer in PEERS)
    return {engine: f"{rate:.1f}" for engine, rate in best.items()} | {"Speed-up": f"{speed_up:.2f}"}


def speed(bench: Bench) -> Iterator[Row]:
    for model in bench.models:
        yield from bench.race(model, bench.files(model), PROMPTS)


def float32(bench: Bench) -> Iterator[Row]:
    model = bench.models[0]
    files = {"burnish": bench.library(model, "fp32"), "onnxruntime-genai": model.onnx("fp32")}
    rows = bench.race(model, files, PROMPTS[:1])
    yield from (row for row in rows if row["Tokens/s of"] == "generation")


def start_up(bench: Bench) -> Iterator[Row]:
    """From the start of a process to the first token after a prompt of 128, and the peak once it has generated."""
    for model in bench.models:
        files, seconds, peaks = bench.files(model), defaultdict(list), defaultdict(list)
        for _ in range(bench.rounds):
            for name, path in files.items():
                start = time.monotonic()
                with bench.engine(name, path) as generate:
                    result = generate(PROMPTS[0], 8)
                seconds[name].append(result["arrivals"][0] - start)
                peaks[name].append(result["peak"])
        for figure, samples, style in (("First token, s", seconds, ".2f"), ("Peak memory, MB", peaks, ".0f")):
            best = _best_medians(samples, min)
            yield {"Model": model.name, "Figure": figure} | {name: format(best[name], style) for name in best}


def compiling(bench: Bench) -> Iterator[Row]:
    for model, precision in [*((model, "int4") for model in bench.models), (bench.models[0], "fp32")]:
        library = bench.library(model, precision)
        size, weights = library.stat().st_size, model.weight_bytes(precision)
        yield {
            "Model": f"{model.name}, {precision}",
            "Compile, s": f"{bench.compile_seconds[library]:.1f}",
            "Library, MB": f"{size / 1e6:.0f}",
            "Over the weights": f"{size / weights:.2f}",
        }


def quality(bench: Bench) -> Iterator[Row]:
    """Perplexity on the start of the licence, and the error of the logits when activations stay in float32."""
    import onnxruntime
    import torch

    def logits(session, model: Model, ids: list[int]) -> np.ndarray:
        return session.run(["logits"], model.feeds(ids))[0][0]

    def perplexity(scores: np.ndarray, ids: list[int]) -> float:
        return float(torch.nn.functional.cross_entropy(torch.from_numpy(scores[:-1]), torch.tensor(ids[1:])).exp())

    text = " ".join((HERE.parent / "LICENSE").read_text().split())
    for model in bench.models:
        folder = model.onnx("int4")
        ids = Tokenizer(folder / "tokenizer.json").encode(text, add_special_tokens=True)[:SCORED_TOKENS]
        with torch.inference_mode():
            wide = perplexity(model.pytorch()(torch.tensor([ids])).logits[0].numpy(), ids)
        theirs = perplexity(logits(onnxruntime.InferenceSession(folder / "model.onnx"), model, ids), ids)
        ours = perplexity(logits(burnish.load(bench.library(model)).session(), model, ids), ids)
        exact, results = _with_float_activations(folder / "model.onnx"), []
        for runtime in (burnish, onnxruntime):
            options = runtime.SessionOptions()
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
            results.append(logits(runtime.InferenceSession(exact, options), model, ids[: PROMPTS[0]]))
        yield {
            "Model": model.name,
            "Perplexity in float32": f"{wide:.3f}",
            "4 bits, onnxruntime": f"{theirs:.3f}",
            "4 bits, burnish": f"{ours:.3f}",
            "Difference": f"{ours / theirs - 1:+.2%}",
            "Error with accuracy_level=0": f"{relative_error(*results):.0e}",
        }


def _with_float_activations(path: Path) -> bytes:
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model.SerializeToString()


def long_run(bench: Bench) -> Iterator[Row]:
    model = bench.models[0]
    with bench.engine("burnish", bench.library(model)) as generate:
        resident = generate(16, 4000)["resident"]
    yield {"Model": model.name} | {f"Resident MB at token {n}": f"{resident[n]:.0f}" for n in ("200", "4000")}


def main() -> None:
    tables = {table.__name__: table for table in (speed, float32, start_up, compiling, quality, long_run)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=list(MODELS), help="float32 and long_run take only the first"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="keeps the models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    models = [Model(size, arguments.folder) for size in arguments.models]
    bench = Bench(arguments.folder, models, arguments.threads, arguments.rounds)
    print_machine()
    for name in arguments.tables:
        print_table(name, tables[name](bench))


if __name__ == "__main__":
    main()

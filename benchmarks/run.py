"""Fetches or exports the models, races both peers, and prints the tables of docs/benchmarks.md."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measure import compile_model, first_result
from onnx import TensorProto, helper, numpy_helper, save
from suite import MODELS, OTHERS, SUITE, Feeds, past, tokens

import burnish
from burnish.comparison.accuracy import relative_error
from burnish.comparison.engines import PEERS, open_engine
from burnish.comparison.race import Entrant, race

Row = dict[str, str]


@dataclass
class Bench:
    folder: Path
    threads: int
    rounds: int
    only: list[str]

    def model(self, name: str) -> Path:
        if not (path := self.folder / f"{name}.onnx").exists():
            command = [sys.executable, Path(__file__).with_name("suite.py"), self.folder, name]
            subprocess.run(command, check=True, stdout=sys.stderr)
        return path

    def build(self, name: str, dims: dict[str, int]) -> tuple[Path, float, float]:
        library = self.folder / "-".join([name, *map(str, dims.values()), "lib.so"])
        return library, *compile_model(self.model(name), library, dims, self.threads)

    def medians(self, feeds: Feeds, *entrants: Entrant) -> list[float]:
        return [timing.median_ms for timing in race(entrants, feeds, self.rounds, 0.2)]

    def error(self, library: Path, model: Path, feeds: Feeds) -> float:
        pairs = (("burnish", library), ("onnxruntime", model))
        return max(map(relative_error, *(open_engine(*pair, feeds, self.threads, {})[1] for pair in pairs)))

    def chosen(self, names) -> list[str]:
        return [name for name in names if name in self.only or not self.only]

    def suite(self) -> Iterator[Row]:
        speedups = []
        for name in self.chosen(SUITE):
            model, feeds, dims = self.model(name), SUITE[name].feeds(), SUITE[name].dims
            library, *_ = self.build(name, dims)
            own = [Entrant("burnish", library, threads) for threads in (self.threads, 1)]
            ours, alone, *peers = self.medians(feeds, *own, *(Entrant(p, model, self.threads, dims) for p in PEERS))
            speedups.append(min(peers) / ours)
            yield {
                "Model": name,
                "burnish ms": f"{ours:.1f}",
                **{f"{peer} ms": f"{time:.1f}" for peer, time in zip(PEERS, peers, strict=True)},
                "Speed-up": f"{speedups[-1]:.2f}",
                f"{self.threads} threads over 1": f"{alone / ours:.2f}",
                "Error": f"{self.error(library, model, feeds):.0e}",
            }
        yield {"Model": "geometric mean", "Speed-up": f"{statistics.geometric_mean(speedups):.2f}"}

    def costs(self) -> Iterator[Row]:
        for name in self.chosen(SUITE):
            model, inputs = self.model(name), self.folder / f"{name}.npz"
            np.savez(inputs, **SUITE[name].feeds())
            library, seconds, megabytes = self.build(name, SUITE[name].dims)
            ours = first_result("burnish", library, inputs, self.threads)
            theirs = first_result("onnxruntime", model, inputs, self.threads)
            yield {
                "Model": name,
                "File MB": f"{model.stat().st_size / 1e6:.0f}",
                "Compile s": f"{seconds:.1f}",
                "Compile MB": f"{megabytes:.0f}",
                "First result s": f"{ours[0]:.2f} / {theirs[0]:.2f}",
                "Peak MB": f"{ours[1]:.0f} / {theirs[1]:.0f}",
            }

    def dynamic(self) -> Iterator[Row]:
        model, (free, *_) = self.model("minilm"), self.build("minilm", {})
        for batch, length in [(1, 128), (1, 37), (8, 64)]:
            fixed, *_ = self.build("minilm", {"batch_size": batch, "sequence_length": length})
            entrants = [Entrant("burnish", path, self.threads) for path in (free, fixed)]
            times = self.medians(tokens(length, batch=batch), *entrants, Entrant("onnxruntime", model, self.threads))
            yield {
                "Batch x length": f"{batch} x {length}",
                "Free ms": f"{times[0]:.1f}",
                "Fixed ms": f"{times[1]:.1f}",
                "Free over fixed": f"{times[0] / times[1]:.2f}",
                "onnxruntime ms": f"{times[2]:.1f}",
            }

    def quantised(self) -> Iterator[Row]:
        model, entry = self.model("minilm-int8"), MODELS["minilm-int8"]
        for label, dims in (("fixed", entry.dims), ("free", {})):
            library, *_ = self.build("minilm-int8", dims)
            entrants = Entrant("burnish", library, self.threads), Entrant("onnxruntime", model, self.threads, dims)
            yield {"Dimensions": label, **_against_onnxruntime(*self.medians(entry.feeds(), *entrants))}

    def generation(self) -> Iterator[Row]:
        model, (library, *_) = self.model("distilgpt2-cache"), self.build("distilgpt2-cache", {})
        (ours, middle), (theirs, _) = (
            _generate(*pair, self.threads) for pair in (("burnish", library), ("onnxruntime", model))
        )
        entrants = Entrant("burnish", library, self.threads), Entrant("onnxruntime", model, self.threads)
        yield {"Same tokens": f"{sum(map(int.__eq__, ours, theirs))} of {len(theirs)}"} | _against_onnxruntime(
            *self.medians(middle, *entrants)
        )

    def others(self) -> Iterator[Row]:
        for name in self.chosen(OTHERS):
            model, feeds, (library, seconds, _) = self.model(name), OTHERS[name].feeds(), self.build(name, {})
            entrants = Entrant("burnish", library, self.threads), Entrant("onnxruntime", model, self.threads)
            yield {
                "Model": name,
                "Compile s": f"{seconds:.0f}",
                **_against_onnxruntime(*self.medians(feeds, *entrants)),
                "Error": f"{self.error(library, model, feeds):.0e}",
            }

    def scale(self) -> Iterator[Row]:
        for count in (5_000, 50_000):
            save(_long_model(count), model := self.folder / "long.onnx")
            seconds, megabytes = compile_model(model, self.folder / "long.so", {}, self.threads)
            yield {"Nodes": f"{count:,}", "Compile s": f"{seconds:.0f}", "Compile MB": f"{megabytes:.0f}"}


def _against_onnxruntime(ours: float, theirs: float) -> Row:
    return {"burnish ms": f"{ours:.1f}", "onnxruntime ms": f"{theirs:.1f}", "Speed-up": f"{theirs / ours:.2f}"}


def _generate(engine: str, path: Path, threads: int) -> tuple[list[int], Feeds]:
    """32 greedy tokens after "The best way to learn a language is", and the inputs of the middle step."""
    feeds = {"input_ids": np.int64([[464, 1266, 835, 284, 2193, 257, 3303, 318]])}
    feeds |= {"attention_mask": np.ones((1, 8), np.int64)} | past(0)
    run, _ = open_engine(engine, path, feeds, threads, {})
    chosen, steps = [], []
    for _ in range(32):
        steps.append(dict(feeds))
        logits, *cache = run()
        chosen.append(int(logits[0, -1].argmax()))
        feeds.update(zip(past(0), cache, strict=True), input_ids=np.int64([chosen[-1:]]))
        feeds["attention_mask"] = np.ones((1, cache[0].shape[2] + 1), np.int64)
    return chosen, steps[16]


def _long_model(count: int):
    """Residual blocks of five nodes, each with weights of its own."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(count // 5):
        for name, shape in ((f"w{n}", (16, 16)), (f"b{n}", (16,))):
            weights.append(numpy_helper.from_array(random.standard_normal(shape).astype(np.float32), name))
        nodes += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"m{n}"]),
            helper.make_node("Add", [f"m{n}", f"b{n}"], [f"a{n}"]),
            helper.make_node("Tanh", [f"a{n}"], [f"t{n}"]),
            helper.make_node("Add", [f"t{n}", f"x{n}"], [f"s{n}"]),
            helper.make_node("Softmax", [f"s{n}"], [f"x{n + 1}"]),
        ]
    x, y = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, (4, 16)) for n in (0, count // 5))
    return helper.make_model(helper.make_graph(nodes, "long", [x], [y], weights))


def main() -> None:
    tables = ["suite", "costs", "dynamic", "quantised", "generation", "others", "scale"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--models", nargs="+", choices=[*SUITE, *OTHERS], default=[], help="default: all")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="keeps the models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.folder, arguments.threads, arguments.rounds, arguments.models)
    cpu = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    print(f"burnish {burnish.__version__} on {cpu[0].partition(': ')[2] if cpu else 'this CPU'}")
    for table in arguments.tables:
        headings = []
        for row in getattr(bench, table)():
            if not headings:
                headings = list(row)
                print(f"\n## {table}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
            print(f"| {' | '.join(row.get(heading, '') for heading in headings)} |", flush=True)


if __name__ == "__main__":
    main()

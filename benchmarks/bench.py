"""What the benchmarks share: the folder of models and libraries, the timing, and the command line."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import chart
import zoo
from measure import compile_model
from suite import MODELS, Feeds

import burnish
from burnish.measuring.peers.accuracy import relative_error
from burnish.measuring.peers.engines import PEERS, open_engine
from burnish.measuring.peers.timing import EngineConfig, time_engines
from burnish.target import find_target

Row = dict[str, str]


@dataclass
class Bench:
    folder: Path
    threads: int
    rounds: int
    only: list[str]
    minutes: float
    built: set[Path] = field(default_factory=set)

    def model(self, name: str) -> Path:
        if name in zoo.ZOO:
            return zoo.fetch(name, self.folder)
        if not (path := self.folder / f"{name}.onnx").exists():
            command = [sys.executable, Path(__file__).with_name("suite.py"), self.folder, name]
            subprocess.run(command, check=True, stdout=sys.stderr)
        return path

    def build(
        self,
        name: str,
        dims: dict[str, int] | None = None,
        *,
        db: Path | None = None,
        backends: str = "native",
        precision: str = "float32",
    ) -> Path:
        """With no hub; untuned, unless there is a `db`. Each is compiled once in a run."""
        dims = MODELS[name].dims if dims is None else dims
        parts = [db.stem if db else name, *dims.values(), f"t{self.threads}", *backends.split(","), precision]
        if (path := self.folder / f"{'-'.join(map(str, parts))}.so") not in self.built:
            compile_model(self.model(name), path, dims, self.threads, db or "NONE", backends, precision)
            self.built.add(path)
        return path

    def medians(self, feeds: Feeds, *configs: EngineConfig) -> list[float]:
        return [timing.median_ms for timing in time_engines(configs, feeds, self.rounds, 0.2)]

    def peers(self, name: str, dims: dict[str, int] | None = None, threads: int = 0) -> list[EngineConfig]:
        dims = MODELS[name].dims if dims is None else dims
        return [EngineConfig(peer, self.model(name), threads or self.threads, dims) for peer in PEERS]

    def error(self, library: Path, name: str, feeds: Feeds, engine: str = "burnish") -> str:
        pairs = ((engine, library), ("onnxruntime", self.model(name)))
        return f"{max(map(relative_error, *(open_engine(*pair, feeds, self.threads, {})[1] for pair in pairs))):.0e}"

    def chosen(self, names) -> list[str]:
        return [name for name in names if name in self.only or not self.only]


def milliseconds(time: float) -> str:
    return f"{time:.1f}" if time >= 1 else f"{time:.3f}"


def against(ours: float, *peers: float) -> Row:
    times = {f"{name} ms": milliseconds(time) for name, time in zip(("burnish", *PEERS), (ours, *peers), strict=False)}
    return times | {"Speed-up": f"{min(peers) / ours:.2f}"}


def with_means(rows: Iterator[Row], *columns: str) -> Iterator[Row]:
    seen = []
    for row in rows:
        seen.append(row)
        yield row
    means = {column: statistics.geometric_mean(float(row[column]) for row in seen) for column in columns}
    yield {"Model": "geometric mean"} | {column: f"{mean:.2f}" for column, mean in means.items()}


def print_machine() -> None:
    cpu = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    print(f"burnish {burnish.__version__} on {cpu[0].partition(': ')[2] if cpu else 'this CPU'}")


def print_table(title: str, rows: Iterator[Row]) -> list[Row]:
    """Print each row as soon as it is measured, and return them all."""
    headings, printed = [], []
    for row in rows:
        printed.append(row)
        if not headings:
            headings = list(row)
            print(f"\n## {title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
        print(f"| {' | '.join(row.get(heading, '') for heading in headings)} |", flush=True)
    return printed


def main(description: str, *tables: Callable[[Bench], Iterator[Row]]) -> None:
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tables", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument(
        "--models", nargs="+", choices=[*MODELS, *zoo.ZOO], default=[], metavar="NAME", help="default: all"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="keeps the models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--minutes", type=float, default=1, help="of each tuning run")
    parser.add_argument("--chart", type=Path, metavar="SVG", help=f"draws the tables {', '.join(chart.TITLES)}")
    arguments = parser.parse_args()
    if arguments.chart and chart.TITLES.keys().isdisjoint(arguments.tables):
        parser.error("none of these tables goes into the chart")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.folder, arguments.threads, arguments.rounds, arguments.models, arguments.minutes)
    print_machine()
    results = {table: print_table(table, by_name[table](bench)) for table in arguments.tables}
    if arguments.chart:
        cpu = find_target("native").cpu.replace("znver", "AMD Zen ")
        arguments.chart.write_text(chart.draw(results, f"{cpu} with {arguments.threads} threads"))

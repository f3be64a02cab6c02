"""Tunes models with no hub, an empty database and no kernel cached, and prints the tuning tables of docs/benchmarks.md.

`--models` takes names from the suite and from the zoo. One with free dimensions is tuned on its inputs.
A run's database stays in the folder, and is used again: delete it to tune anew, as after a change to burnish.
"""

import json
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import zoo
from bench import Bench, Row, against, main, with_means
from measure import paired_speedups
from suite import MODELS, SUITE, Feeds

import burnish
from burnish import tuning
from burnish.errors import BurnishError
from burnish.measuring.peers.timing import EngineConfig
from burnish.tuning.search.space import Space

PAIRED_SECONDS = 6
STUDIED = ("resnet50",)  # in the tables after the first, unless models are named
FIGURES = ("seconds", "candidates", "phases", "speedup", "interval", "kept")


def _dims(name: str) -> dict[str, int]:
    return {} if name in zoo.ZOO else MODELS[name].dims


def _feeds(name: str) -> Feeds:
    return zoo.FEEDS[name]() if name in zoo.ZOO else MODELS[name].feeds()


def _database(bench: Bench, name: str, label: str) -> Path:
    return bench.folder / f"{name}-{label}-{60 * bench.minutes:.0f}s-t{bench.threads}.db"


def _tune(model: Path, **how: Any) -> dict[str, Any]:
    report = burnish.tune(model, hub="NONE", **how)
    return {name: getattr(report, name) for name in FIGURES}


def _tuned(
    bench: Bench, name: str, label: str = "tuned", *, after: Path | None = None, times: float = 1, **how: Any
) -> Path:
    """The database of a run that takes `times` the usual time. Beside it are the run's figures, as JSON."""
    db = _database(bench, name, label)
    if not (db.exists() and db.with_suffix(".json").exists()):
        print(f"tuning for {db}", file=sys.stderr)
        db.unlink(missing_ok=True)
        db.with_suffix(".json").unlink(missing_ok=True)
        if after:
            shutil.copyfile(after, db)
        # The run gets an empty kernel cache, which then serves the libraries, and a process that has lowered nothing.
        shutil.rmtree(cache := bench.folder / "tuning-cache", ignore_errors=True)
        os.environ["BURNISH_CACHE_DIR"] = str(cache.absolute())
        how |= {"dims": _dims(name), "threads": bench.threads, "db": db, "time_limit": 60 * bench.minutes * times}
        how["inputs"] = None if _dims(name) else _feeds(name)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(_tune, bench.model(name), **how).result()
        db.with_suffix(".json").write_text(json.dumps(figures))
    return db


def _library(bench: Bench, name: str, db: Path | None) -> Path:
    """Each is compiled once in a run; untuned, unless there is a `db`."""
    if (path := db.with_suffix(".so") if db else bench.folder / f"{name}-untuned.so") not in bench.built:
        model = burnish.compile(bench.model(name), dims=_dims(name), threads=bench.threads, db=db or "NONE", hub="NONE")
        model.export_library(path)
        bench.built.add(path)
    return path


def _over(bench: Bench, name: str, base: Path | None, *databases: Path) -> list[str]:
    """The speed-ups over the library from `base`; and last, as a control, that of a copy of it."""
    paths = [_library(bench, name, db) for db in (base, *databases)]
    paths.append(control := Path(shutil.copy(paths[0], bench.folder / "control.so")))
    ratios = paired_speedups(paths, _feeds(name), bench.threads, PAIRED_SECONDS)
    control.unlink()
    return [f"{ratio:.3f}" for ratio in ratios]


def _against_peers(bench: Bench, name: str, library: Path) -> Row:
    """Where OpenVINO cannot run the model, onnxruntime is the only peer."""
    ours, peers = EngineConfig("burnish", library, bench.threads), bench.peers(name, _dims(name))
    try:
        return against(*bench.medians(_feeds(name), ours, *peers))
    except BurnishError:
        return against(*bench.medians(_feeds(name), ours, peers[0]))


def _reported(figures: dict[str, Any]) -> str:
    if not (figures["speedup"] and figures["kept"]):
        return "defaults stay"
    return "{:.2f} ({:.2f} to {:.2f})".format(figures["speedup"], *figures["interval"])


def tuned(bench: Bench) -> Iterator[Row]:
    def row(name: str) -> Row:
        db = _tuned(bench, name)
        figures, (gain, control) = json.loads(db.with_suffix(".json").read_text()), _over(bench, name, None, db)
        untuned, library = (_library(bench, name, each) for each in (None, db))
        in_trials = (figures["phases"]["building"] + figures["phases"]["timing"]) / figures["seconds"]
        return {
            "Model": name,
            **_against_peers(bench, name, library),
            "Over untuned": gain,
            "Control": control,
            "Reported": _reported(figures),
            "MB, untuned / tuned": " / ".join(f"{path.stat().st_size / 1e6:.1f}" for path in (untuned, library)),
            "Error": bench.error(library, name, _feeds(name)),
            "Tuning s": f"{figures['seconds']:.0f}",
            "Candidates": str(figures["candidates"]),
            "Not in trials": f"{1 - in_trials:.0%}",
        }

    return with_means(map(row, bench.only or SUITE), "Speed-up", "Over untuned")


def searches(bench: Bench) -> Iterator[Row]:
    """Speed-ups over untuned: of the usual run, and of runs that each replace one of its parts by the baseline."""
    for name in bench.only or STUDIED:
        runs = {
            "Gradient, cost model": _tuned(bench, name),
            "Gradient, random search": _tuned(bench, name, "random", search=tuning.RandomSearch()),
            "Round-robin, cost model": _tuned(bench, name, "round-robin", scheduler="round-robin"),
        }
        yield {"Model": name, **dict(zip([*runs, "Control"], _over(bench, name, None, *runs.values()), strict=True))}


def longer(bench: Bench) -> Iterator[Row]:
    """The first run, resumed for three times as long."""
    for name in bench.only or STUDIED:
        db = _tuned(bench, name)
        gain, control = _over(bench, name, db, _tuned(bench, name, "longer", after=db, times=3))
        yield {"Model": name, "Four times as long": gain, "Control": control}


def unaided(bench: Bench) -> Iterator[Row]:
    """Every default is replaced by a random option, so that the search never sees the real ones."""
    for name in bench.only or STUDIED:
        start, end = (_database(bench, name, label) for label in ("scrambled", "unaided"))
        if not end.exists():
            tasks = tuning.extract_tasks(bench.model(name), dims=_dims(name), threads=bench.threads)
            for task in tasks:
                task.space = Space(task.workload.kernel, task.workload.target, scramble=1)
                task.best = task.space.default
            _store_choices(start, [task.choice() for task in tasks])
            tuning.create().tune(tasks, time_limit=60 * bench.minutes)
            _store_choices(end, [task.choice() for task in tasks])
        before, after, control = _over(bench, name, None, start, end)
        yield {"Model": name, "Random schedules": before, "After the search": after, "Control": control}


def _store_choices(path: Path, choices: list[tuning.Record]) -> None:
    with tuning.Database(path) as database:
        database.add(choices)


if __name__ == "__main__":
    main(__doc__, tuned, searches, longer, unaided)

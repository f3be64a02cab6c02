"""The `tune` command. It imports the tuner only once it runs, so that help and usage errors are quick."""

import signal
import sys
import textwrap
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from burnish.cli import reports
from burnish.cli.arguments import (
    build_func_flag,
    choose_backends_flag,
    compiler_flags,
    device_flag,
    inputs_flag,
    json_flag,
    model_argument,
    seconds_of,
)
from burnish.options import Options
from burnish.pytorch import as_onnx
from burnish.records.database import database_path
from burnish.target import target_names, variant_name
from burnish.target.variants import VARIANT_VARIABLE

if TYPE_CHECKING:
    from burnish.compiler.frontend.reader import ModelSource
    from burnish.tuning import RegionChoice, TuningReport


def run_tuner(
    model: "ModelSource",
    options: Options,
    seconds: float | None,
    build_func: str,
    device: str | None,
    choose_backends: bool,
    cluster: str | None = None,
    trials: int | None = None,
    scheduler: str = "gradient",
    inputs: Sequence[Path] = (),
) -> "TuningReport":
    """Tune with a progress display. The time limit counts from the start of the process."""
    start = time.monotonic() - _process_age_s()
    from burnish.cli.arrays import read_inputs
    from burnish.cli.progress import TuningProgress
    from burnish.tuning.tuner import DEFAULT_SECONDS, TunerOptions, tune_model
    from burnish.tuning.tuning_setup import SetupOptions

    if seconds is None and trials is None:
        seconds = DEFAULT_SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `timeout` then stops it as Ctrl-C does.
    with TuningProgress(start, seconds, trials) as progress:
        setup = SetupOptions(build_func, device=device, cluster=cluster)
        reader = partial(read_inputs, inputs) if inputs else None
        tuner = TunerOptions(
            seconds, trials, scheduler, setup, callbacks=[progress], choose_backends=choose_backends, read_inputs=reader
        )
        report = tune_model(as_onnx(model), options, tuner, start)
    if device and database_path(options.db):
        targets = " ".join(f"--target {name}" for name in target_names(report.options["target"]))
        print(f"`compile` finds these results with {targets} --threads {report.options['threads']}", file=sys.stderr)
    if (target := report.tuned_for) and target.variants:
        how = f"for another, tune on a machine that runs it, or name a lower one in ${VARIANT_VARIABLE}"
        print(f"tuned the variant {variant_name(target)}; {how}", file=sys.stderr)
    return report


def _process_age_s() -> float:
    """An estimate. So far the process has only imported modules, so its CPU time is close to its age."""
    return min(time.process_time(), 1.0)


def summarize_tuning(report: "TuningReport") -> str:
    text = f"{report.trials} trials in {report.seconds:.0f} s"
    if report.interrupted:
        text = f"interrupted after {text}"
    improved = sum(task.best != task.space.default for task in report.tasks)
    text += f"; {improved} of {len(report.tasks)} kernels beat their defaults"
    if report.speedup:
        text += f"; the whole model is {report.speedup:.3f} times as fast as untuned"
    if report.interval:
        text += " (expect {:.2f} to {:.2f})".format(*report.interval)
    if report.regimes:
        text += ", " + " and ".join(f"{speedup:.3f} in a {name}" for name, speedup in report.regimes.items())
    if not report.kept:
        text += ", so the defaults stay"
    if report.regions:
        native = sum(region.count for region in report.regions if region.is_native)
        text += f"; native code takes {native} of {sum(region.count for region in report.regions)} regions"
    phases = ", ".join(f"{name} {seconds / report.seconds:.0%}" for name, seconds in report.phases.items())
    text += f"\n{report.candidates} distinct candidates were checked and timed; the time went to {phases}"
    if report.untuned_bytes and report.tuned_bytes:
        tuned, untuned = (f"{size / 1e6:,.1f} MB" for size in (report.tuned_bytes, report.untuned_bytes))
        text += f"\nthe library has {tuned}, against {untuned} untuned"
    return text


def _region_row(region: "RegionChoice") -> list[str]:
    operators = textwrap.shorten(" ".join(region.operators), 50, placeholder=" ...")
    times = (f"{seconds * 1e3:.3g}" for seconds in (region.seconds, region.native_seconds))
    kept = "native" if region.is_native else region.backend
    return [f"{region.backend}: {operators}", str(region.count), *times, kept]


def _json_report(report: "TuningReport") -> dict[str, Any]:
    fields = ("name", "weight", "flop", "seconds", "speedup", "build_errors", "run_errors", "ended", "best")
    tasks = [{name: getattr(task, name) for name in fields} | {"trials": len(task.trials)} for task in report.tasks]
    counts = ("trials", "candidates", "seconds", "phases", "interrupted")
    results = ("speedup", "interval", "regimes", "kept", "untuned_bytes", "tuned_bytes")
    totals = {name: getattr(report, name) for name in (*counts, *results)}
    regions = [asdict(region) | {"work": region.work.text} for region in report.regions]
    error = reports.finite_or_none(report.error)
    return {**totals, **report.options, "error": error, "tasks": tasks, "regions": regions}


@click.command()
@model_argument
@click.option("--time", "duration", metavar="DURATION", help="As in 90s, 5m or 1h. Default: 5m.")
@click.option("--trials", type=click.IntRange(min=1), help="The most candidates to measure.")
@click.option(
    "--scheduler",
    type=click.Choice(["gradient", "round-robin"]),
    default="gradient",
    help="How to pick the kernel for the next round.",
)
@inputs_flag
@choose_backends_flag
@build_func_flag
@device_flag
@click.option("--cluster", metavar="ADDRESS|local", help="Build and measure on a Ray cluster.")
@json_flag
@compiler_flags
def tune(
    model: Path,
    duration: str | None,
    trials: int | None,
    scheduler: str,
    inputs: Sequence[Path],
    choose_backends: bool,
    build_func: str,
    device: str | None,
    cluster: str | None,
    as_json: bool,
    options: Options,
) -> None:
    """Search for faster schedules, and store them where `compile` finds them. Ctrl-C keeps the best so far.

    With --inputs, the kernels are timed at the sizes of a run on those, and not at several typical sizes.
    """
    if database_path(options.db) is None and not as_json:
        warnings.warn("with no database, the results are not stored; see `compile --tune`", stacklevel=1)
    seconds = seconds_of(duration, "--time")
    report = run_tuner(model, options, seconds, build_func, device, choose_backends, cluster, trials, scheduler, inputs)
    if as_json:
        reports.print_json(_json_report(report))
    else:
        from burnish.tuning.statistics import print_statistics

        print_statistics(report.tasks, sys.stdout)
        if report.regions:
            reports.print_table(["region", "count", "ms", "native ms", "kept"], map(_region_row, report.regions))
        print(summarize_tuning(report))

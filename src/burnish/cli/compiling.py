"""The `compile` command. The tuner and the devices are imported only if a flag asks for them."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from burnish import progress
from burnish.cli import reports
from burnish.cli.arguments import (
    build_func_flag,
    choose_backends_flag,
    compiler_flags,
    device_flag,
    model_argument,
    refuse_overwriting,
    seconds_of,
)
from burnish.model import CompiledModel, check_export, manifest_of
from burnish.options import Options
from burnish.pytorch import as_onnx
from burnish.records.database import database_path
from burnish.records.lines import write_records
from burnish.target import Target, system_of

if TYPE_CHECKING:
    from burnish.compiler.frontend.reader import ModelSource


@click.command("compile")
@model_argument
@click.option("--output", "-o", type=Path, required=True, metavar="OUT.so", help="The library to write.")
@click.option("--tune", metavar="DURATION", help="Tune first, for as long as 90s or 5m.")
@click.option("--timings", is_flag=True, help="Print the time that each pass took.")
@choose_backends_flag
@build_func_flag
@device_flag
@compiler_flags
def compile_command(
    model: Path,
    output: Path,
    tune: str | None,
    timings: bool,
    choose_backends: bool,
    build_func: str,
    device: str | None,
    options: Options,
) -> None:
    """Compile a model into a library, and write its C header beside it."""
    start = time.perf_counter()
    if choose_backends and tune is None:
        raise click.BadParameter("it measures, so it needs --tune", param_hint="--choose-backends")
    refuse_overwriting(output, model, *map(Path, options.records))
    check_export(output, build_func)
    tuning_seconds = seconds_of(tune, "--tune")
    source = as_onnx(model)
    with ExitStack() as stack:
        target = None
        if tuning_seconds is not None:
            options, target = stack.enter_context(
                _tuned(source, options, tuning_seconds, build_func, device, choose_backends)
            )
        elif device is not None:
            from burnish.cli.devices import device_target

            target = device_target(device, options)
        from burnish.compiler.pipeline import compile_model  # Help and usage errors need not wait for the compiler.

        with progress.reporting() as report:
            compiled = CompiledModel(compile_model(source, options, target=target))
            written = compiled.export_library(output, build_func)
    _print_summary(compiled, written, build_func, time.perf_counter() - start)
    if timings:
        for name, seconds in [*report.seconds.items(), ("all passes", sum(report.seconds.values()))]:
            print(f"{name:<10} {seconds:8.3f} s")


@contextmanager
def _tuned(
    model: "ModelSource", options: Options, seconds: float, build_func: str, device: str | None, choose_backends: bool
) -> Iterator[tuple[Options, Target | None]]:
    """Tune the model, and yield the options and the target with which the compiler finds the results."""
    from burnish.cli.tuning import run_tuner, summarize_tuning

    report = run_tuner(model, options, seconds, build_func, device, choose_backends)
    print(summarize_tuning(report), file=sys.stderr)
    if database_path(options.db) is not None:
        yield options, report.tuned_for
        return
    # With no database, the results reach the compiler through a record file.
    with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
        record_file = Path(folder, "tuned.jsonl")
        write_records(record_file, report.choices)
        yield replace(options, records=(record_file, *options.records)), report.tuned_for


def _print_summary(compiled: CompiledModel, output: Path, build_func: str, seconds: float) -> None:
    manifest = manifest_of(compiled)
    print(reports.schedule_sources(manifest), file=sys.stderr)
    kernels = "1 kernel" if len(manifest.kernels) == 1 else f"{len(manifest.kernels)} kernels"
    details = f"{kernels} for {manifest.target}, {output.stat().st_size / 1e6:.1f} MB, {seconds:.1f} s"
    companion = output.with_suffix(system_of(manifest.triple).interface_suffix)
    files = output if build_func == "wheel" else f"{output} and {companion}"
    print(f"wrote {files}: {details}", file=sys.stderr)

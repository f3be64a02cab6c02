"""The `run` and `verify` commands, which run a model once. They import the devices only for `--device`."""

import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import click
from numpy.typing import NDArray

from burnish.cli import reports
from burnish.cli.arguments import (
    compiler_flags,
    device_flag,
    inputs_flag,
    json_flag,
    refuse_overwriting,
    source_argument,
)
from burnish.cli.arrays import inputs_for_verifying, read_inputs, write_outputs
from burnish.cli.sources import onnx_file, open_or_compile
from burnish.errors import BurnishError
from burnish.measuring.peers.accuracy import relative_error
from burnish.measuring.peers.engines import RunFunction, open_engine
from burnish.model import CompiledModel, load
from burnish.options import Options

REPEATS = 8  # of onnxruntime's run, to see whether an output is random. That of a coin may repeat by chance.


def _open(source: Path, options: Options, device: str | None) -> AbstractContextManager[CompiledModel]:
    if device is None:
        return nullcontext(open_or_compile(source, options))
    from burnish.cli.devices import open_on_device

    return open_on_device(source, options, device)


def _load(library: Path, device: str | None) -> AbstractContextManager[CompiledModel]:
    if device is None:
        return nullcontext(load(library))
    from burnish.cli.devices import library_on_device

    return library_on_device(library, device)


@click.command()
@source_argument
@click.option("--output", "-o", type=Path, required=True, metavar="OUT.npz", help="Where to write the outputs.")
@inputs_flag
@device_flag
@compiler_flags
def run(source: Path, output: Path, inputs: Sequence[Path], device: str | None, options: Options) -> None:
    """Run a model or a library once. The outputs are written in the graph's order."""
    refuse_overwriting(output, source, *inputs)
    with _open(source, options, device) as model:
        names = [info.name for info in model.inputs]
        if names and not inputs:
            raise click.BadParameter(f"the model needs {names}", param_hint="--inputs")
        results = model.session(options.threads).run(None, read_inputs(inputs, names))
    write_outputs(output, [info.name for info in model.outputs], results)


@click.command()
@click.argument("library", type=Path, metavar="LIB")
@click.option("--against", type=Path, required=True, metavar="MODEL", help="The model, for onnxruntime to run.")
@inputs_flag
@click.option("--tolerance", type=click.FloatRange(min=0), default=1e-4, help="The largest error that passes.")
@device_flag
@json_flag
def verify(
    library: Path, against: Path, inputs: Sequence[Path], tolerance: float, device: str | None, as_json: bool
) -> None:
    """Check a library against onnxruntime. The error is max |difference| over max |expected value|."""
    with _load(library, device) as model:
        feeds = inputs_for_verifying(model, inputs)
        session = model.session()
        actual = session.run(None, feeds)
    with onnx_file(against) as file:
        run_again, expected = open_engine("onnxruntime", file, feeds, session.threads, {})
    errors, random = [math.inf] * len(actual), set()
    if len(actual) == len(expected):
        errors = list(map(relative_error, actual, expected))
        differing = {number for number, error in enumerate(errors) if error > tolerance}
        random = _random_outputs(run_again, expected, differing, tolerance)
    names = [info.name for info in model.outputs]
    verdicts = ["random" if n in random else "ok" if error <= tolerance else "WRONG" for n, error in enumerate(errors)]
    _print_verdicts(list(zip(names, errors, verdicts, strict=True)), tolerance, as_json)
    if "WRONG" in verdicts:
        raise BurnishError(f"{library} differs from {against} by more than {tolerance:g}")
    if random:
        listed = ", ".join(repr(names[number]) for number in sorted(random))
        cause = f"the model draws random numbers, and onnxruntime's own runs differ in {listed}"
        fix = "give --inputs that scale the noise to 0, if the model has such an input"
        raise BurnishError(cause, where=f"{library} cannot be verified", fix=fix)
    if not inputs and not all(array.size for array in expected):
        warnings.warn(
            "on made-up inputs an output is empty, which shows little; give real ones with --inputs", stacklevel=1
        )


def _random_outputs(run: RunFunction, first: Sequence[NDArray[Any]], suspects: set[int], tolerance: float) -> set[int]:
    """Find the suspects that change between onnxruntime's runs. In ours, a fault could pass for noise."""
    found: set[int] = set()
    for _ in range(REPEATS):
        if found != suspects:
            again = run()
            found.update(number for number in suspects if relative_error(again[number], first[number]) > tolerance)
    return found


def _print_verdicts(rows: Sequence[tuple[str, float, str]], tolerance: float, as_json: bool) -> None:
    if as_json:
        outputs = [
            {"name": name, "error": reports.finite_or_none(error), "ok": verdict == "ok", "random": verdict == "random"}
            for name, error, verdict in rows
        ]
        reports.print_json({"ok": all(each["ok"] for each in outputs), "tolerance": tolerance, "outputs": outputs})
    else:
        reports.print_table(["output", "error", ""], ([name, f"{error:.1e}", verdict] for name, error, verdict in rows))

"""The commands."""

import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import reports
from burnish.cli.arguments import (
    Dim,
    Exact,
    Inputs,
    Json,
    Name,
    Shape,
    Source,
    Target,
    Threads,
    compiled,
    is_library,
    opened,
    options_from,
)
from burnish.cli.arrays import read_inputs, write_outputs
from burnish.comparison.accuracy import made_up_inputs, relative_error
from burnish.comparison.engines import Feeds, check_peer, open_engine
from burnish.comparison.race import Entrant, race
from burnish.errors import BurnishError
from burnish.model import CompiledModel, load, manifest_of
from burnish.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"burnish {__version__}")
        raise typer.Exit


@app.callback()
def burnish(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile an ONNX model into one fast native library that needs only libc."""


def _refuse_overwriting(output: Path, *sources: Path) -> None:
    for source in sources:
        if output.exists() and source.exists() and output.samefile(source):
            raise typer.BadParameter(f"writing there would destroy {source}", param_hint="--output")


def _feeds(model: CompiledModel, inputs: list[Path] | None, batch: int, *lengths: int) -> Feeds:
    if inputs:
        return read_inputs(inputs, [info.name for info in model.inputs])
    return made_up_inputs(model, batch, lengths)


@app.command("compile")
def compile_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.so", help="The library to write.")],
    dim: Dim = None,
    shape: Shape = None,
    target: Target = "native",
    threads: Threads = None,
    name: Name = "model",
    exact: Exact = False,
) -> None:
    """Compile a model into a library, and write its C header beside it."""
    start = time.perf_counter()
    _refuse_overwriting(output, model)
    result = compiled(model, options_from(dim, shape, target, threads, name, exact))
    result.export_library(output)
    manifest = manifest_of(result)
    summary = f"{len(manifest.kernels)} kernels for {manifest.target}, {output.stat().st_size / 1e6:.1f} MB"
    print(
        f"wrote {output} and {output.with_suffix('.h')}: {summary}, {time.perf_counter() - start:.1f} s",
        file=sys.stderr,
    )


@app.command()
def run(
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Where to write the outputs.")],
    inputs: Inputs = None,
    dim: Dim = None,
    shape: Shape = None,
    target: Target = "native",
    threads: Threads = None,
    name: Name = "model",
    exact: Exact = False,
) -> None:
    """Run a model or a library once. The outputs are written in the graph's order."""
    _refuse_overwriting(output, source, *(inputs or ()))
    model = opened(source, options_from(dim, shape, target, threads, name, exact))
    if model.inputs and not inputs:
        raise typer.BadParameter(f"the model needs {[info.name for info in model.inputs]}", param_hint="--inputs")
    feeds = read_inputs(inputs, [info.name for info in model.inputs]) if inputs else {}
    write_outputs(output, [info.name for info in model.outputs], model.session(threads).run(None, feeds))


@app.command()
def verify(
    library: Annotated[Path, typer.Argument(metavar="LIB", help="A compiled library.")],
    against: Annotated[Path, typer.Option(metavar="MODEL", help="The model, for onnxruntime to run.")],
    inputs: Inputs = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest error that passes.")] = 1e-4,
    as_json: Json = False,
) -> None:
    """Check a library against onnxruntime. The error is max |difference| over max |expected value|."""
    model = load(library)
    feeds = _feeds(model, inputs, 2, 37, 64, 224, 1)
    session = model.session()
    got = session.run(None, feeds)
    _, want = open_engine("onnxruntime", against, feeds, session.threads, {})
    errors = list(map(relative_error, got, want)) if len(got) == len(want) else [float("inf")] * len(got)
    rows = [(info.name, error, error <= tolerance) for info, error in zip(model.outputs, errors, strict=True)]
    passed = all(ok for _, _, ok in rows)
    if as_json:
        outputs = [{"name": name, "error": reports.finite_or_none(error), "ok": ok} for name, error, ok in rows]
        reports.print_json({"ok": passed, "tolerance": tolerance, "outputs": outputs})
    else:
        reports.print_table(["output", "error", ""], ([n, f"{e:.1e}", "ok" if ok else "WRONG"] for n, e, ok in rows))
    if not passed:
        raise BurnishError(f"{library} differs from {against} by more than {tolerance:g}")


@app.command()
def bench(
    source: Source,
    inputs: Inputs = None,
    vs: Annotated[str, typer.Option(metavar="onnxruntime,openvino", help="The peers to race.")] = "",
    against: Annotated[Path | None, typer.Option(metavar="MODEL", help="With a library: the peers' model.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of half a second for each engine.")] = 5,
    dim: Dim = None,
    shape: Shape = None,
    target: Target = "native",
    threads: Threads = None,
    name: Name = "model",
    exact: Exact = False,
    as_json: Json = False,
) -> None:
    """Time a model or a library, alone or against its peers."""
    peers = list(dict.fromkeys(filter(None, map(str.strip, vs.split(",")))))
    for peer in peers:
        check_peer(peer)
    if peers and is_library(source) and against is None:
        raise typer.BadParameter("the peers cannot run a library: name its model with --against", param_hint="--vs")
    options = options_from(dim, shape, target, threads, name, exact)
    model = opened(source, options)
    feeds = _feeds(model, inputs, 1, 128, 224, 1)
    with model.session(threads) as session:
        session.run(None, feeds)
        threads = session.threads
    fixed = {key: size[0] for key, size in options.dims.items() if isinstance(size, tuple) and size[0] == size[1]}
    with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
        library = source if is_library(source) else Path(folder, "model.so")
        if library != source:
            model.export_library(library)
        entrants = [
            Entrant("burnish", library, threads),
            *(Entrant(p, against or source, threads, fixed) for p in peers),
        ]
        timings = dict(zip(["burnish", *peers], map(asdict, race(entrants, feeds, rounds, 0.5)), strict=True))
    shapes = {key: list(array.shape) for key, array in feeds.items()}
    if as_json:
        speedup = min((timings[peer]["median_ms"] / timings["burnish"]["median_ms"] for peer in peers), default=None)
        reports.print_json({"threads": threads, "inputs": shapes, "engines": timings, "speedup": speedup})
    else:
        print(f"threads: {threads}; inputs: {shapes}")
        reports.print_timings(timings)


@app.command()
def inspect(
    source: Source,
    after: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="Print a model's IR after this pass, or after 'all'.")
    ] = None,
    code: Annotated[str | None, typer.Option(metavar="loops|llvm|asm", help="Print the kernels' code.")] = None,
    kernel: Annotated[str | None, typer.Option(metavar="NAME", help="Print the code of this kernel only.")] = None,
    dim: Dim = None,
    shape: Shape = None,
    target: Target = "native",
    threads: Threads = None,
    name: Name = "model",
    exact: Exact = False,
    as_json: Json = False,
) -> None:
    """Show the inputs, outputs and kernels of a model or a library, or print its IR or code."""
    options = options_from(dim, shape, target, threads, name, exact)
    texts = {}
    if after:
        if is_library(source):
            raise typer.BadParameter("passes run on a model, and this is a library", param_hint="--after")
        from burnish.pipeline import PASSES, ir_after

        texts = {f"after {k}": v for k, v in ir_after(PASSES if "all" in after else after, source, options).items()}
    if code or kernel:
        texts[code or "loops"] = opened(source, options).get_lib().get_source(code or "loops", kernel)
    if texts and as_json:
        reports.print_json(texts)
    elif texts:
        print("\n\n".join(f"# {title}\n{text}" if len(texts) > 1 else text for title, text in texts.items()))
    elif as_json:
        reports.print_json(reports.library_report(manifest_of(opened(source, options))))
    else:
        reports.print_library(manifest_of(opened(source, options)))

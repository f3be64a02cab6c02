"""The arguments and options that commands share, and what they stand for."""

import re
from pathlib import Path
from typing import Annotated

import typer

from burnish.model import CompiledModel
from burnish.options import Options
from burnish.runtime.elf import is_elf
from burnish.runtime.library import LibraryFile

Source = Annotated[Path, typer.Argument(metavar="MODEL|LIB", help="An ONNX model, or a library compiled from one.")]
Dim = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N|NAME=LO:HI", help="Fix or bound a named dimension. The others stay free."),
]
Shape = Annotated[
    list[str] | None, typer.Option("--shape", metavar="INPUT=1x3x224x224", help="Fix an input's whole shape.")
]
Target = Annotated[str, typer.Option(help="The CPU to compile for.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads to use.", show_default="the usable cores")]
Name = Annotated[str, typer.Option(help="The prefix of every exported C symbol.")]
Exact = Annotated[bool, typer.Option("--exact", help="Compute convolutions as direct sums, with no Winograd.")]
Inputs = Annotated[
    list[Path] | None, typer.Option("--inputs", metavar="FILE", help="An .npz file, or .npy or ONNX .pb files.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def _assignments(flag: str, texts: list[str] | None, form: str, example: str) -> dict[str, list[int]]:
    values: dict[str, list[int]] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name or not re.fullmatch(form, value):
            raise typer.BadParameter(f"{text!r} is not of the form {example}", param_hint=flag)
        numbers = [int(number) for number in re.findall("[0-9]+", value)]
        if values.setdefault(name, numbers) != numbers:
            raise typer.BadParameter(f"{name!r} is given two values", param_hint=flag)
    return values


def options_from(dim: Dim, shape: Shape, target: str, threads: int | None, name: str, exact: bool) -> Options:
    dims = _assignments("--dim", dim, "[0-9]+(:[0-9]+)?", "NAME=N or NAME=LO:HI")
    shapes = _assignments("--shape", shape, "([0-9]+(x[0-9]+)*)?", "INPUT=1x3x224x224")
    bounds = {key: (sizes[0], sizes[-1]) for key, sizes in dims.items()}
    return Options(bounds, shapes, target, threads, name, exact=exact)


def is_library(path: Path) -> bool:
    """By content; by suffix if there is too little, so that the error speaks of the right kind of file."""
    try:
        with path.open("rb") as file:
            return (path.is_file() and is_elf(file.read(4))) or path.suffix == ".so"
    except OSError:
        return path.suffix == ".so"


def compiled(path: Path, options: Options) -> CompiledModel:
    from burnish.pipeline import compile_model

    return CompiledModel(compile_model(path, options))


def opened(path: Path, options: Options) -> CompiledModel:
    """A model is compiled. A library is read, but not loaded until it runs: it may be for another CPU."""
    if not is_library(path):
        return compiled(path, options)
    if options != Options(threads=options.threads):
        raise typer.BadParameter("options other than --threads apply to a model, and this is a library")
    return CompiledModel(LibraryFile(path))

"""Turns a MODEL|LIB argument into a compiled model on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from burnish.files import self_removing_folder
from burnish.model import CompiledModel
from burnish.options import Options
from burnish.pytorch import as_onnx, is_saved_program
from burnish.runtime.elf import is_elf
from burnish.runtime.library import LibraryFile


def is_library(path: Path) -> bool:
    """Whether it is an ELF file or has a library's suffix, which counts so that a damaged one is reported as such."""
    if path.suffix in (".so", ".dll", ".wasm"):
        return True
    try:
        with path.open("rb") as file:
            return path.is_file() and is_elf(file.read(4))
    except OSError:
        return False


def refuse_compiler_flags(options: Options) -> None:
    """Raise a usage error for flags that cannot apply to a library, which is compiled already."""
    if options != Options(threads=options.threads):
        raise click.BadParameter("options other than --threads apply to a model, and this is a library")


def open_or_compile(path: Path, options: Options) -> CompiledModel:
    """Compile a model, or read a library. The library is not loaded until it runs, as it may be for another CPU."""
    if is_library(path):
        refuse_compiler_flags(options)
        return CompiledModel(LibraryFile(path))
    from burnish.compiler.pipeline import compile_model  # A library runs without the compiler.

    return CompiledModel(compile_model(as_onnx(path), options))


@contextmanager
def onnx_file(path: Path) -> Iterator[Path]:
    """A file that the peers can read, for a MODEL argument."""
    if not is_saved_program(path):
        yield path
        return
    file = as_onnx(path)
    from burnish.pytorch.models import save_onnx  # only now that PyTorch is known to be installed

    with self_removing_folder() as folder:
        yield save_onnx(file, folder)

"""The `inspect` command, which looks into a model, a library or a database."""

from collections.abc import Sequence
from pathlib import Path

import click

from burnish.cli import records, reports
from burnish.cli.arguments import compiler_flags, json_flag
from burnish.cli.sources import is_library, open_or_compile
from burnish.model import SOURCE_FORMATS, CompiledModel, manifest_of
from burnish.options import Options
from burnish.pytorch import as_onnx
from burnish.records.database import is_database


def _source_code(model: CompiledModel, format: str, kernel: str | None) -> str:
    """Join the code of every module that has this format and this kernel."""
    root = model.get_lib()
    modules = [
        module
        for module in (root, *root.imported_modules)
        if format in SOURCE_FORMATS.get(module.kind, ("c",)) and (kernel is None or kernel in module.functions)
    ]
    if not modules:
        return root.get_source(format, kernel)  # which raises an error that lists the root's formats or kernels
    return "\n\n".join(module.get_source(format, kernel) for module in modules)


def _ir_after_passes(source: Path, passes: Sequence[str], options: Options) -> dict[str, str]:
    """The IR as text, under titles such as "after fuse"."""
    if is_library(source):
        raise click.BadParameter("passes run on a model, and this is a library", param_hint="--after")
    from burnish.compiler.pipeline import PASS_NAMES, ir_after  # A library or a database needs no compiler.

    texts = ir_after(PASS_NAMES if "all" in passes else passes, as_onnx(source), options)
    return {f"after {name}": text for name, text in texts.items()}


@click.command()
@click.argument("source", type=Path, metavar="MODEL|LIB|DB")
@click.option("--after", multiple=True, metavar="PASS", help="Print a model's IR after this pass, or after 'all'.")
@click.option("--code", metavar="loops|llvm|asm|c", help="Print the kernels' code.")
@click.option("--kernel", metavar="NAME", help="Print the code of this kernel only.")
@json_flag
@compiler_flags
def inspect(
    source: Path, after: Sequence[str], code: str | None, kernel: str | None, as_json: bool, options: Options
) -> None:
    """Show a model's or a library's inputs, outputs, kernels, IR or code; or count a database's records."""
    if source.suffix in (".db", ".sqlite", ".sqlite3") or is_database(source):
        records.print_database(source, as_json)
        return
    texts = _ir_after_passes(source, after, options) if after else {}
    if code or kernel:
        format = code or "loops"
        texts[format] = _source_code(open_or_compile(source, options), format, kernel)
    if texts and as_json:
        reports.print_json(texts)
    elif texts:
        print("\n\n".join(f"# {title}\n{text}" if len(texts) > 1 else text for title, text in texts.items()))
    elif as_json:
        reports.print_json(reports.library_report(manifest_of(open_or_compile(source, options))))
    else:
        reports.print_library(manifest_of(open_or_compile(source, options)))

"""The `exec` command, which runs a Python program under `burnish.install`."""

from collections.abc import Sequence

import click

from burnish.inference.dropin.launch import launch


# Everything after the program's name is the program's own, even `--help`.
@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--no-fallback", is_flag=True, help="Wait for each compilation, and fail if burnish refuses a model.")
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.argument("program", metavar="SCRIPT|MODULE")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def exec_command(no_fallback: bool, is_module: bool, program: str, arguments: Sequence[str]) -> None:
    """Run a Python program, with burnish serving its onnxruntime sessions."""
    launch(["-m" if is_module else "--", program, *arguments], fallback=not no_fallback)

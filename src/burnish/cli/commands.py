"""The table of commands. Only the module of the command that runs is imported, which keeps start-up short."""

import pkgutil
import signal
from typing import Any

import click

from burnish.errors import suggest
from burnish.version import __version__

COMMANDS = {
    "compile": "burnish.cli.compiling:compile_command",
    "tune": "burnish.cli.tuning:tune",
    "run": "burnish.cli.running:run",
    "generate": "burnish.cli.generating:generate_command",
    "exec": "burnish.cli.executing:exec_command",
    "verify": "burnish.cli.running:verify",
    "bench": "burnish.cli.bench:bench",
    "profile": "burnish.cli.profiling:profile",
    "inspect": "burnish.cli.inspection:inspect",
    "db": "burnish.cli.records:db_app",
    "hub": "burnish.cli.records:hub_app",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"there is no command {cmd_name!r}; {suggest(cmd_name, COMMANDS)}")
        command: click.Command = pkgutil.resolve_name(COMMANDS[cmd_name])
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)  # The shell's convention. click would exit with 1, which means refused input.


@click.group(cls=_LazyGroup, context_settings={"show_default": True, "max_content_width": 120})
@click.version_option(__version__, message="burnish %(version)s", help="Print the version.")
def app() -> None:
    """Compile an ONNX model into one fast native library that needs only libc."""

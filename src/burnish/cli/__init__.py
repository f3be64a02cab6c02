"""The command line. Results go to stdout, progress and errors to stderr."""

import gc
import io
import os
import sys
import warnings

from burnish.cli.commands import app
from burnish.errors import BurnishError

_ALLOCATIONS_PER_COLLECTION = 200_000  # Python's default is 700 or 2,000, by version


def main() -> None:
    if sys.argv[1:2] != ["exec"]:  # That one hands the process over to a program, whose environment must not change.
        _configure_process()
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # Spares the interpreter's shutdown several collections over every object.


def _configure_process() -> None:
    """Change settings of the whole process, which the library must leave to the application that hosts it."""
    # The compiler makes millions of small objects and few cycles, so frequent collections find next to nothing.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # numpy's BLAS starts a thread per core on import, and each spins for about 0.1 s. Nothing has imported it yet.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for names that the locale cannot encode
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    # In a process that `burnish exec` started, `verify` and `bench` would otherwise compare burnish with itself.
    if dropin := sys.modules.get("burnish.inference.dropin"):
        dropin.uninstall()
        os.environ.pop("BURNISH_EXEC", None)

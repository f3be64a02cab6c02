"""Starts a Python program under `install`, together with the Python processes that it starts in turn.

The program is run by Python itself and not by `runpy`, so its arguments, `sys.path`, `__main__`, tracebacks and exit
status are all as usual. `install` is called by a `sitecustomize` module, which Python finds through $PYTHONPATH.
"""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

VARIABLE = "BURNISH_EXEC"  # startup/sitecustomize.py reads it
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def launch(arguments: Sequence[str], fallback: bool) -> NoReturn:
    """Replace this process with `python ARGUMENTS`."""
    inherited = os.environ.get("PYTHONPATH")
    variables = {
        "PYTHONPATH": os.pathsep.join([STARTUP_FOLDER, inherited]) if inherited else STARTUP_FOLDER,
        VARIABLE: f"{'fallback' if fallback else 'no-fallback'} {sys.prefix}",
    }
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | variables)

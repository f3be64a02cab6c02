"""Calls `burnish.install` as Python starts. `burnish exec` puts this folder on $PYTHONPATH.

Every Python that the program starts runs this file, whatever its version, so the syntax here is kept old.
"""

import os
import sys


def _install(folder):  # type: (str) -> None
    mode, _, prefix = os.environ.get("BURNISH_EXEC", "").partition(" ")
    if prefix != sys.prefix:  # Another environment may lack the packages that burnish needs.
        return
    # `python -m burnish` may have found burnish in the working folder, which is not on the path at this point.
    root = os.path.normpath(os.path.join(folder, "../../../.."))
    sys.path.append(root)
    try:
        import burnish

        burnish.install(fallback=mode == "fallback")
    finally:
        sys.path.pop()


def _start():  # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    _install(folder)
    # Run the `sitecustomize` that this one hides. If there is none, `site` expects the ImportError, and ignores it.
    _alive = sys.modules.pop("sitecustomize")  # Python 2 clears the globals of a module that nothing refers to.
    __import__("sitecustomize")


_start()

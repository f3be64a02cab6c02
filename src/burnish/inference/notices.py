"""Warnings that point at the user's own line, however deep in burnish they arise."""

import sys
import warnings


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("burnish."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

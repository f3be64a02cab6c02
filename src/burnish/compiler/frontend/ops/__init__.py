"""ONNX's operators as tensor expressions, one file per family. Importing a file enters its operators in the table."""

from importlib import import_module
from pkgutil import walk_packages

from burnish.compiler.frontend.ops.table import KEEPS_HALVES, OPERATORS

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)

__all__ = ["KEEPS_HALVES", "OPERATORS"]

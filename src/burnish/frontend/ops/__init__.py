"""ONNX's operators as tensor expressions, one file per family."""

from burnish.frontend.ops import activations, arithmetic, gathers, norms, products, reductions, sources, views, windows
from burnish.frontend.ops.table import OPERATORS

__all__ = [
    "OPERATORS",
    "activations",
    "arithmetic",
    "gathers",
    "norms",
    "products",
    "reductions",
    "sources",
    "views",
    "windows",
]

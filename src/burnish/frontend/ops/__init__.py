"""ONNX's operators as tensor expressions, one file per family."""

from burnish.frontend.ops import activations, arithmetic, gathers, norms, products, reductions, sources, views, windows
from burnish.frontend.ops.table import EXACT_TYPES, OPERATORS

__all__ = [
    "EXACT_TYPES",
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

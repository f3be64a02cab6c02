"""Refuses the com.microsoft.nchwc operators, which onnxruntime writes at its highest level of optimisation.

Their weights are shuffled in blocks of 8 or 16 channels, to suit the CPU that saved the model. The file does not say
which, and a wrong guess would give wrong results.
"""

from typing import NoReturn

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.ir.expr import Tensor

DOMAIN = "com.microsoft.nchwc"
_NAMES = "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample"


@operator(*(f"{DOMAIN}.{name}" for name in _NAMES.split()))
def refuse(node: Context, *inputs: Tensor | None) -> NoReturn:
    node.fail(
        f"onnxruntime saved this model in a layout ({DOMAIN}) that is particular to the CPU that it ran on",
        "use the original model, or save it with graph_optimization_level = ORT_ENABLE_EXTENDED",
    )

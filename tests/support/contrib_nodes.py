"""Models of one com.microsoft node."""

import numpy as np
from models import build
from onnx.helper import make_node


def integers(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max, shape, dtype, endpoint=True)


def one_node(op_type, arguments, outputs=("y",), shapes=None, **attributes):
    """The model and its feeds. An argument of None is an input left out.

    `shapes` has the declared shape of each argument that is fed, by position, and the rest are constants. By default
    the arguments of two or more dimensions are fed, and their shapes are fixed.
    """
    arrays = {n: np.asarray(x) for n, x in enumerate(arguments) if x is not None}
    shapes = shapes or {n: x.shape for n, x in arrays.items() if x.ndim > 1}
    names = [f"x{n}" if n in arrays else "" for n in range(len(arguments))]
    model = build(
        [make_node(op_type, names, outputs, domain="com.microsoft", **attributes)],
        {names[n]: (arrays[n].dtype, shape) for n, shape in shapes.items()},
        list(filter(None, outputs)),
        {names[n]: x for n, x in arrays.items() if n not in shapes},
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, {names[n]: arrays[n] for n in shapes}


def contrib_model(nodes, inputs, weights):
    """Like `models.build`, with onnxruntime's domain. The outputs are those of the last node."""
    model = build(nodes, inputs, filter(None, nodes[-1].output), weights, opset=21)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model

"""Operators that onnxruntime runs in the standard domain, although ONNX has removed them or never had them."""

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.activations import ACTIVATIONS
from burnish.compiler.frontend.ops.arguments import require_rank
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.compiler.frontend.ops.norms import per_channel
from burnish.compiler.frontend.ops.reductions import mean
from burnish.compiler.frontend.ops.slices import slice_of
from burnish.compiler.frontend.ops.table import nonstandard
from burnish.compiler.ir.expr import Tensor, cast, op
from burnish.compiler.ir.scalars import FLOAT32


@nonstandard("Affine", "X:F -> Y:F", alpha=1.0, beta=0.0)
def affine(node: Context, x: Tensor) -> Tensor:
    return pointwise(node, lambda x: x * node.attribute("alpha") + node.attribute("beta"), x)


@nonstandard("Scale", "input:F -> output:F", scale=1.0)
def scale(node: Context, x: Tensor) -> Tensor:
    return pointwise(node, lambda x: x * node.attribute("scale"), x)


@nonstandard("ScaledTanh", "input:F -> output:F", alpha=float, beta=float)
def scaled_tanh(node: Context, x: Tensor) -> Tensor:
    return pointwise(node, lambda x: node.attribute("alpha") * op("tanh", x * node.attribute("beta")), x)


@nonstandard("ParametricSoftplus", "X:F -> Y:F", alpha=float, beta=float)
def parametric_softplus(node: Context, x: Tensor) -> Tensor:
    return pointwise(node, lambda x: node.attribute("alpha") * ACTIVATIONS["Softplus"](x * node.attribute("beta")), x)


@nonstandard("ImageScaler", "input:F -> output:F", scale=1.0, bias=list[float])
def image_scaler(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 4, 4)
    bias = per_channel(node, node.builder.constant(np.array(node.attribute("bias"), x.dtype)), x, "bias")
    return pointwise(node, lambda x, bias: x * node.attribute("scale") + bias, x, bias)


@nonstandard("Crop", "input:F -> output:F", border=list[int], scale=list[int] | None)
def crop(node: Context, x: Tensor) -> Tensor:
    """Cut the borders off an image. A `scale` is the result's height and width, and overrides the far borders."""
    require_rank(node, x, "input", 4, 4)
    border, size = node.attribute("border"), node.attribute("scale") or []
    if len(border) != 4 or len(size) not in (0, 2) or min(border + size) < 0:
        node.fail("it needs 4 borders and a scale of 0 or 2 sizes, none of them negative")
    left, top, right, bottom = border
    height, width = size or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for margin in (height, width, x.shape[2] - top - height, x.shape[3] - left - width):
        node.require(margin, f"an image of shape {list(x.shape)} is too small for it")
    return node.compute((*x.shape[:2], height, width), lambda i: x[i[0], i[1], i[2] + top, i[3] + left])


@nonstandard("DynamicSlice", "data:T starts:I ends:I axes:I? -> output:T")
def dynamic_slice(node: Context, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> Tensor:
    return slice_of(node, x, starts, ends, axes)


@nonstandard("MeanVarianceNormalization", "input:F -> output:F", last_opset=8, across_channels=0, normalize_variance=1)
def mean_variance_normalization(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 4, 4)
    axes = [0, 1, 2, 3] if node.attribute("across_channels") else [0, 2, 3]
    centred = pointwise(node, lambda x, average: x - average, x, mean(node, x, axes))
    if not node.attribute("normalize_variance"):
        return centred
    variance = mean(node, pointwise(node, lambda x: x * x, centred), axes)
    return pointwise(node, lambda x, variance: x / op("sqrt", variance), centred, variance)


@nonstandard("SimplifiedLayerNormalization", "X:F scale:G -> Y:G inv_std_var:H?", axis=-1, epsilon=1e-5, stash_type=1)
def simplified_layer_normalization(node: Context, x: Tensor, scale: Tensor) -> list[Tensor]:
    """RMSNormalization as onnxruntime's optimiser writes it, which also gives the factor of each row."""
    require_broadcast(node, scale, x.shape, "scale")
    axes = range(node.axis(node.attribute("axis"), x.rank), x.rank)
    power = mean(node, pointwise(node, lambda x: x * x, x), axes)
    inverse = pointwise(node, lambda power: 1 / op("sqrt", power + node.attribute("epsilon")), power)
    result = pointwise(node, lambda x, inverse, scale: cast(x * inverse, scale.dtype) * scale, x, inverse, scale)
    return [result, converted(node, inverse, FLOAT32)]

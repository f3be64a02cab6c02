"""The operators whose results are random. They give new values in each run, and in each iteration of a loop."""

import math

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.control_flow import require_that
from burnish.compiler.frontend.ops.arguments import one_element, positive, require_rank
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.reductions import reduced
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.randomness import Stream
from burnish.compiler.frontend.reader import element_type
from burnish.compiler.frontend.sweeps import prefix_scan
from burnish.compiler.ir.expr import FALSE, Expr, Tensor, cast, const, op, select
from burnish.compiler.ir.index import Shape
from burnish.compiler.ir.scalars import BOOL, FLOAT32, FLOAT64, HALVES, INT32, INT64, DType


def _result_type(node: Context, like: Tensor | None = None) -> DType:
    code = node.attribute("dtype")
    return like.dtype if like is not None and code is None else element_type(code, str(node.origin))


def _working_type(dtype: DType) -> DType:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _shape_and_type(node: Context, like: Tensor | None) -> tuple[Shape, DType]:
    dtype = _result_type(node, like)
    if dtype.kind != "f" and dtype not in HALVES:
        node.fail(f"its result cannot be {dtype}", "set its dtype to a floating-point type")
    return node.new_tensor(node.attribute("shape"), dtype).shape if like is None else like.shape, dtype


@operator("RandomUniform", "RandomUniformLike", keeps_halves=True)
def random_uniform(node: Context, like: Tensor | None = None) -> Tensor:
    shape, dtype = _shape_and_type(node, like)
    stream, low, high = Stream(node, shape), node.attribute("low"), node.attribute("high")
    return node.compute(shape, lambda i: cast(stream.uniform(i, dtype) * (high - low) + low, dtype))


@operator("RandomNormal", "RandomNormalLike", keeps_halves=True)
def random_normal(node: Context, like: Tensor | None = None) -> Tensor:
    shape, dtype = _shape_and_type(node, like)
    stream, mean, scale = Stream(node, shape), node.attribute("mean"), node.attribute("scale")
    return node.compute(shape, lambda i: cast(stream.normal(i, dtype) * scale + mean, dtype))


@operator("Bernoulli", keeps_halves=True)
def bernoulli(node: Context, chances: Tensor) -> Tensor:
    stream, working, dtype = Stream(node, chances.shape), _working_type(chances.dtype), _result_type(node, chances)
    one, zero = const(1, dtype), const(0, dtype)
    return node.compute(
        chances.shape, lambda i: select(stream.uniform(i, working) < cast(chances[i], working), one, zero)
    )


@operator("Multinomial")
def multinomial(node: Context, logits: Tensor) -> Tensor:
    """Draw classes by inverting each row's cumulative distribution. As in onnxruntime, only finite logits count."""
    require_rank(node, logits, "input", 2, 2)
    (batch, classes), dtype = logits.shape, _result_type(node)
    if dtype not in (INT32, INT64):
        node.fail(f"its result must be int32 or int64, not {dtype}")
    node.require(classes - 1, "it has no class to draw")
    finite = pointwise(node, lambda x: select(op("abs", x) < math.inf, x, -math.inf), logits)
    weights = pointwise(node, lambda x, top: op("exp", x - top), finite, reduced(node, "max", finite, [1]))
    totals = prefix_scan(node, "add", logits.shape, 1, lambda i: cast(weights[i], FLOAT64))
    shape = (batch, positive(node, "sample_size"))
    stream = Stream(node, shape)
    marks = node.compute(shape, lambda i: stream.uniform(i, FLOAT64) * totals[i[0], classes - 1])
    return node.reduce("add", shape, [classes - 1], lambda i, r: cast(totals[i[0], r[0]] <= marks[i], dtype))


@operator("Dropout", keeps_halves=True)
def dropout(node: Context, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    working = _working_type(x.dtype)
    is_training = FALSE if training is None else one_element(node, training, "training_mode")
    share = const(0.5, working) if ratio is None else cast(one_element(node, ratio, "ratio"), working)
    share = select(is_training, share, 0)
    if share is const(0, working):
        return [x, filled(node, x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
    require_that(node, (share >= 0) & (share < 1), "its ratio must be at least 0 and less than 1")
    stream = Stream(node, x.shape)
    mask = node.compute(x.shape, lambda i: stream.uniform(i, working) >= share)

    def scaled(x: Expr, is_kept: Expr) -> Expr:
        return cast(cast(is_kept, working) * cast(x, working) / (1 - share), x.dtype)

    return [pointwise(node, scaled, x, mask), mask]

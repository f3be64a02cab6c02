"""Attention, QAttention and MultiHeadAttention.

They are spelt as exporters spell attention: three projections, then a product, a mask, a Softmax and a product. So they
become the same kernels.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, divided, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.attention import merge_heads, split_heads
from burnish.compiler.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.compiler.frontend.ops.concat import concatenated
from burnish.compiler.frontend.ops.contrib.declarations import contrib, standard
from burnish.compiler.frontend.ops.contrib.dynamic import integer_matmul_to_float
from burnish.compiler.frontend.ops.contrib.elementwise import added
from burnish.compiler.frontend.ops.contrib.qlinear import required_scalar
from burnish.compiler.frontend.ops.products import matmul
from burnish.compiler.frontend.ops.views import reshaped, transposed
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.index import Index, Shape, maximum, minimum
from burnish.compiler.ir.scalars import INT64

# A scale of 0 means 1 / sqrt(head size).
_COMMON = {"num_heads": int, "unidirectional": 0, "scale": 0.0, "mask_filter_value": -10000.0}
_PROJECTING = {**_COMMON, "do_rotary": 0, "past_present_share_buffer": 0}
_NO_SHARED_BUFFER = "export the model without past_present_share_buffer"


def _within_bounds(node: Context, bounds: Tensor, batch: Index) -> Callable[[Shape], Expr]:
    """Read a mask of one dimension, which has the end of each sample's keys.

    If it has 2 * batch elements, the starts follow. If it has 3 * batch + 2, the rest is of no use on a CPU.
    """
    (count,) = bounds.shape
    distances = [maximum(count - wanted, wanted - count) for wanted in (batch, 2 * batch, 3 * batch + 2)]
    cause = f"a mask of one dimension must have {batch}, {2 * batch} or {3 * batch + 2} elements, not {count}"
    node.require(-minimum(minimum(*distances[:2]), distances[2]), cause)
    has_starts = op("eq", value_of(count), value_of(2 * batch))

    def is_visible(i: Shape) -> Expr:
        end = bounds[minimum(i[0], count - 1)]
        start = select(has_starts, bounds[minimum(batch + i[0], count - 1)], 0)
        return (cast(start, INT64) <= value_of(i[3])) & (value_of(i[3]) < cast(end, INT64))

    return is_visible


def _penalties(node: Context, mask: Tensor, scores: Tensor) -> Tensor:
    """Turn a mask into what is added to the scores: 0 for a visible key, and `mask_filter_value` for a hidden one."""
    batch, _, queries, keys = scores.shape
    require_rank(node, mask, "mask", 1, 3)
    visible, hidden = const(0, scores.dtype), node.attribute("mask_filter_value")
    if mask.rank == 1:
        is_visible = _within_bounds(node, mask, batch)
        return node.compute((batch, 1, 1, keys), lambda i: select(is_visible(i), visible, hidden))
    require_broadcast(node, mask, (batch, keys) if mask.rank == 2 else (batch, queries, keys), "mask")
    mask = reshaped(node, mask, (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    return pointwise(node, lambda flag: select(flag > 0, visible, hidden), mask)


def _causal(node: Context, scores: Tensor, past: Index) -> Tensor:
    """Hide from each query the keys that come after it. The first `past` keys come before every query."""
    queries, keys = scores.shape[2:]
    lowest_finite = float(np.finfo(scores.dtype).min)

    def element(i: Shape) -> Expr:
        is_visible = value_of(i[3]) <= value_of(i[2] + past)
        if keys != past + queries:  # as in onnxruntime, the last query sees every key, however many are new
            is_visible = is_visible | op("eq", value_of(i[2]), value_of(queries - 1))
        return select(is_visible, scores[i], lowest_finite)

    return node.compute(scores.shape, element)


def _scores(node: Context, query: Tensor, key: Tensor, mask: Tensor | None, bias: Tensor | None, past: Index) -> Tensor:
    """Return what the Softmax takes, by (sample, head, query, key)."""
    scale = node.attribute("scale") or 1 / op("sqrt", cast(value_of(query.shape[3]), query.dtype))
    scores = pointwise(node, lambda product: product * scale, matmul(node, query, transposed(node, key, [0, 1, 3, 2])))
    if bias is not None:
        require_broadcast(node, bias, scores.shape, "attention_bias")
    masked = added(node, added(node, scores, bias), mask and _penalties(node, mask, scores))
    return _causal(node, masked, past) if choice(node, "unidirectional", (0, 1)) else masked


def _attend(
    node: Context, heads: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, pasts: Sequence[Tensor]
) -> list[Tensor]:
    """Return the result, all the keys, all the values, and the scores.

    `heads` are the queries, keys and values, and `pasts` the earlier keys and values if there are any. All are indexed
    by (sample, head, token, feature).
    """
    query, key, value = heads
    require_shape(node, key, "key", (*query.shape[:2], key.shape[2], query.shape[3]))
    require_shape(node, value, "value", (*key.shape[:3], value.shape[3]))
    past: Index = 0
    if pasts:
        require_rank(node, pasts[0], "past_key", 4, 4)
        past = pasts[0].shape[2]
        for old, new in zip(pasts, (key, value), strict=True):
            require_shape(node, old, "past", (*new.shape[:2], past, new.shape[3]))
        key, value = (concatenated(node, pair, 2) for pair in zip(pasts, (key, value), strict=True))
    scores = _scores(node, query, key, mask, bias, past)
    weights = standard(node, "Softmax", scores, axis=3)
    return [merge_heads(node, matmul(node, weights, value)), key, value, scores]


def _parts(node: Context, x: Tensor | None, what: str, sizes: Sequence[Index]) -> list[Any]:
    """Split the last axis of `x` into the parts for the queries, keys and values."""
    if x is None:
        return [None] * len(sizes)
    require_rank(node, x, what, 1)
    require_shape(node, x, what, (*x.shape[:-1], sum(sizes)))

    def part(start: Index, size: Index) -> Tensor:
        return node.compute((*x.shape[:-1], size), lambda i: x[(*i[:-1], start + i[-1])])

    return list(map(part, accumulate(sizes, initial=0), sizes))


def _unstacked(node: Context, x: Tensor, axis: int, count: int, what: str) -> list[Tensor]:
    """Split a tensor of five dimensions into `count` of four."""
    require_rank(node, x, what, 5, 5)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    require_shape(node, x, what, (*shape[:axis], count, *shape[axis:]))

    def part(number: int) -> Tensor:
        return node.compute(shape, lambda i: x[(*i[:axis], number, *i[axis:])])

    return list(map(part, range(count)))


def _projection_sizes(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None) -> list[Index]:
    """Check what Attention and QAttention have in common, and return the widths of the queries, keys and values."""
    if node.attribute("do_rotary"):
        node.fail("do_rotary is not supported", "export the model with a separate RotaryEmbedding")
    if node.attribute("past_present_share_buffer"):
        node.fail("its past and present cannot share a buffer", _NO_SHARED_BUFFER)
    require_rank(node, x, "input", 3, 3)
    require_rank(node, weights, "weights", 2, 2)
    require_shape(node, bias, "bias", weights.shape[1:])
    sizes: list[Index] = node.attribute("qkv_hidden_sizes") or [divided(node, weights.shape[1], 3, "columns")] * 3
    if len(sizes) != 3 or sizes[0] != sizes[1] or any(isinstance(size, int) and size < 1 for size in sizes):
        node.fail(f"its qkv_hidden_sizes must be three positive numbers, the first two equal, not {sizes}")
    return sizes


def _self_attention(
    node: Context, projections: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, past: Tensor | None
) -> list[Tensor]:
    """`past` and the second result have the keys and the values stacked along their first axis."""
    heads = [split_heads(node, x, "num_heads") for x in projections]
    result, key, value, _ = _attend(node, heads, mask, bias, _unstacked(node, past, 0, 2, "past") if past else [])
    if not any(node.wanted[1:]):
        return [result]
    return [result, concatenated(node, [reshaped(node, x, (1, *x.shape)) for x in (key, value)], 0)]


@contrib(
    "Attention",
    "input:F weights:F bias:F? mask_index:i? past:F? attention_bias:F? past_sequence_length:i? -> F F",
    **_PROJECTING,
    qkv_hidden_sizes=list[int] | None,
    rotary_embedding_dim=int | None,
)
def attention(node: Context, x: Tensor, weights: Tensor, bias: Tensor | None, *inputs: Tensor | None) -> list[Tensor]:
    mask, past, attention_bias, _ = inputs
    sizes = _projection_sizes(node, x, weights, bias)
    parts = zip(_parts(node, weights, "weights", sizes), _parts(node, bias, "bias", sizes), strict=True)
    projections = [added(node, matmul(node, x, columns), offsets) for columns, offsets in parts]
    return _self_attention(node, projections, mask, attention_bias, past)


@contrib(
    "QAttention",
    "input:T weight:U bias:H input_scale:H weight_scale:H mask_index:i? input_zero_point:T? weight_zero_point:U? "
    "past:H? -> H H",
    **_PROJECTING,
)
def quantised_attention(node: Context, x: Tensor, weights: Tensor, bias: Tensor, *inputs: Any) -> list[Tensor]:
    """Only the projections are quantised. The weights have one scale and zero point, or one for each column."""
    x_scale, scale, mask, x_zero, zero, past = inputs
    sizes = _projection_sizes(node, x, weights, bias)
    x_scale = required_scalar(node, x_scale, "input_scale")
    x_zero = x_zero and required_scalar(node, x_zero, "input_zero_point")

    def parts(tensor: Tensor | None, what: str) -> list[Any]:
        return [tensor] * 3 if tensor and tensor.size == 1 else _parts(node, tensor, what, sizes)

    operands = (
        parts(weights, "weight"),
        parts(scale, "weight_scale"),
        parts(zero, "weight_zero_point"),
        parts(bias, "bias"),
    )
    projections = [
        integer_matmul_to_float(node, x, columns, x_scale, scale, x_zero, zero, offsets)
        for columns, scale, zero, offsets in zip(*operands, strict=True)
    ]
    return _self_attention(node, projections, mask, None, past)


def _unpacked(node: Context, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
    """Return MultiHeadAttention's queries, keys and values, which may come packed in the first or the second input."""

    def unpack(x: Tensor, count: int, what: str) -> list[Tensor]:
        parts = _unstacked(node, x, 3, count, what)
        return [reshaped(node, part, (*x.shape[:2], x.shape[2] * x.shape[4])) for part in parts]

    if key is None and value is None and query.rank == 5:
        return unpack(query, 3, "query")
    require_rank(node, query, "query", 3, 3)
    if key is not None and value is None and key.rank == 5:
        return [query, *unpack(key, 2, "key")]
    if key is None or value is None:
        node.fail(f"its input {'key' if key is None else 'value'!r} is missing")
    require_rank(node, key, "key", 3, 4)
    require_rank(node, value, "value", key.rank, key.rank)
    return [query, key, value]


@contrib(
    "MultiHeadAttention",
    "query:F key:F? value:F? bias:F? key_padding_mask:i? attention_bias:F? past_key:F? past_value:F? "
    "past_sequence_length:i? cache_indirection:i? -> F F F F",
    **_COMMON,
)
def multi_head_attention(node: Context, *inputs: Any) -> list[Tensor]:
    """Keys and values of four dimensions come from a cache: they are split into heads, and have their bias already."""
    query, key, value, bias, mask, attention_bias, past_key, past_value, past_length, indirection = inputs
    if past_length or indirection:
        node.fail("its past and present cannot share a buffer", _NO_SHARED_BUFFER)
    if (past_key is None) != (past_value is None):
        node.fail("it needs both past_key and past_value, or neither")
    operands = _unpacked(node, query, key, value)
    sizes = [x.shape[2] if x.rank == 3 else positive(node, "num_heads") * x.shape[3] for x in operands]
    require_shape(node, bias, "bias", [sum(sizes)])
    heads = [
        x if x.rank == 4 else split_heads(node, added(node, x, offsets), "num_heads")
        for x, offsets in zip(operands, _parts(node, bias, "bias", sizes), strict=True)
    ]
    return _attend(node, heads, mask, attention_bias, [past_key, past_value] if past_key else [])

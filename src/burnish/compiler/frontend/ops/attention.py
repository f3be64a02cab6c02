"""Attention and rotary position embeddings."""

import math

import numpy as np

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, divided, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import at, pointwise, require_broadcast
from burnish.compiler.frontend.ops.concat import concatenated
from burnish.compiler.frontend.ops.products import matmul
from burnish.compiler.frontend.ops.reductions import reduced
from burnish.compiler.frontend.ops.table import operator
from burnish.compiler.frontend.ops.views import padded, replaced, reshaped, transposed
from burnish.compiler.ir.expr import Expr, Tensor, cast, op, select, value_of
from burnish.compiler.ir.index import Index, Shape
from burnish.compiler.ir.scalars import BOOL, FLOAT64

_DOUBLE = 11  # ONNX's number for the type


def split_heads(node: Context, x: Tensor, attribute: str) -> Tensor:
    """Return `x` with the axes (batch, head, token, feature). `attribute` names the number of heads."""
    if x.rank == 4:
        return x
    heads = positive(node, attribute)
    apart = reshaped(node, x, (*x.shape[:2], heads, divided(node, x.shape[2], heads, "features")))
    return transposed(node, apart, [0, 2, 1, 3])


def merge_heads(node: Context, x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    return reshaped(node, transposed(node, x, [0, 2, 1, 3]), (batch, tokens, heads * features))


def _grouped_product(node: Context, a: Tensor, b: Tensor) -> Tensor:
    """Multiply head by head. As in grouped-query attention, consecutive heads of `a` share one head of `b`."""
    batch, heads = a.shape[:2]
    grouped = reshaped(node, a, replaced(a.shape, 1, b.shape[1], divided(node, heads, b.shape[1], "query heads")))
    result = matmul(node, grouped, reshaped(node, b, replaced(b.shape, 1, b.shape[1], 1)))
    return reshaped(node, result, (batch, heads, *result.shape[3:]))


def _masked(node: Context, scores: Tensor, mask: Tensor | None, past: Index, lengths: Tensor | None) -> Tensor:
    """Apply the mask, the causal or sliding window and the key lengths to `scores`. Hidden keys score -inf."""
    batch, _, queries, keys = scores.shape
    require_shape(node, lengths, "nonpad_kv_seqlen", [batch])
    left, right = node.attribute("left_window_size", -1), node.attribute("right_window_size", -1)
    if min(left, right) < -1:
        node.fail(f"its window sizes must be -1 or more, not {left} and {right}")
    if node.attribute("is_causal"):
        right = 0
    if mask is not None:
        if mask.rank:
            missing = keys - mask.shape[-1]
            zeros = (0,) * mask.rank
            node.require(missing, f"its mask of shape {list(mask.shape)} is longer than the {keys} keys")
            mask = padded(node, mask, zeros, (*zeros[1:], missing), 0 if mask.dtype == BOOL else -math.inf)
        require_broadcast(node, mask, scores.shape, "mask")

    def element(i: Shape) -> Expr:
        score, key = scores[i], value_of(i[3])
        query = value_of(i[2] + past) if lengths is None else lengths[i[0]] + (i[2] - queries)
        conditions = [] if lengths is None else [key < lengths[i[0]]]
        if left >= 0:
            conditions.append(query - key <= left)
        if right >= 0:
            conditions.append(key - query <= right)
        if mask is not None and mask.dtype == BOOL:
            conditions.append(at(mask, i))
        elif mask is not None:
            score = score + cast(at(mask, i), score.dtype)
        for condition in conditions:
            score = select(condition, score, -math.inf)
        return score

    return node.compute(scores.shape, element)


def attention_weights(node: Context, scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Take the softmax over the keys, which are the last axis. A row in which all are masked gives zeros, not NaN.

    A row's sink is one more score, which counts in the sum and has no value.
    """
    if node.attribute("softmax_precision") == _DOUBLE:
        scores = converted(node, scores, FLOAT64)
    floor = float(np.finfo(scores.dtype).min)
    keys = [scores.rank - 1]
    top = pointwise(node, lambda top: op("larger", top, floor), reduced(node, "larger", scores, keys))
    powers = pointwise(node, lambda score, top: op("exp", score - top), scores, top)
    total = reduced(node, "add", powers, keys)
    if sinks is not None:
        total = pointwise(node, lambda total, sink, top: total + op("exp", sink - top), total, sinks, top)
    inverse = pointwise(node, lambda total: select(op("eq", total, 0), 0, 1 / total), total)
    return pointwise(node, lambda power, inverse: power * inverse, powers, inverse)


@operator("Attention")
def attention(
    node: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    require_rank(node, query, "query", 3, 4)
    rank = query.rank
    require_rank(node, key, "key", rank, rank)
    require_rank(node, value, "value", rank, rank)
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        node.fail("past_key and past_value must come together, and without nonpad_kv_seqlen")
    query = split_heads(node, query, "q_num_heads")
    key, value = (split_heads(node, x, "kv_num_heads") for x in (key, value))
    past: Index = 0
    if past_key is not None and past_value is not None:
        key, value = concatenated(node, [past_key, key], 2), concatenated(node, [past_value, value], 2)
        past = past_key.shape[2]
    require_shape(node, key, "key", (query.shape[0], *key.shape[1:3], query.shape[3]))
    require_shape(node, value, "value", (*key.shape[:3], value.shape[3]))

    scale = node.attribute("scale", 1 / op("sqrt", cast(value_of(query.shape[3]), query.dtype)))
    products = _grouped_product(node, query, transposed(node, key, [0, 1, 3, 2]))
    scores = capped = pointwise(node, lambda product: product * scale, products)
    cap = node.attribute("softcap")
    if cap > 0:
        capped = pointwise(node, lambda score: op("tanh", score / cap) * cap, scores)
    masked = _masked(node, capped, mask, past, lengths)
    weights = attention_weights(node, masked)

    result = converted(node, _grouped_product(node, converted(node, weights, value.dtype), value), query.dtype)
    qk_output = (scores, capped, masked, weights)[choice(node, "qk_matmul_output_mode", range(4))]
    return [result if rank == 4 else merge_heads(node, result), key, value, converted(node, qk_output, query.dtype)]


@operator("RotaryEmbedding")
def rotary_embedding(node: Context, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    require_rank(node, x, "input", 3, 4)
    heads = split_heads(node, x, "num_heads")
    batch, _, tokens, features = heads.shape
    rotated = node.attribute("rotary_embedding_dim") or features
    for margin in (rotated, features - rotated):
        node.require(margin, f"cannot rotate {rotated} of {features} features")
    pairs = divided(node, rotated, 2, "rotated features")
    require_shape(node, sin, "sin_cache", cos.shape)
    if positions is None:
        require_rank(node, cos, "cos_cache", 3, 3)
        require_broadcast(node, cos, (batch, tokens, pairs), "cos_cache")
    else:
        require_shape(node, cos, "cos_cache", (*cos.shape[:1], pairs) if cos.rank else (1, pairs))
        require_broadcast(node, positions, (batch, tokens), "position_ids")
    interleaved = node.attribute("interleaved")

    def element(i: Shape) -> Expr:
        # Features rotate in pairs. `side` says which of its pair's two features this element is.
        if interleaved:
            pair, side = i[3:]
            own, other = (heads[(*i[:3], 2 * pair + s)] for s in (side, 1 - side))
        else:
            side, pair = i[3:]
            own, other = (heads[(*i[:3], s * pairs + pair)] for s in (side, 1 - side))
        token = (i[0], i[2])
        if positions is None:
            cosine, sine = at(cos, (*token, pair)), at(sin, (*token, pair))
        else:
            position = node.lookup(at(positions, token), cos.shape[0])
            cosine, sine = cos[position, pair], sin[position, pair]
        return own * cosine + other * sine * cast(value_of(2 * side - 1), x.dtype)

    outer = heads.shape[:3]
    result = node.compute((*outer, pairs, 2) if interleaved else (*outer, 2, pairs), element)
    result = reshaped(node, result, (*outer, rotated))
    if rotated != features:
        rest = node.compute((*outer, features - rotated), lambda i: heads[(*i[:3], i[3] + rotated)])
        result = concatenated(node, [result, rest], 3)
    return result if x.rank == 4 else merge_heads(node, result)

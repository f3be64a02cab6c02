"""The attention of grouped query heads to a key/value cache, in one form for a prompt and one for a step.

Threads share out a prompt by heads and by queries. A step has one query, and may have fewer key heads than there are
threads. So its keys are cut into chunks, each of which gives a part of the weighted sum of values:

    prompt:    y[d] = sum over key of w[key] * v[key, d]
    step:      part[chunk, d] = sum over k of w[chunk, k] * v[first(chunk) + k, d];    y[d] = sum of part[:, d]
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import require_shape
from burnish.compiler.frontend.ops.attention import attention_weights
from burnish.compiler.frontend.ops.broadcast import at, require_broadcast
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.ir.expr import Expr, Tensor, cast, const, op, select, value_of
from burnish.compiler.ir.graph import ControlRegion
from burnish.compiler.ir.index import Index, Shape, ceil_div, clamp, minimum
from burnish.compiler.ir.scalars import FLOAT32, INT32

CHUNK = 64  # keys


@dataclass(frozen=True, slots=True)
class Lengths:
    """Where each sequence of the batch stands. The new tokens may be padded on the right."""

    most: Index  # tokens in the longest sequence, the new ones included
    total: Callable[[Index], Expr]  # the same, of one sequence
    past: Callable[[Index], Expr]  # its tokens that are in the cache already
    valid: Tensor | None  # for each sequence, how many of the new tokens are no padding, if the model says so


def attended(
    node: Context, q: Tensor, keys: Tensor, values: Tensor, lengths: Lengths, bias: Tensor | None, sink: Tensor | None
) -> Tensor:
    """`q` is [batch, token, head, feature], and the result [batch, token, key head, head of that group, feature]."""
    (batch, tokens, heads, size), kv_heads = q.shape, keys.shape[1]
    if bias is not None:
        require_broadcast(node, bias, (batch, heads, tokens, bias.shape[-1] if bias.rank else 1), "attention_bias")
        node.require(bias.shape[-1] - lengths.most if bias.rank else -1, "its attention_bias is shorter than the keys")
    require_shape(node, sink, "head_sink", [heads])
    attention = _Attention(node, q, keys, values, lengths, bias, sink)
    # These are 1 or 0. A step that has less than a chunk of keys runs as a prompt does.
    has_one_token, has_chunk = clamp(tokens, 0, 1) - clamp(tokens - 1, 0, 1), clamp(lengths.most - CHUNK + 1, 0, 1)
    is_step = has_one_token * has_chunk
    if isinstance(is_step, int):
        return attention.of_step() if is_step else attention.of_prompt()
    result = node.new_tensor((batch, tokens, kv_heads, heads // kv_heads, size), FLOAT32)
    for count, form in ((1 - is_step, attention.of_prompt), (is_step, attention.of_step)):
        with node.builder.within(ControlRegion(node.builder.region, count)):
            node.write(result, form())
    return result


@dataclass(frozen=True, slots=True)
class _Attention:
    """The scores are [batch, key head, token, head of that group, key], so that a group reads its keys once.

    In a step, the last axis is two: the chunk, and the key within it.
    """

    node: Context
    q: Tensor
    keys: Tensor
    values: Tensor
    lengths: Lengths
    bias: Tensor | None
    sink: Tensor | None

    @property
    def group(self) -> Index:
        return self.q.shape[2] // self.keys.shape[1]

    def of_prompt(self) -> Tensor:
        (batch, tokens, _, size), kv_heads, most = self.q.shape, self.keys.shape[1], self.lengths.most
        shape = (batch, kv_heads, tokens, self.group, most)
        products = self.node.reduce("add", shape, [size], self._query_times_key)
        weights = self._softmax(self.node.compute(shape, lambda i: self._score(products[i], i)))

        def weight_times_value(i: Shape, r: Shape) -> Expr:
            return weights[i[0], i[2], i[1], i[3], r[0]] * cast(self.values[i[0], i[2], r[0], i[4]], FLOAT32)

        return self.node.reduce("add", (batch, tokens, kv_heads, self.group, size), [most], weight_times_value)

    def of_step(self) -> Tensor:
        """The last chunk starts early enough to be whole, and masks the keys that the one before it has too."""
        node, (batch, _, _, size), kv_heads = self.node, self.q.shape, self.keys.shape[1]
        chunks = ceil_div(self.lengths.most, CHUNK)

        def key(chunk: Index, place: Index) -> Index:
            return minimum(chunk * CHUNK, self.lengths.most - CHUNK) + place

        def unchunked(i: Shape) -> Shape:
            return *i[:4], key(*i[4:])

        def score(i: Shape) -> Expr:
            is_new = cast(value_of(key(*i[4:]) - i[4] * CHUNK), INT32) >= 0
            return select(is_new, self._score(products[i], unchunked(i)), -math.inf)

        shape = (batch, kv_heads, 1, self.group, chunks, CHUNK)
        products = node.reduce("add", shape, [size], lambda i, r: self._query_times_key(unchunked(i), r))
        weights = self._softmax(reshaped(node, node.compute(shape, score), (*shape[:4], chunks * CHUNK)))

        def weight_times_value(i: Shape, r: Shape) -> Expr:
            value = self.values[i[0], i[1], key(i[2], r[0]), i[4]]
            return weights[i[0], i[1], 0, i[3], i[2] * CHUNK + r[0]] * cast(value, FLOAT32)

        parts = node.reduce("add", (batch, kv_heads, chunks, self.group, size), [CHUNK], weight_times_value)
        whole = (batch, 1, kv_heads, self.group, size)
        return node.reduce("add", whole, [chunks], lambda i, r: parts[i[0], i[2], r[0], i[3], i[4]])

    def _query_times_key(self, i: Shape, r: Shape) -> Expr:
        return self.q[i[0], i[2], i[1] * self.group + i[3], r[0]] * cast(self.keys[i[0], i[1], i[4], r[0]], FLOAT32)

    def _score(self, product: Expr, i: Shape) -> Expr:
        """Scale, cap, bias and mask the product of a query and a key."""
        node, lengths = self.node, self.lengths
        cap, window = node.attribute("softcap"), node.attribute("local_window_size")
        scale = node.attribute("scale") or 1 / op("sqrt", cast(value_of(self.q.shape[3]), FLOAT32))
        value, key = product * scale, cast(value_of(i[4]), INT32)
        value = op("tanh", value / cap) * cap if cap > 0 else value
        if self.bias is not None:
            value = value + cast(at(self.bias, (i[0], i[1] * self.group + i[3], i[2], i[4])), FLOAT32)
        end = lengths.total(i[0])
        if node.attribute("causal"):
            end = op("min", end, lengths.past(i[0]) + i[2] + 1)
        is_seen = key < cast(end, INT32)
        return select(is_seen & (key >= cast(end - window, INT32)) if window >= 0 else is_seen, value, -math.inf)

    def _softmax(self, scores: Tensor) -> Tensor:
        def sink(i: Shape) -> Expr:
            return cast(self.sink[i[1] * self.group + i[3]], FLOAT32) if self.sink is not None else const(0, FLOAT32)

        has_sinks = self.sink is not None or self.node.attribute("smooth_softmax") == 1
        sinks = self.node.compute((*scores.shape[:-1], 1), sink) if has_sinks else None
        return attention_weights(self.node, scores, sinks)

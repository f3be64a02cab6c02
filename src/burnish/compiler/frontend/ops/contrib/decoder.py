"""The attention of decoders as onnxruntime spells it, with a key/value cache that may be updated in place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from burnish.compiler.frontend.context import Context, Piece
from burnish.compiler.frontend.ops.arguments import choice, divided, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.attention import rotary_embedding
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.contrib.cached_attention import Lengths, attended
from burnish.compiler.frontend.ops.contrib.declarations import acting_as, contrib
from burnish.compiler.frontend.ops.norms import rms_normalization
from burnish.compiler.frontend.ops.views import replaced, reshaped
from burnish.compiler.ir.expr import (
    TRUE,
    Expr,
    Tensor,
    cast,
    combined,
    const,
    guard,
    inside,
    op,
    reduce,
    select,
    value_of,
)
from burnish.compiler.ir.graph import Stage, axes_for
from burnish.compiler.ir.index import Index, Shape, maximum, minimum
from burnish.compiler.ir.scalars import FLOAT32, INT64, DType


def _rotated(
    node: Context, x: Tensor, heads: Index, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: int
) -> Tensor:
    """The standard RotaryEmbedding. The width of the tables says how many of a head's features rotate."""
    require_rank(node, cos, "cos_cache", 2, 2)
    attributes = {"num_heads": heads, "interleaved": interleaved, "rotary_embedding_dim": 2 * cos.shape[1]}
    # A negative position would count from the end of the tables.
    checked = pointwise(node, lambda position: select(position < 0, cos.shape[0], position), positions)
    cos, sin = (converted(node, table, FLOAT32) for table in (cos, sin))
    return rotary_embedding(acting_as(node, "RotaryEmbedding", **attributes), x, cos, sin, checked)


@contrib(
    "RotaryEmbedding",
    "input:F position_ids:l cos_cache:F sin_cache:F -> F",
    interleaved=0,
    is_packed_batching=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
)
def rotary(node: Context, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A single position is that of the first token. As in onnxruntime, `scale` has no effect."""
    require_rank(node, x, "input", 3, 4)
    require_rank(node, cos, "cos_cache", 2, 2)
    heads, width = node.attribute("num_heads"), node.attribute("rotary_embedding_dim")
    if x.rank == 3 and not heads:
        heads = divided(node, x.shape[2], 2 * cos.shape[1], "features")
    if width:
        node.require(cos.shape[1] - width // 2, f"its cos_cache is too narrow for {width} rotated features")
        cos, sin = (node.compute((table.shape[0], width // 2), table.__getitem__) for table in (cos, sin))
    if positions.rank < 2:
        first = node.scalar(positions, "position_ids")
        positions = node.compute((1, x.shape[-2]), lambda i: first + i[1])
    return _rotated(node, x, heads, cos, sin, positions, node.attribute("interleaved"))


@contrib(
    "GroupQueryAttention",
    "query:F key:F? value:F? past_key:F? past_value:F? seqlens_k:i total_sequence_length:i cos_cache:F? sin_cache:F? "
    "position_ids:l? attention_bias:F? head_sink:F? k_scale:f? v_scale:f? q_norm_weight:F? k_norm_weight:F? "
    "query_seqlens:i?",
    num_heads=int,
    kv_num_heads=int,
    scale=0.0,
    causal=1,
    local_window_size=-1,
    softcap=0.0,
    smooth_softmax=-1,
    do_rotary=0,
    rotary_interleaved=0,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=float | None,
    k_norm_epsilon=float | None,
    qk_output=0,
    sliding_window_cache=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=0,
)
def group_query_attention(node: Context, *inputs: Any) -> list[Tensor]:
    """The present cache is as long as the past one, or as the longest sequence if that is longer."""
    query, key, value, past_key, past_value, last, longest, cos, sin, positions, bias, sink, *rest = inputs
    _, _, query_gain, key_gain, valid = rest
    for name, only in {"qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}.items():
        choice(node, name, (only,))
    q, k, v = _projections(node, query, key, value)
    (batch, tokens, heads, _), lengths = q.shape, _lengths(node, q, last, longest, valid)
    q, k = _normalised(node, q, query_gain, "q_norm_epsilon"), _normalised(node, k, key_gain, "k_norm_epsilon")
    if node.attribute("do_rotary"):
        if cos is None or sin is None:
            node.fail("do_rotary needs cos_cache and sin_cache")
        if valid is None:
            node.require(cos.shape[0] - lengths.most, f"the model's context holds only {cos.shape[0]} tokens")
        places = _positions(node, positions, lengths, batch, tokens)
        interleaved = node.attribute("rotary_interleaved")
        flat = (reshaped(node, x, (batch, tokens, x.shape[2] * x.shape[3])) for x in (q, k))
        turned = [
            _rotated(node, x, own.shape[2], cos, sin, places, interleaved) for x, own in zip(flat, (q, k), strict=True)
        ]
        q, k = reshaped(node, turned[0], q.shape), reshaped(node, turned[1], k.shape)
    if (past_key is None) != (past_value is None):
        node.fail("past_key and past_value must come together")
    for past in filter(None, (past_key, past_value)):
        require_rank(node, past, "past cache", 4, 4)
        require_shape(node, past, "past cache", (batch, k.shape[2], past.shape[2], k.shape[3]))
    if choice(node, "sliding_window_cache", (0, 1)):
        if past_key is None or bias is not None:
            node.fail("sliding_window_cache needs a past cache, and takes no attention_bias")
        result, *caches = _with_windowed_caches(node, q, [(past_key, k), (past_value, v)], lengths, last, sink)
    else:
        keys = _cached(node, past_key, k, lengths, query.dtype)
        shortfall = _largest(node, last, lambda length: value_of(lengths.most) - length)
        values = _cached(node, past_value, v, lengths, query.dtype, shortfall)
        result, caches = attended(node, q, keys, values, lengths, bias, sink), [keys, values]
    return [converted(node, reshaped(node, result, (batch, tokens, heads * q.shape[3])), query.dtype), *caches]


def _projections(node: Context, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
    """The queries, keys and values as [batch, token, head, feature]. All three may be packed in `query`."""
    require_rank(node, query, "query", 3, 3)
    heads, kv_heads = positive(node, "num_heads"), positive(node, "kv_num_heads")
    divided(node, heads, kv_heads, "query heads")
    if (key is None) != (value is None):
        node.fail("key and value must come together")
    size = divided(node, query.shape[2], heads if key else heads + 2 * kv_heads, "features")
    for tensor, what in ((key, "key"), (value, "value")):
        require_shape(node, tensor, what, (*query.shape[:2], kv_heads * size))

    def part(x: Tensor, first: int, count: int) -> Tensor:
        return node.compute(
            (*query.shape[:2], count, size), lambda i: cast(x[i[0], i[1], (first + i[2]) * size + i[3]], FLOAT32)
        )

    if key and value:
        return [part(query, 0, heads), part(key, 0, kv_heads), part(value, 0, kv_heads)]
    return [part(query, 0, heads), part(query, heads, kv_heads), part(query, heads + kv_heads, kv_heads)]


def _lengths(node: Context, q: Tensor, last: Tensor, longest: Tensor, valid: Tensor | None) -> Lengths:
    batch, tokens = q.shape[:2]
    node.require_equal(last.size, batch, "its seqlens_k must have one element for each sequence")
    require_shape(node, valid, "query_seqlens", [batch])
    node.scalar(longest, "total_sequence_length")
    most = node.extent(node.elements(longest, "total_sequence_length")[0], "total_sequence_length")
    if valid is None:
        node.require(most - tokens, "its total_sequence_length is less than the number of new tokens")
    ends = reshaped(node, last, [batch])
    totals = node.compute([batch], lambda i: cast(ends[i], INT64) + 1)
    pasts = node.compute([batch], lambda i: op("max", totals[i] - (cast(valid[i], INT64) if valid else tokens), 0))
    return Lengths(most, totals.__getitem__, pasts.__getitem__, valid)


def _normalised(node: Context, x: Tensor, gain: Tensor | None, epsilon: str) -> Tensor:
    if gain is None:
        return x
    require_shape(node, gain, "norm weight", x.shape[-1:])
    own = acting_as(
        node, "RMSNormalization", axis=-1, epsilon=node.attribute(epsilon, node.attribute("qk_norm_epsilon"))
    )
    return rms_normalization(own, x, converted(node, gain, FLOAT32))


def _positions(node: Context, given: Tensor | None, lengths: Lengths, batch: Index, tokens: Index) -> Tensor:
    if given is not None:
        require_rank(node, given, "position_ids", 2, 2)
        node.require(given.shape[1] - tokens, "its position_ids are fewer than the tokens")
        require_shape(node, given, "position_ids", (batch, given.shape[1]))
        return node.compute((batch, tokens), given.__getitem__)
    return node.compute((batch, tokens), lambda i: op("min", lengths.past(i[0]) + i[1], value_of(lengths.most - 1)))


def _largest(node: Context, last: Tensor, count: Callable[[Expr], Expr]) -> Index:
    """The largest of a count that follows from a sequence's length. All layers get the same symbol for it."""
    axes, i = axes_for([maximum(extent, 1) for extent in last.shape])  # an empty batch needs a term too
    exists = combined("and", [TRUE, *map(inside, i, last.shape)])
    return node.late_size(reduce("max", axes, guard(exists, op("max", count(cast(last[i], INT64) + 1), 0), 0)))


def _cached(
    node: Context,
    past: Tensor | None,
    new: Tensor,
    lengths: Lengths,
    dtype: DType,
    cleared: Index = 0,
    shape: Shape | None = None,
) -> Tensor:
    """The present cache, as [batch, head, token, feature]: each sequence's past, its new tokens, and then zeros.

    In place, only up to `cleared` of those zeros are written. Values need them as far as attention reads: their weights
    are 0 there, but the caller's buffer may hold NaN. Unless `shape` is given, it has room for the longest sequence.
    """
    batch, tokens, heads, size = new.shape
    held = 0 if past is None else past.shape[2]

    def earlier(i: Shape) -> Expr:
        if past is None:
            return const(0, dtype)
        return guard(inside(i[2], held) & (value_of(i[2]) < lengths.past(i[0])), past[i], 0)

    def count(i: Shape) -> Expr:
        return cast(lengths.valid[i[0]], INT64) if lengths.valid else value_of(tokens)

    def row(i: Shape) -> Expr:
        """Counted from the past's end. Padding and zeros may find no room, and then the last row is written again."""
        if lengths.valid is None and cleared == 0:
            return value_of(i[2])
        return op("min", value_of(i[2]), op("max", lengths.most - lengths.past(i[0]), count(i)) - 1)

    def place(i: Shape) -> Shape:
        position = select(row(i) < 0, lengths.most, lengths.past(i[0]) + row(i))
        return i[0], i[1], node.lookup(position, lengths.most), i[3]

    def update(i: Shape) -> Expr:
        is_new = row(i) < count(i)
        return cast(select(is_new, new[i[0], node.lookup(select(is_new, row(i), 0), tokens), i[1], i[3]], 0), dtype)

    shape = shape or (batch, heads, maximum(held, lengths.most), size)
    return node.updated(shape, earlier, past, (batch, heads, tokens + cleared, size), place, update)


def _with_windowed_caches(
    node: Context, q: Tensor, pairs: list[tuple[Tensor, Tensor]], lengths: Lengths, last: Tensor, sink: Tensor | None
) -> list[Tensor]:
    """Attention, and the present caches, where those keep their length and hold only the latest tokens.

    While the caches have room, the new tokens are appended as to any other. One that overflows keeps the last window of
    tokens. A query may still need what its own piece drops, so attention then reads a copy that has both the past and
    the piece. Each of the two ways has a batch of late size, and in every run one of those is empty.
    """
    (batch, tokens), capacity = q.shape[:2], pairs[0][0].shape[2]
    window = positive(node, "local_window_size")
    node.require_equal(capacity, pairs[1][0].shape[2], "its two past caches must have the same length")
    node.require(capacity - minimum(lengths.most, window), f"its caches must have room for a window of {window} tokens")

    def kept(count: Expr) -> Expr:
        """How many rows are in use after so many tokens."""
        period = op("max", value_of(capacity - window + 1), 1)
        return select(count <= capacity, count, op("rem", count - capacity - 1, period) + window)

    def total(b: Index) -> Expr:
        return pasts[b] + lengths.total(b) - lengths.past(b)

    def first(count: Index, x: Tensor) -> Tensor:
        return node.compute(replaced(x.shape, 0, count), x.__getitem__)

    pasts = node.compute([batch], lambda i: kept(lengths.past(i[0])))
    rows = node.compute([batch], lambda i: kept(lengths.total(i[0])))
    needed = _largest(node, last, lambda n: kept(op("max", n - tokens, 0)) + tokens)
    overflows = value_of(needed) > capacity
    crowded, roomy = (node.late_size(select(case, value_of(batch), 0), batch) for case in (overflows, ~overflows))

    unbounded = Lengths(minimum(lengths.most, capacity + tokens), total, pasts.__getitem__, lengths.valid)
    wholes = [_cached(node, past, first(crowded, new), unbounded, past.dtype) for past, new in pairs]
    from_wholes = attended(node, first(crowded, q), wholes[0], wholes[1], unbounded, None, sink)

    bounded, presents = replace(unbounded, most=minimum(needed, capacity)), []
    shortfall = _largest(node, last, lambda n: value_of(bounded.most) - kept(n))
    for (past, new), whole, cleared in zip(pairs, wholes, (0, shortfall), strict=True):
        shape = (batch, new.shape[2], capacity, new.shape[3])  # the past may leave the heads' size free
        presents.append(_cached(node, past, first(roomy, new), bounded, past.dtype, cleared, shape))
        axes, i = axes_for(replaced(shape, 0, crowded))
        is_used = value_of(i[2]) < rows[i[0]]
        source = node.lookup(select(is_used, total(i[0]) - rows[i[0]] + i[2], 0), whole.shape[2])
        latest = select(is_used, whole[i[0], i[1], source, i[3]], 0)
        node.builder.write([Stage(presents[-1], axes, i, latest, "scatter", (node.origin,))])
    from_presents = attended(node, first(roomy, q), presents[0], presents[1], bounded, None, sink)

    pieces = [Piece(each.shape, tuple, each.__getitem__) for each in (from_wholes, from_presents)]
    return [node.assemble(replaced(from_wholes.shape, 0, batch), pieces), *presents]

"""Normalisations with the sums or embeddings that come before them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import choice, positive, require_rank, require_shape
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise, require_broadcast
from burnish.compiler.frontend.ops.contrib.declarations import acting_as, contrib, standard
from burnish.compiler.frontend.ops.contrib.elementwise import added, silu, with_bias
from burnish.compiler.frontend.ops.contrib.layouts import in_node_layout
from burnish.compiler.frontend.ops.contrib.qlinear import dequantised
from burnish.compiler.frontend.ops.nonstandard import simplified_layer_normalization
from burnish.compiler.frontend.ops.norms import layer_normalization, per_channel
from burnish.compiler.frontend.ops.sources import filled
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.ir.expr import Tensor, cast, combined, op, select
from burnish.compiler.ir.scalars import FLOAT32, INT32

_GROUP_NORM = {"groups": int, "activation": int, "epsilon": 1e-5, "channels_last": 1}


def _layer_norm(node: Context, x: Tensor, gamma: Tensor, beta: Tensor | None) -> list[Tensor]:
    require_shape(node, gamma, "gamma", x.shape[-1:])
    require_shape(node, beta, "beta", x.shape[-1:])
    return layer_normalization(acting_as(node, "LayerNormalization", axis=-1), x, gamma, beta)


@contrib("SkipLayerNormalization", "input:F skip:F gamma:F beta:F? bias:F? -> F f f F", epsilon=1e-12)
def skip_layer_norm(
    node: Context, x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The results are those of LayerNormalization, and then the sum that it normalised."""
    require_rank(node, x, "input", 2, 3)
    require_broadcast(node, skip, x.shape, "skip")
    total = added(node, with_bias(node, x, bias), skip)
    return [*_layer_norm(node, total, gamma, beta), total]


@contrib("SkipSimplifiedLayerNormalization", "input:F skip:F gamma:F bias:F? -> F f f F", epsilon=1e-12)
def skip_rms_norm(node: Context, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None) -> list[Tensor]:
    """The same with RMSNormalization, whose mean is zero."""
    require_rank(node, x, "input", 2, 3)
    require_broadcast(node, skip, x.shape, "skip")
    require_shape(node, gamma, "gamma", x.shape[-1:])
    total = added(node, with_bias(node, x, bias), skip)
    result, inverse = simplified_layer_normalization(acting_as(node, "RMSNormalization", axis=-1), total, gamma)
    return [result, filled(node, inverse.shape, 0, FLOAT32), inverse, total]


def _rows(node: Context, table: Tensor, ids: Tensor) -> Tensor:
    """Gather rows. Unlike Gather's indices, a negative id is out of range, so it is moved beyond the end."""
    beyond = 2**31 - 1
    return standard(node, "Gather", table, pointwise(node, lambda row: select(row < 0, beyond, row), ids), axis=0)


def _embeddings(
    node: Context, ids: Tensor, segment_ids: Tensor | None, position_ids: Tensor | None, tables: Sequence[Any]
) -> list[Tensor]:
    """Look up each token in the tables of words, positions and perhaps segments. The tables keep their types."""
    words, positions, segments = tables
    require_rank(node, ids, "input_ids", 2, 2)
    require_shape(node, segment_ids, "segment_ids", ids.shape)
    if (segment_ids is None) != (segments is None):
        node.fail("it needs both segment_ids and segment_embedding, or neither")
    for table, what in zip(tables, ("word_embedding", "position_embedding", "segment_embedding"), strict=True):
        if table is not None:
            require_rank(node, table, what, 2, 2)
            require_shape(node, table, what, (table.shape[0], words.shape[1]))
    if position_ids is None:
        tokens, limit = ids.shape[1], positions.shape[0]
        node.require(limit - tokens, f"its position_embedding has rows for only {limit} tokens")
        places = node.compute((tokens, positions.shape[1]), lambda i: positions[i])
    else:
        require_broadcast(node, position_ids, ids.shape, "position_ids")
        places = _rows(node, positions, position_ids)
    return [_rows(node, words, ids), places, *([] if segment_ids is None else [_rows(node, segments, segment_ids)])]


def _mask_index(node: Context, ids: Tensor, mask: Tensor | None) -> Tensor:
    """Count the ones in each row of the mask. With no mask, onnxruntime gives zeros."""
    if mask is None:
        return filled(node, ids.shape[:1], 0, INT32)
    require_shape(node, mask, "mask", ids.shape)
    return node.reduce("add", ids.shape[:1], ids.shape[1:], lambda i, r: cast(op("eq", mask[i + r], 1), INT32))


def _sum_of(node: Context, terms: Sequence[Tensor]) -> Tensor:
    return pointwise(node, lambda *values: combined("add", (cast(value, FLOAT32) for value in values)), *terms)


@contrib(
    "EmbedLayerNormalization",
    "input_ids:i segment_ids:i? word_embedding:H position_embedding:H segment_embedding:H? gamma:H beta:H mask:i? "
    "position_ids:i?",
    epsilon=1e-12,
    mask_index_type=int | None,
)
def embed_layer_norm(node: Context, ids: Tensor, segment_ids: Tensor | None, *inputs: Any) -> list[Tensor]:
    """Rows are widened after they are looked up, so that float16 tables stay half the size."""
    *tables, gamma, beta, mask, position_ids = inputs
    total = _sum_of(node, _embeddings(node, ids, segment_ids, position_ids, tables))
    result = converted(node, _layer_norm(node, total, gamma, beta)[0], gamma.dtype)
    return [result, _mask_index(node, ids, mask), converted(node, total, gamma.dtype)]


@contrib(
    "QEmbedLayerNormalization",
    "input_ids:i segment_ids:i? word_embedding:T position_embedding:T segment_embedding:T? gamma:T beta:T mask:i? "
    "word_scale:f position_scale:f segment_scale:f? gamma_scale:f beta_scale:f "
    "word_zero_point:T position_zero_point:T segment_zero_point:T? gamma_zero_point:T beta_zero_point:T",
    epsilon=1e-12,
)
def quantised_embed_layer_norm(node: Context, ids: Tensor, segment_ids: Tensor | None, *inputs: Any) -> list[Tensor]:
    """Rows are dequantised after they are looked up, so that the tables stay 8 bits wide."""
    tables, vectors, mask, scales, zeros = inputs[:3], inputs[3:5], inputs[5], inputs[6:11], inputs[11:]
    if len({each[2] is None for each in (tables, scales, zeros)}) > 1:
        node.fail("its segment_embedding, segment_scale and segment_zero_point must come together")
    rows = _embeddings(node, ids, segment_ids, None, tables)
    total = _sum_of(node, [dequantised(node, *each) for each in zip(rows, scales, zeros, strict=False)])
    gamma, beta = (dequantised(node, *each) for each in zip(vectors, scales[3:], zeros[3:], strict=True))
    return [_layer_norm(node, total, gamma, beta)[0], _mask_index(node, ids, mask)]


@contrib("GroupNorm", "X:F gamma:G beta:G -> F", **_GROUP_NORM)
def group_norm(node: Context, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    groups, has_silu = positive(node, "groups"), choice(node, "activation", (0, 1))
    node = replace(node, opset=max(node.opset, 21))  # from which on GroupNormalization has a scale for each channel
    result = in_node_layout(node, lambda x: standard(node, "GroupNormalization", x, gamma, beta, num_groups=groups), x)
    return pointwise(node, silu, result) if has_silu else result


@contrib("SkipGroupNorm", "X:F gamma:G beta:G skip:F bias:F? -> F F", **_GROUP_NORM)
def skip_group_norm(
    node: Context, x: Tensor, gamma: Tensor, beta: Tensor, skip: Tensor, bias: Tensor | None
) -> list[Tensor]:
    """The second result is the sum that was normalised. A skip of two dimensions is indexed by image and channel."""
    require_rank(node, x, "input", 4, 4)
    is_last = node.attribute("channels_last")
    if skip.rank == 2:
        images, channels = skip.shape
        skip = reshaped(node, skip, (images, 1, 1, channels) if is_last else (images, channels, 1, 1))
    require_broadcast(node, skip, x.shape, "skip")
    total = added(node, x, skip)
    total = with_bias(node, total, bias) if is_last else added(node, total, bias and per_channel(node, bias, x, "bias"))
    return [group_norm(node, total, gamma, beta), total]

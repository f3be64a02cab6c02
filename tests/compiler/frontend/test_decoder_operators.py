"""GroupQueryAttention and the other operators of decoders, against onnxruntime."""

import numpy as np
import pytest
from contrib_nodes import contrib_model
from guarded import run_guarded
from models import assert_same, check, normal, reference
from onnx.helper import make_node

import burnish
from burnish.runtime.session import InPlace

INPUTS = [
    "q",
    "k",
    "v",
    "past_k",
    "past_v",
    "last",
    "total",
    "cos",
    "sin",
    "positions",
    "bias",
    "sink",
    "-",
    "-",
    "q_gain",
    "k_gain",
    "valid",
]
ANGLES = np.arange(200, dtype=np.float32)[:, None] / 3 ** np.arange(16, dtype=np.float32)


def attention(totals, tokens, held, packed=False, rotated=0, size=32, context=40, extra=None, **attributes):
    """A model of 6 heads in 2 groups, and its feeds. The cache holds `held` tokens, and zeros beyond each past."""
    batch = len(totals)
    feeds = {
        name: normal(batch, tokens, heads * size, seed=ord(name)) for name, heads in {"q": 6, "k": 2, "v": 2}.items()
    }
    if packed:
        feeds = {"q": np.concatenate(list(feeds.values()), -1)}
    if held is not None:
        is_past = np.arange(held)[:, None] < np.array(totals)[:, None, None, None] - tokens
        feeds |= {name: normal(batch, 2, held, size, seed=n) * is_past for n, name in enumerate(["past_k", "past_v"])}
    feeds |= {"last": np.int32(totals) - 1, "total": np.array(max(totals), np.int32), **(extra or {})}
    angles = ANGLES[:context, : rotated // 2]
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)} if rotated else {}
    names = [name if name in feeds or name in tables else "" for name in INPUTS]
    while not names[-1]:
        names.pop()
    attributes |= {"num_heads": 6, "kv_num_heads": 2, "do_rotary": int(rotated > 0)}
    node = make_node("GroupQueryAttention", names, ["y", "keys", "values"], domain="com.microsoft", **attributes)
    return contrib_model([node], feeds, tables), feeds


SITUATIONS = {
    "prompt": ([9, 9], 9, 0),
    "prompt without a cache": ([5], 5, None),
    "step": ([12], 1, 11),
    "unequal steps": ([4, 19, 11], 1, 18),
    "second piece": ([21], 8, 13),
    "step in a long cache": ([6, 7], 1, 30),
}
VARIANTS = {
    "plain": {},
    "packed, rotary": {"packed": True, "rotated": 32},
    "partly rotary, interleaved": {"rotated": 16, "rotary_interleaved": 1},
    "window, cap and scale": {"local_window_size": 3, "softcap": 1.5, "scale": 0.4, "size": 24},
    "sink": {"extra": {"sink": normal(6)}},
    "smooth": {"smooth_softmax": 1},
}


@pytest.mark.parametrize(
    ("situation", "variant"),
    [(each, "packed, rotary") for each in SITUATIONS]
    + [(each, name) for name in VARIANTS for each in ("unequal steps", "second piece")],
)
@pytest.mark.sampled(every=3)
def test_grouped_attention(situation, variant):
    model, feeds = attention(*SITUATIONS[situation], **VARIANTS[variant])
    assert_same(run_guarded(model, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    "options",
    [
        {"extra": {"bias": normal(1, 6, 8, 21)}},
        {"extra": {"positions": np.arange(8)[None] * 3 + 2}, "rotated": 32},
        {"causal": 0},
    ],
)
def test_a_bias_given_positions_and_no_causal_mask(options):
    check(*attention(*SITUATIONS["second piece"], **options))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("totals", "held"), [([64], 63), ([65, 3, 64], 70), ([128, 191], 190)])
@pytest.mark.sampled(every=4)
def test_a_step_takes_a_long_cache_in_chunks(totals, held, variant):
    model, feeds = attention(totals, 1, held, context=200, **VARIANTS[variant])
    assert_same(run_guarded(model, feeds), reference(model, feeds))


def test_one_library_takes_steps_in_chunks_and_prompts_whole():
    def case(total, tokens):
        return attention([total], tokens, total - tokens, extra={"bias": normal(1, 6, tokens, total)})

    model, _ = case(70, 1)
    for value in model.graph.input:
        axes = {"q": [1], "k": [1], "v": [1], "past_k": [2], "past_v": [2], "bias": [2, 3]}.get(value.name, [])
        for axis in axes:
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}{axis}"
    session = burnish.compile(model).session()
    for total, tokens in [(63, 1), (64, 1), (100, 1), (100, 2), (129, 1), (64, 64)]:
        fixed, feeds = case(total, tokens)
        assert_same(session.run(None, feeds), reference(fixed, feeds))


def test_an_empty_batch_gives_empty_results():
    model, feeds = attention([12], 1, 11)
    for value in model.graph.input:
        if value.name != "total":
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    results = burnish.compile(model).session().run(None, {n: x[:0] if x.ndim else x for n, x in feeds.items()})
    assert [each.shape for each in results] == [(0, 1, 6 * 32), (0, 2, 12, 32), (0, 2, 12, 32)]


def test_norms_of_queries_and_keys_come_before_the_rotation():
    gains = {"q_gain": normal(32), "k_gain": normal(32, seed=1)}
    model, feeds = attention([21], 8, 13, rotated=32, extra=gains, qk_norm_epsilon=0.1)
    plain, normalised = attention([21], 8, 13, rotated=32)
    for name in "qk":
        heads = feeds[name].reshape(1, 8, -1, 32)
        normalised[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.1) * gains[f"{name}_gain"]).reshape(
            1, 8, -1
        )
    assert_same(run_guarded(model, feeds), reference(plain, normalised))


def test_prompts_of_unequal_length_are_padded_on_the_right():
    model, feeds = attention([9, 4], 9, 0, rotated=32)
    got, want = run_guarded(model, feeds), reference(model, feeds)
    got[0][1, 4:] = want[0][1, 4:] = 0  # the results for padding are not specified
    assert_same(got, want)


def test_a_padded_piece_says_how_many_of_its_tokens_count():
    model, feeds = attention([18], 8, 30, rotated=32, extra={"valid": np.int32([5])})
    short, unpadded = attention([18], 5, 30, rotated=32)
    feeds |= {name: unpadded[name] for name in ("past_k", "past_v")}
    unpadded |= {name: feeds[name][:, :5].copy() for name in "qkv"}
    (y, keys, _), (wanted_y, wanted_keys, _) = run_guarded(model, feeds), reference(short, unpadded)
    assert_same([y[:, :5], keys[:, :, :18]], [wanted_y, wanted_keys[:, :, :18]])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"last": np.int32([12])}, "out of range"), ({"total": np.array(41, np.int32)}, "context holds only 40 tokens")],
)
def test_lengths_beyond_the_cache_or_the_context_are_errors(change, cause):
    model, feeds = attention([12], 1, 11, rotated=32)
    with pytest.raises(burnish.RunError, match=cause):
        burnish.compile(model).session().run(None, feeds | change)


@pytest.mark.parametrize(("capacity", "pieces"), [(4, [3, 1, 1, 1, 6, 1]), (6, [9, 1, 1, 1, 2, 1, 7]), (30, [5, 1, 3])])
def test_a_windowed_cache_drops_its_oldest_tokens(capacity, pieces):
    """Each side feeds its own caches back. Only their rows that are in use are specified."""
    options = {"rotated": 32, "local_window_size": 4, "sliding_window_cache": 1}
    ours = theirs = {name: np.full((1, 2, capacity, 32), np.nan, np.float32) for name in ("past_k", "past_v")}
    theirs, session = {name: np.zeros_like(cache) for name, cache in ours.items()}, None
    for tokens, total in zip(pieces, np.cumsum(pieces), strict=True):
        model, feeds = attention([total], tokens, capacity, **options)
        for port in model.graph.input[:3]:
            port.type.tensor_type.shape.dim[1].dim_param = "tokens"
        feeds |= {name: normal(*feeds[name].shape, seed=total + ord(name)) for name in "qkv"}
        session = session or burnish.compile(model).session()
        got, want = session.run(None, feeds | ours), reference(model, feeds | theirs)
        rows = total - (capacity - 3) * max(-((capacity - total) // (capacity - 3)), 0)
        assert_same(*([y, keys[:, :, :rows], values[:, :, :rows]] for y, keys, values in (got, want)))
        ours, theirs = (dict(zip(ours, results[1:], strict=True)) for results in (got, want))


def test_a_windowed_cache_in_place_overflows_for_one_sequence_at_a_time():
    """The buffers start as NaN beyond each past. onnxruntime has separate ones."""
    options = {"rotated": 32, "local_window_size": 4, "sliding_window_cache": 1}
    model, feeds = attention([2, 4], 1, 6, **options)
    session, caches = burnish.compile(model).session(), {"keys": "past_k", "values": "past_v"}
    ours = {present: np.where(feeds[past] == 0, np.nan, feeds[past]) for present, past in caches.items()}
    for step in range(9):
        feeds |= {name: normal(*feeds[name].shape, seed=step + ord(name)) for name in "qkv"}
        feeds |= {"last": np.int32([1, 3]) + step, "total": np.array(4 + step, np.int32)}
        got = session.run(InPlace(["y", *caches], ours), feeds | {caches[name]: ours[name] for name in caches})
        y, feeds["past_k"], feeds["past_v"] = reference(model, feeds)
        assert got[1] is ours["keys"] and got[2] is ours["values"]
        assert_same(got[:1], [y])


@pytest.mark.parametrize(
    ("totals", "tokens", "extra"),
    [
        ([4, 19, 11], 1, {}),
        ([7], 1, {"total": np.array(25, np.int32)}),
        ([9, 4], 9, {}),
        ([18, 6], 8, {"valid": np.int32([8, 2])}),
    ],
)
@pytest.mark.sampled(every=2)
def test_what_a_shared_buffer_holds_beyond_a_sequence_does_not_matter(totals, tokens, extra):
    model, feeds = attention(totals, tokens, 30, rotated=32, extra=extra)
    want, session = reference(model, feeds)[0], burnish.InferenceSession(model)
    counts = extra.get("valid", np.minimum(totals, tokens))
    is_past = np.arange(30)[:, None] < (totals - counts)[:, None, None, None]
    binding = session.io_binding()
    binding.bind_output("y")
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for past, present in [("past_k", "keys"), ("past_v", "values")]:
        value = burnish.OrtValue.ortvalue_from_numpy(np.where(is_past, feeds[past], np.float32("nan")))
        binding.bind_ortvalue_input(past, value)
        binding.bind_ortvalue_output(present, value)
    session.run_with_iobinding(binding)
    is_token = np.arange(tokens) < counts[:, None]
    assert_same([binding.copy_outputs_to_cpu()[0][is_token]], [want[is_token]])


def test_a_quantised_cache_is_refused():
    with pytest.raises(burnish.ModelError, match="k_quant_type must be one of 'NONE'"):
        burnish.compile(attention([12], 1, 11, k_quant_type="PER_TENSOR")[0])


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 5, 64), np.array([3]), 8, {}),
        ((2, 3, 5, 16), np.array([[4, 0, 1, 9, 39]] * 2), 8, {"interleaved": 1}),
        ((1, 5, 64), np.arange(5)[None], 4, {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(shape, positions, pairs, attributes):
    node = make_node("RotaryEmbedding", ["x", "at", "cos", "sin"], ["y"], domain="com.microsoft", **attributes)
    feeds, tables = (
        {"x": normal(*shape), "at": positions},
        {"cos": np.cos(ANGLES[:, :pairs]), "sin": np.sin(ANGLES[:, :pairs])},
    )
    check(contrib_model([node], feeds, tables), feeds)


def test_skip_and_rms_norm():
    names = ["x", "skip", "gamma", "bias"]
    node = make_node(
        "SkipSimplifiedLayerNormalization", names, ["y", "", "", "sum"], domain="com.microsoft", epsilon=1e-5
    )
    feeds = {"x": normal(2, 3, 24), "skip": normal(2, 3, 24, seed=1)}
    check(contrib_model([node], feeds, {"gamma": normal(24), "bias": normal(24, seed=1)}), feeds)

"""Tiny language models with seeded weights, in both of the forms that exporters give a key/value cache."""

import numpy as np
import onnx
from models import normal, parse, reference

VOCABULARY, CONTEXT = 50, 300


def decoder(in_place, short_context=0, **first_layer):
    """Two layers, with GroupQueryAttention as onnxruntime-genai writes it, or else with Concat as PyTorch does.

    A sequence that fits into `short_context` gets other rotary tables, as with long rope.
    """
    caches = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    lengths = ["first" if first_layer else "past"] * 2 + ["past"] * 2
    size = "head_size" if in_place else 16  # the builder leaves it free
    inputs = ", ".join(
        f'float[batch, 2, {n}, {size}] "past_key_values.{name}"' for n, name in zip(lengths, caches, strict=True)
    )
    outputs = ", ".join(f'"present.{name}"' for name in caches)
    weights = {"words": normal(VOCABULARY, 64), "head": normal(64, VOCABULARY)}
    if in_place:
        angles = np.arange(CONTEXT, dtype=np.float32)[:, None] / 5 ** np.arange(8, dtype=np.float32)
        body = """counts = ReduceSum<keepdims=0>(attention_mask, ones)  less = Sub(counts, one)  last = Cast<to=6>(less)
            shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
            x0 = Gather(words, input_ids)"""
        if short_context:
            short = angles[:short_context] * 2
            weights |= {"lc": np.cos(angles), "ls": np.sin(angles), "sc": np.cos(short), "ss": np.sin(short)}
            body += f""" limit = Constant<value_int={short_context}>()  is_long = Greater(length, limit)
                cos, sin = If(is_long) <then_branch = long () => (c, s) {{ c = Identity(lc)  s = Identity(ls) }},
                    else_branch = short () => (c, s) {{ c = Identity(sc)  s = Identity(ss) }}>"""
        else:
            weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    else:
        weights["places"] = normal(CONTEXT, 64, seed=1)
        inputs += ", int64[batch, new] position_ids"
        body = "e = Gather(words, input_ids)  p = Gather(places, position_ids)  x0 = Add(e, p)"
    for n in range(2):
        weights |= {
            f"w{name}{n}": normal(64, width, seed=n + ord(name)) / 5
            for name, width in [("q", 64), ("k", 32), ("v", 32)]
        }
        given, past = f"q{n}, k{n}, v{n}", f'"past_key_values.{n}.key", "past_key_values.{n}.value"'
        attention = f"Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>({given}, , {past})"
        if in_place:
            attributes = "num_heads=4, kv_num_heads=2, do_rotary=1"
            attributes += "".join(f", {name}={value}" for name, value in first_layer.items() if n == 0)
            attention = f"com.microsoft.GroupQueryAttention<{attributes}>({given}, {past}, last, total, cos, sin)"
        body += f"""
            q{n} = MatMul(x{n}, wq{n})  k{n} = MatMul(x{n}, wk{n})  v{n} = MatMul(x{n}, wv{n})
            a{n}, "present.{n}.key", "present.{n}.value" = {attention}  x{n + 1} = Add(x{n}, a{n})"""
    text = f"""g (int64[batch, new] input_ids, int64[batch, all] attention_mask, {inputs}) => (logits, {outputs})
        <int64 one = {{1}}, int64[1] ones = {{1}}> {{ {body}  logits = MatMul(x2, head) }}"""
    model = parse(text, 24, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def feeds_for(model, tokens, past=0, held=None):
    """With caches of zeros that hold `held` tokens, of which `past` count."""
    feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, past + len(tokens)), np.int64)}
    for port in model.graph.input[2:]:
        cache = np.zeros((1, 2, past if held is None else held, 16), np.float32)
        feeds[port.name] = np.arange(past, past + len(tokens))[None] if port.name == "position_ids" else cache
    return feeds


def reference_logits(model, tokens):
    """After each of the tokens, from one run of onnxruntime with no cache."""
    return reference(model, feeds_for(model, tokens))[0][0]

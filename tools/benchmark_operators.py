"""Times single operators against onnxruntime, on one thread. It prints their table in docs/benchmarks.md."""

import os
import timeit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import burnish

ROUNDS = 7
RANDOM = np.random.default_rng(0)


def uniform(*shape, scale=1.0):
    return RANDOM.random(shape, np.float32) * np.float32(scale)


def cases():
    """Yield a title, the graph's inputs and its node in ONNX's text syntax, the feeds and the constants."""
    for node in ("Sin(x)", "Log(x)", "Pow(x, x)"):
        yield f"{node[:3]}, 65,536 values", "float[n] x", node, {"x": uniform(65536)}, {}
    for title, declared, length in [("fixed", 4096, 4096), ("free", "n", 4096), ("prime", 4099, 4099)]:
        yield (
            f"DFT, {title} length {length:,}",
            f"float[1, {declared}, 2] x",
            "DFT(x)",
            {"x": uniform(1, length, 2)},
            {},
        )
    constants = {"step": np.array(256), "window": np.hanning(1024).astype(np.float32)}
    yield (
        "STFT, 200 frames of 1,024",
        "float[1, n, 1] x",
        "STFT(x, step, window)",
        {"x": uniform(1, 51968, 1)},
        constants,
    )
    feeds = {"x": uniform(1000, 1000), "i": RANDOM.integers(0, 1000, (1000, 1000))}
    node = 'ScatterElements<axis=1, reduction="add">(x, i, x)'
    yield "ScatterElements, 1,000 x 1,000", "float[m, n] x, int64[m, n] i", node, feeds, {}
    corners = uniform(300, 2, scale=170)
    regions = np.concatenate([corners, corners + 7 + uniform(300, 2, scale=21)], 1)
    yield (
        "RoiAlign, 300 regions of 256 x 200 x 304",
        "float[1, 256, 200, 304] x, float[n, 4] r, int64[n] i",
        "RoiAlign<output_height=7, output_width=7>(x, r, i)",
        {"x": uniform(1, 256, 200, 304), "r": regions, "i": np.zeros(300, np.int64)},
        {},
    )
    for kind, gates, settings in [("LSTM", 4, ""), ("GRU", 3, ", linear_before_reset=1")]:
        for units in (64, 512):
            weights = {name: (uniform(1, gates * units, size) - 0.5) / size for name, size in (("w", 64), ("r", units))}
            node = f"{kind}<hidden_size={units}{settings}>(x, w, r)"
            yield f"{kind}, {units} units, 200 steps", "float[t, 1, 64] x", node, {"x": uniform(200, 1, 64)}, weights


def shortest_ms(model, feeds):
    """The shortest run of burnish and of onnxruntime, over rounds that alternate."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = (
        burnish.compile(model, threads=1).session(1),
        onnxruntime.InferenceSession(model.SerializeToString(), options),
    )
    rounds = [
        [
            min(timeit.repeat(lambda session=session: session.run(None, feeds), number=1, repeat=3))
            for session in sessions
        ]
        for _ in range(ROUNDS)
    ]
    return 1000 * np.min(rounds, axis=0)


if __name__ == "__main__":
    print("| Operator | burnish ms | onnxruntime ms | Speed-up |\n|---|---|---|---|")
    for title, inputs, node, feeds, constants in cases():
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => (y) {{ y = {node} }}'
        )
        model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
        ours, theirs = shortest_ms(model, feeds)
        print(f"| {title} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2g} |", flush=True)

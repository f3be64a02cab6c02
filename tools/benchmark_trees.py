"""Trains tree ensembles, and times burnish against onnxruntime on one thread. It prints docs/classical-ml.md's table.

It needs scikit-learn, skl2onnx, onnxmltools, xgboost, lightgbm and catboost, which the project does not install.
"""

import os
import tempfile
import time

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}

import catboost
import lightgbm
import numpy as np
import onnx
import onnxmltools
import onnxruntime
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, tree

import burnish

BATCHES = (1, 16, 1000, 100_000)
TRAINING_ROWS = 10_000
ROUNDS = 3


def trained_models(x, y):
    inputs = [("X", FloatTensorType([None, x.shape[1]]))]
    arrays = {"zipmap": False}
    model = tree.DecisionTreeClassifier(random_state=0).fit(x, y)
    yield "One decision tree", to_onnx(model, x[:1], options=arrays)
    model = ensemble.GradientBoostingRegressor(random_state=0).fit(x[:2000], y[:2000])
    yield "Gradient boosting, 100 trees of depth 3", to_onnx(model, x[:1])
    model = xgboost.XGBClassifier(n_estimators=300, max_depth=6, learning_rate=0.05).fit(x, y % 2)
    yield "XGBoost, 300 trees of depth 6", onnxmltools.convert_xgboost(model, initial_types=inputs)
    model = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1).fit(x, y)
    yield "LightGBM, 500 trees of 31 leaves", onnxmltools.convert_lightgbm(model, initial_types=inputs, zipmap=False)
    model = catboost.CatBoostRegressor(iterations=500, verbose=0, thread_count=1, allow_writing_files=False).fit(x, y)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        model.save_model(file.name, format="onnx")
        yield "CatBoost, 500 trees of depth 6", onnx.load(file.name)
    model = ensemble.RandomForestClassifier(random_state=0).fit(x, y)
    yield "Random forest, 100 trees", to_onnx(model, x[:1], options=arrays)
    x, y = x[:5000], y[:5000]
    model = ensemble.ExtraTreesRegressor(random_state=0, max_features=5).fit(x, x[:, 0] * x[:, 1] + y)
    yield "Extra trees, 100 trees", to_onnx(model, x[:1])


def speed_up(ours, peer, samples, batch):
    """The ratio of the best CPU times of alternating rounds. Each run gets other rows, as it would in service."""
    name = peer.get_inputs()[0].name
    feeds = [{name: samples[start : start + batch]} for start in range(0, min(500 * batch, 4000), batch)]
    for got, want in zip(ours.run(None, feeds[0]), peer.run(None, feeds[0]), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)
    seconds = np.zeros((ROUNDS, 2))
    for turn in range(ROUNDS):
        for place, session in enumerate((ours, peer)):
            start = time.thread_time()
            for feed in feeds:
                session.run(None, feed)
            seconds[turn, place] = time.thread_time() - start
    best = seconds.min(axis=0)
    return best[1] / best[0]


def main():
    x, y = datasets.make_classification(
        TRAINING_ROWS + max(BATCHES), 30, n_informative=15, n_classes=5, flip_y=0.05, random_state=0
    )
    x = x.astype(np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    print("| Model | Nodes |", " | ".join(f"Batch {batch:,}" for batch in BATCHES), "|")
    print("|---" * (2 + len(BATCHES)) + "|")
    for title, model in trained_models(x[:TRAINING_ROWS], y[:TRAINING_ROWS]):
        lists = (each.ints for node in model.graph.node for each in node.attribute if each.name == "nodes_treeids")
        ours = burnish.compile(model).session(threads=1)
        peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
        ratios = (f"{speed_up(ours, peer, x[TRAINING_ROWS:], batch):.1f}" for batch in BATCHES)
        print(f"| {title} | {sum(map(len, lists)):,} |", " | ".join(ratios), "|", flush=True)


if __name__ == "__main__":
    main()

"""Strings, ZipMap and lists of tensors, which the session turns into plain tensors and back."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import assert_same, normal, onnxruntime, parse

import burnish

CLASSES = '["pear", "äpfel", "apple"]'
BEST = "p = Softmax(x)  best = ArgMax<axis = 1, keepdims = 0>(p)"
LOOKUP = f"""g (float[N, 3] x) => (string[N] label, seq(map(string, float[])) scores)
    <string[3] classes = {{"pear", "äpfel", "apple"}}> {{
    {BEST}  found = Gather(classes, best)  same = Cast<to = 8>(found)  label = Identity(same)
    scores = ai.onnx.ml.ZipMap<classlabels_strings = {CLASSES}>(p)
}}"""


def ml_model(text, ml_opset=2, **weights):
    model = parse(text, **weights)
    model.opset_import.add(domain="ai.onnx.ml", version=ml_opset)
    return model


def assert_same_values(got, want):
    """Compare the Python types too, and the order of each dict's keys."""
    assert type(got) is type(want)
    if isinstance(want, np.ndarray):
        assert_same([got], [want])
    elif isinstance(want, dict):
        assert [(type(key), key) for key in got] == [(type(key), key) for key in want]
        assert_same_values(list(got.values()), list(want.values()))
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same_values(*pair)
    else:
        assert got == pytest.approx(want, abs=1e-5)


def check(model, *feeds):
    ours, theirs = (ort.InferenceSession(model.SerializeToString()) for ort in (burnish, onnxruntime))
    for side in ("get_inputs", "get_outputs"):
        got, want = ([(x.name, x.type, x.shape) for x in getattr(each, side)()] for each in (ours, theirs))
        assert got == want
    last = [theirs.get_outputs()[-1].name]
    for feed in feeds:
        for names in (None, last):
            assert_same_values(ours.run(names, feed), theirs.run(names, feed))
    return ours


def test_labels_from_a_constant_and_a_map_of_scores():
    session = check(ml_model(LOOKUP), {"x": normal(9, 3)}, {"x": normal(1, 3)}, {"x": normal(0, 3)})
    label, scores = session.run_with_ort_values(None, {"x": burnish.OrtValue.ortvalue_from_numpy(normal(1, 3))})
    assert (label.data_type(), scores.data_type(), scores.is_tensor()) == (
        *(x.type for x in session.get_outputs()),
        False,
    )
    with pytest.raises(burnish.InputError, match="no output named 'p'"):
        session.run(["p"], {"x": normal(1, 3)})


@pytest.mark.parametrize("shape", [(4, 3), (3,)])
@pytest.mark.parametrize(
    ("key", "labels"),
    [("int64", "int64s = [7, -3, 11]"), ("int64", "int64s = [7, 3, 7]"), ("string", 'strings = ["b", "a", "b"]')],
)
def test_zip_map(shape, key, labels):
    text = f"""g (float{list(shape)} x) => (float{list(shape)} y, seq(map({key}, float[])) z) {{
        y = Neg(x)  z = ai.onnx.ml.ZipMap<classlabels_{labels}>(y)
    }}"""
    check(ml_model(text), {"x": normal(*shape)})


def test_zip_map_needs_a_label_for_each_column():
    text = "g (float[2, N] x) => (seq(map(int64, float[])) z) { z = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2]>(x) }"
    with pytest.raises(burnish.RunError, match=r"'z'.* 2 labels.*\[2, 3\]"):
        burnish.InferenceSession(ml_model(text)).run(None, {"x": normal(2, 3)})


def test_several_targets_with_their_own_labels():
    text = f"""g (float[N, 3] x) => (string[N, 2] labels, seq(float[N, 3]) scores, seq(string[3]) classes)
        <string[3] first = {{"a", "b", "c"}}, int64[1] one = {{1}}> {{
        second = Constant<value_strings = ["c", "d", "a"]>()
        {BEST}  column = Unsqueeze(best, one)  u = Gather(first, column)  v = Gather(second, column)
        labels = Concat<axis = 1>(u, v)  scores = SequenceConstruct(p, x)  classes = SequenceConstruct(first, second)
    }}"""
    check(ml_model(text), {"x": normal(9, 3)})


STUMP = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_values = [0.0, 0.0, 0.0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0, 0, 0], class_nodeids = [1, 1, 2, 2],
    class_weights = [0.25, 0.125, 0.125, 0.75]"""


@pytest.mark.parametrize(
    ("classifier", "classes"),
    [
        ("LinearClassifier<coefficients = [1.0, 0.0, 0.0, 1.0, -1.0, -1.0], intercepts = [0.0, 0.1, 0.2]", CLASSES),
        ("LinearClassifier<coefficients = [1.0, -1.0], intercepts = [0.1]", '["pear", "apple"]'),
        (f"TreeEnsembleClassifier<{STUMP}, class_ids = [2, 1, 0, 1]", CLASSES),
        (f"TreeEnsembleClassifier<{STUMP}, class_ids = [0, 0, 0, 0]", '["pear", "apple"]'),
        (f"TreeEnsembleClassifier<{STUMP}, class_ids = [0, 1, 0, 1]", '["pear", "apple"]'),
    ],
    ids=["linear", "binary linear", "trees", "binary trees with one score", "binary trees with two"],
)
def test_classifiers(classifier, classes):
    """The constant comes first in the table of strings, so that no label's position there is its class's number."""
    text = f"""g (float[N, 2] x) => (string[N] label, bool[N] is_apple, seq(map(string, float[])) scores)
        <string[1] apple = {{"apple"}}> {{
        found, p = ai.onnx.ml.{classifier}, classlabels_strings = {classes}>(x)
        label = Identity(found)  is_apple = Equal(label, apple)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = {classes}>(p)
    }}"""
    check(ml_model(text), {"x": normal(12, 2)})


@pytest.mark.parametrize(
    ("ml_opset", "there", "back"),
    [
        (1, f"LabelEncoder<classes_strings = {CLASSES}>", None),
        (1, f'CategoryMapper<cats_strings = {CLASSES}, cats_int64s = [5, 0, 9], default_string = "?">', None),
        (
            2,
            f"LabelEncoder<keys_strings = {CLASSES}, values_int64s = [5, 0, 9], default_int64 = 4>",
            'LabelEncoder<keys_int64s = [0, 9], values_strings = ["apple", "fig"]>',
        ),
        (
            4,
            'LabelEncoder<keys_tensor = string[2] {"pear", "apple"}, values_int64s = [5, 9]>',
            """LabelEncoder<keys_int64s = [9], values_tensor = string[1] {"fig"}, default_tensor = string[1] {"?"}>""",
        ),
    ],
    ids=["first label encoder", "category mapper", "label encoder", "label encoder with tensors"],
)
def test_categories(ml_opset, there, back):
    text = f"""g (string[N] x) => (int64[N] number, string[N] text, float[N, 3] hot) {{
        number = ai.onnx.ml.{there}(x)  text = ai.onnx.ml.{back or there}(number)
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["fig", "apple", "pear"]>(x)
    }}"""
    check(ml_model(text, ml_opset), {"x": np.array(["apple", "plum", "pear", "äpfel", "fig"])})


def test_string_inputs_are_compared_and_passed_on():
    text = """g (string[N] a, string[N] b) => (bool[N] same, string[N] y) <string blank = {""}, string other = {"?"}> {
        same = Equal(a, b)  empty = Equal(a, blank)  y = Where(empty, other, a)
    }"""
    a, b = ["x", "", "?", "é", "new"], ["x", "y", "?", "é", "newer"]
    feeds = [{"a": np.array(a, dtype), "b": np.array(b, object)} for dtype in (object, str)]
    session = check(ml_model(text), *feeds, {"a": a, "b": b}, {"a": np.array([b"x"], "S4"), "b": np.array([1], object)})
    with pytest.raises(burnish.InputError, match=r"input 'a': expected object\[N\], got int64\[1\]"):
        session.run(None, {"a": np.array([0]), "b": ["x"]})


@pytest.mark.parametrize(
    "body",
    [
        "y = Cast<to = 1>(s)",
        """y = If<then_branch = a () => (float[1] p) { p = Cast<to = 1>(s) },
                  else_branch = b () => (float[1] q) { q = Identity(x) }>(flag)""",
    ],
)
def test_refuses_to_compute_with_strings(body):
    model = ml_model(f'g (float[1] x, bool flag) => (float[1] y) <string[1] s = {{"2.5"}}> {{ {body} }}')
    with pytest.raises(burnish.ModelError, match="node 'y': it works on strings"):
        burnish.InferenceSession(model)


def test_a_cache_hit_decodes_without_onnx(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE_DIR", str(tmp_path))
    onnx.save(model := ml_model(LOOKUP), path := tmp_path / "model.onnx")
    before = model.SerializeToString()
    expected = burnish.InferenceSession(model).run(None, {"x": [[1.0, 3.0, 2.0]]})
    program = """if True:
        import sys, burnish
        print(ascii(burnish.InferenceSession(sys.argv[1]).run(None, {"x": [[1.0, 3.0, 2.0]]})), "onnx" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == f"{expected!a} False\n"
    assert model.SerializeToString() == before

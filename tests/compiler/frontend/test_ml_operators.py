"""The operators of ai.onnx.ml other than trees and support vector machines, against onnxruntime."""

import numpy as np
import pytest
from ml_models import ml_model, rows_of
from models import assert_same, build, check, normal
from onnx import TensorProto, helper

import burnish

TYPES = [np.float32, np.float64, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (np.int32, np.int64))]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def values(*shape, seed=0):
    return normal(*shape, seed=seed).reshape(-1).tolist()


def run(model, x):
    return burnish.compile(model).session().run(None, {"x": x})


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("count", [1, 3])
def test_scaler(dtype, count):
    model = ml_model("Scaler", rows_of(3, dtype), offset=values(count), scale=values(count, seed=1))
    check(model, {"x": (normal(5, 3) * 9).astype(dtype)})


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_normalizer_leaves_a_row_whose_norm_is_zero(norm, dtype):
    x = np.array([[1, -4, 2], [0, 0, 0], [-1, -2, -3], [0, -5, 0]], dtype)
    check(ml_model("Normalizer", rows_of(3, dtype), norm=norm), {"x": x})


def test_binarizer():
    check(ml_model("Binarizer", rows_of(3), threshold=0.5), {"x": np.float32([[0.5, 0.6, -1], [np.inf, 0, 2]])})
    assert_same(run(ml_model("Binarizer", (np.int64, [3]), threshold=-0.5), np.arange(-1, 2)), [np.array([0, 1, 1])])


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (np.float32, {"imputed_value_floats": [7.0, 8.0], "replaced_value_float": np.nan}),
        (np.float32, {"imputed_value_floats": [7.0], "replaced_value_float": -1.0}),
        (np.int64, {"imputed_value_int64s": [7, 8], "replaced_value_int64": -1}),
    ],
)
def test_imputer(dtype, attributes):
    gap = np.nan if dtype == np.float32 else 0
    check(ml_model("Imputer", rows_of(2, dtype), **attributes), {"x": np.array([[gap, -1], [-1, gap], [2, 3]], dtype)})


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5)])
def test_array_feature_extractor(shape):
    model = ml_model("ArrayFeatureExtractor", (np.float32, shape), (np.int64, ("rows", 2)))
    session = check(model, {"x": normal(*shape), "x1": np.array([[4, 0], [1, 1], [3, 2]])}).session()
    with pytest.raises(burnish.RunError, match="out of range"):
        session.run(None, {"x": normal(*shape), "x1": np.array([[0, 5]])})


def test_feature_vectorizer_cuts_and_pads():
    model = ml_model("FeatureVectorizer", *[rows_of(3, np.int64)] * 3, inputdimensions=[2, 5, 3])
    check(model, {name: np.arange(12).reshape(4, 3) + n for n, name in enumerate(["x", "x1", "x2"])})


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_one_hot_encoder(dtype):
    x = np.array([[7, -3], [0, 4], [7.5, 2**40]]).astype(dtype)
    x[1, 1] = np.nan if dtype == np.float32 else 4
    check(ml_model("OneHotEncoder", rows_of(2, dtype), cats_int64s=[7, 0, -3, 2**40, 0]), {"x": x})


def test_one_hot_encoder_may_reject_an_unknown_category():
    model = ml_model("OneHotEncoder", (np.int64, ["rows"]), cats_int64s=[7, 0], zeros=0)
    session = check(model, {"x": np.array([0, 7, 7])}).session()
    with pytest.raises(burnish.RunError, match="not among its categories"):
        session.run(None, {"x": np.array([0, 1])})


@pytest.mark.parametrize("count", [1, 2, 8, 1000])
def test_label_encoder_finds_every_key_and_no_other(count):
    keys = np.random.default_rng(count).permutation(count) * 2 - 9
    attributes = {"keys_int64s": keys.tolist(), "values_floats": values(count), "default_float": 9.0}
    check(ml_model("LabelEncoder", (np.int64, ["rows"]), **attributes), {"x": np.arange(-12, 2 * count)})


def test_label_encoder_with_float_keys():
    x = np.float32([np.nan, -np.nan, 1, 0, -0.0, 2, -1.5, np.inf])
    attributes = {"keys_floats": [np.nan, 1.0, 1.0, 0.0, -1.5], "values_int64s": [1, 2, 3, 4, 5]}
    check(ml_model("LabelEncoder", (np.float32, ["rows"]), version=4, **attributes), {"x": x})
    tensors = {"keys_tensor": np.array([1.0, 2]), "values_tensor": np.array([5, 6]), "default_tensor": np.array([7])}
    check(ml_model("LabelEncoder", (np.float64, ["rows"]), version=4, **tensors), {"x": x.astype(np.float64)})


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(targets, transform):
    weights = (normal(targets, 4) / 30).reshape(-1).tolist()
    intercepts = [0.2, 0.8, 0.9][:targets] if transform == "PROBIT" else []  # near 0.5 its formula cancels
    attributes = {"coefficients": weights, "intercepts": intercepts, "targets": targets, "post_transform": transform}
    x = normal(9, 4)
    x[0] = 0
    check(ml_model("LinearRegressor", rows_of(4), **attributes), {"x": x})


def linear_classifier(x, count, labels, **attributes):
    attributes = {
        "coefficients": values(count, 4),
        "intercepts": values(count),
        "classlabels_ints": labels,
    } | attributes
    return ml_model("LinearClassifier", x, **attributes)


@pytest.mark.parametrize("transform", [pytest.param("NONE", marks=pytest.mark.slow), "SOFTMAX", "LOGISTIC"])
@pytest.mark.parametrize(("count", "labels"), [(1, [5, 7]), (2, [5, 7]), (20, list(range(20, 0, -1)))])
@pytest.mark.sampled(every=2)
def test_linear_classifier(count, labels, transform):
    check(linear_classifier(rows_of(4), count, labels, post_transform=transform), {"x": normal(37, 4)})


@pytest.mark.parametrize("dtype", TYPES)
def test_a_vector_is_one_sample(dtype):
    check(linear_classifier((dtype, [4]), 3, [3, 1, 2]), {"x": np.array([1, -2, 3, 0], dtype)})


def test_ties_and_nans_go_to_the_first_class():
    model = linear_classifier(rows_of(1), 3, [3, 1, 2], coefficients=[0.0, 1.0, 1.0], intercepts=[0.0] * 3)
    check(model, {"x": np.float32([[1], [0], [-1], [np.nan]])})


@pytest.mark.parametrize(("metric", "dtype"), [("sqeuclidean", np.float32), ("euclidean", np.float64)])
def test_cdist(metric, dtype):
    node = helper.make_node("CDist", ["x", "points"], ["y"], domain="com.microsoft", metric=metric)
    model = build([node], {"x": rows_of(9, dtype)}, ["y"], {"points": normal(21, 9).astype(dtype)})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    check(model, {"x": normal(5, 9).astype(dtype)})


def test_string_labels_and_zip_map_point_to_the_session():
    named = linear_classifier(rows_of(4), 2, None, classlabels_strings=["cat", "dog"])
    zipped = linear_classifier(rows_of(4), 2, [0, 1])
    zipped.graph.node.append(
        helper.make_node("ZipMap", ["scores"], ["z"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    )
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    zipped.graph.output[1].CopyFrom(helper.make_value_info("z", helper.make_sequence_type_proto(scores)))
    for model in (named, zipped):
        with pytest.raises(
            burnish.ModelError, match=r"InferenceSession, or convert .* zipmap=False and integer labels"
        ):
            burnish.compile(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (linear_classifier(rows_of(5), 2, [0, 1]), "weights are for 4 features, but its input has 5"),
        (linear_classifier(rows_of(4), 2, [0, 1, 2]), "'intercepts' must have 3 or 0 values, but has 2"),
        (linear_classifier(rows_of(4), 2, [0, 1], coefficients=[1.0] * 7), "7 values .* do not make 2 rows"),
        (linear_classifier(rows_of(4), 2, [0, 1], coefficients=None), "'coefficients' is missing"),
        (linear_classifier(rows_of(4), 2, [0, 1], coefficients="many"), "must be of type floats"),
        (linear_classifier(rows_of(4), 2, [0, 1], post_transform="CUBE"), "post_transform must be one of"),
        (linear_classifier(rows_of(4), 2, [0, 1], colour=1), "cannot have an attribute 'colour'"),
        (linear_classifier(rows_of(4), 2, None), "lists no class"),
        (linear_classifier(rows_of(4, bool), 2, [0, 1]), "cannot be bool"),
        (linear_classifier((np.float32, [1, 2, 4]), 2, [0, 1]), "must have 1 or 2 dimensions"),
        (ml_model("Scaler", rows_of(3), offset=[1.0, 2.0], scale=[1.0]), "offset has 2 values, but its input has 3"),
        (ml_model("Scaler", rows_of(3), rows_of(3)), "cannot take 2 inputs"),
        (ml_model("LabelEncoder", rows_of(1), keys_int64s=[1], values_int64s=[1]), "keys are int64, but its input"),
        (ml_model("LabelEncoder", rows_of(1), keys_floats=[1.0], values_int64s=[1, 2]), "1 keys, but 2 values"),
        (ml_model("OneHotEncoder", rows_of(1), cats_strings=["a"]), "'cats_int64s' must list the categories"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_node_is_refused(model, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(model)

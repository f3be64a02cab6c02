"""Support vector machines, against onnxruntime."""

import numpy as np
import pytest
from ml_models import ml_model, rows_of
from models import check, normal

import burnish

COLUMNS = 9
FEEDS = [{"x": normal(rows, COLUMNS)} for rows in (1, 50)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def values(*shape, seed=0):
    return normal(*shape, seed=seed).reshape(-1).tolist()


def classifier(sizes, *, probabilities=False, **changes):
    classes = len(sizes)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": list(range(9, 9 - classes, -1)),
        "vectors_per_class": sizes,
        "support_vectors": values(sum(sizes), COLUMNS, seed=1),
        "coefficients": values(classes - 1, sum(sizes)),
        "rho": (normal(pairs) / 4).tolist(),
        "kernel_type": "RBF",
        "kernel_params": [0.05, 0.0, 3.0],
    }
    if probabilities:
        attributes |= {"prob_a": (-3 - normal(pairs, seed=1)).tolist(), "prob_b": values(pairs, seed=2)}
    return ml_model("SVMClassifier", rows_of(COLUMNS), **attributes | changes)


@pytest.mark.parametrize(
    ("kernel", "degree"), [("LINEAR", 0), ("RBF", 0), ("SIGMOID", 0), slow("POLY", 2), ("POLY", 3), slow("POLY", 5)]
)
def test_regressor(kernel, degree):
    attributes = {"kernel_type": kernel, "kernel_params": [0.1, 0.3, float(degree)], "n_supports": 20, "rho": [0.2]}
    weights = {"support_vectors": values(20, COLUMNS), "coefficients": values(20)}
    check(ml_model("SVMRegressor", rows_of(COLUMNS), **attributes, **weights), *FEEDS)


@pytest.mark.parametrize("one_class", [0, 1])
def test_regressor_without_support_vectors(one_class):
    attributes = {"coefficients": values(COLUMNS), "rho": [0.2], "kernel_params": [0.0] * 3, "one_class": one_class}
    check(ml_model("SVMRegressor", rows_of(COLUMNS), **attributes), *FEEDS)


@pytest.mark.parametrize("transform", ["NONE", slow("LOGISTIC"), slow("SOFTMAX")])
@pytest.mark.parametrize("sizes", [[3, 4], [3, 1, 5, 2]], ids=str)
def test_votes_and_scores_of_the_pairs(sizes, transform):
    check(classifier(sizes, post_transform=transform), *FEEDS)


@pytest.mark.parametrize("sizes", [[3, 4], [3, 1, 5, 2], slow([2] * 12)], ids=str)
def test_probabilities(sizes):
    x = normal(40, COLUMNS)
    x[3] = np.nan
    session = check(classifier(sizes, probabilities=True), *FEEDS, {"x": x}).session()
    assert session.run(None, {"x": x[:0]})[1].shape == (0, len(sizes))


@pytest.mark.parametrize(("classes", "sign"), [(2, None), slow(2, abs), slow(3, None)])
def test_classifier_without_support_vectors(classes, sign):
    weights = [sign(value) if sign else value for value in values(classes, COLUMNS)]
    check(classifier([0] * classes, vectors_per_class=None, coefficients=weights), *FEEDS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vectors_per_class": [3, 2]}, "'vectors_per_class' must have 3 or 0 values"),
        ({"vectors_per_class": [7, -1, 0]}, "none may be negative"),
        ({"vectors_per_class": [2**62] * 3}, "'support_vectors' do not make"),
        ({"coefficients": [1.0]}, "'coefficients' must have 12 values"),
        ({"rho": [1.0]}, "'rho' must have 3 values"),
        ({"prob_a": [1.0] * 3}, "'prob_b' must have 3 values, but has 0"),
        ({"kernel_type": "CUBIC"}, "kernel_type must be one of"),
        ({"support_vectors": [1.0] * 12}, "weights are for 2 features, but its input has 9"),
    ],
)
def test_a_broken_classifier_is_refused(changes, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(classifier([1, 2, 3], **changes))

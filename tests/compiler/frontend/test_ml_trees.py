"""Tree ensembles, against onnxruntime."""

import numpy as np
import pytest
from guarded import random_scheduler, run_guarded
from ml_models import COMPARISONS, grid_samples, ml_model, random_trees, rows_of
from models import assert_same, check, reference

import burnish
from burnish.compiler.frontend.ops.ml import tree_kernels, tree_tables
from burnish.compiler.ir.index import size_at
from burnish.compiler.pipeline import plan
from burnish.options import Options

COLUMNS = 5


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def feeds(random, dtype=np.float32, batches=(1, 16, 75)):
    return [{"x": grid_samples(random, rows, COLUMNS, dtype)} for rows in batches]


def regressor(random, sizes, weights, targets=1, x=None, modes=COMPARISONS, lean=0.3, **attributes):
    trees = random_trees(random, "target", sizes, COLUMNS, weights, modes, lean)
    return ml_model("TreeEnsembleRegressor", x or rows_of(COLUMNS), n_targets=targets, **trees, **attributes)


def classifier(random, sizes, weights, labels, x=None, **attributes):
    trees = random_trees(random, "class", sizes, COLUMNS, weights)
    return ml_model("TreeEnsembleClassifier", x or rows_of(COLUMNS), classlabels_int64s=labels, **trees, **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_mode_and_missing_value_rule_gives_the_same_bits_at_any_batch(dtype):
    random = np.random.default_rng(0)
    sizes = [0, 1, 2, 30, 31, 32, 200, *range(3, 17)]
    model = regressor(random, sizes, lambda _: {0: random.normal()}, x=rows_of(COLUMNS, dtype), base_values=[0.5])
    session = burnish.compile(model).session()
    for feed in feeds(random, dtype, (1, 2, 15, 16, 17, 1024, 1040, 3001)):
        np.testing.assert_array_equal(session.run(None, feed), reference(model, feed))
    assert session.run(None, {"x": np.zeros((0, COLUMNS), dtype)})[0].shape == (0, 1)


@pytest.mark.parametrize("rows", [1, slow(3), slow(16), 37, slow(2100)])
def test_a_fixed_batch(rows):
    random = np.random.default_rng(rows)
    model = regressor(random, [5] * 20, lambda _: {0: random.normal()}, x=(np.float32, (rows, COLUMNS)))
    (feed,) = feeds(random, batches=[rows])
    np.testing.assert_array_equal(burnish.compile(model).session().run(None, feed), reference(model, feed))


@pytest.mark.parametrize("size", [0, slow(1), 400])
def test_one_tree_that_is_a_leaf_or_a_long_chain(size):
    random = np.random.default_rng(size)
    model = regressor(random, [size], lambda _: {0: random.normal()}, modes=["BRANCH_NEQ", "BRANCH_LEQ"], lean=1)
    check(model, *feeds(random))


@pytest.mark.parametrize("targets", [slow(1), 3])
@pytest.mark.parametrize("aggregate", [slow("SUM"), "AVERAGE", "MIN", slow("MAX")])
def test_aggregates_skip_the_targets_that_a_leaf_lacks(aggregate, targets):
    random = np.random.default_rng(targets)

    def weights(_):
        return {int(target): random.normal() for target in random.integers(targets, size=2)}

    check(regressor(random, [4, 6], weights, targets, aggregate_function=aggregate), *feeds(random))


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64), slow(np.int32), np.int64])
def test_boosting_with_a_tree_for_each_class(dtype):
    random = np.random.default_rng(1)
    sizes, x = [6] * 14, rows_of(COLUMNS, dtype)  # the last class has a tree fewer
    model = classifier(random, sizes, lambda n: {n % 3: random.normal()}, [7, -2, 9], x, post_transform="SOFTMAX")
    check(model, *feeds(random, dtype))


@pytest.mark.parametrize("classes", [2, 4, slow(20)])
def test_tied_votes_of_a_forest_are_decided_as_in_onnxruntime(classes):
    random = np.random.default_rng(classes)

    def weights(_):
        votes = np.eye(classes)[random.integers(classes)] / 20  # in float32, ten of these exceed a half
        return dict(enumerate(votes[:1] if classes == 2 else votes))

    model = classifier(random, [5] * 20, weights, list(range(10, 10 + classes)))
    session = burnish.compile(model).session()
    for feed in feeds(random, batches=(15, 335)):
        assert_same(session.run(None, feed), reference(model, feed), tolerance=0)


def test_a_class_that_got_no_weight_is_not_chosen():
    random = np.random.default_rng(2)
    check(
        classifier(random, [5, 5], lambda _: {int(random.integers(4)): -random.random()}, [4, 3, 2, 1]), *feeds(random)
    )


BINARY = [
    (weighted, low, base, transform)
    for weighted in ((0,), (1,), (0, 1))
    for low in (0, -0.5)
    for base in ((), (0.01,), (0.01, 0.03))
    for transform in ("NONE", "LOGISTIC", "SOFTMAX")
]
# What the converters write: a forest, boosting with and without a bias, and weights for both classes.
USUAL = [((0,), 0, (), "NONE"), ((0,), -0.5, (0.01,), "LOGISTIC"), ((0, 1), -0.5, (), "LOGISTIC")]
USUAL += [((1,), 0, (), "NONE"), ((1,), -0.5, (0.01,), "LOGISTIC")]  # Every leaf names the second class.


@pytest.mark.parametrize(
    ("weighted", "low", "base", "transform"), [c if c in USUAL else slow(*c) for c in BINARY], ids=str
)
def test_two_classes(weighted, low, base, transform):
    random = np.random.default_rng(3)

    def weights(_):
        return {target: random.uniform(low, 0.5) for target in weighted}

    x, attributes = (np.float32, (15, COLUMNS)), {"base_values": list(base), "post_transform": transform}
    check(classifier(random, [4, 4], weights, [5, 7], x, **attributes), *feeds(random, batches=[15]))


def test_thresholds_and_weights_in_float64():
    random = np.random.default_rng(4)
    trees = random_trees(random, "target", [20] * 3, COLUMNS, lambda _: {0: random.normal(), 1: 0.1}, COMPARISONS)
    thresholds = grid_samples(random, len(trees.pop("nodes_values")), 1, np.float64)[:, 0]
    tensors = {"nodes_values_as_tensor": thresholds, "target_weights_as_tensor": np.array(trees.pop("target_weights"))}
    model = ml_model("TreeEnsembleRegressor", rows_of(COLUMNS, np.float64), n_targets=2, **trees, **tensors)
    check(model, *feeds(random, np.float64))


def test_columns_that_do_not_fit_in_the_records(monkeypatch):
    monkeypatch.setattr(tree_tables, "LINK_BITS", 8)
    random = np.random.default_rng(5)
    check(regressor(random, [60, 3], lambda _: {0: random.normal()}), *feeds(random))


def test_in_c_and_in_several_chunks(monkeypatch):
    monkeypatch.setattr(tree_kernels, "MOST_CHUNK_BLOCKS", 2)
    random = np.random.default_rng(6)
    check(regressor(random, [40, 3], lambda _: {0: random.normal()}), *feeds(random, batches=[85]), backends="c")


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 12))])
def test_random_schedules_against_guard_pages(seed):
    random = np.random.default_rng(seed)
    dtype, targets = (np.float64 if seed % 3 == 1 else np.float32), 1 + seed % 4

    def weights(tree):
        return {target: random.normal() for target in (range(targets) if seed % 5 < 3 else [tree % targets])}

    model = regressor(random, random.integers(45, size=9), weights, targets, rows_of(COLUMNS, dtype))
    (feed,) = feeds(random, dtype, [35])
    assert_same(run_guarded(model, feed, random_scheduler(seed)), reference(model, feed))


def test_working_memory_does_not_grow_with_trees_times_rows():
    random = np.random.default_rng(8)
    graph = plan(regressor(random, [3] * 500, lambda _: {0: random.normal()}), Options()).graph
    rows = dict.fromkeys(graph.symbols, 10**6)
    assert max(size_at(stage.output.size, rows) for stage in graph.stages) <= 2 * 10**6


def ladder(levels, **changes):
    """A TreeEnsemble whose branch n has branch n + 1 on both sides: unfolded, it would have 2 ** levels leaves."""
    following = [*range(1, levels), 0]
    attributes = {
        "n_targets": 1,
        "tree_roots": [0],
        "nodes_modes": np.zeros(levels, np.uint8),
        "nodes_featureids": [0] * levels,
        "nodes_splits": np.zeros(levels, np.float32),
        "nodes_truenodeids": following,
        "nodes_falsenodeids": [*following[:-1], 1],
        "nodes_trueleafs": [0] * (levels - 1) + [1],
        "nodes_falseleafs": [0] * (levels - 1) + [1],
        "leaf_targetids": [0, 0],
        "leaf_weights": np.float32([3, 4]),
    }
    return ml_model("TreeEnsemble", rows_of(1), version=5, **attributes | changes)


def test_branches_may_share_a_child():
    x = np.linspace(-1, 1, 20, dtype=np.float32)[:, None]
    got = burnish.compile(ladder(60)).session().run(None, {"x": x})
    assert_same(got, [np.where(x <= 0, 3, 4).astype(np.float32)])


@pytest.mark.parametrize(
    ("dtype", "aggregate", "transform"), [(np.float32, 0, 0), slow(np.float64, 3, 0), slow(np.float32, 1, 3)]
)
def test_tree_ensemble_with_sets(dtype, aggregate, transform):
    random = np.random.default_rng(7)
    trees, size = 6, 7  # each is complete, with its nodes in heap order
    tree, place = np.divmod(np.arange(trees * size), size)
    modes = random.choice([0, 1, 2, 3, 4, 5, 6, 6, 6], trees * size).astype(np.uint8)
    sets = [[*random.choice([-2, -1, 0, 1, 2, 3], random.integers(1, 4), False), np.nan] for m in modes if m == 6]

    def children(side):
        child = 2 * place + side
        return np.where(child < size, tree * size + child, tree * (size + 1) + child - size).tolist()

    model = ml_model(
        "TreeEnsemble",
        rows_of(COLUMNS, dtype),
        version=5,
        n_targets=2,
        aggregate_function=aggregate,
        post_transform=transform,
        tree_roots=list(range(0, trees * size, size)),
        nodes_modes=modes,
        nodes_featureids=random.integers(COLUMNS, size=trees * size).tolist(),
        nodes_splits=random.integers(-2, 3, trees * size).astype(dtype),
        nodes_missing_value_tracks_true=random.integers(2, size=trees * size).tolist(),
        nodes_truenodeids=children(1),
        nodes_falsenodeids=children(2),
        nodes_trueleafs=(place >= size // 2).astype(int).tolist(),
        nodes_falseleafs=(place >= size // 2).astype(int).tolist(),
        membership_values=np.concatenate(sets).astype(dtype),
        leaf_targetids=random.integers(2, size=trees * (size + 1)).tolist(),
        leaf_weights=random.normal(size=trees * (size + 1)).astype(dtype),
    )
    # For a set with a negative number onnxruntime truncates the feature, so these are whole numbers, or NaN.
    batches = [random.choice([-2, -1, 0, 1, 2, 3, np.nan], (rows, COLUMNS)).astype(dtype) for rows in (1, 75)]
    check(model, *({"x": x} for x in batches))


def test_tree_ensemble_numbers_its_transforms_as_the_specification_does():
    """onnxruntime exchanges the codes of SOFTMAX and LOGISTIC."""
    powers = np.exp(np.float32([[3, 0]]))
    for code, want in ((1, powers / powers.sum()), (2, powers / (1 + powers))):
        session = burnish.compile(ladder(1, n_targets=2, post_transform=code), shapes={"x": (1, 1)}).session()
        assert_same(session.run(None, {"x": np.float32([[0]])}), [want])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "'nodes_truenodeids' names node 9 of tree 0, which does not exist"),
        ({"target_nodeids": [1, 3]}, "'target_nodeids' names node 3 of tree 0"),
        ({"nodes_nodeids": [0, 1, 1]}, "lists node 1 of tree 0 twice"),
        ({"nodes_nodeids": [0, 1, 2**40]}, "must fit in 32 bits"),
        ({"nodes_values": [0.5]}, "'nodes_values' must have 3 values, but has 1"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "each one of BRANCH_LEQ"),
        ({"nodes_featureids": [5, 0, 0]}, "reads feature 5, but its input has only 5"),
        ({"nodes_featureids": [-1, 0, 0]}, "'nodes_featureids' is out of range"),
        ({"target_ids": [0, 1]}, "value 1 in its attribute 'target_ids' is out of range"),
        ({"nodes_treeids": None}, "it has no trees"),
        ({"n_targets": 2**50}, "beyond the limit"),
        ({"base_values": [1.0, 2.0]}, "'base_values' must have 1 or 0 values"),
        ({"aggregate_function": "MEDIAN"}, "aggregate_function must be one of"),
    ],
)
def test_a_broken_tree_is_refused(changes, message):
    tree = random_trees(np.random.default_rng(0), "target", [1], COLUMNS, lambda _: {0: 1})
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(ml_model("TreeEnsembleRegressor", rows_of(COLUMNS), **tree | {"n_targets": 1} | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tree_roots": [2]}, "value 2 in its attribute 'tree_roots' is out of range"),
        ({"nodes_falsenodeids": [1, 2]}, "value 2 in its attribute 'nodes_falsenodeids' is out of range"),
        ({"nodes_modes": np.uint8([6, 0])}, "1 BRANCH_MEMBER nodes, but 0 sets"),
        ({"leaf_weights": None}, "'leaf_weights' is missing"),
    ],
)
def test_a_broken_tree_ensemble_is_refused(changes, message):
    with pytest.raises(burnish.ModelError, match=message):
        burnish.compile(ladder(2, **changes))

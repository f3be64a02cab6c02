"""Models of one ai.onnx.ml node, and random trees for them."""

import numpy as np
from onnx import helper, numpy_helper

COMPARISONS = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
# Features and thresholds are drawn from few values, so that they are often equal.
GRID = np.array([-np.inf, -2, -1.5, -1, -0.1, -0.0, 0.0, 1e-40, 0.1, 0.5, 1, 2, 3, np.inf], np.float32)


def ml_model(op_type, *inputs, version=3, **attributes):
    """`inputs` are (dtype, shape) pairs, named x, x1, x2 and so on. An attribute that is an array becomes a tensor."""
    names = ["x", *(f"x{n}" for n in range(1, len(inputs)))]
    outputs = ["label", "scores"] if op_type.endswith("Classifier") else ["y"]
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
        if isinstance(value, np.ndarray) or value not in ([], None)
    }
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, domain="ai.onnx.ml", **attributes)],
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in zip(names, inputs, strict=True)
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("ai.onnx.ml", version)], ir_version=10)


def rows_of(columns, dtype=np.float32):
    return dtype, ("rows", columns)


def grid_samples(random, rows, columns, dtype=np.float32):
    if np.dtype(dtype).kind == "i":
        return random.integers(-3, 4, (rows, columns)).astype(dtype)
    values = np.append(GRID, np.nan).astype(dtype)
    if dtype == np.float64:  # these differ from a float32 only in float64
        values = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    return random.choice(values, (rows, columns))


def random_trees(random, prefix, sizes, columns, weights, modes=COMPARISONS[:1], lean=0.3):
    """The attributes of trees with `sizes` branches each. `weights(tree)` gives one leaf's weights, by target.

    `lean` is the chance that a tree grows at its newest leaf, which makes it deep.
    """
    nodes, entries = [], []
    for tree, size in enumerate(sizes):
        children, leaves = {}, [0]
        for number in range(size):
            parent = leaves.pop(-1 if random.random() < lean else random.integers(len(leaves)))
            children[parent] = random.permutation([2 * number + 1, 2 * number + 2]).tolist()
            leaves += children[parent]
        for node in range(2 * size + 1):
            mode = modes[random.integers(len(modes))] if node in children else "LEAF"
            test = int(random.integers(columns)), float(GRID[random.integers(len(GRID))]), int(random.integers(2))
            nodes.append((tree, node, mode, *test, *children.get(node, (0, 0))))
        entries += [(tree, leaf, target, float(value)) for leaf in leaves for target, value in weights(tree).items()]
    of_nodes = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in of_nodes.split()]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, (*zip(*nodes, strict=True), *zip(*entries, strict=True))), strict=True))

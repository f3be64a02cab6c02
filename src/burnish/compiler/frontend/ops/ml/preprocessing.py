"""The operators that prepare features: scaling, imputing, selecting and encoding."""

import math
from functools import partial

import numpy as np

from burnish.compiler.frontend.context import Context, Piece
from burnish.compiler.frontend.ops.arguments import choice, require_rank
from burnish.compiler.frontend.ops.arithmetic import converted
from burnish.compiler.frontend.ops.broadcast import pointwise
from burnish.compiler.frontend.ops.ml.attributes import integers, ml_operator, reals, refuse_labels, samples
from burnish.compiler.frontend.ops.ml.search import first_not_below, rounded_up, sort_key, sort_keys
from burnish.compiler.frontend.ops.reductions import reduced
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.ir.expr import Expr, Fault, Tensor, cast, const, guard, inside, lookup, op, select, value_of
from burnish.compiler.ir.index import Shape, product
from burnish.compiler.ir.scalars import FLOAT32, FLOAT64, INT64, Array


def _per_feature(node: Context, x: Tensor, values: Array, what: str) -> Tensor:
    """Make a constant of an attribute that has a value for each feature of `x`, or one for all."""
    require_rank(node, x, "input", 1)
    if len(values) != 1:
        cause = f"its {what} has {len(values)} values, but its input has {x.shape[-1]} features"
        node.require_equal(x.shape[-1], len(values), cause)
    return node.builder.constant(values)


@ml_operator("Scaler")
def scaler(node: Context, x: Tensor) -> Tensor:
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    offset, scale = (_per_feature(node, x, reals(node, name, dtype=dtype), name) for name in ("offset", "scale"))
    return pointwise(node, lambda x, offset, scale: cast((cast(x, dtype) - offset) * scale, FLOAT32), x, offset, scale)


@ml_operator("Normalizer")
def normalizer(node: Context, x: Tensor) -> Tensor:
    require_rank(node, x, "input", 1, 2)
    x, last = converted(node, x, FLOAT32), [x.rank - 1]
    match choice(node, "norm", ("MAX", "L1", "L2"), "MAX"):
        case "MAX":  # of the values themselves, not of their magnitudes
            norms = reduced(node, "larger", pointwise(node, lambda x: op("larger", x, -math.inf), x), last)
        case "L1":
            norms = reduced(node, "add", pointwise(node, partial(op, "abs"), x), last)
        case _:
            squares = reduced(node, "add", pointwise(node, lambda x: x * x, x), last)
            norms = pointwise(node, partial(op, "sqrt"), squares)
    return pointwise(node, lambda x, norm: x / select(op("eq", norm, 0), 1, norm), x, norms)


@ml_operator("Binarizer")
def binarizer(node: Context, x: Tensor) -> Tensor:
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
    return pointwise(node, lambda value: cast(cast(value, dtype) > node.attribute("threshold", 0), x.dtype), x)


@ml_operator("Imputer")
def imputer(node: Context, x: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        name, missing = "imputed_value_floats", node.attribute("replaced_value_float", 0)
        values = reals(node, name, dtype=x.dtype)
    else:
        name, missing = "imputed_value_int64s", node.attribute("replaced_value_int64", 0)
        values = integers(node, name).astype(x.dtype)

    def imputed(value: Expr, substitute: Expr) -> Expr:
        return select(~op("eq", value, value) if math.isnan(missing) else op("eq", value, missing), substitute, value)

    return pointwise(node, imputed, x, _per_feature(node, x, values, name))


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(node: Context, x: Tensor, indices: Tensor) -> Tensor:
    require_rank(node, x, "input", 1)
    x, indices = samples(node, x) if x.rank == 1 else x, reshaped(node, indices, [indices.size])
    return node.compute((*x.shape[:-1], indices.size), lambda i: x[(*i[:-1], node.lookup(indices[i[-1]], x.shape[-1]))])


@ml_operator("FeatureVectorizer")
def feature_vectorizer(node: Context, *inputs: Tensor) -> Tensor:
    """Concatenate the inputs as float32. Each is cut to its width in `inputdimensions`, or padded with zeros."""
    widths = integers(node, "inputdimensions", len(inputs)).tolist()
    if min(widths) < 0:
        node.fail(f"its inputdimensions {widths} must not be negative")
    matrices = []
    for x in inputs:
        require_rank(node, x, "input", 1)
        matrices.append(samples(node, x) if x.rank == 1 else reshaped(node, x, (x.shape[0], product(x.shape[1:]))))
        node.require_equal(matrices[-1].shape[0], matrices[0].shape[0], "its inputs differ in their number of rows")
    rows = matrices[0].shape[0]

    def piece(x: Tensor, start: int, width: int) -> Piece:
        def element(i: Shape) -> Expr:
            return guard(inside(i[1], x.shape[1]), cast(x[i], FLOAT32), 0)

        return Piece((rows, width), lambda i: (i[0], start + i[1]), element)

    pieces = [piece(x, sum(widths[:number]), widths[number]) for number, x in enumerate(matrices)]
    return node.assemble((rows, sum(widths)), pieces)


def _mapped(node: Context, x: Tensor, keys: Array, values: Array, default: Array) -> Tensor:
    """Replace each element of `x` by the value of the first key that equals it, or by `default`. NaN equals NaN."""
    distinct, firsts = np.unique(sort_keys(keys), return_index=True)
    distinct, values = rounded_up(distinct), rounded_up(values[firsts])
    count = len(distinct)
    table, results = node.builder.constant(distinct), node.builder.constant(np.concatenate([values, default]))

    def element(value: Expr) -> Expr:
        key = sort_key(value)
        found = first_not_below(node, table, key, const(0, INT64), const(count, INT64), count)
        is_known = op("eq", table[node.lookup(op("min", found, count - 1), count)], key)
        return results[node.lookup(select(is_known, found, count), count + 1)]

    return pointwise(node, element, x)


def _keys_or_values(node: Context, prefix: str) -> Array:
    """Return whichever of a LabelEncoder's attributes holds its keys, or its values."""
    given = [integers(node, f"{prefix}_int64s"), reals(node, f"{prefix}_floats")]
    given.append(np.ravel(node.attribute(f"{prefix}_tensor", [])))
    filled = [array for array in given if len(array)]
    if len(filled) != 1 or filled[0].dtype.name not in ("int16", "int32", "int64", "float32", "float64"):
        node.fail(f"exactly one of its attributes {prefix}_* must list signed integers, floats or doubles")
    return filled[0]


@ml_operator("LabelEncoder")
def label_encoder(node: Context, x: Tensor) -> Tensor:
    if node.attribute("values_strings"):
        refuse_labels(node, "its values are strings")
    keys, values = _keys_or_values(node, "keys"), _keys_or_values(node, "values")
    if keys.dtype != x.dtype:
        node.fail(f"its keys are {keys.dtype}, but its input is {x.dtype}")
    if len(keys) != len(values):
        node.fail(f"it has {len(keys)} keys, but {len(values)} values")
    is_real = values.dtype.kind == "f"
    plain = node.attribute("default_float", -0.0) if is_real else node.attribute("default_int64", -1)
    default = np.ravel(node.attribute("default_tensor", plain)).astype(values.dtype)
    if len(default) != 1:
        node.fail(f"its default_tensor must have one value, but has {len(default)}")
    return _mapped(node, x, keys, values, default)


@ml_operator("OneHotEncoder")
def one_hot_encoder(node: Context, x: Tensor) -> Tensor:
    categories = integers(node, "cats_int64s")
    count = len(categories)
    if count == 0:
        node.fail("its input is numeric, so its attribute 'cats_int64s' must list the categories")

    # Of equal categories, only the last counts.
    is_last = np.zeros(count, bool)
    is_last[count - 1 - np.unique(categories[::-1], return_index=True)[1]] = True
    table, counts = node.builder.constant(categories), node.builder.constant(is_last)

    def matches(i: Shape) -> Expr:
        value = x[i[:-1]]  # what a cast makes of NaN differs among CPUs
        return op("eq", cast(value, INT64), table[i[-1]]) & op("eq", value, value) & counts[i[-1]]

    if node.attribute("zeros", 1):
        return node.compute((*x.shape, count), lambda i: cast(matches(i), FLOAT32))
    places = node.reduce("min", x.shape, [count], lambda i, r: select(matches(i + r), value_of(r[0]), count))
    unknown = Fault(f"{node.origin}: a value is not among its categories, and its attribute 'zeros' is 0")

    def element(i: Shape) -> Expr:
        return cast(op("eq", value_of(lookup(places[i[:-1]], count, unknown)), value_of(i[-1])), FLOAT32)

    return node.compute((*x.shape, count), element)

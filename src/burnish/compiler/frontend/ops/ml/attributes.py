"""Registers the operators of ai.onnx.ml, and reads the attributes in which they keep all their weights."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from onnx import AttributeProto

from burnish.compiler.frontend.context import Context
from burnish.compiler.frontend.ops.arguments import require_rank
from burnish.compiler.frontend.ops.table import D, operator
from burnish.compiler.frontend.ops.views import reshaped
from burnish.compiler.frontend.schema import Schema, check_inputs, newest_schema
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.scalars import FLOAT32, INT64, Array, DType

DOMAIN = "ai.onnx.ml"
_SINGLES: dict[int, type] = {
    AttributeProto.INT: int,
    AttributeProto.FLOAT: float,
    AttributeProto.STRING: str,
    AttributeProto.TENSOR: np.ndarray,
}
_LISTS: dict[int, type] = {AttributeProto.INTS: int, AttributeProto.FLOATS: float, AttributeProto.STRINGS: str}


def ml_operator(op_type: str) -> Callable[[D], D]:
    """Register a definition, and check each node against the operator's schema before it is called.

    The newest schema serves for every version, since each only added attributes and types to the one before.
    """

    def enter(definition: D) -> D:
        def checked(node: Context, *inputs: Tensor | None) -> Tensor | Sequence[Tensor]:
            schema = newest_schema(DOMAIN, op_type)
            check_inputs(schema, inputs, str(node.origin))
            _check_attributes(node, schema)
            return definition(node, *inputs)

        operator(f"{DOMAIN}.{op_type}")(checked)
        return definition

    return enter


def _check_attributes(node: Context, schema: Schema) -> None:
    for name, value in node.origin.attributes.items():
        if name not in schema.attribute_types:
            node.fail(f"it cannot have an attribute {name!r}")
        kind = schema.attribute_types[name]
        if kind in _SINGLES:
            fits = isinstance(value, _SINGLES[kind])
        else:
            fits = isinstance(value, list) and all(isinstance(item, _LISTS[kind]) for item in value[:1])
        if not fits:
            node.fail(f"its attribute {name!r} must be of type {AttributeProto.AttributeType.Name(kind).lower()}")
    for name in schema.required_attributes:
        if name not in node.origin.attributes:
            node.fail(f"its attribute {name!r} is missing")


def integers(node: Context, name: str, *lengths: int) -> Array:
    """Return a list of integers, which is empty if it is left out. Its length must be one of `lengths`, if given."""
    return _vector(node, name, node.attribute(name, []), INT64, lengths)


def reals(node: Context, name: str, *lengths: int, dtype: DType = FLOAT32) -> Array:
    """Like `integers`, for floats. The tree operators may give a tensor instead, to keep the precision of float64."""
    return _vector(node, name, node.attribute(f"{name}_as_tensor", node.attribute(name, [])), dtype, lengths)


def _vector(node: Context, name: str, values: Any, dtype: DType, lengths: Sequence[int]) -> Array:
    with np.errstate(all="ignore"):
        vector = np.array(values, dtype).reshape(-1)
    if lengths and len(vector) not in lengths:
        allowed = " or ".join(map(str, dict.fromkeys(lengths)))
        node.fail(f"its attribute {name!r} must have {allowed} values, but has {len(vector)}")
    return vector


def matrix(node: Context, name: str, rows: int) -> Array:
    """Return a list of floats that holds a matrix with so many rows."""
    values = reals(node, name)
    if rows < 1 or len(values) == 0 or len(values) % rows:
        node.fail(f"the {len(values)} values of its attribute {name!r} do not make {rows} rows")
    return values.reshape(rows, -1)


def class_labels(node: Context, name: str) -> Array:
    """Return a classifier's labels, which are in the attribute `name`."""
    if node.attribute("classlabels_strings"):
        refuse_labels(node, "its class labels are strings")
    labels = integers(node, name)
    if len(labels) == 0:
        node.fail(f"its attribute {name!r} lists no class")
    return labels


def refuse_labels(node: Context, cause: str) -> NoReturn:
    node.fail(
        f"{cause}, and a compiled library returns only tensors of numbers",
        fix="use burnish.InferenceSession, or convert the model with zipmap=False and integer labels",
    )


def samples(node: Context, x: Tensor) -> Tensor:
    """Return the input as a matrix with a row for each sample. A vector is one sample."""
    require_rank(node, x, "input", 1, 2)
    return reshaped(node, x, (1, *x.shape)) if x.rank == 1 else x


@operator(f"{DOMAIN}.ZipMap")
def zip_map(node: Context, *_: Tensor | None) -> NoReturn:
    refuse_labels(node, "its output is a list of dictionaries")

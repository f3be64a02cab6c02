"""Checks a run's arrays (its feed) against the model's declared inputs, before anything is compiled for them.

The rules are onnxruntime's. It checks types, ranks and fixed sizes, ignores the names of dimensions, and cannot tell a
scalar from an input whose rank is not declared.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from burnish.errors import InputError
from burnish.inference.cache.summary import Declaration
from burnish.inference.description import NodeArg, describe_value
from burnish.inference.edits import Edits
from burnish.inference.values import as_array, is_ort_value
from burnish.options import Dims
from burnish.runtime.session import as_input
from burnish.runtime.signature import TensorInfo, describe, dtype_named

_PLACEHOLDERS = ("?", "None", "-1")  # exporters' words for a dimension without a name

Feed: TypeAlias = Mapping[str, Any]  # as the caller gave it: arrays, lists, OrtValues or None
Arrays: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class DeclaredInput:
    argument: NodeArg
    info: TensorInfo
    ranked: bool  # False if the model does not even state its rank
    optional: bool  # An initializer supplies its default.
    unused: bool
    dim_names: frozenset[str]


Inputs: TypeAlias = Mapping[str, DeclaredInput]


def declare_input(declared: Declaration, dims: Dims) -> DeclaredInput:
    argument = describe_value(declared, dims)
    ranked = declared.shape is not None
    shape = tuple("?" if extent is None else extent for extent in argument.shape) if ranked else ("...",)
    names = frozenset(extent for extent in declared.shape or () if isinstance(extent, str)).difference(_PLACEHOLDERS)
    info = TensorInfo(declared.name, dtype_named(declared.dtype), shape)
    return DeclaredInput(argument, info, ranked, declared.optional, declared.unused, names)


def check_names(feed: Feed, inputs: Inputs) -> None:
    """Check that the feed has every required input, and no other. None is as good as no entry, or an unused input."""
    if not isinstance(feed, Mapping):
        raise InputError(f"the inputs must be a dict of arrays by name, not {type(feed).__name__}")
    required = {name: declared for name, declared in inputs.items() if not declared.optional}
    unknown = [name for name, value in feed.items() if name not in inputs and value is not None]
    missing = [name for name, each in required.items() if name not in feed or (feed[name] is None and not each.unused)]
    if unknown or missing:
        problems = [f"the model has no input named {name!r}" for name in unknown]
        problems += [f"input {name!r} is missing" for name in missing]
        expected = ", ".join(f"{name!r} as {declared.info.describe()}" for name, declared in required.items())
        raise InputError(", and ".join(problems), fix=f"expected {expected or 'none'}; got {list(feed)}")


def check_feed(feed: Feed, inputs: Inputs) -> dict[str, NDArray[Any]]:
    """Check the feed's names, types and shapes, and return its arrays in the model's order."""
    check_names(feed, inputs)
    return {name: _checked(feed[name], declared) for name, declared in inputs.items() if feed.get(name) is not None}


def _checked(value: Any, declared: DeclaredInput) -> NDArray[Any]:
    info = declared.info
    if is_ort_value(value):
        value = as_array(value)
    elif isinstance(value, list):
        with suppress(ValueError, TypeError, OverflowError):  # `as_input` says what is wrong.
            value = np.array(value, info.dtype)  # As in onnxruntime, this truncates floats.
    elif info.dtype == object and isinstance(value, np.ndarray) and value.dtype.kind in "SU":
        value = (np.char.decode(value, errors="surrogateescape") if value.dtype.kind == "S" else value).astype(object)
    array = as_input(value, info)
    if not info.shape:
        return array.reshape(()) if array.size == 1 else array
    fits = len(info.shape) == array.ndim and all(
        isinstance(extent, str) or extent == size for extent, size in zip(info.shape, array.shape, strict=True)
    )
    if declared.ranked and not fits:
        cause = f"expected {info.describe()}, got {describe(info.dtype, array.shape)}"
        raise InputError(cause, where=f"input {info.name!r}")
    return array


def edits_for(arrays: Arrays, inputs: Inputs) -> Edits:
    """Work out how the model must change to take a checked feed.

    If one name of a dimension has two sizes, every input loses its names. One more library then serves all such feeds.
    """
    shapes: dict[str, tuple[int | None, ...]] = {
        name: (None,) * array.ndim
        for name, array in arrays.items()
        if not inputs[name].ranked or len(inputs[name].info.shape) != array.ndim
    }
    as_declared = {name: inputs[name].info.shape for name in arrays if name not in shapes}
    named_sizes = {
        (extent, size)
        for name, shape in as_declared.items()
        for extent, size in zip(shape, arrays[name].shape, strict=True)
        if extent in inputs[name].dim_names
    }
    if len(named_sizes) > len(dict(named_sizes)):
        for name, shape in as_declared.items():
            shapes[name] = tuple(extent if isinstance(extent, int) else None for extent in shape)
    return Edits(
        overridden=tuple(name for name in arrays if inputs[name].optional),
        dropped=tuple(name for name, declared in inputs.items() if not declared.optional and name not in arrays),
        shapes=tuple(shapes.items()),
    )


def free_sizes(arrays: Arrays, inputs: Inputs) -> dict[str, int]:
    """The size of each free dimension in a feed that fits `inputs`, by the name that the compiler knows it by."""
    sizes = {}
    for name, array in arrays.items():
        for axis, extent in enumerate(inputs[name].info.shape):
            if isinstance(extent, str):
                dim_name = f"{name}[{axis}]" if extent in _PLACEHOLDERS else extent
                sizes[dim_name] = array.shape[axis]
    return sizes

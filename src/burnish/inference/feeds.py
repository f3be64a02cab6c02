"""Checks a run's arrays (its feed) against the model's declared inputs, before anything is compiled for them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike, NDArray

from burnish.errors import InputError
from burnish.inference.cache.summary import Declaration
from burnish.inference.description import NodeArg, describe_value
from burnish.options import Dims
from burnish.runtime.session import as_input
from burnish.runtime.signature import TensorInfo, describe, dtype_named

_PLACEHOLDERS = ("?", "None", "-1")  # exporters' words for a dimension without a name


@dataclass(frozen=True, slots=True)
class DeclaredInput:
    argument: NodeArg
    info: TensorInfo
    ranked: bool  # False if the model does not even state its rank
    optional: bool  # An initializer supplies its default.
    dim_names: frozenset[str]


def declare_input(declared: Declaration, dims: Dims) -> DeclaredInput:
    argument = describe_value(declared, dims)
    ranked = declared.shape is not None
    shape = tuple("?" if extent is None else extent for extent in argument.shape) if ranked else ("...",)
    names = frozenset(extent for extent in declared.shape or () if isinstance(extent, str)).difference(_PLACEHOLDERS)
    info = TensorInfo(declared.name, dtype_named(declared.dtype), shape)
    return DeclaredInput(argument, info, ranked, declared.optional, names)


def unwrap_scalars(feed: Mapping[str, ArrayLike], scalars: Iterable[TensorInfo]) -> Mapping[str, ArrayLike]:
    """Reshape one-element arrays that are fed to scalar inputs. onnxruntime accepts them, and programs rely on that."""
    arrays = {info.name: as_input(feed[info.name], info) for info in scalars if info.name in feed}
    return {**feed, **{name: array.reshape(()) for name, array in arrays.items() if array.size == 1}}


def free_sizes(arrays: Mapping[str, NDArray[Any]], inputs: Mapping[str, DeclaredInput]) -> dict[str, int]:
    """The size of each free dimension in a checked feed, by the name that the compiler knows it by."""
    sizes = {}
    for name, array in arrays.items():
        if not inputs[name].ranked:
            continue
        for axis, extent in enumerate(inputs[name].info.shape):
            if isinstance(extent, str):
                dim_name = f"{name}[{axis}]" if extent in _PLACEHOLDERS else extent
                sizes[dim_name] = array.shape[axis]
    return sizes


def check_feed(feed: Mapping[str, ArrayLike], inputs: Mapping[str, DeclaredInput]) -> dict[str, NDArray[Any]]:
    """Check the feed's names, types and shapes, and return its arrays in the model's order."""
    if not isinstance(feed, Mapping):
        raise InputError(f"the inputs must be a dict of arrays by name, not {type(feed).__name__}")
    required = {name: declared.info for name, declared in inputs.items() if not declared.optional}
    problems = [f"the model has no input named {name!r}" for name in feed if name not in inputs]
    problems += [f"input {name!r} is missing" for name in required if name not in feed]
    if problems:
        expected = ", ".join(f"{name!r} as {info.describe()}" for name, info in required.items())
        raise InputError(", and ".join(problems), fix=f"expected {expected or 'none'}; got {list(feed)}")
    arrays = {name: as_input(feed[name], declared.info) for name, declared in inputs.items() if name in feed}
    sizes: dict[str, tuple[int, str]] = {}
    for name, array in arrays.items():
        if inputs[name].ranked:
            _check_shape(inputs[name].info, array.shape, sizes)
    return arrays


def _check_shape(info: TensorInfo, shape: tuple[int, ...], sizes: dict[str, tuple[int, str]]) -> None:
    """Check one input's shape. `sizes` collects each named dimension's size, and the first input that had it."""

    def mismatch(detail: str = "") -> InputError:
        cause = f"expected {info.describe()}, got {describe(info.dtype, shape)}"
        return InputError(cause, where=f"input {info.name!r}", fix=detail)

    if len(shape) != len(info.shape):
        raise mismatch()
    for extent, size in zip(info.shape, shape, strict=True):
        if isinstance(extent, int):
            if extent != size:
                raise mismatch()
        elif extent not in _PLACEHOLDERS:
            earlier, source = sizes.setdefault(extent, (size, info.name))
            if earlier != size:
                raise mismatch(f"{extent} is {earlier} in input {source!r}")

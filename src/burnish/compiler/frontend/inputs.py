"""Works out the shapes of a model's inputs, from what the file declares and the user's `dims` and `shapes`."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from onnx import ValueInfoProto

from burnish.compiler.ir.index import MAX_EXTENT, Index, Shape, Symbol
from burnish.errors import ModelError, OptionError, UnderspecifiedError, suggest
from burnish.options import Dims, Shapes


def input_shapes(
    inputs: Sequence[ValueInfoProto], dims: Dims, shapes: Shapes, limits: Mapping[str, tuple[int, int]]
) -> dict[str, Shape]:
    """Return each input's shape. A dimension that stays free is a Symbol, shared by all that have its name."""
    for option, given_values in (("dims", dims), ("shapes", shapes)):
        if not isinstance(given_values, Mapping):
            raise OptionError(f"{option} must be a dict by name, not {given_values!r}")
    declared = {value.name: _declared(value) for value in inputs}
    names = dict.fromkeys(extent for shape in declared.values() for extent in shape or () if isinstance(extent, str))
    bounds = {}
    for name, given in dims.items():
        if name not in names:
            raise OptionError(f"the model has no dimension named {name!r}", fix=suggest(str(name), names))
        bounds[name] = _bounds(name, given)
    for name, given_shape in shapes.items():
        if name not in declared:
            raise OptionError(f"the model has no input named {name!r}", fix=suggest(str(name), declared))
        declared[name] = _fix_shape(name, declared[name], given_shape, bounds)

    for name, (lowest, highest) in limits.items():
        low, high = bounds.get(name, (lowest, highest))
        if high < lowest or low > highest:
            raise OptionError(
                f"the model was exported for sizes from {lowest} to {highest}", where=f"dimension {name!r}"
            )
        bounds[name] = max(low, lowest), min(high, highest)

    def extent(entry: int | str) -> Index:
        if isinstance(entry, int):
            return entry
        low, high = bounds.get(entry, (0, MAX_EXTENT))
        return low if low == high else Symbol(entry, low, high)

    result = {}
    for name, shape in declared.items():
        if shape is None:
            raise UnderspecifiedError(
                "the model does not give its rank", where=f"input {name!r}", fix="set it with --shape"
            )
        result[name] = tuple(map(extent, shape))
    return result


def _declared(value: ValueInfoProto) -> list[int | str] | None:
    """Return each dimension's size or name, or None if the rank is unknown.

    A dimension that has neither is named after its input and axis, as in `mask[0]`.
    """
    if not value.type.HasField("tensor_type"):
        raise ModelError("only tensors are supported, not sequences, maps or optionals", where=f"input {value.name!r}")
    if not value.type.tensor_type.HasField("shape"):
        return None
    shape: list[int | str] = []
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            shape.append(f"{value.name}[{axis}]" if dim.dim_param in ("", "?", "None", "-1") else dim.dim_param)
    return shape


def _is_size(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) <= MAX_EXTENT


def _bounds(name: str, given: int | tuple[int, int]) -> tuple[int, int]:
    pair = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or not all(map(_is_size, pair)) or pair[0] > pair[1]:
        raise OptionError(
            f"{given!r} is not a size or a range of sizes",
            where=f"dimension {name!r}",
            fix="give a whole number from 0 to 2**40, or two in rising order",
        )
    return int(pair[0]), int(pair[1])


def _fix_shape(
    name: str, declared: list[int | str] | None, given: Sequence[int], bounds: dict[str, tuple[int, int]]
) -> list[int | str]:
    """Check a whole shape against the declared one, and fix its named dimensions for the other inputs too."""
    where = f"the shape given for input {name!r}"
    if not isinstance(given, tuple | list) or not all(map(_is_size, given)):
        raise OptionError(f"{given!r} is not a sequence of sizes", where=where)
    sizes = [int(size) for size in given]
    if declared is not None and len(declared) != len(sizes):
        raise OptionError(f"it is {sizes}, but the model declares {declared}", where=where)
    for entry, size in zip(declared or sizes, sizes, strict=True):
        if isinstance(entry, str):
            low, high = bounds.get(entry, (size, size))
            if not low <= size <= high:
                allowed = low if low == high else f"{low} to {high}"
                raise OptionError(f"it makes {entry!r} {size}, but another option makes it {allowed}", where=where)
            bounds[entry] = (size, size)
        elif entry != size:
            raise OptionError(f"it is {sizes}, but the model declares {declared}", where=where)
    return [*sizes]

"""Runs a model on the most general library that suits the inputs.

Usually one library, with every dimension left free, serves all runs. Some models compile only once more is known, such
as the value of an input that decides an axis, or which dimensions are 1. And some feeds break the model's declarations.
For those, a *variant* is compiled with that knowledge built in, when a run first needs it.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import prod
from typing import Any

from numpy.typing import NDArray

from burnish.compiler.ir.index import MAX_EXTENT
from burnish.errors import InputError, ModelError, UnderspecifiedError, UnsuitedShapesError
from burnish.inference.cache.cached_model import COMPILING, CachedModel
from burnish.inference.edits import UNEDITED, Edits
from burnish.inference.feeds import (
    Arrays,
    DeclaredInput,
    Feed,
    Inputs,
    check_feed,
    declare_input,
    edits_for,
    free_sizes,
)
from burnish.inference.notices import warn
from burnish.inference.pool import SessionPool, first_run_numbers
from burnish.options import Dims, Options
from burnish.runtime.session import Session
from burnish.runtime.signature import TensorInfo

MOST_VARIANTS = 32
LARGEST_FIXED_INPUT = 256  # In elements. A larger input is probably data, and would need a variant for every run.
_DATA_FIX = "work the shape out before the run, and give it to the model as an input of its own"


class FixedSizes(IntEnum):
    """How much a variant knows of the inputs' sizes. The more it knows, the fewer runs it serves."""

    NOTHING = 0
    ONES = 1  # which free dimensions are 0, which are 1, and which are larger
    LISTS = 2  # that, and the lengths of the vectors of integers, since the length of a list of sizes is a rank
    SHAPES = 3  # every size


@dataclass(frozen=True, slots=True)
class Specialisation:
    """The kinds of facts about a run that are built into its variant."""

    values: frozenset[str] = frozenset()  # the inputs that become constants
    fixed: FixedSizes = FixedSizes.NOTHING


@dataclass(slots=True)
class Learnt:
    """What earlier runs turned out to need: by the edits that their feeds took, or else by their sizes as well."""

    by_edits: dict[Edits, Specialisation] = field(default_factory=dict)
    by_sizes: dict[Hashable, Specialisation] = field(default_factory=dict)

    def copy(self) -> "Learnt":
        return Learnt(self.by_edits.copy(), self.by_sizes.copy())


class Variants:
    """The libraries of one model, each with its sessions. `run` picks one, or compiles another."""

    def __init__(self, model: CachedModel, options: Options) -> None:
        self._model: CachedModel | None = model
        self._options, self.summary = options, model.summary
        self.inputs = inputs = {each.name: declare_input(each, options.dims) for each in model.summary.inputs}
        self._edited_inputs: dict[Edits, Inputs] = {UNEDITED: inputs}
        self.learnt = Learnt()
        self._sessions: OrderedDict[Hashable, SessionPool] = OrderedDict()  # least recently used first
        self._warned = False
        self._first_runs = first_run_numbers()
        self._general: SessionPool | None = None  # of the library with no specialisation, if that compiles
        self.outputs: list[TensorInfo] | None = None  # of the general library
        required = [name for name, declared in inputs.items() if not declared.optional]
        try:
            compiled = model.compile(self._options_for(required, inputs))
        except UnderspecifiedError as error:
            _check_shape_inputs(error.inputs, inputs)
            spec = Specialisation(frozenset(error.inputs)) if error.inputs else Specialisation(fixed=FixedSizes.ONES)
            self.learnt.by_edits[UNEDITED] = spec
        else:
            self._general, self.outputs = SessionPool(compiled, self._first_runs), compiled.outputs
            if all(map(_takes_one_shape, inputs.values())):
                self._model = None  # No run can need a variant, so free the ONNX model and its weights.

    def run(self, output_names: Sequence[str] | None, feed: Feed, run_options: object = None) -> list[NDArray[Any]]:
        if self._general and not self.learnt.by_sizes:
            try:
                return self._general.run(output_names, feed, run_options)
            except UnsuitedShapesError:
                if not self._model:
                    raise
            except InputError:
                pass  # The library is stricter than onnxruntime. If the feed is really wrong, that is raised below.
        return self._run_variant(output_names, check_feed(feed, self.inputs), run_options)

    def general_session(self) -> Session:
        if self._general is None:
            raise ModelError("the model does not compile with its dimensions free", fix="`burnish compile` says why")
        return self._general.sessions[0]

    def _run_variant(
        self, output_names: Sequence[str] | None, arrays: Arrays, run_options: object
    ) -> list[NDArray[Any]]:
        """Specialise further and further until a variant serves this run, and remember what it took."""
        edits = edits_for(arrays, self.inputs)
        sizes = free_sizes(arrays, self._inputs_after(edits))
        by_ones = edits, tuple(min(size, 2) for size in sizes.values())
        by_shapes = tuple((name, array.shape) for name, array in arrays.items())
        learnt_for_sizes = self.learnt.by_sizes.get(by_shapes) or self.learnt.by_sizes.get(by_ones)
        first_spec = learnt_for_sizes or self.learnt.by_edits.get(edits, Specialisation())
        spec = first_spec
        unsuited: UnsuitedShapesError | None = None
        while True:
            try:
                session = self._session(arrays, edits, spec)
                rest = {name: array for name, array in arrays.items() if name not in spec.values}
                results = session.run(output_names, rest, run_options)
                break
            except UnsuitedShapesError as error:
                # A library may rule out rare sizes, such as a computed 0 in a Reshape's target, that a variant takes.
                if spec.fixed is FixedSizes.SHAPES or not self._model:
                    raise
                unsuited = unsuited or error
                try_ones = spec.fixed is FixedSizes.NOTHING and 1 in sizes.values()
                spec = replace(spec, fixed=FixedSizes.ONES if try_ones else FixedSizes.SHAPES)
            except ModelError as error:
                if more := self._specialise_further(spec, error, arrays, edits):
                    spec = more
                elif unsuited:
                    raise unsuited from error
                else:
                    raise
        if spec == first_spec:
            return results
        if not learnt_for_sizes and not unsuited:  # Only the compiler objected, and it would for any sizes.
            self.learnt.by_edits[edits] = replace(spec, fixed=min(spec.fixed, FixedSizes.ONES))
        if unsuited and spec.fixed is FixedSizes.SHAPES:
            # The variant that refused these shapes may still serve others with the same dimensions equal to 1.
            self.learnt.by_sizes[by_shapes] = spec
        elif spec.fixed is not FixedSizes.NOTHING:
            self.learnt.by_sizes[by_ones] = spec
        return results

    def _inputs_after(self, edits: Edits) -> Inputs:
        if edits not in self._edited_inputs:
            shapes = dict(edits.shapes)
            self._edited_inputs[edits] = self.inputs | {
                each.name: declare_input(replace(each, shape=list(shapes[each.name])), {})
                for each in self.summary.inputs
                if each.name in shapes
            }
        return self._edited_inputs[edits]

    def _specialise_further(
        self, spec: Specialisation, error: ModelError, arrays: Arrays, edits: Edits
    ) -> Specialisation | None:
        """The specialisation to try after a compilation has failed, or None if no other can help."""
        if isinstance(error, UnderspecifiedError):
            if names := (arrays.keys() & set(error.inputs)) - spec.values:
                _check_shape_inputs(names, self.inputs)
                return replace(spec, values=spec.values | names)
            if not error.inputs and spec.fixed is FixedSizes.NOTHING:
                return replace(spec, fixed=FixedSizes.ONES)
        if spec.fixed is FixedSizes.NOTHING and not edits.shapes:  # Edits free dimensions that an operator may refuse.
            return None
        if spec.fixed is FixedSizes.ONES and free_sizes(_lists(arrays), self._inputs_after(edits)):
            return replace(spec, fixed=FixedSizes.LISTS)
        return None if spec.fixed is FixedSizes.SHAPES else replace(spec, fixed=FixedSizes.SHAPES)

    def _session(self, arrays: Arrays, edits: Edits, spec: Specialisation) -> SessionPool:
        """Find or compile the variant that has these arrays' values and sizes built in, as far as `spec` says."""
        if self._general and spec == Specialisation() and edits == UNEDITED:
            return self._general
        values = {name: array for name, array in arrays.items() if name in spec.values}
        others = {name: array for name, array in arrays.items() if name not in values}
        for name, array in values.items():
            _refuse_large_value(name, array.size)
        inputs = self._inputs_after(edits)
        shapes = {name: array.shape for name, array in others.items() if spec.fixed is FixedSizes.SHAPES}
        sizes = free_sizes(others, inputs) if spec.fixed in (FixedSizes.ONES, FixedSizes.LISTS) else {}
        lengths = free_sizes(_lists(others), inputs) if spec.fixed is FixedSizes.LISTS else {}
        # A lower bound of 2 lets the compiler fold tests for 1, such as the If that torch exports for `squeeze`.
        dims: Dims = {name: size if size < 2 or name in lengths else (2, MAX_EXTENT) for name, size in sizes.items()}
        contents = tuple((name, x.shape, x.tobytes()) for name, x in values.items())
        key = (edits, tuple(dims.items()), tuple(shapes.items()), contents)
        with suppress(KeyError):  # no lock, so that a compilation does not hold up the runs that need none
            self._sessions.move_to_end(key)
            return self._sessions[key]
        with COMPILING:
            if (session := self._sessions.get(key)) is None:
                assert self._model
                options = self._options_for(others, inputs)
                constants = {name: array.copy() for name, array in values.items()}
                options = replace(options, dims={**options.dims, **dims}, shapes=shapes, values=constants)
                session = self._sessions[key] = SessionPool(self._model.compile(options, edits), self._first_runs)
                self._evict()
            return session

    def _options_for(self, names: Iterable[str], inputs: Inputs) -> Options:
        """Drop overrides of dimensions that these inputs lack. onnxruntime ignores them; the compiler would refuse."""
        present = {dim for name in names for dim in inputs[name].dim_names}
        return replace(self._options, dims={dim: size for dim, size in self._options.dims.items() if dim in present})

    def _evict(self) -> None:
        if len(self._sessions) <= MOST_VARIANTS:
            return
        self._sessions.popitem(last=False)
        if not self._warned:
            self._warned = True
            warn(
                f"burnish has compiled this model for over {MOST_VARIANTS} sets of input values or shapes, and each "
                "new set compiles it again; use fewer, or export the model with constants for those that decide shapes"
            )


def _lists(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if array.ndim == 1 and array.dtype.kind in "iu"}


def _takes_one_shape(declared: DeclaredInput) -> bool:
    """Whether every feed must have this input, in a shape that is known. A scalar may be given any array."""
    shape = declared.info.shape
    return bool(shape) and all(isinstance(size, int) for size in shape) and not (declared.optional or declared.unused)


def _check_shape_inputs(names: Iterable[str], inputs: Inputs) -> None:
    """Refuse, or warn of, inputs whose values decide a shape and may be large.

    This goes by the declared shapes, so that a test with small inputs already shows a problem with real ones.
    """
    for name in sorted(names):
        declared = inputs[name]
        shape = declared.info.shape
        fixed = [extent for extent in shape if isinstance(extent, int)]
        is_list_of_sizes = len(shape) == 1 and declared.info.dtype.kind in "iu"
        if len(fixed) == len(shape):
            _refuse_large_value(name, prod(fixed))
        elif declared.ranked and not is_list_of_sizes:
            warn(
                f"the contents of input {name!r} decide a shape, so burnish compiles the model for each value, "
                f"and refuses one of over {LARGEST_FIXED_INPUT} elements; {_DATA_FIX}"
            )


def _refuse_large_value(name: str, size: int) -> None:
    if size > LARGEST_FIXED_INPUT:
        raise ModelError(
            f"its contents decide a shape, and with {size} elements it is too large to compile for each value "
            f"(the limit is {LARGEST_FIXED_INPUT})",
            where=f"input {name!r}",
            fix=_DATA_FIX,
        )

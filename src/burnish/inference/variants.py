"""Runs a model on the most general library that suits the inputs, and compiles for values or shapes where it must."""

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from numpy.typing import ArrayLike, NDArray

from burnish.cache.models import COMPILING, CachedModel
from burnish.errors import InputError, ModelError, UnderspecifiedError
from burnish.inference.feeds import DeclaredInput, check_feed
from burnish.options import Options
from burnish.runtime.session import Session
from burnish.runtime.signature import TensorInfo

MOST_VARIANTS = 32
LARGEST_FIXED_INPUT = 256  # elements: anything larger is data, which would differ at every run
_SHAPE_CHECK_FAILED = "the inputs' shapes do not suit the model"

Arrays: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Needs:
    """What the compiler must be told about a run."""

    values: frozenset[str] = frozenset()
    shapes: bool = False


class Variants:
    def __init__(self, model: CachedModel, options: Options, inputs: Mapping[str, DeclaredInput]) -> None:
        self._model: CachedModel | None = model
        self._options, self._inputs = options, inputs
        self._required = {name for name, declared in inputs.items() if not declared.optional}
        self._needs: dict[frozenset[str], Needs] = {}  # by the names that are fed
        self._sessions: OrderedDict[Hashable, Session] = OrderedDict()  # least recently used first
        self._warned = False
        self._general: Session | None = None
        self.outputs: list[TensorInfo] | None = None  # known if one library serves every run
        try:
            compiled = model.compile(self._options_for(self._required))
        except UnderspecifiedError as error:
            self._needs[frozenset(self._required)] = Needs(frozenset(error.inputs), shapes=not error.inputs)
        else:
            self._general, self.outputs = compiled.session(), compiled.outputs
            fixed = all(isinstance(extent, int) for info in compiled.inputs for extent in info.shape)
            if fixed and self._required == inputs.keys():
                self._model = None  # no run can need another library, so the file's copy of the weights can go

    def run(self, output_names: Sequence[str] | None, feed: Mapping[str, ArrayLike]) -> list[NDArray[Any]]:
        try:
            if self._general and isinstance(feed, Mapping) and feed.keys() == self._required:
                return self._general.run(output_names, feed)
            return self._run_variant(output_names, check_feed(feed, self._inputs), fix_shapes=False)
        except InputError as error:
            if not str(error).startswith(_SHAPE_CHECK_FAILED):
                raise
            unsuited = error
        # A library takes two free dimensions that meet to be equal, but one may be a 1 that broadcasts.
        try:
            return self._run_variant(output_names, check_feed(feed, self._inputs), fix_shapes=True)
        except ModelError as error:
            raise unsuited from error

    def _run_variant(self, output_names: Sequence[str] | None, arrays: Arrays, fix_shapes: bool) -> list[NDArray[Any]]:
        fed = frozenset(arrays)
        known = self._needs.get(fed, Needs())
        needs = replace(known, shapes=known.shapes or fix_shapes)
        while True:
            try:
                session = self._session(arrays, needs)
                break
            except UnderspecifiedError as error:
                more = Needs(needs.values | (fed & set(error.inputs)), needs.shapes or not error.inputs)
                if more == needs:
                    raise
                needs = more
        if not fix_shapes:
            self._needs[fed] = needs
        return session.run(output_names, {name: x for name, x in arrays.items() if name not in needs.values})

    def _session(self, arrays: Arrays, needs: Needs) -> Session:
        values = {name: array for name, array in arrays.items() if name in needs.values}
        shapes = {name: array.shape for name, array in arrays.items() if needs.shapes and name not in values}
        for name, array in values.items():
            _refuse_data(name, array)
        key = (tuple(arrays), tuple(shapes.items()), tuple((name, x.shape, x.tobytes()) for name, x in values.items()))
        with suppress(KeyError):  # no lock, so that a compilation does not hold up the runs that need none
            self._sessions.move_to_end(key)
            return self._sessions[key]
        with COMPILING:
            if (session := self._sessions.get(key)) is None:
                session = self._sessions[key] = self._compile(arrays, values, shapes)
                self._evict()
            return session

    def _compile(self, arrays: Arrays, values: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> Session:
        assert self._model
        constants = {name: array.copy() for name, array in values.items()}
        options = replace(self._options_for(arrays.keys() - values.keys()), shapes=shapes, values=constants)
        return self._model.compile(options, overridden=arrays.keys() - self._required).session()

    def _options_for(self, inputs: Iterable[str]) -> Options:
        """The compiler refuses a dimension that none of its inputs has, which onnxruntime ignores."""
        present = {dim for name in inputs for dim in self._inputs[name].dim_names}
        return replace(self._options, dims={dim: size for dim, size in self._options.dims.items() if dim in present})

    def _evict(self) -> None:
        if len(self._sessions) <= MOST_VARIANTS:
            return
        self._sessions.popitem(last=False)
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"burnish has compiled this model for over {MOST_VARIANTS} sets of input values or shapes, and each "
                "new set compiles it again; use fewer, or export the model with constants for those that decide shapes",
                stacklevel=6,
            )


def _refuse_data(name: str, array: NDArray[Any]) -> None:
    if array.size > LARGEST_FIXED_INPUT:
        raise ModelError(
            f"its contents decide a shape, and with {array.size} elements it is too large to compile for each value "
            f"(the limit is {LARGEST_FIXED_INPUT})",
            where=f"input {name!r}",
            fix="work the shape out before the run, and give it to the model as an input of its own",
        )

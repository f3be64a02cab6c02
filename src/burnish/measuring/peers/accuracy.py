"""How far a library's results are from onnxruntime's, and made-up inputs to measure that on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.errors import BadValueError, DeviceError, InputError, RunError
from burnish.measuring.time_limit import warning_after
from burnish.model import CompiledModel, manifest_of

PATIENCE_S = 10
_FIX = "give real ones with --inputs"


def relative_error(got: NDArray[Any], want: NDArray[Any]) -> float:
    """Return max |got - want| / max |want|; or infinity if a shape, type, integer, NaN or infinity differs."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return math.inf
    if want.dtype.kind in "iub":
        return 0.0 if np.array_equal(got, want) else math.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    return float(np.abs(got[finite] - want[finite]).max(initial=0) / (np.abs(want[finite]).max(initial=0) or 1))


def random_inputs(model: CompiledModel, sizes: Mapping[str, int]) -> dict[str, NDArray[Any]]:
    """Return seeded inputs: normally distributed floats, and integers of 0 and 1, which suit indices and masks."""
    random, feeds = np.random.default_rng(0), {}
    for info in model.inputs:
        shape = [sizes[extent] if isinstance(extent, str) else extent for extent in info.shape]
        values = random.random(shape) < 0.75 if info.dtype.kind in "iub" else random.standard_normal(shape)
        feeds[info.name] = np.asarray(values, info.dtype)
    return feeds


def made_up_inputs(model: CompiledModel, batch: int, lengths: Sequence[int]) -> dict[str, NDArray[Any]]:
    """Return random inputs on which the model runs.

    A free dimension that leads an input gets the size `batch`. The others get the first of `lengths` that works.
    """
    bounds = manifest_of(model).dims
    leading = {info.shape[0] for info in model.inputs if info.shape}
    other_failure: RunError | None = None
    too_long = f"a run on made-up inputs has taken {PATIENCE_S:g} s so far, and a Loop may never end on them"
    with model.session() as session:
        for length in lengths:
            sizes = {name: min(max(batch if name in leading else length, lo), hi) for name, (lo, hi) in bounds.items()}
            feeds = random_inputs(model, sizes)
            try:
                with warning_after(PATIENCE_S, f"{too_long}; if it goes on, press Ctrl-C and {_FIX}"):
                    session.run(None, feeds)
                return feeds
            except DeviceError:  # a crash, which is a RunError too
                raise
            except (InputError, BadValueError) as error:
                refusal = error
            except RunError as error:  # such as a lack of memory, which a later length may avoid
                other_failure = error
    if other_failure:
        raise RunError(str(other_failure), fix=f"if the made-up inputs are the cause, {_FIX}") from other_failure
    raise InputError(f"made-up inputs do not suit this model ({refusal})", fix=_FIX)

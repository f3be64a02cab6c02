"""Chooses the next token from its logits."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.errors import OptionError, RunError

_FIRST_CANDIDATES = 256  # top-p sorts so many of the likeliest tokens first, and all only if those are not enough


class Sampler:
    temperature: float
    top_k: int
    top_p: float
    random: np.random.Generator

    def __init__(self, temperature: float, top_k: int, top_p: float, seed: int | None) -> None:
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise OptionError(f"temperature must be a number from 0, not {temperature!r}")
        if not isinstance(top_k, Integral) or top_k < 0:
            raise OptionError(f"top_k must be a whole number from 0, not {top_k!r}")
        if not isinstance(top_p, Real) or not 0 < top_p <= 1:
            raise OptionError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise OptionError(f"seed must be a whole number from 0, not {seed!r}")
        self.temperature, self.top_k, self.top_p = float(temperature), int(top_k), float(top_p)
        self.random = np.random.default_rng(seed)

    def choose(self, logits: NDArray[Any]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise RunError(f"the model's largest logit is {logits[best]}")
        if self.temperature == 0:
            return best
        tokens = _likeliest(logits, self.top_k) if self.top_k else np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - float(logits[best])) / self.temperature)
        if self.top_p < 1:
            wanted = self.top_p * weights.sum()
            order = _likeliest(weights, _FIRST_CANDIDATES)
            if weights[order].sum() < wanted:
                order = _likeliest(weights, len(weights))
            order = order[: np.searchsorted(weights[order].cumsum(), wanted) + 1]
            tokens, weights = tokens[order], weights[order]
        totals = weights.cumsum()
        return int(tokens[np.searchsorted(totals, self.random.random() * totals[-1], side="right")])


def _likeliest(scores: NDArray[Any], count: int) -> NDArray[Any]:
    """The positions of the `count` highest scores, the highest first."""
    some = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    return some[np.argsort(-scores[some], kind="stable")]

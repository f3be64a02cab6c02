"""Tensors whose rank only the run knows, because the branches of an If give different ones.

PyTorch exports `x.squeeze(0)` in that way, and also the placeholders that `break` and `continue` leave. Such a tensor
is kept as one optional tensor for each rank. A node that reads it becomes an If with a branch for each rank, and so on,
until some node gives the same rank either way:

    a = If(c, squeeze(x), x);  y = Reshape(a, s)    becomes    y = If(c, Reshape(squeeze(x), s), Reshape(x, s))
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NoReturn

from burnish.compiler.frontend.builder import MAX_RANK
from burnish.compiler.frontend.context import Context, ImpossibleSizesError
from burnish.compiler.frontend.control_flow import Branch, Surroundings, branch_on, require_that
from burnish.compiler.frontend.forms import join_values
from burnish.compiler.frontend.values import NOTHING, AnyRank, Maybe, Value
from burnish.compiler.ir.expr import TRUE, Expr, Tensor
from burnish.compiler.ir.scalars import INT64
from burnish.errors import ModelError, UnderspecifiedError


def _key(x: Tensor) -> tuple[int, int]:
    """Return the rank of `x`, and its length if it may be a shape, since that is the rank of some later tensor."""
    may_be_shape = x.rank == 1 and x.dtype == INT64
    return x.rank, x.size if may_be_shape and isinstance(x.size, int) and x.size <= MAX_RANK else -1


def _options(value: Value) -> dict[tuple[int, int], Maybe]:
    options = value.options if isinstance(value, AnyRank) else [(TRUE, value)] if isinstance(value, Tensor) else []
    return {_key(x): Maybe(is_present, x) for is_present, x in options}


def join_ranks(
    node: Context,
    outside: Surroundings,
    branches: Sequence[Branch[Value]],
    refuse: Callable[[], NoReturn],
    *,
    keeps_shapes_apart: bool = False,
) -> list[Value]:
    """As `join_values`, but tensors may differ in rank. `refuse` is called if such a rank must ever be fixed.

    With `keeps_shapes_apart`, two shapes of different lengths do not become one list of a late length.
    """

    def keys_of(pair: Sequence[Value]) -> list[tuple[int, int]]:
        """List the options of the joined value, or none if it is a plain one."""
        keys = sorted({key for value in pair for key in _options(value)})
        has_one_rank = all(isinstance(x, Tensor) and x.rank == keys[0][0] for x in pair)
        are_shapes = keeps_shapes_apart and len(keys) > 1 and all(length >= 0 for _, length in keys)
        return keys if all(map(_options, pair)) and (are_shapes or not has_one_rank) else []

    def spread(value: Value, keys: Sequence[tuple[int, int]]) -> list[Value]:
        return [_options(value).get(key, NOTHING) for key in keys] or [value]

    def gathered(count: int) -> Value:
        options = ((x.is_present, x.content) for x in islice(joined, count) if isinstance(x, Maybe))
        return AnyRank([(flag, x) for flag, x in options if isinstance(x, Tensor)], refuse) if count else next(joined)

    all_keys = list(map(keys_of, zip(*(branch.results for branch in branches), strict=True)))
    branches = [
        replace(branch, results=[x for pair in zip(branch.results, all_keys, strict=True) for x in spread(*pair)])
        for branch in branches
    ]
    joined = iter(join_values(node, outside, branches, refuse))
    return [gathered(len(keys)) for keys in all_keys]


class _RankRefused(ImpossibleSizesError):
    def __init__(self, error: ModelError) -> None:
        super().__init__(str(error))
        self.error = error


def for_each_rank(node: Context, x: AnyRank, define: Callable[[Value], Sequence[Value]]) -> Sequence[Value]:
    """Branch on whether `x` is its first option. `define` gets that tensor, and then the other options.

    If `define` refuses one of the two, a run that meets it fails. If it refuses both, so is the model.
    """

    def side(options: Sequence[tuple[Expr, Tensor]]) -> Sequence[Value]:
        try:
            return define(replace(x, options=options) if len(options) > 1 else options[0][1])
        except UnderspecifiedError:
            raise
        except ModelError as error:
            raise _RankRefused(error) from None

    is_first, first = x.options[0]
    sides = {
        f"its input has the shape {list(first.shape)}": partial(side, x.options[:1]),
        f"its input has another shape than {list(first.shape)}": partial(side, x.options[1:]),
    }
    try:
        return branch_on(node, is_first, sides, partial(join_ranks, node, refuse=x.refuse, keeps_shapes_apart=True))
    except _RankRefused as refusal:
        raise refusal.error from None


def with_rank(node: Context, x: AnyRank, rank: int, what: str) -> Tensor:
    """Require `x` to have `rank` in each run."""
    options = [(is_present, each) for is_present, each in x.options if each.rank == rank]
    if len(options) != 1:
        x.refuse()
    require_that(node, options[0][0], f"{what} must keep its rank of {rank}")
    return options[0][1]

"""The CPUs' dot-product instructions for narrow operands, and how 8-bit products are fitted to a target's.

Each multiplies the elements that fit in 32 bits, and adds the products to a 32-bit total. `ir/scalars.py` has their
meaning, and `codegen/dots.py` their machine code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from burnish.compiler.graph.axes import dense_stage
from burnish.compiler.graph.families import contraction_operands, unconverted
from burnish.compiler.ir.evaluate import evaluate
from burnish.compiler.ir.expr import Expr, Load, Lookup, Op, Reduce, Tensor, cast, op
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import Symbol, Var, extents, flatten, nominal, product
from burnish.compiler.ir.node import contains
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.scalars import INT8, INT16, INT32, UINT8, Array
from burnish.compiler.schedule.contraction import saturation
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.target import Target

_SIGN_BIT = 128


def for_target(stages: Sequence[Stage], target: Target) -> tuple[tuple[Stage, ...], dict[Tensor, Recipe]]:
    """Rewrite each product of uint8 and int8 for the best instruction that the target has. The sums stay exact.

    Without one for these types, x86 keeps the bytes if it can (saturation.py), and `a` is made signed for Arm's `sdot`.
    Otherwise both operands are widened to int16.
    Weights that other variants share stay bytes, and are widened as they are read.
    """
    done: list[Stage] = []
    recipes: dict[Tensor, Recipe] = {}
    for stage in stages:
        if stage.family == "contraction":
            a, b = map(unconverted, contraction_operands(stage))
            is_usual = (a.dtype, b.dtype) == (UINT8, INT8)
            is_swapped = (a.dtype, b.dtype) == (INT8, UINT8)  # as when the model's first operand is the constant
            must_convert = is_swapped or (is_usual and not _keeps_bytes(stage, target))
            if must_convert and is_usual and "dotprod" in target.features and (sums := _ColumnSums.of(stage)):
                offsets = Tensor(f"offsets{len(recipes)}", (product(sums.shape),), INT32, "constant")
                recipes[offsets] = sums
                signed = _converted(done, stage, lambda x: cast(op("xor", x, _SIGN_BIT), INT8))
                stage = _with_sum(stage, signed, b, offsets[(flatten(sums.axes, sums.shape),)])
            elif must_convert:
                wide = _converted(done, stage, lambda x: cast(x, INT16))
                stage = _with_sum(stage, wide, b if is_usual and target.shares_weights else cast(b, INT16))
        done.append(stage)
    return tuple(done), recipes


def _keeps_bytes(stage: Stage, target: Target) -> bool:
    operands = Operands.of(stage)
    if saturation.is_needed(operands, target):
        return saturation.can_test(operands) and not stage.often_saturates
    return target.multiplies_bytes


def _with_sum(stage: Stage, a: Expr, b: Expr, offset: Expr | None = None) -> Stage:
    total = Reduce("add", stage.inner_axes, Op("mul", (cast(a, INT32), cast(b, INT32))))
    return stage.substitute({stage.reductions[0]: total if offset is None else total + offset})


def _converted(before: list[Stage], stage: Stage, convert: Callable[[Expr], Expr]) -> Expr:
    """Return the stage's operand `a`, converted, and change the list of the stages `before` it to suit.

    The product reads each element many times. So if possible, the stage that writes `a` converts it, or a new one does.
    """
    a = unconverted(contraction_operands(stage)[0])
    assert isinstance(a, Load)
    touched = product(axis.extent for axis in stage.axes + stage.inner_axes if axis in a.free)
    if not before and nominal(a.tensor.size) <= 4 * nominal(touched):  # not a small slice of a large tensor
        each = Var(a.tensor.size, "i0")
        before.append(dense_stage("converted", (each,), convert(a.tensor[each]), "map"))
    elif before and [load for load in stage.loads if load.tensor is before[-1].output] == [a]:
        body = convert(before[-1].body)
        before[-1] = replace(
            before[-1], output=Tensor(a.tensor.name, a.tensor.shape, body.dtype, "variable"), body=body
        )
    else:
        return convert(a)
    return Load(before[-1].output, a.indices)


@dataclass(frozen=True, slots=True)
class _ColumnSums(Recipe):
    """What a product loses when 128 is taken from each element of `a`: 128 times the sum of each column of `b`."""

    element: Expr
    axes: tuple[Var, ...]  # of the batch and the columns
    depth: tuple[Var, ...]

    @staticmethod
    def of(stage: Stage) -> "_ColumnSums | None":
        b = unconverted(contraction_operands(stage)[1])
        axes = tuple(axis for axis in stage.axes if axis in b.free)
        is_known = not contains((Symbol, Lookup), b, *extents(axes + stage.inner_axes))
        if isinstance(b, Load) and b.tensor.role == "constant" and is_known:
            return _ColumnSums(b.tensor, b, axes, stage.inner_axes)
        return None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(nominal, extents(self.axes)))

    def apply(self, weights: Array) -> Array:
        values = evaluate(self.element, self.axes + self.depth, {self.tensor: weights.reshape(-1)})
        return np.asarray(values.reshape(*self.shape, -1).sum(-1, dtype=np.int32) * _SIGN_BIT)

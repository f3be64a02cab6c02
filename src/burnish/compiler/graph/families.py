"""Sorts reductions into kernel families, by the structure of their indices alone.

contraction    reduce_add(a[m, k] * b[k, n] for k)    an axis N that only `b` has: MatMul, Conv
window         reduce_max(x[2*i + k] for k)           an index with both kinds of axis: pooling, depthwise Conv
row            reduce_add(x[i, k] for k)              any other reduction

The front end marks the family "strips" itself: a product that decodes its weights as it goes.
"""

from dataclasses import replace

from burnish.compiler.ir.expr import Cast, Expr, Load, Op, Reduce, Tensor
from burnish.compiler.ir.graph import Graph, Stage
from burnish.compiler.ir.index import Var
from burnish.compiler.ir.node import Node, find, free_in


def classify(graph: Graph) -> Graph:
    """Mark each reduction as a contraction, a window or a row. The layout pass may still swap the last two."""
    return graph.with_stages(map(_classify, graph.stages))


def _classify(stage: Stage) -> Stage:
    reduction = stage.body
    if not isinstance(reduction, Reduce) or stage.family == "strips":
        return stage
    sliding = _sliding_axes(stage)
    match reduction:
        case Reduce("add", axes, Op("mul", (a, b))) if all(isinstance(unconverted(x), Load) for x in (a, b)):
            # The second operand gives the columns (N), along which vectors run. It has to be packed, and so a
            # constant is preferred, which is packed at compile time.
            pairs = [(a, b), (b, a)]
            if _is_constant(a) and not _is_constant(b):
                pairs.reverse()
            for rows, columns in pairs:
                own = _own_axes(stage, columns, rows)
                reused = _own_axes(stage, rows, columns) or _is_constant(columns)
                if own and reused and sliding.isdisjoint(own):
                    return replace(stage, body=Reduce("add", axes, Op("mul", (rows, columns))), family="contraction")
    return replace(stage, family="window" if sliding else "row")


def unconverted(operand: Expr) -> Expr:
    """Strip the cast with which a quantised operand is widened as it is loaded."""
    return operand.operand if isinstance(operand, Cast) else operand


def _is_constant(operand: Expr) -> bool:
    return all(tensor.role == "constant" for tensor in find(Tensor, operand))


def _own_axes(stage: Stage, operand: Expr, other: Expr) -> list[Var]:
    """The output axes on which `operand` depends and `other` does not."""
    return [axis for axis in stage.axes if axis in operand.free and axis not in other.free]


def _sliding_axes(stage: Stage) -> set[Node]:
    """The output axes that share an index with a reduced axis, as `i` does in the sliding window x[2*i + k]."""
    inner = set(stage.inner_axes)
    indices = [index for load in stage.loads for index in load.indices]
    return {axis for index in indices if not inner.isdisjoint(free_in(index)) for axis in free_in(index) - inner}


def column_axes(stage: Stage) -> list[Var]:
    """The N axes of a contraction: those on which only its second operand depends."""
    rows, columns = contraction_operands(stage)
    return _own_axes(stage, columns, rows)


def weight_axes(stage: Stage) -> list[Var]:
    """The output axes on which the constants in a stage's reduction depend."""
    weights = [load for load in find(Load, *stage.reductions) if load.tensor.role == "constant"]
    return [axis for axis in stage.axes if any(axis in load.free for load in weights)]


def contraction_operands(stage: Stage) -> tuple[Expr, Expr]:
    """Return `a` and `b` of a contraction's reduce_add(a * b)."""
    (reduction,) = stage.reductions
    assert isinstance(reduction.body, Op)
    rows, columns = reduction.body.operands
    return rows, columns

"""Turns values that only the run knows into late symbols, which the passes can use as they use free dimensions.

n = count_of_boxes[0];  y = zeros(n)    becomes    size0_source[0] = count_of_boxes[0];  y: float32[size0]
"""

from collections.abc import Sequence

import numpy as np

from burnish.compiler.frontend.builder import SHAPE_LIKE, GraphBuilder, points
from burnish.compiler.ir.expr import TRUE, Const, Expr, Load, Op, Tensor, cast, index_of, op
from burnish.compiler.ir.graph import Origin, Stage, enclosing
from burnish.compiler.ir.index import MAX_EXTENT, Index, LateSymbol, extents, nominal, product
from burnish.compiler.ir.node import Node, rewrite, substitute
from burnish.compiler.ir.scalars import INT64

LONGEST_TRACE = 24  # stages through which an element is followed back


def new_symbol(builder: GraphBuilder, fault: str = "", low: int = 0, high: int = MAX_EXTENT) -> LateSymbol:
    """Make a late symbol, to which `assign` must give a value before anything uses it."""
    source = builder.tensor((1,), INT64, "")
    builder.late_symbols.append(LateSymbol(f"size{len(builder.late_symbols)}", low, high, source, fault))
    return builder.late_symbols[-1]


def assign(builder: GraphBuilder, source: Tensor, value: Expr, origin: Origin) -> None:
    builder.write([Stage(source, (), (0,), cast(value, INT64), origins=(origin,))])


def late_size(builder: GraphBuilder, value: Expr, origin: Origin, what: str, high: int = MAX_EXTENT) -> Index:
    """Return an extent that equals `value`. If that is negative or beyond `high`, the run fails."""
    value = cast(value, INT64)
    match value:
        case Op("max", (inner, Const(value=0))) if found := _find(builder, inner):
            return found
    return _find(builder, value) or _define(builder, value, origin, f"{origin}: its {what} is out of range", 0, high)


def late_index(builder: GraphBuilder, value: Expr, origin: Origin) -> Index:
    """Return an index that equals `value`, or has its sign and is beyond every axis, as a Slice's end may be."""
    value = cast(value, INT64)
    match value:
        # With an offset kept outside the symbol, x[n : n + 3] is seen to span 3 elements.
        case Op("add" | "sub" as name, (a, b)) if (offset := _offset(b)) is not None:
            return late_index(builder, a, origin) + (offset if name == "add" else -offset)
        case Op("add", (a, b)) if (offset := _offset(a)) is not None:
            return late_index(builder, b, origin) + offset
    bound = 2 * MAX_EXTENT
    clamped = op("min", op("max", value, -bound), bound)
    return _find(builder, value) or _find(builder, clamped) or _define(builder, clamped, origin, "", -bound, bound)


def _offset(value: Expr) -> Index | None:
    index = index_of(value)
    return None if isinstance(index, int) and abs(index) >= MAX_EXTENT else index


def _find(builder: GraphBuilder, value: Expr) -> LateSymbol | None:
    """Find a symbol for `value` among those that were defined in the current region or one around it."""
    known = builder.symbols_by_value
    return next(filter(None, (known.get((value, region)) for region in (None, *enclosing(builder.region)))), None)


def _define(builder: GraphBuilder, value: Expr, origin: Origin, fault: str, low: int, high: int) -> LateSymbol:
    symbol = builder.symbols_by_value[value, builder.region] = new_symbol(builder, fault, low, high)
    assign(builder, symbol.source, value, origin)
    return symbol


def traced_elements(builder: GraphBuilder, tensor: Tensor) -> list[Expr]:
    """Return the elements of a tensor of fixed shape, each followed back to the loads of data that it needs.

    A shape is often joined from constants, free dimensions and one size from data. Only that one should become late.
    """
    found: dict[Load, Expr] = {}

    def trace(node: Node, stages_left: int) -> Expr | None:
        if not isinstance(node, Load) or not all(isinstance(index, int) for index in node.indices):
            return None
        if node not in found:
            element = builder.known_element(node)
            if element is None and stages_left:
                element = _definition(builder.small_tensors.get(node.tensor, ()), node)
                element = rewrite(element, lambda inner: trace(inner, stages_left - 1))
            found[node] = node if element is None or element.depth > SHAPE_LIKE else element
        return found[node]

    places = np.ndindex(*map(nominal, tensor.shape))
    return [rewrite(tensor[place], lambda node: trace(node, LONGEST_TRACE)) for place in places]


def _definition(stages: Sequence[Stage], load: Load) -> Expr | None:
    """Return the expression that `stages` store at the place of `load`, if they are plain maps."""
    if any(stage.family != "map" or stage.inner_axes or stage.where is not TRUE for stage in stages):
        return None
    for stage in stages:
        if isinstance(product(extents(stage.axes)), int):
            for point in points(stage.axes):
                if substitute(stage.index, point) == load.indices:
                    return substitute(stage.body, point)
    return None

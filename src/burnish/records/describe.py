"""Describes a kernel's work in words and numbers. The text is a key in users' databases: its form must not change.

    contraction 128x96 over 64: f32[96,1,0] = const f32[0,1,0] const f32[0,1,96] f32[64,0,1]; add mul reduce_add

Each stage gives its family, its extents and those that it reduces or sweeps over; then the type and the stride along
each of those axes for its output and its operands; then its other operations. A free extent or stride is given as its
range.
"""

from collections import Counter
from functools import lru_cache

from burnish.compiler.ir.expr import Cast, Expr, Guard, Inside, Load, Lookup, Op, Reduce
from burnish.compiler.ir.graph import Stage
from burnish.compiler.ir.index import MAX_EXTENT, Index, Symbol, extents, nominal, product, stride
from burnish.compiler.ir.node import contains, find, substitute
from burnish.compiler.ir.program import Kernel
from burnish.compiler.ir.scalars import DType
from burnish.compiler.ir.sweeps import PrefixScan
from burnish.compiler.schedule.contraction.operands import Operands
from burnish.records.record import Work
from burnish.target import Target


def describe_cpu(target: Target) -> str:
    return f"{target.name}/{target.cpu}"


@lru_cache(maxsize=1024)
def describe(kernel: Kernel) -> Work:
    suffix = "" if kernel.exact else " | any algorithm"
    if any(stage.often_saturates for stage in kernel.stages):  # which changes the decisions that it has
        suffix += " | large bytes"
    main = max(kernel.stages, key=lambda stage: (stage.family == "contraction", nominal(stage.points)))
    form = " | ".join(f"{stage.family} {describe_type(stage.body.dtype)}" for stage in kernel.stages)
    free = " | free" if contains(Symbol, *(stage.points for stage in kernel.stages)) else ""
    return Work(" | ".join(map(_describe_stage, kernel.stages)) + suffix, form + suffix + free, _sizes(main))


def _sizes(stage: Stage) -> tuple[int, ...]:
    """Return the stage's batch, M, N and K, or the nearest equivalents if it is not a contraction."""
    if stage.family == "contraction":
        return Operands.of(stage).sizes
    *rest, rows, columns = (1, 1, *extents(stage.outer_axes))
    return tuple(max(nominal(size), 1) for size in (product(rest), rows, columns, product(extents(stage.inner_axes))))


def _describe_stage(stage: Stage) -> str:
    inner_axes = stage.inner_axes if stage.sweep is None else (stage.sweep.place,)
    axes = (*stage.outer_axes, *inner_axes)

    def access(load: Load) -> str:
        steps = (stride(load.indices[0], axis) for axis in axes)
        kind = "const " if load.tensor.role == "constant" else ""
        if contains(Lookup, load):
            kind += "gathered "
        strides = ",".join("?" if step is None else describe_extent(step) for step in steps)
        return f"{kind}{describe_type(load.dtype)}[{strides}]"

    shape, depth = ("x".join(map(describe_extent, extents(group))) for group in (stage.outer_axes, inner_axes))
    operations = Counter(name for node in find(Expr, stage.body) if (name := _operation(node)))
    reduction = f" over {depth}" if depth else ""
    output = access(Load(stage.output, stage.index))
    operands = " ".join(sorted(map(access, stage.loads)))
    counted = " ".join(f"{name}*{count}" if count > 1 else name for name, count in sorted(operations.items()))
    return f"{stage.family} {shape or 1}{reduction}: {output} = {operands}; {counted}".strip()


def _operation(node: Expr) -> str:
    match node:
        case Op(name):
            return name
        case Reduce(operation):
            return f"reduce_{operation}"
        case PrefixScan():
            return f"scan_{node.operation}"
        case Cast():
            return f"to_{describe_type(node.dtype)}"
        case Guard(Inside(index, extent)):
            return f"pad({-nominal(index)},{describe_extent(extent)})" if not contains(Symbol, index) else "pad"
    return "guard" if isinstance(node, Guard) else ""


def describe_type(dtype: DType) -> str:
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")


def describe_extent(value: Index) -> str:
    """Describe an index by its range, as in "(1..512)" or "(1..)", so that dimensions' names do not matter."""
    symbols = find(Symbol, value)
    low, high = (nominal(substitute(value, {s: getattr(s, end) for s in symbols})) for end in ("low", "high"))
    if not symbols:
        return str(low)
    is_bounded = abs(high) < MAX_EXTENT >> 12  # an unbounded dimension stays above this when divided by a stride
    return f"({low}..{high})" if is_bounded else f"({low}..)"

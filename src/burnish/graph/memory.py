"""Plans the arena in which a session keeps its intermediate tensors."""

from dataclasses import replace

from burnish.ir.expr import Tensor
from burnish.ir.index import Index, maximum, nominal
from burnish.ir.program import Arena, Program

LARGE_EXTENT = 1021  # free dimensions are planned for as large, since that is when memory matters
SLOTS_COMPARED = 32  # keeps planning linear in a graph with thousands of live tensors


def plan_memory(program: Program) -> Program:
    """Give each intermediate a slot that is free while it lives. A slot is as large as its largest tenant.

    Sizes stay symbolic, so one plan serves every shape: each run only adds up the slots' sizes.
    """
    ports = {port.tensor.flat for port in program.graph.inputs + program.graph.outputs}
    last_use = {tensor: step for step, call in enumerate(program.calls) for tensor in call.arguments}
    slots: dict[Tensor, int] = {}
    sizes: list[Index] = []
    free: list[int] = []
    for step, call in enumerate(program.calls):
        own = [tensor for tensor in call.arguments if tensor.role == "variable" and tensor not in ports]
        for tensor in own:
            if tensor not in slots:
                size = tensor.size * tensor.dtype.itemsize
                if not free:
                    free.append(len(sizes))
                    sizes.append(size)
                slots[tensor] = slot = _best_fit(free, sizes, size)
                free.remove(slot)
                sizes[slot] = maximum(sizes[slot], size)
        free += [slots[tensor] for tensor in own if last_use[tensor] == step]
    return replace(program, arena=Arena(tuple(sizes), slots))


def _best_fit(free: list[int], sizes: list[Index], wanted: Index) -> int:
    """The slot that must grow least, then the tightest, then the one freed last, which is still in the cache."""

    def misfit(slot: int) -> tuple[int, int]:
        spare = nominal(sizes[slot] - wanted, LARGE_EXTENT)
        return max(-spare, 0), spare

    return min(reversed(free[-SLOTS_COMPARED:]), key=misfit)

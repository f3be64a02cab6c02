"""A model as the runtime sees it: calls to kernels, on tensors that each have a place in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from burnish.ir.expr import Tensor
from burnish.ir.graph import Graph, Origin, Region, Stage
from burnish.ir.index import Index


@dataclass(frozen=True, slots=True)
class Kernel:
    """A stage over flat tensors, with canonical names throughout: the same work is an equal kernel."""

    stage: Stage
    parameters: tuple[Tensor, ...]  # the output, then the inputs


@dataclass(frozen=True, slots=True)
class Call:
    kernel: Kernel
    arguments: tuple[Tensor, ...]
    faults: tuple[str, ...]  # the messages for the kernel's numbered faults
    origins: tuple[Origin, ...]
    region: Region | None


@dataclass(frozen=True, slots=True)
class Arena:
    """Slots lie end to end. Tensors that share a slot are never alive together."""

    slot_bytes: tuple[Index, ...] = ()
    slots: Mapping[Tensor, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Program:
    graph: Graph  # for its ports, constants and checks
    calls: tuple[Call, ...]
    arena: Arena = Arena()

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(call.kernel for call in self.calls))

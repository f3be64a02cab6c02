"""The steps of a run, and the places in memory that they read and write."""

from dataclasses import dataclass
from typing import Literal

from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import ControlRegion, External
from burnish.compiler.ir.index import Index


@dataclass(frozen=True, slots=True)
class Place:
    """Where a tensor lies at run time. `at` numbers an input, output, slot or buffer, or is a constant's byte offset.

    The slots are laid out in one arena before the run. A buffer holds tensors of late sizes, and grows during the run.
    """

    space: Literal["INPUT", "OUTPUT", "SLOT", "BUFFER", "CONSTANT"]
    at: int


@dataclass(frozen=True, slots=True)
class Step:
    """One call that the runtime makes: to one function of a kernel, on all threads, or to an external region."""

    name: str = ""  # of the kernel or the region
    arguments: tuple[Tensor, ...] = ()
    results: tuple[Tensor, ...] = ()  # those of the arguments that it writes
    region: ControlRegion | None = None
    external: External | None = None
    # Only for a kernel's function:
    symbol: str = ""
    tasks: Index = 0
    scratch_bytes: Index = 0  # for each thread
    dimensions: tuple[Index, ...] = ()  # the value of each of the kernel's dimensions
    faults: tuple[str, ...] = ()  # the messages for its numbered faults
    in_place: Tensor | None = None  # an input of the model; the step is left out if its result has that one's memory

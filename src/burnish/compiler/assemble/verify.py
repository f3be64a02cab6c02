"""Checks of what each of the last passes promises. A failure is a bug in the compiler, never in the model."""

from itertools import pairwise

from burnish.compiler.assemble.executable import Executable
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import conditions
from burnish.compiler.ir.index import nominal, size_at
from burnish.compiler.ir.steps import Place
from burnish.compiler.ir.verify import require, verify_function
from burnish.compiler.linking.bundle import Bundle
from burnish.compiler.linking.platforms import object_format
from burnish.runtime.library import LibraryFile
from burnish.target import CACHE_LINE_BYTES


def verify_plans(executable: Executable) -> None:
    """Every kernel has a plan with legal decisions, whose last stage writes the kernel's output."""
    require(list(executable.plans) == executable.program.kernels, "a kernel has no plan")
    for kernel, plan in executable.plans.items():
        name = executable.kernel_names[kernel]
        require(len(plan.stages) == len(plan.schedules), f"a stage of {name} has no schedule")
        require(plan.stages[-1].output is kernel.parameters[0], f"the plan of {name} does not write its output")
        require(all(each.value in each.options for each in plan.decisions.values()), f"{name} has an illegal decision")


def verify_steps(executable: Executable) -> None:
    """The loops are well formed, and no step reads a tensor that nothing has written."""
    for code in executable.code.values():
        for function in code.functions:
            verify_function(function)
    ready = {port.tensor.flat for port in executable.program.graph.inputs}
    ready.update(carry.state.flat for carry in executable.program.graph.carries)
    for step in executable.steps:
        ready.update(step.results)
        unwritten = [
            each for each in step.arguments if each.role != "constant" and each not in ready and each.size != 0
        ]
        require(not unwritten, f"{step.name} reads {unwritten} before anything writes them")


def verify_constants(executable: Executable) -> None:
    """The table's entries are aligned and apart, and each constant lies in one of its own type and size."""
    entries = executable.constants.entries
    require(all(entry.offset % CACHE_LINE_BYTES == 0 for entry in entries), "a constant is not aligned")
    require(all(a.offset + a.bytes <= b.offset for a, b in pairwise(entries)), "two constants overlap")
    stored = {(entry.offset, entry.dtype, entry.bytes) for entry in entries}
    for tensor in {tensor for step in executable.steps for tensor in step.arguments if tensor.role == "constant"}:
        place = executable.places.get(tensor)
        is_stored = place is not None and (place.at, tensor.dtype, tensor.size * tensor.dtype.itemsize) in stored
        require(is_stored, f"the constant {tensor} is not in the table")


def verify_memory(executable: Executable) -> None:
    """Every tensor has a place. One in a slot fits there, and none is overwritten before its last use."""
    # Sizes are compared at one choice of the dimensions, since the prover cannot decide all maxima.
    sizes = {symbol: nominal(symbol) for symbol in executable.program.graph.symbols}
    capacities = [size_at(size, sizes) for size in executable.slot_bytes]
    tenants: dict[Place, Tensor] = {}
    unseen_states = {carry.state.flat for carry in executable.program.graph.carries}  # they may start empty
    for step in executable.steps:
        used = [*step.arguments, *(condition.flat for condition in conditions(step.region))]
        require(all(tensor in executable.places for tensor in used), f"an argument of {step.name} has no place")
        shared = {tensor: place for tensor in used if (place := executable.places[tensor]).space in ("SLOT", "BUFFER")}
        for tensor, place in shared.items():
            if tensor in step.results or tensor in unseen_states:
                tenants[place] = tensor
                unseen_states.discard(tensor)
                needed = size_at(tensor.size, sizes) * tensor.dtype.itemsize
                require(place.space == "BUFFER" or needed <= capacities[place.at], f"{tensor} overflows its slot")
        for tensor, place in shared.items():
            require(tensor.size == 0 or tenants.get(place) is tensor, f"{tensor} has left its slot before {step.name}")


def verify_bundle(bundle: Bundle) -> None:
    """Every function that a step calls is defined, by an object or by C."""
    objects = (code for module in bundle.code.modules if module.kind == "native" for code in module.objects)
    portable = bundle.code.sources.get("c", {})
    steps = (row.step for rows in bundle.variant_rows for row in rows if row.kind == "CALL")
    called = {step.symbol for step in steps if step.name not in portable}
    missing = object_format(bundle.manifest.triple).undefined(called, objects)
    require(not missing, f"nothing defines {sorted(missing)}")


def verify_library(library: LibraryFile) -> None:
    """Opening the file has checked its structure, its manifest and the size of its weights."""
    sources = library.read_sources()["loops"]
    require(
        all(kernel.name in sources for kernel in library.manifest.kernels), "a kernel's source is not in the library"
    )

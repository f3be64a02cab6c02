"""The native back end: schedules each kernel, generates its code, and packs its weights."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

from burnish.codegen.llvm import emit_function, emit_module, scratch_offsets
from burnish.codegen.machine import compile_object
from burnish.ir.expr import Tensor
from burnish.ir.graph import Port
from burnish.ir.printer import format_function
from burnish.ir.program import Call, Kernel, Program
from burnish.ir.verify import verify_function
from burnish.linking.bundle import Bundle
from burnish.linking.constants import ConstantTable
from burnish.linking.tables import Place, Step, nest_steps, program_source
from burnish.runtime.manifest import KernelInfo, Manifest
from burnish.runtime.signature import TensorInfo
from burnish.schedule.families import Schedule, lower
from burnish.schedule.lowered import Lowered, Packing
from burnish.target import Target
from burnish.version import __version__

Scheduler = Callable[[Kernel, Target], Schedule]


@dataclass(frozen=True, slots=True)
class _Scheduled:
    name: str
    schedule: Schedule
    lowered: Lowered


def build(program: Program, target: Target, scheduler: Scheduler, name: str, threads: int | None) -> Bundle:
    graph = program.graph
    kernels = {}
    for number, kernel in enumerate(program.kernels):
        schedule = scheduler(kernel, target)
        kernels[kernel] = _Scheduled(f"kernel_{number}_{kernel.stage.family}", schedule, lower(kernel, schedule))
        verify_function(kernels[kernel].lowered.function)
    functions = {scheduled.name: scheduled.lowered.function for scheduled in kernels.values()}
    symbols = graph.symbols + graph.counters
    emitted = {symbol: emit_function(symbol, function, symbols, target) for symbol, function in functions.items()}
    sources = {
        "loops": {symbol: format_function(symbol, function) for symbol, function in functions.items()},
        "llvm": {symbol: emit_module([definition], target) for symbol, definition in emitted.items()},
    }
    code = compile_object(emit_module(list(emitted.values()), target), target.architecture, target.features)

    places = _Places(program)
    calls = [(call.region, places.step(call, kernels[call.kernel])) for call in program.calls]
    steps = nest_steps(graph, calls, places.place)
    manifest = Manifest(
        compiler=__version__,
        name=name,
        target=target.name,
        architecture=target.architecture,
        features=list(target.features),
        threads=threads,
        inputs=list(map(_port_info, graph.inputs)),
        outputs=list(map(_port_info, graph.outputs)),
        dims={symbol.name: [symbol.low, symbol.high] for symbol in graph.symbols},
        kernels=_kernel_infos(program, kernels),
        constants=places.table.entries,
    )
    return Bundle(manifest, code, program_source(program, steps, manifest), places.table, sources)


def _port_info(port: Port) -> TensorInfo:
    shape = tuple(extent if isinstance(extent, int) else str(extent) for extent in port.tensor.shape)
    return TensorInfo(port.name, port.tensor.dtype, shape)


def _kernel_infos(program: Program, kernels: Mapping[Kernel, _Scheduled]) -> list[KernelInfo]:
    calls = Counter(call.kernel for call in program.calls)
    origins = {call.kernel: call.origins for call in reversed(program.calls)}
    return [
        KernelInfo(
            each.name, kernel.stage.family, asdict(each.schedule), calls[kernel], list(map(str, origins[kernel]))
        )
        for kernel, each in kernels.items()
    ]


class _Places:
    """Where each argument of each call lies. Constants enter the table as they are met, in the order of their use."""

    def __init__(self, program: Program) -> None:
        self.graph = graph = program.graph
        self.table = ConstantTable()
        self.places: dict[tuple[Tensor, Packing | None], Place] = {
            **{(port.tensor.flat, None): Place("INPUT", n) for n, port in enumerate(graph.inputs)},
            **{(port.tensor.flat, None): Place("OUTPUT", n) for n, port in enumerate(graph.outputs)},
            **{(tensor, None): Place("SLOT", slot) for tensor, slot in program.arena.slots.items()},
        }

    def step(self, call: Call, scheduled: _Scheduled) -> Step:
        function, packings = scheduled.lowered.function, scheduled.lowered.packings
        arguments = dict(zip(call.kernel.parameters, call.arguments, strict=True))
        places = tuple(
            self.place(arguments[packing.tensor if packing else parameter], packing)
            for parameter, packing in zip(function.parameters, map(packings.get, function.parameters), strict=True)
        )
        return Step("CALL", function.task.extent, places, call.faults, scheduled.name, scratch_offsets(function)[-1])

    def place(self, tensor: Tensor, packing: Packing | None = None) -> Place:
        if (tensor, packing) not in self.places:
            array = self.graph.constants[tensor]
            name = self.graph.labels.get(tensor.name, tensor.name)
            offset = self.table.add(name, packing.apply(array) if packing else array)
            self.places[tensor, packing] = Place("CONSTANT", offset)
        return self.places[tensor, packing]

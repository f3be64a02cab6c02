"""The C file that describes a model to the runtime, in the tables of runtime/c/program.h."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, groupby
from typing import Literal

from burnish.ir.expr import Tensor
from burnish.ir.graph import Graph, Port, Region, enclosing
from burnish.ir.index import Index, Max, Min, Pair, Polynomial, Quotient, Symbol, maximum
from burnish.ir.program import Program
from burnish.runtime.header import c_string, fill_template
from burnish.runtime.manifest import Manifest
from burnish.runtime.signature import DTYPE_CODES, TensorInfo

_HUGE = 2**61  # BRT_HUGE


@dataclass(frozen=True, slots=True)
class Place:
    space: Literal["INPUT", "OUTPUT", "SLOT", "CONSTANT"]
    at: int


@dataclass(frozen=True, slots=True)
class Step:
    """A `brt_step`, with its places and the messages of its faults."""

    kind: Literal["CALL", "REPEAT", "IF", "CHECK"]
    value: Index = 0
    places: tuple[Place, ...] = ()
    faults: tuple[str, ...] = ()
    function: str = "NULL"
    scratch_bytes: Index = 0
    kernel: str = ""  # that the function belongs to
    counter: Index = 0
    length: int = 0


def nest_steps(
    graph: Graph, calls: Iterable[tuple[Region | None, Step]], place: Callable[[Tensor], Place]
) -> list[Step]:
    """The calls' steps, with those that open each region and check its conditions."""
    checks = defaultdict(list)
    for check in graph.checks:
        checks[check.region].append(Step("CHECK", check.margin, faults=(check.message,)))

    def nest(steps: Iterable[tuple[list[Region], Step]]) -> list[Step]:
        result = []
        for first, group in groupby(steps, key=lambda pair: pair[0][:1]):
            if not first:
                result += [step for _, step in group]
                continue
            (region,) = first
            body = checks[region] + nest((regions[1:], step) for regions, step in group)
            if region.condition is not None:
                result.append(Step("IF", places=(place(region.condition.flat),), length=len(body)))
            else:
                result.append(Step("REPEAT", region.count, counter=region.counter or 0, length=len(body)))
            result += body
        return result

    return nest((enclosing(region), step) for region, step in calls)


class _Values:
    """Numbers everything that depends on the inputs' shapes, and writes the C that computes it."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self.numbers: dict[Index, int] = {symbol: number for number, symbol in enumerate(symbols)}
        self.lines: list[str] = []

    def number(self, value: Index) -> int:
        if value not in self.numbers:
            text = self._compute(value)
            self.numbers[value] = len(self.numbers)
            self.lines.append(f"    values[{self.numbers[value]}] = {text};")
        return self.numbers[value]

    def _operand(self, value: Index) -> str:
        return self._compute(value) if isinstance(value, int) else f"values[{self.number(value)}]"

    def _compute(self, value: Index) -> str:
        def fold(function: str, operands: Iterable[str]) -> str:
            return reduce(lambda a, b: f"brt_{function}({a}, {b})", operands)

        match value:
            case int():
                return str(max(-_HUGE, min(value, _HUGE)))
            case Polynomial(terms):
                return fold(
                    "add", (fold("mul", [self._operand(factor), *map(self._operand, atoms)]) for atoms, factor in terms)
                )
            case Pair(left, right):
                return fold({Quotient: "div", Min: "min", Max: "max"}[type(value)], map(self._operand, (left, right)))
        raise AssertionError(value)


def _braces(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _array(kind: str, name: str, rows: Iterable[object]) -> str:
    """C has no empty arrays, so each ends with a zero."""
    return "".join([f"static const {kind} {name}[] = {{\n", *(f"    {row},\n" for row in rows), "    0\n};"])


def program_source(program: Program, steps: Sequence[Step], manifest: Manifest) -> str:
    graph = program.graph
    values = _Values(graph.symbols + graph.counters)

    def port_row(port: Port, info: TensorInfo) -> str:
        tensor = port.tensor
        shape = _braces(*(extent if isinstance(extent, int) else -1 for extent in tensor.shape), 0)
        extents = _braces(*map(values.number, tensor.shape), 0)
        head = _braces(c_string(port.name), DTYPE_CODES[tensor.dtype.name], tensor.rank, f"(const int64_t[]){shape}")
        size = values.number(tensor.size * tensor.dtype.itemsize)
        return _braces(head, f"(const brt_value[]){extents}", size, c_string(info.describe()))

    def step_row(step: Step, *firsts: int) -> str:
        return _braces(
            f"BRT_{step.kind}", *map(values.number, (step.value, step.counter)), *firsts, step.length, step.function
        )

    first_places = accumulate((len(step.places) for step in steps), initial=0)
    first_faults = accumulate((len(step.faults) for step in steps), initial=0)
    checks = [check for check in graph.checks if check.region is None]
    places = [place for step in steps for place in step.places]
    arrays = {
        ("char *const", "features"): map(c_string, manifest.features),
        ("brt_dimension", "dimensions"): (_braces(c_string(s.name), s.low, s.high) for s in graph.symbols),
        ("brt_port", "inputs"): map(port_row, graph.inputs, manifest.inputs),
        ("brt_port", "outputs"): map(port_row, graph.outputs, manifest.outputs),
        ("brt_check", "checks"): (_braces(values.number(c.margin), c_string(c.message)) for c in checks),
        ("brt_value", "slot_bytes"): map(values.number, program.arena.slot_bytes),
        ("brt_place", "places"): (_braces(f"BRT_{place.space}", place.at) for place in places),
        ("brt_step", "steps"): map(step_row, steps, first_places, first_faults),
        ("char *const", "faults"): (c_string(fault) for step in steps for fault in step.faults),
    }
    tables = [_array(kind, name, rows) for (kind, name), rows in arrays.items()]
    scratch_bytes = values.number(reduce(maximum, dict.fromkeys([0, *(step.scratch_bytes for step in steps)])))
    fields = {name: name for _, name in arrays} | {
        "threads": manifest.threads or 0,
        "constants": "brt_constants",
        "derive": "derive",
        "scratch_bytes": scratch_bytes,
        "value_count": len(values.numbers),
        "dimension_count": len(graph.symbols),
        "input_count": len(graph.inputs),
        "output_count": len(graph.outputs),
        "check_count": len(checks),
        "slot_count": len(program.arena.slot_bytes),
        "place_count": len(places),
        "step_count": len(steps),
    }
    return "\n\n".join(
        [
            '#include "program.h"',
            "extern const char brt_constants[];",
            "\n".join(dict.fromkeys(f"burnish_kernel {step.function};" for step in steps if step.kind == "CALL")),
            *tables,
            "\n".join(["static void derive(int64_t *values) {", *values.lines, "}"]),
            "/* Not const: code reaches the constants through this pointer, however far away they lie. */",
            "\n".join(["static brt_program program = {", *(f"    .{k} = {v}," for k, v in fields.items()), "};"]),
            fill_template("exports.c.in", manifest.name),
        ]
    )

"""Writes the C that describes a model to the runtime, in the tables that runtime/c/program.h declares."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import RUN_NUMBER, External, Graph, Port
from burnish.compiler.ir.index import (
    DerivedSymbol,
    Index,
    Max,
    Min,
    Pair,
    Polynomial,
    Quotient,
    Symbol,
    ceil_div,
    is_late,
    late_symbols,
    maximum,
    nominal,
)
from burnish.compiler.ir.steps import Place
from burnish.compiler.linking.modules import Module, ModuleTree
from burnish.compiler.linking.rows import StepRow, is_early, sole_outputs
from burnish.runtime.header import c_string
from burnish.runtime.manifest import Manifest
from burnish.runtime.signature import DTYPE_CODES, TensorInfo
from burnish.target import CACHE_LINE_BYTES

_HUGE = 2**61  # BRT_HUGE in program.h, at which sizes saturate


class _DerivedValues:
    """Numbers every size that the runtime needs, and writes the C that computes it from the symbols.

        n*4 + 1    becomes    values[1] = brt_add(brt_mul(4, values[0]), 1);

    A value with late symbols is computed again each time that one of them is bound, and any other before the run.
    """

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self.numbers: dict[Index, int] = {symbol: number for number, symbol in enumerate(symbols)}
        self._lines: dict[int, list[str]] = defaultdict(list)  # by the number of a late symbol, or -1

    def number(self, value: Index) -> int:
        if value not in self.numbers:
            text = self._compute(value)
            self.numbers[value] = len(self.numbers)
            for bound in [self.numbers[symbol] for symbol in late_symbols(value)] or [-1]:
                self._lines[bound].append(f"        values[{self.numbers[value]}] = {text};")
        return self.numbers[value]

    def function(self, name: str) -> str:
        cases = ("\n".join([f"    case {bound}:", *lines, "        break;"]) for bound, lines in self._lines.items())
        head = f"static void {name}(int64_t *values, brt_value bound) {{\n    switch (bound) {{"
        return "\n".join([head, *cases, "    }", "}"])

    def _operand(self, value: Index) -> str:
        return self._compute(value) if isinstance(value, int) else f"values[{self.number(value)}]"

    def _compute(self, value: Index) -> str:
        def fold(function: str, operands: Iterable[str]) -> str:
            return reduce(lambda a, b: f"brt_{function}({a}, {b})", operands)

        match value:
            case int():
                return str(max(-_HUGE, min(value, _HUGE)))
            case DerivedSymbol():
                return self._operand(value.formula)
            case Polynomial(terms):
                products = [fold("mul", [self._operand(factor), *map(self._operand, atoms)]) for atoms, factor in terms]
                return fold("add", products)
            case Pair(left, right):
                return fold({Quotient: "div", Min: "min", Max: "max"}[type(value)], map(self._operand, (left, right)))
        raise AssertionError(value)


def _braces(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _array(kind: str, name: str, rows: Iterable[object]) -> str:
    """Define a static array. C has no empty arrays, so an empty one gets a single element of zeros."""
    if lines := [f"    {row},\n" for row in rows]:
        return "".join([f"static {kind} {name}[] = {{\n", *lines, "};"])
    return f"static {kind.replace('const brt', 'brt')} {name}[1];"


def _literal(kind: str, items: Iterable[object]) -> str:
    """Return a compound literal for an array, which is likewise never empty."""
    return f"({kind}[]){_braces(*(list(items) or [0]))}"


@dataclass(frozen=True, slots=True)
class ProgramTables:
    """The C that defines `brt_model`. It needs program.h, the kernels, BRT_FEATURES, BRT_WEIGHTS and BRT_DATA."""

    text: str
    value_count: int
    memory_bytes: int | None  # what a source bundle needs for a run; None if that depends on the inputs' shapes
    least_memory_bytes: int  # what a run needs whatever their shapes


@dataclass(frozen=True, slots=True)
class VariantRun:
    """The steps of one variant, and the memory that they use."""

    rows: Sequence[StepRow]
    places: Mapping[Tensor, Place]
    slot_bytes: Sequence[Index]


def program_tables(
    graph: Graph,
    runs: Sequence[VariantRun],
    region_modules: Mapping[External, Module],
    manifest: Manifest,
    tree: ModuleTree,
) -> ProgramTables:
    """`runs` has one for each of the manifest's variants. The first is `brt_model`, and each points to the next."""
    variants = [_variant_tables(graph, run, n, region_modules, manifest, tree) for n, run in enumerate(runs)]
    parts = [
        "\n".join(dict.fromkeys(_declarations(tree, region_modules.values()))),
        _array("brt_module", "brt_modules", _module_rows(tree) if region_modules else []),
        *(each.text for each in reversed(variants)),
    ]
    sizes = [each.memory_bytes for each in variants if each.memory_bytes is not None]
    value_count = max(each.value_count for each in variants)
    memory_bytes = max(sizes) if len(sizes) == len(variants) else None
    least_bytes = max(each.least_memory_bytes for each in variants)
    return ProgramTables("\n\n".join(filter(None, parts)), value_count, memory_bytes, least_bytes)


def _prefix(variant: int) -> str:
    return f"brt_variant{variant}" if variant else "brt"


def _variant_tables(
    graph: Graph,
    run: VariantRun,
    number: int,
    region_modules: Mapping[External, Module],
    manifest: Manifest,
    tree: ModuleTree,
) -> ProgramTables:
    rows, places_of, slot_bytes, prefix = run.rows, run.places, run.slot_bytes, _prefix(number)
    values, steps = _DerivedValues(graph.all_symbols), [row.step for row in rows]

    shared_inputs = {step.arguments[0]: places_of[step.in_place].at for step in steps if step.in_place}

    def port_row(port: Port, info: TensorInfo) -> str:
        tensor = port.tensor
        shape = _literal("const int64_t", (extent if isinstance(extent, int) else -1 for extent in tensor.shape))
        head = _braces(c_string(port.name), DTYPE_CODES[tensor.dtype.name], tensor.rank, shape)
        extents = _literal("const brt_value", map(values.number, tensor.shape))
        shared = shared_inputs.get(tensor.flat, -1)
        return _braces(head, extents, bytes_of(tensor), c_string(info.describe()), late_axes(tensor), shared)

    def bytes_of(tensor: Tensor) -> int:
        return values.number(tensor.size * tensor.dtype.itemsize)

    def late_axes(tensor: Tensor) -> str:
        return f"{sum(is_late(extent) << axis for axis, extent in enumerate(tensor.shape))}u"

    def place_row(tensor: Tensor) -> str:
        place = places_of[tensor]
        grows = place.space == "BUFFER" or (place.space == "OUTPUT" and is_late(tensor.size))
        return _braces(f"BRT_{place.space}", bytes_of(tensor) if grows else -1, place.at)

    regions = [(module, external) for external, module in region_modules.items()]
    region_numbers = {external: number for number, external in enumerate(region_modules)}

    def step_row(row: StepRow, first_place: int, first_fault: int, first_dimension: int, sole_output: int) -> str:
        step = row.step
        region = f"{prefix}_regions + {region_numbers[step.external]}" if step.external else "NULL"
        late_scratch = values.number(step.scratch_bytes) if is_late(step.scratch_bytes) else -1
        numbers = values.number(row.value), values.number(row.symbol), late_scratch, row.length, first_fault
        spans = first_place, len(step.arguments), first_dimension, len(step.dimensions)
        spared = sole_output, places_of[step.in_place].at if step.in_place else -1
        return _braces(f"BRT_{row.kind}", *numbers, *spans, *spared, step.symbol or "NULL", region)

    # All the steps' places are in one array, and each step has the index of its first. Likewise faults and dimensions.
    first_places = accumulate((len(step.arguments) for step in steps), initial=0)
    first_faults = accumulate((len(step.faults) for step in steps), initial=0)
    first_dimensions = accumulate((len(step.dimensions) for step in steps), initial=0)
    checks = list(filter(is_early, graph.checks))
    arguments = [tensor for step in steps for tensor in step.arguments]
    buffer_count = 1 + max((place.at for place in places_of.values() if place.space == "BUFFER"), default=-1)
    arrays = {
        ("const brt_dimension", "dimensions"): (_braces(c_string(s.name), s.low, s.high) for s in graph.symbols),
        ("const brt_port", "inputs"): map(port_row, graph.inputs, manifest.inputs),
        ("const brt_port", "outputs"): map(port_row, graph.outputs, manifest.outputs),
        ("const brt_check", "checks"): (_braces(values.number(c.margin), c_string(c.message)) for c in checks),
        ("const brt_value", "slot_bytes"): map(values.number, slot_bytes),
        ("const brt_place", "places"): map(place_row, arguments),
        ("const brt_region", "regions"): (_region_row(*pair, tree, values) for pair in regions),
        ("const brt_step", "steps"): map(
            step_row, rows, first_places, first_faults, first_dimensions, sole_outputs(graph, rows)
        ),
        ("const brt_value", "step_dimensions"): (values.number(each) for step in steps for each in step.dimensions),
        ("const char *", "faults"): (c_string(fault) for step in steps for fault in step.faults),
    }
    tables = [_array(kind, f"{prefix}_{name}", rows) for (kind, name), rows in arrays.items()]
    scratch_sizes = dict.fromkeys([0, *(step.scratch_bytes for step in steps)])
    scratch_bytes = reduce(maximum, (size for size in scratch_sizes if not is_late(size)))
    needs_session = (
        buffer_count > 0
        or is_late(*scratch_sizes, *(extent for port in graph.outputs for extent in port.tensor.shape))
        or any(RUN_NUMBER in step.dimensions for step in steps)
    )
    scratch_value = values.number(scratch_bytes)
    # After the numbered values comes room in which to gather one kernel's dimensions.
    value_count = len(values.numbers) + max((len(step.dimensions) for step in steps), default=0)
    variant, *lower = manifest.variants[number:]
    fields = {name: f"{prefix}_{name}" for _, name in arrays} | {
        "variant": c_string(variant.name),
        "next": f"&{_prefix(number + 1)}_model" if lower else "NULL",
        "features": f"BRT_FEATURES({', '.join([*map(c_string, variant.features), 'NULL'])})",
        "modules": "brt_modules",
        "constants": "BRT_WEIGHTS",
        "threads": manifest.threads or 0,
        "derive": f"{prefix}_derive",
        "scratch_bytes": scratch_value,
        "kernel_dimensions": len(values.numbers),
        "value_count": value_count,
        "dimension_count": len(graph.symbols),
        "input_count": len(graph.inputs),
        "output_count": len(graph.outputs),
        "check_count": len(checks),
        "slot_count": len(slot_bytes),
        "buffer_count": buffer_count,
        "needs_session": int(needs_session),
        "place_count": len(arguments),
        "step_count": len(steps),
        "module_count": len(tree.modules) if regions else 0,
        "region_count": len(regions),
    }
    parts = [
        *tables,
        values.function(f"{prefix}_derive"),
        "/* Not const: code reaches the constants through this pointer, however far away they lie. */",
        "\n".join([f"static brt_program {prefix}_model = {{", *(f"    .{k} = {v}," for k, v in fields.items()), "};"]),
    ]
    # This mirrors `memory_bytes` in bundle.h: a cache line for alignment, the run's tables, and the arena.
    table_bytes = 8 * (len(slot_bytes) + len(arguments) + len(graph.outputs))
    sizes = (CACHE_LINE_BYTES, table_bytes, scratch_bytes, *slot_bytes)
    total = sum(ceil_div(size, CACHE_LINE_BYTES) * CACHE_LINE_BYTES for size in sizes)
    is_fixed = isinstance(total, int) and not needs_session
    least_bytes = sum(size for size in sizes if isinstance(size, int))
    return ProgramTables("\n\n".join(parts), value_count, nominal(total) if is_fixed else None, least_bytes)


def _entry_point(module: Module) -> str:
    return module.run or module.functions[0]


def _declarations(tree: ModuleTree, called: Iterable[Module]) -> Iterator[str]:
    yield from (f"burnish_run {_entry_point(module)};" for module in called)
    for module in tree.modules:
        hooks = ("init", module.init), ("free", module.release), ("free", module.close)
        yield from (f"burnish_{kind} {symbol};" for kind, symbol in hooks if symbol)


def _module_rows(tree: ModuleTree) -> Iterator[str]:
    for module, info in zip(tree.modules, tree.infos, strict=True):
        constants = _literal("const void *const", (f"BRT_WEIGHTS + {tree.offsets[name]}" for name in module.constants))
        data = (f"BRT_DATA + {info.data[0]}", info.data[1] - info.data[0]) if info.data else ("NULL", 0)
        hooks = (symbol or "NULL" for symbol in (module.init, module.release))
        yield _braces(_braces(constants, *data, "NULL", "NULL"), c_string(module.kind), *hooks, 0)


def _region_row(module: Module, external: External, tree: ModuleTree, values: _DerivedValues) -> str:
    tensors = external.inputs + external.outputs
    firsts = accumulate((tensor.rank for tensor in tensors), initial=len(module.sizes))
    forms = (_braces(DTYPE_CODES[t.dtype.name], t.rank, first) for t, first in zip(tensors, firsts, strict=False))
    sizes = [*module.sizes, *(extent for tensor in tensors for extent in tensor.shape)]
    return _braces(
        tree.numbers[module],
        len(external.inputs),
        len(tensors),
        len(sizes),
        _literal("const brt_form", forms),
        _literal("const brt_value", map(values.number, sizes)),
        _entry_point(module),
        module.close or "NULL",
    )

"""The whole compiler, as one list of passes."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from burnish import progress
from burnish.backends.partition import Part, Veto, partition
from burnish.backends.registry import find_backends
from burnish.compiler.assemble import printer, verify
from burnish.compiler.assemble.constants import pack_constants
from burnish.compiler.assemble.emit import emit_library
from burnish.compiler.assemble.executable import Executable, Variants
from burnish.compiler.assemble.memory import plan_memory
from burnish.compiler.assemble.sharing import Scheduler
from burnish.compiler.assemble.steps import lower_kernels, schedule_kernels
from burnish.compiler.codegen.objects import ObjectCompiler
from burnish.compiler.frontend.importer import import_model, known_operators
from burnish.compiler.frontend.reader import ModelSource, read_model
from burnish.compiler.graph.families import classify
from burnish.compiler.graph.fusion import fuse
from burnish.compiler.graph.invariants import hoist_invariants
from burnish.compiler.graph.kernels import extract_kernels
from burnish.compiler.graph.layout import choose_layouts
from burnish.compiler.graph.simplify import inline_views, remove_unused
from burnish.compiler.graph.verify import verify_families, verify_flat, verify_partition, verify_views
from burnish.compiler.ir.graph import Graph
from burnish.compiler.ir.printer import format_graph, format_program
from burnish.compiler.ir.program import Program
from burnish.compiler.ir.verify import verify_graph, verify_program
from burnish.compiler.linking.bundle import Bundle
from burnish.errors import OptionError, suggest
from burnish.expr import custom_definitions
from burnish.model import as_library_file
from burnish.options import Options
from burnish.records.lookup import lookup_schedule
from burnish.records.regions import lookup_veto
from burnish.records.sources import Sources
from burnish.runtime.session import check_threads
from burnish.target import Target, find_target, variant_name, variants_of
from burnish.target.precision import at_precision


@dataclass
class Compilation:
    """What the passes need besides the IR. By default all of it follows from the options."""

    options: Options
    given_target: Target | None = None  # a device's has that device's caches, so no name can stand for it
    given_sources: Sources | None = None
    scheduler: Scheduler | None = None  # by default, the records' schedules
    veto: Veto | None = None  # by default, a region goes to native code if the records say that this is faster
    given_variants: Sequence[Target] = ()  # by default, all of the target's

    @cached_property
    def target(self) -> Target:
        return at_precision(self.given_target, self.options.precision) if self.given_target else target_of(self.options)

    @cached_property
    def sources(self) -> Sources:
        return self.given_sources or Sources(self.options.db, self.options.records, self.options.hub)

    @cached_property
    def variants(self) -> Sequence[Target]:
        return self.given_variants or variants_of(self.target)

    @cached_property
    def compilers(self) -> dict[Target, ObjectCompiler]:
        return {target: ObjectCompiler(target) for target in self.variants}

    def close(self) -> None:
        """End the workers that the compilers may have started."""
        for compiler in vars(self).get("compilers", {}).values():
            compiler.close()


@dataclass(frozen=True, slots=True)
class Pass:
    name: str
    run: Callable[[Any, Compilation], Any]
    verify: Callable[[Any], None]  # checks what the pass promises
    format: Callable[[Any], str]


def _import(model: ModelSource, compilation: Compilation) -> Graph:
    options = compilation.options
    custom = custom_definitions(options.custom_ops)
    find_backends(options.backends, {*known_operators(), *custom})  # a bad list is refused before a long import
    has_amx = options.precision == "bf16" and "amx-bf16" in compilation.target.features
    return import_model(read_model(model), options, custom, has_amx=has_amx)


def _partition(graph: Graph, compilation: Compilation) -> Graph:
    def recorded_veto(part: Part) -> str:
        return lookup_veto(compilation.sources, compilation.variants[0], part)

    options = compilation.options
    backends = find_backends(options.backends, {*known_operators(), *custom_definitions(options.custom_ops)})
    return remove_unused(partition(graph, backends, compilation.veto or recorded_veto))


def _schedule(program: Program, compilation: Compilation) -> Variants:
    scheduler = compilation.scheduler or partial(lookup_schedule, compilation.sources)
    return schedule_kernels(program, compilation.variants, scheduler, compilation.options.name)


def _lower(variants: Variants, compilation: Compilation) -> Variants:
    return tuple(lower_kernels(each, compilation.compilers) for each in variants)


def _memory(variants: Variants, _: Compilation) -> Variants:
    return tuple(map(plan_memory, variants))


def _emit(variants: Variants, compilation: Compilation) -> Bundle:
    return emit_library(variants, compilation.compilers, check_threads(compilation.options.threads))


def _over_variants(
    name: str,
    run: Callable[[Any, Compilation], Variants],
    verify: Callable[[Executable], None],
    format: Callable[[Executable], str],
) -> Pass:
    """A pass whose result has an executable for each target. Each is verified and printed by itself."""

    def verify_each(variants: Variants) -> None:
        for each in variants:
            verify(each)

    def format_each(variants: Variants) -> str:
        titles = (f"# variant {variant_name(each.target)}\n" if len(variants) > 1 else "" for each in variants)
        return "\n\n".join(title + format(each) for title, each in zip(titles, variants, strict=True))

    return Pass(name, run, verify_each, format_each)


PASSES = (
    # These need no target. An ONNX model becomes a graph of stages, and then a program of kernels.
    Pass("import", _import, verify_graph, format_graph),
    Pass("partition", _partition, verify_partition, format_graph),
    Pass("views", lambda graph, _: hoist_invariants(inline_views(graph)), verify_views, format_graph),
    Pass("families", lambda graph, _: classify(graph), verify_families, format_graph),
    Pass("fuse", lambda graph, _: fuse(graph), verify_families, format_graph),
    Pass("layout", lambda graph, _: choose_layouts(graph), verify_flat, format_graph),
    Pass("kernels", lambda graph, how: extract_kernels(graph, how.options.exact), verify_program, format_program),
    # These fill in an executable for each target. Those become the parts of a library, and then its file.
    _over_variants("schedule", _schedule, verify.verify_plans, printer.format_plans),
    _over_variants("lower", _lower, verify.verify_steps, printer.format_loops),
    _over_variants("pack", lambda ir, _: pack_constants(ir), verify.verify_constants, printer.format_places),
    _over_variants("memory", _memory, verify.verify_memory, printer.format_places),
    Pass("emit", _emit, verify.verify_bundle, printer.format_bundle),
    Pass("link", lambda bundle, _: as_library_file(bundle), verify.verify_library, printer.format_library),
)
PASS_NAMES = [each.name for each in PASSES]


def run_passes(ir: Any, compilation: Compilation, first: str, last: str) -> Any:
    """Run the passes from `first` to `last`, both included."""
    with closing(compilation):
        for each in PASSES[PASS_NAMES.index(first) : PASS_NAMES.index(last) + 1]:
            progress.begin(each.name)
            ir = each.run(ir, compilation)
            each.verify(ir)
    return ir


def compile_model(
    model: ModelSource, options: Options, sources: Sources | None = None, target: Target | None = None
) -> Bundle:
    """All but the link, which waits until the file's place and its build function are known."""
    sources = sources or Sources(options.db, options.records, options.hub)
    with progress.reporting():
        bundle: Bundle = run_passes(
            model, Compilation(options, target or target_of(options), sources), "import", "emit"
        )
    return bundle


def imported(model: ModelSource, options: Options) -> Graph:
    graph: Graph = run_passes(model, Compilation(options), "import", "import")
    return graph


def plan(model: ModelSource | Graph, options: Options, veto: Veto | None = None) -> Program:
    """The model's kernels, which the tuner takes as its tasks. `model` may have been imported already."""
    first = "partition" if isinstance(model, Graph) else "import"
    program: Program = run_passes(model, Compilation(options, veto=veto), first, "kernels")
    return program


def build_library(program: Program, target: Target, scheduler: Scheduler, name: str, threads: int | None) -> Bundle:
    """What `compile_model` does after `plan`, with the caller's schedules. Of several variants it builds only this."""
    compilation = Compilation(Options(name=name, threads=threads), target, scheduler=scheduler, given_variants=[target])
    bundle: Bundle = run_passes(program, compilation, "schedule", "emit")
    return bundle


def target_of(options: Options) -> Target:
    """Of several variants, the one that this machine would run. Also checks the options that need no model."""
    if not isinstance(options.name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", options.name):
        cause = f"the name {options.name!r} cannot start a C symbol"
        raise OptionError(cause, fix="use a letter, then letters, digits or _")
    if options.name.split("_")[0] == "brt":
        raise OptionError(f"the name {options.name!r} is kept for the runtime's symbols", fix="choose another")
    return at_precision(find_target(options.target, check_threads(options.threads)), options.precision)


def ir_after(names: Collection[str], model: ModelSource, options: Options) -> dict[str, str]:
    """The IR as text after each of the passes that `names` lists. No later pass runs."""
    for name in names:
        if name not in PASS_NAMES:
            raise OptionError(f"there is no pass {name!r}", fix=suggest(name, PASS_NAMES))
    texts, ir, compilation = {}, model, Compilation(options)
    for each in PASSES[: max(map(PASS_NAMES.index, names)) + 1]:
        ir = run_passes(ir, compilation, each.name, each.name)
        if each.name in names:
            texts[each.name] = each.format(ir)
    return texts

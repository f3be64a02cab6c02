"""The pass `emit`, which gathers the kernels' objects or C with the manifest and the runtime's tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from burnish import progress
from burnish.backends.c import c_module, c_source
from burnish.compiler.assemble.executable import Executable, Variants
from burnish.compiler.assemble.thresholds import thresholds
from burnish.compiler.codegen.llvm import emit_module
from burnish.compiler.codegen.objects import ObjectCompiler
from burnish.compiler.ir.graph import Port
from burnish.compiler.ir.index import is_late
from burnish.compiler.ir.program import Kernel
from burnish.compiler.linking.bundle import Bundle, LibraryCode
from burnish.compiler.linking.modules import Module, ModuleTree
from burnish.compiler.linking.platforms import object_format
from burnish.compiler.linking.platforms.objects import PLACEHOLDER_SYMBOL
from burnish.compiler.linking.rows import nest_steps
from burnish.compiler.linking.tables import VariantRun, program_tables
from burnish.runtime.manifest import KernelInfo, Manifest, VariantInfo
from burnish.runtime.signature import LATE_EXTENT, TensorInfo
from burnish.target import Target, variant_name
from burnish.version import __version__


def emit_library(variants: Variants, compilers: Mapping[Target, ObjectCompiler], threads: int | None) -> Bundle:
    """`threads` is the sessions' default."""
    best = variants[0]
    program, graph = best.program, best.program.graph
    native, portable = ([kernel for kernel in best.plans if kernel.backend == each] for each in ("native", "c"))
    nodes = {call.kernel: list(map(str, call.origins)) for call in reversed(program.calls)}
    sources = {
        "loops": {name: each.loops_text(kernel) for each in variants for kernel, name in each.kernel_names.items()}
    }

    # The last module is the root, which holds the runtime's tables. It is native unless the model is all C.
    ours = []
    has_native = bool(native) or "native" in graph.backends
    if portable or (not has_native and "c" in graph.backends):
        for each in variants:  # The C compiler needs other flags for each.
            texts = _c_code(each, each.own(portable), nodes)
            sources.setdefault("c", {}).update(texts)
            if texts or each is variants[-1]:
                ours.append(replace(c_module(texts, each.target), constants=_constants_of([each], each.own(portable))))
    if has_native or not ours:
        objects, sources["llvm"] = _native_code(variants, native, compilers)
        constants = _constants_of(variants, native)
        ours.append(Module("native", list(sources["llvm"]), objects=objects, constants=constants))
    ours[-1] = replace(ours[-1], imported_modules=[*best.modules.values(), *ours[:-1]])
    tree = ModuleTree(ours[-1], best.constants, best.name)
    sources["modules"] = {str(n): module.source for n, module in enumerate(tree.modules) if module not in ours}

    manifest = _manifest(variants, tree, nodes, threads)
    runs = [VariantRun(nest_steps(graph, each.steps), each.places, each.slot_bytes) for each in variants]
    tables = program_tables(graph, runs, best.modules, manifest, tree)
    symbols = [symbol for each in variants for kernel in each.own(each.plans) for symbol in each.symbols(kernel)]
    code = LibraryCode(manifest, tree.modules, symbols, tables, sources)
    return Bundle(code, best.constants, [run.rows for run in runs])


def _c_code(executable: Executable, kernels: Sequence[Kernel], nodes: Mapping[Kernel, list[str]]) -> dict[str, str]:
    """Each kernel's C, by its name."""
    sources = {}
    for kernel in kernels:
        (symbol,), (function,) = executable.symbols(kernel), executable.code[kernel].functions
        sources[executable.kernel_names[kernel]] = c_source(kernel, symbol, function, nodes[kernel])
    return sources


def _native_code(
    variants: Variants, kernels: Sequence[Kernel], compilers: Mapping[Target, ObjectCompiler]
) -> tuple[list[bytes], dict[str, str]]:
    """An object for each LLVM function, and each kernel's LLVM IR by its name. Both get the model's own symbols."""
    objects, sources = [], {}
    for executable, kernel in progress.counted([(each, kernel) for each in variants for kernel in each.own(kernels)]):
        target, named = executable.target, []
        for symbol, definitions in zip(executable.symbols(kernel), executable.code[kernel].definitions, strict=True):
            for definition in definitions:
                content = compilers[target].result(emit_module([definition], target))
                objects.append(object_format(target.triple).renamed(content, symbol))
                named.append(definition.renamed(PLACEHOLDER_SYMBOL, symbol))
        sources[executable.kernel_names[kernel]] = emit_module(named, target)
    return objects, sources


def _constants_of(variants: Sequence[Executable], kernels: Sequence[Kernel]) -> list[str]:
    """The names in the table of the constants that these kernels read."""
    by_offset = {entry.offset: entry.name for entry in variants[0].constants.entries}
    wanted = {each.kernel_names[kernel] for each in variants for kernel in kernels}
    steps = ((each, step) for each in variants for step in each.steps if step.name in wanted)
    places = (each.places[tensor] for each, step in steps for tensor in step.arguments)
    return list(dict.fromkeys(by_offset[place.at] for place in places if place.space == "CONSTANT"))


def _manifest(variants: Variants, tree: ModuleTree, nodes: Mapping[Kernel, list[str]], threads: int | None) -> Manifest:
    best = variants[0]
    graph, target = best.program.graph, best.target
    calls = Counter(call.kernel for call in best.program.calls)
    kernels = [
        KernelInfo(name, kernel.family, plan.values, plan.source, calls[kernel], nodes[kernel], kernel.backend)
        for each in variants
        for (kernel, plan), name in zip(each.plans.items(), each.kernel_names.values(), strict=True)
        if each.own([kernel])
    ]
    infos = [
        VariantInfo(variant_name(each.target), list(each.target.features), list(each.kernel_names.values()))
        for each in variants
    ]
    return Manifest(
        compiler=__version__,
        name=best.name,
        target=", ".join(info.name for info in infos) if len(infos) > 1 else target.name,
        architecture=target.architecture,
        triple=target.triple,
        features=[name for name in target.features if all(name in info.features for info in infos)],
        threads=threads,
        inputs=list(map(_port_info, graph.inputs)),
        outputs=list(map(_port_info, graph.outputs)),
        dims={symbol.name: [symbol.low, symbol.high] for symbol in graph.symbols},
        kernels=kernels,
        constants=best.constants.entries,
        modules=tree.infos,
        nodes=list(graph.placements),
        variants=infos,
        thresholds=thresholds(graph),
    )


def _port_info(port: Port) -> TensorInfo:
    shape = tuple(n if isinstance(n, int) else LATE_EXTENT if is_late(n) else str(n) for n in port.tensor.shape)
    return TensorInfo(port.name, port.tensor.dtype, shape)

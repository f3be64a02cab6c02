"""The pass `emit`, which gathers the kernels' objects or C with the manifest and the runtime's tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from burnish import progress
from burnish.backends.c import c_module, c_source
from burnish.compiler.assemble.executable import PLACEHOLDER_SYMBOL, Executable
from burnish.compiler.codegen.llvm import emit_module
from burnish.compiler.codegen.objects import ObjectCompiler
from burnish.compiler.ir.graph import Port
from burnish.compiler.ir.index import is_late
from burnish.compiler.ir.program import Kernel
from burnish.compiler.linking.bundle import Bundle, LibraryCode
from burnish.compiler.linking.modules import Module, ModuleTree
from burnish.compiler.linking.platforms import other_platform
from burnish.compiler.linking.relocatable import rename_symbols
from burnish.compiler.linking.rows import nest_steps
from burnish.compiler.linking.tables import program_tables
from burnish.runtime.manifest import KernelInfo, Manifest
from burnish.runtime.signature import LATE_EXTENT, TensorInfo
from burnish.version import __version__


def emit_library(executable: Executable, compiler: ObjectCompiler, threads: int | None) -> Bundle:
    """`threads` is the sessions' default."""
    names, graph = executable.kernel_names, executable.program.graph
    native, portable = ([kernel for kernel in names if kernel.backend == each] for each in ("native", "c"))
    nodes = {call.kernel: list(map(str, call.origins)) for call in reversed(executable.program.calls)}
    sources = {"loops": {name: executable.loops_text(kernel) for kernel, name in names.items()}}

    # The last module is the root, which holds the runtime's tables. It is native unless the model is all C.
    ours = []
    has_native = bool(native) or "native" in graph.backends
    if portable or (not has_native and "c" in graph.backends):
        sources["c"] = {}
        for kernel in portable:
            (symbol,), (function,) = executable.symbols(kernel), executable.code[kernel].functions
            sources["c"][names[kernel]] = c_source(kernel, symbol, function, nodes[kernel])
        ours.append(replace(c_module(sources["c"], executable.target), constants=_constants_of(executable, portable)))
    if has_native or not ours:
        objects, sources["llvm"] = _native_code(executable, native, compiler)
        constants = _constants_of(executable, native)
        ours.append(Module("native", list(sources["llvm"]), objects=objects, constants=constants))
    ours[-1] = replace(ours[-1], imported_modules=[*executable.modules.values(), *ours[:-1]])
    tree = ModuleTree(ours[-1], executable.constants, executable.name)
    sources["modules"] = {str(n): module.source for n, module in enumerate(tree.modules) if module not in ours}

    manifest = _manifest(executable, tree, nodes, threads)
    rows = nest_steps(graph, executable.steps)
    tables = program_tables(graph, rows, executable.places, executable.slot_bytes, executable.modules, manifest, tree)
    symbols = [symbol for kernel in names for symbol in executable.symbols(kernel)]
    return Bundle(LibraryCode(manifest, tree.modules, symbols, tables, sources), executable.constants, rows)


def _native_code(
    executable: Executable, kernels: Sequence[Kernel], compiler: ObjectCompiler
) -> tuple[list[bytes], dict[str, str]]:
    """An object for each LLVM function, and each kernel's LLVM IR by its name. Both get the model's own symbols."""
    target, objects, sources = executable.target, [], {}
    for kernel in progress.counted(kernels):
        named = []
        for symbol, definitions in zip(executable.symbols(kernel), executable.code[kernel].definitions, strict=True):
            for definition in definitions:
                content = compiler.result(emit_module([definition], target))
                if other_platform(target.triple):  # the symbol is as long as the placeholder, so nothing moves
                    objects.append(content.replace(PLACEHOLDER_SYMBOL.encode(), symbol.encode()))
                else:
                    objects.append(rename_symbols(content, PLACEHOLDER_SYMBOL, symbol))
                named.append(definition.renamed(PLACEHOLDER_SYMBOL, symbol))
        sources[executable.kernel_names[kernel]] = emit_module(named, target)
    return objects, sources


def _constants_of(executable: Executable, kernels: Sequence[Kernel]) -> list[str]:
    """The names in the table of the constants that these kernels read."""
    by_offset = {entry.offset: entry.name for entry in executable.constants.entries}
    wanted = {executable.kernel_names[kernel] for kernel in kernels}
    places = (executable.places[each] for step in executable.steps if step.name in wanted for each in step.arguments)
    return list(dict.fromkeys(by_offset[place.at] for place in places if place.space == "CONSTANT"))


def _manifest(
    executable: Executable, tree: ModuleTree, nodes: Mapping[Kernel, list[str]], threads: int | None
) -> Manifest:
    graph, target, names = executable.program.graph, executable.target, executable.kernel_names
    calls = Counter(call.kernel for call in executable.program.calls)
    kernels = [
        KernelInfo(names[kernel], kernel.family, plan.values, plan.source, calls[kernel], nodes[kernel], kernel.backend)
        for kernel, plan in executable.plans.items()
    ]
    return Manifest(
        compiler=__version__,
        name=executable.name,
        target=target.name,
        architecture=target.architecture,
        triple=target.triple,
        features=list(target.features),
        threads=threads,
        inputs=list(map(_port_info, graph.inputs)),
        outputs=list(map(_port_info, graph.outputs)),
        dims={symbol.name: [symbol.low, symbol.high] for symbol in graph.symbols},
        kernels=kernels,
        constants=executable.constants.entries,
        modules=tree.infos,
        nodes=list(graph.placements),
    )


def _port_info(port: Port) -> TensorInfo:
    shape = tuple(n if isinstance(n, int) else LATE_EXTENT if is_late(n) else str(n) for n in port.tensor.shape)
    return TensorInfo(port.name, port.tensor.dtype, shape)

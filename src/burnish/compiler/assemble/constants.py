"""The pass `pack`, which lays out the constant table. The weights themselves are packed as the library is written."""

from dataclasses import replace

from burnish.backends.partition import ExternalPart
from burnish.backends.protocol import blaming
from burnish.backends.views import Region
from burnish.compiler.assemble.executable import Executable, Variants
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import External
from burnish.compiler.ir.program import Recipe
from burnish.compiler.ir.steps import Place
from burnish.compiler.linking.constants import ConstantTable
from burnish.compiler.linking.modules import Module
from burnish.errors import OptionError


def pack_constants(variants: Variants) -> Variants:
    """Constants enter the table in the order of their first use. All variants share it.

    Other back ends compile their regions here, because they add constants of their own.
    """
    graph, table = variants[0].program.graph, ConstantTable()
    known: dict[tuple[Tensor, tuple[Recipe, ...]], Place] = {}  # by a constant of the model, and what is made of it
    modules: dict[External, Module] = {}
    packed = []
    for executable in variants:
        places: dict[Tensor, Place] = {}
        for step in executable.steps:
            if isinstance(step.external, ExternalPart) and step.external not in modules:
                modules[step.external] = _compile_region(executable, step.external, step.name, table)
            for tensor in (each for each in step.arguments if each.role == "constant"):
                source, recipes = origin = executable.derived.get(tensor, (tensor, ()))
                if origin not in known:
                    label = graph.labels.get(source.name, source.name)
                    known[origin] = Place(
                        "CONSTANT", table.add(label, graph.getter(source), recipes, tensor.dtype).offset
                    )
                places[tensor] = known[origin]
        packed.append(replace(executable, constants=table, modules=modules, places=places))
    return tuple(packed)


def _compile_region(executable: Executable, external: ExternalPart, name: str, table: ConstantTable) -> Module:
    backend, matches, values = external.part.backend, external.part.matches, external.values
    inputs = tuple(values[tensor] for tensor in external.inputs)
    outputs = tuple(values[tensor] for tensor in external.outputs)
    orders = {value: executable.program.graph.orders[tensor] for tensor, value in values.items()}
    region = Region(name, executable.name, matches, inputs, outputs, executable.target.triple, orders, table)
    with blaming(backend):
        module = backend.compile(region)
    if not isinstance(module, Module) or not (module.run or module.functions):
        cause = f"`compile` must return a burnish.backends.Module with a function to run, not {module!r:.80}"
        raise OptionError(cause, where=f"the back end {backend.name!r}")
    return module

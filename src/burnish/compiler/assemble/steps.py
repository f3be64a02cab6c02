"""The passes `schedule` and `lower`, which turn each call of a kernel into steps that call its functions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from burnish import progress
from burnish.backends.c import c_plan
from burnish.backends.partition import ExternalPart
from burnish.compiler.assemble import kernel_cache
from burnish.compiler.assemble.executable import Executable, KernelCode, Variants
from burnish.compiler.assemble.sharing import Scheduler, code_target, shared_plans
from burnish.compiler.codegen.llvm import emit_kernel, emit_module
from burnish.compiler.codegen.objects import ObjectCompiler
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.printer import format_function
from burnish.compiler.ir.program import Call, Kernel, Program, Recipe, results
from burnish.compiler.ir.steps import Step
from burnish.compiler.linking.platforms.objects import PLACEHOLDER_SYMBOL
from burnish.compiler.schedule.plans import Plan, lower
from burnish.target import Target, variant_name


def schedule_kernels(program: Program, targets: Sequence[Target], scheduler: Scheduler, name: str) -> Variants:
    """Give each distinct kernel a plan for each target. `scheduler` decides for the native ones."""
    plans = {
        kernel: shared_plans(kernel, targets, scheduler if kernel.backend == "native" else c_plan)
        for kernel in progress.counted(program.kernels)
    }
    suffixes = {each: re.sub(r"\W", "_", f"_{variant_name(each)}") if len(targets) > 1 else "" for each in targets}
    variants = []
    for target in targets:
        owners = {kernel: code_target(kernel, target, targets) for kernel in plans}
        own_plans = {kernel: plans[kernel][targets.index(owner)] for kernel, owner in owners.items()}
        names = {kernel: kernel.name(number) + suffixes[owners[kernel]] for number, kernel in enumerate(plans)}
        variants.append(Executable(program, target, name, own_plans, names, owners))
    return tuple(variants)


def lower_kernels(executable: Executable, compilers: Mapping[Target, ObjectCompiler]) -> Executable:
    """Lower each kernel that the cache lacks to loops and on to LLVM IR, and list the steps of a run.

    The LLVM IR goes to a compiler at once, so that its workers compile one kernel while this lowers the next.
    """
    code = {}
    for kernel, plan in progress.counted(executable.plans.items()):
        target = executable.code_targets[kernel]
        code[kernel] = kernel_cache.find_code(kernel, plan, target) or _lower_anew(kernel, plan, target)
        for definition in chain.from_iterable(code[kernel].definitions):
            compilers[target].submit(emit_module([definition], target))
    builder = _StepBuilder(replace(executable, code=code))
    steps = tuple(step for call in executable.program.steps for step in builder.steps(call))
    derived = {tensor: origin for origin, tensor in builder.derived.items()}
    return replace(executable, code=code, steps=steps, derived=derived)


def _lower_anew(kernel: Kernel, plan: Plan, target: Target) -> KernelCode:
    lowered = lower(kernel, plan)
    texts = tuple(format_function(PLACEHOLDER_SYMBOL, function) for function in lowered.functions)
    if kernel.backend != "native":
        return KernelCode(lowered.interface, texts, (), lowered.functions)
    definitions = (
        tuple(emit_kernel(PLACEHOLDER_SYMBOL, each, kernel.dimensions, target)) for each in lowered.functions
    )
    code = KernelCode(lowered.interface, texts, tuple(definitions), lowered.functions)
    kernel_cache.keep_code(kernel, plan, target, code)
    return code


class _StepBuilder:
    """Gives the tensors that a schedule brings in, temporaries and packed weights, names within the whole model."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.derived: dict[tuple[Tensor, tuple[Recipe, ...]], Tensor] = {}
        self.temporary_count = 0

    def steps(self, call: object) -> Iterator[Step]:
        executable = self.executable
        if isinstance(call, ExternalPart):
            yield Step(f"{executable.name}_region_{call.number}", call.arguments, results(call), external=call)
            return
        assert isinstance(call, Call)
        kernel, interface = call.kernel, executable.code[call.kernel].interface
        tensors = dict(zip(kernel.parameters, call.arguments, strict=True))
        for temporary in interface.temporaries:
            name, size = f"temporary{self.temporary_count}", call.bind(temporary.size)
            tensors[temporary] = Tensor(name, (size,), temporary.dtype, "variable")
            self.temporary_count += 1
        for parameter, (source, recipes) in interface.derived.items():
            tensors[parameter] = self.derived_constant(parameter, tensors[source], recipes)
        for symbol, signature in zip(executable.symbols(kernel), interface.signatures, strict=True):
            arguments = tuple(tensors[parameter] for parameter in signature.parameters)
            yield Step(
                executable.kernel_names[kernel],
                arguments,
                arguments[:1],
                call.region,
                symbol=symbol,
                tasks=call.bind(signature.tasks),
                scratch_bytes=call.bind(signature.scratch_bytes),
                dimensions=call.dimensions,
                faults=call.faults,
                in_place=call.copies and executable.program.in_place.get(call.arguments[0]),
            )

    def derived_constant(self, parameter: Tensor, source: Tensor, recipes: tuple[Recipe, ...]) -> Tensor:
        new = Tensor(f"{source}_packed{len(self.derived)}", parameter.shape, parameter.dtype, "constant")
        return self.derived.setdefault((source, recipes), new)

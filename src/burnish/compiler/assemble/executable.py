"""A model on its way from kernels to a library. Each pass fills in the fields that are listed under its name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from burnish.compiler.codegen.llvm import Definition
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import External
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.loops import Function
from burnish.compiler.ir.program import Kernel, Program, Recipe
from burnish.compiler.ir.steps import Place, Step
from burnish.compiler.linking.constants import ConstantTable
from burnish.compiler.linking.modules import Module
from burnish.compiler.linking.platforms import object_format
from burnish.compiler.linking.platforms.objects import PLACEHOLDER_SYMBOL
from burnish.compiler.schedule.plans import Interface, Plan
from burnish.target import Target


@dataclass(frozen=True, slots=True)
class KernelCode:
    """What lowering makes of a kernel and its plan. All but `functions` is an entry of the kernel cache."""

    interface: Interface
    loops: tuple[str, ...]  # each function's loop IR, as text
    definitions: tuple[tuple[Definition, ...], ...]  # each function's LLVM IR, if the kernel is native
    functions: tuple[Function, ...] = ()  # the loop IR itself, for the verifier and the C back end


@dataclass(frozen=True, slots=True)
class Executable:
    """The model for one target."""

    program: Program
    target: Target
    name: str  # the prefix of the library's symbols
    # schedule
    plans: Mapping[Kernel, Plan]
    kernel_names: Mapping[Kernel, str]
    code_targets: Mapping[Kernel, Target]  # its own target; or a lower variant's, whose kernel it shares
    # lower
    code: Mapping[Kernel, KernelCode] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    derived: Mapping[Tensor, tuple[Tensor, tuple[Recipe, ...]]] = field(default_factory=dict)  # constants, by recipes
    # pack; all variants have the same
    constants: ConstantTable = field(default_factory=ConstantTable)
    modules: Mapping[External, Module] = field(default_factory=dict)
    # pack places the constants, and memory all other tensors
    places: Mapping[Tensor, Place] = field(default_factory=dict)
    slot_bytes: tuple[Index, ...] = ()

    def own(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """Those of the kernels that it does not take from another variant."""
        return [kernel for kernel in kernels if self.code_targets[kernel] == self.target]

    def function_names(self, kernel: Kernel) -> list[str]:
        """The kernel's name, and a number if it has several functions."""
        name, count = self.kernel_names[kernel], len(self.code[kernel].loops)
        return [name] if count == 1 else [f"{name}_{number}" for number in range(count)]

    def symbols(self, kernel: Kernel) -> list[str]:
        return [object_format(self.target.triple).symbol(self.name, name) for name in self.function_names(kernel)]

    def loops_text(self, kernel: Kernel) -> str:
        pairs = zip(self.code[kernel].loops, self.function_names(kernel), strict=True)
        return "\n\n".join(text.replace(PLACEHOLDER_SYMBOL, name) for text, name in pairs)


Variants: TypeAlias = tuple[Executable, ...]  # one for each of a library's targets, the best first

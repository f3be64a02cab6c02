"""Checks that each form of the IR is well formed. A failure is a bug in the compiler, never in the model."""

from burnish.compiler.ir.expr import FastSum, Load, Reduce
from burnish.compiler.ir.graph import Graph, Stage
from burnish.compiler.ir.loops import Assign, Block, For, Function, If, Let, Run, Store, operands
from burnish.compiler.ir.node import Node, free_in, walk
from burnish.compiler.ir.printer import format_stage
from burnish.compiler.ir.program import Program, results
from burnish.compiler.ir.sweeps import Sweep


class VerifyError(AssertionError):
    pass


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise VerifyError(problem)


def require_of(stage: Stage, holds: bool, problem: str) -> None:
    if not holds:
        raise VerifyError(f"this stage {problem}:\n{format_stage(stage)}")


def verify_graph(graph: Graph) -> None:
    ready = {tensor.flat for tensor in (*(port.tensor for port in graph.inputs), *graph.constants)}
    ready.update(tensor.flat for external in graph.externals for tensor in external.outputs)
    ready.update(carry.state.flat for carry in graph.carries)  # nothing writes a state that starts empty
    for stage in graph.stages:
        is_ready = all(tensor.flat in ready or tensor.size == 0 for tensor in stage.reads)
        require_of(stage, is_ready, "reads a tensor before it is written")
        _verify_stage(stage)
        ready.add(stage.output.flat)
    missing = [port.name for port in graph.outputs if port.tensor.flat not in ready and port.tensor.size != 0]
    require(not missing, f"nothing writes the outputs {missing}")


def _verify_stage(stage: Stage) -> None:
    free = stage.body.free.union(*map(free_in, stage.index))
    require_of(stage, free.issubset(stage.axes), "uses a variable that no loop binds")
    require_of(stage, stage.body.dtype == stage.output.dtype, "stores another type than its output's")
    require_of(stage, all(len(load.indices) == load.tensor.rank for load in stage.loads), "has an index of wrong rank")
    require_of(stage, len({each.axes for each in stage.reductions}) <= 1, "reduces over several sets of axes")


def verify_program(program: Program) -> None:
    """Each kernel uses only its own parameters and dimensions, and each call passes tensors that are ready and fit."""
    for kernel in program.kernels:
        known = set(kernel.parameters)
        for stage in kernel.stages:
            _verify_stage(stage)
            require_of(stage, known.issuperset(stage.inputs), "reads a tensor that its kernel is not given")
            require_of(stage, set(kernel.dimensions).issuperset(stage.symbols), "uses a dimension of the model's")
            known.add(stage.output)
    ready = {port.tensor.flat for port in program.graph.inputs} | program.graph.constants.keys()
    ready.update(carry.state.flat for carry in program.graph.carries)
    for step in program.steps:
        ready.update(results(step))
        require(all(each in ready or each.size == 0 for each in step.arguments), f"{results(step)} come too early")
    for call in program.calls:
        formal = [tensor.dtype for tensor in call.kernel.parameters]
        actual = [tensor.dtype for tensor in call.arguments]
        fits = formal == actual and len(call.dimensions) == len(call.kernel.dimensions)
        require(fits, f"the call for {results(call)} does not fit its kernel")


def verify_function(function: Function) -> None:
    """Every variable is bound, every store has the right type, and every reduction has been lowered to loops."""
    tensors = {*function.parameters, *function.scratch}
    evaluated: list[object] = []

    def check(block: Block, bound: frozenset[Node]) -> None:
        for statement in block:
            evaluated.extend(operands(statement))
            if not all(free_in(operand) <= bound for operand in operands(statement)):
                raise VerifyError(f"nothing binds a variable in {statement}")
            match statement:
                case For(var, _, _, body):
                    check(body, bound | {var})
                case If(_, body, otherwise):
                    check(body, bound)
                    check(otherwise, bound)
                case Let(name):
                    bound |= {name}
                case Run(inner):
                    verify_function(inner)
                case Assign(target, value) | Store(target, _, value) if target.dtype != value.dtype:
                    raise VerifyError(f"the types differ in {statement}")

    check(function.body, frozenset([function.task]))
    for node in walk(*evaluated):
        if isinstance(node, (Reduce, FastSum, Sweep)) or (isinstance(node, Load) and node.tensor not in tensors):
            raise VerifyError(f"a reduction or an unknown tensor is left: {node}")

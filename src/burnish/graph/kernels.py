"""Turns stages into calls to kernels, so that equal work is scheduled and compiled once."""

from dataclasses import replace

from burnish.graph.axes import rename_axes
from burnish.ir.expr import Fault, Tensor
from burnish.ir.graph import Graph, Stage
from burnish.ir.node import find
from burnish.ir.program import Call, Kernel, Program


def extract_kernels(graph: Graph) -> Program:
    return Program(graph, tuple(map(_call, graph.stages)))


def _call(stage: Stage) -> Call:
    arguments = (stage.output, *(tensor for tensor in stage.inputs if tensor is not stage.output))
    parameters = tuple(
        Tensor(f"x{position}" if position else "y", tensor.shape, tensor.dtype, tensor.role)
        for position, tensor in enumerate(arguments)
    )
    faults = find(Fault, *stage.parts)
    names = dict(zip((*arguments, *faults), (*parameters, *(Fault(str(n)) for n in range(len(faults)))), strict=True))
    kernel = Kernel(replace(rename_axes(stage.substitute(names)), origins=(), region=None), parameters)
    return Call(kernel, arguments, tuple(fault.message for fault in faults), stage.origins, stage.region)

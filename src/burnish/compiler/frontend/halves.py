"""Finds the nodes that must see float16 and bfloat16 values as they are stored.

Operators compute in float32 and pass that precision on, as onnxruntime's do. But a model may test whether a value has
overflowed, as T5 does, and in float32 it has not. So tests read rounded values, and so does what leads up to them.
"""

from collections.abc import Mapping, Sequence

from onnx import FunctionProto, NodeProto

from burnish.compiler.frontend.structure import qualified, subgraphs

_TESTS = frozenset({"IsInf", "IsNaN", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# Rounding stops at these, or a single comparison near the outputs would slow down all of the model.
_ROUNDING_STOPS_AT = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Shape", "Size"})


class OverflowTests:
    def __init__(self, functions: Mapping[tuple[str, str], FunctionProto]) -> None:
        self._functions = functions
        self._tested_by_function: dict[tuple[str, str], set[str]] = {}

    def reads_rounded(self, nodes: Sequence[NodeProto]) -> list[bool]:
        """Say for each of the sorted nodes whether it is a test, or feeds one with no matrix product in between.

        IsNaN(a * b - c * d) is true if both products overflow, so the subtraction must see them rounded too.
        """
        return self._trace(nodes)[0]

    def _trace(self, nodes: Sequence[NodeProto]) -> tuple[list[bool], set[str]]:
        """The flags, and the names of the tensors that flagged nodes read."""
        tested: set[str] = set()
        flags = []
        for node in reversed(nodes):
            feeds_test = node.op_type not in _ROUNDING_STOPS_AT and not tested.isdisjoint(node.output[:])
            is_rounded = node.op_type in _TESTS or feeds_test
            flags.append(is_rounded)
            tested.update(filter(None, node.input if is_rounded else ()), self._tested_within(node))
        return flags[::-1], tested

    def _tested_within(self, node: NodeProto) -> set[str]:
        """The outer tensors that reach a test in the node's function or subgraphs."""
        if self._functions and (key := (qualified(node.domain, node.op_type), node.overload)) in self._functions:
            if key not in self._tested_by_function:
                self._tested_by_function[key] = self._trace(self._functions[key].node)[1]
            pairs = zip(self._functions[key].input, node.input, strict=False)
            return {actual for formal, actual in pairs if formal in self._tested_by_function[key] and actual}
        tested: set[str] = set()
        for graph in subgraphs(node) if node.op_type in ("If", "Loop", "Scan", "SequenceMap") else ():
            tested |= self._trace(graph.node)[1]
            if any(value.name in tested for value in graph.input):
                tested.update(node.input)
        return tested

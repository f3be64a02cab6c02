"""Rebuilds the graph of ONNX nodes from the IR's stages, because back ends take nodes and not stages."""

from collections import defaultdict
from types import MappingProxyType

from burnish.backends.views import Node, Value
from burnish.compiler.graph.simplify import reachable
from burnish.compiler.ir.expr import Tensor
from burnish.compiler.ir.graph import Graph, Operation, Stage
from burnish.compiler.ir.index import is_late
from burnish.compiler.ir.stretching import Stride


class NodeGraph:
    """The nodes that the model's outputs depend on, in topological order.

    `operations`, `stages`, `reads` and `sources` map each node to its IR operation, its stages, the tensors that it
    reads, and the nodes that write those.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.values: dict[Tensor, Value] = {}
        owners = {tensor: operation for operation in graph.operations for tensor in operation.written}
        stages = defaultdict(list)
        reads: dict[Operation | None, list[Tensor]] = defaultdict(list)  # None: stages that belong to no node
        for stage in graph.stages:
            owner = owners.get(stage.output)
            stages[owner].append(stage)
            reads[owner] += stage.reads
        # A node such as Shape reads no data, so it must not force its input to be computed and stored.
        self._data_independent = {
            op for op in graph.operations if not any(_is_runtime_input(tensor, op) for tensor in reads[op])
        }
        for operation in set(graph.operations) - self._data_independent:
            reads[operation] += filter(None, operation.inputs)
        # The tensors that must be stored, whichever nodes read them.
        self.results = {*graph.roots, *reads[None]}
        self.copies: list[Stage] = stages[None]  # They copy a tensor into an output's own buffer.

        sources = {op: {owners[t] for t in reads[op] if t in owners} - {op} for op in graph.operations}
        # A node may rely on a check of late sizes without using them, so it stays behind the nodes that find them.
        self._finding_sizes = {owners.get(symbol.source) for symbol in graph.late_symbols}
        latest: set[Operation] = set()
        for operation in graph.operations:
            sources[operation] |= latest
            latest = {operation} if operation in self._finding_sizes else latest
        live = reachable(sources, (owners[tensor] for tensor in self.results if tensor in owners))
        used = self.results.union(*(set(reads[op]) - set(op.written) for op in live))
        nodes = {op: self._view(op, used) for op in graph.operations if op in live}
        self.operations = {node: operation for operation, node in nodes.items()}
        self.stages = {node: stages[operation] for operation, node in nodes.items()}
        self.reads = {node: set(reads[operation]) for operation, node in nodes.items()}
        self.sources = {node: {nodes[source] for source in sources[op]} for op, node in nodes.items()}
        self._readers = defaultdict(list)
        for node, own in self.sources.items():
            for source in own:
                self._readers[source].append(node)

    def _view(self, operation: Operation, used: set[Tensor]) -> Node:
        """Make the `Node` that back ends see. An output that is unused, or that it does not write itself, is None."""
        inputs = tuple(self.value(tensor) if tensor else None for tensor in operation.inputs)
        results = tuple(
            self.value(tensor) if tensor and tensor in used and tensor in operation.written else None
            for tensor in operation.outputs
        )
        origin = operation.origin
        return Node(operation.kind, origin.name, operation.opset, MappingProxyType(origin.attributes), inputs, results)

    def value(self, tensor: Tensor) -> Value:
        """The one `Value` that stands for this tensor. Back ends compare values by identity."""
        if tensor not in self.values:
            array = self._graph.constants.get(tensor)
            if array is not None:
                array = array.view()
                array.flags.writeable = False
            name = self._graph.labels.get(tensor.name, tensor.name)
            self.values[tensor] = Value(name, tensor.dtype, tensor.shape, array)
        return self.values[tensor]

    def why_not_external(self, node: Node) -> str:
        """Why no external back end can take this node, so that it must become kernels. Empty if one can."""
        if self.operations[node].kind == "If" or any(hasattr(value, "node") for value in node.attributes.values()):
            return "it holds a graph"
        operation = self.operations[node]
        extents = (extent for value in node.inputs + node.outputs if value for extent in value.shape)
        symbols = [symbol for stage in self.stages[node] for symbol in stage.symbols]
        if any(isinstance(symbol, Stride) for symbol in symbols):
            return "only the run shows whether it broadcasts"
        if operation in self._finding_sizes or is_late(*extents, *symbols):
            return "its sizes are known only during the run"
        if operation in self._data_independent or not any(node.outputs):
            return "it needs no data of the run"
        return ""

    def sole_reader(self, node: Node) -> Node | None:
        """The only reader of this node's only output, if there is one and the output is not needed elsewhere."""
        outputs = list(filter(None, node.outputs))
        if len(outputs) != 1 or not self.results.isdisjoint(self.operations[node].written):
            return None
        readers = self._readers[node]
        return readers[0] if len(readers) == 1 and outputs[0] in readers[0].inputs else None


def _is_runtime_input(tensor: Tensor, operation: Operation) -> bool:
    """Whether the tensor comes from outside the operation, and is not a constant."""
    return tensor.role != "constant" and tensor not in operation.written

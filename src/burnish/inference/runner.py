"""Presents a model as its file declares it, although its libraries know only numeric tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from burnish.inference.description import NodeArg, describe_value, refine_output, tensor_type
from burnish.inference.encoding import EncodedOutput, StringTable
from burnish.inference.feeds import Feed, check_feed, declare_input
from burnish.options import Dims
from burnish.runtime.session import output_positions

if TYPE_CHECKING:
    from burnish.inference.variants import Variants


class Runner:
    def __init__(self, variants: "Variants", dims: Dims) -> None:
        summary = variants.summary
        self._variants, self._encoding = variants, summary.encoding
        self.inputs = dict(variants.inputs)
        self.outputs = [describe_value(declared, dims) for declared in summary.outputs]
        if variants.outputs:
            names = {name for declared in self.inputs.values() for name in declared.dim_names}
            self.outputs = [refine_output(*pair, names) for pair in zip(self.outputs, variants.outputs, strict=True)]
        if self._encoding:
            self._table = StringTable(self._encoding.strings)
            self._positions = {output.name: position for position, output in enumerate(self._encoding.outputs)}
            for declared in summary.inputs:
                if declared.name in self._encoding.string_inputs:
                    self.inputs[declared.name] = declare_input(replace(declared, dtype="object"), dims)
            tensors = {output.name: output for output in self.outputs}
            self.outputs = [_describe(output, tensors[output.tensors[0]]) for output in self._encoding.outputs]

    def run(self, output_names: Iterable[str] | None, feed: Feed, run_options: object) -> list[Any]:
        names: Any = list(output_names) if isinstance(output_names, Iterator) else output_names  # It is read twice.
        if isinstance(names, str | dict) and not names:
            names = None
        if not self._encoding:
            return self._variants.run(names, feed, run_options)
        wanted = [self._encoding.outputs[position] for position in output_positions(names, self._positions)]
        strings = self._table.strings
        if self._encoding.string_inputs:
            feed = check_feed(feed, self.inputs) | {name: None for name, value in feed.items() if value is None}
            given = [name for name in self._encoding.string_inputs if feed.get(name) is not None]
            encoded, strings = self._table.encode({name: feed[name] for name in given})
            feed = {**feed, **encoded}
        tensors: Sequence[str] = [name for output in wanted for name in output.tensors]
        arrays = dict(zip(tensors, self._variants.run(tensors, feed, run_options), strict=True))
        return [output.decode(arrays, strings) for output in wanted]


def _describe(output: EncodedOutput, first_tensor: NodeArg) -> NodeArg:
    element = tensor_type("object") if output.of_strings else first_tensor.type
    if output.kind == "maps":
        key = "string" if isinstance(output.keys[0], str) else "int64"
        return NodeArg(output.name, f"seq(map({key},{tensor_type('float32')}))", [])
    if output.kind == "sequence":
        return NodeArg(output.name, f"seq({element})", [])
    return NodeArg(output.name, element, first_tensor.shape)

"""Rewrites a model with string labels, ZipMap or a list of tensors for an output, so that it has only numeric tensors.

Before:  label, scores = LinearClassifier<classlabels_strings = ["no", "yes"]>(x)
         probabilities = ZipMap<classlabels_strings = ["no", "yes"]>(scores)
After:   class, scores = LinearClassifier<classlabels_ints = [0, 1]>(x)
         label = Gather([0, 1], class)

The outputs are now `label` and `scores`, and the `Encoding` says how to make the original ones of them.

Every string becomes its position in one table. Equal strings get equal positions, so an operator that only moves or
compares strings needs no change. A model that does anything else with them is refused.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from burnish.compiler.frontend.reader import ModelFile
from burnish.compiler.frontend.structure import node_name, qualified, sort_nodes, subgraphs
from burnish.errors import ModelError
from burnish.inference.cache.summary import names_read
from burnish.inference.encoding import EncodedOutput, Encoding

_ML = "ai.onnx.ml"
_ZIP_MAP = f"{_ML}.ZipMap"
_INTEGER_LABELS = {  # the attribute that takes the place of `classlabels_strings`
    f"{_ML}.LinearClassifier": "classlabels_ints",
    f"{_ML}.SVMClassifier": "classlabels_ints",
    f"{_ML}.TreeEnsembleClassifier": "classlabels_int64s",
}
_MOVE_STRINGS = {
    *("Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"),
    *("SequenceConstruct", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
    f"{_ML}.ArrayFeatureExtractor",
}
_INSPECT_STRINGS = {"Equal", "Shape", "Size"}
_DEFAULT_LABEL = b"_Unused"  # LabelEncoder's


def rewrite_to_tensors(file: ModelFile) -> tuple[ModelFile, Encoding | None]:
    """Return the rewritten model, or the same one and None if it needs no rewriting."""
    if not _may_need_rewriting(file.proto.graph):
        return file, None
    proto = deepcopy(file.proto)
    graph = proto.graph
    given = {value.name for value in (*graph.input, *graph.initializer)}
    nodes = sort_nodes(graph.node, [value.name for value in graph.output], given)
    strings = _StringEncoder(graph)
    nodes = [new for node in nodes for new in strings.rewrite(node)]
    producers = {name: node for node in nodes for name in node.output}
    outputs = [_encode_output(value.name, producers, strings.tensors) for value in graph.output]
    if not strings.tensors and all(output.kind == "tensor" for output in outputs):
        return file, None

    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in strings.tensors and value.type.HasField("tensor_type"):
            value.type.tensor_type.elem_type = TensorProto.INT64
    declared = {value.name: deepcopy(value) for value in graph.output}
    names = list(dict.fromkeys(name for output in outputs for name in output.tensors))
    nodes = sort_nodes(nodes, names, given | strings.added)  # This drops the ZipMaps.
    kept = [deepcopy(node) for node in nodes]
    del graph.node[:], graph.output[:]
    graph.node.extend(kept)
    graph.output.extend(declared.get(name) or helper.make_empty_tensor_value_info(name) for name in names)
    if not any(entry.domain in ("", "ai.onnx") for entry in proto.opset_import):
        proto.opset_import.add(domain="", version=13)
    for entry in proto.opset_import:
        if entry.domain == _ML:
            entry.version = max(entry.version, 2)  # Version 2 changes only LabelEncoder.
    string_inputs = [value.name for value in graph.input if value.name in strings.tensors]
    return replace(file, proto=proto), Encoding([_text(each) for each in strings.table], string_inputs, outputs)


def _may_need_rewriting(graph: GraphProto) -> bool:
    types = [value.type for value in (*graph.input, *graph.output)]
    return (
        any(each.tensor_type.elem_type == TensorProto.STRING or each.HasField("sequence_type") for each in types)
        or any(tensor.data_type == TensorProto.STRING for tensor in graph.initializer)
        or any(node.domain == _ML for node in graph.node)
    )


def _encode_output(name: str, producers: Mapping[str, NodeProto], string_tensors: set[str]) -> EncodedOutput:
    node = producers.get(name)
    while node and _operator(node) == "Identity" and node.input:
        node = producers.get(node.input[0])
    if node and _operator(node) == _ZIP_MAP and len(node.input) == 1:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        texts = attributes.get("classlabels_strings", AttributeProto()).strings
        numbers = attributes.get("classlabels_int64s", AttributeProto()).ints
        if bool(texts) == bool(numbers):
            raise ModelError("it needs either `classlabels_strings` or `classlabels_int64s`", where=_where(node))
        return EncodedOutput(name, "maps", [node.input[0]], keys=[*map(_text, texts), *numbers])
    if node and _operator(node) == "SequenceConstruct" and node.input:
        return EncodedOutput(name, "sequence", list(node.input), name in string_tensors)
    return EncodedOutput(name, "tensor", [name], name in string_tensors)


class _StringEncoder:
    """Rewrites a graph's constants, and then its nodes one by one in topological order."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._taken = names_read(graph.node).union(*(node.output for node in graph.node))
        self._taken.update(value.name for value in (*graph.input, *graph.initializer))
        self.table: dict[bytes, int] = {}
        self.added: set[str] = set()  # the names of new tensors
        # Those that held strings, and now hold positions in the table.
        self.tensors = {value.name for value in graph.input if value.type.tensor_type.elem_type == TensorProto.STRING}
        self.tensors.update(tensor.name for tensor in graph.initializer if self._encode_tensor(tensor))

    def rewrite(self, node: NodeProto) -> list[NodeProto]:
        """Change the node in place, and return it with any that must follow it."""
        reads_strings = not self.tensors.isdisjoint(names_read([node]))
        _modernise_mapper(node, reads_strings)
        operator, attributes = _operator(node), {attribute.name: attribute for attribute in node.attribute}
        if operator in _INTEGER_LABELS and not reads_strings:
            return self._rewrite_classifier(node, attributes)
        gives_strings = False
        if operator == "Constant":
            gives_strings = self._encode_attributes(attributes, "value", "value_string", "value_strings")
        elif operator == f"{_ML}.LabelEncoder":
            self._require(node, reads_strings == self._encode_attributes(attributes, "keys_strings", "keys_tensor"))
            if gives_strings := self._encode_attributes(attributes, "values_strings", "values_tensor"):
                self._encode_default(node, attributes)
        elif not reads_strings:
            return [node]
        elif operator == f"{_ML}.OneHotEncoder":
            self._require(node, self._encode_attributes(attributes, "cats_strings"))
        elif operator == "Cast" and "to" in attributes and attributes["to"].i == TensorProto.STRING:
            attributes["to"].i, gives_strings = TensorProto.INT64, True
        else:
            gives_strings = operator in _MOVE_STRINGS
            self._require(node, (gives_strings or operator in _INSPECT_STRINGS) and not subgraphs(node))
        if gives_strings:
            self.tensors.update(filter(None, node.output))
        return [node]

    def _rewrite_classifier(self, node: NodeProto, attributes: Mapping[str, AttributeProto]) -> list[NodeProto]:
        """Number the classes from 0, and look their labels up afterwards.

        The labels' positions in the table would not do: for two classes, onnxruntime may give 0 or 1 whatever the
        integer labels are, where with strings it gives the first or the second.
        """
        labels = attributes.get("classlabels_strings")
        if labels is None or not labels.strings or not node.output:
            return [node]
        positions, integer_name = self._positions(labels.strings), _INTEGER_LABELS[_operator(node)]
        labels.CopyFrom(helper.make_attribute(integer_name, range(len(positions))))
        if integer_name in attributes:  # It is empty.
            node.attribute.remove(attributes[integer_name])
        if not (label := node.output[0]):
            return [node]
        node.output[0], table = self._new_name(f"{label}/class"), self._new_name(f"{label}/labels")
        self._graph.initializer.append(numpy_helper.from_array(np.array(positions, np.int64), table))
        self.tensors.add(label)
        return [node, helper.make_node("Gather", [table, node.output[0]], [label], node_name(node))]

    def _encode_default(self, node: NodeProto, attributes: Mapping[str, AttributeProto]) -> None:
        """Set a LabelEncoder's default for integers to the position of its default for strings."""
        if self._encode_attributes(attributes, "default_tensor"):
            return
        default = attributes["default_string"].s if "default_string" in attributes else _DEFAULT_LABEL
        for name in attributes.keys() & {"default_string", "default_int64"}:
            node.attribute.remove(attributes[name])
        node.attribute.append(helper.make_attribute("default_int64", self._positions([default])[0]))

    def _encode_attributes(self, attributes: Mapping[str, AttributeProto], *names: str) -> bool:
        """Turn those of the named attributes that hold strings into their integer twins. Return whether any did."""
        found = False
        for attribute in (attributes[name] for name in names if name in attributes):
            twin = attribute.name.replace("string", "int" if attribute.name.startswith("value_") else "int64")
            if attribute.type == AttributeProto.STRING:
                attribute.CopyFrom(helper.make_attribute(twin, self._positions([attribute.s])[0]))
            elif attribute.strings:
                attribute.CopyFrom(helper.make_attribute(twin, self._positions(attribute.strings)))
            elif not self._encode_tensor(attribute.t):
                continue
            found = True
        return found

    def _encode_tensor(self, tensor: TensorProto) -> bool:
        if tensor.data_type != TensorProto.STRING:
            return False
        tensor.data_type = TensorProto.INT64
        tensor.int64_data[:] = self._positions(tensor.string_data)
        tensor.ClearField("string_data")
        return True

    def _positions(self, strings: Iterable[bytes]) -> list[int]:
        return [self.table.setdefault(text, len(self.table)) for text in strings]

    def _new_name(self, name: str) -> str:
        while name in self._taken or name in self.added:
            name += "'"
        self.added.add(name)
        return name

    @staticmethod
    def _require(node: NodeProto, is_supported: bool) -> None:
        if not is_supported:
            cause = "it works on strings, which burnish takes only as labels and categories"
            raise ModelError(cause, where=_where(node), fix="do that step in Python, and export the rest of the model")


def _modernise_mapper(node: NodeProto, reads_strings: bool) -> None:
    """Make a LabelEncoder with keys and values of a CategoryMapper, or of a LabelEncoder of version 1.

    Those map either way, according to the type of their input.
    """
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if _operator(node) == f"{_ML}.CategoryMapper" and attributes.keys() >= {"cats_strings", "cats_int64s"}:
        strings, numbers = attributes["cats_strings"], attributes["cats_int64s"]
    elif _operator(node) == f"{_ML}.LabelEncoder" and "classes_strings" in attributes:
        strings = attributes["classes_strings"]
        numbers = node.attribute.add(type=AttributeProto.INTS, ints=range(len(strings.strings)))
    else:
        return
    node.op_type = "LabelEncoder"
    strings.name, numbers.name = (
        ("keys_strings", "values_int64s") if reads_strings else ("values_strings", "keys_int64s")
    )


def _operator(node: NodeProto) -> str:
    return qualified(node.domain, node.op_type)


def _where(node: NodeProto) -> str:
    return f"{node.op_type} node {node_name(node)!r}"


def _text(string: bytes) -> str:
    return string.decode(errors="surrogateescape")

"""Recovers what a file's initializers were before the export: parameters or buffers, and one tensor or several.

Exporters keep one initializer for all tensors that are equal, such as the scales and variances of fresh BatchNorms. The
model computes the same, but training would change those tensors as one.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import onnx

from opframe.interop.building import LARGEST_FILL

# The metadata of PyTorch's dynamo exporter.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"
_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]*)'", re.MULTILINE)
TRAINABLE = "opframe.trainable"  # of an initializer that opframe wrote: "true" or "false"

_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
_Read = tuple[onnx.NodeProto, int]  # a node, and the position of one of its inputs


def _metadata(entries: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((str(entry.value) for entry in entries if entry.key == key), "")


class Origins:
    """Reads the traces that PyTorch's exporters, and opframe's own, leave in a model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = graph = model.graph
        entries = _ENTRY.findall(_metadata(graph.metadata_props, _SIGNATURE))
        self._by_argument = {argument: name for argument, _, name in entries}
        self._is_parameter = {name: kind == "PARAMETER" for _, kind, name in entries}
        self._is_torchscript = model.producer_name == "pytorch" and not any(n.metadata_props for n in graph.node)
        folded = {value.name: _metadata(value.metadata_props, _FOLDED_FROM) for value in graph.value_info}
        self._folded_from = {name: re.findall(r"'([^']*)'", text) for name, text in folded.items() if text}
        fed = {value.name for value in graph.input}
        self._weights = {t.name: t for t in graph.initializer if t.data_type in _FLOATS and t.dims}
        self._fed = fed & self._weights.keys()
        self._taken = {*fed, *(t.name for t in graph.initializer), *(y for node in graph.node for y in node.output)}
        self._room = LARGEST_FILL // 8  # in elements, since a small file can ask for many copies

    def trainable(self) -> dict[str, bool]:
        """Maps each initializer of which the file says so to whether it is to be trained."""
        said = dict(self._is_parameter)
        for name, sources in self._folded_from.items() if said else ():
            # A BatchNorm that is folded into a layer gives it a bias, which is named after the weight.
            said.setdefault(name, any(said.get(x) or said.get(str(x).removesuffix("_bias")) for x in sources))
        for tensor in self._graph.initializer:
            if text := _metadata(tensor.metadata_props, TRAINABLE):
                said[tensor.name] = text == "true"
        return said

    def unmerge(self) -> None:
        """Edits the model, so that tensors which were merged for being equal have an initializer each."""
        self._replace_identities()
        self._follow_arguments()
        self._split_statistics()

    def _copy(self, source: str, name: str) -> bool:
        """Adds a copy of an initializer under a new name, if that is possible, and tells whether it was."""
        if not 0 < (size := math.prod(self._weights[source].dims)) <= self._room or source in self._fed:
            return False
        self._room -= size
        self._weights[name] = copy = self._graph.initializer.add()
        copy.CopyFrom(self._weights[source])
        copy.name = name
        self._taken.add(name)
        return True

    def _replace_identities(self) -> None:
        """Turns an Identity of an initializer into a copy, since that is how TorchScript writes a merged tensor.

        That exporter also folds a weight anew for each use, under a name that starts with `onnx::`. Two of those that
        are equal are more likely one shared layer than two, so they stay one unless all their elements are the same.
        """
        nodes, outputs, replaced = self._graph.node, {value.name for value in self._graph.output}, []
        reads = [(node, k) for node in nodes if node.op_type != "Identity" for k in range(len(node.input))]
        statistics = {node.input[k] for node, k in reads if _is_statistic((node, k))}
        others = {node.input[k] for node, k in reads if not _is_statistic((node, k))}
        for index, node in enumerate(nodes):
            if node.op_type != "Identity" or len(node.input) != 1 or len(node.output) != 1:
                continue
            source, name = node.input[0], node.output[0]
            if source not in self._weights or not name or name in outputs or name in self._weights:
                continue
            was_merged = self._is_torchscript and (name[:6] != "onnx::" or _is_uniform(self._weights[source]))
            if (was_merged or (name in statistics and source in others)) and self._copy(source, name):
                replaced.append(index)
        for index in reversed(replaced):
            del nodes[index]

    def _follow_arguments(self) -> None:
        """Restores merged tensors from the dynamo exporter's note on each node, which names the tensors of its call."""
        sources = {name: self._is_parameter.keys() & self._folded_from.get(name, [name]) for name in self._weights}
        lost = self._is_parameter.keys() - {source for names in sources.values() for source in names}
        calls: dict[str, list[_Read]] = defaultdict(list)
        for node in self._graph.node if lost else ():
            call = _metadata(node.metadata_props, _CALL)
            calls[call] += [(node, k) for k, name in enumerate(node.input) if sources.get(name)]
        copied_from: dict[str, str] = {}
        for call, reads in calls.items():
            meant = [self._by_argument[x] for x in re.findall(r"%(\w+)", call) if x in self._by_argument]
            for (node, k), tensor in zip(reads, meant) if len(reads) == len(meant) else ():
                source = node.input[k]
                name = f"{tensor}.folded" if source in self._folded_from else tensor
                if tensor in lost and name not in self._taken and self._copy(source, name):
                    copied_from[name], self._is_parameter[name] = source, self._is_parameter[tensor]
                if copied_from.get(name) == source:
                    node.input[k] = name

    def _split_statistics(self) -> None:
        """Gives each reader a copy of a tensor that is a BatchNorm's statistic and also something else."""
        reads: dict[str, list[_Read]] = defaultdict(list)
        for node in self._graph.node:
            for position, name in enumerate(node.input):
                if name in self._weights:
                    reads[name].append((node, position))
        for source, own in reads.items():
            if len(set(map(_is_statistic, own))) == 2:
                for count, (node, k) in enumerate(sorted(own, key=_is_statistic)[1:], 1):
                    if (name := f"{source}.{count}") not in self._taken and self._copy(source, name):
                        node.input[k] = name


def _is_statistic(read: _Read) -> bool:
    return bool(read[0].op_type == "BatchNormalization" and read[1] >= 3)


def _is_uniform(tensor: onnx.TensorProto) -> bool:
    """Tells whether all the elements are the same."""
    data, width = tensor.raw_data, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return bool(data) and bool(data[width:] == data[:-width])

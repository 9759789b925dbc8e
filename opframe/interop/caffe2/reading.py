"""Reads a Caffe2 net and its init net into a net, in which each blob is written only once."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from opframe.errors import FormatError, GraphError, suggestion
from opframe.graph.binding import check_input_names, given_type
from opframe.graph.net import Net
from opframe.graph.nodes import Blob
from opframe.graph.state import Param
from opframe.interop import building
from opframe.interop.building import blamed_on, listed
from opframe.interop.caffe2 import converters, windows  # noqa: F401 (they fill the table)
from opframe.interop.caffe2.conversion import CONVERTERS, Operator
from opframe.interop.caffe2.fills import FILLS, filled
from opframe.interop.caffe2.messages import arguments_of, read_net_def, read_ops
from opframe.schema import catalog
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import DTYPES

_HINTS = ("use_cudnn", "exhaustive_search", "cudnn_exhaustive_search", "ws_nbytes_limit", "order")


def read_caffe2(file: Path, init: Path | None, inputs: Mapping[str, object], params: Mapping[str, ArrayLike]) -> Net:
    proto = read_net_def(file)
    weights, missing = ({}, set()) if init is None else _read_weights(init)
    with blamed_on(file.name):
        types = {op.type for op in proto.op}
        if not types - {""}:
            raise FormatError("its ops have no types, so it is not a Caffe2 NetDef")
        converted = {name for name in types if not building.is_plugin_op(name)}
        if types <= FILLS & converted:
            raise FormatError("it only fills weights; pass it as init=, beside the net that reads them")
        missing |= converted - FILLS - CONVERTERS.keys()
        if missing:
            raise building.unsupported(file.name, missing)
        return _Caffe2Reader(proto, file.name).read(weights, inputs, params)


def _is_fill(op_type: str) -> bool:
    """Tells whether an op of the main net is a fill. A plugin can replace one there, but not in the init net."""
    return op_type in FILLS and not building.is_plugin_op(op_type)


def _read_weights(init: Path) -> tuple[dict[str, Param], set[str]]:
    """Gives the init net's weights by name, and the types of its ops that are not fills."""
    weights, others = {}, set()
    for index, op in enumerate(read_ops(init)):
        if op.type not in FILLS:
            others.add(f"{op.type} (in the init net)")
            continue
        with blamed_on(init.name, f", op {index}"):
            cell = filled(op, arguments_of(op))
        weights[op.output[0]] = cell
    return weights, others


class _Caffe2Reader:
    """Reads a `NetDef`. Of the ops that write one name the last gets it, unless an input or a weight has it."""

    def __init__(self, proto: Any, source: str) -> None:
        self.proto, self.source, self.net = proto, source, Net(proto.name or source)
        self.latest: dict[str, Blob] = {}
        self.last_writer: dict[str, int] = {}
        self.sources: dict[str, None] = {}  # read before they are written
        self.read_writes: set[tuple[int, str]] = set()
        for index, op in enumerate(proto.op):
            for name in op.input:
                self._note_read(name)
            self.last_writer.update(dict.fromkeys(op.output, index))
        firsts = [(index, op.output[0]) for index, op in enumerate(proto.op) if op.output]
        unread = [name for index, name in firsts if (index, name) not in self.read_writes]
        self.outputs = list(dict.fromkeys(proto.external_output or unread))
        for name in self.outputs:
            self._note_read(name)
        self.names = {*self.sources, *self.last_writer}
        self.net._reserved = self.names

    def _note_read(self, name: str) -> None:
        if name in self.last_writer:
            self.read_writes.add((self.last_writer[name], name))
        else:
            self.sources[name] = None

    def read(self, weights: dict[str, Param], inputs: Mapping[str, object], params: Mapping[str, ArrayLike]) -> Net:
        self._add_sources(weights, inputs, params)
        for index, op in enumerate(self.proto.op):
            location = f", op {index}" + (f" ({op.output[0]!r})" if op.output else "")
            with blamed_on(self.source, location), self.net._added_at(self.source + location):
                self._add_op(index, op, params)
        for name in self.outputs:
            self.net.output(name, self.latest[name])
        building.drop_unread(self.net)
        return self.net

    def _add_sources(
        self, weights: dict[str, Param], inputs: Mapping[str, object], params: Mapping[str, ArrayLike]
    ) -> None:
        external = dict.fromkeys([*self.sources, *self.proto.external_input])
        check_input_names(external, inputs)
        known = {*external, *weights, *(name for op in self.proto.op if _is_fill(op.type) for name in op.output)}
        for name in params:
            if name not in known:
                raise GraphError(f"{self.source} has no weight {name!r}{suggestion(name, map(str, external))}")
        unknown = [name for name in self.sources if name not in inputs and name not in params]
        # An exported init net fills the data input with a single element.
        placeholders = [name for name in unknown if name in weights and math.prod(weights[name].type.shape) == 1]
        self._refuse_missing([name for name in unknown if name not in weights] + ([] if inputs else placeholders[:1]))
        for name, given in inputs.items():
            tensor = given_type(name, given, DTYPES["float32"])
            self.latest[name] = self.net.input(name, tensor.shape, tensor.dtype)
        for name in self.sources:
            if name not in inputs:
                self.latest[name] = self._add_weight(name, weights.get(name), params)

    def _refuse_missing(self, missing: Sequence[str]) -> None:
        external = set(self.proto.external_input)
        if early := [name for name in missing if name in self.last_writer and name not in external]:
            raise FormatError(
                f"it reads {listed(early)} before writing it: the ops have a cycle, or an input is missing"
            )
        if missing:
            raise FormatError(
                f"it reads {listed(missing)}, which nothing gives. A Caffe2 net holds no shapes or weights: "
                "give the shape of its data in inputs=, and its weights in init= or params="
            )

    def _add_weight(self, name: str, cell: Param | None, params: Mapping[str, ArrayLike]) -> Blob:
        if name in params:
            cell = building.given_weight(name, params[name], cell.type if cell else None)
        assert cell is not None
        return building.add_weight(self.net, self.net._fresh_name(name) if name in self.net.blobs else name, cell)

    def _add_op(self, index: int, op: Any, params: Mapping[str, ArrayLike]) -> None:
        args = arguments_of(op)
        if _is_fill(op.type):
            cell = filled(op, args)
            self.latest[op.output[0]] = self._add_weight(op.output[0], cell, params)
            return
        args = {
            name: tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
            for name, value in args.items()
        }
        inputs, wanted = [self.latest[name] for name in op.input], [(index, n) in self.read_writes for n in op.output]
        if not building.is_plugin_op(op.type):
            convert, counts = CONVERTERS[op.type]
            if len(inputs) not in counts:
                raise FormatError(f"{op.type} does not take {len(inputs)} inputs")
            result = convert(Operator(op.type, args, self.net, any(wanted[1:])), *inputs)
        else:
            declared = catalog.get(op.type).attrs
            result = self.net.add(
                op.type, inputs, **{k: v for k, v in args.items() if k in declared or k not in _HINTS}
            )
        outputs = as_tuple(result)
        if any(wanted[len(outputs) :]):
            raise FormatError(f"{op.type} gives {len(outputs)} outputs here, but the op has {len(wanted)}")
        for name, blob in zip(op.output, outputs):
            is_final = self.last_writer[name] == index and name not in self.net.blobs
            unique = name if is_final else self.net._fresh_name(name)
            self.latest[name] = building.named(blob, unique, self.names)
            self.names.add(unique)

"""The interface of `onnx.backend`, through which ONNX's own tests and tools run a model."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opframe.compiler.compiled import compile
from opframe.errors import DeviceError, Error, FormatError, GraphError
from opframe.graph.binding import check_input_names
from opframe.graph.state import host_array
from opframe.interop.onnx.conversion import NeedsValues
from opframe.interop.onnx.coverage import NEWEST_OPSET, unsupported_ops
from opframe.interop.onnx.folding import MOST_FOLDED
from opframe.interop.onnx.reading import import_model
from opframe.runtime.devices import get_device
from opframe.schema.tensor import Array

_Run = Callable[[Mapping[str, Any]], Mapping[str, Array]]  # a compiled net


def _device_name(device: str) -> str:
    return device.lower().removesuffix(":0")


def _list_of(sequence: str, results: Mapping[str, Array]) -> list[Array]:
    """Collects the outputs `y.0`, `y.1` and so on, which stand for the sequence `y`."""
    names = itertools.takewhile(results.__contains__, (f"{sequence}.{k}" for k in itertools.count()))
    return [results[name] for name in names]


class _Prepared(base.BackendRep):
    """A model that is ready to run. It is imported once, unless a feed replaces a weight or is needed at import."""

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        self._model, self._device = model, device
        self._declared = dict.fromkeys(value.name for value in model.graph.input)
        self._weights = {tensor.name for tensor in model.graph.initializer}
        # The last import for particular feeds: what it depends on, its compiled net, and the feeds that it fixes.
        self._latest: tuple[object, _Run | None, Sequence[str]] = (None, None, ())
        try:
            self._for_any_feeds: _Run | None = compile(import_model(model, {}, {}), device=device)
        except NeedsValues:
            self._for_any_feeds = None

    def run(self, inputs: object, **kwargs: object) -> tuple[Any, ...]:
        """`inputs` is a dict by name, or a list in the model's order."""
        feeds = dict(self._by_name(inputs))
        for value in self._model.graph.input:
            if value.type.HasField("sequence_type"):
                feeds.update({f"{value.name}.{k}": item for k, item in enumerate(feeds.pop(value.name))})
        if self._for_any_feeds is not None and self._weights.isdisjoint(feeds):
            results = self._for_any_feeds(feeds)
        else:
            run, fixed = self._specialised({name: host_array(feeds[name], f"the input {name!r}") for name in feeds})
            results = run({name: value for name, value in feeds.items() if name not in fixed})
        names = [value.name for value in self._model.graph.output]
        return base.namedtupledict("Outputs", names)(
            *(results[name] if name in results else _list_of(name, results) for name in names)
        )

    def _by_name(self, inputs: object) -> Mapping[str, Any]:
        required = [name for name in self._declared if name not in self._weights]
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(required):
                raise GraphError(f"the model takes the inputs {required}, but is given {len(arrays)}")
            return dict(zip(required, arrays))
        check_input_names(self._declared, inputs)
        if missing := [name for name in required if name not in inputs]:
            raise GraphError(f"the model needs the input {missing[0]!r}")
        return inputs

    def _specialised(self, arrays: Mapping[str, Array]) -> tuple[_Run, Sequence[str]]:
        """Imports the model for the shapes of these feeds, with as few as possible fixed as constants.

        It gives the compiled net and the names of the fixed feeds, and imports again only when one of those or a shape
        changes.
        """

        def key_of(fixed: Sequence[str]) -> object:
            return {name: (a.shape, a.dtype, name in fixed and a.tobytes()) for name, a in arrays.items()}

        key, run, fixed = self._latest
        while run is None or key != key_of(fixed):
            try:
                net = import_model(self._model, arrays, {}, constants={n: arrays[n] for n in fixed if n in arrays})
            except NeedsValues as error:
                # An error that names no input is about a size, which some short list of integers must have decided.
                lists = [name for name, a in arrays.items() if a.dtype.kind == "i" and a.size <= MOST_FOLDED]
                if not (more := [name for name in error.inputs or lists if name not in fixed]):
                    raise
                fixed = [*fixed, *more]
            else:
                key, run, fixed = self._latest = (key_of(fixed), compile(net, device=self._device), fixed)
        return run, fixed


class Backend(base.Backend):
    """`Backend.prepare(model).run(inputs)`, `run_model` and `run_node`, as `onnx.backend` defines them."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            get_device(_device_name(device))
        except Error:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: object) -> bool:
        try:
            return cls.supports_device(device) and not unsupported_ops(model)
        except FormatError:  # its functions are past a limit
            return False

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: object) -> base.BackendRep:
        if not isinstance(model, onnx.ModelProto):
            raise GraphError(f"Backend needs an onnx.ModelProto, but is given {model!r:.80}; of.load reads a file")
        if not cls.supports_device(device):
            raise DeviceError(f"the device {device!r} is not available")
        return _Prepared(model, _device_name(device))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: object = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version=` picks the opset; by default it is the newest."""
        helper = onnx.helper
        given = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.get("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        return cls.prepare(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), device).run(arrays)

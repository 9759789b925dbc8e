"""`torch_module`: a whole net as an `nn.Module`."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opframe.errors import GraphError, ShapeError
from opframe.graph.binding import bind_sizes, check_input_names, unbound_names
from opframe.graph.net import Net
from opframe.graph.rewriting import Copier
from opframe.interop.torch.dispatch import MOST_GRAPHS, Graphs, SizeValues, call, library, unique_name, untraced
from opframe.interop.torch.graphs import Graph
from opframe.interop.torch.retracing import note_traced
from opframe.interop.torch.tensors import (
    are_real,
    check_tensor,
    common_device,
    is_autocast,
    signature,
    to_tensor,
    types_of,
)
from opframe.runtime.caching import PlanCache
from opframe.schema.size import Dim
from opframe.schema.tensor import TensorType

_Route = tuple[Graph, SizeValues, torch.device]

_models: "weakref.WeakValueDictionary[str, _Model]" = weakref.WeakValueDictionary()


def _dispatched(name: str, training: bool, inputs: Sequence[Tensor]) -> list[Tensor]:
    note_traced(model := _models[name])
    return list(model.run(training, inputs))


library.define("net(str model, bool training, Tensor[] inputs) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
library.impl("net", untraced(_dispatched), "CompositeImplicitAutograd")


def torch_module(net: Net) -> nn.Module:
    """A module that computes the net's outputs. Copies of its params are the Parameters, or buffers if untrainable.

    In training mode a call also advances running statistics; after `eval()` it runs `net.for_inference()`.
    An optimizer that was added to the net is left behind.
    """
    if not isinstance(net, Net):
        raise GraphError(f"torch_module needs a Net, but is given {net!r:.80}")
    if not net.outputs:
        raise GraphError(f"the net {net.name!r} has no outputs; call net.output before torch_module")
    return NetModule(_Model(net.extract(list(net.outputs))))


class _Model:
    """A net as a function of its inputs and then its params, which gives its outputs and then its updates."""

    def __init__(self, net: Net) -> None:
        self.net = net
        keys = {op.inputs[op._schema.input_index(op._schema.random)] for op in net._ops if op._schema.random}
        self._keys = [blob.name for blob in net._updates if blob in keys]  # PyTorch's generator replaces these
        self.params = [name for name in net.params if name not in self._keys]
        self.updated = [blob.name for blob in net._updates if blob not in keys]
        self._declared = {name: net._blobs[name].type for name in (*net.inputs, *self.params)}
        self._names = tuple(sorted(unbound_names(net)))
        self._graphs = Graphs(self._build)
        self._routes: PlanCache[_Route] = PlanCache(MOST_GRAPHS)
        self.rename()

    def rename(self) -> None:
        """Take a name that `torch.compile` has not seen."""
        self.name = unique_name("net")
        _models[self.name] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _Model, (self.net,)

    def __deepcopy__(self, _: object) -> "_Model":
        return self  # it never changes

    def _label(self, name: str) -> str:
        return f"the {'input' if name in self.net.inputs else 'param'} {name!r}"

    def run(self, training: bool, given: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [
            tensor.float() if is_autocast(tensor) and declared.dtype == "float32" else tensor
            for tensor, declared in zip(given, self._declared.values())
        ]
        if (route := self._routes.get((training, key := signature(tensors)))) is None:
            find = functools.partial(self._route, training, tensors)
            route = self._routes.get_or_build(None if key is None else (training, key), find)
        graph, sizes, place = route
        tensors = [tensor if tensor.ndim else tensor.to(place) for tensor in tensors]
        keys = [torch.randint(2**62, (), device=place) for _ in graph.inputs[len(tensors) :]]
        return call(graph, sizes, place, tensors + keys)

    def _route(self, training: bool, tensors: Sequence[Tensor]) -> _Route:
        for name, tensor in zip(self._declared, tensors):
            check_tensor(tensor, self._label(name))
        place = common_device(dict(zip(map(self._label, self._declared), tensors)), f"the net {self.net.name!r}")
        if are_real(tensors, place) and (sizes := self._sizes(types_of(tensors)[0])).keys() == set(self._names):
            graph = self._graphs.for_types(tuple(self._declared.values()), self._names, training)
            return graph, tuple(sizes[name] for name in self._names), place
        return *self._graphs.for_tensors(tensors, training), place

    def _sizes(self, types: Sequence[Any]) -> dict[str, Dim]:
        """The values that tensors of these types give to the net's symbolic sizes."""
        given = dict(zip(self._declared, types))
        for name, declared in self._declared.items():
            if given[name].dtype != declared.dtype or (name in self.params and given[name].shape != declared.shape):
                raise ShapeError(
                    f"{self._label(name)} is {declared} in the net, but its tensor is {given[name]}; "
                    "a net's types are fixed when it is built, so a module cannot be converted"
                )
        return bind_sizes(self.net._inputs, {name: given[name].shape for name in self.net.inputs})

    def _build(self, types: Sequence[Any], names: Sequence[str], training: bool) -> Graph:
        net = self.net if training else self.net.for_inference()
        given = dict(zip(self._declared, types))
        copier = Copier(net, None if given == self._declared else self._sizes(types))
        given |= {name: TensorType((), "int64") for name in self._keys if name in net._blobs}
        inputs = {name: copier.target.input(name, tensor.shape, tensor.dtype) for name, tensor in given.items()}
        copier.counterparts.update({net._blobs[name]: blob for name, blob in inputs.items() if name in net._blobs})
        for op in net._ops:
            copier.copy(op)
        updates = [net._updates[net._blobs[name]] for name in self.updated] if training else []
        results = [copier[blob] for blob in (*net._outputs.values(), *updates)]
        inert = range(len(net._outputs), len(results))
        return Graph(copier.target, copier.target._ops, list(inputs.values()), results, names, inert)


class NetModule(nn.Module):
    def __init__(self, model: _Model) -> None:
        super().__init__()
        self._model = model
        self._input_names, self._output_count = tuple(model.net.inputs), len(model.net.outputs)
        self._updated = tuple(model.params.index(name) for name in model.updated)
        self._paths: tuple[tuple[str, ...], ...] = ()  # set first, so that no param takes this name
        self._paths = tuple(self._register(name) for name in model.params)

    def _register(self, name: str) -> tuple[str, ...]:
        """A dot makes a submodule, so that `state_dict` has the net's names. A part that is taken gains a `_`."""
        parts, owner = name.split("."), self
        for depth, part in enumerate(parts):
            is_leaf = depth == len(parts) - 1
            while not part or (hasattr(owner, part) and (is_leaf or part not in owner._modules)):
                parts[depth] = part = part + "_"
            if not is_leaf:
                if part not in owner._modules:
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
        tensor = to_tensor(self._model.net.params[name].copy())
        if self._model.net.params._cells[name].trainable and name not in self._model.updated:
            owner.register_parameter(parts[-1], nn.Parameter(tensor))
        else:
            owner.register_buffer(parts[-1], tensor)
        return tuple(parts)

    def _held(self, path: tuple[str, ...]) -> Any:
        found: Any = self
        for part in path:
            found = getattr(found, part)
        return found

    def forward(self, /, *positional: Tensor, **named: Tensor) -> Any:
        """Takes the net's inputs, in order or by name. Gives its output, or a tuple of several."""
        names = self._input_names
        inputs = [*positional, *(named[name] for name in names[len(positional) :] if name in named)]
        if not len(inputs) == len(names) == len(positional) + len(named):
            check_input_names(self._model.net.inputs, named)
            given = f"{len(positional)} by position" + (f" and {list(named)}" if named else "")
            raise GraphError(f"the net {self._model.net.name!r} takes the inputs {list(names)}, but is given {given}")
        for name, tensor in zip(names, inputs):
            if not isinstance(tensor, Tensor):
                check_tensor(tensor, f"the input {name!r}")
        params = [self._held(path) for path in self._paths]
        # Backward must see a buffer as it was before this call's update.
        updated = self._updated if self.training else ()
        tensors = inputs + [tensor.clone() if i in updated else tensor for i, tensor in enumerate(params)]
        if torch.compiler.is_dynamo_compiling():
            results = torch.ops.opframe.net.default(self._model.name, self.training, tensors)
        else:
            results = self._model.run(self.training, tensors)
        for position, value in zip(updated, results[self._output_count :]):
            params[position].copy_(value)
        return results[0] if self._output_count == 1 else tuple(results[: self._output_count])

    def extra_repr(self) -> str:
        return repr(self._model.net)

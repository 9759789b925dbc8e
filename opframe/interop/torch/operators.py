"""`torch_op`: any op as a function of torch tensors."""

import contextlib
import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from opframe.errors import SchemaError, ShapeError
from opframe.graph.net import Net
from opframe.graph.rewriting import placeholder
from opframe.interop.torch.dispatch import MOST_GRAPHS, Graphs, SizeValues, call, library, unique_name, untraced
from opframe.interop.torch.generalizing import ChangingAxes
from opframe.interop.torch.graphs import Graph
from opframe.interop.torch.retracing import note_traced
from opframe.interop.torch.tensors import (
    TORCH_DTYPES,
    are_real,
    check_tensor,
    common_device,
    is_autocast,
    signature,
    types_of,
)
from opframe.ops.describing import docstring
from opframe.runtime.caching import PlanCache
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.inference import call_error, complete_attributes, complete_inputs
from opframe.schema.size import names_in, substitute
from opframe.schema.tensor import DTYPES, TensorType, channels_first_axes, channels_last_axes, is_float

_functions: dict[tuple[OpSchema, str], "TorchOp"] = {}


def torch_op(name: str, /, **attrs: Any) -> Callable[..., Any]:
    """The op `name`, with these attributes, as a function of torch tensors that has autograd.

    The function takes attributes too, as keywords, which win over these.
    It is registered with `torch.library`, so `torch.compile` and `torch.library.opcheck` take it.
    """
    return _function(catalog.get(name), attrs)


def _unpickled(name: str, is_built_in: bool, attrs: Attrs) -> "TorchOp":
    schema = catalog.built_in[name] if is_built_in else catalog.get(name)
    if schema.is_built_in != is_built_in:
        raise SchemaError(f"a pickled torch_op is of a plugin's {name}, but that plugin is not loaded here")
    return _function(schema, attrs)


def _function(schema: OpSchema, attrs: Attrs) -> "TorchOp":
    given = {key: str(v).removeprefix("torch.") if isinstance(v, torch.dtype) else v for key, v in attrs.items()}
    given = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    try:
        complete = complete_attributes(schema, given)
        if decided := [name for name in schema.decides if given.get(name) is not None]:
            raise ShapeError(f"decides {decided[0]} itself, but is given {decided[0]} = {given[decided[0]]}")
        if unknown := [name for name in names_in(tuple(complete.values())) if name not in schema.decides]:
            raise ShapeError(f"needs numbers as sizes inside PyTorch, but is given the name {unknown[0]}")
    except ShapeError as error:
        raise call_error(schema, str(error), (), {}) from None
    if (key := (schema, repr(complete))) not in _functions:
        _functions[key] = TorchOp(schema, given)
    return _functions[key]


class _Route(NamedTuple):
    """How tensors of given types and strides reach a graph, and how its results come back."""

    graph: Graph
    sizes: SizeValues
    place: torch.device
    inputs: list[tuple[int, list[Callable[[Any], Tensor]]]] | None  # positions and their conversions; None: as given
    outputs: list[tuple[int, tuple[int, ...]]]  # a position, and the axes to permute it by


class TorchOp(CustomOpDef):
    """An op with its attributes. It inherits only so that `torch.library` accepts it: its base's own calls are slow."""

    def __init__(self, schema: OpSchema, attrs: Attrs) -> None:
        self._op, self._attrs, self.__doc__ = schema, attrs, docstring(schema)
        self._graphs, self._axes = Graphs(self._build), ChangingAxes()
        self._routes: PlanCache[_Route] = PlanCache(MOST_GRAPHS)
        self._returns_tuple, self._is_variadic = schema.returns_tuple, schema.inputs[-1].variadic
        self._namespace = "opframe"
        arguments = [f"Tensor{'[]' if o.variadic else '?'} input{i}" for i, o in enumerate(schema.inputs)]
        defaults = "" if self._is_variadic else "=None"
        results = "Tensor[]" if schema.outputs[-1].variadic else f"({', '.join(['Tensor'] * len(schema.outputs))})"
        self._schema = f"({', '.join(argument + defaults for argument in arguments)}) -> {results}"
        self.rename()

    def rename(self) -> None:
        """Become a new operator, which `torch.compile` has not seen."""
        self._name = unique_name(self._op.name)
        library.define(self._name + self._schema, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(self._name, untraced(self._dispatched), "CompositeImplicitAutograd")
        self._opoverload = getattr(torch.ops.opframe, self._name).default

    def __repr__(self) -> str:
        return f"torch_op({', '.join([repr(self._op.name), *(f'{k}={v!r}' for k, v in self._attrs.items())])})"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._op.name, self._op.is_built_in, self._attrs)

    def __call__(self, /, *inputs: Any, **attrs: Any) -> Any:
        for value in inputs:
            if not isinstance(value, Tensor) and value is not None:
                inputs = tuple([self._as_tensor(inputs, position) for position in range(len(inputs))])
                break
        if not torch.compiler.is_dynamo_compiling():
            return (self._with(attrs) if attrs else self)._apply(inputs)
        overload, fixed = self._opoverload, len(self._op.inputs) - 1
        if attrs:
            overload = getattr(torch.ops.opframe, _name_with(self, self._name, attrs)).default
        results = overload(*((*inputs[:fixed], list(inputs[fixed:])) if self._is_variadic else inputs))
        return tuple(results) if self._returns_tuple else results

    def _with(self, attrs: Attrs) -> "TorchOp":
        """The op with these attributes laid over its own."""
        return _function(self._op, {**self._attrs, **attrs})

    def _dispatched(self, *arguments: Any) -> Any:
        note_traced(self)
        return self._apply((*arguments[:-1], *arguments[-1]) if self._is_variadic else arguments)

    def _as_tensor(self, inputs: Sequence[Any], position: int) -> Any:
        """A number takes the dtype of a tensor that the schema ties it to."""
        value, schema = inputs[position], self._op
        if value is None or isinstance(value, Tensor):
            return value
        operand = schema.input_at(position)
        if not isinstance(value, numbers.Real):
            kind = type(value).__name__
            raise ShapeError(
                f"{schema.name} takes torch tensors and numbers, one by one, but {operand.name} is a {kind}"
            )
        dtype = TORCH_DTYPES[DTYPES[operand.dtype]] if operand.dtype in DTYPES else None
        for other, tensor in enumerate(inputs):
            if isinstance(tensor, Tensor) and dtype is None and schema.input_at(other).dtype == operand.dtype:
                dtype = torch.float32 if is_autocast(tensor) else tensor.dtype
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex or _fits(value, dtype)):
            raise ShapeError(f"{schema.name} needs {operand.name} to be {dtype}, which {value} does not fit")
        return torch.full((), value, dtype=dtype, device="cpu")  # type: ignore[call-overload]

    def _apply(self, inputs: Sequence[Any]) -> Any:
        route = self._routes.get(key := signature(inputs))
        if route is None:
            route = self._routes.get_or_build(key, functools.partial(self._route, inputs))
        graph, sizes, place, fed, back = route
        if fed is not None:
            given, inputs = inputs, []
            for position, conversions in fed:
                tensor = given[position] if position < len(given) else None
                for convert in conversions:
                    tensor = convert(tensor)
                inputs.append(tensor)
        results = call(graph, sizes, place, inputs)
        if back:
            results = list(results)
            for position, axes in back:
                results[position] = results[position].permute(*axes)
        return tuple(results) if self._returns_tuple else results[0]

    def _route(self, given: Sequence[Any]) -> _Route:
        schema = self._op
        try:
            inputs = list(complete_inputs(schema, given))
        except ShapeError as error:
            raise call_error(schema, str(error), (), {}) from None
        present = {i: t for i, t in enumerate(inputs) if t is not None}
        conversions: dict[int, list[Callable[[Any], Tensor]]] = {i: [] for i in present}

        def convert(position: int, conversion: Callable[[Any], Tensor]) -> None:
            conversions[position].append(conversion)
            inputs[position] = conversion(inputs[position])

        labels = {i: f"input {i}" if schema.input_at(i).variadic else schema.inputs[i].name for i in present}
        for position, tensor in present.items():
            if is_autocast(tensor):
                convert(position, Tensor.float)
            check_tensor(inputs[position], f"{schema.name}'s {labels[position]}")
        read = [i for i in present if not schema.input_at(i).shape_only] or list(present)
        place = common_device({labels[i]: present[i] for i in read}, schema.name)
        for position in read:
            if inputs[position].device != place:
                convert(position, lambda tensor: tensor.to(place))
        moved = _to_channels_last(schema, self._attrs, present)
        for position in moved:
            convert(position, operator.methodcaller("permute", *channels_last_axes(inputs[position].ndim)))
        if schema.random and inputs[key := schema.input_index(schema.random)] is None:
            # An input like any other, so backward sees the same key.
            conversions[key] = [lambda _: torch.randint(2**62, (), device=place)]
            inputs[key] = torch.empty((), dtype=torch.int64, device="meta")
        (graph, fed), sizes = self._graph_for(inputs, place, bool(moved and schema.ordered))
        back = [
            (position, channels_first_axes(blob.ndim))
            for position, (operand, blob) in enumerate(schema.by_output(graph.outputs))
            if moved and blob.ndim > 2 and (operand.name in schema.ordered or not schema.ordered)
        ]
        as_given = fed == list(range(len(given))) and not any(conversions.values())
        return _Route(graph, sizes, place, None if as_given else [(i, conversions[i]) for i in fed], back)

    def _graph_for(
        self, inputs: Sequence[Any], place: torch.device, as_nhwc: bool
    ) -> tuple[tuple[Graph, list[int]], SizeValues]:
        """What `_build` gives, with symbolic sizes where the op means the same with them, and their values."""
        rules = self._op.rules
        # A plugin's Python rule may treat a name otherwise than a number, and nothing would tell.
        takes_names = self._op.is_built_in or not (rules.gradient or rules.composition)
        if takes_names and are_real(inputs, place):
            exact = self._build(types := types_of(inputs)[0], (), as_nhwc)[0]  # whose errors have the true sizes
            general, sizes = self._axes.generalized(types, as_nhwc)
            with contextlib.suppress(Exception):  # some rule needs numbers
                graph, _ = built = self._graphs.for_types(general, tuple(sizes), as_nhwc)
                if sizes:
                    graph.recording(tuple(is_float(blob.dtype) for blob in graph.inputs))
                if [substitute(y.shape, sizes) for y in graph.outputs] == [y.shape for y in exact.outputs]:
                    return built, tuple(sizes.values())
        return self._graphs.for_tensors(inputs, as_nhwc)

    def _build(
        self, types: Sequence[TensorType | None], names: Sequence[str], as_nhwc: bool
    ) -> tuple[Graph, list[int]]:
        """The graph, and the positions of the inputs whose values it reads."""
        schema, net = self._op, Net(self._op.name)
        blobs = [placeholder(net, tensor) for tensor in types]
        result = net._add(schema.key, blobs, **{**self._attrs, **({"order": "NHWC"} if as_nhwc else {})})
        fed = {i: blob for i, blob in enumerate(blobs) if blob is not None and not schema.input_at(i).shape_only}
        return Graph(net, net._ops, list(fed.values()), as_tuple(result), names), list(fed)


def _name_with(function: TorchOp, name: str, attrs: Attrs) -> str:
    """Dynamo calls this while it traces. It guards on the function's `name`, which a redefined rule changes."""
    note_traced(function)
    return function._with(attrs)._name


# This is `torch.compiler.assume_constant_result`, without the second that it takes to import Dynamo.
_name_with._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fits(value: Any, dtype: torch.dtype) -> bool:
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bool(low <= value <= high and value == int(value))


def _to_channels_last(schema: OpSchema, attrs: Attrs, inputs: Mapping[int, Tensor]) -> list[int]:
    """The inputs to view as NHWC: none, unless one of them lies that way and the op means the same there."""
    if schema.ordered:
        if schema.order_changes_meaning or attrs.get("order") == "NHWC":
            return []
        movable = [i for i, tensor in inputs.items() if schema.input_at(i).name in schema.ordered and tensor.ndim > 2]
    else:
        movable = [i for i, tensor in inputs.items() if tensor.ndim and schema.is_pointwise]
        if len({inputs[i].ndim for i in movable}) != 1 or inputs[movable[0]].ndim < 3:
            return []
    return movable if any(inputs[i].stride(1) == 1 and not inputs[i].is_contiguous() for i in movable) else []

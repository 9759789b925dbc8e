"""Graphs under PyTorch's dispatcher and autograd.

Whatever traces sees one operator, `opframe::run`, whose first argument names a graph. A plain eager call
has no use for the dispatcher, and goes past it.
"""

import functools
import itertools
import operator
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

from opframe.errors import GradientError, GraphError, ShapeError
from opframe.interop.torch.graphs import Graph, Recording
from opframe.interop.torch.running import run
from opframe.interop.torch.tensors import PLAIN, TORCH_DTYPES, evaluate, types_of
from opframe.runtime.caching import PlanCache
from opframe.schema.size import Dim, names_in
from opframe.schema.tensor import TensorType

MOST_GRAPHS = 64  # that one op or module keeps, for inputs of different shapes

SizeValues = tuple[Any, ...]  # of a graph's symbolic sizes: ints, or `torch.SymInt`s while PyTorch traces
Setting = tuple[Recording, SizeValues, torch.device]

_Built = TypeVar("_Built")

library = torch.library.Library("opframe", "FRAGMENT")
library.define(
    "run(str graph, SymInt[] sizes, Device place, Tensor[] inputs) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,)
)
_run = torch.ops.opframe.run.default

# Graphs live in this process alone, so no name may match one in torch.compile's cache on disk.
_PROCESS, _serials = secrets.token_hex(4), itertools.count()
# Compiled code holds a graph only by its name, so a graph that was traced is kept for good.
_traced: dict[str, Graph] = {}
_names: dict[Graph, str] = {}
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_META = torch.device("meta")
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # its modes are on a stack of their own


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break an operator runs eagerly, and Dynamo would compile the Python frames of its kernel."""
    return _disable_dynamo(functools.partial(kernel))  # it sets an attribute, which a method cannot take


def unique_name(stem: str) -> str:
    return f"{stem}_{_PROCESS}_{next(_serials)}"


def _decided_dims(graph: Graph) -> list[Dim]:
    dims = dict.fromkeys(size for blob in graph.outputs for size in blob.shape)
    return [size for size in dims if not set(names_in(size)).issubset(graph.names)]


def _execute(graph: Graph, sizes: SizeValues, place: torch.device, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    is_watched = (
        torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or place == _META
    )
    for tensor in tensors:
        is_watched = is_watched or type(tensor) not in PLAIN or torch._is_functional_tensor(tensor)
    if not is_watched:
        return run(graph, sizes, tensors, place)
    if place == _META and _decided_dims(graph):
        raise ShapeError(f"{graph.net.name} cannot run on the meta device, since its data decide some of its sizes")
    if graph not in _names:
        _traced[_names.setdefault(graph, unique_name("graph"))] = graph
    with torch._C._AutoDispatchBelowAutograd():
        results: list[Tensor] = _run(_names[graph], sizes, place, tensors)
    return results


def call(graph: Graph, sizes: SizeValues, place: torch.device, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The graph's outputs, with autograd."""
    if torch._C._are_functorch_transforms_active():
        recording = graph.recording(tuple(map(_is_tracked, tensors)))
        return tuple(Transformed.apply((recording, sizes, place), *tensors))[: len(graph.outputs)]
    if torch._C._is_tracing():  # it would record the results as constants
        raise GraphError(f"{graph.net.name} cannot run under torch.jit.trace; use torch.compile or torch.export")
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise GradientError(f"{graph.net.name} has no forward-mode derivative; use backward")
    if not (torch.is_grad_enabled() and any(wanted := tuple(map(_REQUIRES_GRAD, tensors)))):
        return _execute(graph, sizes, place, tensors)
    outputs: tuple[Tensor, ...] = _record((graph.recording(wanted), sizes, place), *tensors)
    return outputs[: len(graph.outputs)]


def _remember(ctx: Any, setting: Setting, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    recording, sizes, place = ctx.setting = setting
    if recording.decided:
        decided = [outputs[position].shape[axis] for position, axis in recording.decided.values()]
        ctx.setting = recording, (*sizes, *decided), place
    if recording.saved:
        everything = (*tensors, *outputs)
        ctx.save_for_backward(*map(everything.__getitem__, recording.saved))
    if recording.forward.inert:
        ctx.mark_non_differentiable(*[outputs[position] for position in recording.forward.inert])
    ctx.set_materialize_grads(False)


class Opframe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: Setting, *tensors: Tensor) -> tuple[Tensor, ...]:
        recording, sizes, place = setting
        outputs = _execute(recording.forward, sizes, place, tensors)
        _remember(ctx, setting, tensors, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        recording, sizes, place = ctx.setting
        graph, fed, places = recording.backward(tuple([seed is not None for seed in seeds]))
        known = [*ctx.saved_tensors, *seeds]
        if graph.outputs:
            known += call(graph, sizes, place, [known[position] for position in fed])
        return None, *[None if position is None else known[position] for position in places]


# The Python layer of `apply` serves only torch.func, which has `Transformed`.
_record = super(torch.autograd.Function, Opframe).apply


def _is_tracked(tensor: Tensor) -> bool:
    """Whether any transform, or autograd beneath them all, may ask for its gradient."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


class Transformed(torch.autograd.Function):
    """`Opframe` in the form that torch.func needs, which is too slow for a plain call."""

    @staticmethod
    def forward(setting: Setting, *tensors: Tensor) -> tuple[Tensor, ...]:
        recording, sizes, place = setting
        return tuple(_execute(recording.forward, sizes, place, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(Opframe.backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise GradientError(f"{ctx.setting[0].forward.net.name} has no forward-mode derivative; use grad or jacrev")

    @staticmethod
    def vmap(info: Any, in_dims: Any, setting: Setting, *tensors: Tensor) -> Any:
        """One run for each sample, since an op says nothing of which axes it treats alike."""
        recording, sizes, place = setting
        graph, count = recording.forward, info.batch_size
        samples = zip(*([x] * count if axis is None else x.unbind(axis) for x, axis in zip(tensors, in_dims[1:])))
        columns = list(zip(*(Transformed.apply(setting, *sample) for sample in samples)))
        if _decided_dims(graph) and not (count and all(y.shape == ys[0].shape for ys in columns for y in ys)):
            raise ShapeError(f"under vmap, the data of {graph.net.name} must decide the same sizes in every sample")
        if count:
            return tuple(map(torch.stack, columns)), 0
        return tuple(y.new_empty((0, *y.shape)) for y in _empty_outputs(graph, sizes, place)), 0


def _real(name: str, sizes: Sequence[int], place: torch.device, inputs: Sequence[Tensor]) -> list[Tensor]:
    return run(_traced[name], tuple(sizes), inputs, place)


def _fake(name: str, sizes: Sequence[Any], place: torch.device, inputs: Sequence[Tensor]) -> list[Tensor]:
    return _empty_outputs(_traced[name], sizes, place)


def _empty_outputs(graph: Graph, sizes: Sequence[Any], place: torch.device) -> list[Tensor]:
    known, unbacked = dict(zip(graph.names, sizes)), {size: _unbacked_size() for size in _decided_dims(graph)}
    shapes = [[unbacked[n] if n in unbacked else evaluate(n, known) for n in blob.shape] for blob in graph.outputs]
    return [torch.empty(shape, dtype=TORCH_DTYPES[y.dtype], device=place) for shape, y in zip(shapes, graph.outputs)]


def _unbacked_size() -> torch.SymInt:
    size: torch.SymInt = torch.library.get_ctx().new_dynamic_size()
    # Only a tensor that is kept for backward may have it, and Dynamo refuses a size that it finds in no result.
    getattr(size.node.shape_env, "ignorable_fresh_unbacked_symbols", []).append(size.node.expr)
    return size


def _differentiable(name: str, sizes: Sequence[Any], place: torch.device, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(call(_traced[name], tuple(sizes), place, inputs))


library.impl("run", _real, "CompositeExplicitAutograd")
library.impl("run", _differentiable, "Autograd")
torch.library.register_fake(_run, _fake, lib=library)


class Graphs(Generic[_Built]):
    """The graphs that `build(types, names, mode)` makes, one for each set of input types.

    `mode` is whether a module is training, or whether an op runs channels last.
    """

    def __init__(self, build: Callable[[Sequence[TensorType | None], Sequence[str], bool], _Built]) -> None:
        self._build = build
        self._built: PlanCache[_Built] = PlanCache(MOST_GRAPHS)  # it is emptied when a rule is redefined

    def for_tensors(self, tensors: Sequence[Tensor | None], mode: bool) -> tuple[_Built, SizeValues]:
        """What was built, and the values of its symbolic sizes."""
        types, sizes = types_of(tensors)
        try:
            return self.for_types(types, tuple(sizes), mode), tuple(sizes.values())
        except Exception:
            if not sizes:
                raise
        # A Python rule may need real numbers. Taking them makes torch.compile specialise on these sizes.
        known = {name: int(size) for name, size in sizes.items()}
        exact = tuple(t and TensorType([evaluate(size, known) for size in t.shape], t.dtype) for t in types)
        return self.for_types(exact, (), mode), ()

    def for_types(self, types: tuple[TensorType | None, ...], names: tuple[str, ...], mode: bool) -> _Built:
        return self._built.get_or_build((types, mode), lambda: self._build(types, names, mode))

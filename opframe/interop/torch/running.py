"""Running a graph on the memory of real tensors."""

import ctypes
import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opframe import system
from opframe.compiler import eager
from opframe.compiler.eager import contiguous
from opframe.compiler.function import Function, Options
from opframe.interop.torch.graphs import Graph
from opframe.interop.torch.tensors import CPU, TORCH_DTYPES, to_array, to_tensor
from opframe.runtime.devices import KERNEL_PACKAGE, get_device
from opframe.runtime.memory import Arenas
from opframe.runtime.plan import Plan
from opframe.runtime.schedule import Sizes
from opframe.schema.declaration import as_tuple
from opframe.schema.size import substitute
from opframe.schema.tensor import Array, DType

threads = importlib.import_module(f"{KERNEL_PACKAGE}.cpu.native.threads")

_ARENAS = Arenas()
_importer = os.getpid()


@functools.cache
def _shares_threads() -> bool:
    """GNU OpenMP hangs in a forked child, so that keeps to opframe's own workers."""
    return os.getpid() == _importer and bool(threads.connect_openmp(ctypes.CDLL(torch._C.__file__)))


system.on_fork(after_in_child=_shares_threads.cache_clear)


class _Runner:
    """A graph on one device, at all its sizes."""

    def __init__(self, graph: Graph, device: str) -> None:
        copier = graph.copied()
        net = copier.target
        net._outputs.update({str(position): copier[blob] for position, blob in enumerate(graph.outputs)})
        self._device = get_device(device)
        self._function, self._names = Function(net, Options(self._device), _ARENAS), graph.names
        self._positions = {name: position for position, name in enumerate(net._inputs)}
        self._types = [blob.type for blob in net._outputs.values()]
        whole = [op for op in net._ops if op.outputs == tuple(net._outputs.values()) and not op._schema.decides]
        self._only_op = next((op for op in whole if op.inputs == tuple(net._inputs.values())), None)

    def on_cpu(self, tensors: Sequence[Tensor], values: Sequence[int]) -> list[Tensor]:
        arrays, is_dense = [], True
        for tensor in tensors:
            arrays.append(array := to_array(tensor))
            is_dense = is_dense and (flags := array.flags).c_contiguous and flags.aligned
        sizes = dict(zip(self._names, values)) if values else {}
        team, outer = torch.get_num_threads(), threads.borrowed.team
        threads.borrowed.team = team if team > 1 and _shares_threads() else 0
        try:
            if not is_dense:
                return [*map(to_tensor, self._on_strided(arrays, sizes))]
            plan, positions = self._function.plan(sizes), self._positions
            results: list[Any] = plan.run([arrays[positions[name]] for name in plan.feed_names])
            return [*map(to_tensor, results)]
        finally:
            threads.borrowed.team = outer

    def _on_strided(self, arrays: list[Array], sizes: Sizes) -> Sequence[Any]:
        if (op := self._only_op) is not None:  # its kernel may read them where they lie
            attrs = op._typed.bound(sizes, exactly=True).attrs if sizes else op.attrs
            return as_tuple(eager.run(op._key, tuple(arrays), attrs, None, None))
        plan, device = self._function.plan(sizes), self._device
        return plan.run([contiguous(device, device.adopt(arrays[self._positions[x]], "")) for x in plan.feed_names])

    def on_cuda(self, tensors: Sequence[Tensor], values: Sequence[int], place: torch.device) -> list[Tensor]:
        """PyTorch allocates the results, so that its allocator knows their stream and their life."""
        device, sizes = self._device, dict(zip(self._names, values))

        def empty(shape: Sequence[int], dtype: DType) -> Tensor:
            return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=place)

        def fed() -> list[Any]:
            feeds = [tensors[self._positions[name]].detach().resolve_conj().resolve_neg() for name in plan.feed_names]
            return [contiguous(device, device.adopt(tensor, "an input")) for tensor in feeds]

        with torch.cuda.device(place), device.using(torch.cuda.current_stream(place).cuda_stream):
            plan = self._function.plan(sizes)
            if isinstance(plan, Plan):
                results = [empty(substitute(tensor.shape, sizes), tensor.dtype) for tensor in self._types]
                plan.run(fed(), [device.adopt(tensor, "a result") for tensor in results])
                return results
            arrays = plan.run(fed())  # only the run tells their shapes
            results = [empty(array.shape, array.dtype) for array in arrays]
            for tensor, array in zip(results, arrays):
                device.assign(device.adopt(tensor, "a result"), array)
            return results


def run(graph: Graph, sizes: tuple[int, ...], tensors: Sequence[Tensor], place: torch.device) -> list[Tensor]:
    """Fresh, contiguous outputs, for tensors that have the graph's input types at these sizes."""
    if (runner := graph.runners.get(place)) is None:
        runner = graph.runners.get_or_build(place, functools.partial(_Runner, graph, place.type))
    results: list[Tensor] = runner.on_cpu(tensors, sizes) if place == CPU else runner.on_cuda(tensors, sizes, place)
    return results

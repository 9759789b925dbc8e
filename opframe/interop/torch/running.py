"""Running a graph on the memory of real tensors."""

import ctypes
import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opframe.compiler import eager
from opframe.compiler.eager import contiguous
from opframe.compiler.function import Function, Options
from opframe.interop.torch.graphs import Graph
from opframe.interop.torch.tensors import CPU, TORCH_DTYPES
from opframe.runtime.devices import KERNEL_PACKAGE, get_device
from opframe.runtime.memory import Arenas
from opframe.schema.declaration import as_tuple

threads = importlib.import_module(f"{KERNEL_PACKAGE}.cpu.native.threads")

_ARENAS = Arenas()
_importer = os.getpid()


@functools.cache
def _shares_threads() -> bool:
    """GNU OpenMP hangs in a forked child, so that keeps to opframe's own workers."""
    return os.getpid() == _importer and bool(threads.connect_openmp(ctypes.CDLL(torch._C.__file__)))


os.register_at_fork(after_in_child=_shares_threads.cache_clear)


class _Runner:
    def __init__(self, graph: Graph, sizes: Sequence[int], device: str) -> None:
        copier = graph.copied(sizes if graph.names else None)
        net = copier.target
        net._outputs.update({str(position): copier[blob] for position, blob in enumerate(graph.outputs)})
        self._plan = Function(net, Options(get_device(device)), _ARENAS).plan({})
        self._fed = [list(net._inputs).index(name) for name in self._plan.feed_names]
        self._types = [blob.type for blob in net._outputs.values()]
        whole = [op for op in net._ops if op.outputs == tuple(net._outputs.values())]
        self._only_op = next((op for op in whole if op.inputs == tuple(net._inputs.values())), None)

    def on_cpu(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        arrays, is_dense = [], True
        for tensor in tensors:
            arrays.append(array := tensor.numpy(force=True))
            is_dense = is_dense and (flags := array.flags).c_contiguous and flags.aligned
        team, outer = torch.get_num_threads(), threads.borrowed.team
        threads.borrowed.team = team if team > 1 and _shares_threads() else 0
        try:
            results = self._plan.run([*map(arrays.__getitem__, self._fed)]) if is_dense else self._on_strided(arrays)
            return [*map(torch.from_numpy, results)]
        finally:
            threads.borrowed.team = outer

    def _on_strided(self, arrays: list[Any]) -> Any:
        if (op := self._only_op) is not None:  # its kernel may read them where they lie
            return as_tuple(eager.run(op._key, tuple(arrays), op.attrs, None, None))
        device = self._plan.device
        return self._plan.run([contiguous(device, device.adopt(arrays[position], "")) for position in self._fed])

    def on_cuda(self, tensors: Sequence[Tensor], place: torch.device) -> list[Tensor]:
        """PyTorch allocates the results, so that its allocator knows their stream and their life."""
        device = self._plan.device
        with torch.cuda.device(place), device.using(torch.cuda.current_stream(place).cuda_stream):
            results = [torch.empty(t.shape, dtype=TORCH_DTYPES[t.dtype], device=place) for t in self._types]  # type: ignore[arg-type]
            feeds = [tensors[position].detach().resolve_conj().resolve_neg() for position in self._fed]
            self._plan.run(
                [contiguous(device, device.adopt(tensor, "an input")) for tensor in feeds],
                [device.adopt(tensor, "a result") for tensor in results],
            )
        return results


def run(graph: Graph, sizes: tuple[int, ...], tensors: Sequence[Tensor], place: torch.device) -> list[Tensor]:
    """Fresh, contiguous outputs, for tensors that have the graph's input types at these sizes."""
    if (runner := graph.runners.get((place, sizes))) is None:
        runner = graph.runners.get_or_build((place, sizes), functools.partial(_Runner, graph, sizes, place.type))
    results: list[Tensor] = runner.on_cpu(tensors) if place == CPU else runner.on_cuda(tensors, place)
    return results

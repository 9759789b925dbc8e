"""Data-parallel training on MPI."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from opframe.errors import GraphError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.rewriting import Copier, needed_ops, results_of
from opframe.graph.state import Param, Stored
from opframe.ops import built_in as ops
from opframe.runtime.ranks import Ranks, communicator, in_job, name_of, start_mpi
from opframe.runtime.threads import get_num_threads, set_num_threads
from opframe.schema.size import names_in
from opframe.schema.tensor import DType, is_float

__all__ = ["data_parallel"]

BUCKET_BYTES = 16 << 20  # far past where a message's latency matters, and a bound on the extra memory
_KEYS_APART = 1_000_000_007_000_003  # between ranks; a key counts up by 1 a run

if in_job():
    start_mpi()  # so that an exception ends the job even while the net is still being built


def data_parallel(net: Net, comm: Any = None) -> Net:
    """The form of a training net in which each rank is fed its own part of the batch. It shares the net's params.

    Every rank of `comm`, an mpi4py communicator that defaults to the world, calls this and then runs the same
    steps. Params start as rank 0's. Gradients are averaged by each rank's share of axis 0, which makes them the
    whole batch's if the loss is a mean over it. Outputs, such as the loss, remain the rank's own.
    """
    mpi = start_mpi()
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(net, Net):
        raise GraphError(f"data_parallel needs a Net, but is given {net!r:.80}")
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise GraphError(f"data_parallel needs comm to be an mpi4py communicator of this rank, but it is {comm!r:.80}")
    ranks = communicator(name := name_of(comm))
    parallel = _Rewriter(net, name).run()
    _broadcast_params(net, ranks)
    _share_cores(comm.Split_type(mpi.COMM_TYPE_SHARED))
    return parallel


def _broadcast_params(net: Net, ranks: Ranks) -> None:
    cells = net.params._cells
    declared = ranks.gather({name: str(cell.type) for name, cell in cells.items()})
    for rank, theirs in enumerate(declared):
        if name := next((n for n in declared[0] | theirs if theirs.get(n) != declared[0].get(n)), None):
            raise GraphError(
                f"data_parallel needs the same net on every rank, but the param {name!r} is "
                f"{declared[0].get(name, 'missing')} on rank 0 and {theirs.get(name, 'missing')} on rank {rank}"
            )
    values = {}
    for name in declared[0]:
        own = net.params[name]
        ranks.broadcast(own, value := np.empty(own.shape, own.dtype), root=0)
        values[cells[name]] = Stored(value)
    Param.write(values)


def _share_cores(machine: Any) -> None:
    """A core counts in equal parts for the ranks that may run on it, so a launcher's binding is respected."""
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    claims = Counter(core for cores in machine.allgather(mine) for core in cores)
    if machine.size > 1:
        set_num_threads(min(get_num_threads(), max(1, int(sum(Fraction(1, claims[core]) for core in mine)))))
    machine.Free()


def _local_blobs(net: Net) -> set[Blob]:
    """Those that may differ between ranks. A scalar input, such as a learning rate, is taken not to."""
    local = {blob for blob in net._inputs.values() if blob.ndim}
    local.update(blob for blob in net._blobs.values() if any(names_in((blob.shape, blob._held))))
    for op in net._ops:
        reads = data_inputs(op)
        # A collective makes the ranks agree, unless it reads nothing, and so tells them apart.
        if not reads if op._schema.collective else not local.isdisjoint(reads):
            local.update(op.outputs)
    return local


def _buckets(blobs: Iterable[Blob]) -> list[list[Blob]]:
    buckets: list[list[Blob]] = []
    filling: dict[DType, tuple[list[Blob], int]] = {}
    for blob in blobs:
        size = _elements(blob) * blob.dtype.itemsize
        bucket, filled = filling.get(blob.dtype, ([], 0))
        if not bucket or filled + size > BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(blob)
        filling[blob.dtype] = bucket, filled + size
    return buckets


def _elements(blob: Blob) -> Any:
    return math.prod(blob.shape)


class _Rewriter:
    """What is already the same on every rank is left alone, so rewriting twice averages once."""

    def __init__(self, net: Net, comm: str) -> None:
        self._net, self._comm, self._copier = net, comm, Copier(net)
        self._local = _local_blobs(net)
        used = {*results_of(net), *(blob for op in needed_ops(net._ops, results_of(net)) for blob in op.inputs)}
        self._gradients = [blob for blob in net._gradients if blob in used]
        if not self._gradients:
            raise GraphError(
                f"data_parallel needs a training net, but {net.name!r} uses no gradient of a param; "
                "call of.optim.sgd, of.optim.adam or of.grad first"
            )
        self._backward = needed_ops(net._ops, self._gradients)
        self._shares: dict[DType, Blob] = {}
        self._keys: dict[Blob, Blob] = {}  # this rank's own, for each random key

    def run(self) -> Net:
        net, copier = self._net, self._copier
        for blob in net._blobs.values():
            if blob._op is None:
                copier[blob]  # keeps the order of inputs and params
        # A gradient may feed another, so all of them are found before any is averaged.
        on_the_batch = set(needed_ops(net._ops, [*self._gradients, *net._outputs.values()]))
        statistics = self._statistics()  # which travel with the gradients, to save a message
        first = needed_ops(net._ops, [*self._gradients, *statistics])
        for op in first:
            self._copy(op, own_stream=op in on_the_batch)
        gradients = [blob for blob in self._gradients if blob in self._local]
        means = self._averaged([*gradients, *statistics])
        copier.counterparts |= {blob: means.pop(blob) for blob in gradients}
        done = set(first)
        for op in net._ops:
            if op not in done:
                self._copy(op, own_stream=op in on_the_batch)
        parallel = copier.finish()
        # Running statistics, and whatever else a rank learns from its own data, must not drift apart.
        local = _local_blobs(parallel)
        drifting = [blob for blob in net._updates.values() if copier[blob] in local and is_float(blob.dtype)]
        means |= self._averaged([blob for blob in dict.fromkeys(drifting) if blob not in means])
        parallel._updates.update({copier[param]: means[v] for param, v in net._updates.items() if v in means})
        return parallel

    def _statistics(self) -> list[Blob]:
        """The float updates that differ between ranks and need no gradient."""
        later = set(self._gradients)
        for op in self._net._ops:
            later.update(() if later.isdisjoint(op.inputs) else op.outputs)
        values = dict.fromkeys(self._net._updates.values())
        return [blob for blob in values if blob in self._local and blob not in later and is_float(blob.dtype)]

    def _copy(self, op: Op, own_stream: bool) -> None:
        copier, schema = self._copier, op._schema
        inputs = [copier[blob] for blob in op.inputs]
        if schema.random and own_stream and op.inputs[key := schema.input_index(schema.random)] not in self._local:
            if (shared := inputs[key]) not in self._keys:
                self._keys[shared] = shared + ops.RankLike(shared, comm=self._comm) * _KEYS_APART
            inputs[key] = self._keys[shared]
        if schema.collective and "comm" in op.attrs:
            copier.replace(op, lambda *_: copier.target._add(op._key, inputs, **{**op.attrs, "comm": self._comm}))
        else:
            copier.copy(op, inputs)

    def _share(self, dtype: DType) -> Blob:
        """This rank's fraction of the batch."""
        if not self._shares:
            read = {blob for op in self._backward for blob in op.inputs}
            sizes = [blob.shape[0] for blob in self._net._inputs.values() if blob in read and blob.ndim]
            if not sizes:
                raise GraphError(f"data_parallel needs a batch, but no input of {self._net.name!r} has an axis 0")
            rows = next((size for size in sizes if not isinstance(size, int)), sizes[0])
            own = self._copier.target._add("Cast", [rows], to="float64")
            self._shares[own.dtype] = own / ops.Max(ops.Allreduce(own, comm=self._comm), 1)
        if dtype not in self._shares:
            self._shares[dtype] = ops.Cast(self._shares[np.dtype("float64")], to=dtype)
        return self._shares[dtype]

    def _averaged(self, blobs: Sequence[Blob]) -> dict[Blob, Blob]:
        means = {}
        for bucket in _buckets(blobs):
            share = self._share(bucket[0].dtype)
            packed = ops.Concat(
                *(ops.Reshape(self._copier[blob], shape=(_elements(blob),), allowzero=True) for blob in bucket), axis=0
            )
            # A mean over an empty shard is NaN, which a weight of 0 would not remove.
            total = ops.Allreduce(ops.Where(share > 0, packed * share, 0), comm=self._comm)
            end = 0
            for blob in bucket:
                start, end = end, end + _elements(blob)
                means[blob] = ops.Reshape(ops.Slice(total, starts=start, ends=end), shape=blob.shape, allowzero=True)
        return means

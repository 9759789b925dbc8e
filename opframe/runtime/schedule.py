"""A lowered net as a list of launches on blocks of memory."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opframe.errors import NonFiniteError
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op, data_inputs
from opframe.graph.rewriting import users_of
from opframe.graph.state import Param, Stored
from opframe.runtime.call import Launch
from opframe.runtime.devices import Device
from opframe.runtime.fused import host_of
from opframe.runtime.lowering import checked_inputs, steady_blobs
from opframe.runtime.selection import Planned, Request, array_type, select
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.tensor import ArrayType, TensorType
from opframe.schema.values import value_range

_SMALL_BYTES = 64


@dataclass(eq=False, slots=True)
class Block:
    """Memory for one tensor, which views may read under other shapes."""

    type: ArrayType
    kind: str  # feed; held (a param or a constant); derived (from held ones); result; temporary
    source: Any = None  # a feed's name, or what is held


class Tensor(NamedTuple):
    block: Block
    type: ArrayType


@dataclass(eq=False, slots=True)
class Step:
    launch: Launch
    arrays: list[Tensor | None]
    writes: list[Block]
    op: Op
    role: str  # kernel, pack, check or copy
    identity: Any = None  # equal for steps that compute the same function of their arrays
    in_place: bool = False
    is_placed: bool = False


@dataclass
class Schedule:
    steps: list[Step] = field(default_factory=list)
    derivations: list[Step] = field(default_factory=list)  # run again only when a param changes
    results: list[Tensor] = field(default_factory=list)  # the outputs, then the updates


def _whole(block: Block) -> Tensor:
    return Tensor(block, block.type)


def goes_by_value(held: object, tensor: ArrayType) -> bool:
    """Compositions and passes make their small constants anew for each op and each plan."""
    return isinstance(held, Stored) and tensor.nbytes <= _SMALL_BYTES


class Scheduler:
    def __init__(
        self, net: Net, kernels: dict[Op, Planned], device: Device, threads: int, folds: bool, check_finite: bool
    ) -> None:
        self.device, self.threads, self.check_finite = device, threads, check_finite
        self.schedule = Schedule()
        self.steady, self.users = steady_blobs(net, folds), users_of(net)
        self.tensors: dict[Blob, Tensor] = {}
        self.small: dict[tuple[ArrayType, bytes], Tensor] = {}
        # What has been made, by what it is made from, so that a weight is packed once however often it is used.
        self.folded: dict[Hashable, list[Tensor | None]] = {}
        self.packed: dict[Hashable, Tensor] = {}
        checks_after: dict[Op | None, list[tuple[Blob, Op, int]]] = {}
        for check in net._checks:
            checks_after.setdefault(check[0]._op, []).append(check)
        for op in (None, *net._ops):
            if op and op._schema.view:
                self.tensors[op.outputs[0]] = Tensor(self._tensor(op.inputs[0]).block, array_type(op.outputs[0]))
            elif op:
                self._add(op, kernels[op])
            for check in checks_after.get(op, ()):
                self._add_range_check(*check)
        self.schedule.results = [self._result(blob) for blob in (*net._outputs.values(), *net._updates.values())]

    def _tensor(self, blob: Blob) -> Tensor:
        if blob not in self.tensors:
            held = isinstance(blob._held, Param | Stored)
            tensor = _whole(Block(array_type(blob), "held" if held else "feed", blob._held or blob.name))
            if goes_by_value(constant := tensor.block.source, tensor.type):
                tensor = self.small.setdefault((tensor.type, constant.on_host().tobytes()), tensor)
            self.tensors[blob] = tensor
        return self.tensors[blob]

    def _add(self, op: Op, planned: Planned) -> None:
        is_steady = op.outputs[0] in self.steady
        steps = self.schedule.derivations if is_steady else self.schedule.steps
        kind = "derived" if is_steady else "temporary"
        read = set(data_inputs(op))
        given = op.inputs
        inputs = [self._tensor(blob) if blob in read else None for blob in given]
        addend = [inputs.pop() for _ in range(planned.trailing)]
        outputs: list[Tensor | None] = []
        for operand, blob in op._schema.by_output(op.outputs):
            whole = blob if planned.into is None else planned.into
            self.tensors[blob] = self.tensors.setdefault(whole, _whole(Block(array_type(whole), kind)))
            outputs.append(self.tensors[blob] if self.users[blob] or not operand.optional else None)
        for position in checked_inputs(op):
            self._add_range_check(op.inputs[position], op, position)
        if not any(array_type(blob).size for blob, tensor in zip(op.outputs, outputs) if tensor):
            return
        identity = (host_of(op._schema).key, op.attrs, planned.kernel and planned.kernel.name, self.threads)
        shapes = [blob.type for blob in given if blob is not None and blob not in read]  # which no array stands for
        computation = (identity, op._key, shapes)
        if is_steady and planned.into is None:
            # Passes and lowering give each reader of a weight its own transposed or folded copy.
            key: Hashable = (repr(computation), *inputs, *addend, *(tensor and tensor.type for tensor in outputs))
            if (first := self.folded.setdefault(key, outputs)) is not outputs:
                self.tensors.update((blob, tensor) for blob, tensor in zip(op.outputs, first) if tensor)
                return
        extras = [_whole(Block(extra.type, kind)) for extra in planned.extras]
        writes = [tensor.block for tensor in outputs if tensor]
        for index, (extra, tensor) in enumerate(zip(planned.extras, extras)):
            if (packing := extra.packing) is None:
                writes.append(tensor.block)
                continue
            sources = [inputs[position] for position in packing.sources]
            key = (repr(identity), index, packing.layout, *sources, tensor.type)
            if (packed := self.packed.setdefault(key, tensor)) is not tensor:
                extras[index] = packed
                continue
            once = all(given[position] is None or given[position] in self.steady for position in packing.sources)
            tensor.block.kind = "derived" if once else kind
            step = Step(
                packing.launch, [*sources, tensor], [tensor.block], op, "pack", (identity, index, packing.layout)
            )
            (self.schedule.derivations if once else steps).append(step)
        in_place = bool(planned.kernel and planned.kernel.in_place)
        arrays = [*inputs, *outputs, *addend, *extras]
        steps.append(
            Step(planned.launch, arrays, writes, op, "kernel", computation, in_place, planned.into is not None)
        )
        if self.check_finite:
            self._add_finite_checks(op, outputs)

    def _add_range_check(self, blob: Blob, op: Op, position: int) -> None:
        values = value_range(op.type, op._schema.input_at(position), op._typed.known, op.origin)
        tensor = self._tensor(blob)
        step = Step(self.device.range_check(values, tensor.type), [tensor], [], op, "check")
        (self.schedule.derivations if blob in self.steady else self.schedule.steps).append(step)

    def _add_finite_checks(self, op: Op, outputs: list[Tensor | None]) -> None:
        inputs = data_inputs(op)
        watched = [(blob, tensor) for blob, tensor in zip(op.outputs, outputs) if tensor and blob.dtype.kind in "fc"]

        def check(*arrays: Any) -> None:
            for (blob, _), array in zip(watched, arrays):
                if problem := _first_non_finite(blob, self.device.to_host(array)):
                    before = [
                        _first_non_finite(b, self.device.to_host(a)) for b, a in zip(inputs, arrays[len(watched) :])
                    ]
                    causes = "".join(f"\n  its input already had {cause}" for cause in before if cause)
                    raise NonFiniteError(f"{op.type} produced {problem}{causes}\n  added at {op.origin}")

        arrays: list[Tensor | None] = [*(tensor for _, tensor in watched), *map(self._tensor, inputs)]
        self.schedule.steps.append(Step(check, arrays, [], op, "check"))

    def _result(self, blob: Blob) -> Tensor:
        """The caller owns each result, so one that shares memory with anything lasting is a copy."""
        tensor = self._tensor(blob)
        if tensor.block.kind == "temporary":
            tensor.block.kind = "result"
            return tensor
        copy = _whole(Block(tensor.type, "result"))
        if tensor.type.size:
            schema = catalog.by_key("Identity")
            typed = infer(schema, [TensorType(*tensor.type)], {})
            planned = select(Request(schema, typed, self.device.name, threads=self.threads))
            assert planned is not None and not planned.extras
            op = Op(schema, typed, (blob,), (blob,), "")
            self.schedule.steps.append(Step(planned.launch, [tensor, copy], [copy.block], op, "copy"))
        return copy


def _first_non_finite(blob: Blob, array: Any) -> str | None:
    if array.dtype.kind not in "fc" or (finite := np.isfinite(array)).all():
        return None
    index = [int(i) for i in np.unravel_index(np.argmin(finite), array.shape)]
    return f'{array[tuple(index)]} in "{blob.name}" at {index}'

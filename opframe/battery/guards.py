"""Running one kernel on its own, with every array between guard bands."""

import mmap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opframe import system
from opframe.battery.loops import is_indexed
from opframe.battery.oracle import Arrays, Oracle, is_inexact_array
from opframe.battery.trial import Fault, Trial, blamed, poisoning
from opframe.loops.tracing import trace
from opframe.runtime.call import Epilogue
from opframe.runtime.devices import Device
from opframe.runtime.fused import hosting_schema
from opframe.runtime.registry import Kernel
from opframe.runtime.selection import Planned, Request, array_type, candidates, select
from opframe.schema.declaration import OpSchema, as_tuple
from opframe.schema.size import ceil_div
from opframe.schema.tensor import Array, ArrayType

BAND = 4096  # bytes
# Bytes that fill the bands and the fresh outputs, one in each run. As floats, the first makes NaN and the second a
# huge number. An element that holds each in its run was never written.
POISONS = (0xFF, 0x5A)


def between_pages(size: int) -> Array:
    """Bytes that end at a page which cannot be touched, and start soon after another."""
    page = mmap.PAGESIZE
    inner = ceil_div(size, page) * page
    memory = np.frombuffer(system.private_pages(inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        system.forbid_page(memory.ctypes.data + offset)
    return memory[page + inner - size : page + inner]


class Guarded:
    """An array of the device between two *guard bands*, which are bytes that a kernel must not change.

    With `at_page`, a protected page takes the place of the second band, so that a read past the end crashes too.
    """

    def __init__(
        self,
        device: Device,
        name: str,
        tensor: ArrayType,
        poison: int,
        values: Array | None = None,
        at_page: bool = False,
    ) -> None:
        self.device, self.name, self.type = device, name, tensor
        self.end = BAND + tensor.nbytes
        size = self.end if at_page else ceil_div(self.end, BAND) * BAND + BAND
        host = between_pages(size) if device.name == "cpu" else np.empty(size, np.uint8)
        host[:] = poison
        if values is not None:
            self._inside(host)[...] = values
        self.before = host.copy()
        self.memory = device.adopt(host, name)
        self.array = device.view(self.memory, tensor, BAND)

    def _inside(self, host: Array) -> Array:
        return host[BAND : self.end].view(self.type.dtype).reshape(self.type.shape)

    def read(self, who: str, is_input: bool) -> Array:
        after = np.array(self.device.to_host(self.memory))
        changed, width = after != self.before, self.type.dtype.itemsize
        if changed[:BAND].any():
            raise Fault(f"{who} wrote before the start of {self.name}, at {(changed.argmax() - BAND) // width}")
        if changed[self.end :].any():
            at = self.type.size + changed[self.end :].argmax() // width
            raise Fault(f"{who} wrote past the end of {self.name}, at element {at} of {self.type.size}")
        if is_input and changed.any():
            index = np.unravel_index((changed.argmax() - BAND) // width, self.type.shape)
            raise Fault(f"{who} changed its input {self.name}, at {list(map(int, index))}")
        return self._inside(after)


class Forced(NamedTuple):
    """One kernel, planned for one of the ways in which a plan may use it."""

    who: str
    request: Request
    planned: Planned
    oracle: Oracle
    addend: Array | None = None
    shared: int | None = None  # the input whose memory is the output's


def is_generated(schema: OpSchema, kernel: Kernel) -> bool:
    """Whether the kernel comes from the op's indexed rule."""
    return kernel.is_generic and is_indexed(schema)


def forced_kernels(trial: Trial) -> Iterator[Forced]:
    """Each kernel that takes the call, plainly and then in every other mode."""
    schema, typed = trial.schema, trial.typed
    if trial.gives_nothing or schema.view:
        return
    plain = Request(schema, typed, trial.device.name)
    is_taken = False
    for kernel in candidates(schema, typed, trial.device.name):
        if (is_rules := is_generated(schema, kernel)) and is_taken and not trial.compiles_rule:
            continue
        for mode, request, options in _modes(trial, kernel, plain):
            who = f"the kernel {'generated from its rule' if is_rules else kernel.name}{mode}"
            with blamed(f"planning {who}"):
                planned = select(request, [kernel])
            if planned is not None:
                is_taken, oracle = True, trial.interpreter if is_rules else trial.oracle
                yield Forced(who, request, planned, **{"oracle": oracle, **options})


def _modes(trial: Trial, kernel: Kernel, plain: Request) -> Iterator[tuple[str, Request, dict[str, Any]]]:
    schema, typed = trial.schema, trial.typed
    yield "", plain, {}
    if len(typed.inputs) > 1 and trial.device.name == "cpu" and not is_generated(schema, kernel):
        yield ", with constant inputs", plain._replace(constant=(False, *[True] * (len(typed.inputs) - 1))), {}
    for position, (operand, _) in enumerate(schema.by_output(typed.outputs)):
        wanted = tuple(other != position for other in range(len(typed.outputs)))
        if operand.optional and any(used and 0 not in t.shape for used, t in zip(wanted, typed.outputs)):
            yield f", with {operand.name} unwanted", plain._replace(wanted=wanted), {}
    if kernel.in_place and typed.outputs[0] in typed.inputs:
        position = typed.inputs.index(typed.outputs[0])
        if not schema.input_at(position).shape_only:
            yield ", in place", plain, {"shared": position}
    result = trial.oracle.expected[0]
    if kernel.epilogue and is_inexact_array(result) and trial.case.data != "special":
        rng = np.random.default_rng([trial.case.seed, 2])
        addend = np.asarray(rng.standard_normal(result.shape), result.dtype) if rng.random() < 0.7 else None
        low, high = 0.0 if rng.random() < 0.7 else -np.inf, float(np.abs(result).max()) / 2 + 1
        high, negated = (high if rng.random() < 0.5 else np.inf), rng.random() < 0.3
        rule = trace(np.negative, [result.dtype]) if negated else None

        def finished(arrays: Arrays) -> Arrays:
            total = trial.oracle.function(arrays)[0] + (0 if addend is None else addend)
            return [np.asarray(np.clip(total, low, high) * (-1 if negated else 1))]

        added = [] if addend is None else [typed.outputs[0]]
        fused = hosting_schema(schema, "an epilogue", Epilogue(None, low, high, rule), *(t.dtype for t in added))
        options = {"oracle": Oracle(finished, trial.oracle.inputs), "addend": addend}
        yield (
            ", with an epilogue",
            plain._replace(schema=fused, typed=replace(typed, inputs=(*typed.inputs, *added))),
            options,
        )


def launch(trial: Trial, forced: Forced, poison: int, checks_memory: bool, at_page: bool = False) -> Arrays:
    """The outputs, with `None` for one that is not wanted."""
    device, typed, planned = trial.device, trial.typed, forced.planned
    inputs = [
        None if x is None or operand.shape_only else Guarded(device, operand.name, array_type(x), poison, x, at_page)
        for operand, x in trial.schema.by_input(trial.oracle.inputs)
    ]
    wanted = forced.request.wanted or [True] * len(typed.outputs)
    outputs = [
        Guarded(device, name, array_type(tensor), poison) if used else None
        for name, tensor, used in zip(trial.names, typed.outputs, wanted)
    ]
    if forced.shared is not None:
        outputs[0] = inputs[forced.shared]
    addends = [x for x in [forced.addend] if x is not None]
    added = [Guarded(device, "the addend", array_type(x), poison, x, at_page) for x in addends]
    extras = [Guarded(device, "its workspace", extra.type, poison) for extra in planned.extras]
    arrays = [guarded and guarded.array for guarded in (*inputs, *outputs, *added, *extras)]
    with blamed(forced.who), poisoning(device):
        for extra, guarded in zip(planned.extras, extras):
            if extra.packing:
                extra.packing.launch(*(arrays[source] for source in extra.packing.sources), guarded.array)
        returned = planned.launch(*arrays)
    if not checks_memory:
        results = [y and y._inside(np.array(device.to_host(y.memory))) for y in outputs]
        return _corners(trial, forced.who, returned, results)
    for other in (*inputs, *added, *extras):
        if other and other not in outputs:
            other.read(forced.who, is_input=other not in extras)
    return _corners(trial, forced.who, returned, [y and y.read(forced.who, is_input=False) for y in outputs])


def _corners(trial: Trial, who: str, returned: object, results: Arrays) -> Arrays:
    """Crop the outputs of an op that decides sizes to those that its kernel has returned."""
    if not (names := trial.schema.decides):
        return results
    if len(sizes := as_tuple(returned)) != len(names):
        raise Fault(f"{who} must return {' and '.join(names)}, but returns {returned!r:.80}")
    types = trial.outputs_at(dict(zip(names, sizes)), who)
    return [None if y is None else y[(*map(slice, tensor.shape), ...)].copy() for y, tensor in zip(results, types)]

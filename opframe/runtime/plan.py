"""A net at concrete types, ready to run: its launches, and the slots of the arrays that they use."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from opframe.graph.net import Net
from opframe.graph.rewriting import pruned
from opframe.graph.state import Param
from opframe.runtime.derived import Holdings, SharedArrays
from opframe.runtime.devices import Device, needing_memory, refuse_impossible
from opframe.runtime.lowering import lower
from opframe.runtime.memory import Arenas, lay_out
from opframe.runtime.schedule import Block, Scheduler, Tensor
from opframe.runtime.threads import get_num_threads

_PIPELINE = "opframe.passes.pipeline"  # a layer above, loaded by name as a device's kernels are


class Plan:
    """The arrays of a run are, in order: feeds, holdings, results, views of those, temporaries, and None."""

    def __init__(
        self, net: Net, device: Device, arenas: Arenas, shared: SharedArrays, optimize: bool, check_finite: bool = False
    ) -> None:
        # Read once: the launches run as one program, so all their scratch must be sized for one number.
        threads = get_num_threads()
        self._premises: list[Callable[[], bool]] = []  # what the passes assumed about the values of params
        self._checked_writes = Param.writes
        net = pruned(net)
        refuse_impossible(device.name, (blob for op in net._ops for blob in op.outputs))
        with needing_memory(lambda: f"to plan {net.name!r}"):  # compositions and passes make tables too
            if optimize:
                net = importlib.import_module(_PIPELINE).optimize(net, device.name, self._premises)
            self.net, kernels = lower(net, device.name, optimize, threads)
        self.device, self._arenas = device, arenas
        self.schedule = schedule = Scheduler(self.net, kernels, device, threads, optimize, check_finite).schedule
        self.layout = lay_out(schedule.steps)
        self.output_names = list(self.net._outputs)
        self.updated: list[Param] = [blob._held for blob in self.net._updates]  # type: ignore[misc]

        used = [tensor for step in schedule.steps for tensor in step.arrays if tensor] + schedule.results
        tensors = list(dict.fromkeys(used))
        blocks = list(dict.fromkeys(tensor.block for tensor in tensors))

        def of_kind(*kinds: str) -> list[Block]:
            return [block for block in blocks if block.kind in kinds]

        self.feed_names: list[str] = [block.source for block in of_kind("feed")]
        self.holdings = Holdings(of_kind("held", "derived"), schedule.derivations, device, shared)
        self._fresh = [tensor.block.type for tensor in schedule.results]
        self._allocators = [device.allocator(tensor) for tensor in self._fresh]
        lasting = [*of_kind("feed"), *self.holdings.blocks, *(tensor.block for tensor in schedule.results)]
        slots = {Tensor(block, block.type): slot for slot, block in enumerate(lasting)}
        views = [tensor for tensor in tensors if tensor.block.kind != "temporary" and tensor not in slots]
        self._views = [(slots[Tensor(tensor.block, tensor.block.type)], tensor.type) for tensor in views]
        temporaries = [tensor for tensor in tensors if tensor.block.kind == "temporary"]
        # An empty tensor that no step writes has no offset.
        self._places = [(tensor.type, self.layout.offsets.get(tensor.block, 0)) for tensor in temporaries]
        slots.update((tensor, slot) for slot, tensor in enumerate([*views, *temporaries], len(slots)))
        self._result_slots = [slots[tensor] for tensor in schedule.results]
        self.launches = [
            (step.launch, [len(slots) if tensor is None else slots[tensor] for tensor in step.arrays])
            for step in schedule.steps
        ]
        self._run = device.sequence(self.launches)

    def is_current(self) -> bool:
        """Whether its rewrites are still the right ones for the params as they are now."""
        if (writes := Param.writes) != self._checked_writes:
            if not all(holds() for holds in self._premises):
                return False
            self._checked_writes = writes
        return True

    def run(
        self, feeds: list[Any], outs: Sequence[Any] = (), runner: Callable[[list[Any]], None] | None = None
    ) -> list[Any]:
        """The results, for contiguous device arrays in the order of `feed_names`.

        `outs` are arrays to put all the results in. `runner` stands in for running `launches` in turn.
        """
        device = self.device
        fresh = map(device.view, outs, self._fresh) if outs else [allocate() for allocate in self._allocators]
        arrays = [*feeds, *self.holdings.arrays(), *fresh]
        for slot, tensor in self._views:
            arrays.append(device.view(arrays[slot], tensor))
        arena = self._arenas.take(device, self.layout.size) if self._places else None
        if arena is not None:
            arrays += arena.views(self, self._places)
        arrays.append(None)
        (runner or self._run)(arrays)
        if arena is not None:
            self._arenas.give_back(device, arena)
        return [arrays[slot] for slot in self._result_slots]

"""What a plan holds between runs: params, constants, and the folded and packed arrays derived from them."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

from opframe.graph.state import Param, Stored
from opframe.runtime.devices import Device
from opframe.runtime.schedule import Block, Step, goes_by_value
from opframe.runtime.threads import new_lock


class SharedArrays:
    """Derived arrays by what they were made from, so that the plans of one net pack each weight once."""

    def __init__(self) -> None:
        self.by_recipe: weakref.WeakValueDictionary[bytes, Stored] = weakref.WeakValueDictionary()


def on_device(stored: Stored, device: Device) -> Any:
    if device.name not in stored.copies:
        stored.copies[device.name] = device.adopt(stored.on_host(), "a param")
    return stored.copies[device.name]


class Holdings:
    """The current arrays of `blocks`, which are held or derived."""

    def __init__(
        self, blocks: Sequence[Block], derivations: Sequence[Step], device: Device, shared: SharedArrays
    ) -> None:
        self._derivations, self._device, self._shared = derivations, device, shared
        self.blocks = sorted(blocks, key=lambda block: not isinstance(block.source, Param))
        self._cells: list[Param] = [block.source for block in self.blocks if isinstance(block.source, Param)]
        read = [tensor.block for step in derivations for tensor in step.arrays if tensor]
        self._roots = [block for block in dict.fromkeys(read) if block.kind == "held"]
        self._root_serials: list[int] | None = None
        self._others: list[Stored] = []  # of the blocks after the params
        self._current: tuple[int, list[Any]] = (-1, [])
        self._lock = new_lock()

    @property
    def derived_bytes(self) -> int:
        return sum(block.type.nbytes for block in self.blocks if block.kind == "derived")

    def arrays(self) -> list[Any]:
        writes, arrays = self._current
        if writes == Param.writes:
            return arrays
        with self._lock:
            writes = Param.writes  # first, so that a write from here on is noticed by the next run
            now = Param.read([*self._cells, *(b.source for b in self._roots if isinstance(b.source, Param))])
            roots = [now.get(block.source, block.source) for block in self._roots]
            values = [now[cell] for cell in self._cells]
            if (serials := [stored.serial for stored in roots]) != self._root_serials:
                derived = self._derive(dict(zip(self._roots, roots)))
                self._others = [derived.get(block) or block.source for block in self.blocks[len(self._cells) :]]
                self._root_serials = serials
            device, name = self._device, self._device.name
            arrays = [s.copies[name] if name in s.copies else on_device(s, device) for s in values + self._others]
            self._current = writes, arrays
            return arrays

    def _recipes(self, values: dict[Block, Stored]) -> dict[Block, bytes]:
        recipes = {}
        for block in self._roots:
            by_value = goes_by_value(block.source, block.type)
            recipes[block] = b"=" + values[block].on_host().tobytes() if by_value else b"#%d" % values[block].serial
        for step in self._derivations:
            operands = [tensor and (recipes.get(tensor.block), tensor.type) for tensor in step.arrays]
            digest = hashlib.sha256(repr((step.identity, operands)).encode()).digest()
            recipes.update((block, digest + b"%d" % index) for index, block in enumerate(step.writes))
        return recipes

    def _derive(self, values: dict[Block, Stored]) -> dict[Block, Stored]:
        device, recipes, shared = self._device, self._recipes(values), self._shared.by_recipe
        ready = {block: stored for block, recipe in recipes.items() if (stored := shared.get(recipe))} | values
        kept = {block for block in self.blocks if block.kind == "derived"}
        needed, steps = set(kept), []
        for step in reversed(self._derivations):
            if not step.writes or any(block in needed and block not in ready for block in step.writes):
                steps.append(step)
                needed.update(tensor.block for tensor in step.arrays if tensor)
        last_use = {tensor.block: step for step in reversed(steps) for tensor in step.arrays if tensor}

        def stored_of(block: Block) -> Stored:
            if block not in ready:
                ready[block] = Stored(device.empty(block.type, aligned=True), device.name)
            return ready[block]

        for step in reversed(steps):
            for block in step.writes:
                ready.pop(block, None)  # another plan may be reading the shared one
            step.launch(*(t and device.view(on_device(stored_of(t.block), device), t.type) for t in step.arrays))
            for tensor in step.arrays:
                if tensor and last_use[tensor.block] is step and tensor.block not in kept:
                    ready.pop(tensor.block, None)
        derived = {block: stored_of(block) for block in kept}
        shared.update((recipes[block], stored) for block, stored in derived.items() if block in recipes)
        return derived

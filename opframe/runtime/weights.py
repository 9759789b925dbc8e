"""What a plan holds between runs: params, constants, and the folded and packed arrays made from them."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

from opframe.graph.state import Param, Stored
from opframe.runtime.caching import generation
from opframe.runtime.call import Launch
from opframe.runtime.devices import Device
from opframe.runtime.schedule import Allocation, Instruction, goes_by_value
from opframe.runtime.threads import new_lock


class WeightCache:
    """Folded and packed arrays by what they were made from, so that the plans of one net pack each weight once."""

    def __init__(self) -> None:
        self.by_recipe: weakref.WeakValueDictionary[bytes, Stored] = weakref.WeakValueDictionary()


def on_device(stored: Stored, device: Device) -> Any:
    if device.name not in stored.copies:
        stored.copies[device.name] = device.adopt(stored.on_host(), "a param")
    return stored.copies[device.name]


class Constants:
    """The current arrays of `allocations`, which are held or folded."""

    def __init__(
        self,
        allocations: Sequence[Allocation],
        folding: Sequence[tuple[Instruction, Launch]],
        device: Device,
        cache: WeightCache,
    ) -> None:
        self._launches, self._device, self._cache = dict(folding), device, cache
        self._folding = list(self._launches)
        self.allocations = sorted(allocations, key=lambda allocation: not isinstance(allocation.source, Param))
        self._cells: list[Param] = [
            allocation.source for allocation in self.allocations if isinstance(allocation.source, Param)
        ]
        read = [view.allocation for step in self._folding for view in step.arrays if view]
        self._roots = [allocation for allocation in dict.fromkeys(read) if allocation.kind == "held"]
        self._root_serials: list[int] | None = None
        self._others: list[Stored] = []  # of the allocations after the params
        self._current: tuple[int, list[Any]] = (-1, [])
        self._lock, self._generation = new_lock(), generation()  # a rule that is redefined folds anew

    @property
    def folded_bytes(self) -> int:
        return sum(allocation.type.nbytes for allocation in self.allocations if allocation.kind == "folded")

    def arrays(self) -> list[Any]:
        writes, arrays = self._current
        if writes == Param.writes:
            return arrays
        with self._lock:
            writes = Param.writes  # first, so that a write from here on is noticed by the next run
            now = Param.read([*self._cells, *(b.source for b in self._roots if isinstance(b.source, Param))])
            roots = [now.get(allocation.source, allocation.source) for allocation in self._roots]
            values = [now[cell] for cell in self._cells]
            if (serials := [stored.serial for stored in roots]) != self._root_serials:
                folded = self._fold(dict(zip(self._roots, roots)))
                self._others = [
                    folded.get(allocation) or allocation.source for allocation in self.allocations[len(self._cells) :]
                ]
                self._root_serials = serials
            device, name = self._device, self._device.name
            arrays = [s.copies[name] if name in s.copies else on_device(s, device) for s in values + self._others]
            self._current = writes, arrays
            return arrays

    def _recipes(self, values: dict[Allocation, Stored]) -> dict[Allocation, bytes]:
        recipes = {}
        for allocation in self._roots:
            by_value = goes_by_value(allocation.source, allocation.type)
            recipes[allocation] = (
                b"=" + values[allocation].on_host().tobytes() if by_value else b"#%d" % values[allocation].serial
            )
        for step in self._folding:
            operands = [view and (recipes.get(view.allocation), view.type) for view in step.arrays]
            digest = hashlib.sha256(repr((step.identity, operands, self._generation)).encode()).digest()
            recipes.update((allocation, digest + b"%d" % index) for index, allocation in enumerate(step.writes))
        return recipes

    def _fold(self, values: dict[Allocation, Stored]) -> dict[Allocation, Stored]:
        device, recipes, cache = self._device, self._recipes(values), self._cache.by_recipe
        ready = {allocation: stored for allocation, recipe in recipes.items() if (stored := cache.get(recipe))} | values
        kept = {allocation for allocation in self.allocations if allocation.kind == "folded"}
        needed, steps = set(kept), []
        for step in reversed(self._folding):
            if not step.writes or any(allocation in needed and allocation not in ready for allocation in step.writes):
                steps.append(step)
                needed.update(view.allocation for view in step.arrays if view)
        last_use = {view.allocation: step for step in reversed(steps) for view in step.arrays if view}

        def stored_of(allocation: Allocation) -> Stored:
            if allocation not in ready:
                ready[allocation] = Stored(device.empty(allocation.type, aligned=True), device.name)
            return ready[allocation]

        for step in reversed(steps):
            for allocation in step.writes:
                ready.pop(allocation, None)  # another plan may be reading the cached one
            self._launches[step](
                *(t and device.view(on_device(stored_of(t.allocation), device), t.type) for t in step.arrays)
            )
            for view in step.arrays:
                if view and last_use[view.allocation] is step and view.allocation not in kept:
                    ready.pop(view.allocation, None)
        folded = {allocation: stored_of(allocation) for allocation in kept}
        cache.update((recipes[allocation], stored) for allocation, stored in folded.items() if allocation in recipes)
        return folded

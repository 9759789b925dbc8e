"""What a plan holds between runs: params, constants, and the folded and packed arrays made from them."""

import hashlib
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from opframe.graph.state import Param, Stored
from opframe.runtime.caching import generation
from opframe.runtime.call import DeviceArray, Launch
from opframe.runtime.devices import Device
from opframe.runtime.schedule import Allocation, Instruction, goes_by_value
from opframe.runtime.threads import new_lock

_COPIES = operator.attrgetter("copies")


class WeightCache:
    """The folded and packed arrays of a net, which all its plans share.

    An array's key, its *recipe*, is a hash of the steps that make it and of the values that they start from.
    """

    def __init__(self) -> None:
        self.by_recipe: weakref.WeakValueDictionary[bytes, Stored] = weakref.WeakValueDictionary()


def on_device(stored: Stored, device: Device) -> DeviceArray:
    if device.name not in stored.copies:
        stored.copies[device.name] = device.adopt(stored.on_host(), "a param")
    array: DeviceArray = stored.copies[device.name]
    return array


class _Bank:
    """Host arrays for all the params that a run updates."""

    def __init__(self, cells: list[Param], allocators: Sequence[Callable[[], Any]]) -> None:
        self.cells, self.arrays = cells, [allocate() for allocate in allocators]
        self.values = dict(zip(cells, map(Stored, self.arrays)))
        # A reader takes a `Stored`, then its array, and then perhaps a view, which holds the array's base. References
        # are counted in that same order, so a reader in another thread is seen at one of the three.
        self._watched = [*self.values.values(), *self.arrays, *(x.base for x in self.arrays if x.base is not None)]
        self._unheld = self._holders()

    def _holders(self) -> list[int]:
        return list(map(sys.getrefcount, self._watched))

    def is_free(self) -> bool:
        """Whether nothing outside holds any of its values, and none has a copy on another device."""
        return self._holders() == self._unheld and sum(map(len, map(_COPIES, self.values.values()))) == len(self.cells)


class Updates:
    """Double buffering for training: the params hold one bank of arrays, and a run writes their next values to another.

    That saves an allocation and its page faults for each param. If anyone still holds an array of the spare bank, the
    bank is left to them and a new one is made. The caller must hold the lock that serialises updates.
    """

    def __init__(self) -> None:
        self._current: _Bank | None = None
        self._next: _Bank | None = None

    def arrays(self, cells: list[Param], allocators: Sequence[Callable[[], DeviceArray]]) -> list[DeviceArray]:
        """Where to write the next values of `cells`."""
        if self._next is not None and self._next.cells == cells and self._next.is_free():
            Stored.renew(self._next.values.values())
        else:
            self._next = None  # freed before its successor is allocated
            self._next = _Bank(cells, allocators)
        return self._next.arrays

    def apply(self) -> None:
        """Give the params what has been written."""
        assert self._next is not None
        Param.write(self._next.values)
        self._current, self._next = self._next, self._current


class Constants:
    """The arrays of a plan's params, constants and folded tensors.

    `arrays()` runs the `folding` steps again whenever a param that they read has changed.
    """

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
        self._read = [*self._cells, *(root.source for root in self._roots if isinstance(root.source, Param))]
        self._root_serials: list[int] | None = None
        self._others: list[Stored] = []  # the values of the allocations that are not params
        self._current: tuple[int, list[DeviceArray]] = (-1, [])
        self._lock, self._generation = new_lock(), generation()  # a rule that is redefined folds anew

    @property
    def folded_bytes(self) -> int:
        return sum(allocation.type.nbytes for allocation in self.allocations if allocation.kind == "folded")

    def arrays(self) -> list[DeviceArray]:
        writes, arrays = self._current
        if writes == Param.writes:
            return arrays
        with self._lock:
            writes = Param.writes  # first, so that a write from here on is noticed by the next run
            values = Param.values(self._read)
            now = dict(zip(self._read[len(self._cells) :], values[len(self._cells) :]))
            roots = [now.get(allocation.source, allocation.source) for allocation in self._roots]
            if (serials := [stored.serial for stored in roots]) != self._root_serials:
                folded = self._fold(dict(zip(self._roots, roots)))
                self._others = [
                    folded.get(allocation) or allocation.source for allocation in self.allocations[len(self._cells) :]
                ]
                self._root_serials = serials
            values[len(self._cells) :] = self._others
            try:
                arrays = list(map(operator.itemgetter(self._device.name), map(_COPIES, values)))
            except KeyError:
                arrays = [on_device(stored, self._device) for stored in values]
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
        """Computes the folded arrays that the cache lacks, and frees each intermediate one after its last use."""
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

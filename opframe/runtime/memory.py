"""Placing a plan's temporary tensors in one block of memory, its *arena*.

Two tensors may overlap there if no step lies in the lifetimes of both.
"""

import bisect
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opframe.runtime.call import DeviceArray
from opframe.runtime.devices import Device
from opframe.runtime.schedule import Allocation, Instruction
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType

_GRANULE = 256  # what CUDA's allocator aligns to, and a multiple of a cache line
_MOST_FOR_GREEDY = 3000  # greedy placement packs better, but takes quadratic time
_MOST_QUEUES = 8  # only this many streams keep idle arenas, since a program may make a stream for each run

Places = Sequence[tuple[ArrayType, int]]  # tensors, each with its offset in an arena


@dataclass(eq=False, slots=True)
class _Lifetime:
    """`size` bytes are in use from the step `first` to the step `last`. A step that works in place extends it."""

    size: int
    first: int
    last: int


@dataclass
class ArenaLayout:
    offsets: dict[Allocation, int]
    size: int
    most_alive: int  # the bytes that are alive at the busiest step, which no placement can go below


def lay_out(steps: Sequence[Instruction], rooms: Mapping[Allocation, int]) -> ArenaLayout:
    """Tries two heuristics and keeps the smaller arena. `rooms` has the bytes of each allocation that goes in it."""
    if not any(rooms.values()):
        return ArenaLayout(dict.fromkeys(rooms, 0), 0, 0)
    lifetimes = _lifetimes(steps, rooms)
    distinct = [lifetime for lifetime in dict.fromkeys(lifetimes.values()) if lifetime.size]
    placements = [_in_time_order(distinct), *([_largest_first(distinct)] if len(distinct) <= _MOST_FOR_GREEDY else [])]
    ends = [
        max((offset + lifetime.size for lifetime, offset in placement.items()), default=0) for placement in placements
    ]
    best = placements[ends.index(min(ends))]
    changes = [0] * (len(steps) + 1)
    for lifetime in distinct:
        changes[lifetime.first] += lifetime.size
        changes[lifetime.last + 1] -= lifetime.size
    most_alive = max(np.cumsum(np.array(changes, object)))
    return ArenaLayout(
        {allocation: best.get(lifetime, 0) for allocation, lifetime in lifetimes.items()}, min(ends), most_alive
    )


def room_for(size: int) -> int:
    return ceil_div(size, _GRANULE) * _GRANULE


def _lifetimes(steps: Sequence[Instruction], rooms: Mapping[Allocation, int]) -> dict[Allocation, _Lifetime]:
    last_use = {tensor.allocation: time for time, step in enumerate(steps) for tensor in step.arrays if tensor}
    lifetimes: dict[Allocation, _Lifetime] = {}
    for time, step in enumerate(steps):
        for allocation in step.writes:
            if allocation not in rooms or allocation in lifetimes:
                continue
            dying = [
                lifetimes[tensor.allocation]
                for tensor in (step.arrays if step.in_place and allocation is step.writes[0] else ())
                if tensor and tensor.allocation in lifetimes and lifetimes[tensor.allocation].last == time
                if lifetimes[tensor.allocation].size >= rooms[allocation]
                and _overwritable(tensor.allocation, allocation, step)
            ]
            lifetimes[allocation] = dying[0] if dying else _Lifetime(rooms[allocation], time, time)
            lifetimes[allocation].last = last_use.get(allocation, time)
    return lifetimes


def _overwritable(old: Allocation, new: Allocation, step: Instruction) -> bool:
    """Whether the step can write `new` over `old`. Each of its reads of `old` must have the shape of `new`."""
    uses = [tensor.type for tensor in step.arrays if tensor and tensor.allocation is old]
    return all(use.shape == new.type.shape and use.dtype.itemsize == new.type.dtype.itemsize for use in uses)


def _largest_first(lifetimes: list[_Lifetime]) -> dict[_Lifetime, int]:
    """Gives each tensor, from the largest down, the lowest offset that is free for all its lifetime."""
    ordered = sorted(lifetimes, key=lambda lifetime: -lifetime.size)
    firsts, lasts = (
        np.array([lifetime.first for lifetime in ordered]),
        np.array([lifetime.last for lifetime in ordered]),
    )
    spans: list[tuple[int, int]] = []
    for count, lifetime in enumerate(ordered):
        neighbours = np.flatnonzero((firsts[:count] <= lifetime.last) & (lasts[:count] >= lifetime.first))
        offset = 0
        for start, end in sorted(spans[index] for index in neighbours.tolist()):
            if start - offset >= lifetime.size:
                break
            offset = max(offset, end)
        spans.append((offset, offset + lifetime.size))
    return {lifetime: span[0] for lifetime, span in zip(ordered, spans)}


def _in_time_order(lifetimes: list[_Lifetime]) -> dict[_Lifetime, int]:
    """Allocates and frees in the order of the steps, taking the smallest hole that fits."""
    offsets: dict[_Lifetime, int] = {}
    holes: list[tuple[int, int]] = []  # by size, then start
    start_by_end: dict[int, int] = {}
    end_by_start: dict[int, int] = {}
    top = 0

    def take(start: int) -> int:
        end = end_by_start.pop(start)
        del start_by_end[end], holes[bisect.bisect_left(holes, (end - start, start))]
        return end

    def release(start: int, end: int) -> None:
        nonlocal top
        if start in start_by_end:
            take(start := start_by_end[start])
        end = take(end) if end in end_by_start else end
        if end == top:
            top = start
        elif end > start:
            start_by_end[end], end_by_start[start] = start, end
            bisect.insort(holes, (end - start, start))

    events = [(lifetime.first, False, lifetime) for lifetime in lifetimes] + [
        (lifetime.last, True, lifetime) for lifetime in lifetimes
    ]
    for _, ends, lifetime in sorted(events, key=lambda event: event[:2]):
        if ends:
            release(offsets[lifetime], offsets[lifetime] + lifetime.size)
        elif (index := bisect.bisect_left(holes, (lifetime.size, 0))) < len(holes):
            offsets[lifetime] = start = holes[index][1]
            release(start + lifetime.size, take(start))
        else:
            offsets[lifetime], top = top, top + lifetime.size
    return offsets


class Arena:
    def __init__(self, device: Device, size: int) -> None:
        self.size, self._device = size, device
        self.memory = device.empty(ArrayType((size,), np.dtype(np.uint8)), aligned=True)
        self._views: weakref.WeakKeyDictionary[object, list[DeviceArray]] = weakref.WeakKeyDictionary()

    def views(self, owner: object, places: Places) -> list[DeviceArray]:
        """The arrays at `places`, which are made once for each owner."""
        if (arrays := self._views.get(owner)) is None:
            distinct = {place: self._device.view(self.memory, *place) for place in set(places)}
            arrays = self._views[owner] = [distinct[place] for place in places]
        return arrays


class Arenas:
    """The idle arenas of some plans. A run takes one, so runs at the same time never share memory."""

    def __init__(self, largest_kept: float = float("inf")) -> None:
        self._idle: dict[tuple[str, Hashable], list[Arena]] = {}
        self._largest_kept = largest_kept
        _every_arenas[id(self)] = self

    def take(self, device: Device, size: int) -> Arena:
        try:
            arena = self._idle[device.name, device.queue()].pop()
            if arena.size >= size:
                return arena
            del arena  # freed before its successor is allocated
        except (KeyError, IndexError):
            pass
        return Arena(device, size)

    def give_back(self, device: Device, arena: Arena) -> None:
        if arena.size > self._largest_kept:
            return
        if (key := (device.name, device.queue())) not in self._idle:
            for oldest in list(self._idle)[: 1 - _MOST_QUEUES]:
                self._idle.pop(oldest, None)
        self._idle.setdefault(key, []).append(arena)

    def release(self, device: Device) -> None:
        for key in list(self._idle):
            if key[0] == device.name:
                self._idle.pop(key, None)


_every_arenas: "weakref.WeakValueDictionary[int, Arenas]" = weakref.WeakValueDictionary()


def release_idle_arenas(device: Device) -> None:
    """Frees every idle arena of a device that has run out of memory."""
    for reference in _every_arenas.valuerefs():
        if (arenas := reference()) is not None:
            arenas.release(device)


# Fresh memory pays page faults, which can take longer than the kernel that uses it.
EAGER_ARENAS = Arenas(largest_kept=64 << 20)

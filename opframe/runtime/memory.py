"""Placing temporary tensors in one arena, by when they are alive."""

import bisect
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opframe.runtime.devices import Device
from opframe.runtime.schedule import Allocation, Instruction
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType

_GRANULE = 256  # what CUDA's allocator aligns to, and a multiple of a cache line
_MOST_FOR_GREEDY = 3000  # greedy placement packs better, but takes quadratic time
_MOST_QUEUES = 8  # that keep idle arenas; a program may make a stream for each run

Places = Sequence[tuple[ArrayType, int]]  # tensors, each with its offset in an arena


@dataclass(eq=False, slots=True)
class _Life:
    size: int
    first: int
    last: int


@dataclass
class Layout:
    offsets: dict[Allocation, int]
    size: int
    most_alive: int  # no placement can need less


def lay_out(steps: Sequence[Instruction], rooms: Mapping[Allocation, int]) -> Layout:
    """`rooms` has the bytes of each allocation that goes in the arena."""
    if not any(rooms.values()):
        return Layout(dict.fromkeys(rooms, 0), 0, 0)
    lives = _lives(steps, rooms)
    distinct = [life for life in dict.fromkeys(lives.values()) if life.size]
    placements = [_in_time_order(distinct), *([_largest_first(distinct)] if len(distinct) <= _MOST_FOR_GREEDY else [])]
    ends = [max((offset + life.size for life, offset in placement.items()), default=0) for placement in placements]
    best = placements[ends.index(min(ends))]
    changes = [0] * (len(steps) + 1)
    for life in distinct:
        changes[life.first] += life.size
        changes[life.last + 1] -= life.size
    most_alive = max(np.cumsum(np.array(changes, object)))
    return Layout({allocation: best.get(life, 0) for allocation, life in lives.items()}, min(ends), most_alive)


def room_for(size: int) -> int:
    return ceil_div(size, _GRANULE) * _GRANULE


def _lives(steps: Sequence[Instruction], rooms: Mapping[Allocation, int]) -> dict[Allocation, _Life]:
    last_use = {tensor.allocation: time for time, step in enumerate(steps) for tensor in step.arrays if tensor}
    lives: dict[Allocation, _Life] = {}
    for time, step in enumerate(steps):
        for allocation in step.writes:
            if allocation not in rooms or allocation in lives:
                continue
            dying = [
                lives[tensor.allocation]
                for tensor in (step.arrays if step.in_place and allocation is step.writes[0] else ())
                if tensor and tensor.allocation in lives and lives[tensor.allocation].last == time
                if lives[tensor.allocation].size >= rooms[allocation]
                and _overwritable(tensor.allocation, allocation, step)
            ]
            lives[allocation] = dying[0] if dying else _Life(rooms[allocation], time, time)
            lives[allocation].last = last_use.get(allocation, time)
    return lives


def _overwritable(old: Allocation, new: Allocation, step: Instruction) -> bool:
    """Each element must be read only where it is written, also when the step sees the allocation twice."""
    uses = [tensor.type for tensor in step.arrays if tensor and tensor.allocation is old]
    return all(use.shape == new.type.shape and use.dtype.itemsize == new.type.dtype.itemsize for use in uses)


def _largest_first(lives: list[_Life]) -> dict[_Life, int]:
    ordered = sorted(lives, key=lambda life: -life.size)
    firsts, lasts = np.array([life.first for life in ordered]), np.array([life.last for life in ordered])
    spans: list[tuple[int, int]] = []
    for count, life in enumerate(ordered):
        neighbours = np.flatnonzero((firsts[:count] <= life.last) & (lasts[:count] >= life.first))
        offset = 0
        for start, end in sorted(spans[index] for index in neighbours.tolist()):
            if start - offset >= life.size:
                break
            offset = max(offset, end)
        spans.append((offset, offset + life.size))
    return {life: span[0] for life, span in zip(ordered, spans)}


def _in_time_order(lives: list[_Life]) -> dict[_Life, int]:
    """Best fit, as an allocator would do it."""
    offsets: dict[_Life, int] = {}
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

    events = [(life.first, False, life) for life in lives] + [(life.last, True, life) for life in lives]
    for _, ends, life in sorted(events, key=lambda event: event[:2]):
        if ends:
            release(offsets[life], offsets[life] + life.size)
        elif (index := bisect.bisect_left(holes, (life.size, 0))) < len(holes):
            offsets[life] = start = holes[index][1]
            release(start + life.size, take(start))
        else:
            offsets[life], top = top, top + life.size
    return offsets


class Arena:
    def __init__(self, device: Device, size: int) -> None:
        self.size, self._device = size, device
        self.memory = device.empty(ArrayType((size,), np.dtype(np.uint8)), aligned=True)
        self._views: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def views(self, owner: object, places: Places) -> list[Any]:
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
    """For a device that has run out of memory."""
    for reference in _every_arenas.valuerefs():
        if (arenas := reference()) is not None:
            arenas.release(device)


# Fresh memory pays page faults, which can take longer than the kernel that uses it.
EAGER_ARENAS = Arenas(largest_kept=64 << 20)

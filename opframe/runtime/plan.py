"""The one executor. A plan runs a net at one set of sizes.

Most of a plan does not depend on the sizes, so it is built in three parts, of which only the last is made for each
shape. A `Template` numbers the arrays of a schedule. A `Wiring` says where each step finds its arrays. A `Plan` has the
launches and the true shapes.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opframe.graph.state import Param, sizes_array
from opframe.runtime.caching import PlanCache
from opframe.runtime.call import DeviceArray, Launch
from opframe.runtime.description import describe
from opframe.runtime.devices import Device, Move, Repeat, Run, refuse_impossible
from opframe.runtime.memory import ArenaLayout, Arenas, Places, lay_out, room_for
from opframe.runtime.schedule import Allocation, Lowered, Schedule, Sizes, View
from opframe.runtime.selection import Planned
from opframe.runtime.weights import Constants, Updates, WeightCache
from opframe.schema.size import substitute
from opframe.schema.tensor import LARGEST_SIZE, ArrayType

_HEADROOM = 1.25  # an arena that had to grow once will have to again
_MOST_WIRINGS = 16
_NOTHING = ArrayType((0,), np.dtype(np.uint8))


class Template:
    """All of a plan that does not depend on its sizes.

    A run keeps its arrays in one list, and a step names each of its arrays by its position there, its *slot*. The list
    has, in order: the feeds, the constants, the results, the constants that hold sizes, views of all these, `None`, and
    the tensors in the arena.
    """

    def __init__(
        self,
        lowered: Lowered,
        kernels: Sequence[Planned],
        sizes: Sizes,
        device: Device,
        weights: WeightCache,
        check_finite: bool,
    ) -> None:
        self.device, self.schedule = device, Schedule(lowered, kernels, device, check_finite)
        self.output_names = list(lowered.net._outputs)
        self.updated: list[Param] = [blob._held for blob in lowered.net._updates]  # type: ignore[misc]
        steps, results = self.schedule.steps, self.schedule.results
        views = list(dict.fromkeys([*(view for step in steps for view in step.arrays if view), *results]))
        allocations = list(dict.fromkeys(view.allocation for view in views))

        def of_kind(*kinds: str) -> list[Allocation]:
            return [allocation for allocation in allocations if allocation.kind in kinds]

        self.feed_names: list[str] = [allocation.source.name for allocation in of_kind("feed")]
        folding = [(step, step.launch_at(sizes, kernels)) for step in self.schedule.folding]
        self.constants = Constants(of_kind("held", "folded"), folding, device, weights)
        self.size_constants = [allocation.source for allocation in of_kind("sizes")]
        lasting = [
            *(View(one, one.type) for one in (*of_kind("feed"), *self.constants.allocations)),
            *results,
            *(View(one, one.type) for one in of_kind("sizes")),
        ]
        slots: dict[View | None, int] = {view: slot for slot, view in enumerate(lasting)}
        bases = {view.allocation: slot for slot, view in enumerate(lasting)}
        # Each distinct type is worked out once for a plan, and goes by its number here.
        self.types = list(dict.fromkeys([*(view.type for view in views), *(one.type for one in allocations)]))
        numbers = {tensor: number for number, tensor in enumerate(self.types)}
        self.result_types = [numbers[view.type] for view in results]
        others = [view for view in views if view.allocation.kind != "temporary" and view not in slots]
        # For the slot of each view, this has the slot of the array that it views and the number of its own type.
        self.views = {slot: (bases[x.allocation], numbers[x.type]) for slot, x in enumerate(others, len(slots))}
        slots.update((view, slot) for slot, view in enumerate([*others, None], len(slots)))
        self.slots, self.numbers, self.result_slots = slots, numbers, [slots[view] for view in results]
        self.blanks = [None] * (len(others) + 1)  # a run makes only the views whose shapes a launch reads
        self.launchers = list(dict.fromkeys(step.launch_at for step in steps))
        self.wirings: PlanCache[Wiring] = PlanCache(_MOST_WIRINGS)
        # For each allocation in the arena, this is its position in a list of the types and then the workspaces.
        self._needs = {one: numbers[one.type] for one in of_kind("temporary")}
        self._needs |= {step.writes[-1]: len(self.types) + step.request for step in steps if step.request is not None}
        self.in_arena = set(self._needs.values())
        self._latest: tuple[list[int], ArenaLayout] | None = None

    def layout_for(self, needs: Sequence[int]) -> tuple[list[int], ArenaLayout]:
        """An arena layout for tensors of these bytes, and the bytes that it grants each.

        Making a layout takes milliseconds, so the latest one serves for as long as everything fits.
        """
        if (latest := self._latest) is None:
            rooms = list(needs)
        elif all(needs[k] <= latest[0][k] for k in self.in_arena):
            return latest
        else:
            rooms = _grown(latest[0], needs)
        layout = lay_out(self.schedule.steps, {allocation: rooms[k] for allocation, k in self._needs.items()})
        self._latest = rooms, layout
        return rooms, layout


def _grown(rooms: Sequence[int], needs: Sequence[int]) -> list[int]:
    return [room if need <= room else room_for(int(need * _HEADROOM)) for need, room in zip(needs, rooms)]


class Wiring:
    """The slots of every step, and the offsets of the tensors in the arena. It serves all plans whose tensors fit.

    `needs` has the bytes of each of the template's types, and then of each workspace of each kernel. A native launch
    needs only the address of a tensor, so the empty arrays at `addresses` serve it at any sizes. Other launches need
    true shapes, so each plan makes its own arrays at the places in `shaped`.
    """

    def __init__(
        self, template: Template, kernels: Sequence[Planned], natives: Sequence[bool], needs: Sequence[int]
    ) -> None:
        types, rooms = len(template.types), iter(enumerate(needs[len(template.types) :], len(template.types)))
        pieces = [[next(rooms) for extra in planned.extras if not extra.packing] for planned in kernels]
        granted, self.layout = template.layout_for([*needs[:types], *(sum(room for _, room in own) for own in pieces)])
        in_arena = template.in_arena
        self.rooms = [
            *(room if k in in_arena else LARGEST_SIZE for k, room in enumerate(granted[:types])),
            *needs[types:],
        ]
        numbers = {launcher: number for number, launcher in enumerate(template.launchers)}
        # A step's array is a slot, or else the number of a type and an offset in the arena.
        steps: list[tuple[int, list[int | tuple[int, int]]]] = []
        offsets = self.layout.offsets  # an empty tensor that no step writes has none
        for step in template.schedule.steps:
            arrays: list[int | tuple[int, int]] = [
                (template.numbers[x.type], offsets.get(x.allocation, 0))
                if x and x not in template.slots
                else template.slots[x]
                for x in step.arrays
            ]
            if step.request is not None and (own := pieces[step.request]):
                extras = kernels[step.request].extras
                starts = itertools.accumulate((room for _, room in own), initial=offsets[step.writes[-1]])
                count = len(arrays) - len(extras) + len(own)
                packed, unpacked = iter(arrays[count:]), zip((number for number, _ in own), starts)
                arrays[count:] = [next(packed) if extra.packing else next(unpacked) for extra in extras]
            if natives[number := numbers[step.launch_at]]:  # a view has the address of what it views
                arrays = [template.views[x][0] if isinstance(x, int) and x in template.views else x for x in arrays]
            steps.append((number, arrays))
        self.views = sorted(template.views.keys() & {x for _, arrays in steps for x in arrays if isinstance(x, int)})
        places = [(natives[number], x) for number, arrays in steps for x in arrays if isinstance(x, tuple)]
        addresses = dict.fromkeys(offset for is_native, (_, offset) in places if is_native)
        self.addresses: Places = [(_NOTHING, offset) for offset in addresses]
        self.shaped = list(dict.fromkeys(place for is_native, place in places if not is_native))
        slots = {place: slot for slot, place in enumerate([*addresses, *self.shaped], len(template.slots))}
        self.order = [
            (number, [x if isinstance(x, int) else slots[x[1] if natives[number] else x] for x in arrays])
            for number, arrays in steps
        ]
        self.sequence = template.device.sequence(self.order, natives)


class Plan:
    """A net that is ready to run at one set of sizes.

    `is_current()` turns false when a param gets a value for which some rewrite is no longer right.
    """

    def __init__(
        self,
        template: Template,
        kernels: Sequence[Planned],
        sizes: Sizes,
        arenas: Arenas,
        is_current: Callable[[], bool],
    ) -> None:
        self.template, self.sizes, self.is_current, self._arenas = template, sizes, is_current, arenas
        self.device = device = template.device
        self.feed_names, self.schedule = template.feed_names, template.schedule
        self.output_names, self.updated = template.output_names, template.updated
        types = [ArrayType(substitute(shape, sizes), dtype) for shape, dtype in template.types]
        refuse_impossible(device.name, types)
        types += [extra.type for planned in kernels for extra in planned.extras if not extra.packing]
        self._launches = [launch_at(sizes, kernels) for launch_at in template.launchers]
        self._wiring = wiring = self._wiring_for(kernels, [room_for(tensor.nbytes) for tensor in types])
        self.layout, self._run = wiring.layout, wiring.sequence(self._launches)
        self._places = [(types[number], offset) for number, offset in wiring.shaped]
        self.result_types = [types[number] for number in template.result_types]
        self._allocators = [device.allocator(tensor) for tensor in self.result_types]
        self._views = [(slot, template.views[slot][0], types[template.views[slot][1]]) for slot in wiring.views]
        self._size_arrays = [
            device.adopt(sizes_array(substitute(blob._held, sizes), blob.type, blob.name), "")
            for blob in template.size_constants
        ]

    def _wiring_for(self, kernels: Sequence[Planned], needs: list[int]) -> Wiring:
        template, natives = self.template, tuple(map(self.device.is_native, self._launches))
        key = natives, *[tuple([not extra.packing for extra in planned.extras]) for planned in kernels]
        if (wiring := template.wirings.get(key)) is not None:
            if all(map(operator.le, needs, wiring.rooms)):
                return wiring
            count = len(template.types)
            needs[count:] = _grown(wiring.rooms[count:], needs[count:])
            template.wirings.pop(key, None)
        wiring = Wiring(template, kernels, natives, needs)
        template.wirings.get_or_build(key, lambda: wiring)  # another thread's may be too small for this plan
        return wiring

    @functools.cached_property
    def launches(self) -> list[tuple[Launch, Sequence[int]]]:
        """Each step's launch, with the slots of its arrays."""
        return [(self._launches[number], slots) for number, slots in self._wiring.order]

    @functools.cached_property
    def repetition(self) -> Repeat | None:
        return self.device.repetition(self._wiring.order, self._launches)

    def repeat(
        self, feeds: Sequence[DeviceArray], outs: Sequence[DeviceArray], times: int, moves: Sequence[tuple[int, int]]
    ) -> None:
        """Runs the plan `times` times natively. `moves` has a `Move`'s stride and swing for each feed and then each
        out.
        """
        template, repeat = self.template, self.repetition
        assert repeat is not None
        first_result = len(feeds) + len(template.constants.allocations)
        by_slot = dict(zip([*range(len(feeds)), *range(first_result, first_result + len(outs))], moves))
        moving = [Move(slot, *move) for slot, move in by_slot.items() if any(move)]
        self.run(feeds, outs, lambda arrays: repeat(arrays, times, moving))

    def __str__(self) -> str:
        return describe(self.schedule, self.sizes, self.device.name, self.layout, self.template.constants.folded_bytes)

    @property
    def may_refuse(self) -> bool:
        """Whether a run can fail on its data after it has written a result."""
        steps = self.schedule.steps
        first = next(
            (k for k, step in enumerate(steps) if any(one.kind == "result" for one in step.writes)), len(steps)
        )
        return any(step.role == "check" or step.op._schema.rules.types for step in steps[first + 1 :])

    def shortcut(self) -> Callable[[Sequence[DeviceArray]], DeviceArray] | None:
        """A quicker function from the feeds to the result, if the plan is a single launch with a single result."""
        count = len(self.feed_names)
        if (
            len(self.launches) != 1
            or self.template.result_slots != [count]
            or self.launches[0][1] != [*range(count + 1)]
        ):
            return None
        allocate, launch = self._allocators[0], self.launches[0][0]

        def run(feeds: Sequence[DeviceArray]) -> DeviceArray:
            result: DeviceArray = allocate()
            launch(*feeds, result)
            return result

        return run

    def run(
        self,
        feeds: Sequence[DeviceArray],
        outs: Sequence[DeviceArray] = (),
        runner: Run | None = None,
        updates: Updates | None = None,
    ) -> list[Any]:
        """Gives the results. `feeds` are in the order of `feed_names`.

        `outs`, if given, are contiguous arrays to put all the results in. `runner` is called with the run's arrays in
        place of the launches, as a profiler needs. `updates` lends the arrays for the params' next values.
        """
        device, template = self.device, self.template
        constants = template.constants.arrays()  # first, since this lets go of the params' earlier values
        if updates is not None:
            count = len(self.output_names)
            results = [allocate() for allocate in self._allocators[:count]]
            results += updates.arrays(self.updated, self._allocators[count:])
        elif outs:
            results = [*map(device.view, outs, self.result_types)]
        else:
            results = [allocate() for allocate in self._allocators]
        arrays = [*feeds, *constants, *results, *self._size_arrays, *template.blanks]
        for slot, base, tensor in self._views:
            arrays[slot] = device.view(arrays[base], tensor)
        wiring = self._wiring
        arena = self._arenas.take(device, self.layout.size) if wiring.addresses or self._places else None
        if arena is not None:
            arrays += arena.views(wiring, wiring.addresses)
            arrays += arena.views(self, self._places) if self._places else ()
        (runner or self._run)(arrays)
        if arena is not None:
            self._arenas.give_back(device, arena)
        return results

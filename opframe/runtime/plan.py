"""The one executor. A plan is a schedule at the sizes of a run: its launches, and the arrays that they use."""

from collections.abc import Callable, Sequence
from typing import Any

from opframe.graph.state import Param, sizes_array
from opframe.runtime.description import describe
from opframe.runtime.devices import Device, refuse_impossible
from opframe.runtime.memory import Arenas, Layout, lay_out, room_for, side_by_side
from opframe.runtime.schedule import Allocation, Lowered, Schedule, Sizes, View
from opframe.runtime.selection import Planned
from opframe.runtime.weights import Constants, WeightCache
from opframe.schema.size import substitute
from opframe.schema.tensor import ArrayType

_HEADROOM = 1.25  # an arena that had to grow once will have to again


class Template:
    """All of a plan that does not depend on its sizes.

    The arrays of a run are, in order: feeds, constants, results, those that hold sizes, views of all these, None,
    and the temporaries. A step names each of its arrays by its position there, its *slot*.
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
            *of_kind("feed"),
            *self.constants.allocations,
            *(view.allocation for view in results),
            *of_kind("sizes"),
        ]
        slots: dict[View | None, int] = {View(one, one.type): slot for slot, one in enumerate(lasting)}
        # Each distinct type is worked out once for a plan, and goes by its number here.
        self.types = list(dict.fromkeys([*(view.type for view in views), *(one.type for one in allocations)]))
        numbers = {tensor: number for number, tensor in enumerate(self.types)}
        self.result_types = [numbers[view.allocation.type] for view in results]
        others = [view for view in views if view.allocation.kind != "temporary" and view not in slots]
        self.views = [(slots[View(view.allocation, view.allocation.type)], numbers[view.type]) for view in others]
        temporaries = [view for view in views if view.allocation.kind == "temporary"]
        self.temporaries = [(view.allocation, numbers[view.type]) for view in temporaries]
        slots.update((view, slot) for slot, view in enumerate([*others, None, *temporaries], len(slots)))
        self.slots, self.slot_count = [[slots[view] for view in step.arrays] for step in steps], len(slots)
        self.result_slots = [slots[view] for view in results]
        # What each allocation in the arena needs is at this position among the types and then the workspaces.
        self._needs = {one: numbers[one.type] for one in of_kind("temporary")}
        self._needs |= {step.writes[-1]: len(self.types) + step.request for step in steps if step.request is not None}
        self._in_arena = set(self._needs.values())
        self._latest: tuple[list[int], Layout] | None = None

    def layout_for(self, needs: Sequence[int]) -> Layout:
        """Laying the arena out takes milliseconds, so the latest layout serves for as long as everything fits."""
        if (latest := self._latest) is None:
            rooms = list(needs)
        elif all(needs[k] <= latest[0][k] for k in self._in_arena):
            return latest[1]
        else:
            rooms = [room if need <= room else room_for(int(need * _HEADROOM)) for need, room in zip(needs, latest[0])]
        layout = lay_out(self.schedule.steps, {allocation: rooms[k] for allocation, k in self._needs.items()})
        self._latest = rooms, layout
        return layout


class Plan:
    """`is_current` tells whether the passes' rewrites are still the right ones for the params as they are now."""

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
        types = (
            [ArrayType(substitute(shape, sizes), dtype) for shape, dtype in template.types] if sizes else template.types
        )
        refuse_impossible(device.name, types)
        workspaces = [
            side_by_side([extra.type for extra in planned.extras if not extra.packing]) for planned in kernels
        ]
        self.layout = template.layout_for(
            [*(room_for(tensor.nbytes) for tensor in types), *(room for _, room in workspaces)]
        )
        offsets = self.layout.offsets
        # An empty tensor that no step writes has no offset.
        self._places = [(types[number], offsets.get(allocation, 0)) for allocation, number in template.temporaries]
        self.launches = []
        for step, slots in zip(self.schedule.steps, template.slots):
            if step.request is not None and (pieces := workspaces[step.request][0]):
                extras, first = (
                    kernels[step.request].extras,
                    template.slot_count + len(self._places) - len(template.temporaries),
                )
                count = len(slots) - len(extras) + len(pieces)
                packed, unpacked = iter(slots[count:]), iter(range(first, first + len(pieces)))
                slots = [*slots[:count], *(next(packed if extra.packing else unpacked) for extra in extras)]
                self._places += [(tensor, offsets[step.writes[-1]] + offset) for tensor, offset in pieces]
            self.launches.append((step.launch_at(sizes, kernels), slots))
        self._run = device.sequence(self.launches)
        self.result_types = [types[number] for number in template.result_types]
        self._allocators = [device.allocator(tensor) for tensor in self.result_types]
        self._views = [(slot, types[number]) for slot, number in template.views]
        self._size_arrays = [
            device.adopt(sizes_array(substitute(blob._held, sizes), blob.type, blob.name), "")
            for blob in template.size_constants
        ]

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

    def shortcut(self) -> Callable[[Sequence[Any]], Any] | None:
        """If the plan is one launch on its feeds and one result: a function of the feeds that gives that result."""
        count = len(self.feed_names)
        if (
            len(self.launches) != 1
            or self.template.result_slots != [count]
            or self.launches[0][1] != [*range(count + 1)]
        ):
            return None
        allocate, launch = self._allocators[0], self.launches[0][0]

        def run(feeds: Sequence[Any]) -> Any:
            launch(*feeds, result := allocate())
            return result

        return run

    def run(
        self, feeds: Sequence[Any], outs: Sequence[Any] = (), runner: Callable[[list[Any]], None] | None = None
    ) -> list[Any]:
        """The results, for device arrays in the order of `feed_names`.

        `outs` are contiguous arrays to put all the results in. `runner` stands in for running `launches` in turn.
        """
        device, template = self.device, self.template
        fresh = map(device.view, outs, self.result_types) if outs else [allocate() for allocate in self._allocators]
        arrays = [*feeds, *template.constants.arrays(), *fresh, *self._size_arrays]
        for slot, tensor in self._views:
            arrays.append(device.view(arrays[slot], tensor))
        arrays.append(None)
        arena = self._arenas.take(device, self.layout.size) if self._places else None
        if arena is not None:
            arrays += arena.views(self, self._places)
        (runner or self._run)(arrays)
        if arena is not None:
            self._arenas.give_back(device, arena)
        return [arrays[slot] for slot in template.result_slots]

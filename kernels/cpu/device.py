"""The CPU as a device: its arrays are NumPy's."""

import array
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opframe.runtime.call import Launch
from opframe.runtime.devices import WORTH_ALIGNING, Device, Order, Run
from opframe.runtime.progress import note_compilation
from opframe.schema.tensor import ArrayType

from .native import cache
from .native.threads import CHAIN, MOST_LINKED_ARRAYS, Program, run_table
from .parallel import run_in_chunks


class Cpu(Device):
    name = "cpu"

    def allocator(self, tensor: ArrayType) -> Callable[[], Any]:
        if tensor.nbytes < WORTH_ALIGNING:
            return functools.partial(np.empty, *tensor)
        return super().allocator(tensor)

    def parallel(self, task: Callable[..., object], count: int, arguments: tuple[object, ...]) -> None:
        run_in_chunks(task, count, arguments)

    def is_native(self, launch: Launch) -> bool:
        return type(launch) is Program

    def sequence(self, order: Order, natives: Sequence[bool]) -> Callable[[Sequence[Launch]], Run]:
        """Neighbouring built-in kernels join into one native chain, which runs without the interpreter."""
        parts: list[tuple[array.array[int] | None, int, Sequence[int]]] = []
        for is_linked, group in itertools.groupby(order, lambda x: natives[x[0]] and len(x[1]) <= MOST_LINKED_ARRAYS):
            if is_linked:
                links = [(number, len(slots), *slots) for number, slots in group]
                parts.append((array.array("q", itertools.chain([len(links)], *links)), 0, ()))
            else:
                parts += [(None, number, slots) for number, slots in group]

        def of_launches(launches: Sequence[Any]) -> Run:
            programs = array.array("q", [launch.address if native else 0 for launch, native in zip(launches, natives)])
            threads = max([launch.threads for launch, native in zip(launches, natives) if native], default=1)
            chains = [
                links and array.array("q", [CHAIN, threads, links.buffer_info()[0], programs.buffer_info()[0]])
                for links, _, _ in parts
            ]

            # The default keeps alive what the chains hold the address of.
            def run(arrays: list[Any], _: object = programs) -> None:
                held = tuple(arrays)
                for chain, (_, number, slots) in zip(chains, parts):
                    if chain:
                        run_table(chain.buffer_info()[0], threads, held)
                    else:
                        launches[number](*[arrays[slot] for slot in slots])

            return run

        return of_launches


DEVICE = Cpu()
cache.compile_listeners.append(note_compilation)

"""The CPU as a device. Its arrays are NumPy's, and it joins a plan's programs into chains that run natively."""

import array
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opframe.runtime.call import Launch
from opframe.runtime.devices import WORTH_ALIGNING, Device, Move, Order, Repeat, Run
from opframe.runtime.progress import note_compilation
from opframe.schema.tensor import Array, ArrayType

from .native import cache
from .native.threads import CHAIN, MOST_LINKED_ARRAYS, Program, finish_compiling, run_table
from .parallel import run_in_chunks

Words: TypeAlias = "array.array[int]"


def _links(order: Order) -> Words:
    """The links of a chain, in the form that native/threads.py describes."""
    return array.array("q", itertools.chain([len(order)], *((number, len(slots), *slots) for number, slots in order)))


class _Programs:
    """The programs among a plan's launches. A chain holds only addresses, so this and its links must outlive it."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches
        self._addresses = array.array("q", [one.address if type(one) is Program else 0 for one in launches])
        self.threads = max([one.threads for one in launches if type(one) is Program], default=1)

    def chain(self, links: Words, times: int = 1, moves: int = 0) -> Words:
        """The table of a chain. `moves` is an address, which is read only if the chain runs more than once."""
        tables = links.buffer_info()[0], self._addresses.buffer_info()[0]
        return array.array("q", [CHAIN, self.threads, *tables, times, moves])


class Cpu(Device):
    name = "cpu"

    def allocator(self, tensor: ArrayType) -> Callable[[], Array]:
        if tensor.nbytes < WORTH_ALIGNING:
            return functools.partial(np.empty, *tensor)
        return super().allocator(tensor)

    def parallel(self, task: Callable[..., object], count: int, arguments: tuple[object, ...]) -> None:
        run_in_chunks(task, count, arguments)

    def finish_compiling(self, spares: bool) -> None:
        finish_compiling(spares)

    def is_native(self, launch: Launch) -> bool:
        return type(launch) is Program

    def sequence(self, order: Order, natives: Sequence[bool]) -> Callable[[Sequence[Launch]], Run]:
        """Neighbouring built-in kernels join into one native chain, which runs without the interpreter."""
        parts: list[tuple[Words | None, int, Sequence[int]]] = []  # a chain's links, or a launch's number and slots
        for is_linked, group in itertools.groupby(order, lambda x: natives[x[0]] and len(x[1]) <= MOST_LINKED_ARRAYS):
            steps = list(group)
            parts += [(_links(steps), 0, ())] if is_linked else [(None, *step) for step in steps]

        def of_launches(launches: Sequence[Launch]) -> Run:
            programs = _Programs(launches)
            chains = [links and programs.chain(links) for links, _, _ in parts]

            def run(arrays: list[Array | None]) -> None:
                held = tuple(arrays)
                for chain, (_, number, slots) in zip(chains, parts):
                    if chain:
                        run_table(chain.buffer_info()[0], programs.threads, held, launches)
                    else:
                        launches[number](*[arrays[slot] for slot in slots])

            return run

        return of_launches

    def repetition(self, order: Order, launches: Sequence[Launch]) -> Repeat | None:
        if not all(map(self.is_native, launches)) or any(len(slots) > MOST_LINKED_ARRAYS for _, slots in order):
            return None
        links, programs = _links(order), _Programs(launches)

        def repeat(arrays: list[Array | None], times: int, moves: Sequence[Move]) -> None:
            listed = array.array("q", itertools.chain([len(moves)], *moves))
            chain = programs.chain(links, times, listed.buffer_info()[0])
            run_table(chain.buffer_info()[0], programs.threads, tuple(arrays), launches)

        return repeat


DEVICE = Cpu()
cache.compile_listeners.append(note_compilation)

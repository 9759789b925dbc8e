"""The CPU as a device: its arrays are NumPy's."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opframe.runtime.call import Launch
from opframe.runtime.devices import WORTH_ALIGNING, Device, in_turn
from opframe.runtime.progress import note_compilation
from opframe.schema.tensor import ArrayType

from .native import cache
from .native.threads import Program
from .parallel import run_in_chunks


class Cpu(Device):
    name = "cpu"

    def allocator(self, tensor: ArrayType) -> Callable[[], Any]:
        if tensor.nbytes < WORTH_ALIGNING:
            return functools.partial(np.empty, *tensor)
        return super().allocator(tensor)

    def parallel(self, task: Callable[..., object], count: int, arguments: tuple[object, ...]) -> None:
        run_in_chunks(task, count, arguments)

    def sequence(self, launches: Sequence[tuple[Launch, Sequence[int]]]) -> Callable[[list[Any]], None]:
        """Neighbouring built-in kernels join into one native table, which runs without the interpreter."""
        parts: list[tuple[Launch, Sequence[int] | None]] = []
        for native, group in itertools.groupby(launches, key=lambda launch: type(launch[0]) is Program):
            if native:
                programs: list[tuple[Any, Sequence[int]]] = list(group)
                steps = [(step, slots) for program, slots in programs for step in program.steps]
                threads = max(program.threads for program, _ in programs)
                parts.append((Program([step for step, _ in steps], threads, [slots for _, slots in steps]), None))
            else:
                parts += group
        return in_turn(parts)


DEVICE = Cpu()
cache.compile_listeners.append(note_compilation)

"""A line in the terminal or the notebook while a net's kernels are compiled, which happens once on each machine."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class _Line:
    """It is redrawn with a carriage return. Rich's spinner needs widgets in a notebook, and a thread across forks."""

    process: int = field(default_factory=os.getpid)
    length: int = 0

    def show(self, text: str) -> None:
        print(f"\r{text:{self.length}}\r", end="", file=sys.stderr, flush=True)
        self.length = len(text)


class _Building(threading.local):
    line: _Line | None = None


_building = _Building()


@contextlib.contextmanager
def showing_compilations() -> Iterator[None]:
    outer, _building.line = _building.line, (line := _Line())
    try:
        yield
    finally:
        _building.line = outer
        if line.length:
            line.show("")


def note_compilation(kernel: str) -> None:
    line = _building.line
    if line is None or line.process != os.getpid():  # forked children compile too, and stay silent
        return
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        line.show(f"Compiling a kernel for this machine: {kernel.strip('_')}"[: console.width - 1])

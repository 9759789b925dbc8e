"""A line on the terminal while a net's kernels are compiled, which happens once on each machine."""

import contextlib
import threading
from collections.abc import Iterator

_building = threading.local()


@contextlib.contextmanager
def showing_compilations() -> Iterator[None]:
    with contextlib.ExitStack() as _building.stack:
        _building.status, _building.count = None, 0
        try:
            yield
        finally:
            _building.stack = None


def note_compilation(kernel: str) -> None:
    if getattr(_building, "stack", None) is None:
        return
    if _building.status is None:
        from rich.console import Console

        console = Console(stderr=True)
        if not (console.is_terminal or console.is_jupyter):
            return
        _building.status = _building.stack.enter_context(console.status(""))
    _building.count += 1
    _building.status.update(f"Compiling kernel {_building.count} for this machine: {kernel.strip('_')}")

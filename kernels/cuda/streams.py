"""The stream that this thread's work goes on, and the events that order it against the streams of its arrays."""

import contextlib
import threading
from collections.abc import Hashable, Iterator

from opframe.errors import DeviceError

from . import compat
from .compat import Stream

_PER_THREAD = 2  # CUDA's per-thread default stream: this handle names another stream in each thread


class _Current(threading.local):
    handle = 0
    stream: Stream = 0
    joined: dict[int, Stream] | None = None  # other streams whose arrays the work uses, by handle


current = _Current()


def queue() -> Hashable:
    """Return a key that tells the current stream from every other."""
    return (_PER_THREAD, threading.get_ident()) if current.handle == _PER_THREAD else current.handle


def _handle(stream: object) -> int:
    if (handle := compat.handle_of(stream)) is None:
        raise DeviceError(f"a stream is Numba's, CuPy's or PyTorch's, or a raw handle, but {stream!r:.80} is not")
    return handle


@contextlib.contextmanager
def using(stream: object) -> Iterator[None]:
    """Make a stream current. `None` keeps the current one, so an op that a kernel calls stays on that kernel's."""
    before = current.handle, current.stream, current.joined
    if stream is not None and (handle := _handle(stream)) != current.handle:
        current.handle, current.stream = handle, compat.stream_at(handle, stream)
    joined = current.joined = {}
    try:
        yield
    finally:
        mine = current.stream
        current.handle, current.stream, current.joined = before
        # The owners of the arrays may overwrite or reuse them as soon as this returns, so their streams wait for ours.
        for other in joined.values():
            compat.order(mine, other)


def join(stream: object) -> None:
    """Order the current work after what `stream` has been given, and before what it is given later."""
    if stream is current.stream or (handle := _handle(stream)) == current.handle:
        return
    joined = {} if current.joined is None else current.joined
    if handle not in joined:
        joined[handle] = compat.stream_at(handle, stream)
        compat.order(joined[handle], current.stream)

"""The communicators that collective ops name. A process that is no part of an MPI job never starts MPI here."""

import atexit
import contextlib
import functools
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from opframe.errors import DeviceError, ShapeError, missing_extra
from opframe.schema.tensor import Array

if TYPE_CHECKING:
    from mpi4py.MPI import Request

T = TypeVar("T")

WORLD = "world"
_LAUNCHER_VARIABLES = ("PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE")
_MOST_ITEMS = 1 << 30  # the elements in one call, since MPI 3 counts in 32 bits
_GONE = "opframe-rank-{}-has-ended"  # a rank that exits publishes this in MPI's name service
_LOOKING_SECONDS = 1.0  # how often a waiting rank looks for such names
_FORWARDING_SECONDS = 0.2  # a launcher drops the output that it has not yet forwarded when the job aborts


class Ranks:
    """Collectives on contiguous host arrays, over an mpi4py communicator or, with none, this process alone."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        self._roll: Any = None  # a duplicate, which keeps roll calls apart from the program's own messages
        self._leaver = np.array(-1)

    def _call_roll(self, leaver: int) -> "Request":
        """Starts a roll call, which every rank joins before each collective and when it exits.

        A rank that exits gives its own number, and the others give -1. Afterwards `_leaver` holds the largest.
        """
        self._leaver[...] = leaver
        request: Request = self._roll.Iallreduce(start_mpi().IN_PLACE, self._leaver, start_mpi().MAX)
        return request

    def _meet(self) -> None:
        """Raises if a rank has ended, by `sys.exit` or for want of batches. A collective would wait for it for ever."""
        if self._roll is None:
            self._first_meeting()
        if self._leaver < 0:
            self._call_roll(-1).Wait()
        if self._leaver >= 0:
            raise DeviceError(
                f"rank {self.rank} is in a collective, but rank {self._leaver} has ended; all must run the same steps"
            )

    def _first_meeting(self) -> None:
        """Duplicates the communicator. Until then, a rank that ends can say so only by publishing a name.

        A message could reach the program's own receives, and a collective would wait for ranks that never use opframe.
        """
        roll, made = self.comm.Idup()
        mpi = start_mpi()
        members = mpi.Group.Translate_ranks(self.comm.group, range(self.size), mpi.COMM_WORLD.group)
        looked = time.monotonic()
        while not made.Test():
            time.sleep(0.001)
            if time.monotonic() - looked > _LOOKING_SECONDS:
                self._leaver[...] = next((rank for rank, member in enumerate(members) if _has_ended(member)), -1)
                looked = time.monotonic()
                if self._leaver >= 0:
                    break
        self._roll = roll

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        self._meet()
        return list(self.comm.allgather(value))

    def check_root(self, root: int) -> None:
        if root >= self.size:
            raise ShapeError(f"Broadcast needs root < {self.size}, the number of ranks, but root = {root}")

    def allreduce(self, X: Array, Y: Array) -> None:
        if self.size == 1:
            np.copyto(Y, X)
            return
        self._meet()
        for part, total in zip(_pieces(X), _pieces(Y)):
            self.comm.Allreduce(start_mpi().IN_PLACE if np.may_share_memory(part, total) else part, total)

    def broadcast(self, X: Array, Y: Array, root: int) -> None:
        self.check_root(root)
        if self.rank == root:
            np.copyto(Y, X)
        if self.size > 1:
            self._meet()
            for piece in _pieces(Y.reshape(-1).view(np.uint8)):
                self.comm.Bcast(piece, root)


def _has_ended(world_rank: int) -> bool:
    try:
        start_mpi().Lookup_name(_GONE.format(world_rank))
    except start_mpi().Exception:
        return False
    return True


def _pieces(array: Array) -> list[Array]:
    return [array.reshape(-1)[start : start + _MOST_ITEMS] for start in range(0, array.size, _MOST_ITEMS)]


_named: dict[str, Ranks] = {}


def in_job() -> bool:
    """Whether a launcher started this process, or its own code has started MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized():
        return not mpi.Is_finalized()
    return any(name in os.environ for name in _LAUNCHER_VARIABLES)


@functools.cache
def start_mpi() -> Any:
    """The module `mpi4py.MPI`. From now on, an uncaught exception ends every rank."""
    try:
        from mpi4py import MPI
    except ImportError:
        raise missing_extra("Running on several ranks", "mpi") from None
    except RuntimeError as error:
        raise DeviceError(f"mpi4py finds no MPI library; `pip install mpich` gives one ({error})") from None
    if not MPI.Is_initialized():
        raise DeviceError("MPI is not running, because mpi4py.rc.initialize is off; call MPI.Init() first")
    _named[WORLD] = world = Ranks(MPI.COMM_WORLD)
    if world.size > 1:
        sys.excepthook = functools.partial(_report_and_abort, world, sys.excepthook)
    return MPI


def _leave(process: int) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if os.getpid() == process and mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        with contextlib.suppress(mpi.Exception):  # not every launcher has a name service
            mpi.Publish_name(_GONE.format(mpi.COMM_WORLD.rank), "none")
        met = [ranks for ranks in _named.values() if ranks._roll is not None and ranks._leaver < 0]
        mpi.Request.Waitall([ranks._call_roll(ranks.rank) for ranks in met])


atexit.register(_leave, os.getpid())


def _report_and_abort(world: Ranks, report: Callable[..., object], *exception: object) -> None:
    """Ends the whole job. An orderly exit would wait in MPI_Finalize for ranks that are waiting for this one."""
    try:
        sys.stderr.write(f"Rank {world.rank} of {world.size} failed, which ends the job:\n")
        report(*exception)
        sys.stderr.flush()
        sys.stdout.flush()
        time.sleep(_FORWARDING_SECONDS)
    finally:
        world.comm.Abort(1)


def name_of(comm: Any) -> str:
    """A name for an mpi4py communicator. Only the world's means anything to another process."""
    start_mpi()
    for name, ranks in _named.items():
        if ranks.comm == comm:
            return name
    _named[name := secrets.token_hex(4)] = Ranks(comm)
    return name


def communicator(name: str) -> Ranks:
    if name not in _named:
        if not in_job():
            return Ranks()
        start_mpi()
    if name not in _named:
        raise DeviceError(
            f"there is no communicator {name!r} in this process; a net that was saved with one of its own "
            "needs data_parallel(net, comm) again"
        )
    return _named[name]

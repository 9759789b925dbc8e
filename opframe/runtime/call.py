"""What a planner is told about a call, and what it may ask for."""

import contextvars
import enum
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from opframe.loops.loop import BoundLoop, Formula
from opframe.schema.size import Dim, ceil_div
from opframe.schema.tensor import ArrayType, DType, c_strides
from opframe.schema.window import Window

# launch(*inputs, *outputs, *extras); an absent input or an unwanted output is None.
# Only the launch of an op that decides sizes returns something: those sizes.
Launch = Callable[..., Any]
Resize = Callable[[Mapping[str, int]], Launch | None]  # from the values of a net's symbolic sizes


def size_class(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. What is planned for it can serve all sizes that give it."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return size if size < 4 else ceil_div(size, unit) * unit


class Round(enum.Enum):
    """An op with symbolic sizes is planned again at each new shape, and should then never wait for the compiler."""

    ONLY = "its sizes are fixed"
    FIRST = "a planner also compiles what other sizes may need"
    LATER = "a planner keeps to the code that it has"


planning_round = contextvars.ContextVar("planning_round", default=Round.ONLY)


@dataclass(frozen=True)
class Epilogue:
    """Work fused into an op's one output: `rule(clip(result + addend, low, high))`. NaN stays NaN."""

    addend: int | None = None  # where an array of the output's shape is among the launch's arrays
    low: float = -math.inf
    high: float = math.inf
    rule: Formula | None = None  # of one operand; only built-in planners are given one


@dataclass(frozen=True)
class Placement:
    """The launch gets a wider array for its output, with rows of `row_stride` elements, and fills from `offset`."""

    offset: int
    row_stride: int


@dataclass(frozen=True)
class Access:
    """An op beside a kernel that has become the kernel's way of reading an input, or of writing its output."""

    axes: tuple[int, ...] | None = None  # the kernel sees the array transposed so
    columns: range | None = None  # it sees these places of the last axis
    widened_to: DType | None = None  # it sees each element cast so
    shuffled: int = 1  # it sees the last axis after a ChannelShuffle of this many groups

    def view(self, shape: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], int]:
        """The sizes, strides and offset that the kernel sees of an array of this shape."""
        strides = c_strides(shape)
        if self.axes is not None:
            return tuple(shape[axis] for axis in self.axes), tuple(strides[axis] for axis in self.axes), 0
        if self.columns is not None:
            return (*shape[:-1], len(self.columns)), strides, self.columns.start
        return tuple(shape), strides, 0


@dataclass(frozen=True)
class Packing:
    """An array that `launch(*sources, packed)` makes from some of the inputs."""

    sources: tuple[int, ...]
    launch: Launch
    layout: Hashable
    replaces_sources: bool = False  # then the launch gets None for them, and a folded one need not be kept


@dataclass(frozen=True)
class Extra:
    type: ArrayType
    packing: Packing | None = None


@dataclass
class Call:
    """One op at concrete types. `inputs` and `outputs` hold `None` where an array is absent or unwanted."""

    op: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attrs: Mapping[str, Any]
    device: str
    threads: int
    # Of a window op: its geometry, with `auto_pad` resolved.
    window: Window = None  # type: ignore[assignment]
    # Each input's strides in elements. They are C order unless the planner registered with `strides=True`.
    strides: Sequence[tuple[int, ...]] = ()
    # Whether each input keeps its value from run to run, so that packing it costs nothing.
    constant: Sequence[bool] = ()
    # Only for a planner that registered with `epilogue=True`.
    epilogue: Epilogue = Epilogue()

    # The rest is for built-in planners, and may change.
    # For the planners of every op that has a rule.
    _loop: BoundLoop = None  # type: ignore[assignment]
    _loop_sizes: Mapping[str, Dim] | None = None  # as they are in the net, if some are symbolic there
    _is_users_rule: bool = False  # an indexed one, or its gradient
    # For a planner that can serve a class of sizes: the call as it is in the net, if that has symbolic sizes.
    _symbolic: Any = None
    _sizes: Mapping[str, int] = field(default_factory=dict)
    _resize: Resize | None = None
    # For a planner marked `takes_placement`.
    _placement: Placement | None = None
    _already_placed: Sequence[bool] = ()
    # For a planner marked `takes_accesses`: one for each input and then the output, whose types are as they are stored.
    _accesses: Sequence[Access] = ()
    # Whether each input is also read, in the same role, by other ops of the plan, as a weight of an unrolled RNN is.
    _reused: Sequence[bool] = ()
    _extras: list[Extra] = field(default_factory=list)

    @property
    def _output_rows(self) -> Placement:
        """Where the rows of the first output, along its last axis, lie in the array that the launch gets."""
        return self._placement or Placement(0, self.outputs[0].shape[-1])

    def _access(self, slot: int) -> Access:
        return self._accesses[slot] if self._accesses else Access()

    def _serving_class(self, resize: Resize) -> Launch:
        """The launch for this call. `resize` will be asked first for other sizes of its class, with the same extras."""
        self._resize, launch = resize, resize(self._sizes)
        assert launch is not None
        return launch

    def _is_worth_packing(self, slot: int) -> bool:
        """Whether the launch's array at `slot` is an input whose `packed` form would serve more than this launch."""
        return any(slot < len(flags) and flags[slot] for flags in (self.constant, self._reused))

    def workspace(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> int:
        """Ask for uninitialised memory, aligned to 64 bytes. Gives its position among the launch's arrays."""
        return self._append(shape, dtype, None)

    def packed(
        self,
        sources: Sequence[int],
        shape: int | Sequence[int],
        dtype: npt.DTypeLike,
        pack: Launch,
        layout: Hashable = None,
    ) -> int:
        """Ask for an array that `pack(*those inputs, array)` fills, once for each value of the inputs.

        Gives its position among the launch's arrays. `layout` is whatever else, besides shape and
        dtype, decides its contents: plans for other input sizes share the array when that is equal.
        """
        return self._append(shape, dtype, Packing(tuple(sources), pack, layout))

    def _packed_in_place_of(self, slot: int, size: int, dtype: npt.DTypeLike, pack: Launch, layout: Hashable) -> int:
        """As `packed`, for an input that the launch never reads itself. Asking again gives the same array."""
        for index, extra in enumerate(self._extras):
            if extra.packing and (extra.packing.sources, extra.packing.layout) == ((slot,), layout):
                return self._position(index)
        return self._append(size, dtype, Packing((slot,), pack, layout, replaces_sources=True))

    def _append(self, shape: int | Sequence[int], dtype: npt.DTypeLike, packing: Packing | None) -> int:
        sizes = tuple(map(int, shape)) if isinstance(shape, Sequence) else (int(shape),)
        self._extras.append(Extra(ArrayType(sizes, np.dtype(dtype)), packing))
        return self._position(len(self._extras) - 1)

    def _position(self, extra: int) -> int:
        return len(self.inputs) + len(self.outputs) + (self.epilogue.addend is not None) + extra

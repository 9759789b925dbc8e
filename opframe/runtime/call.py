"""What a planner is told about a call, and what it may ask for."""

import contextvars
import enum
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from opframe.loops.loop import BoundLoop, Formula
from opframe.schema.attributes import Attrs
from opframe.schema.size import Dim, ceil_div
from opframe.schema.tensor import ArrayType, DType, c_strides
from opframe.schema.window import Window


class DeviceArray(Protocol):
    """An array on any device: NumPy's on the CPU, and the device's own kind elsewhere. Strides are in bytes."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def strides(self) -> tuple[int, ...]: ...


# A launch runs a planned kernel, as `launch(*inputs, *outputs, *extras)`. An absent input or an unwanted output is
# None. It returns nothing, unless its op decides sizes from data, and then it returns those sizes.
Launch = Callable[..., Any]
# Given new values of a net's symbolic sizes, this gives the launch for them, or None if the planner must run again.
Resize = Callable[[Mapping[str, int]], Launch | None]


def size_class(size: int) -> int:
    """Rounds up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. Sizes that round alike can share their planning."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return size if size < 4 else ceil_div(size, unit) * unit


class Round(enum.Enum):
    """Which planning of an op this is. With symbolic sizes it is planned at each shape, but compiles only once."""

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
    rule: Formula | None = None  # a function of one operand; only built-in planners are given one


@dataclass(frozen=True)
class Placement:
    """Where an op writes its output within the result of a Concat along the last axis.

    The launch is given that wider array. Its rows are `row_stride` elements apart, and the op's part starts at
    `offset`.
    """

    offset: int
    row_stride: int


@dataclass(frozen=True)
class Access:
    """A Transpose, Slice, Cast or ChannelShuffle that a kernel does as it reads an input or writes its output.

    For `MatMul(Transpose(a), b)`, the kernel is given `a` itself with `Access(axes=(1, 0))`, and swaps its strides.
    """

    axes: tuple[int, ...] | None = None  # the kernel sees the array transposed by these axes
    columns: range | None = None  # it sees only this range of the last axis
    widened_to: DType | None = None  # it sees each element cast to this dtype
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
    """A copy of some inputs in the layout that a kernel wants. `launch(*sources, packed)` makes it."""

    sources: tuple[int, ...]
    launch: Launch
    layout: Hashable
    replaces_sources: bool = False  # if so, the kernel gets None for the sources, and they can be freed


@dataclass(frozen=True)
class Extra:
    """An array that a planner asked for: a packed copy of inputs, or else a workspace."""

    type: ArrayType
    packing: Packing | None = None


@dataclass
class Call:
    """One op at concrete types. `inputs` and `outputs` hold `None` where an array is absent or unwanted."""

    op: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attrs: Attrs
    device: str
    threads: int
    # A window op, such as Conv or MaxPool, has its geometry here, with `auto_pad` resolved.
    window: Window = None  # type: ignore[assignment]
    # Each input's strides in elements. They are C order unless the planner registered with `strides=True`.
    strides: Sequence[tuple[int, ...]] = ()
    # Whether each input keeps its value from run to run, so that packing it costs nothing.
    constant: Sequence[bool] = ()
    # Only a planner that registered with `epilogue=True` is given one that does anything.
    epilogue: Epilogue = Epilogue()

    # The rest is for built-in planners, and may change.
    # The planner that compiles rules gets the op's loop, and the loop's sizes as the net has them if any are symbolic.
    _loop: BoundLoop = None  # type: ignore[assignment]
    _loop_sizes: Mapping[str, Dim] | None = None
    _is_users_rule: bool = False  # true for a plugin's indexed rule and for its gradients
    # A planner that serves a whole class of sizes reads the call with its symbolic sizes, and their present values.
    _symbolic: Any = None
    _sizes: Mapping[str, int] = field(default_factory=dict)
    _resize: Resize | None = None
    # A planner marked `takes_placement` writes into a Concat's result. Concat's own is told which parts are there.
    _placement: Placement | None = None
    _already_placed: Sequence[bool] = ()
    # A planner marked `takes_accesses` gets one for each input and then the output. The types above are as stored.
    _accesses: Sequence[Access] = ()
    # Whether other ops of the plan read each input in the same role, as the steps of an unrolled RNN read its weights.
    _reused: Sequence[bool] = ()
    _extras: list[Extra] = field(default_factory=list)

    @property
    def _output_rows(self) -> Placement:
        """Where the rows of the first output, along its last axis, lie in the array that the launch gets."""
        return self._placement or Placement(0, self.outputs[0].shape[-1])

    def _access(self, slot: int) -> Access:
        return self._accesses[slot] if self._accesses else Access()

    def _serving_class(self, resize: Resize) -> Launch:
        """Gives this call's launch from `resize`, which then serves other sizes of its class with the same extras."""
        self._resize, launch = resize, resize(self._sizes)
        assert launch is not None
        return launch

    def _is_worth_packing(self, slot: int) -> bool:
        """Whether a packed copy of the input at `slot` would be used more than once, in later runs or by other ops."""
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

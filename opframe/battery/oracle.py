"""Whether results are right, within what rounding can explain."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from ml_dtypes import finfo

from opframe.schema import tensor
from opframe.schema.tensor import Array, DType

# An element may be off by this share of its own size plus the output's typical size. The keys are the bits of a
# float's fraction. The figures allow Winograd in float32, which is 1e-5 off, and catch float32 arithmetic in a float64
# kernel, which is 1e-8 off.
RELATIVE = {7: 1.6e-2, 10: 4e-3, 23: 1e-4, 52: 1e-11}
_SHAKE = {7: 1, 10: 2, 23: 32, 52: 256}  # units in the last place by which inputs move, to see how far results follow
_SHAKES = 8
_LARGEST_ORDINARY = 50.0

Arrays = Sequence[Any]


def precision(array: Array) -> int:
    return int(finfo(array.dtype).nmant)


def is_float(value: Array | tensor.TensorType | None) -> bool:
    return value is not None and tensor.is_float(value.dtype)


def is_inexact_array(array: Array | None) -> bool:
    return array is not None and tensor.is_inexact(array.dtype)


def _magnitudes(array: Array) -> Array:
    sizes = np.abs(array).astype(np.float64)
    return np.where(np.isfinite(sizes), sizes, 0)


class Oracle:
    """`function(inputs)` gives the right outputs.

    An element that is further off than `RELATIVE` is still right if the function itself moves that far when its
    inputs are shaken by rounding errors. That excuses cancellation, and jumps such as that of a nearest pixel.
    With `exact_inputs`, no jump is excused. The tolerance grows with the largest input, but only up to `largest`.
    The inputs are shaken by at least `last_places` units in their last place.
    """

    def __init__(
        self,
        function: Callable[[Arrays], Arrays],
        inputs: Arrays,
        exact_inputs: bool = False,
        largest: float = _LARGEST_ORDINARY,
        last_places: int = 0,
    ) -> None:
        self._shake = {bits: max(usual, last_places) for bits, usual in _SHAKE.items()}
        self.function, self.inputs, self.exact_inputs = function, inputs, exact_inputs
        self.expected = function(inputs)
        sizes = [float(_magnitudes(x).max(initial=0)) for x in inputs if is_inexact_array(x)]
        self.input_size = min(max(sizes, default=0), largest)

    @cached_property
    def _spreads(self) -> list[Any]:
        return self._spreads_by(self._shake)

    def _spreads_by(self, last_places: Mapping[int, int]) -> list[Any]:
        rng = np.random.default_rng(0)

        def shaken(x: Array, turn: int) -> Array:
            if not is_inexact_array(x):
                return x
            way = (1, -1)[turn] if turn < 2 else rng.uniform(-1, 1, x.shape)
            reach = np.maximum(_magnitudes(x), 0 if self.exact_inputs else min(self.input_size, 1) / 2)
            return np.asarray(x + way * reach * last_places[precision(x)] * 2.0 ** -precision(x), x.dtype)

        spreads: list[Any] = [0.0] * len(self.expected)
        for turn in range(_SHAKES):
            try:
                results = self.function([shaken(x, turn) for x in self.inputs])
            except Exception:  # the shaken values have left the function's domain
                continue
            for position, (result, expected) in enumerate(zip(results, self.expected)):
                if expected is not None and result.shape == expected.shape:  # the data may decide a size
                    spreads[position] = np.fmax(spreads[position], _errors(result, expected))
        return spreads

    def _tolerance(self, expected: Array) -> Array | float:
        if not is_inexact_array(expected):
            return 0.0
        bits = min(precision(x) for x in (expected, *self.inputs) if is_inexact_array(x))
        sizes = _magnitudes(expected)
        # A few huge elements must not excuse the rest.
        typical = min(float(np.sqrt(np.mean(sizes**2))), 8 * float(np.median(sizes[sizes > 0])) if sizes.any() else 0)
        # Terms as large as the inputs may cancel whatever their values, which no shaking shows.
        rounding = _SHAKE[bits] * 2.0**-bits
        floor = rounding * self.input_size + float(finfo(expected.dtype).tiny)
        return RELATIVE[bits] * (sizes + typical) + floor

    def difference(self, position: int, actual: Array, other: Array | None = None) -> str | None:
        """Where an output is wrong, in words. It is held against `other`, if given, and not the right one."""
        expected = self.expected[position] if other is None else other
        if expected is None:
            return None
        if actual.shape != expected.shape:
            return f"has the shape {actual.shape}, not {expected.shape}"
        if np.array_equal(actual, expected):
            return None
        with np.errstate(all="ignore"):
            errors, tolerance = _errors(actual, expected), self._tolerance(expected)
            wrong = errors > tolerance
            if wrong.any() and any(map(is_inexact_array, self.inputs)):
                spread = np.nan_to_num(4 * self._spreads[position], posinf=0)
                if self.exact_inputs:
                    spread = np.minimum(spread, 100 * tolerance)
                wrong = errors > tolerance + spread
        if not wrong.any():
            return None
        index = np.unravel_index(np.argmax(np.where(wrong, errors, 0)), wrong.shape)
        return (
            f"is {actual[index]!s} at {list(map(int, index))}, not {expected[index]!s}; "
            f"{int(wrong.sum())} of {wrong.size} elements differ"
        )


class Float64Oracle(Oracle):
    """For float32 results of a computation whose float64 form, `exact`, is known to be right.

    The rounding noise of `exact`, scaled up to float32, is excused too. Shaking the inputs would not show it: the
    gradient of a normalisation over two elements hardly depends on them, and yet it amplifies rounding errors.
    """

    def __init__(
        self, exact: Callable[[Arrays], Arrays], inputs: Arrays, dtypes: Sequence[DType], last_places: int = 0
    ) -> None:
        super().__init__(
            lambda given: [y.astype(dtype) for y, dtype in zip(exact(widened(given)), dtypes)],
            inputs,
            last_places=last_places,
        )
        self._exact = exact

    @cached_property
    def _spreads(self) -> list[Any]:
        noises = Oracle(self._exact, widened(self.inputs))._spreads_by(dict.fromkeys(_SHAKE, 2))
        coarser = float(np.finfo(np.float32).eps / np.finfo(np.float64).eps)
        return [np.fmax(spread, coarser * noise) for spread, noise in zip(self._spreads_by(self._shake), noises)]


def widened(arrays: Arrays) -> list[Any]:
    return [x.astype(np.float64) if is_float(x) else x for x in arrays]


def _errors(actual: Array, expected: Array) -> Array:
    """The absolute errors. One is infinite where only one side is NaN, and at least 1 between unequal integers."""
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    errors = np.nan_to_num(np.abs(actual.astype(wide) - expected.astype(wide)), nan=np.inf, posinf=np.inf)
    return np.where(same, 0, errors if is_inexact_array(expected) else np.maximum(errors, 1))

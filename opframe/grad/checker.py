"""`of.gradcheck`: a function's derived gradients against finite differences, in float64.

A *kink* is a point where the function has no derivative, such as Relu at 0 or Max at a tie. Differences mean nothing
there, so the check is made again at a point nearby.
"""

import itertools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from opframe.compiler.compiled import Compiled
from opframe.errors import GradientError
from opframe.grad.backward import grad
from opframe.grad.differences import MOST_SINGLY, Differences, scale_of
from opframe.graph.net import Net
from opframe.graph.nodes import Blob, Op
from opframe.graph.rewriting import needed_ops
from opframe.graph.state import host_array
from opframe.schema.declaration import as_tuple
from opframe.schema.tensor import Array, is_float

MOST_KINKS_SOUGHT = 6  # in a large input, where finding each takes a search
NUDGE = 1e-3  # how far the inputs move to get away from a kink, as a share of their scale


@dataclass(frozen=True)
class GradientReport:
    """The result of a check that passed. Each of the `kinks` is an input's position and an index into that input."""

    elements: int
    kinks: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def __str__(self) -> str:
        kinks = f"; stepped around {len(self.kinks)} kinks or ties" if self.kinks else ""
        return f"the gradients of {self.elements} elements match finite differences{kinks}"


class WrongGradient(GradientError):
    def __init__(self, position: int, finding: str) -> None:
        super().__init__(finding)
        self.position, self.finding = position, finding


def gradcheck(function: Callable[..., object], *inputs: object, seed: int = 0, device: str = "cpu") -> GradientReport:
    """Check the gradient of `function(*blobs)` for every float input, or raise `GradientError`.

    The upstream gradient is random, so every element of every output counts. Float32 values are widened.
    """
    if not callable(function):
        raise GradientError(f"gradcheck needs a function of blobs, but is given {function!r:.80}")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise GradientError(f"gradcheck's seed is that of its random numbers, an integer from 0, but is {seed!r:.80}")
    arrays = [None if x is None else host_array(x, f"input {i} of gradcheck") for i, x in enumerate(inputs)]
    arrays = [x.astype(np.float64) if x is not None and is_float(x.dtype) else x for x in arrays]
    check = _GradientCheck(function, arrays, seed, device)
    try:
        return check.run()
    except WrongGradient as wrong:
        raise GradientError(check.blame(wrong)) from None


def compare_gradients(
    function: Callable[..., object],
    arrays: Sequence[Array | None],
    positions: Sequence[int],
    seed: int,
    most_singly: int,
) -> None:
    """Do what `gradcheck` does for the float64 inputs at `positions`, but raise `WrongGradient` and blame no op."""
    _GradientCheck(function, arrays, seed, "cpu", positions, most_singly).run()


class _GradientCheck:
    def __init__(
        self,
        function: Callable[..., object],
        arrays: Sequence[Array | None],
        seed: int,
        device: str,
        positions: Sequence[int] | None = None,
        most_singly: int = MOST_SINGLY,
    ) -> None:
        self.seed, self.device, self.most_singly = seed, device, most_singly
        self.rng = np.random.default_rng([seed, 0x6F70])  # never the stream that made the caller's data
        self.net = net = Net("gradcheck")
        net._widens = True
        self.blobs = [None if x is None else net.input(f"input {i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
        self.feeds = {f"input {i}": x for i, x in enumerate(arrays) if x is not None}
        self.floats = {i: blob for i, blob in enumerate(self.blobs) if blob is not None and is_float(blob.dtype)}
        self.floats = {i: blob for i, blob in self.floats.items() if positions is None or i in positions}
        listed = as_tuple(function(*self.blobs))
        self.outputs = [blob for blob in listed if isinstance(blob, Blob) and is_float(blob.dtype)]
        if not self.outputs or not self.floats:
            raise GradientError("gradcheck needs a float input, and a function that gives float blobs")
        net._updates.clear()  # every run must see the same params and random keys
        self.ops = needed_ops(net._ops, self.outputs)
        if not all(isinstance(size, int) for blob in self.outputs for size in blob.shape):
            self.compiled = Compiled(net, device, optimize=False, check_finite=False)
            self.outputs = [*map(_held_to_size, self.outputs, self._fetch(self.outputs, self.feeds))]
        self.upstream = [*map(self._weights, self.outputs)]
        self.gradients = dict(zip(self.floats, grad(self.outputs, list(self.floats.values()), seed=self.upstream)))
        self.compiled = Compiled(net, device, optimize=False, check_finite=False)

    def _weights(self, blob: Blob) -> Array:
        """Draw an output's upstream gradient. No element is near 0, so that every one counts."""
        shape = cast(tuple[int, ...], blob.shape)
        return np.asarray(self.rng.uniform(0.5, 1.5, shape) * self.rng.choice([-1, 1], shape)).astype(blob.dtype)

    def _fetch(self, blobs: Sequence[Blob], feeds: dict[str, Array]) -> list[Array]:
        values = self.compiled(feeds, fetch=blobs)
        return [self.compiled._device.to_host(values[blob.name]) for blob in blobs]

    def _differences(self, position: int, feeds: dict[str, Array]) -> Differences:
        blob = self.floats[position]

        def weighted(flat: Array) -> Array:
            values = self._fetch(self.outputs, feeds | {blob.name: flat.reshape(feeds[blob.name].shape)})
            return np.concatenate([(value * weights).ravel() for value, weights in zip(values, self.upstream)])

        (analytic,) = self._fetch([self.gradients[position]], feeds)
        for what, values in [("its gradient", analytic), *(("an output", y) for y in self._fetch(self.outputs, feeds))]:
            if not np.isfinite(values).all():
                index = _index(int(np.argmin(np.isfinite(values))), values.shape)
                raise WrongGradient(position, f"{what} is {values[index]} at index {index}")
        return Differences(weighted, feeds[blob.name], analytic, self.most_singly)

    def run(self) -> GradientReport:
        kinks = []
        with np.errstate(all="ignore"):
            for position, blob in self.floats.items():
                kinks += [
                    (position, _index(index, self.feeds[blob.name].shape)) for index in self._check_input(position)
                ]
        return GradientReport(sum(self.feeds[blob.name].size for blob in self.floats.values()), tuple(kinks))

    def _check_input(self, position: int) -> list[int]:
        """Raise `WrongGradient` if this input's gradient is wrong, and else give the flat indices of its kinks."""
        point = self.feeds[self.floats[position].name]
        shape, size = point.shape, point.size
        most = size if size <= self.most_singly else MOST_KINKS_SOUGHT
        nearby: Differences | None = None
        kinks = []
        for mismatch in itertools.islice(self._differences(position, self.feeds).mismatches(self.rng), most):
            if not np.isfinite(mismatch.probe.numeric):
                raise WrongGradient(position, mismatch.describe(shape))
            nearby = nearby or self._differences(position, self._nudged())
            # Two kinks can hide each other, as in Relu(x) - Relu(-x); a wrong gradient is wrong nearby too.
            if mismatch.is_smooth and nearby.at(mismatch.element):
                raise WrongGradient(position, mismatch.describe(shape))
            kinks.append(mismatch.element)
        # A wrong gradient must not hide behind kinks, so all is checked again where there are none.
        for count, mismatch in enumerate(nearby.mismatches(self.rng) if nearby else (), 1):
            if mismatch.is_smooth:
                raise WrongGradient(position, mismatch.describe(shape) + ", at a point just off the given one's kinks")
            if count > min(size // 4, 4 * MOST_KINKS_SOUGHT):
                raise WrongGradient(
                    position, mismatch.describe(shape) + "; they are noisy, as when float32 is used for float64"
                )
        return kinks

    def _nudged(self) -> dict[str, Array]:
        feeds = dict(self.feeds)
        for blob in self.floats.values():
            x = feeds[blob.name]
            feeds[blob.name] = np.asarray(x + NUDGE * scale_of(x) * self.rng.uniform(0.1, 1, x.shape))
        return feeds

    def blame(self, wrong: WrongGradient) -> str:
        """Check each op alone, at the values that it saw, to name the one at fault."""
        for op in reversed(self.ops):
            if found := self._check_alone(op):
                name = op._schema.input_at(found.position).name
                return f"{op.type}, input {name}: {found.finding}\n  added at {op.origin}"
        types = ", ".join(dict.fromkeys(op.type for op in self.ops))
        return f"the function ({types}), input {wrong.position}: {wrong.finding}"

    def _check_alone(self, op: Op) -> WrongGradient | None:
        present = [blob for blob in op.inputs if blob is not None]
        values = dict(zip(present, self._fetch(present, self.feeds)))
        if any(is_float(value.dtype) and not np.isfinite(value).all() for value in values.values()):
            return None  # an earlier op made it

        def alone(*blobs: Blob | None) -> object:
            return next(blob for blob in blobs if blob is not None).net._add(op._key, blobs, **op.attrs)

        try:
            _GradientCheck(alone, [values.get(blob) for blob in op.inputs], self.seed, self.device).run()
        except WrongGradient as wrong:
            return wrong
        except GradientError:
            pass  # it has no float input or output, or lacks a gradient that the whole did not need
        return None


def _held_to_size(blob: Blob, value: Array) -> Blob:
    """Pad or crop an output whose size depends on data to this value's shape, so that differences can be taken."""
    ends = [wanted - size for wanted, size in zip(value.shape, blob.shape)]
    return blob.net._add("Pad", [blob], pads=[0] * blob.ndim + ends) if blob.ndim else blob


def _index(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, shape)))

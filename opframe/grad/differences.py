"""Comparing one input's gradient with central differences, and telling a wrong one from a kink."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opframe.schema.tensor import Array

MOST_SINGLY = 256  # the most elements that are moved one by one; a larger input moves along random directions
DIRECTIONS = 3
RELATIVE = 2e-6  # the relative tolerance
# Steps, as shares of the input's scale. The others are tried only where the first disagrees.
STEPS = (1e-6, 3e-8, 1e-4, 1e-9)
_CANCELLED = 1e-10  # bounds the error in a slope that comes from rounding numbers near 1, at the longest step
_EPSILON = float(np.finfo(np.float64).eps)


class Probe(NamedTuple):
    """The slope along one direction, by differences and by the derived gradient."""

    numeric: float
    analytic: float
    tolerance: float
    gap: float  # between the slopes on the two sides

    @property
    def error(self) -> float:
        return abs(self.numeric - self.analytic)

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


class Mismatch(NamedTuple):
    """An element at which the two slopes disagree, whatever the step."""

    element: int  # a flat index
    probe: Probe
    is_smooth: bool  # if not, the differences are no evidence against the gradient

    def describe(self, shape: tuple[int, ...]) -> str:
        index = tuple(map(int, np.unravel_index(self.element, shape)))
        return (
            f"at index {index} the gradient is {self.probe.analytic:.9g}, "
            f"but finite differences give {self.probe.numeric:.9g}"
        )


class Differences:
    """Compares the gradient `analytic` with differences of a function round `point`.

    `weighted(x)` gives the function's outputs for a flat `x`, each times its upstream gradient, in one flat array.
    `analytic` should be the gradient of that array's sum.
    """

    def __init__(
        self,
        weighted: Callable[[Array], Array],
        point: Array,
        analytic: Array,
        most_singly: int = MOST_SINGLY,
        relative: float = RELATIVE,
    ) -> None:
        self.most_singly, self.relative = most_singly, relative
        self.weighted, self.point, self.analytic = weighted, point.ravel(), analytic.ravel()
        self.centre = weighted(self.point)
        self.scale = scale_of(self.point)
        self.floor = relative / 200 * float(np.abs(self.analytic * self.scale).max(initial=0))
        # A saturated function, such as 1 - tanh², is tiny but rounds as its terms of size 1 do.
        self.floor += _CANCELLED * min(float(self.scale.max(initial=0)), 1)

    def _probe(self, indices: Array, direction: Array, step: float) -> Probe:
        shift = step * direction * self.scale[indices]
        above, below = self.point.copy(), self.point.copy()
        above[indices] += shift
        below[indices] -= shift
        # Subtracting before summing keeps the rounding of unmoved outputs out of the slope.
        rise, fall = self.weighted(above) - self.centre, self.centre - self.weighted(below)
        terms = self.analytic[indices] * (above[indices] - below[indices]) / (2 * step)
        numeric = float((rise + fall).sum()) / (2 * step)
        moved = self.centre[(rise != 0) | (fall != 0)] if (rise != 0).any() else self.centre
        typical = np.sqrt(np.mean(self.centre**2)) if self.centre.size else 0
        rounding = 32 * _EPSILON * (float(np.linalg.norm(moved)) + float(typical) * np.sqrt(moved.size)) / step
        tolerance = self.relative * float(np.linalg.norm(terms)) + self.floor + rounding
        return Probe(numeric, float(terms.sum()), tolerance, abs(float((rise - fall).sum())) / step)

    def _disagreement(self, indices: Array, direction: Array) -> list[Probe]:
        """Probe at each step, and give all the probes if none agrees, or else an empty list."""
        probes = []
        for step in STEPS:
            probes.append(self._probe(indices, direction, step))
            # The smallest step is so noisy that it may only settle what the others could not measure.
            if probes[-1].agrees and (step != STEPS[-1] or not np.isfinite(probes[1].numeric)):
                return []
        return probes

    def at(self, index: int) -> Mismatch | None:
        """Check one element. It is at a kink if the error is no more than the slopes differ among themselves."""
        if not (probes := self._disagreement(np.array([index]), np.ones(1))):
            return None
        first, finer = probes[:2]
        unsure = max(min(first.gap, finer.gap), abs(first.numeric - finer.numeric))
        scale = float(self.scale[index])
        probe = first._replace(numeric=first.numeric / scale, analytic=float(self.analytic[index]))
        return Mismatch(index, probe, not first.error <= 4 * unsure)

    def mismatches(self, rng: np.random.Generator) -> Iterator[Mismatch]:
        """Find the elements that disagree, one at a time."""
        size = self.point.size
        if size <= self.most_singly:
            yield from filter(None, map(self.at, range(size)))
            return
        found: set[int] = set()
        for _ in range(DIRECTIONS):
            # No component is near 0, so that every element counts.
            direction = rng.uniform(0.5, 1.5, size) * rng.choice([-1, 1], size)
            suspects = [np.setdiff1d(np.arange(size), list(found))]
            while suspects:  # halve a direction that disagrees, down to the elements at fault
                indices = suspects.pop()
                if indices.size == 1 and (mismatch := self.at(int(indices[0]))):
                    found.add(mismatch.element)
                    yield mismatch
                elif indices.size > 1 and self._disagreement(indices, direction[indices]):
                    suspects += np.array_split(indices, 2)[::-1]


def scale_of(values: Array) -> Array:
    """The size against which each element's step is measured."""
    finite = np.where(np.isfinite(values), np.abs(values), 0)
    typical = float(np.median(finite[finite > 0])) if finite.any() else 1.0
    scale: Array = np.maximum(finite, typical)
    return scale

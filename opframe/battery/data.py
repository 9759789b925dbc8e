"""The values of a case's inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opframe.battery.case import Case
from opframe.battery.generation import own_call
from opframe.battery.loops import place_limits, refusal
from opframe.runtime.selection import array_type
from opframe.schema.declaration import Operand, OpSchema
from opframe.schema.inference import Typed
from opframe.schema.tensor import Array, DType, is_inexact

# For a reference that is not finite on ordinary values, such as a logarithm's, these ranges are tried in turn.
RANGES = {"positive": (0.3, 2.5), "fraction": (0.1, 0.9), "above one": (1.1, 3.0)}
_SCALES = {"wide": 6.0, "narrow": 0.1}
KINDS = ("normal", "negative", "ties", "special", *_SCALES, *RANGES)
_SPECIAL = (np.nan, np.inf, -np.inf, -np.inf, -0.0, 100.0, -100.0)
_WILD = (1e30, -1e30)  # for an input with a domain, such as coordinates


def _own_arrays(schema: OpSchema, case: Case) -> dict[int, Array | np.generic]:
    """By position, the inputs whose values the op's `of.cases` function gives."""
    given = own_call(schema, case.seed)[0] if schema.rules.cases else []
    return {position: x for position, x in enumerate(given) if isinstance(x, np.ndarray | np.generic)}


def inputs_of(schema: OpSchema, case: Case, typed: Typed) -> list[Array | None]:
    """Draw the inputs. If an indexed rule refuses their integers as places, those are drawn again, smaller."""
    arrays = drawn_inputs(schema, case, typed)
    if refusal(schema, typed, arrays) is None:
        return arrays
    own, rng = _own_arrays(schema, case), np.random.default_rng([case.seed, 5])
    for limit in place_limits(schema, typed):
        for position, (operand, x) in enumerate(schema.by_input(arrays)):
            if x is not None and x.dtype.kind in "iu" and position not in own:
                low, high = limits(operand, typed.known, x.dtype)
                places = _integers(x.dtype, x.shape, max(low, min(high, 0)), min(high, limit - 1), False, rng)
                arrays[position] = np.array(places, x.dtype, order="C")
        if refusal(schema, typed, arrays) is None:
            break
    return arrays


def drawn_inputs(schema: OpSchema, case: Case, typed: Typed) -> list[Array | None]:
    """Draw values that the schema allows, without asking whether an indexed rule takes them."""
    rng = np.random.default_rng([case.seed, 1])
    own = _own_arrays(schema, case)
    landmarks = [value for value in typed.attrs.values() if isinstance(value, float) and abs(value) < 100]
    arrays: list[Array | None] = []
    for position, (operand, tensor) in enumerate(schema.by_input(typed.inputs)):
        if tensor is None:
            arrays.append(None)
        elif position in own:
            arrays.append(np.array(own[position], tensor.dtype, order="C"))
        else:
            shape = array_type(tensor).shape
            low, high = limits(operand, typed.known, tensor.dtype)
            if is_inexact(tensor.dtype):
                values = _reals(operand, shape, case.data, low, high, landmarks, rng)
                values = values + 1j * rng.standard_normal(shape) if tensor.dtype.kind == "c" else values
            else:
                # An op that takes every dtype only moves its data, so every bit can count.
                whole = case.data == "special" or np.dtype(complex) in schema.types.get(operand.dtype, ())
                values = _integers(tensor.dtype, shape, low, high, whole, rng)
            with np.errstate(over="ignore"):
                arrays.append(np.array(values, tensor.dtype, order="C"))
    return arrays


def magnified(
    schema: OpSchema, case: Case, typed: Typed, arrays: Sequence[Array | None], factor: float, negative: bool
) -> list[Array | None]:
    """The inputs with their floats `factor` times as far from 0, or from their one bound if they have one."""
    own, results = _own_arrays(schema, case), list(arrays)
    for position, (operand, x) in enumerate(schema.by_input(arrays)):
        # The range of float16 is too small for even a product of two such values.
        if x is None or x.dtype not in (np.float32, np.float64) or position in own:
            continue
        bounds = [bound for bound in limits(operand, typed.known, x.dtype) if math.isfinite(bound)]
        if not bounds:
            results[position] = np.asarray((-np.abs(x) if negative else x) * factor, x.dtype)
        elif len(bounds) == 1:
            results[position] = np.asarray(bounds[0] + (x - bounds[0]) * factor, x.dtype)
    return results


def limits(operand: Operand, known: Mapping[str, object], dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value that the operand's `values` and `domain` allow."""
    low, high = -math.inf, math.inf
    for end, expression in (*operand.values.items(), *operand.domain.items()):
        bound = expression(known)
        if not is_inexact(dtype) and math.isfinite(bound):
            above, below = math.floor(bound) + 1, math.ceil(bound) - 1
            bound = {"min": below + 1, "above": above, "max": above - 1, "below": below}[end]
        low, high = (max(low, bound), high) if end in ("min", "above") else (low, min(high, bound))
    return low, high


def _reals(
    operand: Operand,
    shape: tuple[int, ...],
    kind: str,
    low: float,
    high: float,
    landmarks: list[float],
    rng: np.random.Generator,
) -> Array:
    if math.isfinite(high - low):
        values = low + (high - low) * rng.uniform(0.02, 0.98, shape)  # finite differences step a little aside
    elif math.isfinite(low) or math.isfinite(high):
        inward = rng.uniform(*RANGES.get(kind, (0.1, 3)), shape)
        values = low + inward if math.isfinite(low) else high - inward
    elif kind in RANGES:
        values = rng.uniform(*RANGES[kind], shape)
    elif kind == "ties":
        values = rng.choice([-2, -1, -0.5, 0, 0, 0.5, 1, 2, 2.5, *landmarks, *(-x for x in landmarks)], shape)
    else:
        values = rng.standard_normal(shape) * _SCALES.get(kind, 1.5)
        values = -np.abs(values) - 0.1 if kind == "negative" else values
    if kind == "special" and not operand.values:
        chance = min(max(6 / max(math.prod(shape), 1), 0.03), 0.4)
        odd = rng.choice([*_SPECIAL, *(_WILD if operand.domain else ())], shape)
        values = np.where(rng.random(shape) < chance, odd, values)
    return values


def _integers(
    dtype: DType, shape: tuple[int, ...], low: Any, high: Any, whole: bool, rng: np.random.Generator
) -> Array:
    """With `whole` they take any value between the limits, and otherwise they stay near 0."""
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not whole and not math.isfinite(high - low):
        low = low if math.isfinite(low) else min(high, 9) - 18
        high = high if math.isfinite(high) else max(low, -9) + 18
    low, high = max(low, least), min(high, most)
    values = rng.integers(low, max(low, high), shape, dtype, endpoint=True)
    ends = np.array([low, max(low, high)], dtype)
    return np.where(rng.random(shape) < 0.1, rng.choice(ends, shape), values)

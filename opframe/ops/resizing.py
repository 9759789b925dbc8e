"""Resize and its gradient, which are decomposed into Gather and sums, one axis at a time.

A *tap* is one input position that an output reads. For each axis, a table holds every output's taps and their weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from opframe.errors import ShapeError
from opframe.grad.makers import zeros_like
from opframe.graph.nodes import Blob
from opframe.ops import built_in as ops
from opframe.ops.definitions import cases, composition, reference, shape_rule
from opframe.ops.random_shapes import RandomCall
from opframe.ops.shorthands import check_upstream, reshaped
from opframe.schema import catalog
from opframe.schema.attributes import Attrs
from opframe.schema.size import D, Dim, differ, maximum, minimum, names_in
from opframe.schema.tensor import Array, TensorType

MOST_TAPS = 2**24  # in the table of one axis
# In these modes, output `o` lies at `(o + before) / scale - after` on the input. Each value is (before, after).
_OFFSETS = {"asymmetric": (0, 0), "align_corners": (0, 0), "half_pixel": (0.5, 0.5), "pytorch_half_pixel": (0.5, 0.5)}


def as_ratio(scale: float) -> tuple[int, int]:
    """Give the fraction that a scale stands for. Files hold float32, in which 0.7 times 10 would round down to 6."""
    short = Fraction(scale).limit_denominator(4096)
    return (short if math.isclose(short, scale, rel_tol=2**-23) else Fraction(scale)).as_integer_ratio()


def _spatial(shape: tuple[D, ...], order: str) -> tuple[D, ...]:
    return shape[2:] if order == "NCHW" else shape[1:-1]


def _resized(size: Sequence[D], attrs: Attrs) -> Sequence[Any]:
    if attrs["sizes"] is not None:
        return attrs["sizes"]
    return [old * top // bottom for old, (top, bottom) in zip(size, map(as_ratio, attrs["scales"]))]


@shape_rule("Resize")
def resize_type(X: TensorType, *, order: str, **attrs: Any) -> TensorType:
    size = _spatial(X.shape, order)
    if attrs["sizes"] is None and attrs["scales"] is None:
        raise ShapeError("needs sizes or scales")
    for name, each in (("sizes", 1), ("scales", 1), ("roi", 2)):
        if attrs[name] is not None and len(attrs[name]) != each * len(size):
            raise ShapeError(f"needs {each * len(size)} {name} for {len(size)} spatial axes, but has {attrs[name]}")
    if not all(0 < scale < math.inf for scale in attrs["scales"] or ()) or not np.isfinite(attrs["roi"] or 0).all():
        raise ShapeError(f"needs scales above 0 and a finite roi, but has {attrs['scales']} and {attrs['roi']}")
    if X.dtype.kind != "f" and (attrs["mode"] != "nearest" or attrs["roi"] is not None):
        raise ShapeError(f"needs floats to interpolate or to crop, but X is {X.dtype}")
    resized = _resized(size, attrs)
    if any(old == 0 and differ(new, 0) for old, new in zip(size, resized)):
        raise ShapeError(f"needs pixels to make {tuple(resized)} from, but has {size}")
    return TensorType((*X.shape[:2], *resized) if order == "NCHW" else (X.shape[0], *resized, X.shape[-1]), X.dtype)


@shape_rule("ResizeGradient")
def resize_gradient_type(dY: TensorType, like: TensorType, **attrs: Any) -> TensorType:
    check_upstream(dY, resize_type(like, **attrs), "Resize")
    return like


class _TapTable(NamedTuple):
    """On one axis, output `o` is the sum over `t` of `weights[t, o]` times the input at `indices[t, o]`."""

    axis: int
    size: int
    indices: Array
    weights: Array
    inside: Array  # for each output, false if a crop puts it outside the image


def _centres(size: int, count: int, scale: Fraction, box: Sequence[float], how: str) -> Array:
    """Give the position of each output on the input. Dividing last keeps the ties of `nearest` exact."""
    outputs, (top, bottom) = np.arange(count, dtype=np.float64), map(float, scale.as_integer_ratio())
    if how == "asymmetric":
        return outputs * bottom / top
    if how == "tf_half_pixel_for_nn":
        return (outputs + 0.5) * bottom / top
    if how == "align_corners":
        return outputs * (size - 1) / max(count - 1, 1)
    if how == "tf_crop_and_resize":
        start, width = box[0] * (size - 1), box[1] - box[0]
        return (outputs * width * (size - 1) / (count - 1) if count > 1 else outputs + width * (size - 1) / 2) + start
    if how == "pytorch_half_pixel" and count == 1:
        return outputs
    shift = float((size - count / scale) / 2) if how == "half_pixel_symmetric" else 0
    return (outputs + 0.5) * bottom / top - 0.5 + shift


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _filtered(size: int, centres: Array, scale: Fraction, attrs: Attrs) -> tuple[Array, Array]:
    """Give the indices and the weights of the taps around each centre."""
    if attrs["mode"] == "nearest":
        return _ROUNDINGS[attrs["nearest_mode"]](centres)[None], np.ones((1, len(centres)))
    stretch = min(float(scale), 1) if attrs["antialias"] else 1
    reach = math.ceil((1 if attrs["mode"] == "linear" else 2) / stretch)
    if 2 * reach * len(centres) > MOST_TAPS:
        raise ShapeError(
            f"Resize: {2 * reach} taps for each of {len(centres)} outputs are past the limit of {MOST_TAPS}"
        )
    indices = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = np.abs(indices - centres) * stretch, attrs["cubic_coeff_a"]
    if attrs["mode"] == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.select([d <= 1, d < 2], [((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2])
    if attrs["exclude_outside"]:
        weights = np.where((indices >= 0) & (indices < size), weights, 0)
    total = weights.sum(0)
    return indices, weights / np.where(total == 0, 1, total)


def _tap_tables(shape: Any, order: str, attrs: Attrs) -> Iterator[_TapTable]:
    """Yield a table for each axis that changes.

    The last axis comes first. It is the slowest to gather along, and the image is then usually still small.
    """
    first = 2 if order == "NCHW" else 1
    size, how = _spatial(shape, order), attrs["coordinate_transformation_mode"]
    for i, (old, new) in reversed(list(enumerate(zip(size, _resized(size, attrs))))):
        scale = Fraction(*as_ratio(attrs["scales"][i])) if attrs["scales"] else Fraction(new, old)
        box = attrs["roi"][i :: len(size)] if attrs["roi"] else (0, 1)
        if old != new or scale != 1 or box != (0, 1):
            if new > MOST_TAPS:
                raise ShapeError(f"Resize: an axis of {new} outputs is past the limit of {MOST_TAPS}")
            centres = _centres(old, new, scale, box, how)
            inside = (centres >= 0) & (centres <= old - 1) | (how != "tf_crop_and_resize")
            indices, weights = _filtered(old, centres, scale, attrs)
            yield _TapTable(first + i, old, indices.clip(0, old - 1).astype(np.int64), weights, inside)


def _along(table: Array, axis: int, rank: int) -> Array:
    """Reshape a table so that its last axis broadcasts along `axis`."""
    return table.reshape(*table.shape, *[1] * (rank - axis - 1))


@reference("Resize")
def resize(X: Array, *, order: str, **attrs: Any) -> Array:
    shape: Any = resize_type(TensorType(X.shape, X.dtype), order=order, **attrs).shape
    if 0 in shape:
        return np.zeros(shape, X.dtype)
    Y: Any = X
    inside = np.ones(shape, bool)
    for taps in _tap_tables(X.shape, order, attrs):
        inside &= _along(taps.inside, taps.axis, X.ndim)
        if attrs["mode"] == "nearest":
            Y = Y.take(taps.indices[0], taps.axis)
        else:
            Y = sum(Y.take(i, taps.axis) * _along(w, taps.axis, X.ndim) for i, w in zip(taps.indices, taps.weights))
    return Y.astype(X.dtype) if inside.all() else np.where(inside, Y, attrs["extrapolation_value"]).astype(X.dtype)


def _has_computed_taps(X: Blob, order: str, attrs: Attrs) -> bool:
    """Whether ops compute the tables in each run, as for the common modes at symbolic sizes.

    The other modes have constant tables, so a net with one is planned again for each size.
    """
    is_symbolic = any(names_in((_spatial(X.shape, order), attrs["sizes"])))
    is_plain = attrs["mode"] != "cubic" and not (attrs["antialias"] or attrs["exclude_outside"] or attrs["roi"])
    return is_symbolic and is_plain and attrs["coordinate_transformation_mode"] in _OFFSETS


def _computed_taps(X: Blob, order: str, attrs: Attrs) -> Iterator[tuple[int, Dim, Blob, Blob | None]]:
    """Append ops that compute what `_tap_tables` does.

    For each axis that changes, yield it, its old size, the indices, and the weights (`None` in the mode `nearest`).
    """
    first, how = 2 if order == "NCHW" else 1, attrs["coordinate_transformation_mode"]
    size = _spatial(X.shape, order)
    for i, (old, new) in reversed(list(enumerate(zip(size, _resized(size, attrs))))):
        top, bottom = as_ratio(attrs["scales"][i]) if attrs["scales"] else (new, old)
        if top == bottom:
            continue
        if how == "align_corners":
            top, bottom = maximum(new - 1, 1), old - 1
        before, after = _OFFSETS[how]
        centres = X.net._add("Range", [np.float64(before), np.float64(1)], length=new) * bottom / top - after
        if how == "pytorch_half_pixel":  # a lone output lies at 0, also where its size is symbolic
            centres = centres * minimum(new - 1, 1)
        if attrs["mode"] == "nearest":
            rounding = attrs["nearest_mode"]
            shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
            is_down = rounding in ("floor", "round_prefer_ceil")
            places, weights = ops.Floor(centres + shift) if is_down else -ops.Floor(-(centres + shift)), None
        else:
            places = ops.Floor(centres) + np.arange(2.0)[:, None]
            weights = ops.Cast(1 - abs(places - centres), to=X.dtype)
            weights = reshaped(weights, (2, new, *[1] * (X.ndim - first - i - 1)))
        yield first + i, old, ops.Min(ops.Max(ops.Cast(places, to="int64"), 0), old - 1), weights


@composition("Resize")
def resize_ops(X: Blob, *, order: str, **attrs: Any) -> Blob:
    """Resize has its own gradient, so this is decomposed only when a plan is made."""
    if 0 in (shape := resize_type(X.type, order=order, **attrs).shape):
        return zeros_like(X, shape)
    if _has_computed_taps(X, order, attrs):
        for axis, _, places, shares in _computed_taps(X, order, attrs):
            X = ops.Gather(X, places, axis=axis)
            X = X if shares is None else ops.ReduceSum(X * shares, axes=axis, keepdims=False)
        return X
    Y, tables = X, list(_tap_tables(X.shape, order, attrs))
    for axis, _, indices, weights, _ in tables:
        if attrs["mode"] == "nearest":
            Y = ops.Gather(Y, indices[0], axis=axis)
        else:
            weighted = ops.Gather(Y, indices, axis=axis) * _along(weights, axis, X.ndim).astype(X.dtype)
            Y = ops.ReduceSum(weighted, axes=axis, keepdims=False)
    for taps in tables:
        if not taps.inside.all():
            Y = ops.Where(_along(taps.inside, taps.axis, X.ndim), Y, attrs["extrapolation_value"])
    return Y


@reference("ResizeGradient")
def resize_gradient(dY: Array, like: Array, *, order: str, **attrs: Any) -> Array:
    if dY.size == 0:
        return np.zeros(like.shape, dY.dtype)
    dX = dY.astype(np.float64)
    for axis, size, indices, weights, inside in _tap_tables(like.shape, order, attrs):
        matrix = np.zeros((len(inside), size))
        np.add.at(matrix, (np.arange(len(inside)), indices), weights * inside)
        dX = np.moveaxis(np.moveaxis(dX, axis, -1) @ matrix, -1, axis)
    return dX.astype(dY.dtype)


@composition("ResizeGradient")
def resize_gradient_ops(dY: Blob, like: Blob, *, order: str, **attrs: Any) -> Blob:
    if 0 in dY.shape:
        return zeros_like(dY, like.shape)
    if _has_computed_taps(like, order, attrs):
        for axis, old, places, parts in reversed(list(_computed_taps(like, order, attrs))):
            before, after = dY.shape[:axis], dY.shape[axis + 1 :]
            spread = dY if parts is None else reshaped(dY, (*before, 1, *dY.shape[axis:])) * parts
            dY = ops.GatherGradient(spread, places, zeros_like(dY, (*before, old, *after)), axis=axis)
        return dY
    for axis, size, indices, weights, inside in reversed(list(_tap_tables(like.shape, order, attrs))):
        before, after = dY.shape[:axis], dY.shape[axis + 1 :]
        shares = _along(weights * inside, axis, dY.ndim).astype(dY.dtype)
        weighted = reshaped(dY, (*before, 1, len(inside), *after)) * shares
        dY = ops.GatherGradient(weighted, indices, zeros_like(dY, (*before, size, *after)), axis=axis)
    return dY


def _resize_call(rng: np.random.Generator) -> tuple[tuple[int, ...], dict[str, Any]]:
    rank, declared = int(rng.integers(1, 4)), catalog.by_key("Resize").attrs
    chosen = ("mode", "coordinate_transformation_mode", "nearest_mode")
    attrs: dict[str, Any] = {name: str(rng.choice(declared[name].choices)) for name in chosen}
    attrs |= {name: bool(rng.integers(2)) for name in ("antialias", "exclude_outside")}
    if rng.integers(2):
        attrs["sizes"] = rng.integers(1, 7, rank).tolist()
    else:
        attrs["scales"] = rng.choice([0.5, 0.7, 1, 1.5, 2], rank).tolist()
    if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        attrs["roi"] = [*rng.uniform(-0.3, 0.4, rank).tolist(), *rng.uniform(0.6, 1.3, rank).tolist()]
    return (*rng.integers(1, 3, 2).tolist(), *rng.integers(2, 6, rank).tolist()), attrs


@cases("Resize")
def resize_case(rng: np.random.Generator) -> RandomCall:
    shape, attrs = _resize_call(rng)
    return [shape], attrs


@cases("ResizeGradient")
def resize_gradient_case(rng: np.random.Generator) -> RandomCall:
    shape, attrs = _resize_call(rng)
    return [(*shape[:2], *_resized(shape[2:], {"sizes": None} | attrs)), shape], attrs

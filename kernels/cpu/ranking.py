"""TopK and NonMaxSuppression. Each row has a heap of indices, so only what is taken gets sorted."""

import math
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import planner
from opframe.schema.tensor import Array

from .native.frontend import inlined, outlined
from .native.tasks import Buffer, Step, task
from .native.threads import Program
from .native.values import Pointer, Scalar


@inlined
def _exceeds(a: Scalar, b: Scalar) -> bool:
    """Whether `a > b`, with NaN counted as the largest value."""
    return not a <= b and b == b


@inlined
def _beats(a: Scalar, b: Scalar, largest: int) -> bool:
    return _exceeds(a, b) if largest else _exceeds(b, a)


@inlined
def _precedes(x: Pointer, stride: int, i: int, j: int, largest: int) -> bool:
    """Whether element i ranks before element j. A tie goes to the lower index."""
    a, b = x[i * stride], x[j * stride]
    return _beats(a, b, largest) or (i < j and not _beats(b, a, largest))


@outlined
def _sift(x: Pointer, stride: int, heap: Pointer, at: int, count: int, largest: int, best_on_top: int) -> None:
    """Sift the entry at position `at` down a heap of `count` indices into `x`, whose top is the best or the worst."""
    moved = heap[at]
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count and _precedes(x, stride, heap[child + 1], heap[child], largest) == best_on_top:
            child += 1
        if _precedes(x, stride, heap[child], moved, largest) != best_on_top:
            break
        heap[at], at = heap[child], child
    heap[at] = moved


@task
def _top_k(
    begin: int,
    end: int,
    xs: Pointer,
    values: Pointer,
    indices: Pointer,
    heap: Pointer,
    length: int,
    inner: int,
    k: int,
    largest: int,
) -> None:
    """The heap holds the best k elements so far, with the worst on top. Most elements are compared with that alone."""
    for row in range(begin, end):
        outer, lane = row // inner, row % inner
        x = xs + (outer * length * inner + lane)
        for i in range(k):
            heap[i] = i
        for at in range(k // 2 - 1, -1, -1):
            _sift(x, inner, heap, at, k, largest, 0)
        worst = x[heap[0] * inner]
        for i in range(k, length):
            if _beats(x[i * inner], worst, largest):
                heap[0] = i
                _sift(x, inner, heap, 0, k, largest, 0)
                worst = x[heap[0] * inner]
        for left in range(k - 1, -1, -1):
            place = (outer * k + left) * inner + lane
            values[place], indices[place] = x[heap[0] * inner], heap[0]
            heap[0] = heap[left]
            _sift(x, inner, heap, 0, left, largest, 0)


@planner("TopK")
def plan_top_k(call: Call) -> Launch:
    (X,), axis, k = call.inputs, call.attrs["axis"], call.attrs["k"]
    length, inner = X.shape[axis], math.prod(X.shape[axis + 1 :])
    rows, row_stride = X.size // length, k + 16  # so that no two threads share a cache line
    heap = Buffer(call.workspace((call.threads, row_stride), np.int64), np.int64, per_thread=row_stride)
    arguments = Buffer(0, X.dtype), Buffer(1, X.dtype), Buffer(2, np.int64), heap, length, inner, k
    flops = 50 * X.size + 500 * rows * k * length.bit_length()
    return Program([Step(_top_k, rows, *arguments, int(call.attrs["largest"]), flops=flops)], call.threads)


class _Limits(NamedTuple):
    """The optional inputs of NonMaxSuppression, and whether each threshold is given."""

    most: Pointer
    overlap: Pointer
    score: Pointer
    has_overlap: int
    has_score: int


@inlined
def _span(box: Pointer, is_centred: int) -> tuple[Scalar, Scalar]:
    """The lower and the upper end of a box along one axis."""
    first, second = box[0], box[2]
    if is_centred:
        half = second * np.float32(0.5)
        return first - half, first + half
    return min(first, second), max(first, second)


@task
def _suppress(
    begin: int,
    end: int,
    boxes: Pointer,
    scores: Pointer,
    limits: _Limits,
    kept: Pointer,
    counts: Pointer,
    heap: Pointer,
    corners: Pointer,
    classes: int,
    length: int,
    is_centred: int,
) -> None:
    """An item is one class of one image. The boxes that it keeps go to its row of `kept`, and their number to `counts`.

    `corners` is scratch with five numbers for each kept box: its two spans and its area.
    """
    zero = np.float32(0)
    allowed = limits.overlap[0] if limits.has_overlap else zero
    for row in range(begin, end):
        x, left, count = scores + row * length, 0, 0
        for i in range(length):
            if not limits.has_score or x[i] > limits.score[0]:
                heap[left] = i
                left += 1
        for at in range(left // 2 - 1, -1, -1):
            _sift(x, 1, heap, at, left, 1, 1)
        while left > 0 and count < limits.most[0]:
            best, left = heap[0], left - 1
            heap[0] = heap[left]
            _sift(x, 1, heap, 0, left, 1, 1)
            box = boxes + (row // classes * length + best) * 4
            (top, bottom), (start, stop) = _span(box, is_centred), _span(box + 1, is_centred)
            area, is_clear = (bottom - top) * (stop - start), True
            for earlier in range(count):
                other = corners + 5 * earlier
                height = max(min(bottom, other[1]) - max(top, other[0]), zero)
                shared = height * max(min(stop, other[3]) - max(start, other[2]), zero)
                if shared > 0 and shared / (other[4] + area - shared) > allowed:
                    is_clear = False
                    break
            if is_clear:
                own = corners + 5 * count
                own[0], own[1], own[2], own[3], own[4] = top, bottom, start, stop, area
                kept[row * length + count] = best
                count += 1
        counts[row] = count


@task
def _list_kept(
    begin: int, end: int, kept: Pointer, counts: Pointer, y: Pointer, rows: int, classes: int, length: int
) -> None:
    """Write (image, class, box) for every kept box, and leave their number in `counts[rows]`."""
    total = 0
    for row in range(rows):
        for i in range(counts[row]):
            y[3 * total], y[3 * total + 1], y[3 * total + 2] = row // classes, row % classes, kept[row * length + i]
            total += 1
    counts[rows] = total


@planner("NonMaxSuppression")
def plan_non_max_suppression(call: Call) -> Launch:
    _, scores, most, overlap, score = call.inputs
    if most is None or not scores.size:
        return lambda *arrays: 0
    (images, classes, length), dtype = scores.shape, scores.dtype
    rows = images * classes
    kept, counts = (Buffer(call.workspace((size,), np.int64), np.int64) for size in (scores.size, rows + 1))
    heap, corners = (
        Buffer(call.workspace((call.threads, size), kind), kind, per_thread=size)
        for size, kind in ((length, np.dtype(np.int64)), (5 * length, dtype))
    )
    given = int(overlap is not None), int(score is not None)
    inputs = (
        Buffer(0, dtype),
        Buffer(1, dtype),
        _Limits(Buffer(2, np.int64), Buffer(3, dtype), Buffer(4, dtype), *given),
    )
    sizes = classes, length, int(call.attrs["center_point_box"])
    steps = [
        Step(_suppress, rows, *inputs, kept, counts, heap, corners, *sizes, flops=500 * scores.size),
        Step(_list_kept, 1, kept, counts, Buffer(5, np.int64), rows, classes, length),
    ]
    program = Program(steps, call.threads)

    def launch(*arrays: Array) -> int:
        program(*arrays)
        return int(arrays[counts.slot][rows])

    return launch

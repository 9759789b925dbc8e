"""NonZero, Unique, TopK and NonMaxSuppression.

All but TopK work by stream compaction. Each chosen element gets a mark of 1, and the sum of the marks before it is its
place in the result. An extra mark of 0 comes last, so that the last sum is the size of the result: choosing the first
and third of three elements gives the marks 1, 0, 1, 0, and the sums 0, 1, 1, 2.
"""

import math
from collections.abc import Sequence

import numpy as np

from opframe.runtime.call import Call, Launch
from opframe.runtime.registry import planner
from opframe.schema.tensor import is_inexact

from .device import DEVICE
from .language import (
    THREADS,
    Pointer,
    Scalar,
    apply,
    barrier,
    block,
    blocks,
    blocks_for,
    constant,
    convert,
    equal,
    index,
    items,
    loop,
    registers,
    thread,
    where,
)
from .launch import ArraySlot, DynamicIndex, GridProgram, GridStep, IndexBound
from .ordering import INT64, AxisView, axis_view, compare, counting, integers, sorting, summing


def _selects_nothing(*arrays: object) -> int:
    return 0


def _place(sums: Pointer, at: Scalar, ok: Scalar = True) -> tuple[Scalar, Scalar]:
    """Return how many elements are chosen before the one at `at`, and whether that one is chosen."""
    before = sums.load(at, ok)
    return index(before), sums.load(at + 1, ok) > before


@planner("AsSize", device="cuda")
def plan_as_size(call: Call) -> Launch:
    return lambda X, Y: int(DEVICE.to_host(X))


def _mark_non_zero(x: Pointer, marks: Pointer, size: Scalar, bound: None, *, parts: int, mask: int) -> None:
    for at in items(size + 1):
        first, last = (x.load(at * parts + part, at < size) for part in (0, parts - 1))
        marks.store(at, convert(((first | last) & mask) > 0, INT64))


def _list_coordinates(sums: Pointer, y: Pointer, view: AxisView) -> None:
    for outer, place, lane, ok in view.points():
        before, is_chosen = _place(sums, view.at(outer, place, lane), ok)
        y.store(before, convert(place, INT64), is_chosen)


@planner("NonZero", device="cuda")
def plan_non_zero(call: Call) -> Launch:
    ((shape, dtype),), size = call.inputs, call.inputs[0].size
    if not size:
        return _selects_nothing
    # A float is 0 if all its bits but the sign are, which serves 16-bit floats and complex numbers too.
    parts, marks = 1 + (dtype.kind == "c"), integers(call, size + 1)
    word = np.dtype(f"u{dtype.itemsize // parts}")
    mask = np.iinfo(word).max >> is_inexact(dtype)
    arguments = ArraySlot(0, word), marks, DynamicIndex(size), IndexBound(parts * size)
    steps = [GridStep(_mark_non_zero, blocks_for(size + 1), *arguments, parts=parts, mask=mask)]
    steps += summing(call, marks, size + 1)
    for axis, length in enumerate(shape):
        view = axis_view(math.prod(shape[:axis]), length, math.prod(shape[axis + 1 :]))
        steps.append(GridStep(_list_coordinates, blocks_for(view.total), marks, ArraySlot(1, INT64, axis * size), view))
    return counting(steps, marks, size)


def _mark_runs(
    x: Pointer, order: Pointer, marks: Pointer, firsts: Pointer | None, length: Scalar, width: Scalar, bound: None
) -> None:
    """Mark the first row of each run of equal rows: in `marks` in sorted order, and in `firsts` in input order."""
    for at in items(length + 1):
        is_row = at < length
        is_later = is_row & (at > 0)
        own, earlier = index(order.load(at, is_row)), index(order.load(at - 1, is_later))
        mark = convert(equal(at, 0) | (compare(x, own, earlier, width, is_later) > 0), INT64)
        marks.store(at, mark)
        if firsts is not None:
            firsts.store(where(is_row, own, at), mark)


def _list_runs(sums: Pointer, starts: Pointer, length: Scalar, bound: None) -> None:
    """Store where each run starts among the sorted rows, and then where the last one ends."""
    for at in items(length + 1):
        is_end = equal(at, length)
        before = sums.load(at)
        starts.store(index(before), convert(at, INT64), is_end | (sums.load(at + 1, at < length) > before))


def _describe_runs(
    order: Pointer,
    sums: Pointer,
    starts: Pointer,
    firsts: Pointer | None,
    outputs: Sequence[Pointer],
    length: Scalar,
    bound: None,
) -> None:
    indices, inverse, counts = outputs
    for at in items(length):
        run = index(sums.load(at + 1)) - 1
        start = starts.load(run)
        first, is_first = order.load(index(start)), equal(index(start), at)
        number = run if firsts is None else index(firsts.load(index(first)))
        inverse.store(index(order.load(at)), convert(number, INT64))
        indices.store(number, first, is_first)
        counts.store(number, starts.load(run + 1) - start, is_first)


@planner("UniqueRows", device="cuda")
def plan_unique_rows(call: Call) -> Launch:
    (((length, width), dtype),) = call.inputs
    if not length:
        return _selects_nothing
    x, view, outputs = (
        ArraySlot(0, dtype),
        axis_view(1, length, 1, width),
        [ArraySlot(slot, INT64) for slot in (1, 2, 3)],
    )
    steps, order = sorting(call, x, length, view, width, descending=False)
    marks, starts = integers(call, length + 1), integers(call, length + 1)
    firsts = None if call.attrs["sorted"] else integers(call, length + 1)
    count, rows = blocks_for(length + 1), DynamicIndex(length)
    steps += [
        GridStep(_mark_runs, count, x, order, marks, firsts, rows, DynamicIndex(width), view.bound),
        *summing(call, marks, length + 1),
        *(summing(call, firsts, length + 1) if firsts else []),
        GridStep(_list_runs, count, marks, starts, rows, view.bound),
        GridStep(_describe_runs, count, order, marks, starts, firsts, outputs, rows, view.bound),
    ]
    return counting(steps, marks, length)


def _take_best(x: Pointer, order: Pointer, values: Pointer, indices: Pointer, view: AxisView, best: AxisView) -> None:
    for outer, place, lane, ok in best.points():
        picked, at = order.load(view.at(outer, place, lane), ok), best.at(outer, place, lane)
        values.store(at, x.load(view.at(outer, index(picked), lane), ok), ok)
        indices.store(at, picked, ok)


@planner("TopK", device="cuda")
def plan_top_k(call: Call) -> GridProgram:
    (X,), axis = call.inputs, call.attrs["axis"]
    outer, inner, x = math.prod(X.shape[:axis]), math.prod(X.shape[axis + 1 :]), ArraySlot(0, X.dtype)
    view, best = axis_view(outer, X.shape[axis], inner), axis_view(outer, call.attrs["k"], inner)
    steps, order = sorting(call, x, X.size, view, 1, call.attrs["largest"])
    outputs = ArraySlot(1, X.dtype), ArraySlot(2, INT64)
    return GridProgram([*steps, GridStep(_take_best, blocks_for(best.total), x, order, *outputs, view, best)])


def _spans(boxes: Pointer, box: Scalar, is_centred: bool) -> list[tuple[Scalar, Scalar]]:
    """Return the low and high ends of a box along each of its two axes."""
    pairs = [(boxes.load(box * 4 + axis), boxes.load(box * 4 + axis + 2)) for axis in range(2)]
    if not is_centred:
        return [(apply("Min", *pair), apply("Max", *pair)) for pair in pairs]
    halves = [(centre, apply("Mul", size, constant(0.5, boxes.dtype))) for centre, size in pairs]
    return [(apply("Sub", *pair), apply("Add", *pair)) for pair in halves]


def _overlap(first: list[tuple[Scalar, Scalar]], second: list[tuple[Scalar, Scalar]], zero: Scalar) -> Scalar:
    """Return the intersection over union. Nothing is fused, so a box at the threshold fares as it does on the CPU."""
    areas = [apply("Mul", *(apply("Sub", high, low) for low, high in box)) for box in (first, second)]
    sides = [apply("Sub", apply("Min", a[1], b[1]), apply("Max", a[0], b[0])) for a, b in zip(first, second)]
    shared = apply("Mul", *(apply("Max", side, zero) for side in sides))
    return apply("Div", shared, apply("Sub", apply("Add", *areas), shared))


def _mark_scores(
    scores: Pointer, least: Pointer | None, order: Pointer, marks: Pointer, view: AxisView, size: Scalar
) -> None:
    """Mark the boxes whose scores are above `least`, in sorted order."""
    marks.store(size, constant(0, INT64), equal(block() + thread(), 0))
    for row, place, _, ok in view.points():
        at = view.at(row, place, 0)
        is_high = ok
        if least is not None:
            is_high = scores.load(view.at(row, index(order.load(at, ok)), 0), ok) > least.load(0)
        marks.store(at, convert(is_high, INT64), ok)


def _suppress(
    boxes: Pointer,
    most: Pointer,
    overlap: Pointer | None,
    order: Pointer,
    marks: Pointer,
    view: AxisView,
    *,
    is_centred: bool,
) -> None:
    """A block goes through one class of one image. Its threads clear the marks of the boxes that a kept one covers."""
    zero, length = constant(0, boxes.dtype), view.inner
    allowed = zero if overlap is None else overlap.load(0)
    for row in loop(block(), view.total >> view.inner_bits, blocks()):
        image = row >> view.length_bits
        category = row - (image << view.length_bits)
        start, kept = view.at(image, category, 0), registers([constant(0, INT64)])
        for rank in loop(0, where(category < view.length, length, 0)):
            has_room = kept[0] < most.load(0)
            is_kept = marks.load(start + rank, has_room) > 0
            marks.store(start + rank, constant(0, INT64), (has_room ^ True) & equal(thread(), 0))
            for later in loop(rank + 1 + thread(), where(is_kept, length, 0), THREADS):
                pair = [image * length + index(order.load(start + at)) for at in (rank, later)]
                best, other = (_spans(boxes, box, is_centred) for box in pair)
                marks.store(start + later, constant(0, INT64), _overlap(best, other, zero) > allowed)
            kept[0] = kept[0] + convert(is_kept, INT64)
            barrier()


def _list_boxes(sums: Pointer, order: Pointer, y: Pointer, view: AxisView) -> None:
    for image, category, rank, ok in view.points():
        before, is_chosen = _place(sums, at := view.at(image, category, rank), ok)
        for column, value in enumerate((image, category, order.load(at, ok))):
            y.store(before * 3 + column, convert(value, INT64), is_chosen)


@planner("NonMaxSuppression", device="cuda")
def plan_non_max_suppression(call: Call) -> Launch:
    boxes, scores, most, overlap, least = (x and ArraySlot(slot, x.dtype) for slot, x in enumerate(call.inputs))
    (images, classes, length), size = call.inputs[1].shape, call.inputs[1].size
    if most is None or not size:
        return _selects_nothing
    rows, view = axis_view(images * classes, length, 1), axis_view(images, classes, length, 4)
    (steps, order), marks = sorting(call, scores, size, rows, 1, descending=True), integers(call, size + 1)
    pairs, is_centred = view.total >> view.inner_bits, call.attrs["center_point_box"]
    steps += [
        GridStep(_mark_scores, blocks_for(rows.total), scores, least, order, marks, rows, DynamicIndex(size)),
        GridStep(_suppress, pairs, boxes, most, overlap, order, marks, view, is_centred=is_centred),
        *summing(call, marks, size + 1),
        GridStep(_list_boxes, blocks_for(view.total), marks, order, ArraySlot(5, INT64), view),
    ]
    return counting(steps, marks, size)

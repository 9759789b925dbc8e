"""Attention in one pass over the keys and values, which are read where they lie. It is also known as flash attention.

An item is a block of queries that share their keys. The queries lie along the lanes of the vectors, so everything is
transposed: the scores are `K @ Q.T` and the result is `V.T @ weights`. Neither product then needs packing, and the
softmax needs no sum across lanes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opframe.runtime.call import Access, Call, Launch, size_class
from opframe.runtime.registry import planner, takes_accesses
from opframe.schema.indexing import by_heads
from opframe.schema.inference import Typed
from opframe.schema.size import Dim, Size, ceil_div
from opframe.schema.tensor import DType, c_strides

from .loops.functions import vectorised
from .native import host
from .native.frontend import inlined, outlined
from .native.simd import address_of, at_least, fma, load, local, opaque, pointer_to, select, splat, store, zeros
from .native.tasks import Buffer, Step, Task, task
from .native.threads import Program

KEYS_AT_ONCE = 128  # their scores stay in L1
TALLEST = 8
VECTORS = 3  # of queries in a block
_MOST_KEYS = 2**30  # positions are compared as int32
_ZERO_ROWS = ("none", "masked", "undefined")

exp = vectorised(np.exp)


class Strides(NamedTuple):
    batch: Any
    head: Any
    position: Any
    last: Any


class Job(NamedTuple):
    shared_heads: Any
    group: Any  # how many heads of queries share one of keys
    length: Any
    keys: Any
    depth: Any
    width: Any
    past: Any  # query i sees the keys up to `i + past`
    zero_rows: int  # a position in _ZERO_ROWS
    has_bool_mask: int


@functools.cache
def _product(lanes: int, vectors: int) -> Callable[..., None]:
    block_width, height = VECTORS * lanes, min((host.VECTOR_REGISTERS - vectors - 1) // vectors, TALLEST)
    sum_count = height * vectors

    @outlined
    def multiply(left: Any, row_step: int, step: int, rows: int, depth: int, panel: Any, out: Any, keep: Any) -> None:
        """`out = out * keep + left @ panel`, where `keep` may be null for 0. `out` has TALLEST spare rows."""
        sums, weights = local(zeros(out, lanes), sum_count), local(zeros(out, lanes), vectors)
        starts = local(left, height)
        for top in range(0, rows, height):
            for r in range(height):
                starts[r] = opaque(left + min(top + r, rows - 1) * row_step)
            for i in range(sum_count):
                sums[i] = zeros(out, lanes)
            at, row, end = 0, panel, address_of(panel + depth * block_width)
            while address_of(row) != end:
                for v in range(vectors):
                    weights[v] = load(row + v * lanes, lanes)
                for r in range(height):
                    for v in range(vectors):
                        sums[r * vectors + v] = fma(starts[r][at], weights[v], sums[r * vectors + v])
                at, row = opaque(at + step), opaque(row + block_width)
            for r in range(height):
                for v in range(vectors):
                    place, total = out + ((top + r) * block_width + v * lanes), sums[r * vectors + v]
                    store(
                        place,
                        fma(load(place, lanes), load(keep + v * lanes, lanes), total) if address_of(keep) else total,
                    )

    return multiply


@functools.cache
def _attention_task(dtype: DType) -> Task:
    lanes = host.lanes(dtype)
    block_width, lowest, zero, one = VECTORS * lanes, dtype.type(-np.inf), dtype.type(0), dtype.type(1)
    by_one, by_two, by_three = (_product(lanes, vectors) for vectors in (1, 2, 3))

    @inlined
    def multiply(
        vectors: int, left: Any, row_step: int, step: int, rows: int, depth: int, panel: Any, out: Any, keep: Any
    ) -> None:
        if vectors == 3:
            by_three(left, row_step, step, rows, depth, panel, out, keep)
        elif vectors == 2:
            by_two(left, row_step, step, rows, depth, panel, out, keep)
        else:
            by_one(left, row_step, step, rows, depth, panel, out, keep)

    @inlined
    def add_mask(
        scores: Any, keys: int, count: int, places: Any, first: int, step: int, mask: Any, is_bool: int
    ) -> None:
        flags, is_shared = pointer_to(mask, np.uint8), True
        for q in range(count):
            is_shared &= places[q] == places[0]
        for q in range(1 if is_shared else count):
            for j in range(keys):
                at = places[q] + (first + j) * step
                bias = (zero if flags[at] else lowest) if is_bool else mask[at]
                if is_shared:
                    for lane in range(0, count, lanes):
                        store(scores + (j * block_width + lane), load(scores + (j * block_width + lane), lanes) + bias)
                else:
                    scores[j * block_width + q] += bias

    @inlined
    def weigh(scores: Any, keys: int, largest: Any, total: Any, keep: Any) -> None:
        """Turn one vector of scores into weights. `keep` says how much the earlier ones shrink by a new maximum."""
        best = before = load(largest, lanes)
        for j in range(keys):
            best = at_least(best, load(scores + j * block_width, lanes))  # a NaN reaches the result through the sum
        shift, sums = select(best > lowest, best, zero), zeros(scores, lanes)
        for j in range(keys):
            weight = exp(load(scores + j * block_width, lanes) - shift)
            store(scores + j * block_width, weight)
            sums += weight
        factor = exp(before - shift)
        store(largest, best)
        store(keep, factor)
        store(total, fma(load(total, lanes), factor, sums))

    @task
    def attend(
        begin: int, end: int, arrays: tuple[Any, ...], strides: tuple[Strides, ...], job: Job, scale: Any
    ) -> None:
        q_array, k_array, v_array, mask, y_array, scores = arrays
        absent = pointer_to(0, scores)
        of_q, of_k, of_v, of_y, of_mask = strides
        queries = scores + (KEYS_AT_ONCE + TALLEST) * block_width
        results = queries + job.depth * block_width
        largest, total, keep = local(zero, block_width), local(zero, block_width), local(zero, block_width)
        limits, in_mask, in_y = local(np.int32, block_width), local(np.int64, block_width), local(np.int64, block_width)
        blocks, past = ceil_div(job.group * job.length, block_width), min(job.past, _MOST_KEYS)
        for item in range(begin, end):
            pair, block = divmod(item, blocks)
            b, shared = divmod(pair, job.shared_heads)
            count = min(job.group * job.length - block * block_width, block_width)
            vectors = ceil_div(count, lanes)
            for q in range(vectors * lanes):  # the spare lanes repeat the last query
                position, member = divmod(block * block_width + min(q, count - 1), job.group)
                head = shared * job.group + member
                source = q_array + (b * of_q.batch + head * of_q.head + position * of_q.position)
                for d in range(job.depth):
                    queries[d * block_width + q] = source[d] * scale
                in_mask[q] = b * of_mask.batch + head * of_mask.head + position * of_mask.position
                in_y[q] = b * of_y.batch + head * of_y.head + position * of_y.position
                limits[q], largest[q], total[q] = max(min(position + past, job.keys - 1), -1), lowest, zero
            own_k, own_v = (
                k_array + (b * of_k.batch + shared * of_k.head),
                v_array + (b * of_v.batch + shared * of_v.head),
            )
            for first in range(0, max(limits[count - 1] + 1, 1), KEYS_AT_ONCE):
                keys = min(limits[count - 1] + 1 - first, KEYS_AT_ONCE)
                multiply(
                    vectors, own_k + first * of_k.position, of_k.position, 1, keys, job.depth, queries, scores, absent
                )
                if address_of(mask):
                    add_mask(scores, keys, count, in_mask, first, of_mask.last, mask, job.has_bool_mask)
                for lane in range(0, count, lanes):
                    for j in range(max(limits[lane] + 1 - first, 0), keys):
                        is_seen = load(limits + lane, lanes) >= splat(np.int32(first + j), lanes)
                        store(
                            scores + (j * block_width + lane),
                            select(is_seen, load(scores + (j * block_width + lane), lanes), lowest),
                        )
                    weigh(scores + lane, keys, largest + lane, total + lane, keep + lane)
                values = own_v + first * of_v.position
                multiply(vectors, values, 1, of_v.position, job.width, keys, scores, results, keep if first else absent)
            for q in range(count):
                is_zero = (job.zero_rows > 0 and total[q] == 0) or (job.zero_rows > 1 and not total[q] > 0)
                target, factor = y_array + in_y[q], one / total[q]
                for e in range(job.width):
                    target[e] = zero if is_zero else results[e * block_width + q] * factor

    return attend


def _mask_strides(shape: tuple[Dim, ...], now: tuple[int, ...]) -> Strides:
    strides = [stride if size > 1 else 0 for size, stride in zip(now, c_strides(shape))]  # type: ignore[arg-type]
    return Strides(*[0] * (4 - len(shape)), *strides)


def _takes_view(typed: Typed, slot: int, access: Access) -> bool:
    """Any but of the mask, while the features stay adjacent."""
    return slot != 3 and bool(access.columns or (access.axes and access.axes[-1] == len(access.axes) - 1))


@planner("Attention", device="cpu")
@takes_accesses(_takes_view)
def plan_attention(call: Call) -> Launch | None:
    attrs, dtype, mask = call.attrs, call.inputs[0].dtype, call.inputs[3]
    heads = [attrs["q_num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"], attrs["q_num_heads"]]
    accesses = [call._access(slot) for slot in (0, 1, 2, 4)]

    def views(of: Any) -> list[Any]:
        seen = [access.view(x.shape) for x, access in zip((*of.inputs[:3], *of.outputs), accesses)]
        return [by_heads(shape, count, strides) for (shape, strides, _), count in zip(seen, heads)]

    ((batch, heads_now, length_now, depth), _), ((_, shared_now, keys_now, width), _) = views(call)[::2]
    if keys_now > _MOST_KEYS:
        return None
    # The steps take the other sizes as words, but these two decide the scratch and the default scale.
    is_symbolic = call._symbolic and not any(isinstance(shape[3], Size) for shape, _ in views(call._symbolic))
    described = call._symbolic if is_symbolic else call
    (_, all_heads, length, _), (_, shared, keys, _) = (shape for shape, _ in views(described)[:2])
    past = described.attrs["past"] if attrs["is_causal"] else _MOST_KEYS
    options = _ZERO_ROWS.index(attrs["zero_rows"]), int(bool(mask and mask.dtype.kind == "b"))
    job = Job(shared, all_heads // shared, length, keys, depth, width, past, *options)
    strides = [Strides(*own) for _, own in views(described)]
    strides.append(_mask_strides(described.inputs[3].shape, mask.shape) if mask else Strides(0, 0, 0, 0))
    block_width = VECTORS * host.lanes(dtype)
    room = ceil_div((KEYS_AT_ONCE + depth + width + 2 * TALLEST) * block_width, host.CACHE_LINE) * host.CACHE_LINE
    scratch = Buffer(call.workspace(call.threads * room, dtype), dtype, per_thread=room)
    with np.errstate(over="ignore"):
        scale = dtype.type(1 / math.sqrt(max(depth, 1)) if attrs["scale"] is None else attrs["scale"])
    step = Step(
        _attention_task(dtype),
        described.inputs[0].shape[0] * shared * ceil_div(job.group * length, block_width),
        (*(Buffer(slot, dtype, (call._access(slot).columns or [0])[0]) for slot in range(5)), scratch),
        tuple(strides),
        job,
        scale,
        flops=2 * batch * max(heads_now * length_now, block_width) * size_class(keys_now) * (depth + width + 16),
        typical_count=batch * shared_now * ceil_div(heads_now // shared_now * length_now, block_width),
    )
    program = Program([step], call.threads)
    return call._serving_class(program.at) if is_symbolic else program

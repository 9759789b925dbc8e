"""Attention in one pass over the keys and values, which are read where they lie. It is also known as flash attention.

An item is a block of queries that share their keys. The queries lie along the lanes of the vectors, so everything is
transposed: the scores are `K @ Q.T` and the result is `V.T @ weights`. Neither product then needs packing, and the
softmax needs no sum across lanes. It is an online softmax: each query keeps its largest score and its total weight so
far, and what it has summed is scaled down whenever a later block of keys has a larger score.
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
from .native.values import Pointer, Scalar
from .product.microkernel import MOST_MR, rank_1_update
from .product.sharing import thread_scratch

KEYS_AT_ONCE = 128  # so many keys have their scores in L1
VECTORS = 3  # a block has so many vectors of queries
_MOST_KEYS = 2**30  # positions are compared as int32
_ZERO_ROWS = ("none", "masked", "undefined")

exp = vectorised(np.exp)


class HeadStrides(NamedTuple):
    """The strides of an array that is seen as [batch, head, position, last]."""

    batch: int
    head: int
    position: int
    last: int


class AttentionSizes(NamedTuple):
    kv_heads: int
    group: int  # how many heads of queries share one head of keys and values
    length: int  # the number of queries in a head
    keys: int
    key_size: int  # the features of a query or a key
    value_size: int
    past: int  # query i sees the keys up to `i + past`
    zero_rows: int  # a position in _ZERO_ROWS
    has_bool_mask: int


@functools.cache
def _product(lanes: int, vectors: int) -> Callable[..., None]:
    block_width, mr = VECTORS * lanes, min((host.VECTOR_REGISTERS - vectors - 1) // vectors, MOST_MR)
    sum_count, add_product = mr * vectors, rank_1_update(lanes, vectors)

    @outlined
    def multiply(
        left: Pointer, row_stride: int, k_stride: int, rows: int, k: int, panel: Pointer, out: Pointer, keep: Pointer
    ) -> None:
        """Computes `out = out * keep + left @ panel`, where a null `keep` means 0. `out` needs MOST_MR spare rows."""
        sums, starts = local(zeros(out, lanes), sum_count), local(left, mr)
        for top in range(0, rows, mr):
            for r in range(mr):
                starts[r] = opaque(left + min(top + r, rows - 1) * row_stride)
            for i in range(sum_count):
                sums[i] = zeros(out, lanes)
            at, row, end = 0, panel, address_of(panel + k * block_width)
            while address_of(row) != end:
                add_product(sums, mr, starts, at, row)
                at, row = opaque(at + k_stride), opaque(row + block_width)
            for r in range(mr):
                for v in range(vectors):
                    place, total = out + ((top + r) * block_width + v * lanes), sums[r * vectors + v]
                    if address_of(keep):
                        total = fma(load(place, lanes), load(keep + v * lanes, lanes), total)
                    store(place, total)

    return multiply


@functools.cache
def _attention_task(dtype: DType) -> Task:
    lanes = host.lanes(dtype)
    block_width, lowest, zero, one = VECTORS * lanes, dtype.type(-np.inf), dtype.type(0), dtype.type(1)
    by_one, by_two, by_three = (_product(lanes, vectors) for vectors in (1, 2, 3))

    @inlined
    def multiply(
        vectors: int,
        left: Pointer,
        row_stride: int,
        k_stride: int,
        rows: int,
        k: int,
        panel: Pointer,
        out: Pointer,
        keep: Pointer,
    ) -> None:
        if vectors == 3:
            by_three(left, row_stride, k_stride, rows, k, panel, out, keep)
        elif vectors == 2:
            by_two(left, row_stride, k_stride, rows, k, panel, out, keep)
        else:
            by_one(left, row_stride, k_stride, rows, k, panel, out, keep)

    @inlined
    def add_mask(
        scores: Pointer,
        keys: int,
        count: int,
        places: Pointer,
        first: int,
        key_stride: int,
        mask: Pointer,
        is_bool: int,
    ) -> None:
        """`places` has the row of the mask for each query. If all have the same row, whole vectors are masked."""
        flags, is_shared = pointer_to(mask, np.uint8), True
        for q in range(count):
            is_shared &= places[q] == places[0]
        for q in range(1 if is_shared else count):
            for j in range(keys):
                at = places[q] + (first + j) * key_stride
                bias = (zero if flags[at] else lowest) if is_bool else mask[at]
                if is_shared:
                    for lane in range(0, count, lanes):
                        store(scores + (j * block_width + lane), load(scores + (j * block_width + lane), lanes) + bias)
                else:
                    scores[j * block_width + q] += bias

    @inlined
    def weigh(scores: Pointer, keys: int, largest: Pointer, total: Pointer, keep: Pointer) -> None:
        """Turns the scores of a vector of queries into weights. `keep` gets the factor for their earlier sums."""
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
        begin: int,
        end: int,
        arrays: tuple[Pointer, ...],
        strides: tuple[HeadStrides, ...],
        sizes: AttentionSizes,
        scale: Scalar,
    ) -> None:
        q_array, k_array, v_array, mask, y_array, scores = arrays
        absent = pointer_to(0, scores)
        of_q, of_k, of_v, of_y, of_mask = strides
        queries = scores + (KEYS_AT_ONCE + MOST_MR) * block_width
        results = queries + sizes.key_size * block_width
        largest, total, keep = local(zero, block_width), local(zero, block_width), local(zero, block_width)
        limits, in_mask, in_y = local(np.int32, block_width), local(np.int64, block_width), local(np.int64, block_width)
        blocks, past = ceil_div(sizes.group * sizes.length, block_width), min(sizes.past, _MOST_KEYS)
        for item in range(begin, end):
            pair, block = divmod(item, blocks)
            b, kv_head = divmod(pair, sizes.kv_heads)
            count = min(sizes.group * sizes.length - block * block_width, block_width)
            vectors = ceil_div(count, lanes)
            for q in range(vectors * lanes):  # the spare lanes repeat the last query
                position, member = divmod(block * block_width + min(q, count - 1), sizes.group)
                head = kv_head * sizes.group + member
                source = q_array + (b * of_q.batch + head * of_q.head + position * of_q.position)
                for d in range(sizes.key_size):
                    queries[d * block_width + q] = source[d] * scale
                in_mask[q] = b * of_mask.batch + head * of_mask.head + position * of_mask.position
                in_y[q] = b * of_y.batch + head * of_y.head + position * of_y.position
                limits[q], largest[q], total[q] = max(min(position + past, sizes.keys - 1), -1), lowest, zero
            own_k = k_array + (b * of_k.batch + kv_head * of_k.head)
            own_v = v_array + (b * of_v.batch + kv_head * of_v.head)
            for first in range(0, max(limits[count - 1] + 1, 1), KEYS_AT_ONCE):
                keys = min(limits[count - 1] + 1 - first, KEYS_AT_ONCE)
                key_rows, value_rows = own_k + first * of_k.position, own_v + first * of_v.position
                multiply(vectors, key_rows, of_k.position, 1, keys, sizes.key_size, queries, scores, absent)
                if address_of(mask):
                    add_mask(scores, keys, count, in_mask, first, of_mask.last, mask, sizes.has_bool_mask)
                for lane in range(0, count, lanes):
                    for j in range(max(limits[lane] + 1 - first, 0), keys):
                        is_seen = load(limits + lane, lanes) >= splat(np.int32(first + j), lanes)
                        place = scores + (j * block_width + lane)
                        store(place, select(is_seen, load(place, lanes), lowest))
                    weigh(scores + lane, keys, largest + lane, total + lane, keep + lane)
                earlier = keep if first else absent
                multiply(vectors, value_rows, 1, of_v.position, sizes.value_size, keys, scores, results, earlier)
            for q in range(count):
                is_zero = (sizes.zero_rows > 0 and total[q] == 0) or (sizes.zero_rows > 1 and not total[q] > 0)
                target, factor = y_array + in_y[q], one / total[q]
                for e in range(sizes.value_size):
                    target[e] = zero if is_zero else results[e * block_width + q] * factor

    return attend


def _mask_strides(shape: tuple[Dim, ...], now: tuple[int, ...]) -> HeadStrides:
    strides = [stride if size > 1 else 0 for size, stride in zip(now, c_strides(shape))]  # type: ignore[arg-type]
    return HeadStrides(*[0] * (4 - len(shape)), *strides)


def _takes_view(typed: Typed, slot: int, access: Access) -> bool:
    """A Transpose or a Slice is absorbed if the features stay adjacent, except on the mask."""
    return slot != 3 and bool(access.columns or (access.axes and access.axes[-1] == len(access.axes) - 1))


@planner("Attention", device="cpu")
@takes_accesses(_takes_view)
def plan_attention(call: Call) -> Launch | None:
    attrs, dtype, mask = call.attrs, call.inputs[0].dtype, call.inputs[3]
    heads = [attrs["q_num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"], attrs["q_num_heads"]]
    accesses = [call._access(slot) for slot in (0, 1, 2, 4)]

    def views(of: Call) -> list[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """Returns the sizes and strides of Q, K, V and Y, each as [batch, head, position, feature]."""
        seen = [access.view(x.shape) for x, access in zip((*of.inputs[:3], *of.outputs), accesses)]
        return [by_heads(shape, count, strides) for (shape, strides, _), count in zip(seen, heads)]

    ((batch, heads_now, length_now, key_size), _), ((_, kv_heads_now, keys_now, value_size), _) = views(call)[::2]
    if keys_now > _MOST_KEYS:
        return None
    # The step can take any size as a symbol but those of the features, which decide the scratch and the default scale.
    is_symbolic = call._symbolic and not any(isinstance(shape[3], Size) for shape, _ in views(call._symbolic))
    described = call._symbolic if is_symbolic else call
    (_, all_heads, length, _), (_, kv_heads, keys, _) = (shape for shape, _ in views(described)[:2])
    past = described.attrs["past"] if attrs["is_causal"] else _MOST_KEYS
    options = _ZERO_ROWS.index(attrs["zero_rows"]), int(bool(mask and mask.dtype.kind == "b"))
    sizes = AttentionSizes(kv_heads, all_heads // kv_heads, length, keys, key_size, value_size, past, *options)
    strides = [HeadStrides(*own) for _, own in views(described)]
    strides.append(_mask_strides(described.inputs[3].shape, mask.shape) if mask else HeadStrides(0, 0, 0, 0))
    block_width = VECTORS * host.lanes(dtype)
    scratch = thread_scratch(call, (KEYS_AT_ONCE + key_size + value_size + 2 * MOST_MR) * block_width, dtype)
    with np.errstate(over="ignore"):
        scale = dtype.type(1 / math.sqrt(max(key_size, 1)) if attrs["scale"] is None else attrs["scale"])
    step = Step(
        _attention_task(dtype),
        described.inputs[0].shape[0] * kv_heads * ceil_div(sizes.group * length, block_width),
        (*(Buffer(slot, dtype, (call._access(slot).columns or [0])[0]) for slot in range(5)), scratch),
        tuple(strides),
        sizes,
        scale,
        flops=2
        * batch
        * max(heads_now * length_now, block_width)
        * size_class(keys_now)
        * (key_size + value_size + 16),
        typical_count=batch * kv_heads_now * ceil_div(heads_now // kv_heads_now * length_now, block_width),
    )
    program = Program([step], call.threads)
    return call._serving_class(program.at) if is_symbolic else program

"""Im2Col and Col2Im, which PyTorch calls unfold and fold.

In both storage orders the columns are a sequence of *segments*, each of which samples one row of the image along its
last spatial axis. In NCHW a segment is a row of outputs at one tap of the kernel, and in NHWC it is a row of taps at
one output. So one loop serves both, with the roles of taps and outputs swapped.

A result that is too large for the caches is built in a buffer on the stack, the *stage*, and streamed out from there.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opframe.runtime.call import Call
from opframe.runtime.registry import planner
from opframe.schema.size import ceil_div
from opframe.schema.tensor import ArrayType

from .copying import runs, tiles
from .copying.runs import LINE, VECTOR, add_each, clear_run, copy_run, line_aligned, run_adder, stream_run
from .native import host
from .native.frontend import inlined, outlined
from .native.simd import address_of, fence, load, local, pointer_to, prefetch, store, stream
from .native.tasks import Buffer, Step, Task, task
from .native.threads import Program
from .native.values import Pointer

STAGE_BYTES = 128 << 10
FLUSH_BYTES = 2 << 10
BAND_BYTES = 32 << 10
_STAGE_ROOM = STAGE_BYTES + FLUSH_BYTES + 3 * LINE


class ColumnWalk(NamedTuple):
    """Segments come in the order (image, major, shift, minor), where an NCHW image is one channel.

    For a two-dimensional image, the indices are:

                major        shift           minor        sample
        NCHW    tap's row    tap's column    output row   output column
        NHWC    output row   output column   tap's row    tap's column

    With more dimensions, `major` and `minor` count through all spatial axes but the last.

    Sample i of a segment is the pixel `shift * spacing + i * stride - pad` of the image's row `rows[major, minor]`.
    A row of -1, like a pixel outside the row, is padding.
    """

    majors: int
    shifts: int
    minors: int
    samples: int
    spacing: int
    stride: int
    pad: int
    rows: Pointer
    height: int  # rows in an image
    width: int  # pixels in a row
    pixel: int  # elements in a pixel


def _walk(call: Call, image: ArrayType, scale: int) -> tuple[int, ColumnWalk]:
    """The number of images, and the walk. It counts `scale` elements for each of the array's, such as its bytes."""
    window = call.window
    taps, outputs = list(zip(window.kernel, window.dilation)), list(zip(window.output, window.stride))
    if call.attrs["order"] == "NCHW":
        images, pixel, slow, fast = image.shape[0] * image.shape[1], scale, taps, outputs
    else:
        images, pixel, slow, fast = image.shape[0], image.shape[-1] * scale, outputs, taps
    rows = np.zeros((1, 1), np.int64)
    for size, pad, major, minor in zip(window.size[:-1], window.pad_begin, slow, fast):
        at = np.add.outer(np.arange(major[0]) * major[1], np.arange(minor[0]) * minor[1] - pad)[:, None]
        above = rows[:, None, :, None]
        rows = np.where((above >= 0) & (at >= 0) & (at < size), above * size + at, -1)
        rows = rows.reshape(rows.shape[0] * major[0], -1)
    (shifts, spacing), (samples, stride) = slow[-1], fast[-1]
    return images, ColumnWalk(
        majors=rows.shape[0],
        shifts=shifts,
        minors=rows.shape[1],
        samples=samples,
        spacing=spacing,
        stride=stride if samples > 1 else 1,
        pad=window.pad_begin[-1],
        rows=np.ascontiguousarray(rows),
        height=math.prod(window.size[:-1]),
        width=window.size[-1],
        pixel=pixel,
    )


@inlined
def _inside(walk: ColumnWalk, shift: int) -> tuple[int, int, int]:
    """How many samples of a segment lie before the row, how many lie inside it, and the first pixel inside it."""
    first = shift * walk.spacing - walk.pad
    low, high = 0, walk.samples
    if first < 0:
        low = min((walk.stride - 1 - first) // walk.stride, high)
    if first + (high - 1) * walk.stride >= walk.width:
        high = max((walk.width - first + walk.stride - 1) // walk.stride, low)
    return low, high - low, first + low * walk.stride


@inlined
def _pieces(walk: ColumnWalk, count: int) -> tuple[int, int]:
    """The number and the length of the contiguous pieces that `count` samples make in the image."""
    return (1, count * walk.pixel) if walk.stride == 1 else (count, walk.pixel)


# Im2Col counts in bytes.


class _Segments(NamedTuple):
    """Consecutive segments, each with `inside` samples that are not padding."""

    number: int
    rows: Pointer
    row_bytes: int
    segment: int  # the bytes in a segment
    inside: int


@inlined
def _sample_pixels(source: Pointer, target: Pointer, batch: _Segments, walk: ColumnWalk) -> None:
    """Copy the samples of some segments as runs of bytes."""
    for minor in range(batch.number):
        if batch.rows[minor] >= 0:
            read, written = source + batch.rows[minor] * batch.row_bytes, target + minor * batch.segment
            pieces, length = _pieces(walk, batch.inside)
            for i in range(pieces):
                copy_run(read + i * walk.stride * length, written + i * length, length)


@functools.cache
def _sampler(width: int, stride: int, lanes: int) -> Callable[..., None]:
    """Make a function like `_sample_pixels` that uses the widest vector that fits in a segment, up to `lanes`.

    A `stride` of 0 means that the stride is read from the walk, and needs `lanes` to be 1.
    """
    narrower = _sampler(width, stride, lanes // 2) if lanes > 1 else _sample_nothing
    move = tiles.mover(tiles.CopyTile(tiles.gather, width, lanes, 1, stride if lanes > 1 else 1))
    moved = lanes * width

    @inlined
    def sample(source: Pointer, target: Pointer, batch: _Segments, walk: ColumnWalk) -> None:
        last, scale = batch.inside * walk.pixel - moved, stride if stride else walk.stride
        if last < 0:
            narrower(source, target, batch, walk)
            return
        for minor in range(batch.number):
            if batch.rows[minor] >= 0:
                read, written = source + batch.rows[minor] * batch.row_bytes, target + minor * batch.segment
                at = 0
                while at < last:
                    move(read + at * scale, written + at, 0, 0)
                    at = min(at + moved, last)
                move(read + last * scale, written + last, 0, 0)

    return sample


@inlined
def _sample_nothing(source: Pointer, target: Pointer, batch: _Segments, walk: ColumnWalk) -> None:
    pass


@inlined
def _drain(stage: Pointer, filled: int, target: Pointer, skipped: int) -> int:
    """Stream out the stage's whole cache lines, and move what remains to its start. Return how many bytes have left it.

    The first `skipped` bytes are not written, since that part of the target belongs to another item.
    """
    at = 0
    if skipped:
        copy_run(stage + skipped, target + skipped, LINE - skipped)
        at = LINE
    while at + LINE <= filled:
        stream(target + at, load(stage + at, LINE))
        at += LINE
    store(stage, load(stage + at, LINE))
    return at


@functools.cache
def _unfolder(sample: Callable[..., None], streamed: bool) -> Task:
    @outlined
    def fill(source: Pointer, target: Pointer, batch: _Segments, walk: ColumnWalk, low: int, shifts: int) -> None:
        """Write the segments of `batch` for `shifts` shifts in a row. Each starts with `low` samples of padding."""
        padded = batch.inside < walk.samples
        for minor in range(batch.number):
            padded |= batch.rows[minor] < 0
        size = batch.number * batch.segment
        if padded and batch.segment < runs.LONG_RUN:  # one long clear is cheaper than two for each segment
            clear_run(target, shifts * size)
        elif padded:
            for i in range(shifts * batch.number):
                place = target + i * batch.segment
                end = (low + batch.inside) * walk.pixel if batch.rows[i % batch.number] >= 0 else 0
                clear_run(place, min(low * walk.pixel, end))
                clear_run(place + end, batch.segment - end)
        for shift in range(shifts):
            read = source + shift * walk.spacing * walk.pixel
            sample(read, target + (shift * size + low * walk.pixel), batch, walk)

    @task
    def unfold(begin: int, end: int, x: Pointer, col: Pointer, walk: ColumnWalk, lead: int, ahead_stride: int) -> None:
        """An item is all the minors of one shift.

        For each segment, `ahead_stride` more bytes of the image are prefetched, `lead` bytes ahead of those being read.
        """
        segment, row_bytes = walk.samples * walk.pixel, walk.width * walk.pixel
        most_minors = max(FLUSH_BYTES // segment, 1)
        most_shifts = max(most_minors // walk.minors, 1)
        last_whole = (walk.width - 1 + walk.pad - (walk.samples - 1) * walk.stride) // walk.spacing
        image, major = divmod(begin // walk.shifts, walk.majors)
        item, shift = begin, begin % walk.shifts
        target = col + begin * walk.minors * segment
        skipped = filled = address_of(target) & (LINE - 1)  # the stage mirrors the target's lines
        target += -skipped
        stage = line_aligned(local(np.uint8, _STAGE_ROOM)) if streamed else target
        fetched = wanted = 0
        while item < end:
            low, count, first = _inside(walk, shift)
            shifts = 1
            if count == walk.samples:
                shifts = min(most_shifts, last_whole + 1 - shift, walk.shifts - shift, end - item)
            pixels, rows = x + image * walk.height * row_bytes, walk.rows + major * walk.minors
            if streamed and (item == begin or major + shift == 0):
                fetched = wanted = lead + (major * walk.shifts + shift) * walk.minors * ahead_stride
            minor = 0
            while minor < walk.minors:
                batch = _Segments(min(most_minors, walk.minors - minor), rows + minor, row_bytes, segment, count)
                fill(pixels + first * walk.pixel, stage + filled, batch, walk, low, shifts)
                minor += batch.number
                filled += shifts * batch.number * segment
                wanted += shifts * batch.number * ahead_stride
                if streamed and filled >= FLUSH_BYTES // 2:
                    while fetched < wanted:
                        prefetch(pixels + fetched)
                        fetched += LINE
                    drained = _drain(stage, filled, target, skipped)
                    target, filled, skipped = target + drained, filled - drained, 0
            item += shifts
            shift += shifts
            if shift == walk.shifts:
                shift, major = 0, major + 1
                if major == walk.majors:
                    major, image = 0, image + 1
        if streamed:
            copy_run(stage + skipped, target + skipped, filled - skipped)
            fence()

    return unfold


@planner("Im2Col", device="cpu")
def plan_im2col(call: Call) -> Program:
    (x,), (col,) = call.inputs, call.outputs
    images, walk = _walk(call, x, x.dtype.itemsize)
    if walk.stride == 1:
        sample = _sampler(1, 1, VECTOR) if walk.samples * walk.pixel < runs.LONG_RUN else _sample_pixels
    elif walk.pixel not in (1, 2, 4, 8):
        sample = _sample_pixels
    else:
        sample = _sampler(walk.pixel, 2, VECTOR // walk.pixel) if walk.stride == 2 else _sampler(walk.pixel, 0, 1)
    streamed = col.nbytes >= runs.STREAM_BYTES and walk.samples * walk.pixel <= STAGE_BYTES
    items = images * walk.majors * walk.shifts
    # Prefetching starts just past the last row that the first major reads.
    lead = (int(walk.rows[0].max()) + 2) * walk.width * walk.pixel
    ahead_stride = ceil_div(x.nbytes, items * walk.minors) if x.nbytes <= col.nbytes and lead <= host.L2_BYTES else 0
    arrays = Buffer(0, np.uint8), Buffer(1, np.uint8)
    step = Step(_unfolder(sample, streamed), items, *arrays, walk, lead, ahead_stride, bytes=2 * col.nbytes)
    return Program([step], call.threads)


# Col2Im counts in elements.


@functools.cache
def _folder(lanes: int, spread: int) -> Task:
    """`spread` is the stride between the elements that one vector adds to: 1, 2, or 0 for any other."""
    add = run_adder(lanes, spread) if spread else add_each

    @task
    def fold(
        begin: int, end: int, col: Pointer, x: Pointer, walk: ColumnWalk, band: int, width: int, streamed: int
    ) -> None:
        """An item is `band` rows of an image. Terms are added in the columns' order, whatever the band."""
        segment, row_size = walk.samples * walk.pixel, walk.width * walk.pixel
        bands = ceil_div(walk.height, band)
        stage = pointer_to(line_aligned(local(np.uint8, _STAGE_ROOM)), x)
        for item in range(begin, end):
            image, top = item // bands, item % bands * band
            bottom = min(top + band, walk.height)
            target, size = x + (image * walk.height + top) * row_size, (bottom - top) * row_size * width
            sums = stage if streamed else target
            clear_run(pointer_to(sums, np.uint8), size)
            for major in range(walk.majors):
                rows = walk.rows + major * walk.minors
                start, stop = 0, walk.minors
                while start < stop and not top <= rows[start] < bottom:
                    start += 1
                while start < stop and not top <= rows[stop - 1] < bottom:
                    stop -= 1
                for shift in range(walk.shifts if start < stop else 0):
                    low, count, first = _inside(walk, shift)
                    segments = ((image * walk.majors + major) * walk.shifts + shift) * walk.minors
                    for minor in range(start, stop):
                        if rows[minor] < 0:
                            continue
                        terms = col + ((segments + minor) * segment + low * walk.pixel)
                        place = sums + ((rows[minor] - top) * row_size + first * walk.pixel)
                        if spread != 1:
                            add(terms, place, count, walk.stride)
                            continue
                        pieces, length = _pieces(walk, count)
                        for i in range(pieces):
                            add(terms + i * length, place + i * length * walk.stride, length, 1)
            if streamed:
                stream_run(pointer_to(sums, np.uint8), pointer_to(target, np.uint8), size)
        fence()

    return fold


@planner("Col2Im", device="cpu", dtypes="float")
def plan_col2im(call: Call) -> Program:
    col, (x,) = call.inputs[0], call.outputs
    images, walk = _walk(call, x, 1)
    row_bytes = walk.width * walk.pixel * x.dtype.itemsize
    # Every band scans the table of rows, so a tall image takes few bands; but each thread needs some.
    bands = max(min(ceil_div(walk.height * row_bytes, BAND_BYTES), 64), ceil_div(4 * call.threads, images))
    band = ceil_div(walk.height, bands)
    streamed = col.nbytes >= runs.STREAM_BYTES and band * row_bytes <= STAGE_BYTES and 4 * x.nbytes >= runs.STREAM_BYTES
    spread = 1 if walk.stride == 1 or walk.pixel > 1 else 2 if walk.stride == 2 else 0
    arrays = Buffer(0, x.dtype), Buffer(len(call.inputs), x.dtype)
    fold, items = _folder(host.lanes(x.dtype), spread), images * ceil_div(walk.height, band)
    step = Step(fold, items, *arrays, walk, band, x.dtype.itemsize, int(streamed), bytes=2 * col.nbytes)
    return Program([step], call.threads)

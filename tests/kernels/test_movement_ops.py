import itertools

import numpy as np
import pytest

from opframe import ops
from opframe_kernels.cpu.native import host


def numbered(shape, dtype="float32"):
    numbers = np.arange(np.prod(shape, dtype=int)) % 251 + 1
    return (numbers % 7 < 3 if dtype == "bool" else numbers).astype(dtype).reshape(shape)


def check(op, inputs, expected, **attrs):
    memory = np.ones(expected.size + 130, expected.dtype)
    out = memory[65:-65].reshape(expected.shape)
    out[...] = expected == 0  # unlike the result everywhere, so that an element which is not written shows
    op(*inputs, out=out, **attrs)
    assert np.array_equal(out, expected), ([x.shape for x in inputs], attrs)
    assert (memory[:65] == 1).all() and (memory[-65:] == 1).all()


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64", "complex128"])
def test_every_permutation_of_a_strided_view(dtype):
    x = numbered((3, 10, 1, 9), dtype)[::-1, ::2]
    for axes in itertools.permutations(range(4)):
        check(ops.Transpose, [x], x.transpose(axes), axes=axes)
    check(ops.Identity, [x], x)
    check(ops.Transpose, [x[0, 0, 0, 0, ...]], x[0, 0, 0, 0, ...])


def test_order_switches():
    x = numbered((2, 3, 5, 7))
    check(ops.NCHW2NHWC, [x], x.transpose(0, 2, 3, 1))
    check(ops.NHWC2NCHW, [x], x.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 8])
def test_channel_shuffle_with_every_remainder(order, group):
    for per_group in range(1, 2 * host.lanes("float32") + 2):
        x = numbered((2, group * per_group, 3))
        y = x.reshape(2, group, per_group, 3).swapaxes(1, 2).reshape(x.shape)
        if order == "NHWC":
            x, y = x.swapaxes(1, 2).copy(), y.swapaxes(1, 2).copy()
        check(ops.ChannelShuffle, [x], y, group=group, order=order)
        check(ops.ChannelShuffleGradient, [y], x, group=group, order=order)


def test_expand():
    for shape in (), (1,), (19,), (4, 1), (3, 1, 1), (3, 1, 19):
        x = numbered(shape)
        check(ops.Expand, [x], np.broadcast_to(x, (3, 4, 19)), shape=(3, 4, 19))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_concat_of_empty_strided_and_very_many_inputs(axis):
    parts = [np.moveaxis(numbered((size % 4, 3, 9)) + size, 0, axis) for size in range(70)]
    check(ops.Concat, parts, np.concatenate(parts, axis), axis=axis)


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_slice_and_its_gradient(step):
    x = numbered((5, 40))
    for start, end in (1, 38), (-2, 1), (3, 3), (0, 99):
        index = (slice(start, end, step),) * 2
        attrs = {"starts": (start,) * 2, "ends": (end,) * 2, "steps": (step,) * 2}
        check(ops.Slice, [x], x[index], **attrs)
        dx = np.zeros_like(x)
        dx[index] = x[index]
        check(ops.SliceGradient, [x[index], x], dx, **attrs)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_crops_and_then_grows_by_many_periods(mode):
    rng = np.random.default_rng(0)
    fill = {"constant_values": 7} if mode == "constant" else {}
    for _ in range(60):
        x = numbered(rng.integers(3, 7, rng.integers(1, 4)))
        pads = rng.choice([-1, -1, 0, 1, 2, 5, 23], (x.ndim, 2))
        cropped = x[tuple(slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, pads))]
        expected = np.pad(cropped, np.maximum(pads, 0), mode, **fill)
        check(ops.Pad, [x], expected, pads=pads.T.ravel().tolist(), mode=mode, value=7)


def test_pad_of_an_empty_input():
    check(ops.Pad, [numbered((0, 3))], np.full((2, 4), 7, np.float32), pads=(1, 0, 1, 1), value=7)


@pytest.mark.parametrize("index_type", ["int32", "int64"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_and_its_gradient(index_type, axis):
    rng = np.random.default_rng(axis)
    for shape, picks in itertools.product([(3, 5, 11), (300, 4, 70)], [(), (0,), (7,), (2, 9)]):
        x = numbered(shape)
        indices = rng.integers(-shape[axis], shape[axis], picks).astype(index_type)
        y = np.take(x, indices, axis)
        check(ops.Gather, [x, indices], y, axis=axis)
        dx = np.zeros_like(x)
        np.add.at(dx, (slice(None),) * axis + (indices,), y)
        check(ops.GatherGradient, [y, indices, x], dx, axis=axis)


@pytest.mark.slow
def test_offsets_beyond_32_bits():
    side = 46_400
    x = np.resize(numbered((251 * 257,), "uint8"), (side, side))
    assert x.size > 2**31
    y = ops.Transpose(x)
    for row in 0, 1, side // 2, side - 2, side - 1:
        assert np.array_equal(y[row], x[:, row]) and np.array_equal(y[:, row], x[row])
    del y
    image = x[: side // 2 + 1]
    col = ops.Im2Col(image[None, None], kernel=(1, 2), pad=(0, 1, 0, 0))
    assert col.size > 2**31
    assert np.array_equal(col[0, 1, -50:], image[-50:])
    assert np.array_equal(col[0, 0, -50:, 1:], image[-50:, :-1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_pad_value_past_the_largest_float_is_infinite(dtype):
    assert ops.Pad(np.ones(1, dtype), pads=[1, 0], value=-1e300).tolist() == [-np.inf, 1]

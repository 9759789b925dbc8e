"""The gradient of a tensor that many ops read: right, and linear in time and memory."""

import math

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe.schema.size import substitute

END = 2**63 - 1


def cut(start, end, axis=0, step=None):
    return lambda x: ops.Slice(x, starts=start, ends=end, axes=axis, steps=step)


def random_reader(rng, shape):
    """A function of an array or a blob of rank 3."""
    axis = int(rng.integers(3))
    if rng.random() < 0.25 and shape[axis]:
        indices = rng.integers(-shape[axis], shape[axis], rng.integers(1, 3, rng.integers(3)))
        indices = indices.astype(rng.choice(["int32", "int64"]))
        return lambda x: ops.Gather(x, indices, axis=axis)
    if rng.random() < 0.1 and shape[axis] > 1:
        return lambda x: ops.Split(x, axis=axis, split=(1, 1, x.shape[axis] - 2))[1]
    axes = rng.permutation(3)[: rng.integers(1, 4)]
    steps, starts = rng.choice([1, 1, 1, 2, -1], len(axes)), rng.integers(-6, 6, len(axes))
    ends = [END if rng.random() < 0.15 else int(end) for end in starts + steps * rng.integers(0, 4, len(axes))]
    return cut(starts, ends, axes, steps)


@pytest.mark.parametrize("declared", [None, ("A", "B", "C")])
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_slices_and_gathers_sums_rightly(seed, declared):
    rng = np.random.default_rng(seed)
    shape = (7, 8, 6) if seed % 3 else tuple(rng.integers(0, 4, 3).tolist())
    net, places = of.Net(), np.arange(math.prod(shape)).reshape(shape)
    x = net.input("x", declared or shape, "float64")
    ys, seeds, feeds, expected = [], [], {"x": np.zeros(shape)}, np.zeros(places.size)
    for i in range(rng.integers(2, 30)):
        read = random_reader(rng, shape)
        ys.append(read(x))
        seeds.append(net.input(f"dy{i}", ys[-1].shape, "float64"))
        feeds[f"dy{i}"] = upstream = rng.integers(1, 99, read(places).shape).astype("float64")
        np.add.at(expected, read(places), upstream)
    net.output("dx", of.grad(ys, x, seed=seeds))
    np.testing.assert_array_equal(of.compile(net)(feeds)["dx"], expected.reshape(shape), strict=True)


def cost(net, shapes):
    """The arena's bytes, and the bytes that all steps of a run write."""
    plan = of.compile(net)._plan_for(shapes)
    written = sum(one.type.nbytes for step in plan.schedule.steps for one in step.writes)
    return plan.layout.size, substitute(written, plan.sizes)


STEPS, ROW = 64, 256
READERS = {
    "rows": lambda t: cut(t, t + 1),
    "from the end": lambda t: cut(-t - 2, -t - 1),
    "overlapping": lambda t: cut(t, t + 3),
    "with gaps": lambda t: cut(t // 2 * 2, t // 2 * 2 + 1),
    "strided": lambda t: cut(t, t + 4, step=2),
    "part of a row": lambda t: cut((t, 1), (t + 1, END), (0, 2)),
    "tiles": lambda t: cut((t // 8 * 8, t % 8 * 32), (t // 8 * 8 + 8, t % 8 * 32 + 32), (0, 2)),
    "Gather": lambda t: lambda x: ops.Gather(x, t),
    "Split": lambda t: lambda x: ops.Split(x, split=(t, 1, x.shape[0] - t - 1))[1],
}


@pytest.mark.parametrize("declared", [(STEPS, 2, ROW), (STEPS, "N", ROW), ("T", "N", "C")])
@pytest.mark.parametrize("reader", READERS)
def test_many_slices_cost_a_few_passes_over_their_tensor(reader, declared):
    net = of.Net()
    x = net.input("x", declared)
    ys = [READERS[reader](t)(x) for t in range(STEPS)]
    net.output("dx", of.grad(ys, x, seed=ys))
    arena, written = cost(net, {"x": (STEPS, 2, ROW)})
    whole = STEPS * 2 * ROW * 4
    assert arena <= 8 * whole and written <= 14 * whole


@pytest.mark.parametrize("declared", [f"{STEPS} * W", "N"])
def test_many_slices_of_a_symbolic_width_cost_a_few_passes_too(declared):
    net = of.Net()
    x = net.input("x", (declared, 2))
    width = x.shape[0] // STEPS
    ys = [x[t * width : (t + 1) * width] for t in range(STEPS)]
    net.output("dx", of.grad(ys, x, seed=ys))
    # Ops are counted, since one fused loop could add all the slices' gradients and still write few bytes.
    assert sum(op.outputs[0].shape == x.shape for op in net.ops) <= 4
    run = of.compile(net)
    for length in (0, STEPS, 3 * STEPS) if declared != "N" else (5, 3 * STEPS + 5):
        values = np.arange(2 * length, dtype="float32").reshape(-1, 2)
        expected = values * (np.arange(length) < length // STEPS * STEPS)[:, None]
        np.testing.assert_array_equal(run({"x": values})["dx"], expected)


def test_slices_that_together_are_much_larger_than_their_tensor_are_not_all_kept():
    net = of.Net()
    x = net.input("x", (256, ROW))
    total = sum(ops.ReduceSum(cut(t, t + 64)(x)) * t for t in range(192))
    net.output("dx", of.grad(total, x))
    assert cost(net, {"x": x.shape})[0] <= 20 * 256 * ROW * 4  # all the slices come to 48


def test_more_slices_of_a_symbolic_axis_than_one_size_can_add_up():
    net = of.Net()
    x = net.input("x", ("T",))
    ys = [cut(t, t + 1)(x) for t in range(1100)]
    assert of.grad(ys, x, seed=ys).shape == ("T",)


def test_the_partials_of_a_weight_are_not_all_alive_at_once():
    def arena(steps):
        net = of.Net()
        h, w = net.input("h", (1, ROW)), net.input("w", (ROW, ROW))
        for _ in range(steps):
            h = ops.Tanh(h @ w)
        net.output("dw", of.grad(h, w, seed=h))
        return cost(net, {"h": (1, ROW), "w": (ROW, ROW)})[0]

    assert arena(120) < arena(40) + 2 * ROW * ROW * 4


def test_merged_slices_differentiate_again():
    def gradient(x):
        ys = [ops.Sin(cut(t, t + 2)(x)) for t in range(5)] + [ops.Sin(ops.Gather(x, -1))]
        return of.grad(ys, x, seed=ys)

    assert not of.gradcheck(gradient, np.linspace(0, 1, 12).reshape(6, 2)).kinks

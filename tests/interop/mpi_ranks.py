"""What test_mpi.py runs on each rank: `python mpi_ranks.py FOLDER SCENARIO...`."""

import functools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import opframe as of
from opframe import ops
from opframe.interop import mpi
from opframe.interop.mpi import data_parallel

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank
X, Y = np.random.default_rng(9).normal(size=(7, 3)), np.random.default_rng(8).normal(size=(7, 2))


def regression(seed, optimizer=of.optim.adam, middle=lambda x: x):
    rng, net = np.random.default_rng(seed), of.Net()
    x, y = net.input("x", ("N", 3), "float64"), net.input("y", ("N", 2), "float64")
    hidden = middle(ops.Tanh(ops.FC(x, net.param("w1", rng.normal(size=(4, 3))))))
    error = ops.FC(hidden, net.param("w2", rng.normal(size=(2, 4)))) * net.param("gain", 1.0 + seed) - y
    net.output("hidden", hidden)
    # Of an empty shard, the mean is NaN, and so is the gradient of the second factor.
    loss = ops.ReduceMean(error * error, keepdims=False) * net.param("weight", 1.0)
    optimizer(loss, lr=net.input("lr", (), "float64"), weight_decay=0.1)
    return net


def train(net, rows=slice(None), steps=3):
    step = of.compile(net)
    return [step({"x": X[rows], "y": Y[rows], "lr": 0.05}) for _ in range(steps)]


def assert_same_params(net, expected):
    for name, value in expected.params.items():
        np.testing.assert_allclose(net.params[name], value, rtol=1e-10, atol=1e-12, err_msg=name)


def shard(first_rows):
    return [slice(first_rows), slice(first_rows, None)][RANK]


def collectives(folder):
    mine = np.arange(4.0) + 10 * RANK
    assert ops.Allreduce(mine[::-1]).tolist() == [16, 14, 12, 10]
    assert ops.Broadcast(np.array(RANK == 1), root=1).item() is True
    net = of.Net()
    x = net.input("x", (4,), "float64")
    net.output("sum", of.grad(ops.Allreduce(x), x, seed=mine))
    net.output("root", of.grad(ops.Broadcast(x, root=1), x, seed=mine))
    found = of.compile(net)({"x": mine})
    assert found["sum"].tolist() == [10, 12, 14, 16] and found["root"].tolist() == (RANK * found["sum"]).tolist()


def shards(folder):
    cores = len(os.sched_getaffinity(0))
    train(whole := regression(0))
    for first_rows, mpi.BUCKET_BYTES, buckets in [(0, 64, 3), (7, 1 << 20, 1), (2, 1 << 20, 1)]:
        net = data_parallel(regression(seed=RANK))
        train(net, shard(first_rows))
        assert_same_params(net, whole)
        assert sum(op.type == "Allreduce" for op in net.ops) == buckets + 1  # and one for the batch's size
    assert of.get_num_threads() == max(1, cores // 2)


def clipping(folder):
    optimizer = functools.partial(of.optim.sgd, clip_norm=0.1)
    train(whole := regression(0, optimizer))
    train(net := data_parallel(regression(RANK, optimizer)), shard(2))
    assert_same_params(net, whole)


def resuming(folder):
    train(whole := regression(0), steps=6)
    net = data_parallel(regression(seed=RANK))
    train(net, shard(3))
    if RANK == 0:
        net.save(folder / "checkpoint.safetensors")
    WORLD.Barrier()
    for wrap in (lambda net: net, data_parallel, lambda net: data_parallel(data_parallel(net))):
        resumed = wrap(of.load(folder / "checkpoint.safetensors"))
        assert [op.type for op in resumed.ops].count("Allreduce") == 2
        train(resumed, shard(5))
        assert_same_params(resumed, whole)


def communicators(folder):
    train(alone := regression(RANK), shard(3))
    net = data_parallel(data_parallel(regression(0)), WORLD.Split(color=RANK))
    for name, value in regression(RANK).params.items():
        net.params[name] = value
    train(net, shard(3))
    assert_same_params(net, alone)
    train(whole := regression(1))
    train(net := data_parallel(regression(RANK), WORLD.Split(key=-RANK)), shard(3))
    assert_same_params(net, whole)
    with pytest.raises(of.DeviceError, match="needs data_parallel"):
        ops.Allreduce(X, comm="of another job")
    odd = regression(0)
    odd.param("odd", np.zeros(RANK + 1))
    with pytest.raises(of.GraphError, match=r"'odd' is float64\[1\] on rank 0 and float64\[2\] on rank 1"):
        data_parallel(odd)


def noise_and_statistics(folder):
    def middle(x):
        scale, bias, mean, var = (x.net.param(name, np.ones(4), name < "m") for name in ("a", "b", "mean", "var"))
        _, new_mean, new_var = ops.SpatialBNTrain(x, scale, bias, mean, var, momentum=0)
        x.net.update(mean, new_mean)
        x.net.update(var, new_var)
        return ops.Dropout(x)

    net = data_parallel(data_parallel(regression(0, middle=middle)))
    assert [op.type for op in net.ops].count("RankLike") == 1
    expected = np.tanh(X @ net.params["w1"].T).mean(0)
    train(net, shard(2), steps=1)
    np.testing.assert_allclose(net.params["mean"], expected)
    masks = WORLD.allgather([run["hidden"] == 0 for run in train(net)])
    assert len({mask.tobytes() for of_rank in masks for mask in of_rank}) == 6
    first, second = WORLD.allgather({name: value.tobytes() for name, value in net.params.items()})
    assert first == second


def hand_written_updates(folder):
    """A gradient that feeds another one, and clipping, which is not linear."""

    def build():
        net = of.Net()
        x, a, b = net.input("x", ("N", 3), "float64"), net.param("a", np.ones(3)), net.param("b", np.ones(3) / 2)
        da, db = of.grad(ops.ReduceMean(ops.Tanh(x * (a + b * b))), [a, b])
        net.update(a, a - ops.Clip(da, -0.01, 0.01))
        net.update(b, b - db / ops.Sqrt(ops.ReduceSum(db * db)))
        return net

    of.compile(whole := build())({"x": X})
    of.compile(net := data_parallel(build()))({"x": X[shard(2)]})
    assert_same_params(net, whole)


def failing(folder):
    step = of.compile(data_parallel(regression(0)))
    step({"x": X[:, : 3 - RANK], "y": Y, "lr": 0.1})


def exiting(folder):
    step = of.compile(data_parallel(regression(0)))
    if RANK == 1:
        sys.exit("the data is gone")
    step({"x": X, "y": Y, "lr": 0.1})


def exiting_at_once(folder):
    if RANK == 1:
        sys.exit()
    data_parallel(regression(0))


def exiting_from_a_group(folder):
    group = WORLD.Split(key=-RANK)
    if RANK == 1:
        sys.exit()
    data_parallel(regression(0), group)


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        globals()[scenario](Path(sys.argv[1]))
        os.write(1, f"{scenario} passed on rank {RANK}\n".encode())

"""Data-parallel training that a killed job resumes. Run it alone, or as

    mpiexec -n 2 python examples/train_distributed.py --checkpoint digits.safetensors

Either way it ends at the weights that one process reaches on the whole batch, and checks that it has.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from sklearn.datasets import load_digits

import opframe as of
from opframe import ops
from opframe.interop.mpi import data_parallel

BATCH = 65  # odd, so two ranks get unequal shards


def build(seed):
    rng = np.random.default_rng(seed)
    net = of.Net("digits")

    def weights(name, *shape):
        return net.param(name, rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype("float32"))

    x = net.input("images", ("N", 1, 8, 8))
    x = ops.Tanh(ops.Conv(x, weights("conv1", 8, 1, 3, 3), pad=1))
    x = ops.Tanh(ops.Conv(x, weights("conv2", 16, 8, 3, 3), stride=2, pad=1))
    logits = ops.FC(ops.Reshape(x, shape=(0, 256)), weights("fc", 10, 256), name="logits")
    _, loss = ops.SoftmaxWithLoss(logits, net.input("labels", ("N",), "int64"))
    net.output("loss", loss)
    of.optim.sgd(loss, lr=0.05, momentum=0.9)
    return net


def shard(digits, step, rank=0, ranks=1):
    """A batch depends only on the step, so the ranks agree on it, and so does a resumed job."""
    rows = np.array_split(np.random.default_rng(step).choice(len(digits.target), BATCH, replace=False), ranks)[rank]
    return {"images": (digits.images[rows, None] / 16).astype("float32"), "labels": digits.target[rows]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    args = parser.parse_args()
    if args.every < 1:
        parser.error("--every must be 1 or more")
    comm, digits = MPI.COMM_WORLD, load_digits()

    # Only rank 0 needs to see the file: data_parallel hands its params, momentum included, to the others.
    resumes = comm.rank == 0 and args.checkpoint and args.checkpoint.exists()
    net = data_parallel(of.load(args.checkpoint) if resumes else build(seed=comm.rank))
    first = comm.bcast(net.metadata.get("step", 0))
    if resumes:
        print(f"Resuming after step {first}", flush=True)

    train = of.compile(net)
    for step in range(first + 1, args.steps + 1):
        loss = train(shard(digits, step, comm.rank, comm.size))["loss"]
        if comm.rank == 0 and (step % args.every == 0 or step == args.steps):
            if args.checkpoint:
                net.metadata["step"] = step
                net.save(args.checkpoint)
            print(f"step {step}: loss {loss:.4f} on rank 0 of {comm.size}", flush=True)
    if comm.rank != 0:
        return True

    alone = build(seed=0)
    train = of.compile(alone)
    for step in range(1, max(first, args.steps) + 1):
        train(shard(digits, step))
    gap = max(np.abs(net.params[name] - value).max() for name, value in alone.params.items())
    print(f"Largest difference from one process on the whole batch: {gap:.1e}")
    return gap < 1e-4


if __name__ == "__main__":
    raise SystemExit(not main())

"""Data-parallel training of the small ShuffleNet: several ranks of one thread each, against one such rank.

Run it without mpiexec; it launches itself. While rank 0 trains alone on the whole batch, the others sleep.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from harness import machine, print_table

import opframe as of

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shufflenet import batches, build


def measure(comm, batch, rounds):
    from opframe.interop.mpi import data_parallel

    whole = next(batches(batch))
    shard = {name: np.array_split(value, comm.size)[comm.rank] for name, value in whole.items()}
    alone, together = of.compile(build()), of.compile(data_parallel(net := build(seed=comm.rank)))

    def timed(step, feeds, takes_part=True):
        """Until the last rank is done. A barrier would spin, and so disturb the rank that works."""
        comm.Barrier()
        start = time.perf_counter()
        if takes_part:
            step(feeds)
        done = comm.Ibarrier()
        while not takes_part and not done.Test():
            time.sleep(0.002)
        seconds = time.perf_counter() - start
        done.Wait()
        return comm.allreduce([seconds if takes_part else 0])

    losses = [float(together(shard)["loss"]) for _ in range(5)]
    weights = comm.allgather(b"".join(value.tobytes() for value in net.params.values()))
    assert len(set(weights)) == 1 and losses[-1] < losses[0], "the ranks must learn, and learn the same"
    contenders = [(alone, whole, comm.rank == 0), (together, shard), (alone, shard)]
    times = [[max(timed(*contender)) for contender in contenders] for _ in range(rounds + 1)][1:]
    one, several, apart = (1e3 * statistics.median(column) for column in zip(*times))
    return batch, one, several, one / several, apart, one / apart


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.launched:
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        return subprocess.call([mpiexec, "-n", str(args.ranks), sys.executable, *sys.argv, "--launched"])
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    of.set_num_threads(1)
    rows = [measure(comm, batch, args.rounds) for batch in args.batches]
    if comm.rank == 0:
        print(f"{machine(1)} a rank. Median ms a step. Apart, each rank trains on its shard and sends nothing.\n")
        print_table(["batch", "1 rank", f"{comm.size} ranks", "speed-up", "apart", "speed-up apart"], rows)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())

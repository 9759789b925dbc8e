"""The machine's measured float32 FMA peak, on one thread and on all."""

import os

from harness import machine, print_table

from opframe_kernels.cpu.peak import fma_peak


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    print(machine(cores), end="\n\n")
    print_table(["threads", "GFLOP/s"], [[threads, fma_peak(threads) / 1e9] for threads in sorted({1, cores})])


if __name__ == "__main__":
    main()

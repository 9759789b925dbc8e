"""The machine's measured rate of float32 multiply-adds: the limit that dense kernels are compared with."""

import time

import numpy as np

from .native import host
from .native.simd import fma, load, local, store, zeros
from .native.tasks import Buffer, Step, task
from .native.threads import Program
from .native.values import Pointer

LANES = host.lanes("float32")
CHAINS = host.VECTOR_REGISTERS * 3 // 4  # so many independent sums are more than any core has in flight
ROUNDS = 4096
ITEMS_A_THREAD = 64
TRIALS = 40


@task
def _multiply_and_add(begin: int, end: int, values: Pointer) -> None:
    sums = local(zeros(values, LANES), CHAINS)
    half = zeros(values, LANES) + 0.5
    for chain in range(CHAINS):
        sums[chain] = load(values + chain * LANES, LANES)
    for _ in range((end - begin) * ROUNDS):
        for chain in range(CHAINS):
            sums[chain] = fma(sums[chain], half, half)
    for chain in range(CHAINS):
        store(values + chain * LANES, sums[chain])


def fma_peak(threads: int) -> float:
    """Returns the FLOP/s of `threads` threads in the best of a few dozen short trials."""
    items = ITEMS_A_THREAD * threads
    flops = 2 * LANES * CHAINS * ROUNDS * items
    values = np.ones((threads, CHAINS * LANES), np.float32)
    own_values = Buffer(0, values.dtype, per_thread=CHAINS * LANES)
    program = Program([Step(_multiply_and_add, items, own_values, flops=flops)], threads)
    seconds = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        program(values)
        seconds.append(time.perf_counter() - start)
    return flops / min(seconds)

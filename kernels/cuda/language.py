"""The small language that CUDA kernels are written in. `simulation` and `tracing` each implement it.

A kernel is a plain function. Under the simulator it runs in every thread. For a card it runs once, on
values that emit LLVM IR, so Python's `for` unrolls and its `if` picks a variant.
Arithmetic keeps its operands' type: a 32-bit index stays 32 bits, and no literal widens a float32.

Numbers have `+ - * / >> << & | ^ < <= > >=`. A kernel never branches on one, but uses these:

    thread(), block(), blocks()      where this thread is in the grid
    loop(start, stop, step)          a loop that runs on the device
    registers(starts)                a list whose items a loop may change
    where(c, a, b), equal(a, b)
    below(i, n)                      0 <= i < n
    constant(number, dtype), convert(value, dtype), index(value)
    high_product(i, multiplier)      the upper half of the product
    multiply_add(a, b, c)            a * b + c, rounded once on a card
    apply(op, *operands)             a primitive whose result has the dtype of its operands
    primitive(step, operands)        the primitive of a node of the loop IR
    shared(name, count, dtype)       a pointer to the block's shared memory
    barrier()                        CUDA's __syncthreads

A pointer has `load`, `store` and the atomic `combine`; `load_many` and `store_many` for aligned neighbours;
and `load_bits` and `store_bits`, which move such neighbours as one opaque value. Each takes a condition `ok`,
without which a store does nothing and a load gives 0.

Only `multiply_add` and MulAdd fuse a product and a sum, so a formula gives the same bits in every kernel.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from opframe.schema.size import ceil_div

from .compat import SIMULATED

if SIMULATED and not TYPE_CHECKING:
    from . import simulation as _backend
else:
    from . import tracing as _backend

thread, block, blocks, barrier, shared = (
    _backend.thread,
    _backend.block,
    _backend.blocks,
    _backend.barrier,
    _backend.shared,
)
loop, registers, where, equal, below = _backend.loop, _backend.registers, _backend.where, _backend.equal, _backend.below
constant, convert, index, high_product = _backend.constant, _backend.convert, _backend.index, _backend.high_product
multiply_add, apply, primitive = _backend.multiply_add, _backend.apply, _backend.primitive

Pointer: TypeAlias = _backend.DevicePointer
Scalar: TypeAlias = Any  # a number in a kernel: Python's or NumPy's under the simulator, and an `IrValue` for a card

# Every tile's size derives from these, so the simulator runs the same code on few threads.
THREADS, MOST_BLOCKS = (4, 2) if SIMULATED else (256, 1 << 16)
BUSY_BLOCKS = 2 if SIMULATED else 1024  # enough to fill a large card
IN_FLIGHT = 2 if SIMULATED else 4  # independent loads that a thread makes before it uses one


def divided(value: Scalar, power_of_two: int) -> tuple[Scalar, Scalar]:
    """Return the quotient and the remainder."""
    return value >> (power_of_two.bit_length() - 1), value & (power_of_two - 1)


def batches(count: Scalar, size: int) -> Iterator[list[tuple[Scalar, Scalar]]]:
    """Run a grid-stride loop that yields this thread's next `size` items, each with whether it is below `count`."""
    for first in loop(block() * (THREADS * size) + thread(), count, blocks() * (THREADS * size)):
        yield [(first, True), *((first + k * THREADS, first + k * THREADS < count) for k in range(1, size))]


def items(count: Scalar) -> Iterator[Scalar]:
    """Run a grid-stride loop over this thread's share of `range(count)`."""
    for ((item, _),) in batches(count, 1):
        yield item


def blocks_for(count: int, size: int = 1) -> int:
    """Return how many blocks cover `count` items when each thread takes `size`."""
    return ceil_div(count, THREADS * size)

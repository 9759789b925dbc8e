"""The words that kernels are written in.

A kernel is a plain function. Under the simulator it runs in every thread. For a card it runs once, on
values that emit LLVM IR, so Python's `for` unrolls and its `if` picks a variant.
Arithmetic keeps its operands' type: a 32-bit index stays 32 bits, and no literal widens a float32.

Numbers have `+ - * / >> << & | ^ < <= > >=`. A kernel never branches on one; it uses these:

    thread(), block(), blocks()      where this thread is in the grid
    loop(start, stop, step)          a loop that runs on the device
    registers(starts)                a list whose items a loop may change
    where(c, a, b), equal(a, b)
    below(i, n)                      0 <= i < n
    constant(number, dtype), convert(value, dtype), index(value)
    high_product(i, multiplier)      the upper half of the product
    multiply_add(a, b, c)            a * b + c, rounded once on a card
    apply(op, *operands)             a primitive whose result has the dtype of its operands
    primitive(step, operands)        the primitive of any node
    evaluate(formula, operands)
    shared(name, count, dtype)       a pointer to the block's shared memory
    barrier()

A pointer has `load`, `store` and the atomic `combine`; `load_many` and `store_many` for aligned neighbours;
and `load_run` and `store_run`, which move them as bits. Each does nothing, or gives 0, unless its `ok` holds.

Only `multiply_add` and MulAdd fuse a product and a sum, so a formula gives the same bits in every kernel.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from opframe.schema.size import ceil_div

from .compat import SIMULATED

if SIMULATED and not TYPE_CHECKING:
    from . import simulation as _words
else:
    from . import tracing as _words

thread, block, blocks, barrier, shared = _words.thread, _words.block, _words.blocks, _words.barrier, _words.shared
loop, registers, where, equal, below = _words.loop, _words.registers, _words.where, _words.equal, _words.below
constant, convert, index, high_product = _words.constant, _words.convert, _words.index, _words.high_product
multiply_add, apply, primitive, evaluate = _words.multiply_add, _words.apply, _words.primitive, _words.evaluate

Pointer: TypeAlias = _words.Pointer
Scalar: TypeAlias = Any  # a number in a kernel: Python's or NumPy's under the simulator, and a `Value` for a card

# Every tile derives from these, so the simulator runs the same code on few threads.
THREADS, MOST_BLOCKS = (4, 2) if SIMULATED else (256, 1 << 16)
BUSY_BLOCKS = 2 if SIMULATED else 1024  # enough to fill a large card
IN_FLIGHT = 2 if SIMULATED else 4  # independent loads that a thread makes before it uses one


def divided(value: Any, power_of_two: int) -> tuple[Any, Any]:
    return value >> (power_of_two.bit_length() - 1), value & (power_of_two - 1)


def batches(count: Any, size: int) -> Iterator[list[tuple[Any, Any]]]:
    """A grid-stride loop: this thread's next `size` items, each with whether it is below `count`."""
    for first in loop(block() * (THREADS * size) + thread(), count, blocks() * (THREADS * size)):
        yield [(first, True), *((first + k * THREADS, first + k * THREADS < count) for k in range(1, size))]


def items(count: Any) -> Iterator[Any]:
    for ((item, _),) in batches(count, 1):
        yield item


def blocks_for(count: int, size: int = 1) -> int:
    return ceil_div(count, THREADS * size)

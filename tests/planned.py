"""Runs a CPU planner directly, on memory that shows any access out of bounds."""

import ctypes
import mmap

import numpy as np

from opframe.runtime.call import Call
from opframe.schema.tensor import ArrayType

GUARD, PATTERN = 256, 0xA5
_protect = ctypes.CDLL(None).mprotect


def fenced(array):
    """A copy that ends where an unreadable page begins."""
    array = np.asarray(array)
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert _protect(ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def plan(planner, op, inputs, output_types, threads=2, formula=None, **attrs):
    """The launch, and the types of the workspaces that it wants."""
    types = [ArrayType(x.shape, x.dtype) for x in inputs]
    outputs = [ArrayType(tuple(shape), np.dtype(dtype)) for shape, dtype in output_types]
    call = Call(op, types, outputs, attrs, "cpu", threads, formula=formula)
    return planner(call), [extra.type for extra in call._extras]


def run(planner, op, inputs, output_types, **options):
    inputs = [fenced(x) for x in inputs]
    launch, extras = plan(planner, op, inputs, output_types, **options)
    types = [*output_types, *((extra.shape, extra.dtype) for extra in extras)]
    sizes = [int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in types]
    memories = [np.full(size + 2 * GUARD, PATTERN, np.uint8) for size in sizes]
    arrays = [memory[GUARD:-GUARD].view(dtype).reshape(shape) for memory, (shape, dtype) in zip(memories, types)]
    launch(*inputs, *arrays)
    for memory in memories:
        assert (memory[:GUARD] == PATTERN).all() and (memory[-GUARD:] == PATTERN).all()
    return arrays[: len(output_types)]

"""Writes the IR and the assembly of kernels for aarch64 to the folder that it is given, with this machine's LLVM.

Ops are called only so that their planners ask for code. None of it runs, so their results mean nothing.
"""

import collections
import contextlib
import ctypes
import importlib
import sys
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
from numba import config
from numba.core.compiler_lock import global_compiler_lock

import opframe as of
from opframe import ops

TRIPLE, CPU, FEATURES = "aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"
VARIANTS = {"strip": 6, "integer_strip": 8, "loop": 20}  # of other kernels, only the first is compiled


def cpu(module):
    return importlib.import_module(f"opframe_kernels.cpu.{module}")


def floats(*shape):
    return np.ones(shape, "float32")


def with_gradients(op, *shapes, **attrs):
    net = of.Net()
    inputs = [net.input(f"x{i}", shape) for i, shape in enumerate(shapes)]
    y = net.output("y", op(*inputs, **attrs))
    for i, x in enumerate(inputs):
        net.output(f"dx{i}", of.grad(ops.ReduceSum(y * y), x))
    of.compile(net)({f"x{i}": floats(*shape) for i, shape in enumerate(shapes)})


def ask_for_tiles():
    """Those of floats from the widest down, then those of integers with `sdot` and without."""
    tiles, integers = cpu("product.microkernel"), cpu("quantized.microkernel")
    for dtype, vectors in [("f4", 4), ("f4", 3), ("f4", 2), ("f4", 1), ("f4", 0), ("f8", 4)]:
        tiles.strip_routine(tiles.REGISTERS, np.dtype(dtype), vectors)
    for method in (integers.METHOD, integers.IntegerMethod(tiles.REGISTERS, 2, integers.pair_instruction(4))):
        for vectors in (4, 3, 2, 1):
            integers.strip_step(method, vectors)
    return method


def ask_for_loops():
    x = floats(40, 50)
    ops.Tanh(x), ops.Erf(x), ops.Exp(x.astype("float64")), ops.Pow(x, x), ops.Where(x > 0, x, x)
    ops.Cast(x, to="int64"), ops.Cast(x.astype("float16"), to="float32"), ops.QuantizeLinear(x, np.float32(2))
    ops.ReduceSum(x, axes=[0]), ops.ReduceMax(x, axes=[1]), ops.ArgMax(x, axis=1), ops.CumSum(x, axis=1)
    ops.Add(floats(2100, 2100), floats(2100))
    with_gradients(lambda x: ops.Gather(x, np.arange(3)), (9, 20))


def ask_for_floats():
    for x, w, group in [
        ((2, 28, 28, 64), (64, 3, 3, 64), 1),
        ((2, 9, 9, 32), (32, 3, 3, 1), 32),
        ((2, 9, 9, 32), (32, 3, 3, 4), 8),
        ((2, 9, 9, 3), (16, 3, 3, 3), 1),
    ]:
        with_gradients(ops.Conv, x, w, group=group, pad=1, order="NHWC")
    with_gradients(ops.MaxPool, (2, 9, 9, 16), kernel=2, order="NHWC")
    with_gradients(ops.Im2Col, (2, 4, 9, 9), kernel=2)
    with_gradients(ops.GridSample, (2, 4, 9, 9), (2, 5, 5, 2))
    ops.FC(floats(1, 512), floats(40, 512))
    ops.Attention(*[floats(1, 2, 30, 16)] * 3)
    ops.Softmax(floats(4, 50)), ops.TopK(floats(4, 50), k=3), ops.RandomUniform(shape=(9,))
    with contextlib.suppress(Exception):  # the number of boxes is whatever lay in memory
        ops.NonMaxSuppression(floats(1, 3, 4), floats(1, 1, 3), np.int64(2))
    ops.Transpose(floats(70, 90)), ops.Transpose(np.empty((4100, 4100), "float32"))
    net = of.Net()
    net.output("y", ops.Concat(*[net.input("x", (4, "L", 64))] * 2, axis=1))
    of.compile(net)({"x": floats(4, 9, 64)})
    cpu("peak").fma_peak(1)


def ask_for_integers(without_sdot):
    x, one, zero = np.ones((1, 9, 9, 32), "uint8"), np.float32(1), np.uint8(0)
    for channels in (32, 1):
        w = np.ones((32, 3, 3, channels), "uint8")
        ops.QLinearConv(x, one, zero, w, one, zero, one, zero, group=32 // channels, pad=1, order="NHWC")
    with mock.patch.object(cpu("quantized.microkernel"), "METHOD", without_sdot):
        ops.ConvInteger(x, np.ones((32, 3, 3, 32), "uint8"), order="NHWC")
    ops.MatMul(*[np.ones((5, 5), "int32")] * 2)
    ops.MatMulNBits(floats(1, 32), np.ones((8, 1, 16), "uint8"), floats(8, 1), block_size=32)


def main(folder):
    with (
        mock.patch.object(llvm, "get_process_triple", lambda: TRIPLE),
        mock.patch.multiple(config, CPU_NAME=CPU, CPU_FEATURES=FEATURES),
    ):
        cpu("native.host")
    backend, threads = cpu("native.backend"), cpu("native.threads")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(TRIPLE)
    backend._machine = lambda: target.create_target_machine(CPU, FEATURES, opt=3, codemodel="jitdefault", jit=True)

    builds, nothing = collections.defaultdict(dict), ctypes.CFUNCTYPE(None)(lambda: None)

    def entry_point(name, key, build):
        builds[name][key] = build
        return ctypes.cast(nothing, ctypes.c_void_p).value

    cpu("native.cache").entry_point = entry_point
    of.set_num_threads(1)
    without_sdot = ask_for_tiles()
    ask_for_loops()
    ask_for_floats()
    ask_for_integers(without_sdot)
    threads.Step(threads._member, 0, 0)
    entry_point("stubs", "", lambda: backend.stubs(2))
    with global_compiler_lock:
        for name, variants in builds.items():
            for number, build in zip(range(VARIANTS.get(name, 1)), variants.values()):
                print(name, number, flush=True)  # LLVM ends the process at what it cannot compile
                (folder / f"{name}.{number}.ll").write_text(str(module := build()))
                (folder / f"{name}.{number}.s").write_text(backend.assembly(module))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

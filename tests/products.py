"""Runs the planners that stand on the microkernel, with every array ending at an unreadable page."""

import numpy as np
from planned import fenced

from opframe.runtime.call import Call, Epilogue
from opframe.schema.formula import trace
from opframe.schema.tensor import ArrayType
from opframe_kernels.cpu.microkernel import Registers

# LLVM splits or widens vectors, so any host runs the tiles of every other.
REGISTER_FILES = {
    "sse": Registers(16, 16),
    "neon": Registers(16, 32),
    "avx2": Registers(32, 16),
    "avx512": Registers(64, 32),
}


def randoms(*shapes, dtype="float32"):
    rng = np.random.default_rng([size for shape in shapes for size in shape])
    return [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def make_call(inputs, shape, threads=2, constant=False, window=None, epilogue=None, **attrs):
    types = [None if x is None else ArrayType(x.shape, x.dtype) for x in inputs]
    output = ArrayType(tuple(shape), inputs[0].dtype)
    constants = [False] + [constant] * (len(inputs) - 1)
    return Call("", types, [output], attrs, "cpu", threads, window, constant=constants, epilogue=epilogue or Epilogue())


def run(planner, inputs, shape, addend=None, **options):
    call = make_call(inputs, shape, **options)
    launch = planner(call)
    given = [None if x is None else fenced(x) for x in inputs]
    result, *extras = (
        fenced(np.full(t.shape, np.nan).astype(t.dtype) if t.dtype.kind == "f" else np.ones(t.shape, t.dtype))
        for t in (*call.outputs, *(e.type for e in call._extras))
    )
    for extra, array in zip(call._extras, extras):
        if extra.packing:
            extra.packing.launch(*(given[i] for i in extra.packing.sources), array)
    launch(*given, result, *([] if addend is None else [fenced(addend)]), *extras)
    assert all(x is None or x.tobytes() == copy.tobytes() for x, copy in zip(inputs, given))
    return result


def assert_close(actual, expected, context=None):
    tolerance = (2e-5 if actual.dtype == np.float32 else 1e-13) * np.abs(expected).max(initial=1)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max(initial=0) <= tolerance, context


def _rule(x):
    return x * x + 1


def check_epilogue(planner, inputs, plain, **options):
    """With an addend, both bounds and a rule, and then with each bound alone."""
    (addend,) = randoms(plain.shape, dtype=inputs[0].dtype)
    full = Epilogue(len(inputs) + 1, -1.5, 2.0, trace(_rule, [addend.dtype]))
    actual = run(planner, inputs, plain.shape, addend, epilogue=full, **options)
    np.testing.assert_allclose(actual, _rule(np.clip(plain + addend, -1.5, 2)), atol=1e-3)
    for low, high in ((0, np.inf), (-np.inf, 0.5)):
        actual = run(planner, inputs, plain.shape, epilogue=Epilogue(low=low, high=high), **options)
        np.testing.assert_allclose(actual, np.clip(plain, low, high), atol=1e-3)

"""What the tests of the planners that stand on the microkernel share."""

import numpy as np
from launching import launch

from opframe.loops.tracing import trace
from opframe.runtime.call import Epilogue
from opframe_kernels.cpu.product.microkernel import Registers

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
    actual = launch(planner, inputs, [plain.shape], addend=addend, epilogue=full, **options)
    np.testing.assert_allclose(actual, _rule(np.clip(plain + addend, -1.5, 2)), atol=1e-3)
    for low, high in ((0, np.inf), (-np.inf, 0.5)):
        actual = launch(planner, inputs, [plain.shape], epilogue=Epilogue(low=low, high=high), **options)
        np.testing.assert_allclose(actual, np.clip(plain, low, high), atol=1e-3)

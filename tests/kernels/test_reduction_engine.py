import functools
import itertools

import numpy as np
import pytest
from launching import launch

from opframe.loops import nodes
from opframe.loops.loop import BoundLoop, Loop
from opframe.loops.rules import broadcast
from opframe.loops.tracing import trace
from opframe.loops.values import Trace, Value, current_trace
from opframe.schema.tensor import ArrayType
from opframe_kernels.cpu.loops.planning import plan_loop

REFERENCES = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max}


@functools.cache
def reduced(loop, op, axes):
    (built,) = loop.outputs
    outer = current_trace.set(Trace(built.dtype, is_indexed=True))
    indices = [Value(index) for axis in axes for index in built.axes[axis]]
    value = getattr(Value(built.args[0]), op.removeprefix("Reduce").lower())(indices)
    current_trace.reset(outer)
    return Loop((nodes.build(value.node, [axis for k, axis in enumerate(built.axes) if k not in axes]),), loop.inputs)


def identity(x):
    return x


def reduce(op, inputs, axes, rule=identity, threads=2):
    formula = trace(rule, [x.dtype for x in inputs])
    loop, sizes = broadcast(formula, [x.shape for x in inputs])
    shape = [size for i, size in enumerate(np.broadcast_shapes(*(x.shape for x in inputs))) if i not in axes]
    bound = BoundLoop(reduced(loop, op, tuple(sorted(axes))), sizes)
    return launch(plan_loop, inputs, [ArrayType(tuple(shape), formula.dtype)], loop=bound, threads=threads)


def check(op, shapes, axes, dtype="float32", rule=lambda x: x):
    """Small integers add up exactly, so an element that is missed or counted twice always shows."""
    rng = np.random.default_rng(0)
    inputs = [np.asarray(rng.integers(-9, 0, shape)).astype(dtype) for shape in shapes]
    if op == "ReduceMax":
        inputs[0] = rng.permutation(inputs[0].size).reshape(shapes[0]).astype(dtype)
    values = np.asarray(rule(*inputs))
    expected = REFERENCES[op](values.astype(np.float64) if values.dtype.kind == "f" else values, axes)
    actual = reduce(op, inputs, axes, rule)
    np.testing.assert_array_equal(actual, expected.astype(values.dtype), err_msg=f"{shapes} over {axes}")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax"])
def test_every_row_length(op, dtype):
    for size in range(1, 300 if dtype == "int8" else 140):
        for axes in [(2,), (1,), (0, 2)]:
            check(op, [(2, 3 + size % 9, size)], axes, dtype)


@pytest.mark.parametrize("op", REFERENCES)
@pytest.mark.parametrize("shape", [(3, 2, 5, 1, 19), (2, 131, 3, 70), (300, 3, 67), (3, 2, 20_011), (9, 600, 5), ()])
def test_every_set_of_axes(op, shape):
    for count in range(bool(shape), len(shape) + 1):
        for axes in itertools.combinations(range(len(shape)), count):
            check(op, [shape], axes[::-1])


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"])
def test_other_dtypes(dtype):
    for op, axes in itertools.product(["ReduceMax"] if dtype == "bool" else ["ReduceSum", "ReduceMax"], [(0,), (1,)]):
        check(op, [(70, 67)], axes, dtype)


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ([(8, 9, 9, 12), (12,)], (0, 1, 2)),
        ([(40, 24, 7, 7), (24, 1, 1)], (0, 2, 3)),
        ([(128, 384), (128, 1)], (1,)),
        ([(130, 40), (130, 1)], (0,)),
        ([(50, 1), (1, 70)], (0,)),
        ([(50, 1), (1, 70)], (1,)),
        ([(50, 1), (1, 70)], (0, 1)),
        ([(6, 50, 20), (6, 1, 20)], (0, 1)),
        ([(4, 5, 6, 20), (5, 1, 20)], (0, 1, 2, 3)),
    ],
)
def test_prologue_over_broadcast_operands(shapes, axes):
    check("ReduceMean", shapes, axes, rule=lambda x, mean: (x - mean) ** 2)


@pytest.mark.parametrize("op", REFERENCES)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_at_every_position(op, special):
    for size, axis in itertools.product((3, 7, 77), (0, 1)):
        x = np.where(np.eye(size + 1, size), special, 1).astype("float32")
        np.testing.assert_array_equal(reduce(op, [x], (axis,)), REFERENCES[op](x, axis))
    assert reduce(op, [np.full(50, -np.inf, "float32")], (0,)) == -np.inf


@pytest.mark.parametrize(
    ("op", "dtype", "identity"),
    [
        ("ReduceSum", "float32", 0),
        ("ReduceMean", "float64", np.nan),
        ("ReduceMax", "float32", -np.inf),
        ("ReduceMax", "int64", -(2**63)),
        ("ReduceMax", "bool", False),
    ],
)
def test_reducing_nothing_gives_the_identity(op, dtype, identity):
    np.testing.assert_array_equal(reduce(op, [np.zeros((0, 3), dtype)], (0,)), np.full(3, identity, dtype))


@pytest.mark.parametrize("axes", [(0, 1), (0,)])
def test_float32_sums_of_many_elements_stay_accurate(axes):
    tall, wide = np.full((5_000_000, 1), 0.1, "float32"), np.ones(20, "float32")
    np.testing.assert_allclose(reduce("ReduceMean", [tall, wide], axes, np.multiply), np.float32(0.1), rtol=2e-7)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1), (0, 1, 2)])
def test_bits_do_not_depend_on_the_threads(axes):
    x = np.random.default_rng(0).standard_normal((70, 30, 201))
    assert len({reduce("ReduceSum", [x], axes, threads=threads).tobytes() for threads in (1, 2, 3)}) == 1

import itertools

import numpy as np
import pytest
from launching import launch

from opframe import ops
from opframe_kernels.cpu.softmax import plan_softmax, plan_softmax_with_loss

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TOLERANCES = {"float32": 2e-6, "float64": 1e-13}
OPS = ["Softmax", "LogSoftmax"]


def log_softmax(x, axis):
    shifted = x.astype(np.float64) - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def check(op, x, axis):
    is_last = x.size == np.prod(x.shape[: axis + 1])
    y = launch(plan_softmax, [x], [x.shape], op=op, axis=axis) if is_last else getattr(ops, op)(x, axis=axis)
    expected, tolerance = log_softmax(x, axis), TOLERANCES[x.dtype.name]
    if op == "Softmax":
        np.testing.assert_allclose(y, np.exp(expected), rtol=tolerance)
    else:
        np.testing.assert_allclose(y, expected, rtol=tolerance, atol=tolerance)


def with_loss(logits, labels):
    return launch(plan_softmax_with_loss, [logits, labels], [logits.shape, ()])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", OPS)
def test_every_row_length_and_axis(op, dtype):
    rng = np.random.default_rng(0)
    for shape in [*((3, size) for size in range(1, 140)), (1000, 10), (2, 100_003)]:
        check(op, (rng.standard_normal(shape) - 1000).astype(dtype), 1)
    for axis in range(4):
        check(op, rng.standard_normal((3, 70, 21, 1)).astype(dtype), axis)


@pytest.mark.parametrize("op", OPS)
def test_special_values_at_every_position(op):
    for size, special, axis in itertools.product((1, 3, 9, 77), (np.nan, np.inf, -np.inf), (0, 1)):
        x = np.where(np.eye(size + 2, size), special, 1).astype("float32")
        x[-1] = special
        check(op, x if axis else x.T, axis)


@pytest.mark.parametrize("labels_dtype", ["int64", "int32", "uint8"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_loss(dtype, labels_dtype):
    rng = np.random.default_rng(0)
    for rows, classes in [(1, 1), (5, 3), (700, 10), (33, 250)]:
        logits, labels = rng.standard_normal((rows, classes)).astype(dtype), rng.integers(classes, size=rows)
        probabilities, loss = with_loss(logits, labels.astype(labels_dtype))
        expected, tolerance = log_softmax(logits, 1), TOLERANCES[dtype]
        np.testing.assert_allclose(probabilities, np.exp(expected), rtol=tolerance)
        np.testing.assert_allclose(loss, -expected[np.arange(rows), labels].mean(), rtol=tolerance)


def test_loss_stays_finite_where_the_probability_underflows():
    assert with_loss(np.array([[0, -1000]], "float32"), np.array([1]))[1] == 1000


def test_loss_of_an_empty_batch_is_nan():
    assert np.isnan(with_loss(np.zeros((0, 3), "float32"), np.zeros(0, "int64"))[1])

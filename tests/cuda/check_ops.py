"""Every kernel against its op's reference."""

import numpy as np
import pytest
from calls import FAMILIES, assert_agrees, data

from opframe import ops
from opframe.compiler import eager
from opframe.runtime.devices import get_device
from opframe_kernels.cuda import launch


@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_the_reference(cuda, scale, family):
    for call in FAMILIES[family](scale):
        assert_agrees(cuda, *call)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_indices_of_64_bits(cuda, scale, family, monkeypatch):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    eager.plans.clear()
    for call in {call[0]: call for call in FAMILIES[family](scale)}.values():
        assert_agrees(cuda, *call)
    eager.plans.clear()


@pytest.mark.slow
def test_random_transposes(cuda, scale, rng):
    for _ in range(25):
        shape = rng.choice([1, 2, 3, 4, 7, 5 * scale, 8 * scale], rng.integers(2, 6))
        while shape.prod() > 1500 * scale**2:
            shape[shape.argmax()] //= 2
        assert_agrees(cuda, "Transpose", [data(*shape)], {"axes": rng.permutation(len(shape)).tolist()})


def test_sine_of_every_magnitude_is_within_3_ulp(cuda, scale, rng):
    x = rng.integers(0, 2**32, 100 * scale**3).astype(np.uint32).view(np.float32)
    x = np.concatenate([x[np.isfinite(x)], np.float32(np.pi / 2) * np.arange(-40, 41, dtype=np.float32)])
    for op, exact in ((ops.Sin, np.sin), (ops.Cos, np.cos)):
        np.testing.assert_array_max_ulp(op(cuda.to_device(x)).copy_to_host(), exact(x, dtype=float).astype("f"), 3)


def test_log_softmax_keeps_small_weights(cuda):
    found = ops.LogSoftmax(cuda.to_device(np.array([[0, -20], [3, 3]], np.float32))).copy_to_host()
    np.testing.assert_allclose(found, [[-np.exp(-20), -20], [-np.log(2)] * 2], 1e-6)


def test_one_plan_serves_every_alignment(cuda):
    x = data(68)
    memory = cuda.to_device(x)
    for start in (0, 1, 2, 0):
        view = memory[start : start + 64]
        np.testing.assert_array_equal(ops.Identity(view).copy_to_host(), x[start : start + 64])
        np.testing.assert_array_equal(ops.Neg(view).copy_to_host(), -x[start : start + 64])


def test_strided_inputs(cuda):
    x = data(6, 8)
    view, host = cuda.to_device(x)[1::2, 2:6], x[1::2, 2:6]
    np.testing.assert_array_equal(ops.Transpose(view).copy_to_host(), host.T)
    np.testing.assert_array_equal(ops.Clip(view, None, 0.5).copy_to_host(), np.minimum(host, 0.5))
    np.testing.assert_allclose(ops.ReduceSum(view, axes=0).copy_to_host()[0], host.sum(0), 1e-5, 1e-6)
    np.testing.assert_allclose(
        ops.Softmax(view).copy_to_host(), ops.Softmax(cuda.to_device(host.copy())).copy_to_host()
    )


def test_kernels_stay_in_bounds_without_the_range_check(cuda, monkeypatch):
    monkeypatch.setattr(get_device("cuda"), "range_check", lambda values, tensor: lambda array: None)
    eager.plans.clear()
    x, wild = cuda.to_device(np.ones((3, 2), np.float32)), cuda.to_device(np.array([1, 2**32 + 1, -(2**63)]))
    assert ops.Gather(x, wild).copy_to_host().tolist() == [[1, 1], [0, 0], [0, 0]]
    assert ops.GatherGradient(x, wild, x).copy_to_host().tolist() == [[0, 0], [1, 1], [0, 0]]
    assert ops.SoftmaxWithLoss(x, wild)[0].copy_to_host().tolist() == [[0.5, 0.5]] * 3
    eager.plans.clear()

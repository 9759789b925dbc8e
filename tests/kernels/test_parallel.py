"""`ctx.parallel` runs a user's task on the pool."""

import collections
import concurrent.futures
import ctypes
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from declaring import declared
from numba import njit

import opframe as of
from opframe import ops
from opframe.battery.worker import Worker
from opframe.runtime.context import Context
from opframe.runtime.devices import Device

DOUBLE = 'Double: {types: {T: float}, inputs: {X: "T[N]"}, outputs: {Y: "T[N]"}}'
Affine = collections.namedtuple("Affine", "scale shift")
thread_id = ctypes.CFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))
sleep = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(("usleep", ctypes.CDLL(None)))


def parallel(*arguments):
    Context("cpu").parallel(*arguments)


@pytest.fixture(autouse=True)
def three_threads():
    before = of.get_num_threads()
    of.set_num_threads(3)
    yield
    of.set_num_threads(before)


@njit(nogil=True)
def count_visits(begin, end, visits):
    visits[begin:end] += 1


@njit(nogil=True)
def scale(begin, end, x, y, factor=2):
    for i in range(begin, end):
        y[i] = x[i] * factor


@njit(nogil=True)
def meet(begin, end, ids):
    """Each item waits for the others, so that each needs a thread of its own."""
    ids[begin:end] = thread_id()
    for _ in range(20_000):
        if ids.all():
            break
        sleep(1000)


def threads_used(count):
    ids = np.zeros(count, np.uint64)
    parallel(meet, count, ids)
    return set(ids.tolist())


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_item_runs_once(threads):
    of.set_num_threads(threads)
    for count in (0, 1, 2, 7, np.int32(100), 100_003):
        visits = np.zeros(count + 1, np.int32)
        parallel(count_visits, count, visits)
        assert visits.tolist() == [1] * count + [0]


def test_the_first_call_of_a_process_compiles_the_pool(tmp_path):
    script = """
import numba, numpy as np
from opframe.runtime.context import Context
y = np.zeros(3)
Context("cpu").parallel(numba.njit(nogil=True)(lambda begin, end, y: y[begin:end].fill(1)), 3, y)
print(y.sum())
"""
    environment = os.environ | {"OPFRAME_CACHE_DIR": str(tmp_path)}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=environment)) == 3


def test_the_threads_are_the_pools_and_follow_set_num_threads():
    used = threads_used(3)
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("opframe-")}
    assert len(used) == 3 and used <= {*ours, threading.get_ident()}
    of.set_num_threads(1)
    assert threads_used(50) == {threading.get_ident()}


def test_a_forked_child_has_threads_of_its_own():
    threads_used(3)
    worker = Worker()
    try:
        assert len(worker.run(threads_used, 3)) == 3
    finally:
        worker.close()


def test_inside_pytorch_the_threads_are_pytorchs():
    torch = pytest.importorskip("torch")
    from opframe.interop.torch import running, torch_op

    if not running._shares_threads():
        pytest.skip("this PyTorch has no OpenMP")
    before, used = torch.get_num_threads(), set()
    with declared(DOUBLE):

        @of.kernel("Double")
        def kernel(X, Y, *, ctx):
            ctx.parallel(scale, len(X), X, Y)
            used.update(threads_used(2))

        torch.set_num_threads(2)
        try:
            assert torch_op("Double")(torch.ones(99)).tolist() == [2] * 99
        finally:
            torch.set_num_threads(before)
    assert len(used) == 2 and used & {thread.ident for thread in threading.enumerate()} == {threading.get_ident()}


def test_callers_on_several_threads_do_not_mix():
    def run(factor):
        x, y = np.arange(5000.0), np.empty(5000)
        return all(parallel(scale, len(x), x, y, factor + k) or (y == x * (factor + k)).all() for k in range(100))

    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        assert all(callers.map(run, [0, 1000, 2000, 3000]))


def test_one_task_takes_any_layout_and_its_defaults():
    x = np.arange(24.0).reshape(6, 4)
    for given, factor in ((x, ()), (np.asfortranarray(x), (0.5,)), (np.broadcast_to(x[0, ::-1], x.shape), (True,))):
        y = np.empty_like(x)
        parallel(scale, len(x), given, y, *factor)
        np.testing.assert_array_equal(y, given * (*factor, 2)[0])


def test_tuples_none_stars_and_signatures():
    @njit(nogil=True)
    def mixed(begin, end, pair, bias, *rest):
        x, affine = pair
        if bias is None:
            for i in range(begin, end):
                rest[0][i] = x[i] * affine.scale + affine.shift
        return x.copy()

    @njit("void(int32, int32, float64[:], float32)", nogil=True)
    def fill(begin, end, y, value):
        y[begin:end] = value

    x, y = np.arange(9.0), np.empty(9)
    parallel(mixed, 9, (x, Affine(np.float32(2), 1)), None, y)
    assert y.tolist() == (2 * x + 1).tolist()
    parallel(fill, 9, y, 3)
    assert y.tolist() == [3] * 9
    with pytest.raises(of.Error, match="fit none of its signatures"):
        parallel(fill, 9, y.astype(np.int8), 3)


def test_an_exception_on_any_thread_reaches_the_caller():
    @njit(nogil=True)
    def refuse(begin, end, ids, wrong):
        meet(begin, end, ids)
        if wrong < 0:
            raise KeyError("all of them")
        if begin <= wrong < end:
            raise ValueError(f"item {wrong} is wrong")

    for wrong in range(3):
        with pytest.raises(ValueError, match=f"item {wrong} is wrong"):
            parallel(refuse, 3, np.zeros(3, np.uint64), wrong)
    with pytest.raises(KeyError, match="all of them"):
        parallel(refuse, 3, np.zeros(3, np.uint64), -1)
    assert len(threads_used(3)) == 3


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((count_visits.py_func, 3, np.zeros(3)), "count_visits is not compiled"),
        ((3, count_visits), "a count of items"),
        ((None, 3), "None is not compiled"),
        ((njit(count_visits.py_func), 0, np.zeros(3)), r"without the GIL.*nogil=True"),
        ((njit(nogil=True, parallel=True)(count_visits.py_func), 3, np.zeros(3)), "without parallel=True"),
        ((count_visits, -1, np.zeros(3)), "0 or more, but is given -1"),
        ((count_visits, 3), "missing a required argument: 'visits'"),
        ((count_visits, 3, [0, 0, 0]), r"tuples of them, but count_visits is given \[0"),
        ((count_visits, 3, 1.5), "cannot compile count_visits"),
    ],
)
def test_a_wrong_call_says_what_to_change(arguments, said):
    with pytest.raises(of.Error, match=said):
        parallel(*arguments)


def test_only_the_cpu_has_it():
    with pytest.raises(of.DeviceError, match="for the device 'cuda'"):
        type("Card", (Device,), {"name": "cuda"})().parallel(count_visits, 1, ())


def test_a_planner_may_name_ctx():
    with declared(DOUBLE):
        of.planner("Double")(lambda call, *, ctx: lambda X, Y: ctx.parallel(scale, len(X), X, Y))
        assert ops.Double(np.arange(4.0)).tolist() == [0, 2, 4, 6]

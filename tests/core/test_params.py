"""Values that go into a net stay what they were: through dtypes, names, threads and signals."""

import copy
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe.graph.state import Param, Stored


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int8", np.array([200, 300])),
        ("int8", [1, 200]),
        ("uint8", np.array([1, 256], "uint16")),
        ("int64", np.array([1, 2**63], "uint64")),
        ("float32", np.array([1, 1e300])),
        ("float32", [1, -1e39]),
        ("float16", np.array([1, 70_000])),
        ("complex64", np.array([1, 1e300j])),
    ],
    ids=str,
)
def test_a_param_refuses_a_value_that_it_cannot_hold(dtype, value):
    net = of.Net()
    net.param("q", np.zeros(2, dtype))
    with pytest.raises(of.ShapeError, match=f"'q' .* does not fit {dtype}"):
        net.params["q"] = value
    assert not net.params["q"].any()


@pytest.mark.parametrize(
    ("dtype", "value", "kept"),
    [
        ("int8", np.array([-128, 127]), [-128, 127]),
        ("float32", np.array([-np.inf, 0.1]), [-np.inf, np.float32(0.1)]),
        ("uint64", [2**63 + 1, 1], [2**63 + 1, 1]),
        ("int64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
    ],
    ids=str,
)
def test_a_param_takes_a_value_that_it_can_hold(dtype, value, kept):
    net = of.Net()
    net.param("q", np.zeros(2, dtype))
    net.params["q"] = value
    assert net.params["q"].tolist() == kept


def test_feeds_constants_and_seeds_do_not_overflow():
    net = of.Net()
    x = net.input("x", ())
    y = net.output("y", x * 2)
    for use in (lambda: of.grad(y, [x], seed=1e300), lambda: of.compile(net)({"x": 1e300})):
        with pytest.raises(of.ShapeError, match=r"1e\+300 does not fit float32"):
            use()


def test_a_symbolic_size_must_fit_its_constant():
    net = of.Net()
    x = net.input("x", ("N",), "int8")
    net.output("y", x + x.shape[0])
    run = of.compile(net)
    assert (run({"x": np.zeros(127, "int8")})["y"] == 127).all()
    with pytest.raises(of.ShapeError, match="200 does not fit int8"):
        run({"x": np.zeros(200, "int8")})


@pytest.mark.parametrize("copied", [lambda net: net, copy.deepcopy], ids=["extracted", "and reloaded"])
def test_a_new_random_op_has_its_own_numbers(copied):
    net = of.Net()
    net.param("dropped", np.float32(0))
    ops.Dropout(net.input("x", (4000,)), ratio=0.5, name="once")
    part = copied(net.extract(["once"]))
    part.output("twice", ops.Dropout(part.blobs["once"], ratio=0.5))
    assert 0.22 < (of.compile(part)({"x": np.ones(4000, "float32")})["twice"] != 0).mean() < 0.28


def test_a_name_that_means_two_things():
    net = of.Net()
    y = ops.Neg(net.input("x", ()), name="y")
    net.output("y", y * 10)
    run = of.compile(net)
    assert run({"x": 1}, fetch=["y"]) == {"y": -10}
    for use in (lambda: run({"x": 1}, fetch=y), lambda: net.extract(["y", y]), lambda: net.for_inference([y, "y"])):
        with pytest.raises(of.GraphError, match="the blob 'y' and the output 'y'"):
            use()


def test_a_param_is_updated_by_its_own_name():
    net = of.Net()
    a, b, c = (net.param(name, np.float32(1)) for name in "abc")
    net.output("a", b), net.output("c", b)
    net.update("a", a + 1)
    of.optim.sgd(b * c, lr=0.5, params=["c"])
    of.compile(net)()
    assert dict(net.params) == {"a": 2, "b": 1, "c": 0.5}


def counters(size):
    net = of.Net()
    for name in "abc":
        param = net.param(name, np.zeros(size, "int64"))
        net.update(param, param + 1)
    return net


def test_compiled_forms_of_shared_params_lose_no_update():
    net = counters(50_000)
    view = net.for_inference(["a"])
    view.update("a", view.blobs["a"] + 1)
    steps = [of.compile(net), of.compile(net, optimize=False), of.compile(view)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda step: [step() for _ in range(100)], steps))
    assert (net.params["a"] == 300).all() and (net.params["b"] == 200).all()


def test_an_assignment_is_not_lost_to_a_run_on_another_thread():
    step = of.compile(net := counters(50_000))
    step()
    with ThreadPoolExecutor(1) as pool:
        for start in range(1000, 21_000, 1000):
            running = pool.submit(lambda: [step() for _ in range(10)])
            while not running.running() and not running.done():
                pass
            net.params["a"] = np.full(50_000, start)
            running.result()
            assert net.params["a"][0] >= start


def interrupted(work, handler, file):
    """Call `handler` before each bytecode of `file`, which covers every place where a signal's could run."""

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode":
            handler()
        return trace if frame.f_code.co_filename.endswith(file) else None

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        return work()
    finally:
        sys.settrace(outer)


def test_a_signal_handler_saves_the_params_of_one_step():
    step, seen = of.compile(net := counters(1)), set()
    step()
    interrupted(step, lambda: seen.add(tuple(x.item() for x in copy.deepcopy(net).params.values())), "state.py")
    assert seen == {(1, 1, 1), (2, 2, 2)}


@pytest.mark.parametrize("take", [copy.deepcopy, lambda net: net.extract(list("abc"))], ids=["save", "extract"])
def test_a_copy_that_a_step_interrupts_has_the_params_of_one_step(take):
    net, count = counters(1), itertools.count()

    def step():
        Param.write(dict.fromkeys(net.params._cells.values(), Stored(np.array([next(count)]))))

    copied = interrupted(lambda: take(net), step, ".py")
    assert len({value.item() for value in copied.params.values()}) == 1


def test_a_step_inside_a_step_is_refused_and_does_not_hang():
    step = of.compile(net := counters(1))
    step()
    with pytest.raises(of.GraphError, match="signal handler"):
        interrupted(step, step, "weights.py")
    step()
    assert net.params["a"] == 2

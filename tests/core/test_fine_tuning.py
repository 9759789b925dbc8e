"""Choosing what is trained, and the arrays that a step writes into."""

import pickle

import numpy as np
import pytest

import opframe as of
from opframe import ops

NAMES = ["body.0.w", "body[1].w", "head.w"]


def three_params():
    net = of.Net()
    a, b, c = (net.param(name, np.full(3, k + 1, "float32")) for k, name in enumerate(NAMES))
    return net, net.output("loss", ops.ReduceSum(a * b * c))


def test_no_gradient_flows_through_stop_gradient_and_it_takes_no_step():
    net = of.Net()
    x = net.input("x", (3,))
    net.output("dx", of.grad(ops.ReduceSum(x * ops.StopGradient(x)), x))
    net.output("none", of.grad(ops.ReduceSum(ops.StopGradient(x)), x))
    for optimize in (True, False):
        run = of.compile(net, optimize=optimize)
        assert [y.tolist() for y in run({"x": [1, 2, 3]}).values()] == [[1, 2, 3], [0, 0, 0]]
        assert "\nStopGradient" not in f"\n{run}"


def test_grad_takes_params_by_name():
    net, loss = three_params()
    one, (two, three) = of.grad(loss, "head.w"), of.grad(loss, NAMES[:2])
    found = of.compile(net)(fetch=[one, two, three])
    assert [found[blob.name][0] for blob in (one, two, three)] == [2, 6, 3]
    with pytest.raises(of.GraphError, match=r"head\.w"):
        of.grad(loss, "head.v")


def test_frozen_params_are_saved_shown_and_left_alone():
    net, _ = three_params()
    assert net.freeze("body*") == NAMES[:2]
    assert "\ntrainable: head.w\n" in str(net)
    assert net.unfreeze("body[1].w") == [NAMES[1]]
    net = pickle.loads(pickle.dumps(net))
    of.optim.sgd(net.outputs["loss"], 0.5, momentum=0.5)
    assert "\nfrozen: body.0.w\n" in str(net)
    of.compile(net)()
    assert [net.params[name][0] for name in NAMES] == [1, 0.5, 2]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda net, loss: net.freeze("head.*", "tail.*"), r"matches 'tail\.\*'"),
        (lambda net, loss: net.freeze(["head.w"]), "one by one"),
        (lambda net, loss: of.optim.sgd(loss, 1, params=NAMES[2]) or net.freeze("*"), "before calling the optimizer"),
        (lambda net, loss: of.optim.adamw(loss, clip_norm=-1), "clip_norm = -1"),
    ],
)
def test_refusals_freeze_nothing(attempt, message):
    net, loss = three_params()
    with pytest.raises(of.GraphError, match=message):
        attempt(net, loss)
    assert "trainable" not in str(net)


def counter(size=3):
    net = of.Net()
    count = net.param("count", np.zeros(size, "float32"))
    net.update(count, count + 1)
    return net, count


def address(array):
    return array.__array_interface__["data"][0]


def test_steps_write_into_two_arrays_in_turn():
    net, _ = counter()
    step, addresses, hoard = of.compile(net), set(), []
    for _ in range(6):
        step()
        addresses.add(address(net.params["count"]))
        hoard.append(np.empty(3, "float32"))  # which would take an array that had been freed
    assert len(addresses) == 2 and net.params["count"].tolist() == [6, 6, 6]


@pytest.mark.parametrize("size", [3, 1 << 21])  # a large array is a view of aligned memory
@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[1:], memoryview], ids=["array", "slice", "buffer"])
def test_a_value_never_changes_under_its_reader(size, hold):
    net, _ = counter(size)
    step, held = of.compile(net), {}
    for number in range(1, 10):
        step()
        if number in (2, 5, 6):
            held[number] = hold(net.params["count"])
    assert all(value[0] == number for number, value in held.items())


def test_other_nets_keep_and_follow_the_values_that_they_read():
    net, count = counter()
    net.output("twice", count * 2)
    step, predict = of.compile(net), of.compile(net.for_inference())
    for number in range(1, 12):
        step()
        if number % 2:  # each time from the same array, which must not pass for the same value
            assert predict()["twice"][0] == 2 * number
        if number == 4:
            extracted = net.extract(["twice"])
    assert extracted.params["count"][0] == 4


def test_a_run_that_fails_after_writing_changes_nothing():
    net, count = counter()
    net.output("picked", ops.Gather(count + 1, net.input("k", (), "int64") + 0))
    step = of.compile(net)
    for number in range(4):
        with pytest.raises(of.Error):
            step({"k": 7})
        assert net.params["count"][0] == number
        step({"k": 0})

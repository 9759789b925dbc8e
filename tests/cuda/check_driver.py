"""What the device asks of the driver, seen through the stand-in."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
from calls import data

import opframe as of
from opframe import ops
from opframe.runtime.devices import get_device
from opframe.schema.tensor import ArrayType


class Foreign:
    """Another library's array. To the stand-in, the host's memory is the card's."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__array_interface__ | changes


@pytest.fixture
def calls():
    stand_in.calls.clear()
    return lambda *words: [call for call in stand_in.calls if any(word in call[0] for word in words)]


@pytest.mark.parametrize("view", [lambda a: a[::-1, ::-2], lambda a: np.broadcast_to(a[0], (3, 6)), lambda a: a[:0]])
def test_foreign_arrays_are_read_where_they_lie(view, calls):
    x = view(data(4, 6))
    result = ops.Transpose(Foreign(x))
    assert not calls("Memcpy", "Synchronize")
    assert len(calls("launch")) == (x.size > 0)
    np.testing.assert_array_equal(result.copy_to_host(), x.T)


@pytest.mark.parametrize("stream", [77, SimpleNamespace(ptr=77), SimpleNamespace(cuda_stream=77)])
def test_work_is_ordered_against_the_producers_stream_without_the_host(stream, calls):
    result = ops.Neg(Foreign(data(4), stream=55), stream=stream)
    order = [(name, rest[name == "cuEventRecord"]) for name, *rest in calls("Record", "Wait", "launch", "Synchronize")]
    assert order == [
        ("cuEventRecord", 55),
        ("cuStreamWaitEvent", 77),
        ("launch", 77),
        ("cuEventRecord", 77),
        ("cuStreamWaitEvent", 55),
    ]
    assert result.__cuda_array_interface__["stream"] == 77


def test_the_default_stream_needs_no_events_under_either_name(cuda, calls):
    ops.Neg(Foreign(data(4), stream=1), stream=cuda.default_stream())
    assert calls("Event", "launch") == [("launch", 0)]


def test_a_param_written_on_one_stream_is_awaited_on_another(calls):
    net = of.Net("counter")
    count = net.param("count", np.zeros(4, np.float32))
    net.update(count, -count)
    step = of.compile(net, device="cuda")
    step(stream=55)
    stand_in.calls.clear()
    step(stream=77)
    assert [call[:2] for call in calls("Wait", "launch")][:2] == [("cuStreamWaitEvent", 77), ("launch", 77)]


def test_memory_that_dies_in_a_cycle_is_used_again_and_not_freed(cuda, calls):
    cycle = [ops.Neg(Foreign(data(3000)))]
    cycle.append(cycle)
    address = cycle[0].device_ctypes_pointer.value
    del cycle
    gc.collect()
    cuda.current_context().memory_manager.deallocations.clear()  # Numba puts off its frees
    assert ("cuMemFree", address) not in calls("Free")
    np.testing.assert_array_equal(ops.Neg(Foreign(x := data(3000))).copy_to_host(), -x)


def test_the_stand_in_fails_on_freed_memory(cuda):
    dangling = SimpleNamespace(__cuda_array_interface__=cuda.to_device(data(4)).__cuda_array_interface__)
    gc.collect()
    cuda.current_context().memory_manager.deallocations.clear()
    with pytest.raises(AssertionError, match="freed memory"):
        ops.Neg(dangling)


def test_a_new_number_needs_no_new_kernel():
    x, compiled = np.full(4, -1, "float32"), []
    for alpha in (0.3, 0.7):
        assert (ops.LeakyRelu(Foreign(x), alpha=alpha).copy_to_host() == np.float32(-alpha)).all()
        compiled.append(len(stand_in.libraries))
    assert compiled[0] == compiled[1]


def test_a_result_keeps_no_input_alive_and_a_slice_keeps_its_memory():
    x = Foreign(np.arange(4, dtype=np.float32))
    tail, alive = ops.Neg(x)[2:], weakref.ref(x)
    del x
    gc.collect()
    ops.Neg(Foreign(data(4)))
    assert alive() is None
    assert tail.copy_to_host().tolist() == [-2, -3]


def test_idle_memory_is_given_up_before_running_out():
    device = get_device("cuda")
    for share in (0.2, 0.85, 0.3, 0.8):
        assert device.empty(ArrayType((int(share * stand_in.CAPACITY),), np.dtype("uint8"))).size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"typestr": ">f4"}, "other byte order"),
        ({"strides": (3,)}, "not aligned"),
        ({"mask": True}, "masked"),
        ({"typestr": "<V2"}, "not supported"),
        ({"data": None}, "cannot be read as a CUDA array"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(changes, message):
    with pytest.raises(of.Error, match=message):
        ops.Neg(Foreign(data(4), **changes))


def test_a_read_only_out_is_refused():
    out = data(4)
    out.flags.writeable = False
    with pytest.raises(of.ShapeError, match="read-only"):
        ops.Neg(Foreign(data(4)), out=Foreign(out))


def test_an_array_on_another_card_is_refused(cuda, monkeypatch):
    from numba.cuda.cudadrv.driver import driver

    monkeypatch.setattr(cuda, "gpus", [0, 1])
    monkeypatch.setitem(vars(driver), "cuPointerGetAttribute", lambda attribute, address: 1)
    with pytest.raises(of.DeviceError, match="is on GPU 1, but this runs on GPU 0"):
        ops.Neg(Foreign(data(4)))

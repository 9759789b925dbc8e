"""What the device asks of the driver, seen through the stand-in."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
from calls import data

import opframe as of
from opframe import ops
from opframe.runtime.devices import get_device
from opframe.schema.tensor import ArrayType
from opframe_kernels.cuda import arrays, staging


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


def with_an_arena(size):
    """A function of a stream, which runs a net that has an arena of `size` bytes."""
    net = of.Net()
    x = net.input("x", (size // 4,))
    net.output("y", ops.Slice(ops.Pad(x, pads=(1, 1), mode="wrap"), starts=(0,), ends=(2,)))
    run, feed = of.compile(net, device="cuda", optimize=False), get_device("cuda").empty(ArrayType(x.shape, x.dtype))
    return lambda stream: run({"x": feed}, stream=stream)


class Stream:
    def __init__(self, handle):
        self.ptr = handle


def test_runs_on_ever_more_streams_keep_few_of_them():
    run, streams = with_an_arena(64), weakref.WeakSet()
    for handle in range(1000, 1030):
        streams.add(stream := Stream(handle))
        run(stream)
    assert len(streams) <= 9


def test_idle_arenas_are_given_up_before_running_out(monkeypatch):
    monkeypatch.setattr(stand_in, "_execute", lambda *arguments: None)
    run = with_an_arena(stand_in.CAPACITY // 5)
    for handle in range(2000, 2010):
        run(handle)
    assert get_device("cuda").empty(ArrayType((stand_in.CAPACITY * 3 // 4,), np.dtype("uint8"))).size


@pytest.mark.parametrize("stream", [None, 77])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_feed_or_a_scalar_stalls_nothing_and_may_be_overwritten_at_once(calls, stream, is_pinned):
    net = of.Net()
    net.output("y", -net.input("x", (4,)))
    run, feed = of.compile(net, device="cuda"), stand_in.pinned(16).view("float32") if is_pinned else data(4)
    with stand_in.busy():
        results = []
        for value in (1, 2):
            feed[:] = value
            results.append(ops.Mul(run({"x": feed}, stream=stream)["y"], 10 * value, stream=stream))
        feed[:] = 0
    assert not calls("stall")
    assert [result.copy_to_host().tolist() for result in results] == [[-10] * 4, [-40] * 4]


def test_a_number_goes_to_the_card_once_for_each_dtype(calls):
    for dtype, number in 2 * [("float32", 0.0), ("float32", -0.0), ("float64", 0.0), ("int8", 7)]:
        found = ops.Mul(Foreign(np.ones(2, dtype)), number).copy_to_host()
        assert found.tobytes() == np.full(2, number, dtype).tobytes()
    assert len(calls("HtoD")) == 4


def test_a_feed_larger_than_the_staging_memory_waits_for_room(calls):
    x = np.arange(staging.SLOTS * staging.SLOT_BYTES // 4 + 5, dtype=np.int32)
    with stand_in.busy():
        there = get_device("cuda").adopt(x, "a feed")
    assert len(calls("stall")) == 1
    assert np.array_equal(there.copy_to_host(), x)


@pytest.mark.parametrize(("stream", "exported"), [(None, 1), (77, 77)])
def test_a_result_and_its_views_name_the_stream_to_wait_for(stream, exported):
    result = ops.Neg(Foreign(data(4, 6)), stream=stream)
    assert {x.__cuda_array_interface__["stream"] for x in (result, result[1:], result.reshape(24))} == {exported}


@pytest.mark.parametrize(
    ("own", "consumer", "waits"),
    [(None, None, []), (None, 1, []), (77, 77, []), (77, -1, []), (None, 55, [0, 55]), (77, None, [77, 0])],
)
def test_dlpack_makes_the_consumers_stream_wait(calls, own, consumer, waits):
    result = ops.Neg(Foreign(data(4)), stream=own)
    result.__dlpack__(stream=consumer, max_version=(1, 0))
    assert [rest[name == "cuEventRecord"] for name, *rest in calls("Record", "Wait", "Synchronize")] == waits


def test_dlpack_works_in_a_thread_that_has_not_used_the_card(calls):
    result = ops.Neg(Foreign(data(4)), stream=77)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(result.__dlpack__, stream=55).result()
    assert [call[1] for call in calls("Wait")] == [55]


class Relabelled:
    """A capsule from the stand-in's card, as one from the host, so that a real consumer can read it."""

    def __init__(self, array):
        self.capsule = array.__dlpack__()
        device = (ctypes.c_int32 * 2).from_address(arrays._pointer_in(self.capsule, b"dltensor") + 8)
        assert tuple(device) == array.__dlpack_device__() == (2, 0)
        device[0] = 1

    def __dlpack__(self, **options):
        return self.capsule


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[1:, ::2], lambda a: a.reshape(24)])
def test_dlpack_shares_a_result_and_keeps_it_alive(view):
    shared = np.from_dlpack(Relabelled(view(ops.Neg(Foreign(x := data(4, 6))))))
    ops.Neg(Foreign(data(4, 6)))  # would take the same memory
    np.testing.assert_array_equal(shared, view(-x), strict=True)


def test_dlpack_of_empty_arrays_scalars_and_bfloat16():
    device = get_device("cuda")
    for x in (data(0, 3), data(), data(3, dtype="bool")):
        np.testing.assert_array_equal(np.from_dlpack(Relabelled(device.adopt(x, "x"))), x, strict=True)
    capsule = device.adopt(data(3).astype("bfloat16"), "x").__dlpack__()
    assert ctypes.string_at(arrays._pointer_in(capsule, b"dltensor") + 20, 2) == bytes([4, 16])


@pytest.mark.parametrize("options", [{"copy": True}, {"dl_device": (1, 0)}, {"stream": -2}])
def test_dlpack_refuses_what_it_cannot_do(options):
    with pytest.raises(BufferError):
        ops.Neg(Foreign(data(4))).__dlpack__(**options)


def test_a_result_can_be_assigned_to_a_param():
    net = of.Net()
    net.param("w", data(4))
    net.params["w"] = ops.Neg(Foreign(x := data(4)))
    np.testing.assert_array_equal(net.params["w"], -x)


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
        ({"typestr": "<V4"}, "not supported"),
        ({"data": None}, "cannot be read as a CUDA array"),
        ({"data": ("here", False)}, "cannot be read as a CUDA array"),
        ({"strides": ("wide",)}, "cannot be read as a CUDA array"),
        ({"strides": (4, 4)}, r"the shape \(4,\), the strides \(4, 4\)"),
        ({"typestr": "|V0"}, "cannot be read as a CUDA array"),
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

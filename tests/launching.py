"""Runs a CPU planner directly. Each array follows a guard band and ends at a protected page."""

import numpy as np

from opframe.battery.guards import POISONS, Guarded
from opframe.runtime.call import Call, Epilogue
from opframe.runtime.devices import get_device
from opframe.runtime.selection import array_type
from opframe.schema.tensor import ArrayType
from opframe.schema.window import per_axis, slide


def window_of(size, kernel, stride=1, dilation=1, pad=0, **modes):
    given = {"kernel": kernel, "stride": stride, "dilation": dilation, "pad": pad}
    attrs = {name: per_axis(name, tuple(np.atleast_1d(v).tolist()), len(size)) for name, v in given.items()}
    return slide(size, attrs | modes)


def channels_last(array):
    return np.moveaxis(np.asarray(array), 1, -1)


def make_call(inputs, outputs, window=None, threads=2, op="", constant=False, epilogue=None, loop=None, **attrs):
    """An output is a shape, if it has the first input's dtype; else an `ArrayType`, or None if it is unwanted."""
    types = [y if y is None or isinstance(y, ArrayType) else ArrayType(tuple(y), inputs[0].dtype) for y in outputs]
    options = {"constant": [False] + [constant] * (len(inputs) - 1), "epilogue": epilogue or Epilogue()}
    return Call(op, list(map(array_type, inputs)), types, attrs, "cpu", threads, window, _loop=loop, **options)


def launch(planner, inputs, outputs, window=None, threads=2, addend=None, **options):
    call = make_call(inputs, outputs, window, threads, **options)
    return launch_planned(planner(call), inputs, call.outputs, call._extras, addend)


def launch_planned(program, inputs, output_types, extras, addend=None):
    """The output, or a list of several. Fresh floats are NaN, so that a stray read shows."""

    def guarded(tensor, values=None):
        return tensor and Guarded(get_device("cpu"), str(tensor), tensor, POISONS[0], values, at_page=True)

    given = [guarded(array_type(x), x) for x in inputs]
    added = [] if addend is None else [guarded(array_type(addend), addend)]
    results, spare = [guarded(array_type(y)) for y in output_types], [guarded(extra.type) for extra in extras]
    arrays = [each and each.array for each in (*given, *results, *added, *spare)]
    for extra, packed in zip(extras, spare):
        if extra.packing:
            extra.packing.launch(*(arrays[i] for i in extra.packing.sources), packed.array)
    program(*arrays)
    for each in filter(None, (*given, *added, *spare)):
        each.read("the kernel", is_input=each not in spare)
    found = [each and each.read("the kernel", is_input=False) for each in results]
    return found[0] if len(found) == 1 else found

"""Runs one planner directly, with every array between guard bands."""

import math

import numpy as np

from opframe.runtime.call import Call, Epilogue
from opframe.schema.tensor import ArrayType
from opframe.schema.window import per_axis, slide

BAND = 64


def window_of(size, kernel, stride=1, dilation=1, pad=0, **modes):
    given = {"kernel": kernel, "stride": stride, "dilation": dilation, "pad": pad}
    attrs = {name: per_axis(name, tuple(np.atleast_1d(v).tolist()), len(size)) for name, v in given.items()}
    return slide(size, attrs | modes)


def channels_last(array):
    return np.moveaxis(np.asarray(array), 1, -1)


def launch(plan, inputs, outputs, window=None, threads=2, epilogue=None, addend=None, **attrs):
    """`outputs` are shapes, or None where unwanted. Floats start as NaN, so a stray read shows."""
    bands = []

    def guarded(shape, dtype, values=None):
        memory = np.full(math.prod(shape) + 2 * BAND, np.nan if np.dtype(dtype).kind == "f" else 127, dtype)
        array = memory[BAND:-BAND].reshape(shape)
        if values is not None:
            array[...] = values
        for part in [memory] if values is not None else [memory[:BAND], memory[-BAND:]]:
            bands.append((part, part.tobytes()))
        return array

    given = [None if a is None else guarded(a.shape, a.dtype, a) for a in inputs]
    results = [None if shape is None else guarded(shape, inputs[0].dtype) for shape in outputs]
    types = [[None if a is None else ArrayType(a.shape, a.dtype) for a in side] for side in (given, results)]
    call = Call(plan.__name__, *types, attrs, "cpu", threads, window, epilogue=epilogue or Epilogue())
    program = plan(call)
    extras = [guarded(extra.type.shape, extra.type.dtype) for extra in call._extras]
    for extra, array in zip(call._extras, extras):
        if extra.packing:
            extra.packing.launch(*(given[i] for i in extra.packing.sources), array)
    program(*given, *results, *([] if addend is None else [guarded(addend.shape, addend.dtype, addend)]), *extras)
    assert all(part.tobytes() == before for part, before in bands), "an input or a guard band was written"
    return results[0] if len(results) == 1 else results

"""Running a function of blobs through the ops' NumPy references, which compiles nothing."""

import numpy as np

import opframe as of
from opframe.graph.state import sizes_array
from opframe.runtime.reference import run_reference
from opframe.schema.inference import infer
from opframe.schema.size import substitute


def traced(function, arrays, symbolic):
    """The function's result on inputs like these arrays, the value of each input, and that of each symbolic size."""
    net, values, sizes = of.Net(), {}, {}
    for k, array in enumerate(arrays):
        names = [f"S{k}_{axis}" for axis in range(array.ndim)]
        values[net.input(f"x{k}", names if symbolic else array.shape, array.dtype)] = array
        sizes.update(zip(names, array.shape))
    return function(*values), values, sizes


def by_references(function, *arrays, symbolic=False):
    """A list of the function's results. Each is checked against the type that its blob was given."""
    result, values, sizes = traced(function, arrays, symbolic)

    def value_of(blob):
        if blob is None or blob in values:
            return values.get(blob)
        if isinstance(blob._held, tuple):
            return sizes_array(substitute(blob._held, sizes), blob.type, blob.name)
        return blob._held.on_host()

    blobs = list(result) if isinstance(result, list | tuple) else [result]
    types = [blob.type for blob in blobs]  # which appends a pending comparison
    for op in next(iter(values)).net.ops:
        inputs = [value_of(blob) for blob in op.inputs]
        given = [None if x is None else of.TensorType(x.shape, x.dtype) for x in inputs]
        typed = infer(op._schema, given, {name: substitute(value, sizes) for name, value in op.attrs.items()})
        for blob, array in zip(op.outputs, run_reference(op._schema, typed, inputs)):
            values[blob] = np.asarray(array)
            if op._schema.decides:
                sizes.update((str(size), count) for size, count in zip(blob.shape, array.shape))
    results = [value_of(blob) for blob in blobs]
    assert [(y.shape, y.dtype) for y in results] == [(substitute(t.shape, sizes), t.dtype) for t in types]
    return results

"""Calls that between them reach every path of every CUDA kernel, and their comparison with the references."""

import itertools

import numpy as np

from opframe import ops
from opframe.runtime.devices import get_device
from opframe.runtime.reference import run_reference
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.tensor import TensorType

ORDERS = ("NCHW", "NHWC")
rng = np.random.default_rng(0)


def data(*shape, dtype="float32"):
    values = rng.standard_normal(shape) * (1 if np.dtype(dtype).kind in "fc" else 40)
    if np.dtype(dtype).kind == "c":
        return np.asarray(values + 1j * rng.standard_normal(shape), dtype)
    return np.asarray(
        values > 0 if dtype == "bool" else values if np.dtype(dtype).kind == "f" else values.astype(int)
    ).astype(dtype)


def image(order, batch, channels, *size, dtype="float32"):
    return data(*((batch, channels, *size) if order == "NCHW" else (batch, *size, channels)), dtype=dtype)


def expected(op, inputs, attrs):
    schema = catalog.get(op)
    typed = infer(schema, [None if x is None else TensorType(x.shape, x.dtype) for x in inputs], attrs)
    return run_reference(schema, typed, [*inputs, *[None] * (len(typed.inputs) - len(inputs))])


def like_result(op, inputs, attrs):
    (result,) = expected(op, inputs, attrs)
    return data(*result.shape, dtype=result.dtype)


def uploaded(cuda, x):
    """Numba's own copy needs Python's buffer protocol, which has no bfloat16."""
    return get_device("cuda").adopt(x, "an input") if x.dtype == "bfloat16" else cuda.to_device(x)


def assert_agrees(cuda, op, inputs, attrs):
    results = getattr(ops, op)(*(None if x is None else uploaded(cuda, x) for x in inputs), **attrs)
    label = f"{op} of {[x is not None and f'{x.dtype}{x.shape}' for x in inputs]}, {attrs}"
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected(op, inputs, attrs)):
        exact = wanted.dtype.kind != "f" or wanted.itemsize == 2 or op in ("RandomUniform", "Transpose", "Cast")
        tolerance = 0 if exact else 500 * np.finfo(wanted.dtype).eps
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if tolerance else 0
        found = result.copy_to_host()
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), label
        if exact:
            np.testing.assert_array_equal(found, wanted, err_msg=label)
        else:
            np.testing.assert_allclose(found, wanted, tolerance, tolerance * scale / 10, err_msg=label)


# Each takes `n`, which scales the sizes: 1 fills the simulator's tiles, and 8 a card's.


def movement(n):
    for dtype in ("uint8", "float16", "float32", "int64", "complex128"):
        yield "Transpose", [data(9 * n + 1, 11 * n, dtype=dtype)], {}
    yield "Transpose", [data(3, 5 * n, 2, 3 * n)], {"axes": (3, 2, 0, 1)}
    yield "Transpose", [data(5 * n, 3 * n, 8)], {"axes": (1, 0, 2)}
    yield "Transpose", [data(3, 2, 40 * n)], {"axes": (1, 0, 2)}
    yield "Identity", [data()], {}
    yield "StopGradient", [data()], {}
    yield "Expand", [data(3, 1, 4 * n)], {"shape": (2, 3, 5, 1)}
    yield "Concat", [data(3, 4 * n), data(3, 0), data(3, 5)], {"axis": 1}
    for order in ORDERS:
        yield "ChannelShuffle", [image(order, 2, 6 * n, 3, 4)], {"group": 3, "order": order}
    yield "ChannelShuffleGradient", [image("NHWC", 2, 6 * n, 5)], {"group": 2, "order": "NHWC"}
    x, cut = data(7 * n, 9), {"starts": (-2, 1), "ends": (0, 8), "steps": (-2, 3)}
    yield "Slice", [x], cut
    yield "SliceGradient", [like_result("Slice", [x], cut), x], cut
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield "Pad", [data(3 * n, 4, 4)], {"pads": (7, -1, 0, 2, 5, 0), "mode": mode, "value": 1.5}
    yield "Pad", [data(2, 3, dtype="complex128")], {"pads": (1, 1, 0, 2), "value": 2}
    x, picks = data(2, 5, 4 * n), np.array([[0, -1, 4], [-5, 2, 2]], np.int32)
    yield "Gather", [x, picks], {"axis": 1}
    yield "Gather", [data(3, 7), np.array([6, -7])], {"axis": 1}
    yield "GatherGradient", [data(2, 2, 3, 4 * n), picks, x], {"axis": 1}


def pointwise(n):
    yield "Add", [data(3, 1, 8 * n), data(5 * n, 1)], {}
    yield "Clip", [data(3, 7 * n), None, data(7 * n)], {}
    yield "Where", [data(8 * n, dtype="bool"), data(8 * n, dtype="float64"), data(dtype="float64")], {}
    yield "Less", [data(12 * n, dtype="int16"), data(12 * n, dtype="int16")], {}
    special = np.array([np.nan, np.inf, -np.inf, -0.0, 0.5, 2.5, 1e-40, 3e38, -70.3, 1e6, 65520], np.float32)
    for op in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Tanh", "Erf", "Sin", "Cos", "Floor", "Round", "Relu"):
        yield op, [special], {}
    yield "Gelu", [data(40 * n, dtype="float64")], {}
    yield "Pow", [np.abs(data(9 * n)), data(9 * n)], {}
    for op in ("Div", "Pow"):
        yield op, [np.array([7, -7, -128, 1, -1, 3], np.int8), np.array([2, 0, -1, -3, -3, 5], np.int8)], {}
    for to in ("float16", "int8", "uint64", "bool"):
        yield "Cast", [special], {"to": to}
    yield "RandomUniform", [np.array(-3)], {"shape": (5, 9 * n), "seed": -7}


def halves(n):
    for half in ("float16", "bfloat16"):
        x, w = (data(rows, 8 * n, dtype="int8").astype(half) for rows in (3, 5))  # whose float32 sums are exact
        yield "Mul", [x, w[0]], {}
        yield "FC", [x / np.array(64, half), w], {}
    yield "Cast", [np.array([np.inf, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40], np.float32)], {"to": "bfloat16"}
    yield "Transpose", [x], {}
    yield "Pad", [x], {"pads": (1, 1, 0, 2), "value": 1.5}
    yield "Gather", [x, np.array([2, 0])], {}
    yield "NonZero", [np.array([0, -0.0, 2], half)], {}


def reduction(n):
    for op, axes in itertools.product(("ReduceSum", "ReduceMax"), ((0,), (2,), (0, 2))):
        yield op, [data(5 * n, 3, 9 * n)], {"axes": axes}
    yield "ReduceMean", [data(150 * n * n)], {}
    yield "ReduceMean", [data(70 * n, 2, dtype="float64")], {"axes": (0,)}
    yield "ReduceSum", [data(40 * n, dtype="int8")], {}
    yield "ReduceMax", [data(3, 9, dtype="bool")], {"axes": (1,)}
    yield "ReduceMax", [np.array([[1, np.nan, 2], [-np.inf] * 3], np.float32)], {"axes": (1,)}
    for op in ("ReduceSum", "ReduceMean", "ReduceMax"):
        yield op, [data(0, 3)], {"axes": (0,)}
    yield "Softmax", [data(5, 21 * n) * 30], {}
    yield "Softmax", [data(1, 260 * n * n)], {}
    yield "LogSoftmax", [data(2, 19 * n, 3, dtype="float64")], {"axis": 1}
    yield "SoftmaxWithLoss", [data(7 * n, 10), rng.integers(0, 10, 7 * n).astype(np.uint8)], {}


def products(n):
    yield "MatMul", [data(17 * n + 1, 9), data(9, 18 * n + 3)], {}
    yield "MatMul", [data(2, 1, 7, 5 * n), data(3, 4, 7)], {"transpose_a": True, "transpose_b": True}
    yield "MatMul", [data(2, 3, 40 * n, dtype="float64"), data(2, 40 * n, 3, dtype="float64")], {}
    yield "MatMul", [data(3, 50 * n), data(50 * n, 5)], {}
    yield "MatMul", [data(5, 6, dtype="int64"), data(6, dtype="int64")], {}
    yield "MatMul", [data(3, 0), data(0, 2)], {}
    yield "FC", [data(2, 50 * n), data(5, 50 * n), data(5)], {}
    yield "FC", [data(2, 3 * n, 7), data(5 * n, 7), data(5 * n)], {}
    window = {"stride": (2, 1), "pad": (1, 0, 2, 1), "dilation": (1, 2)}
    layers = [(3, 2 * n, 2, (3, 2), window), (1, 1, 4, (3, 2), window), (n + 1, 3, 1, (1, 1), {})]
    for order, (channels, filters, group, kernel, attrs) in itertools.product(ORDERS, layers):
        x, w = image(order, 2, channels * group, 4 + n, 5), image(order, filters * group, channels, *kernel)
        attrs = {**attrs, "group": group, "order": order}
        dy = like_result("Conv", [x, w], attrs)
        yield "Conv", [x, w, data(filters * group)], attrs
        yield "ConvInputGradient", [dy, w], {**attrs, "size": (4 + n, 5)}
        yield "ConvWeightGradient", [dy, x], {**attrs, "kernel": kernel}


def windows(n):
    for order, (channels, size) in itertools.product(ORDERS, ((4 * n, (4 + n, 7)), (3, (7,)))):
        x = image(order, 2, channels, *size)
        attrs = {"kernel": 3, "stride": (3, 1)[: len(size)], "pad": 1, "dilation": (1, 2)[: len(size)], "order": order}
        yield "Im2Col", [x], attrs
        yield "Col2Im", [like_result("Im2Col", [x], attrs), x], attrs
        attrs = attrs | {"ceil_mode": True}
        ties, dy = np.where(x > 1.8, np.nan, np.round(x)), like_result("MaxPool", [x], attrs)
        yield "MaxPool", [ties], attrs
        yield "MaxPoolGradient", [dy, ties], attrs
        attrs = attrs | {"count_include_pad": len(size) == 1}
        yield "AveragePool", [x], attrs
        yield "AveragePoolGradient", [dy], {**attrs, "size": size}
    for stride, length in ((2, 9), (17, 40)):  # a stencil, and a stride too long for one
        x, attrs = data(1, 2, 3, length), {"kernel": (2, 3), "stride": (2, stride), "pad": 1}
        yield "Col2Im", [like_result("Im2Col", [x], attrs), x], attrs
    x, w = data(1, 2, 40), data(2, 1, 3)
    attrs = {"stride": 17, "group": 2}
    yield "ConvInputGradient", [like_result("Conv", [x, w], attrs), w], {**attrs, "size": (40,)}
    yield "MaxPool", [data(1, 2, 5, dtype="int8")], {"kernel": 2, "pad": 2}


def sampling(n):
    modes = zip(["linear"] * 4 + ["nearest", "cubic", "cubic"], itertools.cycle(("zeros", "reflection", "border")))
    for number, (mode, padding_mode) in enumerate(modes):
        order, rank = ORDERS[number % 2], 3 if number in (3, 4) else 2
        attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": number % 4 > 1, "order": order}
        dtype = "float64" if number > 5 else "float32"
        x, grid = (
            image(order, 2, 3, *(2, 3, 4)[-rank:], dtype=dtype),
            data(2, *(1, 2, 2 * n)[-rank:], rank, dtype=dtype),
        )
        yield "GridSample", [x, grid], attrs
        yield "GridSampleGradient", [like_result("GridSample", [x, grid], attrs), x, grid], attrs
    wild = np.array([[[[0, 0], [1e30, 0], [-np.inf, 3e38]]]], np.float32)
    yield "GridSample", [data(1, 1, 2, 2), wild], {"padding_mode": "border"}


def quantized(n):
    def codes(*shape, dtype="int8"):
        return data(*shape, dtype=dtype)

    def scales(*shape):
        return np.asarray(rng.uniform(0.5, 2, shape), np.float32)

    zero, y_terms = codes(dtype="uint8"), [np.array(200, np.float32), codes()]
    yield "QuantizeLinear", [data(2, 3 * n) * 40, scales(3 * n), codes(3 * n)], {}
    yield "DequantizeLinear", [codes(2, 3 * n), scales()], {}
    for order in ORDERS:
        x, w = image(order, 2, 4, 3, 2 + n, dtype="uint8"), image(order, 6, 2, 2, 3, dtype="int8")
        attrs = {"group": 2, "pad": (1, 2, 0, 1), "stride": (2, 1), "order": order}
        yield "QLinearConv", [x, scales(), zero, w, scales(6), codes(6), *y_terms, codes(6, dtype="int32")], attrs
    yield "ConvInteger", [x, w, zero], attrs
    a, b = codes(2, 1, 3, 9 * n), codes(3, 9 * n, 3)
    yield "QLinearMatMul", [a, scales(3), codes(2, 1, 3, 1), b, scales(3, 1, 3), codes(3), *y_terms], {}
    yield "MatMulInteger", [codes(70 * n), codes(70 * n), None, codes(1)], {}
    yield "MatMulInteger", [codes(2, 0), codes(0, 3), codes(2)], {}


def selection(n):
    ties = np.round(data(3, 5 * n, 3))
    ties[ties > 1] = np.nan
    yield "AsSize", [np.array(7, np.int32)], {}
    yield "Range", [np.float32(2)[...], np.float32(-0.5)[...]], {"length": 5 * n}
    for x in (ties, ties.astype("float16"), ties[0] * 1j, data(dtype="bool"), data(2, 0)):
        yield "NonZero", [x], {}
    yield "Compress", [ties, data(4 * n, dtype="bool")], {"axis": 1}
    yield "Unique", [ties[0]], {}
    yield "Unique", [data(9 * n, 2, dtype="int8") // 50], {"axis": 0, "sorted": False}
    yield "Unique", [data(3, 0)], {"axis": 0}
    yield "TopK", [ties], {"k": 3, "axis": 1}
    yield "TopK", [data(2, 7 * n, dtype="uint8")], {"k": 7 * n, "largest": False}
    boxes, scores, limits = data(2, 7 * n, 4), data(2, 3, 7 * n), [np.array(x, "float32") for x in (0.1, -0.5)]
    yield "NonMaxSuppression", [boxes, scores, np.array(3 * n), *limits], {}
    yield "NonMaxSuppression", [np.abs(boxes), scores, np.array(2**40)], {"center_point_box": True}


FAMILIES = {
    family.__name__: family
    for family in (movement, pointwise, halves, reduction, products, windows, sampling, quantized, selection)
}

"""A seeded fuzzer of ONNX models: `mutated(model, rng)` gives the bytes of a damaged or odd copy of a model."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper
from onnx_text import model

INTEGERS = [0, 0, 1, 1, -1, -1, 2, 3, 4, -2, -5, 7, 33, 65, 1000, 2**16, 2**24, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-30, 1e9, 3e38, np.inf, -np.inf, np.nan]
TEXTS = [b"", b"?", b"\xff", b"SAME_UPPER", b"linear", b"cubic", b"reflect", b"reverse", b"bidirectional", b"...i,->j"]
DTYPES = [np.float32, np.float64, np.float16, np.int64, np.int32, np.int8, np.uint8, np.uint64, np.bool_, np.complex64]

SEEDS = [
    model("""(float[N, 3] x, bool c) => (float[] y) { y = If(c) <
        then_branch = a () => (float[] t) { t = Neg(x) },
        else_branch = b () => (float[] e) <float[3] w = {1, 2, 3}> { e = Mul(x, w) }> }"""),
    model("""(float[N, 3] x, int64 n, bool c) => (float[] y, float[] all) { y, all = Loop(n, c, x) <
        body = b (int64 i, bool on, float[] s) => (bool more, float[] t, float[] u) <float big = {9}> {
            t = Concat<axis = 0>(s, x)  u = ReduceSum<keepdims = 0>(t)  more = Less(u, big) }> }"""),
    model("""(float[3] h, float[N, 3] x) => (float[] last, float[] y) { last, y = Scan(h, x) <
        num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = b (float[] s, float[] row) => (float[] t, float[] u) { t = Add(s, row)  u = Tanh(t) }> }"""),
    model("""(float[4, N] x) => (float[] y) <int64 n = {3}, bool c = {1}, int64 at = {0}> {
        rows = SplitToSequence<keepdims = 0>(x)  none = SequenceEmpty()
        some = Loop(n, c, none) <body = b (int64 i, bool on, seq(float[]) s) => (bool more, seq(float[]) t) {
            row = SequenceAt(rows, i)  t = SequenceInsert(s, row)  more = Identity(on) }>
        rest = SequenceErase(some, at)
        each = SequenceMap(rest) <body = m (float[] a) => (float[] r) { r = Abs(a) }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(each) }"""),
    model("""(float[N, 6, H, W] x) => (float[] y) <int64[1] two = {2}, int64[1] end = {4}, float[2] by = {1.5, 0.7}> {
        s = Shape(x)  hw = Slice(s, two, end)  f = Cast<to = 1>(hw)  m = Mul(f, by)  r = Floor(m)  i = Cast<to = 7>(r)
        nc = Shape<end = 2>(x)  to = Concat<axis = 0>(nc, i)  big = Resize<mode = "linear">(x, , , to)
        area = ReduceProd(i)  half = Div(nc, two)  flat = Concat<axis = 0>(half, end, area)
        y = Reshape(big, flat) }"""),
    model(
        """(float[N, 2, 4, 4] x) => (float[] y) { c = Conv<pads = [1, 1, 1, 1]>(x, w)  v = Identity(ones)
        n = BatchNormalization(c, ones, ones, ones, v)  f = Flatten(n)  y = Gemm<transB = 1>(f, fc, ones) }""",
        w=np.ones((3, 2, 3, 3), np.float32),
        fc=np.ones((3, 48), np.float32),
        ones=np.ones(3, np.float32),
    ),
    model(
        """(float[N, 32] x) => (float[] y, float[] z) {
        y = com.microsoft.MatMulNBits<K = 32, N = 2, bits = 4, block_size = 16>(x, packed, scales, zeros)
        w = DequantizeLinear<axis = 0, block_size = 16>(codes, scales)  z = MatMul(x, w) }""",
        opset=21,
        packed=np.ones((2, 2, 8), np.uint8),
        codes=np.ones((32, 2), np.int8),
        scales=np.ones((2, 2), np.float32),
        zeros=np.ones(2, np.uint8),
    ),
    onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "my": 1]>
        g (float[N] x) => (float[N] y) { y = my.Twice<by = 0.25>(x) }
        <domain: "my", opset_import: ["": 18, "my": 1]>
        Twice <by> (a) => (b) { t = my.Leaky<slope: float = @by>(a)  u = my.Leaky(t)  b = Add(t, u) }
        <domain: "my", opset_import: ["": 18]>
        Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""),
]


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _some_array(rng, shape=None):
    dtype = np.dtype(rng.choice(DTYPES))
    shape = [rng.choice([0, 1, 1, 2, 3]) for _ in range(rng.randrange(4))] if shape is None else shape
    return np.resize([rng.choice(FLOATS if dtype.kind == "f" else INTEGERS) for _ in range(4)], shape).astype(dtype)


def _edit_list(items, rng, new):
    """Drop, insert or replace an item of a repeated field, or empty it."""
    values, at = list(items), rng.randrange(len(items) + 1)
    values[at : at + rng.randrange(2)] = rng.choice([[], [new], [new]])
    del items[:]
    items.extend(values if rng.random() < 0.9 else [])


def _edit_tensor(tensor, rng):
    if (choice := rng.random()) < 0.1:
        _edit_list(tensor.dims, rng, rng.choice(INTEGERS))
    elif choice < 0.15:
        tensor.data_type = rng.randrange(30)
    else:
        array = numpy_helper.to_array(tensor).copy()
        if choice < 0.6 and array.size:
            array.flat[rng.randrange(array.size)] = rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
        else:
            others = [array.astype(rng.choice(DTYPES)), array[None], array.ravel()[1:], _some_array(rng)]
            array = rng.choice(others)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _attribute_value(kind, rng):
    count = rng.randrange(5)
    values = {
        onnx.AttributeProto.INT: rng.choice(INTEGERS),
        onnx.AttributeProto.FLOAT: rng.choice(FLOATS),
        onnx.AttributeProto.STRING: rng.choice(TEXTS),
        onnx.AttributeProto.INTS: rng.choices(INTEGERS, k=count),
        onnx.AttributeProto.FLOATS: rng.choices(FLOATS, k=count),
        onnx.AttributeProto.STRINGS: rng.choices(TEXTS, k=count),
        onnx.AttributeProto.TENSOR: numpy_helper.from_array(_some_array(rng)),
        onnx.AttributeProto.GRAPH: onnx.GraphProto(name="empty"),
    }
    kind = kind if kind in values else rng.choice(list(values))
    return {"value": values[kind], "attr_type": kind}


def _change_attribute(proto, graph, rng):
    attribute = rng.choice(rng.choice(graph.node).attribute)
    if attribute.ints and rng.random() < 0.8:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(INTEGERS)
    elif attribute.HasField("t"):
        _edit_tensor(attribute.t, rng)
    else:
        kind = attribute.type if rng.random() < 0.85 else None
        attribute.CopyFrom(helper.make_attribute(attribute.name, **_attribute_value(kind, rng)))


def _add_or_drop_attribute(proto, graph, rng):
    node = rng.choice(graph.node)
    if rng.random() < 0.2 or not onnx.defs.has(node.op_type):
        del node.attribute[rng.randrange(len(node.attribute))]
        return
    name, declared = rng.choice(sorted(onnx.defs.get_schema(node.op_type).attributes.items()))
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, **_attribute_value(int(declared.type), rng))])


def _change_wiring(proto, graph, rng):
    node = rng.choice(graph.node)
    names = ["", "new", *(name for other in graph.node for name in (*other.input, *other.output))]
    _edit_list(rng.choice([node.input, node.input, node.output]), rng, rng.choice(names))


def _change_op(proto, graph, rng):
    node = rng.choice(graph.node)
    names = [schema.name for schema in onnx.defs.get_all_schemas() if schema.min_input <= len(node.input)]
    node.op_type = rng.choice([one.name for one in proto.functions] or sorted(names))
    del node.attribute[:]


def _change_signature(proto, graph, rng):
    name = rng.choice(["", "new", *(name for node in graph.node for name in (*node.input, *node.output))])
    new = name if isinstance(graph, onnx.FunctionProto) else onnx.ValueInfoProto(name=name)
    _edit_list(rng.choice([graph.input, graph.output]), rng, new)


def _change_input_type(proto, graph, rng):
    kind = rng.choice(proto.graph.input).type.tensor_type
    if rng.random() < 0.3:
        kind.elem_type = rng.choice([1, 2, 3, 6, 7, 9, 10, 11, 14, 16, rng.randrange(30)])
        return
    size = {"dim_value": rng.choice(INTEGERS)} if rng.random() < 0.7 else {"dim_param": rng.choice(["N", "", "a-b"])}
    _edit_list(kind.shape.dim, rng, onnx.TensorShapeProto.Dimension(**size))


def _change_weight(proto, graph, rng):
    _edit_tensor(rng.choice(getattr(graph, "initializer", [])), rng)


def _change_opset(proto, graph, rng):
    rng.choice(getattr(graph, "opset_import", proto.opset_import)).version = rng.randrange(7, 31)


_MUTATIONS = [_change_attribute, _add_or_drop_attribute, _change_input_type, _change_weight] * 3
_MUTATIONS += [_change_wiring, _change_wiring, _change_op, _change_signature, _change_opset]


def mutated(original, rng):
    if rng.random() < 0.1:
        data = bytearray(original.SerializeToString())
        at = rng.randrange(len(data))
        data[at : rng.choice([at + 1, at + 1, at + 1, at, None])] = [rng.choice([rng.randrange(256), 0, 1, 127])]
        return bytes(data)
    proto, left = onnx.ModelProto(), rng.choice([1, 1, 2, 3])
    proto.CopyFrom(original)
    while left:
        try:
            with np.errstate(all="ignore"):
                rng.choice(_MUTATIONS)(proto, rng.choice([*_graphs(proto.graph), *proto.functions]), rng)
            left -= 1
        except (LookupError, OverflowError, TypeError, ValueError, Warning):
            continue  # the model has nothing for this mutation to change
    return proto.SerializeToString()

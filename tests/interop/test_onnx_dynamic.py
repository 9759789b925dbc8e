"""ONNX models whose sizes, or whose path through the graph, only a run can tell."""

import itertools

import numpy as np
import onnxruntime
import pytest
from onnx_text import model

import opframe as of
from opframe import ops
from opframe.interop.onnx import Backend, backend


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.fixture
def load(tmp_path):
    def load(proto):
        (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
        return of.load(tmp_path / "m.onnx")

    return load


@pytest.fixture
def agrees(load):
    """One import gives what ONNX Runtime gives, at each list of inputs."""

    def agrees(text, calls, opset=18, **weights):
        proto = model(text, opset, **weights)
        for output in proto.graph.output:
            output.type.tensor_type.ClearField("shape")
        net, oracle = load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
        run = of.compile(net)
        for values in calls:
            feeds = {name: np.asarray(value, blob.dtype) for (name, blob), value in zip(net.inputs.items(), values)}
            for result, expected in zip(run(feeds).values(), oracle.run(None, feeds), strict=True):
                np.testing.assert_allclose(result, expected, 1e-4, 1e-5, strict=True, err_msg=str(feeds))
        return net

    return agrees


def types_of(net):
    return [op.type for op in net.ops]


def test_reshape_reads_zero_and_minus_one_at_run_time(agrees):
    text = "(float[N, 6] x, int64[3] s) => (float y) { y = Reshape(x, s) }"
    run = of.compile(agrees(text, [(floats(4, 6), s) for s in ([2, 3, 4], [0, -1, 2], [-1, 0, 1], [1, 1, -1])]))
    assert run({"x": floats(0, 6), "s": [0, -1, 2]})["y"].shape == (0, 3, 2)
    for shape in ([5, -1, 1], [-2, 3, 4], [-1, -1, 24], [2, 2, 2]):
        with pytest.raises(of.ShapeError, match=r"m\.onnx, node 0"):
            run({"x": floats(4, 6), "s": shape})
    agrees(text.replace("Reshape", "Reshape<allowzero = 1>"), [(floats(0, 6), [3, 0, 2]), (floats(2, 6), [3, -1, 2])])


def test_one_unknown_size_leaves_the_others_known(agrees):
    text = """(float[N, 6] x, int64[1] k) => (float y) <int64[1] rest = {-1}, int64[1] two = {2}> {
        s = Concat<axis = 0>(k, rest, two)  y = Reshape(x, s) }"""
    net = agrees(text, [(floats(4, 6), [k]) for k in (0, 3, 12)])
    assert net.outputs["y"].shape[2] == 2 and types_of(net).count("AsSize") == 1


def test_expand_tile_fill_and_split(agrees):
    text = """(float[N, 1] x, int64[2] s) => (float a, float b, float c, float d, float e) {
        a = Expand(x, s)  b = Tile(x, s)  c = ConstantOfShape<value = float[1] {3}>(s)
        n = ReduceSum(s)  long = Expand(one, n)  d, e = Split(long, s) }"""
    agrees(text, [(floats(2, 1), [2, 3]), (floats(3, 1), [1, 4]), (floats(1, 1), [5, 0])], one=floats(1))


def test_slice_by_any_bounds(agrees):
    text = "(float[N, 3] x, int64[1] a, int64[1] b, int64[1] axis, int64[1] by) => (float y) { y = Slice(%s) }"
    bounds = itertools.product([-9, -2, 0, 3, 2**63 - 1], [-(2**63), -1, 2, 9], [-2, 1], [1, 2, -1, -(2**63) + 1])
    calls = [(floats(5, 3), *([value] for value in values)) for values in bounds]
    run = of.compile(agrees(text % "x, a, b, axis, by", calls))
    assert agrees(text % "x, a, b", calls[::8]).outputs["y"].shape[1] == 3
    for axis, step in [(2, 1), (0, 0)]:
        with pytest.raises(of.Error, match=r"m\.onnx, node 0"):
            run({"x": floats(5, 3), "a": [0], "b": [2], "axis": [axis], "by": [step]})


def test_padding_to_a_multiple_stays_a_symbolic_size(agrees):
    text = """(float[L] x) => (float y) <int64[1] four = {4}, int64[1] zero = {0}> {
        n = Shape(x)  over = Mod(n, four)  lack = Sub(four, over)  more = Mod(lack, four)
        pads = Concat<axis = 0>(zero, more)  top = ReduceMax<keepdims = 0>(x)  y = Pad(x, pads, top) }"""
    net = agrees(text, [(floats(length),) for length in (6, 8, 1)])
    assert net.infer_shapes({"x": (6,)})["y"].shape == (8,) and "AsSize" not in types_of(net)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pads_of_either_sign(agrees, mode):
    text = f'(float[N, 4] x, int64[4] p, float v) => (float y) {{ y = Pad<mode = "{mode}">(x, p, v) }}'
    agrees(text, [(floats(5, 4), pads, 7) for pads in ([1, 0, 2, 3], [-1, 2, 1, -1], [0, 0, 0, 0])])


@pytest.mark.parametrize("dtype", ["float", "int32", "int64"])
def test_range(agrees, dtype):
    calls = [(0, 5, 1), (7, -2, -3), (3, 3, 1), (5, 0, 2), (1, 8.5, 2.5), (-4, 70_000, 1)]
    agrees(f"({dtype} a, {dtype} b, {dtype} by) => ({dtype} y) {{ y = Range(a, b, by) }}", calls)
    text = f"""(float[N] x) => ({dtype} y) <{dtype} a = {{1}}, {dtype} by = {{2}}> {{
        n = Size(x)  b = CastLike(n, a)  y = Range(a, b, by) }}"""
    assert types_of(agrees(text, [(floats(n),) for n in (0, 1, 6, 7)])) == ["Range"]


@pytest.mark.parametrize(
    "attrs",
    [
        'mode = "nearest"',
        'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"',
        'mode = "linear", antialias = 1',
        'mode = "cubic", exclude_outside = 1, coordinate_transformation_mode = "asymmetric"',
    ],
)
def test_resize_by_fed_sizes_or_scales(agrees, attrs):
    x, text = floats(1, 2, 6, 5), f"(float[1, 2, H, W] x, %s[4] s) => (float y) {{ y = Resize<{attrs}>(x, %s) }}"
    agrees(text % ("int64", ", , s"), [(x, [1, 2, 3, 9]), (x, [1, 2, 8, 2])])
    run = of.compile(agrees(text % ("float", ", s"), [(x, [1, 1, 2, 1.7]), (x, [1, 1, 0.6, 0.5])]))
    with pytest.raises(of.ShapeError, match=r"m\.onnx, node 0"):
        run({"x": x, "s": [1, 1, 0, 1]})


def test_old_resize_rounds_by_the_direction_of_a_fed_scale(agrees):
    text = "(float[1, 1, H, W] x, float[4] s) => (float y) { y = Resize(x, s) }"
    agrees(text, [(floats(1, 1, 7, 5), [1, 1, 0.6, 2.5])], opset=10)


def test_the_backend_imports_once_whatever_the_sizes(monkeypatch):
    prepared = Backend.prepare(model("(float[N] x, int64[2] s) => (float y) { t = Abs(s)  y = Reshape(x, t) }"))
    monkeypatch.delattr(backend, "import_model")
    for shape in [(2, 3), (3, 2), (4, 2)]:
        assert prepared.run([floats(shape[0] * shape[1]), np.array(shape)])["y"].shape == shape


def test_selecting_ops_feed_further_sizes(agrees):
    text = """(float[N] x, int64[1] k) => (float top, int64 where, float rows, int64 counts) <float zero = {0}> {
        positive = Greater(x, zero)  where = NonZero(positive)  kept = Compress(x, positive)
        top, at = TopK(kept, k)  s = Shape(where)  rows = Reshape(kept, s)
        whole = Round(x)  values, first, inverse, counts = Unique(whole) }"""
    agrees(text, [(floats(20), [3]), (floats(9), [1])])


def test_if_captures_what_is_around_it(agrees):
    text = """(float[N] x, bool c) => (float y, float z) {
        y, z = If(c) <
            then_branch = a () => (float[] t, float[] u) <float[1] w = {2}> { t = Mul(late, w)  u = Identity(x) },
            else_branch = b () => (float[] t, float[] u) <float[1] w = {3}> {
                t = Concat<axis = 0>(late, w)  s = Shape(t)  u = Expand(w, s) }>
        late = Relu(x) }"""
    net = agrees(text, [(floats(3), True), (floats(4), False)])
    assert sorted(value.item() for value in net.params.values()) == [2, 3]


def test_a_fixed_condition_leaves_only_its_branch(agrees):
    text = """(float[N, 1] x) => (float y) <int64[1] one = {1}> { n = Shape<start = 1>(x)  c = Equal(n, one)
        y = If(c) <then_branch = a () => (float[] t) { t = Squeeze(x, one) },
                   else_branch = b () => (float[] t) { t = Identity(x) }> }"""
    assert "If" not in types_of(agrees(text, [(floats(3, 1),)]))


LOOP = """(float[N] x, int64 most, bool go) => (float y, float all) <float limit = {40}> {
    y, all = Loop(%s, x) <body = step (int64 i, bool c, float[] x) => (bool d, float[] next, float[] each) {
        f = Cast<to = 1>(i)  twice = Add(x, x)  next = Add(twice, f)  each = Neg(x)  %s }> }"""
WHILE_SMALL = "top = ReduceMax<keepdims = 0>(next)  d = Less(top, limit)"


@pytest.mark.parametrize(
    ("given", "condition", "op"),
    [
        ("most, go", WHILE_SMALL, "Loop"),
        ('"", go', WHILE_SMALL, "Loop"),
        ('most, ""', WHILE_SMALL, "Loop"),
        ("most, go", "d = Identity(c)", "Scan"),
        ('most, ""', "d = Constant<value = bool {1}>()", "Scan"),
    ],
)
def test_loop(agrees, given, condition, op):
    net = agrees(LOOP % (given, condition), [([1, 2], 3, True), ([1, 2, 0], 9, True)])
    assert types_of(net)[-1] == op
    none = {"most": 5, "go": False} if "go" in given else {"most": -1, "go": True}
    results = of.compile(net)({"x": [1, 2], **none})
    assert results["y"].tolist() == [1, 2] and results["all"].shape == (0, 2)


def test_a_counted_loop_has_a_gradient(load):
    net = load(model(LOOP % ("most, go", "d = Identity(c)")))
    net.output("slope", of.grad(ops.ReduceSum(net.outputs["y"], keepdims=False), net.inputs["x"]))
    assert of.compile(net)({"x": [1, 2], "most": 4, "go": True})["slope"].tolist() == [16, 16]


def test_a_state_may_grow_and_its_size_is_a_value_in_nested_bodies(agrees):
    text = """(float[N] x, int64 most) => (float y) <int64[1] two = {2}, int64[1] one = {1}> {
        y = Loop(most, "", x) <body = step (int64 i, bool c, float[] s) => (bool d, float[] next) <float[1] w = {5}> {
            d = Identity(c)  n = Shape(s)  rest = Mod(n, two)  odd = Equal(rest, one)
            more = If(odd) <then_branch = a () => (float[] t) { t = Cast<to = 1>(n) },
                            else_branch = b () => (float[] t) { t = Mul(x, w) }>
            next = Concat<axis = 0>(s, more) }> }"""
    assert list(agrees(text, [(floats(1), 4), (floats(3), 3)]).params) == ["w"]


@pytest.mark.parametrize("directions", ["0, 0", "1, 0", "1, 1"])
def test_scan_axes_and_directions(agrees, directions):
    text = f"""(float[2] s, float[2, T] a, float[T, 2] b) => (float last, float p, float q) {{
        last, p, q = Scan(s, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_output_axes = [1, 0],
            scan_input_directions = [{directions}], scan_output_directions = [0, 1],
            body = step (float[2] h, float[2] u, float[2] v) => (float[2] next, float[2] e, float[2] f) {{
                m = Mul(h, u)  next = Add(m, v)  e = Add(next, s)  f = Neg(m) }}> }}"""
    agrees(text, [(floats(2), floats(2, steps), floats(steps, 2) + 1) for steps in (4, 1)])


def branches(then):
    return model(f"""(float[2] x, bool c) => (float y) {{ y = If(c) <
        then_branch = a () => (float[] t) {{ {then} }}, else_branch = b () => (float[] t) {{ t = Neg(x) }}> }}""")


BAD = {
    "does not support: Optional": branches("s = Optional(x)  t = OptionalGetElement(s)"),
    "reads 'nothing', which no input": branches("t = Neg(nothing)"),
    "node 0, then_branch, node 0: it is not a valid Relu": branches("t = Relu<alpha = 1.0>(x)"),
    "same dtypes and ranks": branches("t = ReduceSum<keepdims = 0>(x)"),
    "takes 3 inputs, but is given 4": model(LOOP % ("most, go, x", "d = Identity(c)")),
    "fixed sizes for the length of 's'": model("(float[2] x, int64[R] s) => (float y) { y = Reshape(x, s) }"),
}


@pytest.mark.parametrize("message", BAD)
def test_refusals_name_the_cause(load, message):
    with pytest.raises(of.Error, match=message):
        load(BAD[message])

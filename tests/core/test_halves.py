"""float16 and bfloat16: stored in 16 bits, and computed in float32."""

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.schema.tensor import BFLOAT16, FLOAT16, HALVES

each_half = pytest.mark.parametrize("half", HALVES, ids=str)


def normal(half, *shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(half)


def wide(x):
    return np.asarray(x).astype(np.float32)


def assert_rounded(found, exact, half):
    """Within a unit in the last place."""
    assert found.dtype == half
    np.testing.assert_allclose(wide(found), exact, 2.0 ** (-7 if half == BFLOAT16 else -10), 1e-5)


def run(net, feeds, optimize=True, **outputs):
    for name, blob in outputs.items():
        net.output(name, blob)
    return of.compile(net, optimize=optimize)(feeds)


@each_half
@pytest.mark.parametrize("optimize", [True, False])
def test_each_result_is_rounded_as_if_it_were_stored(half, optimize):
    net, x = of.Net(), normal(half, 5, 37)
    blob = net.input("x", ("N", 37), half)
    y = run(net, {"x": x}, optimize, y=(blob * blob + 100) - 100)["y"]
    assert y.dtype == half
    np.testing.assert_array_equal(wide(y), wide((x * x + half.type(100)) - half.type(100)))
    assert np.abs(wide(y) - wide(x) ** 2).max() > 0.02


def test_the_casts_join_the_loop_and_moves_stay_in_16_bits():
    net = of.Net()
    x = net.input("x", (8, 32), "bfloat16")
    net.output("y", ops.Relu(x * x + x))
    net.output("z", ops.Transpose(x))
    (compiled := of.compile(net))({"x": normal(BFLOAT16, 8, 32)})
    plan = str(compiled)
    assert plan.count("bfloat16[") == 2 and "float32[" not in plan


@each_half
def test_sums_and_compositions_are_in_float32_throughout(half):
    assert_rounded(ops.ReduceSum(np.ones(5000, half), keepdims=False), 5000, half)
    x, scale = (wide(normal(half, 3, 40)) * 1000).astype(half), np.ones(40, half)  # the squares are past float16
    assert_rounded(ops.LayerNormalization(x, scale), ops.LayerNormalization(wide(x), wide(scale)), half)


def test_a_gradient_is_rounded_once():
    net, x, dy = of.Net(), normal(FLOAT16, 3, 40) * 1000, normal(FLOAT16, 120).reshape(3, 40) * 1000
    blobs = {dtype: net.input(dtype, x.shape, dtype) for dtype in ("float16", "float32")}
    gradients = {
        dtype: of.grad(ops.CumSum(ops.RMSNormalization(blob, np.ones(40, dtype))), blob, seed=dy.astype(dtype))
        for dtype, blob in blobs.items()
    }
    found = run(net, {"float16": x, "float32": wide(x)}, **gradients)
    assert found["float16"].dtype == FLOAT16
    np.testing.assert_allclose(found["float16"], found["float32"], 2e-3, 2e-3)


def test_the_gradient_of_a_move_adds_in_float32():
    net = of.Net()
    x = net.input("x", (2,), "bfloat16")
    gradient = of.grad(ops.ReduceSum(ops.GatherElements(x, np.zeros(1024, int))), x)
    assert wide(run(net, {"x": [1, 2]}, g=gradient)["g"]).tolist() == [1024, 0]


@each_half
def test_adam_moves_by_its_rate_where_the_square_of_the_gradient_underflows(half):
    net = of.Net()
    w = net.param("w", np.ones(3, half))
    of.optim.adam(ops.ReduceSum(w * [1e-5, 0, -1e-5]), 0.125)
    of.compile(net)({})
    assert_rounded(net.params["w"], [0.875, 1, 1.125], half)
    assert net.params["w.square"].dtype == np.float32


@each_half
def test_a_net_is_saved_in_16_bits(half, tmp_path):
    net, w = of.Net(), normal(half, 5000)
    net.output("y", ops.Cast(net.input("x", (5000,)), to=half) * net.param("w", w) + 0.5)
    net.save(path := tmp_path / "net.safetensors")
    loaded = of.load(path)
    assert path.stat().st_size < 3 * w.size and loaded.params["w"].tobytes() == w.tobytes()
    assert_rounded(of.compile(loaded)({"x": np.ones(5000, "float32")})["y"], wide(w) + 0.5, half)
    of.optim.sgd(ops.ReduceSum(loaded.outputs["y"]), 0.1)  # which needs a trainable param


@each_half
def test_what_does_not_fit_is_reported(half):
    net = of.Net()
    net.output("y", ops.Exp(net.input("x", (2,), half)))
    with pytest.raises(of.Error, match=r"inf in .* at \[1\]"):
        of.compile(net, check_finite=True)({"x": [1, 100]})
    with pytest.raises(of.ShapeError, match=f"does not fit {half}"):
        of.compile(net)({"x": [1, 1e39]})


def test_an_op_must_opt_in():
    with declared("Twice: {types: {T: float}, inputs: {X: T}, outputs: {Y: T}}"):
        of.elementwise("Twice")(lambda X: 2 * X)
        with pytest.raises(of.ShapeError, match="float32 or float64, but it is bfloat16"):
            ops.Twice(np.ones(3, BFLOAT16))


def test_an_indexed_rule_that_opts_in_passes_the_battery():
    with declared('Energy: {types: {T: [float, half]}, inputs: {X: "T[N, C]"}, outputs: {Y: T}}'):

        @of.indexed("Energy")
        def energy(X):
            n, c = of.indices(*X.shape)
            return (X[n, c] * X[n, c]).mean(c).tensor(n)

        assert_rounded(ops.Energy(np.full((1, 999), 200, FLOAT16)), [40000], FLOAT16)
        of.check("Energy", device="cpu", cases=2)


def test_a_kernel_for_a_16_bit_dtype_is_used_checked_and_may_decline():
    with declared('Twice: {types: {T: [float, half]}, inputs: {X: "T[*S]"}, outputs: {Y: "T[*S]"}, gradient: none}'):
        of.reference("Twice")(lambda X: X + X)
        seen = []
        of.kernel("Twice")(lambda X, Y: (seen.append(X.dtype.name), np.add(X, X, out=Y))[1])

        @of.planner("Twice", dtypes="bfloat16")
        def wrong(call):
            return (lambda X, Y: np.multiply(X, BFLOAT16.type(2.5), out=Y)) if call.inputs[0].size > 1 else None

        assert wide(ops.Twice(np.ones(2, BFLOAT16))).tolist() == [2.5, 2.5] and not seen
        assert_rounded(ops.Twice(np.ones(1, BFLOAT16)), [2], BFLOAT16)
        assert_rounded(ops.Twice(np.ones(2, FLOAT16)), [2, 2], FLOAT16)
        assert seen == ["float32", "float32"]
        with pytest.raises(of.Error, match=r"(?s)wrong.*bfloat16"):
            of.check("Twice", device="cpu", cases=3)


@pytest.mark.parametrize(
    ("op", "half", "shapes", "attrs"),
    [
        ("Conv", "float16", [(2, 3, 5, 5), (4, 3, 3, 3), (4,)], {"pad": 1}),
        ("Softmax", "bfloat16", [(3, 19)], {}),
        ("Unique", "float16", [(4, 3)], {"axis": 1}),
        ("Trilu", "bfloat16", [(4, 3)], {}),
    ],
)
def test_the_battery_on_a_sample_of_built_in_ops(op, half, shapes, attrs):
    case = {"inputs": [(half, shape) for shape in shapes], "attrs": attrs, "seed": 0, "data": "normal"}
    statuses = {outcome.property: outcome.status for outcome in of.check(op, device="cpu", case=case).outcomes}
    assert statuses["calls"] == statuses["gradient"] == "passed"


def test_a_scan_and_its_gradient():
    net = of.Net()
    xs = net.input("xs", ("L", 2), "bfloat16")
    last, _ = ops.Scan(lambda h, x: (h * 0.5 + x, None), np.zeros(2, "bfloat16"), xs)
    found = run(net, {"xs": np.ones((3, 2), "bfloat16")}, last=last, g=of.grad(ops.ReduceSum(last), xs))
    assert_rounded(found["last"], [1.75, 1.75], BFLOAT16)
    assert_rounded(found["g"][:, 0], [0.25, 0.5, 1], BFLOAT16)

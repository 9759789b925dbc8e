"""The indexed rules of built-in ops, against their references. A hand-written kernel hides a rule from the battery."""

import itertools

import numpy as np
import pytest
from launching import launch_planned

import opframe as of
from opframe import ops
from opframe.battery.data import inputs_of
from opframe.battery.generation import generate
from opframe.battery.oracle import Oracle
from opframe.compiler.profiling import profile
from opframe.loops.rules import loop_of
from opframe.runtime.reference import run_interpreter, run_reference
from opframe.runtime.registry import kernels_for
from opframe.runtime.selection import Request, select
from opframe.schema import catalog
from opframe.schema.inference import infer
from opframe.schema.tensor import TensorType

RULED = [name for name, schema in catalog.built_in.items() if schema.rules.indexed]
PADDINGS = ["zeros", "border", "reflection"]
NAN, INF = np.nan, np.inf


def run_generated(schema, typed, arrays):
    generic = [kernel for kernel in kernels_for(schema.key, "cpu") if kernel.is_generic]
    planned = select(Request(schema, typed, "cpu"), generic)
    found = launch_planned(planned.launch, arrays, typed.outputs, planned.extras)
    return found if isinstance(found, list) else [found]


def compare_on_cases(name, run, count, seed=0):
    schema = catalog.get(name)
    for case in itertools.islice(generate(schema, seed, most_work=3000), count):
        if name.startswith("GridSample") and case.data == "special":  # a NaN coordinate may give anything
            case = case._replace(data="wide")
        typed = case.typed(schema)
        if run is run_generated and typed.outputs[0].dtype.kind == "c":  # which generated kernels decline
            continue
        if name == "SoftmaxWithLoss" and typed.known["C"] == 0:  # no label is valid
            continue
        arrays = inputs_of(schema, case, typed)
        oracle = Oracle(lambda given: run_reference(schema, typed, given), arrays)  # noqa: B023
        for position, result in enumerate(run(schema, typed, arrays)):
            assert result.dtype == typed.outputs[position].dtype
            assert oracle.difference(position, result) is None, case


@pytest.mark.parametrize("name", RULED)
def test_the_interpreted_rule_is_the_reference(name):
    compare_on_cases(name, run_interpreter, 60)


@pytest.mark.parametrize("count", [2, pytest.param(24, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RULED)
def test_the_generated_kernel_is_the_reference(name, count):
    compare_on_cases(name, run_generated, count, seed=1)


@pytest.fixture(params=[run_interpreter, run_generated], ids=["interpreted", "generated"])
def by_rule(request):
    def run(name, *arrays, **attrs):
        schema = catalog.get(name)
        typed = infer(schema, [TensorType(array.shape, array.dtype) for array in arrays], attrs)
        results = request.param(schema, typed, list(arrays))
        return results[0] if len(results) == 1 else results

    return run


def row(*values):
    return np.float32([[values]])


def test_max_pool_at_ties_nan_and_infinity(by_rule):
    x, attrs = row(-INF, 5, 5, 1, NAN, NAN, NAN, -INF, -INF), {"kernel": 2, "stride": 2, "pad": (1, 2)}
    np.testing.assert_array_equal(by_rule("MaxPool", x, **attrs), row(-INF, 5, NAN, NAN, -INF, -INF))
    np.testing.assert_array_equal(
        by_rule("MaxPoolGradient", row(1, 2, 3, 4, 5, INF), x, **attrs), row(1, 2, 0, 0, 3, 4, 0, 5, 0)
    )


def test_ceil_mode_counts_no_overhang(by_rule):
    attrs = {"kernel": 3, "stride": 2, "pad": (1, 0), "ceil_mode": True, "count_include_pad": True}
    np.testing.assert_array_equal(by_rule("AveragePool", row(1, 2, 3, 4, 5), **attrs), row(1, 3, 4.5))


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool", "Im2Col"])
def test_the_largest_window_has_the_loop_of_a_small_one(name):
    schema, types = catalog.get(name), [TensorType((1, 1, 3), "float32")]
    small, large = (loop_of(schema, infer(schema, types, {"kernel": k, "pad": 2**30})) for k in (3, 2**31 - 1))
    assert small.loop is large.loop


def test_moves_keep_the_sign_of_zero(by_rule):
    assert np.signbit(by_rule("SliceGradient", row(-0.0), row(0, 0, 0), starts=2, ends=0, steps=-2, axes=2)).sum() == 1
    assert np.signbit(by_rule("Pad", row(1), pads=(0, 0, 1, 0, 0, 1), value=-0.0)).sum() == 2


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [2.5, 0]), ("border", [2.5, 3]), ("reflection", [2.5])])
def test_wild_grid_values_give_finite_results(by_rule, padding, expected):
    x, grid = np.float32([[[[1, 2], [3, 4]]]]), np.zeros((1, 1, 7, 2), "float32")
    grid[..., 0] = [0, 1e30, -1e30, 3e9, INF, -INF, NAN]
    y = by_rule("GridSample", x, grid, padding_mode=padding)
    assert y.ravel()[: len(expected)].tolist() == expected
    assert all(np.isfinite(a).all() for a in (y, *by_rule("GridSampleGradient", y + 1, x, grid, padding_mode=padding)))


@pytest.mark.parametrize(("rank", "mode"), [(2, "linear"), (2, "cubic"), (3, "linear")])
def test_a_flat_image_has_a_grid_gradient_of_exactly_zero(by_rule, rng, rank, mode):
    x, dy = np.full((1, 19, *[5] * rank), 0.37, "float32"), rng.standard_normal((1, 19, *[3] * rank), "float32")
    grid = rng.uniform(-1.3, 1.3, (1, *[3] * rank, rank)).astype("float32")
    dx, dgrid = by_rule("GridSampleGradient", dy, x, grid, mode=mode, padding_mode="border")
    assert dx.any() and not dgrid.any()


def test_nothing_leaks_through_a_point_outside_the_image(by_rule):
    x, grid = np.full((1, 1, 2, 2), INF, "float32"), np.full((1, 2, 2, 2), 3, "float32")
    assert not any(a.any() for a in (by_rule("GridSample", x, grid), *by_rule("GridSampleGradient", x, x, grid)))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("aligned", [False, True])
def test_points_on_pixels_edges_and_halves(rng, mode, padding, aligned):
    grid = np.stack(np.meshgrid(*[np.arange(-28, 29) / 8] * 2), -1)[None]
    x, dy = rng.standard_normal((1, 2, 4 + aligned, 1)), rng.standard_normal((1, 2, 57, 57))
    for name, arrays in (("GridSample", [x, grid]), ("GridSampleGradient", [dy, x, grid])):
        schema, attrs = catalog.get(name), {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        typed = infer(schema, [TensorType(array.shape, array.dtype) for array in arrays], attrs)
        for found, expected in zip(run_interpreter(schema, typed, arrays), run_reference(schema, typed, arrays)):
            np.testing.assert_allclose(found, expected, atol=1e-10)


MOVES = {
    "Expand": lambda x: ops.Expand(x, shape=(3, 1, 1, 1)),
    "Pad": lambda x: ops.Pad(x, pads=(0, 1, -1, 0, 0, 2), value=3),
    "reflecting Pad": lambda x: ops.Pad(x, pads=(0, 0, 7, 0, -1, 2), mode="reflect"),
    "ChannelShuffle": lambda x: ops.ChannelShuffle(x, group=2),
    "Im2Col": lambda x: ops.Im2Col(x, kernel=2, pad=1, order="NHWC"),
    "SliceGradient": lambda x: ops.SliceGradient(x, np.zeros((2, 6, 11), "f"), starts=9, ends=0, axes=2, steps=-2),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_move_joins_the_loop_that_reads_it(rng, name):
    net, x = of.Net(), rng.standard_normal((2, 6, 5), "float32")
    net.output("y", MOVES[name](net.input("x", x.shape)) * 2 + 1)
    compiled = of.compile(net)
    np.testing.assert_array_equal(compiled({"x": x})["y"], MOVES[name](x) * 2 + 1)
    assert len(profile(compiled, {"x": x}, runs=0)) == 1


def test_labels_are_still_checked_where_one_hot_is_fused():
    net = of.Net()
    x = net.input("x", (2, 3))
    net.output("y", x - ops.OneHotLike(x, net.input("labels", (2,), "int64")))
    compiled, ones = of.compile(net), np.ones((2, 3), "float32")
    assert compiled({"x": ones, "labels": np.array([2, 0])})["y"].tolist() == [[1, 1, 0], [0, 1, 1]]
    with pytest.raises(of.ShapeError, match="labels"):
        compiled({"x": ones, "labels": np.array([2, 3])})

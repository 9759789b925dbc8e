"""What is left to run once each pass has done its work."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from declaring import declared

import opframe as of
from opframe import ops
from opframe.runtime.description import step_label


class Builder:
    def __init__(self):
        self.net, self.rng = of.Net(), np.random.default_rng(0)

    def param(self, *shape):
        return self.net.param(f"p{len(self.net.params)}", self.rng.uniform(0.1, 0.3, shape).astype("float32"))

    def conv(self, x, filters=8, group=1, **attrs):
        return ops.Conv(x, self.param(filters, x.shape[1] // group, 1, 1), group=group, **attrs)

    def steps(self, build, shape=(2, 8, 5, 5)):
        self.net.output("y", build(self.net.input("x", ("N", *shape[1:]))))
        feeds = {"x": self.rng.standard_normal(shape).astype("float32")}
        self.run = of.compile(self.net)
        np.testing.assert_allclose(self.run(feeds)["y"], of.compile(self.net, optimize=False)(feeds)["y"], 1e-4, 1e-5)
        self.plan = self.run._latest
        return [step_label(step) for step in self.plan.schedule.steps]


@pytest.fixture
def b():
    return Builder()


def test_a_residual_block_is_two_convolutions_between_two_transposes(b):
    def block(x):
        y = ops.Clip(ops.SpatialBN(b.conv(x), *(b.param(8) for _ in range(4))) * b.param(8, 1, 1), 0, 6)
        return ops.Relu(ops.Sum(b.conv(y), y))

    assert b.steps(block) == ["Transpose", "Conv + Clip (NHWC)", "Conv + Add + Relu (NHWC)", "Transpose"]
    assert "Conv + Add + Relu" in str(b.run) and f"Arena {b.plan.layout.size:,} bytes" in str(b.run)


def test_duplicates_dead_ops_constants_and_transposes_go(b):
    def wasteful(x):
        ops.Softmax(x)
        there_and_back = ops.NHWC2NCHW(ops.NCHW2NHWC(ops.Identity(x)))
        return ops.Softmax(there_and_back) + ops.Softmax(x) * ops.Exp(b.param(5))

    assert b.steps(wasteful) == ["Softmax", "Mul + Add"]


def spelled_out_shuffle(x):
    return ops.Reshape(ops.Transpose(ops.Reshape(x, shape=(0, 2, 4, 5, 5)), axes=(0, 2, 1, 3, 4)), shape=x.shape)


@pytest.mark.parametrize(("before", "after", "shuffles"), [(1, 2, 0), (2, 1, 0), (2, 2, 1)])
def test_a_shuffle_is_recognised_and_goes_into_dense_weights_or_a_store(b, before, after, shuffles):
    def unit(x):
        return b.conv(b.conv(spelled_out_shuffle(ops.Relu(b.conv(x, group=before))), group=8), group=after)

    steps = b.steps(unit)
    assert (steps.count("ChannelShuffle + Conv (NHWC)"), len(steps)) == (shuffles, 5)


@pytest.mark.parametrize(("channels", "group", "later_group", "passes"), [(45, 3, 3, 0), (40, 2, 4, 0), (42, 3, 3, 1)])
@pytest.mark.parametrize("depthwise", [False, True])
def test_a_grouped_layer_reads_through_a_shuffle(b, channels, group, later_group, passes, depthwise):
    def unit(x):
        y = ops.ChannelShuffle(ops.Relu(b.conv(x, channels, group)), group=group)
        y = ops.Conv(y, b.param(channels, 1, 3, 3), b.param(channels), pad=1, group=channels) if depthwise else y
        y = ops.Conv(y, b.param(12, channels // later_group, 1, 1), b.param(12), stride=2, group=later_group)
        return ops.Relu(y + b.conv(x, 12, stride=2))

    steps = b.steps(unit, (2, 6, 5, 7))
    assert len(steps) == (6 if depthwise else 5 + passes)
    assert sum("ChannelShuffle" in step for step in steps) == passes


def test_convolutions_write_into_their_concat(b):
    steps = b.steps(lambda x: ops.Concat(ops.Relu(b.conv(x, 3)), x, b.conv(x, 20), axis=1))
    assert steps[1:3] == ["Conv + Relu (NHWC, into its Concat)", "Conv (NHWC, into its Concat)"]


def test_a_concat_inside_a_concat_is_copied(b):
    steps = b.steps(lambda x: ops.Concat(x, ops.Concat(b.conv(x, 3), x, axis=1), b.conv(x, 5), axis=1))
    assert steps.count("Concat") == 2


def test_spelled_out_gelu_and_layer_norm(b):
    def layer(x):
        h = ops.MatMul(x, b.param(16, 16)) + b.param(16)
        h = ops.MatMul(h * (ops.Erf(h / 2**0.5) + 1) * 0.5, b.param(16, 16)) + b.param(16) + x
        centred = h - ops.ReduceMean(h, axes=-1)
        return centred / ops.Sqrt(ops.ReduceMean(centred**2, axes=-1) + 1e-5) * b.param(16) + b.param(16)

    assert b.steps(layer, (2, 3, 16)) == [
        "FC + Div + Erf + Add + Mul + Mul",
        "FC + Add",
        "ReduceMean + Sub + Pow + ReduceMean + Add + Sqrt + Sub + Div + Mul + Add",
    ]


def test_layers_that_share_an_input_are_one_step_which_attention_reads_in_place(b):
    def block(x):
        q, k, v = (x @ b.param(16, width) + b.param(width) for width in (24, 12, 6))
        return ops.Attention(q, k, v, q_num_heads=4, kv_num_heads=2)

    assert b.steps(block, (2, 7, 16)) == ["FC", "Slice + Attention"]


def test_a_layer_that_gives_a_result_is_not_merged(b):
    def both(x):
        b.net.output("other", x @ b.param(16, 4))
        return x @ b.param(16, 5)

    assert b.steps(both, (2, 16)) == ["FC", "FC"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_transposes_round_a_product_become_its_strides(b, order):
    def block(x):
        left, right = ops.Transpose(x, axes=(0, *np.add(order, 1))), ops.Transpose(x, axes=(0, 2, 3, 1))
        return ops.Relu(ops.Transpose(ops.MatMul(left, right, transpose_a=order[0] == 1), axes=(2, 0, 1, 3)))

    copied = ["Transpose"] * (order[0] == 2)  # the innermost axis has become one of the batch
    assert b.steps(block, (2, 18, 18, 18)) == [*copied, "Transpose + MatMul + Transpose + Relu"]


PLUGINS = """
Mix:
  types: {T: float}
  inputs: {X: "T[N, C, *S]", W: "T[M, C]", b: {type: "T[M]", optional: true}}
  outputs: {Y: "T[N, M, *S]"}
  ordered: [X, Y]
  affine: {weights: W, bias: b}
Squash: {types: {T: float}, inputs: {X: T}, outputs: {Y: T}}
"""


def test_plugin_ops_take_part(b):
    with declared(PLUGINS):
        of.elementwise("Squash")(lambda X: X / (1 + abs(X)))

        @of.kernel("Mix", order="NHWC")
        def mix(X, W, b, Y):
            Y[...] = X @ W.T + (0 if b is None else b)

        steps = b.steps(lambda x: ops.Squash(b.conv(ops.Mix(x, b.param(6, 8)) * b.param(6, 1, 1) + 1)))
    assert steps == ["Transpose", "Mix (NHWC)", "Conv + Squash (NHWC)", "Transpose"]


def test_a_fusion_that_the_kernel_declines_is_undone(b):
    with declared(PLUGINS):

        @of.planner("Mix", epilogue=True)
        def plan(call):
            plain = call.epilogue.addend is None and call.epilogue.low < -1e30
            return (lambda X, W, b, Y: np.copyto(Y, np.einsum("nchw,mc->nmhw", X, W))) if plain else None

        assert b.steps(lambda x: ops.Relu(ops.Mix(x, b.param(8, 8)) + x)) == ["Mix (NCHW)", "Add", "Max"]


def test_a_plugins_epilogue_is_only_an_addend_and_bounds(b):
    with declared(PLUGINS):
        of.reference("Mix")(lambda X, W, b: np.einsum("nchw,mc->nmhw", X, W))

        @of.planner("Mix", epilogue=True)
        def plan(call):
            def launch(X, W, b, Y, *addend):
                np.clip(np.einsum("nchw,mc->nmhw", X, W) + sum(addend), call.epilogue.low, call.epilogue.high, out=Y)

            return launch

        assert b.steps(lambda x: ops.Tanh(ops.Mix(ops.Relu(ops.Mix(x, b.param(8, 8)) + x), b.param(8, 8)))) == [
            "Mix + Add + Relu (NCHW)",
            "Mix (NCHW)",
            "Tanh",
        ]


def test_a_chain_works_in_place_and_the_arena_is_tight(b):
    def chain(x):
        for filters in (16, 32, 8, 24):
            x = ops.Softmax(ops.Exp(-ops.MaxPool(b.conv(x, filters), kernel=1)), axis=1)
        return x

    b.steps(chain, (4, 8, 16, 16))
    assert b.plan.layout.size <= 1.2 * b.plan.layout.most_alive
    assert b.plan.layout.most_alive <= 2 * 4 * 4 * 32 * 16 * 16 + 20_000


EVERY_BATCH_SIZE = """
import numpy as np, opframe as of
from opframe import ops
from opframe_kernels.cpu.native import cache

net = of.Net()
features = ops.Relu(ops.Conv(net.input("x", ("N", 8, 5, 5)), net.param("w", np.ones((8, 8, 1, 1), "float32"))))
pooled = ops.ReduceMean(features, axes=(2, 3), keepdims=False)
net.output("y", ops.FC(pooled, net.param("v", np.ones((8, 8), "float32"))))
run = of.compile(net)
for batch in (2, *range(1, 90)):
    y = run({"x": np.full((batch, 8, 5, 5), batch, "float32")})["y"]
    np.testing.assert_allclose(y, np.full((batch, 8), 64 * batch, "float32"), 1e-5, strict=True)
    print(len(cache._addresses), len(run._by_signature))
"""


def test_a_new_batch_size_compiles_nothing_and_plans_are_bounded():
    """In a process of its own: in this one, earlier tests have compiled whatever a new size could need."""
    printed = subprocess.check_output([sys.executable, "-c", EVERY_BATCH_SIZE], text=True)
    kernels, plans = np.array(printed.split(), int).reshape(-1, 2).T
    assert kernels[-1] == kernels[0] > 0
    assert plans.max() == plans[-1] == 64


def test_a_rotary_embedding_is_one_loop(b):
    def rotary(x):
        low, high = (ops.Slice(x, starts=start, ends=start + 4, axes=-1) for start in (0, 4))
        return x * b.param(5, 8) + ops.Concat(-high, low, axis=-1) * b.param(5, 8)

    assert len(b.steps(rotary, (2, 3, 5, 8))) == 1


def test_the_backward_pass_of_swiglu_is_one_loop_with_two_results():
    net, feeds = of.Net(), dict(zip(("gate", "up", "dy"), np.random.default_rng(0).standard_normal((3, 4, 9), "f")))
    gate, up, dy = (net.input(name, ("N", 9)) for name in feeds)
    for name, gradient in zip(("d_gate", "d_up"), of.grad(ops.Swish(gate) * up, [gate, up], seed=dy)):
        net.output(name, gradient)
    run, expected = of.compile(net), of.compile(net, optimize=False)(feeds)
    for name, result in run(feeds).items():
        np.testing.assert_allclose(result, expected[name], 1e-5, 1e-6)
    assert "\n1 steps on cpu, 1 of them fused" in str(run)

"""What exporters write for dynamic sizes, cut down to a few nodes."""

import numpy as np
import onnxruntime
import pytest
from onnx_text import model

import opframe as of
from opframe.interop.onnx.folding import LONGEST_SIZE

HEADER = "(float[N, 1, H] x0) => (float[A, B, C] y)"
NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "end": [2**63 - 1]}


@pytest.fixture
def agrees(tmp_path, rng):
    """One import gives what ONNX Runtime gives at each H. In `layer`, `#` is its number and `@` that of the next."""

    def agrees(layer, lengths, layers=1, **weights):
        nodes = "\n".join(layer.replace("#", str(k)).replace("@", str(k + 1)) for k in range(layers))
        numbers = {name: value for name, value in NUMBERS.items() if name in layer}
        content = model(f"{HEADER} {{ {nodes} y = Identity(x{layers}) }}", **numbers, **weights).SerializeToString()
        (tmp_path / "m.onnx").write_bytes(content)
        net, oracle = of.load(tmp_path / "m.onnx"), onnxruntime.InferenceSession(content)
        run = of.compile(net)
        for length in lengths:
            feeds = {"x0": rng.standard_normal((2, 1, length), np.float32)}
            np.testing.assert_allclose(run(feeds)["y"], *oracle.run(None, feeds), 1e-4, 1e-4, strict=True)
        return net

    return agrees


def longest_size(net):
    return max(len(str(size)) for blob in net.outputs.values() for size in blob.shape)


def test_padding_to_whole_windows_and_cropping_gives_the_size_back(agrees):
    layer = """
        h# = Shape<start = 2>(x#)  over# = Mod(h#, four)  short# = Sub(four, over#)  more# = Mod(short#, four)
        pads# = Concat<axis = 0>(zero, more#)  padded# = Pad(x#, pads#, , two)
        sums# = CumSum(padded#, axis)  x@ = Slice(sums#, zero, h#, two)"""
    assert agrees(layer, [1, 4, 7], layers=2, axis=2).outputs["y"].shape == ("N", 1, "H")


def test_a_quotient_that_rounds_towards_zero_has_no_term_that_is_always_zero(agrees):
    layer = """
        h = Shape<start = 2>(x0)  less = Sub(h, one)  steps = Div(less, four)  count = Add(steps, one)
        x1 = Tile(x0, repeats)  repeats = Concat<axis = 0>(one, count, one)"""
    assert agrees(layer, [0, 1, 4, 5]).outputs["y"].shape[1] == "(max(0, H - 1))//4 + 1"


def test_a_size_that_doubles_its_text_in_each_layer_gets_a_name(agrees):
    roll = "a# = Slice(x#, one, end, two)  b# = Slice(x#, zero, one, two)  x@ = Concat<axis = 2>(a#, b#)"
    assert longest_size(agrees(roll, [1, 5, 30], layers=16)) <= LONGEST_SIZE


def test_long_arithmetic_on_sizes_is_left_to_the_run(agrees):
    steps = "\n".join(f"a{k} = Div(h{k}, two)  b{k} = Min(h{k}, four)  h{k + 1} = Add(a{k}, b{k})" for k in range(14))
    layer = f"h0 = Shape<start = 2>(x0)  {steps}  x1 = Slice(x0, zero, h14, two)"
    assert longest_size(agrees(layer, [1, 3, 20])) <= LONGEST_SIZE


def test_sizes_can_be_scaled_in_floats_many_times(agrees):
    scales = np.array([1, 1, 1.3], np.float32)
    agrees('x@ = Resize<mode = "linear">(x#, , scales)', [10, 90], layers=3, scales=scales)


def test_a_pad_from_data_leaves_the_other_sizes_known(agrees):
    """PyTorch lists its pads from the last axis, in pairs, and its exporter puts them in ONNX's order."""
    layer = """
        best = ArgMax<axis = 2, keepdims = 0>(x0)  flat = Reshape(best, two)  more = Slice(flat, zero, one)
        given = Concat<axis = 0>(one, more, zero, zero, zero, zero)  pairs = Reshape(given, in_pairs)
        turned = Slice(pairs, back, start, zero, back)  sides = Transpose(turned)  listed = Reshape(sides, back)
        pads = Cast<to = 7>(listed)  x1 = Pad(x0, pads)"""
    net = agrees(layer, [3, 9], in_pairs=[-1, 2], back=[-1], start=[-(2**63) + 1])
    assert net.outputs["y"].shape[:2] == ("N", 1)


def test_a_product_of_pooled_sizes_is_known_not_to_be_minus_one(agrees):
    """PyTorch's `expand` keeps a size where it is given -1, so its exporter compares each size with that."""
    layer = """
        pooled = MaxPool<kernel_shape = [3], pads = [1, 1], strides = [2]>(x0)
        h = Shape<start = 2>(pooled)  area = Mul(h, h)  keeps = Equal(area, minus)  size = Where(keeps, one, area)
        first = Slice(x0, zero, one, two)  total = ReduceSum(first, two)  x1 = Expand(total, size)"""
    assert "AsSize" not in [op.type for op in agrees(layer, [1, 6], minus=[-1]).ops]

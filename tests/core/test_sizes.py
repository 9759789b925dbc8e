import ast
import operator
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opframe as of
from opframe.schema.size import at_least, broadcast, maximum, minimum, substitute

H, W = of.Size("H"), of.Size("W")

leaves = st.sampled_from(["H", "W"]) | st.integers(0, 9)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, minimum, maximum]), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, st.integers(1, 7) | st.just("W"))
    ),
    max_leaves=8,
)


def value_of(tree, names):
    return tree[0](*(value_of(part, names) for part in tree[1:])) if isinstance(tree, tuple) else names.get(tree, tree)


@given(trees, st.integers(0, 40), st.integers(1, 40))
def test_the_normal_form_keeps_the_value_and_its_text_reads_back(tree, h, w):
    size, number = value_of(tree, {"H": H, "W": W}), value_of(tree, {"H": h, "W": w})
    assert substitute(size, {"H": h, "W": w}) == number
    assert of.Size(str(size)) == size
    assert at_least(size, 0) in (None, number >= 0)


def test_equal_sizes_are_seen_to_be_equal():
    assert (H - 1) // 2 + 1 == (H + 1) // 2
    assert str((H + 1) // 2) == "(H - 1)//2 + 1"
    assert H // 2 // 3 == H // 6
    assert 6 * H * (W + 1) // (2 * W + 2) == 3 * H
    assert (4 * H) % 2 == 0
    assert (H, 2) == ("H", 2)
    assert maximum(minimum(H, 512), H) == H
    assert pickle.loads(pickle.dumps(H // 2 + W)) == H // 2 + W


def test_a_broadcast_size():
    size = broadcast(W, broadcast(H - 1, W), 1)
    assert size == "broadcast(H - 1, W)" == of.Size(str(size)) and at_least(size, 0) is None
    assert [substitute(size, {"H": h, "W": w}) for h, w in [(1, 1), (2, 0), (2, 5), (4, 3)]] == [0, 0, 5, 3]
    with pytest.raises(of.ShapeError, match="2 and 3 do not broadcast"):
        substitute(size, {"H": 3, "W": 3})


@pytest.mark.parametrize(
    "text",
    ["", "a b", "H / 2", "__import__('os')", "H.real", "1.5", "'s'", "2**2**40", "(" * 500 + "1" + ")" * 500, "H//0"],
)
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(of.ShapeError):
        of.Size(text)


TOKENS = [*"HW()[],+-*%<= 012", "//", "**", "min", "prod", "len", "max", "not ", " or ", "'a'", "None", "1e9", "True"]


@given(st.lists(st.sampled_from(TOKENS), max_size=9).map("".join))
def test_any_text_gives_a_size_or_an_error(text):
    try:
        size = of.Size(text)
    except of.Error:
        return
    assert isinstance(size, int | of.Size) and ast.parse(str(size))


def test_conv_geometry():
    geometry = of.ConvGeometry(1, 64, 32, (56, 28), 3, stride=(1, 2), dilation=2, pad=(1, 0, 2, 1), group=4)
    assert (geometry.padded_size, geometry.output_size) == ((59, 29), (55, 13))
    assert geometry.flops == 2 * 32 * 55 * 13 * 16 * 9
    assert str(geometry).startswith("MB:1, IC:64, OC:32, IH:56, IW:28, G:4, KH:3, KW:3, SH:1, SW:2")
    assert hash(geometry) == hash(of.ConvGeometry(1, 64, 32, [56, 28], (3, 3), (1, 2), 2, (1, 0, 2, 1), 4))
    with pytest.raises(of.ShapeError, match="out_channels = 30 and group = 4"):
        of.ConvGeometry(1, 64, 30, (8, 8), 3, group=4)

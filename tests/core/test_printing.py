import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import opframe as of
from opframe import ops
from opframe.graph import drawing

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
HOSTILE = ['a"b', "back\\", "\\N\\l", "<b>x</b>", "&amp;&#65;", "{a|b}", '"] n9 [label="', "[bold]", "naïve 日本"]


def conv_net(batch):
    net = of.Net("small")
    w = net.param("w", np.ones((4, 4, 3, 3), np.float32))
    first = ops.Conv(net.input("x", (batch, 4, 10, 10)), w, name="first")
    net.param("steps", np.int64(0))
    net.output(
        "y", ops.Split(ops.Relu(ops.Conv(first, w, name="again"), name="act"), axis=1, split=(1, 3), name="part")[0]
    )
    return net


def test_the_table_counts_a_shared_param_once():
    assert str(conv_net(2)).splitlines() == [
        "op      name    shape                  parameters   FLOPs",
        "------  ------  ---------------------  ----------  ------",
        "input   x       float32[2, 4, 10, 10]",
        "Conv    first   float32[2, 4, 8, 8]           144  36,864",
        "Conv    again   float32[2, 4, 6, 6]                20,736",
        "Relu    act     float32[2, 4, 6, 6]                   288",
        "Split   part    float32[2, 1, 6, 6]",
        "        part.1  float32[2, 3, 6, 6]",
        "output  y       float32[2, 1, 6, 6]",
        "small: 4 ops, 145 parameters (144 trainable), 57,888 FLOPs",
    ]


def test_symbolic_sizes_give_symbolic_flops():
    assert str(conv_net("N")).endswith("28944*N FLOPs")


def test_an_empty_net_prints_and_draws():
    assert str(of.Net()).endswith("net: 0 ops, 0 parameters, 0 FLOPs")
    assert of.Net().to_dot().startswith("digraph")


def test_control_characters_are_spelt_out():
    net = of.Net("\x1b]0;title\x07")
    ops.Relu(net.input("a\nb\x1b[2J\u202e\ud800", (1,)))
    for text in (str(net), net.to_dot()):
        assert all(line.isprintable() for line in text.split("\n"))
    assert r"a\nb\x1b[2J\u202e\ud800" in str(net)


def test_one_long_name_does_not_widen_every_row():
    net = of.Net()
    x = net.input("x" * 100_000, (1,))
    for _ in range(100):
        x = ops.Relu(x)
    assert len(str(net)) < 110_000


def drawn(net):
    """The lines of each node, and the edges between the nodes' first lines."""
    groups = list(ElementTree.fromstring(net.to_svg()).iterfind(".//{*}g"))
    nodes = {
        g.findtext("{*}title"): [t.text for t in g.iterfind("{*}text")] for g in groups if g.get("class") == "node"
    }
    edges = [g.findtext("{*}title").split("->") for g in groups if g.get("class") == "edge"]
    return list(nodes.values()), sorted((nodes[tail][0], nodes[head][0]) for tail, head in edges)


@needs_graphviz
def test_the_picture_has_the_nets_structure():
    net = of.Net()
    x, w = net.input("x", ("N",)), net.param("w", np.float32(1))
    net.output("y", ops.Add(ops.Relu(x), x) * w)
    net.update(w, -w)
    nodes, edges = drawn(net)
    assert edges == [("Add", "Mul"), ("Mul", "y"), ("Neg", "update w"), ("Relu", "Add"), ("x", "Add"), ("x", "Relu")]
    assert ["x", "float32[N]"] in nodes


@needs_graphviz
def test_hostile_names_stay_text():
    net = of.Net(HOSTILE[-3])
    for name in [*HOSTILE, "&" * 50_000]:
        net.output(name, net.input(name, (1,)))
    nodes, edges = drawn(net)
    assert len(nodes) == 2 * len(edges) == 2 * len(HOSTILE) + 2
    assert {(name, name) for name in HOSTILE} < set(edges)


@needs_graphviz
def test_a_notebook_draws_only_a_net_that_is_quick_to_lay_out(monkeypatch):
    assert "<svg" in conv_net(1)._repr_svg_()
    monkeypatch.setattr(drawing, "MOST_OPS_IN_A_NOTEBOOK", 3)
    assert conv_net(1)._repr_svg_() is None


def test_without_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert conv_net(1)._repr_svg_() is None
    with pytest.raises(of.Error, match="needs Graphviz"):
        conv_net(1).to_svg()


def test_long_sizes_get_short_names_and_long_counts_are_rounded():
    net = of.Net()
    x, w = net.input("x", ("batch", 4, "height", "width")), net.param("w", np.ones((4, 4, 3, 3), np.float32))
    for _ in range(4):
        x = ops.Conv(x, w, stride=2, pad=1)
        flat = ops.Reshape(x, shape=(0, 4, -1))
        ops.MatMul(flat, flat, transpose_a=True)
    text = str(net)
    assert "float32[batch, S1, S1]" in text and "\nS1 = " in text
    assert max(map(len, text.splitlines())) <= 140
